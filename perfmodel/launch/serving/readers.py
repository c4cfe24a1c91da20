"""An engine's command line, in our keys."""

import re
from collections.abc import Callable
from operator import mul
from typing import Any

from perfmodel.arrays import GIB
from perfmodel.files import read_data
from perfmodel.frameworks.conventions import conventions
from perfmodel.launch.job_file import JobFile
from perfmodel.launch.reading import CHECKPOINT, Reading, Unknown, agreed
from perfmodel.launch.serving.servers import Server, servers
from perfmodel.launch.table import Options, flag_table

_Own = Callable[[Reading, Options], None]  # what follows from several of an engine's flags

_GPUS, _DRAFTED = "system.num_devices", "task.speculative_tokens"
_QUANTIZED = re.compile(r"fp[48]|int[48]|awq|gptq|w[48]a\d+|[48]bit", re.IGNORECASE)
_IMAGE_TAG = re.compile(r"^[^#\n]{0,2000}?vllm-openai[\w-]{0,20}:v?0\.(\d{1,3})\b", re.MULTILINE)
_MAY_BE_ZERO = ("task.redundant_experts", _DRAFTED, "engine.chunk", "engine.hicache_gb")
_UNTUNED = ("max_model_len", "max_num_seqs", "memory_fraction")  # a command runs as it is written
_FITTED_LENGTHS = ("auto", "-1")  # vLLM then takes the longest that its cache holds
_LOW_LATENCY_BACKENDS = ("deepep_low_latency", "nixl_ep", "mooncake_ep", "alltoall_batched")
_TIER, _HICACHE_RATIO = "task.kv_offload_gib", 2.0
_WITHOUT_EXTENSIBLE_CACHE = 0.92  # vLLM's memory fraction


def read_vllm(file: JobFile) -> Reading | None:
    if reading := _read(file, "vllm", _vllm):
        _read_image_year(file, reading)
    return reading


def _read_image_year(file: JobFile, reading: Reading) -> None:
    """Take the year from the tag of vLLM's image, since older releases have smaller caches."""
    minors = {int(minor) for minor in _IMAGE_TAG.findall(file.text)}
    years = read_data("flags/vllm.toml")["last_minor_by_year"]
    if len(minors) == 1 and (found := [x for x, last in years.items() if min(minors) <= last]):
        reading.defaults["task.year"] = int(found[0])
        file.notes.append(f"vLLM 0.{min(minors)} is predicted by the rules of year {found[0]}")


def read_sglang(file: JobFile) -> Reading | None:
    return _read(file, "sglang", _sglang)


def read_lmdeploy(file: JobFile) -> Reading | None:
    return _read(file, "lmdeploy", _lmdeploy)


def _read(file: JobFile, engine: str, own: _Own) -> Reading | None:
    readings = [_reading(server, engine, own) for server in servers(file, engine)]
    return agreed(readings) if readings else None


def _reading(server: Server, engine: str, own: _Own) -> Reading:
    options, table = dict(server.options), flag_table(engine)
    reading = Reading(f"{engine}_cmd", {"task.type": "inference", "task.engine": engine})
    reading.set(CHECKPOINT, next(iter(options.pop("", [])), None))
    if options.get("enable-chunked-prefill") == []:  # older releases took a value
        options["enable-chunked-prefill"] = [True]
    quantizes = not {"quantization", "model-format"}.isdisjoint(options)
    fits_length = str(*options.get("max-model-len", [])[:1]) in _FITTED_LENGTHS
    if fits_length:
        del options["max-model-len"]
    table.read(options, reading)
    _check_counts(reading)
    reading.doubt(server.unseen)
    untuned = [key for key in _UNTUNED if not (fits_length and key == "max_model_len")]
    reading.defaults["task.untuned"] = untuned
    own(reading, options)
    _formats(reading, quantizes)
    if reading.get(_DRAFTED) or _DRAFTED in reading.missing:
        reading.missing["task.acceptance_rate"] = "no command gives it; the server's log does"
        method = reading.get("engine.speculation") or "a draft model"
        if not re.search("eagle|mtp|nextn", method, re.IGNORECASE):
            reading.ignored.append(f"speculation by {method}: set task.draft_layers")
    reading.ignored += [*table.unread(options), *table.unread_environment(server.command)]
    return _in_our_keys(reading)


def _check_counts(reading: Reading) -> None:
    for key, value in reading.stated.items():
        if type(value) in (int, float) and value <= 0 and key not in _MAY_BE_ZERO:
            reading.missing[key] = f"it is {value}, and must be above 0"


