"""What a new part, pipeline schedule, communication policy or cost model is written with."""

import perfmodel.madmax  # noqa: F401 (so that the name of its policy is taken)
from perfmodel.costs.base import CostModel
from perfmodel.costs.collectives import Transfer
from perfmodel.costs.kernel_source import KernelSource, KernelTime, MeasuredGemms
from perfmodel.engine.pipeline_schedules import (
    Pass,
    PipelineSchedule,
    PipelineTimes,
    register_schedule,
)
from perfmodel.lowering.data_parallel import CommPolicy, register_policy
from perfmodel.lowering.part import Context, LoweredPart, lower
from perfmodel.models.parts import Lengths, Part, State
from perfmodel.operations import Attention, Collective, Gemm, Host, Lookup, MemoryPass, Offload
from perfmodel.program import Run

__all__ = [
    "Attention",
    "Collective",
    "CommPolicy",
    "Context",
    "CostModel",
    "Gemm",
    "Host",
    "KernelSource",
    "KernelTime",
    "Lengths",
    "Lookup",
    "LoweredPart",
    "MeasuredGemms",
    "MemoryPass",
    "Offload",
    "Part",
    "Pass",
    "PipelineSchedule",
    "PipelineTimes",
    "Run",
    "State",
    "Transfer",
    "lower",
    "register_policy",
    "register_schedule",
]
