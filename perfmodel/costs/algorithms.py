"""The algorithms that can run a collective, each as a curve of time against buffer size."""

from typing import NamedTuple

from perfmodel.arrays import Mask, Num, clip, log2, maximum, minimum, some, where
from perfmodel.constants import Constants
from perfmodel.operations import Collective
from perfmodel.systems import torus
from perfmodel.systems.closed_form import ranks_within
from perfmodel.systems.patterns import Pattern, pattern_of
from perfmodel.systems.routing import Routes

_IN_SWITCH = ("hopper", "blackwell")  # whose NVSwitches can reduce (NVLS)
_NEVER_S = 1e30


class Curve(NamedTuple):
    """time = latency + ramp x sqrt(bytes) + slope x bytes, as for any pipeline of chunks."""

    algorithm: str
    pattern: Pattern
    latency_s: Num
    ramp: Num
    slope: Num
    scale_up: Num  # seconds that a byte of the buffer keeps the busiest link busy
    scale_out: Num
    sent: tuple[Num, Num]  # bytes of its pattern for each of the buffer: in nodes, and between them

    def only(self, allowed: Mask) -> "Curve":
        return self._replace(latency_s=where(allowed, self.latency_s, _NEVER_S))

    def wire_s_per_byte(self, route: Routes) -> Num:
        """Return what a byte of the buffer takes on the busiest link, at its datasheet rate."""
        (inside, between), busy = self.sent, route.busy(self.pattern)
        wire_s = maximum(busy.scale_up * inside, busy.scale_out * between)
        return where(self.latency_s < _NEVER_S, wire_s, _NEVER_S)

    def absent_unless(self, allowed: Mask) -> "Curve":
        """As `only`, for one that would load the links less than the others do."""
        up, out = (where(allowed, each, _NEVER_S) for each in (self.scale_up, self.scale_out))
        return self.only(allowed)._replace(scale_up=up, scale_out=out)


