"""Who sends each request of a replay, and when: by the clock, or once an earlier one is done."""

import math
from array import array
from typing import Any, NamedTuple

import numpy as np

from perfmodel.arrays import Array
from perfmodel.tasks.serving.replay.requests import Requests

Sent = tuple[float, int]  # when a request has passed through the server, and its number


class Clients(NamedTuple):
    """Those that send the requests without times: each its next, when its last is done."""

    number: int
    in_batches: bool = False  # each also waits until all the others' are done


class Senders:
    """A request opens a conversation, or is the next turn of the one before it. Openers come at
    their times, or else from clients that have ended their last conversation."""

    def __init__(self, requests: Requests, clients: Clients, front_s: Array) -> None:
        count, turns = len(requests.inputs), requests.turns
        self.clients, self.turns = clients, turns
        self.closed = requests.arrival_s is None
        self.awaits_answers = self.closed or turns is not None
        self.arrival_s = np.zeros(count) if requests.arrival_s is None else requests.arrival_s + 0.0
        openers = np.arange(count) if turns is None else np.flatnonzero(turns.opens)
        self.most, self.until_s = (turns.most, turns.until_s) if turns else (count, math.inf)
        if not self.closed:
            openers = openers[np.argsort((self.arrival_s + front_s)[openers], kind="stable")]
        # One element of a memoryview is read three times as fast as one of an array.
        self.openers, self.sent_s, self.front_s = map(_cells, (openers, self.arrival_s, front_s))
        if turns is not None:
            self.opens, self.pause_s = _cells(turns.opens), _cells(turns.pause_s)
        self.opened = 0
        self.arrived = array("q")  # the requests, in the order that they reached a router
        self.client: dict[int, int] = {}  # of the later requests in flight; it keeps its replica
        self.idle: list[int] = []  # clients whose last request is done

    def first(self) -> list[Sent]:
        count = min(self.clients.number if self.closed else 1, len(self.openers))
        if self.closed and self.turns is not None:
            return [self._open(start_s) for start_s in self.turns.start_s[:count].tolist()]
        return [self._open(None) for _ in range(count)]

    def _open(self, time_s: float | None) -> Sent:
        self.opened += 1
        return self._send(self.openers[self.opened - 1], time_s)

    def _send(self, request: int, time_s: float | None) -> Sent:
        if time_s is None:
            time_s = self.sent_s[request]
        self.sent_s[request] = time_s
        return time_s + self.front_s[request], request

    def arrives(self, request: int, now_s: float) -> bool:
        """Count a request in, unless the load has ended."""
        if len(self.arrived) >= self.most or now_s > self.until_s:
            return False
        self.arrived.append(request)
        return True

    def after_arrival(self, request: int) -> Sent | None:
        """Return the next that comes by the clock. Only one is awaited at a time."""
        if self.closed or self.opened == len(self.openers):
            return None
        return self._open(None) if request == self.openers[self.opened - 1] else None

    def after_answer(self, request: int, done_s: float) -> list[Sent]:
        if (turns := self.turns) is not None:
            done_s += self.pause_s[request]
            if request + 1 < len(self.opens) and not self.opens[request + 1]:
                return [self._send(request + 1, done_s)]
        if not self.closed or (left := len(self.openers) - self.opened) == 0:
            return []
        self.idle.append(self.client.pop(request, request))
        if self.clients.in_batches and len(self.idle) < self.clients.number:
            return []
        sent = []
        for client in sorted(self.idle)[:left]:
            sent.append(self._open(done_s))
            if turns is None:
                self.client[sent[-1][1]] = client
        self.idle.clear()
        return sent


def _cells(values: Array) -> Any:
    return values.data
