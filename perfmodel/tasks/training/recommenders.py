"""What only a job with embedding tables has: their plan, their tier, their rules and warnings."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from perfmodel.arrays import Num, divides, divisors, integer, maximum
from perfmodel.lowering.block import BlockWork
from perfmodel.lowering.constraints import Rule, nearest
from perfmodel.lowering.options import TableOptions
from perfmodel.operations import Axis, Group
from perfmodel.parallel.layout import Level, Plan
from perfmodel.systems.cluster import USUAL_HOST_GIB, System
from perfmodel.tasks.training.config import Task


@dataclass(frozen=True, eq=False)
class Recommender:
    system: System
    task: Task

    @property
    def _tier_is_ours(self) -> bool:
        """Whether the task leaves it to the planner to put tables in host memory."""
        return self.task.table_tier == "auto" and self.task.cache_ratio is None

    @property
    def host_memory_gib(self) -> Num | None:
        """Tables that were not asked to be there may count only on a usual host's memory."""
        stated = self.system.host_memory_gib
        return USUAL_HOST_GIB if stated is None and self._tier_is_ours else stated

    def plan(self, batch: Num) -> Plan:
        """Under 2D sharding the copies of a shard are neighbours, as in TorchRec."""
        world, group_size = self.system.num_devices, self.task.sharding_group_size
        if group_size is None:
            return Plan(batch, mp=Group((Axis(world, 1),), world))
        copies = maximum(world / group_size, 1)
        averaged = Level("average", Group((Axis(copies, 1),), world))
        return Plan(batch / copies, (averaged,), mp=Group((Axis(world / copies, copies),), world))

    def rules(self) -> Iterator[Rule]:
        yield Rule("a recommender has no pipeline", self.task.pp == 1, lambda: "set pp to 1")
        if (size := self.task.sharding_group_size) is not None:
            world = self.system.num_devices
            yield Rule(
                "sharding_group_size must divide num_devices",
                divides(size, world),
                lambda: f"it is {size}; use {nearest(size, divisors(integer(world)))}",
            )

    def host_warnings(self, blocks: Sequence[BlockWork]) -> Iterator[str]:
        """Yield what to say of a plan that has tables in host memory."""
        if not self._tier_is_ours:
            return
        assumed = f", which is taken to be {USUAL_HOST_GIB:.0f} GiB a GPU (host_memory_gib)"
        where = "host memory" + ("" if self.system.host_memory_gib else assumed)
        yield f"HBM alone cannot hold the tables' best plan, so some are in {where}"
        if not any(work.table_set and work.table_set["skew"].any() for work in blocks):
            yield "ids are taken as uniform, the worst case for a cache; give the model's id_skew"


def table_options(task: Task) -> TableOptions:
    """These also serve a word table that a layout shards like a recommender's."""
    optimizer = (task.emb_optimizer or task.optimizer) if task.trains else "sgd"
    return TableOptions(task.sharding, optimizer, task.exchange_dtype, task.table_sync_steps)
