"""`calibrate`: fit the constants to tables of runs, tables of kernels and nccl-tests output."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from perfmodel.arrays import Array, scalar
from perfmodel.constants import (
    Calibration,
    Constants,
    load_calibration,
    priors,
    save_calibration,
    shipped,
)
from perfmodel.display import Displayed
from perfmodel.errors import ConfigError
from perfmodel.files import Source
from perfmodel.models.structure import Model
from perfmodel.profiles.inputs import Traces, fit_warnings, set_apart
from perfmodel.profiles.profile import Profile
from perfmodel.systems.cluster import System, load_system
from perfmodel.tasks.case import AnyTask
from perfmodel.validation.accuracy import Folder, predict
from perfmodel.validation.causes import confusions, narrowed
from perfmodel.validation.fitting import Unknowns, at_bounds, bearing, fit, fittable, linearised
from perfmodel.validation.inputs import Benchmark, read_inputs
from perfmodel.validation.objective import Objective
from perfmodel.validation.runs import KINDS, WATTS, Runs
from perfmodel.validation.scoring import ranges, score, scored
from perfmodel.validation.site import fit_site
from perfmodel.validation.sources import SourceFit
from perfmodel.validation.tables import Table, places
from perfmodel.validation.watts import WattsFit, has_watts, is_timed

# A user's benchmark is of the very cluster to be predicted, not one sample of many clusters.
_OWN_WEIGHT = 10.0
_WRONG_UNIT = 30.0  # no cluster is this many times off its prediction, but a time in ms for s is
_QUEUED_UNIT = 300.0  # the same for a wait, which is long if a full cache was wrongly predicted


@dataclass(frozen=True, eq=False)
class Fit(Displayed, Constants):
    """Constants to pass as any function's `calibration`, and what fitting them gained."""

    errors: pd.DataFrame  # each table's rows, and its error before and after
    warnings: list[str]  # the files, columns, rows and lines that it left out
    rebuilt: frozenset[str] = frozenset()  # the constants that were fitted from their priors
    sources: Mapping[str, int] = field(default_factory=dict)  # that bear on each of those

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the constants that differ from the shipped ones; for a rebuild, all fitted ones."""
        known = shipped().values
        moved = {
            name: scalar(value)
            for name, value in self.values.items()
            for base in (
                known.get(name, 0),
                priors()[name].value if name in self.rebuilt else value,
            )
            if not np.isclose(scalar(value), base, 1e-4, 0)
        }
        save_calibration(moved, Path(path), self.traced, self.sources)


def calibrate(
    *tables: "Table | Profile",
    models: Folder = None,
    model: Source | Model | None = None,
    system: Source | System | None = None,
    task: Source | AnyTask | None = None,
    steps: int | None = None,
    calibration: Calibration = None,
    from_priors: bool = False,
) -> Fit:
    """Fit the constants that the tables bear on, staying near the shipped ones, or `calibration`.

    A folder stands for the files in it. nccl-tests output needs the `system` that it ran on.
    A profiler's trace gives most with its job, a `model` and a `task`; `steps` is `read_profile`'s.
    `from_priors` starts afresh, as the shipped constants did, and also sets the 80% ranges.
    """
    if from_priors and calibration is not None:
        raise ConfigError("from_priors and calibration are two starting points; give one")
    given = None if system is None else load_system(system)
    others, traces = set_apart(tables, Traces(model, system, task, steps))
    if from_priors and traces.profiles:
        raise ConfigError("from_priors rebuilds the shipped constants, and takes no trace")
    benchmarks, runs, warnings = read_inputs(others, models, given, bool(traces.profiles))
    if not (benchmarks or runs or traces.profiles):
        wanted = "nothing to fit to: give tables of runs or kernels, nccl-tests output, or a trace"
        raise ConfigError("; ".join([wanted, *warnings[:5]]))
    before = base = load_calibration(calibration)
    if from_priors:
        sets = {b.constants for b in benchmarks}.union(*(r.kind.constants for _, r in runs))
        before = base.updated({k: each.value for k, each in priors().items() if each.set in sets})
    for benchmark in benchmarks:
        _check_benchmark_units(benchmark, before)
    for name, table in runs:
        _check_run_units(name, table, before)
        if not from_priors:
            _check_possible(name, table, before)

    if runs and not from_priors:
        warnings += confusions([table for _, table in runs], before)
    # Each says what it adds to those before: the benchmarks' curves, the profiles, whole runs.
    sources: dict[str, int] | None = {} if from_priors else None
    fitted = _fit_curves(benchmarks, before, sources)
    profiled, fits = traces.fitted(before.updated(fitted))
    fitted |= _fit_runs([table for _, table in runs], profiled, sources)
    after = (base if from_priors else profiled).updated(fitted)
    warnings += fit_warnings(fits)
    if from_priors:
        warnings += [f"{name} ends at its bound, {fitted[name]:.3g}" for name in at_bounds(fitted)]
    if benchmarks and base.traced:
        warnings.append("its profiles were fitted to the earlier curves; give their traces again")
    errors = [(b.name, len(b.weights), b.error(before), b.error(after)) for b in benchmarks]
    errors += [(name, len(r.table), _error(r, before), _error(r, after)) for name, r in runs]
    errors += [(x.profile.path.name, x.rows, x.error(before), x.error(after)) for x in fits]
    report = pd.DataFrame(errors, columns=["table", "rows", "error_before", "error_after"])
    rebuilt = frozenset(fitted if from_priors else ())
    return Fit(after.values, report, warnings, rebuilt, sources or {}, traced=after.traced)


def _fit_curves(
    benchmarks: Sequence[Benchmark], start: Constants, sources: dict[str, int] | None
) -> dict[str, float]:
    """A fit from the priors gives `sources`, to be told how many bear on each constant."""
    fitted: dict[str, float] = {}
    for name in ("kernels", "mixers", "collectives"):
        if alike := [each for each in benchmarks if each.constants == name]:
            fitted |= _fit_benchmarks(alike, start.updated(fitted), sources)
    return fitted


def _fit_runs(
    runs: Sequence[Runs], start: Constants, sources: dict[str, int] | None
) -> dict[str, float]:
    fitted: dict[str, float] = {}
    for sets in dict.fromkeys(kind.constants for kind in KINDS):
        if tables := [table for table in runs if table.kind.constants == sets and is_timed(table)]:
            fit_runs = _fit_site if sources is None else partial(_fit_sources, sources=sources)
            fitted |= fit_runs(Objective(tables), start.updated(fitted))
    if metered := list(filter(has_watts, runs)):
        begun = WattsFit if sources is None else WattsFit.from_priors
        fitted |= begun(metered, start.updated(fitted)).values
    return fitted


def _check_run_units(name: str, runs: Runs, constants: Constants) -> None:
    if has_watts(runs):
        ratios = np.where(scored(runs), runs.numbers(WATTS) / predict(runs, constants)[WATTS], 1)
        _check_units(name, runs.table, WATTS, ratios, "set scored to false")
    for column, predicted in runs.predict(constants).items():
        measured = runs.numbers(column)
        ratios = np.where(scored(runs) & (column != "oom"), measured / predicted[0], 1)
        if "_p" in column.removesuffix("_per_s"):  # percentiles are not fitted
            continue
        if column == "ttft_ms":  # a queue can make it any length
            queues = np.isin(runs.column("mode"), ("concurrency", "offline", "rate"))
            ratios = np.where(queues & (ratios > 1 / _QUEUED_UNIT), 1, ratios)
            ratios[runs.column("mode") == "rate"] = 1  # and near capacity, the prediction too
        _check_units(name, runs.table, column, ratios, "set scored to false")


def _check_possible(name: str, runs: Runs, constants: Constants) -> None:
    """Refuse a step that is quicker than the datasheet allows, which no fit could reach."""
    sites = {key: 0.0 for key, prior in priors().items() if prior.set == "site"}
    least_s = runs.predict(constants.updated(sites), scored(runs)).get("step_time_s")
    if least_s is None:
        return
    measured_s = runs.numbers("step_time_s")
    if (too_quick := scored(runs) & (measured_s < least_s[0])).any():
        row = int(too_quick.argmax())
        raise ConfigError(
            f"{name}: {places(runs.table)[row]}: step_time_s = {measured_s[row]:g}, but at the "
            f"datasheet's peak rates this job takes {least_s[0][row]:.3g}; check that the time is "
            "of a whole optimizer step and that the keys describe it, or set scored to false"
        )


def _check_benchmark_units(benchmark: Benchmark, constants: Constants) -> None:
    name, table = benchmark.name, benchmark.table
    ratios = np.where(benchmark.weights > 0, np.exp(-benchmark.residuals(constants)), 1)
    timed = table["time_us"].notna()
    _check_units(name, table, "time_us", np.where(timed, ratios, 1), "remove it")
    _check_units(name, table, "reported_gbytes_per_s", np.where(timed, 1, 1 / ratios), "remove it")


def _check_units(name: str, table: pd.DataFrame, column: str, ratios: Array, way_out: str) -> None:
    """`ratios` are measured over predicted."""
    if (off := (ratios > _WRONG_UNIT) | (ratios < 1 / _WRONG_UNIT)).any():
        row = int(off.argmax())
        measured = table[column].iloc[row]
        raise ConfigError(
            f"{name}: {places(table)[row]}: {column} = {measured:g}, where "
            f"{measured / ratios[row]:.3g} is predicted; check its unit and its keys, or {way_out}"
        )


def _error(runs: Runs, constants: Constants) -> float:
    scores = score(runs, predict(runs, constants)).scores
    return scores.get("error", scores.get("memory_error", scores.get("power_error", np.nan)))


def _fit_benchmarks(
    tables: Sequence[Benchmark], centre: Constants, sources: dict[str, int] | None
) -> dict[str, float]:
    def residuals(constants: Constants) -> Array:
        settings = max(np.size(value) for value in constants.values.values())
        each = [np.broadcast_to(t.residuals(constants), (settings, len(t.weights))) for t in tables]
        return np.concatenate(each, axis=1)

    weights = np.concatenate([table.weights for table in tables])
    unknowns = Unknowns.around(centre, fittable(tables[0].constants))
    if sources is None:
        return fit(residuals, _OWN_WEIGHT * weights, unknowns, centre)
    found = fit(residuals, weights, unknowns, centre)
    named = np.concatenate([x.table.get("source", [x.name] * len(x.table)) for x in tables])
    slopes = linearised(residuals, list(found), centre.updated(found))[1]
    sources |= dict(zip(found, bearing(slopes, weights, named.astype(str)).tolist(), strict=True))
    return found


def _fit_sources(
    objective: Objective, base: Constants, sources: dict[str, int]
) -> dict[str, float]:
    found = SourceFit(objective, base).run()
    sources |= found.source_counts()
    left_out = map(score, objective.tables, found.left_out())
    return found.values() | ranges(pd.concat(each.rows for each in left_out), base)


def _fit_site(objective: Objective, centre: Constants) -> dict[str, float]:
    found = fit_site(objective, centre)
    return found | narrowed(objective.tables, centre.updated(found))
