"""Sweeps: one row for each point in the product of some keys' values.

The product is cut into chunks, boxes of points that each take about a second. A chunk goes through
the engine on arrays (`vectorize.py`), or through a search at each point (`best.py`).
"""

import json
import math
import os
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice, pairwise
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from perfmodel.arrays import Array
from perfmodel.constants import Calibration, Constants, load_calibration
from perfmodel.errors import ConfigError
from perfmodel.explore.batch import Rows
from perfmodel.explore.figures import (
    bottleneck,
    checked_switch,
    with_bottleneck,
    with_zeros,
)
from perfmodel.explore.limits import (
    OF_MACHINE,
    Limit,
    Where,
    check_columns,
    constrained,
    parse_limits,
    spelled,
    unknown,
)
from perfmodel.explore.search.progress import Progress
from perfmodel.explore.search.ranking import Goal
from perfmodel.explore.sweep.best import best_chunks, best_rows
from perfmodel.explore.sweep.over import Over, Points, as_axes, unzipped
from perfmodel.explore.sweep.space import Space, SweptKey, make_space
from perfmodel.explore.sweep.stacks import can_stack
from perfmodel.explore.sweep.trials import Trials
from perfmodel.explore.sweep.vectorize import predict
from perfmodel.files import Source
from perfmodel.models.structure import Model
from perfmodel.results.diagnosis import MARGIN
from perfmodel.systems.cluster import System
from perfmodel.tasks.case import AnyTask, Costs
from perfmodel.tasks.provenance import Provenance, provenance

if TYPE_CHECKING:
    import pandas as pd

Chunk: TypeAlias = tuple[slice, ...]

MAX_POINTS = 20_000_000  # in one DataFrame: about 4 GB
MAX_STREAMED_POINTS = 2_000_000_000
MAX_GROUPS = 1_000_000  # passes through the engine, of some milliseconds each
MAX_SEARCHES = 10_000
CHUNK_POINTS = 2**19
_CHUNK_PASSES = 256
_MOST_RECORDED = 64  # values of one key, in a table's provenance
_USUAL_STACK = 16  # configs that take as long to load as a pass takes
IN_FLIGHT = 2 * (os.cpu_count() or 1)  # chunks, where the caller does not say


@dataclass(frozen=True, eq=False)
class SweepPlan:
    """A sweep that has been checked, in chunks that are boxes of its points."""

    space: Space
    labels: dict[str, Any]  # each key's values, as the table shows them
    cost_model: Costs
    constants: Constants
    goal: Goal | None  # of the search at each point, if there is one
    margin: float  # as it was given
    limits: tuple[Limit, ...] = ()
    breakdown: bool = False
    limits_checked: bool = True  # else each chunk with a legal point checks their columns

    @cached_property
    def chunks(self) -> list[Chunk]:
        """The boxes of points, each of which takes about a second at most."""
        if self.goal:
            return best_chunks(self.space)
        # A chunk takes arrays first, then stacks, so that it shares the most between its points.
        axes, most = self.space.axes, CHUNK_POINTS
        order = sorted(
            range(len(axes)), key=lambda i: (not axes[i].may_be_array, not axes[i].may_stack, -i)
        )
        while self._is_slow(sides := self.space.sides(most, order)):
            most //= 2
        return list(self.space.boxes(sides))

    def _is_slow(self, sides: Sequence[int]) -> bool:
        """Return whether a box of points has too many configs to load, or passes to make."""
        looped, loaded = 1, {"model": 1, "system": 1}
        for axis, side in zip(self.space.axes, sides, strict=True):
            if not axis.may_stack:
                looped *= side
            elif not axis.may_be_array:
                loaded[next(key.kind for key in axis.keys if key.may_stack)] *= side
        if looped * math.prod(loaded.values()) <= _CHUNK_PASSES:
            return False
        stacks = math.prod(math.ceil(count / _USUAL_STACK) for count in loaded.values())
        return looped * stacks > _CHUNK_PASSES or not self._stacks

    @cached_property
    def _trials(self) -> Trials:
        return Trials(self.space, self.cost_model, self.constants, self.goal)

    @cached_property
    def _stacks(self) -> bool:
        return all(map(can_stack, islice(self._trials.loaded_cases(), 1)))

    def warnings(self, table: "pd.DataFrame | None" = None) -> list[str]:
        idle = [] if self.goal or self.margin == MARGIN else ["margin has no effect without best"]
        return [*idle, *self._trials.warnings(table)]

    def provenance(self) -> Provenance:
        goal, trials = self.goal, self._trials
        return provenance(
            lambda row, _: trials.result(row),
            **{kind: keys or None for kind, keys in self.space.bases.items()},
            cost_model=getattr(self.cost_model, "name", self.cost_model),
            calibration=self.constants,
            over={key.key: _recorded(key) for key in self.space.keys},
            **({"best": goal.by, "margin": goal.margin} if goal else {}),
            where=[str(limit) for limit in self.limits],
        )

    def check_limits(self) -> bool:
        """Refuse a limit that suits no column of a few points. False if none of them is legal."""
        columns, tried = dict(self.labels), False
        rows = self._trials.rows(self.breakdown)
        while unknown(self.limits, columns) and (row := next(rows, None)):
            columns, tried = columns | row | bottleneck(row), True
        if unknown(self.limits, columns) and not tried:
            return False
        check_columns(self.limits, columns)
        for limit in self.limits:
            limit.holds(columns)
        return True

    def frames(
        self, chunks: Iterable[Chunk], executor: Executor | None, in_flight: int
    ) -> Iterator["pd.DataFrame"]:
        """Yield the table of each chunk, in order. Few are in memory at once."""
        pending: deque[tuple[Chunk, Future[Rows]]] = deque()
        try:
            for chunk in chunks:
                work = (
                    self.space.part(chunk),
                    self.cost_model,
                    self.constants,
                    self.goal,
                    self.breakdown,
                )
                if executor is None:
                    yield self._frame(chunk, _rows(*work))
                    continue
                pending.append((chunk, executor.submit(_rows, *work)))
                if len(pending) >= in_flight:
                    yield self._frame(pending[0][0], pending.popleft()[1].result())
            while pending:
                yield self._frame(pending[0][0], pending.popleft()[1].result())
        finally:
            for _, future in pending:
                future.cancel()

    def whole(self, progress: Progress | None) -> "pd.DataFrame":
        """Return the table of a sweep without a search. Each chunk writes straight into it."""
        rows, done = Rows(len(self.space)), 0
        for part in map(self.space.only, self.chunks):
            predict(part, self.cost_model, self.constants, self.breakdown, rows)
            done += len(part)
            if progress:
                progress(done, rows.count)
        return self._frame((slice(None),) * len(self.space.axes), rows)

    def _frame(self, chunk: Chunk, rows: Rows) -> "pd.DataFrame":
        keys, inner = {}, rows.count
        for axis, cut in zip(self.space.axes, chunk, strict=True):
            count = len(range(len(axis))[cut])
            outer, inner = rows.count // inner, inner // count
            for key in axis.keys:
                keys[key.key] = _tiled(self.labels[key.key][cut], inner, outer)
        frame = with_bottleneck(rows.frame(keys))
        if not self.limits_checked and frame["valid"].any():
            check_columns(self.limits, list(frame))
        return constrained(frame, self.limits)


