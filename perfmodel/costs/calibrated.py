"""The calibrated costs: each operation's time alone, times what whole runs add to it.

Whatever the constants, no time goes below the datasheet's.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache

from perfmodel.arrays import Mask, Num, log2, maximum, minimum, scale, some, total, where
from perfmodel.constants import Constants, scaled
from perfmodel.costs import power, site
from perfmodel.costs.collectives import Collectives, Transfer
from perfmodel.costs.datasheet import arithmetic, roofline_s
from perfmodel.costs.kernel_source import Curves, KernelSource, KernelTime
from perfmodel.costs.traced import (
    TracedKernels,
    collective_shares,
    kernel_shares,
    kind_of,
    link_kind,
    profiled_gpu,
)
from perfmodel.costs.wan import Wan
from perfmodel.lazy import cached_property
from perfmodel.operations import (
    DTYPE_BYTES,
    Attention,
    Collective,
    Gemm,
    Host,
    Kernel,
    Lookup,
    MemoryPass,
    Mixer,
    Offload,
)
from perfmodel.systems.cluster import System

_USUAL_EXPERTS = 64
_TINY_S = 1e-30
# The times that do not shrink with a chip's rates, and so scale with its `kernel_floor_us`.
_FIXED_TIMES = (
    *("kernel_floor_s", "expert_floor_s", "attention_floor_s", "attention_backward_floor_s"),
    *("decode_floor_s", "decode_split_s", "gemm_step_s", "short_conv_floor_s", "state_floor_s"),
    *("scan_floor_s", "indexer_floor_s", "top_k_floor_s", "sparse_floor_s", "sparse_split_s"),
    *("collective_base_us", "custom_base_us", "custom_peer_us", "in_switch_us", "send_us"),
    "dispatch_base_us",
)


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
    precision: str = "bf16"  # of its weights
    framework: str = "other"
    trains: bool = True


@dataclass(frozen=True, eq=False)
class Calibrated:
    system: System
    constants: Constants
    software: Software
    source: KernelSource = field(default_factory=KernelSource, kw_only=True)
    speed: Num | None = field(default=None, kw_only=True)  # of a stage; default: the job's slowest

    @cached_property
    def gpu_speed(self) -> Num:
        """That of the GPU that sets the pace, as a share of a healthy one's."""
        return self.system.slowest_gpu_speed if self.speed is None else self.speed

    @cached_property
    def curves(self) -> Curves:
        return Curves(power.as_limited(self.system), self._on_this_chip)

    @cached_property
    def wan(self) -> Wan:
        return Wan(self.system, self.constants)

    @cached_property
    def chip(self) -> power.ChipPower:
        return power.ChipPower(self.system, self.constants)

    @cached_property
    def _on_this_chip(self) -> Constants:
        return scaled(self.constants, self._floor_factors())

    def _floor_factors(self) -> dict[str, Num]:
        gpu = self.system.gpu
        if gpu.kernel_floor_us is None:
            return {}
        usual_s = self.constants("kernel_floor_s", *gpu.curve_keys)
        return dict.fromkeys(_FIXED_TIMES, gpu.kernel_floor_us * 1e-6 / usual_s)

    @cached_property
    def collectives(self) -> Collectives:
        return Collectives(self.system.one_site, self._on_this_chip)

    def _factor(self, name: str, *keys: str) -> Num:
        return self.constants(f"{self.software.workload}.{name}", *keys)

    def site_offset(self, cause: str) -> Num:
        """Return the time of one cause at the calibration's site over the usual, in this job."""
        software = self.software
        traits = {
            "gpu": self.system.gpu.architecture,
            "framework": software.framework.replace(".", "_"),
            "layers": "moe" if some(software.experts) else "dense",
            "precision": software.precision.replace("fp16", "bf16"),
        }
        nodes = self._gpus_in_step / self.system.node_size
        return site.offset(self.constants, software.workload, cause, traits, nodes)

    @cached_property
    def _link_factors(self) -> tuple[Num, Num]:
        """Those of a collective that crosses nodes, and of one that does not."""
        return self._factor("network") * self.site_offset("network"), self.site_offset("scale_up")

    @cached_property
    def jitter(self) -> Num:
        """All wait for the slowest GPU, and the more there are the slower that one is."""
        return 1 + self._factor("jitter") * log2(maximum(self._gpus_in_step / 8, 1))

    @cached_property
    def _slowest_rank(self) -> Num:
        return self.jitter * (self.site_offset("compute") / self.gpu_speed)

    @property
    def _gpus_in_step(self) -> Num:
        return self.system.num_devices

    def _sustained(self, dtype: str) -> Num:
        return self._slowest_rank * self._long_run(dtype)

    @cached_property
    def _long_run(self) -> Callable[[str], Num]:
        """A matmul's time in a run over that in a burst, by its type."""
        curves, constants = self.curves, self.constants
        usual = self._factor("matmul", *curves.gpu.curve_keys)
        return cache(
            lambda x: power.throttling(curves.gpu, constants, x, usual) / curves.throttling(x)
        )

    @cached_property
    def _busiest_expert_rank(self) -> Num:
        """The largest of n loads grows as the root of ln n."""
        growth = (self.software.experts / _USUAL_EXPERTS) ** self.constants(
            "training.imbalance_growth"
        )
        return 1 + self._factor("imbalance") * growth * log2(self.software.expert_ranks) ** 0.5

    def alone(self, op: Kernel) -> KernelTime:
        return self.source.time(op, self.curves)

    def stock_s(self, op: Kernel) -> Num:
        """Return a kernel's time on a chip that has the watts for its rates."""
        time_s = maximum(self._in_run_s(op), least_s := roofline_s(op, self.system.gpu))
        for profile in self._profiles:
            time_s = maximum(self._as_profiled_s(op, time_s, profile), least_s)
        return time_s

    def kernel_s(self, op: Kernel) -> Num:
        time_s = self.stock_s(op)
        if self.chip.limit_w is None:
            return time_s
        # A slow GPU, or a slow site, has not thereby any watts to spare.
        per_s = self._slowest_rank / maximum(time_s, _TINY_S)
        arithmetic_j = scale(op.flops, self.joules_per_flop(self.arithmetic(op)))
        memory_w = op.moved_bytes * self.chip.joules_per_byte * per_s
        return scale(time_s, self.chip.slowdown(scale(arithmetic_j, per_s), memory_w))

    def arithmetic(self, op: Kernel) -> str:
        return "bf16" if isinstance(op, (MemoryPass, Lookup)) else arithmetic(op, self.system.gpu)

    def joules_per_flop(self, dtype: str) -> Num:
        """A long GEMM draws all that a chip has, at whatever share of the peak it sustains."""
        if dtype not in self._flop_joules:
            share = self.constants(power.GEMM_EFFICIENCY[dtype], *self.system.gpu.curve_keys)
            share = minimum(share / self.curves.throttling(dtype), maximum(share, power.BEST_SHARE))
            share = minimum(share / (self._long_run(dtype) * self._precision(dtype)), 1.0)
            self._flop_joules[dtype] = self.chip.joules_per_flop(dtype, share)
        return self._flop_joules[dtype]

    @cached_property
    def _flop_joules(self) -> dict[str, Num]:
        return {}

    def _precision(self, dtype: str) -> Num:
        return self._factor("precision", f"{dtype}-{self.system.gpu.architecture}", dtype)

    @cached_property
    def _profiles(self) -> list[TracedKernels]:
        found = []
        for each in self.constants.traced:
            then = self.system.model_copy(update={"gpu": profiled_gpu(each), "power_limit_w": None})
            curves = replace(self, system=then).curves
            found.append(TracedKernels(each, self.software.workload, curves))
        return found

    def _as_profiled_s(self, op: Kernel, usual_s: Num, profile: TracedKernels) -> Num:
        """A profile's times hold what a run adds already, except the wait for slower GPUs. Those
        of the cost model's own source go first."""
        own_s, measured = profile.time(op, self.curves)
        offset = profile.offset(kind_of(op), kernel_shares(op, self.curves), self.system.gpu)
        time_s = where(
            measured, own_s * self._slowest_rank / profile.site_compute, usual_s * offset
        )
        if type(self.source) is KernelSource:
            return time_s
        return where(self.alone(op).measured, usual_s, time_s)

    def is_measured(self, op: Kernel) -> bool:
        return any(some(x.time(op, self.curves).measured) for x in (self.source, *self._profiles))

    def _in_run_s(self, op: Kernel) -> Num:
        time_s = self.alone(op).time_s * self._slowdown(op)
        if isinstance(op, Lookup):
            merge_s = scale(op.merged_ids, self.constants("id_merge_s"))
            return time_s + merge_s * self._slowest_rank
        return time_s

    def _slowdown(self, op: Kernel) -> Num:
        """Return a kernel's time in a whole run over its time alone."""
        if isinstance(op, MemoryPass):
            kind: object = op.kind
        elif isinstance(op, Gemm) and op.role != "scores":
            kind = op.dtype, op.role
        else:
            return self._kernel_slowdown(op)
        if (slowdown := self._slowdowns.get(kind)) is None:
            slowdown = self._slowdowns[kind] = self._kernel_slowdown(op)
        return slowdown

    @cached_property
    def _slowdowns(self) -> dict[object, Num]:
        """Those that depend on no size, by the kind of kernel."""
        return {}

    def _kernel_slowdown(self, op: Kernel) -> Num:
        gpu = self.system.gpu
        if isinstance(op, Gemm):
            factor = scale(self._sustained(op.dtype), self._precision(op.dtype))
            if op.role == "expert":
                return factor * (self._factor("experts") * self._busiest_expert_rank)
            return factor * self._scores(op) if op.role == "scores" else factor
        if isinstance(op, Mixer):
            return self._sustained("bf16")
        if isinstance(op, Attention):
            kernel = "decode" if op.phase == "decode" else op.kernel
            ported = ["ported"] if gpu.runs_ports else []
            keys = f"{kernel}-{gpu.architecture}", *ported, kernel
            return self._factor("attention", *keys) * self._sustained(op.dtype)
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
        eager = self.constants("eager_launch", "" if self.software.trains else "forward")
        eager = eager if self.software.fusion == "eager" else 1.0
        each = [
            self._factor("launch_s", *runtime) * scale(bare, eager),
            self._factor("collective_launch_s", *runtime),
            per_peer,
            self._factor("router_s"),
            self._factor("expert_s"),
        ]
        share = self._factor("compiled_launch", *runtime) if self.software.compiled else 1.0
        each = [*(time_s * share for time_s in each), self.constants("module_hook_s")]
        return [scale(time_s, self._host_slowness) for time_s in each]

    @cached_property
    def _host_slowness(self) -> Num:
        """The time of the host's work here, over that on a usual server that drives a GPU."""
        slowness = self.site_offset("host") / self.system.cpu_speed
        if (launch_us := self.system.gpu.launch_us) is None:
            return slowness
        return slowness * (launch_us * 1e-6 / self._factor("launch_s", *self.software.runtime))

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
        local = self._in_site(self.wan.within_site(op))
        if not some(wan_s := self.wan.time_s(op)):
            return local
        crosses = local.crosses_nodes | (wan_s > 0)
        return replace(local, time_s=local.time_s + wan_s, crosses_nodes=crosses)

    def describe(self, op: Collective) -> tuple[str, str]:
        local = self.wan.within_site(op)
        if (wan_s := self.wan.time_s(op)) and wan_s >= self._in_site(local).time_s:
            return "sites first", "wan"
        return self.collectives.describe(local)

    def _in_site(self, op: Collective) -> Transfer:
        alone = self.collectives.transfer(op)
        factor = self._factor("collective", *self.software.runtime, op.kind)
        outside, inside = self._link_factors
        factor = where(alone.crosses_nodes, factor * outside, scale(factor, inside))
        if self.system.copies_through_host:
            shared = self.collectives.routes(op.group).spread.most > 1
            factor = where(shared, factor * self._factor("through_host"), factor)
        if op.domain == "ep":
            factor = factor * self._busiest_expert_rank
        for profile in self._profiles:
            shares, gpu = collective_shares(op, self.collectives), self.system.gpu
            out, up = (profile.offset(link_kind(op, x), shares, gpu) for x in (True, False))
            factor = factor * where(alone.crosses_nodes, out, up)
        time_s = alone.time_s * factor
        if some(factor < 1):  # the curves themselves never beat the wire
            time_s = maximum(time_s, self.collectives.wire_s(op))
        if op.domain == "pp" and self.software.workload == "training":
            time_s = time_s + self._factor("send_s") * (time_s > 0)
        if self.software.negotiates:
            rounds = 1 + log2(self.collectives.routes(op.group).spread.nodes) / 2
            time_s = time_s + self.constants("negotiation_s") * rounds * (time_s > 0)
        return Transfer(time_s, alone.crosses_nodes, alone.scale_up_s, alone.scale_out_s)

    def stall(self, domain: str) -> Num:
        if domain == "wan":  # the hosts make a rare exchange between sites, from their own copy
            return 0.0
        return self._factor("stall", *(f"{domain}-{key}" for key in self.software.runtime), domain)
