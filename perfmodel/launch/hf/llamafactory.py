"""LLaMA-Factory's YAML and commands, for the Trainer, its Megatron backend or its v1 trainer."""

from perfmodel.errors import ConfigError
from perfmodel.launch.hf import objectives, settings, tools, tuning
from perfmodel.launch.hf.accelerate import MEGATRON
from perfmodel.launch.hf.settings import Site
from perfmodel.launch.job_file import JobFile
from perfmodel.launch.programs import Command
from perfmodel.launch.reading import Reading
from perfmodel.launch.table import Options, flag_table, named, take, typed

_MARKS = {"stage", "finetuning-type", "cutoff-len", "template"}
_MEGATRON_KEYS = ("model-parallel-size", "use-distributed-optimizer", "recompute-granularity")
_OTHER_WORK = {"do-predict", "infer-backend", "export-dir"}
# The v1 trainer's names, and those that the tables know.
_V1_NAMES = {
    "model": "model_name_or_path",
    "micro_batch_size": "per_device_train_batch_size",
    "peft_config.name": "finetuning_type",
    "peft_config.r": "lora_rank",
    "peft_config.target_modules": "lora_target",
    "peft_config.freeze_trainable_layers": "freeze_trainable_layers",
    "quant_config.name": "quantization_method",
    "quant_config.quantization_bit": "quantization_bit",
    "dist_config.config_file": "deepspeed",
    "dist_config.cp_size": "context_parallel_size",
}
_V1_DEFAULTS = {"per-device-train-batch-size": 1, "finetuning-type": "full", "bf16": True}


def read_llamafactory(file: JobFile) -> Reading | None:
    return tools.read_job(
        tools.Tool("llamafactory", is_llamafactory, _read, _takes_its_flags), file
    )


def is_llamafactory(options: Options) -> bool:
    is_marked = "model-name-or-path" in options and bool(_MARKS & options.keys())
    return is_marked or _is_v1(options)


def _is_v1(options: Options) -> bool:
    return {"model", "train-dataset", "template"} <= options.keys()


def _takes_its_flags(command: Command) -> bool:
    flags = settings.flags_of(command.arguments)
    is_script = command.is_script or not command.program
    return is_script and is_llamafactory(flags) and not _OTHER_WORK & flags.keys()


def _read(options: Options, site: Site) -> Reading:
    trains = settings.first(options, "do_train")
    if settings.is_off(not _OTHER_WORK & options.keys() if trains is None else trains):
        raise ConfigError(
            f"{site.file.path}: this LLaMA-Factory job does not train; give one with do_train"
        )
    reading = settings.start("llamafactory_yaml")
    is_megatron = any(name.endswith(_MEGATRON_KEYS) for name in options)
    if _is_v1(options):
        _reword_v1(options, reading)
    reading.defaults |= MEGATRON if is_megatron else {"task.recompute": "full"}
    # Only disable_gradient_checkpointing turns it off.
    take(options, "gradient_checkpointing", "activation_checkpointing")
    settings.reword_kernels(options, reading, "optim", "flash_attn")
    settings.reword(options, "fp8", {"hybrid|e4m3": True})
    settings.reword(options, "pure_bf16", {"true": True})
    if options.get("pure-bf16") == [True]:
        options["bf16"] = [True]
    # Without neat_packing, the samples of a pack attend to each other. Pre-training packs unasked.
    is_neat, packs = (settings.first(options, x) for x in ("neat_packing", "packing"))
    options |= {} if is_neat is None else {"packing": [is_neat]}
    tools.read_arguments(options, reading)
    flag_table("llamafactory").read(options, reading)
    _read_tuning(options, reading, "full" if is_megatron else "lora")
    if is_megatron:
        reading.set("task.framework", "megatron")
        reading.defaults |= {f"task.{axis}": 1 for axis in ("tp", "pp", "vpp", "cp", "ep")}
        if reading.get("task.dp_overlap"):
            take(options, "overlap_param_gather")
    tools.read_sharding(options, reading, site)
    stage = settings.text(options, "stage") or "sft"
    if stage == "dpo":
        loss = settings.text(options, "pref_loss")
        objectives.read_dpo(options, reading, has_reference=loss not in ("orpo", "simpo"))
    elif stage not in ("sft", "pt"):
        objectives.refuse(reading, named("stage", [stage]))
    packs = stage == "pt" if packs is None else typed(packs, "bool") is True and stage != "dpo"
    reading.ignored += objectives.read_batching(
        reading, "cutoff_len", packs and not reading.get("task.sample_packing")
    )
    return reading


def _reword_v1(options: Options, reading: Reading) -> None:
    settings.rename(options, _V1_NAMES)
    options |= {name: [value] for name, value in _V1_DEFAULTS.items() if name not in options}
    recomputes = settings.first(options, "enable_activation_checkpointing")
    options["disable-gradient-checkpointing"] = [
        recomputes is not None and settings.is_off(recomputes)
    ]
    if settings.text(options, "dist_config.name") == "fsdp2":
        options["fsdp"] = ["full_shard"]
        reading.set("task.grad_dtype", "fp32")
    if "context-parallel-size" in options:
        take(options, "dist_config.cp_mode")  # Ulysses is the only one
        reading.set("task.cp_kind", "all_to_all")


def _read_tuning(options: Options, reading: Reading, default: str) -> None:
    kind = settings.text(options, "finetuning_type") or default
    from_scratch = kind == "full" and settings.is_on(options, "train_from_scratch")
    reading.set("task.type", "pretrain" if from_scratch else "finetune")
    targets = take(options, "lora_target")
    if kind == "lora":
        reading.defaults["task.lora_rank"] = 8
        tuning.set_targets(reading, targets)
    elif kind in ("full", "freeze"):
        tuning.drop_adapters(reading)
    else:
        tuning.refuse_tuner(reading, "finetuning_type", kind)
    if kind == "freeze":
        layers = settings.text(options, "freeze_trainable_layers") or "2"
        why = f"it is the model's layers, less the {layers} that train"
        reading.missing["task.freeze_layers"] = why
    if reading.get("task.quantize"):  # no release has widened the embedding and the head
        tuning.amend_conventions(reading, widens_quantised=False)
