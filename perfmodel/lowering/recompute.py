"""Activation recomputation: what each policy repeats in backward, and what it therefore drops."""

from dataclasses import dataclass, replace

from perfmodel.arrays import Num, scale, some
from perfmodel.models.parts import Indexer, Linear, Part, Pointwise, Scan, Scores, ShortConv
from perfmodel.models.structure import Layer

# What a layer saves when nothing is recomputed. `norm output` is also that of an activation.
SAVED = (
    *("pointwise", "norm output", "qkv", "latent qkv", "scores", "attention output"),
    *("exchanged", "routing", "cast weights", "logits"),
)


@dataclass(frozen=True)
class Recompute:
    """Shares of the forward pass that run again."""

    matmuls: float = 0.0
    attention: float = 0.0
    elementwise: float = 0.0
    up_projections: float = 0.0  # MLA's, which are cheap for what they write
    enter: float = 0.0  # the collectives before the core
    leave: float = 0.0  # and after it
    layers: Num = 1.0  # the share of the layers to which the policy applies
    drops: tuple[str, ...] = ()
    saves: tuple[tuple[str, float], ...] = ()  # tensors kept only in order to recompute
    scans: float = 0.0  # with their convolutions, and indexers: none of them keeps scores to drop

    @property
    def repeats(self) -> bool:
        return bool(self.drops)

    def of(self, part: Part, layer: Layer) -> float:
        """Return the share of a part of a layer's core that runs again."""
        if isinstance(part, Pointwise):
            return self.elementwise
        if isinstance(part, Scores):
            return self.attention
        if isinstance(part, (Scan, ShortConv, Indexer)):
            return self.scans
        latent = layer.scores is not None and layer.scores.is_latent
        if latent and isinstance(part, Linear) and part.split == "column":
            return max(self.matmuls, self.up_projections)
        return self.matmuls

    def keeps(self, tag: str) -> Num:
        """Return the share of a tensor that stays in memory from forward to backward."""
        if tag in SAVED:
            return 1 - self.layers if tag in self.drops else 1.0
        return scale(self.layers, dict(self.saves).get(tag, 0.0))

    def restores(self, tag: str) -> bool:
        return tag in self.drops


def _everything(layers: float, saves: str) -> Recompute:
    return Recompute(1, 1, 1, 1, 1, 1, layers, SAVED, ((saves, 1.0),), scans=1)


_POLICIES = {
    "none": Recompute(),
    "attention": Recompute(attention=1, drops=("scores",)),
    # Norms and activations are about two thirds of a layer's elementwise traffic.
    "modules": Recompute(elementwise=2 / 3, up_projections=1, drops=("norm output", "latent qkv")),
    "moe": _everything(1, "layer input"),
    # Keeps attention's output and every second matmul's; the last matmul need not run again.
    "per_op": Recompute(
        matmuls=0.45,
        elementwise=1,
        scans=1,
        enter=1,
        drops=tuple(tag for tag in SAVED if tag != "attention output"),
        saves=(("matmuls", 0.5), ("block input", 1.0)),
    ),
    "half": _everything(0.5, "block input"),
    "full": _everything(1, "block input"),
}


def recompute_for(policy: str, layer: Layer, share: Num = 1.0) -> Recompute:
    applies = policy != "moe" or layer.kind == "experts" or layer.joined
    redo = _POLICIES[policy if applies else "none"]
    return replace(redo, layers=scale(redo.layers, share)) if some(share != 1) else redo
