"""The event loop: requests are routed to replicas, and with separate pools from one to the next."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass
from heapq import heapify, heappop, heappush, heappushpop
from typing import NamedTuple

import numpy as np

from perfmodel.arrays import Array
from perfmodel.tasks.serving.replay.ranks import Rank
from perfmodel.tasks.serving.replay.records import Log, SchedulerRules, Tally
from perfmodel.tasks.serving.replay.requests import Requests
from perfmodel.tasks.serving.replay.routers import ROUTERS
from perfmodel.tasks.serving.replay.scheduler import Replica
from perfmodel.tasks.serving.replay.senders import Clients, Senders

__all__ = ["Clients", "Played", "Pool", "play", "requests_per_s", "saturated_rate", "settled"]

_ARRIVES, _RECEIVED, _STEP_ENDS = range(3)  # in the order that events of one instant take
_GAP_BINS = 500  # to a factor of e, in the histogram of times between tokens
# Of a steady state's requests, the shares that come after the warm-up and before the drain.
_SETTLED = (0.2, 0.9)


class Pool(NamedTuple):
    rules: SchedulerRules
    replicas: int
    router: str | None = None  # else replicas take requests in turn, and a client keeps to one
    seed: int = 0  # of the router's choices


class Reuse(NamedTuple):
    """What the prefix caches did for each request."""

    hits: Array  # its prompt tokens that were cached
    host_hits: Array  # those of them that only the host had
    conversation: Array
    shared_share: float  # of all the hits, those on tokens that another request was using


@dataclass(frozen=True, eq=False)
class Played:
    """Each request's times, and the steps of each pool. Turns are in the order that they came."""

    arrival_s: Array
    inputs: Array
    outputs: Array
    admitted_s: Array
    first_s: Array
    done_s: Array
    preemptions: Array
    gaps_s: Array  # between tokens, with how many tokens had each
    gap_counts: Array
    tallies: list[tuple[Tally, Tally]]  # with prompts, and without
    peak_tokens: float  # in a replica's cache, in the last pool
    reuse: Reuse | None = None  # where requests have prefixes


def play(
    requests: Requests, pools: list[Pool], clients: Clients, front_s: Array, transfer_s: Array
) -> Played:
    """`front_s` and `transfer_s` are each request's time in the server and between pools."""
    log, senders = _empty_log(requests), Senders(requests, clients, front_s)
    tallies = [(Tally(), Tally()) for _ in pools]
    replicas: list[Replica] = []
    routes = [
        _add_pool(replicas, pool, log, tally, {} if pool is not pools[-1] else senders.client)
        for pool, tally in zip(pools, tallies, strict=True)
    ]
    prefilling = len(replicas) - pools[-1].replicas  # the replicas that hand their requests on
    link_free_s, lanes = [0.0] * prefilling, pools[0].rules.times.ranks

    events = [(time_s, _ARRIVES, request) for time_s, request in senders.first()]
    heapify(events)
    planned = None  # the end of the step that was just planned, which is often the next event
    while planned or events:
        now_s, kind, index = heappushpop(events, planned) if planned else heappop(events)
        planned = None
        if kind != _STEP_ENDS:
            if kind == _ARRIVES:
                if not senders.arrives(index, now_s):
                    continue
                if sent := senders.after_arrival(index):
                    heappush(events, (sent[0], _ARRIVES, sent[1]))
            at, rank = routes[kind](index)
            if (replica := replicas[at]).arrive(index, rank, now_s):
                planned = replica.end_s or now_s, _STEP_ENDS, at
            continue
        if (replica := replicas[index]).end_s != now_s:  # an arrival has brought it forward
            continue
        for request in replica.advance(now_s):
            if index < prefilling:
                start_s = max(log.first_s[request], link_free_s[index])
                own_s = transfer_s.item(request)
                link_free_s[index] = start_s + own_s / lanes
                heappush(events, (start_s + own_s, _RECEIVED, request))
            elif senders.awaits_answers:
                for time_s, following in senders.after_answer(request, log.done_s[request]):
                    heappush(events, (time_s, _ARRIVES, following))
        if replica.end_s is not None:
            planned = replica.end_s, _STEP_ENDS, index
    peak_tokens = max(replica.peak for replica in replicas[prefilling:])
    return _played(requests, senders, log, tallies, peak_tokens)


