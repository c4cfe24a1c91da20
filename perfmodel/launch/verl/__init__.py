"""verl's overrides, read and written from data/flags/verl.toml."""

from perfmodel.launch.verl.reader import read_verl
from perfmodel.launch.verl.writer import verl

__all__ = ["read_verl", "verl"]
