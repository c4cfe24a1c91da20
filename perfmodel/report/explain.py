"""Follow a step's time back to the datasheet: each part's formula and constants."""

import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from perfmodel.arrays import Num, scalar
from perfmodel.config import with_arrays
from perfmodel.constants import Constants, priors, shipped, source_counts
from perfmodel.costs.base import CostModel
from perfmodel.engine.op_times import OpTimes
from perfmodel.operations import (
    Attention,
    Collective,
    Gemm,
    Host,
    Kernel,
    Offload,
    Operation,
    category,
)
from perfmodel.report.formatting import amount, duration, number, part_name, printable
from perfmodel.report.rl import derivation
from perfmodel.report.summary import layout, title
from perfmodel.results import breakdown
from perfmodel.results.result import Result
from perfmodel.systems.cluster import System
from perfmodel.tasks.rl.result import RLResult

_LARGE_SHARE = 0.02  # of the step
_SHOWN_SHARE, _MOST_SHOWN = 0.8, 4  # of a part's time, and of its operations
_NUDGE, _FELT = 0.01, 1e-4  # a constant is listed if the first change in it makes the second
_WIDTH = 100


@dataclass(frozen=True, eq=False)
class _Recording(Constants):
    read: dict[str, None] = field(default_factory=dict)

    def __call__(self, name: str, *keys: str) -> Num:
        keyed = (f"{name}.{key}" for key in keys)
        self.read[next((each for each in keyed if each in self.values), name)] = None
        return super().__call__(name, *keys)


def explain(result: Result, width: int = _WIDTH) -> str:
    if isinstance(result, RLResult):
        top = "\n".join(
            _wrapped(printable(x), width) for x in (title(result), "", *derivation(result))
        )
        cases = {name.upper(): result.cases[name] for name in ("rollout", "update")}
        return "\n\n".join(
            [top, *(f"A STEP OF {k}\n{explain(x, width)}" for k, x in cases.items())]
        )
    details = result.details
    step, entries = details.steps[0].estimate, list(breakdown.entries(details.steps))
    cost = step.alone(step.slowest_stage).cost
    parts = sorted(result.breakdown_s.items(), key=lambda part: -part[1])
    terms = " + ".join(f"{part_name(x, result.domains)} {duration(s)}" for x, s in parts)
    lines = [title(result), layout(result), "", f"step {duration(result.step_time_s)} = {terms}"]
    used: dict[str, None] = {}
    for name, time_s in parts:
        if (share := time_s / result.step_time_s) < _LARGE_SHARE:
            continue
        lines += ["", f"{part_name(name, result.domains).upper()}: {duration(time_s)}, {share:.1%}"]
        own = _merged([x for x in entries if getattr(x.op, "domain", category(x.op)) == name])
        lines += [f"  {line}" for line in _part(result, name, own, cost)]
        felt = _felt(own, cost)
        values = (f"{x} = {scalar(cost.calibrated.constants(x)):.4g}" for x in felt)
        lines += [f"  constants: {', '.join(values)}"] if felt else []
        used |= dict.fromkeys(felt)
    lines += ["", *_datasheet(result, cost.system), *_constants(result, list(used))]
    return "\n".join(_wrapped(printable(line), width) for line in lines)


def _wrapped(line: str, width: int) -> str:
    indent = " " * (len(line) - len(line.lstrip()) + 4)
    return textwrap.fill(
        line, width, subsequent_indent=indent, break_on_hyphens=False, break_long_words=False
    )


def _merged(entries: list[breakdown.Entry]) -> list[breakdown.Entry]:
    """Merge the operations of one name and time, and put the longest in all first."""
    found: dict[tuple[str, float], breakdown.Entry] = {}
    for each in entries:
        first = found.get(key := (each.op.name, each.each_s))
        found[key] = first._replace(times=first.times + each.times) if first else each
    return sorted(found.values(), key=lambda each: -each.times * each.each_s)


