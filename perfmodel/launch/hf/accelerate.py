"""accelerate's config file, and the flags and variables that stand for its keys."""

import re
from collections.abc import Mapping

from perfmodel.launch.hf import settings
from perfmodel.launch.hf.deepspeed_json import default_overlap, follow, reword_devices
from perfmodel.launch.hf.fsdp import read_fsdp, read_mesh
from perfmodel.launch.hf.settings import Site
from perfmodel.launch.job_file import JobFile
from perfmodel.launch.reading import Reading
from perfmodel.launch.table import Options, flag_table, named, spelled, take

# Megatron's own defaults, where ours for it are tuned.
MEGATRON = {"task.dp_overlap": False, "task.dispatcher": "nccl", "task.recompute": "none"}
# The section of the config that holds the key of a flag of `accelerate launch`.
_SECTIONS = {
    "zero.*|offload-.*|deepspeed-.*|gradient-(accumulation-steps|clipping)": "deepspeed-config",
    "fsdp-.*": "fsdp-config",
    "megatron-lm-.*": "megatron-lm-config",
    "parallelism-config-.*": "parallelism-config",
    "dynamo-.*": "dynamo-config",
}
_BACKENDS = ("deepspeed", "fsdp", "megatron_lm")
# The configs that TRL ships, which `--accelerate_config` takes by name.
_EIGHT_IN_BF16 = {"num_processes": 8, "mixed_precision": "bf16"}
_TRL_CONFIGS: dict[str, dict[str, object]] = {
    "single_gpu": _EIGHT_IN_BF16 | {"distributed_type": "no", "num_processes": 1},
    "multi_gpu": _EIGHT_IN_BF16 | {"distributed_type": "multi_gpu"},
    **{f"fsdp{version}": _EIGHT_IN_BF16 | {"distributed_type": "fsdp"} for version in (1, 2)},
    **{
        f"zero{stage}": _EIGHT_IN_BF16
        | {"distributed_type": "deepspeed", "deepspeed_config.zero_stage": stage}
        for stage in (1, 2, 3)
    },
}


def read_accelerate(file: JobFile) -> Reading | None:
    if not {"distributed_type", "compute_environment"} & file.data.keys():
        return None
    reading = _read(settings.options_of(file.data), Site(file))
    if "task.precision" not in reading.stated:
        why = "without mixed_precision, the script chooses it"
        reading.missing.setdefault("task.precision", why)
    return reading


def read_launch(flags: Options, site: Site, reading: Reading) -> None:
    """Take in what `accelerate launch` is given: its flags, over the config file that they name."""
    config, config_site = {}, site
    name = settings.first(flags, "config_file", "accelerate_config")
    if file := site.linked(name):
        config, config_site = settings.options_of(file.data), Site(file)
    elif name in _TRL_CONFIGS:
        config = settings.options_of(_TRL_CONFIGS[name])
    elif name is not None and "task.zero" not in reading.stated:
        reading.missing["task.zero"] = f"it is in {name}, which was not found; give that file too"
        reading.defaults.pop("task.master_weights", None)
    if "deepspeed-config-file" in flags:
        config_site = site
    launch = _read(config | _as_config(flags), config_site)
    launch.defaults = {k: x for k, x in launch.defaults.items() if k != "task.framework"}
    if "task.zero" in reading.stated:  # by the trainer's own `deepspeed` or `fsdp`
        launch.defaults = {k: x for k, x in launch.defaults.items() if k not in reading.defaults}
    reading.include(launch)


def mesh_flags(env: Mapping[str, str]) -> Options:
    """Return the device mesh that a command's variables set up, as accelerate's flags."""
    if env.get("ACCELERATE_USE_PARALLELISM_CONFIG", "").lower() != "true":
        return {}
    return {spelled(k): [x] for k, x in env.items() if k.startswith("PARALLELISM_CONFIG_")}


def _as_config(flags: Options) -> Options:
    take(flags, "use_parallelism_config")
    config: Options = {}
    for kind in ("multi_gpu", *_BACKENDS):
        if settings.is_on(flags, kind, f"use_{kind}"):
            config["distributed-type"] = [kind]
    for name, values in flags.items():
        section = next((x for names, x in _SECTIONS.items() if re.fullmatch(names, name)), None)
        config[f"{section}.{name}" if section else name] = values
    return config


def _read(config: Options, site: Site) -> Reading:
    reading = settings.start("accelerate_yaml")
    options = {name: values for name, values in config.items() if values != ["auto"]}
    kind = settings.text(options, "distributed_type")
    for unused in set(_BACKENDS) - {kind}:
        settings.section(options, f"{unused}_config")
    if settings.is_off([*options.get("mixed-precision", []), None][0]):
        take(options, "mixed_precision")
    devices = [f"deepspeed_config.offload_{what}_device" for what in ("optimizer", "param")]
    reword_devices(options, reading, *devices)
    flag_table("accelerate").read(options, reading)
    if not settings.is_off(
        settings.text(options, "dynamo_config.dynamo_backend", "dynamo_backend")
    ):
        reading.set("task.compiled", True)
    _read_ranks(reading)
    if kind == "fsdp":
        read_fsdp(options, reading)
    elif link := settings.first(options, "deepspeed_config.deepspeed_config_file"):
        follow(reading, link, site)
    elif kind == "deepspeed":
        reading.defaults["task.zero"] = 2
        reading.set("task.master_weights", True)
        default_overlap(reading)
    elif kind == "megatron_lm":
        reading.stated |= {"task.framework": "megatron", "task.master_weights": True}
        reading.defaults |= MEGATRON
    elif kind in ("no", "false"):  # YAML reads a bare `no` as false
        reading.defaults["system.num_devices"] = 1
    elif kind not in ("", "multi_gpu"):
        reading.ignored.append(named("distributed_type", [kind]))
    read_mesh(reading)
    settings.name_unread(options, reading, "accelerate")
    return settings.finish(reading)


def _read_ranks(reading: Reading) -> None:
    reading.defaults |= {"task.tp": 1, "task.cp": 1}
    if reading.get("task.cp") != 1:
        reading.defaults["task.cp_kind"] = "all_gather"
    elif reading.rests_on("task.cp", "mesh.ulysses") and reading.get("mesh.ulysses", 1) > 1:
        reading.stated |= {"task.cp": reading.get("mesh.ulysses"), "task.cp_kind": "all_to_all"}
    else:
        reading.stated.pop("task.cp_kind", None)
    gpus, nodes = reading.get("system.num_devices"), reading.get("mesh.nodes") or 1
    if gpus and nodes > 1 and gpus % nodes == 0:
        reading.set("system.gpus_per_node", gpus // nodes)
