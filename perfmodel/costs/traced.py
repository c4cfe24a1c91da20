"""The times that a user's profile gives: of the very GEMMs that it ran, and of all others by kind.

A kernel is bound by arithmetic, by memory or by its fixed cost, and one that is slow in one such
regime need not be in another. So a kind has an offset for each, and an operation blends the three
by the shares that the datasheet gives it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from perfmodel.arrays import Mask, Num, maximum, scale, some, total, where
from perfmodel.config import parse
from perfmodel.constants import Constants, Traced
from perfmodel.costs.collectives import Collectives
from perfmodel.costs.kernel_source import Curves, KernelSource, KernelTime
from perfmodel.operations import (
    DTYPE_BYTES,
    Attention,
    Collective,
    Gemm,
    Kernel,
    Lookup,
    MemoryPass,
    Mixer,
)
from perfmodel.systems.accelerators import Accelerator

Shares: TypeAlias = tuple[Num, Num, Num]  # of a time: arithmetic, bytes and fixed cost


def kind_of(op: Kernel) -> str:
    """Return the key of a kernel's offsets: its family, a dot, and its kind within that."""
    if isinstance(op, Gemm):
        plain = op.role in ("dense", "head")
        narrow = DTYPE_BYTES[op.weight_dtype or op.dtype] < 2
        return f"gemm.{('narrow' if narrow else 'dense') if plain else op.role}"
    if isinstance(op, Lookup):
        return "memory.embedding"
    if isinstance(op, MemoryPass):
        return "memory.optimizer" if op.kind == "optimizer" else "memory.elementwise"
    return "attention.mixer" if isinstance(op, Mixer) else "attention.fused"


def link_kind(op: Collective, crosses_nodes: bool) -> str:
    """Return the key of a collective's offsets. Its family is its links and its library."""
    return f"scale_{'out' if crosses_nodes else 'up'}_{op.library}.{op.kind}"


def kernel_shares(op: Kernel, curves: Curves) -> Shares:
    gpu = curves.gpu
    memory_s = op.moved_bytes / gpu.memory_bytes_per_s
    flops_s = op.flops / gpu.peak_flops(op.dtype) if isinstance(op, Gemm | Attention) else 0.0
    fixed_s = op.kernels * curves.constants("kernel_floor_s", *gpu.curve_keys)
    squares = maximum(flops_s * flops_s + memory_s * memory_s, 1e-60)
    fixed = fixed_s / (fixed_s + squares**0.5)
    arithmetic = (1 - fixed) * flops_s * flops_s / squares
    return arithmetic, 1 - fixed - arithmetic, fixed


def collective_shares(op: Collective, collectives: Collectives) -> Shares:
    latency_s = collectives.transfer(replace(op, size_bytes=1.0)).time_s
    fixed = latency_s / maximum(latency_s + collectives.wire_s(op), 1e-30)
    return 0.0, 1 - fixed, fixed


def profiled_gpu(traced: Traced) -> Accelerator:
    keys = {"base": traced.gpu} if isinstance(traced.gpu, str) else traced.gpu
    return parse(Accelerator, keys, "the GPU of the calibration's profile")


def _is_for(traced: Accelerator, gpu: Accelerator) -> Mask:
    """Return the rows whose GPU shares the curves of the one that was profiled."""
    return gpu.each(lambda x: (x.base, x.architecture) == (traced.base, traced.architecture)) > 0


def other_gpus(constants: Constants, gpu: Accelerator) -> Iterator[str]:
    """Yield a warning if a calibration has profiles, and none is of this GPU."""
    gpus = [profiled_gpu(each) for each in constants.traced]
    if gpus and not any(some(_is_for(each, gpu)) for each in gpus):
        names = " and ".join(each.name for each in gpus)
        yield f"the calibration's profile is of {names}, so its times are not used on {gpu.name}"


@dataclass(frozen=True, eq=False)
class TracedKernels(KernelSource):
    """The source of one GPU's profile. Its times are those of a whole run, and not of a burst."""

    traced: Traced
    workload: str
    then: Curves  # of the GPU that was profiled

    def time(self, op: Kernel, curves: Curves) -> KernelTime:
        """On a variant of the GPU, with other rates, a measured time follows the curve."""
        curve_s, measured = super().time(op, curves)
        if not isinstance(op, Gemm) or op.weight_dtype not in (None, op.dtype):
            return KernelTime(curve_s)
        time_s = curve_s
        for each in self.traced.gemms:
            if each.dtype != op.dtype or not some(rows := op.k == each.k):
                continue
            # PyTorch computes a weight's gradient as the transpose.
            sides = ((op.m == each.m) & (op.n == each.n)) | ((op.m == each.n) & (op.n == each.m))
            if some(rows := rows & sides & (op.count == each.count)):
                rows = rows & _is_for(self.then.gpu, curves.gpu)
                ratio = curve_s / maximum(self.then.time_s(op), 1e-30)
                time_s, measured = where(rows, each.time_us * 1e-6 * ratio, time_s), measured | rows
        return KernelTime(time_s, measured)

    @property
    def site_compute(self) -> float:
        """That which its measured times include already."""
        return self.traced.site_compute.get(self.workload, 1.0)

    def offset(self, kind: str, shares: Shares, gpu: Accelerator) -> Num:
        """Return the time of an operation that was not measured, over its usual time."""
        offsets = self.traced.offsets.get(self.workload, {})
        own: Sequence[float] | None = offsets.get(kind) or offsets.get(kind.partition(".")[0])
        if own is None:
            return 1.0
        return where(_is_for(self.then.gpu, gpu), total(map(scale, shares, own)), 1.0)
