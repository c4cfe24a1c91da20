"""Disaggregated serving: prefill and decode on separate pools, with the KV cache sent between."""

import numpy as np

from perfmodel.arrays import Array, Num, largest, maximum, minimum
from perfmodel.tasks.phases.pools import DevicePool
from perfmodel.tasks.serving.metrics import Serving

BATCHES_AHEAD = 0.5  # a prompt arrives, on average, halfway through the batch before it
MOST_UTILISATION = 0.9  # past this, a queue turns on errors of a few percent in the step's time


def pool_figures(pool: Serving) -> dict[str, Num]:
    """One replica's rate and latencies, where its task's mode is prefill or decode. Each attention
    rank's links carry one request's cache at a time."""
    found, transfer_s = (
        pool.traffic(),
        kv_transfer_s(pool, pool.device_pools[-1], pool.given.input_len),
    )
    requests_per_s = found["samples_per_s"] / pool.deployment.replicas
    found["requests_per_s"] = minimum(requests_per_s, pool.given.dp / maximum(transfer_s, 1e-30))
    if pool.given.mode == "prefill":
        front_ms = 1e3 * pool.state.front_s
        found["ttft_ms"] = found["ttft_ms"] * (1 + BATCHES_AHEAD) + front_ms
    return found | {"kv_transfer_ms": transfer_s * 1e3}


def kv_transfer_s(pool: Serving, devices: DevicePool, length: Num) -> Num:
    """Each GPU moves its own share of a prompt's cache, to or from one of the other pool."""
    stages = pool.deployment.partition.representatives
    size_bytes = largest(pool.state.cache.sequence_bytes(stage, length) for stage in stages)
    return devices.send_s(pool.op_times.cost, size_bytes)


def queue_wait_ms(most_per_s: Array, rate_per_s: Array, spread: float) -> Array:
    """The mean wait of a Poisson arrival for the prompts queued before it: Pollaczek and
    Khinchine's, less that for the batch in progress."""
    busy = rate_per_s / most_per_s
    return np.asarray(1e3 * (1 + spread**2) * busy**2 / (2 * most_per_s * (1 - busy)))


def usable_rate(most_per_s: Array, wait_ms: Array, spread: float) -> Array:
    """The rate at which that wait is just under `wait_ms`. With no time to spare, no rate helps."""
    waits = np.where(wait_ms > 0, 0.999 * 2e-3 * most_per_s * wait_ms / (1 + spread**2), np.inf)
    return np.asarray(most_per_s * np.minimum(2 / (1 + np.sqrt(1 + 4 / waits)), MOST_UTILISATION))


def split_gpus(sizes: Array, rates: Array, gpus: int) -> Array:
    """Replicas in each of two pools. In the best split, one of them is next to the count at which
    the rates would match, and the other has the GPUs that are left."""
    matched = gpus / (sizes / rates).sum(axis=0) / rates
    beside_first = (gpus - np.ceil(matched[0]) * sizes[0]) // sizes[1]
    seconds = np.stack([np.floor(matched[1]), np.ceil(matched[1]), beside_first])
    firsts = (gpus - np.clip(seconds, 1, (gpus - sizes[0]) // sizes[1]) * sizes[1]) // sizes[0]
    seconds = (gpus - firsts * sizes[0]) // sizes[1]
    best = np.minimum(firsts * rates[0], seconds * rates[1]).argmax(axis=0)
    return np.stack([np.choose(best, counts) for counts in (firsts, seconds)])
