"""Decoder-only language models: dense, with experts, hybrid, and with towers."""

from dataclasses import replace
from functools import cache
from itertools import chain

from perfmodel.errors import ConfigError
from perfmodel.models import layers
from perfmodel.models.parts import Linear, Part, Pointwise
from perfmodel.models.registry import register_model
from perfmodel.models.structure import Block, Layer, Model
from perfmodel.models.types.llm.config import LLMConfig, MoEConfig
from perfmodel.models.types.llm.pattern import LayerSpec, layer_specs
from perfmodel.models.types.llm.sublayers import norm, transformer_layer
from perfmodel.models.types.llm.towers import audio_tower, vision_tower

DEFAULT_SEQ_LEN = 4096


@register_model("LLM")
def llm(config: LLMConfig) -> Model:
    hidden, positions, vision = config.hidden_size, config.max_position_embeddings, config.vision
    specs = layer_specs(config)

    @cache
    def built(spec: LayerSpec) -> tuple[Layer, ...]:
        own = config.model_copy(update=dict(spec.sizes)) if spec.sizes else config
        return transformer_layer(own, spec)

    # A layer that predicts later tokens has attention, whatever the one before it has.
    attending = next((x for x in specs[::-1] if x.mixer not in ("linear_attention", "none")), None)
    last = (attending or specs[-1])._replace(feed_forward=specs[-1].feed_forward)
    blocks = (
        *(audio_tower(config.audio, hidden) if config.audio else ()),
        *(vision_tower(vision, hidden) if vision else ()),
        Block("emb", _embeddings(config), group="emb"),
        *(
            Block("transformer", (*chain(*map(built, run)),), count, depth=len(run))
            for run, count in layers.runs(specs)
        ),
        *_predictors(config, built(last), Block("head", (_head(config),), group="emb")),
    )
    sample = {"seq_len": min(positions or DEFAULT_SEQ_LEN, DEFAULT_SEQ_LEN)}
    sample |= {"images_per_sample": 0, "image_size": vision.image_size} if vision else {}
    return Model(blocks, sample, positions, generates=config.causal and config.head == "vocabulary")


@register_model("LLM_MoE")
def llm_moe(config: MoEConfig) -> Model:
    return llm(config)


def _embeddings(config: LLMConfig) -> tuple[Layer, ...]:
    hidden, vocab, positions = config.hidden_size, config.vocab_size, config.max_position_embeddings
    if config.positions == "learned" and not positions:
        raise ConfigError("positions = 'learned' needs max_position_embeddings, the table's rows")
    learned = positions if positions and config.positions == "learned" else 0
    words = layers.embedding(vocab, hidden, positions=learned, dropout=config.hidden_dropout > 0)
    if between := _between_streams(config):
        words = replace(words, after=(*words.after, *between))
    if not (width := config.hidden_size_per_layer_input * config.num_hidden_layers):
        return (words,)
    own = layers.embedding(config.vocab_size_per_layer_input or vocab, width)
    return (own, replace(words, after=(*words.after, Linear("per_layer_model", hidden, width))))


def _between_streams(config: LLMConfig) -> tuple[Part, ...]:
    """AltUp makes its other streams from the embedding, and folds them back for the head."""
    hidden = config.hidden_size
    return (Linear("altup", hidden, hidden, quantised=False),) * (config.altup_num_inputs - 1)


def _head(config: LLMConfig) -> Layer:
    hidden, labels = config.hidden_size, config.num_labels
    tied, loss = config.tie_word_embeddings, "soft_capped" if config.final_logit_softcapping else ""
    head = layers.head(hidden, config.vocab_size, norm(config), tied=tied, loss=loss)
    if between := _between_streams(config):
        head = replace(head, before=(*between, *head.before))
    if config.head == "labels":
        scores = Linear("head", hidden, labels, quantised=False), layers.label_loss(labels)
        return replace(head, outputs=labels, core=scores)
    if config.head == "none":
        return replace(head, outputs=hidden, core=(Pointwise("copy", hidden),))
    return head


def _predictors(config: LLMConfig, last: tuple[Layer, ...], head: Block) -> tuple[Block, ...]:
    """The head, amid the layers and the further passes of it that predict later tokens."""
    hidden, extra = config.hidden_size, config.num_nextn_predict_layers
    if not extra or config.head != "vocabulary":
        return (head,)
    norms = (norm(config),) * 2
    merge = Layer("mlp", 2 * hidden, hidden, (Linear("merge", 2 * hidden, hidden),), norms)
    again = layers.head(hidden, config.vocab_size, norms[0], tied=True)
    return (
        Block("mtp", (merge, *last), extra, depth=1, training_only=True),
        head,
        Block("head", (again,), extra, "emb", training_only=True),
    )
