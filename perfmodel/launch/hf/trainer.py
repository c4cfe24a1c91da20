"""TRL's commands and configs, and any script that takes the Trainer's arguments."""

import re

from perfmodel.launch.hf import settings, tools, tuning
from perfmodel.launch.hf.llamafactory import is_llamafactory
from perfmodel.launch.hf.settings import Site
from perfmodel.launch.hf.swift import is_swift
from perfmodel.launch.job_file import JobFile
from perfmodel.launch.programs import Command
from perfmodel.launch.reading import Reading
from perfmodel.launch.table import Options, flag_table, named, take

_TRL_KEYS = re.compile(
    "use-peft|dataset-(text-field|num-proc|train-split|mixture.*)|(completion|assistant)-only-loss"
    "|packing(-strategy)?|chat-template-path|model-init-kwargs.*|accelerate-config"
)
_OBJECTIVES = "dpo|grpo|gspo|kto|orpo|cpo|simpo|bco|ppo|rloo|reward|prm|distillation|gkd"
# Settings that only the trainers of those objectives have.
_OBJECTIVE_KEYS = re.compile(
    "beta|num-generations|max-(prompt|completion)-length|use-vllm|reward-(funcs|weights|model.*)"
    "|(ref|teacher)-model.*|precompute-ref-log-probs|(un)?desirable-weight|center-rewards-.*"
)
_PLAIN_LOSSES = ("nll", "chunked_nll", "dft")
_TRL_DEFAULTS = {"task.type": "finetune", "task.recompute": "full"}


def read_trainer(file: JobFile) -> Reading | None:
    return tools.read_job(tools.Tool("trainer", _is_config, _read, _takes_its_flags), file)


def _is_config(options: Options) -> bool:
    marks = {"per-device-train-batch-size", "num-train-epochs", "dataset-name", "datasets"}
    is_marked = "model-name-or-path" in options and (
        marks & options.keys() or _has_trl_keys(options)
    )
    is_others = "base-model" in options or is_llamafactory(options) or is_swift(options)
    return bool(is_marked or "per-device-train-batch-size" in options) and not is_others


def _takes_its_flags(command: Command) -> bool:
    is_others = is_llamafactory(settings.flags_of(command.arguments))
    return flag_table("trainer").owns(command) and not is_others


def _has_trl_keys(options: Options) -> bool:
    return any(map(_TRL_KEYS.fullmatch, options))


def _read(options: Options, site: Site) -> Reading:
    reading, command = settings.start("hf_trainer"), site.command
    is_trls_program = command is not None and flag_table("trainer").arguments(command) is not None
    # The Trainer's own examples read JSON, and TRL's parser reads YAML.
    is_trls_file = command is None and (site.file.path.suffix != ".json" or _has_trl_keys(options))
    is_trl_itself = is_trls_program or is_trls_file  # a user's script may load in its own way
    objective = _objective(options, site)
    if is_trl_itself or objective or _has_trl_keys(options):
        reading.defaults |= _TRL_DEFAULTS
        tools.default_to_bf16(options, reading)
    if is_trl_itself:
        reading.defaults |= {"task.seq_len": 1024, "task.fused_loss": True, "own.dtype": "float32"}
    tools.read_arguments(options, reading)
    _read_adapters(options, reading, is_trls_program)
    tuning.read_loaded_dtype(reading)
    is_bf16_qlora = reading.get("task.quantize") and reading.get("task.precision") == "bf16"
    if is_bf16_qlora and is_trl_itself:
        tuning.amend_conventions(reading, fp32_adapters=False)
    tools.read_sharding(options, reading, site)
    if objective:
        tuning.refuse_objective(reading, objective)
    elif is_trl_itself:
        tuning.name_unpacked(reading, "max_length")
    if reading.get("task.precision") == "fp32" and "task.precision" not in reading.stated:
        site.file.notes.append(f"{site.file.path} sets no bf16 or fp16, and the default is fp32")
    return reading


def _objective(options: Options, site: Site) -> str | None:
    """Return what shows that the job is not plain fine-tuning: its program, or one setting."""
    if command := site.command:
        program = " ".join(command.arguments[:1]) if command.program == "trl" else command.program
        words = re.split(r"[\W_]+", program.rpartition("/")[2].lower())
        if name := next((word for word in words if re.fullmatch(_OBJECTIVES, word)), None):
            return name
        if "sft" in words and flag_table("trainer").arguments(command) is not None:
            return None
    if (loss := options.get("loss-type")) and loss[0] not in _PLAIN_LOSSES:
        return f"an objective with {named('loss_type', loss)}"
    key = next(filter(_OBJECTIVE_KEYS.fullmatch, options), None)
    return key and f"an objective with {key.replace('-', '_')}"


def _read_adapters(options: Options, reading: Reading, needs_switch: bool) -> None:
    """Read LoRA's settings. TRL heeds them only under `use_peft`; a script may have no switch."""
    targets = take(options, "lora_target_modules")
    is_implied = not needs_switch and tuning.has_adapters(reading)
    if reading.get("own.adapters", is_implied) is False:
        tuning.drop_adapters(reading)
        return
    if why := reading.missing.get("own.adapters"):
        reading.missing["task.lora_rank"] = f"use_peft decides it, and {why}"
    reading.set("task.type", "finetune")
    reading.defaults["task.lora_rank"] = 16
    tuning.set_targets(reading, targets or ["q_proj", "v_proj"])  # PEFT's choice for most models
