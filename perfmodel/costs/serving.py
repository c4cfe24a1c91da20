"""The calibrated cost model, with what a serving engine adds to it."""

import math
from dataclasses import dataclass, replace

from perfmodel.arrays import Mask, Num, clip, log2, masked, maximum, minimum, scale, some, where
from perfmodel.constants import Constants
from perfmodel.costs.calibrated import Calibrated
from perfmodel.costs.collectives import Transfer
from perfmodel.costs.kernels import decode_arithmetic_s, gemm_flops, gemm_s, matmul_s, overlapped
from perfmodel.costs.power import power_load
from perfmodel.lazy import cached_property
from perfmodel.operations import (
    DTYPE_BYTES,
    Attention,
    Collective,
    Gemm,
    Host,
    Kernel,
    MemoryPass,
    Mixer,
    Recurrence,
    Selection,
)
from perfmodel.systems.accelerators import Accelerator

_FLOORS = ("kernel_floor_s", "expert_floor_s", "attention_floor_s", "decode_floor_s")
_USUAL_EXPERTS = 128  # in a layer, at which `pass_kernels.permute` holds
_AMPERE_SM_FLOPS = 312e12 / 108  # in 16 bits, on one multiprocessor of an A100


@dataclass(frozen=True, eq=False)
class ServingCosts(Calibrated):
    stage_gpus: Num  # of one replica
    expert_load: Num  # tokens on the busiest expert rank, over the mean
    splits_context: bool  # decode attention spreads one long context over the GPU
    works_ahead: bool  # the host prepares a step while the last one runs
    attention_ranks: Num
    block_scaled: Mask = False  # its fp8 weights have a scale for each block, not for each matrix
    cuda_first: bool = False  # on other devices, the engine's expert layers are generic code

    def _factor(self, name: str, *keys: str) -> Num:
        """A ratio that only training runs call for is 1 here."""
        return super()._factor(name, *keys) if f"serving.{name}" in self.constants.values else 1.0

    @property
    def _gpus_in_step(self) -> Num:
        """Replicas do not wait for each other, so only one's GPUs count."""
        return self.stage_gpus

    def _floor_factors(self) -> dict[str, Num]:
        """Engines fuse kernels and overlap their launches, which scales every kernel's floor."""
        runtime, own = self.software.runtime, super()._floor_factors()
        share = self._factor("floor", *runtime) * self._factor("engine_floor", *runtime)
        return own | {name: scale(share, own.get(name, 1.0)) for name in _FLOORS}

    def _in_run_s(self, op: Kernel) -> Num:
        if isinstance(op, Gemm):
            # Widening its weights keeps the other units busy, so they hide nothing.
            return (
                self._gemm_s(op) if op.weight_dtype else self._less_hidden_s(op, self._gemm_s(op))
            )
        if isinstance(op, MemoryPass):
            kernels = op.kernels * self._factor("pass_kernels", op.kind)
            if op.kind == "permute":  # picking and counting experts walks over all of them
                kernels = kernels * (maximum(self.software.experts, 1) / _USUAL_EXPERTS) ** 0.5
            op = replace(op, kernels=kernels)
        time_s = super()._in_run_s(op)
        if isinstance(op, MemoryPass) and op.kind == "permute":
            return time_s + masked(self._ported_experts_s, op.size_bytes > 0)
        if isinstance(op, Mixer):
            return time_s * self._factor("mixer", op.phase)
        if isinstance(op, Attention):
            return (self._decode_s if op.phase == "decode" else self._less_hidden_s)(op, time_s)
        return time_s

    @cached_property
    def _ported_experts_s(self) -> Num:
        """What an expert layer adds to a step, whatever its tokens."""
        gpu = self.system.gpu
        if not (self.cuda_first and gpu.runs_ports):
            return 0.0
        return self._factor("ported_experts_s", *gpu.curve_keys) * self._slowest_rank

    def _less_hidden_s(self, op: Attention | Gemm, time_s: Num) -> Num:
        gpu = self.system.gpu
        if not some((exposed := self._exposed_overhead(op.dtype)) < 1):
            return time_s
        ideal_s = op.flops / gpu.peak_flops(op.dtype) * self._slowest_rank
        hidden = (1 - exposed) * compute_share(op, gpu)
        return time_s - hidden * clip(time_s - ideal_s, 0, ideal_s)  # it hides behind the rest

    def _decode_s(self, op: Attention, time_s: Num) -> Num:
        """Power bears on the arithmetic alone, and the kernel's curve knows nothing of it."""
        gpu = self.system.gpu
        arithmetic_s = decode_arithmetic_s(op, gpu, self.constants) * self._slowdown(op)
        throttled, long_run = self.curves.throttling(op.dtype), self._long_run(op.dtype)
        time_s = _apart_s(time_s, arithmetic_s, throttled, 1 / long_run)
        if self.splits_context:
            return time_s
        serial_s = op.context * self._factor("serial_key_s") * (op.batch > 0)
        return (time_s * time_s + serial_s * serial_s) ** 0.5

    def _gemm_s(self, op: Gemm) -> Num:
        gpu = self.system.gpu
        # Power limits slow the arithmetic, not the reading of weights.
        reading = self._factor("read", *gpu.curve_keys) / self._long_run(op.dtype)
        computing = self._weight_only(op.weight_dtype) if op.weight_dtype else 1.0
        # On a port `sm_count` counts other units, so the curve's flat allowance stays.
        if widens := bool(op.weight_dtype) and not gpu.runs_ports:
            reading = reading * self.constants("weight_only_read_factor")
        if op.role == "expert":  # more rows to compute, but the same weights to read
            op = replace(op, m=op.m * self.expert_load)
            computing = computing * self._factor("expert_compute")
        throttled = self.curves.throttling(op.dtype)
        arithmetic_s = op.flops / gemm_flops(op.dtype, gpu, self.constants, throttled)
        time_s = super()._in_run_s(op) * self._fused_cast(op)
        time_s = _apart_s(time_s, arithmetic_s * self._slowdown(op), computing, reading)
        if widens:
            return overlapped(time_s, self._widening_s(op))
        if op.dtype != "fp8" or not some(self.block_scaled):
            return time_s
        return time_s * where(self.block_scaled, self._factor("block_scaled", *gpu.curve_keys), 1.0)

    def _exposed_overhead(self, dtype: str) -> Num:
        """Of what a kernel loses beside its arithmetic on the architecture's usual card, the share
        that it loses on this one. Cut-down tensor cores leave the other units time to keep up."""
        load = power_load(self.curves.gpu, self.constants, dtype)
        return minimum(load / self._factor("hiding_speed"), 1)

    def _fused_cast(self, op: Gemm) -> Num:
        """What is left of a narrow GEMM's time once the kernel before it quantises its input.
        Scales for each block take a kernel of their own."""
        if DTYPE_BYTES[op.dtype] >= 2:
            return 1.0
        priced = op, self.curves.gpu, self.curves.constants, self.curves.throttling(op.dtype)
        bare = matmul_s(*priced) / maximum(gemm_s(*priced), 1e-30)
        in_blocks = self.block_scaled if op.dtype == "fp8" else False
        return bare + (1 - bare) * where(in_blocks, 1.0, self._factor("unfused_casts"))

    def _widening_s(self, op: Gemm) -> Num:
        """Return the time that the ordinary cores take to widen the weights as they arrive. They
        keep up with an A100's memory, and not with a B200's."""
        stored_bytes = op.count * op.n * op.k * DTYPE_BYTES[op.weight_dtype or op.dtype]
        rate = self.system.gpu.sm_count * self._factor("widening_bytes_per_s")
        return masked(stored_bytes / rate * self._slowest_rank, op.flops > 0)

    def _weight_only(self, stored: str) -> Num:
        """Widened integers are multiplied by Ampere's instructions, which fall behind as a
        multiprocessor's tensor cores get faster."""
        gpu = self.system.gpu
        usual = self._factor("weight_only", *gpu.curve_keys)
        if stored != "int4" or gpu.runs_ports:
            return usual
        speed = gpu.peak_flops("bf16") / gpu.sm_count / _AMPERE_SM_FLOPS
        lag = speed ** self._factor("widening_exponent", *gpu.curve_keys)
        return usual * maximum(lag, self.constants("weight_only_compute_factor"))

    def host_s(self, op: Host) -> Num:
        return scale(self._usual_host_s(op), self._host_slowness)

    def _usual_host_s(self, op: Host) -> Num:
        runtime = self.software.runtime
        if op.sequences is not None:
            each_s = self._factor("sequence_s", *runtime)
            drafts_s = scale(op.drafts, self._factor("draft_s"))
            synced = masked(op.drafts + 1, (op.drafts > 0) & (self.attention_ranks > 1))
            drafts_s = drafts_s + scale(synced, self._factor("draft_sync_s"))
            own_s = self._factor("step_s", *runtime) + each_s * op.sequences
            return own_s * (self._factor("exposed_host") if self.works_ahead else 1.0) + drafts_s
        mixers_s = scale(op.mixers, self._factor("mixer_launch_s"))
        mixers_s = mixers_s + scale(op.routers, self._factor("router_s"))
        mixers_s = mixers_s + scale(op.adapters, self._factor("adapter_launch_s"))
        return (op.kernels + op.collectives) * self._factor("launch_s", *runtime) + mixers_s

    def transfer(self, op: Collective) -> Transfer:
        if op.domain == "ep":
            op = replace(op, size_bytes=op.size_bytes * self.expert_load)
        return super().transfer(op)


