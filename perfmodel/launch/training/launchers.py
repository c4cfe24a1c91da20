"""How many GPUs a command starts on: by torchrun, deepspeed, srun or Slurm's directives."""

import re
from collections.abc import Sequence
from typing import Any

from perfmodel.launch.job_file import JobFile
from perfmodel.launch.programs import Command
from perfmodel.launch.reading import Reading, Unknown
from perfmodel.launch.table import Options, command_options, take, typed


def read_gpus(words: Sequence[str], script: str, reading: Reading) -> None:
    directives = " ".join(re.findall(r"^#SBATCH\s+([^#\n]*)", script, re.MULTILINE))
    own, slurm = (
        command_options(words),
        command_options(directives.replace("-N ", "--nodes ").split()),
    )
    allotted = _count(slurm, "nodes")
    nodes = _count(own, "nnodes", "num_nodes", "nodes")
    if re.search(r"SLURM_(NNODES|JOB_NUM_NODES)", script) or nodes is None:
        unsized = Unknown("the number of nodes that Slurm allots")
        nodes = allotted or (unsized if "SLURM_" in script else nodes)
    each = _count(own, "nproc_per_node", "num_gpus", "ntasks-per-node")
    each = each or _count(slurm, "gpus-per-node", "ntasks-per-node")
    if each is None:
        return
    nodes = nodes or (Unknown("in a host file") if "hostfile" in own else 1)
    unknown = next((x for x in (nodes, each) if isinstance(x, Unknown)), None)
    reading.set("system.num_devices", nodes * each if unknown is None else unknown)
    if not isinstance(each, Unknown) and nodes != 1:
        reading.set("system.gpus_per_node", each)


def read_devices(command: Command, file: JobFile, reading: Reading) -> None:
    """Read how many GPUs a command starts on."""
    read_gpus(command.words, file.text, reading)


def check_gpus(reading: Reading) -> None:
    """Published scripts often name fewer nodes than their layout needs."""
    tp, cp, pp, ep = (reading.get(f"task.{axis}") or 1 for axis in ("tp", "cp", "pp", "ep"))
    devices = reading.get("system.num_devices")
    if devices and (devices % (tp * cp * pp) or devices % (pp * ep)):
        reading.missing["system.num_devices"] = f"the file's {devices} GPUs cannot hold its layout"


def _count(options: Options, *names: str) -> Any:
    if not (given := take(options, *names)):
        return None
    count = typed(given[0], "int")
    return count if isinstance(count, Unknown) or count > 0 else Unknown(given[0])
