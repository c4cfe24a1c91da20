"""Device times of kernels alone, as under graph replay: a floor plus a smoothed roofline.

Efficiencies are shares of the datasheet, at most 1, and every other term only adds work; so no
time beats the roofline. docs/kernels.md gives the formulas and their measured errors.
"""

from perfmodel.arrays import Num, ceil, maximum, minimum, where
from perfmodel.constants import Constants
from perfmodel.operations import DTYPE_BYTES, Attention, Gemm, Lookup, MemoryPass
from perfmodel.systems.accelerators import Accelerator

_GEMM_TILE = 128 * 256  # outputs that one multiprocessor computes at a time
_QUERY_TILE = 128  # the same in attention, in queries
_QUERY_STEP = 64  # attention pads each sequence to a multiple of this
_ALIGNMENT = 8  # 16-bit elements in the 16-byte loads that the fast tensor-core kernels need
_FLASH2_IS_BEST = ("volta", "ampere", "ada")

_GEMM_EFFICIENCY = {dtype: f"gemm_{dtype}_efficiency" for dtype in DTYPE_BYTES} | {
    "bf16": "gemm_efficiency",
    "fp16": "gemm_efficiency",
}


def gemm_s(op: Gemm, gpu: Accelerator, constants: Constants) -> Num:
    """A GEMM, with the kernel that quantises its 16-bit input if the arithmetic is narrower."""
    time_s = matmul_s(op, gpu, constants)
    width = DTYPE_BYTES[op.dtype]
    if width < 2:
        keys = gpu.curve_keys
        rate = gpu.memory_bytes_per_s * constants("quantise_efficiency", *keys)
        cast_s = (2 + width) / rate * op.k * op.count * op.m
        time_s = time_s + (constants("kernel_floor_s", *keys) + cast_s) * (op.flops > 0)
    return time_s


def matmul_s(op: Gemm, gpu: Accelerator, constants: Constants) -> Num:
    """A GEMM whose input already has the type of its arithmetic."""
    keys, bandwidth = gpu.curve_keys, gpu.memory_bytes_per_s
    width, stored = DTYPE_BYTES[op.dtype], DTYPE_BYTES[op.weight_dtype or op.dtype]
    precision = "narrow" if width < 2 else "wide"
    flop_rate = gpu.peak_flops(op.dtype) * constants(_GEMM_EFFICIENCY[op.dtype], *keys)
    weight_bytes: Num = stored
    floor_s = constants("kernel_floor_s", *keys)
    if op.weight_dtype == "nf4":  # a kernel of its own writes the weights out, to be read back
        expand_s = (stored + width) / (bandwidth * constants("pass_efficiency", "cast"))
        floor_s, weight_bytes = 2 * floor_s + expand_s * op.n * op.k * op.count, width
    elif stored < width:  # expanded in registers
        flop_rate = flop_rate * constants("weight_only_compute_factor")
        weight_bytes = stored / constants("weight_only_read_factor")

    rows = op.count * op.m
    outputs = padded = rows * op.n
    if op.role == "expert":
        padded = (op.m + constants("expert_padding_rows", *keys)) * op.count * op.n
        flop_rate = flop_rate * constants("expert_compute_factor", *keys)
        floor_s = floor_s + constants("expert_floor_s", *keys)
    elif op.role == "convolution":
        flop_rate = flop_rate * constants("convolution_compute_factor")
    elif op.role == "scores" and width == 2:
        misaligned = minimum(op.n, op.k) % _ALIGNMENT > 0
        flop_rate = flop_rate / where(misaligned, constants("misaligned_slowdown"), 1.0)

    # Libraries shrink tiles to fill the GPU, so ragged tiles and waves waste sqrt(waves) waves.
    wasted = constants("gemm_wave_loss", *keys) * (gpu.sm_count * _GEMM_TILE) ** 0.5 * padded**0.5
    output_bytes = max(width, 2.0) * outputs
    serial_k = minimum(op.k, constants("gemm_split_depth", precision))
    compute_s = (
        2 / flop_rate * op.k * (padded + wasted)
        + constants("gemm_epilogue_share", precision) / bandwidth * output_bytes
        + constants("gemm_step_s", *keys) * serial_k
    )
    traffic = (weight_bytes * op.n * op.count + width * rows) * op.k + output_bytes
    memory_s = traffic / (bandwidth * constants("hbm_efficiency", *keys))
    return (floor_s + _overlapped(compute_s, memory_s)) * (outputs * op.k > 0)


def attention_s(op: Attention, gpu: Accelerator, constants: Constants) -> Num:
    """A fused attention kernel. Writing new keys and values to the cache is not part of it."""
    time_s = (_decode_s if op.phase == "decode" else _tiled_s)(op, gpu, constants)
    return time_s * (op.flops > 0)


