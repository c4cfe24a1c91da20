"""The keys that describe the interconnect, and what is wrong with it."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from perfmodel.config import (
    MAX_DEVICES,
    Batched,
    Config,
    Degree,
    Fraction,
    Items,
    Number,
    Whole,
    Word,
)

Ratio = Annotated[float, Field(ge=1, le=1024), Number]
Device = Annotated[int, Field(ge=0, lt=MAX_DEVICES), Number]


class Network(Config):
    """The fabric in and between scale-up domains (nodes)."""

    topology: Annotated[Literal["rail", "rail_only", "fat_tree"], Word] = "rail"
    """rail: NIC i of every node joins a leaf of rail i, and spines join the rails. rail_only:
    nothing joins the rails. fat_tree: all NICs of a node join one leaf."""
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

    def __hash__(self) -> int:
        return hash(self.model_dump_json())
