"""Names beside points, placed greedily: each takes the nearest spot that is clear of the others."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from perfmodel.arrays import Array
from perfmodel.report import style

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.path import Path
    from matplotlib.transforms import Bbox

_SIDES = ((1, 1), (-1, 1), (1, -1), (-1, -1), (1, 0), (-1, 0), (0, 1), (0, -1))
_REACHES_PT = (6, 10, 15, 21, 30, 40, 52)  # from a point to its name
_BREAK_PT = 12  # a name is broken at a comma to come this much nearer


class Name(NamedTuple):
    text: str
    at: tuple[float, float]
    colour: str = style.INK
    weight: float = 0.0  # the heaviest are placed first


class _Spot(NamedTuple):
    name: Name
    side: Array
    reach_pt: float
    box: "Bbox"  # in pixels, as is the line from the point to it
    leader: "Path"


def name_points(ax: "Axes", names: Iterable[Name], points: Array | None = None) -> None:
    """Write each distinct name once, clear of the plot's lines, of `points`, and of other names and
    their leaders. Call it last: it lays the axes out. A name with no such spot is left out."""
    ax.figure.figure.draw_without_rendering()
    key, pt = ax.get_legend(), ax.figure.dpi / 72
    boxes, leaders = [key.get_window_extent()] if key else [], list["Path"]()
    lines = [line.get_transform().transform_path(line.get_path()) for line in ax.lines]
    dots = [ax.transData.transform(np.empty((0, 2)) if points is None else points)]
    marked, written = np.vstack([*dots, *(line.vertices for line in lines)]), set()

    def is_clear(spot: _Spot) -> bool:
        return not (
            spot.box.count_overlaps(boxes)
            or spot.box.padded(2 * pt).count_contains(marked)
            or any(x.intersects_bbox(spot.box, filled=False) for x in (*lines, *leaders))
            or any(spot.leader.intersects_bbox(box, filled=False) for box in boxes)
            or any(spot.leader.intersects_path(other, filled=False) for other in leaders)
        )

    for name in sorted(names, key=lambda each: -each.weight):
        if name.text in written:
            continue
        forms = dict.fromkeys((name, name._replace(text=name.text.replace(", ", ",\n"))))
        spots = (spot for form in forms for spot in _spots(ax, form))
        if spot := next(filter(is_clear, sorted(spots, key=_cost_pt)), None):
            _write(ax, spot.name, tuple(spot.side * spot.reach_pt), **_placing(spot.side))
            boxes.append(spot.box.padded(pt))
            leaders.append(spot.leader)
            written.add(name.text)


def _cost_pt(spot: _Spot) -> float:
    return spot.reach_pt + _BREAK_PT * spot.name.text.count("\n")


def _write(ax: "Axes", name: Name, offset_pt: tuple[float, float], **how: Any) -> None:
    how |= {"color": name.colour, "fontsize": style.TINY_PT, "in_layout": False}
    style.annotate(ax, name.text, name.at, offset_pt, annotation_clip=False, **how)
    ax.texts[-1].set_text("\n".join(map(style.plain, name.text.splitlines())))


def _spots(ax: "Axes", name: Name) -> Iterator[_Spot]:
    """Yield the spots inside the axes."""
    from matplotlib.path import Path
    from matplotlib.transforms import Bbox

    _write(ax, name, (0, 0))
    size = 1.1 * np.array(ax.texts[-1].get_window_extent().size)  # wider at some dpi
    ax.texts[-1].remove()
    frame, point = ax.get_window_extent(), ax.transData.transform(name.at)
    for reach_pt, side in ((r, np.array(s)) for r in _REACHES_PT for s in _SIDES):
        end = point + side * reach_pt * ax.figure.dpi / 72
        corner = end + (side - 1) * size / 2
        box = Bbox([corner, corner + size])
        if frame.contains(*box.p0) and frame.contains(*box.p1):
            yield _Spot(name, side, reach_pt, box, Path([point, end]))


def _placing(side: Array) -> dict[str, Any]:
    """Return the keywords of a name on one side of its point."""
    line = {"arrowstyle": "-", "lw": 0.4, "color": "#555555", "shrinkA": 0, "shrinkB": 1.5}
    return {
        "ha": ("right", "center", "left")[side[0] + 1],
        "va": ("top", "center", "bottom")[side[1] + 1],
        "bbox": {"fc": "white", "alpha": 0.7, "lw": 0, "pad": 0.3},
        "arrowprops": {**line, "relpos": tuple((1 - side) / 2)},
    }
