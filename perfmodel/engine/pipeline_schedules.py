"""Pipeline schedules: the order of each stage's passes, and the closed form of their time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar, NamedTuple

from perfmodel.arrays import (
    Num,
    ceil,
    divides,
    floor,
    integer,
    largest,
    maximum,
    minimum,
    some,
    where,
)
from perfmodel.engine import pass_orders
from perfmodel.engine.pass_orders import Pass
from perfmodel.errors import ConfigError
from perfmodel.lowering.constraints import Rule, shown
from perfmodel.parallel.stages import Placement
from perfmodel.registry import Registry

__all__ = [
    "SCHEDULES",
    "ForwardLoop",
    "Pass",
    "PipelineSchedule",
    "PipelineTimes",
    "register_schedule",
]

_LEAST_INTERLEAVED_BUBBLE = 0.5  # of the bubble of even chunks: the estimate never goes below this


class PipelineTimes(NamedTuple):
    """A pipeline's times for one micro-batch, forward and backward together."""

    stages: Num
    microbatches: Num
    interleaving: Num  # a stage's layers over those of its largest chunk
    slowest_s: Num
    all_stages_s: Num
    part_s: Callable[[str], Num]  # the slowest stage's forward, input_gradient or weight_gradient
    latency_s: Callable[[], Num]  # forward through all stages, with no other micro-batch in the way
    # Interleaved 1F1B, replayed in the rows whose chunks are uneven; zero in the others.
    uneven_s: Callable[[], Num] = float


class PipelineSchedule(ABC):
    """Numbers may be arrays, except in `order`."""

    sender_waits: ClassVar[bool] = False  # else each pass begins by waiting for its input
    fixed_vpp: ClassVar[int | None] = None  # the only vpp that it takes, and so its default
    placement: ClassVar[Placement] = Placement.LOOP
    defers_weights: ClassVar[bool] = False  # weight gradients fill the drain, so it hides nothing
    pairs_passes: ClassVar[bool] = False  # a forward and a backward hide each other's traffic
    staggered: ClassVar[bool] = False  # a stage updates and begins anew without waiting for others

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

    def losses_in_flight(self, pp: Num, microbatches: Num) -> Num:
        """The most micro-batches whose logits are alive at once."""
        return 1

    def rules(self, pp: Num, vpp: Num, microbatches: Num) -> Iterator[Rule]:
        """What it asks of a pipeline. Each text follows the schedule's name."""
        if fixed := self.fixed_vpp:
            yield Rule(
                f"needs vpp {fixed}", vpp == fixed, lambda: f"vpp is {shown(vpp)}; leave it out"
            )


class OneForwardOneBackward(PipelineSchedule):
    """1F1B, interleaved if a stage has several chunks."""

    def time_s(self, times: PipelineTimes) -> Num:
        if not some(uneven_s := times.uneven_s()):
            return _even_s(times)
        sizes = times.microbatches, times.interleaving
        least_s = self.lower_bound_s(times.slowest_s, times.all_stages_s, *sizes)
        return where(uneven_s > 0, maximum(uneven_s, least_s), _even_s(times))

    def lower_bound_s(self, slowest_s: Num, all_s: Num, microbatches: Num, vpp: Num) -> Num:
        """An early stage with thick chunks fills much of its bubble with its long warm-up."""
        share = where(vpp > 1, _LEAST_INTERLEAVED_BUBBLE, 1.0)
        return microbatches * slowest_s + share * (all_s - slowest_s) / vpp

    def in_flight(self, stage: Num, pp: Num, vpp: Num, microbatches: Num) -> Num:
        later = pp - stage - 1
        ahead = where(vpp > 1, 2 * later + (vpp - 1) * _group(pp, microbatches), later)
        return minimum(ahead + 1, microbatches * vpp)

    def order(self, stage: int, pp: int, vpp: int, microbatches: int) -> Sequence[Pass]:
        ahead = integer(self.in_flight(stage, pp, vpp, microbatches)) - 1
        return pass_orders.alternating(pp, vpp, microbatches, ahead)


def _even_s(times: PipelineTimes) -> Num:
    """The slowest stage runs every micro-batch; the others only fill and drain the pipeline."""
    others_s = times.all_stages_s - times.slowest_s
    return times.microbatches * times.slowest_s + others_s / times.interleaving


def _group(pp: Num, microbatches: Num) -> Num:
    """The most micro-batches that an interleaved chunk takes in one turn."""
    return maximum(ceil(microbatches / maximum(floor(microbatches / pp), 1)), pp)


class AllForwardsThenBackwards(OneForwardOneBackward):
    """GPipe: 1F1B's bubble, with every micro-batch alive at once."""

    def time_s(self, times: PipelineTimes) -> Num:
        return _even_s(times)

    def in_flight(self, stage: Num, pp: Num, vpp: Num, microbatches: Num) -> Num:
        return where(pp > 1, microbatches * vpp, 1)

    def losses_in_flight(self, pp: Num, microbatches: Num) -> Num:
        return where(pp > 1, microbatches, 1)


