"""Pipeline schedules: the order of each stage's passes, and the closed form of their time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import ClassVar, NamedTuple

from perfmodel.arrays import Num, integer, maximum, minimum, where
from perfmodel.errors import ConfigError
from perfmodel.registry import Registry


class Pass(NamedTuple):
    phase: str  # forward and backward; or forward, input_gradient and weight_gradient
    chunk: int
    microbatch: int


class PipelineTimes(NamedTuple):
    """A pipeline's times for one micro-batch, forward and backward together."""

    stages: Num
    microbatches: Num
    interleaving: Num  # a stage's layers over those of its largest chunk
    slowest_s: Num
    all_stages_s: Num
    part_s: Callable[[str], Num]  # the slowest stage's forward, input_gradient or weight_gradient
    latency_s: Callable[[], Num]  # forward through all stages, with no other micro-batch in the way


class PipelineSchedule(ABC):
    """Numbers may be arrays, except in `order`."""

    sender_waits: ClassVar[bool] = False  # else each pass begins by waiting for its input

    @abstractmethod
    def time_s(self, times: PipelineTimes) -> Num:
        """Until every micro-batch has been through."""

    @abstractmethod
    def in_flight(self, stage: Num, pp: Num, vpp: Num, microbatches: Num) -> Num:
        """The most forward passes of a stage's chunks whose activations are alive at once."""

    @abstractmethod
    def order(self, stage: int, pp: int, vpp: int, microbatches: int) -> Sequence[Pass]: ...

    def lower_bound_s(self, slowest_s: Num, all_s: Num, microbatches: Num, vpp: Num) -> Num:
        """Never above `time_s`, for stages at least this slow. A tight one speeds a search."""
        return microbatches * slowest_s


class OneForwardOneBackward(PipelineSchedule):
    """1F1B, interleaved if a stage has several chunks."""

    def time_s(self, times: PipelineTimes) -> Num:
        sizes = times.microbatches, times.interleaving
        return self.lower_bound_s(times.slowest_s, times.all_stages_s, *sizes)

    def lower_bound_s(self, slowest_s: Num, all_s: Num, microbatches: Num, vpp: Num) -> Num:
        """The slowest stage runs every micro-batch; the others only fill and drain the pipeline."""
        return microbatches * slowest_s + (all_s - slowest_s) / vpp

    def in_flight(self, stage: Num, pp: Num, vpp: Num, microbatches: Num) -> Num:
        later = pp - stage - 1
        return minimum(where(vpp > 1, 2 * later + (vpp - 1) * pp, later) + 1, microbatches * vpp)

    def order(self, stage: int, pp: int, vpp: int, microbatches: int) -> Sequence[Pass]:
        """Chunks take turns on groups of `pp` micro-batches; those left over join the last."""
        edges = [*range(0, max(microbatches // pp, 1) * pp, pp), microbatches]
        groups = [range(*pair) for pair in pairwise(edges)]
        turns = [(chunk, each) for group in groups for chunk in range(vpp) for each in group]
        forwards = [Pass("forward", chunk, each) for chunk, each in turns]
        backwards = [Pass("backward", vpp - 1 - chunk, each) for chunk, each in turns]
        ahead = integer(self.in_flight(stage, pp, vpp, microbatches)) - 1
        ahead += (vpp - 1) * (microbatches % pp)
        steady = [each for pair in zip(forwards[ahead:], backwards, strict=False) for each in pair]
        return [*forwards[:ahead], *steady, *backwards[len(steady) // 2 :]]


class ForwardLoop(OneForwardOneBackward):
    """Micro-batches go round and round, so the pipeline never drains."""

    sender_waits = True

    def time_s(self, times: PipelineTimes) -> Num:
        return maximum(times.latency_s(), times.microbatches * times.slowest_s)


SCHEDULES = Registry[PipelineSchedule]("pipeline schedule")
SCHEDULES.add("1f1b", OneForwardOneBackward(), built_in=True)


def register_schedule(name: str, schedule: type[PipelineSchedule]) -> None:
    """Let a task's `pp_schedule` name a subclass of `PipelineSchedule`."""
    if not (isinstance(schedule, type) and issubclass(schedule, PipelineSchedule)):
        raise ConfigError(f"schedule '{name}' must be a subclass of PipelineSchedule")
    if missing := sorted(schedule.__abstractmethods__):
        raise ConfigError(f"schedule '{name}' must define {', '.join(missing)}")
    SCHEDULES.add(name, schedule())
