"""Traffic between sites. A collective reduces within each site first, so that a site sends one
copy of each group's buffer, however many of its ranks the group has there."""

from dataclasses import dataclass, field, replace

from perfmodel.arrays import Num, masked, maximum, minimum, some
from perfmodel.constants import Constants
from perfmodel.operations import Collective, Group
from perfmodel.parallel.layout import within
from perfmodel.systems.cluster import System


@dataclass(frozen=True, eq=False)
class Wan:
    system: System
    constants: Constants
    _groups: dict[Group, Group] = field(default_factory=dict, init=False)

    def within_site(self, op: Collective) -> Collective:
        """Return the part of a collective that runs on one site's own fabric."""
        if self.system.network.sites == 1:
            return op
        return replace(op, group=self._local(op.group))

    def time_s(self, op: Collective) -> Num:
        """Return what crossing between sites adds to that. They exchange their shares directly."""
        network = self.system.network
        if network.sites == 1 or not some(crosses := self.sites_of(op) > 1):
            return 0.0
        latency_s = (2 if op.kind == "all_reduce" else 1) * network.wan_latency_ms * 1e-3
        time_s = latency_s + self.wire_s(op) / self.constants("wan_efficiency")
        return masked(time_s, crosses & (op.size_bytes > 0))

    def wire_s(self, op: Collective) -> Num:
        """Return the time of a site's bytes at the full rate of its link, or else of its NICs."""
        system = self.system
        if system.network.wan_gbps is None:
            return 0.0
        sites, ranks = self.sites_of(op), system.site_devices
        groups = ranks / self._local(op.group).size
        copies = {"all_reduce": 2 * groups, "all_to_all": ranks}.get(op.kind, groups)
        share = (sites > 1) * 1.0 if op.kind == "send_recv" else 1 - 1 / sites
        rate = minimum(system.network.wan_gbps * 1e9 / 8, ranks * system.nic_bytes_per_s)
        return op.size_bytes * copies * share / rate

    def sites_of(self, op: Collective) -> Num:
        if self.system.network.sites == 1:
            return 1
        return maximum(op.group.size / self._local(op.group).size, 1)

    def _local(self, group: Group) -> Group:
        if group not in self._groups:
            ranks = self.system.site_devices
            self._groups[group] = replace(within(group, ranks), world=minimum(group.world, ranks))
        return self._groups[group]
