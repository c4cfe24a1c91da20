"""What a search may rank by: time, cost, energy, or any column of its table."""

from collections.abc import Mapping
from dataclasses import fields
from typing import NamedTuple

import numpy as np

from perfmodel.arrays import Array, Num
from perfmodel.errors import ConfigError, suggest
from perfmodel.explore.figures import PART
from perfmodel.results.result import Result

CRITERIA = ("time", "cost", "energy")
# Columns of which more is better, besides the rates.
_MORE = (
    "mfu",
    "goodput",
    "within_targets",
    "max_batch",
    "kv_capacity_tokens",
    "cache_hit_rate",
    "max_request_rate",
)
_TIE = 1e-8  # of a score: among equals, the quickest wins


class Column(NamedTuple):
    name: str
    highest: bool

    def score(self, rows: Mapping[str, Num], time: Num) -> Array:
        """Return a score above zero, of which less is better. `time` settles ties."""
        if self.name not in rows:
            way = "it needs breakdown" if self.name.startswith(PART) else "this job has none"
            raise ConfigError(f"cannot rank by '{self.name}': {way}; {suggest(self.name, rows)}")
        value = np.maximum(rows[self.name], 0.0) + 1e-30
        return np.asarray((1 / value if self.highest else value) * (1 + _TIE * time / (1 + time)))


def column_of(by: object) -> Column | None:
    """Return None for one of `CRITERIA`. `min:` or `max:` before a column says which end wins."""
    if by in CRITERIA:
        return None
    end, _, name = str(by).rpartition(":")
    kinds: list[type[Result]] = [Result, *Result.__subclasses__()]
    known = {x.name for kind in kinds for x in fields(kind)}
    if end not in ("", "min", "max") or not (name in known or name.startswith(PART)):
        raise ConfigError(
            f"cannot rank by '{by}'; {suggest(by, CRITERIA)}, or a column such as mfu or "
            "min:peak_memory_bytes"
        )
    more = name in _MORE or "_per_s" in name.replace("_per_step", "")
    return Column(name, end == "max" if end else more)
