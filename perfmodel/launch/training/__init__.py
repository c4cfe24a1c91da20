"""Megatron-LM and torchtitan: their flags for a result, and their files as readings."""

from perfmodel.launch.training.megatron_files import read_megatron
from perfmodel.launch.training.megatron_flags import megatron
from perfmodel.launch.training.pending import PENDING, settle
from perfmodel.launch.training.titan_flags import torchtitan
from perfmodel.launch.training.titan_logs import read_torchtitan_log
from perfmodel.launch.training.titan_options import read_torchtitan

__all__ = [
    "PENDING",
    "megatron",
    "read_megatron",
    "read_torchtitan",
    "read_torchtitan_log",
    "settle",
    "torchtitan",
]
