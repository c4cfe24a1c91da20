"""The lines and the tables of a report, whichever kind of result it is of."""

from perfmodel.report import rl, summary
from perfmodel.results.result import Result
from perfmodel.tasks.rl.result import RLResult


def facts(result: Result) -> dict[str, str]:
    return rl.facts(result) if isinstance(result, RLResult) else summary.facts(result)


def grids(result: Result) -> tuple[summary.Grid, ...]:
    """Return the tables of its time, its domains and their priorities. Some may have no rows."""
    time = rl.phase_grid(result) if isinstance(result, RLResult) else summary.time_grid(result)
    return time, summary.domain_grid(result), summary.qos_grid(result)
