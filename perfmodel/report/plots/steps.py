"""Steps as stacks of parts, from results or from the rows of a sweep."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from perfmodel.errors import ConfigError
from perfmodel.report import style
from perfmodel.report.columns import DOMAINS, value_text
from perfmodel.report.plots.rows import bounds, fitting, numbers
from perfmodel.results.result import Result

if TYPE_CHECKING:
    import pandas as pd

OTHER = "other"
_PREFIX = "breakdown."


class Step(NamedTuple):
    name: str
    parts_s: dict[str, float]
    serialized_s: dict[str, float]  # a table has none
    range_s: tuple[float, float] | None
    fits: bool
    domains: frozenset[str]


def of_result(name: str, result: Result) -> Step:
    if not isinstance(result, Result):
        raise ConfigError(f"'{name}' is a {type(result).__name__}, where a result is needed")
    times = result.breakdown_s, result.serialized_s, result.step_time_range_s
    return Step(name, *times, result.fits, frozenset(result.domains))


def of_rows(rows: "pd.DataFrame", labels: Sequence[str]) -> list[Step]:
    """A step for each row, named by its values in the columns `labels`."""
    columns = [str(name) for name in rows if str(name).startswith(_PREFIX)]
    if not columns:
        raise ConfigError("the table has no breakdown.NAME columns; sweep with breakdown=True")
    times = {name.removeprefix(_PREFIX): numbers(rows, name).fillna(0) for name in columns}
    ends, fits, steps = bounds(rows, "step_time_s"), fitting(rows), []
    for index, row in enumerate(rows.to_dict("records")):
        name = ", ".join(value_text(key, row[key]) for key in labels) or f"row {index}"
        parts_s = {part: float(each.iloc[index]) for part, each in times.items()}
        span = None
        if ends is not None and np.isfinite(ends[:, index]).all():
            span = ends[0, index], ends[1, index]
        steps.append(Step(name, parts_s, {}, span, bool(fits.iloc[index]), frozenset(DOMAINS)))
    return steps


def merged(stacks: list[dict[str, float]], below: float) -> dict[str, list[float]]:
    """Each part's time in each stack. Parts under a share of every stack become one."""
    names = style.in_order(name for stack in stacks for name in stack if stack[name] > 0)
    times = {name: [stack.get(name, 0.0) for stack in stacks] for name in names}
    least = below * np.array([sum(stack.values()) for stack in stacks])
    small = [name for name in names if (times[name] <= least).all()]
    if len(small) > 1:  # one alone may as well keep its name
        times[OTHER] = np.sum([times.pop(name) for name in small], axis=0).tolist()
    return times
