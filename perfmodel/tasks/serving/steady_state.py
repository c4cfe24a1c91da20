"""The five modes in a steady state. A cycle is the steps that serve each running request once."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from perfmodel.arrays import Num, ceil, clip, masked, maximum, minimum, some, total, where
from perfmodel.constants import Constants
from perfmodel.lazy import cached_property
from perfmodel.tasks.serving.deployment import Deployment
from perfmodel.tasks.serving.kv_cache import KVCache
from perfmodel.tasks.serving.step import Load

_TAIL_WAVES = 0.5  # the last wave is on average half full, and takes as many steps as the others
_NO_TOKENS = 1e-6  # decoded after an output's only token: TPOT stays what a second would take


class Latencies(NamedTuple):
    ttft_s: Num
    tpot_s: Num
    e2e_s: Num  # one request's under concurrency; otherwise the whole batch's


def front_s(deployment: Deployment, constants: Constants, input_len: Num) -> Num:
    """A request's time in the server, outside the engine's steps. With separate pools it passes
    through a proxy and both pools' servers."""
    fixed_s = constants("serving.front_s", *deployment.engine.runtime)
    each_s = fixed_s + constants("serving.front_token_s") * input_len
    pooled = deployment.task.prefill_gpus is not None
    return 2 * each_s + constants("serving.proxy_s") if pooled else each_s


def steps_missed(deployment: Deployment, constants: Constants) -> Num:
    """Return the decode steps that a new prompt sits out, after the one in progress: those already
    scheduled, and those for which it is held until the other attention ranks have one."""
    engine = deployment.engine.serving
    held = (deployment.task.dp > 1) & engine.holds_prompts
    return engine.steps_ahead + where(held, constants("serving.balance_steps") - 1, 0)


def reserve_share(deployment: Deployment) -> Num:
    """Return the share of its usual reserve for outputs that the engine keeps in this layout."""
    return where(deployment.task.dp > 1, deployment.engine.serving.dp_reserve_share, 1.0)


