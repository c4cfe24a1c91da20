"""DPO and distillation: training beside a frozen model that scores the same samples.

A step is two phases on the same GPUs and the same layout: the frozen model's forward passes, and
the update. Trainers run the frozen pass between the policy's forward and backward, so each phase
has the other's tensors beside its own.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

from perfmodel.arrays import Num, integer, largest, masked, scalar, total
from perfmodel.engine.timeline import Timeline, timeline
from perfmodel.engine.workload import Workload
from perfmodel.errors import ConfigError
from perfmodel.frameworks.conventions import conventions
from perfmodel.lazy import cached_property
from perfmodel.lowering.constraints import Rule
from perfmodel.models.loading import load_model
from perfmodel.models.parts import Embedding
from perfmodel.models.structure import Model
from perfmodel.operations import DTYPE_BYTES
from perfmodel.parallel.qos import Qos
from perfmodel.parallel.stages import total_layers
from perfmodel.results.breakdown import WeightedStep
from perfmodel.results.evaluation import StageReport
from perfmodel.results.result import Result
from perfmodel.tasks.phases.graph import JobPhase, PhaseGraph, named
from perfmodel.tasks.phases.pools import one_pool
from perfmodel.tasks.training.config import LENGTH_KEYS, SAMPLE_KEYS, Task
from perfmodel.tasks.training.job import Job
from perfmodel.tasks.training.memory import Memory
from perfmodel.tasks.training.metrics import Training

# The keys that the frozen passes take from the update.
_SHARED_KEYS = (
    *("framework", "year", "compiled", "attention", "objective", "fused_loss", "qos"),
    *("global_batch", "micro_batch", *SAMPLE_KEYS.values(), *LENGTH_KEYS),
    *("tp", "pp", "cp", "cp_kind", "order", "sequence_parallel", "shard_degree", "world_size"),
    *("tp_overlap", "dp_overlap", "dispatcher", "routing", "pp_balance", "offload_params"),
)
_SAME_VOCABULARY = 0.02  # models of one tokenizer pad their tables to different sizes


def _frozen_job(job: Job, other: Model | None) -> Job:
    """Return the forward passes, on a job's samples, of another model or else of its own."""
    task, model, rules = job.task, other or job.model, job.conventions
    keys = {key: getattr(task, key) for key in _SHARED_KEYS}
    keys["precision"] = "bf16" if DTYPE_BYTES[task.precision] < 2 else task.precision
    sharded = task.zero == 3 if task.shard_teacher is None else task.shard_teacher
    keys["zero"] = 3 if sharded else 0  # it has only weights to shard
    if sharded and task.zero < 3:
        rules = conventions(task.framework or rules.name, task.year, "framework", 3)
    if model.is_language_model:  # its default length is not the trained model's
        keys["seq_len"] = job.sample.seq_len
    if model.has_experts:
        keys |= {"ep": task.ep, "etp": task.etp}
        keys["sequence_parallel"] |= rules.sharding.experts_need_sequence_parallel
    if other is None:
        keys["quantize"] = task.quantize
    # A stated precision overrides a checkpoint's formats, as training does where it widens them.
    stated = {"precision"} if other is None and job.checkpoint is None else set()
    evaluating = rules.kernels.model_copy(update={"dropout": False})
    frozen = replace(
        job,
        model=model,
        task=Task.model_construct(type="inference", **keys),
        conventions=rules.model_copy(update={"kernels": evaluating}),
        given_keys=stated | (job.given_keys & {"order"}),
    )
    split = _stage_layers(job, total_layers(frozen.blocks))
    return replace(frozen, task=frozen.task.model_copy(update={"pp_layers": split}))


