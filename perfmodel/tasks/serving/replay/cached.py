"""A replay of requests that say what they share, through each attention rank's prefix cache."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, cast

from perfmodel.arrays import GIB, Array, Num, integer, scalar
from perfmodel.operations import Offload
from perfmodel.results.diagnosis import shortfall
from perfmodel.tasks.serving.config import ServingTask
from perfmodel.tasks.serving.deployment import Deployment
from perfmodel.tasks.serving.metrics import Serving
from perfmodel.tasks.serving.replay.evaluation import ReplayedServing
from perfmodel.tasks.serving.replay.play import Played, Reuse
from perfmodel.tasks.serving.replay.pools import steady_task, whole_room_tokens
from perfmodel.tasks.serving.replay.prefix_cache import CacheRules
from perfmodel.tasks.serving.replay.prefixes import Prefixes
from perfmodel.tasks.serving.replay.records import SchedulerRules
from perfmodel.tasks.serving.replay.requests import Requests

_NOTICED_LOSS = 1.5  # prompt tokens computed, over those that a perfect cache would compute
_CAPACITY_DOUBT, _STEEP = 0.05, 0.1  # so much less room should not lose so many more hits


def cache_rules(pool: Serving) -> CacheRules:
    """Each GPU keeps its own share of a token on the host, and loads it over its own link."""
    deployment, block = pool.deployment, pool.deployment.engine.serving.cache_block_tokens
    tokens, ranks = whole_room_tokens(pool), integer(deployment.task.dp)
    if not (token_bytes := scalar(pool.state.cache.pool_bytes) * ranks / tokens):
        return CacheRules(block)
    own_bytes = scalar(pool.state.cache.host_bytes)
    load_s = pool.op_times.time_s(Offload("load cache", size_bytes=token_bytes))
    return CacheRules(block, own_bytes / token_bytes * ranks, scalar(load_s))


class CachedServing(ReplayedServing):
    """Its deployment has the hits of a cache that forgets nothing; `served` has those that came."""

    @property
    def _load(self) -> Requests:
        """Requests that stand for all that are served."""
        return cast(Requests, self.trace)

    @property
    def _possible_hits(self) -> dict[str, float]:
        """As the closed form's two shares."""
        repeated = cast(Prefixes, self._load.prefixes).repeated_tokens()
        return {"prefix_hit_rate": 0.0, "history_hit_rate": repeated / self._load.inputs.sum()}

    @property
    def _caches(self) -> bool:
        return self.given.prefix_caching and not self._as_given.bidirectional

    def _with_lengths(self, requests: Requests, longest: int) -> Deployment:
        plain = super()._with_lengths(requests, longest)
        shares = {key: float(x) * self._caches for key, x in self._possible_hits.items()}
        return replace(plain, task=steady_task(plain.task, **shares))

    @cached_property
    def served(self) -> Deployment:
        hits = self.measured["cache_hit_rate"]
        shared = hits * cast(Reuse, self.played.reuse).shared_share
        keys = {"prefix_hit_rate": shared, "history_hit_rate": hits - shared}
        keys |= {} if self.is_steady else {"input_len": float(self.played.inputs.mean())}
        return replace(self.deployment, task=steady_task(self.deployment.task, **keys))

    @cached_property
    def schedulers(self) -> list[SchedulerRules]:
        """Only the pool that runs the prompts has a prefix cache."""
        (first, *rest), pool = self._schedulers(), self.pools[0]
        own = {"cache": cache_rules(pool), "room": whole_room_tokens(pool)} if self._caches else {}
        return [replace(first, **own), *rest]  # type: ignore[arg-type]

    @property
    def routed(self) -> bool:
        return True

    @property
    def caches(self) -> int:
        """Those that a router chooses among."""
        deployment = self.pools[0].deployment
        return integer(deployment.replicas * deployment.task.dp)

    def _own_rates(self) -> list[float]:
        """A queue would change what hits, so these are the rates at this load's own hits."""
        task, (first, *rest) = self.served.task, self.schedulers
        shared, own = scalar(task.prefix_hit_rate), scalar(task.history_hit_rate)
        fixed = replace(first, cache=None, cached=shared, history=own)
        return self._rates_on(self._load, [fixed, *rest])

    @property
    def stand_in(self) -> ServingTask:
        served = self.deployment.task
        shares = {key: getattr(served, key) for key in self._possible_hits}
        return steady_task(super().stand_in, **shares, kv_offload_gib=0.0, kv_offload_ratio=0.0)

    def measure(self, played: Played) -> dict[str, float]:
        reuse, rows = cast(Reuse, played.reuse), self.scored(played)
        every, host = (x[rows].sum() / played.inputs[rows].sum() for x in reuse[:2])
        tiers = {"cache_hit_rate": every, "gpu_hit_rate": every - host, "host_hit_rate": host}
        return super().measure(played) | {name: float(x) for name, x in tiers.items()}

    @property
    def _host_bytes(self) -> float:
        """What the tier takes for each GPU."""
        return scalar(self.pools[0].state.cache.host_bytes)

    @property
    def _tier_key(self) -> str:
        return "kv_offload_ratio" if self.given.kv_offload_ratio else "kv_offload_gib"

    @property
    def _host_room_bytes(self) -> float:
        return scalar(self.pools[0].system.host_memory_gib or float("inf")) * GIB

    @property
    def fits(self) -> bool:
        return super().fits and self._host_bytes <= self._host_room_bytes

    def traffic(self) -> dict[str, Num]:
        found = super().traffic() | {"host_memory_bytes": self._host_bytes}
        if self.given.mode == "concurrency":  # what it does serve is within its capacity
            found["max_request_rate"] = max(self.max_request_rate, self.measured["samples_per_s"])
        return found

    def requests(self) -> dict[str, Array]:
        reuse, rows = cast(Reuse, self.played.reuse), self.scored(self.played)
        return super().requests() | {
            "conversation": reuse.conversation[rows],
            "cached_tokens": reuse.hits[rows].astype(int),
            "host_cached_tokens": reuse.host_hits[rows].astype(int),
        }

    def warnings(self, figures: Mapping[str, Any]) -> Iterable[str]:
        if self._host_bytes > self._host_room_bytes:
            short = shortfall(self._host_bytes, self._host_room_bytes, " in host memory")
            yield f"{short}; lower {self._tier_key}"
            figures = {**figures, "fits": super().fits}
        yield from super().warnings(figures)
        if self._caches and figures["fits"]:
            yield from self._cache_warnings(figures["cache_hit_rate"])
        elif self._host_bytes and not self._caches:
            yield f"{self._tier_key} has no effect without a prefix cache"

    def _cache_warnings(self, hits: float) -> Iterator[str]:
        task, rules = self.given, self.schedulers[0]
        if 0 < (host_tokens := cast(CacheRules, rules.cache).host_tokens) <= rules.room:
            least = getattr(task, self._tier_key) * rules.room / host_tokens
            yield (
                "the host tier holds nothing that the GPUs do not: it is written through, so "
                f"{self._tier_key} must be over {least:.3g}"
            )
        possible = sum(self._possible_hits.values())
        if 1 - hits > _NOTICED_LOSS * (1 - possible) and self._is_warm:
            better = "sticky" if task.turns > 1 or task.requests else "cache_aware"
            ways = [f"router {better}"] * (self.caches > 1 and task.router != better)
            ways.append(f"more {self._tier_key}" if host_tokens else "kv_offload_gib")
            yield (
                f"{hits:.0%} of prompt tokens hit the cache, and {possible:.0%} could; try "
                + ", or ".join(ways)
            )
        if self.is_steady and (fewer := self._hits_with(1 - _CAPACITY_DOUBT)) < hits - _STEEP:
            yield (
                f"the cache is at its edge: were it {_CAPACITY_DOUBT:.0%} smaller, {fewer:.0%} of "
                f"prompt tokens would hit in place of {hits:.0%}, so leave it more room"
            )

    def _hits_with(self, share: float) -> float:
        """Return the hit rate with a share of the room in each tier."""
        other, (first, *rest) = self.under(), self.schedulers
        cache = cast(CacheRules, first.cache)
        cache = cache._replace(host_tokens=share * cache.host_tokens)
        other.schedulers = [replace(first, room=share * first.room, cache=cache), *rest]
        return other.measured["cache_hit_rate"]

    @property
    def _is_warm(self) -> bool:
        """Whether the replay is long enough to have the hits that are possible."""
        return True
