"""Turn the rows of a table of runs into jobs, and predict them all in a few batches."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from perfmodel.arrays import GIB, Array
from perfmodel.config import Config, with_arrays
from perfmodel.constants import Constants
from perfmodel.errors import ConfigError
from perfmodel.frameworks.conventions import frameworks
from perfmodel.lowering.constraints import enforce
from perfmodel.models.registry import load_model
from perfmodel.models.structure import Model
from perfmodel.systems.cluster import load_system
from perfmodel.tasks.case import Case, load_task
from perfmodel.tasks.serving.config import ServingTask
from perfmodel.tasks.training.config import Task

Row = Mapping[str, Any]

_SYSTEM_KEYS = ("gpu", "num_gpus", "num_devices", "gpus_per_node", "nic_gbps_per_gpu")
_LABELS = ("id", "family", "scored", "sweep", "metric", "source", "assumed", "note", "model")
_DLRM_KEYS = (
    *("dense_features", "bottom_mlp", "top_mlp", "interaction", "cross_layers", "cross_rank"),
    *("num_tables", "embedding_dim", "total_rows", "lookups_per_sample", "table_rows"),
    *("table_lookups", "embedding_dtype"),
)
_VIT_KEYS = ("layers", "hidden", "heads", "ffn", "mlp", "patch", "image_size")
_RESTATED = ("system", "mode", "local_batch", "samples_per_s")
# Numbers that may differ between the rows of one batch.
_ARRAY_KEYS = {
    *("num_devices", "gpus_per_node", "nic_gbps_per_gpu", "seq_len", "global_batch", "micro_batch"),
    *("tp", "pp", "vpp", "cp", "ep", "etp", "dp", "shard_degree"),
    *("input_len", "output_len", "batch"),
}
_TABLE_WORDS = {
    "attention": {"fused": "flash2"},
    "sharding": {
        **dict.fromkeys(("none", "planner", "table_wise+column_wise"), "auto"),
        "hier_auto": "table_row_wise",
    },
}


class TableKind(NamedTuple):
    """One of the four tables."""

    name: str
    marker: str  # the describing column that only this table has
    measured: tuple[str, ...]
    constants: tuple[str, ...]  # the sets that its runs fit


KINDS = (
    TableKind("dlrm", "bottom_mlp", ("step_time_s", "samples_per_s"), ("general",)),
    TableKind("vit", "patch", ("step_time_s", "samples_per_s"), ("general",)),
    TableKind(
        "serving", "input_len", ("ttft_ms", "tpot_ms", "e2e_s", "output_tokens_per_s"), ("serving",)
    ),
    TableKind(
        "training", "global_batch", ("step_time_s", "peak_mem_gib", "oom"), ("training", "memory")
    ),
)


def kind_of(table: pd.DataFrame) -> TableKind:
    for kind in KINDS:
        if kind.marker in table.columns:
            return kind
    markers = ", ".join(f"{kind.marker} ({kind.name})" for kind in KINDS)
    raise ConfigError(f"not a table of runs: its first row must be a header with one of {markers}")


@dataclass(frozen=True, eq=False)
class Runs:
    """A table's rows as batches. A row that cannot be predicted has a reason instead."""

    table: pd.DataFrame
    kind: TableKind
    cases: list[Case | None]
    reasons: list[str]
    batches: list[tuple[list[int], Case]]
    warnings: list[str]

    def column(self, name: str, default: Any = None) -> Array:
        cells = self.table.get(name, [None] * len(self.table))
        return np.array([default if cell is None else cell for cell in cells], dtype=object)

    def numbers(self, name: str) -> Array:
        """A measurement column, with NaN where it is empty."""
        cells = self.column(name, np.nan)
        for index, cell in enumerate(cells):
            if isinstance(cell, str) or cell < 0 or (cell == 0 and name != "oom"):
                raise ConfigError(f"row {index + 1}: {name} = {cell!r}: must be a positive number")
        return cells.astype(float)

    def predict(self, constants: Constants) -> dict[str, Array]:
        """Each measurement column, as (settings of the constants, rows). `oom` is the peak's share
        of the capacity."""
        settings = max(np.size(value) for value in constants.values.values())
        found = {name: np.full((settings, len(self.table)), np.nan) for name in self.kind.measured}
        reserved = np.char.lower(self.column("mem_kind", "allocated").astype(str)) == "reserved"
        for rows, case in self.batches:
            columns = replace(case, constants=constants).evaluation.columns()
            if "oom" in found:
                sizes = columns["reserved_bytes"], columns["allocated_bytes"]
                columns["peak_mem_gib"] = np.where(reserved[rows], *sizes) / GIB
                columns["oom"] = columns["peak_memory_bytes"] / columns["capacity_bytes"]
            for name, values in found.items():
                values[:, rows] = columns.get(name, np.nan)
        return found


