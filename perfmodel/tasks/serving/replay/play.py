"""The event loop: requests go to replicas in turn, and with separate pools from one to the next."""

import math
from dataclasses import dataclass
from heapq import heapify, heappop, heappush
from typing import NamedTuple

import numpy as np

from perfmodel.arrays import Array
from perfmodel.tasks.serving.replay.requests import Requests
from perfmodel.tasks.serving.replay.scheduler import GAP_BINS, Log, Replica, SchedulerRules, Tally

_ARRIVES, _RECEIVED, _STEP_ENDS = range(3)  # in the order that events of one instant take
# Of a steady state's requests, the shares that come after the warm-up and before the drain.
_SETTLED = (0.2, 0.9)


class Clients(NamedTuple):
    """Those that send the requests without times: each its next, when its last is done."""

    number: int
    in_batches: bool = False  # each also waits until all the others' are done


class Pool(NamedTuple):
    rules: SchedulerRules
    replicas: int


@dataclass(frozen=True, eq=False)
class Played:
    """Each request's times, and the steps of each pool."""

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


def play(
    requests: Requests, pools: list[Pool], clients: Clients, front_s: Array, transfer_s: Array
) -> Played:
    """`front_s` and `transfer_s` are each request's time in the server and between pools."""
    count = len(requests.inputs)
    admitted_s, first_s, done_s = ([0.0] * count for _ in range(3))
    log = Log(requests.inputs.tolist(), requests.outputs.tolist(), admitted_s, first_s, done_s)
    tallies = [(Tally(), Tally()) for _ in pools]
    pairs = zip(pools, tallies, strict=True)
    replicas = [Replica(x.rules, log, tally) for x, tally in pairs for _ in range(x.replicas)]
    senders, receivers = len(replicas) - pools[-1].replicas, pools[-1].replicas
    link_free_s, lanes = [0.0] * senders, pools[0].rules.times.ranks

    closed = requests.arrival_s is None
    arrival_s = np.zeros(count) if requests.arrival_s is None else requests.arrival_s
    ready_s = arrival_s + front_s
    order = np.arange(min(clients.number, count)) if closed else np.argsort(ready_s, kind="stable")
    client: dict[int, int] = {}  # of the later requests in flight; it keeps its replica
    idle: list[int] = []  # clients whose last request is done
    sent = len(order) if closed else 1
    events = [(ready_s.item(each), _ARRIVES, each) for each in order[:sent].tolist()]
    heapify(events)
    while events:
        now_s, kind, index = heappop(events)
        if kind != _STEP_ENDS:
            if kind == _ARRIVES and not closed and sent < count:
                heappush(events, (ready_s.item(order.item(sent)), _ARRIVES, order.item(sent)))
                sent += 1
            first = kind == _ARRIVES and senders
            at = index % senders if first else senders + client.get(index, index) % receivers
            if replicas[at].arrive(index, now_s):
                heappush(events, (replicas[at].end_s or now_s, _STEP_ENDS, at))
            continue
        if (replica := replicas[index]).end_s != now_s:  # an arrival has brought it forward
            continue
        for request in replica.advance(now_s):
            if index < senders:
                start_s = max(log.first_s[request], link_free_s[index])
                link_free_s[index] = start_s + transfer_s.item(request) / lanes
                heappush(events, (start_s + transfer_s.item(request), _RECEIVED, request))
            elif closed and sent < count:
                idle.append(client.pop(request, request))
                if clients.in_batches and len(idle) < clients.number:
                    continue
                for sender in sorted(idle)[: count - sent]:
                    client[sent], arrival_s[sent] = sender, log.done_s[request]
                    heappush(events, (log.done_s[request] + front_s.item(sent), _ARRIVES, sent))
                    sent += 1
                idle.clear()
        if replica.end_s is not None:
            heappush(events, (replica.end_s, _STEP_ENDS, index))
    peak_tokens = max(replica.peak for replica in replicas[senders:])
    return _played(requests._replace(arrival_s=arrival_s), log, tallies, peak_tokens)


def _played(
    requests: Requests, log: Log, tallies: list[tuple[Tally, Tally]], peak_tokens: float
) -> Played:
    preemptions = np.zeros(len(requests.inputs), np.int32)
    preemptions[list(log.preempted)] = list(log.preempted.values())
    bins = sorted(log.gaps)
    return Played(
        np.asarray(requests.arrival_s),
        requests.inputs,
        requests.outputs,
        np.array(log.admitted_s),
        np.array(log.first_s),
        np.array(log.done_s),
        preemptions,
        np.array([math.exp(each / GAP_BINS) for each in bins]),
        np.array([log.gaps[each] for each in bins]),
        tallies,
        peak_tokens,
    )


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
