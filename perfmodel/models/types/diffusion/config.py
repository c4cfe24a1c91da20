"""The keys of a diffusion transformer, and the lengths that follow from them."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Literal

from perfmodel.arrays import Num, floor, maximum, where
from perfmodel.config import Config, Depth, Items, Word
from perfmodel.models.checks import Index, Size, Width
from perfmodel.models.structure import Sample


class DiffusionConfig(Config):
    """The transformer that denoises a latent image or video, without its VAE or text encoder."""

    num_layers: Depth
    num_attention_heads: Width
    attention_head_dim: Width
    in_channels: Width
    """Of the latent."""
    out_channels: Width | None = None
    """By default in_channels."""
    conditioning: Annotated[Literal["class", "joint", "cross"], Word] = "class"
    """A class label (DiT); a prompt whose tokens join the image's, with weights of their own
    (MMDiT); or a prompt that cross-attention reads, and one modulation for all layers (Wan)."""
    ffn_dim: Width | None = None
    """By default four times the width."""
    gated_mlp: bool = False
    attention_bias: bool = True
    """Of the queries, keys and values."""
    qk_norm: Annotated[Literal["none", "head", "full"], Word] = "none"
    rope: bool = False

    image_size: Width = 256
    """Pixels a side: the task's default."""
    frames: Width = 1
    """The task's default."""
    vae_scale: Width = 8
    """Pixels a side for each position of the latent."""
    vae_frames: Width | None = None
    """Frames for each latent frame after the first. Only a model of video has it."""
    patch_size: Width = 2
    """Latent positions a side in one token."""
    patch_frames: Width = 1
    packed: bool = False
    """in_channels counts a whole patch."""

    freq_dim: Width = 256
    """Of the timestep's sinusoids."""
    guidance_embeds: bool = False
    """The guidance scale is embedded as the timestep is."""
    pooled_projection_dim: Size = 0
    """Of a vector for the whole prompt, which is added to the timestep's."""
    num_classes: Size = 1000
    embedder_per_layer: bool = False
    """Each layer embeds the timestep and the class for itself, as diffusers' DiT does."""
    text_dim: Width = 4096
    """Of the text encoder's output."""
    text_tokens: Width = 512
    """The default of a task's input_tokens."""
    num_single_layers: Index = 0
    """Joint: further layers with one set of weights, and attention beside the MLP."""
    dual_attention_layers: Annotated[frozenset[Index], Items] = frozenset()
    """Joint: the layers that have a second attention, over the image alone, by index."""
    context_pre_only: bool = False
    """Joint: the last layer reads the prompt's tokens, but does not update them."""

    @property
    def hidden(self) -> int:
        return self.num_attention_heads * self.attention_head_dim

    @property
    def ffn(self) -> int:
        return self.ffn_dim or 4 * self.hidden

    @property
    def latent_tokens(self) -> Callable[[Sample], Num]:
        """Those of the image or the video, unless seq_len states them."""
        pixels, joined = self.vae_scale * self.patch_size, int(self.conditioning == "joint")
        return partial(_latent_tokens, pixels, self.vae_frames or 0, self.patch_frames, joined)

    @property
    def tokens(self) -> Callable[[Sample], Num]:
        latent = self.latent_tokens
        return partial(_with_prompt, latent) if self.conditioning == "joint" else latent


def _latent_tokens(
    pixels: int, vae_frames: int, patch_frames: int, joined: int, sample: Sample
) -> Num:
    tokens = maximum(floor(sample.image_size / pixels), 1) ** 2
    if vae_frames:
        frames = floor((sample.frames - 1) / vae_frames) + 1
        tokens = tokens * maximum(floor(frames / patch_frames), 1)
    stated = maximum(sample.seq_len - (sample.input_len if joined else 0), 1)
    return where(sample.seq_len > 0, stated, tokens)


def _with_prompt(latent_tokens: Callable[[Sample], Num], sample: Sample) -> Num:
    return latent_tokens(sample) + sample.input_len
