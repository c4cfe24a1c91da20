"""The Trainer's arguments, on a command line or in a file as TRL takes them."""

from perfmodel.launch.hf import settings
from perfmodel.launch.hf.deepspeed_json import follow
from perfmodel.launch.hf.fsdp import read_fsdp
from perfmodel.launch.hf.llamafactory import from_options, is_llamafactory
from perfmodel.launch.job_file import JobFile
from perfmodel.launch.reading import Reading, agreed
from perfmodel.launch.shell import Command
from perfmodel.launch.table import Options, command_options, flag_table, take, typed

_OWN = "per-device-train-batch-size"


def read_trainer(file: JobFile) -> Reading | None:
    """LLaMA-Factory's command line too. Its files and Axolotl's have their own readers."""
    options = settings.options_of(file.data)
    if _OWN in options and not is_llamafactory(options) and "base-model" not in options:
        return _read(options, file, None)
    found = [(command_options(each.words), each) for each in file.commands]
    readings = [_read(options, file, each) for options, each in found if _OWN in options]
    return agreed(readings) if readings else None


def _read(options: Options, file: JobFile, command: Command | None) -> Reading:
    if is_llamafactory(options):
        reading = from_options(options, file, command)
    else:
        reading = _plain(options, file, command)
    if each := take(options, "nproc_per_node", "num_gpus"):
        gpus, nodes = (
            typed([*x, ""][0], "int") for x in (each, take(options, "nnodes", "num_nodes") or [1])
        )
        unknown = [x for x in (gpus, nodes) if not isinstance(x, int)]
        reading.set("system.num_devices", unknown[0] if unknown else gpus * nodes)
    if total := take(options, "num_processes"):
        reading.set("system.num_devices", typed(total[0], "int"))
    if config := take(options, "config_file"):
        why = f"it is in {config[0]}; give that file too"
        reading.missing |= {} if "task.zero" in reading.stated else {"task.zero": why}
    return reading


def _plain(options: Options, file: JobFile, command: Command | None) -> Reading:
    reading = settings.start("hf_trainer")
    settings.reword_kernels(options, reading, "optim", "attn_implementation")
    if options.get("gradient-checkpointing") == []:
        options["gradient-checkpointing"] = [True]
    flag_table("trainer").read(options, reading)
    switch = next((x for x in ("use-peft", "use-lora", "lora-enable") if x in options), None)
    if switch and not settings.is_on(options, switch):
        settings.drop_adapters(reading)
    elif switch or "task.lora_rank" in reading.stated | reading.missing:
        reading.set("task.type", "finetune")
        reading.defaults["task.lora_rank"] = 16
        # PEFT's choice for most models
        settings.set_targets(reading, take(options, "lora_target_modules") or ["q_proj", "v_proj"])
    else:
        settings.drop_adapters(reading)
    if options.get("fsdp") not in (None, [""], [False]):
        read_fsdp(options, reading)
    follow(
        reading,
        file.data.get("deepspeed") or [*(take(options, "deepspeed") or []), None][0],
        file,
        command,
    )
    return settings.finish(reading, options, "trainer")
