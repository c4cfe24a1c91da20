"""Other software's spellings of a task's keys and names: Hugging Face's, PEFT's and MAD-Max's."""

from typing import Annotated, Any

from pydantic import Field

from perfmodel.config import Config, Items, parse
from perfmodel.tasks.config import Name

Few = Field(max_length=64, fail_fast=True)  # levels of a strategy, or names of modules
Names = Annotated[tuple[Name, ...], Few, Items]

FREEZE_SWITCHES = ("emb", "bot_mlp", "top_mlp", "transformer")  # MAD-Max has freeze_NAME for each
_CHECKPOINTING = "gradient_checkpointing"
# PEFT's names of matrices, where they are not ours with _proj after it.
_MATRICES = {"query": "q", "key": "k", "value": "v", "out_proj": "o", "lm_head": "head"}
_MATRICES |= {"fc1": "up", "fc2": "down", "q_a_proj": "q_down", "q_b_proj": "q_up"}
_MATRICES |= {"kv_a_proj_with_mqa": "kv_down", "kv_b_proj": "kv_up"}
_MATRICES |= {"to_q": "q", "to_k": "k", "to_v": "v", "to_out.0": "o", "to_add_out": "add_o"}
_MATRICES |= {"wi": "up", "wi_0": "gate", "wi_1": "up", "wo": "down"}
# Hugging Face's names of modules.
_MODULES = dict.fromkeys(("vision_tower", "vision_model", "vision_encoder", "visual"), "vision")
_MODULES |= dict.fromkeys(("multi_modal_projector", "merger"), "projector")


class _Checkpointing(Config):
    gradient_checkpointing: bool


class _FreezeSwitches(Config):
    freeze: Names = ()
    freeze_emb: bool = False
    freeze_bot_mlp: bool = False
    freeze_top_mlp: bool = False
    freeze_transformer: bool = False


def with_recompute(data: Any) -> Any:
    """Translate Hugging Face's switch for full recomputation."""
    if not isinstance(data, dict) or _CHECKPOINTING not in data:
        return data
    keys = dict(data)
    switch = parse(_Checkpointing, {_CHECKPOINTING: keys.pop(_CHECKPOINTING)}, "task")
    policy = "full" if switch.gradient_checkpointing else "none"
    if keys.setdefault("recompute", policy) != policy:
        raise ValueError(f"{_CHECKPOINTING} means recompute {policy}; keep one of the two keys")
    return keys


def with_freeze(data: Any) -> Any:
    """Translate MAD-Max's switches to names in `freeze`."""
    spellings = _FreezeSwitches.model_fields
    if not isinstance(data, dict) or data.keys() & spellings.keys() <= {"freeze"}:
        return data
    given = parse(_FreezeSwitches, {x: data[x] for x in spellings if x in data}, "task")
    keys = {key: value for key, value in data.items() if key not in spellings}
    switched = [name for name in FREEZE_SWITCHES if getattr(given, f"freeze_{name}")]
    names = tuple(dict.fromkeys((*given.freeze, *switched)))
    return keys | {"freeze": names} if names else keys


def matrix_names(names: tuple[str, ...]) -> tuple[str, ...]:
    ours = (_MATRICES.get(name, name.removesuffix("_proj")) for name in names)
    return () if "all-linear" in names else tuple(ours)


def module_names(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(_MODULES.get(name, name) for name in names)