def _tiled_s(op: Attention, gpu: Accelerator, constants: Constants) -> Num:
    """Prefill and backward: each tile of queries walks over its keys."""
    keys, backward = gpu.curve_keys, op.phase == "backward"
    kernel = op.kernel
    if kernel == "flash3" and gpu.architecture in _FLASH2_IS_BEST:
        kernel = "flash2"
    stem = "attention_backward" if backward else "attention"
    dims = op.qk_dim + op.v_dim
    efficiency = constants(f"{kernel}{'_backward' if backward else ''}_efficiency", *keys)
    matmuls_s = (4 if backward else 2) * dims / (gpu.peak_flops(op.dtype) * efficiency)
    softmax_s = constants(f"{stem}_softmax_flops", *keys) / gpu.peak_flops("bf16")
    score_s = (matmuls_s**2 + softmax_s**2) ** 0.5

    overhead = constants(f"{stem}_overhead_keys", kernel, *keys)
    if op.causal:
        overhead = overhead + constants("attention_diagonal_keys", kernel, *keys)
    longest = op.keys if op.window is None else minimum(op.keys, op.window)
    heads = op.batch * op.heads
    padding = ceil(op.queries / _QUERY_STEP) * _QUERY_STEP - op.queries
    scores = heads * (
        op.queries * op.context + padding * op.context + (op.queries + padding) * overhead
    )
    # The last tiles run on a GPU that is partly idle; with few heads they are all there is.
    tail = constants("attention_tail_waves", stem) * gpu.sm_count * _QUERY_TILE * longest
    compute_s = score_s * (scores + tail)

    read = op.keys if op.window is None else minimum(op.keys, op.window + op.queries)
    traffic = dims * DTYPE_BYTES[op.dtype] * heads * op.queries + _key_bytes(op) * read
    rate = gpu.memory_bytes_per_s * constants("hbm_efficiency", *keys)
    memory_s = (2 if backward else 1) / rate * traffic  # backward moves each gradient too
    return constants(f"{stem}_floor_s", *keys) + _overlapped(compute_s, memory_s)


def _decode_s(op: Attention, gpu: Accelerator, constants: Constants) -> Num:
    """Decode streams the cache once, whatever the number of query heads that share it."""
    keys = gpu.curve_keys
    efficiency = constants("latent_efficiency" if op.latent else "decode_efficiency", *keys)
    compute_s = op.flops / (gpu.peak_flops(op.dtype) * efficiency)
    rate = gpu.memory_bytes_per_s * constants("kv_efficiency", *keys)
    read = op.keys if op.window is None else minimum(op.keys, op.window)
    memory_s = _key_bytes(op) / rate * (read + constants("decode_overhead_keys", *keys))
    # The context is split over idle multiprocessors, then merged: at best, sqrt(context) steps.
    split_s = constants("decode_split_s", *keys) * read**0.5
    return constants("decode_floor_s", *keys) + split_s + _overlapped(compute_s, memory_s)


def _key_bytes(op: Attention) -> Num:
    """The cached bytes of one position, over all sequences."""
    dims = op.qk_dim if op.latent else op.qk_dim + op.v_dim
    return dims * DTYPE_BYTES[op.kv_dtype] * op.kv_heads * op.batch


def memory_pass_s(op: MemoryPass, gpu: Accelerator, constants: Constants) -> Num:
    rate = gpu.memory_bytes_per_s * constants("pass_efficiency", op.kind)
    floor_s = op.kernels * constants("kernel_floor_s", *gpu.curve_keys)
    return floor_s * (op.size_bytes > 0) + op.size_bytes / rate


def lookup_s(op: Lookup, gpu: Accelerator, constants: Constants) -> Num:
    """Distinct rows come from memory, and go back to it in an update; repeats hit the cache."""
    kind = "update" if op.update else "gather"
    moves = 2 if op.update else 1
    per_row = moves * op.distinct + constants("lookup_repeat_cost", kind) * (1 - op.distinct)
    scatter = 1 + constants("lookup_row_overhead_bytes", kind) / maximum(op.row_bytes, 1.0)
    traffic = scatter * per_row * op.size_bytes + op.other_bytes
    rate = gpu.memory_bytes_per_s * constants("lookup_efficiency", kind)
    floor_s = constants("lookup_kernels", kind) * constants("kernel_floor_s", *gpu.curve_keys)
    return floor_s * (traffic > 0) + traffic / rate


P = 3


def _overlapped(compute_s: Num, memory_s: Num) -> Num:
    """Arithmetic and memory traffic overlap, but imperfectly where they take equally long."""
    return (compute_s**P + memory_s**P) ** (1 / P)
