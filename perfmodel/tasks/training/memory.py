"""A job's memory: its tensors in both tiers, and what the allocator and the runtime add."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from perfmodel.arrays import (
    GIB,
    Mask,
    Num,
    add,
    largest,
    masked,
    maximum,
    minimum,
    scalar,
    some,
    total,
    where,
)
from perfmodel.constants import Constants
from perfmodel.engine.memory_walk import MemoryWalk
from perfmodel.engine.workload import Workload
from perfmodel.lazy import cached_property
from perfmodel.parallel.stages import Stage
from perfmodel.results import diagnosis
from perfmodel.systems.runtime import gpu_share, runtime
from perfmodel.tasks.training.job import Job
from perfmodel.tasks.training.live_bytes import PURPOSES, StepTensors
from perfmodel.tasks.training.stage_gpus import system_of
from perfmodel.tasks.training.step import at_fullest

_USUAL_COMMUNICATORS = 3  # in the runs behind `runtime_gib`: the world's, and two domains' or more


@dataclass(eq=False)
class Memory:
    job: Job
    workload: Workload
    constants: Constants
    others: Mapping[str, Num] = field(default_factory=dict)  # what other phases keep on each GPU
    others_host_bytes: Num = 0.0
    _walk: MemoryWalk = field(default_factory=MemoryWalk)
    _caches: dict[Stage, Num] = field(default_factory=dict)

    @cached_property
    def tensors(self) -> StepTensors:
        return StepTensors(self.job, at_fullest(self.job, self.workload))

    def beside(self, others: Mapping[str, Num], host_bytes: Num) -> "Memory":
        joined = replace(self, others=others, others_host_bytes=host_bytes)
        joined.tensors = self.tensors
        return joined

    def allocated_bytes(self, stage: Stage) -> Num:
        return total([self._own_bytes(stage), *self.others.values()])

    def _own_bytes(self, stage: Stage) -> Num:
        return self._walk.change(self.tensors.program(stage)).peak_bytes

    @property
    def weight_bytes(self) -> Num:
        return self._fullest(lambda stage: self.tensors.state(stage).device.get("weights", 0.0))

    @property
    def before_backward_bytes(self) -> Num:
        """Return the state, and what the forward passes in flight have kept."""
        return self._fullest(lambda x: self._walk.change(self.tensors.until_backward(x)).net_bytes)

    @property
    def kept_logits_bytes(self) -> Num:
        return self._fullest(self.tensors.kept_logits_bytes)

    def runtime_bytes(self, stage: Stage) -> Num:
        """Return the CUDA context, NCCL's buffers, and fragments that cannot be freed."""
        return self.constants("fragmentation") * self._cached_bytes(stage) + self.outside_bytes(
            stage
        )

    @cached_property
    def peak_bytes(self) -> Num:
        return self._tightest[0]

    @property
    def capacity_bytes(self) -> Num:
        return self._tightest[1]

    def needed_bytes(self, stage: Stage) -> Num:
        return self.allocated_bytes(stage) + self.runtime_bytes(stage)

    def room_bytes(self, stage: Stage) -> Num:
        return system_of(self.job.system, stage).gpu.memory_bytes

    @cached_property
    def _tightest(self) -> tuple[Num, Num]:
        """The peak and the capacity of the stage that fills most of its GPU."""
        if not self.job.system.stage_gpus:
            return self._fullest(self.needed_bytes), self.job.system.gpu.memory_bytes
        peak: Num = 0.0
        room: Num = 1.0
        for stage in self.workload.partition.representatives:
            needed, own = self.needed_bytes(stage), self.room_bytes(stage)
            tighter = needed / own > peak / room
            peak, room = where(tighter, needed, peak), where(tighter, own, room)
        return peak, room

    def parts(self, stage: Stage) -> dict[str, Num]:
        """Return what is alive at a stage's peak, for a batch of one."""
        alive = self._walk.itemised(self.tensors.program(stage)).at_peak
        # Sums of allocations and frees that cancel may leave a rounding error.
        parts = {x: size if (size := alive.get(x, 0.0)) >= 1 else 0.0 for x in PURPOSES}
        return {**parts, **self.others, "runtime": self.runtime_bytes(stage)}

    def _fullest(self, size_bytes: Callable[[Stage], Num]) -> Num:
        stages = self.workload.partition.representatives
        return largest(masked(size_bytes(stage), stage.weight > 0) for stage in stages)

    def outside_bytes(self, stage: Stage) -> Num:
        gpu = system_of(self.job.system, stage).gpu
        return total(runtime(gpu, self.constants, self.constants("runtime_gib"), self._buffers))

    @cached_property
    def _buffers(self) -> Num:
        """The share that the job has of the usual communicators."""
        layout, system = self.job.layout, self.job.system
        unused = () if self.job.model.has_experts else ("ep", "etp")
        domains = total(
            1.0 * (x.size > 1) for name, x in layout.groups.items() if name not in unused
        )
        return minimum((domains + (system.num_devices > 1)) / _USUAL_COMMUNICATORS, 1.0)

    def _cached_bytes(self, stage: Stage) -> Num:
        """Return what the allocator holds beyond the tensors, when it has room."""
        if self.job.conventions.kernels.plans_memory:
            return 0.0
        if stage not in self._caches:
            self._caches[stage] = total(self._cache_terms(stage))
        return self._caches[stage]

    def _cache_terms(self, stage: Stage) -> Iterator[Num]:
        tensors, layout, constants = self.tensors, self.job.layout, self.constants
        steady_bytes = peak_bytes = self._own_bytes(stage)
        if some(tensors.peaks_in_first):
            steady_bytes = self._walk.change(tensors.program(stage, accumulating=True)).peak_bytes
            if layout.main.zero >= 2:
                # Shards of gradients are made on the reductions' stream, whose blocks the allocator
                # keeps apart. So they do not reuse those that activations have left.
                yield steady_bytes - peak_bytes
        # Blocks whose sizes repeat are used again, which bounds their cache.
        short_lived_bytes = steady_bytes - total(tensors.state(stage).device.values())
        freed_bytes = (
            constants("allocator_cache", *self.job.conventions.runtime) * short_lived_bytes
        )
        yield minimum(freed_bytes, constants("allocator_cache_limit_gib") * GIB)
        if self.job.model.has_experts:  # routed tokens ask for new sizes in every pass
            yield constants("allocator_routed_cache") * tensors.activation_bytes(stage)

    @cached_property
    def _base_bytes(self) -> Num:
        """Return what the allocator holds whatever the batch: workspaces and buckets."""
        rules = self.job.conventions
        if rules.kernels.plans_memory:
            return 0.0
        layout = self.job.layout
        reduces = (layout.dp * layout.main.cp.size > 1) & self.job.task.trains
        bucket = masked(
            rules.data_parallel.bucket_params * self.workload.policy.activation_bytes, reduces
        )
        base = self.constants("allocator_base_gib", *rules.runtime) * GIB
        base = base * gpu_share(self.job.system.gpu)
        return base + self.constants("allocator_buckets") * bucket

    def columns(self) -> dict[str, Num]:
        """The allocator gives its cache back rather than fail, so that stops at the capacity."""
        most = self._fullest(self.allocated_bytes)
        wanted = self._fullest(
            lambda stage: self.allocated_bytes(stage) + self._cached_bytes(stage)
        )
        wanted = wanted + self._base_bytes
        return {
            "allocated_bytes": most,
            "reserved_bytes": maximum(
                minimum(
                    wanted,
                    self._fullest(self.room_bytes)
                    if self.job.system.stage_gpus
                    else self.capacity_bytes,
                ),
                most,
            ),
            "host_memory_bytes": self.host_bytes,
        }

    @cached_property
    def host_bytes(self) -> Num:
        return add(self._fullest(self.tensors.host_bytes), self.others_host_bytes)

    @property
    def fits_host(self) -> Mask:
        room_gib = self.job.host_memory_gib
        return True if room_gib is None else self.host_bytes <= room_gib * GIB

    def verdict(self, peak_bytes: float) -> str:
        """Return the verdict on the fuller of the two tiers."""
        shares = [peak_bytes / self.capacity_bytes]
        if (room_gib := self.job.host_memory_gib) is not None:
            shares.append(self.host_bytes / (room_gib * GIB))
        return diagnosis.verdict(scalar(largest(shares)), 1.0)
