import json
import os
from dataclasses import dataclass
from pathlib import Path

import pytest

from perfmodel.cli import main

SHARED = Path(__file__).parents[2] / "shared"
os.environ["HF_HUB_OFFLINE"] = "1"  # no test touches the network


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


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Run `perfmodel ARGS` in this process, in an empty folder, on an 80-column terminal."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")

    def run(*args):
        with pytest.raises(SystemExit) as stop:
            main([str(arg) for arg in args])
        return Outcome(stop.value.code, *capsys.readouterr())

    return run
