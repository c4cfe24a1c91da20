"""Checkpoints' names for matrices, and the lists of names and patterns that pick some out."""

import fnmatch
import re
from collections.abc import Callable, Iterable
from itertools import chain
from typing import NamedTuple

from perfmodel.errors import ConfigError
from perfmodel.models.parts import Linear
from perfmodel.models.structure import Block, Layer

# Ours: theirs, where that is not ours with _proj after it.
_MATRICES = {
    "qkv": ("qkv_proj", "qkv", "query_key_value", "c_attn"),
    "o": ("o_proj", "out_proj", "proj", "dense"),
    "gate": ("gate_proj", "w1"),
    "up": ("up_proj", "w3", "fc1"),
    "down": ("down_proj", "w2", "fc2"),
    "in": ("in_proj", "in_proj_qkvz", "in_proj_qkv", "q_proj"),
    "q_down": ("q_a_proj",),
    "q_up": ("q_b_proj",),
    "kv_down": ("kv_a_proj_with_mqa",),
    "kv_up": ("kv_b_proj",),
    "latent_down": ("fc1_latent_proj",),
    "latent_up": ("fc2_latent_proj",),
}
_FUSED = {"qkv": _MATRICES["qkv"], "up": ("gate_up_proj",)}  # names of all the pieces at once
_FEEDING = ("mlp", "feed_forward", "block_sparse_moe", "mixer")
_TOWERS = {
    "vision": ("visual", "vision_tower", "vision_model"),
    "projector": ("visual.merger", "multi_modal_projector", "mm_projector", "embed_vision"),
    "audio": ("audio_tower",),
}
# Prefixes differ between families, and between releases of transformers.
_PREFIX = re.compile(r"^(model\.|language_model\.|backbone\.|transformer\.)+")
_IN_TOWER = re.compile(rf"^({'|'.join(x for names in _TOWERS.values() for x in names)})\..*")
# The kinds of layer whose matrices are in a PyTorch module, by the end of its class's name.
_EVERY_KIND = ("attention", "mlp", "experts")
_CLASSES = {
    r"Linear\w*|Conv1D": _EVERY_KIND,
    r"Attention\d?|Attn|Mixer|DeltaNet": ("attention",),
    r"Moe\w*|MoE\w*|Experts?": ("experts",),
    r"MLP|FeedForward": ("mlp", "experts"),
    r"Layer|Block": _EVERY_KIND,
}
_CLASS_NAME = re.compile(r"[A-Z]\w*")
# How closely an entry picks a matrix out. compressed-tensors prefers them in this order.
_BY_NAME, _BY_PATTERN, _BY_CLASS = 3, 2, 1


class Matrix(NamedTuple):
    """One matrix as a checkpoint holds it. Ours may fuse several, such as q, k and v."""

    names: list[str]  # what the families call it
    fused_names: list[str]  # in the families that store it fused with the others
    piece_names: list[str]  # of all those pieces
    kind: str  # of its layer
    share: float  # of the fused matrix's weights

    def is_picked(self, picks: Callable[[str], bool]) -> bool:
        """A pattern for v_proj matches qkv_proj too, but it does not mean q and k."""
        if any(map(picks, self.names)):
            return True
        return any(map(picks, self.fused_names)) and not any(map(picks, self.piece_names))


def matrices(block: Block, layer: Layer, part: Linear, index: int) -> list[Matrix]:
    """Return the checkpoint's matrices that make up a part of the layer at `index`."""
    if block.is_tower:
        modules = [f"{tower}.blocks.0" for tower in _TOWERS.get(block.name, ())]
    else:
        modules = [f"layers.{index}.{module}" for module in _modules(layer, part)]
    pieces = [(name, size) for name, size in part.fuses if size] or [(part.name, 1)]
    outputs = sum(size for _, size in pieces)

    def spelled(ends: Iterable[str]) -> list[str]:
        return [f"{module}.{end}" for end in ends for module in modules]

    names = {piece: spelled(_MATRICES.get(piece, (f"{piece}_proj",))) for piece, _ in pieces}
    shared = spelled(_FUSED.get(part.name, ())), [*chain(*names.values())], layer.kind
    return [Matrix(names[piece], *shared, size / outputs) for piece, size in pieces]


def _modules(layer: Layer, part: Linear) -> list[str]:
    if layer.kind == "attention":
        return ["mixer", *(("self_attn", "attn") if layer.scores else ("linear_attn", "mamba"))]
    if layer.joined:
        return [f"{x}.shared_expert{s}" for x in _FEEDING for s in ("", "s")] + ["shared_mlp"]
    if layer.kind == "experts" and part in layer.core:
        return [f"{x}.experts{first}" for x in _FEEDING for first in ("", ".0")]
    return list(_FEEDING)


def _class_kinds(name: str) -> tuple[str, ...]:
    """Return the kinds of layer that a class such as LlamaMLP covers; none if it is not known."""
    known = (kinds for end, kinds in _CLASSES.items() if re.search(f"(?:{end})$", name))
    return next(known, ())


class Modules:
    """A list of modules. Names match whole dotted words, `*` stands for anything, `re:` starts a
    pattern, and a capital starts the name of a class."""

    def __init__(self, entries: Iterable[str]) -> None:
        self.names: set[str] = set()
        self.kinds: set[str] = set()
        patterns = []
        for entry in entries:
            bare = _PREFIX.sub("", entry)
            if entry.startswith("re:"):
                patterns.append(entry[3:])
            elif "*" in entry:
                patterns += [fnmatch.translate(f"*{bare}{rest}") for rest in ("", ".*")]
            elif _CLASS_NAME.fullmatch(entry):
                self.kinds.update(_class_kinds(entry))
            else:  # a tower is spared or not as a whole
                self.names.add(_IN_TOWER.sub(r"\1", bare) if ".merger" not in bare else "merger")
        try:
            self.patterns = [re.compile(pattern) for pattern in patterns]
        except re.error as error:
            raise ConfigError(f"quantization_config: bad pattern {error.pattern!r}") from None

    @property
    def reads_index(self) -> bool:
        """Whether it may tell a layer from the next."""
        return bool(self.patterns) or any(map(str.isdigit, "".join(self.names)))

    def match(self, matrix: Matrix) -> int:
        """Return how closely the list picks a matrix out, or 0 if it does not."""
        if self.names and matrix.is_picked(self._names):
            return _BY_NAME
        if self.patterns and matrix.is_picked(self._matches):
            return _BY_PATTERN
        return _BY_CLASS if matrix.kind in self.kinds else 0

    def _names(self, name: str) -> bool:
        words = name.split(".")
        spans = (words[start:stop] for stop in range(len(words) + 1) for start in range(stop))
        return not self.names.isdisjoint(map(".".join, spans))

    def _matches(self, name: str) -> bool:
        spellings = name, f"model.{name}", f"language_model.model.{name}", f"backbone.{name}"
        return any(pattern.match(text) for pattern in self.patterns for text in spellings)
