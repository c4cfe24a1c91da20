"""How a framework behaves, as one value. No other code asks which framework it is."""

from collections.abc import Mapping
from functools import cache, reduce
from typing import Any, Literal

from pydantic import Field

from perfmodel.config import Amount, Config, Count, Fraction, Whole, parse
from perfmodel.errors import ConfigError, suggest
from perfmodel.files import read_data

_FIRST_ERA = 2024  # of the measured serving runs; it stands for earlier years too


class Conventions(Config):
    """The defaults here are `other`'s. data/frameworks.toml holds what each framework changes."""

    name: str = "other"
    defaults: Mapping[str, Any] = Field(default_factory=dict)  # for the keys a task leaves out
    runtime: tuple[str, ...] = ()  # keys of its fitted constants, the most specific first

    # Kernels
    fusion: Literal["eager", "fused", "epilogue"] = "fused"  # the last: into the GEMMs
    loss: Literal["fused", "fp32", "eager"] = "fused"  # in place; on a full-precision copy
    compiles_loss: bool = True  # compiling the model fuses an eager loss too
    fused_accumulation: bool = True  # the weight-gradient GEMM adds into the gradient itself
    fused_permute: bool = True  # sorting tokens by expert is one kernel each way
    frees_gradients: bool = False  # after the update, so a step's first pass starts without them
    plans_memory: bool = False  # a compiler places every buffer, so there is no caching allocator
    keeps_fp8_inputs: bool = True  # under fp8, matmul inputs are kept for backward in fp8
    repeats_kv: bool = False  # backward keeps a copy of K and V for each query head
    longest_fused: Count | None = None  # past this many positions, attention is unfused by default
    dropout: bool = True  # applied where the model's config asks for it
    uniform_precision: bool = False  # weights, gradients and activations all take `precision`

    # Adapters and the update
    fp32_adapters: bool = False  # each casts its own copy of its input, and keeps that
    widens_quantised: bool = False  # all else in a quantised model is fp32
    foreach_update: bool = False  # its kernels need a temporary the size of the master weights
    widens_gradients: bool = False  # and the update makes a copy of them as wide as those
    clips_gradients: bool = True
    update_group_params: Count | None = None  # it takes this many at a time

    # Tensor and expert parallelism
    shards: Literal["even", "uneven", "fractional"] = "uneven"  # uneven: the largest counts
    spare_kv_ranks: Literal["replicate", "gather", "refuse"] = "replicate"  # tp past the KV heads
    vocab_multiple: Count = 1  # the vocabulary is padded to this many rows per tp rank
    regathers_input: bool = True  # sequence parallelism keeps a shard and gathers it again
    overlaps_input_gradient: bool = False  # reduces it under the weight-gradient GEMM
    experts_need_sequence_parallel: bool = False

    # Data parallelism
    comm_policy: str = "overlapped"  # the registered CommPolicy that issues its collectives
    negotiates_collectives: bool = (
        False  # the hosts first agree on each one's turn, as Horovod's do
    )
    zero1_all_reduces: bool = False  # in place of a reduce-scatter
    overlaps_gather: bool = True  # ZeRO 1's gather of updated weights hides under forward
    shards_are_master: bool = False  # FSDP: fp32 shards, gathered in 16 bits for every pass
    both_gradients: bool = False  # keeps a 16-bit and an fp32 gradient
    shards_bf16_state: bool = False  # its bf16 optimizer shards its state even without ZeRO
    bucket_bytes: Amount = 25 * 2**20
    bucket_params: Amount = 0.0  # at least; it grows by a fortieth for each replica past 40
    bare_kernels: bool = False  # launched without the library that wraps them in later releases
    hooks_modules: bool = False  # the host gathers and frees each module's weights by itself
    live_params: Amount = 0.0  # ZeRO 3 keeps this many gathered, for their next use
    frozen_backward: bool = False  # a frozen layer's backward costs what a trained one's does,
    skipped_if_frozen: tuple[str, ...] = ()  # but for these modules

    # Pipelines
    whole_groups: bool = False  # interleaving needs micro-batches in multiples of pp

    # Embeddings
    overlaps_exchange: bool = True
    pipelines_batches: bool = False  # so the exchange also has the interaction to hide under
    sends_table_dtype: bool = False  # pooled vectors are narrowed only after the exchange
    distributes_ids: bool = True  # else each rank reads its tables' ids for the whole batch
    fuses_table_update: bool = True  # one kernel merges repeated ids and applies the optimizer
    rows_on_some_ranks: bool = False  # a table that is cut by row need not be on all
    centralised: tuple[str, ...] = ()  # modules that one rank runs for the whole batch

    # Serving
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

    # What a search may propose: key to allowed values
    runs: Mapping[str, tuple[Any, ...]] = Field(default_factory=dict)
    refuses: Mapping[str, Mapping[str, Any]] = Field(default_factory=dict)  # words to key to values


def frameworks(role: str) -> list[str]:
    """The names that a task's `framework`, or a serving task's `engine`, may take."""
    return [name for name, entry in read_data("frameworks.toml").items() if role in entry["roles"]]


def conventions(
    given: str | Mapping[str, Any], year: int | None, role: str, zero: int = 0
) -> Conventions:
    """As they stood in `year`, at a stage of ZeRO: a framework's by name, or {"base": name} with
    the keys that differ. An engine's last key for fitted constants is its era."""
    if isinstance(given, str):
        return _named(given, year, role, zero)
    entry = {"base": "other", "name": "custom", **given}
    if entry["base"] not in frameworks(role):
        raise ConfigError(f"base = {entry['base']!r}: {suggest(entry['base'], frameworks(role))}")
    base = _named(entry.pop("base"), year, role, zero)
    return parse(Conventions, _amended(dict(base), entry), role)


@cache
def _named(name: str, year: int | None, role: str, zero: int) -> Conventions:
    values: dict[str, Any] = _settings(name, year) | {"name": name}
    stages = sorted(values.pop("from_zero", {}).items())
    values = reduce(_amended, (each for stage, each in stages if zero >= int(stage)), values)
    if role == "engine" and year is not None:
        values["runtime"] = (*values.get("runtime", ()), str(max(year, _FIRST_ERA)))
    return Conventions.model_validate(values)


def _settings(name: str, year: int | None) -> dict[str, Any]:
    """What a framework's entry changes in `year`, with all that it inherits."""
    entry = read_data("frameworks.toml")[name]
    values = _settings(entry["base"], year) if "base" in entry else {}
    own = {key: entry[key] for key in entry.keys() - {"base", "before", "roles", "source"}}
    eras = sorted(entry.get("before", {}).items(), reverse=True)
    earlier = (era for end, era in eras if year is not None and year < int(end))
    return reduce(_amended, (own, *earlier), values)


def _amended(values: dict[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    tables = {key: each for key, each in changes.items() if isinstance(each, dict)}
    joined = {k: {**values[k], **v} for k, v in tables.items() if isinstance(values.get(k), dict)}
    return {**values, **changes, **joined}
