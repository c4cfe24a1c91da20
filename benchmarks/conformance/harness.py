"""What a framework's NAME_jobs.py describes, and the environment in which its jobs are checked.

That file has `REQUIRES`, a `Requires`, and `draw(rng)`, which returns one `Job`. To have another
drawn in its place, it returns None or lets a ConfigError pass.
"""

import json
import os
import subprocess
import sys
import sysconfig
import venv
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

HERE = Path(__file__).resolve().parent
ENVIRONMENTS = Path(os.environ.get("PERFMODEL_CONFORMANCE_ENVS", HERE / ".envs")).resolve()


@dataclass(frozen=True)
class Requires:
    """Pinned releases to install. Every environment also sees one shared PyTorch, with NumPy."""

    bare: Sequence[str] = ()  # without their dependencies, which may be gigabytes of CUDA
    whole: Sequence[str] = ()  # with them


@dataclass(frozen=True)
class Job:
    label: str  # says how to get this job again: its model, system and task
    given: Any  # the argument of the checker's `check`, as JSON
    expected: Mapping[str, Any]  # what the priced job says that `check` returns, as JSON

    def fault(self, reply: Mapping[str, Any]) -> str | None:
        """Return why the framework refused this job, or took it for another."""
        if "refused" in reply:
            return f"refused: {reply['refused']}"
        parsed = reply["parsed"]
        differences = [
            f"{key} is {parsed.get(key)!r} where {value!r} was priced"
            for key, value in self.expected.items()
            if parsed.get(key) != value
        ]
        return "; ".join(differences) or None


_TORCH = Requires(whole=["torch==2.13.0", "numpy==2.4.6", "packaging==26.4"])


def environment(name: str, requires: Requires) -> Path:
    """Return the Python of an environment, after installing whatever it does not yet have."""
    folder = ENVIRONMENTS / name
    python, stamp = folder / "bin" / "python", folder / "requires.txt"
    if stamp.exists() and stamp.read_text() == repr(requires):
        return python
    venv.create(folder, symlinks=True)
    if requires is not _TORCH:
        shared = environment("torch", _TORCH).parents[1]
        (_packages(folder) / "torch.pth").write_text(str(_packages(shared)))
    pip = [sys.executable, "-m", "pip", "--python", str(python), "install", "-q", "--no-compile"]
    if requires.whole:
        subprocess.run([*pip, "--no-warn-conflicts", *requires.whole], check=True)
    if requires.bare:
        subprocess.run([*pip, "--no-deps", "--ignore-requires-python", *requires.bare], check=True)
    stamp.write_text(repr(requires))
    return python


def answers(python: Path, name: str, jobs: Sequence[Job]) -> list[dict[str, Any]]:
    """Return the checker's reply to each job. One process checks them all, in a scratch folder."""
    with TemporaryDirectory() as scratch:
        asked, replied = Path(scratch, "jobs.json"), Path(scratch, "replies.json")
        asked.write_text(json.dumps([job.given for job in jobs]))
        command = [python, "-E", HERE / "inside.py", f"{name}_check", asked, replied]
        subprocess.run(command, check=True, cwd=scratch)
        return json.loads(replied.read_text())


def _packages(folder: Path) -> Path:
    return Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
