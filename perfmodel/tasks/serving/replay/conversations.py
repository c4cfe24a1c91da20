"""A replay of drawn conversations: how many to play, on how many replicas, and the most that hold.

A steady state plays a few of the replicas, with their share of the load. In a closed loop, clients
start part of the way through a conversation, so the mix of turns is steady from the start. Under a
rate, conversations start at random for four times as long as one lasts.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, cached_property
from typing import Any, NamedTuple, Self, cast

import numpy as np

from perfmodel.arrays import Array, Num, integer, scalar
from perfmodel.errors import ConfigError
from perfmodel.results.diagnosis import no_effect
from perfmodel.tasks.serving.config import MAX_REQUESTS, ServingTask
from perfmodel.tasks.serving.deployment import Deployment
from perfmodel.tasks.serving.replay.cached import CachedServing
from perfmodel.tasks.serving.replay.evaluation import ReplayedServing
from perfmodel.tasks.serving.replay.offered import SAMPLED_LENGTHS
from perfmodel.tasks.serving.replay.play import Played, Reuse, requests_per_s
from perfmodel.tasks.serving.replay.prefixes import Prefixes
from perfmodel.tasks.serving.replay.requests import (
    Requests,
    Turns,
    arrivals_s,
    has_prefixes,
    idle_traffic_keys,
)
from perfmodel.tasks.serving.replay.routers import ROUTERS
from perfmodel.tasks.serving.replay.run import FEWEST_REQUESTS
from perfmodel.tasks.serving.replay.turns import conversations, last_turn_tokens, prefix_tokens

_WAVES = 10  # turns of each client in a closed loop
_LIFETIMES, _FEWEST_CONVERSATIONS = 4, 150  # under a rate
_REDRAWS = 2
_WARM_UP = 5  # a sample's length, over that of the start that is not scored
_VISITS = 4  # to each cache by each shared prefix, after which 98% of them are there
_FEW_REQUESTS = 6000  # as many replicas are played as this allows
_KEEPS_UP = 0.85  # of the offered rate: a sample's own is about 4% off, by chance
_STRIDE, _GAIN = 1.3, 1.02  # in conversations, towards the peak, for as long as the rate gains so
_CLIFF = 0.9  # of the peak's rate: with less one stride on, the cache has overflowed
_MOST_PROBED = 10_000  # conversations on one replica


def replay_class(task: ServingTask) -> type[ReplayedServing]:
    if not has_prefixes(task):
        return ReplayedServing
    return Conversations if task.converses else CachedServing


class Peak(NamedTuple):
    """A replica's highest throughput in a closed loop."""

    conversations: int
    requests_per_s: float