class SplitBackward(PipelineSchedule):
    """Schedules that put off weight gradients, which no other stage waits for, to fill bubbles."""

    defers_weights = True
    # Of 1F1B's bubble. The last stage waits for a forward through the others, and the first for an
    # input gradient; weight gradients take under half of the time, so one of those is a quarter.
    least_share: ClassVar[float] = 0.25

    @abstractmethod
    def bubble(self, pp: Num, microbatches: Num, f: Num, b: Num, w: Num) -> Num:
        """For equal chunks, from one's forward, input gradient and weight gradient."""

    @abstractmethod
    def peak(self, stage: Num, pp: Num, vpp: Num, microbatches: Num) -> Num:
        """`in_flight`, for two stages or more. Activations live until the weight gradient."""

    @abstractmethod
    def passes(self, stage: int, pp: int, vpp: int, microbatches: int) -> Sequence[Pass]:
        """`order`, for two stages or more."""

    def time_s(self, times: PipelineTimes) -> Num:
        """As in 1F1B, the slowest stage runs every micro-batch and the others make its bubble."""
        f, b, w = map(times.part_s, ("forward", "input_gradient", "weight_gradient"))
        plain = maximum(times.stages - 1, 1) * maximum(times.slowest_s, 1e-30)
        share = self.bubble(times.stages, times.microbatches, f, b, w) / plain
        others_s = (times.all_stages_s - times.slowest_s) / times.interleaving
        return times.microbatches * times.slowest_s + maximum(share, self.least_share) * others_s

    def lower_bound_s(self, slowest_s: Num, all_s: Num, microbatches: Num, vpp: Num) -> Num:
        others_s = (all_s - slowest_s) / (self.fixed_vpp or vpp)
        return microbatches * slowest_s + self.least_share * others_s

    def in_flight(self, stage: Num, pp: Num, vpp: Num, microbatches: Num) -> Num:
        return where(
            pp > 1, minimum(self.peak(stage, pp, vpp, microbatches), microbatches * vpp), 1
        )

    def order(self, stage: int, pp: int, vpp: int, microbatches: int) -> Sequence[Pass]:
        if pp == 1:
            return pass_orders.alternating(pp, vpp, microbatches, 0)
        return self.passes(stage, pp, vpp, microbatches)


def _enough(microbatches: Num, least: Num, text: str) -> Rule:
    return Rule(
        text,
        microbatches >= least,
        lambda: (
            f"there are {shown(microbatches)}, and it takes {shown(least)}; "
            "raise global_batch, or lower micro_batch or pp"
        ),
    )


class ZeroBubble(SplitBackward):
    """ZB-1P: 1F1B, with each stage's weight gradients as late as the first one's memory allows."""

    def bubble(self, pp: Num, microbatches: Num, f: Num, b: Num, w: Num) -> Num:
        filled = minimum(pp, microbatches) - 1
        return maximum((pp - 1) * (f + b) - filled * minimum(f, w), (pp - 1) * f)

    def peak(self, stage: Num, pp: Num, vpp: Num, microbatches: Num) -> Num:
        return (vpp - 1) * _group(pp, microbatches) + pp

    def passes(self, stage: int, pp: int, vpp: int, microbatches: int) -> Sequence[Pass]:
        ahead = integer(self.peak(stage, pp, vpp, microbatches)) - 1 - stage
        return pass_orders.alternating(pp, vpp, microbatches, ahead, delay=stage)

    def rules(self, pp: Num, vpp: Num, microbatches: Num) -> Iterator[Rule]:
        yield _enough(microbatches, pp * (vpp > 1), "needs pp micro-batches or more to interleave")


class ZeroBubbleDoubled(SplitBackward):
    """ZB-2P: twice the memory fills the warm-up, and the next step fills what is left."""

    fixed_vpp = 1
    staggered = True
    least_share = 0.0

    def bubble(self, pp: Num, microbatches: Num, f: Num, b: Num, w: Num) -> Num:
        filled = minimum(2 * pp, microbatches) - 1
        return maximum((pp - 1) * (f + b) - filled * minimum(f, w), 0)

    def peak(self, stage: Num, pp: Num, vpp: Num, microbatches: Num) -> Num:
        return 2 * pp

    def passes(self, stage: int, pp: int, vpp: int, microbatches: int) -> Sequence[Pass]:
        delay = 2 * stage + (stage > 0)
        ahead = 2 * pp - 1 - delay
        return pass_orders.alternating(pp, vpp, microbatches, ahead, delay)


