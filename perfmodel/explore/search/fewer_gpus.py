"""Where a search should try leaving GPUs idle.

A count that the batch and the model divide badly, such as 72, can lose to a smaller one that they
divide well, and a small job can lose to its own traffic. A smaller count is tried only if its
kernels alone, with no traffic and no bubble, would beat the best so far.
"""

import math
from functools import cached_property

import numpy as np

from perfmodel.arrays import Array, divisors, integer
from perfmodel.engine.lower_bound import bound_parts
from perfmodel.errors import ConfigError
from perfmodel.explore.search.candidates import left_out
from perfmodel.explore.search.energy import least_energy_s
from perfmodel.explore.search.points import Points
from perfmodel.explore.search.training_candidates import job_of, options
from perfmodel.systems.cluster import System
from perfmodel.tasks.case import Case
from perfmodel.tasks.training.config import DEGREE_KEYS, Task

_MOST_COUNTS = 3  # the largest are tried, and one node besides
_SPARE_FACTOR = 4  # of the GPUs, that tp, cp and pp take up cheaply once dp has all that it can
_ODD_STAGES = (3, 5, 7)
# Half as many nodes still use the network, so a step there is far above its kernels' time too.
_ACROSS_NODES = 2.0


def smaller_counts(case: Case) -> list[int]:
    """Return the counts of GPUs, below the system's, that the job divides well; largest first."""
    task = case.task
    if not isinstance(task, Task) or task.has_strategies or task.global_batch is None:
        return []
    if case.system.stage_gpus or case.system.network.sites > 1:  # every part has its share
        return []
    if case.cost_model.framework or not all(left_out(case, key) for key in ("dp", "world_size")):
        return []
    gpus, batch = integer(case.system.num_devices), integer(task.global_batch)
    unit, factors = _given_ranks(task), {1}
    if divides_badly(case):
        factors.update(divisors(_odd_part(batch)))
    if _odd_part(_spare(task, gpus)) > 1 and left_out(case, "pp"):
        factors.update(options(case, "pp", _ODD_STAGES))
    ladders = {unit * x << power for x in factors for power in range(gpus.bit_length())}
    counts = sorted((count for count in ladders if count < gpus), reverse=True)
    doubled = [count for count in counts if _odd_part(count // unit) == 1]
    one_node = [count for count in counts if count <= case.system.node_size]
    chosen = {*counts[:_MOST_COUNTS], *doubled[:1], *one_node[:1]}
    return [count for count in counts if count in chosen and _can_shrink(case.system, count)]


def divides_badly(case: Case) -> bool:
    """Return whether the batch leaves tp, cp and pp an awkward share of the GPUs to take up."""
    assert isinstance(case.task, Task)
    spare = _spare(case.task, integer(job_of(case).system.num_devices))
    return spare > _SPARE_FACTOR or _odd_part(spare) > 1


def _given_ranks(task: Task) -> int:
    return integer(task.pp) * math.lcm(integer(task.tp * task.cp), integer(task.ep))


def _spare(task: Task, gpus: int) -> int:
    return gpus // math.gcd(gpus, integer(task.global_batch or 1) * _given_ranks(task))


def _odd_part(number: int) -> int:
    return number // (number & -number)


def _can_shrink(system: System, count: int) -> bool:
    try:
        System.model_validate(system.given() | {"num_devices": count})
    except ValueError:  # its fabric names the GPUs that would be idle
        return False
    return True


class Floor:
    """The least score of a step on some GPUs: that of its kernels, shared out evenly."""

    def __init__(self, points: Points, by: str) -> None:
        self.points, self.by = points, by

    def at(self, count: int) -> Array:
        """Return the floor at each point."""
        step_s, share = self._gpu_s / count, count / self.points.first.system.num_devices
        return least_energy_s(self.points, step_s, step_s, share) if self.by == "energy" else step_s

    @cached_property
    def _gpu_s(self) -> Array:
        """The kernels' time on one GPU with the whole batch, which is when they run best."""
        case, task = self.points.case, job_of(self.points.first).task
        if case.model.has_tables or case.system.stage_gpus:  # one GPU's time says nothing of these
            return np.full((len(self.points), 1), np.nan)
        keys = {**DEGREE_KEYS, "zero": 0, "pp_schedule": "1f1b", "framework": task.framework}
        keys |= {"micro_batch": task.micro_batch or task.global_batch, "world_size": None}
        try:
            alone = case.having(keys, {"num_devices": 1}).evaluation
            return self.points.by_point(bound_parts(alone.plain_steps[0].estimate)["kernels_s"], 1)
        except ConfigError:
            return np.zeros((len(self.points), 1))


def promising(floor: Floor, count: int, bar: Array, some_legal: bool) -> Array:
    """Return the points at which `count` GPUs may bring a layout under the `bar`."""
    system = floor.points.first.system
    overhead = _ACROSS_NODES if system.node_size < count <= system.num_devices / 2 else 1.0
    timely = np.isfinite(bar).any() and overhead * floor.at(count) < bar
    # What fits in no legal layout on all the GPUs will not fit on half of them.
    roomy = not some_legal or 2 * count > system.num_devices
    return np.asarray(np.where(np.isposinf(bar), roomy, timely))
