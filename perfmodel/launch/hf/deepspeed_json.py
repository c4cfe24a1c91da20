"""DeepSpeed's JSON, alone or named by another file."""

from collections.abc import Mapping
from typing import Any

from perfmodel.launch.hf.settings import finish, options_of, reword, start
from perfmodel.launch.job_file import JobFile
from perfmodel.launch.reading import ACCUMULATION, Reading, Unknown
from perfmodel.launch.shell import Command
from perfmodel.launch.table import Options, flag_table, spelled

_OWN = {"zero_optimization", "train_batch_size", "train_micro_batch_size_per_gpu"}
_SHARDING = ("task.zero", "task.offload_optimizer", "task.offload_params", "task.dp_overlap")
# DeepSpeed's default sizes, which the `hf` framework assumes.
_ASSUMED = dict.fromkeys(("allgather_bucket_size", "reduce_bucket_size"), 5e8)
_ASSUMED |= dict.fromkeys(("sub_group_size", "stage3_max_live_parameters"), 1e9)


def read_deepspeed(file: JobFile) -> Reading | None:
    data = file.data
    mixed = any(isinstance(data.get(key), dict) for key in ("fp16", "bf16"))
    trainer = {"model_name_or_path", "base_model"} & data.keys()
    return _read(data, linked=False) if (mixed or _OWN & data.keys()) and not trainer else None


def follow(reading: Reading, link: Any, file: JobFile, command: Command | None = None) -> None:
    """Take in the config that a `deepspeed` setting holds or names. A name tells nothing."""
    found = file.linked(link, command) if isinstance(link, str) and link.isprintable() else None
    data = link if isinstance(link, dict) else found.data if found else None
    if data:
        reading.include(_read(data, linked=True))
    elif link:
        why = f"it is in {link}, which was not found; give that file too"
        reading.missing |= dict.fromkeys(_SHARDING, why)


def default_overlap(reading: Reading) -> None:
    """overlap_comm is on by default at stage 3 alone."""
    if "task.dp_overlap" not in reading.stated and reading.rests_on("task.dp_overlap", "task.zero"):
        reading.defaults["task.dp_overlap"] = reading.get("task.zero") == 3


def reword_devices(options: Options, reading: Reading, *names: str) -> None:
    for name in names:
        if options.get(spelled(name)) == ["nvme"]:
            reading.ignored.append(f"{name} nvme (taken as host memory)")
        reword(options, name, {"cpu|nvme": True, "none": False})


def _read(data: Mapping[str, Any], linked: bool) -> Reading:
    reading, table = start("deepspeed_json"), flag_table("deepspeed")
    options = options_of(data)
    auto = [name for name, values in options.items() if values == ["auto"]]
    off = ("zero-optimization.mics-shard-size", "tensor-parallel.autotp-size")
    options = {
        k: x for k, x in options.items() if k not in auto and not (k in off and x in ([0], [-1]))
    }
    if data.get("zero_optimization") is True:  # the oldest form
        reading.set("task.zero", 1)
    reword_devices(options, reading, *(x.name for x in table.flags if x.name.endswith(".device")))
    optimizer = str(options.get("optimizer.type", [""])[0])
    if optimizer.lower().startswith(("onebit", "zeroone", "lamb")):
        reading.ignored.append(f"optimizer.type {optimizer} (taken as Adam)")
    reword(options, "optimizer.type", {".*(adamw?|lamb)": "adam"})
    if options.get("compile.disable") == [False]:
        reading.ignored.append("compile.disable False")
    table.read(options, reading)
    if linked:
        del reading.defaults["task.precision"]
    for flag in table.flags:
        # The global batch follows from the others, and a file that links here is the trainer's.
        trainers = (linked and flag.key not in _SHARDING) or flag.key == "task.global_batch"
        if spelled(flag.name) in auto and not trainers and flag.key not in reading.stated:
            reading.missing[flag.key] = f'{flag.name} is "auto", which the trainer fills in'
    if not linked and "task.global_batch" not in reading.stated:
        reading.defaults[ACCUMULATION] = 1
    if reading.get("task.zero") not in (0, 1, 2, 3, None):
        reading.set("task.zero", Unknown(reading.get("task.zero")))
    for key, stages in (("task.offload_params", (0, 1, 2)), ("task.offload_optimizer", (0,))):
        if reading.get("task.zero") in stages and reading.get(key):  # DeepSpeed passes over it
            reading.set(key, False)
    if reading.get("task.cp", 1) != 1:
        reading.set("task.cp_kind", "all_to_all")
    default_overlap(reading)
    for name, size in _ASSUMED.items():
        if options.get(key := spelled(f"zero_optimization.{name}")) == [size]:
            del options[key]
    return finish(reading, options, "deepspeed")
