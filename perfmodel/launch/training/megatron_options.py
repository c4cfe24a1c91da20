"""What Megatron's arguments mean, whether typed or dumped to a log."""

import re

from perfmodel.config import MAX_LAYERS
from perfmodel.frameworks.conventions import conventions
from perfmodel.launch.reading import ACCUMULATION, PER_REPLICA, Reading, Unknown
from perfmodel.launch.table import Options, named, take
from perfmodel.launch.training.drafts import derive, draft, drop
from perfmodel.launch.training.megatron_flags import SHARDING
from perfmodel.launch.training.megatron_model import read_model
from perfmodel.launch.training.pending import COPIES

_ATTENTION = {"unfused": "unfused", "local": "unfused", "flash": "flash2", "fused": "flash3"}
_OPTIMIZERS = {"adam": "adam", "adamw": "adam", "sgd": "sgd", "muon": "muon", "dist_muon": "muon"}
_DTYPES = {  # as a dump has them
    "torch.float32": "fp32",
    "torch.bfloat16": "bf16",
    "torch.float16": "fp16",
    "torch.uint8": "fp8",
}
_CHEAP_MODULES = {"layernorm", "moe_act", "mla_up_proj"}


def megatron_draft(options: Options, form: str) -> Reading:
    modules = take(options, "recompute-modules") or ["core_attn"]
    torch_fsdp = options.get("use-torch-fsdp2") in ([], ["True"])
    if options.get("moe-grouped-gemm") == ["False"]:  # as a dump has it
        options["no-moe-grouped-gemm"] = []
    reading = draft("megatron", options, form)
    _read_sharding(reading, torch_fsdp)
    _read_recompute(reading, modules)
    for read in (
        _read_numbers,
        _read_kernels,
        _read_update,
        _read_pipeline,
        read_model,
        _read_framework,
    ):
        read(reading)
    if reading.get("task.tp") == 1:  # it turns the switch off
        reading.stated["task.sequence_parallel"] = False
    if "task.global_batch" not in reading.stated | reading.missing:
        derive(reading, PER_REPLICA, reading.get("task.micro_batch"), "task.micro_batch")
        reading.defaults[ACCUMULATION] = 1
    return reading


def _read_sharding(reading: Reading, torch_fsdp: bool) -> None:
    get, zero = reading.get, int(bool(reading.get("own.distributed_optimizer")))
    if get("own.deepspeed"):
        derive(reading, "task.zero", get("own.stage", 1), "own.stage")
    elif get("own.fsdp"):
        stages = {name: stage for stage, name in enumerate(SHARDING)}
        strategy = get("own.sharding")
        derive(
            reading,
            "task.zero",
            stages.get(strategy, Unknown(strategy)),
            "own.fsdp",
            "own.sharding",
        )
    elif torch_fsdp:
        reading.set("task.zero", 3)
    else:
        derive(reading, "task.zero", zero, "own.distributed_optimizer", "own.fsdp")
    if reading.rests_on("task.shard_degree", "own.copies") and get("own.copies") > 1:
        reading.set(COPIES, get("own.copies"))
        reading.missing["task.shard_degree"] = "it follows from the number of GPUs"


def _read_recompute(reading: Reading, modules: list[str]) -> None:
    get, policy = reading.get, "none"
    sources = ("granularity", "checkpoints", "recomputes_attention", "recomputes_experts")
    granularity = "selective" if get("own.recomputes_attention") else get("own.granularity")
    if get("own.checkpoints") or granularity == "full":
        policy = "full"
        if get("own.method") == "block" or "own.method" in reading.missing:
            derive(
                reading,
                "task.recompute_layers",
                get("own.recomputed_layers"),
                "own.recomputed_layers",
                "own.method",
            )
    elif get("own.recomputes_experts"):
        policy = "moe"
    elif granularity == "selective":
        policies = {"moe": {"moe"}, "modules": _CHEAP_MODULES, "attention": {"core_attn"}}
        found = (name for name, own in policies.items() if own & set(modules))
        policy = next(found, Unknown(" ".join(modules)))
        if others := [name for name in modules if name not in policies.get(policy, modules)]:
            reading.ignored.append(named("recompute-modules", others))
    elif granularity:
        policy = Unknown(granularity)
    derive(reading, "task.recompute", policy, *(f"own.{key}" for key in sources))


def _read_numbers(reading: Reading) -> None:
    get, dtype = reading.get, reading.get("own.dtype") or ""
    bf16, fp16 = get("own.bf16") or "bfloat16" in dtype, get("own.fp16") or ".float16" in dtype
    base = "bf16" if bf16 else "fp16" if fp16 else "fp32"
    precision = "fp8" if get("own.fp8") else base
    derive(reading, "task.precision", precision, "own.bf16", "own.fp16", "own.dtype", "own.fp8")
    reading.defaults["task.grad_dtype"] = "fp16" if base == "fp16" else "fp32"
    gradients = _DTYPES.get(get("own.fsdp_gradients"), get("own.fsdp_gradients"))
    if get("own.fsdp") and gradients in ("fp32", "bf16", "fp16"):
        reading.set("task.grad_dtype", gradients)
    if precision != "fp8":
        drop(reading, "task.fp8_recipe")


