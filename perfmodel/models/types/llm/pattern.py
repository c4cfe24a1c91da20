"""Which kind of layer stands at each index."""

import math
from collections.abc import Sequence
from itertools import cycle, islice, pairwise
from typing import Any, NamedTuple, TypeVar

from perfmodel.errors import ConfigError
from perfmodel.models.types.llm.config import FeedForward, Indexing, LLMConfig, Mixer, MoEConfig

T = TypeVar("T")


class LayerSpec(NamedTuple):
    """All that tells one layer from another."""

    mixer: Mixer
    feed_forward: FeedForward
    indexing: Indexing
    pooling: int
    shares_cache: bool
    sizes: tuple[tuple[str, Any], ...]


def layer_specs(config: LLMConfig) -> list[LayerSpec]:
    count = config.num_hidden_layers
    if config.num_kv_shared_layers >= count:
        raise ConfigError(
            f"num_kv_shared_layers = {config.num_kv_shared_layers} must be less than "
            f"num_hidden_layers = {count}"
        )
    period, specs = _period(config), list[LayerSpec]()
    for start, stop in pairwise(_edges(config)):
        turn = [_spec(config, index) for index in range(start, min(start + period, stop))]
        specs += islice(cycle(turn), stop - start)
    return specs


def _period(config: LLMConfig) -> int:
    """After so many layers, all of its patterns begin again."""
    lists = config.layer_types, config.mlp_layer_types, config.compress_ratios, config.indexer_types
    routed = isinstance(config, MoEConfig) and (config.moe_layer_freq, config.decoder_sparse_step)
    return math.lcm(*filter(None, map(len, lists)), *(routed or ()))


def _edges(config: LLMConfig) -> list[int]:
    """The indices between which only its patterns tell layers apart."""
    count = config.num_hidden_layers
    edges = {0, count, config.max_window_layers, count - config.num_kv_shared_layers}
    named = {key for key in config.per_layer_config if isinstance(key, int)}
    if isinstance(config, MoEConfig):
        edges.add(config.first_k_dense_replace)
        named |= config.mlp_only_layers
    return sorted(x for x in {*edges, *named, *(index + 1 for index in named)} if x <= count)


def _spec(config: LLMConfig, index: int) -> LayerSpec:
    slides = config.sliding_window and index >= config.max_window_layers
    mixer: Mixer = "sliding_attention" if slides else "full_attention"
    mixer = _at(config.layer_types, index, mixer)
    own = (config.per_layer_config.get(key) for key in (mixer, index))
    sizes = {key: value for each in own if each for key, value in each if value is not None}
    if mixer == "sliding_attention" and not sizes.get("sliding_window", config.sliding_window):
        mixer = "full_attention"
    feed_forward: FeedForward = "sparse" if _has_experts(config, index) else "dense"
    feed_forward = _at(config.mlp_layer_types, index, feed_forward)
    if mixer == feed_forward == "none":
        raise ConfigError(f"layer {index} is none in both layer_types and mlp_layer_types")
    pooling = _at(config.compress_ratios, index, 0)
    # Of compressed layers, only those that pool least have entries enough to choose among.
    chooses = not config.compress_ratios or 0 < pooling == min(
        filter(None, config.compress_ratios), default=0
    )
    indexing: Indexing = "full" if chooses else "none"
    indexing = _at(config.indexer_types, index, indexing) if config.index_topk else "none"
    shares = index >= config.num_hidden_layers - config.num_kv_shared_layers
    return LayerSpec(mixer, feed_forward, indexing, pooling, shares, tuple(sizes.items()))


def _at(pattern: Sequence[T], index: int, otherwise: T) -> T:
    return pattern[index % len(pattern)] if pattern else otherwise


def _has_experts(config: LLMConfig, index: int) -> bool:
    return (
        isinstance(config, MoEConfig)
        and index >= config.first_k_dense_replace
        and index % config.moe_layer_freq == 0
        and (index + 1) % config.decoder_sparse_step == 0
        and index not in config.mlp_only_layers
    )
