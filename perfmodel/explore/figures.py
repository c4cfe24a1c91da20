"""The figures of a row of a sweep or a search, with or without the parts of its step."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from perfmodel.arrays import Array, Num
from perfmodel.errors import ConfigError
from perfmodel.results.evaluation import Evaluation
from perfmodel.results.step_parts import parts_s
from perfmodel.tasks.case import Case
from perfmodel.tasks.rl.metrics import Reinforcement

if TYPE_CHECKING:
    import pandas as pd

PART = "breakdown."  # begins the column of each part of a step
# The figures by which one chooses among a search's rows.
_STEPPED = ("step_time_s", "tokens_per_s", "mfu", "peak_memory_bytes", "days", "dollars")
_SERVED = ("tokens_per_s_per_gpu", "ttft_ms", "tpot_ms", "dollars_per_million_tokens")
_RANKED_BY = {"cost": "dollars_per_step", "energy": "energy_per_step_j"}
_SERVED_BY = {"cost": "dollars_per_million_tokens", "energy": "energy_per_token_j"}


def figures_first(table: "pd.DataFrame", by: str) -> "pd.DataFrame":
    """Return a search's table with what it is ranked by first, and then what else decides."""
    ranked_by, usual = (_SERVED_BY, _SERVED) if "tpot_ms" in table else (_RANKED_BY, _STEPPED)
    names = dict.fromkeys((ranked_by.get(by, by.rpartition(":")[2]), *usual))
    first = [name for name in names if name in table]
    return table[[*first, *table.columns.drop(first)]]


def checked_switch(breakdown: object) -> bool:
    if not isinstance(breakdown, bool | np.bool_):
        raise ConfigError(f"breakdown = {breakdown!r}: must be True or False")
    return bool(breakdown)


def figures(evaluation: Evaluation[Any], breakdown: bool) -> dict[str, Num]:
    parts: dict[str, Num] = {}
    if breakdown and isinstance(evaluation, Reinforcement):
        parts = evaluation.parts_s()
    elif breakdown:
        parts = parts_s(evaluation.steps)
    return evaluation.reported() | {PART + name: time_s for name, time_s in parts.items()}


def case_columns(case: Case) -> dict[str, Any]:
    """Return the columns that no layout changes."""
    return {"params": case.model.params, "cost_model": case.cost_model.name}


def bottleneck(columns: Mapping[str, Any]) -> dict[str, Array]:
    """Return the column that names each row's largest part, if there are parts."""
    names, largest = _largest(columns)
    return {"bottleneck": np.array(names)[largest]} if names[1:] else {}


def with_bottleneck(frame: "pd.DataFrame") -> "pd.DataFrame":
    import pandas as pd

    names, largest = _largest({name: frame[name].to_numpy() for name in part_columns(frame)})
    if not names[1:]:
        return frame
    named = pd.DataFrame({"bottleneck": pd.Index(names).array.take(largest)}, frame.index)
    return pd.concat([with_zeros(frame), named], axis=1)


def with_zeros(frame: "pd.DataFrame") -> "pd.DataFrame":
    """A row that was priced spends no time on a part that only other rows have."""
    if not (names := part_columns(frame)):
        return frame
    priced = frame["step_time_s"].notna()
    gaps = {name: gap for name in names if (gap := frame[name].isna() & priced).any()}
    return frame.assign(**{name: frame[name].mask(gap, 0.0) for name, gap in gaps.items()})


def part_columns(columns: "Mapping[str, Any] | pd.DataFrame") -> list[str]:
    return [name for name in map(str, columns) if name.startswith(PART)]


def _largest(columns: Mapping[str, Any]) -> tuple[list[str], Array]:
    """Return the parts' names, after an empty one, and the place of each row's largest part."""
    names, places, most_s = [""], np.array(0), np.array(0.0)
    for column in part_columns(columns):
        places = np.where(columns[column] > most_s, len(names), places)
        most_s = np.fmax(most_s, columns[column])
        names.append(column.removeprefix(PART))
    return names, places
