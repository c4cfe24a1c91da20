"""The keys that describe the interconnect, and what is wrong with it."""

import math
import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from perfmodel.config import (
    MAX_DEVICES,
    Batched,
    Config,
    Degree,
    Fraction,
    Items,
    Number,
    Positive,
    Whole,
    Word,
)

Ratio = Annotated[float, Field(ge=1, le=1024), Number]
Device = Annotated[int, Field(ge=0, lt=MAX_DEVICES), Number]
Topology = Literal["rail", "rail_only", "fat_tree", "torus", "dragonfly"]

MAX_AXES = 6
MAX_SITES = 4096
# The keys that name parts of one fabric.
_OF_ONE_SITE = ("graph", "degraded", "failed", "rank_to_device", "scatter_seed", "cluster_nodes")


def _lengths(value: Any) -> Any:
    if isinstance(value, str):
        return re.split(r"\s*[x\N{MULTIPLICATION SIGN},;]\s*", value.strip().lower())
    return [value] if isinstance(value, int) else value


class Network(Config):
    """The fabric in and between scale-up domains (nodes)."""

    topology: Annotated[Topology, Word] | None = None
    """rail: NIC i of every node joins a leaf of rail i, and spines join the rails. rail_only:
    nothing joins the rails. fat_tree: all NICs of a node join one leaf. torus: a node is a slice
    of chips joined directly, and a fat tree joins the slices. dragonfly: groups of switches, with
    every pair of groups linked. Default: torus for a chip of that kind or a `shape`, else rail."""
    radix: Annotated[int, Field(ge=4, le=4096, multiple_of=2), Number] = 64
    """Ports of a switch, at the NIC's rate. Half of a leaf's face the nodes."""
    tiers: Annotated[int, Field(ge=2, le=3), Number] | None = None
    """Default: 2 if the radix allows it and no key describes pods, else 3."""
    nodes_per_leaf: Degree | None = None
    """Default: as many as half the radix holds."""
    nodes_per_pod: Degree | None = None
    """Nodes under one set of spines, in three tiers. Default: those of radix / 2 leaves."""
    oversubscription: Batched[Ratio] = 1.0
    """A leaf's downlink rate over its uplink rate."""
    spine_oversubscription: Batched[Ratio] = 1.0
    """The same for a spine, in three tiers."""
    gpus_per_board: Degree | None = None
    """GPUs on one first-level switch, where a scale-up domain has two levels: the servers of a
    supernode, or the PCIe switches of a host."""
    board_oversubscription: Batched[Ratio] = 1.0
    """The rate of a board's GPU links over that of its uplink."""
    graph: str | None = None
    """A GraphML or node-link JSON file that gives the fabric, in place of the keys above."""

    degraded: dict[str, Fraction] = Field(default_factory=dict)
    """The share of its rate left to a NIC, a switch or a link: {"nic3": 0.5}."""
    failed: Annotated[tuple[str, ...], Items] = ()
    """NICs, switches and links that carry nothing: ["leaf0--spine1"]."""
    slow_gpus: dict[Device, Fraction] = Field(default_factory=dict)
    """The share of its speed left to a device: {"5": 0.8}."""

    rank_to_device: Annotated[tuple[Device, ...], Items] | None = None
    """The device of each rank. Default: rank r is on device r."""
    scatter_seed: Whole | None = None
    """Give the job its nodes in a random order, drawn from this seed."""
    cluster_nodes: Degree | None = None
    """Nodes of the whole cluster, where the job holds only some."""

    shape: Annotated[tuple[Degree, ...], BeforeValidator(_lengths)] | None = None
    """Chips along each axis of a torus: [4, 4, 8] or "4x4x8". Ranks fill the first axis first.
    Default: as near a cube as the slice allows."""
    wraparound: bool | Annotated[tuple[bool, ...], Items] | None = None
    """Whether a torus's axes close into rings: one answer, or one for each. Default: the chip's."""
    groups: Degree | None = None
    """Of a dragonfly. Default: as many as the cluster fills."""
    switches_per_group: Degree | None = None
    """Default: as few as hold the cluster in `groups`, or else half the radix."""
    endpoints_per_switch: Degree | None = None
    """NICs on a dragonfly's switch. Default: a quarter of the radix."""
    global_taper: Batched[Annotated[float, Field(ge=1e-3, le=16), Number]] = 1.0
    """The rate of a group's global links over that of its NICs: 0.57 on Frontier."""
    link_latency_us: Batched[Annotated[float, Field(ge=0, le=1e6), Number]] | None = None
    """Of each link that a message crosses. On a torus, the whole time of a hop, by default about
    1; elsewhere it adds to the measured latencies."""

    scaleup_radix: Batched[Annotated[int, Field(ge=4, le=MAX_DEVICES), Number]] = 72
    """For prices: the GPUs that one tier of scale-up switches joins, as in an NVL72."""
    copper_reach_gpus: Batched[Degree] = 72
    """For prices: the GPUs within reach of copper. Scale-up links beyond them are optical."""

    sites: Annotated[int, Field(ge=1, le=MAX_SITES), Number] = 1
    """Datacentres that share the GPUs equally. The other keys describe the fabric of each."""
    wan_gbps: Batched[Positive] | None = None
    """One site's link to the others, one way. Required with several sites."""
    wan_latency_ms: Batched[Annotated[float, Field(ge=0, le=1e6), Number]] = 5.0
    """From one site to another, one way. Fibre takes 4.9 for 1,000 km."""

    @model_validator(mode="after")
    def _axes_agree(self) -> Self:
        for key, axes in (("shape", self.shape), ("wraparound", self.wraparound)):
            if isinstance(axes, tuple) and not 1 <= len(axes) <= MAX_AXES:
                raise ValueError(f"{key} has {len(axes)} axes; give 1 to {MAX_AXES}")
        if self.shape and math.prod(self.shape) > MAX_DEVICES:
            raise ValueError(f"shape holds more than {MAX_DEVICES:,} chips")
        by_axis = self.wraparound if isinstance(self.wraparound, tuple) else None
        if self.shape and by_axis and len(by_axis) != len(self.shape):
            raise ValueError(
                f"wraparound has {len(by_axis)} axes and shape has {len(self.shape)}; give one "
                "true or false, or one for each axis"
            )
        return self

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if self.tiers == 2 and (self.nodes_per_pod or self.spine_oversubscription > 1):
            raise ValueError(
                "tiers = 2 has no pods; set tiers to 3, or leave out nodes_per_pod and "
                "spine_oversubscription"
            )
        if self.board_oversubscription > 1 and self.gpus_per_board is None:
            raise ValueError("board_oversubscription needs gpus_per_board")
        if self.rank_to_device is not None and self.scatter_seed is not None:
            raise ValueError("rank_to_device and scatter_seed both place the ranks; give one")
        return self

    @model_validator(mode="after")
    def _sites_are_joined(self) -> Self:
        if self.sites == 1:
            return self
        if self.wan_gbps is None:
            raise ValueError(f"sites = {self.sites} needs wan_gbps, the rate of one site's link")
        for key in _OF_ONE_SITE:
            if getattr(self, key) not in (None, (), {}):
                raise ValueError(
                    f"{key} describes one fabric, and sites = {self.sites} makes several; export "
                    "the sites' graph, and give it as network.graph without sites"
                )
        return self

    def __hash__(self) -> int:
        return hash(self.model_dump_json())
