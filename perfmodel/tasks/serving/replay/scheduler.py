"""One replica's scheduler: chunked prefill, decode and preemption, under continuous batching.

A run of decode steps in which no request joins or leaves is one event. Its attention ranks take
each step together; each admits its own requests.

These methods run several times for each request, so they compare where `min` or `max` would read
better: a call to one takes as long as five lines here.
"""

import math
from heapq import heappop, heappush

from perfmodel.tasks.serving.replay.ranks import CachingRank, Rank
from perfmodel.tasks.serving.replay.records import Log, SchedulerRules, Tally

_LONGEST_RUN = 256  # decode steps; all of a run's take the time of its middle one
_RETRY_STEPS = 16  # after which a shrinking reserve may admit another request
_GONE = (-1,)  # the last step of a request that is not running


class Replica:
    __slots__ = (
        *("rules", "log", "prompt_tally", "decode_tally", "ranks", "pending", "running"),
        *("endings", "step", "start_s", "end_s", "each_s", "steps", "mixed", "delay_s"),
        *("stall_s", "stalled", "peak", "piece_tokens", "piece_s", "mean_context"),
    )

    def __init__(
        self, rules: SchedulerRules, log: Log, tallies: tuple[Tally, Tally], routed: bool = False
    ) -> None:
        """Unless requests are `routed` to attention ranks, they spread evenly over them."""
        self.rules, self.log = rules, log
        self.prompt_tally, self.decode_tally = tallies
        kind = CachingRank if rules.cache and log.prefixes else Rank
        count = rules.times.ranks if routed else 1
        self.ranks = [kind(rules, log, count) for _ in range(count)]
        self.pending = 0  # requests that are here, and not running
        self.running: dict[int, tuple[int, float, Rank]] = {}  # its last step, and its length then
        self.endings: list[tuple[int, int]] = []  # a heap of last steps, with their requests
        self.step = 0
        self.peak = 0.0  # tokens, as if all ranks held what the fullest does
        # The event in progress: some decode steps, or one with prompts.
        self.start_s = self.each_s = self.delay_s = self.stall_s = self.mean_context = 0.0
        self.piece_tokens, self.piece_s = math.inf, 0.0  # its prompts go down a pipeline in pieces
        self.end_s: float | None = None
        self.steps = self.stalled = 0
        self.mixed = False

    def arrive(self, request: int, rank: Rank, now_s: float) -> bool:
        """Returns whether `end_s` has moved: it wakes, or its run of decode steps ends sooner."""
        rank.enqueue(request)
        self.pending += 1
        if self.end_s is None or (self.end_s > now_s and not (self.steps or self.mixed)):
            self.end_s, self.steps, self.mixed = now_s, 0, False
            return True
        if self.steps < 2 or len(rank.waiting) > 1:
            return False
        if (steps := math.ceil((now_s - self.start_s) / self.each_s) or 1) >= self.steps:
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
        rules, self.start_s = self.rules, now_s
        for rank in self.ranks:
            has_room = rank.held + rank.count * rules.gain <= rank.room
            rank.admits = has_room or not self._preempt(rank)
            while not rules.prefills and rank.waiting and rank.admit(math.inf, now_s, self.step):
                self._start_decoding(int(rank.prefilling.pop()[0]), rank, now_s, 0.0, left)
        self.mixed = rules.prefills and self.pending > 0 and self._plan_prompts()
        if not self.mixed:
            self._plan_decodes()
        return left

    # Planning

    def _plan_prompts(self) -> bool:
        """Fill each rank's budget. Prompts and their chunks follow each other down a pipeline."""
        rules, prompts, places = self.rules, 0, 0.0
        loads: list[float] = []
        for rank in self.ranks:
            if rank.waiting or rank.prefilling or rank.loading:
                own_prompts, own_places = rank.fill(loads, self.start_s, self.step)
                prompts, places = prompts + own_prompts, places + own_places
        if prompts:
            self._time_prompts(loads, prompts, places, len(self.running) if rules.mixes else 0)
        return prompts > 0

    def _context(self, count: int) -> float:
        """Return the context at which `count` decodes, spread evenly, read as much of the cache as
        the busiest rank does."""
        if len(ranks := self.ranks) == 1:
            return ranks[0].context / count
        return max([rank.context for rank in ranks]) / max(count / len(ranks), 1)

    def _time_prompts(self, loads: list[float], prompts: int, places: float, count: int) -> None:
        """Time a step whose ranks have `loads` of prompt tokens, beside `count` decodes. `places`
        is the sum of those tokens' positions."""
        rules, lanes = self.rules, len(loads)
        tokens, together = (loads[0], loads[0]) if lanes == 1 else (max(loads), sum(loads))
        turns = pieces = 1
        if (stages := rules.stages) > 1:
            # Beside decodes, a micro-batch takes all the prompts that its budget has room for.
            budgets, on_rank = math.ceil(tokens / rules.budget), math.ceil(prompts / lanes)
            pieces = budgets if count or budgets > on_rank else on_rank
            most = stages if rules.chunks or stages < on_rank else on_rank
            pieces = pieces if pieces < most else most
            turns = stages if count > stages else count if count > pieces else pieces
        context = self._context(count) if count else 0.0
        position, ranks = places / together, together / tokens
        tokens /= pieces
        decodes = count / turns
        time_s = rules.times.prompts_s(decodes, context, tokens, position, ranks) * rules.stretch
        self.delay_s = rules.steps_ahead * self.each_s if self.running else 0.0
        if stages > 1:
            stage_s = rules.stage_times.prompts_s(decodes, context, tokens, position, ranks)
            stage_s *= rules.stretch
            self.piece_tokens, self.piece_s = tokens, stage_s
            if count:  # the decodes wait for the last piece, unless more prompts fill in behind it
                drains = pieces > 1 and not any(rank.has_more_prompts for rank in self.ranks)
                drain_s = (pieces - 1) * stage_s if drains else 0.0
                if (time_s := time_s + drain_s) < turns * stage_s:
                    time_s = turns * stage_s
                self.delay_s -= drain_s
            else:  # the first stage is free again before the last has finished
                self.delay_s += time_s - pieces * stage_s
                time_s = pieces * stage_s
        self.steps, self.end_s = 1 if count else 0, self.start_s + time_s
        tally = self.prompt_tally
        tally.steps += 1
        tally.time_s += time_s
        tally.requests += decodes
        tally.context += context * count / turns
        tally.tokens += tokens
        tally.position += tokens * position
        tally.ranks += ranks
        if not count and self.running:
            self.stall_s += time_s
            self.stalled = self.stalled or len(self.running)

    def _plan_decodes(self) -> None:
        rules, running, endings = self.rules, self.running, self.endings
        loaded_s, most = math.inf, _LONGEST_RUN  # when a prompt's cache is next in from the host
        for rank in self.ranks:
            if rank.count > 1 and (spare := rank.room - rank.held) < most * rank.count * rules.gain:
                most = max(int(spare / (rank.count * rules.gain)), 1)
            if rank.waiting and rules.reserve[0] > rules.reserve[1]:
                most = min(most, _RETRY_STEPS)
            if rank.loading:
                loaded_s = min(loaded_s, rank.loading[0][0])
        if not (count := len(running)):
            self.end_s, self.steps = None if loaded_s == math.inf else loaded_s, 0
            return
        while running.get(endings[0][1], _GONE)[0] != endings[0][0]:  # it was preempted
            heappop(endings)
        steps = to_go if (to_go := endings[0][0] - self.step) < most else most
        turns = count if count < rules.stages else rules.stages
        self.mean_context = self._context(count)
        context = self.mean_context + steps * rules.gain / 2
        time_s = rules.times.decode(count / turns, context)
        if turns > 1:
            busy_s = turns * rules.stage_times.decode(count / turns, context)
            time_s = busy_s if busy_s > time_s else time_s
        self.each_s = time_s * rules.stretch
        if loaded_s < self.start_s + steps * self.each_s:
            steps = max(math.ceil((loaded_s - self.start_s) / self.each_s), 1)
        self.steps, self.end_s = steps, self.start_s + steps * self.each_s

    def _preempt(self, rank: Rank) -> bool:
        """Send a rank's requests back to its queue, until the next step has room."""
        rules, running, before = self.rules, self.running, rank.count
        while rank.count > 1 and rank.held + rank.count * rules.gain > rank.room:
            if rules.preempts_newest:
                request = next(x for x in reversed(running) if running[x][2] is rank)
            else:
                request = min((x for x in running if running[x][2] is rank), key=self._progress)
            last, final_len, _ = running.pop(request)
            rank.preempt(request, last, final_len - (last - self.step) * rules.gain, self.step)
            self.pending += 1
        return rank.count < before

    def _progress(self, request: int) -> tuple[float, int]:
        """Order running requests by the tokens generated, and equals by the longer prompt first."""
        (last, final_len, _), prompt = self.running[request], self.log.inputs[request]
        return final_len - (last - self.step) * self.rules.gain - prompt, -prompt

    # Ending

    def _end_decodes(self, now_s: float, left: list[int]) -> None:
        running, endings, steps, gain = self.running, self.endings, self.steps, self.rules.gain
        count, log = len(running), self.log
        each_s, stalled = (now_s - self.start_s) / steps, self.stalled and min(self.stalled, count)
        log.gaps_s.append(each_s / gain)
        log.gap_counts.append(count * steps - stalled)
        if stalled:
            log.gaps_s.append((each_s + self.stall_s) / gain)
            log.gap_counts.append(stalled)
            self.stall_s, self.stalled = 0.0, 0
        if not self.mixed:
            tally, stages = self.decode_tally, self.rules.stages
            turns = count if count < stages else stages
            tally.steps += steps
            tally.time_s += now_s - self.start_s
            tally.requests += count * steps / turns
            tally.context += (self.mean_context + steps * gain / 2) * count * steps / turns
        self.step = step = self.step + steps
        for rank in self.ranks:
            rank.context += (grown := rank.count * steps * gain)
            rank.held = held = rank.held + grown
            if held * rank.of > self.peak:
                self.peak = held * rank.of
        while endings and endings[0][0] <= step:
            last, request = heappop(endings)
            if running.get(request, _GONE)[0] == last:
                _, length, rank = running.pop(request)
                rank.free(request, last, length)
                log.done_s[request] += now_s
                left.append(request)

    def _end_prompts(self, now_s: float, left: list[int]) -> None:
        for rank in self.ranks:
            if not (prompts := rank.prefilling):
                continue
            rank.prefilling = []
            for prompt in prompts:
                if prompt[1] < prompt[2] - 1e-6:
                    rank.prefilling.append(prompt)
                    continue
                delay_s = self.delay_s
                if prompt[3] > self.piece_tokens:  # it waits for the pieces before its own
                    delay_s += (math.ceil(prompt[3] / self.piece_tokens - 1e-9) - 1) * self.piece_s
                self._start_decoding(int(prompt[0]), rank, now_s, delay_s * (delay_s > 0), left)

    def _start_decoding(
        self, request: int, rank: Rank, now_s: float, delay_s: float, left: list[int]
    ) -> None:
        """Its prefill has yielded a token. Its answer's delay is the same to the last one."""
        rules, log = self.rules, self.log
        if (generated := rank.generated.pop(request, None)) is None:
            log.first_s[request], log.done_s[request] = now_s + delay_s, delay_s
        length = log.inputs[request] + (generated or 0)
        to_come = log.outputs[request] - 1 - (generated or 0) if rules.decodes else 0
        steps = math.ceil(to_come / rules.gain - 1e-9)
        self.pending -= 1
        rank.count += 1
        rank.context += length
        rank.last_steps += (last := self.step + steps)
        if steps > 0:
            self.running[request] = last, length + steps * rules.gain, rank
            heappush(self.endings, (last, request))
        else:
            if rank.held * rank.of > self.peak:
                self.peak = rank.held * rank.of
            rank.free(request, last, length)
            log.done_s[request] += now_s
            left.append(request)
