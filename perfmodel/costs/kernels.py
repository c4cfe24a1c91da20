"""Device times of kernels alone, as under graph replay: a floor plus a smoothed roofline."""

from perfmodel.arrays import Num, minimum
from perfmodel.constants import Constants
from perfmodel.operations import DTYPE_BYTES, Attention, Gemm, Lookup, MemoryPass
from perfmodel.systems.accelerators import Accelerator


def gemm_s(op: Gemm, gpu: Accelerator, constants: Constants) -> Num:
    keys = gpu.curve_keys
    width = DTYPE_BYTES[op.dtype]
    weights = op.n * op.k * DTYPE_BYTES[op.weight_dtype or op.dtype]
    traffic = op.count * (weights + op.m * (op.k * width + op.n * max(width, 2.0)))
    compute = op.flops / (gpu.peak_flops(op.dtype) * constants("gemm_efficiency", *keys))
    memory = traffic / (gpu.memory_bytes_per_s * constants("hbm_efficiency", *keys))
    return (constants("kernel_floor_s", *keys) + (compute**2 + memory**2) ** 0.5) * (op.flops > 0)


def attention_s(op: Attention, gpu: Accelerator, constants: Constants) -> Num:
    keys = gpu.curve_keys
    width = op.qk_dim if op.latent else op.qk_dim + op.v_dim
    seen = minimum(op.keys, op.context + op.queries)
    traffic = op.batch * seen * op.kv_heads * width * DTYPE_BYTES[op.kv_dtype]
    compute = op.flops / (gpu.peak_flops(op.dtype) * constants("attention_efficiency", *keys))
    memory = traffic / (gpu.memory_bytes_per_s * constants("hbm_efficiency", *keys))
    return (constants("kernel_floor_s", *keys) + (compute**2 + memory**2) ** 0.5) * (op.flops > 0)


def memory_pass_s(op: MemoryPass, gpu: Accelerator, constants: Constants) -> Num:
    keys = gpu.curve_keys
    rate = gpu.memory_bytes_per_s * constants("hbm_efficiency", *keys)
    return (
        op.kernels * constants("kernel_floor_s", *keys) * (op.size_bytes > 0) + op.size_bytes / rate
    )


def lookup_s(op: Lookup, gpu: Accelerator, constants: Constants) -> Num:
    traffic = op.size_bytes * op.distinct * (2 if op.update else 1) + op.other_bytes
    return memory_pass_s(MemoryPass(op.name, traffic), gpu, constants)
