"""Megatron's scripts and command lines, and Megatron-DeepSpeed's."""

from perfmodel.launch.job_file import JobFile
from perfmodel.launch.programs import Command
from perfmodel.launch.reading import Reading, agreed
from perfmodel.launch.table import Options, command_options, file_options, flag_table, take, typed
from perfmodel.launch.training.drafts import finished
from perfmodel.launch.training.launchers import check_gpus, read_devices
from perfmodel.launch.training.megatron_options import megatron_draft

# These keys of DeepSpeed's JSON repeat the command's flags.
_REPEATED = ("train-batch-size", "train-micro-batch-size-per-gpu", "bf16.enabled", "fp16.enabled")
_CONFIG_SUFFIXES = (".yaml", ".yml", ".json", ".toml")


def read_commands(file: JobFile) -> Reading | None:
    table, readings = flag_table("megatron"), []
    for command in filter(_is_megatrons, file.commands):
        reading = read_options(file, command_options(command.arguments), "megatron_sh", command)
        reading.ignored += table.unread_environment(command)
        read_devices(command, file, reading)
        check_gpus(reading)
        readings.append(finished(reading))
    return agreed(readings) if readings else None


def _is_megatrons(command: Command) -> bool:
    """A script that is handed a config file keeps its settings there, as Megatron's do not."""
    table, operands = flag_table("megatron"), command_options(command.arguments)[""]
    has_config = any(word.endswith(_CONFIG_SUFFIXES) for word in operands)
    return table.arguments(command) is not None or (table.owns(command) and not has_config)


def read_options(
    file: JobFile, options: Options, form: str, command: Command | None = None
) -> Reading:
    reading = megatron_draft(options, form)
    if not (reading.get("own.deepspeed") and (name := reading.get("own.deepspeed_config"))):
        return reading
    linked = file.linked(name, command)
    if linked and "$" not in linked.text and (config := file_options(linked.data)):
        _read_deepspeed(config, reading)
    elif "own.stage" not in reading.stated:
        reading.missing["task.zero"] = f"it is in {name}, which could not be read"
    return reading


def _read_deepspeed(config: Options, reading: Reading) -> None:
    """Read its JSON, whose stage is the one that runs; the flag only repeats it."""
    reading.set("task.zero", typed((take(config, "zero-optimization.stage") or [0])[0], "int"))
    for key, theirs in (("optimizer", "optimizer"), ("params", "param")):
        device = take(config, f"zero-optimization.offload-{theirs}.device") or ["none"]
        reading.set(f"task.offload_{key}", device != ["none"] or None)
    take(config, *_REPEATED)
    reading.ignored += flag_table("deepspeed").unread(config)
