"""A step as Chakra execution traces, which ASTRA-sim replays on a network model of its own."""

import json
import os
import re
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from perfmodel.arrays import integer
from perfmodel.engine.estimate import Estimate
from perfmodel.errors import ConfigError
from perfmodel.files import as_path, check_output
from perfmodel.report.chakra.graph import count_nodes, stage_nodes
from perfmodel.results.result import Result

MAX_RANKS = 2**14
MAX_NODES = 30_000_000  # in all the files: about 2 GB
MAX_STAGE_NODES = 2_000_000  # over one rank of each stage, which are built in memory
GROUPS_FILE = "groups.json"
_TRACE = re.compile(r"[a-z_]+\.\d+\.et")
_GROUPS = re.compile(rb'\{(\}|"1": \[)')  # how the file that is written here begins


def write_chakra(result: Result, folder: str | os.PathLike[str]) -> list[Path]:
    """Write `step.RANK.et` for every rank, and `groups.json`; return the traces' prefixes. A
    serving replica has a set of traces for each kind of step, such as prefill and decode."""
    target = as_path(folder, "Chakra traces are written to a folder")
    if not (find_spec("google") and find_spec("google.protobuf")):
        raise ConfigError("Chakra traces need protobuf: install perfmodel with its 'chakra' extra")
    from perfmodel.report.chakra.encoding import PRODUCER, Ranks, write_stage

    steps = _steps(result)
    _check_size(list(steps.values()))
    earlier = _earlier_export(target, PRODUCER.encode())
    target.mkdir(parents=True, exist_ok=True)
    ranks = Ranks(result.details.workload.layout)
    with TemporaryDirectory(dir=target, prefix=".perfmodel-") as name:
        drafts = Path(name)
        for prefix, estimate in steps.items():
            for stage in range(integer(estimate.stages)):
                write_stage(stage_nodes(estimate, stage), stage, ranks, drafts / prefix)
        (drafts / GROUPS_FILE).write_text(json.dumps(ranks.groups) + "\n", encoding="utf-8")
        written = {draft.replace(target / draft.name) for draft in list(drafts.iterdir())}
    for stale in set(earlier) - written:
        stale.unlink()
    return [target / prefix for prefix in steps]


def _steps(result: Result) -> dict[str, Estimate]:
    if result.task == "rl":
        raise ConfigError(
            "Chakra traces hold one model's step, and an RL job has several phases; export its "
            "training and its generation as tasks of their own"
        )
    if getattr(result, "kv_transfer_ms", None) is not None:
        raise ConfigError(
            "Chakra traces hold one replica, and this job has separate pools; export each as a "
            "task of its own, with mode prefill or decode"
        )
    estimates = [step.estimate for step in result.details.steps]
    if len(estimates) == 1:
        return {"step": estimates[0]}
    return {"step" if x.workload.has_backward else x.workload.name: x for x in estimates}


def _check_size(estimates: list[Estimate]) -> None:
    world, stages = integer(estimates[0].workload.layout.world), integer(estimates[0].stages)
    if world > MAX_RANKS:
        raise ConfigError(
            f"Chakra traces take a file for each of {world:,} ranks, and the limit is "
            f"{MAX_RANKS:,}; export fewer data-parallel replicas"
        )
    nodes = sum(map(count_nodes, estimates))
    for count, most, where in (
        (nodes * world // stages, MAX_NODES, "in all"),
        (nodes, MAX_STAGE_NODES, "on one rank of each stage"),
    ):
        if count > most:
            raise ConfigError(
                f"Chakra traces of this step would have about {count:,} nodes {where}, and the "
                f"limit is {most:,}; lower global_batch, or export fewer GPUs"
            )


def _earlier_export(folder: Path, producer: bytes) -> list[Path]:
    """Return the files of an earlier export, and refuse a folder where others would be lost."""
    if folder.exists() and not folder.is_dir():
        raise ConfigError(f"{folder}: is a file; Chakra traces are written to a folder")
    traces = sorted(path for path in folder.glob("*.et") if _TRACE.fullmatch(path.name))
    foreign = [path for path in traces if producer not in _head(path)]
    if (groups := folder / GROUPS_FILE).exists() and not (traces and _GROUPS.match(_head(groups))):
        foreign.append(groups)
    for path in foreign:
        raise ConfigError(
            f"{path}: is not from an earlier export, and would be lost or mixed with this one; "
            "move it away, or choose another folder"
        )
    for path in (*traces, groups):
        check_output(path)
    return traces


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(64)