def _in_our_keys(reading: Reading) -> Reading:
    def ours(keys: dict[str, Any]) -> dict[str, Any]:
        return {key: x for key, x in keys.items() if not key.startswith("engine.")}

    stated, defaults = (
        {key: x for key, x in ours(each).items() if key not in reading.missing}
        for each in (reading.stated, reading.defaults)
    )
    return Reading(reading.format, stated, defaults, ours(reading.missing), reading.ignored)


def _derive(reading: Reading, key: str, formula: Callable[..., Any], *sources: str) -> None:
    """It is missing if a source is, and a default if they all are. A formula may give None."""
    if unknown := [each for each in sources if each in reading.missing]:
        why = reading.missing[unknown[0]]
        reading.missing[key] = (
            why if key == unknown[0] else f"{unknown[0].partition('.')[2]}: {why}"
        )
    elif (value := formula(*map(reading.get, sources))) is not None:
        stated = any(each in reading.stated for each in sources)
        (reading.stated if stated else reading.defaults)[key] = value


def _formats(reading: Reading, quantizes: bool) -> None:
    """`--dtype` is that of the activations where the checkpoint is quantized."""
    if not quantizes and (mark := _QUANTIZED.search(reading.get(CHECKPOINT) or "")):
        reading.stated.pop("task.weights", None)
        reading.ignored.append(f"{mark[0]} in the model's name: give its config, or task.weights")
    if reading.get("task.weights") == "fp8":  # ours would follow the weights
        reading.defaults["task.kv_cache"] = "bf16"


def _no_copies_unless_asked(reading: Reading) -> None:
    if reading.get("task.enable_eplb"):
        reading.defaults["task.redundant_experts"] = 0


def _vllm(reading: Reading, options: Options) -> None:
    tp, dp, spreads = "task.tp", "task.dp", "engine.expert_parallel"
    _derive(reading, _GPUS, lambda a, b, c, d: a * b * c * d, tp, dp, "task.pp", "engine.pcp")
    if reading.get(spreads) is False:
        reading.defaults["task.ep"] = 1
    else:
        _derive(reading, "task.ep", lambda _, a, b: a * b, spreads, tp, dp)
    if reading.get(spreads) is False and reading.get(dp) != 1:  # experts are cut over all ranks
        _derive(reading, "task.moe_tp", lambda a, b: a * b, tp, dp)
    _no_copies_unless_asked(reading)
    drafters = {"engine.speculation", "engine.draft_model"} & {*reading.stated, *reading.missing}
    if drafters and not reading.get(_DRAFTED):
        reading.missing.setdefault(_DRAFTED, "the draft model's config gives it")
    packed = {"engine.eplb_config": "task.redundant_experts", "engine.speculative_config": _DRAFTED}
    for flag, key in packed.items():
        if flag in reading.stated or flag in reading.missing:
            reading.set(key, Unknown(reading.get(flag) or "in a variable"))
    for name in [name for name in options if "extensible" in name]:
        off = [str(x).lower() for x in options.pop(name)] == ["false"]
        if off != name.startswith(("no-", "disable-")):
            reading.defaults["task.memory_fraction"] = _WITHOUT_EXTENSIBLE_CACHE
    if reading.get("engine.pcp") not in (None, 1):
        reading.ignored.append(f"prefill-context-parallel-size {reading.get('engine.pcp')}")
    batched = reading.get("engine.all2all") in _LOW_LATENCY_BACKENDS
    if batched and reading.get(spreads) and reading.get(dp) != 1:
        tokens = conventions("vllm", None, "engine").serving.low_latency_tokens
        reading.defaults["task.max_num_tokens"] = tokens
    _other_than_deepep(reading)
    _vllm_offload(reading, options)


def _vllm_offload(reading: Reading, options: Options) -> None:
    """Each attention rank is an engine, with a tier of that size. LMCache's server has its own."""
    given = reading.stated | reading.missing
    if "lmcache" in options.get("kv-offloading-backend", ()):
        reading.ignored.append("the size of LMCache's server: set task.kv_offload_gib")
    elif "engine.offload_gib" in given:
        _derive(reading, _TIER, mul, "engine.offload_gib", "task.dp")
    elif "engine.offload_bytes" in given:
        _derive(reading, _TIER, lambda n, dp: n * dp / GIB, "engine.offload_bytes", "task.dp")


def _other_than_deepep(reading: Reading) -> None:
    if not (backend := reading.get("engine.all2all") or "none").startswith(("deepep", "none")):
        reading.ignored.append(f"all-to-all backend {backend}")


