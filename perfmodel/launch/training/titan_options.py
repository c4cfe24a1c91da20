"""What torchtitan's settings mean, in any of its releases."""

import re
from typing import Any

from perfmodel.launch.reading import ACCUMULATION, CHECKPOINT, PER_REPLICA, Reading, Unknown
from perfmodel.launch.table import Options, named, take
from perfmodel.launch.training.drafts import derive, draft, drop
from perfmodel.launch.training.pending import COPIES, SPLIT
from perfmodel.launch.training.titan_catalog import model_name

# By 0.2's mode and option, 0.3's class or subcommand, and 0.4's class.
POLICIES = {
    **dict.fromkeys(("none", "None"), "none"),
    **dict.fromkeys(("full", "selective 1", "FullAC", "FullActivationRematConfig"), "full"),
    **dict.fromkeys(("selective", "selective op", "SelectiveAC"), "per_op"),
    "selective 2": "half",
    "DefaultActivationRematConfig": "modules",
}
_OPTIMIZERS = {"Adam": "adam", "AdamW": "adam", "DistMuon": "muon"}
_SPLITS_BY_NAME = (
    "parallelism.module_fqns_per_model_part",
    "parallelism.pipeline_parallel_module_fqns_per_model_part",
    "parallelism.pipeline_parallel_split_points",
    "experimental.pipeline_parallel_split_points",
)


def titan_draft(options: Options, form: str) -> Reading:
    """Read a job's settings. Those that are lists are taken first, since a row reads one value."""
    converters = take(options, "model.converters") or []
    components = take(options, "compile.components") or ["model"]
    transforms = take(options, "model.transforms") or []
    kernels = take(options, "model.transforms.inner_attention_map") or []
    optimizers = take(options, "optimizer.name", "optim.optimizer.optimizers") or ["AdamW"]
    if options.get("parallelism.enable-sequence-parallel") == []:  # a switch, on a command line
        options["parallelism.enable-sequence-parallel"] = [True]
    split = take(options, *_SPLITS_BY_NAME)
    if options.get("activation-remat.save-regions") == ["*"]:
        del options["activation-remat.save-regions"]
        options["activation-remat"] = ["all regions"]
    reading = draft("torchtitan", options, form)
    get = reading.get
    reading.set("task.framework", "torchtitan")
    if get("own.family") and get("own.flavor"):
        reading.set(CHECKPOINT, model_name(get("own.family"), get("own.flavor")))
    derive(reading, "task.offload_optimizer", get("task.offload_params"), "task.offload_params")
    kinds = {_OPTIMIZERS.get(name) or Unknown(name) for name in map(str, optimizers)} - {"adam"}
    reading.set("task.optimizer", min(kinds, default=None))
    _read_kernels(reading, components)
    _read_transforms(reading, transforms, kernels)
    _read_recompute(reading)
    _read_batch(reading)
    _read_sharding(reading)
    _read_pipeline(reading, split)
    _read_numbers(reading, converters)
    return reading


def _read_kernels(reading: Reading, components: list[Any]) -> None:
    get = reading.get
    if get("task.compiled") and "model" not in " ".join(map(str, components)):
        reading.set("task.compiled", False)
        reading.ignored.append(named("compile.components", components))
    if "own.regions" in reading.stated | reading.missing:  # 0.4 compiles parts of a layer
        derive(reading, "task.compiled", get("own.regions") != "none", "own.regions")
    derive(reading, "task.fused_loss", get("own.loss") == "ChunkedLossWrapper", "own.loss")
    if backend := get("own.attention"):
        reading.set("task.attention", "flash2" if backend in ("flex", "sdpa") else "flash3")
    reading.rests_on("task.attention", "own.attention")


def _read_transforms(reading: Reading, transforms: list[Any], kernels: list[Any]) -> None:
    if "AsyncTensorParallelTransform" in transforms:
        reading.set("task.tp_overlap", True)
    if any("Ulysses" in str(kernel) for kernel in kernels):
        reading.set("task.cp_kind", "all_to_all")
    if re.search("deepep|hybridep", reading.get("own.dispatcher") or "", re.IGNORECASE):
        reading.set("task.dispatcher", "deepep")
    else:
        derive(reading, "task.dispatcher", "nccl", "own.dispatcher")
    read = ("AsyncTensorParallel", "ContextParallel", "TokenDispatcher")
    if others := [name for name in transforms if str(name).removesuffix("Transform") not in read]:
        reading.ignored.append(named("transforms", others))


def _read_recompute(reading: Reading) -> None:
    get = reading.get
    if "own.policy" in reading.stated | reading.missing:
        name, sources = get("own.policy"), ["own.policy"]
    else:
        name, sources = get("own.checkpoints"), ["own.checkpoints", "own.selection"]
        name = f"{name} {get('own.selection')}" if name == "selective" else name
    policy = "modules" if name == "all regions" else POLICIES.get(name, Unknown(name))
    derive(reading, "task.recompute", policy, *sources)
    if name == "DefaultActivationRematConfig" and get("task.ep") != 1:
        reading.ignored.append(f"{name} also recomputes each expert's first matrix")


def _read_batch(reading: Reading) -> None:
    """Read the batch, which 0.4 counts in tokens."""
    get = reading.get
    if "own.tokens" in reading.stated | reading.missing:
        micro_batch = samples(get("own.tokens"), get("task.seq_len"))
        derive(reading, "own.micro_batch", micro_batch, "own.tokens", "task.seq_len")
        count = get("own.microbatches", 1) if get("task.pp") != 1 else 1
        local = micro_batch * count if isinstance(micro_batch, int) and count else micro_batch
        derive(reading, PER_REPLICA, local, "own.micro_batch", "own.microbatches", "task.pp")
        if get("own.step_tokens", "-1") != "-1":
            batch = samples(get("own.step_tokens"), get("task.seq_len"))
            derive(reading, "task.global_batch", batch, "own.step_tokens", "task.seq_len")
    if get("task.global_batch", -1) in (-1, 0):
        drop(reading, "task.global_batch")
        reading.defaults[ACCUMULATION] = 1


