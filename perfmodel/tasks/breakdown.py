"""Where the time goes, for a batch of one: by category, by domain and by operation."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from perfmodel.arrays import minimum, scalar
from perfmodel.operations import (
    DTYPE_BYTES,
    Attention,
    Collective,
    Gemm,
    Group,
    Host,
    Lookup,
    Operation,
)
from perfmodel.tasks.estimate import Estimate
from perfmodel.tasks.job import Job
from perfmodel.tasks.pricing import Pricing
from perfmodel.tasks.schedule import Run

KERNELS = ("gemm", "attention", "embedding", "elementwise", "optimizer")
COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "send_recv")


@dataclass(frozen=True)
class Domain:
    """One kind of parallelism's traffic in a step, from one GPU."""

    size: int
    bytes: float
    time_s: float
    exposed_s: float
    crosses_nodes: bool
    link: str  # that limits its longest collective


@dataclass(frozen=True)
class Tally:
    serialized_s: dict[str, float]  # by category, as if nothing overlapped
    domains: dict[str, Domain]
    counts: dict[tuple[str, Operation], float]  # by pass and operation


def category(op: Operation) -> str:
    if isinstance(op, Collective):
        return op.kind
    if isinstance(op, Gemm):
        return "attention" if op.role == "scores" else "gemm"
    if isinstance(op, Attention):
        return "attention"
    if isinstance(op, Lookup):
        return "embedding"
    if isinstance(op, Host):
        return "host"
    return {"softmax": "attention", "optimizer": "optimizer"}.get(op.kind, "elementwise")


def domain_groups(job: Job) -> dict[str, Group]:
    """The rank groups of each domain. Data parallelism's are those of the dense layers."""
    layout = job.layout
    main = layout.main
    return {
        "tp": main.tp,
        "cp": main.cp,
        "ep": main.ep,
        "etp": main.etp,
        "pp": layout.pp,
        "dp": main.dp,
        "emb": layout.plans["emb"].mp,
    }


def tally(estimate: Estimate) -> Tally:
    """The step of the stage that sets the pace."""
    slowest = int(estimate.on_slowest_stage(list(range(len(estimate.stages)))))
    exposed_s = {name: scalar(estimate.exposed_s(name)) for name in estimate.domains}
    runs = estimate.runs(estimate.stages[slowest])
    return count(runs, estimate.pricing, exposed_s, domain_groups(estimate.job))


def count(
    runs: Iterable[tuple[str, Run]],
    pricing: Pricing,
    exposed_s: Mapping[str, float],
    groups: Mapping[str, Group],
) -> Tally:
    """Add up operations, each with its pass and the times it runs."""
    counts: dict[tuple[str, Operation], float] = defaultdict(float)
    for phase, (op, times) in runs:
        if times:
            counts[phase, op] += scalar(times)
    serialized_s = dict.fromkeys((*KERNELS, *COLLECTIVES), 0.0)
    sent: dict[str, list[tuple[float, float, Collective]]] = defaultdict(list)
    for (_, op), times in counts.items():
        time_s = scalar(pricing.time_s(op)) * times
        if not isinstance(op, Host):
            serialized_s[category(op)] += time_s
        if isinstance(op, Collective) and time_s:
            sent[op.domain].append((time_s, scalar(op.wire_bytes) * times, op))

    domains = {}
    for name, each in sent.items():
        longest = max(each, key=lambda entry: entry[0])[2]
        size = scalar(groups[name].size)
        domains[name] = Domain(
            round(size if size > 1 else scalar(longest.group.size)),
            sum(entry[1] for entry in each),
            sum(entry[0] for entry in each),
            exposed_s.get(name, 0.0),
            any(pricing.transfer(entry[2]).crosses_nodes for entry in each),
            pricing.cost.describe(longest)[1],
        )
    return Tally(serialized_s, _share_waits(domains), dict(counts))


def with_idle(serialized_s: dict[str, float], breakdown_s: dict[str, float]) -> dict[str, float]:
    """Add the waits that no overlap of operations removes, so that the sum bounds the step."""
    idle = ("host", "bubble", "input")
    return serialized_s | {name: breakdown_s[name] for name in idle if name in breakdown_s}


def _share_waits(domains: dict[str, Domain]) -> dict[str, Domain]:
    """On a shared stream a collective also waits for those ahead of it: charge that to them."""
    excess = sum(max(each.exposed_s - each.time_s, 0) for each in domains.values())
    hidden = sum(max(each.time_s - each.exposed_s, 0) for each in domains.values())
    share = min(excess / hidden, 1) if hidden else 0.0
    return {
        name: replace(
            each,
            exposed_s=min(
                each.exposed_s + share * max(each.time_s - each.exposed_s, 0), each.time_s
            ),
        )
        for name, each in domains.items()
    }


def operation_rows(counted: Tally, pricing: Pricing) -> list[dict[str, Any]]:
    """A row for each operation that takes time in a step."""
    rows = []
    for (phase, op), times in counted.counts.items():
        if not (time_s := scalar(pricing.time_s(op))):
            continue
        row = {"name": op.name, "pass": phase, "category": category(op), "count": times}
        row |= {"each_s": time_s, "time_s": time_s * times}
        row |= {"flops": scalar(getattr(op, "flops", 0.0)), "bytes": _bytes(op)}
        if isinstance(op, Collective):
            algorithm, link = pricing.cost.describe(op)
            row |= {"domain": op.domain, "ranks": round(scalar(op.group.size))}
            row |= {"algorithm": algorithm, "link": link}
        rows.append(row)
    return rows


def _bytes(op: Operation) -> float:
    """What one run reads and writes in memory, or a collective's buffer."""
    if isinstance(op, Gemm):
        width, stored = DTYPE_BYTES[op.dtype], DTYPE_BYTES[op.weight_dtype or op.dtype]
        return scalar(
            op.count * (op.m * (op.k * width + op.n * max(width, 2)) + op.k * op.n * stored)
        )
    if isinstance(op, Attention):
        cached = op.qk_dim if op.latent else op.qk_dim + op.v_dim
        keys = op.keys if op.window is None else minimum(op.keys, op.window + op.queries)
        own = op.queries * op.heads * (op.qk_dim + op.v_dim) * DTYPE_BYTES[op.dtype]
        return scalar(op.batch * (own + keys * op.kv_heads * cached * DTYPE_BYTES[op.kv_dtype]))
    if isinstance(op, Lookup):
        return scalar(op.size_bytes + op.other_bytes)
    return 0.0 if isinstance(op, Host) else scalar(op.size_bytes)
