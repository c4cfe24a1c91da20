"""The calibrated cost model, with what a serving engine adds to it."""

from dataclasses import dataclass, replace
from functools import cached_property

from perfmodel.arrays import Num, log2, maximum, minimum, where
from perfmodel.constants import Constants
from perfmodel.costs.models import Calibrated, Kernel, Software
from perfmodel.costs.price import Transfer
from perfmodel.operations import DTYPE_BYTES, Attention, Collective, Gemm, Host
from perfmodel.systems.accelerators import Accelerator
from perfmodel.tasks.serving.deployment import Deployment

_FLOORS = ("kernel_floor_s", "expert_floor_s", "attention_floor_s", "decode_floor_s")


@dataclass(frozen=True, eq=False)
class Turn(Host):
    """What the engine does between two steps: scheduling, sampling and handing tokens out."""

    sequences: Num = 0.0


@dataclass(frozen=True, eq=False)
class ServingCosts(Calibrated):
    deployment: Deployment

    def _factor(self, name: str, *keys: str) -> Num:
        """A ratio that only training runs call for is 1 here."""
        return super()._factor(name, *keys) if f"serving.{name}" in self.constants.values else 1.0

    @cached_property
    def _slowest_rank(self) -> Num:
        """Replicas do not wait for each other, so only one's GPUs count."""
        doublings = log2(maximum(self.deployment.degrees.world_size / 8, 1))
        return (1 + self._factor("jitter") * doublings) / self.system.slowest_gpu_speed

    @cached_property
    def expert_load(self) -> Num:
        """Tokens on the busiest expert rank, over the mean."""
        task = self.deployment.task
        if task.expert_load is not None:
            return where(task.ep > 1, task.expert_load, 1.0)
        if task.routing == "balanced":
            return 1.0
        excess = self._factor("imbalance") * log2(task.ep) ** 0.5
        return 1 + (excess * self._factor("eplb_imbalance") if task.enable_eplb else excess)

    def kernel_s(self, op: Kernel) -> Num:
        if isinstance(op, Gemm):
            return self._gemm_s(op)
        time_s = super().kernel_s(op)
        splits = self.deployment.engine.splits_context
        if splits or not isinstance(op, Attention) or op.phase != "decode":
            return time_s
        serial_s = op.context * self._factor("serial_key_s") * (op.batch > 0)
        return (time_s * time_s + serial_s * serial_s) ** 0.5

    def _gemm_s(self, op: Gemm) -> Num:
        gpu = self.system.gpu
        if op.role == "expert":  # more rows to compute, but the same weights to read
            op = replace(op, m=op.m * self.expert_load)
        # Power limits slow the arithmetic, not the reading of weights.
        reading = self._factor("read", *gpu.curve_keys) / self._factor("matmul", *gpu.curve_keys)
        factor = reading + (1 - reading) * compute_share(op, gpu)
        if op.weight_dtype:
            factor = factor * self._factor("weight_only", *gpu.curve_keys)
        return super().kernel_s(op) * factor

    def host_s(self, op: Host) -> Num:
        runtime = self.software.runtime
        if isinstance(op, Turn):
            each_s = self._factor("sequence_s", *runtime)
            return self._factor("step_s", *runtime) + each_s * op.sequences
        return (op.kernels + op.collectives) * self._factor("launch_s", *runtime)

    def transfer(self, op: Collective) -> Transfer:
        if op.domain == "ep":
            op = replace(op, size_bytes=op.size_bytes * self.expert_load)
        return super().transfer(op)


def serving_costs(deployment: Deployment, constants: Constants) -> ServingCosts:
    """Engines fuse kernels and overlap their launches, which scales every kernel's floor."""
    engine = deployment.engine
    software = Software("serving", engine.runtime, engine.fusion, compiled=False)
    keys, share = deployment.system.gpu.curve_keys, constants("serving.floor", *engine.runtime)
    floors = {f"{name}.{keys[0]}": constants(name, *keys) * share for name in _FLOORS}
    return ServingCosts(deployment.wired, constants.updated(floors), software, deployment)


def compute_share(op: Kernel, gpu: Accelerator) -> Num:
    """How far a kernel is bound by arithmetic rather than by memory, from 0 to 1."""
    if isinstance(op, Gemm):
        width, stored = DTYPE_BYTES[op.dtype], DTYPE_BYTES[op.weight_dtype or op.dtype]
        moved = op.k * op.n * stored + op.m * (op.k * width + op.n * 2)
        intensity = 2 * op.m * op.n * op.k / maximum(moved, 1)
    elif isinstance(op, Attention):
        cached = op.qk_dim if op.latent else op.qk_dim + op.v_dim
        keys = minimum(op.keys, op.context + op.queries)
        moved = op.batch * keys * op.kv_heads * (cached * DTYPE_BYTES[op.kv_dtype])
        intensity = op.flops / maximum(moved, 1)
    else:
        return 0.0
    ratio = intensity * (gpu.memory_bytes_per_s / gpu.peak_flops(op.dtype))
    return 1 - 1 / (1 + ratio * ratio)
