"""What a page is made of, in the order that it shows them."""

import base64
import io
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from perfmodel.report.formatting import amount, dollars, duration, gib, number
from perfmodel.report.summary import Grid

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_PX_PER_IN = 135  # at which a figure's 7-point text is 13 pixels high


class Tile(NamedTuple):
    """One of the figures that decide."""

    label: str
    value: str
    note: str = ""
    tone: str = ""  # good, warn or bad


class Picture(NamedTuple):
    caption: str
    svg_base64: str
    width_px: int


class Block(NamedTuple):
    """A heading with some sentences, and code to copy."""

    title: str
    lines: Sequence[str] = ()
    code: str = ""


@dataclass(frozen=True, kw_only=True)
class Page:
    kind: str  # what was asked
    title: str
    provenance: Mapping[str, Any]
    answer: Sequence[str] = ()
    tiles: Sequence[Tile] = ()
    jobs: Sequence[Block] = ()  # the parts of an answer that has several
    tables: Mapping[str, Grid] = field(default_factory=dict)  # that belong to the answer
    assumptions: Sequence[str] = ()
    warnings: Sequence[str] = ()
    rows: Mapping[str, Any] | None = None  # for explorer.js
    pictures: Sequence[Picture] = ()
    launch: Sequence[Block] = ()
    facts: Mapping[str, str] = field(default_factory=dict)
    details: Sequence[Grid] = ()


def _milliseconds(time_ms: float) -> str:
    return duration(time_ms / 1e3, 3)


# For each figure: its label, how to write it, and the figures that take its place.
_TILES: dict[str, tuple[str, Callable[[float], str], tuple[str, ...]]] = {
    "gpus": ("GPUs", "{:,.0f}".format, ()),
    "latency_ms": ("Latency", _milliseconds, ()),
    "ttft_ms": ("First token", _milliseconds, ()),
    "tpot_ms": ("Each token", _milliseconds, ()),
    "step_time_s": ("Step", partial(duration, digits=3), ("ttft_ms", "latency_ms")),
    "output_tokens_per_s": ("Output tokens/s", amount, ()),
    "tokens_per_s": ("Tokens/s", amount, ("output_tokens_per_s",)),
    "samples_per_s": ("Samples/s", amount, ("tokens_per_s",)),
    "peak_memory_bytes": ("Memory a GPU", gib, ()),
    "mfu": ("MFU", "{:.1%}".format, ("ttft_ms", "latency_ms")),
    "days": ("Days", partial(number, digits=3), ()),
    "dollars": ("Cost of the run", dollars, ()),
    "dollars_per_million_tokens": ("A million tokens", dollars, ()),
    "dollars_per_step": ("Cost a step", dollars, ("dollars", "ttft_ms", "latency_ms")),
}
_TONES = {"fits": "good", "marginal": "warn", "does not fit": "bad"}


def tiles(cells: Mapping[str, Any]) -> list[Tile]:
    """Return the deciding figures of a result's fields or a table's row, each with its range."""
    known = {name: x for name, x in cells.items() if isinstance(x, int | float) and x > 0}
    found = []
    for name, (label, write, betters) in _TILES.items():
        if name not in known or known.keys() & betters:
            continue
        ends = [known.get(f"{name}_{end}") for end in ("low", "high")]
        note, tone = " to ".join(write(x) for x in ends if x) * all(ends), ""
        if name == "peak_memory_bytes" and "capacity_bytes" in known:
            verdict = cells.get("verdict") or ("fits" if cells.get("fits") else "does not fit")
            note = f"{note}\n{verdict}: it has {gib(known['capacity_bytes'])}".strip()
            tone = _TONES[verdict]
        found.append(Tile(label, write(known[name]), note, tone))
    return found


def picture(caption: str, ax: "Axes") -> Picture:
    """Return a figure as SVG, and close it. As an image, none of its text can be markup."""
    from matplotlib import pyplot, rc_context

    figure, file = ax.figure.figure, io.BytesIO()
    try:
        with rc_context({"svg.hashsalt": "perfmodel", "svg.fonttype": "path"}):
            figure.savefig(
                file, format="svg", dpi=200, bbox_inches="tight", metadata={"Date": None}
            )
    finally:
        pyplot.close(figure)
    width_px = round(_PX_PER_IN * figure.get_figwidth())
    return Picture(caption, base64.b64encode(file.getvalue()).decode(), width_px)
