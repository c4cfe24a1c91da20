"""DeepSpeed's JSON, alone or named by another file."""

from typing import Any

from perfmodel.launch.hf import settings
from perfmodel.launch.hf.settings import Site
from perfmodel.launch.job_file import JobFile
from perfmodel.launch.reading import ACCUMULATION, Reading, Unknown
from perfmodel.launch.table import Options, flag_table, named, spelled, take

_MARKS = {"zero_optimization", "train_batch_size", "train_micro_batch_size_per_gpu"}
_SHARDING = ("task.zero", "task.offload_optimizer", "task.offload_params", "task.dp_overlap")
_OFF_BELOW_ONE = ("zero-optimization.mics-shard-size", "tensor-parallel.autotp-size")


def read_deepspeed(file: JobFile) -> Reading | None:
    data = file.data
    is_mixed = any(isinstance(data.get(key), dict) for key in ("fp16", "bf16"))
    if not (is_mixed or _MARKS & data.keys()) or {"model_name_or_path", "base_model"} & data.keys():
        return None
    return _read(settings.options_of(data), linked=False)


def follow(reading: Reading, link: Any, site: Site) -> None:
    """Take in the config that a setting names. The name itself tells nothing."""
    if file := site.linked(link):
        include(reading, settings.options_of(file.data))
    elif not settings.is_off(link):
        why = f"it is in {link}, which was not found; give that file too"
        reading.missing |= dict.fromkeys(_SHARDING, why)
        reading.stated["task.master_weights"] = True


def include(reading: Reading, config: Options) -> None:
    """Take in a config that belongs to a trainer's job."""
    reading.stated.pop("task.master_weights", None)  # DeepSpeed decides this
    framework = reading.defaults["task.framework"]
    reading.include(_read(config, linked=True))
    reading.defaults["task.framework"] = framework


def default_overlap(reading: Reading) -> None:
    """overlap_comm is on by default at stage 3 alone."""
    if "task.dp_overlap" not in reading.stated and reading.rests_on("task.dp_overlap", "task.zero"):
        reading.defaults["task.dp_overlap"] = reading.get("task.zero") == 3


def reword_devices(options: Options, reading: Reading, *names: str) -> None:
    for name in names:
        if options.get(spelled(name)) == ["nvme"]:
            reading.ignored.append(f"{name} nvme (taken as host memory)")
        settings.reword(options, name, {"cpu|nvme": True, "none": False})


def _read(config: Options, linked: bool) -> Reading:
    reading, table = settings.start("deepspeed_json"), flag_table("deepspeed")
    auto = [name for name, values in config.items() if values == ["auto"]]
    unused = [*auto, *(name for name in _OFF_BELOW_ONE if config.get(name) in ([0], [-1]))]
    options = {name: values for name, values in config.items() if name not in unused}
    _reword(options, reading)
    table.read(options, reading)
    reading.stated.setdefault("task.master_weights", True)
    if not reading.get("task.master_weights"):
        take(options, "bf16.bf16_master_weights_and_grads")
    if linked:
        del reading.defaults["task.precision"]
    elif "task.global_batch" not in reading.stated:
        reading.defaults[ACCUMULATION] = 1
    for flag in table.flags:
        # The global batch follows from the others, and a file that links here is the trainer's.
        trainers = (linked and flag.key not in _SHARDING) or flag.key == "task.global_batch"
        if spelled(flag.name) in auto and not trainers and flag.key not in reading.stated:
            reading.missing[flag.key] = f'{flag.name} is "auto", which the trainer fills in'
    _read_stage(reading)
    settings.name_unread(options, reading, "deepspeed")
    return settings.finish(reading)


def _reword(options: Options, reading: Reading) -> None:
    """Leave only the values that the table knows."""
    if settings.is_on(options, "zero_optimization"):  # the oldest form
        options["zero-optimization.stage"] = [1]
    devices = [f"zero_optimization.offload_{what}.device" for what in ("optimizer", "param")]
    reword_devices(options, reading, *devices)
    optimizer = options.get("optimizer.type") or [""]
    if str(optimizer[0]).lower().startswith(("onebit", "zeroone", "lamb")):
        reading.ignored.append(f"{named('optimizer.type', optimizer)} (taken as Adam)")
    settings.reword(options, "optimizer.type", {".*(adamw?|lamb)": "adam"})


def _read_stage(reading: Reading) -> None:
    if reading.get("task.zero") not in (0, 1, 2, 3, None):
        reading.set("task.zero", Unknown(reading.get("task.zero")))
    for key, stages in (("task.offload_params", (0, 1, 2)), ("task.offload_optimizer", (0,))):
        if reading.get("task.zero") in stages and reading.get(key):  # DeepSpeed passes over it
            reading.set(key, False)
    if reading.get("task.cp", 1) != 1:
        reading.set("task.cp_kind", "all_to_all")
    default_overlap(reading)
