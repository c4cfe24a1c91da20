"""`perfmodel list`: the names that configs may use."""

import sys
import textwrap
from collections import defaultdict
from typing import Annotated, Literal

from typer import Argument

from perfmodel.cli.options import JsonOption
from perfmodel.cli.output import print_json, show, terminal_width
from perfmodel.files import Kind, presets, read_data

Topic = Literal["models", "systems", "tasks", "gpus", "model_types"]
_BUILT_IN_TYPES = (
    *("CLIP", "Captured", "DLRM", "DLRM_MoE", "DLRM_Transformer", "Diffusion"),
    *("Encoder", "EncoderDecoder", "HSTU", "LLM", "LLM_MoE", "Seamless", "ViT"),
)


def list_names(
    topic: Annotated[Topic | None, Argument(help="Default: all.")] = None,
    as_json: JsonOption = False,
) -> None:
    """List the presets, GPUs and model types."""
    topics = {
        "models": _by_folder("model"),
        "systems": _by_folder("system"),
        "tasks": _by_folder("task"),
        "gpus": {"": list(read_data("gpus.toml"))},
        "model_types": {"": _model_types()},
    }
    chosen = {topic: topics[topic]} if topic else topics
    if as_json:
        print_json({key: [n for g in groups.values() for n in g] for key, groups in chosen.items()})
        return
    room = max(terminal_width(), 40)
    for key, groups in chosen.items():
        show(key)
        for folder, names in groups.items():
            first = f"  {folder:<18}" if folder else "  "
            lines = textwrap.wrap(", ".join(names), room - len(first), break_on_hyphens=False)
            show(first + f"\n{' ' * len(first)}".join(lines))


def _model_types() -> list[str]:
    """Loading the types would double this command's time. A script that adds one has them."""
    registry = sys.modules.get("perfmodel.models.registry")
    return list(registry.model_types() if registry else _BUILT_IN_TYPES)


def _by_folder(kind: Kind) -> dict[str, list[str]]:
    folders = defaultdict(list)
    for name, path in presets(kind).items():
        folders[path.parent.name].append(name)
    return folders