def read_runs(table: pd.DataFrame, models: Path | None) -> Runs:
    """`models` is the folder of the configs that the `model` column names; presets also serve."""
    kind = kind_of(table)
    table, warnings = _understood(table, kind)

    @cache
    def model_of(source: str | tuple[tuple[str, Any], ...]) -> Model:
        if isinstance(source, tuple):
            return load_model(dict(source))
        paths = (models / f"{source}.json", models / source) if models else ()
        return load_model(next((path for path in paths if path.exists()), source))

    cases: list[Case | None] = []
    reasons = []
    groups: dict[Any, list[tuple[int, Case]]] = defaultdict(list)
    for index, cells in enumerate(table.to_dict("records")):
        row = {key: value for key, value in cells.items() if value is not None}
        try:
            case = _case(row, kind, model_of)
            enforce(case.evaluation.rules())
        except ConfigError as error:
            cases.append(None)
            reasons.append(str(error))
            continue
        cases.append(case)
        reasons.append("")
        key = (case.model, _shape(case.system), _shape(case.task))
        groups[key if case.batchable else index].append((index, case))
    batches = [([i for i, _ in each], _stack([c for _, c in each])) for each in groups.values()]
    return Runs(table, kind, cases, reasons, batches, warnings)


def _case(row: Row, kind: TableKind, model_of: Callable[[Any], Model]) -> Case:
    own = {"dlrm": _DLRM_KEYS, "vit": _VIT_KEYS}.get(kind.name, ())
    skipped = {*_SYSTEM_KEYS, *_LABELS, *kind.measured, *own, "mem_kind"}
    task = {k: v for k, v in row.items() if k not in skipped}
    for key, words in _TABLE_WORDS.items():
        if key in task:
            task[key] = words.get(str(task[key]).lower(), task[key])
    if own:
        described = {"type": "DLRM" if kind.name == "dlrm" else "ViT"}
        model = model_of(tuple((described | {k: row[k] for k in own if k in row}).items()))
        predicts = str(row.get("mode", "train")).lower().startswith("infer")
        unused = (*_RESTATED, "seq_len", *(("optimizer", "recompute") if predicts else ()))
        task = {key: value for key, value in task.items() if key not in unused}
        task["type"] = "inference" if predicts else "pretrain"
    elif "model" not in row:
        raise ConfigError("'model' is required")
    else:
        model = model_of(str(row["model"]))
        task.setdefault("type", "inference" if kind.name == "serving" else "pretrain")
    system = load_system({key: row[key] for key in _SYSTEM_KEYS if key in row})
    return Case(model, system, load_task(task))


def _understood(table: pd.DataFrame, kind: TableKind) -> tuple[pd.DataFrame, list[str]]:
    """The table in words that perfmodel knows, and a warning for each that it had to leave out."""
    keys = (ServingTask if kind.name == "serving" else Task).model_fields
    known = {
        *keys,
        *_SYSTEM_KEYS,
        *_LABELS,
        *_DLRM_KEYS,
        *_VIT_KEYS,
        *_RESTATED,
        *kind.measured,
        "mem_kind",
    }
    unknown = [name for name in table.columns if name not in known]
    warnings = [f"column '{name}' is not a key, so it is not read" for name in unknown]
    table = table.drop(columns=unknown)
    for role in {"framework", "engine"} & set(table.columns):
        names = {label: _software(str(label).lower(), role) for label in table[role].dropna()}
        warnings += [
            f"{role} '{label}' is not known, so it runs as other"
            for label in names
            if not names[label]
        ]
        table[role] = pd.Series(
            [label and (names[label] or "other") for label in table[role]], dtype=object
        )
    return table, warnings


def _software(label: str, role: str) -> str:
    """Tables may label a release too, as in pytorch-1.12-eager."""
    known = [each for each in frameworks(role) if label == each or label.startswith(f"{each}-")]
    return max(known, key=len, default="")


def _shape(config: Config) -> tuple[tuple[str, str], ...]:
    """What rows must share to be one batch."""
    given = config.given()
    return tuple((key, "" if key in _ARRAY_KEYS else repr(given[key])) for key in sorted(given))


def _stack(cases: list[Case]) -> Case:
    def stacked(configs: list[Any]) -> Any:
        values = {key: [getattr(c, key) for c in configs] for key in configs[0].model_fields_set}
        varied = {
            k: np.array(v, float) for k, v in values.items() if k in _ARRAY_KEYS and len(set(v)) > 1
        }
        return with_arrays(configs[0], varied)

    systems, tasks = [case.system for case in cases], [case.task for case in cases]
    return Case(cases[0].model, stacked(systems), stacked(tasks))
