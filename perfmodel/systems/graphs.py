"""The interconnect as a networkx graph: generated, read from a file, or written to one.

A vertex has a `kind`, and a GPU its `device` number. A link carries its rate each way at once:
`gbytes_per_s`, or else `share` times the system's rate for one GPU. It may have a `latency_us`.
"""

import difflib
import itertools
import json
import math
import os
import re
from collections import Counter
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal, TypeAlias, TypeVar, get_args
from xml.etree.ElementTree import ParseError

import networkx as nx
import numpy as np

from perfmodel.config import Amount, Config, Fraction, Positive, Whole, parse
from perfmodel.errors import ConfigError
from perfmodel.files import read_keys, read_text, replacing
from perfmodel.systems.dragonfly import LOCAL_HOPS
from perfmodel.systems.fabric import Fabric, levels
from perfmodel.systems.network import Network
from perfmodel.systems.torus import Torus, torus_of

Graph: TypeAlias = Any  # networkx has no types

VertexKind: TypeAlias = Literal["gpu", "board", "switch", "nic", "leaf", "spine", "core", "wan"]

KINDS = get_args(VertexKind)
SCALE_UP_KINDS = KINDS[:3]
MAX_GRAPH_DEVICES = 2**15
MAX_GRAPH_LINKS = 2**20
LINK_MARK = "--"


def link_class(kind_a: str, kind_b: str) -> str:
    """One of `fabric.LINKS`, from the kinds of a link's two ends."""
    kinds = {kind_a, kind_b}
    if kinds.issubset(SCALE_UP_KINDS):
        return "scale_up" if "gpu" in kinds else "board"
    if kinds.isdisjoint((*SCALE_UP_KINDS, "nic")):
        return "leaf" if "leaf" in kinds else "spine"
    return "nic"


def devices_in(graph: Graph) -> list[str]:
    """The names of the GPUs, by device number."""
    gpus = {data["device"]: name for name, data in graph.nodes(data=True) if data["kind"] == "gpu"}
    return [gpus[device] for device in range(len(gpus))]


@lru_cache(maxsize=2)
def working_graph(fabric: Fabric) -> Graph:
    """The fabric less its failed links, with the `speed` left to degraded ones. Do not edit it."""
    graph = _read(Path(fabric.graph_file[0]))[0] if fabric.graph_file else _generate(fabric)
    for name, speed in fabric.degraded:
        for a, b in _links_of(graph, name, "degraded"):
            graph[a][b]["speed"] = graph[a][b].get("speed", 1.0) * speed
    graph.remove_edges_from([e for name in fabric.failed for e in _links_of(graph, name, "failed")])
    return graph


def graph_warnings(fabric: Fabric) -> list[str]:
    """Names the attributes in a graph's file that are not read."""
    if not fabric.graph_file or not (names := _unread(*fabric.graph_file)):
        return []
    return [f"network.graph: these attributes have no effect: {', '.join(names)}"]


@lru_cache(maxsize=2)
def _unread(path: str, _changed_at: int) -> list[str]:
    return sorted(_read(Path(path))[1])


def write_graph(graph: Graph, path: str | os.PathLike[str]) -> None:
    """Save as GraphML (.graphml) or node-link JSON (.json)."""
    path = Path(path)
    try:
        with replacing(path) as draft:
            if _is_json(path):
                draft.write_text(
                    json.dumps(nx.node_link_data(graph, edges="edges")), encoding="utf-8"
                )
            else:
                nx.write_graphml_xml(graph, draft)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None


def _is_json(path: Path) -> bool:
    if path.suffix.lower() not in (".json", ".graphml"):
        raise ConfigError(f"{path}: a graph's file must end in .graphml or .json")
    return path.suffix.lower() == ".json"


def _links_of(graph: Graph, name: str, key: str) -> list[tuple[str, str]]:
    """The link of this name, or all those of the NIC or switch."""
    if name in graph:
        if graph.nodes[name]["kind"] == "gpu":
            raise ConfigError(
                f"network.{key}: '{name}' is a GPU; name one of its links, such as "
                f"'{name}{LINK_MARK}{next(iter(graph[name]), '...')}', or use network.slow_gpus"
            )
        return list(graph.edges(name))
    a, _, b = name.partition(LINK_MARK)
    if graph.has_edge(a, b):
        return [(a, b)]
    if a in graph:
        alike = sorted(graph[a], key=lambda other: other[:3] != b[:3])
        known = [f"{a}{LINK_MARK}{other}" for other in alike[:4]]
    else:
        known = list({kind: vertex for vertex, kind in graph.nodes(data="kind")}.values())
    raise ConfigError(
        f"network.{key}: the fabric has no part '{name}'; "
        f"{'its links include' if a in graph else 'the last of each kind are'} {', '.join(known)}"
    )


