"""`calibrate`: fit the constants to tables of runs, tables of kernels and nccl-tests output."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from perfmodel.arrays import Array, scalar
from perfmodel.constants import (
    Calibration,
    Constants,
    load_calibration,
    save_calibration,
    shipped,
    unfitted,
)
from perfmodel.errors import ConfigError
from perfmodel.files import Source, read_text
from perfmodel.systems.cluster import System, load_system
from perfmodel.validation import collectives, kernels
from perfmodel.validation.accuracy import Folder, load_runs, predict
from perfmodel.validation.fitting import Residuals, fit, fittable
from perfmodel.validation.objective import Objective
from perfmodel.validation.runs import KINDS, Runs
from perfmodel.validation.scoring import ranges, score, scored
from perfmodel.validation.tables import Table, read_table

# A user's benchmark is of the very cluster to be predicted, not one sample of many clusters.
_OWN_WEIGHT = 10.0
_WRONG_UNIT = 30.0  # no cluster is this many times off its prediction, but a time in ms for s is


@dataclass(frozen=True, eq=False)
class Fit(Constants):
    """Constants to pass as any function's `calibration`, and what fitting them gained."""

    errors: pd.DataFrame  # each table's rows, and its error before and after
    warnings: list[str]  # the columns and rows that it left out
    whole: bool = False  # rebuilt from the priors, so it owes nothing to the shipped values

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the constants that differ from the shipped ones; for a rebuild, all fitted ones."""
        base = unfitted() if self.whole else shipped()
        values = {name: scalar(value) for name, value in self.values.items()}
        moved = {name: x for name, x in values.items() if not np.isclose(x, base(name), 1e-4, 0)}
        save_calibration(moved, Path(path))


class _Benchmark(NamedTuple):
    name: str
    constants: str  # the set that it fits
    residuals: Residuals
    weights: Array

    def error(self, constants: Constants) -> float:
        return float(np.nanmedian(np.abs(np.expm1(self.residuals(constants)))))


def calibrate(
    *tables: Table,
    models: Folder = None,
    system: Source | System | None = None,
    calibration: Calibration = None,
    from_priors: bool = False,
) -> Fit:
    """Fit the constants that the tables bear on, staying near the shipped ones, or `calibration`.

    A folder stands for the tables in it. nccl-tests output needs the `system` that it ran on.
    `from_priors` starts afresh, as the shipped constants did, and also sets the 80% ranges.
    """
    if from_priors and calibration is not None:
        raise ConfigError("from_priors and calibration are two starting points; give one")
    inputs = [each for table in tables for each in _read(table, models, system)]
    if not inputs:
        raise ConfigError("nothing to fit to: give tables of runs or kernels, or nccl-tests output")
    before = after = unfitted() if from_priors else load_calibration(calibration)
    benchmarks = [each for each in inputs if isinstance(each, _Benchmark)]
    runs = [each for each in inputs if not isinstance(each, _Benchmark)]

    for name, table in runs:
        _check_units(name, table, before)

    # Runs are fitted last, since their constants say what they add to the benchmarks' curves.
    for name in ("kernels", "collectives"):
        if alike := [each for each in benchmarks if each.constants == name]:
            after = after.updated(_fit_benchmarks(alike, after, 1 if from_priors else _OWN_WEIGHT))
    for sets in dict.fromkeys(kind.constants for kind in KINDS):
        if tables_of_set := [table for _, table in runs if table.kind.constants == sets]:
            objective = Objective(tables_of_set)
            after = after.updated(objective.fit(after))
            after = after.updated(_ranges(objective, after) if from_priors else {})

    errors = [(b.name, len(b.weights), b.error(before), b.error(after)) for b in benchmarks]
    errors += [(name, len(r.table), _error(r, before), _error(r, after)) for name, r in runs]
    report = pd.DataFrame(errors, columns=["table", "rows", "error_before", "error_after"])
    warnings = [f"{name}: {each}" for name, table in runs for each in _left_out(table)]
    return Fit(after.values, report, warnings, from_priors)


def _left_out(runs: Runs) -> Iterator[str]:
    yield from runs.warnings
    for index, reason in enumerate(runs.reasons):
        if reason:
            yield f"row {index + 1} is not fitted: {reason}"


def _check_units(name: str, runs: Runs, constants: Constants) -> None:
    for column, predicted in predict(runs, constants).items():
        measured = runs.numbers(column)
        ratios = measured / predicted
        off = ((ratios > _WRONG_UNIT) | (ratios < 1 / _WRONG_UNIT)) & scored(runs)
        if off.any() and column not in ("ttft_ms", "oom"):  # a queue can make TTFT any length
            row = int(off.argmax())
            raise ConfigError(
                f"{name}: row {row + 1}: {column} = {measured[row]:g}, where {predicted[row]:.3g} "
                "is predicted; check its unit and its keys, or set scored to false"
            )


def _error(runs: Runs, constants: Constants) -> float:
    scores = score(runs, predict(runs, constants), constants).scores
    return scores.get("error", scores.get("memory_error", np.nan))


def _fit_benchmarks(
    tables: Sequence[_Benchmark], centre: Constants, trust: float
) -> dict[str, float]:
    def residuals(constants: Constants) -> Array:
        settings = max(np.size(value) for value in constants.values.values())
        each = [np.broadcast_to(t.residuals(constants), (settings, len(t.weights))) for t in tables]
        return np.concatenate(each, axis=1)

    weights = trust * np.concatenate([table.weights for table in tables])
    return fit(residuals, weights[None], fittable(tables[0].constants), centre)[0]


def _ranges(objective: Objective, constants: Constants) -> dict[str, float]:
    left_out = zip(objective.tables, objective.left_out(constants), strict=True)
    return ranges(pd.concat(score(runs, each, constants).rows for runs, each in left_out))


def _read(
    table: Table, models: Folder, system: Source | System | None
) -> Iterator[_Benchmark | tuple[str, Runs]]:
    path = None if isinstance(table, pd.DataFrame) else Path(table)
    if path and path.is_dir():
        for file in sorted(path.rglob("*.csv")):
            columns = set(read_table(file).columns)
            if "time_us" in columns or any({k.marker, k.measured[0]} <= columns for k in KINDS):
                yield from _read(file, models, system)
        return
    name = path.name if path else "table"
    if path and "busbw" in read_text(path):
        if system is None:
            raise ConfigError(f"{path}: nccl-tests output needs the system that it ran on")
        frame = collectives.read_nccl_tests(path, load_system(system))
    else:
        frame = read_table(table)
    try:
        if "time_us" in frame:
            yield _benchmark(name, _marked_fit(frame, path).infer_objects())
        else:
            yield name, _measured(load_runs(table, models))
    except ConfigError as error:
        raise ConfigError(f"{name}: {error}") from None


def _measured(runs: Runs) -> Runs:
    usable = np.array(runs.reasons) == ""
    if not usable.any():
        raise ConfigError(f"no row can be predicted; the first: {runs.reasons[0]}")
    if not any(np.isfinite(runs.numbers(name)[usable]).any() for name in runs.kind.measured):
        raise ConfigError(f"no row has a measurement; fill in {runs.kind.measured[0]}")
    return runs


def _marked_fit(frame: pd.DataFrame, path: Path | None) -> pd.DataFrame:
    """A sources.csv beside a table may keep some sources out of the fit, by their `use`."""
    if path is None or "source" not in frame or not path.with_name("sources.csv").is_file():
        return frame
    sources = read_table(path.with_name("sources.csv")).reindex(columns=["source", "use"])
    kept_out = sources["source"][sources["use"].notna() & (sources["use"] != "fit")]
    return frame[~frame["source"].isin(kept_out)].reset_index(drop=True)


def _benchmark(name: str, frame: pd.DataFrame) -> _Benchmark:
    residuals: Callable[[pd.DataFrame], Residuals]
    if "tokens_per_gpu" in frame:
        residuals = collectives.dispatch_residuals
    elif "size_bytes" in frame:
        residuals = collectives.collective_residuals
    else:
        return _Benchmark(name, "kernels", kernels.kernel_residuals(frame), kernels.weights(frame))
    return _Benchmark(name, "collectives", residuals(frame), collectives.weights(frame))