class ZeroBubbleV(SplitBackward):
    """ZB-V: the stage that begins the model also ends it, so every stage has 1F1B's peak."""

    fixed_vpp = 2
    placement = Placement.V

    def bubble(self, pp: Num, microbatches: Num, f: Num, b: Num, w: Num) -> Num:
        short = 2 * (pp - 1) * b - 2 * w * minimum(microbatches - pp, pp - 1)
        return maximum((pp - 1) * maximum(f, b), short)

    def peak(self, stage: Num, pp: Num, vpp: Num, microbatches: Num) -> Num:
        return minimum(2 * pp, microbatches + stage + 1)

    def passes(self, stage: int, pp: int, vpp: int, microbatches: int) -> Sequence[Pass]:
        return pass_orders.v_shaped(stage, pp, microbatches)

    def rules(self, pp: Num, vpp: Num, microbatches: Num) -> Iterator[Rule]:
        yield from super().rules(pp, vpp, microbatches)
        yield _enough(microbatches, pp, "needs pp micro-batches or more")


class DualPipeV(SplitBackward):
    """A V in which each forward runs beside a backward of the stage's other chunk."""

    fixed_vpp = 2
    placement = Placement.V
    pairs_passes = True

    def bubble(self, pp: Num, microbatches: Num, f: Num, b: Num, w: Num) -> Num:
        turns = pp - 1
        return largest([(pp - 2) * f + turns * (2 * b - w), turns * (2 * f + b - w), turns * f])

    def peak(self, stage: Num, pp: Num, vpp: Num, microbatches: Num) -> Num:
        return 2 * pp + 1

    def passes(self, stage: int, pp: int, vpp: int, microbatches: int) -> Sequence[Pass]:
        return pass_orders.paired(stage, pp, microbatches)

    def rules(self, pp: Num, vpp: Num, microbatches: Num) -> Iterator[Rule]:
        yield from super().rules(pp, vpp, microbatches)
        yield _enough(microbatches, 2 * pp, "needs 2 x pp micro-batches or more")


class DualPipe(DualPipeV):
    """Two copies of the model, fed from opposite ends. Each half of the stages runs as DualPipeV
    would, with whole stages for chunks and half of the micro-batches."""

    fixed_vpp = 1
    placement = Placement.TWO_WAY
    least_share = 0.0

    def bubble(self, pp: Num, microbatches: Num, f: Num, b: Num, w: Num) -> Num:
        return super().bubble(pp / 2, microbatches / 2, f, b, w)

    def peak(self, stage: Num, pp: Num, vpp: Num, microbatches: Num) -> Num:
        return pp + 1

    def passes(self, stage: int, pp: int, vpp: int, microbatches: int) -> Sequence[Pass]:
        mirror = pp - 1 - stage
        order = []
        for each in pass_orders.paired(min(stage, mirror), pp // 2, microbatches // 2):
            way = each.chunk ^ (mirror < stage)
            order.append(type(each)(each.phase, way, 2 * each.microbatch + way))
        return order

    def rules(self, pp: Num, vpp: Num, microbatches: Num) -> Iterator[Rule]:
        yield Rule("needs an even pp", divides(2, pp), lambda: f"pp is {shown(pp)}; use dualpipev")
        yield from super().rules(pp, vpp, microbatches)
        yield Rule(
            "needs an even number of micro-batches",
            divides(2, microbatches),
            lambda: f"there are {shown(microbatches)}; change global_batch, or use dualpipev",
        )


class ForwardLoop(OneForwardOneBackward):
    """Micro-batches go round and round, so the pipeline never drains."""

    sender_waits = True

    def time_s(self, times: PipelineTimes) -> Num:
        return maximum(times.latency_s(), times.microbatches * times.slowest_s)


SCHEDULES = Registry[PipelineSchedule]("pipeline schedule")
SCHEDULES.add("1f1b", OneForwardOneBackward(), built_in=True)
SCHEDULES.add("gpipe", AllForwardsThenBackwards(), built_in=True)
SCHEDULES.add("zb1p", ZeroBubble(), built_in=True)
SCHEDULES.add("zb2p", ZeroBubbleDoubled(), built_in=True)
SCHEDULES.add("zbv", ZeroBubbleV(), built_in=True)
SCHEDULES.add("dualpipe", DualPipe(), built_in=True)
SCHEDULES.add("dualpipev", DualPipeV(), built_in=True)


def register_schedule(name: str, schedule: type[PipelineSchedule]) -> None:
    """Let a task's `pp_schedule` name a subclass of `PipelineSchedule`."""
    if not (isinstance(schedule, type) and issubclass(schedule, PipelineSchedule)):
        raise ConfigError(f"schedule '{name}' must be a subclass of PipelineSchedule")
    if missing := sorted(schedule.__abstractmethods__):
        raise ConfigError(f"schedule '{name}' must define {', '.join(missing)}")
    SCHEDULES.add(name, schedule())