class Algorithms:
    """Builds the curves of one domain's groups."""

    def __init__(self, route: Routes, constants: Constants) -> None:
        gpu = route.system.gpu
        self.route, self.constants = route, constants
        self.link = "pcie" if gpu.scaleup_kind == "pcie" else gpu.family
        self.ranks, self.nodes, self.local = route.spread[:3]
        self.crosses = some(route.crosses_nodes)
        self.base_us = constants("collective_base_us", gpu.family)
        self.hop_us = constants("link_hop_us", self.link)
        if gpu.scaleup_latency_us is not None:
            self.hop_us = gpu.scaleup_latency_us
        self.efficiency = constants("link_efficiency", self.link)
        self.link_us = route.system.network.link_latency_us

    def curves(self, op: Collective) -> list[Curve]:
        """What the library may choose from. It picks the quickest for each size."""
        if op.kind == "send_recv":
            return [self._send(pattern_of(op))]
        if op.kind == "all_to_all" and op.library in ("deepep", "deepep_low_latency"):
            return [self._dispatch(op.library, op.copies, op.expert_groups)]
        if op.kind == "all_to_all":
            return [self._all_to_all()]
        passes = 2 if op.kind == "all_reduce" else 1
        if self.route.torus:
            return [self._along_axes(passes)]
        curves = [self._ring(passes, "ll")]
        if self.crosses:
            curves.append(self._ring(passes, "simple").only(self.route.crosses_nodes))
        if op.kind != "all_reduce":
            return curves
        if self.crosses:
            curves += [self._tree(p).only(self.route.crosses_nodes) for p in ("ll", "simple")]
        if self.link != "pcie" and some(able := self.route.system.gpu.is_of(_IN_SWITCH)):
            # Up to four ranks, a ring is as quick; and boards of four have no switch.
            switched = able & (self.local > 4) & (self.route.on_mesh ^ True)
            if some(switched):
                curves.append(self._in_switch().absent_unless(switched))
        reads_peers = not self.route.system.copies_through_host
        if op.library == "custom" and reads_peers and some(inside := self.nodes == 1):
            curves.append(self._custom().only(inside))
        return curves

    def _along_axes(self, passes: int) -> Curve:
        """Rings along every axis of a torus at once. Between slices, each chip then swaps its
        shard with its peers, by recursive halving and doubling."""
        latency_us = self.base_us + passes * self._links_us(1, log2(self.nodes))
        if self.crosses:
            latency_us = latency_us + passes * self._climb_us("ring_simple") / 2
        inside, between = passes - passes / self.local, passes - passes / self.nodes
        return self._curve("ring", "ring", latency_us, inside, between, "ring_simple")

    def _links_us(self, inside: Num, between: Num, send: bool = False) -> Num:
        """What links add to so many steps in nodes and between them. A step on a torus crosses the
        group, or for a `send` reaches the next rank."""
        route, link_us = self.route, self.link_us
        if route.torus:
            hops = (torus.neighbour_hops if send else torus.diameter)(route.lines)
            inside_us = inside * hops * (self.hop_us if link_us is None else link_us)
        elif link_us is None:
            return 0.0
        else:
            inside_us = inside * (self.local > 1) * where(route.on_mesh, 1, 2) * link_us
        if link_us is None:
            return inside_us
        return inside_us + between * route.crosses_nodes * route.links_between_nodes * link_us

    def _ring(self, passes: int, protocol: str) -> Curve:
        latency_us = self.base_us + passes * (self.ranks - self.nodes) * self._hop_us(protocol)
        if self.crosses:
            latency_us = latency_us + (self.nodes - 1) * (
                passes * self.constants("nic_hop_us", f"ring_{protocol}")
            )
        latency_us = latency_us + passes * self._links_us(self.ranks - self.nodes, self.nodes - 1)
        sent, key = passes - passes / self.ranks, f"ring_{protocol}"
        return self._curve("ring", "ring", latency_us, sent, sent, key, own=1 / self.ranks)

    def _tree(self, protocol: str) -> Curve:
        """A chain inside each node, and two binary trees over the nodes."""
        key = f"tree_{protocol}"
        latency_us = self.base_us + 2 * (self.local - 1) * self._hop_us(protocol)
        latency_us = latency_us + self._climb_us(key)
        latency_us = latency_us + 2 * self._links_us(self.local - 1, log2(self.nodes))
        return self._curve("tree", "ring", latency_us, 2 - 2 / self.local, self._tree_bytes(), key)

    def _in_switch(self) -> Curve:
        """A rank sends its buffer to be summed, then its shard of the sum. Trees join nodes."""
        constant = self.constants
        latency_us = constant("in_switch_us", self.link) + 2 * self._links_us(1, log2(self.nodes))
        if self.crosses:
            latency_us = latency_us + self._climb_us("hierarchical")
        return self._curve(
            "in_switch",
            "ring",
            latency_us,
            1 + 1 / self.local,
            minimum(self.nodes - 1, 2),
            "hierarchical",
            efficiency=constant("in_switch_efficiency", self.link),
            ramp=constant("link_ramp", f"in_switch_{self.link}"),
        )

    def _hop_us(self, protocol: str) -> Num:
        """One step inside a node."""
        spanning_us = self.constants("spanning_hop_us", protocol)
        return where(self.route.crosses_nodes, spanning_us, self.hop_us)

    def _climb_us(self, key: str) -> Num:
        """Up a tree of nodes and down again."""
        return log2(self.nodes) * (2 * self.constants("nic_hop_us", key))

    def _tree_bytes(self) -> Num:
        """Two nodes swap the buffer once. Of more, some pass on twice that, less smoothly."""
        return where(self.nodes > 2, 2 / self.constants("tree_efficiency"), 1.0)

    def _custom(self) -> Curve:
        """Ranks read each other's memory directly: two steps, however many there are."""
        constant = self.constants
        latency_us = constant("custom_base_us", self.link) + self._links_us(2, 0)
        latency_us = latency_us + constant("custom_peer_us", self.link) * (self.ranks - 1)
        sent, ramp = 2 - 2 / self.ranks, constant("link_ramp", "custom")
        return self._curve(
            "custom", "ring", latency_us, sent, 0.0, "", own=1 / self.ranks, ramp=ramp
        )

    def _all_to_all(self) -> Curve:
        """A send and a receive for each peer; those on other hosts cost the most."""
        near, host = self.local, self.route.system.gpu.gpus_per_host
        if self.route.torus:  # its chips forward for each other, and one exchange serves a slice
            near = self.ranks - self.nodes + 1
        elif host is not None:
            near = minimum(near, ranks_within(self.route.axes, host))
        latency_us = self.base_us + self.constants("send_us") + self._links_us(1, 1)
        latency_us = latency_us + (self.ranks - near) * self.constants("remote_peer_us")
        own = 1 / maximum(self.local - 1, 1)
        return self._curve("pairwise", "all_to_all", latency_us, 1.0, 1.0, "all_to_all", own=own)

    def _send(self, pattern: Pattern) -> Curve:
        network_us = self.route.crosses_nodes * self.constants("nic_hop_us", "tree_ll")
        latency_us = self.base_us + self.constants("send_us") + network_us
        latency_us = latency_us + self._links_us(1, 1, send=True)
        return self._curve("direct", pattern, latency_us, 1.0, 1.0, "send_recv")

    def _dispatch(self, library: str, copies: int, groups: tuple[int, int]) -> Curve:
        """Expert dispatch or combine. The buffer holds `copies` of each token, routed evenly."""
        constant, keys = self.constants, (f"{library}_{self.link}", library)
        latency_us = constant("dispatch_base_us", *keys) + self._links_us(1, 1)
        if library == "deepep":
            inside, between = (reached(x, copies, groups) for x in (self.ranks, self.nodes))
            stages = log2(self.nodes)
        else:  # each copy goes straight to its expert, and none is passed on
            inside, between, stages = self.local / self.ranks, 1.0, self.route.crosses_nodes
        return self._curve(
            library,
            "all_to_all",
            latency_us + stages * constant("dispatch_network_us", library),
            inside,
            between,
            library,
            efficiency=constant("dispatch_efficiency", *keys),
            ramp=constant("link_ramp", "dispatch"),
        )

    def _curve(
        self,
        algorithm: str,
        pattern: Pattern,
        latency_us: Num,
        inside: Num,
        between: Num,
        key: str,
        *,
        own: Num = 0.0,
        efficiency: Num | None = None,
        ramp: Num | None = None,
    ) -> Curve:
        """A byte of the buffer puts `inside` bytes of the pattern on links in nodes and `between`
        on the network. For `own` more, the same channels copy the rank's own shard. `key` picks
        the NIC's efficiency."""
        constant, busy = self.constants, self.route.busy(pattern)
        per_byte = busy.scale_up / (self.efficiency if efficiency is None else efficiency)
        scale_up = per_byte * inside
        slope = scale_up + per_byte * own * constant("own_shard_cost")
        ramp = constant("link_ramp", self.link) if ramp is None else ramp
        filling = slope * (ramp * ramp)
        scale_out: Num = 0.0
        if self.crosses:
            scale_out = busy.scale_out * between / constant("nic_efficiency", key)
            nic_filling = scale_out * constant("nic_ramp") ** 2
            relayed_slope = slope + scale_out
            if pattern == "chain":
                # Hops in a node and between nodes are separate sends, and only the slower counts.
                filling, slope = maximum(filling, nic_filling), maximum(slope, scale_out)
                # So a much quicker hop contends with nothing; it fades in, to leave no jump.
                scale_up = clip(2 * scale_up - scale_out, 0.0, scale_up)
            else:
                filling, slope = filling + nic_filling, _slower(slope, scale_out)
            # With no spines between the rails, the hop to the right one comes first.
            slope = where(self.route.crosses_rails(pattern), relayed_slope, slope)
        latency_s = latency_us * 1e-6
        ramp = (latency_s * filling) ** 0.5
        return Curve(
            algorithm, pattern, latency_s, ramp, slope, scale_up, scale_out, (inside, between)
        )


def reached(targets: Num, copies: Num, groups: tuple[int, int] = (1, 1)) -> Num:
    """Distinct targets that a token's copies reach, per copy. They choose among those that hold
    some of the token's `groups` of experts."""
    picked, count = groups
    if picked < count:
        targets = maximum(targets * (1 - (1 - picked / count) ** maximum(count / targets, 1)), 1)
    return targets * (1 - (1 - 1 / targets) ** copies) / copies


def _slower(a: Num, b: Num) -> Num:
    """Two stages of a pipeline. The slower sets the pace; near a tie each also stalls the other."""
    a, b = a * a, b * b
    return ((a * a + b * b) ** 0.5) ** 0.5
