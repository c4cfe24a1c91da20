"""A model is a list of blocks; a block repeats a tuple of layers; a layer is made of parts."""

import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import reduce
from itertools import pairwise
from typing import Any, Literal, NamedTuple, TypeAlias, cast

import numpy as np

from perfmodel.arrays import Num, floor, minimum, some
from perfmodel.display import Displayed
from perfmodel.errors import ConfigError
from perfmodel.files import as_path, replacing
from perfmodel.lazy import cached_property
from perfmodel.models.parts import Lengths, Part, Scan, Scores, Stacked, Tables

LayerKind: TypeAlias = Literal[
    "attention", "mlp", "experts", "embedding", "tables", "convolution", "head"
]


@dataclass(frozen=True)
class Layer:
    """`core` is what tensor or expert parallelism spreads; `before` and `after` stay outside it.

    A core that starts with a column-parallel matrix needs the whole input on every rank, and one
    that ends with a row-parallel matrix leaves partial sums: that is where the collectives go.
    """

    kind: LayerKind
    inputs: Stacked[int]  # elements per token that enter the core
    outputs: Stacked[int]  # and that leave it
    core: tuple[Part, ...]
    before: tuple[Part, ...] = ()
    after: tuple[Part, ...] = ()
    experts: Stacked[int] = 1  # copies of the core
    top_k: Stacked[int] = 1  # of which each token uses this many
    joined: bool = False  # its output is summed with the next layer's: a shared expert
    shares_input: bool = False  # it reads the normalised tensor that the layer before it keeps
    opens: bool | None = None  # a transformer layer starts with it; by default if it is attention
    stream: Stacked[int] = 0  # the residual stream's width, where that is not `outputs`
    expert_groups: tuple[int, int] = (1, 1)  # a token's experts lie in so many, of so many

    @property
    def parts(self) -> tuple[Part, ...]:
        return (*self.before, *self.core, *self.after)

    @cached_property
    def scores(self) -> Scores | None:
        return next((part for part in self.core if isinstance(part, Scores)), None)

    @cached_property
    def scan(self) -> Scan | None:
        return next((part for part in self.core if isinstance(part, Scan)), None)

    @property
    def is_first(self) -> bool:
        return self.kind == "attention" if self.opens is None else self.opens

    @property
    def width(self) -> int:
        """Elements per token that the next layer gets."""
        return self.stream if some(self.stream) else self.outputs

    def count_params(self, copies: float) -> float:
        """Parameters, with the core counted `copies` times."""
        outside = sum(part.params for part in (*self.before, *self.after))
        return outside + copies * sum(part.params for part in self.core)


@dataclass(frozen=True)
class Sample:
    """The size of one input. A task's keys of the same names override the model's defaults.

    A model's default of 0 for a length means that it follows from the other keys.
    """

    seq_len: Num = 1
    image_size: Num = 224
    source: str = "speech"  # speech models: "speech" or "text" in
    target: str = "text"  # and out
    input_seconds: Num = 10.0
    input_len: Num = 64
    output_seconds: Num = 10.0
    output_len: Num = 64
    images_per_sample: int = 0
    frames: Num = 1  # of a video
    denoising_steps: Num = 1
    guidance_passes: Num = 1  # in each denoising step


Length: TypeAlias = Callable[[Sample], Num]


def sequence(sample: Sample) -> Num:
    return sample.seq_len


def single(sample: Sample) -> Num:
    return 1


