"""All that the engine sees of a task."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from perfmodel.arrays import Num
from perfmodel.engine.pipeline_schedules import PipelineSchedule
from perfmodel.lowering.block import BlockWork
from perfmodel.lowering.data_parallel import CommPolicy
from perfmodel.lowering.update import Update
from perfmodel.operations import Collective, Host
from perfmodel.parallel.layout import Layout
from perfmodel.parallel.stages import Partition


class Sync(NamedTuple):
    """Traffic that comes once in many steps."""

    ops: Sequence[Collective]
    every_steps: Num
    overlap_steps: Num  # that may run while it is in flight


@dataclass(frozen=True, eq=False)
class Workload:
    """One kind of step: every micro-batch through every stage, and then any update."""

    name: str  # of its forward pass
    blocks: Sequence[BlockWork]
    layout: Layout
    partition: Partition
    policy: CommPolicy
    schedule: PipelineSchedule
    update: Update | None = None
    host: Host | None = None  # what the last stage's host does after each micro-batch
    input_s: Num = 0.0  # the time that the input pipeline takes to supply it
    rounds: Num = 1  # times that a micro-batch goes through the stages: a diffusion model's passes
    sync: Sync | None = None

    @property
    def has_backward(self) -> bool:
        return self.update is not None
