"""What the files of vision and speech models imply, which a row of the table cannot say."""

from typing import Any

from perfmodel.config import Fraction, Whole
from perfmodel.errors import ConfigError
from perfmodel.models.checks import Width
from perfmodel.models.huggingface.language import Ratio
from perfmodel.models.huggingface.table import Keys, rule


@rule
def classes(
    keys: Keys,
    architectures: tuple[str, ...] = (),
    num_labels: Whole | None = None,
    id2label: dict[Any, Any] | None = None,
    projection_dim: Width = 512,
) -> Keys:
    if any("WithProjection" in name for name in architectures):
        return {"num_classes": projection_dim} | keys
    classifies = any("Classification" in name for name in architectures)
    return {"num_classes": (num_labels or len(id2label or ()) or 2) * classifies} | keys


@rule
def vit(keys: Keys) -> Keys:
    return {"pooler": "none" if keys["num_classes"] else "dense"} | keys


@rule
def dinov2(keys: Keys, hidden: Width, mlp_ratio: Ratio = 4, use_swiglu_ffn: bool = False) -> Keys:
    width = int(mlp_ratio * hidden)
    if use_swiglu_ffn:  # two thirds, for the same size with three matrices
        width = (width * 2 // 3 + 7) // 8 * 8
    return {
        "ffn": width,
        "mlp": "swiglu" if use_swiglu_ffn else "gelu",
        "pooler": "mean" if keys["num_classes"] else "none",
    } | keys


@rule
def squares(keys: Keys) -> Keys:
    """A size may be given for both sides."""
    sides = {key: keys.get(key) for key in ("patch", "image_size", "merge")}
    pairs = {key: each for key, each in sides.items() if isinstance(each, list) and len(each) == 2}
    return keys | {key: first for key, (first, second) in pairs.items() if first == second}


@rule
def ffn_by_ratio(keys: Keys, hidden: Width, mlp_ratio: Ratio = 4) -> Keys:
    return {"ffn": int(mlp_ratio * hidden)} | keys


@rule
def deepstack(keys: Keys, deepstack_visual_indexes: tuple[Whole, ...] = ()) -> Keys:
    return {"projectors": 1 + len(deepstack_visual_indexes)} | keys


@rule
def position_grid(
    keys: Keys, init_pos_emb_height: Width = 64, init_pos_emb_width: Width = 64
) -> Keys:
    return {"position_rows": init_pos_emb_height * init_pos_emb_width} | keys


@rule
def position_axes(keys: Keys, position_embedding_size: Width = 10240) -> Keys:
    """A table for rows, and one for columns."""
    return {"position_rows": 2 * position_embedding_size} | keys


@rule
def llama4_adapter(
    keys: Keys,
    pixel_shuffle_ratio: Fraction = 0.5,
    projector_input_dim: Width = 4096,
    projector_output_dim: Width = 4096,
) -> Keys:
    widths = [projector_input_dim, projector_output_dim]
    return {"merge": round(1 / pixel_shuffle_ratio), "projector": widths} | keys


@rule
def merge_by_ratio(keys: Keys, downsample_ratio: Fraction = 0.5) -> Keys:
    return {"vision.merge": round(1 / downsample_ratio)} | keys


@rule
def merge_to_tokens(keys: Keys, mm_tokens_per_image: Width = 256) -> Keys:
    size, patch = keys.get("vision.image_size"), keys.get("vision.patch")
    if not (isinstance(size, int) and isinstance(patch, int) and patch > 0):
        return keys
    return {"vision.merge": max(int(size // patch / mm_tokens_per_image**0.5), 1)} | keys


@rule
def projected_image(keys: Keys, projection_dim: Width = 512) -> Keys:
    return keys | {"vision.num_classes": projection_dim, "projection_dim": projection_dim}


@rule
def whisper(keys: Keys, architectures: tuple[str, ...] = ()) -> Keys:
    for name in architectures:
        if name.endswith(("CausalLM", "Classification")):
            raise ConfigError(
                f"architectures = '{name}' is half of Whisper, and perfmodel models the whole; "
                "give the config of WhisperForConditionalGeneration"
            )
    return {k: v for k, v in keys.items() if not k.startswith("encoder_")}  # they are renamed


@rule
def adapter(keys: Keys, add_adapter: bool = True) -> Keys:
    return keys if add_adapter else keys | {"num_adapter_layers": 0}
