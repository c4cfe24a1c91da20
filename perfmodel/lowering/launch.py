"""The host's part in a pass: it launches each kernel and collective."""

from typing import Literal, TypeAlias

from perfmodel.arrays import Num, masked, minimum, scale, total
from perfmodel.operations import Collective, Gemm, Host, MemoryPass, Mixer, Offload
from perfmodel.program import HOST, Launch, Step, Wait, Work, operations, overlapped

# graph: replayed from a capture. paced: in step with the device. ahead: as early as the host can.
Launching: TypeAlias = Literal["graph", "paced", "ahead"]


def launched(
    steps: list[Step], how: Launching, ep_overlap: Num, hooks: Num = 0, share: Num = 1.0
) -> tuple[Step, ...]:
    """Return one pass over a unit, which can end no sooner than the host has launched it. Under
    `ep_overlap` two micro-batches take turns, so one's expert traffic has the other's compute.
    `share` is that of the launches which no graph has captured."""
    work = tuple(overlapped(steps, "ep", ep_overlap))
    if not steps or how == "graph":
        return (Work(work),) if steps else ()
    host = _host_work(steps, hooks)
    if how == "ahead":
        return Launch(host, HOST, share, after=None), Work(work), Wait(HOST, "host")
    return (Work((Launch(host, HOST, share), *work, Wait(HOST, "host"))),)


def _host_work(steps: list[Step], hooks: Num) -> Host:
    kernels, collectives, peers, routers, experts = [], [], [], [], []
    mixers, adapters = [], []
    for step in operations(steps):
        op, times = step.op, step.times
        if isinstance(op, Collective):
            collectives.append(masked(times, (op.group.size > 1) & (op.size_bytes > 0)))
            peers.append(scale(collectives[-1], op.group.size))
        elif isinstance(op, MemoryPass):
            kernels.append(masked(scale(times, op.kernels), op.size_bytes > 0))
            if op.kind == "permute":  # the host waits once, however often tokens are sorted
                routers.append(minimum(times, 1))
        elif isinstance(op, Offload):
            kernels.append(masked(times, op.size_bytes > 0))
        elif isinstance(op, Gemm):
            kernels.append(scale(times, op.kernels))
            if op.role == "expert":
                experts.append(times * op.count)
            elif op.role == "adapter":
                adapters.append(times)
        else:
            kernels.append(times)
            mixers.append(times if isinstance(op, Mixer) else 0.0)
    counts = total(kernels), total(collectives), total(peers), total(routers), total(experts)
    return Host("launch", *counts, hooks=hooks, mixers=total(mixers), adapters=total(adapters))
