"""Checkpoints' names for matrices, and the lists of names and patterns that pick some out."""

import fnmatch
import re
from collections.abc import Iterable, Sequence

from perfmodel.errors import ConfigError
from perfmodel.models.parts import Linear
from perfmodel.models.structure import Block, Layer

# Ours: theirs, where that is not ours with _proj after it. A fused matrix goes by its first.
_MATRICES = {
    "qkv": ("q_proj", "qkv_proj", "qkv", "query_key_value", "c_attn"),
    "o": ("o_proj", "out_proj", "proj", "dense"),
    "up": ("up_proj", "gate_up_proj", "w3", "fc1"),
    "down": ("down_proj", "w2", "fc2"),
    "in": ("in_proj", "in_proj_qkvz", "in_proj_qkv", "q_proj"),
    "q_down": ("q_a_proj",),
    "q_up": ("q_b_proj",),
    "kv_down": ("kv_a_proj_with_mqa",),
    "kv_up": ("kv_b_proj",),
    "latent_down": ("fc1_latent_proj",),
    "latent_up": ("fc2_latent_proj",),
}
_FEEDING = ("mlp", "feed_forward", "block_sparse_moe", "mixer")
_TOWERS = {
    "vision": ("visual", "vision_tower", "vision_model"),
    "projector": ("visual.merger", "multi_modal_projector", "mm_projector", "embed_vision"),
    "audio": ("audio_tower",),
}
# Prefixes differ between families, and between releases of transformers.
_PREFIX = re.compile(r"^(model\.|language_model\.|backbone\.|transformer\.)+")
_IN_TOWER = re.compile(rf"^({'|'.join(x for names in _TOWERS.values() for x in names)})\..*")


def module_names(block: Block, layer: Layer, part: Linear, index: int) -> list[str]:
    """What the families call a matrix of the layer at `index`."""
    matrices = _MATRICES.get(part.name, (f"{part.name}_proj",))
    if block.is_tower:
        return [f"{tower}.blocks.0.{matrices[0]}" for tower in _TOWERS.get(block.name, ())]
    if layer.kind == "attention":
        modules = ["mixer", *(("self_attn", "attn") if layer.scores else ("linear_attn", "mamba"))]
    elif layer.joined:
        modules = [f"{x}.shared_expert{s}" for x in _FEEDING for s in ("", "s")] + ["shared_mlp"]
    elif layer.kind == "experts" and part in layer.core:
        modules = [f"{x}.experts{first}" for x in _FEEDING for first in ("", ".0")]
    else:
        modules = list(_FEEDING)
    return [f"layers.{index}.{module}.{matrix}" for module in modules for matrix in matrices]


class Modules:
    """Names match whole dotted words; `*` stands for anything, and `re:` starts a pattern."""

    def __init__(self, entries: Iterable[str]) -> None:
        self.names: set[str] = set()
        patterns = []
        for entry in entries:
            bare = _PREFIX.sub("", entry)
            if entry.startswith("re:"):
                patterns.append(entry[3:])
            elif "*" in entry:
                patterns += [fnmatch.translate(f"*{bare}{rest}") for rest in ("", ".*")]
            else:  # a tower is spared or not as a whole
                self.names.add(_IN_TOWER.sub(r"\1", bare) if ".merger" not in bare else "merger")
        try:
            self.patterns = [re.compile(each) for each in patterns]
        except re.error as error:
            raise ConfigError(f"quantization_config: bad pattern {error.pattern!r}") from None

    def has(self, names: Sequence[str]) -> bool:
        return any(map(self._has, names)) if self.names or self.patterns else False

    def _has(self, name: str) -> bool:
        words = name.split(".")
        spans = (words[start:stop] for stop in range(len(words) + 1) for start in range(stop))
        if self.names and not self.names.isdisjoint(map(".".join, spans)):
            return True
        spelled = name, f"model.{name}", f"language_model.model.{name}", f"backbone.{name}"
        return any(pattern.match(each) for pattern in self.patterns for each in spelled)
