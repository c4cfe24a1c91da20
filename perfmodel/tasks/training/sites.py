"""Training across sites: where replicas lie, and DiLoCo's rare exchange between them.

Under DiLoCo (Douillard et al., 2023) each site trains alone, and every so many steps the sites
average how far their weights have moved.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from perfmodel.arrays import Num, divides, scale, some, total
from perfmodel.engine.workload import Sync
from perfmodel.lowering.block import BlockWork
from perfmodel.lowering.constraints import Rule, shown
from perfmodel.operations import DTYPE_BYTES, Axis, Collective, Group
from perfmodel.parallel.layout import Level, within
from perfmodel.tasks.training.job import Job


def site_rules(job: Job) -> Iterator[Rule]:
    task, system = job.task, job.system
    if (sites := system.network.sites) == 1:
        return
    replicas = job.layout.dp
    if not task.has_strategies and ("order" not in job.given_keys or job.syncs_rarely):
        way = "" if job.syncs_rarely else ", or give an order whose last axis may cross them"
        yield Rule(
            "sites must hold whole replicas",
            divides(sites, replicas),
            lambda: f"dp is {shown(replicas)} on {sites} sites; lower tp, cp or pp{way}",
        )
    if not job.syncs_rarely:
        return
    local = True
    for plan in dict.fromkeys(job.layout.plans.values()):
        sharded = (x.group for x in (*plan.levels, *plan.expert_levels) if x.strategy != "ddp")
        for group in (*sharded, plan.ep, plan.cp, plan.mp, job.layout.pp):
            local = local & (within(group, system.site_devices).size == group.size)
    yield Rule(
        "under sync_every_steps each site must hold the whole model",
        local,
        lambda: "end order with dp, and keep ep, shard_degree and any tables within a site",
    )
    yield Rule(
        "sync_overlap_steps must be at most sync_every_steps",
        task.sync_overlap_steps <= task.sync_every_steps,  # type: ignore[operator]
        lambda: f"an exchange must end before the next; give {task.sync_every_steps} or less",
    )


def sync(job: Job, blocks: Sequence[BlockWork]) -> Sync | None:
    """Return what a rank of the mean stage exchanges. A site's replicas share that out."""
    task, system = job.task, job.system
    if not job.syncs_rarely or task.sync_every_steps is None:
        return None
    params: dict[tuple[Level, ...], list[Num]] = {}
    for work in blocks:
        for each in (group for unit in work.units for group in unit.params):
            own = scale(each.weights.trained / each.shards, work.block.repeat)
            params.setdefault(each.levels, []).append(own)
    width = DTYPE_BYTES[task.sync_dtype or task.grad_dtype] / job.layout.pp.size
    across = Axis(system.network.sites, system.site_devices)
    op = Collective("outer gradients", "all_reduce", "wan", Group((across,), job.layout.world), 0)
    ops = []
    for levels, counts in params.items():
        local = [axis for level in levels if level.strategy == "ddp" for axis in level.group.axes]
        if some(size_bytes := total(counts) * width):
            ops.append(
                replace(op, group=Group((*local, across), op.group.world), size_bytes=size_bytes)
            )
    return Sync(ops, task.sync_every_steps, task.sync_overlap_steps)