@dataclass(frozen=True, eq=False)
class Block:
    """Layers that repeat."""

    name: str  # the module it belongs to; results time modules, and fine-tuning freezes them
    layers: tuple[Layer, ...]
    repeat: Stacked[int] = 1
    group: str = "transformer"  # whose strategy places it: emb, mlp, or else the transformer's
    depth: int = 0  # transformer layers in one repeat: what a pipeline splits
    tokens: Length = sequence  # positions per sample; zero where the task does not use the block
    source_tokens: Length | None = None  # the positions that cross-attention reads
    waits_for: tuple[str, ...] = ()  # side branches, by name, needed besides the block before
    training_only: bool = False  # multi-token prediction: not part of the deployed model
    phase: Literal["prefill", "decode", "both"] | None = None  # see `runs_in`
    sequences: Length = single  # in one sample, each `tokens` long: a tower's images
    inference_passes: Length = single  # a diffusion model runs once for each step
    modality: Literal["text", "vision", "audio"] = "text"
    backward_ratio: float | None = None  # backward's FLOPs over forward's, where they were counted

    @property
    def repeats(self) -> bool:
        return some(self.repeat > 1)

    @property
    def is_tower(self) -> bool:
        """It only feeds a language model: it stays on the first stage, and sets no layout rule."""
        return self.modality != "text" and self.group == "transformer" and not self.depth

    @cached_property
    def units(self) -> list[slice]:
        """Its transformer layers, or else its layers: what FSDP wraps."""
        count, starts = len(self.layers), [i for i, x in enumerate(self.layers) if x.is_first]
        if len(starts) != self.depth or starts[:1] != [0]:
            starts = list(range(0, count, max(count // (self.depth or count), 1)))
        return [slice(*ends) for ends in pairwise([*starts, count])]

    def runs_in(self, phase: str) -> bool:
        """Whether inference runs it on prompts, or on generated tokens. By default a block runs in
        both if it works on the text's sequence; an image's or a sound's runs in prefill."""
        if self.phase:
            return self.phase in (phase, "both")
        return phase == "prefill" or self.follows_text

    @cached_property
    def follows_text(self) -> bool:
        return self.follows(Sample())

    def follows(self, sample: Sample) -> bool:
        """Whether its length changes with that of a sample."""
        short, long = (self.tokens(replace(sample, seq_len=length)) for length in (1, 2**20))
        return some(short != long)

    @cached_property
    def follows_output(self) -> bool:
        """It generates a sequence that no prompt starts: a decoder after an encoder."""
        short, long = (self.tokens(Sample(output_len=length)) for length in (1, 2**20))
        return self.phase == "decode" and some(short != long)

    @cached_property
    def cross_attends(self) -> bool:
        return any(layer.scores and layer.scores.cross for layer in self.layers)

    @property
    def is_head(self) -> bool:
        return self.layers[-1].kind == "head"

    @cached_property
    def tied_params(self) -> int:
        """The embedding's weights that it shares, and holds a copy of on a later stage."""
        parts = (part for layer in self.layers for part in layer.core)
        return 0 if self.training_only else sum(part.tied_params for part in parts)

    def lengths(self, sample: Sample, masked: bool = True) -> Lengths:
        tokens = self.tokens(sample)
        return Lengths(tokens, self.source_tokens(sample) if self.source_tokens else tokens, masked)


class Stored(NamedTuple):
    """How a quantised checkpoint holds a matrix."""

    dtype: str
    weight_bytes: float  # with its share of the scales and zero points
    weight_only: bool  # its inputs stay in 16 bits


class Checkpoint(NamedTuple):
    method: str
    formats: Mapping[str, Stored]  # by layer kind; none if the method is not known
    kv_dtype: str | None = None
    scale_block: tuple[int, int] | None = None  # the outputs and inputs that share an fp8 scale
    inference_only: bool = False  # training starts from 16-bit weights, even under LoRA

    @property
    def headline(self) -> Stored:
        """The format of most of its weights."""
        for kind in ("experts", "mlp", *self.formats):
            if kind in self.formats:
                return self.formats[kind]
        raise ConfigError(
            f"quantization_config: the formats of '{self.method}' are not known; state the task's "
            "weights, or its precision"
        )


class Capture(NamedTuple):
    """What is known of a model that was captured from PyTorch, besides its blocks."""

    inputs: str
    causal: bool
    checkpoints: bool
    warnings: tuple[str, ...]


class AsLoaded(NamedTuple):
    """What tells whether a script has edited a model since it was loaded."""

    built: "Model"
    name: str
    config_text: str


@dataclass(frozen=True, eq=False)
class Model(Displayed):
    """What a model type's function returns."""

    blocks: tuple[Block, ...]
    sample: Mapping[str, Any] = field(default_factory=dict)  # the Sample keys it reads: defaults
    max_positions: int | None = None
    precision: str | None = None  # where the model's file states them
    embedding_dtype: str | None = None
    # `load_model` fills in the rest, but for `generates`.
    name: str = ""
    type: str = ""
    config: Mapping[str, Any] = field(default_factory=dict)  # the keys as given
    madmax_format: bool = False
    generates: bool = True  # false for an encoder or a classifier: it has no next token
    checkpoint: Checkpoint | None = None  # if its config has a quantization_config
    capture: Capture | None = None
    batch_axes: int = 0  # in a stack of models, the dimensions of its sizes
    as_loaded: AsLoaded | None = field(default=None, repr=False)

    @property
    def is_edited(self) -> bool:
        """Whether it has been changed since it was loaded, so that its `config` is another's."""
        own = (x.name for x in fields(self) if x.name not in ("name", "config", "as_loaded"))
        before = self.as_loaded.built if self.as_loaded else self
        return any(getattr(self, name) != getattr(before, name) for name in own)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write its config as JSON, which `load_model` and the command line read."""
        target = as_path(path, "a model is saved to a path")
        if not self.config or self.is_edited or target.suffix.lower() != ".json":
            raise ConfigError(f"{target}: only a model as it was loaded is saved, and as .json")
        with replacing(target) as draft:
            draft.write_text(json.dumps(dict(self.config), default=str) + "\n", encoding="utf-8")

    @cached_property
    def deployed(self) -> tuple[Block, ...]:
        return tuple(block for block in self.blocks if not block.training_only)

    @cached_property
    def layers(self) -> tuple[Layer, ...]:
        """Each distinct layer once."""
        return tuple(dict.fromkeys(layer for block in self.blocks for layer in block.layers))

    @cached_property
    def main_layers(self) -> tuple[Layer, ...]:
        """Those outside its towers."""
        return tuple(dict.fromkeys(x for b in self.blocks if not b.is_tower for x in b.layers))

    @cached_property
    def has_tables(self) -> bool:
        return any(isinstance(part, Tables) for layer in self.layers for part in layer.core)

    @cached_property
    def experts(self) -> int:
        """Those of its smallest expert layer; 0 without any."""
        counts: list[Num] = [layer.experts for layer in self.layers if layer.kind == "experts"]
        return cast(int, reduce(minimum, counts or [0]))

    @property
    def has_experts(self) -> bool:
        return some(self.experts)

    @property
    def is_language_model(self) -> bool:
        return "seq_len" in self.sample and not (self.has_tables or self.denoises)

    @property
    def is_llm(self) -> bool:
        """A language model of the kind that Megatron's and torchtitan's recipes train."""
        if self.capture:
            return self.is_language_model and self.capture.causal
        return self.is_language_model and self.type not in ("Encoder", "EncoderDecoder")

    @property
    def denoises(self) -> bool:
        return "denoising_steps" in self.sample

    @cached_property
    def is_encoder_decoder(self) -> bool:
        return self.is_language_model and any(block.follows_output for block in self.blocks)

    def joined_tokens(self, sample: Sample) -> Num:
        """The positions of a diffusion model's sequence that its prompt fills."""
        joint = any(x.source_tokens and not x.cross_attends for x in self.blocks)
        return sample.input_len if self.denoises and joint else 0

    @cached_property
    def params(self) -> int:
        return self._count(lambda layer: layer.experts)

    @cached_property
    def active_params(self) -> int:
        """Those that one token uses: routed experts count top-k times."""
        return self._count(lambda layer: layer.top_k)

    def params_of(self, modality: str) -> int:
        return self._count(lambda layer: layer.experts, modality)

    def _count(self, copies: Callable[[Layer], int], modality: str | None = None) -> int:
        count = sum(
            block.repeat * sum(layer.count_params(copies(layer)) for layer in block.layers)
            for block in self.deployed
            if modality in (None, block.modality)
        )
        return floor(count + 0.5) if isinstance(count, np.ndarray) else round(count)

    def image_tokens(self, sample: Sample) -> Num:
        """The positions of a sequence that its images fill."""
        towers = [x for x in self.blocks if x.is_tower and x.modality == "vision"]
        return towers[-1].tokens(sample) * sample.images_per_sample if towers else 0