def samples(tokens: object, length: int | None) -> int | Unknown:
    if length and re.fullmatch(r"[1-9]\d{0,17}", text := str(tokens)) and not int(text) % length:
        return int(text) // length
    return Unknown.because(f"{tokens} tokens", "is no whole number of samples")


def _read_sharding(reading: Reading) -> None:
    get = reading.get
    sources = ("own.shard", "own.replicate", "own.reshard", "task.cp", "task.pp")
    if not reading.rests_on("task.zero", *sources):
        return
    shard, copies, reshard, cp, pp = map(get, sources)
    # By default a pipeline keeps its weights gathered between micro-batches.
    zero = {"always": 3, "never": 2}.get(reshard, 3 if pp == 1 else 2)
    plain = (shard * cp == 1 and reshard == "default") or get("own.data_parallel") == "ddp"
    derive(reading, "task.zero", 0 if plain else zero, *sources)
    if shard > 0 and get("task.tp"):
        reading.set("system.num_devices", shard * copies * cp * pp * get("task.tp"))
    if copies > 1 and not plain and shard > 0:
        reading.set("task.shard_degree", shard * cp)
    elif copies > 1 and not plain:
        reading.set(COPIES, copies)
        reading.missing["task.shard_degree"] = "it follows from the number of GPUs"


def _read_pipeline(reading: Reading, split: list[Any] | None) -> None:
    get, local = reading.get, reading.get(PER_REPLICA)
    if get("task.pp") in (1, None):
        derive(reading, "task.micro_batch", local, PER_REPLICA, "task.pp")
        derive(reading, "task.vpp", 1, "task.pp")
        return
    if count := get("own.microbatches"):
        micro_batch = local and max(local // count, 1)
        derive(reading, "task.micro_batch", micro_batch, PER_REPLICA, "own.microbatches")
    else:
        derive(reading, "task.micro_batch", get("own.micro_batch"), "own.micro_batch")
    looped, _, name = (get("own.schedule") or "").rpartition("_")
    derive(reading, "task.pp_schedule", name, "own.schedule")
    derive(reading, "task.vpp", 2 if looped else 1, "own.schedule")
    if name == "dualpipev" and get("task.ep") != 1 and not get("own.policy"):  # 0.2 alone has it
        derive(reading, "task.ep_overlap", get("own.overlaps_experts"), "own.overlaps_experts")
    _read_split(reading, split, bool(looped))


def _read_split(reading: Reading, split: list[Any] | None, is_looped: bool) -> None:
    """Read the layers of each chunk. A recipe's lists of modules come already counted."""
    pp, ends = reading.get("task.pp"), ("own.chunk_layers", "own.first_less", "own.last_less")
    if split and all(type(size) is int for size in split) and not len(split) % pp:
        reading.set("task.vpp", len(split) // pp)
        reading.set("task.pp_layers", split if len(set(split)) > 1 else None)
        return
    if split:
        reading.missing["task.pp_layers"] = "the file splits the model by the names of modules"
    elif reading.rests_on("task.pp_layers", "own.schedule", *ends):
        reading.set(SPLIT, tuple(map(reading.get, ends)))
        reading.missing["task.pp_layers"] = "it follows from the model's layers"
    if is_looped and (split or reading.get("own.chunk_layers", 0) != 0):
        reading.stated.pop("task.vpp", None)
        reading.missing["task.vpp"] = "it follows from the model's layers"


def _read_numbers(reading: Reading, given: list[Any]) -> None:
    get, converters = reading.get, " ".join(map(str, given)).lower()
    is_narrow = get("own.dtype") == "bfloat16"
    derive(reading, "task.master_weights", not is_narrow, "own.dtype")
    if get("own.moments") in ("bfloat16", "fused_opt_states_bf16"):
        reading.set("task.optimizer_dtype", "bf16")
    elif get("own.moments") not in (None, "parameter", "fused"):
        reading.ignored.append(named("optimizer.implementation", [get("own.moments")]))
    if others := [x for x in given if not re.search(r"float8|mx|fp4|^none$", str(x).lower())]:
        reading.ignored.append(named("model.converters", others))
    if unknown := [name for name in given if isinstance(name, Unknown)]:
        reading.set("task.precision", unknown[0])
    elif "fp4" in converters:
        reading.set("task.precision", "fp4")
        drop(reading, "task.fp8_recipe")
    elif re.search(r"\bmx(fp8|\b)|float8", converters) or get("own.float8"):
        reading.set("task.precision", "fp8")
        reading.set("task.fp8_recipe", "mxfp8" if re.search(r"\bmx", converters) else None)
        if get("task.ep") != 1 and "grouped" not in converters:
            reading.ignored.append("no converter for grouped matmuls: the experts stay in bf16")
    else:
        drop(reading, "task.fp8_recipe")
        reading.ignored = [name for name in reading.ignored if not re.search("float8|quant", name)]
        is_split = (get("task.tp"), get("task.pp")) != (1, 1) and not get("own.policy")
        if is_split and not is_narrow and get("own.shard") == get("task.cp") == 1:
            reading.set("task.precision", "fp32")  # under tp or pp, 0.2 casts only with FSDP
