"""How many GPUs a training command starts on, by its launchers and what it was allotted."""

import re
from collections.abc import Sequence

from perfmodel.launch import slurm
from perfmodel.launch.job_file import JobFile
from perfmodel.launch.programs import Command
from perfmodel.launch.reading import HOST_GPUS, Reading, Unknown
from perfmodel.launch.slurm import Allocation, Count, product
from perfmodel.launch.table import Options, command_options, take, typed

_DEVICES = "system.num_devices"
_SPAWNERS = ("torchrun", "deepspeed", "accelerate", "unknown")  # each starts a process a GPU
_ALL_OF_A_HOST = ("gpu", "auto")


def read_devices(command: Command, file: JobFile, reading: Reading) -> None:
    """Read how many GPUs a command starts on, unless the reading already says."""
    if _DEVICES not in reading.stated:
        _read(command, file.text, reading)


def read_gpus(words: Sequence[str], script: str, reading: Reading) -> None:
    _read(Command(list(words)), script, reading)


def check_gpus(reading: Reading) -> None:
    """Published scripts often name fewer nodes than their layout needs."""
    tp, cp, pp, ep = (reading.get(f"task.{axis}") or 1 for axis in ("tp", "cp", "pp", "ep"))
    devices = reading.get(_DEVICES)
    if devices and (devices % (tp * cp * pp) or devices % (pp * ep)):
        reading.missing[_DEVICES] = f"the file's {devices} GPUs cannot hold its layout"


def _read(command: Command, script: str, reading: Reading) -> None:
    devices, per_host = _counts(command, script)
    if devices is not None:
        reading.missing.pop(_DEVICES, None)
        reading.set(_DEVICES, devices)
    if isinstance(devices, int) and isinstance(per_host, int) and devices > per_host:
        reading.set(HOST_GPUS, per_host)


def _counts(command: Command, script: str) -> tuple[Count, Count]:
    """Return the GPUs of the job and of each host."""
    flags = {launcher.name: launcher.words for launcher in command.launchers}
    allotted = slurm.allocation([*slurm.directives(script), *flags.get("srun", [])])
    if spawner := next((name for name in _SPAWNERS if name in flags), None):
        return _spawned(spawner, command_options(flags[spawner]), command, allotted)
    if "mpirun" in flags:
        options = command_options("--npernode" if x == "-N" else x for x in flags["mpirun"])
        ranks = _count(options, "np", "n") or allotted.tasks
        return ranks, _count(options, "npernode", "ppn") or allotted.gpus_per_node
    if "srun" in flags:
        return _one_for_each_task(allotted)
    # Programs that call torchrun themselves take its counts from the environment.
    environment = command_options(
        x for name, value in command.env.items() for x in (f"--{name}", value)
    )
    per_host = _count(environment, "nproc_per_node", "ngpu")
    if per_host is None:
        return command.allotted_gpus, None
    return product(_count(environment, "nnodes") or 1, per_host), per_host


def _one_for_each_task(allotted: Allocation) -> tuple[Count, Count]:
    tasks, gpus = allotted.tasks or allotted.nodes, allotted.gpus
    if isinstance(tasks, int) and isinstance(gpus, int) and tasks != gpus:
        why = "leaves open whether each task starts more processes"
        return Unknown.because(f"{tasks} tasks on {gpus} GPUs", why), None
    if gpus is None and tasks == allotted.nodes:  # such a task starts the others of its node
        return Unknown("the GPUs of Slurm's nodes") if tasks else None, None
    is_even = isinstance(tasks, int) and isinstance(allotted.nodes, int)
    return tasks, tasks // allotted.nodes if is_even else None  # type: ignore[operator]


def _spawned(
    spawner: str, options: Options, command: Command, allotted: Allocation
) -> tuple[Count, Count]:
    strays = [x for name, xs in options.items() for x in xs[bool(name) :] if isinstance(x, Unknown)]
    hidden = Unknown("up to the launcher") if spawner == "unknown" else next(iter(strays), None)
    nodes = _count(options, "nnodes", "num_nodes", "num_machines")
    if total := _count(options, "num_processes"):  # accelerate's, over all machines
        is_even = isinstance(total, int) and isinstance(nodes, int) and not total % nodes
        return total, total // nodes if is_even else None  # type: ignore[operator]
    if spawner == "accelerate":
        return None, None  # its config file says
    if (hosts := take(options, "include", "i")) and not isinstance(hosts[0], Unknown):
        slots = [host.partition(":")[2] for host in hosts[0].split("@")]
        if all(slots):
            return sum(x.count(",") + 1 for x in slots), slots[0].count(",") + 1
    if hosts or take(options, "exclude", "e"):
        return Unknown("some of the hosts' GPUs"), None
    has_hosts = take(options, "hostfile", "H") is not None
    says_all = str(options.get("nproc-per-node", [""])[-1:]).strip("[]'") in _ALL_OF_A_HOST
    per_host = None if says_all else _count(options, "nproc_per_node", "nproc", "num_gpus")
    if command.allotted_gpus and nodes is None and not has_hosts:
        return _in_pods(command.allotted_gpus, per_host)
    if nodes is None and has_hosts:
        nodes = allotted.nodes or Unknown("in a host file")
    elif nodes is None and "standalone" not in options and allotted.nodes not in (None, 1):
        nodes = Unknown.because("1 or Slurm's nodes", "the launcher is not told")
    if per_host is None and (says_all or spawner != "torchrun"):
        per_host = _visible_gpus(command) or allotted.gpus_per_node
    if command.allotted_gpus and not (isinstance(nodes, int) and isinstance(per_host, int)):
        return command.allotted_gpus, per_host
    return product(nodes or hidden or 1, per_host or hidden), per_host


def _in_pods(gpus: int, per_host: Count) -> tuple[Count, Count]:
    """A training operator tells torchrun the number of nodes by its environment."""
    return (per_host if isinstance(per_host, int) and gpus % per_host else gpus), per_host


def _visible_gpus(command: Command) -> Count:
    listed = command.env.get("CUDA_VISIBLE_DEVICES")
    if isinstance(listed, Unknown) or not listed:
        return listed or None
    return len(re.findall(r"[^,\s]+", listed)) or None


def _count(options: Options, *names: str) -> Count:
    if not (given := take(options, *names)):
        return None
    count: int | Unknown = typed(given[0], "int")
    return count if isinstance(count, Unknown) or count > 0 else Unknown(given[0])