@dataclass(eq=False)
class SteadyState:
    """Counts are those of the busiest replica. Each figure is worked out when first read."""

    deployment: Deployment
    constants: Constants

    @cached_property
    def cache(self) -> KVCache:
        return KVCache(self.deployment, self.constants)

    @property
    def mode(self) -> str:
        return self.deployment.task.mode

    @property
    def endless(self) -> bool:
        return self.mode == "offline" and self.deployment.task.batch is None

    @cached_property
    def _limit(self) -> Num | None:
        """The scheduler's cap on a replica's running requests."""
        most = self.deployment.max_seqs
        return None if most is None else most * self.deployment.task.dp

    @cached_property
    def offered(self) -> Num:
        """The requests that a replica is given."""
        deployment, task = self.deployment, self.deployment.task
        if task.batch is not None:
            return ceil(task.batch / deployment.replicas)
        if self._limit is None or not self.endless:
            return 1
        return clip(self.cache.max_requests * task.dp, 1, self._limit)

    @cached_property
    def batch(self) -> Num:
        """The requests of all replicas."""
        given = self.deployment.task.batch
        return self.offered * self.deployment.replicas if given is None else given

    @cached_property
    def scheduled(self) -> Num:
        """Those that would run at once, given the memory."""
        return self.offered if self._limit is None else minimum(self.offered, self._limit)

    @cached_property
    def admitted(self) -> Num:
        """Those that do. A model that does not fit is timed as if it did."""
        room = self.cache.max_requests * self.deployment.task.dp
        return where(room > 0, minimum(self.scheduled, room), self.scheduled)

    @cached_property
    def waves(self) -> Num:
        """Cycles that the offered requests take."""
        waves = self.offered / self.admitted
        if self.mode in ("static", "offline"):
            return waves + minimum(waves - 1, _TAIL_WAVES)
        return waves

    @cached_property
    def microbatches(self) -> Num:
        return clip(self.offered / self.waves, 1, self.deployment.task.pp)

    @cached_property
    def running(self) -> Num:
        """Requests in one micro-batch."""
        return maximum(self.offered / self.waves / self.microbatches, 1)

    @property
    def mixes(self) -> bool:
        return self.mode in ("concurrency", "offline") and self.deployment.engine.serving.mixes

    @cached_property
    def decoded(self) -> Num:
        """A request's tokens that come from decode steps: prefill yields the first."""
        tokens = self.deployment.task.output_len
        return tokens if self.mode == "decode" else maximum(tokens - 1, _NO_TOKENS)

    @cached_property
    def decode_steps(self) -> Num:
        """Those that one request takes part in."""
        steps = maximum(self.decoded / self.deployment.tokens_per_step, minimum(self.decoded, 1))
        return 0.0 if self.mode == "prefill" else steps

    @cached_property
    def ahead(self) -> Num:
        """Under concurrency, the other prompts that a request waits for.

        Mixed steps and unequal lengths stagger the requests. Otherwise those that start together
        end together, and come back together.
        """
        others = self.running * self.microbatches - 1
        if self.mixes or self.deployment.task.length_spread:
            return minimum(self.constants("serving.queue") * others**0.5, others)
        return self.constants("serving.wave_queue") * others

    @cached_property
    def _abreast(self) -> Num:
        """The micro-batches that hold prompts at one time. Where steps mix, the first to start
        takes all the prompts that have come."""
        if self.mode != "concurrency" or not some(self.deployment.task.pp > 1):
            return self.microbatches
        if self.mixes:
            return 1.0
        return clip((1 + self.ahead / 2) / self.deployment.task.dp, 1, self.microbatches)

    @cached_property
    def _returning(self) -> Num:
        """Under concurrency, the prompts that come in each step if none has to queue. A mixed step
        takes them all, as far as its budget goes. Each has waited out the step before it too."""
        return self.running * self.microbatches / (self.decode_steps + 2) if self.mixes else 0.0

    @cached_property
    def prompts(self) -> Load:
        """The prompt tokens of a step that has any."""
        deployment = self.deployment
        together = self.running
        if self.mode == "concurrency":
            together = maximum(1 + self.ahead / 2, self._returning) / self._abreast
        ranks = minimum(together, deployment.task.dp)
        each = together / ranks
        if self.mode in ("static", "prefill"):
            ranks = together / (each := ceil(each - 1e-9))
        tokens = minimum(each * deployment.new_tokens, deployment.chunk_tokens)
        return Load(deployment, self.constants, prompt_tokens=tokens, prompt_ranks=ranks)

    def _steps_for(self, prompts: Num) -> Num:
        """Return the steps that pass while each attention rank runs so many prompts."""
        return prompts * self.deployment.new_tokens / self.prompts.prompt_tokens * self._overlap

    @cached_property
    def _overlap(self) -> Num:
        """Chunks follow each other down a pipeline, and so fill its idle stages. A static batch
        also waits for the pipeline to fill, which the other modes keep going."""
        if not some((stages := self.deployment.task.pp) > 1):
            return 1.0
        tokens = self.deployment.new_tokens
        if self.mode == "static":
            tokens = tokens * self.running / self.prompts.prompt_ranks
        elif self.mode == "concurrency" and self.mixes:  # short answers bring more back at once
            together = maximum(1 + self.ahead / 2, self._returning)
            tokens = tokens * together / self.prompts.prompt_ranks
        chunks = maximum(tokens / self.deployment.chunk_tokens, 1)
        share = (chunks * self._abreast + stages - 1) / (chunks * stages)
        return share if self.mode == "static" else minimum(share, 1)

    @cached_property
    def prompt_steps(self) -> Num:
        """Steps of the cycle that hold prompts."""
        if self.mode == "decode":
            return 0.0
        prompts = self.running / self.prompts.prompt_ranks * (1 + self._recomputed)
        # No micro-batch overtakes another, so one without prompts waits behind those with some.
        return self._steps_for(prompts * (self.microbatches / self._abreast))

    @property
    def _recomputed(self) -> Num:
        """Prompts' worth of work that a request repeats. A queue fills the cache with prompts, and
        requests that grow in step then preempt as many tokens as they hold on average."""
        deployment, engine, task = self.deployment, self.deployment.engine, self.deployment.task
        if (
            self.mode not in ("concurrency", "offline")
            or engine.serving.reserves_output
            or task.length_spread
        ):
            return 0.0
        wanted = self._limit if self.endless and self._limit is not None else self.scheduled
        reserved = engine.serving.output_reserve[0] * reserve_share(deployment)
        unreserved = deployment.mean_generated * (1 - reserved)
        return masked(
            unreserved / deployment.new_tokens, (wanted > self.admitted) & (self.admitted > 1)
        )

    @cached_property
    def waiting_steps(self) -> Num:
        """Those of them that pass before a request's first token."""
        if self.mode not in ("concurrency", "offline"):
            return self.prompt_steps
        if self.mode == "concurrency":
            together = maximum(1 + self.ahead, 2 * self._returning)
            steps = self._steps_for(together / (self.prompts.prompt_ranks * self._abreast))
        else:  # only the first wave starts all at once
            steps = 0.0 if self.endless else self.prompt_steps / self.waves
        steps = maximum(steps, self._steps_for(1))
        # If prompts fill every step, they queue.
        return maximum(steps, self.prompt_steps - self.decode_steps) if self.mixes else steps

    @cached_property
    def _beside(self) -> Num:
        """The other requests that decode in a mixed step."""
        return (self.running - 1) * self.decode_steps / (self.decode_steps + self.waiting_steps)

    @cached_property
    def loads(self) -> dict[str, tuple[Load, Num]]:
        """Each kind of step, and how many the cycle has."""
        queries, plain = 1 + self.deployment.task.speculative_tokens, self.decode_steps
        found = {}
        if self.mixes:
            plain = maximum(plain + self.waiting_steps - self.prompt_steps, 0)
            mixed = replace(self.prompts, requests=self._beside, queries=queries)
            found["mixed"] = mixed, self.prompt_steps
        elif self.mode != "decode":
            found["prefill"] = self.prompts, self.prompt_steps
        if self.mode != "prefill":
            requests = 1 + self._beside if self.mixes else self.running
            found["decode"] = Load(self.deployment, self.constants, requests, queries), plain
        return found

    def latencies(self, steps_s: Sequence[Num]) -> Latencies:
        """From the time of each kind of step, in the order of `loads`."""
        cycle_s = total(
            x * count for x, (_, count) in zip(steps_s, self.loads.values(), strict=True)
        )
        wait_s = 0.0 if self.mode == "decode" else self.waiting_steps * steps_s[0]
        # By Little's law, a request spends decoding whatever it does not spend waiting.
        tpot_s, queued_s = (cycle_s - wait_s) / self.decoded, (self.waves - 1) * cycle_s
        if self.mode == "concurrency":  # it also waits for the step in progress, and the server
            missed = masked(steps_missed(self.deployment, self.constants), self.admitted > 1)
            ttft_s = queued_s + wait_s + (1 + missed) * steps_s[-1] + self.front_s
            return Latencies(ttft_s, tpot_s, ttft_s + tpot_s * self.decoded)
        if self.mode == "offline":
            return self._queue_latencies(steps_s, cycle_s)
        first_s = steps_s[-1] if self.mode == "decode" else wait_s
        return Latencies(queued_s + first_s, tpot_s, self.waves * cycle_s)

    def _queue_latencies(self, steps_s: Sequence[Num], cycle_s: Num) -> Latencies:
        """Return the means over a queue. A wave's requests get their first tokens one step's worth
        after another, so the mean one waits for half of the wave's prompts."""
        own_s = maximum(self._steps_for(1), 1) * steps_s[0]
        half_wave_s = (maximum(self.prompt_steps * steps_s[0], own_s) + own_s) / 2
        decoding_s = maximum(cycle_s - half_wave_s, self.decode_steps * steps_s[-1])
        if self.mixes:
            # It ends before the last of its wave. Later waves decode beside the next one's prompts.
            alone = 0.0 if self.endless else 1 / self.waves
            early_s = maximum(self.prompt_steps - 1, 0) / 2 * steps_s[-1]
            step_s = cycle_s / total(count for _, count in self.loads.values())
            decoding_s = alone * (decoding_s - early_s) + (1 - alone) * self.decode_steps * step_s
            decoding_s = minimum(decoding_s, self.decode_steps * maximum(*steps_s))
        # An endless queue has no start, so TTFT counts from when a request is taken from it.
        ttft_s = own_s if self.endless else (self.waves - 1) * cycle_s / 2 + half_wave_s
        tpot_s = maximum(decoding_s, self.decode_steps * steps_s[-1]) / self.decoded
        return Latencies(ttft_s, tpot_s, self.waves * cycle_s)

    @property
    def front_s(self) -> Num:
        return front_s(self.deployment, self.constants, self.deployment.task.input_len)

    def percentiles(self, steps_s: Sequence[Num], mean: Latencies) -> dict[str, Num]:
        """Return the percentiles, in ms. Equal requests have one TPOT. TTFT's tail is the last of
        the prompts that come together, and ITL's a step with prompts, or a run of them where they
        go first."""
        ttft_s, tpot_s, _ = mean
        last_s, stalled_s = ttft_s, steps_s[-1]
        share: Num = 0.0
        if self.mode in ("concurrency", "offline"):
            prompts_s, wait_s = self.prompt_steps * steps_s[0], self.waiting_steps * steps_s[0]
            if self.mode == "concurrency":
                last_s = ttft_s + clip(prompts_s - wait_s, 0, wait_s / 2 if self.mixes else wait_s)
            elif self.endless:  # its prompt straddles one more step
                last_s = ttft_s + steps_s[0]
            else:
                last_s = maximum(2 * ttft_s - steps_s[0], ttft_s)
            stalls = (
                self.prompt_steps
                if self.mixes
                else self.running * self.microbatches / (1 + self.ahead)
            )
            stalled_s = steps_s[0] if self.mixes else steps_s[-1] + prompts_s / stalls
            share = masked(stalls / maximum(self.decode_steps, 1), self.running > 1)
        tokens = self.deployment.tokens_per_step
        found = {"ttft_p50": ttft_s, "ttft_p99": last_s, "tpot_p50": tpot_s, "tpot_p99": tpot_s}
        for name, above in (("itl_p50", 0.5), ("itl_p99", 0.01)):
            gap_s = where(share > above, stalled_s, steps_s[-1]) / tokens
            found[name] = masked(gap_s, self.mode != "prefill")
        return {f"{name}_ms": time_s * 1e3 for name, time_s in found.items()}

    @cached_property
    def cached_requests(self) -> Num:
        """The requests whose caches an attention rank must hold at once. A queue can wait for room,
        and a prefill pool hands its caches on; a batch that runs together cannot."""
        dp = self.deployment.task.dp
        if self.mode in ("static", "decode"):
            return ceil(self.scheduled / dp)
        return where(self.cache.max_requests > 0, ceil(self.admitted / dp), 1)
