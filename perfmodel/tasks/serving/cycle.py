"""The five modes, as one cycle: the steps in which a replica serves each running request once."""

from dataclasses import dataclass
from functools import cached_property

from perfmodel.arrays import Num, ceil, clip, maximum, minimum, total, where
from perfmodel.constants import Constants
from perfmodel.tasks.pricing import Pricing
from perfmodel.tasks.schedule import Scheduler
from perfmodel.tasks.serving.costs import serving_costs
from perfmodel.tasks.serving.deployment import Deployment
from perfmodel.tasks.serving.memory import Budget
from perfmodel.tasks.serving.placing import Load, Placer
from perfmodel.tasks.serving.step import EngineStep

_OFFLINE_SEQS = 2048  # running on one attention rank, where nothing else limits them
_TAIL_WAVES = 0.5  # the last wave is on average half full, and takes as many steps as the others
_NO_TOKENS = 1e-6  # decoded after an output's only token: TPOT stays what a second would take


@dataclass(eq=False)
class Cycle:
    """Counts are those of the busiest replica. Each figure is worked out when first read."""

    deployment: Deployment
    constants: Constants

    @cached_property
    def budget(self) -> Budget:
        return Budget(self.deployment, self.constants)

    @cached_property
    def pricing(self) -> Pricing:
        return Pricing(serving_costs(self.deployment, self.constants))

    @property
    def mode(self) -> str:
        return self.deployment.task.mode

    @property
    def endless(self) -> bool:
        return self.mode == "offline" and self.deployment.task.batch is None

    @cached_property
    def _limit(self) -> Num | None:
        """The scheduler's cap on a replica's running requests."""
        task = self.deployment.task
        if task.max_num_seqs is not None:
            return task.max_num_seqs * task.dp
        return _OFFLINE_SEQS * task.dp if self.mode == "offline" else None

    @cached_property
    def offered(self) -> Num:
        """The requests that a replica is given."""
        deployment, task = self.deployment, self.deployment.task
        if task.batch is not None:
            return ceil(task.batch / deployment.replicas)
        if self._limit is None or not self.endless:
            return 1
        return clip(self.budget.max_requests * task.dp, 1, self._limit)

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
        room = self.budget.max_requests * self.deployment.task.dp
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
        return self.mode in ("concurrency", "offline") and self.deployment.engine.mixes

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

        Mixed steps stagger the requests. Where prompts go first, requests that start together
        end together, and come back together.
        """
        others = self.running - 1
        if self.mixes:
            return minimum(self.constants("serving.queue") * others**0.5, others)
        return self.constants("serving.wave_queue") * others

    @cached_property
    def prompts(self) -> Load:
        """The prompt tokens of a step that has any."""
        deployment = self.deployment
        together = 1 + self.ahead / 2 if self.mode == "concurrency" else self.running
        ranks = minimum(together, deployment.task.dp)
        each = together / ranks
        if self.mode in ("static", "prefill"):
            ranks = together / (each := ceil(each - 1e-9))
        tokens = minimum(each * deployment.new_tokens, deployment.chunk_tokens)
        return Load(prompt_tokens=tokens, prompt_ranks=ranks)

    def _steps_for(self, prompts: Num) -> Num:
        return prompts * self.deployment.new_tokens / self.prompts.prompt_tokens

    @cached_property
    def prompt_steps(self) -> Num:
        """Steps of the cycle that hold prompts."""
        if self.mode == "decode":
            return 0.0
        return self._steps_for(self.running / self.prompts.prompt_ranks)

    @cached_property
    def waiting_steps(self) -> Num:
        """Those of them that pass before a request's first token."""
        if self.mode not in ("concurrency", "offline"):
            return self.prompt_steps
        if self.mode == "concurrency":
            steps = self._steps_for((1 + self.ahead) / self.prompts.prompt_ranks)
        else:  # only the first wave starts all at once
            steps = 0.0 if self.endless else self.prompt_steps / self.waves
        steps = maximum(steps, self._steps_for(1))
        # If prompts fill every step, they queue.
        return maximum(steps, self.prompt_steps - self.decode_steps) if self.mixes else steps

    @cached_property
    def _beside(self) -> Num:
        """The other requests that decode in a mixed step."""
        return (self.running - 1) * self.decode_steps / (self.decode_steps + self.waiting_steps)

    def _step(self, name: str, decodes: Num, prompts: Load) -> EngineStep:
        queries = 1 + self.deployment.task.speculative_tokens
        load = Load(decodes, queries, prompts.prompt_tokens, prompts.prompt_ranks)
        placer = Placer(self.deployment, load, self.constants)
        return EngineStep(name, placer, self.microbatches, Scheduler(self.pricing))

    @cached_property
    def prompt_step(self) -> EngineStep:
        if self.mixes:
            return self._step("mixed", self._beside, self.prompts)
        return self._step("prefill", 0.0, self.prompts)

    @cached_property
    def decode_step(self) -> EngineStep:
        return self._step("decode", 1 + self._beside if self.mixes else self.running, Load())

    @cached_property
    def steps(self) -> list[tuple[EngineStep, Num]]:
        """Each kind of step, and how many the cycle has."""
        plain = self.decode_steps
        if self.mixes:
            plain = maximum(plain + self.waiting_steps - self.prompt_steps, 0)
        found = [] if self.mode == "decode" else [(self.prompt_step, self.prompt_steps)]
        return found if self.mode == "prefill" else [*found, (self.decode_step, plain)]

    @cached_property
    def time_s(self) -> Num:
        return total(step.time_s * count for step, count in self.steps)

    @cached_property
    def _wait_s(self) -> Num:
        return 0.0 if self.mode == "decode" else self.waiting_steps * self.prompt_step.time_s

    @cached_property
    def tpot_s(self) -> Num:
        """By Little's law, a request spends decoding whatever it does not spend waiting."""
        return (self.time_s - self._wait_s) / self.decoded

    @cached_property
    def ttft_s(self) -> Num:
        queued_s = (self.waves - 1) * self.time_s
        if self.mode == "decode":
            return queued_s + self.decode_step.time_s
        if self.mode == "concurrency":  # it also waits for the step in progress, and the server
            held = (self.deployment.task.dp > 1) & self.deployment.engine.holds_prompts
            steps = where(held, self.constants("serving.balance_steps"), 1)
            front_s = steps * self.decode_step.time_s + self.constants("serving.front_s")
            return queued_s + self._wait_s + front_s
        if self.mode == "offline":  # the mean over the queue
            return queued_s / 2 + self._wait_s
        return queued_s + self._wait_s

    @cached_property
    def e2e_s(self) -> Num:
        """One request's latency under concurrency; otherwise the whole batch's."""
        if self.mode == "concurrency":
            return self.ttft_s + self.tpot_s * self.decoded
        return self.waves * self.time_s