def _sglang(reading: Reading, options: Options) -> None:
    """`--dp` is replicas, unless attention's ranks divide `--tp` by it."""
    tp, ep, dp = "task.tp", "task.ep", ("engine.dp_attention", "engine.dp")
    _derive(reading, "engine.replicas", lambda inside, n: 1 if inside else n, *dp)
    _derive(reading, _GPUS, lambda a, b, c: a * b * c, tp, "task.pp", "engine.replicas")
    if reading.get(dp[0]) is False:
        _derive(reading, "task.dp", int, "engine.attn_dp")
    else:
        _derive(reading, "task.dp", lambda _, a, b: max(a, b), *dp, "engine.attn_dp")
    if reading.get("engine.expert_parallel") or reading.get("engine.all2all") not in (None, "none"):
        reading.missing.pop(ep, None)
        _derive(reading, ep, int, tp)
    if reading.get(tp) and reading.get(ep) not in (None, 1, reading.get(tp)):
        reading.missing[ep] = f"it is {reading.get(ep)}, and we model only 1 or all of --tp"
    _sglang_offload(reading)  # before tp comes to mean the dense layers'
    _sglang_dense_layers(reading)
    _sglang_limits(reading)
    _sglang_drafts(reading)
    _no_copies_unless_asked(reading)
    _other_than_deepep(reading)


def _sglang_offload(reading: Reading) -> None:
    """`--hicache-size` is in GB for each GPU, and overrides the ratio."""
    size, ratio = "engine.hicache_gb", "engine.hicache_ratio"
    if "engine.hicache" not in reading.stated | reading.missing:
        return
    if reading.get(size) or size in reading.missing:
        sources = size, "task.tp", "task.pp"
        _derive(reading, _TIER, lambda gb, tp, pp: round(gb * 1e9 * tp * pp / GIB, 3), *sources)
    else:
        reading.defaults[ratio] = _HICACHE_RATIO
        _derive(reading, "task.kv_offload_ratio", lambda _, x: x, "engine.hicache", ratio)


def _sglang_dense_layers(reading: Reading) -> None:
    dense = "engine.dense_tp"
    if dense not in reading.stated | reading.missing:
        return
    if reading.get("task.dp") != 1:
        _derive(reading, "task.mlp_tp", int, dense)
        _derive(reading, "task.moe_tp", lambda a, b: a if b == 1 else None, "task.tp", "task.ep")
    elif reading.get("task.ep") not in (None, 1):  # ep then gives the stage's size
        _derive(reading, "task.tp", int, dense)
    else:
        reading.ignored.append(f"moe-dense-tp-size {reading.get(dense)}")


def _sglang_limits(reading: Reading) -> None:
    given, cap = reading.stated | reading.missing, "engine.prefill_tokens"
    whole = reading.stated.get("engine.chunk", 1) <= 0
    shared = {"task.max_num_seqs": "engine.requests", "task.max_num_tokens": "engine.chunk"}
    for key, total in shared.items():
        if total in given:
            _derive(reading, key, lambda n, ranks: max(n // ranks, 1), total, "task.dp")
    if whole:
        reading.stated["task.chunked_prefill"] = False
        reading.missing.pop("task.max_num_tokens", None)
        reading.stated.pop("task.max_num_tokens", None)
        _derive(reading, "task.max_num_tokens", int, cap)
    elif cap in reading.stated and reading.get(cap) != reading.get("task.max_num_tokens"):
        reading.ignored.append(f"max-prefill-tokens {reading.get(cap)}")


def _sglang_drafts(reading: Reading) -> None:
    if "engine.speculation" not in reading.stated | reading.missing:
        reading.stated.pop(_DRAFTED, None)
    elif _DRAFTED not in reading.stated:
        reading.missing.setdefault(_DRAFTED, "SGLang chooses it by the model; its log gives it")
    if (branches := reading.get("engine.draft_branches")) not in (None, 1):
        reading.ignored.append(f"speculative-eagle-topk {branches}")


def _lmdeploy(reading: Reading, options: Options) -> None:
    reading.defaults["task.pp"] = 1
    _derive(reading, _GPUS, lambda ep: ep if ep > 1 else None, "task.ep")
    if reading.get("task.ep") == 1:
        _derive(reading, _GPUS, int, "task.tp")
    if reading.get("engine.speculation"):
        reading.defaults[_DRAFTED] = 1
    elif "engine.speculation" not in reading.missing and reading.stated.pop(_DRAFTED, None):
        reading.ignored.append("speculative-num-draft-tokens, which needs an algorithm")
    if (reading.get("task.kv_fraction") or 0) > 1:
        reading.missing["task.kv_fraction"] = "--cache-max-entry-count counts blocks here"
    reading.defaults["engine.prefix_caching"] = False
    _derive(reading, "task.prefix_caching", bool, "engine.prefix_caching")
