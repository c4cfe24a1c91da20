"""One RL step, as a graph of phases.

Synchronous, the phases follow each other. With staleness the engines generate a later step's
responses while the trainer works, and the two meet only to synchronise weights.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from perfmodel.arrays import GIB, Num, total
from perfmodel.constants import Constants
from perfmodel.lazy import cached_property
from perfmodel.parallel.stages import total_layers
from perfmodel.results.evaluation import step_time_s
from perfmodel.tasks.phases.graph import JobPhase, PhaseGraph
from perfmodel.tasks.rl.rollout import Rollout
from perfmodel.tasks.rl.trainer import Trainer, TrainerCase
from perfmodel.tasks.rl.transfers import WeightSync, host_copy_s

_RUNTIME = "trainer runtime"
_BUCKET_BYTES = 2 * GIB  # of gathered weights: verl's update_weights_bucket_megabytes


@dataclass(frozen=True, eq=False)
class TrainerPhases:
    """The phases that run on the trainer's GPUs."""

    sync: WeightSync
    constants: Constants  # those of RL itself may be arrays, and differ from the trainer's

    @property
    def trainer(self) -> Trainer:
        return self.sync.trainer

    @cached_property
    def state(self) -> dict[str, dict[str, Num]]:
        """What each model keeps on a GPU, by name."""
        trainer, found = self.trainer, {}
        for name, case in ("policy", trainer.update), ("critic", trainer.critic_update):
            if case is not None:
                weights, optimizer = case.kept
                found[name] = {f"{name} weights": weights, f"{name} optimizer": optimizer}
        if trainer.reference and not trainer.shares_reference:
            found["reference"] = {"reference weights": trainer.reference.kept.weights_bytes}
        return found

    @cached_property
    def trained_state(self) -> dict[str, Num]:
        return self.state["policy"] | self.state.get("critic", {})

    @cached_property
    def runtime(self) -> dict[str, Num]:
        return {_RUNTIME: self.trainer.update.outside_bytes}

    @property
    def beside_engine_bytes(self) -> Num:
        """What stays on a GPU while an engine generates there."""
        stays = self.runtime | ({} if self.trainer.job.offloads else self.trained_state)
        return total(stays.values())

    @property
    def moves_in_phases(self) -> bool:
        """Whether each phase fetches what it needs from the host, and puts it back."""
        return self.trainer.job.offloads and self.trainer.job.habits["moves_in_phases"]

    def copy_s(self, size_bytes: Num) -> Num:
        return host_copy_s(self.trainer.job, size_bytes, self.constants)

    def _phase(self, name: str, case: TrainerCase, owner: str, steps: Num = 1.0) -> JobPhase:
        job, trains = self.trainer.job, case.task.trains
        needs = {x: size for x, size in self.state[owner].items() if trains or "weights" in x}
        # A reference waits on the host, and is only read. What is trained must also go back.
        copies = 1 if owner == "reference" else 2 * self.moves_in_phases
        driver_s = self.constants("rl.phase_s") + self.constants("rl.position_s") * (
            job.task.samples_per_step * job.longest_sample
        )
        slowdown = self.constants("rl.update" if trains else "rl.forward", case.conventions.name)
        each_s = step_time_s(case.steps) * slowdown
        if owner == "critic":
            each_s = each_s * self.constants("rl.critic")
        if trains and case.conventions.data_parallel.root_unit:
            kind = "adapters" if self.trainer.has_adapters else "whole"
            layers = total_layers(case.job.blocks) / case.task.pp * case.job.layout.microbatches
            each_s = each_s + layers * self.constants("rl.fsdp_layer_s", kind)
        # A forward pass runs on the trained weights, which may be wider than it counts them.
        wider = 0.0 if trains else total(needs.values()) - case.kept.weights_bytes
        return JobPhase(
            name,
            (job.pools[1],),
            case,
            steps,
            driver_s + copies * self.copy_s(total(needs.values())),
            resident_bytes=self.runtime | ({} if copies else needs),
            own_bytes=case.peak_memory_bytes + wider,
            own_s=steps * each_s,
        )

    @cached_property
    def phases(self) -> list[JobPhase]:
        trainer, steps = self.trainer, self.trainer.optimizer_steps
        frozen = "policy" if trainer.shares_reference else "reference"
        wanted = (
            ("logprob", trainer.logprob if trainer.job.task.logprob else None, "policy", 1.0),
            ("reference", trainer.reference, frozen, 1.0),
            ("values", trainer.values, "critic", 1.0),
            ("critic_update", trainer.critic_update, "critic", steps),
            ("update", trainer.update, "policy", steps),
        )
        return [self._phase(name, case, owner, n) for name, case, owner, n in wanted if case]


def step_graph(training: TrainerPhases, rollout: Rollout) -> PhaseGraph:
    task = training.trainer.job.task
    generating = list(_generating(training, rollout))
    # With staleness, the trainer's batch was generated in an earlier step.
    generated = "weight_sync" if task.max_staleness else "rollout"
    rewards = [JobPhase("reward", (), extra_s=task.reward_s, after=(generated,))]
    rewards = rewards if task.reward_s else []
    first, *others = training.phases
    first = replace(first, after=("reward" if rewards else generated,))
    return PhaseGraph((*generating, *rewards, first, *others))


def _generating(training: TrainerPhases, rollout: Rollout) -> Iterator[JobPhase]:
    """Yield the phases from the last update until the trainer has its GPUs again."""
    job, constants = training.trainer.job, training.constants
    away = tuple(training.trained_state) if job.offloads else ()
    moving_s = training.copy_s(total(training.trained_state.values()))
    at_once = job.offloads and not training.moves_in_phases
    asleep = {"sleeping engine": rollout.asleep_bytes} if job.task.colocated else {}
    if at_once:
        yield JobPhase("offload", job.pools[1:], extra_s=moving_s)
    yield _weight_sync(training, rollout, asleep, away)
    yield JobPhase(
        "rollout",
        job.pools[:1],
        rollout.replica,
        resident_bytes=asleep,
        own_bytes=sum(rollout.memory_bytes.values()),
        own_s=rollout.time_s * constants("rl.rollout") + rollout.tokens * constants("rl.token_s"),
        evicts=away,
    )
    if at_once:
        yield JobPhase("reload", job.pools[1:], extra_s=moving_s)


def _weight_sync(
    training: TrainerPhases, rollout: Rollout, asleep: dict[str, Num], away: tuple[str, ...]
) -> JobPhase:
    """Colocated, the engine wakes without its cache, and both copies of the weights are alive. It
    sleeps without its weights too, unless adapters leave them to be kept on the host."""
    trainer, constants = training.trainer, training.constants
    job, weights = trainer.job, training.trained_state["policy weights"]
    time_s = training.sync.time_s(constants)
    own_bytes = weights + _BUCKET_BYTES
    if job.task.colocated:
        moved = weights * training.moves_in_phases + rollout.weights_bytes * trainer.has_adapters
        time_s = time_s + constants("rl.wake_s", job.task.framework) + 2 * training.copy_s(moved)
        own_bytes = own_bytes + rollout.weights_bytes
    pools = tuple(dict.fromkeys(reversed(job.pools)))
    evicts = (*away, "policy weights")  # which are counted as its own
    return JobPhase("weight_sync", pools, extra_s=time_s, own_bytes=own_bytes, evicts=evicts)
