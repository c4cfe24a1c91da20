"""Pair a prefill pool with a decode pool, and split the GPUs so that their rates match.

Prefill replicas are called senders and decode replicas receivers, after the KV cache between them.
"""

from collections.abc import Iterator

import numpy as np

from perfmodel.arrays import Array
from perfmodel.explore.batch import BATCH_ROWS, blocks
from perfmodel.explore.pareto import unbeaten
from perfmodel.explore.search.candidates import Table, joined, length, taken
from perfmodel.explore.serve.targets import Targets
from perfmodel.tasks.serving.disaggregated import queue_wait_ms, split_gpus, usable_rate

_PAIRED = ("gpus", "requests_per_s", "usable_per_s", "kv_transfer_ms", "ttft_ms", "tpot_ms")


def separate(
    prefill: Table, decode: Table, gpus: int, targets: Targets, spread: float, grows: bool
) -> Table:
    """Return each decode replica worth having, paired with the prefill replicas that suit it best.

    All the pairs could be millions. If the system `grows`, a pair pays only for the GPUs it uses.
    """
    senders, receivers = _senders(prefill, targets, spread), _receivers(decode)
    every = {name: senders[name] for name in _PAIRED}
    chosen = []
    for (cut,) in blocks([length(receivers)], max(4 * BATCH_ROWS // length(senders), 1)):
        some = {name: receivers[name][cut, None] for name in _PAIRED if name in receivers}
        pairs = _paired(every, some, gpus, spread)
        room = some["gpus"] + every["gpus"] <= gpus
        rate = pairs["requests_per_s"] / (pairs["gpus"] if grows else 1)
        rows, columns = np.nonzero(_suited(pairs, rate, room, targets))
        chosen.append({"receiver": rows + cut.start, "sender": columns})
    places = joined(chosen)
    senders, receivers = taken(senders, places["sender"]), taken(receivers, places["receiver"])
    pairs = _paired(senders, receivers, gpus, spread)
    batches = {
        "prefill_batch": senders["batch"] * pairs["prefill_replicas"],
        "batch": receivers["batch"] * pairs["replicas"],
    }
    return receivers | {f"prefill_{name}": x for name, x in senders.items()} | pairs | batches


def _by_size(pool: Table) -> Iterator[Array]:
    """Yield the rows of each size of replica."""
    order = np.argsort(pool["gpus"], kind="stable")
    yield from np.split(order, np.flatnonzero(np.diff(pool["gpus"][order])) + 1)


def _senders(pool: Table, targets: Targets, spread: float) -> Table:
    """Return two prefill replicas of each size: the quickest, and the one with the highest rate
    that leaves its queue the headroom that TTFT needs."""
    unqueued_ms = pool["ttft_ms"] + pool["kv_transfer_ms"]
    spare_ms = targets.least_ms("ttft") - unqueued_ms
    usable, chosen = usable_rate(pool["requests_per_s"], spare_ms, spread), set()
    for rows in _by_size(pool):
        chosen.add(rows[unqueued_ms[rows].argmin()])
        if len(timely := rows[spare_ms[rows] > 0]):
            chosen.add(timely[usable[timely].argmax()])
    return taken(pool | {"usable_per_s": usable}, sorted(chosen))


def _receivers(pool: Table) -> Table:
    """Return the decode replicas that none of their size beats on both TPOT and rate."""
    costs = np.stack([pool["tpot_ms"], -pool["requests_per_s"]], axis=1)
    return taken(pool, np.concatenate([rows[unbeaten(costs[rows])] for rows in _by_size(pool)]))


def _paired(prefill: Table, decode: Table, gpus: int, spread: float) -> Table:
    """Return the counts, rate and latencies of each pair, once it shares out `gpus`."""
    sizes = np.array(np.broadcast_arrays(prefill["gpus"], decode["gpus"]), float)
    rates = np.array(np.broadcast_arrays(prefill["usable_per_s"], decode["requests_per_s"]))
    counts = split_gpus(sizes, rates, gpus)
    rate = (counts * rates).min(axis=0)
    wait_ms = queue_wait_ms(prefill["requests_per_s"], rate / counts[0], spread)
    transfer_ms = np.maximum(prefill["kv_transfer_ms"], decode["kv_transfer_ms"])
    return {
        "prefill_replicas": counts[0],
        "replicas": counts[1],
        "gpus": (counts * sizes).sum(axis=0),
        "prefill_gpus": counts[0] * sizes[0],
        "requests_per_s": rate,
        "kv_transfer_ms": transfer_ms,
        "ttft_ms": prefill["ttft_ms"] + transfer_ms + wait_ms,
        "tpot_ms": decode["tpot_ms"],
    }


def _suited(pairs: Table, rate: Array, room: Array, targets: Targets) -> Array:
    """Mark two senders for each receiver: that with the highest rate within the TTFT target (or of
    all, if none is within it), and the highest among those nearest to all the targets."""
    timely = room & (pairs["ttft_ms"] <= targets.least_ms("ttft"))
    excess = np.where(room, targets.mean_excess(pairs), np.inf)
    nearest = room & (excess <= excess.min(axis=1, keepdims=True).clip(1))
    chosen = np.zeros(room.shape, bool)
    for among in (np.where(timely.any(axis=1, keepdims=True), timely, room), nearest):
        rates = np.where(among, rate, -np.inf)
        times_ms = np.where(rates == rates.max(axis=1, keepdims=True), pairs["ttft_ms"], np.inf)
        chosen[np.arange(len(room)), times_ms.argmin(axis=1)] = True
    return np.asarray(chosen & room)
