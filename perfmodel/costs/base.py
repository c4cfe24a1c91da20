"""The cost model: the time of an operation that has the device and the fabric to itself."""

import copy
from dataclasses import replace
from typing import ClassVar, Self

from perfmodel.arrays import Mask, Num
from perfmodel.costs.calibrated import Calibrated
from perfmodel.costs.collectives import Transfer
from perfmodel.costs.kernel_source import KernelSource
from perfmodel.operations import Collective, Host, Kernel, Offload
from perfmodel.systems.cluster import System


class CostModel:
    """The calibrated cost model. A subclass overrides what it prices otherwise. Sizes, and the
    rates of `system`, may be arrays."""

    framework: ClassVar[str | None] = None  # conventions that it brings, in place of the task's
    has_range: ClassVar[bool] = True  # the errors of measured runs are a guide to its own
    reads_fabric: ClassVar[bool] = True  # its collectives depend on the network's shape
    kernels: KernelSource | None = None  # in place of the fitted curves
    calibrated: Calibrated

    def __init__(self, kernels: KernelSource | None = None) -> None:
        if kernels is not None:
            self.kernels = kernels

    @property
    def name(self) -> str:
        return "calibrated" if type(self) is CostModel else type(self).__name__.lower()

    @property
    def system(self) -> System:
        return self.calibrated.system

    def bound(self, calibrated: Calibrated) -> Self:
        """Return a copy that prices one job."""
        if self.kernels is not None:
            calibrated = replace(calibrated, source=self.kernels)
        for_job = copy.copy(self)
        vars(for_job)["calibrated"] = calibrated
        return for_job

    def nic_bytes_per_s(self, system: System) -> Num:
        return system.nic_bytes_per_s

    def crosses_nodes(self, op: Collective) -> Mask:
        wan = self.calibrated.wan
        routes = self.calibrated.collectives.routes(wan.within_site(op).group)
        return routes.crosses_nodes | (wan.sites_of(op) > 1)

    def kernel_s(self, op: Kernel) -> Num:
        return self.calibrated.kernel_s(op)

    def kernel_source(self, op: Kernel) -> str:
        """Return where a kernel's time comes from, in a batch of one."""
        if type(self).kernel_s is not CostModel.kernel_s:
            return self.name
        return "measured" if self.calibrated.is_measured(op) else "curve"

    def host_s(self, op: Host) -> Num:
        return self.calibrated.host_s(op)

    def offload_s(self, op: Offload) -> Num:
        return self.calibrated.offload_s(op)

    def transfer(self, op: Collective) -> Transfer:
        return self.calibrated.transfer(op)

    def stall(self, domain: str) -> Num:
        """The share of a domain's overlapped time that compute loses all the same."""
        return self.calibrated.stall(domain)

    def describe(self, op: Collective) -> tuple[str, str]:
        """The algorithm and the limiting link, in a batch of one."""
        return self.calibrated.describe(op)
