"""`read_profile`: the traces of a run's ranks, as one profile."""

import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from html import escape
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd

from perfmodel.config import Config, Count, parse
from perfmodel.constants import Calibration, load_calibration
from perfmodel.errors import ConfigError
from perfmodel.files import Source, as_path, some_gpus
from perfmodel.models.structure import Model
from perfmodel.profiles.activity import Step
from perfmodel.profiles.events import NoGpuEventsError
from perfmodel.profiles.prediction import Prediction
from perfmodel.profiles.recording import NOTICED, Recording, read_recording
from perfmodel.profiles.sized import Timed, beside_curves, timed_collectives, timed_gemms
from perfmodel.systems.accelerators import catalogue
from perfmodel.systems.cluster import System, load_system
from perfmodel.tasks.case import AnyTask, Costs, load_case

TracePath: TypeAlias = str | os.PathLike[str]
_TIMES = ("step_time_s", "compute_s", "exposed_comm_s", "exposed_copy_s", "idle_s", "comm_s")
_FACTS = ("device_name", "gpu", "rank", "world_size", "steps", "host_step_s")
_IN_STEP = 1.25  # the ranks of one run have steps within this ratio
_ENDINGS = (".json", ".gz")


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Profile(Recording):
    """A profiled run. Its times are for one step, on the rank that computes longest."""

    recordings: Sequence[Recording] = field(repr=False)  # of every rank, this one first

    @property
    def title(self) -> str:
        rank = f", rank {self.rank} of {self.world_size}" * ((self.world_size or 1) > 1)
        steps = f"{self.steps:,} step{'s' * (self.steps > 1)}"
        return f"{self.path.name}: {self.gpu or self.device_name or 'unknown GPU'}{rank}, {steps}"

    @property
    def parts(self) -> pd.DataFrame:
        """Each part of the step, with its time and its share."""
        table = pd.DataFrame(self.breakdown_s.items(), columns=["part", "time_s"])
        return table.assign(share=table["time_s"] / self.step_time_s)

    @property
    def ranks(self) -> pd.DataFrame:
        """Each rank's times."""
        rows = [{"rank": x.rank} | _times_s(x) for x in self.recordings]
        return pd.DataFrame(rows).sort_values("rank", ignore_index=True)

    def placed(self, system: Source | None, changed: Collection[str] = ()) -> Source:
        """Return a system as given; for none, or a GPU's name, as many of them as the run had."""
        gpus = some_gpus(system) if isinstance(system, str) else None
        named = gpus.gpu if gpus and gpus.count is None else None
        if system is not None and not named:
            return system
        if not (named or self.gpu or any(key.startswith("gpu") for key in changed)):
            raise ConfigError(
                f"{self.path}: its GPU, '{self.device_name}', is not in the catalogue; give the "
                "system that it ran on (-s)"
            )
        world, gpu = self.world_size or 1, named or self.gpu
        found: dict[str, Any] = {"num_devices": world} | ({"gpu": gpu} if gpu else {})
        # A process that sees several GPUs sees its host's, which outside a rack are one node.
        sheet = catalogue().get(gpu or "", {})
        small = 1 < self.visible_gpus < min(world, sheet.get("scaleup_domain", 0))
        if small and "gpus_per_host" not in sheet and not world % self.visible_gpus:
            found["gpus_per_node"] = self.visible_gpus
        return found

    def own_system(self, system: Source | System | None = None) -> System:
        return system if isinstance(system, System) else load_system(self.placed(system))

    def timed(self, system: System) -> list[Timed]:
        return [*timed_gemms(self), *timed_collectives(self.recordings, system)]

    def operations(
        self, system: Source | System | None = None, *, calibration: Calibration = None
    ) -> pd.DataFrame:
        """Return each GEMM and collective of known sizes, beside its curve and the datasheet."""
        own = self.own_system(system)
        return beside_curves(self.timed(own), own, load_calibration(calibration))

    def compare(
        self,
        model: Source | Model,
        system: Source | System | None,
        task: Source | AnyTask,
        *,
        cost_model: Costs = None,
        calibration: Calibration = None,
    ) -> pd.DataFrame:
        """Return each part of the step as measured and as predicted, and then the whole.

        The table's `attrs` hold the part with the `largest_gap`, and `warnings`. A `system` of None
        is the trace's own.
        """
        case = load_case(model, self.own_system(system), task, cost_model, calibration)
        predicted = Prediction(case, self)
        parts_s = {"measured_s": self.launched.breakdown_s, "predicted_s": predicted.breakdown_s}
        order = dict.fromkeys([*self.compute_by_kind_s, *predicted.breakdown_s])
        table = pd.DataFrame(parts_s).reindex(order).fillna(0.0)
        table = table[table.any(axis=1)].copy()
        largest = (table["measured_s"] - table["predicted_s"]).abs().idxmax()
        table.loc["step"] = table.sum()
        table = table.assign(gap_s=table["measured_s"] - table["predicted_s"])
        table = table.rename_axis("part").reset_index()
        unlike = (f"the trace may not be of this job: {x}" for x in predicted.mismatches())
        table.attrs = {"largest_gap": largest, "warnings": [*unlike, *predicted.doubts()]}
        return table

    def to_dict(self) -> dict[str, Any]:
        """Return all but the tables, in plain types that `json.dumps` takes."""
        facts = {"path": str(self.path)} | {name: getattr(self, name) for name in _FACTS}
        own = _times_s(self.launched) | {"breakdown_s": self.launched.breakdown_s}
        rest = {"breakdown_s": self.breakdown_s, "launched": own, "warnings": self.warnings}
        return facts | _times_s(self) | rest

    def table(self) -> pd.DataFrame:
        """Return the parts as they are shown: in ms, and those `launched` too where they differ."""
        steps = {"ms": self, "launched ms": self.launched}
        if self.launched.step_time_s > (1 - NOTICED) * self.step_time_s:
            del steps["launched ms"]
        parts_s = {name: x.breakdown_s | {"step": x.step_time_s} for name, x in steps.items()}
        table = pd.DataFrame(parts_s).fillna(0.0) * 1e3
        table = table[table["ms"] > 0].copy()
        table.insert(1, "%", (table["ms"] / self.step_time_s / 10).round(1))
        return table.round(3).rename_axis("part").reset_index()

    def __repr__(self) -> str:
        warnings = (f"warning: {line}" for line in self.warnings)
        return "\n".join([self.title, self.table().to_string(index=False), *warnings])

    def _repr_html_(self) -> str:
        warnings = "".join(f"<p><b>Warning:</b> {escape(line)}</p>" for line in self.warnings)
        table = self.table().to_html(index=False, border=0)
        body = f"<p><b>{escape(self.title)}</b></p>{table}{warnings}"
        return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'


