"""What the files of diffusers imply, which a row of the table cannot say."""

import reprlib

from perfmodel.errors import ConfigError
from perfmodel.models.checks import Width
from perfmodel.models.huggingface.table import Keys, rule

_QK_NORMS = {"rms_norm": "head", "layer_norm": "head", "rms_norm_across_heads": "full"}
_UNMODELLED = {
    **dict.fromkeys(("image_dim", "added_kv_proj_dim"), "attention to an image encoder"),
    **dict.fromkeys(("cross_attention_dim", "caption_channels"), "a prompt in this class"),
    **dict.fromkeys(
        ("only_cross_attention", "double_self_attention"), "other layers in this class"
    ),
    "num_vector_embeds": "discrete latents",
    "use_additional_t_cond": "further conditions",
}
_WIDE_LATENT = 48  # channels of the video VAE that halves each side once more


@rule
def denoiser(keys: Keys, qk_norm: str = "none") -> Keys:
    for key, what in _UNMODELLED.items():
        if keys.get(key):
            raise ConfigError(f"{key} = {reprlib.repr(keys[key])}: perfmodel does not model {what}")
    return keys | {"qk_norm": _QK_NORMS.get(qk_norm, qk_norm)}


@rule
def latent_size(keys: Keys, sample_size: Width, vae_scale: Width = 8) -> Keys:
    return {"image_size": sample_size * vae_scale} | keys


@rule
def video_latent(
    keys: Keys,
    patch_size: tuple[Width, Width, Width] = (1, 2, 2),
    out_channels: Width | None = None,
) -> Keys:
    frames, height, width = patch_size
    if height != width:
        raise ConfigError(f"patch_size = {list(patch_size)}: perfmodel models square patches only")
    scale = 16 if out_channels == _WIDE_LATENT else 8
    return {"vae_scale": scale, "patch_frames": frames} | keys | {"patch_size": width}
