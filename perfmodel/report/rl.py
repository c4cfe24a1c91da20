"""What a report says of an RL step: its layouts, its samples and its phases."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, cast

from perfmodel.arrays import GIB
from perfmodel.report import summary
from perfmodel.report.formatting import duration, number, time_unit
from perfmodel.tasks.rl.result import RLResult

if TYPE_CHECKING:
    from perfmodel.tasks.rl.metrics import Reinforcement

_UNSAID = {"recompute": "none", "zero": 0}


def gpus(count: float) -> str:
    return f"{count:,.0f} GPU{'s' * (count != 1)}"


def placement(result: RLResult) -> str:
    keys = result.layout
    if keys["placement"] == "colocated":
        return "colocated" + ", with offload between phases" * bool(keys["offload_between_phases"])
    own, staleness = keys["rollout.num_devices"], keys["max_staleness"]
    pace = f"up to {staleness} step{'s' * (staleness > 1)} ahead" if staleness else "in turn"
    return f"{gpus(own)} to generate and {result.num_devices - own:,} to train, {pace}"


def _section(result: RLResult, name: str, *besides: str) -> str:
    own = {k.partition(".")[2]: x for k, x in result.layout.items() if k.startswith(f"{name}.")}
    shown = (key for key, x in own.items() if key not in besides and x != _UNSAID.get(key, 1))
    return ", ".join(f"{key} {own[key]}" for key in shown)


def facts(result: RLResult) -> dict[str, str]:
    """Return any job's lines, with the two sides' layouts in place of the one."""
    usual = summary.facts(result)
    first = {label: usual.pop(label) for label in ("Job", "Task")}
    usual["Layout"] = placement(result)
    if result.idle_gpus:
        usual["Idle"] = f"{result.idle_gpus:,} of the rollout's GPUs, too few for another replica"
    tightest = next(k for k, x in result.phases.items() if x.memory_bytes == result.memory_bytes)
    usual["Memory"] = usual["Memory"].replace(" (", f" in {tightest} (", 1)
    return first | {"Layout": "", **_sides(result)} | usual


def _sides(result: RLResult) -> dict[str, str]:
    step = cast("Reinforcement", result.details)
    task, responses, keys = step.given, step.job.responses, result.layout
    capped = responses.capped_share
    tail = f"{capped:.0%} at the cap of {responses.cap:,}"
    if capped < 0.005:
        tail = f"the longest {responses.longest(task.samples_per_step):,}"
    replicas = f"{keys['rollout.replicas']:,} x {step.job.engine_task.engine}"
    if not isinstance(step.job.engine_task.engine, str):
        replicas = f"{keys['rollout.replicas']:,} replicas"
    engine = _section(result, "rollout", "num_devices", "replicas")
    return {
        "Samples": f"{task.samples_per_step:,} a step, {task.samples_per_prompt:,} a prompt; "
        f"{task.input_len:,} tokens in and {task.output_len:,.0f} out, {tail}",
        "Rollout": ", ".join(filter(None, (replicas, engine))),
        "Train": f"{keys['train.framework']}, {_section(result, 'train', 'framework')}",
    }


def phase_grid(result: RLResult) -> summary.Grid:
    """Return a row for each phase. Overlapping phases' shares add up to over 100%."""
    size, unit = time_unit(result.step_time_s)
    decimals = len(number(result.step_time_s / size).partition(".")[2])
    rows: list[tuple[str, ...]] = [
        (
            name,
            "both" if len(phase.pools) > 1 else "".join(phase.pools) or "host",
            f"{result.phase_s[name] / size:,.{decimals}f}",
            f"{result.phase_s[name] / result.step_time_s:.1%}",
            f"{phase.peak_memory_bytes / GIB:,.1f}" if phase.pools else "",
            phase.verdict if phase.pools else "",
        )
        for name, phase in result.phases.items()
    ]
    return summary.Grid(("phase", "GPUs", unit, "of the step", "GiB", "memory"), rows)


def derivation(result: RLResult) -> Iterator[str]:
    """Yield the step as a sum of phases, and each phase from its case."""
    step = cast("Reinforcement", result.details)
    parts_s = cast(dict[str, float], result.breakdown_s)
    terms = " + ".join(f"{name} {duration(time_s)}" for name, time_s in parts_s.items())
    yield from (f"step {duration(result.step_time_s)} = {terms}", "")
    for phase in step.graph.phases:
        if phase.case is None:
            continue
        if phase.name == "rollout":
            count, plain_s = step.rollout.steps, step.rollout.time_s
        else:
            count = float(phase.steps)
            plain_s = count * result.cases[phase.name].step_time_s
        rest_s = result.phase_s[phase.name] - plain_s
        yield (
            f"{phase.name} {duration(result.phase_s[phase.name])} = {count:,.0f} x "
            f"{duration(plain_s / count)} for a step of its case + {duration(abs(rest_s))} "
            f"{'that RL adds' if rest_s >= 0 else 'less, by calibration'}"
        )
    size_bytes, tensors = step.training.sync.sent
    yield (
        f"weight_sync {duration(result.phase_s['weight_sync'])}: {size_bytes / GIB:,.2f} GiB in "
        f"{tensors:,.0f} tensors, with {duration(float(step.training.sync.wire_s))} on the links"
    )
    own = {name: x for name, x in step.constants.values.items() if name.startswith("rl.")}
    yield "constants: " + ", ".join(f"{name} = {float(x):.4g}" for name, x in own.items())
