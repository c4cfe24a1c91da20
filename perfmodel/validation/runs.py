"""Turn the rows of a table of runs into jobs, and predict them all in a few batches."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple, get_args

import numpy as np
import pandas as pd

from perfmodel.arrays import GIB, Array, Num, collapsed
from perfmodel.config import Config, parse
from perfmodel.constants import Constants
from perfmodel.errors import ConfigError
from perfmodel.frameworks.conventions import frameworks
from perfmodel.lowering.constraints import enforce
from perfmodel.models.loading import load_model
from perfmodel.models.structure import Model
from perfmodel.systems.cluster import load_system
from perfmodel.tasks.case import Case, load_task
from perfmodel.tasks.serving.config import ALIASES, ServingTask
from perfmodel.tasks.serving.metrics import Serving
from perfmodel.tasks.training.config import Task
from perfmodel.validation import columns
from perfmodel.validation.batches import in_batches
from perfmodel.validation.replays import NearbyReplays
from perfmodel.validation.rl_steps import PHASE, RLSteps
from perfmodel.validation.tables import LABELS, checked, is_placeholder, unread

Row = Mapping[str, Any]
Factors = Mapping[str, Array]  # on some constants, with one for each row of a table

WATTS = "gpu_power_w"  # a run of any kind may measure it
_LEAST_MS = 1e-9  # a mode without prefill has no TTFT
_SYSTEM_KEYS = (
    *("gpu", "num_gpus", "num_devices", "gpus_per_node", "nic_gbps_per_gpu"),
    *("host_memory_gib", "host_gbytes_per_s", "host_update_gparams_per_s"),
    *("packing", "ranks_per_node", "mtbf_gpu_hours", "checkpoint_gbytes_per_s"),
    *("power_limit_w", "host_speed", "peer_access", "stage_gpus"),
)
_DLRM_KEYS = (
    *("dense_features", "bottom_mlp", "top_mlp", "interaction", "cross_layers", "cross_rank"),
    *("num_tables", "embedding_dim", "total_rows", "lookups_per_sample", "table_rows"),
    *("table_lookups", "embedding_dtype"),
)
_VIT_KEYS = ("layers", "hidden", "heads", "ffn", "mlp", "patch", "image_size")
_TABLE_WORDS = {
    "attention": {"fused": "flash2"},
    "sharding": {
        **dict.fromkeys(("none", "planner", "table_wise+column_wise"), "auto"),
        "hier_auto": "table_row_wise",
    },
}


class TableKind(NamedTuple):
    """One kind of table."""

    name: str
    marker: str  # the describing column that only this table has
    measured: tuple[str, ...]
    constants: tuple[str, ...]  # the sets that its runs fit
    run: type[Config]  # its columns that are no config's keys
    model_keys: tuple[str, ...] = ()


_RATES = ("step_time_s", "samples_per_s")
_LATENCIES = get_args(columns.ServingMetric)
_STEPS = ("step_time_s", "peak_mem_gib", "oom")
# Only JSON Lines hold these. A file's own table adds the phases that it measures.
RL = TableKind("rl", "samples_per_step", ("step_time_s",), ("rl",), columns.RLRun)
KINDS = (
    TableKind("dlrm", "bottom_mlp", _RATES, ("general",), columns.DescribedRun, _DLRM_KEYS),
    TableKind("vit", "patch", _RATES, ("general",), columns.DescribedRun, _VIT_KEYS),
    TableKind("serving", "input_len", _LATENCIES, ("serving",), columns.ServingRun),
    TableKind("training", "global_batch", _STEPS, ("training", "memory"), columns.TrainingRun),
    RL,
)
# What engines log as they start. Only JSON Lines hold it, and no constant is fitted to it.
CAPACITY = TableKind(
    "capacity", "", (*get_args(columns.CapacityMetric), "starts"), (), columns.CapacityRun
)


def kind_of(table: pd.DataFrame) -> TableKind:
    if RL.marker in table.columns:
        raise ConfigError("RL runs have nested keys: give them as JSON Lines, in a .jsonl file")
    for kind in KINDS:
        if kind.marker in table.columns:
            return kind
    markers = ", ".join(f"{kind.marker} ({kind.name})" for kind in KINDS)
    raise ConfigError(f"not a table of runs: its header must have one of {markers}")


@dataclass(frozen=True, eq=False)
class Runs:
    """A table's rows as batches. A row that cannot be predicted has a reason instead."""

    table: pd.DataFrame
    kind: TableKind
    cases: list[Case | None]
    reasons: list[str]
    batches: list[tuple[list[int], Case]]
    warnings: list[str]
    uses_folder: bool  # whether a row's model is from the folder of configs

    def column(self, name: str, default: Any = None) -> Array:
        cells = self.table.get(name, [None] * len(self.table))
        return np.array([default if cell is None else cell for cell in cells], dtype=object)

    def numbers(self, name: str) -> Array:
        """A measurement column, with NaN where it is empty."""
        return self.column(name, np.nan).astype(float)

    @cached_property
    def uncapped(self) -> Array:
        """The place of the row that each one's `uncapped` names; -1 where there is none."""
        places = {str(x): at for at, x in enumerate(self.column("id")) if x is not None}
        return np.array([places.get(str(x), -1) for x in self.column("uncapped", "")])

    @property
    def only_in_ratio(self) -> Array:
        """Which rows name an uncapped run, or are one. Only their ratios are to be trusted."""
        named = np.isin(np.arange(len(self.table)), self.uncapped)
        return np.asarray(named | (self.column("uncapped", "") != ""))

    @cached_property
    def _nearby(self) -> dict[int, NearbyReplays]:
        return {rows[0]: NearbyReplays(case) for rows, case in self.batches if case.replayed}

    @cached_property
    def _rl_steps(self) -> dict[int, RLSteps]:
        return {rows[0]: RLSteps(case) for rows, case in self.batches}

    @property
    def _further_columns(self) -> list[str]:
        """Those that `validate` gives beside the measured ones."""
        if self.kind is CAPACITY:
            return []
        ranged = [x for x in self.kind.measured if x != "oom" and not x.startswith(PHASE)]
        ends = [f"{x}_{end}" for x in ranged for end in ("low", "high")]
        return [*ends, *(CAPACITY.measured if self.kind.name == "serving" else ()), WATTS]

    def predict(
        self,
        constants: Constants,
        only: Array | None = None,
        factors: Factors | None = None,
        ranged: bool = False,
    ) -> dict[str, Array]:
        """Each measurement column, as (settings of the constants, rows). `oom` is the peak's share
        of the capacity. Rows that `only` does not mark may be left out. `ranged` adds each
        column's `_low` and `_high`."""
        settings = max(np.size(value) for value in constants.values.values())
        names = [*self.kind.measured, *(self._further_columns if ranged else ())]
        found = {name: np.full((settings, len(self.table)), np.nan) for name in names}
        reserved = self.column("mem_kind") == "reserved"
        for rows, case in self.batches:
            if only is not None and not only[rows].any():
                continue
            own = constants.updated(
                {k: constants(k) * collapsed(x[rows]) for k, x in (factors or {}).items()}
            )
            if self.kind.name == "rl":
                figures = self._rl_steps[rows[0]].columns(own, self.kind.measured)
            elif settings > 1 and case.replayed:
                figures = self._nearby[rows[0]].columns(own)
            else:
                evaluation = replace(case, constants=own).evaluation
                figures = evaluation.columns()
                if "kv_gib" in found and isinstance(evaluation, Serving):
                    cache = evaluation.state.cache
                    figures |= {"kv_gib": cache.pool_bytes / GIB, "starts": cache.max_requests > 0}
            if "oom" in found:
                sizes = figures["reserved_bytes"], figures["allocated_bytes"]
                figures["peak_mem_gib"] = np.where(reserved[rows], *sizes) / GIB
                figures["oom"] = figures["peak_memory_bytes"] / figures["capacity_bytes"]
            for name in names:
                found[name][:, rows] = _figure(name, figures, constants)
        return found


