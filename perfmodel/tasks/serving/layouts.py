"""The layouts worth trying for a model, and the smallest of them that holds it."""

from dataclasses import replace

import numpy as np

from perfmodel.arrays import Array, divisors
from perfmodel.config import with_arrays
from perfmodel.constants import Constants
from perfmodel.models.structure import Model
from perfmodel.tasks.serving.constraints import layout_rules
from perfmodel.tasks.serving.deployment import Deployment
from perfmodel.tasks.serving.kv_cache import KVCache

LAYOUT_KEYS = ("tp", "dp", "ep", "pp")
_MOST_TP = 64
_MOST_EP = 512
_STAGES = (1, 2, 3, 4, 6, 8, 16)
_LARGEST_REPLICA = 1024  # GPUs: how far a layout that fits is looked for


def candidates(model: Model, gpus: int, node_size: int) -> dict[str, Array]:
    """Degrees for replicas of at most `gpus`, the smallest first. Some may be illegal."""
    worlds = {2**power for power in range(10)} | {*divisors(node_size)}
    if model.experts:
        worlds |= {n for n in divisors(gpus) if n % min(node_size, 8) == 0}
    stages = {*_STAGES, *(n for n in divisors(gpus) if n <= max(_STAGES))}
    found = []
    for world in sorted(n for n in worlds if n <= min(gpus, _MOST_EP)):
        stage = [(world, 1, 1)] if world <= _MOST_TP else []
        if world > 1 and model.experts:
            # Attention TP groups of each size, beside experts that are whole or sharded.
            sizes = [n for n in divisors(world) if n <= min(node_size, 16)]
            stage += [(size, world // size, world) for size in sizes]
            stage += [(world, world // n, 1) for n in sizes if n < world <= min(node_size, 16)]
        found += [(*each, pp) for each in stage for pp in stages if world * pp <= gpus]
    found.sort(key=lambda each: (max(each[0], each[2]) * each[3], each[3], each[2], each[1]))
    return dict(zip(LAYOUT_KEYS, np.array(found).T, strict=True))


def legal(deployment: Deployment) -> Array:
    """Which rows of a batch of layouts could run, given enough GPUs."""
    holds = [rule.holds for rule in layout_rules(deployment)]
    return np.asarray(np.all(np.broadcast_arrays(*holds), axis=0))


def requests_held(
    deployment: Deployment, constants: Constants
) -> tuple[dict[str, Array], Array, Array]:
    """Return the usual layouts, the GPUs of each, and its cache's requests: none if illegal."""
    layouts = candidates(deployment.model, _LARGEST_REPLICA, int(deployment.system.node_size))
    unset = dict.fromkeys(("attn_tp", "mlp_tp", "moe_tp")) | {"dp_rank": 0}
    tried = replace(deployment, task=with_arrays(deployment.task, {**layouts, **unset}))
    held = np.where(legal(tried), KVCache(tried, constants).max_requests, 0)
    return layouts, np.asarray(tried.replica_gpus), held


def smallest_that_fits(deployment: Deployment, constants: Constants) -> str:
    """In words: the fewest GPUs that hold the model and one request."""
    layouts, gpus, held = requests_held(deployment, constants)
    if not (fits := held >= 1).any():
        return f"no layout of up to {_LARGEST_REPLICA} GPUs holds one request; shorten it"
    # Of equals, prefer tensor parallelism that stays inside a node.
    gpus = np.where(fits, gpus, np.inf)
    row = int(np.argmin(gpus + 0.5 * (layouts["tp"] > deployment.system.node_size)))
    degrees = [f"{key} {each[row]}" for key, each in layouts.items() if each[row] > 1]
    layout = ", ".join(degrees) or "tp 1"
    return f"the smallest usual layout that fits is {layout}, on {gpus[row]:.0f} GPUs"
