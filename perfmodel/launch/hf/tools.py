"""What the tools around the Trainer share: each takes a config file, flags, or both."""

from collections.abc import Callable
from typing import NamedTuple

from perfmodel.launch.hf import accelerate, deepspeed_json, settings
from perfmodel.launch.hf.fsdp import read_fsdp
from perfmodel.launch.hf.settings import Site
from perfmodel.launch.job_file import JobFile
from perfmodel.launch.programs import Command
from perfmodel.launch.reading import Reading, Unknown, agreed
from perfmodel.launch.slurm import product
from perfmodel.launch.table import Options, flag_table, named, spelled, take, typed
from perfmodel.launch.training.launchers import read_devices

_CONFIG_SUFFIXES = (".yaml", ".yml", ".json")
_CHECKPOINTING = ("activation_checkpointing", "gradient_checkpointing")
# accelerate's flags, where a tool passes them on from its own command line or config.
_PASSED_ON = (
    "accelerate-config",
    "config-file",
    "num-processes",
    "num-machines",
    "mixed-precision",
)


class Tool(NamedTuple):
    table: str
    is_its_config: Callable[[Options], bool]
    read: Callable[[Options, Site], Reading]  # it takes from the options those that it reads
    takes_its_flags: Callable[[Command], bool] = lambda _: False  # for a script with any name
    fills_the_node: bool = True  # unless told otherwise, it starts a rank on each visible GPU


def read_job(tool: Tool, file: JobFile) -> Reading | None:
    """Read a tool's config file, or all its commands in a script."""
    if tool.is_its_config(options := settings.options_of(file.data)):
        return settings.finish(_read_settings(tool, options, Site(file)))
    commands = [command for command in file.commands if _runs(tool, file, command)]
    readings = [settings.finish(_read_command(tool, file, command)) for command in commands]
    return agreed(readings) if readings else None


def _runs(tool: Tool, file: JobFile, command: Command) -> bool:
    """Say whether a command is the tool's program, or a script that takes its flags or config."""
    if flag_table(tool.table).arguments(command) is not None or tool.takes_its_flags(command):
        return True
    name = _config_name(settings.flags_of(command.arguments)) if command.is_script else None
    config = Site(file, command).linked(name)
    return config is not None and tool.is_its_config(settings.options_of(config.data))


def _config_name(flags: Options) -> str | None:
    """Take the name of a command's config file, which is its operand or follows `--config`."""
    operands = flags.get("", [])
    is_operand = operands and operands[0].lower().endswith(_CONFIG_SUFFIXES)
    names: list[str] = [operands.pop(0)] if is_operand else take(flags, "config") or []
    return names[0] if names else None


def _read_command(tool: Tool, file: JobFile, command: Command) -> Reading:
    table, site = flag_table(tool.table), Site(file, command)
    words = table.arguments(command)
    flags = settings.flags_of(command.arguments if words is None else words)
    name = _config_name(flags)
    operands = flags.pop("")
    unsettled = [word for word in operands if isinstance(word, Unknown) and "=" not in word]
    unsettled += flag_table("trainer").take_strays(flags)
    config = site.linked(name)
    if name and not config:
        why = name.why if isinstance(name, Unknown) else "was not found"
        unsettled.append(Unknown.because(name, why))
    overrides = {spelled(x.partition("=")[0]): [_assigned(x)] for x in operands if "=" in x}
    options = (settings.options_of(config.data) if config else {}) | overrides | flags
    reading = _read_settings(tool, options, site)
    reading.ignored += [named("operand", [x]) for x in operands if type(x) is str and "=" not in x]
    reading.ignored += table.unread_environment(command)
    reading.doubt(unsettled)
    return reading


def _assigned(word: str) -> str:
    value = word.partition("=")[2]
    return word.part(value) if isinstance(word, Unknown) else value