def _figure(name: str, figures: Mapping[str, Num], constants: Constants) -> Num:
    column, _, end = name.rpartition("_")
    if name in figures or column not in figures:
        return figures.get(name, np.nan)
    if column == "peak_mem_gib":
        return figures[column] * constants(f"usual_{end}", "memory")
    mean = (
        "ttft_ms" if column.startswith("ttft") else "tpot_ms"
    )  # a percentile has its mean's range
    return figures[column] * figures[f"{mean}_{end}"] / np.maximum(figures[mean], _LEAST_MS)


def read_runs(table: pd.DataFrame, models: Path | None) -> Runs:
    """`models` is the folder of the configs that the `model` column names; presets also serve."""
    kind = kind_of(table)
    if table.empty:
        raise ConfigError("the table has no rows")
    table, warnings = _understood(table, kind)

    @cache
    def model_of(source: str | tuple[tuple[str, Any], ...]) -> Model:
        if isinstance(source, tuple):
            return load_model(dict(source))
        return load_model(in_folder(source, models) or source)

    rows = table.to_dict("records")
    names = () if kind.model_keys else {row.get("model") for row in rows}
    uses_folder = any(in_folder(str(name), models) for name in names)

    def case_of(index: int) -> Case:
        row = {str(k): v for k, v in rows[index].items() if v is not None}
        for key in row.keys() & {"teacher", "reference"}:
            row[key] = in_folder(str(row[key]), models) or row[key]
        return _case(row, kind, model_of)

    return assembled(rows, kind, case_of, warnings, uses_folder)


