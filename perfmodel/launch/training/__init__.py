"""Megatron-LM and torchtitan: their flags for a result, and their files as readings."""

from perfmodel.launch.job_file import JobFile
from perfmodel.launch.reading import Reading
from perfmodel.launch.training.megatron_commands import read_commands
from perfmodel.launch.training.megatron_flags import megatron
from perfmodel.launch.training.megatron_logs import read_log
from perfmodel.launch.training.pending import PENDING, settle
from perfmodel.launch.training.titan_files import read_torchtitan
from perfmodel.launch.training.titan_flags import torchtitan
from perfmodel.launch.training.titan_logs import read_torchtitan_log

__all__ = [
    "PENDING",
    "megatron",
    "read_megatron",
    "read_torchtitan",
    "read_torchtitan_log",
    "settle",
    "torchtitan",
]


def read_megatron(file: JobFile) -> Reading | None:
    return None if file.data else read_log(file) or read_commands(file)