def _recorded(key: SweptKey) -> Any:
    """Return a key's values; of very many, just the ends, since the table holds them all."""
    if len(key) <= _MOST_RECORDED:
        return key.values
    return {"count": len(key), "first": key.values[0], "last": key.values[-1]}


def _tiled(labels: Any, inner: int, outer: int) -> Any:
    if isinstance(labels, np.ndarray):
        return np.tile(np.repeat(labels, inner), outer)
    return labels.take(np.tile(np.repeat(np.arange(len(labels)), inner), outer))


def _rows(
    space: Space, cost_model: Costs, constants: Constants, goal: Goal | None, breakdown: bool
) -> Rows:
    if goal:
        return best_rows(space, cost_model, constants, goal)
    predict(space, cost_model, constants, breakdown, table := Rows(len(space)))
    return table


def _groups(space: Space) -> int:
    return math.prod(len(axis) for axis in space.axes if not axis.may_be_array)


def plan_sweep(
    configs: Sequence[Any],
    over: "Over | Points",
    best: str | bool | None,
    margin: float,
    cost_model: Costs,
    calibration: Calibration,
    streamed: bool,
    where: Where = None,
    breakdown: bool = False,
) -> SweepPlan:
    """Check a sweep, and refuse one that is too large."""
    limits, breakdown = parse_limits(where), checked_switch(breakdown)
    goal = Goal("time" if best is True else best, margin, 1, (), breakdown) if best else None
    most, way_out = MAX_POINTS, "vary less, or stream it with sweep_to_file or --out"
    if goal:
        most, way_out = MAX_SEARCHES, "each is a search, so vary less"
    elif streamed:
        most, way_out = MAX_STREAMED_POINTS, "vary less"
    (model, system, task), over = configs, as_axes(over)
    space = make_space({"model": model, "system": system, "task": task}, over, most, way_out)
    if (groups := _groups(space)) > MAX_GROUPS:
        looped = ", ".join(key.key for key in space.keys if not key.may_be_array)
        raise ConfigError(
            f"the sweep has {groups:,} combinations of keys that are loaded one by one, past "
            f"{MAX_GROUPS:,}; give fewer values of {looped}"
        )
    given = dict(pair for axis in over.items() for pair in unzipped(*axis))
    labels = {key.key: _labels(key, given[key.key]) for key in space.keys}
    limits = tuple(spelled(limits, labels, getattr(cost_model, "name", "calibrated")))
    if goal:  # a design that breaks one of the others still shows its best layout
        of_layout = (x for x in limits if x.column not in labels and x.column not in OF_MACHINE)
        goal = replace(goal, limits=tuple(of_layout))
    constants = load_calibration(calibration)
    plan = SweepPlan(space, labels, cost_model, constants, goal, margin, limits, breakdown)
    return replace(plan, limits_checked=plan.check_limits())


