"""What a replica's scheduler goes by, and what it writes down."""

from array import array
from collections import Counter
from dataclasses import dataclass, field

from perfmodel.tasks.serving.replay.prefix_cache import CacheRules
from perfmodel.tasks.serving.replay.prefixes import Prefixes
from perfmodel.tasks.serving.replay.step_times import StepTimes


@dataclass(frozen=True, slots=True)
class SchedulerRules:
    """Sizes are the whole replica's, but for the budget."""

    times: StepTimes  # through all stages
    stage_times: StepTimes  # through the slowest
    budget: float  # tokens in a step, on one attention rank
    max_running: float
    room: float  # tokens that the cache holds, beside a prefix that is always there
    state_tokens: float  # a request's fixed state, as that many tokens
    cached: float  # the share of a prompt that is that prefix
    chunks: bool
    mixes: bool
    reserve: tuple[float, float, int]  # as the conventions' `output_reserve`
    preempts_newest: bool  # else the request that has generated least, and then the longest
    steps_ahead: float  # decode steps that a new prompt misses
    queries: float  # a decoding request's tokens in a step, of the budget
    gain: float  # and those that it keeps
    stages: int
    prefills: bool  # else requests come with their caches
    decodes: bool  # else they leave with them
    stretch: float = 1.0  # on every step's time
    history: float = 0.0  # a further share of a prompt that is not computed, but is held
    cache: CacheRules | None = None  # in place of both shares, for requests that have prefixes


@dataclass(slots=True)
class Tally:
    """Sums over the steps of one kind, with sizes of one micro-batch."""

    steps: float = 0.0
    time_s: float = 0.0
    requests: float = 0.0
    context: float = 0.0  # times requests
    tokens: float = 0.0
    position: float = 0.0  # times tokens
    ranks: float = 0.0


@dataclass(slots=True)
class Log:
    """What all replicas share: each request's lengths and times, by its number."""

    inputs: list[int]
    outputs: list[int]
    admitted_s: list[float]
    first_s: list[float]
    done_s: list[float]
    prefixes: Prefixes | None = None
    # With those: its prompt tokens that were cached, and those of them that only the host had.
    hits: "array[float]" = field(default_factory=lambda: array("f"))
    host_hits: "array[float]" = field(default_factory=lambda: array("f"))
    shared_tokens: float = 0.0  # of all the hits, those that another request was using
    # Times between tokens, and how many tokens had each.
    gaps_s: "array[float]" = field(default_factory=lambda: array("d"))
    gap_counts: "array[int]" = field(default_factory=lambda: array("I"))
    preempted: Counter[int] = field(default_factory=Counter)
