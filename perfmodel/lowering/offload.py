"""Copies to and from the second memory tier, beside a unit's passes."""

from collections.abc import Sequence

from perfmodel.arrays import Num, masked, some, total
from perfmodel.lowering.lowered import LoweredLayer
from perfmodel.lowering.options import Options
from perfmodel.operations import Offload
from perfmodel.parallel.layout import Plan, degree
from perfmodel.program import Clock, Launch, Step, Wait

_FROM_HOST, _TO_HOST = Clock("from host"), Clock("to host")  # the link is full duplex


def with_copies(
    layers: Sequence[LoweredLayer],
    plan: Plan,
    options: Options,
    forward: list[Step],
    backward: list[Step],
) -> tuple[list[Step], list[Step]]:
    """Copies run a unit ahead or behind, so each has one unit's compute to hide under."""
    offloaded, policy = options.offloaded, options.policy
    if not any(offloaded):
        return forward, backward
    groups = [(x.dense, degree(plan.levels, "fsdp")) for x in layers]
    groups += [(x.experts, degree(plan.expert_levels, "fsdp")) for x in layers]
    weights = total(x.stored_bytes / (shards if plan.zero == 3 else 1) for x, shards in groups)
    weights = masked(weights, offloaded.params)
    saved = masked(total(layer.saved_bytes for layer in layers), offloaded.activations)
    trained = total(x.trained / (shards if plan.zero >= 2 else 1) for x, shards in groups)
    gradients = masked(trained * policy.gradient_bytes, offloaded.gradients)
    # All but a step's first micro-batch fetch the running sum, to add to it.
    sums = gradients * (1 - 1 / policy.layout.microbatches)
    return (
        _beside(forward, {"weights": weights}, {"activations": saved}),
        _beside(
            backward,
            {"weights": weights, "activations": saved, "gradients": sums},
            {"gradients": gradients},
        ),
    )


def _beside(steps: list[Step], fetched: dict[str, Num], stored: dict[str, Num]) -> list[Step]:
    copies = [
        Launch(Offload(f"{name} {stream.name}", size_bytes), stream)
        for stream, sizes in ((_FROM_HOST, fetched), (_TO_HOST, stored))
        for name, size_bytes in sizes.items()
        if steps and some(size_bytes)
    ]
    streams = dict.fromkeys(copy.stream for copy in copies)
    return [*copies, *steps, *(Wait(stream, Offload.domain) for stream in streams)]
