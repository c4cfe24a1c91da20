"""An RL result's words: its layout, what limits it, and its warnings."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from perfmodel.arrays import GIB, integer, scalar
from perfmodel.results import diagnosis
from perfmodel.systems.cluster import USUAL_HOST_GIB
from perfmodel.tasks.phases.graph import JobPhase, PhaseGraph
from perfmodel.tasks.phases.pools import unpriced
from perfmodel.tasks.rl.rollout import Rollout
from perfmodel.tasks.rl.trainer import Trainer
from perfmodel.tasks.serving.warnings import deployment_warnings

_NOTED_WAIT = 0.1  # of a step, for which a pool must wait before that is mentioned
_TRAIN_KEYS = ("framework", "zero", "recompute", "global_batch", "micro_batch", "max_num_tokens")


def layout(trainer: Trainer, rollout: Rollout) -> dict[str, Any]:
    """Return both layouts, under the task's dotted keys."""
    job, update, engines = trainer.job, trainer.update, rollout.engines
    engine = {key: getattr(engines.given, key) for key in ("tp", "dp", "ep", "pp")}
    engine["replicas"] = integer(engines.deployment.replicas)
    engine["memory_fraction"] = round(scalar(rollout.replica.state.cache.memory_fraction), 3)
    engine |= {key: x for key, x in job.task.rollout.items() if key == "max_num_seqs"}
    train = {
        key: integer(getattr(update.job.degrees, key)) for key in ("tp", "cp", "pp", "dp", "ep")
    }
    train |= {key: getattr(update.task, key) for key in _TRAIN_KEYS}
    if not job.task.colocated:
        engine = {"num_devices": job.task.rollout["num_devices"], **engine}
    return {
        "placement": "colocated" if job.task.colocated else "separate",
        "max_staleness": job.task.max_staleness,
        "offload_between_phases": job.offloads,
        **{f"rollout.{key}": value for key, value in engine.items()},
        **{f"train.{key}": value for key, value in train.items() if value is not None},
    }


def bottleneck(graph: PhaseGraph, path_s: Mapping[str, float], rollout: Rollout) -> str:
    step_s, name = sum(path_s.values()), max(path_s, key=path_s.__getitem__)
    sentence = f"The step is bound by the {name} phase ({path_s[name] / step_s:.0%})"
    if name == "rollout" and (tail := rollout.tail_share) >= _NOTED_WAIT:
        sentence += f", of which {tail:.0%} waits for the longest tenth of the responses"
    pool = min(graph.pools, key=lambda each: scalar(graph.busy_s(each)))
    if (wait := 1 - scalar(graph.busy_s(pool)) / step_s) >= _NOTED_WAIT:
        whose = "the GPUs are" if len(graph.pools) == 1 else f"the {pool.name} pool is"
        sentence += f"; {whose} idle for {wait:.0%} of the step"
    return sentence + "."


def warnings(
    graph: PhaseGraph, failing: Sequence[JobPhase], rollout: Rollout, figures: Mapping[str, Any]
) -> Iterator[str]:
    job, replica = rollout.job, rollout.replica
    task, system = job.task, job.system
    for phase in failing:
        yield f"the {phase.name} phase {_shortfall(graph, phase, rollout)}"
    needed_gib, room_gib = figures["host_memory_bytes"] / GIB, system.host_memory_gib
    if room_gib is not None and needed_gib > room_gib:
        short = diagnosis.shortfall(needed_gib * GIB, scalar(room_gib) * GIB, " of host memory")
        yield f"the offloaded state {short}"
    elif room_gib is None and needed_gib > USUAL_HOST_GIB:
        yield f"each GPU keeps {needed_gib:,.0f} GiB on its host, more than most have"
    if rollout.thrashes:
        yield (
            f"the KV cache fills up, and {replica.played.preemptions.sum():,} preemptions on a "
            "replica repeat work; a lower rollout.max_num_seqs may be quicker"
        )
    if task.train.get("max_num_tokens", longest := job.longest_sample) < longest:
        yield f"train.max_num_tokens is taken as {longest:,}: the longest sample runs alone"
    if not task.colocated and not task.max_staleness:
        yield "without max_staleness the two pools take turns; 1 lets them overlap"
    if system.mtbf_gpu_hours is not None:
        yield "failures and checkpoints are not modelled in RL, so mtbf_gpu_hours has no effect"
    yield from unpriced(graph.pools, "rollout.price_per_gpu_hour")
    own = (x for x in deployment_warnings(rollout.engines.state.cache) if "fraction" not in x)
    yield from (f"in rollout, {line}" if "idle" in line else line for line in own)
    if job.pools[0].apart:
        yield from diagnosis.unmeasured_gpu(system)


def _shortfall(graph: PhaseGraph, phase: JobPhase, rollout: Rollout) -> str:
    job, capacity = rollout.job, scalar(phase.pools[0].system.gpu.memory_bytes)
    peak, cache = scalar(graph.peak_bytes(phase)), rollout.replica.state.cache
    ways = ["set offload_between_phases"] if job.task.colocated and not job.offloads else []
    if phase.name == "rollout" and not rollout.starts:
        return (
            f"does not fit: {scalar(cache.memory_fraction):.2g} of each GPU cannot hold "
            f"{rollout.weights_bytes / GIB:,.1f} GiB of weights and one request's cache; "
            + ", or ".join(["raise rollout.tp", *ways, "raise rollout.memory_fraction"][:2])
        )
    if phase.name == "rollout":
        ways = ["lower rollout.memory_fraction", *ways]
    elif phase.name == "weight_sync":
        ways = [*ways, "shard the weights further, with rollout.tp or in train"]
    else:
        ways = ["let search choose train's layout and max_num_tokens"]
    kept = {name: size for name, size in graph.beside(phase).items() if size >= GIB}
    others = f", with {sum(kept.values()) / GIB:,.1f} GiB of {', '.join(kept)}" if kept else ""
    return f"{diagnosis.shortfall(peak, capacity)}{others}; {', or '.join(ways)}"
