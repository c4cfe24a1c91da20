"""The candidates of a `search` over a serving task's layouts."""

from typing import Any

import numpy as np

from perfmodel.arrays import Array, Num, integer
from perfmodel.explore.search.candidates import CandidateGroup, Keys, Table, left_out
from perfmodel.tasks.case import Case
from perfmodel.tasks.serving.layouts import LAYOUT_KEYS, candidates


def groups(case: Case) -> list[CandidateGroup]:
    """Return the distinct values of the degrees that the task leaves out."""
    system = case.system
    every = candidates(case.model, integer(system.num_devices), integer(system.node_size))
    if not (free := tuple(key for key in every if left_out(case, key))):
        return [CandidateGroup([{}])]
    distinct = np.unique(np.stack([every[key] for key in free]), axis=1).astype(float)
    return [CandidateGroup([{}], dict(zip(free, distinct, strict=True)), free)]


def score(rows: Table, by: str, full_power_w: Num) -> Array:
    """Return what is minimised. At a given rate, every layout that keeps up serves as many
    requests, so the quickest answer wins."""
    if by == "energy":
        return rows["energy_per_token_j"]
    return rows["e2e_s"] if "request_rate" in rows else 1 / rows["samples_per_s"]


def layout(case: Case, chosen: Keys) -> dict[str, Any]:
    return {key: getattr(case.task, key) for key in LAYOUT_KEYS}