def _part(
    result: Result, name: str, entries: list[breakdown.Entry], cost: CostModel
) -> Iterator[str]:
    all_s = left_s = sum(each.times * each.each_s for each in entries)
    if name == "bubble":
        step = result.details.steps[0].estimate
        count, slowest_s = scalar(step.microbatches), scalar(step.slowest_s)
        yield (
            f"the schedule takes {duration(scalar(step.pipeline_s))} on {scalar(step.stages):g} "
            f"stages, of which the slowest works {count:g} micro-batches x "
            f"{duration(slowest_s)}"
        )
    elif name == "input":
        yield f"the loaders supply a batch in {duration(scalar(result.details.workload.input_s))}"
    elif name not in breakdown.KERNELS:
        yield (
            f"of {duration(all_s)} in all, the rest of which runs under compute; compute loses "
            f"{scalar(cost.stall(name)):.0%} of what it overlaps"
        )
    for shown, entry in enumerate(entries):
        if shown == _MOST_SHOWN or left_s <= (1 - _SHOWN_SHARE) * all_s:
            yield f"{len(entries) - shown} more: {duration(left_s)}"
            return
        left_s -= (time_s := entry.times * entry.each_s)
        yield f"{entry.op.name}: {entry.times:,.6g} x {duration(entry.each_s)} = {duration(time_s)}"
        yield from (f"  {line}" for line in _formula(entry.op, entry.each_s, cost))


def _formula(op: Operation, each_s: float, cost: CostModel) -> Iterator[str]:
    if isinstance(op, Collective):
        yield from _collective(op, each_s, cost)
    elif isinstance(op, Host):
        names = "kernels", "collectives", "routers", "experts", "hooks", "sequences", "drafts"
        counts = (f"{scalar(n):,.4g} {x}" for x in names if (n := getattr(op, x)))
        yield f"the host's time for each of {', '.join(counts)}"
    elif isinstance(op, Offload):
        rate, size = scalar(cost.system.host_bytes_per_s), scalar(op.size_bytes)
        if size:
            yield f"{_ratio(size, rate, 'B')}; it reaches {size / rate / each_s:.0%} of the link"
        if op.updated_params:
            yield f"the CPU updates {amount(scalar(op.updated_params))} parameters"
    else:
        yield from _kernel(op, each_s, cost)


def _kernel(op: Kernel, each_s: float, cost: CostModel) -> Iterator[str]:
    gpu, flops, moved = cost.system.gpu, scalar(op.flops), scalar(op.moved_bytes)
    rate = scalar(gpu.memory_bytes_per_s)
    ideals_s = {"HBM rate": moved / rate}
    if flops:
        peak = scalar(gpu.peak_flops(dtype := cost.calibrated.arithmetic(op)))
        ideals_s[f"{dtype} peak"] = flops / peak
        yield f"arithmetic: {_work(op)}{_ratio(flops, peak, 'FLOP')}"
    yield f"memory: {_ratio(moved, rate, 'B')}"
    bound = max(ideals_s, key=ideals_s.__getitem__)
    if (source := cost.kernel_source(op)) != "curve":
        origin = "a measured time" if source == "measured" else f"the {source} cost model's"
        yield f"each is {origin}; it reaches {ideals_s[bound] / each_s:.0%} of the {bound}"
        return
    # On a chip with no limit to its rates, what is left is the kernel's fixed cost.
    rates = {f"gpu.{key}": 1e12 * getattr(gpu, key) for key in ("peak_scale", "hbm_gbytes_per_s")}
    boundless = replace(cost.calibrated, system=with_arrays(cost.system, rates))
    ideal_s = ideals_s[bound]
    fixed_s = min(scalar(boundless.stock_s(op)), each_s - ideal_s)  # less what the work hides
    fixed = duration(fixed_s if fixed_s > 1e-9 else 0)
    if (slower := each_s / scalar(cost.calibrated.stock_s(op))) > 1.005:
        limit = amount(scalar(cost.calibrated.chip.full_w), "W")
        yield f"power: to keep within {limit}, it takes {slower:.2f} times as long"
    efficiency = ideal_s / max(each_s - fixed_s, 1e-30)
    yield (
        f"each = {fixed} fixed + {duration(ideal_s)} / {efficiency:.3f}; in all it reaches "
        f"{ideal_s / each_s:.0%} of the {bound}"
    )


def _work(op: Kernel) -> str:
    sizes: dict[str, Num] = {}
    if isinstance(op, Gemm):
        sizes = {"": 2, "m ": op.m, "n ": op.n, "k ": op.k} | (
            {"count ": op.count} if op.count != 1 else {}
        )
    elif isinstance(op, Attention):
        sizes = {"": 4 if op.phase == "backward" else 2, "widths ": op.qk_dim + op.v_dim}
        sizes |= {
            "heads ": op.heads,
            "batch ": op.batch,
            "queries ": op.queries,
            "keys seen ": op.context,
        }
    return " x ".join(f"{name}{scalar(n):,.7g}" for name, n in sizes.items()) + " = " * bool(sizes)


