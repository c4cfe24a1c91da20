"""Play a serving task's requests through its replicas' schedulers, and measure them."""

import math
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from perfmodel.arrays import Array, integer, scalar
from perfmodel.tasks.phases.graph import PhaseGraph
from perfmodel.tasks.serving.disaggregated import kv_transfer_s
from perfmodel.tasks.serving.metrics import Serving
from perfmodel.tasks.serving.replay import figures
from perfmodel.tasks.serving.replay.offered import SAMPLED_LENGTHS, Offered
from perfmodel.tasks.serving.replay.play import (
    Clients,
    Played,
    Pool,
    play,
    requests_per_s,
    saturated_rate,
    settled,
)
from perfmodel.tasks.serving.replay.pools import (
    pools_graph,
    prefill_pool,
    scheduler_rules,
    steady_task,
)
from perfmodel.tasks.serving.replay.records import SchedulerRules
from perfmodel.tasks.serving.replay.requests import (
    Requests,
    drawn,
    staggered,
)
from perfmodel.tasks.serving.replay.routers import ROUTERS
from perfmodel.tasks.serving.steady_state import front_s

# A steady state is some waves of the requests in flight: enough for its 99th percentiles, and
# fewer where a wave is large.
FEWEST_REQUESTS, _WAVES, _LARGE_WAVE = 2000, 20, 500
# Equal requests in a closed loop repeat their fourth wave for ever. A fifth keeps the load on it.
_REPEATING_WAVES = 5
_CLOSED_LOOPS = ("concurrency", "prefill", "decode")


