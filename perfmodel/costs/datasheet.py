"""The least time that a datasheet allows a kernel. No calibration may go below it."""

from perfmodel.arrays import Num, maximum
from perfmodel.operations import Attention, Gemm, Kernel, Lookup, MemoryPass, Recurrence, Selection
from perfmodel.systems.accelerators import Accelerator


def roofline_s(op: Kernel, gpu: Accelerator) -> Num:
    """Return the longer of its FLOPs at the peak and its bytes at the memory's full rate."""
    if isinstance(op, (MemoryPass, Lookup)):
        return op.moved_bytes / gpu.memory_bytes_per_s
    arithmetic_s = op.flops / gpu.peak_flops(arithmetic(op, gpu))
    return maximum(arithmetic_s, op.touched_bytes / gpu.memory_bytes_per_s)


def arithmetic(op: Gemm | Attention | Recurrence | Selection, gpu: Accelerator) -> str:
    """Return the type that it multiplies in. Indexers and latent decode use their cache's."""
    if isinstance(op, (Selection, Attention)) and op.kv_dtype == "fp8" and gpu.supports("fp8"):
        in_cache_type = isinstance(op, Selection) or (op.latent and op.phase == "decode")
        return "fp8" if in_cache_type else op.dtype
    return op.dtype