def _collective(op: Collective, each_s: float, cost: CostModel) -> Iterator[str]:
    (algorithm, link), alone = cost.describe(op), cost.transfer(op)
    size, sent, ranks = scalar(op.size_bytes), scalar(op.wire_bytes), scalar(op.group.size)
    yield f"{op.kind} over {ranks:g} ranks, by {algorithm}, limited by the {link} link"
    yield f"each rank sends {number(sent / size, 3)} x {amount(size, 'B')} = {amount(sent, 'B')}"
    latency_s, alone_s = _time_s(replace(op, size_bytes=1e-9), cost), scalar(alone.time_s)
    reached = amount(sent / max(alone_s - latency_s, 1e-30), "B/s")
    queued = f" + {duration(each_s - alone_s)} behind other traffic" * (each_s > alone_s)
    yield f"each = {duration(latency_s)} latency + {amount(sent, 'B')} / {reached}{queued}"
    if cost.reads_fabric:  # a collective may use all the NICs of a node, so ask the routes
        costs = cost.calibrated
        local_s = scalar(costs.collectives.wire_s(costs.wan.within_site(op)))
        wire_s = scalar(costs.wan.wire_s(op)) if link == "wan" else local_s
        yield f"its bytes alone take {duration(wire_s)} on that link: {wire_s / each_s:.0%} of that"


def _ratio(work: float, rate: float, unit: str) -> str:
    return f"{amount(work, unit)}; at {amount(rate, unit + '/s')}, {duration(work / rate)}"


def _time_s(op: Operation, cost: CostModel) -> float:
    return scalar(OpTimes(cost).time_s(op))


def _felt(entries: list[breakdown.Entry], cost: CostModel) -> list[str]:
    """The constants that some operations' times respond to, and their domain's stall."""

    def time_s(constants: Constants) -> float:
        own = cost.bound(replace(cost.calibrated, constants=constants))
        stalls = [own.stall(domain) for x in entries[:1] if (domain := getattr(x.op, "domain", ""))]
        times = OpTimes(own)
        return scalar(sum(x.times * times.time_s(x.op) for x in entries) * (1 + sum(stalls)))

    given = cost.calibrated.constants
    before_s = time_s(recording := _Recording(given.values, traced=given.traced))
    nudged = {x: recording.updated({x: recording.values[x] * (1 + _NUDGE)}) for x in recording.read}
    return [
        x for x, each in nudged.items() if abs(time_s(each) - before_s) > _FELT * _NUDGE * before_s
    ]


def _datasheet(result: Result, system: System) -> Iterator[str]:
    keys: tuple[str, ...] = (
        "_tflops",
        "_tops",
        "_gbytes_per_s",
        "_gib",
        "sm_count",
        "_us",
        "_w",
        "_per_flop",
    )
    keys += ("_per_byte",)
    sheet = (dict(system.gpu) | {"tdp_w": system.gpu.stated_tdp_w}).items()
    values = (f"{key} {scalar(x):,.6g}" for key, x in sheet if x and key.endswith(keys))
    yield f"DATASHEET of {system.gpu.name}: {', '.join(values)}"
    yield f"  source: {system.gpu.source or 'as given'}"
    if result.cost_model == "madmax":
        yield f"  MAD-Max's flat utilisations: {system.utilisation or 'those of ZionEX'}"


def _constants(result: Result, names: list[str]) -> Iterator[str]:
    yield from ["", "CONSTANTS"] if names else []
    for name in sorted(names):
        # A retired constant is a variant of one that is declared.
        declared = name if name in priors() else name.rpartition(".")[0]
        prior, value = priors()[declared], scalar(result.details.constants(name))
        if value != shipped().values.get(name):
            origin = "from your calibration"
        elif value == prior.value:
            origin = "as in its source"
        else:
            count = source_counts().get(name)
            to = f" to {count} source{'s' * (count > 1)}" if count else ""
            origin = f"fitted{to}, from {prior.value:g}"
        yield f"  {name} = {value:.4g} ({prior.unit}; {origin})"
        yield f"    {prior.meaning}. Source: {prior.source}"
