"""A job's memory: its tensors in both tiers, and what the allocator and the runtime add."""

from dataclasses import dataclass, field
from functools import cached_property

from perfmodel.arrays import GIB, Mask, Num, largest, masked, maximum, minimum, scalar, total
from perfmodel.constants import Constants
from perfmodel.engine.workload import Workload
from perfmodel.parallel.stages import Stage
from perfmodel.results import diagnosis
from perfmodel.systems.runtime import runtime_bytes
from perfmodel.tasks.training.job import Job
from perfmodel.tasks.training.tensors import Footprint, Tensors, footprint, stage_tensors

_USUAL_COMMUNICATORS = 3  # in the runs behind `runtime_gib`: the world's, and two domains' or more


@dataclass(eq=False)
class Memory:
    job: Job
    workload: Workload
    constants: Constants
    _stages: dict[Stage, Tensors] = field(default_factory=dict)

    @cached_property
    def _footprints(self) -> list[Footprint]:
        return [footprint(work, self.job) for work in self.workload.blocks]

    def tensors(self, stage: Stage) -> Tensors:
        if stage not in self._stages:
            self._stages[stage] = stage_tensors(self.job, self.workload, self._footprints, stage)
        return self._stages[stage]

    def parts(self, stage: Stage) -> dict[str, Num]:
        """`runtime` is the CUDA context, NCCL's buffers, and fragments that cannot be freed."""
        stuck = self.constants("fragmentation") * self._cached_bytes(stage)
        return self.tensors(stage).device | {"runtime": stuck + self._outside_bytes}

    @cached_property
    def _outside_bytes(self) -> Num:
        layout, system = self.job.layout, self.job.system
        unused = () if self.job.model.has_experts else ("ep", "etp")
        domains = total(
            1.0 * (x.size > 1) for name, x in layout.groups.items() if name not in unused
        )
        share = minimum((domains + (system.num_devices > 1)) / _USUAL_COMMUNICATORS, 1.0)
        return runtime_bytes(system.gpu, self.constants, self.constants("runtime_gib"), share)

    def _cached_bytes(self, stage: Stage) -> Num:
        """What the allocator holds beyond the tensors, when it has room. Blocks whose sizes repeat
        are used again, which bounds their cache; routed tokens ask for new sizes in every pass."""
        rules, tensors = self.job.conventions, self.tensors(stage)
        if rules.kernels.plans_memory:
            return 0.0
        freed = self.constants("allocator_cache", *rules.runtime) * tensors.short_lived
        routed = masked(tensors.device["activations"], self.job.model.has_experts)
        limit = self.constants("allocator_cache_limit_gib") * GIB
        return minimum(freed, limit) + self.constants("allocator_routed_cache") * routed

    @cached_property
    def _base_bytes(self) -> Num:
        """What the allocator holds whatever the batch: workspaces, and buckets for collectives."""
        rules = self.job.conventions
        if rules.kernels.plans_memory:
            return 0.0
        layout = self.job.layout
        reduces = (layout.dp * layout.main.cp.size > 1) & self.job.task.trains
        bucket = masked(
            rules.data_parallel.bucket_params * self.workload.policy.activation_bytes, reduces
        )
        base = self.constants("allocator_base_gib", *rules.runtime) * GIB
        return base + self.constants("allocator_buckets") * bucket

    def columns(self) -> dict[str, Num]:
        """The allocator gives its cache back rather than fail, so that stops at the capacity."""
        allocated, reserved = [], []
        for stage in self.workload.partition.representatives:
            used = total(self.tensors(stage).device.values())
            allocated.append(masked(used, stage.weight > 0))
            spare = self._cached_bytes(stage) + self._base_bytes
            reserved.append(masked(used + spare, stage.weight > 0))
        most, wanted = largest(allocated), largest(reserved)
        return {
            "allocated_bytes": most,
            "reserved_bytes": maximum(minimum(wanted, self.job.system.gpu.memory_bytes), most),
            "host_memory_bytes": self.host_bytes,
        }

    @cached_property
    def host_bytes(self) -> Num:
        stages = self.workload.partition.representatives
        return largest(masked(self.tensors(x).host_bytes, x.weight > 0) for x in stages)

    @property
    def fits_host(self) -> Mask:
        room_gib = self.job.host_memory_gib
        return True if room_gib is None else self.host_bytes <= room_gib * GIB

    def verdict(self, peak_bytes: float) -> str:
        """That of the fuller tier."""
        system = self.job.system
        shares = [peak_bytes / system.gpu.memory_bytes]
        if (room_gib := self.job.host_memory_gib) is not None:
            shares.append(self.host_bytes / (room_gib * GIB))
        return diagnosis.verdict(scalar(largest(shares)), 1.0)
