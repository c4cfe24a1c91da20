"""What the files of encoders and encoder-decoders imply, which a row of the table cannot say."""

from typing import Any

from perfmodel.config import Depth
from perfmodel.errors import ConfigError
from perfmodel.models.huggingface.table import Keys, rule


def _of_class(architectures: tuple[str, ...], heads: dict[str, Keys], keys: Keys) -> Keys:
    """The keys that the end of a class's name implies. With no class, those of the first."""
    name = architectures[0] if architectures else next(iter(heads))
    for ending, implied in heads.items():
        if name.endswith(ending):
            return implied | keys
    if "head" in keys:
        return keys
    raise ConfigError(
        f"architectures = '{name}': perfmodel does not model this class; give one that ends in "
        + ", ".join(heads)
    )


@rule
def encoder_head(
    keys: Keys,
    architectures: tuple[str, ...] = (),
    id2label: dict[Any, Any] | None = None,
    is_decoder: bool = False,
    sparse_prediction: bool = False,
    add_pooling_layer: bool = True,
    transforms_tokens: bool = False,
    discriminates: bool = False,
) -> Keys:
    """The last three are a row's: what the family's classes have that BERT's do not, or lack."""
    if is_decoder:
        raise ConfigError("is_decoder = True: perfmodel reads this model_type as an encoder only")
    if sparse_prediction:
        raise ConfigError(
            "sparse_prediction = True: perfmodel predicts every token; remove the key"
        )
    labels = {"num_labels": len(id2label or ()) or 2}
    pooled = {"head": "labels", "pooler": True}
    tokens = {"head": "token_labels", "head_transform": transforms_tokens}
    replaced = tokens | {"head_transform": True, "num_labels": 1}
    heads: dict[str, Keys] = {
        **{ending: {} for ending in ("ForMaskedLM", "ForCausalLM", "LMHeadModel")},
        "ForPreTraining": replaced if discriminates else {"pooler": True},
        "ForSequenceClassification": pooled | labels,
        "ForNextSentencePrediction": pooled,
        "ForMultipleChoice": pooled | {"num_labels": 1},
        "ForTokenClassification": tokens | labels,
        "ForQuestionAnswering": tokens,
        "Model": {"head": "none", "pooler": add_pooling_layer},
    }
    return _of_class(architectures, heads, keys)


@rule
def global_layer_first(keys: Keys, global_attn_every_n_layers: Depth = 3) -> Keys:
    sliding = ["sliding_attention"] * (global_attn_every_n_layers - 1)
    return {"layer_types": ["full_attention", *sliding]} | keys


@rule
def decoder_of_class(keys: Keys, architectures: tuple[str, ...] = ()) -> Keys:
    if architectures and architectures[0].endswith("EncoderModel"):
        return keys | {"decoder_layers": 0}
    heads: dict[str, Keys] = {"ForConditionalGeneration": {}, "LMHeadModel": {}}
    return _of_class(architectures, heads | {"Model": {"head": "none"}}, keys)


@rule
def gated_by_name(keys: Keys, feed_forward_proj: str = "relu") -> Keys:
    """T5 takes gated-gelu to mean gelu_new."""
    formula = feed_forward_proj.endswith(("gated-gelu", "gelu_new"))
    variant = "gelu_formula" if formula else "fused"
    return {
        "gated_mlp": feed_forward_proj.startswith("gated-"),
        "activation_variant": variant,
    } | keys


@rule
def one_word_table(keys: Keys, tie_word_embeddings: bool = True) -> Keys:
    if not tie_word_embeddings:
        raise ConfigError(
            "tie_word_embeddings = False gives each side a word table of its own in this "
            "model_type, which perfmodel does not model"
        )
    return keys