def _generate(fabric: Fabric) -> Graph:
    if fabric.sites > 1:
        return _joined_sites(_generate(fabric.one_site), fabric)
    size = int(fabric.node_size)
    devices = fabric.nodes * size
    _check_size(devices, devices * (size - 1) // 2 if fabric.mesh_peers else 0)
    graph = nx.Graph()
    graph.add_nodes_from((f"gpu{i}", {"kind": "gpu", "device": i}) for i in range(devices))
    if torus := torus_of(fabric):
        _add_torus(graph, torus)
    elif size > 1:
        _add_scale_up(graph, fabric)
    if fabric.nodes > 1:
        (_add_dragonfly if fabric.topology == "dragonfly" else _add_network)(graph, fabric)
    for name, data in graph.nodes(data=True):
        data["kind"] = name.rstrip("0123456789")
    return graph


def _joined_sites(site: Graph, fabric: Fabric) -> Graph:
    """Return copies of one site. Each has a gateway above its top switches, and a link from that
    to a hub, which takes half of the latency between two sites."""
    gpus, hub = devices_in(site), f"wan{fabric.sites}"
    _check_size(fabric.sites * len(gpus), fabric.sites * site.number_of_edges())
    if fabric.one_site.nodes == 1:
        site.add_nodes_from((f"nic{i}" for i in range(len(gpus))), kind="nic")
        site.add_edges_from((gpu, f"nic{i}") for i, gpu in enumerate(gpus))
    kinds = dict(site.nodes(data="kind"))
    counts, top_kind = Counter(kinds.values()), max(kinds.values(), key=KINDS.index)
    top = [name for name, kind in kinds.items() if kind == top_kind]
    site.add_node("wan0", kind="wan")
    site.add_edges_from(((name, "wan0") for name in top), share=len(gpus) / len(top))
    counts["wan"], kinds["wan0"] = 1, "wan"
    graph = nx.Graph(**site.graph)
    for index in range(fabric.sites):
        names = {x: f"{k}{int(x[len(k) :]) + index * counts[k]}" for x, k in kinds.items()}
        graph.update(nx.relabel_nodes(site, names))
        for device, name in enumerate(gpus, index * len(gpus)):
            graph.nodes[names[name]]["device"] = device
    graph.add_node(hub, kind="wan")
    link = {"gbytes_per_s": fabric.wan_gbps / 8, "latency_us": fabric.wan_latency_ms * 1e3 / 2}
    graph.add_edges_from(((f"wan{index}", hub) for index in range(fabric.sites)), **link)
    return graph


def _add_scale_up(graph: Graph, fabric: Fabric) -> None:
    size, board = int(fabric.node_size), int(fabric.board_size)
    for node in range(fabric.nodes):
        devices = range(node * size, (node + 1) * size)
        if fabric.mesh_peers:
            gpus = [f"gpu{i}" for i in devices]
            graph.add_edges_from(itertools.combinations(gpus, 2), share=1 / fabric.mesh_peers)
        elif board:
            graph.add_edges_from((f"gpu{i}", f"board{i // board}") for i in devices)
            uplinks = [(f"board{i // board}", f"switch{node}") for i in devices[::board]]
            graph.add_edges_from(uplinks, share=board / fabric.board_oversubscription)
        else:
            graph.add_edges_from((f"gpu{i}", f"switch{node}") for i in devices)


def _add_torus(graph: Graph, torus: Torus) -> None:
    """A link from each chip to the next along each axis; so two, on a wrapped axis of two."""
    wraps = ",".join(str(wrapped).lower() for wrapped in torus.wrapped)
    graph.graph.update(torus_shape=torus.label, torus_wraparound=wraps)
    device = np.arange(len(graph))
    for length, wrapped, stride in zip(torus.lengths, torus.wrapped, torus.strides, strict=True):
        last = device // stride % length == length - 1
        ends = np.stack([device, device + stride * (1 - last * length)], axis=1)[wrapped | ~last]
        share = (2 if wrapped and length == 2 else 1) / torus.ports
        graph.add_edges_from(((f"gpu{a}", f"gpu{b}") for a, b in ends.tolist()), share=share)


def _add_dragonfly(graph: Graph, fabric: Fabric) -> None:
    """The cables between two groups are dealt out evenly: switch i of one joins switch i of the
    other. Parallel cables are one link."""
    groups, switches, endpoints = map(int, fabric.dragonfly)
    devices = int(fabric.cluster_devices)
    _check_size(devices, groups * switches * (groups + switches - 2) // 2)
    names = [[f"leaf{g * switches + i}" for i in range(switches)] for g in range(groups)]
    for i in range(devices):
        graph.add_edges_from([(f"gpu{i}", f"nic{i}"), (f"nic{i}", f"leaf{i // endpoints}")])
    for group, members in enumerate(names):
        graph.add_nodes_from(members, dragonfly_group=group)
        share = LOCAL_HOPS * endpoints / max(switches - 1, 1)
        graph.add_edges_from(itertools.combinations(members, 2), share=share)
    for peers in zip(*names, strict=True):
        share = fabric.global_taper * endpoints / max(groups - 1, 1)
        graph.add_edges_from(itertools.combinations(peers, 2), share=share)


def torus_in(graph: Graph) -> Torus | None:
    """The torus that a graph says it is. Its links have their own rates, so ports do not count."""
    if "torus_shape" not in graph.graph:
        return None
    keys = {key: graph.graph.get(f"torus_{key}") for key in ("shape", "wraparound")}
    network = parse(Network, keys, "network.graph: torus_shape and torus_wraparound")
    shape, wraps = network.shape or (1,), network.wraparound
    if len(devices_in(graph)) % math.prod(shape):
        raise ConfigError(f"network.graph: its GPUs do not fill slices of {keys['shape']}")
    return Torus(shape, wraps if isinstance(wraps, tuple) else (bool(wraps),) * len(shape), 1)


def _add_network(graph: Graph, fabric: Fabric) -> None:
    """Leaves, spines and cores. Parallel cables between two switches are one link."""
    size, half = int(fabric.node_size), fabric.radix / 2
    device = np.arange(fabric.nodes * size)
    leaf_level, pod_level = levels(fabric)["leaf"], fabric.pods
    leaf_of, pod_of = (level.switch_of(device, size).tolist() for level in (leaf_level, pod_level))
    for i, leaf in enumerate(leaf_of):
        graph.add_edges_from([(f"gpu{i}", f"nic{i}"), (f"nic{i}", f"leaf{leaf}")])

    leaf_up, pod_up = (level.uplink_share(size) for level in (leaf_level, pod_level))
    pod_of_leaf = dict(zip(leaf_of, pod_of, strict=True))
    trees = size if fabric.topology == "rail_only" else 1
    if len(pod_of_leaf) == trees:
        return
    pods = max(pod_of) + 1
    down_ports = half if pods > trees else fabric.radix
    spines = int(min(math.ceil(pod_up * fabric.spine_oversubscription / down_ports), half))
    cores = int(min(math.ceil(pods / trees * pod_up / spines / fabric.radix), half))
    _check_size(len(device), spines * (len(pod_of_leaf) + pods * cores))
    for (leaf, pod), i in itertools.product(pod_of_leaf.items(), range(spines)):
        graph.add_edge(f"leaf{leaf}", f"spine{pod * spines + i}", share=leaf_up / spines)
    for pod, i, j in itertools.product(range(pods * (pods > trees)), range(spines), range(cores)):
        core = (pod % trees * spines + i) * cores + j
        graph.add_edge(f"spine{pod * spines + i}", f"core{core}", share=pod_up / spines / cores)


def _check_size(devices: int, links: int) -> None:
    if devices > MAX_GRAPH_DEVICES or links > MAX_GRAPH_LINKS:
        raise ConfigError(
            f"network: a fabric of {devices:,} GPUs is too large for a graph, which faults, files "
            f"and figures need; the limit is {MAX_GRAPH_DEVICES:,} GPUs and "
            f"{MAX_GRAPH_LINKS:,} links"
        )


class _VertexKeys(Config):
    kind: VertexKind
    device: Whole | None = None
    dragonfly_group: Whole | None = None


class _LinkKeys(Config):
    gbytes_per_s: Positive | None = None
    share: Positive = 1.0
    speed: Fraction = 1.0
    latency_us: Amount | None = None


_Keys = TypeVar("_Keys", bound=Config)
_RATE = re.compile(r"bandwidth|capacity|throughput|bps|byte|gbit|(?<![a-z])(bw|gb|rate)(?![a-z])")
_TORUS = ("torus_shape", "torus_wraparound")
_DRAWN = ("shape", "shade")  # near in spelling to share


@lru_cache(maxsize=256)
def _is_slip(name: str, schema: type[Config]) -> bool:
    """Whether an attribute looks meant to be read: a key misspelt or misplaced, or a rate."""
    word, keys = name.strip().lower(), [*schema.model_fields, *_LinkKeys.model_fields]
    near = word not in _DRAWN and difflib.get_close_matches(word, keys, cutoff=0.75)
    return bool(near or (schema is _LinkKeys and _RATE.search(word)))


def _attributes(
    schema: type[_Keys], given: Mapping[str, Any], origin: str, unread: set[str]
) -> _Keys:
    """Check a vertex or a link. Attributes that are other tools' business join `unread`."""
    others = {name for name in given.keys() - schema.model_fields if not _is_slip(name, schema)}
    unread |= others - {"id", "key"}  # networkx's own
    return parse(schema, {name: given[name] for name in given if name not in others}, origin)


def _read(path: Path) -> tuple[Graph, set[str]]:
    """The graph in a file, and the attributes that it passes over."""
    given = _parsed(path)
    if given.is_directed():
        raise ConfigError(f"{path}: the graph must be undirected; a link runs both ways")
    # GraphML's <default> values, which networkx does not apply.
    on_vertices, on_links = (given.graph.pop(f"{x}_default", {}) for x in ("node", "edge"))
    graph, unread = nx.Graph(), set(given.graph) - {"name", *_TORUS}
    graph.graph.update({key: given.graph[key] for key in _TORUS if key in given.graph})
    if slips := [name for name in unread if _is_slip(name, _LinkKeys)]:
        raise ConfigError(f"{path}: '{min(slips)}' is set on the graph; give each link its rate")
    gpus: list[int] = []
    for name, data in given.nodes(data=True):
        vertex = _attributes(_VertexKeys, on_vertices | data, f"{path}: vertex {name}", unread)
        graph.add_node(str(name), kind=vertex.kind)
        if vertex.kind == "gpu":
            gpus.append(len(gpus) if vertex.device is None else vertex.device)
            graph.nodes[str(name)]["device"] = gpus[-1]
        elif "device" in data:
            unread.add("device (except on GPUs)")
        if vertex.dragonfly_group is not None:
            graph.nodes[str(name)]["dragonfly_group"] = vertex.dragonfly_group
    _check_size(len(gpus), given.number_of_edges())
    if set(gpus) != set(range(len(gpus))) or len(graph) < len(given):
        raise ConfigError(
            f"{path}: names must differ, and the GPUs' 'device' numbers be 0 to {len(gpus) - 1}"
        )
    for a, b, data in given.edges(data=True):
        origin = f"{path}: link {a}{LINK_MARK}{b}"
        # A link's own share goes before a default rate.
        keys = on_links | ({"gbytes_per_s": None} if "share" in data else {}) | data
        link = _attributes(_LinkKeys, keys, origin, unread)
        if link.gbytes_per_s and "share" in data:
            unread.add("share (beside gbytes_per_s)")
        _add_link(graph, str(a), str(b), link, origin)
    return graph, unread


def _add_link(graph: Graph, a: str, b: str, link: _LinkKeys, origin: str) -> None:
    """Parallel links add up."""
    key = "share" if link.gbytes_per_s is None else "gbytes_per_s"
    amount = getattr(link, key) * link.speed
    known = graph.get_edge_data(a, b, {key: 0.0})
    if a == b:
        raise ConfigError(f"{origin}: joins a vertex to itself; remove it")
    if key not in known:
        raise ConfigError(f"{origin}: give gbytes_per_s for all parallel links or for none")
    graph.add_edge(a, b, **{key: known[key] + amount})
    if link.latency_us is not None:
        graph[a][b]["latency_us"] = max(link.latency_us, known.get("latency_us", 0.0))


def _parsed(path: Path) -> Graph:
    content: Any = read_keys(path) if _is_json(path) else read_text(path)
    try:
        if isinstance(content, str):
            return nx.parse_graphml(content)
        edges = "links" if "links" in content else "edges"
        graph = nx.node_link_graph(content, edges=edges)
        graph.graph = dict(graph.graph)
    except (nx.NetworkXError, ParseError, KeyError, TypeError, ValueError, AttributeError) as error:
        form = "GraphML" if isinstance(content, str) else "node-link JSON with nodes and edges"
        raise ConfigError(f"{path}: not {form}: {error}") from None
    if len(graph) < len(content["nodes"]) or graph.number_of_edges() < len(content[edges]):
        raise ConfigError(
            f"{path}: a vertex or a link is listed twice; remove one, or for parallel links set "
            '"multigraph": true and give no two the same "key"'
        )
    return graph
