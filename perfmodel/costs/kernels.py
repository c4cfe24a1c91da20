"""Device times of kernels alone, as under graph replay: a floor plus a smoothed roofline.

Efficiencies are shares of the datasheet, at most 1, and every other term only adds work; so no
time beats the roofline. docs/kernels.md gives the formulas and their measured errors.
"""

from perfmodel.arrays import Num, ceil, masked, maximum, minimum, scale, some, where
from perfmodel.constants import Constants
from perfmodel.costs.datasheet import arithmetic
from perfmodel.costs.power import BEST_SHARE, GEMM_EFFICIENCY, throttling
from perfmodel.operations import DTYPE_BYTES, Attention, Gemm, Lookup, MemoryPass, mean_context
from perfmodel.systems.accelerators import Accelerator

_GEMM_TILE = 128 * 256  # outputs that one multiprocessor computes at a time
_QUERY_TILE = 128  # the same in attention, in queries
_STEP = 64  # attention pads queries and keys to a multiple of this
_WIDEST_HEAD = 128  # whose gradients fit in registers beside tiles of full size
_ALIGNMENT = 8  # 16-bit elements in the 16-byte loads that the fast tensor-core kernels need


def gemm_flops(dtype: str, gpu: Accelerator, constants: Constants, throttled: Num) -> Num:
    share, peak = constants(GEMM_EFFICIENCY[dtype], *gpu.curve_keys), gpu.peak_flops(dtype)
    if dtype == "fp4" and gpu.supports("fp8"):  # past twice fp8's, the operands cannot keep up
        share = share * minimum(2 * gpu.peak_flops("fp8") / peak, 1) ** 0.8
    return peak * minimum(share / throttled, maximum(share, BEST_SHARE))


def gemm_s(op: Gemm, gpu: Accelerator, constants: Constants, throttled: Num | None = None) -> Num:
    """A GEMM, with the kernel that quantises its 16-bit input if the arithmetic is narrower.
    A caller with many kernels to price gives the GPU's `throttling`."""
    time_s = matmul_s(op, gpu, constants, throttled)
    width = DTYPE_BYTES[op.dtype]
    if width < 2:
        keys = gpu.curve_keys
        rate = gpu.memory_bytes_per_s * constants("quantise_efficiency", *keys)
        cast_s = (2 + width) / rate * op.k * op.count * op.m
        time_s = time_s + masked(constants("kernel_floor_s", *keys) + cast_s, op.runs)
    return time_s


def matmul_s(op: Gemm, gpu: Accelerator, constants: Constants, throttled: Num | None = None) -> Num:
    """A GEMM whose input already has the type of its arithmetic."""
    keys, bandwidth = gpu.curve_keys, gpu.memory_bytes_per_s
    width, stored = DTYPE_BYTES[op.dtype], DTYPE_BYTES[op.weight_dtype or op.dtype]
    precision = "narrow" if width < 2 else "wide"
    throttled = throttling(gpu, constants, op.dtype) if throttled is None else throttled
    flop_rate = gemm_flops(op.dtype, gpu, constants, throttled)
    weight_bytes: Num = stored
    floor_s = constants("kernel_floor_s", *keys)
    if op.weight_dtype == "nf4":  # a kernel of its own writes the weights out, to be read back
        expand_s = (stored + width) / (bandwidth * constants("pass_efficiency", "cast"))
        floor_s, weight_bytes = 2 * floor_s + expand_s * op.n * op.k * op.count, width
    elif stored < width:  # expanded in registers
        flop_rate = flop_rate * constants("weight_only_compute_factor")
        weight_bytes = stored / constants("weight_only_read_factor")

    rows = scale(op.count, op.m)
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
    traffic = (weight_bytes * op.count * op.n + width * rows) * op.k + output_bytes
    memory_s = traffic / (bandwidth * constants("hbm_efficiency", *keys))
    return masked(floor_s + overlapped(compute_s, memory_s), op.runs)


def attention_s(op: Attention, gpu: Accelerator, constants: Constants) -> Num:
    """A fused attention kernel. Writing new keys and values to the cache is not part of it."""
    time_s = (_decode_s if op.phase == "decode" else _tiled_s)(op, gpu, constants)
    return masked(time_s, op.runs)


