"""An attention rank's queue and KV cache: which requests it admits, and what they hold."""

import math
from collections import deque
from functools import lru_cache
from typing import TypeAlias, cast

from perfmodel.tasks.serving.replay.prefix_cache import CacheRules, PrefixCache
from perfmodel.tasks.serving.replay.prefixes import Path, Prefixes
from perfmodel.tasks.serving.replay.records import Log, SchedulerRules

_PATHS_KEPT = 256  # by a rank: most requests share one of a few prefixes
# Its request, its tokens done and in all, and its lane's load up to its end.
Prompt: TypeAlias = list[float]


class Rank:
    """One `of` a replica's. A single one stands for all its attention ranks, as lanes that take
    prompts in turn. A fixed share of each prompt is cached."""

    __slots__ = (
        *("rules", "log", "of", "lanes", "room", "max_running", "waiting", "loading", "prefilling"),
        *("generated", "count", "last_steps", "held", "context", "calm_since", "admits"),
        "queued_tokens",
    )

    def __init__(self, rules: SchedulerRules, log: Log, of: int) -> None:
        self.rules, self.log, self.lanes = rules, log, rules.times.ranks // of
        self.of = float(of)
        self.room, self.max_running = rules.room / of, rules.max_running / of
        self.waiting: deque[int] = deque()
        self.loading: deque[tuple[float, Prompt]] = deque()  # from the host, with when each is in
        self.prefilling: list[Prompt] = []
        self.generated: dict[int, float] = {}  # by requests that were preempted
        self.count = self.last_steps = 0  # of running requests, and the sum of their last steps
        self.held = self.context = 0.0  # tokens; `context` is summed over running requests
        self.queued_tokens = 0  # of the prompts that are waiting
        self.calm_since = 0  # the step of its last preemption
        self.admits = True

    @property
    def in_flight(self) -> int:
        return len(self.waiting) + len(self.loading) + len(self.prefilling) + self.count

    @property
    def has_more_prompts(self) -> bool:
        """Whether any are left after the step that is planned."""
        last = self.prefilling[-1:]
        return bool(self.waiting or (last and last[0][1] < last[0][2]))

    def enqueue(self, request: int) -> None:
        self.waiting.append(request)
        self.queued_tokens += self.log.inputs[request]

    def found(self, request: int) -> tuple[float, float]:
        """Return its tokens that need not be computed, and those that take no further room."""
        rules, prompt = self.rules, self.log.inputs[request]
        if not (rules.cached or rules.history):
            return 0.0, 0.0
        shared = min(rules.cached * prompt, prompt - 1)
        return min(shared + rules.history * prompt, prompt - 1), shared

    def admit(self, free_tokens: float, now_s: float, step: int) -> bool:
        """Give the first in the queue its place in the cache, if there is one."""
        if not (self.admits and self.waiting):
            return False
        rules, log, request = self.rules, self.log, self.waiting[0]
        inside = self.count + len(self.prefilling) + len(self.loading)
        if inside and inside >= self.max_running:
            return False
        cached, shared = self.found(request)
        length = log.inputs[request] + self.generated.get(request, 0)
        need = length - shared + rules.state_tokens
        spare = self.room - self.held - need - self.count * rules.gain
        if rules.reserve[0]:
            first, last, steps = rules.reserve
            to_come = (self.last_steps - step * self.count) * rules.gain
            share = max(first + (last - first) * (step - self.calm_since) / steps, last)
            admitted = [*self.prefilling, *(prompt for _, prompt in self.loading)]
            to_come += sum([log.outputs[int(each[0])] for each in admitted])
            spare -= share * to_come + log.outputs[request]
        if (inside and spare < 0) or (not rules.chunks and length - cached > free_tokens):
            return False
        if request not in self.generated:
            log.admitted_s[request] = now_s
        self.queued_tokens -= log.inputs[request]
        self._start([self.waiting.popleft(), cached, length, 0.0], shared, now_s)
        self.held += need
        return True

    def _start(self, prompt: Prompt, shared: float, now_s: float) -> None:
        self.prefilling.append(prompt)

    def fill(self, loads: list[float], now_s: float, step: int) -> tuple[int, float]:
        """Fill a step's budget in order of arrival, and add each lane's tokens to `loads`. Return
        the number of prompts, and the sum of their tokens' positions."""
        rules, prefilling, loading, lanes = self.rules, self.prefilling, self.loading, self.lanes
        while loading and loading[0][0] <= now_s:
            prefilling.append(loading.popleft()[1])
        budget = rules.budget * rules.stages
        if rules.mixes:
            budget -= self.count * rules.queries / lanes
        own, index, places = [0.0] * lanes, 0, 0.0
        while (free := budget - (load := own[index % lanes])) >= 1:
            if index == len(prefilling):
                if self.waiting and self.admit(free if load else math.inf, now_s, step):
                    continue
                break
            prompt = prefilling[index]
            tokens = prompt[2] - prompt[1]
            if rules.chunks and tokens > free:
                tokens = free
            places += tokens * (prompt[1] + tokens / 2)
            prompt[1] += tokens
            prompt[3] = own[index % lanes] = load + tokens
            index += 1
        loads += own
        return index, places

    def free(self, request: int, last_step: int, length: float) -> None:
        """A running request leaves, `length` tokens long."""
        shared = self._release(request, length)
        self.held -= length - shared + self.rules.state_tokens
        self.context -= length
        self.last_steps -= last_step
        self.count -= 1

    def _release(self, request: int, length: float) -> float:
        """Return its tokens that stay in use."""
        cached, prompt = self.rules.cached, self.log.inputs[request]
        return cached and min(cached * prompt, prompt - 1)

    def preempt(self, request: int, last_step: int, length: float, step: int) -> None:
        self.free(request, last_step, length)
        self.generated[request] = length - self.log.inputs[request]
        self.log.preempted[request] += 1
        self.waiting.appendleft(request)
        self.queued_tokens += self.log.inputs[request]
        self.calm_since = step


