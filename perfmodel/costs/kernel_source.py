"""Where the time of a kernel alone comes from: a fitted curve, or a measurement of its shape.

A source knows nothing of the job. What a whole run adds to its times is in `calibrated.py`.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Annotated, Any, Literal, NamedTuple

from perfmodel.arrays import Mask, Num, some, where
from perfmodel.config import Config, Count, Positive, Word, parse
from perfmodel.constants import Constants
from perfmodel.costs import kernels, mixers, power
from perfmodel.operations import Attention, Gemm, Kernel, MemoryPass, Mixer
from perfmodel.systems.accelerators import Accelerator


class KernelTime(NamedTuple):
    """The time of a kernel that has the GPU to itself, as in a benchmark."""

    time_s: Num
    measured: Mask = False  # the rows in which it was measured, and not read from a curve


@dataclass(frozen=True, eq=False)
class Curves:
    """The curves that were fitted to kernel benchmarks, on one GPU."""

    gpu: Accelerator
    constants: Constants

    @cached_property
    def throttling(self) -> Callable[[str], Num]:
        """By the type of the arithmetic."""
        return cache(partial(power.throttling, self.gpu, self.constants))

    def time_s(self, op: Kernel) -> Num:
        gpu, constants = self.gpu, self.constants
        if isinstance(op, MemoryPass):
            return kernels.memory_pass_s(op, gpu, constants)
        if isinstance(op, Gemm):
            return kernels.gemm_s(op, gpu, constants, self.throttling(op.dtype))
        if isinstance(op, Mixer):
            return mixers.mixer_s(op, gpu, constants)
        if isinstance(op, Attention):
            return kernels.attention_s(op, gpu, constants)
        return kernels.lookup_s(op, gpu, constants)


class KernelSource:
    """The default source reads the curves. A subclass puts its own times ahead of them."""

    def time(self, op: Kernel, curves: Curves) -> KernelTime:
        """Return the time of `op` on `curves.gpu`. Its sizes and the GPU's rates may be arrays."""
        return KernelTime(curves.time_s(op))


class GemmTiming(Config):
    """One measured product C[m, n] = A[m, k] B[k, n]."""

    gpu: Accelerator
    dtype: Annotated[Literal["fp32", "tf32", "bf16", "fp16", "fp8", "int8", "fp4"], Word]
    m: Count
    n: Count
    k: Count
    time_us: Positive

    def times(self, op: Gemm, gpu: Accelerator) -> Mask:
        """Return the rows of a batch that ask for this very product, on a GPU of these rates."""
        if op.dtype != self.dtype or (op.weight_dtype or op.dtype) != op.dtype:
            return False
        shape = (op.m == self.m) & (op.n == self.n) & (op.k == self.k) & (op.count == 1)
        peak = gpu.bf16_tflops == self.gpu.bf16_tflops
        return shape & peak & (gpu.hbm_gbytes_per_s == self.gpu.hbm_gbytes_per_s)


class MeasuredGemms(KernelSource):
    """A source that takes a GEMM's time from a benchmark wherever that has its shape."""

    def __init__(self, rows: Iterable[Mapping[str, Any]]) -> None:
        self.timings = [
            parse(GemmTiming, row, f"GEMM timing {number}") for number, row in enumerate(rows, 1)
        ]

    def time(self, op: Kernel, curves: Curves) -> KernelTime:
        time_s, measured = super().time(op, curves)
        for timing in self.timings:
            if isinstance(op, Gemm) and some(rows := timing.times(op, curves.gpu)):
                time_s, measured = where(rows, timing.time_us * 1e-6, time_s), measured | rows
        return KernelTime(time_s, measured)
