"""What a job trains, towards what objective, and in which type it loads its weights."""

import re
from typing import Any

from perfmodel.launch.reading import Reading, Unknown
from perfmodel.launch.table import named

_NARROW = {"bfloat16": "bf16", "bf16": "bf16", "float16": "fp16", "fp16": "fp16", "half": "fp16"}
_WIDE = ("float32", "fp32", "float")
# The usual form of a pattern, such as model.layers.[\d]+.(mlp|self_attn).(up|q|v)_proj.
_IN_EVERY_LAYER = re.compile(
    r"[\w.\\]{0,60}layers\\?\.\[?\\d\]?\+[\w.\\()|?]{0,90}\((?P<matrices>[a-z|]+)\)_proj"
)


def has_adapters(reading: Reading) -> bool:
    return any("task.lora_rank" in x for x in (reading.stated, reading.defaults, reading.missing))


def set_targets(reading: Reading, given: list[Any] | None) -> None:
    """Set the matrices that get adapters. Most patterns can only be matched against the model."""
    names = [x for word in given or [] for x in re.split(r"[,\s]+", str(word)) if x]
    if len(names) == 1 and (pattern := _IN_EVERY_LAYER.fullmatch(names[0])):
        names = [f"{name}_proj" for name in pattern["matrices"].split("|")]
    if any(isinstance(x, Unknown) for x in given or []) or re.search(r"[^\w.-]", "".join(names)):
        reading.set("task.lora_targets", Unknown(" ".join(names)))
    elif names and not {"all", "all-linear"} & {name.lower() for name in names}:
        reading.set("task.lora_targets", list(dict.fromkeys(x.split(".")[-1] for x in names)))


def drop_adapters(reading: Reading) -> None:
    """Make it a job that trains whole weights, whatever else its file has kept."""
    for key in ("task.lora_rank", "task.lora_targets", "task.quantize"):
        reading.missing.pop(key, None)
        if (value := reading.stated.pop(key, None)) and key == "task.quantize":
            reading.ignored.append(f"{value} weights without LoRA")


def refuse_tuner(reading: Reading, setting: str, kind: Any) -> None:
    """Leave open a way of tuning that is neither LoRA nor full, rather than price it as either."""
    drop_adapters(reading)
    reading.ignored.append(named(setting, [kind]))
    reading.missing["task.lora_rank"] = f"{named(setting, [kind])} is neither LoRA nor full tuning"


def read_loaded_dtype(reading: Reading) -> None:
    """Read the type that the weights are loaded in. The Trainer itself keeps no other copy.

    DeepSpeed and FSDP do keep one. They state so, which overrides the defaults that are set here.
    """
    if "own.dtype" in reading.missing:
        reading.missing["task.master_weights"] = "it follows from the dtype, which is not settled"
    if (dtype := reading.get("own.dtype")) is None:
        return
    word = str(dtype).lower().removeprefix("torch.")
    is_mixed = reading.get("task.precision") not in ("fp32", "tf32")
    if word in _NARROW or word == "auto":  # the checkpoint's own, which is 16-bit for most
        if not is_mixed:
            keys = reading.stated if "task.precision" in reading.stated else reading.defaults
            keys["task.precision"] = _NARROW.get(word, "bf16")
        if not has_adapters(reading):
            reading.defaults["task.master_weights"] = False
    elif word not in _WIDE:
        reading.ignored.append(named("dtype", [dtype]))
    elif is_mixed and reading.get("task.quantize"):
        amend_conventions(reading, widens_quantised=True)
    elif is_mixed and has_adapters(reading):
        amend_conventions(reading, fp32_frozen=True)


def amend_conventions(reading: Reading, **changes: bool) -> None:
    """Record where a tool differs from our `hf`."""
    framework = reading.defaults["task.framework"]
    base = framework if isinstance(framework, dict) else {"base": "hf", "name": "hf"}
    reading.defaults["task.framework"] = base | changes
