"""A sweep with the best layout at each point. Points with the same candidates share one search."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from perfmodel.constants import Constants
from perfmodel.errors import ConfigError
from perfmodel.explore.batch import Rows, blocks
from perfmodel.explore.search.found import candidates, find
from perfmodel.explore.search.points import Points
from perfmodel.explore.search.ranking import Goal
from perfmodel.explore.search.run import best_row
from perfmodel.explore.sweep.factors import FACTORS
from perfmodel.explore.sweep.space import Space, SweepAxis, SweptKey
from perfmodel.explore.sweep.vectorize import Dimension, PointGrid, grids
from perfmodel.tasks.case import Costs
from perfmodel.tasks.rl.config import RLTask

_MOST_POINTS = 64  # of one search
_MOST_CELLS = 2**21  # its points times the bases of a group, each of which holds a bound
_SHAPE_LAYOUTS = ("num_devices", "gpus_per_node", "gpu.scaleup_domain")


def best_chunks(space: Space) -> list[tuple[slice, ...]]:
    """Return the boxes of points that are searched together."""
    shared = [index for index, axis in enumerate(space.axes) if _is_shared(axis)]
    return list(space.boxes(space.sides(_MOST_POINTS, reversed(shared))))


def _is_shared(axis: SweepAxis) -> bool:
    return all(map(_leaves_layouts, axis.keys))


def _leaves_layouts(key: SweptKey) -> bool:
    """Return whether a key is a number that the candidates do not depend on."""
    of_system = key.kind == "system" and key.path not in _SHAPE_LAYOUTS
    return key.kind in FACTORS or (of_system and key.values.dtype != object and key.may_be_array)


def best_rows(space: Space, cost_model: Costs, constants: Constants, goal: Goal) -> Rows:
    """Return the rows of one of `best_chunks`."""
    table = Rows(len(space))
    for grid in grids(space, cost_model, constants, table):
        for row, values in _searched(grid, goal) if grid.rows.size else ():
            table.put(row, values)
    return table


def _searched(grid: PointGrid, goal: Goal) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Yield each point's row of the table, and its values."""
    first = next(_parts(grid, 1)).spread()
    if isinstance(first.task, RLTask):  # its plans are replayed one by one
        yield from ((part.rows, best_row(part.spread(), goal)) for part in _parts(grid, 1))
        return
    try:
        groups = candidates(first, goal)
    except ConfigError as error:
        yield grid.rows, {"reason": str(error)}
        return
    bases = max([1, *(group.size for group in groups)])
    most = max(min(_MOST_POINTS, _MOST_CELLS // bases), 1) if first.batchable else 1
    parts = list(_parts(grid, most))
    for part in parts:
        try:
            results = find(_points(part), goal, groups)
        except ConfigError as error:
            if part.rows.size == 1:
                yield part.rows, {"reason": str(error)}
            else:  # it may be true of only some points, or of some layouts
                parts.extend(_parts(part, 1))
        else:
            yield from zip(part.rows.flat, (x.best_row() for x in results), strict=True)


def _parts(grid: PointGrid, most: int) -> Iterator[PointGrid]:
    for block in blocks(grid.rows.shape, most):
        yield grid._replace(dimensions=list(map(Dimension.only, grid.dimensions, block)))


def _points(grid: PointGrid) -> Points:
    if grid.rows.size == 1:
        return Points.alone(grid.spread())
    of_candidates = Dimension({}, np.zeros(1, int))
    case = grid._replace(dimensions=[*grid.dimensions, of_candidates]).spread()
    return Points(case, next(_parts(grid, 1)).spread(), grid.rows.shape)
