"""MAD-Max's model files. Only their matrices and tables hold parameters."""

import math
from dataclasses import replace
from functools import partial
from typing import Annotated, Literal

from perfmodel.arrays import Num, ceil
from perfmodel.config import Config, Count, Depth, Number
from perfmodel.models import layers
from perfmodel.models.checks import Width, check_at_most
from perfmodel.models.parts import Pointwise, Table
from perfmodel.models.registry import MADMAX_TYPES, registrar
from perfmodel.models.structure import Block, Layer, Model, Sample
from perfmodel.models.types import dlrm
from perfmodel.models.types.seamless import seamless
from perfmodel.models.types.seamless.config import SeamlessConfig

ByteSize = Annotated[Literal[1, 2, 4, 8], Number]

# MAD-Max's 4-byte FLOP rate is that of TF32 tensor cores.
_PRECISIONS = {8: "fp64", 4: "tf32", 2: "bf16", 1: "fp8"}
_TABLE_DTYPES = {8: "fp64", 4: "fp32", 2: "fp16", 1: "fp8"}


class ByteSizes(Config):
    bytes_per_nonemb_param: ByteSize
    bytes_per_emb_param: ByteSize


class _Transformer(ByteSizes):
    num_transformer_layers: Depth
    num_transformer_heads: Width
    attention_dim: Width
    transformer_fc_dim: Width


class _Experts(Config):
    num_experts: Width
    num_active_experts: Width


class _DLRM(ByteSizes):
    num_bot_mlp_layers: dlrm.MlpDepth
    num_top_mlp_layers: dlrm.MlpDepth
    mlp_dim: Width
    num_tables: dlrm.TableCount
    entries_per_table: Count
    emb_dim: Width
    pooling_size: dlrm.Lookups
    id_skew: dlrm.Skew = 0.0


class _DLRMMoE(_DLRM, _Experts):
    pass


class _DLRMTransformer(_DLRM, _Transformer):
    transformer_seq_len: Count


class _LLM(_Transformer):
    entries_per_table: Count
    transformer_seq_len: Count


class _LLMMoE(_LLM, _Experts):
    pass


class _ViT(_Transformer):
    image_size: Width
    patch_dim: Width


class _Seamless(SeamlessConfig, ByteSizes):
    """MAD-Max published no keys for this type beyond the two that all its files have."""


register_madmax = partial(registrar, MADMAX_TYPES)


@register_madmax("Seamless")
def _seamless(config: _Seamless) -> Model:
    return with_byte_sizes(config, seamless(config))


@register_madmax("DLRM")
def _dlrm(config: _DLRM) -> Model:
    return _recommender(config)


@register_madmax("DLRM_MoE")
def _dlrm_moe(config: _DLRMMoE) -> Model:
    check_at_most(config, "num_active_experts", "num_experts")
    count, top_k = config.num_experts, config.num_active_experts
    return dlrm.with_top_experts(_recommender(config), count, top_k, router=False)


@register_madmax("DLRM_Transformer")
def _dlrm_transformer(config: _DLRMTransformer) -> Model:
    model = _recommender(config, _transformer(config, _fc(config), causal=False))
    return replace(model, sample={"seq_len": config.transformer_seq_len})


@register_madmax("LLM")
def _llm(config: _LLM) -> Model:
    return _language_model(config, _fc(config))


@register_madmax("LLM_MoE")
def _llm_moe(config: _LLMMoE) -> Model:
    check_at_most(config, "num_active_experts", "num_experts")
    count, top_k = config.num_experts, config.num_active_experts
    return _language_model(config, layers.experts(_fc(config), count, top_k, router=False))


@register_madmax("ViT")
def _vit(config: _ViT) -> Model:
    patch = config.patch_dim
    tokens = partial(_patches, patch)
    positions = math.ceil(config.image_size / patch) ** 2
    lookup = layers.embedding(3 * patch**2, config.attention_dim, positions=positions)
    blocks = (
        Block("emb", (lookup,), group="emb", tokens=tokens),
        replace(_transformer(config, _fc(config), causal=False), tokens=tokens),
    )
    return with_byte_sizes(config, Model(blocks, {"image_size": config.image_size}))


def _patches(patch: int, sample: Sample) -> Num:
    return ceil(sample.image_size / patch) ** 2


def with_byte_sizes(config: ByteSizes, model: Model) -> Model:
    return replace(
        model,
        precision=_PRECISIONS[config.bytes_per_nonemb_param],
        embedding_dtype=_TABLE_DTYPES[config.bytes_per_emb_param],
    )


def _fc(config: _Transformer) -> Layer:
    return layers.mlp(config.attention_dim, config.transformer_fc_dim)


def _transformer(config: _Transformer, fc: Layer, *, causal: bool) -> Block:
    attention = layers.attention(config.attention_dim, config.num_transformer_heads, causal=causal)
    norm = Pointwise("layer_norm", config.attention_dim)
    pair = (layers.residual(attention, norm), layers.residual(fc, norm))
    return Block("transformer", pair, config.num_transformer_layers, depth=1)


def _language_model(config: _LLM, fc: Layer) -> Model:
    hidden, vocab, seq = config.attention_dim, config.entries_per_table, config.transformer_seq_len
    head = layers.head(hidden, vocab, Pointwise("layer_norm", hidden), tied=True)
    blocks = (
        Block("emb", (layers.embedding(vocab, hidden, positions=seq),), group="emb"),
        _transformer(config, fc, causal=True),
        Block("head", (head,), group="emb"),
    )
    return with_byte_sizes(config, Model(blocks, {"seq_len": seq}, seq))


def _recommender(config: _DLRM, *middle: Block) -> Model:
    dtype = _TABLE_DTYPES[config.bytes_per_emb_param]
    rows, width, count = config.entries_per_table, config.emb_dim, config.num_tables
    blocks = dlrm.recommender(
        [Table(rows, width, config.pooling_size, dtype, count, config.id_skew)],
        dlrm.mlp_block("bot_mlp", [config.mlp_dim] * (config.num_bot_mlp_layers + 1), bias=False),
        *middle,
        dlrm.mlp_block("top_mlp", [config.mlp_dim] * (config.num_top_mlp_layers + 1), bias=False),
    )
    return with_byte_sizes(config, Model(blocks))
