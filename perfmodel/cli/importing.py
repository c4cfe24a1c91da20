"""`perfmodel import`: a job's own files, in perfmodel's keys."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from perfmodel.cli.options import JsonOption
from perfmodel.cli.output import print_json, show, write_folder


def import_files(
    files: Annotated[list[Path], Argument(help="A job's command or script, its configs, its log.")],
    save: Annotated[
        Path | None,
        Option("--save", metavar="DIR", help="Write model.json, system.json, task.json."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Read a job's own files, without running them."""
    from perfmodel.launch.importing import import_job
    from perfmodel.models.types.llm.config import SHORT_KEYS
    from perfmodel.report.text import Facts

    job = import_job(*files)
    model = {key: value for key, value in job.model.items() if key not in SHORT_KEYS}
    configs = {"model": model, "system": job.system, "task": job.task, "measured": job.measured}
    if as_json:
        print_json(job.to_dict())
    else:
        lines = {kind.capitalize(): _listed(keys) for kind, keys in configs.items()}
        lines |= {"Missing": ", ".join(job.missing), "Ignored": "; ".join(job.ignored)}
        show(Facts({label: line for label, line in lines.items() if line}))
        for line in job.notes:
            show(f"note: {line}")
    if "type" not in model:  # a checkpoint's name alone is no config
        configs["model"] = {}
    if save:
        # A launcher counts a host's GPUs, and the GPU that is added later may be a rack's.
        names = {"gpus_per_node": "gpus_per_host"}
        configs["system"] = {names.get(key, key): value for key, value in job.system.items()}
        texts = {kind: json.dumps(keys, indent=2) + "\n" for kind, keys in configs.items() if keys}
        write_folder(save, {f"{kind}.json": texts.get(kind) for kind in configs})


def _listed(keys: dict[str, Any]) -> str:
    return ", ".join(
        f"{key} {x if isinstance(x, str) else json.dumps(x)}" for key, x in keys.items()
    )
