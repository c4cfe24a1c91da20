"""Device times of scans, indexers and sparse attention, in the manner of `kernels.py`."""

from perfmodel.arrays import Num, ceil, masked, maximum
from perfmodel.constants import Constants
from perfmodel.costs.datasheet import arithmetic
from perfmodel.costs.kernels import overlapped
from perfmodel.operations import Mixer, Recurrence, Selection, SparseAttention
from perfmodel.systems.accelerators import Accelerator

_HEAD_TILE = 64  # a query's heads are the rows of a tile, which tensor cores take 64 at a time


def mixer_s(op: Mixer, gpu: Accelerator, constants: Constants) -> Num:
    if isinstance(op, Recurrence):
        time_s = (_step_s if op.phase == "decode" else _scan_s)(op, gpu, constants)
    elif isinstance(op, Selection):
        time_s = _selection_s(op, gpu, constants)
    else:
        time_s = _sparse_s(op, gpu, constants)
    return masked(time_s, op.batch * op.queries > 0)


def _step_s(op: Recurrence, gpu: Accelerator, constants: Constants) -> Num:
    """Decode streams each state in and out."""
    rate = gpu.memory_bytes_per_s * constants("state_efficiency", *gpu.curve_keys)
    return overlapped(constants("state_floor_s"), op.moved_bytes / rate)


def _scan_s(op: Recurrence, gpu: Accelerator, constants: Constants) -> Num:
    """A multiprocessor walks one head of one sequence, chunk after chunk; so until the heads fill
    the GPU, fewer of them take no less time."""
    passes = 2 if op.phase == "backward" else 1  # that `flops` and `moved_bytes` count
    moving_s = op.moved_bytes / passes / gpu.memory_bytes_per_s
    if op.rule == "selective":  # no matmuls, and parallel along the sequence
        compute_s = op.state_elements * op.queries * constants("selective_element_s") / gpu.sm_count
    else:
        walks = maximum(op.batch * op.heads, 1e-9)
        rate = gpu.peak_flops(op.dtype) / gpu.sm_count * constants("scan_efficiency")
        matmul_s = op.flops / passes / (walks * maximum(op.queries, 1e-9) * rate)
        token_s = overlapped(constants("scan_token_s", op.rule), matmul_s)
        waves = maximum(walks / gpu.sm_count + constants("scan_tail_waves"), 1)
        compute_s = waves * token_s * (op.queries + constants("scan_overhead_tokens"))
    memory_s = moving_s / constants("hbm_efficiency", *gpu.curve_keys)
    staging_s = moving_s * constants("scan_staging", op.rule)
    time_s = constants("scan_floor_s") + staging_s + maximum(compute_s, memory_s)
    return time_s * constants("scan_backward_ratio") if op.phase == "backward" else time_s


def _selection_s(op: Selection, gpu: Accelerator, constants: Constants) -> Num:
    """Rotate and quantise the queries, score the keys, then select by several passes."""
    keys, bandwidth = gpu.curve_keys, gpu.memory_bytes_per_s
    dtype = arithmetic(op, gpu)
    compute_s = op.flops / (gpu.peak_flops(dtype) * constants("indexer_efficiency", *keys))
    memory_s = op.moved_bytes / (bandwidth * constants("indexer_read_efficiency"))
    queries_s = op.query_bytes * constants("indexer_query_passes") / bandwidth
    time_s = constants("indexer_floor_s") + queries_s + overlapped(compute_s, memory_s)
    if op.phase == "backward":
        return time_s
    # One multiprocessor selects for one query.
    waves = maximum(op.batch * op.queries / gpu.sm_count, 1)
    top_k_s = constants("top_k_floor_s") + waves * op.context * constants("top_k_score_s")
    return time_s + masked(top_k_s, op.keys > op.top_k)


def _sparse_s(op: SparseAttention, gpu: Accelerator, constants: Constants) -> Num:
    """Each query walks its own list, so only its heads share a tile."""
    keys, backward = gpu.curve_keys, op.phase == "backward"
    flops = 2 * (op.qk_dim + op.v_dim) * ceil(op.heads / _HEAD_TILE) * _HEAD_TILE
    slot_s = overlapped(
        flops / (gpu.peak_flops(op.dtype) * constants("sparse_efficiency")),
        op.qk_dim * constants("sparse_gather_s", *keys) / gpu.sm_count,
    )
    compute_s = slot_s * op.batch * op.queries * (op.slots + constants("sparse_overhead_keys"))
    rate = gpu.memory_bytes_per_s * constants("hbm_efficiency", *keys)
    time_s = overlapped(compute_s, op.moved_bytes / rate)
    # With few queries, each list is split over idle multiprocessors and merged.
    time_s = time_s + constants("sparse_floor_s") + constants("sparse_split_s") * op.slots**0.5
    return time_s * constants("sparse_backward_ratio") if backward else time_s