class _Asked(Config):
    steps: Count | None


def _times_s(step: Step) -> dict[str, float]:
    return {name: getattr(step, name) for name in _TIMES}


def read_profile(path: TracePath, *others: TracePath, steps: int | None = None) -> Profile:
    """Read PyTorch's profiler trace of one rank, or of several ranks as files or a folder.

    `steps` is the number of steps in it, where it marks none or marks something else.
    """
    first, *more = read_profiles([path, *others], steps)
    if more:
        raise ConfigError(
            f"{first.path} and {more[0].path} are traces of two runs, or two recordings of one "
            "rank; read each by itself"
        )
    return first


def read_profiles(paths: Iterable[TracePath], steps: int | None = None) -> list[Profile]:
    """Return a profile for each run. Of a rank's several files, the n-th is of the n-th run."""
    steps, skipped = parse(_Asked, {"steps": steps}, "profile").steps, list[str]()
    runs: dict[object, list[Recording]] = defaultdict(list)
    seen: Counter[object] = Counter()
    for file, in_folder in _files(paths):
        try:
            each = read_recording(file, steps)
        except NoGpuEventsError as error:
            if not in_folder:
                raise
            skipped.append(str(error))
            continue
        run = each.device_name, each.world_size
        seen[run, each.rank] += 1
        runs[run, seen[run, each.rank]].append(each)
    if not runs:
        raise ConfigError(skipped[0] if skipped else "no trace is given")
    left_out = [f"skipped {line.partition('; ')[0]}" for line in skipped]
    return [_profile(ranks, left_out) for ranks in runs.values()]


def _files(paths: Iterable[TracePath]) -> Iterator[tuple[Path, bool]]:
    """Yield each file once, and whether it was only found in a folder."""
    seen = set()
    for path in (as_path(each, "a trace is a path") for each in paths):
        files = [path]
        if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises on a long name)
            files = [x for x in sorted(path.rglob("*")) if may_be_trace(x, path)]
            if not files:
                raise ConfigError(f"{path}: holds no trace; its name ends in .json or .json.gz")
        for file in files:
            if (real := os.path.realpath(file)) not in seen:
                seen.add(real)
                yield file, file != path


def may_be_trace(file: Path, folder: Path) -> bool:
    hidden = any(part.startswith(".") for part in file.relative_to(folder).parts)
    return file.suffix.lower() in _ENDINGS and file.is_file() and not hidden


def _profile(ranks: list[Recording], left_out: list[str]) -> Profile:
    ranks = sorted(ranks, key=lambda each: -each.launched.compute_s)
    warnings = [*ranks[0].warnings, *left_out]
    by_step = sorted(ranks, key=lambda each: each.launched.step_time_s)
    least, most = by_step[0], by_step[-1]
    if (ratio := most.launched.step_time_s / least.launched.step_time_s) > _IN_STEP:
        warnings.append(
            f"the step of {most.path.name} is {ratio:.1f} times that of {least.path.name}; check "
            "that the files are ranks of one run"
        )
    fields: dict[str, Any] = vars(ranks[0]) | {"warnings": warnings}
    return Profile(**fields, recordings=ranks)