class Replay(Offered):
    """A replay needs a batch of one. With separate pools, its deployment is the decode pool."""

    _origin: "Replay | None" = None  # the same deployment under another load

    @cached_property
    def prefill(self) -> Serving | None:
        return None if self.given.prefill_gpus is None else prefill_pool(self)

    @cached_property
    def graph(self) -> PhaseGraph | None:
        """The phases of a job with separate pools."""
        return pools_graph(self, self.prefill) if self.prefill else None

    @property
    def pools(self) -> list[Serving]:
        return [self] if self.prefill is None else [self.prefill, self]

    @cached_property
    def schedulers(self) -> list[SchedulerRules]:
        """Those of each pool."""
        return self._schedulers()

    def _schedulers(self) -> list[SchedulerRules]:
        task, most = self.given, math.inf
        if task.mode == "offline" and task.batch and (task.num_requests or task.requests):
            most = math.ceil(task.batch / scalar(self.deployment.replicas))
        last = scheduler_rules(self, most, prefills=self.prefill is None and task.mode != "decode")
        return [scheduler_rules(self.prefill, math.inf, True), last] if self.prefill else [last]

    def under(self, **load: Any) -> Self:
        """Return the same deployment with another `request_rate` or `seed`, at the same prices."""
        task = self.given.model_copy(update=load)
        other = type(self)(self.model, self.system, task, self.cost_model, self.constants)
        other.deployment, other.schedulers = self.deployment, self.schedulers
        other.state, other.prefill, other._saturated = self.state, self.prefill, self._saturated
        other._origin = self._origin or self
        return other

    # Capacity

    def _closed_form(self, pool: Serving, **changes: Any) -> Serving:
        steady = steady_task(pool.deployment.task, **changes)
        return Serving(self.model, pool.system, steady, self.cost_model, self.constants)

    @cached_property
    def _saturated(self) -> Serving:
        """This pool under an endless queue, in closed form."""
        task, cache = self.deployment.task, self.state.cache
        queued = self._closed_form(self, mode="offline", batch=None)
        if task.mode not in ("prefill", "decode") and not self.prefill:
            return queued
        most = min(scalar(cache.max_requests) or math.inf, scalar(queued.deployment.max_seqs or 1))
        batch = most * scalar(task.dp * queued.deployment.replicas)
        return self._closed_form(self, mode="decode" if self.prefill else task.mode, batch=batch)

    @property
    def max_request_rate(self) -> float:
        return min(self.pool_rates)

    @cached_property
    def pool_rates(self) -> list[float]:
        """The most requests a second that each pool serves."""
        if self._origin:
            return self._origin.pool_rates
        rates = self._own_rates()
        if self.prefill:  # each attention rank sends one request's cache at a time
            senders = self.prefill.deployment
            transfer_s = self.transfer_s(np.array([senders.task.input_len]))[0]
            most = scalar(senders.task.dp * senders.replicas) / max(transfer_s, 1e-30)
            rates[0] = min(rates[0], most)
        return rates

    def _own_rates(self) -> list[float]:
        # No mean and spread describe a trace, or how unequal requests keep a pipeline filled.
        if self.trace or (self.given.length_spread and self.given.pp > 1):
            return self._rates_on(self.trace or self._cut(self._uncut), self.schedulers)
        pools = [self._saturated]
        if self.prefill:
            senders, task = self.prefill.deployment, self.prefill.given
            prompts = math.ceil(scalar(senders.token_budget / senders.new_tokens))
            batch = prompts * scalar(task.dp * task.pp * senders.replicas)
            pools.insert(0, self._closed_form(self.prefill, batch=batch))
        return [scalar(pool.traffic()["samples_per_s"]) for pool in pools]

    def _rates_on(self, load: Requests, schedulers: list[SchedulerRules]) -> list[float]:
        """Return the pools' rates when a sample of a load is queued at one replica of each."""
        wave = scalar(self._saturated.state.admitted)
        count = int(np.clip(wave * _WAVES / 2, FEWEST_REQUESTS, SAMPLED_LENGTHS))
        # Evenly spaced in order of length, the sample has the load's tail.
        ranked = np.argsort(load.inputs + load.outputs, kind="stable")
        places = (np.random.default_rng(0).permutation(count) + 0.5) * len(ranked) / count
        rows = ranked[places.astype(int)]
        sample = self._as_played(Requests(None, load.inputs[rows], load.outputs[rows]))
        return [
            saturated_rate(sample, rules) * scalar(pool.deployment.replicas)
            for pool, rules in zip(self.pools, schedulers, strict=True)
        ]

    def transfer_s(self, inputs: Array) -> Array:
        """Return the time that each prompt's cache takes from one pool to the other."""
        if self.prefill is None:
            return np.zeros(0)
        lengths = np.geomspace(inputs.min(), inputs.max(), 16)
        ends = zip(self.pools, self.device_pools, strict=True)
        times_s = np.max([kv_transfer_s(*end, lengths) + 0 * lengths for end in ends], 0)
        return np.asarray(np.interp(inputs, lengths, times_s))

    # The load

    @property
    def _played_clients(self) -> int:
        return max(round(self._clients / (1 if self.given.mode == "offline" else self.copies)), 1)

    @property
    def routed(self) -> bool:
        """Whether a router tells the attention ranks apart, and replicas' loads are not alike."""
        return self.given.router != "round_robin"

    @cached_property
    def copies(self) -> float:
        """Like parts that a steady state falls into, of which one is played."""
        counts = [integer(pool.deployment.replicas) for pool in self.pools]
        if self.given.mode in _CLOSED_LOOPS:
            counts.append(self._clients)
        alike = math.gcd(*counts) if self.is_steady else 1
        if not self.routed:
            return alike
        most = counts[0] * self.pools[0].given.dp // ROUTERS[self.given.router].fewest_ranks
        return max(n for n in range(1, alike + 1) if n == 1 or (n <= most and not alike % n))

    def _wave(self) -> float:
        """Return about how many requests are in flight. Under a rate, Little's law gives it."""
        task, rules = self.deployment.task, self.schedulers[-1]
        if task.mode in _CLOSED_LOOPS:
            return self._clients
        replicas, most = scalar(self.deployment.replicas), scalar(self._saturated.state.admitted)
        if (rate := self.given.request_rate) is None:
            return most * replicas
        context, running = scalar(self.state.cache.held_len), 1.0
        steps_per_s = rate / replicas * scalar(task.output_len) / rules.gain
        for _ in range(8):
            running = min(max(steps_per_s * rules.times.decode(running, context), 1), most)
        return running * replicas

    def _as_played(self, requests: Requests) -> Requests:
        """In mode prefill no token follows the first; in mode decode a step makes the first too."""
        if self.given.mode == "prefill":
            return requests._replace(outputs=np.ones_like(requests.inputs))
        return requests._replace(outputs=requests.outputs + (self.given.mode == "decode"))

    @property
    def _repeats(self) -> bool:
        """Whether its waves are large and all alike, so that one stands for the rest."""
        task = self.given
        alike = self.is_steady and task.mode == "concurrency" and not task.length_spread
        alike = alike and not self.routed
        return alike and not self.prefill and self._clients > _LARGE_WAVE * self.copies

    def scored(self, played: Played) -> slice:
        """Return the requests that count towards its figures."""
        count = len(played.inputs)
        if self._repeats:
            wave = count // _REPEATING_WAVES
            return slice(count - 2 * wave, count - wave)
        return slice(self._lead_in, count) if self._lead_in else settled(count, self.is_steady)

    @cached_property
    def _requests(self) -> Requests:
        if not self.is_steady:
            return self._as_played(self.trace or self._cut(self._uncut))
        wave = math.ceil(self._wave() / self.copies)
        waves = _WAVES // 2 if wave > _LARGE_WAVE else _WAVES
        waves = _REPEATING_WAVES if self._repeats else waves
        count = self._checked_count(wave * waves * math.ceil(FEWEST_REQUESTS / (wave * waves)))
        requests = self._as_played(self._cut(drawn(self.given, count, 1 / self.copies)))
        in_step = self.given.mode == "concurrency" and not np.ptp(requests.outputs)
        if in_step and self.deployment.engine.serving.mixes and not self.prefill:
            replicas = round(scalar(self.deployment.replicas) / self.copies)
            return staggered(requests, wave, replicas, 1 + scalar(self.state.ahead))
        return requests

    # The run

    def play(self, stretch: float = 1.0) -> Played:
        """Play the load. `stretch` lengthens every step."""
        requests, mode = self._requests, self.given.mode
        pools = [
            Pool(
                replace(rules, stretch=stretch),
                round(scalar(pool.deployment.replicas) / self.copies),
                self._router(pool),
                self.given.seed,
            )
            for pool, rules in zip(self.pools, self.schedulers, strict=True)
        ]
        served = mode in ("concurrency", "rate")
        waits_s = np.asarray(front_s(self.deployment, self.constants, requests.inputs)) * served
        count = self._played_clients
        if mode == "concurrency" and not self.is_steady:
            first = self._openers(requests)[:count]
            waits_s[first] += self._intake_s(requests.inputs[first])
        clients = Clients(count, in_batches=mode == "static")
        played = play(requests, pools, clients, waits_s, self.transfer_s(requests.inputs))
        if mode == "offline" and self.is_steady:  # an endless queue has no start to count from
            return replace(played, arrival_s=played.admitted_s)
        if mode == "static":
            return figures.by_batch(played, count)
        return figures.without_prefill(played, pools[0].rules.gain) if mode == "decode" else played

    def _router(self, pool: Serving) -> str | None:
        """A decode pool has no cache to aim at, so any router that looks takes the least loaded."""
        if pool is self.pools[0]:
            return self.given.router if self.routed else None
        return None if self.given.router == "round_robin" else "least_loaded"

    def _openers(self, requests: Requests) -> Array:
        """Return the requests that wait for no earlier turn."""
        return np.arange(len(requests.inputs))

    def _intake_s(self, inputs: Array) -> Array:
        """A run's first requests come all at once, and wait for those before them in the server."""
        replicas = integer(self.pools[0].deployment.replicas)
        tokenising_s = self.constants("serving.front_token_s") * inputs.mean()
        each_s = self.constants("serving.intake_s") + tokenising_s
        return np.asarray(np.arange(len(inputs)) // replicas * each_s)

    @cached_property
    def played(self) -> Played:
        return self.play()

    @cached_property
    def measured(self) -> dict[str, float]:
        return self.measure(self.played)

    def measure(self, played: Played) -> dict[str, float]:
        """Return a run's figures, each with the meaning that it has in the closed form."""
        mode, context = self.given.mode, scalar(self.state.cache.held_len)
        lone_ms = 0.0 if mode == "prefill" else self.schedulers[-1].times.decode(1, context) * 1e3
        measured = figures.latencies(played, self.given, self.scored(played), lone_ms)
        rate = measured["samples_per_s"] = self._served_rate(played, measured["e2e_s"])
        if mode == "rate":
            decoding_s = float(np.mean(played.done_s - played.first_s))
            in_flight = max(round(rate * measured["e2e_s"]), 1)
            return measured | {
                "global_batch": in_flight,
                "running_batch": max(rate * decoding_s, 1),
            }
        endless = mode == "offline" and self.is_steady
        in_flight = self._clients if self.is_steady else min(self._clients, len(played.inputs))
        running = min(in_flight, self._most_running)
        batch = round(running) if endless else in_flight
        if mode in ("static", "offline"):
            measured["e2e_s"] = batch / rate
        return measured | {"global_batch": batch, "running_batch": running}

    @property
    def _most_running(self) -> float:
        """The requests that all replicas' schedulers and caches let run at once."""
        held = scalar(self.state.cache.max_requests * self.given.dp) or math.inf
        return min(held, self.schedulers[-1].max_running) * scalar(self.deployment.replicas)

    def _served_rate(self, played: Played, latency_s: float) -> float:
        if self.is_steady and self.given.mode in _CLOSED_LOOPS:
            return self._clients / latency_s  # Little's law
        rate = requests_per_s(played, self.is_steady) * self.copies
        if not (self.is_steady and (offered := self.given.request_rate)):
            return rate
        keeps_up = rate > 0.95 * offered  # a sample's own rate is noisy
        return min(offered if keeps_up else rate, self.max_request_rate)
