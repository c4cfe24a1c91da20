"""The switches that a search tries on its best layouts, and offload where nothing else fits."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from perfmodel.engine.pipeline_schedules import SCHEDULES
from perfmodel.explore.search.candidates import (
    CandidateGroup,
    Keys,
    Table,
    extended,
    left_out,
    length,
    taken,
)
from perfmodel.explore.search.training_candidates import OFFLOAD_KEYS, job_of, options
from perfmodel.parallel.stages import total_layers
from perfmodel.tasks.case import Case
from perfmodel.tasks.training.config import Task

# In the order that they are tried, each with the degree that it needs above 1.
_ACTS_ON = {
    "ep_overlap": "ep",
    "tp_overlap": "tp",
    "pp_balance": "pp",
    "pp_schedule": "pp",
    "recompute_layers": None,
}
_MOST_VARIANTS = 6  # of those that a switch acts on; each costs a call of the engine for each value
_MOST_ROWS = 256  # of each variant


def free_switches(case: Case) -> list[str]:
    """Those that the task leaves out, and that have another value which its framework runs."""
    if not isinstance(case.task, Task) or case.cost_model.framework or case.model.has_tables:
        return []
    if case.task.has_strategies:
        return []
    return [key for key in _ACTS_ON if left_out(case, key) and _values(case, key)]


def _values(case: Case, key: str) -> Sequence[Any]:
    job = job_of(case)
    if key == "recompute_layers":
        free = job.task.trains and left_out(case, "recompute")
        return options(case, key, range(total_layers(job.blocks))) if free else []
    if key == "pp_schedule":
        every: Sequence[Any] = list(SCHEDULES.entries) if job.task.trains else []
    elif key == "pp_balance":
        every = ["layers", "flops"] if job.task.pp_layers is None else []
    else:
        every = [False, True]
    return [value for value in options(case, key, every) if value != getattr(job.task, key)]


def switched(
    case: Case, key: str, seeds: Sequence[tuple[Keys, Table]], room_bytes: float
) -> Iterator[CandidateGroup]:
    """Each other value of a switch, on the best of the `seeds` that it acts on. They come best
    first, and so do their rows."""
    acted = [(variant, _acted_on(case.having(variant), key, rows)) for variant, rows in seeds]
    for variant, rows in [each for each in acted if length(each[1])][:_MOST_VARIANTS]:
        own, rows = case.having(variant), taken(rows, slice(_MOST_ROWS))
        values = _values(case.having({k: v for k, v in variant.items() if k == "zero"}), key)
        variants = [{**variant, key: value} for value in values]
        if key == "recompute_layers" and values:
            variants, rows = [dict(variant)], _fewest_recomputed(own, rows, values, room_bytes)
        elif key == "pp_schedule" and "vpp" in rows:
            rows = _with_few_chunks(rows)
        if variants and length(rows):
            yield CandidateGroup(variants, rows, tuple(name for name in rows if name != "score"))


def _acted_on(case: Case, key: str, rows: Table) -> Table:
    task, degree = job_of(case).task, _ACTS_ON[key]
    acts = rows.get(degree, getattr(task, degree)) > 1 if degree else task.recompute == "full"
    return taken(rows, np.broadcast_to(acts, length(rows)))


def _with_few_chunks(rows: Table) -> Table:
    """Some schedules take one chunk alone, and some two."""
    names = [name for name in rows if name != "score"]
    each = [rows | {"vpp": np.full(length(rows), vpp)} for vpp in (1.0, 2.0)]
    cells = np.hstack([[table[name] for name in names] for table in (rows, *each)])
    return dict(zip(names, np.unique(cells, axis=1), strict=True))


def _fewest_recomputed(case: Case, rows: Table, counts: Sequence[int], room_bytes: float) -> Table:
    """Each row with the fewest layers at which it fits, if that is some but not all of them."""
    job = job_of(case)
    chunks = rows.get("pp", job.task.pp) * rows.get("vpp", job.task.vpp)
    most = np.broadcast_to(np.ceil(total_layers(job.blocks) / chunks), length(rows))
    rows = rows | {"score": np.arange(length(rows))}
    rows = extended(rows, "recompute_layers", counts, np.array(counts) < most[:, None])
    keys = {name: column for name, column in rows.items() if name != "score"}
    fits = case.having(keys).evaluation.peak_memory_bytes <= room_bytes
    rows = taken(rows, np.broadcast_to(fits, length(rows)))
    rows = taken(rows, np.unique(rows["score"], return_index=True)[1])
    return taken(rows, rows["recompute_layers"] > 0)


def offloads(case: Case) -> Iterator[Keys]:
    """More and more of a job in host memory."""
    if not isinstance(case.task, Task) or case.cost_model.framework or case.model.has_tables:
        return
    keys = OFFLOAD_KEYS if case.task.trains else ("offload_params",)
    free = [key for key in keys if left_out(case, key)]
    for count in range(1, len(free) + 1):
        yield dict.fromkeys(free[:count], True)


def can_offload(case: Case, variant: Keys, keys: Keys) -> bool:
    runs = job_of(case.having(variant)).conventions.runs
    return all(True in runs.get(key, [True]) for key in keys)
