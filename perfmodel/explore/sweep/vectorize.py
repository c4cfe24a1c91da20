"""Evaluate every point of a space, with each key that is a number on an axis of its own.

Keys that change the list of operations split the space into grids. Within a grid each numeric key
is an array along one dimension, so NumPy's broadcasting works out a figure only in the dimensions
that it depends on. Illegal points get their reasons first, and only the legal ones are priced.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np

from perfmodel.arrays import Array, Mask, Num
from perfmodel.constants import Constants
from perfmodel.errors import ConfigError
from perfmodel.explore.batch import Rows, batch_rows, batching, blocks, broken
from perfmodel.explore.figures import case_columns, figures
from perfmodel.explore.sweep.factors import FACTORS, with_factors
from perfmodel.explore.sweep.space import LOADERS, ConfigVariant, Space
from perfmodel.explore.sweep.stacked_systems import UnlikeGpusError, identity
from perfmodel.explore.sweep.stacks import (
    SIDE,
    Stack,
    can_stack,
    pairs,
    runs_users_costs,
    shared_by_models,
    stacks,
)
from perfmodel.tasks.case import Case, Costs, load_case

LONG_AXIS = 12  # values from which NumPy's broadcasting costs less than the work that it shares


class Dimension(NamedTuple):
    """Keys that vary together, along one dimension of the engine's arrays."""

    values: Mapping[tuple[str, str], Array]  # by kind of config and path
    offsets: Array

    def only(self, chosen: slice) -> "Dimension":
        values = {key: array[chosen] for key, array in self.values.items()}
        return Dimension(values, self.offsets[chosen])

    @property
    def of_layout(self) -> bool:
        return any(kind == "task" or path == "num_devices" for kind, path in self.values)


class PointGrid(NamedTuple):
    """Points that share one list of operations."""

    case: Case
    offset: int
    dimensions: Sequence[Dimension]
    stacks: Sequence[Stack] = ()  # of several members each; `case` has their first

    @property
    def rows(self) -> Array:
        return _rows(self.offset, self.dimensions)

    def spread(self) -> Case:
        """Return the case with arrays at its keys. A single point has plain numbers."""
        keys, case = _arrays(self.dimensions), self.case
        for stack in self.stacks:
            case = stack.put_in(case, keys[stack.kind])
        rates = {path: x for path, x in keys["system"].items() if not path.startswith(SIDE)}
        case = case.having(keys["task"], rates)
        return with_factors(case, keys["calibration"])


def _arrays(dimensions: Sequence[Dimension]) -> dict[str, dict[str, Num]]:
    """Return each key's values, by kind and path, on its own dimension."""
    keys: dict[str, dict[str, Num]] = {kind: {} for kind in (*LOADERS, *FACTORS)}
    for index, dimension in enumerate(dimensions):
        later = len(dimensions) - index - 1
        for (kind, path), values in dimension.values.items():
            array = values.astype(float).reshape(-1, *[1] * later)
            keys[kind][path] = array if len(values) > 1 else values.item()
    return keys


def _present(dimensions: Sequence[Dimension], among: Sequence[Stack]) -> Array:
    """Mark the rows that are no holes of a stack."""
    keys = _arrays(dimensions) if among else {}
    present: Mask = True
    for stack in among:
        present = present & stack.holds(keys[stack.kind])
    return np.asarray(present)


def _rows(offset: int, dimensions: Sequence[Dimension]) -> Array:
    return sum(np.ix_(*(dim.offsets for dim in dimensions)), np.array(offset))


def _joined(variants: Sequence[ConfigVariant]) -> tuple[int, list[Dimension]] | None:
    """Return the first row and the dimensions of the points that some variants share, if any.
    Keys that move together share only the places on their axis that each of them kept."""
    spread = [key for variant in variants for key in variant.axes]
    places: dict[int, Array] = {}
    for key in (*spread, *(key for variant in variants for key in variant.held)):
        known = places.get(key.axis)
        places[key.axis] = key.offsets if known is None else np.intersect1d(known, key.offsets)
    if not all(map(len, places.values())):
        return None
    values: dict[int, dict[tuple[str, str], Array]] = {}
    for key in spread:
        kept = key.values[np.searchsorted(key.offsets, places[key.axis])]
        values.setdefault(key.axis, {})[key.kind, key.path] = kept
    offset = sum(int(offsets[0]) for axis, offsets in places.items() if axis not in values)
    return offset, [Dimension(keys, places[axis]) for axis, keys in values.items()]


