"""ms-swift's commands and configs: `swift sft` on the Trainer, and `megatron sft` on Megatron."""

import re

from perfmodel.launch.hf import deepspeed_json, objectives, settings, tools, tuning
from perfmodel.launch.hf.settings import Site
from perfmodel.launch.job_file import JobFile
from perfmodel.launch.programs import Command
from perfmodel.launch.reading import ACCUMULATION, LEAST_BATCH, Reading, Unknown
from perfmodel.launch.table import Options, flag_table, named, take
from perfmodel.launch.training.drafts import finished
from perfmodel.launch.training.megatron_options import megatron_draft

_TUNER_KEYS = {"tuner-type", "train-type"}
_MARKS = {*_TUNER_KEYS, "dataset", "cached-dataset"}
_MEGATRON_KEYS = {"micro-batch-size", "global-batch-size", "tensor-model-parallel-size"}
_DEFAULTS = {"task.micro_batch": 1, "task.recompute": "full"}
_LEAST_SAMPLES = 16  # unless told otherwise, it accumulates until a step has this many
_GENERATED_SHARE = 0.5  # its default for lmbda
# Its defaults for Megatron's arguments, where they are not Megatron's own.
_MEGATRON_DEFAULTS = {
    "micro-batch-size": 1,
    "global-batch-size": 16,
    "use-distributed-optimizer": True,
    "recompute-granularity": "selective",
    "cross-entropy-loss-fusion": True,
    "attention-backend": "flash",
}
_EXPERT_DEFAULTS = {
    "expert-tensor-parallel-size": 1,
    "moe-token-dispatcher-type": "alltoall",
    "moe-grouped-gemm": True,
}
_SHIPPED_ZERO = re.compile(r"(?:default-)?zero([0-3])([_-]offload)?")


def read_swift(file: JobFile) -> Reading | None:
    tool = tools.Tool("swift", is_swift, _read, _takes_its_flags, fills_the_node=False)
    return tools.read_job(tool, file)


def is_swift(options: Options) -> bool:
    return "model" in options and bool(_MARKS & options.keys())


def _takes_its_flags(command: Command) -> bool:
    flags = settings.flags_of(command.arguments)
    return command.is_script and "model" in flags and bool(_TUNER_KEYS & flags.keys())


def _read(options: Options, site: Site) -> Reading:
    command = site.command
    program = " ".join([command.program, *command.arguments[:1]]) if command else ""
    is_megatron = "megatron" in program if command else bool(_MEGATRON_KEYS & options.keys())
    reading = settings.start("swift")
    reading.defaults |= {"task.type": "finetune", "own.dtype": "auto"}
    objective = settings.first(options, "rlhf_type") or ("dpo" if "rlhf" in program else None)
    if options.get("quantization-bit") == ["0"]:
        del options["quantization-bit"]
    take(options, "model_name")  # the name that the model is taught to give itself
    unpadded = not settings.is_off([*options.get("padding-free", []), True][0])  # under Megatron
    flag_table("swift").read(options, reading)
    _read_tuner(options, reading, "full" if is_megatron else "lora")
    # Megatron's reader would name the settings that these take.
    if str(objective).lower() == "dpo":
        objectives.read_dpo(options, reading)
    elif str(objective).lower() == "gkd":
        objectives.read_distillation(options, reading, _GENERATED_SHARE)
        stage = re.fullmatch(r"zero([0-3])", str(options.get("teacher-deepspeed", [""])[0]))
        if stage and reading.get("task.teacher"):
            del options["teacher-deepspeed"]
            reading.set("task.shard_teacher", stage[1] == "3")
    if is_megatron:
        reading.set("task.padding", "none" if unpadded else None)
        reading = _on_megatron(options, reading)
    else:
        _on_trainer(options, reading, site)
    if objective and str(objective).lower() not in ("dpo", "gkd"):
        objectives.refuse(reading, named("rlhf_type", [objective]))
    reading.ignored += objectives.read_batching(reading, "max_length")
    return reading