def assembled(
    rows: list[dict[Any, Any]],
    kind: TableKind,
    case_of: Callable[[int], Case],
    warnings: list[str],
    uses_folder: bool,
) -> Runs:
    cases, reasons = {}, {}
    for index, row in enumerate(rows):
        try:
            own = {key: row[key] for key in kind.run.model_fields if row.get(key) is not None}
            row.update(parse(kind.run, own, "run"))
            case = case_of(index)
            enforce(case.evaluation.rules())
            row["mode"] = getattr(case.task, "mode", row["mode"])
        except ConfigError as error:
            reasons[index] = str(error)
            continue
        cases[index] = case
        if (metric := row["metric"]) in kind.measured and row[metric] is None:
            warnings.append(f"row {index + 1} is not scored: its metric, {metric}, is empty")
    ids = {str(row.get("id")) for row in rows}
    warnings += [
        f"row {index + 1} is not scored: no run of its kind has the id {name!r}, its uncapped one"
        for index, row in enumerate(rows)
        if (name := row.get("uncapped")) is not None and str(name) not in ids
    ]
    batches, failures = in_batches(cases)
    reasons |= failures
    return Runs(
        pd.DataFrame([{**dict.fromkeys(kind.run.model_fields), **x} for x in rows], dtype=object),
        kind,
        [None if index in reasons else cases[index] for index in range(len(rows))],
        [reasons.get(index, "") for index in range(len(rows))],
        batches,
        warnings,
        uses_folder,
    )


def in_folder(name: str, models: Path | None) -> Path | None:
    paths = (models / f"{name}.json", models / name) if models else ()
    return next(filter(os.path.exists, paths), None)  # Path.exists raises on a long name


def _case(row: Row, kind: TableKind, model_of: Callable[[Any], Model]) -> Case:
    task = {key: value for key, value in row.items() if key in _task_keys(kind)}
    for key, words in _TABLE_WORDS.items():
        if key in task:
            task[key] = words.get(str(task[key]).lower(), task[key])
    if kind.name == "serving":
        task = {"type": "inference", **({"mode": row["mode"]} if "mode" in row else {})} | task
    elif "mode" in row:
        infers = row["mode"].startswith("infer")
        task.setdefault("type", "inference" if infers else "pretrain")
        if infers != (str(task["type"]).lower() == "inference"):
            raise ConfigError(f"mode = {row['mode']} and type = {task['type']} disagree; keep one")
        for key in ("optimizer", "recompute") if infers and kind.model_keys else ():
            parse(Task, {key: task.pop(key)} if key in task else {}, "task")
    if kind.model_keys:
        described = {key: row[key] for key in kind.model_keys if key in row}
        model = model_of((("type", "DLRM" if kind.name == "dlrm" else "ViT"), *described.items()))
    elif "model" not in row:
        raise ConfigError("'model' is required")
    else:
        model = model_of(str(row["model"]))
    system = load_system({key: row[key] for key in _SYSTEM_KEYS if key in row})
    return Case(model, system, load_task(task))


@cache
def _task_keys(kind: TableKind) -> set[str]:
    keys = {*ServingTask.model_fields, *ALIASES} if kind.name == "serving" else {*Task.model_fields}
    return keys.difference(LABELS, kind.run.model_fields, kind.model_keys)


def _understood(table: pd.DataFrame, kind: TableKind) -> tuple[pd.DataFrame, list[str]]:
    """The table in words that perfmodel knows, and a warning for each that it had to leave out."""
    scoring = ["scored", *kind.measured, WATTS]
    keys = {*_task_keys(kind), *_SYSTEM_KEYS, *kind.model_keys, *kind.run.model_fields}
    known = {*keys, *scoring, *LABELS, "model"}
    if kind.name != "rl" and "objective" not in table:  # it cites the run, and names no model
        known.discard("reference")
    warnings = unread(table, known)
    table = table[[name for name in table if name in known]].copy()
    for name in table.columns.intersection([*kind.measured, WATTS]):
        if (absent := table[name].map(is_placeholder)).any():
            warnings.append(
                f"row {absent.argmax() + 1}: {name} = {table[name][absent].iloc[0]!r} is taken as "
                f"not measured ({absent.sum()} in all)"
            )
            table.loc[absent, name] = None
    measured = checked(table, columns.RunMeasurements)[scoring]
    table[scoring] = measured.astype(object).where(measured.notna(), None)
    role = "engine" if kind.name == "serving" else "framework"
    for key in table.columns.intersection(["framework", "engine"]):
        cells = [_software(label, role) for label in table[key]]
        warnings += [
            f"{key} '{label}' is not known, so it runs as other"
            for label in dict.fromkeys(
                old for old, new in zip(table[key], cells, strict=True) if new == ""
            )
        ]
        table[key] = pd.Series(["other" if cell == "" else cell for cell in cells], dtype=object)
    return table, warnings


def _software(label: Any, role: str) -> Any:
    """Tables may label a release too, as in pytorch-1.12-eager. An unknown name gives ""."""
    if not isinstance(label, str) or is_placeholder(label) or label.startswith("#"):
        return label  # no name at all, so the task's own check speaks
    with suppress(ConfigError):
        return getattr(parse(ServingTask if role == "engine" else Task, {role: label}, role), role)
    known = [each for each in frameworks(role) if label.lower().startswith(f"{each}-")]
    return max(known, key=len, default="")