class CachingRank(Rank):
    """Its cache keeps what requests leave. Room is only made when the cache is read or written,
    since what running requests hold can only have grown in between."""

    __slots__ = (
        *("cache_rules", "gpu", "host", "host_room", "link_free_s", "paths"),
        *("last_run", "owner", "path_to"),
    )

    def __init__(self, rules: SchedulerRules, log: Log, of: int) -> None:
        super().__init__(rules, log, of)
        self.cache_rules, prefixes = cast(CacheRules, rules.cache), cast(Prefixes, log.prefixes)
        self.last_run, self.owner = prefixes.last_run.data, prefixes.owner.data
        self.path_to = lru_cache(_PATHS_KEPT)(prefixes.path_to)
        self.host_room, self.link_free_s = self.cache_rules.host_tokens / of, 0.0
        self.gpu = PrefixCache(rules.state_tokens)
        # A tier that is written through, and no larger than the GPU's, has nothing to add.
        self.host = PrefixCache(rules.state_tokens) if self.host_room > self.room else None
        self.paths: dict[int, tuple[Path, int]] = {}  # of the requests that are here

    def runs(self, request: int) -> tuple[Path, int]:
        """Return a request's shared runs, and its own."""
        return self.path_to(self.last_run[request]), ~self.owner[request]

    def enqueue(self, request: int) -> None:
        super().enqueue(request)
        self.paths[request] = self.runs(request)

    def remembered(self, path: Path, own: int) -> tuple[float, float]:
        """Return the leading tokens that either tier has, and those that are in use."""
        self._evict()
        return (self.host or self.gpu).found(path, own)

    def found(self, request: int) -> tuple[float, float]:
        self._evict()
        path, own = self.paths[request]
        tokens, shared = (self.host or self.gpu).found(path, own)
        return self._usable(request, tokens), shared

    def _usable(self, request: int, tokens: float) -> float:
        """Its last token is always computed, since that gives the next."""
        if tokens > (length := self.log.inputs[request]) - 1:
            tokens = min(tokens, length + self.generated.get(request, 0) - 1)
        return tokens - tokens % self.cache_rules.block_tokens

    def _start(self, prompt: Prompt, shared: float, now_s: float) -> None:
        """What only the host has is loaded while steps go on, one request after another."""
        log, request, from_host = self.log, int(prompt[0]), 0.0
        path, own = self.paths[request]
        if self.host:
            if (on_gpu := self._usable(request, self.gpu.found(path, own)[0])) < prompt[1]:
                from_host = prompt[1] - on_gpu
            self.host.take(path, own)
        self.gpu.take(path, own)
        if request not in self.generated:
            log.hits[request], log.host_hits[request] = prompt[1], from_host
            log.shared_tokens += shared if shared < prompt[1] else prompt[1]
        if from_host:
            load_s = (from_host + self.gpu.state_tokens) * self.cache_rules.load_token_s
            self.link_free_s = max(self.link_free_s, now_s) + load_s
            self.loading.append((self.link_free_s, prompt))
        else:
            self.prefilling.append(prompt)

    def _release(self, request: int, length: float) -> float:
        self._evict()
        path, own = self.paths.pop(request)
        if self.host:
            self.host.release(path, own, length)
        return self.gpu.release(path, own, length)

    def preempt(self, request: int, last_step: int, length: float, step: int) -> None:
        super().preempt(request, last_step, length, step)
        self.paths[request] = self.runs(request)

    def _evict(self) -> None:
        if self.gpu.idle_tokens > self.room - self.held:
            self.gpu.evict_to(self.room - self.held)
        if self.host and self.host.idle_tokens > self.host_room - self.held:
            self.host.evict_to(self.host_room - self.held)
