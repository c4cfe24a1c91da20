"""A serving task, evaluated by replay. Its steps are the mean ones of those that ran."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from perfmodel.arrays import Array, Num, integer, scalar
from perfmodel.engine.estimate import IDLE_POWER
from perfmodel.errors import ConfigError
from perfmodel.lowering.constraints import Rule
from perfmodel.results.result import Phase, ServingResult
from perfmodel.tasks.serving.config import MAX_REQUESTS, POOL_KEYS, PREFILL_KEYS, ServingTask
from perfmodel.tasks.serving.constraints import rules
from perfmodel.tasks.serving.deployment import Deployment
from perfmodel.tasks.serving.disaggregated import MOST_UTILISATION, kv_transfer_s
from perfmodel.tasks.serving.metrics import Serving
from perfmodel.tasks.serving.replay import figures
from perfmodel.tasks.serving.replay.play import Played, Pool, play
from perfmodel.tasks.serving.replay.pools import prefill_pool, scheduler_rules, steady_task
from perfmodel.tasks.serving.replay.requests import Requests, drawn, mean_rate, recorded
from perfmodel.tasks.serving.replay.scheduler import SchedulerRules, Tally
from perfmodel.tasks.serving.steady_state import front_s
from perfmodel.tasks.serving.step import Load
from perfmodel.tasks.serving.warnings import TTFT_NOTE, deployment_warnings, does_not_fit

# A steady state is some waves of the requests in flight: enough for its 99th percentiles, and
# fewer where a wave is large.
_FEWEST_REQUESTS, _WAVES, _LARGE_WAVE = 2000, 20, 500


class ReplayedServing(Serving):
    """For a batch of one. With separate pools, its deployment is the decode pool."""

    @cached_property
    def _trace(self) -> Requests | None:
        return None if self.given.requests is None else recorded(self.given)

    @cached_property
    def deployment(self) -> Deployment:
        task, trace = self.given, self._trace
        if trace is not None:
            lengths = trace.inputs + trace.outputs
            if task.max_model_len is not None and lengths.max() > task.max_model_len:
                raise ConfigError(
                    f"max_model_len = {task.max_model_len}: {task.requests} has requests of up to "
                    f"{lengths.max():,} tokens; raise it, or leave it out"
                )
            means = {"input_len": trace.inputs.mean(), "output_len": trace.outputs.mean()}
            spread = trace.outputs.std() / trace.outputs.mean()
            task = steady_task(task, **{key: float(value) for key, value in means.items()})
            longest = task.max_model_len or int(lengths.max())
            task = task.model_copy(update={"length_spread": spread, "max_model_len": longest})
        return Deployment(self.model, self.system, task)

    @cached_property
    def prefill(self) -> Serving | None:
        return None if self.given.prefill_gpus is None else prefill_pool(self)

    @property
    def pools(self) -> list[Serving]:
        return [self] if self.prefill is None else [self.prefill, self]

    def rules(self) -> Iterator[Rule]:
        own, devices = self.given.prefill_gpus or 0, self.system.num_devices
        yield Rule(
            "prefill_gpus must leave GPUs to decode",
            own < devices,
            lambda: f"it is {own} of {devices}; lower it, or add GPUs",
        )
        yield from rules(self.deployment)
        for rule in rules(self.prefill.deployment) if self.prefill else ():
            yield rule._replace(reason=f"in the prefill pool, {rule.reason}")

    def launch_rules(self, given: Collection[str] = ()) -> Iterator[Rule]:
        yield from super().launch_rules(given)
        for rule in self.prefill.launch_rules(given) if self.prefill else ():
            yield rule._replace(reason=f"in the prefill pool, {rule.reason}")

    @property
    def idle_gpus(self) -> Num:
        if self.prefill is None:
            return super().idle_gpus
        used = (x.deployment.replicas * x.deployment.replica_gpus for x in self.pools)
        return self.system.num_devices - sum(used)

    @property
    def stand_in(self) -> ServingTask:
        task = self.deployment.task
        keys = task.model_fields_set.difference(PREFILL_KEYS, ["length_spread"])
        given = {key: getattr(steady_task(task), key) for key in keys}
        given |= {key: round(given[key]) for key in keys & {"input_len", "output_len"}}
        mode = "offline" if task.mode == "rate" else task.mode
        return steady_task(ServingTask.model_construct(**given), mode=mode)

    @property
    def quick(self) -> Serving:
        return Serving(self.model, self.system, self.stand_in, self.cost_model, self.constants)

    # The replay

    def _steady(self, **changes: Any) -> Serving:
        return self._steady_for(steady_task(self.deployment.task, **changes))

    def _steady_for(self, task: ServingTask) -> Serving:
        return Serving(self.model, self.system, task, self.cost_model, self.constants)

    @cached_property
    def _saturated(self) -> Serving:
        """This pool under an endless queue, in closed form."""
        mode = self.given.mode
        if mode != "prefill" and mode != "decode" and not self.prefill:
            return self._steady(mode="offline", batch=None)
        deployment, cache = self._steady(mode="offline").deployment, self.state.cache
        each = min(scalar(cache.max_requests) or math.inf, scalar(deployment.max_seqs or 1))
        batch = each * scalar(self.given.dp * deployment.replicas)
        return self._steady(mode="decode" if self.prefill else mode, batch=batch)

    @property
    def max_request_rate(self) -> float:
        return min(self.pool_rates)

    @cached_property
    def pool_rates(self) -> list[float]:
        """The most requests a second that each pool serves."""
        rate = scalar(self._saturated.traffic()["samples_per_s"])
        if (pool := self.prefill) is None:
            return [rate]
        deployment = pool.deployment
        ranks = scalar(deployment.task.dp * deployment.replicas)
        prompts = math.ceil(scalar(deployment.token_budget / deployment.new_tokens))
        task = steady_task(pool.given, batch=ranks * prompts * scalar(pool.given.pp))
        sent = ranks / max(self._transfer_s(np.array([deployment.task.input_len]))[0], 1e-30)
        return [min(scalar(self._steady_for(task).traffic()["samples_per_s"]), sent), rate]

    def _transfer_s(self, inputs: Array) -> Array:
        if self.prefill is None:
            return np.zeros(0)
        lengths = np.geomspace(inputs.min(), inputs.max(), 16)
        times_s = np.max([kv_transfer_s(pool, lengths) + 0 * lengths for pool in self.pools], 0)
        return np.asarray(np.interp(inputs, lengths, times_s))

    @cached_property
    def schedulers(self) -> list[SchedulerRules]:
        task, most = self.given, math.inf
        if task.mode != "rate" and task.batch is not None and (task.num_requests or self._trace):
            most = math.ceil(task.batch / scalar(self.deployment.replicas))
        alone = self.prefill is None and task.mode != "decode"
        own = scheduler_rules(self, most if task.mode == "offline" else math.inf, alone)
        return [scheduler_rules(self.prefill, math.inf, True), own] if self.prefill else [own]

    @property
    def is_steady(self) -> bool:
        """Whether the load goes on for ever, so that a replay is only a sample of it."""
        task = self.given
        ends = task.mode in ("static", "prefill") or (task.mode == "offline" and task.batch)
        return not (ends or task.num_requests or task.requests)

    @cached_property
    def _clients(self) -> int:
        """Requests in flight, where the load fixes them."""
        task = self.given
        if task.mode == "offline":
            return task.num_requests or integer(task.batch or MAX_REQUESTS)
        return integer(self.deployment.replicas if task.batch is None else task.batch)

    @cached_property
    def _copies(self) -> int:
        """Like parts that a steady state falls into, of which one is played."""
        counts = [integer(pool.deployment.replicas) for pool in self.pools]
        closed = [self._clients] * (self.given.mode in ("concurrency", "decode"))
        return math.gcd(*counts, *closed) if self.is_steady else 1

    def _wave(self) -> float:
        """About how many requests are in flight. Under a rate, Little's law gives it."""
        task, own = self.deployment.task, self.schedulers[-1]
        if task.mode in ("concurrency", "decode"):
            return self._clients
        replicas, most = scalar(self.deployment.replicas), scalar(self._saturated.state.admitted)
        if task.request_rate is None:
            return most * replicas
        context, running = scalar(self.state.cache.held_len), 1.0
        steps_per_s = task.request_rate / replicas * scalar(task.output_len) / own.gain
        for _ in range(8):
            running = min(max(steps_per_s * own.times.decode(running, context), 1), most)
        return running * replicas

    @cached_property
    def _requests(self) -> Requests:
        task, requests = self.given, self._trace
        if requests is None:
            count = task.num_requests or self._clients
            if self.is_steady:
                wave = math.ceil(self._wave() / self._copies)
                waves = _WAVES // 2 if wave > _LARGE_WAVE else _WAVES
                count = wave * waves * math.ceil(_FEWEST_REQUESTS / (wave * waves))
            if count > MAX_REQUESTS:
                raise ConfigError(
                    f"this load takes {count:,} requests to replay, past the limit of "
                    f"{MAX_REQUESTS:,}; give num_requests, or a smaller load"
                )
            requests = drawn(task, count, 1 / self._copies)
            longest = integer(self.deployment.longest)  # a request stops at max_model_len
            inputs = np.minimum(requests.inputs, max(longest - (task.mode != "prefill"), 1))
            outputs = np.clip(longest - inputs, 1, requests.outputs)
            requests = Requests(requests.arrival_s, inputs, outputs)
        alone = task.mode == "prefill"
        return requests._replace(outputs=np.ones_like(requests.inputs)) if alone else requests

    def play(self, stretch: float = 1.0) -> Played:
        """`stretch` lengthens every step."""
        requests, counts = self._requests, (x.deployment.replicas for x in self.pools)
        pools = [
            Pool(each._replace(stretch=stretch), integer(count) // self._copies)
            for each, count in zip(self.schedulers, counts, strict=True)
        ]
        served = self.given.mode in ("concurrency", "rate")
        waits_s = np.asarray(front_s(self.deployment, self.constants, requests.inputs)) * served
        clients = self._clients // (1 if self.given.mode == "offline" else self._copies)
        if self.given.mode == "concurrency" and not self.is_steady:
            waits_s[:clients] += self._intake_s(requests.inputs[:clients])
        return play(requests, pools, clients, waits_s, self._transfer_s(requests.inputs))

    def _intake_s(self, inputs: Array) -> Array:
        """A run's first requests come all at once, and wait for those before them in the server."""
        replicas = integer(self.pools[0].deployment.replicas)
        tokenising_s = self.constants("serving.front_token_s") * inputs.mean()
        each_s = self.constants("serving.intake_s") + tokenising_s
        return np.asarray(np.arange(len(inputs)) // replicas * each_s)

    def at_rate(self, request_rate: float) -> "ReplayedServing":
        """The same deployment under another load. Its steps are not priced again."""
        task = self.given.model_copy(update={"request_rate": request_rate})
        other = ReplayedServing(self.model, self.system, task, self.cost_model, self.constants)
        other.schedulers, other._saturated = self.schedulers, self._saturated
        return other

    @cached_property
    def played(self) -> Played:
        return self.play()

    # What a result is built from

    @property
    def offered_rate(self) -> float | None:
        times_s = self._trace and self._trace.arrival_s
        return self.given.request_rate or (None if times_s is None else mean_rate(times_s))

    @property
    def tail_len(self) -> int:
        """The 99th percentile of its prompts' lengths."""
        requests = self._trace or drawn(self.given, _FEWEST_REQUESTS, 1.0)
        return int(np.percentile(requests.inputs, 99))

    def measure(self, played: Played) -> dict[str, float]:
        task, context = self.deployment.task, scalar(self.state.cache.held_len)
        lone_ms = 0.0 if task.mode == "prefill" else self.schedulers[-1].times.decode(1, context)
        found = figures.latencies(played, self.given, self.is_steady, lone_ms * 1e3)
        rate = figures.requests_per_s(played, self.is_steady) * self._copies
        if self.is_steady and self.given.request_rate:  # a sample's own rate is noisy
            keeps_up = rate > 0.95 * self.given.request_rate <= 0.95 * self.max_request_rate
            rate = min(
                math.inf if keeps_up else rate, self.given.request_rate, self.max_request_rate
            )
        decoding_s = np.mean(played.done_s - played.first_s)
        found |= {"samples_per_s": rate, "running_batch": max(float(rate * decoding_s), 1.0)}
        if task.mode == "rate":
            found["global_batch"] = max(round(rate * found["e2e_s"]), 1)
        elif task.mode == "offline" and self.is_steady:  # as the closed form, one wave of the queue
            found["global_batch"] = max(round(found["running_batch"]), 1)
            found["e2e_s"] = found["global_batch"] / rate
        elif task.mode in ("concurrency", "decode"):
            found["global_batch"] = self._clients
        else:
            found |= {"global_batch": len(played.inputs), "e2e_s": float(played.done_s.max())}
        return found

    @cached_property
    def measured(self) -> dict[str, float]:
        return self.measure(self.played)

    def traffic(self) -> dict[str, Num]:
        fits = all(scalar(pool.state.cache.max_requests) for pool in self.pools)
        if self.given.mode in ("static", "decode"):
            fits = bool(self.state.cache.max_requests >= self.state.cached_requests)
        found: dict[str, Num] = {"fits": fits, **self.measured}
        found["max_request_rate"] = self.max_request_rate
        if (rate := self.offered_rate) is not None:
            found["request_rate"] = rate
        if self.prefill:
            found["kv_transfer_ms"] = self._transfer_s(self.played.inputs).mean() * 1e3
        return found

    def mean_loads(
        self, pool: Serving, tallies: tuple[Tally, Tally]
    ) -> dict[str, tuple[Load, Num]]:
        found: dict[str, tuple[Load, Num]] = {}
        queries = 1 + scalar(pool.given.speculative_tokens)
        for name, each in zip(("prefill", "decode"), tallies, strict=True):
            if each.steps:
                load = Load(pool.deployment, pool.constants, each.requests / each.steps, queries)
                if each.requests:
                    load = replace(load, context=each.context / each.requests)
                if each.tokens:
                    sizes = {"prompt_tokens": each.tokens, "prompt_ranks": each.ranks}
                    load = replace(load, **{key: x / each.steps for key, x in sizes.items()})  # type: ignore[arg-type]
                    load = replace(load, position=each.position / each.tokens)
                found["mixed" if each.tokens and each.requests else name] = load, each.steps
        return found or {"decode": (Load(pool.deployment, pool.constants, 1.0, queries), 1.0)}

    @cached_property
    def loads(self) -> Mapping[str, tuple[Load, Num]]:
        return self.mean_loads(self, self.played.tallies[-1])

    @property
    def microbatches(self) -> Num:
        running = self.measured["running_batch"] / scalar(self.deployment.replicas)
        return min(max(running, 1), scalar(self.given.pp))

    @cached_property
    def cached_requests(self) -> Num:
        """Those of the mean length that would fill the cache as far as the replay's peak did."""
        cache, own = self.state.cache, self.schedulers[-1]
        if self.given.mode in ("static", "decode"):
            return self.state.cached_requests
        share = min(self.played.peak_tokens / own.room, 1)
        return max(share * scalar(cache.max_requests), 1)

    def running_costs(self, step_s: Num) -> dict[str, Num]:
        """Replicas that wait for requests draw their idle power."""
        found, played = super().running_costs(step_s), self.played
        if "energy_per_step_j" in found:
            busy_s = sum(
                (prompts.time_s + decodes.time_s) * scalar(pool.deployment.replica_gpus)
                for pool, (prompts, decodes) in zip(self.pools, played.tallies, strict=True)
            )
            own = scalar(self.deployment.replicas * self.deployment.replica_gpus)
            busy = busy_s * self._copies / (played.done_s.max() * own)
            idle_j = step_s * (IDLE_POWER * (self.bill.chips_w or 0) + self.bill.others_w)
            found["energy_per_step_j"] = idle_j + busy * (found["energy_per_step_j"] - idle_j)
        return found

    def requests(self) -> dict[str, Array]:
        rows = figures.settled(len(self.played.inputs), self.is_steady)
        return {name: each[rows] for name, each in figures.request_columns(self.played).items()}

    def phases(self) -> dict[str, Phase]:
        if (pool := self.prefill) is None:
            return super().phases()
        load = self.mean_loads(pool, self.played.tallies[0])["prefill"][0]
        return {"prefill": pool.phase(load, pool.estimate("prefill", load), 1.0)} | super().phases()

    def finish(self, shared: dict[str, Any]) -> ServingResult:
        result = super().finish(shared | {"preemptions": round(shared["preemptions"])})
        if pool := self.prefill:
            own = {key: getattr(pool.given, key) for key in POOL_KEYS}
            own |= {"gpus": self.given.prefill_gpus, "replicas": integer(pool.deployment.replicas)}
            result.layout.update({f"prefill_{key}": value for key, value in own.items() if value})
        return result

    def warnings(self, figures: Mapping[str, Any]) -> Iterable[str]:
        if (rate := self.offered_rate or 0) > (most := self.max_request_rate):
            yield (
                f"the load is past capacity: {rate:.3g} requests/s against max_request_rate "
                f"{most:.3g}, so the queue and TTFT grow for as long as it lasts"
            )
        elif rate > MOST_UTILISATION * most:
            yield f"the load is {rate / most:.0%} of the most, so TTFT turns on small errors"
        if self.prefill and not self.prefill.state.cache.max_requests:
            own = {**figures, "peak_memory_bytes": self.prefill.peak_memory_bytes}
            yield f"the prefill pool {does_not_fit(self.prefill.state.cache, own)}"
        elif not figures["fits"]:
            yield does_not_fit(self.state.cache, figures)
        if count := figures["preemptions"]:
            yield f"the KV cache fills up, and {count:,.0f} preemptions repeat work"
        for pool in self.pools:
            yield from deployment_warnings(pool.deployment)
        if self.given.mode in ("concurrency", "offline"):
            yield TTFT_NOTE
