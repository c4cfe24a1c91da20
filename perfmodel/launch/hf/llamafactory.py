"""LLaMA-Factory's YAML, for the Trainer or for its Megatron backend."""

from perfmodel.errors import ConfigError
from perfmodel.launch.hf import settings
from perfmodel.launch.hf.accelerate import MEGATRON
from perfmodel.launch.hf.deepspeed_json import follow
from perfmodel.launch.hf.fsdp import read_fsdp
from perfmodel.launch.job_file import JobFile
from perfmodel.launch.reading import Reading
from perfmodel.launch.shell import Command
from perfmodel.launch.table import Options, flag_table, take

_OWN = {"stage", "finetuning-type", "cutoff-len", "template"}
_MEGATRON_KEYS = ("model-parallel-size", "use-distributed-optimizer", "recompute-granularity")


def is_llamafactory(options: Options) -> bool:
    return "model-name-or-path" in options and bool(_OWN & options.keys())


def read_llamafactory(file: JobFile) -> Reading | None:
    options = settings.options_of(file.data)
    return from_options(options, file) if is_llamafactory(options) else None


def from_options(options: Options, file: JobFile, command: Command | None = None) -> Reading:
    other = {"do-predict", "infer-backend", "export-dir"} & options.keys()
    if options.get("do-train", [not other]) == [False]:
        raise ConfigError(
            f"{file.path}: this LLaMA-Factory job does not train; give one with do_train"
        )
    reading = settings.start("llamafactory_yaml")
    megatron = any(name.endswith(_MEGATRON_KEYS) for name in options)
    reading.defaults |= MEGATRON if megatron else {"task.recompute": "full"}
    take(options, "gradient_checkpointing")  # only disable_gradient_checkpointing turns it off
    settings.reword_kernels(options, reading, "optim", "flash_attn")
    settings.reword(options, "fp8", {"hybrid|e4m3": True})
    if options.get("pure-bf16") in ([], [True], ["True"], ["true"]):
        options["bf16"] = [True]
    for table in ("trainer", "llamafactory"):
        flag_table(table).read(options, reading)
    _read_tuning(options, reading, "full" if megatron else "lora")
    if megatron:
        reading.set("task.framework", "megatron")
        reading.defaults |= dict.fromkeys(
            ("task.tp", "task.pp", "task.vpp", "task.cp", "task.ep"), 1
        )
        if reading.get("task.dp_overlap"):
            take(options, "overlap_param_gather")
    if options.get("fsdp") not in (None, [""], [False]):
        read_fsdp(options, reading)
    follow(
        reading,
        file.data.get("deepspeed") or [*(take(options, "deepspeed") or []), None][0],
        file,
        command,
    )
    stage = settings.text(options, "stage") or "sft"
    if stage not in ("sft", "pt"):
        reading.ignored.append(f"stage {stage}, which runs more passes than plain training")
    if not any([stage == "pt", *(settings.is_on(options, x) for x in ("packing", "neat_packing"))]):
        reading.ignored.append("unpacked samples, which may be shorter than cutoff_len")
    return settings.finish(reading, options, "llamafactory")


def _read_tuning(options: Options, reading: Reading, default: str) -> None:
    kind = settings.text(options, "finetuning_type") or default
    scratch = kind == "full" and settings.is_on(options, "train_from_scratch")
    reading.set("task.type", "pretrain" if scratch else "finetune")
    if kind == "lora":
        reading.defaults["task.lora_rank"] = 8
        settings.set_targets(reading, take(options, "lora_target"))
    else:
        settings.drop_adapters(reading)
    if kind == "freeze":
        layers = settings.text(options, "freeze_trainable_layers") or "2"
        reading.missing["task.freeze_layers"] = (
            f"it is the model's layers, less the {layers} that train"
        )
    elif kind not in ("lora", "full"):
        reading.missing["task.lora_rank"] = f"finetuning_type is {kind}, which has no key"
    for name, usual in (
        ("quantization_method", ("bnb", "bitsandbytes")),
        ("quantization_type", ("nf4",)),
    ):
        if (value := settings.text(options, name)) not in ("", *usual):
            reading.ignored.append(f"{name} {value}")