class Conversations(CachedServing):
    is_probe = False  # of its capacity: as few replicas are played as its router allows

    # Lengths

    @cached_property
    def _longest(self) -> float:
        """The tokens past which a conversation does not go on."""
        task, nominal = self.given, last_turn_tokens(self.given)
        if task.max_model_len is None:
            return max(self.model.max_positions or math.inf, nominal)
        if nominal > task.max_model_len:
            raise ConfigError(
                f"max_model_len = {task.max_model_len}: a conversation has {nominal:,} tokens "
                f"after its {task.turns} turns; raise it, or lower turns"
            )
        return scalar(task.max_model_len)

    @cached_property
    def _sampled(self) -> int:
        turns = self.given.turns
        return max(SAMPLED_LENGTHS // turns, 20) if self.given.length_spread else 1

    @cached_property
    def _load(self) -> Requests:
        task = self.given.model_copy(update={"num_prefixes": 1})
        return conversations(task, self._sampled, self._longest, np.random.default_rng(0))

    @property
    def _mean_turns(self) -> float:
        return len(self._load.inputs) / self._sampled

    @property
    def _possible_hits(self) -> dict[str, float]:
        (_, inputs, outputs, _, turns), shared = self._load, prefix_tokens(self.given)
        seen = inputs if self.given.prefill_gpus else inputs + outputs - 1  # by the cache
        history = ((seen - shared)[:-1] * ~cast(Turns, turns).opens[1:]).sum()
        hits = {"prefix_hit_rate": shared * len(inputs), "history_hit_rate": history}
        if self.given.num_prefixes > 1:  # few of those that run at once have the same one
            hits = {"prefix_hit_rate": 0, "history_hit_rate": sum(hits.values())}
        return {key: float(tokens / inputs.sum()) for key, tokens in hits.items()}

    @cached_property
    def deployment(self) -> Deployment:
        load = self._load
        longest = self.given.max_model_len or np.max(load.inputs + load.outputs)
        return self._with_lengths(load, integer(longest))

    @property
    def cut_share(self) -> float:
        return 1 - self._mean_turns / self.given.turns

    @property
    def tail_len(self) -> int:
        """Of the tokens that a turn must compute, even with a perfect cache."""
        (_, inputs, outputs, _, turns), shared = self._load, prefix_tokens(self.given)
        before = np.where(cast(Turns, turns).opens, shared, np.roll(inputs + outputs, 1))
        return max(int(np.percentile(inputs - before, 99)), 1)

    def peak_rate(self, slack_s: float) -> float:
        return 0.0  # a conversation's turns spread its burst out

    # The sample

    @property
    def _room_tokens(self) -> float:
        """What one replica remembers, in its larger tier."""
        rules = self.schedulers[0]
        return max(rules.room, rules.cache.host_tokens) if rules.cache else 0.0

    @property
    def _remembered(self) -> float:
        """The conversations that fill that."""
        task, state = self.deployment.task, self.schedulers[0].state_tokens
        own = task.input_len * (1 - task.prefix_hit_rate) + task.output_len + state
        return self._room_tokens / scalar(own)

    @cached_property
    def _whole_count(self) -> float:
        """The requests that a steady state of all the replicas takes."""
        task, replicas = self.given, scalar(self.pools[0].deployment.replicas)
        held = min(task.num_prefixes, self._room_tokens / max(prefix_tokens(task), 1))
        warming = _WARM_UP * _VISITS * held * self.caches
        if task.request_rate:
            live = self._wave() + task.request_rate * task.think_time_s
            return max(_LIFETIMES * live * self._mean_turns, warming)
        # A conversation that is scattered finds what it left on a cache many turns ago.
        kept = min(task.turns, self.caches, self._remembered * replicas / self._clients + 1)
        waves = _WARM_UP * kept if ROUTERS[task.router].scatters else 0
        fewest = _WARM_UP if self.is_probe else _WAVES
        return max(self._clients * max(waves, fewest), warming)

    @cached_property
    def copies(self) -> float:
        if not self.is_steady:
            return 1
        counts = [integer(pool.deployment.replicas) for pool in self.pools]
        # Conversations that start at random and are hashed load each replica independently.
        alone = self.given.router == "sticky" and (self.given.request_rate or self.is_probe)
        ranks = 1 if alone else ROUTERS[self.given.router].fewest_ranks
        fewest = math.ceil(ranks * counts[0] / self.caches)
        affordable = 0 if self.is_probe else counts[0] * _FEW_REQUESTS // self._whole_count
        most = counts[0] / min(max(fewest, affordable), counts[0])
        if len(counts) == 1:
            return most
        return max(n for n in range(1, int(most) + 1) if not math.gcd(*counts) % n)

    @cached_property
    def _requests(self) -> Requests:
        return self._drawn(self.given.num_requests or self._whole_count / self.copies)

    @cached_property
    def played(self) -> Played:
        """Slow answers make conversations last, so the sample is drawn again if it was too short.
        Where a queue takes most of their time, none is long enough."""
        played, task = self.play(), self.given
        for _ in range(_REDRAWS if self.is_steady and task.request_rate else 0):
            rows = self.scored(played)
            turn_s, queued_s = (
                np.mean((x - played.arrival_s)[rows]) for x in (played.done_s, played.admitted_s)
            )
            rate = cast(float, task.request_rate)
            wanted = _LIFETIMES * rate / self.copies * (turn_s + task.think_time_s) * task.turns
            drawn = len(self._requests.inputs)
            if wanted < _STRIDE * drawn or queued_s > turn_s / 2:
                break
            self._requests = self._drawn(min(wanted, 3 * drawn, MAX_REQUESTS / 2))
            played = self.play()
        return played

    def _drawn(self, requests: float) -> Requests:
        task, turns, clients = self.given, self._mean_turns, self._played_clients
        most = math.ceil(max(requests, FEWEST_REQUESTS * self.is_steady))
        count = math.ceil(most / turns * (1.2 if self.cut_share else 1))
        if task.request_rate:
            count = max(count, _FEWEST_CONVERSATIONS * self.is_steady)
        else:
            count = count + 2 * clients if self.is_steady else max(count, min(clients, most))
        self._checked_count(min(count * task.turns, most + (count * task.turns - most) // 2))
        rng, closed = np.random.default_rng(task.seed), not task.request_rate
        longest, midway = scalar(self.deployment.longest), clients * (closed and self.is_steady)
        prefixes = task.num_prefixes / (self.copies if task.router == "cache_aware" else 1)
        part = task.model_copy(update={"num_prefixes": math.ceil(prefixes)})
        drawn = self._scattered(conversations(part, count, longest, rng, midway), rng)
        sent = cast(Turns, drawn.turns)._replace(most=most)
        if not (rate := task.request_rate):
            start_s = rng.uniform(0, task.think_time_s * self.is_steady, count)
            return drawn._replace(turns=sent._replace(start_s=start_s))
        starts_s = arrivals_s(task, count, rate / self.copies * count / len(sent.opens), 1, rng)
        if self.is_steady:
            sent = sent._replace(most=MAX_REQUESTS, until_s=starts_s[-1])
        return drawn._replace(arrival_s=starts_s[np.cumsum(sent.opens) - 1], turns=sent)

    def _scattered(self, requests: Requests, rng: np.random.Generator) -> Requests:
        """The replicas that are played stand for whichever part of the fleet a turn is sent to, so
        a turn finds only the history that its conversation left in the same part."""
        if self.copies == 1 or not ROUTERS[self.given.router].scatters:
            return requests
        prefixes = cast(Prefixes, requests.prefixes)
        parts = (rng.random(len(requests.inputs)) * self.copies).astype(int)
        owner = prefixes.owner * math.ceil(self.copies) + parts
        return requests._replace(prefixes=replace(prefixes, owner=owner))

    def _openers(self, requests: Requests) -> Array:
        return np.flatnonzero(cast(Turns, requests.turns).opens)

    # Figures

    def _served_rate(self, played: Played, latency_s: float) -> float:
        task = self.given
        if self.is_steady and not task.request_rate:
            return self._clients / (latency_s + task.think_time_s)  # Little's law
        rate = requests_per_s(played, self.is_steady) * self.copies
        if not (self.is_steady and (offered := task.request_rate)):
            return rate
        return offered if rate > _KEEPS_UP * offered else rate

    def measure(self, played: Played) -> dict[str, float]:
        found, rows = super().measure(played), self.scored(played)
        decoding_s = float(np.mean((played.done_s - played.first_s)[rows]))
        return found | {"running_batch": max(found["samples_per_s"] * decoding_s, 1)}

    def traffic(self) -> dict[str, Num]:
        found = super().traffic()
        if self.is_steady:  # a sample may end before its queue has grown
            found["samples_per_s"] = min(found["samples_per_s"], found["max_request_rate"])
        return found

    @property
    def _is_warm(self) -> bool:
        if self.is_steady:
            return True
        count = len(np.unique(cast(Reuse, self.played.reuse).conversation))
        ended = len(self.played.inputs) >= _KEEPS_UP * count * self._mean_turns
        return ended and count >= _WARM_UP * _VISITS * self.given.num_prefixes

    def load_warnings(self) -> Iterator[str]:
        task = self.given
        yield from map(no_effect, idle_traffic_keys(task))
        if (share := self.cut_share) >= 0.01:
            yield (
                f"{share:.0%} of the turns are left out, since their conversations would pass "
                f"{self._longest:,.0f} tokens, the longest that is served"
            )
        if task.think_time_s and task.request_rate and task.turns == 1:
            yield no_effect("think_time_s")

    # Capacity

    def under(self, **load: Any) -> Self:
        other = super().under(**load)
        if self.prefill and "request_rate" in load:  # its pools' rates are at its own hits
            other._origin = None
        return other

    def _own_rates(self) -> list[float]:
        if self.prefill or (peak := self.peak) is None:
            return super()._own_rates()
        return [peak.requests_per_s * scalar(self.deployment.replicas)]

    @cached_property
    def peak(self) -> Peak | None:
        """More conversations fill the steps, until they push each other out of the cache. So this
        climbs from the number that the cache holds. It is None where they are too many to play."""
        task, replicas = self.given, scalar(self.deployment.replicas)
        cold = self._closed_form(self._saturated, history_hit_rate=0.0)
        warm_per_s, cold_per_s = (
            scalar(each.traffic()["samples_per_s"]) / replicas for each in (self._saturated, cold)
        )
        most = _STRIDE * (scalar(self._saturated.state.admitted) + warm_per_s * task.think_time_s)
        count = min(max(self._remembered / _STRIDE**0.5, cold_per_s * task.think_time_s, 1), most)
        if count == most and (self.caches == 1 or task.router == "sticky"):  # no hit is lost
            return Peak(math.ceil(most / _STRIDE), warm_per_s)
        if count > _MOST_PROBED:
            return None

        @cache
        def tried(count: int) -> Peak:
            return Peak(count, self._probe(count).measured["samples_per_s"] / replicas)

        def larger(peak: Peak, stride: float = _STRIDE) -> int:
            return math.ceil(min(peak.conversations * stride, most, _MOST_PROBED))

        best = tried(math.ceil(count))
        for stride in (_STRIDE, 1 / _STRIDE)[: 2 * (count < most)]:
            while True:
                other = tried(larger(best, stride))
                best, before = max(best, other, key=lambda each: each.requests_per_s), best
                if best.requests_per_s < _GAIN * before.requests_per_s:
                    break
        if (
            count < most
            and (past := tried(larger(best))).requests_per_s < _CLIFF * best.requests_per_s
        ):
            # Those that start at random are N give or take its root, and a fall does not mend.
            swing = 2 * math.sqrt(best.conversations * integer(task.dp))
            safe = tried(max(round(best.conversations - swing), math.ceil(best.conversations / 2)))
            return safe._replace(requests_per_s=max(safe.requests_per_s, past.requests_per_s))
        return best

    def _probe(self, conversations: int) -> Self:
        batch = conversations * integer(self.deployment.replicas)
        unset = dict.fromkeys(("request_rate", "num_requests", "ttft_target_ms", "tpot_target_ms"))
        probe = self.under(mode="concurrency", batch=batch, seed=0, **unset)
        probe.is_probe = True
        return probe
