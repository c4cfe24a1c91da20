"""Rank the explanations of a run that was slower than predicted.

A gap inside the prediction's own 80% range needs no fault, and is called that first. Most causes
can explain any gap at some size. So each is weighed by the share of its usual sizes that give the
measured time, and an experiment is chosen on which they disagree.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from perfmodel.arrays import Array, integer, scalar
from perfmodel.config import parse
from perfmodel.errors import ConfigError, either
from perfmodel.results.builder import likely_range
from perfmodel.tasks.case import Case
from perfmodel.tasks.serving.config import ServingTask

_FIGURES = ("step_time_s", "tpot_ms", "output_tokens_per_s", "samples_per_s", "e2e_s", "ttft_ms")
_NOISE = 0.02  # between two runs of one job, as a logarithm
_POINTS, _FINE = 9, 400  # sizes that are priced, and that are interpolated
_RARE = 0.03  # the weight of a size beyond the usual ones
_COMPARED = 3  # the likeliest causes, which the experiment must tell apart
_OVERLAPS = ("dp_overlap", "tp_overlap", "ep_overlap", "enable_microbatch")


def _scaled(case: Case, name: str, factor: float) -> Case:
    """Return the case with a constant scaled, for whichever kind of job it is."""
    values = case.constants.values.items()
    return case.changed({f"calibration.{k}": x * factor for k, x in values if k.endswith(name)})


def _slow_nics(case: Case, job: Case, size: float) -> Case:
    return case.changed({"system.nic_gbps_per_gpu": case.system.nic_bytes_per_s * 8e-9 / size})


def _no_overlap(case: Case, job: Case, size: float) -> Case:
    keys = (key for key in _OVERLAPS if key in type(case.task).model_fields)
    return case.changed({f"task.{key}": False for key in keys})


def _slow_input(case: Case, job: Case, size: float) -> Case:
    columns = job.evaluation.columns()
    rate = scalar(columns["samples_per_s"] / job.evaluation.workload.layout.dp) / size
    return case.changed({"task.loader_workers": 1, "task.loader_samples_per_s": rate})


def _slow_gpu(case: Case, job: Case, size: float) -> Case:
    if case.system.network.sites > 1:  # a system of sites takes no fault on one device
        return _scaled(case, ".site_compute", size)
    slow = case.system.network.given().get("slow_gpus") or {}
    return case.changed({"system.network.slow_gpus": {"0": 1 / size, **slow}})


def _uneven_routing(case: Case, job: Case, size: float) -> Case:
    if load := getattr(case.task, "expert_load", None):
        return case.changed({"task.expert_load": 1 + (load - 1) * size})
    return _scaled(case.changed({"task.routing": "real"}), ".imbalance", size)


class Cause(NamedTuple):
    name: str
    planted: Callable[[Case, Case, float], Case]  # in a case, at a size that is relative to a job
    usual: tuple[float, float]  # sizes
    extreme: tuple[float, float]
    words: Callable[[float], str]
    check: str
    steps: tuple[float, ...] = ()  # sizes that have half of the usual ones' weight


CAUSES = (
    Cause(
        "nic_rate",
        _slow_nics,
        (2, 10),
        (1, 100),
        lambda x: f"NICs at {1 / x:.0%} of their rate",
        "run nccl-tests across two nodes",
        (2, 4, 8),  # a link comes up with half its lanes, or a NIC is shared
    ),
    Cause(
        "no_overlap",
        _no_overlap,
        (1, 1),
        (1, 1),
        lambda _: "no traffic runs under compute",
        "look in a profile for kernels beside the collectives",
    ),
    Cause(
        "host",
        lambda case, _, x: _scaled(case, ".site_host", x),
        (2, 6),
        (1, 30),
        lambda x: f"launches take {x:.1f} times as long",
        "look in a profile for gaps between kernels",
    ),
    Cause(
        "input_pipeline",
        _slow_input,
        (1.5, 4),
        (1, 30),
        lambda x: f"loaders supply {1 / x:.0%} of the samples needed",
        "run on synthetic data",
    ),
    Cause(
        "slow_gpu",
        _slow_gpu,
        (1.1, 1.5),
        (1, 4),
        lambda x: f"one GPU at {1 / x:.0%} of its speed",
        "time one large matmul on every GPU",
    ),
    Cause(
        "unbalanced_routing",
        _uneven_routing,
        (0.7, 3),
        (0.1, 20),
        lambda x: f"{x:.1f} times the usual imbalance among experts",
        "force balanced routing",
    ),
)


@dataclass(eq=False)
class _Hypothesis:
    cause: Cause
    job: Case
    figure: str

    def log_figure(self, case: Case, size: float) -> float:
        planted = self.cause.planted(case, self.job, size)
        return float(np.log(scalar(planted.checked().columns()[self.figure])))

    @cached_property
    def sizes(self) -> Array:
        return np.geomspace(*self.cause.extreme, _FINE)

    def curve(self, case: Case) -> Array:
        """Return the figure's logarithm at each of `sizes`."""
        low, high = self.cause.usual
        priced = np.unique(
            [*np.geomspace(low, high, _POINTS), *np.geomspace(*self.cause.extreme, _POINTS)]
        )
        return np.interp(
            np.log(self.sizes), np.log(priced), [self.log_figure(case, x) for x in priced]
        )

    @cached_property
    def job_curve(self) -> Array:
        return self.curve(self.job)

    def weights(self, misses: Array) -> Array:
        """Return the weight of each size, given how far it misses each measurement."""
        usual = (self.sizes >= self.cause.usual[0]) & (self.sizes <= self.cause.usual[1])
        prior = usual / usual.sum()
        if steps := self.cause.steps:
            prior = prior / 2
            prior[np.searchsorted(self.sizes, steps)] += 1 / (2 * len(steps))
        prior = prior + _RARE / _FINE
        return np.asarray(prior * np.exp(-((misses / _NOISE) ** 2).sum(axis=0) / 2))


