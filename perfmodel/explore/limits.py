"""Constraints on the columns of a sweep or a search, such as a budget or a power cap."""

import math
import operator
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias

import numpy as np
from pydantic import TypeAdapter

from perfmodel.arrays import Array
from perfmodel.config import Word
from perfmodel.errors import ConfigError, UnknownKeyError, suggest
from perfmodel.explore.figures import PART, part_columns
from perfmodel.explore.words import known_words

if TYPE_CHECKING:
    import pandas as pd

Where: TypeAlias = str | Sequence["str | Limit"] | Mapping[str, Any] | None

_SIGNS: dict[str, Callable[[Any, Any], Any]] = {
    "<=": operator.le,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    ">": operator.gt,
}
_TEXT = re.compile(rf"\s*([A-Za-z_][\w.-]*)\s*({'|'.join(_SIGNS)})\s*([^\s<>=!]+)\s*")
_SWITCHES = {"true": 1.0, "false": 0.0}
_plain = TypeAdapter(Annotated[str, Word]).validate_python  # in lower case, and no synonym
_EXAMPLE = "'step_time_s <= 2.5'"
# The columns that no choice of layout moves.
OF_MACHINE = ("capital_dollars", "power_w", "capacity_bytes", "params", "cost_model")
_OF_SOME_ROWS = ("cache_hit_rate",)  # a batch has these columns only if one of its rows does


@dataclass(frozen=True)
class Limit:
    column: str
    sign: str
    value: float | str
    written: str  # the value, as it was given

    def __str__(self) -> str:
        return f"{self.column} {self.sign} {self.written}"

    @property
    def reason(self) -> str:
        return f"does not meet {self}"

    @property
    def word(self) -> str:
        return self.written.strip("'\"")

    def holds(self, columns: "Mapping[str, Any] | pd.DataFrame") -> Array:
        """Mark the rows that meet the limit. One with no value in the column does not."""
        if self.column not in columns:
            return np.array(False)
        values = np.asarray(columns[self.column])
        if values.dtype.kind in "biuf":
            if isinstance(self.value, str):
                raise UnknownKeyError(f"where: {self}: that column holds numbers; give one")
            return np.asarray(_SIGNS[self.sign](values, self.value) & ~np.isnan(values))
        if self.sign not in ("==", "!="):
            raise UnknownKeyError(f"where: {self}: that column holds words; use == or !=")
        return np.asarray(_SIGNS[self.sign](values, self.word))


def parse_limits(where: Where) -> tuple[Limit, ...]:
    """Read limits from texts, or from a dict of each column's most, or of its (least, most)."""
    if where is None:
        return ()
    if isinstance(where, Mapping):
        return tuple(limit for pair in where.items() for limit in _between(*pair))
    texts = [where] if isinstance(where, str) else where
    if not isinstance(texts, list | tuple):
        raise ConfigError(f"where = {where!r}: give a text such as {_EXAMPLE}, a list or a dict")
    return tuple(map(_parsed, texts))


def spelled(limits: Iterable[Limit], swept: Mapping[str, Any], cost_model: str) -> Iterator[Limit]:
    """Yield the limits with each word as its column spells it. A word that the column cannot hold
    is refused. `swept` has the values of the columns that a sweep varies."""
    for limit in limits:
        values = [cost_model] if limit.column == "cost_model" else swept.get(limit.column, ())
        numbers = getattr(values, "dtype", np.dtype(object)).kind in "biuf"
        words = [] if numbers else known_words(limit.column, values)
        if not words or limit.sign not in ("==", "!="):  # `holds` names any other fault
            yield limit
            continue
        alike = [word for word in words if _plain(word) == _plain(limit.word)]
        if not alike:
            raise UnknownKeyError(
                f"where: {limit}: '{limit.word}' is not a value of that column; "
                f"{suggest(limit.word, words)}"
            )
        yield limit if limit.word in alike else replace(limit, written=alike[0])


def _parsed(text: object) -> Limit:
    if isinstance(text, Limit):
        return text
    if not (isinstance(text, str) and (match := _TEXT.fullmatch(text))):
        raise ConfigError(
            f"where: {text!r}: write a column, one of {' '.join(_SIGNS)}, and a value, as in "
            f"{_EXAMPLE}; give each constraint on its own"
        )
    column, sign, written = match.groups()
    try:
        value = float(_SWITCHES.get(written.lower(), written))
    except ValueError:
        if sign in ("==", "!="):
            return Limit(column, sign, written, written)
        value = math.nan
    if math.isnan(value):
        raise ConfigError(f"where: {text!r}: '{written}' must be a plain number, such as 2e5")
    return Limit(column, sign, value, written)


def _between(column: str, given: Any) -> Iterator[Limit]:
    ends = tuple(given) if isinstance(given, list | tuple) else (None, given)
    stated = [end for end in ends if end is not None]
    if len(ends) != 2 or not stated or not all(map(_is_number, stated)):
        raise ConfigError(
            f"where: {column} = {given!r}: give the most, or (least, most); None opens an end"
        )
    if stated[0] > stated[-1]:
        raise ConfigError(f"where: {column} = {given!r}: the least exceeds the most; swap them")
    for sign, end in zip((">=", "<="), ends, strict=True):
        if end is not None:
            yield Limit(str(column), sign, float(end), f"{end:.12g}")


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and not math.isnan(value)


def unknown(limits: Iterable[Limit], columns: Collection[str]) -> list[str]:
    return [x.column for x in limits if x.column not in columns and x.column not in _OF_SOME_ROWS]


def check_columns(limits: Iterable[Limit], columns: Collection[str]) -> None:
    for name in unknown(limits, columns):
        hint = suggest(name, columns)
        of_parts = name.startswith(PART) or name == "bottleneck"
        if of_parts and not part_columns(dict.fromkeys(columns)):
            hint = "it needs breakdown=True, or --breakdown"
        raise UnknownKeyError(f"where: unknown column '{name}' for this job; {hint}")


def constrained(frame: "pd.DataFrame", limits: Iterable[Limit]) -> "pd.DataFrame":
    """Each valid row that breaks a limit becomes invalid for the first, and keeps its figures."""
    for limit in limits:
        valid = frame["valid"].to_numpy()
        if valid.any() and (breaks := valid & ~limit.holds(frame)).any():
            frame = frame.assign(
                valid=valid & ~breaks, reason=frame["reason"].mask(breaks, limit.reason)
            )
    return frame
