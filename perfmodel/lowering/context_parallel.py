"""Context parallelism: what the ranks that share a sequence exchange round attention."""

from perfmodel.arrays import Num
from perfmodel.lowering.part import Context, LoweredPart
from perfmodel.operations import Collective, CollectiveKind, MemoryPass
from perfmodel.program import STREAMS, Launch, Run, Wait


def add_context_exchange(
    context: Context, lowered: LoweredPart, kind: str, query_bytes: Num, kv_bytes: Num
) -> None:
    cp = context.cp.size

    def over_cp(name: str, how: CollectiveKind, size_bytes: Num) -> Collective:
        return Collective(name, how, "cp", context.cp, size_bytes, ring=how == "send_recv")

    if kind == "ring":
        # Keys and values go round under the kernels; backward sends their gradients too.
        send = over_cp("kv ring", "send_recv", kv_bytes)
        merge = Run(MemoryPass("merge ring steps", 4 * lowered.output_bytes, kernels=4), cp - 1)
        done = Wait(stream := STREAMS["cp"], "cp")
        lowered.forward = [Launch(send, stream, cp - 1), *lowered.forward, merge, done]
        twice = Launch(send, stream, 2 * (cp - 1))
        lowered.input_gradient = [twice, *lowered.input_gradient, merge, done]
    elif kind == "all_to_all":
        inward = Run(over_cp("qkv by heads", "all_to_all", query_bytes + kv_bytes))
        outward = Run(over_cp("output by tokens", "all_to_all", lowered.output_bytes))
        moved = 4 * (query_bytes + kv_bytes + lowered.output_bytes) * (cp > 1)
        reorder = Run(MemoryPass("reorder heads", moved, kernels=8))
        lowered.forward = [inward, *lowered.forward, outward, reorder]
        lowered.input_gradient = [outward, *lowered.input_gradient, inward, reorder]
        lowered.saved["exchanged"] = lowered.output_bytes * (cp > 1)
    else:
        gather = Run(over_cp("kv gather", "all_gather", kv_bytes * cp))
        scatter = Run(over_cp("kv gradient", "reduce_scatter", kv_bytes * cp))
        gathered = 2 * kv_bytes * cp * (cp > 1)  # with their gradients
        lowered.scratch_bytes = lowered.scratch_bytes + gathered
        lowered.forward = [gather, *lowered.forward]
        lowered.input_gradient = [gather, *lowered.input_gradient, scatter]
