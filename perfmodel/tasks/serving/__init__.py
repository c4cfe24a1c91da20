"""Serving a language model: the same layers, operations and prices as training, run as requests."""
