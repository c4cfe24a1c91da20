"""Pools: the parts into which a job divides its GPUs, and the links between them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from perfmodel.arrays import Num, maximum, minimum, total, where
from perfmodel.costs.base import CostModel
from perfmodel.operations import Axis, Collective, Group
from perfmodel.results.bill import Bill, bill
from perfmodel.systems.accelerators import Accelerator
from perfmodel.systems.cluster import System
from perfmodel.systems.network import Network

# The keys of a system that hold for the whole cluster, whichever GPU a pool of it has.
_CLUSTER_KEYS: tuple[str, ...]
_CLUSTER_KEYS = ("nic_gbps_per_gpu", "network", "host_memory_gib", "mtbf_gpu_hours", "prices")
_CLUSTER_KEYS += ("host_speed", "carbon_g_per_kwh", "power_limit_w")


@dataclass(frozen=True, eq=False)
class DevicePool:
    """GPUs that run their phases in turn."""

    name: str
    system: System  # these GPUs alone
    whole: System
    apart: bool = False  # the pools differ in their GPU, so no node holds some of each

    def send_s(self, cost: CostModel, size_bytes: Num) -> Num:
        """Return the time in which each of its GPUs sends so much to, or receives it from, one in
        another pool. `cost` is bound to a case on this pool."""
        stride = maximum(self.whole.num_devices // 2, self.system.node_size if self.apart else 1)
        devices = maximum(self.whole.num_devices, 2 * stride)
        joined = cost.system.model_copy(update={"num_devices": devices, **self._between_sites()})
        pairs = Group((Axis(2, stride),), 2 * stride)
        op = Collective("handover", "send_recv", "kv", pairs, size_bytes)
        return cost.bound(replace(cost.calibrated, system=joined)).transfer(op).time_s

    def _between_sites(self) -> dict[str, Network]:
        """Return the network on which a whole site's GPUs send as fast as the pools' do: no more
        of them share its link than the smaller pool has."""
        network, site = self.whole.network, self.whole.site_devices
        if network.sites == 1 or network.wan_gbps is None:
            return {}
        own, others = self.system.num_devices, self.whole.num_devices - self.system.num_devices
        sending = where(others > 0, minimum(minimum(own, others), site), site)
        rate = {"wan_gbps": network.wan_gbps * site / sending}
        return {"network": network.model_copy(update=rate)}

    def within_sites(self) -> "DevicePool":
        """Return it as a pool of replicas that each lie in a site, and so never use the WAN."""
        network = self.system.network
        if network.sites == 1:
            return self
        local = {"network": network.model_copy(update={"sites": 1})}
        return replace(self, system=self.system.model_copy(update=local))


def one_pool(system: System, name: str = "all") -> DevicePool:
    return DevicePool(name, system, system)


def split(
    system: System,
    names: tuple[str, str],
    count: Num,
    gpu: Accelerator | None = None,
    price_per_gpu_hour: Num | None = None,
) -> tuple[DevicePool, DevicePool]:
    """Return a pool of `count` GPUs, which may be of another kind, and a pool of the rest. A
    system's price is its own GPU's, so another kind has one only if it is given."""
    own = system.model_copy(update={"num_devices": count})
    if apart := gpu is not None and gpu != system.gpu:
        kept = {x: getattr(system, x) for x in system.model_fields_set.intersection(_CLUSTER_KEYS)}
        own = System.model_construct(**kept, gpu=gpu, num_devices=count)
    if price_per_gpu_hour is not None:
        own = own.model_copy(update={"price_per_gpu_hour": price_per_gpu_hour})
    # A count that leaves none is refused by a rule, which needs the pools to exist.
    rest = system.model_copy(update={"num_devices": maximum(system.num_devices - count, 1)})
    return DevicePool(names[0], own, system, apart), DevicePool(names[1], rest, system, apart)


def kinds_of(pools: Sequence[DevicePool]) -> list[System]:
    """Return the whole system, and as large a one of any other GPU that a pool has."""
    first, whole = pools[0], pools[0].whole
    size = {"num_devices": whole.num_devices, "network": whole.network}
    return [whole, first.system.model_copy(update=size)] if first.apart else [whole]


def joint_bill(pools: Sequence[DevicePool]) -> Bill:
    """Return the pools' bills added up. A figure that one of them lacks is unknown."""
    whole = pools[0].whole
    if len(pools) == 1 or (whole.prices is not None and not pools[0].apart):  # one network's parts
        return bill(whole)
    figures = zip(*map(_bill_among, pools), strict=True)
    return Bill(*(None if any(x is None for x in each) else total(each) for each in figures))  # type: ignore[arg-type]


def _bill_among(pool: DevicePool) -> Bill:
    """Return a pool's share of a cluster of its GPUs. Even a lone node needs a network."""
    system, whole = pool.system, pool.whole
    if system.prices is None:
        return bill(system)
    count = maximum(whole.num_devices, 2 * system.node_size)
    large = bill(system.model_copy(update={"num_devices": count, "network": whole.network}))
    return Bill(*(None if x is None else x * (system.num_devices / count) for x in large))  # type: ignore[arg-type]


def peak_flops(pools: Sequence[DevicePool], dtype: str) -> Num:
    """Return the peak of all their GPUs. One that lacks the format counts in bf16."""
    gpus = ((pool.system.gpu, pool.system.num_devices) for pool in pools)
    return total(n * gpu.peak_flops(dtype if gpu.supports(dtype) else "bf16") for gpu, n in gpus)


def unpriced(pools: Sequence[DevicePool], key: str) -> list[str]:
    """Return a warning where the system has a price, and a pool with another GPU has none."""
    if bill(pools[0].whole).dollars_per_hour is None:
        return []
    return [
        f"the {pool.name} pool's {pool.system.gpu.name} has no price, so there are no dollars; "
        f"give {key}"
        for pool in pools
        if bill(pool.system).dollars_per_hour is None
    ]
