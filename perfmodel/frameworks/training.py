"""The conventions that shape a step's kernels, its update and its collectives."""

from typing import Literal

from perfmodel.config import Amount, Config, Count


class KernelConventions(Config):
    """Which kernels a framework runs, and what they keep for the backward pass."""

    fusion: Literal["eager", "fused", "epilogue"] = "fused"  # the last: into the GEMMs
    loss: Literal["fused", "fp32", "eager"] = "fused"  # in place; on a full-precision copy
    compiles_loss: bool = True  # compiling the model fuses an eager loss too
    fused_accumulation: bool = True  # the weight-gradient GEMM adds into the gradient itself
    fused_permute: bool = True  # sorting tokens by expert is one kernel each way
    frees_gradients: bool = False  # after the update, so a step's first pass starts without them
    plans_memory: bool = False  # a compiler places every buffer, so there is no caching allocator
    keeps_fp8_inputs: bool = True  # under fp8, matmul inputs are kept for backward in fp8
    separate_matrices: bool = False  # Q, K, V, gate and up run as the model's modules have them
    formula_gelu: bool = True  # where a config asks for gelu_new, its modules spell the formula out
    recompute_stops_early: bool = False  # at the last saved tensor, as non-reentrant checkpoints do
    repeats_kv: bool = False  # backward keeps a copy of K and V for each query head
    longest_fused: Count | None = None  # past this many positions, attention is unfused by default
    dropout: bool = True  # applied where the model's config asks for it
    uniform_precision: bool = False  # weights, gradients and activations all take `precision`


class UpdateConventions(Config):
    """How it treats adapters and frozen layers, and runs the optimizer step."""

    fp32_adapters: bool = False  # each casts its own copy of its input, and keeps that
    widens_quantised: bool = False  # all else in a quantised model is fp32
    fp32_frozen: bool = False  # frozen weights stay in fp32, and autocast narrows each for its use
    host_optimizers: tuple[str, ...] = ()  # if any, offload swaps every other for the CPU's Adam
    foreach_update: bool = False  # its kernels need a temporary the size of the master weights
    widens_gradients: bool = False  # and the update makes a copy of them as wide as those
    clips_gradients: bool = True
    update_group_params: Count | None = None  # it takes this many at a time
    frozen_backward: bool = False  # a frozen layer's backward costs what a trained one's does,
    skipped_if_frozen: tuple[str, ...] = ()  # but for these modules


class ShardingConventions(Config):
    """How it splits a model under tensor, expert and pipeline parallelism."""

    shards: Literal["even", "uneven", "fractional"] = "uneven"  # uneven: the largest counts
    spare_kv_ranks: Literal["replicate", "gather", "refuse"] = "replicate"  # tp past the KV heads
    vocab_multiple: Count = 1  # the vocabulary is padded to this many rows per tp rank
    regathers_input: bool = True  # sequence parallelism keeps a shard and gathers it again
    gathers_logits: bool = False  # without sequence parallelism, each rank computes the whole loss
    whole_embedding_gradient: bool = False  # each rank makes that of the whole vocabulary
    overlaps_input_gradient: bool = False  # reduces it under the weight-gradient GEMM
    experts_need_sequence_parallel: bool = False
    whole_groups: bool = False  # interleaving needs micro-batches in multiples of pp


class DataParallelConventions(Config):
    """What its data parallelism sends and keeps, at each stage of ZeRO."""

    comm_policy: str = "overlapped"  # the registered CommPolicy that issues its collectives
    negotiates_collectives: bool = (
        False  # the hosts first agree on each one's turn, as Horovod's do
    )
    zero1_all_reduces: bool = False  # in place of a reduce-scatter
    overlaps_gather: bool = True  # ZeRO 1's gather of updated weights hides under forward
    shards_are_master: bool = False  # FSDP: fp32 shards, gathered in 16 bits for every pass
    root_unit: bool = False  # the embedding and the head stay gathered until backward ends
    copies_buckets: bool = False  # below ZeRO 2, the buckets are a second copy of the gradients
    both_gradients: bool = False  # keeps a 16-bit and an fp32 gradient
    shards_bf16_state: bool = False  # its bf16 optimizer shards its state even without ZeRO
    bucket_bytes: Amount = 25 * 2**20
    bucket_params: Amount = 0.0  # at least; it grows by a fortieth for each replica past 40
    bare_kernels: bool = False  # launched without the library that wraps them in later releases
    hooks_modules: bool = False  # the host gathers and frees each module's weights by itself
    live_params: Amount = 0.0  # ZeRO 3 keeps this many gathered, for their next use
