"""How a framework behaves, as one value. No other code asks which framework it is."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from perfmodel.files import DATA


@dataclass(frozen=True, eq=False)
class Conventions:
    """The defaults here are `other`'s. data/frameworks.toml holds what each framework changes."""

    name: str = "other"
    defaults: Mapping[str, Any] = field(default_factory=dict)  # for the keys a task leaves out
    runtime: tuple[str, ...] = ()  # keys of its fitted constants, the most specific first

    # Kernels
    fusion: str = "fused"  # eager; fused (hand-written or compiled); epilogue (into the GEMMs)
    loss: str = "fused"  # fused (in place), fp32 (on a full-precision copy), eager
    compiles_loss: bool = True  # compiling the model fuses an eager loss too
    fused_accumulation: bool = True  # the weight-gradient GEMM adds into the gradient itself
    fused_permute: bool = True  # sorting tokens by expert is one kernel each way
    frees_gradients: bool = False  # after the update, so a step's first pass starts without them
    keeps_fp8_inputs: bool = True  # under fp8, matmul inputs are kept for backward in fp8
    longest_fused: int | None = None  # past this many positions, attention is unfused by default
    dropout: bool = True  # applied where the model's config asks for it
    uniform_precision: bool = False  # weights, gradients and activations all take `precision`

    # Tensor and expert parallelism
    shards: str = "uneven"  # even (else refused), uneven (the largest counts), fractional
    spare_kv_ranks: str = "replicate"  # tp above the KV heads: replicate, gather or refuse
    vocab_multiple: int = 1  # the vocabulary is padded to this many rows per tp rank
    regathers_input: bool = True  # sequence parallelism keeps a shard and gathers it again
    overlaps_input_gradient: bool = False  # reduces it under the weight-gradient GEMM
    experts_need_sequence_parallel: bool = False
    experts_exchange_over_tp: bool = False  # an all-to-all on each side of an expert layer

    # Data parallelism
    zero1_all_reduces: bool = False  # in place of a reduce-scatter
    overlaps_gather: bool = True  # ZeRO 1's gather of updated weights hides under forward
    shards_are_master: bool = False  # FSDP: fp32 shards, gathered in 16 bits for every pass
    both_gradients: bool = False  # keeps a 16-bit and an fp32 gradient
    bucket_bytes: float = 25 * 2**20
    bucket_params: float = 0.0  # at least; it grows by a fortieth for each replica past 40
    gathers_late: tuple[str, ...] = ()  # model types whose backward gather queues behind a reduce
    by_level: bool = False  # each layer issues each level's collectives, on one shared stream
    frozen_backward: bool = False  # a frozen layer's backward costs what a trained one's does,
    skipped_if_frozen: tuple[str, ...] = ()  # but for these modules

    # Pipelines
    whole_groups: bool = False  # interleaving needs micro-batches in multiples of pp

    # Embeddings
    overlaps_exchange: bool = True
    pipelines_batches: bool = False  # so the exchange also has the interaction to hide under
    sends_table_dtype: bool = False  # pooled vectors are narrowed only after the exchange
    sparse_embeddings: bool = False  # traffic counts the rows looked up, not the pooled vectors
    centralised: tuple[str, ...] = ()  # modules that one rank runs for the whole batch

    # What a search may propose: key to allowed values
    runs: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)


@cache
def _table() -> dict[str, dict[str, Any]]:
    return tomllib.loads((DATA / "frameworks.toml").read_text(encoding="utf-8"))


def frameworks(role: str) -> list[str]:
    """The names that a task's `framework`, or a serving task's `engine`, may take."""
    return [name for name, entry in _table().items() if role in entry["roles"]]


@cache
def conventions(name: str, year: int | None = None) -> Conventions:
    """A framework's conventions as they stood in `year`."""
    return Conventions(name=name, **settings(name, year))


def settings(name: str, year: int | None) -> dict[str, Any]:
    """What a framework's entry changes in `year`, with all that it inherits."""
    entry = _table()[name]
    values = settings(entry["like"], year) if "like" in entry else {}
    eras = sorted(entry.get("before", {}).items(), reverse=True)
    for changes in (entry, *(era for end, era in eras if year is not None and year < int(end))):
        for key, value in changes.items():
            if isinstance(value, dict) and key != "before":
                values[key] = {**values.get(key, {}), **value}
            elif key not in ("like", "before", "roles", "source"):
                values[key] = tuple(value) if isinstance(value, list) else value
    return values
