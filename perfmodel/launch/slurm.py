"""What a job asks of Slurm, by `#SBATCH` lines or by srun's flags."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from perfmodel.launch.reading import Unknown
from perfmodel.launch.table import command_options

Count = int | Unknown | None

_LONG_NAMES = {"N": "nodes", "n": "ntasks", "G": "gpus"}
_DIRECTIVE = re.compile(r"^#SBATCH[ \t]+([^#\n]*)", re.MULTILINE)


@dataclass(frozen=True)
class Allocation:
    """A count is None where it is not asked for."""

    nodes: Count = None
    tasks: Count = None
    gpus: Count = None
    gpus_per_node: Count = None

    def variables(self) -> dict[str, str]:
        """Return what Slurm sets in the job's environment, as far as it is certain."""
        counts = {
            "SLURM_NNODES": self.nodes,
            "SLURM_JOB_NUM_NODES": self.nodes,
            "SLURM_NTASKS": self.tasks,
            "SLURM_GPUS": self.gpus,
            "SLURM_GPUS_ON_NODE": self.gpus_per_node,
            "SLURM_GPUS_PER_NODE": self.gpus_per_node,
        }
        return {name: str(count) for name, count in counts.items() if isinstance(count, int)}


def directives(script: str) -> list[str]:
    return [word.strip("'\"") for line in _DIRECTIVE.findall(script) for word in line.split()]


def allocation(words: Iterable[str]) -> Allocation:
    """Read sbatch's or srun's flags. Of a repeated one, the last counts."""
    options = command_options(x for word in words for x in _spelled_out(word))
    given = {name: values[0] for name, values in options.items() if values}
    gres = [x for x in given.get("gres", "").split(",") if x.startswith(("gpu", "$"))]
    nodes, tasks, tasks_per_node, gpus, gpus_per_task, gpus_per_node = (
        _count(given.get(name))
        for name in ("nodes", "ntasks", "ntasks-per-node", "gpus", "gpus-per-task", "gpus-per-node")
    )
    if gres and gpus_per_node is None:  # gpu, gpu:h100, gpu:8 or gpu:h100:8
        gpus_per_node = _count(gres[0]) if re.search(r":\d+$|\$", gres[0]) else 1
    nodes = nodes or _shared(tasks, tasks_per_node) or _shared(gpus, gpus_per_node)
    tasks = tasks or product(nodes, tasks_per_node)
    gpus = gpus or product(nodes, gpus_per_node) or product(tasks, gpus_per_task)
    return Allocation(nodes, tasks, gpus, gpus_per_node or _shared(gpus, nodes))


def product(a: Count, b: Count) -> Count:
    if isinstance(a, int) and isinstance(b, int):
        return a * b
    return None if a is None or b is None else a if isinstance(a, Unknown) else b


def _shared(total: Count, parts: Count) -> int | None:
    is_even = isinstance(total, int) and isinstance(parts, int) and not total % parts
    return total // parts if is_even else None  # type: ignore[operator]


def _spelled_out(word: str) -> list[str]:
    """Return `-N2` as `--nodes 2`, since the case of a short flag matters."""
    if not (word[:1] == "-" and word[1:2] in _LONG_NAMES):
        return [word]
    value = word.part(word[2:]) if isinstance(word, Unknown) else word[2:].lstrip("=")
    return [f"--{_LONG_NAMES[word[1]]}", value] if value else [f"--{_LONG_NAMES[word[1]]}"]


def _count(word: str | None) -> Count:
    """Return a number that may follow a type of GPU. A range of nodes is not known."""
    if word is None or isinstance(word, Unknown):
        return word
    digits = word.rpartition(":")[2]
    return int(digits) if re.fullmatch(r"[1-9]\d{0,8}", digits) else Unknown(word)
