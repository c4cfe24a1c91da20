"""MAD-Max's flat rates: only weight GEMMs, lookups and bytes on links cost time."""

from functools import cached_property

from perfmodel.arrays import Mask, Num, where
from perfmodel.costs.base import CostModel
from perfmodel.costs.collectives import Transfer
from perfmodel.madmax.policy import LevelGroup
from perfmodel.operations import Collective, Gemm, Host, Kernel, Lookup
from perfmodel.systems.cluster import System, Utilisation


class MadMax(CostModel):
    framework = "madmax"
    has_range = False
    reads_fabric = False

    @cached_property
    def _rates(self) -> Utilisation:
        return self.system.utilisation or Utilisation()

    def kernel_s(self, op: Kernel) -> Num:
        gpu, speed = self.system.gpu, self.calibrated.gpu_speed
        if isinstance(op, Gemm) and op.role not in ("head", "scores"):
            return op.flops / (gpu.peak_flops(op.dtype) * self._rates.flops_util * speed)
        if isinstance(op, Lookup):
            return op.size_bytes / (gpu.memory_bytes_per_s * self._rates.mem_bw_util * speed)
        return 0.0

    def host_s(self, op: Host) -> Num:
        return 0.0

    def nic_bytes_per_s(self, system: System) -> Num:
        return system.nic_bytes_per_s * (system.utilisation or Utilisation()).nic_share

    def crosses_nodes(self, op: Collective) -> Mask:
        if isinstance(op.group, LevelGroup):
            return (self.system.num_devices > self.system.node_size) & op.group.outermost
        return super().crosses_nodes(op)

    def transfer(self, op: Collective) -> Transfer:
        rates, crosses = self._rates, self.crosses_nodes(op)
        inside = self.system.scaleup_bytes_per_s * rates.nvlink_util
        across = self.nic_bytes_per_s(self.system) * rates.ibroce_util
        if op.kind not in ("all_to_all", "send_recv"):
            across = rates.ar_perc_intra * inside + (1 - rates.ar_perc_intra) * across
        halves = 2 if op.kind in ("all_gather", "reduce_scatter") else 1
        time_s = op.size_bytes * (op.group.size > 1) / (where(crosses, across, inside) * halves)
        return Transfer(time_s, crosses)

    def describe(self, op: Collective) -> tuple[str, str]:
        return "flat rate", "nic" if self.crosses_nodes(op) else "scale-up"

    def stall(self, domain: str) -> Num:
        return 0.0
