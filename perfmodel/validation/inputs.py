"""What `calibrate` is given, sorted into tables of runs and benchmarks."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from perfmodel.arrays import Array
from perfmodel.constants import Constants
from perfmodel.errors import ConfigError, either
from perfmodel.files import read_text
from perfmodel.profiles.inputs import names_a_trace
from perfmodel.systems.cluster import System
from perfmodel.validation import collectives, columns, kernels, mixers, nccl_tests
from perfmodel.validation.accuracy import Folder, is_lines, load_runs, unused_models
from perfmodel.validation.fitting import Residuals
from perfmodel.validation.runs import KINDS, WATTS, Runs
from perfmodel.validation.scoring import scored
from perfmodel.validation.tables import LABELS, Table, checked, name_of, naming, read_table, unread

_SOURCES = "sources.csv"


class Benchmark(NamedTuple):
    name: str
    constants: str  # the set that it fits
    table: pd.DataFrame
    residuals: Residuals
    weights: Array
    warnings: list[str]

    def error(self, constants: Constants) -> float:
        return float(np.nanmedian(np.abs(np.expm1(self.residuals(constants)))))


class Inputs(NamedTuple):
    benchmarks: list[Benchmark]
    runs: list[tuple[str, Runs]]
    warnings: list[str]


class _NothingToFitError(ConfigError):
    """A file without a usable measurement. In a folder it is skipped."""


def read_inputs(
    tables: Sequence[Table], models: Folder, system: System | None, profiled: bool = False
) -> Inputs:
    """With `profiled`, there are traces too, which have a use for the system."""
    found = Inputs([], [], [])
    for table, in_folder in _files(tables, found.warnings):
        name = Path(name_of(table)).name
        try:
            each = _read(table, name, models, system, in_folder)
        except _NothingToFitError as error:
            if not in_folder:
                raise ConfigError(f"{name_of(table)}: {error}") from None
            found.warnings.append(f"{name_of(table)} is skipped: {error}")
            continue
        if isinstance(each, Benchmark):
            found.benchmarks.append(each)
            found.warnings.extend(f"{name}: {text}" for text in each.warnings)
        else:
            found.runs.extend((name, runs) for runs in each)
            found.warnings.extend(f"{name}: {text}" for runs in each for text in _left_out(runs))
    found.warnings.extend(unused_models(models, [runs for _, runs in found.runs]))
    if system and not (profiled or any(x.table.index.name == "line" for x in found.benchmarks)):
        found.warnings.append(
            f"the system (-s) {system.name or system.gpu.name} has no effect: it is for "
            "nccl-tests output and traces, and a table's rows name their own"
        )
    return found


def _files(tables: Sequence[Table], warnings: list[str]) -> Iterator[tuple[Table, bool]]:
    """Each table once, and whether it was only found in a folder."""
    seen = set()
    for table in tables:
        if isinstance(table, pd.DataFrame):
            yield table, False
            continue
        path = Path(name_of(table))
        for file in _contents(path) if path.is_dir() else [path]:
            if file.resolve() in seen:
                warnings.append(f"{file} is given twice, and counts once")
            else:
                seen.add(file.resolve())
                yield file, file != path


def _contents(folder: Path) -> Iterator[Path]:
    """All files but hidden ones, traces, and those that tables refer to."""
    for file in sorted(folder.rglob("*")):
        parts = file.relative_to(folder).parts
        referred_to = file.name == _SOURCES or ("models" in parts and file.suffix == ".json")
        hidden = any(x.startswith(".") for x in parts)
        if file.is_file() and not (referred_to or hidden or names_a_trace(file)):
            yield file


def _read(
    table: Table, name: str, models: Folder, system: System | None, in_folder: bool
) -> Benchmark | list[Runs]:
    path = None if isinstance(table, pd.DataFrame) else Path(name_of(table))
    if is_lines(table):
        return _measured(load_runs(table, models))
    if path and _is_log(path, in_folder):
        if system is None:
            raise _NothingToFitError("nccl-tests output needs the system that it ran on (-s)")
        frame, warnings = collectives.read_nccl_tests(path, system)
        if frame.empty:
            raise _NothingToFitError(f"no usable nccl-tests results: {'; '.join(warnings[:3])}")
    elif path and in_folder and path.suffix.lower() not in (".csv", ".tsv"):
        raise _NothingToFitError("neither a .csv or .tsv table nor nccl-tests output")
    else:
        frame = columns.with_time_us(read_table(table))
        if {"time_us", "reported_gbytes_per_s"}.isdisjoint(frame):
            if not any(kind.marker in frame for kind in KINDS):
                markers = ", ".join(kind.marker for kind in KINDS)
                raise _NothingToFitError(f"it has no column time_us, nor one of {markers}")
            return _measured(load_runs(table, models))
        frame, warnings = _marked_fit(frame, path)
    with naming(name_of(table)):
        return _benchmark(name, frame, warnings)


def _is_log(path: Path, in_folder: bool) -> bool:
    if in_folder and path.suffix == ".json":  # to read an earlier fit would bar writing over it
        return False
    try:
        return nccl_tests.is_output(read_text(path))
    except ConfigError:
        return False


def _measured(tables: list[Runs]) -> list[Runs]:
    if all(reason for runs in tables for reason in runs.reasons):
        raise _NothingToFitError(f"no row can be predicted; the first: {tables[0].reasons[0]}")

    def fitted(runs: Runs) -> list[str]:
        return [name for name in (*runs.kind.measured, WATTS) if name != "samples_per_s"]

    if not (tables := [runs for runs in tables if runs.kind.constants]):
        raise _NothingToFitError("it holds KV capacities, which validate scores and no fit moves")

    def has_some(runs: Runs) -> bool:
        usable = (np.array(runs.reasons) == "") & scored(runs)
        return any(np.isfinite(runs.numbers(name)[usable]).any() for name in fitted(runs))

    if not (measured := list(filter(has_some, tables))):
        raise _NothingToFitError(
            f"no scored row has a measurement; fill in {either(fitted(tables[0]))}"
        )
    return measured


def _left_out(runs: Runs) -> Iterator[str]:
    yield from runs.warnings
    for index, reason in enumerate(runs.reasons):
        if reason:
            yield f"row {index + 1} is not fitted: {reason}"


def _marked_fit(frame: pd.DataFrame, path: Path | None) -> tuple[pd.DataFrame, list[str]]:
    """A sources.csv beside a table may keep some sources out of the fit, by their `use`."""
    if path is None or "source" not in frame or not (file := path.with_name(_SOURCES)).is_file():
        return frame, []
    sources = read_table(file)
    with naming(str(file)):
        sources = checked(sources, columns.SourceRow)
    out = frame["source"].isin(sources["source"][sources["use"] != "fit"])
    text = f"{_SOURCES} keeps {out.sum():,} of {len(out):,} rows out of the fit"
    if out.all():
        raise _NothingToFitError(text)
    return frame[~out], [text] * bool(out.any())


def _benchmark(name: str, given: pd.DataFrame, warnings: list[str]) -> Benchmark:
    schema = columns.nearest(given, columns.BENCHMARKS)
    table = columns.timings(given, schema)
    warnings = warnings + unread(given, {*schema.model_fields, *LABELS})
    if issubclass(schema, columns.KernelRow):
        fits, residuals, weights = "kernels", kernels.kernel_residuals, kernels.weights(table)
    elif issubclass(schema, columns.MixerRow):
        fits, residuals, weights = "mixers", mixers.mixer_residuals, mixers.weights(table)
        if hosted := (weights == 0).sum():
            warnings.append(f"{hosted:,} of {len(table):,} rows time the host, and are not fitted")
    else:
        fits, weights = "collectives", collectives.weights(table)
        dispatch = schema is columns.DispatchRow
        residuals = collectives.dispatch_residuals if dispatch else collectives.collective_residuals
    if not weights.any():
        warnings.append("no row is fitted: real jobs do not run these kernels at these shapes")
    return Benchmark(name, fits, table, residuals(table), weights, warnings)
