"""torchtitan's TOML files and command lines."""

import re

from perfmodel.launch.job_file import JobFile
from perfmodel.launch.reading import ACCUMULATION, CHECKPOINT, PER_REPLICA, Reading, Unknown, agreed
from perfmodel.launch.shell import Command
from perfmodel.launch.table import Options, command_options, file_options, flag_table, spelled, take
from perfmodel.launch.training.drafts import derive, draft, drop, finished
from perfmodel.launch.training.launchers import check_gpus, read_gpus
from perfmodel.launch.training.pending import COPIES, SPLIT
from perfmodel.launch.training.titan_flags import RECOMPUTE


def read_torchtitan(file: JobFile) -> Reading | None:
    if file.data:
        options = file_options(file.data)
        return finished(titan_draft(options, "torchtitan_toml")) if _is_titan(options) else None
    readings = [found for command in file.commands if (found := _read_command(file, command))]
    return agreed(readings) if readings else None


def _is_titan(options: Options) -> bool:
    flags = flag_table("torchtitan").flags
    names = {spelled(name) for flag in flags for name in (flag.name, *flag.aliases)}
    return bool(options.keys() & names - {"model.name", "optimizer.name"})


def _read_command(file: JobFile, command: Command) -> Reading | None:
    own = command_options(command.words)
    name = (take(own, "job.config_file") or [command.env.get("CONFIG_FILE")])[0]
    starts = any(
        re.search(r"run_(llama_)?train\.sh|torchtitan[./]train|\btrain\.py", x)
        for x in command.words
    )
    if not (_is_titan(own) or (name and starts)) or command.words[0] == "echo":
        return None
    linked = file.linked(name, command) if name else None
    options = (file_options(linked.data) if linked else {}) | own
    for negated in [each for each in own if ".no-" in each]:
        options[negated.replace(".no-", ".")] = [False]
    reading = titan_draft(options, "torchtitan_cmd")
    if name and not linked:
        for key in reading.defaults.keys() - reading.stated.keys() - {"task.type"}:
            reading.missing[key] = f"it may be set in {name}, which was not found"
    if "system.num_devices" not in reading.stated:
        gpus = ["--nproc_per_node", command.env["NGPU"]] if "NGPU" in command.env else []
        read_gpus([*gpus, *command.words], file.text, reading)
    check_gpus(reading)
    return finished(reading)


def titan_draft(options: Options, form: str) -> Reading:
    converters = " ".join(map(str, take(options, "model.converters") or []))
    components = " ".join(map(str, take(options, "compile.components") or ["model"]))
    by_name = take(
        options,
        "parallelism.module_fqns_per_model_part",
        "parallelism.pipeline_parallel_split_points",
        "experimental.pipeline_parallel_split_points",
    )
    reading = draft("torchtitan", options, form)
    get = reading.get
    reading.set("task.framework", "torchtitan")
    if get("own.family") and get("own.flavor"):
        reading.set(CHECKPOINT, f"{get('own.family')} {get('own.flavor')}")
    if get("task.compiled") and "model" not in components:
        reading.set("task.compiled", False)
        reading.ignored.append(f"compile.components {components}")
    mode = get("own.checkpoints")
    chosen = mode, get("own.selection") if mode == "selective" else None
    policies = {theirs: ours for ours, theirs in RECOMPUTE.items()} | {("selective", "1"): "full"}
    derive(
        reading,
        "task.recompute",
        policies.get(chosen, Unknown(f"selective {chosen[1]}")),
        "own.checkpoints",
        "own.selection",
    )
    derive(reading, "task.offload_optimizer", get("task.offload_params"), "task.offload_params")
    if get("own.optimizer") not in ("Adam", "AdamW"):
        reading.set("task.optimizer", Unknown(get("own.optimizer")))
    if get("task.global_batch", -1) in (-1, 0):
        drop(reading, "task.global_batch")
        reading.defaults[ACCUMULATION] = 1
    _read_sharding(reading)
    _read_pipeline(reading, bool(by_name))
    _read_numbers(reading, converters)
    return reading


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


def _read_pipeline(reading: Reading, by_name: bool) -> None:
    get, local = reading.get, reading.get(PER_REPLICA)
    if get("task.pp") in (1, None):
        derive(reading, "task.micro_batch", local, PER_REPLICA, "task.pp")
        derive(reading, "task.vpp", 1, "task.pp")
        return
    if count := get("own.microbatches"):
        derive(
            reading,
            "task.micro_batch",
            local and max(local // count, 1),
            PER_REPLICA,
            "own.microbatches",
        )
    else:
        derive(reading, "task.micro_batch", get("own.micro_batch"), "own.micro_batch")
    looped, _, name = (get("own.schedule") or "").rpartition("_")
    derive(reading, "task.pp_schedule", name, "own.schedule")
    derive(reading, "task.vpp", 2 if looped else 1, "own.schedule")
    if name == "dualpipev" and get("task.ep") != 1:
        derive(reading, "task.ep_overlap", get("own.overlaps_experts"), "own.overlaps_experts")
    split = ("own.chunk_layers", "own.first_less", "own.last_less")
    if by_name:
        reading.missing["task.pp_layers"] = "the file splits the model by the names of modules"
    elif reading.rests_on("task.pp_layers", "own.schedule", *split):
        reading.set(SPLIT, tuple(map(get, split)))
        reading.missing["task.pp_layers"] = "it follows from the model's layers"
    if looped and (by_name or get("own.chunk_layers", 0) != 0):
        reading.stated.pop("task.vpp", None)
        reading.missing["task.vpp"] = "it follows from the model's layers"


def _read_numbers(reading: Reading, converters: str) -> None:
    get = reading.get
    narrow = get("own.dtype") == "bfloat16"
    derive(reading, "task.master_weights", not narrow, "own.dtype")
    if "$" in converters:
        reading.set("task.precision", Unknown(converters))
    elif re.search(r"\bmx\b", converters):
        reading.stated |= {"task.precision": "fp8", "task.fp8_recipe": "mxfp8"}
    elif "float8" in converters or get("own.float8"):
        reading.set("task.precision", "fp8")
        if get("task.ep") != 1 and "grouped_mm" not in converters:
            reading.ignored.append("no grouped_mm converter: the experts stay in bf16")
    else:
        drop(reading, "task.fp8_recipe")
        reading.ignored = [each for each in reading.ignored if "float8" not in each]
        split = (get("task.tp"), get("task.pp")) != (1, 1)
        if split and not narrow and get("own.shard") == get("task.cp") == 1:
            reading.set("task.precision", "fp32")  # only FSDP casts under tp or pp
