"""Accelerators, clusters and their interconnect."""

from perfmodel.systems.rank_placement import Seat, export_graph, graph, seats

__all__ = ["Seat", "export_graph", "graph", "seats"]