def _empty_log(requests: Requests) -> Log:
    count, lengths = len(requests.inputs), (requests.inputs.tolist(), requests.outputs.tolist())
    log = Log(*lengths, [0.0] * count, [0.0] * count, [0.0] * count, requests.prefixes)
    if requests.prefixes:
        log.hits, log.host_hits = array("f", [0]) * count, array("f", [0]) * count
    return log


def _add_pool(
    replicas: list[Replica],
    pool: Pool,
    log: Log,
    tallies: tuple[Tally, Tally],
    client: dict[int, int],
) -> Callable[[int], tuple[int, Rank]]:
    """Add a pool's replicas to the list. Return what gives a request one's number, and a rank."""
    own = [Replica(pool.rules, log, tallies, bool(pool.router)) for _ in range(pool.replicas)]
    places = [(at, rank) for at, each in enumerate(own, len(replicas)) for rank in each.ranks]
    replicas += own
    if len(places) == 1:
        return lambda _: places[0]
    if pool.router is None:
        return lambda request: places[client.get(request, request) % len(places)]
    router = ROUTERS[pool.router]([rank for _, rank in places], log, pool.seed)
    return lambda request: places[router.choose(request)]


def _played(
    requests: Requests,
    senders: Senders,
    log: Log,
    tallies: list[tuple[Tally, Tally]],
    peak_tokens: float,
) -> Played:
    preemptions = np.zeros(len(requests.inputs), np.int32)
    preemptions[list(log.preempted)] = list(log.preempted.values())
    rows = slice(None) if requests.turns is None else np.array(senders.arrived)
    reuse = None
    if requests.prefixes:
        hits, host_hits = (np.array(each, float)[rows] for each in (log.hits, log.host_hits))
        shared_share = log.shared_tokens / max(hits.sum(), 1)
        reuse = Reuse(hits, host_hits, requests.prefixes.conversation[rows], shared_share)
    return Played(
        senders.arrival_s[rows],
        requests.inputs[rows],
        requests.outputs[rows],
        np.array(log.admitted_s)[rows],
        np.array(log.first_s)[rows],
        np.array(log.done_s)[rows],
        preemptions[rows],
        *_histogram(log),
        tallies,
        peak_tokens,
        reuse,
    )


def _histogram(log: Log) -> tuple[Array, Array]:
    """Return the times between tokens, in narrow bins, and the tokens in each."""
    bins = np.log(log.gaps_s)  # there are millions, so the rest is done in place
    bins *= _GAP_BINS
    bins = np.rint(bins, out=bins).astype(np.int32)
    counts = np.zeros(1 + bins.max(initial=0) - (first := bins.min(initial=0)), int)
    np.add.at(counts, bins - first, log.gap_counts)
    filled = np.flatnonzero(counts)
    return np.exp((filled + first) / _GAP_BINS), counts[filled]


def settled(count: int, steady: bool) -> slice:
    """Return the requests that are scored."""
    return slice(*(round(share * count) for share in _SETTLED)) if steady else slice(count)


def requests_per_s(played: Played, steady: bool) -> float:
    done_s = np.sort(played.done_s)
    if not steady:
        return float(len(done_s) / done_s[-1])
    rows = settled(len(done_s), steady)
    return float((rows.stop - rows.start) / (done_s[rows.stop - 1] - done_s[rows.start - 1]))


def saturated_rate(requests: Requests, rules: SchedulerRules) -> float:
    """Return the requests a second that one replica serves while a queue of them lasts."""
    no_wait_s = np.zeros(len(requests.inputs))
    played = play(requests, [Pool(rules, 1)], Clients(len(no_wait_s)), no_wait_s, no_wait_s)
    return requests_per_s(played, steady=True)
