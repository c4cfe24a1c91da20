"""What a sweep is asked to vary: single keys, and keys that move together."""

from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from perfmodel.errors import ConfigError
from perfmodel.files import MAX_VALUES

if TYPE_CHECKING:
    import pandas as pd

# A key is a name, a tuple of names, or names with commas between them.
Over: TypeAlias = Mapping[Any, Collection[Any]]
Points: TypeAlias = "pd.DataFrame | Sequence[Mapping[str, Any]]"


def as_axes(over: "Over | Points") -> Over:
    """Return a table or a list of points as one axis, on which all their keys move together."""
    if isinstance(over, Mapping):
        return over
    if hasattr(over, "columns"):
        table: Any = over
        names = tuple(table.columns)
        columns = (column.astype(object).where(column.notna(), None) for _, column in table.items())
        return {names: list(zip(*columns, strict=True))} if names else {}
    if not (isinstance(over, list | tuple) and all(isinstance(x, Mapping) for x in over)):
        raise ConfigError(
            "over: must map keys to lists of values, as in {'task.tp': [1, 2, 4]}, or be a "
            "DataFrame or a list of points, as in [{'task.tp': 2, 'task.pp': 4}]"
        )
    if not over:
        raise ConfigError("over: has no points; give at least one")
    names = tuple(over[0])
    for number, point in enumerate(over, 1):
        if odd := set(point).symmetric_difference(names):
            raise ConfigError(
                f"over: only one of points 1 and {number} has {min(map(str, odd))}; give every "
                "point the same keys, with None to leave one to its default"
            )
    return {names: [tuple(point[name] for name in names) for point in over]} if names else {}


def key_names(key: object) -> list[str]:
    names = key if isinstance(key, tuple) else str(key).split(",")
    return [str(name).strip() for name in names] or [""]


def value_count(key: object, values: Any) -> int:
    key = ",".join(key_names(key))
    listed = isinstance(values, Collection) and not isinstance(values, str | bytes | Mapping)
    if not listed or getattr(values, "ndim", 1) == 0:
        raise ConfigError(f"over: {key} = {values!r}: must be a list of values")
    if (isinstance(values, range) and values[MAX_VALUES:]) or len(values) > MAX_VALUES:
        count = (values.stop - values.start) // values.step if isinstance(values, range) else None
        raise ConfigError(
            f"over: {key} has {count or len(values):,} values, past {MAX_VALUES:,}; give fewer"
        )
    if len(values) == 0:
        raise ConfigError(f"over: {key} has no values; give at least one")
    return len(values)


def unzipped(key: object, values: Collection[Any]) -> list[tuple[str, Collection[Any]]]:
    """Return each key of one axis with its values."""
    names = key_names(key)
    if len(names) == 1 and not isinstance(key, tuple):
        return [(names[0], values)]
    for point in values:
        listed = isinstance(point, list | tuple) or (isinstance(point, np.ndarray) and point.ndim)
        if not listed or len(point) != len(names):
            raise ConfigError(
                f"over: {','.join(names)}: {point!r} must hold {len(names)} values, "
                "one for each key"
            )
    return list(zip(names, zip(*values, strict=True), strict=True))
