"""A serving task, evaluated. A step is the engine's mean one, and a sample is a request."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from perfmodel.arrays import Num, integer, log2, maximum, minimum, scalar, some, total, where
from perfmodel.costs.calibrated import Software
from perfmodel.costs.serving import ServingCosts, compute_share
from perfmodel.engine.estimate import Estimate
from perfmodel.engine.op_times import OpTimes
from perfmodel.engine.programs import Programs
from perfmodel.engine.qos import priorities
from perfmodel.frameworks.conventions import Conventions
from perfmodel.lazy import cached_property
from perfmodel.lowering.constraints import Rule
from perfmodel.models.counts import block_flops
from perfmodel.models.structure import Block
from perfmodel.operations import Kernel
from perfmodel.parallel.qos import Qos
from perfmodel.parallel.stages import Stage
from perfmodel.results import breakdown
from perfmodel.results.breakdown import WeightedStep, mean
from perfmodel.results.builder import ResultBuilder, likely_range
from perfmodel.results.diagnosis import MARGIN
from perfmodel.results.evaluation import (
    SERVING_RANGED,
    Switch,
    step_time_s,
)
from perfmodel.results.result import Phase, ServingResult
from perfmodel.systems.cluster import System
from perfmodel.tasks.phases.pools import DevicePool, kinds_of, one_pool, peak_flops, split
from perfmodel.tasks.serving.changes import changes
from perfmodel.tasks.serving.config import ServingTask
from perfmodel.tasks.serving.constraints import rules
from perfmodel.tasks.serving.deployment import Deployment
from perfmodel.tasks.serving.launch_settings import launch_settings
from perfmodel.tasks.serving.steady_state import SteadyState
from perfmodel.tasks.serving.step import Load
from perfmodel.tasks.serving.warnings import warnings

_PER_TOKEN = {
    "dollars_per_step": ("dollars_per_million_tokens", 1e6),
    "energy_per_step_j": ("energy_per_token_j", 1),
    "carbon_per_step_g": ("carbon_per_token_g", 1),
}


class Serving(ResultBuilder[ServingTask]):
    time_figure, keeps_margin = "e2e_s", True

    @cached_property
    def device_pools(self) -> Sequence[DevicePool]:
        """The last is this deployment's. With separate pools, the first is the prefill pool's."""
        task = self.given
        if not task.decodes_apart:
            return [one_pool(self.system)]
        own = task.prefill_gpus or 0, task.prefill_gpu, task.prefill_price_per_gpu_hour
        return [pool.within_sites() for pool in split(self.system, ("prefill", "decode"), *own)]

    @property
    def machines(self) -> Sequence[System]:
        return kinds_of(self.device_pools)

    @cached_property
    def deployment(self) -> Deployment:
        return Deployment(self.model, self.device_pools[-1].system, self.given)

    @cached_property
    def state(self) -> SteadyState:
        return SteadyState(self.deployment, self.constants)

    @property
    def served(self) -> Deployment:
        """The deployment, with the lengths and the hits that its requests turned out to have."""
        return self.deployment

    @property
    def task(self) -> ServingTask:
        return self.deployment.task.model_copy(update={"kv_cache": self.deployment.kv_dtype})

    @property
    def placed_system(self) -> System:
        return self.deployment.effective_system

    def rules(self) -> Iterator[Rule]:
        yield from rules(self.deployment)
        yield Rule(
            "stage_gpus is for training and forward passes",
            not self.system.stage_gpus,
            lambda: "in serving, give the task a prefill_gpu, or in RL a rollout.gpu",
        )
        yield from self.machine_rules(self.system, self.deployment.layout)

    @cached_property
    def op_times(self) -> OpTimes:
        deployment, engine, task = self.deployment, self.deployment.engine, self.given
        load: Num = 1.0
        if task.expert_load is not None:
            load = where(task.ep > 1, task.expert_load, 1.0)
        elif task.routing == "real":
            excess = self.constants("serving.imbalance") * log2(task.ep) ** 0.5
            load = 1 + excess * where(task.enable_eplb, self.constants("serving.eplb_imbalance"), 1)
        costs = ServingCosts(
            deployment.effective_system,
            self.constants,
            Software(
                "serving",
                engine.runtime,
                engine.kernels.fusion,
                compiled=False,
                experts=self.model.experts,
                precision=deployment.headline.stored,
                framework=engine.name,
            ),
            deployment.degrees.world_size,
            load,
            engine.serving.splits_context,
            engine.serving.steps_ahead > 0,
            task.dp,
            deployment.block_scaled,
            engine.serving.cuda_first,
        )
        return OpTimes(self.cost_model.bound(costs))

    @property
    def conventions(self) -> Conventions:
        return self.deployment.engine

    @property
    def mfu_precision(self) -> str:
        return self.deployment.headline.compute

    def changes(self) -> Iterator[tuple[str, Any]]:
        return changes(self.deployment)

    def settings(self) -> Mapping[str, Any]:
        return launch_settings(self.deployment) | {"kv_cache": self.deployment.kv_dtype}

    def estimate(self, name: str, load: Load, microbatches: Num = 1) -> Estimate:
        return Estimate(Programs(load.workload(name, microbatches)), self.op_times)

    def prioritised(self, step: Estimate) -> Estimate:
        """Under a list of priorities. `auto` and `best` are chosen from the steps that ran."""
        if self.given.qos in (None, "auto", "best"):
            return step
        return replace(step, priorities=priorities(Qos.manual(str(self.given.qos))))

    @property
    def loads(self) -> Mapping[str, tuple[Load, Num]]:
        """Each kind of step, and how often it runs."""
        return self.state.loads

    @property
    def microbatches(self) -> Num:
        return self.state.microbatches

    @property
    def cached_requests(self) -> Num:
        return self.state.cached_requests

    @cached_property
    def plain_steps(self) -> list[WeightedStep]:
        steps = total(count for _, count in self.loads.values())
        return [
            WeightedStep(self.estimate(name, load, self.microbatches), count / steps)
            for name, (load, count) in self.loads.items()
        ]

    def memory(self, stage: Stage) -> dict[str, Num]:
        return self.state.cache.itemised(stage, self.cached_requests)

    def params(self, stage: Stage) -> Num:
        return self.state.cache.weights(stage).params

    def traffic(self) -> dict[str, Num]:
        """The columns that the way of modelling requests decides."""
        state, steps_s = self.state, [x.estimate.step_time_s for x in self.steps]
        ttft_s, tpot_s, e2e_s = latencies = state.latencies(steps_s)
        return {
            "global_batch": state.batch,
            "samples_per_s": state.batch / e2e_s,
            "fits": state.cache.max_requests >= self.cached_requests,
            "ttft_ms": ttft_s * 1e3,
            "tpot_ms": tpot_s * 1e3,
            "e2e_s": e2e_s,
            "running_batch": state.batch * state.admitted / state.offered,
            **state.percentiles(steps_s, latencies),
        }

    def columns(self) -> dict[str, Num]:
        deployment, cache, traffic = self.deployment, self.state.cache, self.traffic()
        task, system, step_s = self.served.task, self.system, step_time_s(self.steps)
        requests_per_s, prefills = traffic["samples_per_s"], task.mode == "prefill"
        output_per_s = requests_per_s * (1 if prefills else task.output_len)
        input_per_s = requests_per_s * (0 if task.mode == "decode" else task.input_len)
        all_flops = peak_flops(self.device_pools, deployment.headline.compute)
        ranks = task.dp * deployment.replicas
        found = {
            "global_batch": traffic["global_batch"],
            "step_time_s": step_s,
            "samples_per_s": requests_per_s,
            "tokens_per_s": input_per_s + output_per_s,
            "mfu": _request_flops(self.served) * requests_per_s / all_flops,
            "exposed_comm_s": mean(self.steps, lambda step: step.exposed_comm_s),
            "peak_memory_bytes": self.peak_memory_bytes,
            "capacity_bytes": system.gpu.memory_bytes,
            **traffic,
            "output_tokens_per_s": output_per_s,
            "tokens_per_s_per_gpu": output_per_s / system.num_devices,
            "tokens_per_s_per_user": 1 / traffic["e2e_s"] if prefills else 1e3 / traffic["tpot_ms"],
            "replicas": deployment.replicas,
            "max_batch": cache.max_requests * ranks,
            "kv_capacity_tokens": cache.capacity_tokens * ranks,
            "idle_gpus": self.idle_gpus,
        }
        if some(hits := 1 - self.served.new_tokens / task.input_len):
            found.setdefault("cache_hit_rate", where(hits > 0, hits, math.nan))
        found |= self.running_costs(step_s)
        for name, (column, tokens) in _PER_TOKEN.items():
            if name in found:
                found[column] = found[name] / step_s * tokens / output_per_s
        found |= self.machine_costs() | self.ranged("serving", found)
        if "ttft_ms_low" in found and task.mode in ("concurrency", "offline", "rate"):
            found["ttft_ms_low"] = minimum(found["ttft_ms_low"], found["ttft_ms"] / 2)
            found["ttft_ms_high"] = maximum(found["ttft_ms_high"], found["ttft_ms"] * 2)
        return found

    def warnings(self, figures: Mapping[str, Any]) -> Iterable[str]:
        return warnings(self.state, figures)

    def switches(self) -> Iterator[Switch]:
        served, task = self.deployment, self.deployment.task
        yield Switch("kv_cache", served.kv_dtype, True)
        yield Switch("chunked_prefill", served.chunked, task.mode != "decode")
        yield Switch("routing", task.routing, self.model.has_experts)
        yield Switch("enable_microbatch", task.enable_microbatch, task.ep > 1)
        yield Switch("enable_eplb", task.enable_eplb, (task.ep > 1) & (task.routing == "real"))

    def finish(self, shared: dict[str, Any]) -> ServingResult:
        deployment, task, memory = self.deployment, self.deployment.task, self.memory_bytes()
        shared |= {name: round(shared[name]) for name in ("replicas", "max_batch")}
        allocated = sum(memory.values()) - memory["runtime"]
        room = scalar(self.state.cache.cache_bytes(self.fullest[0])[0])
        held = zip(
            deployment.state_bytes(deployment.full_len, 1), self.model.deployed, strict=False
        )
        ranges = {x: each for x in SERVING_RANGED if (each := likely_range(shared, x))}
        return ServingResult(
            **shared,
            task=task.type,
            precision=deployment.headline.stored,
            layout=self._layout(),
            verdict=self._verdict() if shared["fits"] else "does not fit",
            allocated_bytes=allocated,
            reserved_bytes=allocated + max(room - memory["kv_cache"], 0),
            mode=task.mode,
            input_len=integer(self.served.task.input_len),
            output_len=integer(task.output_len),
            kv_cache=deployment.kv_dtype,
            ranges=ranges,
            phases=self.phases(),
            kv_bytes_per_request=sum(scalar(size) * block.repeat for size, block in held),
        )

    def _verdict(self) -> str:
        """A cache that a queue keeps full is no close call."""
        state, cache = self.state, self.state.cache
        needed = self.cached_requests if state.mode in ("static", "decode") else 1
        return "marginal" if cache.requests(cache.held_len) < (1 + MARGIN) * needed else "fits"

    def _layout(self) -> dict[str, Any]:
        task, degrees = self.given, self.deployment.degrees
        layout = {"tp": task.tp, "dp": task.dp, "ep": task.ep, "pp": task.pp}
        if task.dp > 1 or task.ep > 1:
            layout |= {key: round(getattr(degrees, key)) for key in ("attn_tp", "mlp_tp", "moe_tp")}
        switches = {key: True for key in ("enable_microbatch", "enable_eplb") if getattr(task, key)}
        return layout | {"replicas": integer(self.deployment.replicas)} | switches

    def phases(self) -> dict[str, Phase]:
        mean_s, pairs = step_time_s(self.steps), zip(self.loads.items(), self.steps, strict=True)
        return {
            name: self.phase(load, step, step.step_time_s * share / mean_s)
            for (name, (load, _)), (step, share) in pairs
        }

    def phase(self, load: Load, step: Estimate, share: Num) -> Phase:
        parts_s = self._parts_s(step)
        sizes = step.step_time_s, share, load.decodes, load.prompt_tokens
        time_s, part, decodes, tokens = map(scalar, sizes)
        return Phase(time_s, part, decodes, tokens, max(parts_s, key=parts_s.__getitem__), parts_s)

    def _parts_s(self, step: Estimate) -> dict[str, float]:
        """A step by what it waits for. The other stages are taken to be like the slowest."""
        parts: dict[str, Num] = {"compute": 0.0, "memory": 0.0}
        for _, op, times, each_s in breakdown.entries([WeightedStep(step, 1.0)]):
            if isinstance(op, Kernel):
                computing = compute_share(op, self.system.gpu)
                parts["compute"] += each_s * times * computing
                parts["memory"] += each_s * times * (1 - computing)
        parts |= {"communication": step.exposed_comm_s, "host": step.exposed_s("host")}
        stretch = step.step_time_s / (step.microbatches * step.slowest_s)
        return {name: scalar(time_s * stretch) for name, time_s in parts.items()}


def _request_flops(deployment: Deployment) -> Num:
    """Useful FLOPs of one request: no cached prefix, no rejected draft, no unsampled logits."""
    task, sample = deployment.task, deployment.sample
    sampled = 1 if task.mode == "prefill" else task.output_len
    first = task.input_len - (1 if task.mode == "decode" else deployment.new_tokens)

    def flops(block: Block) -> Num:
        if block.follows_output:
            after = block_flops(
                block, replace(sample, output_len=sampled + (task.mode == "decode"))
            )
            return after - block_flops(block, replace(sample, output_len=1)) * (
                task.mode == "decode"
            )
        if not block.follows_text:
            return block_flops(block, sample) * (task.mode != "decode")
        start = first if block.runs_in("prefill") else task.input_len
        stop = task.input_len + (sampled - 1) * block.runs_in("decode")
        ends = (0, sampled) if block.is_head else (start, stop)
        before, after = (block_flops(block, replace(sample, seq_len=end)) for end in ends)
        return after - before

    return total(block.repeat * flops(block) for block in deployment.model.deployed)
