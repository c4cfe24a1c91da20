"""Recommenders: embedding lookups beside a bottom MLP, their interaction, and a top MLP."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import BeforeValidator, Field

from perfmodel.config import Config, Count, Depth, Items, Number, Word
from perfmodel.errors import ConfigError
from perfmodel.models import layers
from perfmodel.models.checks import Width, check_at_most, check_divides
from perfmodel.models.parts import Linear, Pairwise, Pointwise, Table
from perfmodel.models.registry import register_model
from perfmodel.models.structure import Block, Layer, Model, single

MAX_MLP_LAYERS = 256
MAX_TABLES = 2**16


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, int | float) else value


OneOrMore = BeforeValidator(_listed)
MlpDepth = Annotated[int, Field(ge=1, le=MAX_MLP_LAYERS), Number]
TableCount = Annotated[int, Field(ge=1, le=MAX_TABLES), Number]
Lookups = Annotated[float, Field(ge=1e-6, le=1e9), Number]
Skew = Annotated[float, Field(ge=0, le=4), Number]
TableDtype: TypeAlias = Annotated[Literal["fp32", "fp16", "bf16", "fp8", "int8", "int4"], Word]
Widths = Annotated[
    tuple[Width, ...], Field(min_length=1, max_length=MAX_MLP_LAYERS), Items, OneOrMore
]


class TableConfig(Config):
    """Alike embedding tables."""

    rows: Count
    width: Width | None = None
    """By default the model's embedding_dim."""
    pooling: Lookups = 1.0
    """Rows looked up for a sample, on average."""
    dtype: TableDtype | None = None
    """By default the model's embedding_dtype."""
    count: TableCount = 1
    id_skew: Skew | None = None
    """By default the model's."""
    name: str = ""
    """For the plan. Alike tables are numbered."""

    def table(self, width: int | None, dtype: str, skew: float) -> Table:
        """With the model's defaults."""
        if not (width := self.width or width):
            raise ConfigError("'embedding_dim' is required, unless every table has a 'width'")
        own = skew if self.id_skew is None else self.id_skew
        return Table(
            self.rows, width, self.pooling, self.dtype or dtype, self.count, own, name=self.name
        )


class DLRMConfig(Config):
    """A recommender. Give its tables as `tables`, as `table_rows`, or as `total_rows`."""

    dense_features: Width
    bottom_mlp: Widths
    """Each layer's outputs."""
    top_mlp: Widths
    interaction: Annotated[Literal["dot", "dcnv2", "concat"], Word] = "dot"
    cross_layers: MlpDepth = 3
    """For dcnv2."""
    cross_rank: Width = 512
    """For dcnv2."""
    embedding_dim: Width | None = None
    embedding_dtype: TableDtype = "fp32"
    num_tables: TableCount | None = None
    tables: Annotated[tuple[TableConfig, ...], Field(max_length=MAX_TABLES)] = ()
    table_rows: Annotated[tuple[Count, ...], Field(max_length=MAX_TABLES), Items, OneOrMore] = ()
    """The rows of each table, or one number for all."""
    table_lookups: Annotated[
        tuple[Lookups, ...], Field(max_length=MAX_TABLES), Items, OneOrMore
    ] = ()
    """The pooling of each table, or one number for all."""
    total_rows: Count | None = None
    """Over all tables; spread evenly unless they are listed."""
    lookups_per_sample: Lookups | None = None
    """Over all tables; spread evenly unless they are listed. By default one a table."""
    id_skew: Skew = 0.0
    """The chance of a table's i-th most popular id goes as i^-id_skew. Logs show about 1."""


class DLRMTransformerConfig(DLRMConfig):
    """A recommender with a transformer encoder, over a user's history, before its top MLP."""

    num_transformer_layers: Depth
    num_transformer_heads: Width
    attention_dim: Width
    transformer_fc_dim: Width
    transformer_seq_len: Count


class DLRMMoEConfig(DLRMConfig):
    """A recommender whose top layers are expert layers."""

    num_experts: Width
    num_active_experts: Width


@register_model("DLRM")
def dlrm(config: DLRMConfig) -> Model:
    return _model(config)


@register_model("DLRM_Transformer")
def dlrm_transformer(config: DLRMTransformerConfig) -> Model:
    check_divides(config, "num_transformer_heads", "attention_dim")
    hidden = config.attention_dim
    pair = (
        layers.attention(hidden, config.num_transformer_heads, causal=False, bias=True),
        layers.mlp(hidden, config.transformer_fc_dim, bias=True),
    )
    encoder = tuple(layers.residual(layer, layers.norm(hidden, "layer_norm")) for layer in pair)
    model = _model(config, Block("transformer", encoder, config.num_transformer_layers, depth=1))
    return replace(model, sample={"seq_len": config.transformer_seq_len})


@register_model("DLRM_MoE")
def dlrm_moe(config: DLRMMoEConfig) -> Model:
    check_at_most(config, "num_active_experts", "num_experts")
    return with_top_experts(_model(config), config.num_experts, config.num_active_experts)


