"""What a report says about a result, in plain words. `text` and `html` lay it out."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from perfmodel.arrays import GIB, integer, scalar
from perfmodel.report.formatting import (
    amount,
    dollars,
    duration,
    gib,
    number,
    parameters,
    part_name,
    shorten,
    time_unit,
)
from perfmodel.results.result import Result, ServingResult
from perfmodel.tasks.training.objectives import WithFrozenModel

_LONGEST_NAME = 40
_SMALLEST_SHARE = 0.0005  # of a step; less is not listed
_MOST_PARTS, _MINOR_SHARE = 6, 0.02  # past so many rows, the parts under this share are summed


class Grid(NamedTuple):
    """A small table. Its first column holds names."""

    header: tuple[str, ...]
    rows: list[tuple[str, ...]]


def title(result: Result) -> str:
    model, system = (shorten(name, _LONGEST_NAME) for name in (result.model, result.system))
    return f"{model} on {system}"


def facts(result: Result) -> dict[str, str]:
    """Short lines, by label."""
    system = result.details.system
    gpu = " and ".join(dict.fromkeys(x.name for x in system.stage_gpus or [system.gpu]))
    gpus = "GPUs" if gpu == "custom" else f"x {shorten(gpu, _LONGEST_NAME)}"
    count = f"{result.num_devices:,} {gpus}"
    pools = getattr(result.details, "device_pools", ())
    if any(pool.apart for pool in pools):
        names = ((x.system.num_devices, shorten(x.system.gpu.name, _LONGEST_NAME)) for x in pools)
        count = " and ".join(f"{size:,} x {name}" for size, name in names)
    count += f" at {system.network.sites} sites" * (system.network.sites > 1)
    software = f"{result.task} in {result.precision}"
    if (objective := getattr(result.details.task, "objective", "sft")) != "sft":
        software = f"{objective} {software}"
    if result.framework != result.cost_model:
        software += f" with {result.framework}"
    lines = {
        "Job": f"{_size(result)} parameters on {count}",
        "Task": f"{software}; {result.cost_model} cost model",
        "Layout": layout(result),
        "Samples": _samples(result),
        "Idle": _idle(result),
        **(_serving(result) if isinstance(result, ServingResult) else _stepping(result)),
        "Memory": f"{result.verdict}: {_memory(result)}",
        "Host": _host_memory(result),
        "Modules": _modules(result),
        "Goodput": _goodput(result),
        "Machine": _machine(result),
        "Power": _power(result),
        "Cost": _cost(result),
        "QoS": _qos_change(result),
        "Assumed": _assumed(result),
    }
    return {label: line for label, line in lines.items() if line}


def layout(result: Result) -> str:
    """The layout without the keys that do nothing, and the batch."""
    count, size = result.layout.get("microbatches", 1), result.layout.get("micro_batch")
    batch = f"batch {result.global_batch:,}"
    if count > 1:
        batch += f" in {count:,} micro-batches of {size:,}"
    return f"{degrees(result)}; {batch}"


def degrees(result: Result) -> str:
    keys = {k: x for k, x in result.layout.items() if k not in ("microbatches", "micro_batch")}
    if keys.get("ep", 1) == 1 and keys.get("etp") == keys.get("tp"):
        keys.pop("etp", None)
    idle = {"zero": 0, "recompute": "none", "etp": keys.get("tp")}
    shown = [
        key if value is True else f"{key} {value}"
        for key, value in keys.items()
        if value is True or value not in (idle.get(key, 1), None, False)
    ]
    return ", ".join(shown) or "one GPU"


def _size(result: Result) -> str:
    active = f" ({parameters(result.active_params)} active)"
    return parameters(result.params) + active * (result.active_params < result.params)


def _samples(result: Result) -> str:
    job = getattr(result.details, "job", None)
    if result.padding_share is None or job is None:
        return ""
    lengths, cap = job.batching.lengths, f"{job.sample.seq_len:,}"
    how = {
        "packed": f"in packs of {cap}",
        "max_length": f"padded to {cap}",
        "longest": "padded to the longest of a micro-batch",
        "none": "unpadded",
    }
    sizes = f"{lengths.mean:,.0f} tokens"
    if lengths.varies:
        sizes = f"mean {sizes}, spread {lengths.spread:.2f}, up to {lengths.longest:,.0f}"
    parts = [sizes, how[job.batching.kind]]
    if result.padding_share >= _SMALLEST_SHARE:
        parts.append(f"{result.padding_share:.1%} of the positions are padding")
    if (share := result.straggler_share or 0.0) >= _SMALLEST_SHARE:
        parts.append(f"the slowest rank does {share / (1 - share):.1%} more than the mean")
    return "; ".join(parts)


def _stepping(result: Result) -> dict[str, str]:
    task = result.details.task
    rows = "pairs" if getattr(task, "objective", None) == "dpo" else "samples"
    rows = "packs" if getattr(task, "sample_packing", False) else rows
    rates = [f"{amount(result.samples_per_s)} {rows}/s"]
    if result.tokens_per_s is not None:
        rates.insert(0, f"{amount(result.tokens_per_s)} tokens/s")
    if result.real_time_factor is not None:
        rates.append(f"real-time factor {number(result.real_time_factor, 3)}")
    step = duration(result.step_time_s) + _likely(result.step_time_range_s)
    rate = ", ".join([*rates, f"MFU {_mfu(result)}"])
    return {"Step": step, "Phases": _frozen_model(result), "Rate": rate}


def _frozen_model(result: Result) -> str:
    details = result.details
    if not isinstance(details, WithFrozenModel):
        return ""
    name, other = details.frozen_name, details.other_model
    what = "the model with its adapters off" if details.shares_weights else "a frozen copy"
    what = shorten(other.name, _LONGEST_NAME) if other else what
    frozen, update = (duration(result.phase_s[x], 3) for x in (name, "update"))
    return f"{name} {frozen} ({what}), update {update}"


def _mfu(result: Result) -> str:
    peak = f"{number(result.mfu_peak_flops / 1e12, 3)} TFLOP/s"
    return f"{result.mfu:.1%} of {peak} in {result.mfu_precision}"


def _serving(result: ServingResult) -> dict[str, str]:
    times = {"TTFT": ("ttft_ms", 1e-3), "TPOT": ("tpot_ms", 1e-3), "Latency": ("e2e_s", 1.0)}
    turns = result.details.given.turns
    mode = f"{result.mode}, {turns} turns of on average" if turns > 1 else f"{result.mode},"
    lines = {
        "Load": f"{mode} {result.input_len:,} tokens in and {result.output_len:,} out; "
        f"{result.running_batch:,.0f} run at once, and the cache holds {result.max_batch:,}"
    }
    for label, (field, unit_s) in times.items():
        if time_s := getattr(result, field) * unit_s:
            lines[label] = duration(time_s, 3) + _likely(result.ranges.get(field), unit_s)
    if result.max_request_rate is not None:
        lines |= _replay(result, result.max_request_rate)
    lines["Cache"] = _prefix_cache(result)
    lines["Rate"] = (
        f"{amount(result.output_tokens_per_s)} output tokens/s, "
        f"{amount(result.tokens_per_s_per_gpu)} a GPU, "
        f"{amount(result.tokens_per_s_per_user)} a user"
    )
    lines["MFU"] = _mfu(result)
    # Matrix multiplication may be most of a step and yet wait for memory.
    lines["Bound"] = ", ".join(f"{name} by {each.bound}" for name, each in result.phases.items())
    return lines


def _prefix_cache(result: ServingResult) -> str:
    if result.cache_hit_rate is None:
        return ""
    task, line = result.details.given, f"{result.cache_hit_rate:.1%} of prompt tokens hit"
    if result.host_memory_bytes and result.host_hit_rate is not None:
        line += f" ({result.host_hit_rate:.1%} on the host)"
    if result.gpu_hit_rate is not None:
        line += f"; the GPUs hold {amount(result.kv_capacity_tokens)} tokens"
        line += f"; router {task.router}" * (result.replicas * task.dp > 1)
    return line


def _replay(result: ServingResult, most: float) -> dict[str, str]:
    offered, notes = result.request_rate, [f"capacity {number(most, 3)} requests/s"]
    if offered:
        notes = [f"{number(offered, 3)} requests/s, {offered / most:.0%} of {notes[0]}"]
    if result.preemptions:
        notes.append(f"{result.preemptions:,.0f} preemptions")
    if result.within_targets is not None:
        notes.append(f"{result.within_targets:.1%} within the targets")
    if result.kv_transfer_ms is not None:
        notes.append(f"KV transfer {duration(result.kv_transfer_ms / 1e3, 3)}")
    lines = {"Traffic": "; ".join(notes)}
    for share in ("p50", "p99"):
        times_ms = {x: getattr(result, f"{x}_{share}_ms") for x in ("ttft", "tpot", "itl")}
        lines[share] = ", ".join(
            f"{name.upper()} {duration(ms / 1e3, 3)}" for name, ms in times_ms.items() if ms
        )
    return lines


def _likely(ends: tuple[float, float] | None, unit_s: float = 1.0) -> str:
    times = " to ".join(duration(end * unit_s, 3) for end in ends or ())
    return times and f" (80% of such runs take {times})"


def _ends(result: Result, name: str, write: Callable[[float], str]) -> str:
    low, high = (getattr(result, f"{name}_{end}") for end in ("low", "high"))
    return "" if low is None else f" ({write(low)} to {write(high)})"


def _memory(result: Result) -> str:
    parts = sorted(result.memory_bytes.items(), key=lambda part: -part[1])
    items = [f"{name} {size / GIB:,.1f}" for name, size in parts if size >= 0.05 * GIB]
    ends = _ends(result, "peak_memory_bytes", lambda size: f"{size / GIB:,.1f}")
    peak = f"{result.peak_memory_bytes / GIB:,.1f}{ends} of {gib(result.capacity_bytes)}"
    return f"{peak} ({', '.join(items)})"


def _host_memory(result: Result) -> str:
    if not result.host_memory_bytes:
        return ""
    room_gib, hits = result.details.system.host_memory_gib, result.cache_hit_rate
    of_rows = hits and not isinstance(result, ServingResult)
    cache = f"; HBM's cache has {hits:.0%} of a batch's distinct rows" if of_rows else ""
    if room_gib is None:
        more = cache or "; host_memory_gib would check the fit"
        return f"{gib(result.host_memory_bytes)} for each GPU{more}"
    return f"{result.host_memory_bytes / GIB:,.1f} of {room_gib:,.1f} GiB for each GPU{cache}"


def _modules(result: Result) -> str:
    """Only speech models and encoder-decoders have modules that their users tell apart."""
    model = result.details.model
    if "input_seconds" not in model.sample and not model.is_encoder_decoder:
        return ""
    return ", ".join(f"{name} {duration(s, 3)}" for name, s in result.modules_s.items())


def _idle(result: Result) -> str:
    if not result.idle_gpus:
        return ""
    system, world = result.details.placed_system, integer(result.details.workload.layout.world)
    unused, ranks = min(result.num_devices - world, result.idle_gpus), integer(system.node_ranks)
    why = "too few for another replica" if isinstance(result, ServingResult) else "past world_size"
    parts = [f"{unused:,} of the job's GPUs, {why}; they count in the cost"] if unused else []
    if spare := result.idle_gpus - unused:
        filled = f"{math.ceil(world / ranks):,} nodes of {system.node_size} hold {ranks} ranks each"
        parts.append(f"{spare:,} more GPUs, not in the cost: {filled}")
    return "; ".join(parts)


def _goodput(result: Result) -> str:
    save_s, every_s = result.checkpoint_save_s, result.checkpoint_every_s
    if result.goodput is None or save_s is None or every_s is None:
        return ""
    saves = f"a checkpoint of {duration(save_s, 3)} every {duration(every_s, 3)}"
    if (mtbf := result.details.system.mtbf_gpu_hours) is None:
        return f"{result.goodput:.1%}: {saves}"
    hours = number(scalar(mtbf) / result.num_devices, 3)
    return f"{result.goodput:.1%}: a failure every {hours} h, {saves}"


def _machine(result: Result) -> str:
    if result.capital_dollars is None or result.power_w is None:
        return ""
    return f"{dollars(result.capital_dollars)} to buy, {amount(result.power_w, 'W')} at full load"


def _power(result: Result) -> str:
    if result.gpu_power_w is None or not result.fits:
        return ""
    if result.details.system.stage_gpus:
        return f"{amount(result.gpu_power_w, 'W')} a GPU, on average"
    full_w = scalar(result.details.chip.full_w)
    bound = "limit" if full_w == result.details.system.power_limit_w else "TDP"
    return f"{amount(result.gpu_power_w, 'W')} a GPU, of a {bound} of {amount(full_w, 'W')}"


def _cost(result: Result) -> str:
    if not result.fits:
        return "none, since the job does not fit" if result.energy_per_step_j is not None else ""
    line = ", ".join(_costs(result))
    if not line or result.task == "inference":
        return line
    if result.details.system.mtbf_gpu_hours is None:
        return f"{line}; assumes no failure"
    return line if result.days is not None else f"{line}, before failures"


def _costs(result: Result) -> Iterator[str]:
    if isinstance(result, ServingResult):
        if result.dollars_per_million_tokens is not None:
            ends = _ends(result, "dollars_per_million_tokens", dollars)
            yield f"{dollars(result.dollars_per_million_tokens)} a million output tokens{ends}"
        if result.energy_per_token_j is not None:
            yield f"{amount(result.energy_per_token_j, 'J')} an output token"
        if result.carbon_per_token_g is not None:
            yield f"{amount(result.carbon_per_token_g * 1e6, 'g')} of CO2 a million"
        return
    if result.days is not None and result.gpu_hours is not None:
        yield f"{number(result.days, 3)} days{_ends(result, 'days', lambda x: number(x, 3))}"
        yield f"{amount(result.gpu_hours)} GPU-hours"
        if result.dollars is not None:
            yield dollars(result.dollars) + _ends(result, "dollars", dollars)
        if result.energy_kwh is not None:
            yield amount(result.energy_kwh * 1e3, "Wh")
        if result.carbon_kg is not None:
            yield f"{number(result.carbon_kg / 1e3, 3)} t of CO2"
        return
    if result.dollars_per_step is not None:
        ends = _ends(result, "dollars_per_step", dollars)
        yield f"{dollars(result.dollars_per_step)} a step{ends}"
    if result.energy_per_step_j is not None:
        yield f"{amount(result.energy_per_step_j, 'J')} a step"
    if result.carbon_per_step_g is not None:
        yield f"{amount(result.carbon_per_step_g, 'g')} of CO2 a step"


def _qos_change(result: Result) -> str:
    if result.qos is None:
        return ""
    if not (change_s := result.qos["step_time_change_s"]):
        return "the step takes as long as with no QoS"
    share = change_s / (result.step_time_s - change_s)
    way = "longer" if change_s > 0 else "shorter"
    return f"the step is {duration(abs(change_s), 3)} {way} than with no QoS ({share:+.2%})"


def _assumed(result: Result) -> str:
    return ", ".join(
        f"{key}={assumed} ({other}: {change:+.0%} time)".lower()
        for key, assumed, other, change in result.assumptions
    )


def time_grid(result: Result) -> Grid:
    """What the step is made of, largest first."""
    size, unit = time_unit(result.step_time_s)
    whole_s = sum(result.breakdown_s.values())
    parts = [
        (part_name(name, result.domains), time_s)
        for name, time_s in sorted(result.breakdown_s.items(), key=lambda part: -part[1])
        if time_s >= _SMALLEST_SHARE * whole_s
    ]
    named = max(_MOST_PARTS - 1, sum(time_s >= _MINOR_SHARE * whole_s for _, time_s in parts))
    if len(minor := parts[named:]) > 1:
        parts[named:] = [(f"{len(minor)} others", sum(time_s for _, time_s in minor))]
    rows: list[tuple[str, ...]] = [
        (name, _in(time_s, size, whole_s), f"{time_s / whole_s:.1%}") for name, time_s in parts
    ]
    return Grid(("mean step" if isinstance(result, ServingResult) else "time", unit, "share"), rows)


def domain_grid(result: Result) -> Grid:
    size, unit = time_unit(step_s := result.step_time_s)
    rows: list[tuple[str, ...]] = [
        (
            f"{name} {domain.size:,}",
            amount(domain.bytes, "B"),
            _in(domain.time_s, size, step_s),
            _in(domain.exposed_s, size, step_s),
            domain.link,
        )
        for name, domain in sorted(result.domains.items(), key=lambda each: -each[1].exposed_s)
    ]
    return Grid(("domain", "sent", unit, "exposed", "link"), rows)


def qos_grid(result: Result) -> Grid:
    """Each busy domain's `hccl_config`, which holds its two priorities."""
    domains: Mapping[str, dict[str, dict[str, int]]] = result.qos["domains"] if result.qos else {}
    configs = {name: each["hccl_config"] for name, each in domains.items()}
    busy = {name: config for name, config in configs.items() if name in result.domains}
    keys = next(iter(busy.values()), {})
    return Grid(("hccl_config", *keys), [(k, *map(str, v.values())) for k, v in busy.items()])


def _in(time_s: float, unit_s: float, step_s: float) -> str:
    """A time with as many decimals as the step's own has."""
    decimals = len(number(step_s / unit_s).partition(".")[2])
    return f"{time_s / unit_s:,.{decimals}f}"
