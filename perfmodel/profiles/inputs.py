"""The traces among what `calibrate` is given, and the job that they ran."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from perfmodel.constants import Constants
from perfmodel.errors import ConfigError
from perfmodel.files import Source, as_path
from perfmodel.models.structure import Model
from perfmodel.profiles.events import is_trace
from perfmodel.profiles.fitting import ProfileFit
from perfmodel.profiles.profile import Profile, may_be_trace, read_profiles
from perfmodel.systems.cluster import System
from perfmodel.tasks.case import AnyTask, load_case

T = TypeVar("T")
_REGIMES = {"arithmetic": "prefill or training", "reading its weights": "decode"}


@dataclass(frozen=True)
class Traces:
    model: Source | Model | None = None
    system: Source | System | None = None
    task: Source | AnyTask | None = None
    steps: int | None = None
    profiles: Sequence[Profile] = ()

    def fitted(self, start: Constants) -> tuple[Constants, list[ProfileFit]]:
        """Return the constants after each profile in turn, and each one's fit."""
        fits = []
        for profile in self.profiles:
            system, job = profile.own_system(self.system), None
            if self.model is not None and self.task is not None:
                job = load_case(self.model, system, self.task, "calibrated")
            fits.append(ProfileFit(profile, system, job, start))
            start = fits[-1].constants
        return start, fits


def fit_warnings(fits: Sequence[ProfileFit]) -> Iterator[str]:
    """Yield what each profile leaves out, and then what they all do."""
    for fit in fits:
        lines = *fit.profile.warnings, *fit.warnings
        yield from (f"{fit.profile.path.name}: {line}" for line in lines)
    for index, (regime, step) in enumerate(_REGIMES.items()):
        if fits and not fits[0].start.traced and all(index not in x.regimes for x in fits):
            yield (
                f"no profiled GEMM is bound by {regime}, so those that are follow the others only "
                f"in part; add a trace of a {step} step"
            )


def names_a_trace(path: Path) -> bool:
    return path.suffix.lower() in (".json", ".gz") and path.is_file() and is_trace(path)


def set_apart(given: Sequence[T | Profile], job: Traces) -> tuple[list[T], Traces]:
    """Return all but the traces, and `job` with those read. A folder may hold both."""
    others: list[T] = []
    paths, profiles = list[Path](), [each for each in given if isinstance(each, Profile)]
    for each in (x for x in given if not isinstance(x, Profile)):
        if not isinstance(each, str | os.PathLike):
            others.append(each)
        elif os.path.isdir(path := as_path(each, "a table is a path or a DataFrame")):  # noqa: PTH112
            others.append(each)
            paths += [path] * any(may_be_trace(x, path) and is_trace(x) for x in path.rglob("*"))
        elif os.path.isfile(path) and (is_trace(path) or path.name.endswith(".json.gz")):  # noqa: PTH113
            paths.append(path)
        else:
            others.append(each)
    profiles += read_profiles(paths, job.steps) if paths else []
    if job.steps is not None and not paths:
        raise ConfigError("steps counts those of a trace's file, and none is given")
    if (job.model is None) != (job.task is None):
        raise ConfigError("a trace's job needs both a model (-m) and a task (-t)")
    if job.model is not None and not profiles:
        raise ConfigError("a model (-m) and a task (-t) are a trace's job, and no trace is given")
    return others, replace(job, profiles=profiles)
