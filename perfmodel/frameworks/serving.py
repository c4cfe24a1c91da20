"""The conventions that only serving engines use."""

from collections.abc import Mapping
from typing import Literal

from pydantic import Field

from perfmodel.config import Amount, Config, Count, Fraction, Whole


class StaticReserve(Config):
    """What an engine sets aside, by a rule of thumb, when it computes its own memory fraction."""

    base_mib: Amount
    token_mib: Amount  # for each token of a step, over all attention ranks
    least_tokens: Count
    gpu_mib: Amount  # for each GPU of a replica
    # The largest batch that has a graph, from each size of GPU up: GiB, below tp 4, from tp 4.
    graph_batches: tuple[tuple[Amount, Count, Count], ...]
    graph_mib: Amount  # for each request of that batch
    dp_graph_mib: tuple[Amount, Count, Amount]  # more on each attention rank; past a batch, more
    prompt_graphs_mib: tuple[Amount, Amount]  # with usual attention, and with latent
    floor: tuple[Amount, Amount]  # on a GPU of more than so many GiB, at least so many MiB
    dispatch_mib: Amount  # on top of the floor, for expert traffic
    vision_share: Fraction  # of the fraction, that a model with a vision tower keeps


class ServingConventions(Config):
    """How an engine batches requests and sizes its KV cache."""

    chunked_prefill: bool = True
    max_num_tokens: Count = 8192
    max_num_seqs: Count = 2048
    # In place of those two, from each size of GPU up: GiB, tokens, sequences.
    limits_by_memory: tuple[tuple[Amount, Count, Count], ...] = ()
    # In place of all those, where the driver's name for the GPU holds a word: tokens, sequences.
    limits_by_name: Mapping[str, tuple[Count, Count]] = Field(default_factory=dict)
    low_latency_tokens: Count | None = None  # its default where a decode pool dispatches tokens
    shares_token_budget: bool = False  # its default is for all attention ranks together
    mixes: bool = True  # decodes go on in a step that holds prompts; else prompts go first
    holds_prompts: bool = False  # under attention dp, until every rank has one
    reserves_output: bool = False  # admits a request only if its whole output will fit
    # Or else this share of the outputs still to come: at first, and after so many steps.
    output_reserve: tuple[Amount, Amount, Count] = (0.0, 0.0, 1)
    dp_reserve_share: Fraction = 1.0  # of output_reserve, that is kept under attention dp
    preempts: Literal["newest", "least_generated"] = "newest"  # of equals, the longest prompt
    graph_tokens: Whole = 0  # a step with prompts this small replays graphs between its attentions
    cache_block_tokens: Count = 1  # only whole blocks of its prefix cache hit
    steps_ahead: Whole = 0  # it schedules this many while one runs, so a new request misses them
    int8_arithmetic: bool = False  # else int8 is weight-only
    splits_context: bool = True  # decode attention spreads one long context over the GPU
    cuda_first: bool = False  # its expert layers are tuned for CUDA, and generic elsewhere
    always_dispatches: bool = False  # expert parallelism sends tokens even without attention dp
    gather_round_tokens: Whole = 0  # DP_TP experts gather this many at a time, under the GEMMs

    # How it sizes the cache: see docs/engines.md.
    memory_fraction: Fraction = 0.9
    kv_fraction: Fraction = 1.0
    sizes_static_cache: bool = False  # a static batch's cache is made to size, whatever that is
    static_reserve: StaticReserve | None = None  # its fraction holds only weights and the cache
    counts_context: bool = True  # memory_fraction must also hold the CUDA context
    counts_graphs: bool = True  # and the graphs, and workspaces that stay beside the sampler
    margin: tuple[Amount, Amount] = (0.0, 0.0)  # it leaves free: GiB, or this share of the peak
    communicators: tuple[Amount, Amount] = (1.0, 1.0)  # against the usual, on 2 GPUs and from 8
    sampler_bytes: Amount = 0.0  # for each logit of the most requests that it may run
    expert_workspace_tokens: Whole = 0  # up to so many, it has room as if all chose local experts
    profiled_patches: Whole = 0  # it tries a vision tower on a step of images, and so many at least
    fp4_tile: tuple[Count, Count] = (1, 1)  # 4-bit experts are padded to it: inputs, outputs
    whole_scale_blocks: tuple[str, ...] = ()  # layers whose shards may not cut a block of weights
    holds_max_len: bool = True  # it starts only if its cache holds max_model_len
    state_pool_ratio: Amount = 0.0  # of a separate pool of recurrent states, to the pool of tokens
    state_slots: Count = 1  # that a running request takes of it
    window_pool_ratio: Amount = 0.0  # tokens that sliding windows hold, for each of the others'
