"""Models describe work: blocks of layers, with no hardware and no schedule."""

from perfmodel.config import Config, Count
from perfmodel.models import types as types  # importing it registers the model types
from perfmodel.models.counts import default_sample, forward_flops, inspect_model, kv_bytes_per_token
from perfmodel.models.layers import (
    attention,
    convolution,
    cross_attention,
    dense,
    embedding,
    experts,
    head,
    latent_attention,
    mlp,
    norm,
    residual,
    tables,
)
from perfmodel.models.loading import load_model
from perfmodel.models.parts import Embedding, Linear, Pairwise, Pointwise, Scores, Table
from perfmodel.models.registry import model_types, register_model
from perfmodel.models.structure import Block, Layer, Model, Sample

__all__ = [
    "Block",
    "Config",
    "Count",
    "Embedding",
    "Layer",
    "Linear",
    "Model",
    "Pairwise",
    "Pointwise",
    "Sample",
    "Scores",
    "Table",
    "attention",
    "convolution",
    "cross_attention",
    "default_sample",
    "dense",
    "embedding",
    "experts",
    "forward_flops",
    "head",
    "inspect_model",
    "kv_bytes_per_token",
    "latent_attention",
    "load_model",
    "mlp",
    "model_types",
    "norm",
    "register_model",
    "residual",
    "tables",
]
