"""Sweeps: a row for each point in the product of some keys' values."""
