"""The trainer's side of a step: the cases that score and update, and what each model keeps."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from perfmodel.arrays import Num, largest, masked, total
from perfmodel.constants import Constants
from perfmodel.costs.base import CostModel
from perfmodel.lazy import cached_property
from perfmodel.models.structure import Model
from perfmodel.tasks.rl.job import RLJob
from perfmodel.tasks.training.config import Task
from perfmodel.tasks.training.job import Job, make_job
from perfmodel.tasks.training.metrics import Training

_OF_BACKWARD = {
    **{"recompute": "none", "recompute_layers": None, "fused_loss": False},
    **{"offload_optimizer": False, "offload_activations": False, "ep_overlap": False},
    **{"pp_schedule": "1f1b"},
}


class Kept(NamedTuple):
    """What one GPU holds of a model between its passes."""

    weights_bytes: Num
    optimizer_bytes: Num = 0.0  # with the gradients, where their buffers stay


@dataclass(eq=False)
class TrainerCase(Training):
    """A forward pass or an optimizer step, with what its neighbours in a graph ask of it."""

    losses: Mapping[str, str]  # by trainer, where the RL framework brings its own kernel

    @cached_property
    def asked(self) -> Job:
        job = make_job(self.model, self.system, self.given, self.cost_model.framework)
        rules = job.conventions
        loss = self.losses.get(rules.name, rules.kernels.loss)
        kernels = rules.kernels.model_copy(update={"loss": loss})
        return replace(job, conventions=rules.model_copy(update={"kernels": kernels}))

    @cached_property
    def kept(self) -> Kept:
        """On its fullest stage."""
        stages = self.workload.partition.representatives
        states = [(self.memory_use.tensors.state(x).device, x.weight > 0) for x in stages]

        def held(*purposes: str) -> Num:
            return largest(masked(total(x.get(k, 0.0) for k in purposes), on) for x, on in states)

        frees = self.conventions.kernels.frees_gradients
        return Kept(held("weights"), held("optimizer", *(() if frees else ("gradients",))))

    @property
    def outside_bytes(self) -> Num:
        """Its CUDA context and its communicators, which no offload frees."""
        return self.memory_use.outside_bytes(self.workload.partition.representatives[0])

    @property
    def host_bytes(self) -> Num:
        return self.memory_use.host_bytes

    @cached_property
    def step_flops(self) -> Num:
        figures, peak_flops = self.columns(), self.system.gpu.peak_flops(self.task.precision)
        return figures["mfu"] * figures["step_time_s"] * peak_flops * self.system.num_devices


@dataclass(frozen=True, eq=False)
class Trainer:
    """All its models share one layout, whose degrees may be arrays."""

    job: RLJob
    task: Task  # of one optimizer step
    cost_model: CostModel
    constants: Constants

    def _case(self, model: Model, task: Task) -> TrainerCase:
        system, losses = self.job.pools[1].system, self.job.habits["losses"]
        return TrainerCase(model, system, task, self.cost_model, self.constants, losses)

    def _scoring(self, update: TrainerCase) -> TrainerCase:
        """Return a forward pass over all the step's samples, as a trained model runs it."""
        task = update.task
        keys = {"type": "inference", "global_batch": self.job.task.samples_per_step}
        return self._case(update.model, task.model_copy(update=keys | _OF_BACKWARD))

    @cached_property
    def update(self) -> TrainerCase:
        return self._case(self.job.model, self.task)

    @cached_property
    def logprob(self) -> TrainerCase:
        return self._scoring(self.update)

    @property
    def has_adapters(self) -> bool:
        return self.task.lora_rank is not None

    @cached_property
    def reference(self) -> TrainerCase | None:
        if (model := self.job.reference) is None:
            return None
        if model is self.job.model and not self.has_adapters:
            return self.logprob
        plain = self.task.model_copy(update={"lora_rank": None, "lora_targets": ()})
        return self._scoring(self._case(model, plain))

    @property
    def shares_reference(self) -> bool:
        """Whether the reference is the policy with its adapters switched off."""
        return self.has_adapters and self.job.reference is self.job.model

    @cached_property
    def critic_update(self) -> TrainerCase | None:
        if (model := self.job.critic) is None:
            return None
        return self.update if model is self.job.model else self._case(model, self.task)

    @cached_property
    def values(self) -> TrainerCase | None:
        if self.critic_update is self.update:
            return self.logprob
        return self.critic_update and self._scoring(self.critic_update)

    @property
    def optimizer_steps(self) -> Num:
        task = self.job.task
        return task.ppo_epochs * task.samples_per_step / self.update.job.global_batch
