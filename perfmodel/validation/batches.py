"""Join jobs that differ only in `Batched` keys, so that one evaluation predicts them all."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from perfmodel.config import Config, with_arrays, within_limits
from perfmodel.errors import ConfigError
from perfmodel.tasks.case import Case


def in_batches(cases: Mapping[int, Case]) -> tuple[list[tuple[list[int], Case]], dict[int, str]]:
    """The batches with their rows, and the reason for each row that cannot be priced."""
    groups: dict[Any, list[int]] = defaultdict(list)
    for row, case in cases.items():
        shared = case.model, _shape(case.system), _shape(case.task)
        groups[shared if case.batchable else row].append(row)
    batches, reasons, waiting = [], {}, list(groups.values())
    while waiting:
        rows = waiting.pop()
        systems, tasks = [cases[row].system for row in rows], [cases[row].task for row in rows]
        batch = Case(cases[rows[0]].model, _stacked(systems), _stacked(tasks))
        try:
            _ = batch.evaluation.schedulers if batch.replayed else batch.evaluation.columns()  # type: ignore[attr-defined]
        except ConfigError as error:  # some faults show only in pricing
            if len(rows) == 1:
                reasons[rows[0]] = str(error)
            else:
                waiting += [rows[::2], rows[1::2]]
        else:
            batches.append((rows, batch))
    return batches, reasons


@cache
def _batched(schema: type[Config]) -> set[str]:
    return {
        key for key in schema.model_fields if within_limits(schema, key, np.ones(1)) is not None
    }


def _shape(config: Config) -> tuple[tuple[str, str], ...]:
    """What rows must share to be one batch."""
    given = config.given()
    free = _batched(type(config)).difference(config.fixed_keys(given))
    return tuple((key, "" if key in free else repr(given[key])) for key in sorted(given))


def _stacked(configs: Sequence[Config]) -> Any:
    keys = _batched(type(configs[0])) & configs[0].model_fields_set
    values = {key: [getattr(each, key) for each in configs] for key in keys}
    varied = {key: np.array(each, float) for key, each in values.items() if len(set(each)) > 1}
    return with_arrays(configs[0], varied)
