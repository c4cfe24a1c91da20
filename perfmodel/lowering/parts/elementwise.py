"""Work that is bound by memory traffic: see data/elementwise.toml."""

from functools import cache

from perfmodel.files import read_data
from perfmodel.lowering.part import Context, HbmTraffic, LoweredPart, lower
from perfmodel.models.parts import Pairwise, Pointwise

_IN_FP32 = ("loss", "rms_norm")


@cache
def hbm_traffic(table: str, kind: str) -> HbmTraffic:
    tables = read_data("elementwise.toml")
    return HbmTraffic(*(tables["fused"] | tables[table])[kind])


@lower.register
def _pointwise(part: Pointwise, context: Context) -> LoweredPart:
    options = context.options
    if part.kind == "dropout" and not (options.loss and options.conventions.kernels.dropout):
        return LoweredPart()
    row = (
        ("loss", options.loss or "sampling") if part.kind == "loss" else (options.fusion, part.kind)
    )
    traffic = hbm_traffic(*row)
    # The loss and RMS norms work in fp32 whatever comes in.
    width = 4.0 if options.widened and part.kind not in _IN_FP32 else options.activation_bytes
    size = context.tokens * context.share * (part.width * width)
    lowered = LoweredPart(traffic=traffic, unit_bytes=size, params=part.params)
    lowered.stored_bytes = part.params * options.activation_bytes
    if traffic.saved and (context.gradients.backward or part.kind == "loss"):
        tag = "logits" if part.kind == "loss" else "pointwise"
        lowered.saved[tag] = size * traffic.saved
    return lowered


@lower.register
def _pairwise(part: Pairwise, context: Context) -> LoweredPart:
    """Products this small are bound by reading the vectors, so they count as a memory pass."""
    vectors, products = part.features * part.width, part.features**2
    traffic = HbmTraffic(vectors + products, 2 * vectors + products, vectors, 2)
    size = context.tokens * context.options.activation_bytes
    return LoweredPart(traffic=traffic, unit_bytes=size, saved={"pointwise": size * traffic.saved})
