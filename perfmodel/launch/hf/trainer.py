"""TRL's commands and configs, and any script that takes the Trainer's arguments."""

import re

from perfmodel.launch.hf import objectives, settings, tools, tuning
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
    "|(cpo|simpo)-(alpha|gamma)"
)
# Those that DPO's trainer has, and the names of its losses.
_DPO_KEYS = re.compile(
    "beta|max-(prompt|completion)-length|ref-model.*|precompute-ref-log-probs"
    "|sigmoid(_norm)?|hinge|ipo|(exo|nca|bco)_pair|robust|sppo_hard|aot.*|apo_(zero|down)|discopop|sft"
)
_GENERATED_SHARES = {"distillation": 1.0, "gkd": 0.5}  # of the steps: the defaults for lmbda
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
    # Wrapped packs, and the blocks of the Trainer's own examples, are attended across.
    wraps = options.get("packing-strategy") == ["wrapped"]
    has_blocks = "block-size" in options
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
    _read_objective(objective, options, reading)
    joined = has_blocks or (wraps and reading.get("task.sample_packing"))
    doubts = objectives.read_batching(reading, "max_length", joined)
    if is_trl_itself:
        reading.ignored += doubts
    else:  # a user's own script may pack in a way that no setting shows
        site.file.notes.extend(f"unless the script packs, it has {x}" for x in doubts)
    if reading.get("task.precision") == "fp32" and "task.precision" not in reading.stated:
        site.file.notes.append(f"{site.file.path} sets no bf16 or fp16, and the default is fp32")
    return reading


def _read_objective(objective: str | None, options: Options, reading: Reading) -> None:
    if objective == "dpo":
        objectives.read_dpo(options, reading)
        reading.stated.pop("task.padding", None)  # its trainer pads, whatever padding_free says
        if reading.get("own.dtype") == "float32" and not tuning.has_adapters(reading):
            tuning.amend_conventions(
                reading, fp32_frozen=True
            )  # the reference has the model's type
    elif objective in _GENERATED_SHARES:
        if objective == "distillation":  # it has no max_length: a sample is a prompt and an answer
            reading.defaults.pop("task.seq_len", None)
        objectives.read_distillation(options, reading, _GENERATED_SHARES[objective])
    elif objective:
        objectives.refuse(reading, objective)


def _objective(options: Options, site: Site) -> str | None:
    """Return what shows that the job is not plain fine-tuning: its program, or one setting."""
    if command := site.command:
        program = " ".join(command.arguments[:1]) if command.program == "trl" else command.program
        words = re.split(r"[\W_]+", program.rpartition("/")[2].lower())
        if name := next((word for word in words if re.fullmatch(_OBJECTIVES, word)), None):
            return name
        if "sft" in words and flag_table("trainer").arguments(command) is not None:
            return None
    loss = [str(x) for x in options.get("loss-type", []) if x not in _PLAIN_LOSSES]
    keys = set(filter(_OBJECTIVE_KEYS.fullmatch, options))
    if any(key.startswith("teacher-model") for key in keys):
        return "gkd" if options.keys() & {"lmbda", "seq-kd", "max-length"} else "distillation"
    if (keys or loss) and all(map(_DPO_KEYS.fullmatch, [*keys, *loss])):
        # Other trainers share these settings, so the job's names have a say too.
        names = " ".join(map(str, [site.file.path.stem, *options.get("output-dir", [])])).lower()
        others = (x for x in re.split(r"[\W_]+", names) if re.fullmatch(_OBJECTIVES, x))
        if (name := next(others, None)) is None:
            site.file.notes.append(f"{site.file.path} names no trainer; its settings are DPO's")
        return name or "dpo"
    if loss:
        return f"an objective with {named('loss_type', loss)}"
    return f"an objective with {min(keys).replace('-', '_')}" if keys else None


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
