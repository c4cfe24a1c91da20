"""What the readers of these formats share."""

import re
from collections.abc import Mapping
from typing import Any

from perfmodel.launch.reading import PER_REPLICA, Reading, Unknown
from perfmodel.launch.table import Options, file_options, flag_table, spelled, take, typed

# Names that mean the same to us, and the one that the tables know.
_OPTIMIZERS = {
    r".*adam.*8bit": "adamw_bnb_8bit",
    r"(paged_)?adamw(_(torch|hf|apex|32bit)(_fused)?)?": "adamw_torch_fused",
}
_KERNELS = {
    "disabled|off": "eager",
    "auto|sdpa|fa2|flex_attention|xformers|.*flash-attn2?": "flash_attention_2",
    "fa3|.*flash-attn3": "flash_attention_3",
}


def start(name: str) -> Reading:
    """A file that does not shard may be combined with one that does, so these are defaults."""
    unsharded = {"task.zero": 0, "task.offload_optimizer": False, "task.offload_params": False}
    return Reading(name, defaults={"task.framework": "hf", **unsharded})


def options_of(data: Mapping[str, Any]) -> Options:
    return {name: x for name, x in file_options(data).items() if x not in ([], [""])}


def text(options: Options, *names: str) -> str:
    """Take a setting, in lower case; empty if it is not there."""
    return " ".join(map(str, take(options, *names) or [])).lower()


def is_on(options: Options, name: str) -> bool:
    given = take(options, name)
    return given is not None and (not given or typed(given[0], "bool") is True)


def reword(options: Options, name: str, words: Mapping[str, Any]) -> None:
    """Replace a value by what the first pattern that it matches stands for."""
    given = options.get(spelled(name))
    if given and not isinstance(given[0], Unknown):
        found = (x for old, x in words.items() if re.fullmatch(old, str(given[0]).lower()))
        options[spelled(name)] = [next(found, given[0])]


def reword_kernels(options: Options, reading: Reading, optimizer: str, attention: str) -> None:
    for name in (optimizer, attention):
        value = str((options.get(spelled(name)) or [""])[0])
        reading.ignored += [f"{name} {value}"] * bool(re.match("paged|flex|xformers", value))
    reword(options, optimizer, _OPTIMIZERS)
    reword(options, attention, _KERNELS)


def set_targets(reading: Reading, given: list[Any] | None) -> None:
    """The matrices that get adapters. A pattern can only be matched against the real modules."""
    names = [x for each in given or [] for x in re.split(r"[,\s]+", str(each)) if x]
    if any(isinstance(x, Unknown) for x in given or []) or re.search(r"[^\w.-]", "".join(names)):
        reading.set("task.lora_targets", Unknown(" ".join(names)))
    elif names and not {"all", "all-linear"} & {*names}:
        reading.set("task.lora_targets", list(dict.fromkeys(x.split(".")[-1] for x in names)))


def drop_adapters(reading: Reading) -> None:
    """For a job that trains whole weights, whatever else its file has kept."""
    for key in ("task.lora_rank", "task.lora_targets", "task.quantize"):
        reading.missing.pop(key, None)
        if (value := reading.stated.pop(key, None)) and key == "task.quantize":
            reading.ignored.append(f"{value} weights without LoRA")


def finish(reading: Reading, options: Options, table: str) -> Reading:
    for each in flag_table(table).unread(options):
        name, space, value = each.partition(" ")
        reading.ignored.append(name.replace("-", "_") + space + value)
    reading.rests_on(PER_REPLICA, "task.micro_batch")
    for own in (reading.stated, reading.defaults):
        if "task.micro_batch" in own:
            own[PER_REPLICA] = own["task.micro_batch"]
        for key in [x for x in own if x in reading.missing or x.startswith("mesh.")]:
            del own[key]
    reading.missing = {k: x for k, x in reading.missing.items() if not k.startswith("mesh.")}
    return reading
