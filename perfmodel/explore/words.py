"""The words that a column of a sweep or a search can hold, so that a misspelt one is refused."""

from collections.abc import Collection
from itertools import permutations
from typing import Any, Literal, get_args, get_origin

from perfmodel.config import declared
from perfmodel.engine.pipeline_schedules import SCHEDULES
from perfmodel.results.step_parts import PARTS
from perfmodel.systems.cluster import System
from perfmodel.tasks.case import COST_MODELS, AnyTask


def known_words(column: str, swept: Collection[Any]) -> list[str]:
    """Return a column's `swept` values, and then the others that its key allows."""
    kind, _, path = column.partition(".")
    schemas: list[Any] = [System] if kind == "system" else list(get_args(AnyTask))
    for key in (path or kind).split("."):
        fields = [x.model_fields[key] for x in schemas if key in getattr(x, "model_fields", ())]
        schemas = [mark for field in fields for mark in declared(field)]
    words = [word for mark in schemas if get_origin(mark) is Literal for word in get_args(mark)]
    if column.endswith("_parallel"):  # a list of strategies, of one level or two
        words += map(",".join, list(permutations(words, 2)))
    others = {"pp_schedule": SCHEDULES.entries, "bottleneck": PARTS, "cost_model": COST_MODELS}
    words += others.get(path or kind, ())
    return list(dict.fromkeys([*(x for x in swept if isinstance(x, str)), *words]))
