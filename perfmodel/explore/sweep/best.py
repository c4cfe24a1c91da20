"""A sweep with the best layout at each point."""

from perfmodel.constants import Constants
from perfmodel.explore.batch import Rows
from perfmodel.explore.search.branch_and_bound import Goal
from perfmodel.explore.search.run import best_row
from perfmodel.explore.sweep.space import Space
from perfmodel.explore.sweep.vectorize import grids
from perfmodel.tasks.case import Costs


def best_chunks(space: Space) -> list[tuple[slice, ...]]:
    """Runs of consecutive points that are searched together."""
    return list(space.chunks(1))


def best_rows(space: Space, cost_model: Costs, constants: Constants, goal: Goal) -> Rows:
    table = Rows(len(space))
    for grid in grids(space, cost_model, constants, table, arrays=False):
        table.put(grid.rows, best_row(grid.spread(), goal))
    return table
