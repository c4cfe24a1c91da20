"""Chakra's messages, and a stage's nodes written with them for each of its ranks.

The field numbers are those of Chakra's et_def.proto. Only the fields that are written are declared.
"""

import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, proto

from perfmodel.arrays import scalar
from perfmodel.operations import Group
from perfmodel.parallel.layout import Layout
from perfmodel.parallel.ranks import rank_lists
from perfmodel.report.chakra.graph import Node

PRODUCER = "perfmodel"
_VERSION = "0.0.4"
_NODE_TYPES = {"kernel": 4, "host": 4, "send": 5, "receive": 6, "collective": 7}
_COLLECTIVE_TYPES = {"all_reduce": 0, "all_gather": 2, "all_to_all": 6, "reduce_scatter": 7}
_FIELDS = {
    "Attribute": {
        "name": (1, "string"),
        "int32_val": (7, "int32"),
        "int64_val": (9, "int64"),
        "uint64_val": (13, "uint64"),
        "bool_val": (27, "bool"),
        "string_val": (29, "string"),
    },
    "GlobalMetadata": {"version": (1, "string"), "attr": (2, "message")},
    "Node": {
        "id": (1, "uint64"),
        "name": (2, "string"),
        "type": (3, "int32"),
        "data_deps": (5, "uint64"),
        "duration_micros": (7, "uint64"),
        "attr": (10, "message"),
    },
}
_MOST_INT64 = 2**63 - 1


@cache
def _message(name: str) -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="chakra.proto", syntax="proto3")
    for message_name, fields in _FIELDS.items():
        message = file.message_type.add(name=message_name)
        for key, (number, kind) in fields.items():
            each: Any = message.field.add(name=key, number=number)
            each.type = getattr(each, f"TYPE_{kind.upper()}")
            each.label = (
                each.LABEL_REPEATED if key in ("attr", "data_deps") else each.LABEL_OPTIONAL
            )
            if kind == "message":
                each.type_name = ".Attribute"
            if key.endswith("_val"):  # in a oneof, a zero is written too
                each.oneof_index = 0
    file.message_type[0].oneof_decl.add(name="value")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(name))


def _encoded(message: Any) -> bytes:
    stream = io.BytesIO()
    proto.serialize_length_prefixed(message, stream)
    return stream.getvalue()


@dataclass(eq=False)
class Ranks:
    """The rank groups of a layout, numbered from 1 as they are first used."""

    layout: Layout
    _members: dict[Group, dict[int, tuple[int, ...]]] = field(default_factory=dict)
    _numbers: dict[tuple[int, ...], str] = field(default_factory=dict)

    @property
    def groups(self) -> dict[str, tuple[int, ...]]:
        return {number: members for members, number in self._numbers.items()}

    def of_stage(self, stage: int) -> list[int]:
        return [row[stage] for row in rank_lists(replace(self.layout.pp, world=self.layout.world))]

    def members(self, group: Group, rank: int) -> tuple[int, ...]:
        if group not in self._members:
            rows = map(tuple, rank_lists(replace(group, world=self.layout.world)))
            self._members[group] = {each: row for row in rows for each in row}
        return self._members[group][rank]

    def address(self, node: Node, rank: int) -> str | int | None:
        """Return a collective's group, or the other end of a send: None past a line's end."""
        assert node.group
        members = self.members(node.group, rank)
        if (peer := node.peer) is None:
            return self._numbers.setdefault(members, str(len(self._numbers) + 1))
        place = peer.place + (members.index(rank) if peer.relative else 0)
        return members[place % len(members)] if peer.ring or 0 <= place < len(members) else None


@dataclass(eq=False, slots=True)
class _Addressed:
    """A node that names other ranks. Neighbours often name the same, and then share its bytes."""

    route: int
    message: Any
    address: object = ()
    encoded: bytes = b""

    def to(self, address: str | int | None) -> bytes:
        if address != self.address:
            self.address, message = address, self.message
            if address is None:  # there is nothing to send, but others wait for the node
                keys = {"id": message.id, "name": message.name, "data_deps": message.data_deps}
                message = _message("Node")(**keys, type=_NODE_TYPES["kernel"])
                _add_sizes(message, 0, 0, on_host=False)
            else:
                value = "string_val" if isinstance(address, str) else "int32_val"
                setattr(message.attr[-1], value, address)
            self.encoded = _encoded(message)
        return self.encoded


def write_stage(nodes: Sequence[Node], stage: int, ranks: Ranks, prefix: Path) -> None:
    """Write the file of each of a stage's ranks. They differ only in their groups and peers."""
    producer = {"name": "producer", "string_val": PRODUCER}
    shared = [bytearray(_encoded(_message("GlobalMetadata")(version=_VERSION, attr=[producer])))]
    addressed: list[_Addressed] = []
    routes: dict[object, tuple[int, Node]] = {}
    for node, message in zip(nodes, _messages(nodes), strict=True):
        if node.group is None:
            shared[-1] += _encoded(message)
        else:
            route, _ = routes.setdefault((node.group, node.peer), (len(routes), node))
            addressed.append(_Addressed(route, message))
            shared.append(bytearray())
    pieces: list[Any] = [b""] * (len(shared) + len(addressed))
    pieces[::2] = shared
    for rank in ranks.of_stage(stage):
        addresses = [ranks.address(node, rank) for _, node in routes.values()]
        pieces[1::2] = [each.to(addresses[each.route]) for each in addressed]
        Path(f"{prefix}.{rank}.et").write_bytes(b"".join(pieces))


def _messages(nodes: Sequence[Node]) -> Iterator[Any]:
    owed_us = dict.fromkeys(_NODE_TYPES, 0.0)  # durations are whole, so remainders are carried
    for number, node in enumerate(nodes):
        owed_us[node.kind] += node.time_s * 1e6
        owed_us[node.kind] -= (duration_us := max(round(owed_us[node.kind]), 0))
        message = _message("Node")(
            id=number,
            name=node.name,
            type=_NODE_TYPES[node.kind],
            data_deps=sorted(node.after),
            duration_micros=duration_us,
        )
        if node.group is None:
            _add_sizes(message, node.flops, node.size_bytes, on_host=node.kind == "host")
        else:
            _add_traffic(message, node, scalar(node.group.size))
        yield message


def _add_sizes(message: Any, flops: float, size_bytes: float, on_host: bool) -> None:
    """ASTRA-sim's roofline divides by the FLOPs, so a kernel with none is given one."""
    message.attr.add(name="is_cpu_op", bool_val=on_host)
    message.attr.add(
        name="num_ops", int64_val=min(max(round(flops), int(size_bytes > 0)), _MOST_INT64)
    )
    message.attr.add(name="tensor_size", uint64_val=round(size_bytes))


def _add_traffic(message: Any, node: Node, ranks: float) -> None:
    """A size is that of one rank's input. The last attribute is left for the rank's address."""
    size_bytes = node.size_bytes / ranks if node.collective == "all_gather" else node.size_bytes
    message.attr.add(name="is_cpu_op", bool_val=False)
    message.attr.add(name="comm_size", int64_val=max(round(size_bytes), 1))
    if node.kind == "collective":
        message.attr.add(name="comm_type", int64_val=_COLLECTIVE_TYPES[node.collective])
    else:
        message.attr.add(name="comm_tag", int32_val=node.tag)
    message.attr.add(name={"send": "comm_dst", "receive": "comm_src"}.get(node.kind, "pg_name"))