def _apart_s(time_s: Num, arithmetic_s: Num, computing: Num, reading: Num) -> Num:
    """Return a kernel's time with one factor on its arithmetic and another on the rest, which
    overlap as in `kernels.overlapped`. So no rate's rise can lengthen it."""
    squared = time_s * time_s
    own = minimum(arithmetic_s * arithmetic_s, squared)
    return (reading * reading * (squared - own) + computing * computing * own) ** 0.5


def touched_experts(constants: Constants, ep: Num, local: Num, top_k: int, copies: Num) -> Num:
    """Under real routing, the experts that get a token on the rank where most do. `copies` is a
    rank's mean."""
    idle = idle_share(top_k / (local * ep), copies * ep / top_k, constants("serving.skew"))
    touched = local * (1 - idle)
    spread = (touched * idle * log2(ep) * math.log(2)) ** 0.5
    return minimum(touched + constants("serving.expert_spread") * spread, local)


def idle_share(chance: Num, tokens: Num, skew: Num) -> Num:
    """The share of experts that no token picks, if one token picks each with a mean `chance` and
    their popularity is gamma-distributed with shape `skew`."""
    missed = maximum(1 - chance, 1e-12)
    rate = -log2(missed) * math.log(2)
    return missed * (1 + maximum(tokens - 1, 0) * rate / skew) ** -skew


def compute_share(op: Kernel, gpu: Accelerator) -> Num:
    """How far a kernel is bound by arithmetic rather than by memory, from 0 to 1."""
    if isinstance(op, (Gemm, Recurrence, Selection)):
        moved = op.moved_bytes
    elif isinstance(op, Attention):
        moved = op.key_bytes * minimum(op.keys, op.context + op.queries)
    else:
        return 0.0
    ratio = op.flops / maximum(moved, 1) * (gpu.memory_bytes_per_s / gpu.peak_flops(op.dtype))
    return 1 - 1 / (1 + ratio * ratio)
