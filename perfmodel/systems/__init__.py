"""Accelerators, clusters and their interconnect."""
