"""Axolotl's YAML, and the command that trains by one."""

from perfmodel.launch.hf import objectives, settings, tools, tuning
from perfmodel.launch.hf.fsdp import read_mesh
from perfmodel.launch.hf.settings import Site
from perfmodel.launch.job_file import JobFile
from perfmodel.launch.reading import ACCUMULATION, Reading
from perfmodel.launch.table import Options, flag_table, named, take, typed

_OBJECTIVES = ("rl", "reward_model", "process_reward_model")
_DIFFUSION = ("diffusion.", "diffusion-lm.", "diffusion-decision.")
# Plugins that do nothing but through their own keys, which are read or named.
_KEYED_PLUGINS = (
    "Liger",
    "Kernels",
    "KD",
    "SwanLab",
    "ContextParallel",
    "ExpertParallel",
    "LMEval",
)
_RING_KEYS = ("sequence-parallel-degree", "ring-attn-func", "heads-k-stride")  # of older releases


def read_axolotl(file: JobFile) -> Reading | None:
    return tools.read_job(tools.Tool("axolotl", lambda x: "base-model" in x, _read), file)


def _read(options: Options, site: Site) -> Reading:
    reading = settings.start("axolotl_yaml")
    adapter = settings.text(options, "adapter")
    is_ring = any(key in options for key in _RING_KEYS)
    _reword(options, reading)
    _reword_offload(options, bool(adapter))
    flag_table("axolotl").read(options, reading)
    _read_adapters(options, reading, adapter)
    pretrains = any(name.startswith("pretraining-dataset") for name in options) and not adapter
    reading.set("task.type", "pretrain" if pretrains else "finetune")
    if reading.get("task.precision") in ("bf16", "fp8"):
        reading.defaults["own.dtype"] = "bfloat16"
    tuning.read_loaded_dtype(reading)
    if reading.get("task.cp") != 1:
        reading.defaults["task.cp_kind"] = "ring" if is_ring else "all_to_all"
    _read_batch(options, reading)
    tools.read_sharding(options, reading, site)
    take(options, "fsdp_version")
    read_mesh(reading)
    _read_objective(options, reading)
    reading.ignored += objectives.read_batching(reading, "sequence_len")
    return reading


def _reword(options: Options, reading: Reading) -> None:
    """Leave only the values that the table knows."""
    settings.reword_kernels(options, reading, "optimizer", "attn_implementation")
    settings.reword(options, "bf16", {"true": True, "false": False})
    if options.get("bf16") == [False]:
        reading.defaults["task.precision"] = "tf32" if settings.is_on(options, "tf32") else "fp32"
    for name in ("bf16", "context-parallel.backend", "expert-parallel-backend"):
        if options.get(name) == ["auto"]:
            del options[name]
    settings.reword(options, "torch_compile", {"auto": True})
    settings.reword(options, "batch_flattening", {"auto": True})
    plugins = [str(x).rpartition(".")[2] for x in take(options, "plugins") or []]
    if "CutCrossEntropyPlugin" in plugins:
        options.setdefault("cut-cross-entropy", [True])
    known = [f"{name}Plugin" for name in ("CutCrossEntropy", *_KEYED_PLUGINS)]
    if others := [name for name in plugins if name not in known]:
        options["plugins"] = others


def _reword_offload(options: Options, has_adapters: bool) -> None:
    """Offload replaces recomputation under adapters. Otherwise it moves the layers' inputs."""
    settings.rename(options, {"activation_checkpointing": "gradient_checkpointing"})
    mode = settings.text(options, "activation_offloading")
    checkpointing = str([*options.get("gradient-checkpointing", []), ""][0])
    if checkpointing.startswith(("offload", "unsloth")):
        mode = "hidden_states"
    if not settings.is_off(mode):
        recomputes = mode == "hidden_states" or not has_adapters
        options |= {"gradient-checkpointing": [recomputes], "activation-offloading": [True]}


def _read_adapters(options: Options, reading: Reading, adapter: str) -> None:
    targets = take(options, "lora_target_modules")
    is_all_linear = settings.is_on(options, "lora_target_linear")
    if not adapter:
        tuning.drop_adapters(reading)
    elif adapter not in ("lora", "qlora"):
        tuning.refuse_tuner(reading, "adapter", adapter)
    else:
        if "task.lora_rank" not in reading.stated:
            reading.missing.setdefault("task.lora_rank", "the adapter has no lora_r")
        tuning.set_targets(reading, None if is_all_linear else targets)
    if reading.get("task.quantize"):  # every release has cast the embedding and the head back
        tuning.amend_conventions(reading, widens_quantised=False)


def _read_batch(options: Options, reading: Reading) -> None:
    """Read `batch_size`, a GPU's samples in a step, which may be given in place of accumulation."""
    given, micro = settings.first(options, "batch_size"), reading.get("task.micro_batch")
    if given is not None and ACCUMULATION not in reading.stated and micro:
        size = typed(given, "int")
        reading.set(ACCUMULATION, size // micro if isinstance(size, int) else size)


def _read_objective(options: Options, reading: Reading) -> None:
    if str(options.get("rl", [""])[0]).lower() in ("dpo", "ipo"):
        take(options, "rl")
        if settings.is_on(options, "rl_adapter_ref_model"):  # it loads a copy, even under LoRA
            options["ref-model"] = [reading.get("model.name")]
        objectives.read_dpo(options, reading)
        # Its preference trainers neither pack, nor pad to sequence_len.
        for key in ("task.sample_packing", "task.padding"):
            reading.stated.pop(key, None)
    if not settings.is_off(settings.first(options, "kd_trainer")):
        reading.ignored.append("the teacher, whose log-probs come from the data set or a server")
    for key in _OBJECTIVES:
        if not settings.is_off(value := settings.first(options, key)):
            objectives.refuse(reading, named(key, [value]))
    if any(name.startswith(_DIFFUSION) for name in options):
        objectives.refuse(reading, "diffusion training")
