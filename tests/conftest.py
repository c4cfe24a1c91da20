import json
from pathlib import Path

import pytest

SHARED = Path(__file__).parents[2] / "shared"


@pytest.fixture(scope="session")
def shared():
    """The folder of third-party measurements and reference cases, which a clone may lack."""
    if not SHARED.is_dir():
        pytest.skip("needs ../shared")
    return SHARED


@pytest.fixture(scope="session")
def cases(shared):
    """Reads a file of reference cases, such as cases("rank_groups")."""

    def read(name):
        lines = (shared / "reference" / f"{name}.jsonl").read_text().splitlines()
        return [json.loads(line) for line in lines]

    return read