def _read_kernels(reading: Reading) -> None:
    get = reading.get
    # Releases with --checkpoint-activations had no Transformer Engine.
    old = get("own.deepspeed") or get("own.checkpoints")
    if get("own.layers", "local" if old else "") == "local":
        usual = "flash2" if get("own.flash") else "unfused"
    else:
        usual = "unfused" if get("task.precision") == "fp32" else "flash3"
    backend = str(get("own.attention")).removeprefix("AttnBackend.")
    derive(
        reading,
        "task.attention",
        _ATTENTION.get(backend, usual),
        "own.attention",
        "own.layers",
        "own.flash",
    )
    derive(
        reading,
        "task.dispatcher",
        "deepep" if get("own.dispatcher") == "flex" else "nccl",
        "own.dispatcher",
    )
    if get("task.dispatcher") == "deepep" and get("own.flex_backend") == "ncclep":
        reading.ignored.append("moe-flex-dispatcher-backend ncclep")
    if get("task.ep") == get("task.etp", get("task.tp")) == 1:  # no tokens travel
        drop(reading, "task.dispatcher")
    if get("own.graphs") != "none":
        derive(reading, "task.compiled", True, "own.graphs")
    if get("experts.n_routed_experts", 1) != 1:
        if get("own.dispatcher") == "allgather":
            reading.ignored.append("moe-token-dispatcher-type allgather")
        if get("own.grouped_gemm") is False:
            reading.ignored.append("no-moe-grouped-gemm")


def _read_update(reading: Reading) -> None:
    get, name = reading.get, reading.get("own.optimizer")
    sources = ("own.moments", "own.second_moments")
    first, second = (_DTYPES.get(get(key, "fp32"), get(key, "fp32")) for key in sources)
    is_8bit = name == "adam" and first == second == "fp8"
    optimizer = "adam8bit" if is_8bit else _OPTIMIZERS.get(name, Unknown(name))
    derive(reading, "task.optimizer", optimizer, "own.optimizer", *sources)
    if first == second and first in ("bf16", "fp16"):
        reading.set("task.optimizer_dtype", first)
    elif not is_8bit and {first, second} != {"fp32"}:
        reading.ignored += [named("exp-avg-dtype", [first]), named("exp-avg-sq-dtype", [second])]
    if get("task.offload_optimizer") and get("own.offloaded_share") != 1:
        reading.ignored.append(f"optimizer-offload-fraction {get('own.offloaded_share')}")
    derive(
        reading,
        "task.offload_activations",
        bool(get("own.offloaded_layers")),
        "own.offloaded_layers",
    )


def _read_pipeline(reading: Reading) -> None:
    get, pp, layers = reading.get, reading.get("task.pp"), reading.get("model.num_hidden_layers")
    if pp == 1:
        reading.stated.pop("task.vpp", None)
        return
    if not reading.rests_on("task.vpp", "task.pp", "own.layout", "own.chunk_layers"):
        return
    if layout := get("own.layout"):
        sizes = layout_layers(layout)
        whole = sizes and not len(sizes) % pp
        reading.set("task.vpp", len(sizes) // pp if whole else Unknown(layout))
        reading.set("task.pp_layers", sizes if whole else Unknown(layout))
        return
    ends = [int(bool(get(f"own.counts_{end}"))) for end in ("embedding", "loss")]
    if each := get("own.chunk_layers"):
        vpp, rest = divmod((layers or 0) + sum(ends), pp * each)
        reading.set(
            "task.vpp", vpp if vpp and not rest else Unknown(f"the layers over {pp} x {each}")
        )
    first, last = get("own.first_layers"), get("own.last_layers")
    known = reading.rests_on("task.pp_layers", "own.first_layers", "own.last_layers")
    if not known or (first is None and last is None and not any(ends)):
        return
    chunks = pp * (get("task.vpp") or 1) if any(ends) else pp
    given = [n for n in (first, last) if n is not None]
    each = ((layers or 0) + sum(ends) - sum(given)) // max(chunks - len(given), 1)
    middle = [each] * min(chunks - 2, MAX_LAYERS)
    sizes = [
        each - ends[0] if first is None else first,
        *middle,
        each - ends[1] if last is None else last,
    ]
    sizes[-1] += (extra := get("model.num_nextn_predict_layers") or 0)
    reading.set(
        "task.pp_layers", sizes if sum(sizes) - extra == layers else Unknown("an uneven split")
    )


def layout_layers(layout: str) -> list[int]:
    """The layers in each chunk of a layout such as "Et*3|(tt|)*29,m|L"; none if it is malformed."""
    text = re.sub(r"[,\s\\]", "", layout)
    for pattern in (r"([Etm|L])\*(\d{1,3})(?!\d)", r"\(([^()]*)\)\*(\d{1,3})(?!\d)"):
        text = re.sub(pattern, lambda found: found[1] * int(found[2]), text)
    if not re.fullmatch(r"[Etm|L]+", text):
        return []
    return [chunk.count("t") + chunk.count("m") for chunk in text.split("|")]


def _read_framework(reading: Reading) -> None:
    """Our `megatron` is a tuned one, so a job without its fusions says so."""
    get, tuned = reading.get, conventions("megatron", None, "framework")
    if get("own.deepspeed"):
        reading.set("task.framework", "deepspeed")
        return
    sparse = (
        (get("own.grouped_gemm") and not get("model.type"))
        or get("task.ep") != 1
        or get("experts.n_routed_experts", 1) != 1
    )
    gathers = get("task.dp_overlap") and get("task.zero") == 1
    acts = {
        "loss": True,
        "fused_accumulation": True,
        "fused_permute": sparse,
        "overlaps_gather": gathers,
    }
    found = {key: get(f"conventions.{key}") for key in acts if acts[key]}
    changed = {key: x for key, x in found.items() if x not in (None, tuned.flat()[key])}
    inline = {"base": "megatron", "name": "megatron", **changed}
    reading.set("task.framework", inline if changed else "megatron")
