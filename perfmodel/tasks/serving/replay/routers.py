"""Routers: each sends a request to one of a pool's attention ranks, in any of its replicas."""

from collections.abc import Sequence
from random import Random
from typing import Any, ClassVar, cast

from perfmodel.tasks.serving.replay.ranks import CachingRank, Rank
from perfmodel.tasks.serving.replay.records import Log

_WORD = 2**64 - 1


class Router:
    """A subclass gives `choose`, and is listed in `ROUTERS` and in the task's key."""

    scatters: ClassVar[bool] = True  # it pays no heed to where a conversation has been
    fewest_ranks: ClassVar[int] = 4  # among which it does as it would among any more

    def __init__(self, ranks: Sequence[Rank], log: Log, seed: int) -> None:
        self.ranks, self.log, self.rng = ranks, log, Random(seed)
        self.round: list[int] = []

    def choose(self, request: int) -> int:
        """Return a place in `ranks`."""
        raise NotImplementedError

    def _least(self, costs: Sequence[Any]) -> int:
        """Return the place of the least, and any one of equals."""
        least, start = min(costs), int(self.rng.random() * len(costs))
        return costs.index(least, start if least in costs[start:] else 0)


class RoundRobin(Router):
    """Each round is in an order of its own. Equal turns would otherwise keep their places in the
    round, and find their histories by an accident that a real server's jitter breaks."""

    def choose(self, request: int) -> int:
        if not self.round:
            self.round = sorted(range(len(self.ranks)), key=lambda _: self.rng.random())
        return self.round.pop()


class LeastLoaded(Router):
    def choose(self, request: int) -> int:
        return self._least([rank.in_flight for rank in self.ranks])


class Sticky(Router):
    """It hashes the conversation's number, so some ranks get more than their share."""

    scatters = False

    def __init__(self, ranks: Sequence[Rank], log: Log, seed: int) -> None:
        super().__init__(ranks, log, seed)
        self.salt = self.rng.getrandbits(64)

    def choose(self, request: int) -> int:
        prefixes = self.log.prefixes
        mixed = self.salt + (prefixes.conversation.item(request) if prefixes else request)
        for factor in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9):  # SplitMix64's odd multipliers
            mixed = mixed * factor & _WORD
            mixed ^= mixed >> 32
        return int(mixed % len(self.ranks))


class CacheAware(Router):
    """It takes the longest remembered prefix, until that rank's load passes the mean by more than
    the prefix saves. As in NVIDIA Dynamo's KV router, both are in tokens to prefill and to hold."""

    scatters, fewest_ranks = False, 16  # among fewer, a turn that is moved finds more history

    def choose(self, request: int) -> int:
        loads = [rank.held + 2 * rank.queued_tokens for rank in self.ranks]
        if not isinstance(self.ranks[0], CachingRank):
            return self._least(loads)
        runs, mean = self.ranks[0].runs(request), sum(loads) / len(loads)
        saved = [sum(cast(CachingRank, rank).remembered(*runs)) for rank in self.ranks]
        return self._least([(max(x, mean) - y, x) for x, y in zip(loads, saved, strict=True)])


ROUTERS: dict[str, type[Router]] = {
    "round_robin": RoundRobin,
    "least_loaded": LeastLoaded,
    "sticky": Sticky,
    "cache_aware": CacheAware,
}
