"""The calibrated costs: each operation's time alone, times what whole runs add to it.

Whatever the constants, no time goes below the datasheet's.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property

from perfmodel.arrays import Mask, Num, log2, maximum, scale, some, total, where
from perfmodel.constants import Constants
from perfmodel.costs import kernels
from perfmodel.costs.collectives import Collectives, Transfer
from perfmodel.costs.datasheet import roofline_s
from perfmodel.costs.kernel_source import Curves, KernelSource, KernelTime
from perfmodel.operations import (
    DTYPE_BYTES,
    Attention,
    Collective,
    Gemm,
    Host,
    Kernel,
    Lookup,
    Mixer,
    Offload,
)
from perfmodel.systems.cluster import System

_USUAL_EXPERTS = 64


@dataclass(frozen=True, eq=False)
class Software:
    """What a job's prices depend on besides its operations and its hardware."""

    workload: str  # whose run-level constants apply: training, serving or general
    runtime: tuple[str, ...]  # the framework's keys
    fusion: str
    compiled: bool
    expert_ranks: Num = 1  # that share the experts under real routing; 1 if routing is balanced
    pipelined: Mask = False  # across nodes
    negotiates: bool = False  # before each collective
    experts: int = 0  # in a layer
    bare_kernels: bool = False


@dataclass(frozen=True, eq=False)
class Calibrated:
    system: System
    constants: Constants
    software: Software
    source: KernelSource = field(default_factory=KernelSource, kw_only=True)

    @cached_property
    def curves(self) -> Curves:
        return Curves(self.system.gpu, self.constants)

    @cached_property
    def collectives(self) -> Collectives:
        return Collectives(self.system, self.constants)

    def _factor(self, name: str, *keys: str) -> Num:
        return self.constants(f"{self.software.workload}.{name}", *keys)

    @cached_property
    def _slowest_rank(self) -> Num:
        """All wait for the slowest GPU, and the more there are the slower that one is."""
        doublings = log2(maximum(self._gpus_in_step / 8, 1))
        slowness = self._factor("site_compute") / self.system.slowest_gpu_speed
        return (1 + self._factor("jitter") * doublings) * slowness

    @property
    def _gpus_in_step(self) -> Num:
        return self.system.num_devices

    @cached_property
    def _sustained(self) -> Num:
        return self._slowest_rank * self._long_run

    @cached_property
    def _long_run(self) -> Num:
        """A matmul's time in a run over that in a burst."""
        gpu, constants = self.system.gpu, self.constants
        usual = self._factor("matmul", *gpu.curve_keys)
        return kernels.throttling(gpu, constants, usual) / self.curves.throttling

    @cached_property
    def _busiest_expert_rank(self) -> Num:
        """The largest of n loads grows as the root of ln n."""
        growth = (self.software.experts / _USUAL_EXPERTS) ** self.constants(
            "training.imbalance_growth"
        )
        return 1 + self._factor("imbalance") * growth * log2(self.software.expert_ranks) ** 0.5

    def alone(self, op: Kernel) -> KernelTime:
        return self.source.time(op, self.curves)

    def kernel_s(self, op: Kernel) -> Num:
        return maximum(self._in_run_s(op), roofline_s(op, self.system.gpu))

    def _in_run_s(self, op: Kernel) -> Num:
        time_s = self.alone(op).time_s * self._slowdown(op)
        if isinstance(op, Lookup):
            merge_s = scale(op.merged_ids, self.constants("id_merge_s"))
            return time_s + merge_s * self._slowest_rank
        return time_s

    def _slowdown(self, op: Kernel) -> Num:
        """Return a kernel's time in a whole run over its time alone."""
        gpu = self.system.gpu
        if isinstance(op, Gemm):
            precision = self._factor("precision", f"{op.dtype}-{gpu.architecture}", op.dtype)
            factor = scale(self._sustained, precision)
            if op.role == "expert":
                return factor * (self._factor("experts") * self._busiest_expert_rank)
            return factor * self._scores(op) if op.role == "scores" else factor
        if isinstance(op, Mixer):
            return self._sustained
        if isinstance(op, Attention):
            kernel = "decode" if op.phase == "decode" else op.kernel
            ported = ["ported"] if gpu.runs_ports else []
            keys = f"{kernel}-{gpu.architecture}", *ported, kernel
            return self._factor("attention", *keys) * self._sustained
        if isinstance(op, Lookup):
            factor = self.constants("lookup_factor", "update" if op.update else "read")
            return factor * self._slowest_rank
        key = self.software.fusion if op.kind == "elementwise" else op.kind
        factor = self._factor("memory", key) * self._slowest_rank
        return factor * self._busiest_expert_rank if op.kind == "permute" else factor

    def _scores(self, op: Gemm) -> Num:
        """A sequence that is not a multiple of 8, as with a class token, rules out the aligned
        16-bit kernels."""
        unaligned = self.constants("unaligned_scores", self.system.gpu.architecture)
        odd = (maximum(op.n, op.k) % 8 > 0) & (op.m > 1) & (DTYPE_BYTES[op.dtype] == 2)
        return self._factor("scores") * where(odd, unaligned, 1.0)

    def host_s(self, op: Host) -> Num:
        return total(
            count * each_s
            for count, each_s in zip(op.counts, self._host_s, strict=True)
            if some(count)
        )

    @cached_property
    def _host_s(self) -> list[Num]:
        """The host's time for one of each thing that `Host.counts` lists."""
        runtime = self.software.runtime
        per_peer = self.constants("pipeline_peer_s", *runtime) * self.software.pipelined
        bare = self.constants("training.bare_launch") if self.software.bare_kernels else 1.0
        eager = self.constants("eager_launch") if self.software.fusion == "eager" else 1.0
        each = [
            self._factor("launch_s", *runtime) * scale(bare, eager),
            self._factor("collective_launch_s", *runtime),
            per_peer,
            self._factor("router_s"),
            self._factor("expert_s"),
        ]
        share = self._factor("compiled_launch", *runtime) if self.software.compiled else 1.0
        each = [*(time_s * share for time_s in each), self.constants("module_hook_s")]
        return [scale(time_s, self._factor("site_host")) for time_s in each]

    def offload_s(self, op: Offload) -> Num:
        system, constants = self.system, self.constants
        efficiency = constants("host_link_efficiency", f"scattered_{op.scattered}")
        copy_s = op.size_bytes / (system.host_bytes_per_s * efficiency)
        if system.host_update_gparams_per_s is not None:
            return copy_s + op.updated_params / (system.host_update_gparams_per_s * 1e9)
        # The ranks of a host share its cores and its memory channels.
        shared = system.ranks_per_host ** constants("host_update_sharing")
        each_s = constants("host_update_s", *self.software.runtime) * shared
        return copy_s + op.updated_params * each_s

    def transfer(self, op: Collective) -> Transfer:
        alone = self.collectives.transfer(op)
        factor = self._factor("collective", *self.software.runtime, op.kind)
        network = self._factor("network") * self._factor("site_network")
        factor = where(alone.crosses_nodes, factor * network, factor)
        if op.domain == "ep":
            factor = factor * self._busiest_expert_rank
        time_s = alone.time_s * factor
        if some(factor < 1):  # the curves themselves never beat the wire
            time_s = maximum(time_s, self.collectives.wire_s(op))
        if op.domain == "pp" and self.software.workload == "training":
            time_s = time_s + self._factor("send_s") * (time_s > 0)
        if self.software.negotiates:
            rounds = 1 + log2(self.collectives.routes(op.group).spread.nodes) / 2
            time_s = time_s + self.constants("negotiation_s") * rounds * (time_s > 0)
        return replace(alone, time_s=time_s)

    def stall(self, domain: str) -> Num:
        return self._factor("stall", *(f"{domain}-{key}" for key in self.software.runtime), domain)