def _tiled_s(op: Attention, gpu: Accelerator, constants: Constants) -> Num:
    """Prefill and backward: each tile of queries walks over its keys."""
    keys, backward = gpu.curve_keys, op.phase == "backward"
    stem = "attention_backward" if backward else "attention"
    kernel = gpu.best_flash if op.kernel == "flash3" else op.kernel

    # Backward recomputes the scores: five matmuls against two.
    flops = 2 * (3 * op.qk_dim + 2 * op.v_dim if backward else op.qk_dim + op.v_dim)
    efficiency = constants(f"{kernel}{'_backward' if backward else ''}_efficiency", *keys)
    efficiency = minimum(efficiency / throttling(gpu, constants, op.dtype), 1)
    if backward and op.dtype == "fp8":
        efficiency = efficiency * constants("attention_backward_fp8_factor")
    if backward and some(wide := op.v_dim > _WIDEST_HEAD):
        efficiency = efficiency * where(wide, constants("attention_backward_wide_factor"), 1.0)
    score_s = overlapped(
        flops / (gpu.peak_flops(op.dtype) * efficiency),
        constants(f"{stem}_softmax_flops", *keys) / (gpu.peak_flops("bf16") * gpu.exp_rate),
    )
    overhead = constants(f"{stem}_overhead_keys", kernel, *keys)
    if op.causal:
        overhead = overhead + constants(f"{stem}_diagonal_keys", kernel, *keys)
    heads = op.batch * op.heads
    queries, length = (ceil(size / _STEP) * _STEP for size in (op.queries, op.keys))
    scores = queries * (mean_context(queries, length, op.causal, op.window) + overhead)
    longest = _within(op.keys, op.window)
    # The last tiles run on a GPU that is partly idle; with few heads they are all there is.
    tail = constants(f"{stem}_tail_waves") * gpu.sm_count * _QUERY_TILE * longest
    compute_s = score_s * (heads * scores + tail)

    rate = gpu.memory_bytes_per_s * constants("hbm_efficiency", *keys)
    memory_s = (2 if backward else 1) / rate * op.moved_bytes  # backward moves each gradient too
    return constants(f"{stem}_floor_s", *keys) + overlapped(compute_s, memory_s)


def _decode_s(op: Attention, gpu: Accelerator, constants: Constants) -> Num:
    """Decode streams the cache once, whatever the number of query heads that share it."""
    keys = gpu.curve_keys
    compute_s = decode_arithmetic_s(op, gpu, constants)
    cache = "latent_kv_efficiency" if op.latent else "kv_efficiency"
    rate = gpu.memory_bytes_per_s * constants(cache, *keys)
    read = _within(op.keys, op.window)
    memory_s = op.key_bytes / rate * (read + constants("decode_overhead_keys", *keys))
    # The context is split over idle multiprocessors, then merged: at best, sqrt(context) steps.
    split_s = constants("decode_split_s", *keys) * read**0.5
    return constants("decode_floor_s", *keys) + split_s + overlapped(compute_s, memory_s)


def decode_arithmetic_s(op: Attention, gpu: Accelerator, constants: Constants) -> Num:
    dtype = arithmetic(op, gpu)
    name = "latent_efficiency" if dtype == op.dtype else "latent_fp8_efficiency"
    name = name if op.latent else "decode_efficiency"
    return op.flops / (gpu.peak_flops(dtype) * constants(name, *gpu.curve_keys))


def _within(keys: Num, window: int | None) -> Num:
    return keys if window is None else minimum(keys, window)


def memory_pass_s(op: MemoryPass, gpu: Accelerator, constants: Constants) -> Num:
    if op.kind == "convolution":
        rate = gpu.memory_bytes_per_s * constants("short_conv_efficiency", *gpu.curve_keys)
        time_s = overlapped(constants("short_conv_floor_s"), op.size_bytes / rate)
        return masked(time_s, op.size_bytes > 0)
    name = "permute_efficiency" if op.kind == "permute" else "pass_efficiency"
    rate = gpu.memory_bytes_per_s * constants(name, op.kind)
    floor_s = op.kernels * constants("kernel_floor_s", *gpu.curve_keys)
    return masked(floor_s, op.size_bytes > 0) + op.size_bytes / rate


def lookup_s(op: Lookup, gpu: Accelerator, constants: Constants) -> Num:
    """Distinct rows come from memory, and go back to it in an update; repeats hit the cache."""
    kind = "update" if op.update else "gather"
    moves = 2 if op.update else 1
    per_row = moves * op.distinct + constants("lookup_repeat_cost", kind) * (1 - op.distinct)
    scatter = 1 + constants("lookup_row_overhead_bytes", kind) / maximum(op.row_bytes, 1.0)
    traffic = scatter * per_row * op.size_bytes + op.other_bytes
    rate = gpu.memory_bytes_per_s * constants("lookup_efficiency", kind)
    floor_s = constants("lookup_kernels", kind) * constants("kernel_floor_s", *gpu.curve_keys)
    return masked(floor_s, traffic > 0) + traffic / rate


def overlapped(first_s: Num, second_s: Num) -> Num:
    """Two units that work at once overlap, but imperfectly where they take equally long."""
    return (first_s * first_s + second_s * second_s) ** 0.5
