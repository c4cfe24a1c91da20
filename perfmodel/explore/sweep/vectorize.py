"""Evaluate every point of a space, with each key that is a number on an axis of its own."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from perfmodel.arrays import Array, Num
from perfmodel.constants import Constants
from perfmodel.errors import ConfigError
from perfmodel.explore.batch import Rows, batch_rows, batching, blocks, broken
from perfmodel.explore.sweep.space import LOADERS, Space, SweptKey
from perfmodel.tasks.case import Case, Costs, load_case

LONG_AXIS = 12  # values from which NumPy's broadcasting costs less than the work that it shares


class Dimension(NamedTuple):
    """Keys that vary together, along one dimension of the engine's arrays."""

    values: Mapping[tuple[str, str], Array]  # by kind of config and path
    offsets: Array

    def only(self, chosen: slice) -> "Dimension":
        values = {key: each[chosen] for key, each in self.values.items()}
        return Dimension(values, self.offsets[chosen])

    @property
    def of_layout(self) -> bool:
        return any(kind == "task" or path == "num_devices" for kind, path in self.values)


class PointGrid(NamedTuple):
    """Points that share one list of operations."""

    case: Case
    offset: int
    dimensions: Sequence[Dimension]

    @property
    def rows(self) -> Array:
        return _rows(self.offset, self.dimensions)

    def spread(self) -> Case:
        """The case with arrays at its keys. A single point has plain numbers."""
        keys: dict[str, dict[str, Num]] = {"task": {}, "system": {}}
        for index, dimension in enumerate(self.dimensions):
            later = len(self.dimensions) - index - 1
            for (kind, path), values in dimension.values.items():
                array = values.astype(float).reshape(-1, *[1] * later)
                keys[kind][path] = array if len(values) > 1 else values.item()
        return self.case.having(**keys)


def _rows(offset: int, dimensions: Sequence[Dimension]) -> Array:
    return sum(np.ix_(*(each.offsets for each in dimensions)), np.array(offset))


def _dimension(axis: SweptKey) -> Dimension:
    return Dimension({(axis.kind, axis.path): axis.values}, axis.offsets)


def grids(
    space: Space, cost_model: Costs, constants: Constants, table: Rows, arrays: bool = True
) -> Iterator[PointGrid]:
    """The points whose configs load. The others get their reasons in `table`."""
    for variants in product(*(space.variants(kind, arrays) for kind in LOADERS)):
        offset = sum(variant.offset for variant in variants)
        dimensions = [_dimension(axis) for variant in variants for axis in variant.axes]
        if reason := next((variant.reason for variant in variants if variant.reason), ""):
            table.put(_rows(offset, dimensions), {"reason": reason})
            continue
        model, system, task = (variant.config for variant in variants)
        yield PointGrid(load_case(model, system, task, cost_model, constants), offset, dimensions)


def predict(space: Space, cost_model: Costs, constants: Constants) -> Rows:
    table = Rows(len(space))
    with batching():
        for grid in grids(space, cost_model, constants, table):
            if legal := _legal_points(grid, table):
                shape = [len(each.offsets) for each in legal.dimensions]
                for block in blocks(shape, _cells(legal)):
                    dimensions = list(map(Dimension.only, legal.dimensions, block))
                    _price(legal._replace(dimensions=dimensions), table)
    return table


def _cells(grid: PointGrid) -> int:
    """How many points to price at once. With several dimensions, few arrays have them all."""
    rows = batch_rows(grid.case)
    return 8 * rows if rows > 1 and len(grid.dimensions) > 1 else rows


def _legal_points(grid: PointGrid, table: Rows) -> PointGrid | None:
    """The layout's keys become one dimension, of legal rows only. Rates keep their own, so that
    kernels are priced once for all links and collectives once for all GPUs. So does a long axis
    of the layout, if no rule depends on it."""
    try:
        legal, faults = broken(grid.spread().evaluation.rules())
    except ConfigError as error:
        legal, faults = np.array(False), [(str(error), True)]
    rows = grid.rows if faults else np.array(0)
    for reason, where in faults:
        table.put(rows[np.broadcast_to(where, rows.shape)], {"reason": reason})
    if not legal.any():
        return None
    legal = legal.reshape((1,) * (len(grid.dimensions) - legal.ndim) + legal.shape)
    joins = [
        size > 1 or (each.of_layout and len(each.offsets) < LONG_AXIS)
        for each, size in zip(grid.dimensions, legal.shape, strict=True)
    ]
    pairs = list(zip(grid.dimensions, joins, strict=True))
    shape = [len(each.offsets) if joined else 1 for each, joined in pairs]
    dimensions = [each for each, joined in pairs if not joined]
    if any(joins):
        positions = np.nonzero(np.broadcast_to(legal, shape))
        chosen = [(each, at) for (each, joined), at in zip(pairs, positions, strict=True) if joined]
        values = {key: column[at] for each, at in chosen for key, column in each.values.items()}
        dimensions.append(Dimension(values, np.sum([each.offsets[at] for each, at in chosen], 0)))
    # NumPy is quickest along the last dimension.
    return grid._replace(dimensions=sorted(dimensions, key=lambda each: len(each.offsets)))


def _price(grid: PointGrid, table: Rows) -> None:
    try:
        columns = grid.spread().evaluation.columns()
    except ConfigError as error:
        _blame(grid, str(error), table)
        return
    shared = {"params": grid.case.model.params, "cost_model": grid.case.cost_model.name}
    table.put(grid.rows, {"valid": True, **columns, **shared})


def _blame(grid: PointGrid, reason: str, table: Rows) -> None:
    """Find the layouts that an error belongs to, such as those that a failed link cuts in two."""
    for index, dimension in enumerate(grid.dimensions):
        count = len(dimension.offsets)
        if count > 1 and any(kind == "task" for kind, _ in dimension.values):
            for half in (slice(count // 2), slice(count // 2, None)):
                dimensions = list(grid.dimensions)
                dimensions[index] = dimension.only(half)
                _price(grid._replace(dimensions=dimensions), table)
            return
    table.put(grid.rows, {"reason": reason})