def _read_settings(tool: Tool, options: Options, site: Site) -> Reading:
    launch = {name: options.pop(name) for name in _PASSED_ON if name in options}
    nodes = typed(settings.first(options, "nnodes", "env.nnodes") or 1, "int")
    per_node = settings.first(options, "nproc_per_node", "env.nproc_per_node", "ray_num_workers")
    reading = tool.read(options, site)
    if per_node is not None:
        counts = [typed(per_node, "int"), nodes]
        unknown = next((x for x in counts if isinstance(x, Unknown)), None)
        reading.set("system.num_devices", counts[0] * nodes if unknown is None else unknown)
    if command := site.command:
        launch |= accelerate.mesh_flags(command.env)
        for launcher in command.launchers:
            launch |= settings.flags_of(launcher.words) if launcher.name == "accelerate" else {}
    if launch:
        accelerate.read_launch(launch, site, reading)
    if command:
        read_devices(command, site.file, reading)
        _read_visible(tool, command, reading)
    settings.name_unread(options, reading, tool.table)
    return reading


def _read_visible(tool: Tool, command: Command, reading: Reading) -> None:
    """Read the GPUs that a command may see. A tool's program starts a rank on each, or just one."""
    visible = command.env.get("CUDA_VISIBLE_DEVICES")
    is_program = flag_table(tool.table).arguments(command) is not None
    if not (visible and is_program) or isinstance(visible, Unknown):
        return
    count = len(visible.strip(",").split(","))
    if "system.num_devices" not in reading.stated | reading.missing:
        per_host, nodes = count if tool.fills_the_node else 1, command.env.get("NNODES", 1)
        reading.set("system.num_devices", product(per_host, typed(nodes, "int")))
    if count > (reading.get("system.num_devices") or count) and not tool.fills_the_node:
        reading.ignored.append(
            f"the model's spread over {count} GPUs, which are more than the ranks"
        )


def read_arguments(options: Options, reading: Reading) -> None:
    """Read the Trainer's own arguments, with its defaults wherever the reading has none yet."""
    for name in [name for name in options if name.startswith("no-") and not options[name]]:
        if flag_table("trainer").knows(switch := name.removeprefix("no-")):
            del options[name]
            options[switch] = [False]
    for name in (*_CHECKPOINTING, "use_peft", "use_lora", "lora_enable"):
        settings.reword(options, name, {"true|1|yes": True, "false|0|no": False})
    backend = settings.first(options, "torch_compile_backend")
    if not settings.is_off(backend) or "torch-compile-mode" in options:
        options["torch-compile"] = [True]
    settings.reword_kernels(options, reading, "optim", "attn_implementation")
    if options.get("train-sampling-strategy") == ["group_by_length"]:
        options["group-by-length"] = [bool(options.pop("train-sampling-strategy"))]
    sharding: Options = {x: options.pop(x) for x in ("deepspeed", "fsdp") if x in options}
    flag_table("trainer").read(options, reading)
    options |= sharding  # for `read_sharding`
    _read_interval(options, reading)


def default_to_bf16(options: Options, reading: Reading) -> None:
    """Apply the default of a tool that runs in bf16 unless `bf16` is switched off."""
    if "bf16" not in options and "no-bf16" not in options:
        reading.defaults["task.precision"] = "bf16"
        take(options, "tf32")  # which is for the fp32 matmuls that remain


def _read_interval(options: Options, reading: Reading) -> None:
    """Read how many layers there are for each that is recomputed."""
    every = settings.first(options, *(f"{x}_kwargs.every_n_layers" for x in _CHECKPOINTING))
    if every is None or reading.get("task.recompute") != "full" or typed(every, "int") == 1:
        return
    if typed(every, "int") == 2:
        reading.set("task.recompute", "half")
    else:
        reading.missing["task.recompute_layers"] = f"it is one in every {every} of the model's"


def read_sharding(options: Options, reading: Reading, site: Site) -> None:
    """Read the Trainer's `fsdp` and `deepspeed`. Each config is written in place, or named."""
    link = settings.first(options, "fsdp_config")
    given = take(options, "fsdp")
    is_off = given is not None and any(map(settings.is_off, given))
    is_configured = any(name.startswith("fsdp-config.") for name in options)
    if given and isinstance(given[0], Unknown):
        reading.set("task.zero", given[0])
    elif not is_off and (given is not None or is_configured):
        if file := site.linked(link):
            options |= settings.options_of({"fsdp_config": file.data})
        read_fsdp(options, reading, " ".join(map(str, given or [])).lower().split())
        if link and not file:
            reading.ignored.append(f"fsdp_config {link}, which was not found")
    if config := settings.section(options, "deepspeed"):
        deepspeed_json.include(reading, config)
    deepspeed_json.follow(reading, settings.first(options, "deepspeed"), site)
