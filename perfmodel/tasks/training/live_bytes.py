"""A step's tensors on one device of a stage: the state, and the micro-batch in which they peak."""

from dataclasses import dataclass, field

from perfmodel.arrays import Mask, Num, collapsed, largest, masked, minimum, scale, some, total
from perfmodel.engine.memory_programs import MemoryPrograms
from perfmodel.engine.workload import Workload
from perfmodel.lazy import cached_property
from perfmodel.parallel.stages import Stage
from perfmodel.program import Allocate, Bytes, Free, MemoryStep, Temporary
from perfmodel.tasks.training.job import Job
from perfmodel.tasks.training.pipeline import in_flight
from perfmodel.tasks.training.state import BytesPerParam, State, block_state, bytes_per_param

PURPOSES = ("weights", "gradients", "optimizer", "activations", "logits", "gathered", "buffers")


@dataclass(eq=False)
class StepTensors:
    job: Job
    workload: Workload
    _states: dict[Stage, State] = field(default_factory=dict)
    _programs: dict[tuple[Stage, bool], list[MemoryStep]] = field(default_factory=dict)

    @cached_property
    def _sizes(self) -> BytesPerParam:
        policy = self.workload.policy
        return bytes_per_param(self.job, policy.activation_bytes, policy.gradient_bytes)

    @cached_property
    def _block_states(self) -> list[State]:
        return [block_state(work, self.job, self._sizes) for work in self.workload.blocks]

    def state(self, stage: Stage) -> State:
        if stage not in self._states:
            held = [
                pair for pair in zip(self._block_states, stage.held, strict=True) if some(pair[1])
            ]
            terms: dict[str, list[Num]] = {}
            for block, repeats in held:
                for purpose, size_bytes in block.device.items():
                    terms.setdefault(purpose, []).append(scale(size_bytes, repeats))
            self._states[stage] = State(
                {purpose: total(sizes) for purpose, sizes in terms.items()},
                total(scale(block.host_bytes, repeats) for block, repeats in held),
                total(scale(block.updated_params, repeats) for block, repeats in held),
            )
        return self._states[stage]

    @cached_property
    def starts_without_gradients(self) -> Mask:
        """Whether a step's first backward makes the gradients that later ones add to."""
        kernels, offloaded = self.job.conventions.kernels, self.workload.blocks[0].options.offloaded
        frees = kernels.frees_gradients and not (kernels.plans_memory or offloaded.gradients)
        return (self.job.layout.pp.size == 1) if frees and self.job.task.trains else False

    @cached_property
    def peaks_in_first(self) -> Num:
        """Return 1 in the rows whose only micro-batch starts without gradients. Where there are
        several, a later one holds more."""
        if not some(fresh := self.starts_without_gradients):
            return 0.0
        return collapsed(1.0 * (fresh & (self.job.layout.microbatches == 1)))

    @cached_property
    def accumulating(self) -> MemoryPrograms:
        """Return the passes of a micro-batch that finds the gradients allocated."""
        return MemoryPrograms(self.workload)

    def adopting(self, rows: Num = 1.0) -> MemoryPrograms:
        """Return the passes of a micro-batch that, in `rows`, allocates the gradients."""
        return MemoryPrograms(self.workload, scale(rows, self._sizes.gradient))

    @cached_property
    def _fullest(self) -> MemoryPrograms:
        return (
            self.adopting(self.peaks_in_first) if some(self.peaks_in_first) else self.accumulating
        )

    def program(self, stage: Stage, accumulating: bool = False) -> list[MemoryStep]:
        """Return the steps up to the end of the update, through the fullest micro-batch or through
        one that is `accumulating`. Those of other micro-batches in flight are one allocation."""
        if (stage, accumulating) not in self._programs:
            programs, state = (
                self.accumulating if accumulating else self._fullest,
                self.state(stage),
            )
            device = dict(state.device)
            if not accumulating and "gradients" in device:
                device["gradients"] = scale(device["gradients"], 1 - self.peaks_in_first)
            others = self._others_in_flight(stage)
            self._programs[stage, accumulating] = [
                Allocate(device),
                Allocate(others),
                *programs.forward(stage),
                *programs.backward(stage),
                Free(others),
                Temporary(self.update_temporaries(stage)),
            ]
        return self._programs[stage, accumulating]

    def until_backward(self, stage: Stage) -> list[MemoryStep]:
        """Return the steps of `program` up to the end of the forward pass."""
        return self.program(stage)[: 2 + len(self._fullest.forward(stage))]

    def kept_logits_bytes(self, stage: Stage) -> Num:
        return self._fullest.kept_bytes(stage, "logits")

    def saved_bytes(self, stage: Stage) -> Num:
        """Return the activations that the micro-batches in flight keep for backward."""
        return scale(self._fullest.kept_bytes(stage, "activations"), self._in_flight(stage))

    def activation_bytes(self, stage: Stage) -> Num:
        """Return those of them that are on the device, and one unit's recomputed ones."""
        recomputed = [
            masked(total(x.tensors.recomputed.get("activations", 0.0) for x in unit.layers), n > 0)
            for work, n in zip(self.workload.blocks, stage.held, strict=True)
            for unit in work.held_units
        ]
        saved_bytes = 0.0 if self.job.task.offload_activations else self.saved_bytes(stage)
        return saved_bytes + largest(recomputed)

    def host_bytes(self, stage: Stage) -> Num:
        saved_bytes = self.saved_bytes(stage) if self.job.task.offload_activations else 0.0
        return self.state(stage).host_bytes + saved_bytes

    def _in_flight(self, stage: Stage) -> Num:
        return in_flight(self.workload, stage) if self.job.task.trains else 1.0

    def _others_in_flight(self, stage: Stage) -> Bytes:
        layout, passes = self.job.layout, self._in_flight(stage)
        if not some(passes != 1):
            return {}
        losses = self.workload.schedule.losses_in_flight(layout.pp.size, layout.microbatches)
        counts = {"activations": passes, "weights": passes, "logits": losses}
        if self.job.task.offload_activations:
            del counts["activations"]
        return {x: scale(self._fullest.kept_bytes(stage, x), n - 1) for x, n in counts.items()}

    def update_temporaries(self, stage: Stage) -> Bytes:
        """Return the update's copies, each as wide as the master weights: a foreach kernel's
        result, and 16-bit gradients that it widens, as it must to unscale fp16 ones."""
        task, rules = self.job.task, self.job.conventions
        scaled = task.precision == "fp16" and task.master_weights and self._sizes.gradient == 2
        unscales = scaled and not rules.data_parallel.both_gradients
        copies = rules.update.foreach_update + (rules.update.widens_gradients or unscales)
        params = masked(self.state(stage).updated_params, task.trains)
        if rules.update.update_group_params:
            params = minimum(params, rules.update.update_group_params)
        return {"buffers": scale(params, copies * self.job.master_bytes)}
