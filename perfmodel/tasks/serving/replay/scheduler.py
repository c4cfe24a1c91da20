"""One replica's scheduler: admission, chunked prefill and preemption, under continuous batching.

A run of decode steps in which no request joins or leaves is one event.
"""

import math
from collections import Counter, deque
from dataclasses import dataclass, field
from heapq import heappop, heappush
from typing import NamedTuple

from perfmodel.tasks.serving.replay.step_times import StepTimes

GAP_BINS = 500  # to a factor of e, in the histogram of times between tokens
_LONGEST_RUN = 256  # decode steps; all of a run's take the time of its middle one
_RETRY_STEPS = 16  # after which a shrinking reserve may admit another request


class SchedulerRules(NamedTuple):
    """Sizes are the whole replica's, but for the budget."""

    times: StepTimes  # through all stages
    stage_times: StepTimes  # through the slowest
    budget: float  # tokens in a step, on one attention rank
    max_running: float
    room: float  # tokens that the cache holds, beside a shared prefix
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
    gaps: Counter[int] = field(default_factory=Counter)  # tokens, by GAP_BINS x log(seconds)
    preempted: Counter[int] = field(default_factory=Counter)


class Replica:
    __slots__ = (
        *("rules", "log", "prompt_tally", "decode_tally", "waiting", "prefilling", "running"),
        *("endings", "generated", "step", "calm_since", "held", "context", "last_steps"),
        *("start_s", "end_s", "each_s", "steps", "mixed", "delay_s", "stall_s", "stalled", "peak"),
        *("piece_tokens", "piece_s"),
    )

    def __init__(self, rules: SchedulerRules, log: Log, tallies: tuple[Tally, Tally]) -> None:
        self.rules, self.log = rules, log
        self.prompt_tally, self.decode_tally = tallies
        self.waiting: deque[int] = deque()
        # Each has its request, its tokens done and in all, and its rank's load up to its end.
        self.prefilling: list[list[float]] = []
        self.running: dict[int, tuple[int, float]] = {}  # its last step, and its length then
        self.endings: list[tuple[int, int]] = []  # a heap of last steps, with their requests
        self.generated: dict[int, float] = {}  # by requests that were preempted
        self.step = self.calm_since = self.last_steps = 0  # the last: summed over `running`
        self.held = self.context = self.peak = 0.0  # tokens; `context` is summed over `running`
        # The event in progress: some decode steps, or one with prompts.
        self.start_s = self.each_s = self.delay_s = self.stall_s = 0.0
        self.piece_tokens, self.piece_s = math.inf, 0.0  # its prompts go down a pipeline in pieces
        self.end_s: float | None = None
        self.steps = self.stalled = 0
        self.mixed = False

    def arrive(self, request: int, now_s: float) -> bool:
        """Returns whether `end_s` has moved: it wakes, or its run of decode steps ends sooner."""
        self.waiting.append(request)
        if self.end_s is None:
            self.end_s, self.steps, self.mixed = now_s, 0, False
            return True
        if self.steps < 2 or len(self.waiting) > 1:
            return False
        steps = max(math.ceil((now_s - self.start_s) / self.each_s), 1)
        if steps >= self.steps:
            return False
        self.steps, self.end_s = steps, self.start_s + steps * self.each_s
        return True

    def advance(self, now_s: float) -> list[int]:
        """End the event in progress and start the next. Returns the requests that leave."""
        left: list[int] = []
        if self.steps:
            self._end_decodes(now_s, left)
        if self.mixed:
            self._end_prompts(now_s, left)
        rules, running, self.start_s = self.rules, self.running, now_s
        admits = self.held + len(running) * rules.gain <= rules.room or not self._preempt()
        if not rules.prefills:
            while admits and self.waiting and self._admit(math.inf):
                self._start_decoding(int(self.prefilling.pop()[0]), now_s, 0.0, left)
        self.mixed = (
            rules.prefills and bool(self.prefilling or self.waiting) and self._plan_prompts(admits)
        )
        if not self.mixed:
            self._plan_decodes()
        return left

    # Planning

    def _admit(self, free_tokens: float) -> bool:
        """Give the first in the queue its place in the cache, if there is one."""
        rules, log, request = self.rules, self.log, self.waiting[0]
        inside = len(self.running) + len(self.prefilling)
        cached = min(rules.cached * log.inputs[request], log.inputs[request] - 1)
        length = log.inputs[request] + self.generated.get(request, 0)
        need = length - cached + rules.state_tokens
        spare = rules.room - self.held - need - len(self.running) * rules.gain
        first, last, steps = rules.reserve
        if first:
            to_come = (self.last_steps - self.step * len(self.running)) * rules.gain
            share = max(first + (last - first) * (self.step - self.calm_since) / steps, last)
            to_come += sum([log.outputs[int(each[0])] for each in self.prefilling])
            spare -= share * to_come + log.outputs[request]
        if inside and (inside >= rules.max_running or spare < 0):
            return False
        if not rules.chunks and length - cached > free_tokens:
            return False
        self.prefilling.append([self.waiting.popleft(), cached, length, 0.0])
        if request not in self.generated:
            log.admitted_s[request] = self.start_s
        self.held += need
        return True

    def _plan_prompts(self, admits: bool) -> bool:
        """Fill a step's budget in order of arrival. Prompts take the attention ranks in turn, and
        they and their chunks follow each other down a pipeline."""
        rules, prefilling, lanes = self.rules, self.prefilling, self.rules.times.ranks
        count = len(self.running) if rules.mixes else 0
        budget = rules.budget * rules.stages - count * rules.queries / lanes
        loads, index, places = [0.0] * lanes, 0, 0.0
        while (free := budget - (load := loads[index % lanes])) >= 1:
            if index == len(prefilling) and not (
                admits and self.waiting and self._admit(free if load else math.inf)
            ):
                break
            prompt = prefilling[index]
            tokens = prompt[2] - prompt[1]
            if rules.chunks and tokens > free:
                tokens = free
            places += tokens * (prompt[1] + tokens / 2)
            prompt[1] += tokens
            prompt[3] = loads[index % lanes] = load + tokens
            index += 1
        if index:
            self._time_prompts(loads, index, places, count)
        return index > 0

    def _time_prompts(self, loads: list[float], prompts: int, places: float, count: int) -> None:
        """Time a step whose ranks have `loads` of prompt tokens, beside `count` decodes. `places`
        is the sum of those tokens' positions."""
        rules, lanes = self.rules, len(loads)
        tokens, together, turns, pieces = max(loads), sum(loads), 1, 1
        if rules.stages > 1:
            # Beside decodes, a micro-batch takes all the prompts that its budget has room for.
            budgets, on_rank = math.ceil(tokens / rules.budget), math.ceil(prompts / lanes)
            pieces = budgets if count else max(budgets, on_rank)
            pieces = min(pieces, rules.stages, pieces if rules.chunks else on_rank)
            turns = min(max(count, pieces), rules.stages)
        context, position, ranks = self.context / (count or 1), places / together, together / tokens
        tokens /= pieces
        sizes = count / turns, context, tokens, position, ranks
        time_s = rules.times.prompts_s(*sizes) * rules.stretch
        self.delay_s = rules.steps_ahead * self.each_s if self.running else 0.0
        if rules.stages > 1:
            stage_s = rules.stage_times.prompts_s(*sizes) * rules.stretch
            self.piece_tokens, self.piece_s = tokens, stage_s
            if count:  # the decodes wait for the last piece, unless more prompts fill in behind it
                last = self.prefilling[-1]
                drain_s = 0.0 if self.waiting or last[1] < last[2] else (pieces - 1) * stage_s
                time_s = max(time_s + drain_s, turns * stage_s)
                self.delay_s -= drain_s
            else:  # the first stage is free again before the last has finished
                self.delay_s += time_s - pieces * stage_s
                time_s = pieces * stage_s
        self.steps, self.end_s = int(count > 0), self.start_s + time_s
        tally = self.prompt_tally
        tally.steps += 1
        tally.time_s += time_s
        tally.requests += count / turns
        tally.context += self.context / turns if count else 0
        tally.tokens += tokens
        tally.position += tokens * position
        tally.ranks += ranks
        if not count and self.running:
            self.stall_s += time_s
            self.stalled = self.stalled or len(self.running)

    def _plan_decodes(self) -> None:
        rules, running, endings = self.rules, self.running, self.endings
        if not (count := len(running)):
            self.end_s, self.steps = None, 0
            return
        while running.get(endings[0][1], (-1,))[0] != endings[0][0]:  # it was preempted
            heappop(endings)
        most = (
            _RETRY_STEPS if self.waiting and rules.reserve[0] > rules.reserve[1] else _LONGEST_RUN
        )
        steps = min(endings[0][0] - self.step, most)
        if count > 1:
            steps = max(int(min(steps, (rules.room - self.held) / (count * rules.gain))), 1)
        turns = min(count, rules.stages)
        sizes = count / turns, self.context / count + steps * rules.gain / 2
        time_s = rules.times.decode(*sizes)
        if turns > 1:
            time_s = max(time_s, turns * rules.stage_times.decode(*sizes))
        self.steps, self.each_s = steps, time_s * rules.stretch
        self.end_s = self.start_s + steps * self.each_s

    def _preempt(self) -> bool:
        """Send requests back to the queue, until the next step has room."""
        rules, running, before = self.rules, self.running, len(self.running)
        while len(running) > 1 and self.held + len(running) * rules.gain > rules.room:
            newest = next(reversed(running))
            request = newest if rules.preempts_newest else min(running, key=self._progress)
            last, final_len = running.pop(request)
            length = final_len - (last - self.step) * rules.gain
            self._free(request, last, length)
            self.generated[request] = length - self.log.inputs[request]
            self.log.preempted[request] += 1
            self.waiting.appendleft(request)
            self.calm_since = self.step
        return len(running) < before

    def _progress(self, request: int) -> tuple[float, int]:
        """Order running requests by the tokens generated, and equals by the longer prompt first."""
        (last, final_len), prompt = self.running[request], self.log.inputs[request]
        return final_len - (last - self.step) * self.rules.gain - prompt, -prompt

    # Ending

    def _end_decodes(self, now_s: float, left: list[int]) -> None:
        running, endings, steps, gain = self.running, self.endings, self.steps, self.rules.gain
        count, gaps = len(running), self.log.gaps
        each_s, stalled = (now_s - self.start_s) / steps, min(self.stalled, count)
        gaps[round(GAP_BINS * math.log(each_s / gain))] += count * steps - stalled
        if stalled:
            gaps[round(GAP_BINS * math.log((each_s + self.stall_s) / gain))] += stalled
            self.stall_s, self.stalled = 0.0, 0
        grown = count * steps * gain
        if not self.mixed:
            tally, turns = self.decode_tally, min(count, self.rules.stages)
            tally.steps += steps
            tally.time_s += now_s - self.start_s
            tally.requests += count * steps / turns
            tally.context += (self.context + grown / 2) * steps / turns
        self.step += steps
        self.context += grown
        self.held += grown
        self.peak = max(self.peak, self.held)
        while endings and endings[0][0] <= self.step:
            last, request = heappop(endings)
            if running.get(request, (-1,))[0] == last:
                self._free(request, last, running.pop(request)[1])
                self.log.done_s[request] += now_s
                left.append(request)

    def _end_prompts(self, now_s: float, left: list[int]) -> None:
        unfinished = []
        for prompt in self.prefilling:
            if prompt[1] < prompt[2] - 1e-6:
                unfinished.append(prompt)
            else:
                pieces_before = max(math.ceil(prompt[3] / self.piece_tokens - 1e-9) - 1, 0)
                delay_s = max(self.delay_s + pieces_before * self.piece_s, 0)
                self._start_decoding(int(prompt[0]), now_s, delay_s, left)
        self.prefilling = unfinished

    def _start_decoding(self, request: int, now_s: float, delay_s: float, left: list[int]) -> None:
        """Its prefill has yielded a token. Its answer's delay is the same to the last one."""
        rules, log = self.rules, self.log
        if (generated := self.generated.pop(request, None)) is None:
            log.first_s[request], log.done_s[request] = now_s + delay_s, delay_s
        length = log.inputs[request] + (generated or 0)
        to_come = log.outputs[request] - 1 - (generated or 0) if rules.decodes else 0
        steps = math.ceil(to_come / rules.gain - 1e-9)
        self.context += length
        self.last_steps += (last := self.step + steps)
        if steps > 0:
            self.running[request] = last, length + steps * rules.gain
            heappush(self.endings, (last, request))
        else:
            self.peak = max(self.peak, self.held)
            self._free(request, last, length)
            log.done_s[request] += now_s
            left.append(request)

    def _free(self, request: int, last: int, length: float) -> None:
        rules, prompt = self.rules, self.log.inputs[request]
        self.held -= length - min(rules.cached * prompt, prompt - 1) + rules.state_tokens
        self.context -= length
        self.last_steps -= last
