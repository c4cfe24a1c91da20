"""A prefix cache as the engines keep it: running and cached tokens share one pool, and what no
request is using is evicted least recently used first, and a sequence's tail before its head.

It holds runs of tokens, so its work does not grow with their lengths. A host tier is a second one
that is written through, and has other room.
"""

from collections import OrderedDict
from typing import NamedTuple

from perfmodel.tasks.serving.replay.prefixes import Path


class CacheRules(NamedTuple):
    block_tokens: int = 1  # only whole blocks hit
    host_tokens: float = 0.0  # that a replica's host tier holds
    load_token_s: float = 0.0  # to bring one back from there, on an attention rank's own links


class PrefixCache:
    """A request's `own` run has a negative number, and holds its `state_tokens` too. Without that
    state its tokens are no use, so where there is one, runs are evicted whole."""

    __slots__ = ("idle", "idle_tokens", "state_tokens", "users")

    def __init__(self, state_tokens: float) -> None:
        self.users: dict[int, int] = {}  # running requests, by the shared runs that they use
        self.idle: OrderedDict[int, float] = OrderedDict()  # each run's first tokens; oldest first
        self.idle_tokens = 0.0
        self.state_tokens = state_tokens if state_tokens >= 1 else 0.0

    def found(self, path: Path, own: int) -> tuple[float, float]:
        """Return a request's leading tokens that are here, and those of them that are in use."""
        users, idle, in_use, cached = self.users, self.idle, 0.0, 0.0
        for run, tokens in path:
            if run in users:
                in_use += tokens
                continue
            cached += (left := idle.get(run, 0.0))
            if left < tokens:
                return in_use + cached, in_use
        return in_use + cached + idle.get(own, self.state_tokens) - self.state_tokens, in_use

    def take(self, path: Path, own: int) -> None:
        """Lock a request's runs. What was not here is, once its prefill has run."""
        users, idle = self.users, self.idle
        for run, _ in path:
            if run in users:
                users[run] += 1
            else:
                users[run] = 1
                self.idle_tokens -= idle.pop(run, 0.0)
        self.idle_tokens -= idle.pop(own, 0.0)

    def release(self, path: Path, own: int, length: float) -> float:
        """Unlock them, last first. Return the tokens that other requests are still using."""
        users, idle, in_use = self.users, self.idle, 0.0
        idle[own] = 0.0
        for run, tokens in reversed(path):
            length -= tokens
            if users[run] > 1:
                users[run] -= 1
                in_use += tokens
            else:
                del users[run]
                idle[run] = tokens
                self.idle_tokens += tokens
        if length > 0:
            idle[own] = length + self.state_tokens
            self.idle_tokens += idle[own]
        else:
            del idle[own]
        return in_use

    def evict_to(self, room: float) -> None:
        """Leave the runs that are not in use no more than `room` tokens."""
        idle = self.idle
        while (excess := self.idle_tokens - room) > 1e-6 and idle:
            tokens = idle[run := next(iter(idle))]
            if tokens > excess and not self.state_tokens:
                idle[run], self.idle_tokens = tokens - excess, room
                return
            del idle[run]
            self.idle_tokens -= tokens
