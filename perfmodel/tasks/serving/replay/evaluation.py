"""The two evaluations of a serving task: by replay, and in closed form with a replay on demand."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from perfmodel.arrays import Array, Num, divides, integer, maximum, scalar, total
from perfmodel.costs.power import ChipPower
from perfmodel.lowering.constraints import Rule
from perfmodel.results.bill import Bill
from perfmodel.results.breakdown import WeightedStep
from perfmodel.results.diagnosis import no_effect
from perfmodel.results.evaluation import step_time_s
from perfmodel.results.result import Phase, ServingResult
from perfmodel.tasks.phases.pools import joint_bill, unpriced
from perfmodel.tasks.serving.config import POOL_KEYS, PREFILL_KEYS, TARGET_KEYS, ServingTask
from perfmodel.tasks.serving.disaggregated import MOST_UTILISATION
from perfmodel.tasks.serving.metrics import Serving
from perfmodel.tasks.serving.replay import figures
from perfmodel.tasks.serving.replay.pools import steady_task
from perfmodel.tasks.serving.replay.records import Tally
from perfmodel.tasks.serving.replay.requests import idle_traffic_keys, trace_warnings
from perfmodel.tasks.serving.replay.run import Replay
from perfmodel.tasks.serving.step import Load
from perfmodel.tasks.serving.warnings import TTFT_NOTE, deployment_warnings, does_not_fit

_FEW_CUT = 0.01  # of the requests: a smaller share that is cut short goes without a warning


class ClosedFormServing(Serving):
    """Its figures are the closed form's. A replay gives only its table of requests, and their share
    within the targets, so that a target changes no prediction."""

    @cached_property
    def replay(self) -> "ReplayedServing":
        return ReplayedServing(self.model, self.system, self.given, self.cost_model, self.constants)

    def requests(self) -> dict[str, Array]:
        """Return the columns of a table of its requests."""
        return self.replay.requests()

    def traffic(self) -> dict[str, Num]:
        if not self.given.has_targets:
            return super().traffic()
        return super().traffic() | {
            "within_targets": self.replay.measured["within_targets"],
            "max_request_rate": self.replay.max_request_rate,
        }

    @property
    def stand_in(self) -> ServingTask:
        if not self.given.has_targets:
            return self.given
        kept = self.given.model_fields_set.difference(TARGET_KEYS)
        return ServingTask.model_construct(**{key: getattr(self.given, key) for key in kept})

    @property
    def quick(self) -> Serving:
        if not self.given.has_targets:
            return self
        return Serving(self.model, self.system, self.stand_in, self.cost_model, self.constants)

    def warnings(self, figures: Mapping[str, Any]) -> Iterable[str]:
        yield from super().warnings(figures)
        if self.given.has_targets:
            yield from map(no_effect, idle_traffic_keys(self.given))


class ReplayedServing(Replay):
    """A result from a replay. Its steps are the mean ones of those that ran."""

    def rules(self) -> Iterator[Rule]:
        own, devices = self.given.prefill_gpus or 0, self.system.num_devices
        yield Rule(
            "prefill_gpus must leave GPUs to decode",
            own < devices,
            lambda: f"it is {own} of {devices}; lower it, or add GPUs",
        )
        if self.prefill and self.system.network.sites > 1:
            site = integer(self.system.site_devices)
            sizes = [integer(pool.deployment.replica_gpus) for pool in self.pools]
            yield Rule(
                "with separate pools, sites must hold whole replicas",
                all(divides(size, site) for size in sizes),
                lambda: f"a site has {site} GPUs, and replicas {sizes[0]} and {sizes[1]}",
            )
        yield from self.graph.rules() if self.graph else super().rules()

    def launch_rules(self, given: Collection[str] = ()) -> Iterator[Rule]:
        return self.graph.launch_rules(given) if self.graph else super().launch_rules(given)

    @cached_property
    def bill(self) -> Bill:
        return joint_bill(self.device_pools)

    @property
    def idle_gpus(self) -> Num:
        return self.graph.idle_gpus if self.graph else super().idle_gpus

    @property
    def stand_in(self) -> ServingTask:
        """The keys that were given, in closed form at the mean lengths that were served."""
        task, served = self.given, self.deployment.task
        keys = task.model_fields_set.difference(PREFILL_KEYS, ["length_spread"])
        if task.requests or task.length_spread or task.converses:  # it may act on the longest
            keys.discard("max_model_len")
        given = {key: getattr(task, key) for key in keys}
        given["input_len"] = round(scalar(served.input_len))
        if task.mode != "prefill":
            given["output_len"] = round(scalar(served.output_len))
        mode = "offline" if task.mode == "rate" else task.mode
        return steady_task(ServingTask.model_construct(**given), mode=mode)

    @property
    def quick(self) -> Serving:
        return Serving(self.model, self.system, self.stand_in, self.cost_model, self.constants)

    @property
    def fits(self) -> bool:
        if self.given.mode in ("static", "decode"):
            return bool(self.state.cache.max_requests >= self.state.cached_requests)
        return all(scalar(pool.state.cache.max_requests) for pool in self.pools)

    def traffic(self) -> dict[str, Num]:
        found: dict[str, Num] = {"fits": self.fits, **self.measured}
        found["max_request_rate"] = self.max_request_rate
        if (rate := self.offered_rate) is not None:
            found["request_rate"] = rate
        if self.prefill:
            found["kv_transfer_ms"] = self.transfer_s(self.played.inputs).mean() * 1e3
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

    def power_share(self, step_s: Num) -> Num:
        """Each pool draws the watts of its own steps, and idles while it waits for requests."""
        steps = [self.steps]
        if pool := self.prefill:
            load = self.mean_loads(pool, self.played.tallies[0])["prefill"][0]
            steps.insert(0, [WeightedStep(pool.estimate("prefill", load), 1.0)])
        drawn_w, full_w, whole_s = [], [], float(self.played.done_s.max())
        for pool, own, tallies in zip(self.pools, steps, self.played.tallies, strict=True):
            replicas, system = pool.deployment.replicas, pool.deployment.system
            chip = ChipPower(system, self.constants)
            busy_s = sum(each.time_s for each in tallies) * self.copies / scalar(replicas)
            joules = total(w * chip.joules(x.step_time_s, x.busy_s, x.work_j) for x, w in own)
            above_w = (joules / step_time_s(own) - chip.idle_w) * min(busy_s / whole_s, 1.0)
            ranks = replicas * pool.deployment.replica_gpus
            drawn_w.append(system.num_devices * chip.idle_w + ranks * above_w)
            full_w.append(system.num_devices * chip.full_w)
        return total(drawn_w) / maximum(total(full_w), 1e-30)

    def requests(self) -> dict[str, Array]:
        rows = self.scored(self.played)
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
            own["gpu"] = self.given.prefill_gpu and pool.system.gpu.name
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
            own["capacity_bytes"] = self.prefill.system.gpu.memory_bytes
            yield f"the prefill pool {does_not_fit(self.prefill.state.cache, own, self.given)}"
        elif not figures["fits"]:
            yield does_not_fit(self.state.cache, figures, self.given)
        yield from self.load_warnings()
        ranks = self.pools[0].deployment.replicas * self.pools[0].given.dp
        if self.given.router != "round_robin" and ranks == 1 and not self.prefill:
            yield no_effect("router")
        yield from unpriced(self.device_pools, "prefill_price_per_gpu_hour")
        if count := figures["preemptions"]:
            yield f"the KV cache fills up, and {count:,.0f} preemptions repeat work"
        for pool in self.pools:
            yield from deployment_warnings(pool.state.cache)
        if self.given.mode in ("concurrency", "offline"):
            yield TTFT_NOTE

    def load_warnings(self) -> Iterator[str]:
        """Yield the warnings about the requests, which hold for any deployment."""
        task, served = self.given, self.deployment.task
        yield from trace_warnings(task) if task.requests else ()
        yield from map(no_effect, idle_traffic_keys(task))
        if (share := self.cut_share) >= _FEW_CUT:
            yield (
                f"{share:.0%} of the requests are cut at {self.deployment.longest:,.0f} tokens, "
                f"the longest that is served, which leaves {served.input_len:,.0f} in and "
                f"{served.output_len:,.0f} out on average"
            )