def _labels(axis: SweptKey, given: Collection[Any]) -> Any:
    """Return a key's values as the table shows them: a config by its name, and JSON for whatever
    is no number, switch or word."""
    import pandas as pd

    if axis.values.dtype != object:
        return axis.values
    values: Array | list[Any] = axis.values
    if not axis.path:
        pairs = zip(given, values, strict=True)
        values = [_name(source, keys) for source, keys in pairs]
    kinds = {type(value) for value in values} - {type(None)}
    if kinds <= {int, float} and all(abs(value or 0) < 2**53 for value in values):
        return np.array(values, float)
    if kinds == {bool} and None not in list(values):
        return np.array(values, bool)
    return pd.Index([_text(value) for value in values]).array


def _name(given: Any, keys: Any) -> Any:
    if isinstance(given, str | os.PathLike):
        return os.fspath(given)
    return keys.name if isinstance(keys, Model) else keys.get("name") or keys


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)


def sweep(
    model: Source | Model,
    system: Source | System,
    task: Source | AnyTask,
    over: "Over | Points",
    *,
    best: str | bool | None = None,
    margin: float = MARGIN,
    where: Where = None,
    breakdown: bool = False,
    cost_model: Costs = None,
    calibration: Calibration = None,
    executor: Executor | None = None,
    progress: Progress | None = None,
) -> "pd.DataFrame":
    """Predict each point in the product of `over`, such as {"task.tp": [1, 2, 4]}, in its order.

    The table has a column for each key, `valid`, `reason` and the result's figures. With `best`
    (time, cost, energy or a column), each row holds the layout that `search` finds for that point.
    Its `attrs` hold `warnings`, of keys that have no effect, and its `provenance`.

    `over` may also be a DataFrame or a list of dicts, with a row for each point.
    A tuple of keys, with tuples of values, moves them together. A row that breaks one of `where`,
    such as ["days <= 30"], is not valid. `breakdown` adds a column for each part of the step, and
    `bottleneck`.
    """
    configs = model, system, task
    plan = plan_sweep(configs, over, best, margin, cost_model, calibration, False, where, breakdown)
    table = collect(plan, executor, progress)
    table.attrs |= {"warnings": plan.warnings(table), "provenance": plan.provenance()}
    return table


def collect(
    plan: SweepPlan,
    executor: Executor | None,
    progress: Progress | None,
    in_flight: int = IN_FLIGHT,
) -> "pd.DataFrame":
    if executor is None and not plan.goal:
        table = plan.whole(progress)
        return completed(table, blank_row([table.dtypes.to_dict()]))
    frames, done = [], 0
    for frame in plan.frames(plan.chunks, executor, in_flight):
        frames.append(frame)
        done += len(frame)
        if progress:
            progress(done, len(plan.space))
    blanks = blank_row(frame.dtypes.to_dict() for frame in frames)
    frames = [completed(frame, blanks) for frame in frames]
    return in_order(frames, [plan.space.only(chunk).rows for chunk in plan.chunks])


def in_order(frames: Sequence["pd.DataFrame"], rows: Sequence[Array]) -> "pd.DataFrame":
    """Join several tables by the numbers of their rows, which rise within each."""
    import pandas as pd

    if len(frames) == 1:
        return frames[0]
    table = pd.concat(frames, ignore_index=True)
    if all(before[-1] < after[0] for before, after in pairwise(rows)):
        return table
    return table.take(np.argsort(np.concatenate(rows), kind="stable")).reset_index(drop=True)


def blank_row(tables: Iterable[dict[str, Any]]) -> dict[str, Any]:
    """Return each column of some tables, given by their types, with its value where absent."""
    blanks: dict[str, Any] = {}
    for types in tables:
        blanks |= {name: {"b": False, "O": ""}.get(t.kind, np.nan) for name, t in types.items()}
    if "fits" not in blanks:  # no point is valid
        blanks |= {"step_time_s": np.nan, "fits": False, "peak_memory_bytes": np.nan}
    return blanks


def completed(frame: "pd.DataFrame", blanks: dict[str, Any]) -> "pd.DataFrame":
    if list(frame.columns) == list(blanks):
        return frame
    absent = {name: blank for name, blank in blanks.items() if name not in frame}
    return with_zeros(frame.assign(**absent)[list(blanks)])