def explanations(
    case: Case, measured: float | Mapping[str, float], experiment: float | None
) -> dict[str, Any]:
    """Return a measurement beside its prediction, and the faults that would explain the gap."""
    figure, value = _measurement(case, measured)
    columns = {name: scalar(x) for name, x in case.evaluation.columns().items()}
    predicted, ends = columns[figure], likely_range(columns, figure)
    slower = predicted / value if figure.endswith("_per_s") else value / predicted
    gap = {"figure": figure, "measured": value, "predicted": predicted, "range": ends}
    gap["within_range"] = ends is not None and ends[0] <= value <= ends[1]
    if slower < 1 + _NOISE:
        return gap | {"explanations": [], "experiment": None}
    misses = {x: (x.job_curve - np.log(value))[None] for x in _acting(case, figure, predicted)}
    sizes = _ranked(misses)
    keys, outcomes = _best_experiment(case, dict(list(sizes.items())[:_COMPARED]))
    if experiment is not None:
        tried = _tried(case, keys)
        misses = {
            x: np.stack([miss[0], x.curve(tried) - np.log(experiment)])
            for x, miss in misses.items()
        }
    weights = {x: x.weights(miss).sum() for x, miss in misses.items()}
    rows = [
        {
            "cause": x.cause.name,
            "chance": float(weights[x] / max(sum(weights.values()), 1e-300)),
            "size": size,
            "explanation": x.cause.words(size),
            figure: float(np.exp(np.interp(size, x.sizes, x.job_curve))),
            "experiment": x.cause.check,
            "then": outcomes.get(x),
        }
        for x, size in _ranked(misses).items()
    ]
    return gap | {"explanations": rows, "experiment": keys}


def _measurement(case: Case, measured: float | Mapping[str, float]) -> tuple[str, float]:
    from perfmodel.validation.columns import RunMeasurements

    first = "tpot_ms" if isinstance(case.task, ServingTask) else "step_time_s"
    given = dict(measured) if isinstance(measured, Mapping) else {first: measured}
    values, columns = parse(RunMeasurements, given, "measured"), case.evaluation.columns()
    known = [name for name in (first, *_FIGURES) if name in columns]
    for name in known:
        if getattr(values, name) is not None:
            return name, getattr(values, name)
    raise ConfigError(f"measured: give {either(dict.fromkeys(known))}")


def _acting(case: Case, figure: str, predicted: float) -> Iterator[_Hypothesis]:
    for cause in CAUSES:
        hypothesis = _Hypothesis(cause, case, figure)
        try:
            if np.abs(hypothesis.job_curve - np.log(predicted)).max() > _NOISE / 2:
                yield hypothesis
        except ConfigError:  # this kind of job has no such key
            continue


def _ranked(misses: Mapping[_Hypothesis, Array]) -> dict[_Hypothesis, float]:
    """Return each cause with the size that comes nearest, the likeliest first."""
    order = sorted(misses, key=lambda x: (-x.weights(misses[x]).sum(), np.abs(misses[x]).min()))
    return {x: float(x.sizes[(misses[x] ** 2).sum(axis=0).argmin()]) for x in order}


def _tried(case: Case, keys: Mapping[str, Any]) -> Case:
    resized = {"task.dp": None, "task.world_size": None} if "system.num_devices" in keys else {}
    return case.changed({**keys, **resized})


def _experiments(case: Case) -> Iterator[dict[str, Any]]:
    """Yield changes that alter the mix of kernels, traffic, launches and samples."""
    task, evaluation = case.task, case.evaluation
    batch, layout = integer(evaluation.columns()["global_batch"]), evaluation.workload.layout
    if isinstance(task, ServingTask):
        yield from ({"task.batch": max(round(batch * x), 1)} for x in (0.125, 8))
        yield {"task.input_len": 4 * task.input_len}
        return
    replicas = integer(layout.dp)
    yield from ({"task.global_batch": size} for size in (4 * batch, batch // 4))
    yield {"task.micro_batch": 2 * integer(layout.main.micro_batch)}
    if seq_len := getattr(task, "seq_len", None):
        yield from ({"task.seq_len": seq_len // x} for x in (2, 4))
    for share in (replicas, replicas // 2) if replicas > 2 else ():
        fewer = {"system.num_devices": integer(layout.world) // share}
        yield fewer | {"task.global_batch": batch // share}


def _best_experiment(
    case: Case, sizes: Mapping[_Hypothesis, float]
) -> tuple[dict[str, Any], dict[_Hypothesis, float]]:
    """Return the experiment on which the two nearest likely causes are farthest apart."""
    best: tuple[float, dict[str, Any], dict[_Hypothesis, float]] = (-1.0, {}, {})
    for keys in _experiments(case):
        try:
            if not (tried := _tried(case, keys)).checked().columns()["fits"]:
                continue
            logs = {x: x.log_figure(tried, size) for x, size in sizes.items()}
        except ConfigError:
            continue
        apart = min((abs(a - b) for a, b in combinations(logs.values(), 2)), default=0.0)
        if apart > best[0]:
            best = apart, keys, {x: float(np.exp(y)) for x, y in logs.items()}
    return best[1:]