def grids(
    space: Space, cost_model: Costs, constants: Constants, table: Rows, arrays: bool = True
) -> Iterator[PointGrid]:
    """Yield the points whose configs load, model by model and system by system. The others get
    their reasons in `table`."""
    load = partial(load_case, cost_model=cost_model, calibration=constants)
    for part in space.untied(arrays):
        configs = [part.variants(kind, arrays) for kind in LOADERS]
        for variants in product(*configs, part.factor_variants()):
            if grid := _grid(variants, (), load, table):
                yield from _by_constants(grid) if _needs_plain_constants(grid) else [grid]


def _grid(
    variants: Sequence[ConfigVariant],
    among: Sequence[Stack],
    load: Callable[..., Case],
    table: Rows,
) -> PointGrid | None:
    """Return the points that some variants share, unless one of them was refused."""
    if (joined := _joined(variants)) is None:
        return None
    if reason := next((variant.reason for variant in variants if variant.reason), ""):
        _refuse(_rows(*joined), _present(joined[1], among), reason, table)
        return None
    return PointGrid(load(*(variant.config for variant in variants[:3])), *joined, among)


def _refuse(rows: Array, where: Mask, reason: str, table: Rows) -> None:
    table.put(rows[np.broadcast_to(where, rows.shape)], {"reason": reason})


def _needs_plain_constants(grid: PointGrid) -> bool:
    """A batch of constants would share one plan of the embedding tables."""
    swept = any(kind == "calibration" for dim in grid.dimensions for kind, _ in dim.values)
    return swept and (grid.case.model.has_tables or not grid.case.batchable)


def _by_constants(grid: PointGrid) -> Iterator[PointGrid]:
    """Yield the grid, once for each setting of its constants, which its case then holds."""
    choices = [
        [dim.only(slice(index, index + 1)) for index in range(len(dim.offsets))]
        if any(kind == "calibration" for kind, _ in dim.values)
        else [dim]
        for dim in grid.dimensions
    ]
    for dimensions in product(*choices):
        keys = (pair for dim in dimensions for pair in dim.values.items())
        constants = {name: float(x[0]) for (kind, name), x in keys if kind == "calibration"}
        case = with_factors(grid.case, constants)
        yield PointGrid(case, grid.offset, [_without_constants(dim) for dim in dimensions])


def _without_constants(dimension: Dimension) -> Dimension:
    values = {key: array for key, array in dimension.values.items() if key[0] != "calibration"}
    return Dimension(values, dimension.offsets)


def predict(
    space: Space, cost_model: Costs, constants: Constants, breakdown: bool, table: Rows
) -> None:
    """Fill in the rows of a space's points."""
    run = _Run(partial(load_case, cost_model=cost_model, calibration=constants), table, breakdown)
    with batching():
        for part in space.untied(arrays=True, stacks=True):
            models = stacks("model", part.variants("model"))
            systems = stacks("system", part.variants("system"))
            others = list(product(part.variants("task"), part.factor_variants()))
            for pair, rest in product(pairs(models, systems), others):
                run.fill(*pair, *rest)


class _Run(NamedTuple):
    load: Callable[..., Case]
    table: Rows
    breakdown: bool

    def fill(self, models: Stack, systems: Stack, *others: ConfigVariant) -> None:
        for pair in self._price_or_split(models, systems, others):
            self.fill(*pair, *others)

    def _price_or_split(
        self, models: Stack, systems: Stack, others: Sequence[ConfigVariant]
    ) -> Iterable[tuple[Stack, Stack]]:
        """Price two stacks together, or else give the smaller ones that take their place."""
        among = [stack for stack in (models, systems) if len(stack) > 1]
        grid = _grid((models.variant, systems.variant, *others), among, self.load, self.table)
        if grid is None:
            return ()
        if among and (_needs_plain_constants(grid) or not can_stack(grid.case)):
            return pairs(models.singles(), systems.singles())
        if (question := shared_by_models(grid.case)) and len(alike := models.split(question)) > 1:
            return pairs(alike, [systems])
        if runs_users_costs(grid.case) and len(alike := systems.split(identity)) > 1:
            return pairs([models], alike)
        try:
            for part in _by_constants(grid) if _needs_plain_constants(grid) else [grid]:
                _price_legal(part, self.table, self.breakdown)
        except UnlikeGpusError as unlike:
            asked = unlike.question
            return pairs([models], systems.split(lambda system: asked(system.gpu)))
        except ConfigError:  # its words are true of one member only
            return pairs(models.singles(), systems.singles())
        except (TypeError, ValueError):  # a user's code may take a stacked size for a plain number
            if not (among and runs_users_costs(grid.case)):
                raise
            return pairs(models.singles(), systems.singles())
        return ()


