"""Layers to operations, with a file for each kind of parallelism."""