def mlp_block(name: str, widths: Sequence[int], *, bias: bool) -> Block:
    """An MLP, given its inputs and each layer's outputs. Tensor parallelism pairs the layers."""
    stack = tuple(
        layers.dense(inputs, outputs, "row" if index % 2 else "column", bias=bias)
        for index, (inputs, outputs) in enumerate(pairwise(widths))
    )
    return Block(name, stack, group="mlp", tokens=single)


def recommender(tables: Sequence[Table], bottom: Block, *rest: Block) -> tuple[Block, ...]:
    """The lookups run beside the bottom MLP; the first of the `rest` needs both."""
    lookups = Block("emb", (layers.tables(*tables),), group="emb", tokens=single)
    return (lookups, bottom, replace(rest[0], waits_for=("emb",)), *rest[1:])


def with_top_experts(model: Model, count: int, top_k: int, *, router: bool = True) -> Model:
    """A recommender with every layer of its top MLP made an expert layer."""
    *others, top = model.blocks
    stack = tuple(layers.experts(layer, count, top_k, router=router) for layer in top.layers)
    return replace(model, blocks=(*others, replace(top, layers=stack)))


def _model(config: DLRMConfig, *middle: Block) -> Model:
    tables = _tables(config)
    _check_totals(config, tables)
    interaction = _interaction(config, tables)
    blocks = recommender(
        tables,
        mlp_block("bot_mlp", (config.dense_features, *config.bottom_mlp), bias=True),
        Block("interaction", interaction, group="mlp", tokens=single),
        *middle,
        mlp_block("top_mlp", (interaction[-1].outputs, *config.top_mlp), bias=True),
    )
    return Model(blocks, embedding_dtype=config.embedding_dtype)


def _interaction(config: DLRMConfig, tables: Sequence[Table]) -> tuple[Layer, ...]:
    dense = config.bottom_mlp[-1]
    width = dense + sum(table.count * table.width for table in tables)
    if config.interaction == "dot":
        if odd := {table.width for table in tables} - {dense}:
            raise ConfigError(
                f"interaction = 'dot' needs vectors of one width, but bottom_mlp ends in {dense} "
                f"and a table is {min(odd)} wide; make them equal, or use 'dcnv2' or 'concat'"
            )
        features = width // dense
        outputs = dense + features * (features - 1) // 2
        core = (Pairwise(features, dense), Pointwise("copy", width + outputs))
        return (Layer("mlp", width, outputs, core),)
    concat = Layer("mlp", width, width, (Pointwise("copy", width),))
    if config.interaction == "concat":
        return (concat,)
    cross = (  # x0 * (U V x + b) + x
        Linear("cross_down", width, config.cross_rank),
        Linear("cross_up", config.cross_rank, width, bias=True),
        Pointwise("gate", width),
        Pointwise("residual", width),
    )
    return (concat, *[Layer("mlp", width, width, cross)] * config.cross_layers)


def _tables(config: DLRMConfig) -> list[Table]:
    if config.tables and (config.table_rows or config.table_lookups):
        raise ConfigError("'tables' replaces table_rows and table_lookups; give one or the other")
    defaults = config.embedding_dim, config.embedding_dtype, config.id_skew
    return [each.table(*defaults) for each in config.tables or _from_lists(config)]


def _from_lists(config: DLRMConfig) -> list[TableConfig]:
    if not config.table_rows and not (config.total_rows and config.num_tables):
        raise ConfigError(
            "the tables need 'tables', 'table_rows', or 'total_rows' and 'num_tables'"
        )
    count = config.num_tables or max(len(config.table_rows), len(config.table_lookups))
    rows = config.table_rows or (math.ceil((config.total_rows or 1) / count),)
    pooling = config.table_lookups or ((config.lookups_per_sample or count) / count,)
    for key, values in (("table_rows", rows), ("table_lookups", pooling)):
        if len(values) not in (1, count):
            raise ConfigError(
                f"{key} lists {len(values)} values; give one, or {count}: one a table"
            )
    listed = max(len(rows), len(pooling))
    return [
        TableConfig.model_construct(
            rows=rows[i % len(rows)], pooling=pooling[i % len(pooling)], count=count // listed
        )
        for i in range(listed)
    ]


def _check_totals(config: DLRMConfig, tables: Sequence[Table]) -> None:
    count = sum(table.count for table in tables)
    if count > MAX_TABLES:
        raise ConfigError(f"tables: {count} in all, past the limit of {MAX_TABLES}")
    totals = {  # the sum, and the slack that rounding leaves
        "num_tables": (count, 0),
        "total_rows": (sum(table.count * table.rows for table in tables), count),
        "lookups_per_sample": (sum(table.count * table.pooling for table in tables), 0.5),
    }
    for key, (found, slack) in totals.items():
        stated = getattr(config, key)
        if stated is not None and abs(stated - found) > slack:
            raise ConfigError(
                f"{key} = {stated}, but the listed tables add up to {found}; remove the key"
            )
