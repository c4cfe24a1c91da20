"""accelerate's config file."""

from perfmodel.launch.hf.deepspeed_json import default_overlap, follow, reword_devices
from perfmodel.launch.hf.fsdp import read_fsdp, read_mesh
from perfmodel.launch.hf.settings import finish, options_of, start, text
from perfmodel.launch.job_file import JobFile
from perfmodel.launch.reading import Reading
from perfmodel.launch.table import flag_table, take

# Megatron's own defaults, where ours for it are tuned.
MEGATRON = {"task.dp_overlap": False, "task.dispatcher": "nccl", "task.recompute": "none"}
_OFF = ("", "no", "false")  # YAML reads a bare `no` as false


def read_accelerate(file: JobFile) -> Reading | None:
    if not {"distributed_type", "compute_environment"} & file.data.keys():
        return None
    reading, options = start("accelerate_yaml"), options_of(file.data)
    kind = text(options, "distributed_type")
    unused = tuple(
        f"{x}-config." for x in ("deepspeed", "fsdp", "megatron-lm") if x != kind.replace("_", "-")
    )
    options = {k: x for k, x in options.items() if not k.startswith(unused) and x != ["auto"]}
    if str(options.get("mixed-precision", [""])[0]).lower() in _OFF:
        take(options, "mixed_precision")
    reword_devices(
        options, reading, *(f"deepspeed_config.offload_{x}_device" for x in ("optimizer", "param"))
    )
    flag_table("accelerate").read(options, reading)
    reading.defaults |= {"task.tp": 1, "task.cp": 1}
    if (ulysses := reading.get("mesh.ulysses") or 1) > 1:
        reading.stated |= {"task.cp": ulysses, "task.cp_kind": "all_to_all"}
    if text(options, "dynamo_config.dynamo_backend", "dynamo_backend") not in _OFF:
        reading.set("task.compiled", True)
    gpus, nodes = reading.get("system.num_devices"), reading.get("mesh.nodes") or 1
    if gpus and nodes > 1 and gpus % nodes == 0:
        reading.set("system.gpus_per_node", gpus // nodes)
    if kind == "fsdp":
        read_fsdp(options, reading)
    elif link := take(options, "deepspeed_config.deepspeed_config_file"):
        follow(reading, link[0], file)
    elif kind == "deepspeed":
        reading.defaults["task.zero"] = 2
        default_overlap(reading)
    elif kind == "megatron_lm":
        reading.set("task.framework", "megatron")
        reading.defaults |= MEGATRON
    elif kind in _OFF:
        reading.defaults["system.num_devices"] = 1
    elif kind != "multi_gpu":
        reading.ignored.append(f"distributed_type {kind}")
    read_mesh(reading)
    if "task.precision" not in reading.stated:
        reading.missing.setdefault(
            "task.precision", "without mixed_precision, the script chooses it"
        )
    return finish(reading, options, "accelerate")