def _read_tuner(options: Options, reading: Reading, default: str) -> None:
    targets = take(options, "target_modules", "lora_target_modules")
    kind = reading.get("own.tuner", default)
    if kind == "full":
        tuning.drop_adapters(reading)
    elif kind == "lora":
        reading.defaults["task.lora_rank"] = 8
        tuning.set_targets(reading, take(options, "target_regex") or targets)
    elif reading.rests_on("task.lora_rank", "own.tuner"):
        tuning.refuse_tuner(reading, "tuner_type", kind)


def _precision(reading: Reading) -> str:
    """Return the precision that follows from the weights' type: fp16 for float32 too."""
    dtype = str(reading.get("own.dtype")).lower()
    return "fp16" if dtype in ("float16", "fp16", "float32", "fp32") else "bf16"


def _on_trainer(options: Options, reading: Reading, site: Site) -> None:
    settings.rename(options, {"attn_impl": "attn_implementation"})
    settings.rename(options, {"batch_size": "per_device_train_batch_size"})
    if options.get("optimizer") == ["muon"]:
        reading.set("task.optimizer", settings.first(options, "optimizer"))
    reading.defaults |= _DEFAULTS
    if _precision(reading) == "fp16":
        options.setdefault("fp16", [True])
    else:
        tools.default_to_bf16(options, reading)
    tools.read_arguments(options, reading)
    if "own.dtype" in reading.missing and "task.precision" not in reading.stated:
        reading.set("task.precision", Unknown("that of torch_dtype"))
    tuning.read_loaded_dtype(reading)
    if ACCUMULATION not in reading.stated:
        del reading.defaults[ACCUMULATION]
        reading.defaults[LEAST_BATCH] = _LEAST_SAMPLES
    if reading.get("task.cp", 1) != 1:
        reading.defaults["task.cp_kind"] = "all_to_all"
    _reword_shipped(options, reading, site)
    tools.read_sharding(options, reading, site)


def _reword_shipped(options: Options, reading: Reading, site: Site) -> None:
    """Read the DeepSpeed and FSDP configs that it ships, and takes by name."""
    if shipped := _SHIPPED_ZERO.fullmatch(" ".join(map(str, options.get("deepspeed", [])))):
        del options["deepspeed"]
        device = {"device": "cpu" if shipped[2] else "none"}
        offload = {"offload_optimizer": device, "offload_param": device}
        zero = {"stage": int(shipped[1]), "overlap_comm": False, **offload}
        deepspeed_json.include(reading, settings.options_of({"zero_optimization": zero}))
    name = " ".join(map(str, options.get("fsdp", [])))
    if name == "fsdp2":
        options |= {"fsdp": ["full_shard"], "fsdp-config.activation-checkpointing": [True]}
    elif name.endswith(".json"):  # it holds both `fsdp` and `fsdp_config`
        file = site.linked(name)
        keys = {k: x for k, x in file.data.items() if str(k).startswith("fsdp")} if file else {}
        options |= {"fsdp": ["full_shard" if file else Unknown.because(name, "was not found")]}
        options |= settings.options_of(keys)


def _on_megatron(options: Options, swift: Reading) -> Reading:
    """Return Megatron's reading of the arguments, with what ms-swift adds to them."""
    if not {"bf16", "fp16"} & options.keys():
        options[_precision(swift)] = [True]
    if settings.is_on(options, "moe_enable_deepep"):
        options["moe-token-dispatcher-type"] = ["flex"]
    has_experts = any(name.startswith(("moe-", "expert-")) for name in options)
    defaults = _MEGATRON_DEFAULTS | (_EXPERT_DEFAULTS if has_experts else {})
    options |= {name: [value] for name, value in defaults.items() if name not in options}
    if options["recompute-granularity"] == ["none"]:
        del options["recompute-granularity"]
    table = flag_table("swift")
    shared = {name: options.pop(name) for name in list(options) if not table.knows(name)}
    reading = finished(megatron_draft(shared, "swift"))
    swift.defaults = {
        k: x for k, x in swift.defaults.items() if k in ("task.type", "task.lora_rank")
    }
    reading.include(swift)
    return reading