def _price_legal(grid: PointGrid, table: Rows, breakdown: bool) -> None:
    """Price a grid's legal points. A ConfigError is their reason, but is raised under stacks."""
    if legal := _legal_points(grid, table):
        shape = [len(dim.offsets) for dim in legal.dimensions]
        for block in blocks(shape, _cells(legal)):
            dimensions = list(map(Dimension.only, legal.dimensions, block))
            _price(legal._replace(dimensions=dimensions), table, breakdown)


def _cells(grid: PointGrid) -> int:
    """Return how many points to price at once. Few arrays have all of several dimensions."""
    rows = batch_rows(grid.case)
    return 16 * rows if rows > 1 and len(grid.dimensions) > 1 else rows


def _legal_points(grid: PointGrid, table: Rows) -> PointGrid | None:
    """The layout's keys become one dimension, of legal rows only. Rates keep their own, so that
    kernels are priced once for all links and collectives once for all GPUs. So does a long axis
    of the layout, if no rule depends on it."""
    if not (present := _present(grid.dimensions, grid.stacks)).any():
        return None
    try:
        legal, faults = broken(grid.spread().evaluation.rules())
    except ConfigError as error:
        if grid.stacks:
            raise
        legal, faults = np.array(False), [(str(error), True)]
    rows = grid.rows if faults else np.array(0)
    for reason, where in faults:
        _refuse(rows, where & present, reason, table)
    if not (legal := np.asarray(legal & present)).any():
        return None
    legal = legal.reshape((1,) * (len(grid.dimensions) - legal.ndim) + legal.shape)
    joins = [
        size > 1 or (dim.of_layout and len(dim.offsets) < LONG_AXIS)
        for dim, size in zip(grid.dimensions, legal.shape, strict=True)
    ]
    marked = list(zip(grid.dimensions, joins, strict=True))
    shape = [len(dim.offsets) if joined else 1 for dim, joined in marked]
    dimensions = [dim for dim, joined in marked if not joined]
    if any(joins):
        positions = np.nonzero(np.broadcast_to(legal, shape))
        chosen = [(dim, at) for (dim, joined), at in zip(marked, positions, strict=True) if joined]
        values = {key: column[at] for dim, at in chosen for key, column in dim.values.items()}
        dimensions.append(Dimension(values, np.sum([dim.offsets[at] for dim, at in chosen], 0)))
    # NumPy is quickest along the last dimension.
    return grid._replace(dimensions=sorted(dimensions, key=lambda dim: len(dim.offsets)))


def _price(grid: PointGrid, table: Rows, breakdown: bool) -> None:
    try:
        columns = figures((case := grid.spread()).evaluation, breakdown)
    except ConfigError as error:
        if grid.stacks:
            raise
        _blame(grid, str(error), table, breakdown)
        return
    table.put(grid.rows, {"valid": True, **columns, **case_columns(case)})


def _blame(grid: PointGrid, reason: str, table: Rows, breakdown: bool) -> None:
    """Find the layouts that an error belongs to, such as those that a failed link cuts in two."""
    for index, dimension in enumerate(grid.dimensions):
        count = len(dimension.offsets)
        if count > 1 and any(kind == "task" for kind, _ in dimension.values):
            for half in (slice(count // 2), slice(count // 2, None)):
                dimensions = list(grid.dimensions)
                dimensions[index] = dimension.only(half)
                _price(grid._replace(dimensions=dimensions), table, breakdown)
            return
    table.put(grid.rows, {"reason": reason})
