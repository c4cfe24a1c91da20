"""HSTU (Zhai et al., 2024): a generative recommender, which attends over a user's history."""

from dataclasses import replace
from typing import Annotated

from pydantic import Field

from perfmodel.arrays import Num
from perfmodel.config import Config, Count, Depth
from perfmodel.models import layers
from perfmodel.models.checks import Width
from perfmodel.models.parts import Linear, Pointwise, Scores, Table
from perfmodel.models.registry import register_model
from perfmodel.models.structure import Block, Layer, Model, Sample
from perfmodel.models.types import dlrm


class HSTUConfig(Config):
    """A sample is a sequence in which items and actions take turns."""

    layers: Depth
    hidden: Width
    heads: Width
    head_dim: Width
    """Of queries and keys."""
    value_dim: Width | None = None
    """Default: head_dim."""
    seq_len: Count = 4096
    """The task's default: twice the history, and any context tokens."""
    joins_output: bool = False
    """The output matrix reads U and attention's output beside their product, as Meta's does."""
    head: dlrm.Widths = (512, 1)
    """Each layer's outputs, in the MLP that scores an item."""
    tables: Annotated[tuple[dlrm.TableConfig, ...], Field(min_length=1, max_length=dlrm.MAX_TABLES)]
    """A table's pooling is its lookups for each token. Default: they share one evenly."""
    embedding_dim: Width | None = None
    """Default: hidden. Narrower vectors are projected."""
    embedding_dtype: dlrm.TableDtype = "fp32"
    id_skew: dlrm.Skew = 0.0


@register_model("HSTU")
def hstu(config: HSTUConfig) -> Model:
    lookups, hidden = layers.tables(*_tables(config)), config.hidden
    widened = (layers.dense(lookups.outputs, hidden),) if lookups.outputs != hidden else ()
    head = dlrm.mlp_block("top_mlp", (hidden, *config.head), bias=True)
    blocks = (
        Block("emb", (lookups,), group="emb"),
        *([Block("projection", widened)] if widened else []),
        Block("transformer", (_layer(config),), config.layers, depth=1),
        replace(head, group="transformer", tokens=_items),
    )
    return Model(blocks, {"seq_len": config.seq_len}, embedding_dtype=config.embedding_dtype)


def _items(sample: Sample) -> Num:
    return sample.seq_len / 2


def _tables(config: HSTUConfig) -> list[Table]:
    even, tables = 1 / sum(each.count for each in config.tables), []
    for each in config.tables:
        table = each.table(
            config.embedding_dim or config.hidden, config.embedding_dtype, config.id_skew
        )
        pooling = each.pooling if "pooling" in each.model_fields_set else even
        tables.append(replace(table, pooling=pooling, pooled=False))
    return tables


def _layer(config: HSTUConfig) -> Layer:
    """One matrix gives U, V, Q and K. U gates attention's normed output; there is no MLP."""
    hidden, heads, value_dim = config.hidden, config.heads, config.value_dim or config.head_dim
    values, uvqk = heads * value_dim, 2 * heads * (config.head_dim + value_dim)
    core = (
        Linear("uvqk", hidden, uvqk, "column", bias=True),
        Pointwise("activation", uvqk),
        Scores(heads, heads, config.head_dim, value_dim),
        layers.norm(values, "layer_norm"),
        Pointwise("gate", values),
        Linear("o", values * (3 if config.joins_output else 1), hidden, "row"),
    )
    layer = Layer("attention", hidden, hidden, core)
    return layers.residual(layer, layers.norm(hidden, "layer_norm"), dropout=True)
