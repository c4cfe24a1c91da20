"""The conventions that only serving engines use."""

from perfmodel.config import Amount, Config, Count, Fraction, Whole


class ServingConventions(Config):
    """How an engine batches requests and sizes its KV cache."""

    chunked_prefill: bool = True
    max_num_tokens: Count = 8192
    max_num_seqs: Count = 2048
    # In place of those two, from each size of GPU up: GiB, tokens, sequences.
    limits_by_memory: tuple[tuple[Amount, Count, Count], ...] = ()
    small_architectures: tuple[str, ...] = ()  # which take the first of those at any size
    shares_token_budget: bool = False  # its default is for all attention ranks together
    mixes: bool = True  # decodes go on in a step that holds prompts; else prompts go first
    holds_prompts: bool = False  # under attention dp, until every rank has one
    memory_fraction: Fraction = 0.9
    kv_fraction: Fraction = 1.0
    reserves_output: bool = False  # admits a request only if its whole output will fit
    # Or else this share of the outputs still to come: at first, and after so many steps.
    output_reserve: tuple[Amount, Amount, Count] = (0.0, 0.0, 1)
    graph_tokens: Whole = 0  # a step with prompts this small replays graphs between its attentions
    counts_context: bool = True  # memory_fraction must also hold the CUDA context
    steps_ahead: Whole = 0  # it schedules this many while one runs, so a new request misses them
    int8_arithmetic: bool = False  # else int8 is weight-only
    splits_context: bool = True  # decode attention spreads one long context over the GPU
    always_dispatches: bool = False  # expert parallelism sends tokens even without attention dp
    gather_round_tokens: Whole = 0  # DP_TP experts gather this many at a time, under the GEMMs