def _stage_layers(job: Job, layers: int) -> tuple[int, ...] | None:
    """Deal so many layers to a job's stages in the shares of its `pp_layers`, if it has them."""
    if (given := job.task.pp_layers) is None:
        return None
    pp, place = integer(job.task.pp), job.schedule.placement.place
    held = [sum(given[place(x, chunk, pp)] for chunk in range(len(given) // pp)) for x in range(pp)]
    ends = [round(layers * end / max(sum(held), 1)) for end in accumulate(held, initial=0)]
    return tuple(stop - start for start, stop in pairwise(ends))


@dataclass(eq=False)
class _FrozenPasses(Training):
    frozen: Job
    name: str

    @cached_property
    def asked(self) -> Job:
        return self.frozen

    @cached_property
    def plain_steps(self) -> list[WeightedStep]:
        step = replace(self._planned[0], name=self.name)
        return [WeightedStep(self._estimate(step, self.constants), 1.0)]


class WithFrozenModel(Training):
    """Its first step is the update, and its second the frozen model's passes."""

    @property
    def frozen_name(self) -> str:
        return "teacher" if self.task.objective == "distillation" else "reference"

    @cached_property
    def other_model(self) -> Model | None:
        """The frozen model, unless it is the trained one as it started."""
        source = getattr(self.task, self.frozen_name)
        if isinstance(source, bool):
            return None
        try:
            model = load_model(source)
        except ConfigError as error:
            raise ConfigError(f"{self.frozen_name}: {error}") from None
        if _inputs(model) != _inputs(self.model):
            raise ConfigError(
                f"{self.frozen_name} = '{model.name}': a model of type {model.type} cannot read "
                f"the samples of one of type {self.model.type}; give one of the same kind"
            )
        return model

    @property
    def shares_weights(self) -> bool:
        """Whether the reference is the trained model itself, with its adapters switched off."""
        return self.task.lora_rank is not None and self.other_model is None

    @cached_property
    def _update(self) -> Training:
        return Training(self.model, self.system, self.given, self.cost_model, self.constants)

    @cached_property
    def job(self) -> Job:
        return self._update.job

    @cached_property
    def _frozen(self) -> _FrozenPasses:
        job = _frozen_job(self.job, self.other_model)
        inputs = job.model, self.system, job.task, self.cost_model, self.constants
        return _FrozenPasses(*inputs, job, self.frozen_name)

    @cached_property
    def graph(self) -> PhaseGraph:
        pools, own, frozen = (
            (one_pool(self.system),),
            self._update.memory_use,
            self._frozen.memory_use,
        )
        own_bytes, frozen_bytes = own.weight_bytes, frozen.weight_bytes
        wider_bytes = masked(frozen_bytes, self._keeps_fp32)
        kept = {"weights": own_bytes, "the rest": own.before_backward_bytes - own_bytes}
        stays = {"weights": own_bytes}
        if not self.shares_weights:
            stays = {"frozen weights": frozen_bytes + wider_bytes}
        if (
            self.task.objective == "distillation"
        ):  # backward needs its distribution, as the student's
            stays["frozen logits"] = own.kept_logits_bytes
        peak_bytes = frozen.peak_bytes + wider_bytes
        scoring = JobPhase(
            self.frozen_name, pools, self._frozen, resident_bytes=stays, own_bytes=peak_bytes
        )
        return PhaseGraph((scoring, JobPhase("update", pools, self._update, resident_bytes=kept)))

    @property
    def _keeps_fp32(self) -> bool:
        """Whether the frozen copy is loaded as wide as the fp32 weights that are trained."""
        precision = self._update.workload.blocks[0].options.precision
        return precision.fp32_frozen and self.other_model is None and not self.shares_weights

    def rules(self) -> Iterator[Rule]:
        yield from super().rules()
        yield from named(f"for the {self.frozen_name}", self._frozen.rules())

    @property
    def workload(self) -> Workload:
        return self._update.workload

    @cached_property
    def plain_steps(self) -> list[WeightedStep]:
        return [*self._update.plain_steps, *self._frozen.plain_steps]

    @cached_property
    def qos(self) -> Qos | None:
        return self._update.qos

    @cached_property
    def steps(self) -> Sequence[WeightedStep]:
        return [*self._update.steps, *self._frozen.steps]

    @cached_property
    def memory_use(self) -> Memory:
        """The update's, with all that the frozen model adds to the higher of the two peaks."""
        graph, own = self.graph, self._update.memory_use
        peak_bytes = largest(map(graph.peak_bytes, graph.phases))
        host_bytes = masked(self._frozen.memory_use.host_bytes, not self.shares_weights)
        return own.beside({self.frozen_name: peak_bytes - own.peak_bytes}, host_bytes)

    @property
    def sample_flops(self) -> Num:
        return total([super().sample_flops, self._frozen.sample_flops])

    def columns(self) -> dict[str, Num]:
        return super().columns() | {"frozen_model_s": self.graph[self.frozen_name].time_s}

    def warnings(self, figures: Mapping[str, Any]) -> Iterable[str]:
        yield from super().warnings(figures)
        if (other := self.other_model) is None:
            return
        ours, theirs = _vocabulary(self.model), _vocabulary(other)
        if abs(ours - theirs) > _SAME_VOCABULARY * ours:
            yield (
                f"the {self.frozen_name} has {theirs:,} tokens and the model {ours:,}; it is "
                "priced as if they shared a tokenizer"
            )

    def finish(self, shared: dict[str, Any]) -> Result:
        phase_s = {phase.name: scalar(phase.time_s) for phase in self.graph.phases}
        return super().finish(shared | {"phase_s": phase_s})

    def timeline(self) -> Timeline:
        return timeline([step.estimate for step in self.steps[::-1]])

    def stages(self) -> list[StageReport]:
        added = {name: scalar(size) for name, size in self.memory_use.others.items()}
        return [
            replace(
                own,
                microbatch_s=own.microbatch_s + frozen.microbatch_s,
                memory_bytes=own.memory_bytes | added,
            )
            for own, frozen in zip(self._update.stages(), self._frozen.stages(), strict=True)
        ]


def _inputs(model: Model) -> tuple[bool, ...]:
    """Return what tells apart models that read text, images, sound or noise."""
    speaks = "input_seconds" in model.sample
    return model.is_language_model, model.denoises, model.has_tables, speaks


def _vocabulary(model: Model) -> int:
    parts = (part for layer in model.main_layers for part in layer.core)
    return max((part.rows for part in parts if isinstance(part, Embedding)), default=0)
