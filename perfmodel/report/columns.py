"""What the columns of sweeps and searches mean: their names in words, and which way is better."""

from collections.abc import Sequence
from typing import Any, Literal

from perfmodel.arrays import GIB
from perfmodel.constants import priors
from perfmodel.errors import ConfigError

Better = Literal["higher", "lower"]

_PERCENTILES = {
    f"{x}_{p}_ms": f"{p} {x.upper()} (ms)" for x in ("ttft", "tpot", "itl") for p in ("p50", "p99")
}
_LABELS = {
    "num_devices": "GPUs",
    "ttft_ms": "time to first token (ms)",
    "tpot_ms": "time per output token (ms)",
    **_PERCENTILES,
    "request_rate": "requests/s",
    "max_request_rate": "capacity (requests/s)",
    "within_targets": "share of requests within the targets",
    "e2e_s": "time per request (s)",
    "exposed_comm_s": "exposed communication (s)",
    "nic_gbps_per_gpu": "NIC rate per GPU (Gbit/s)",
    "hbm_gbytes_per_s": "HBM bandwidth (GB/s)",
    "scaleup_gbytes_per_s": "scale-up bandwidth (GB/s)",
    "scaleup_domain": "scale-up domain (GPUs)",
    "hbm_gib": "HBM capacity (GiB)",
    "hbm_gb": "HBM capacity (GB)",
    "gpu_hours": "GPU-hours",
    "mtbf_gpu_hours": "GPU-hours between failures",
    "seq_len": "sequence length (tokens)",
    "mean_seq_len": "mean sample (tokens)",
    "input_len": "input length (tokens)",
    "output_len": "output length (tokens)",
    "days": "time of the run (days)",
    "dollars": "cost of the run ($)",
    "dollars_per_step": "cost per step ($)",
    "dollars_per_hour": "cost per hour ($)",
    "dollars_per_million_tokens": "cost per million tokens ($)",
    "capital_dollars": "capital cost ($)",
    "price_per_gpu_hour": "price per GPU-hour ($)",
    "params": "parameters",
    "zero": "ZeRO stage",
    "micro_batch": "micro-batch",
}
# The ends of names, and their units. The first that matches counts.
_UNITS = {
    "_gbytes_per_s": " (GB/s)",
    "_gbytes_per_s_per_gpu": " per GPU (GB/s)",
    "_gbps": " (Gbit/s)",
    "_per_s": "/s",
    "_per_s_per_gpu": "/s per GPU",
    "_per_s_per_user": "/s per user",
    "_s": " (s)",
    "_ms": " (ms)",
    "_us": " (µs)",
    "_ns": " (ns)",
    "_bytes": " (GiB)",
    "_gib": " (GiB)",
    "_tflops": " (TFLOP/s)",
    "_tops": " (TOP/s)",
    "_kwh": " (kWh)",
    "_j": " (J)",
    "_w": " (W)",
    "_g": " (g)",
    "_kg": " (kg)",
    "_dollars": " ($)",
}
_CAPITALS = (
    "tp dp pp cp ep etp vpp gemm gpu nic hbm kv mfu tdp sm mlp qkv ttft tpot itl eplb wan "
    "bf16 tf32 fp4 fp8 fp16 fp32 fp64 int8"
)
_WORDS = {word: word.upper() for word in _CAPITALS.split()} | {
    "gpus": "GPUs",
    "moe": "MoE",
    "scaleup": "scale-up",
}
DOMAINS = ("tp", "dp", "pp", "cp", "ep", "etp", "emb", "wan")
_PARTS = {
    "bubble": "pipeline bubble",
    "input": "input wait",
    **{
        x: x.replace("_", "-") for x in ("all_reduce", "all_gather", "reduce_scatter", "all_to_all")
    },
    "send_recv": "send/receive",
}

_HIGHER = (
    "samples_per_s tokens_per_s output_tokens_per_s requests_per_s samples_per_s_per_gpu "
    "tokens_per_s_per_gpu tokens_per_s_per_user max_request_rate mfu goodput within_targets "
    "max_batch kv_capacity_tokens cache_hit_rate gpu_hit_rate host_hit_rate"
)
_LOWER = (
    "step_time_s exposed_comm_s bubble_s e2e_s ttft_ms tpot_ms latency_ms kv_transfer_ms "
    "preemptions peak_memory_bytes allocated_bytes reserved_bytes host_memory_bytes days "
    "gpu_hours gpus num_devices system.num_devices idle_gpus dollars dollars_per_step "
    "dollars_per_hour dollars_per_million_tokens capital_dollars power_w energy_per_step_j "
    "energy_per_token_j energy_kwh slower_s faster_s padding_share straggler_share gpu_power_w "
    "carbon_kg carbon_per_step_g carbon_per_token_g"
)
_BETTER_UNITS: dict[tuple[str, ...], Better] = {
    ("_per_s", "_per_dollar"): "higher",
    ("_s", "_ms", "_bytes", "_j", "_kwh"): "lower",
}
_BETTER: dict[str, Better] = {
    **dict.fromkeys(_HIGHER.split(), "higher"),
    **dict.fromkeys([*_LOWER.split(), *_PERCENTILES], "lower"),
}


def words(name: str) -> str:
    """A key in words: `kv_cache` is 'KV cache'."""
    return " ".join(_WORDS.get(word, word) for word in name.replace(".", "_").split("_"))


def part_label(name: str, exposed: bool = False) -> str:
    """A part of a step. A domain's part is the time that it leaves `exposed`."""
    if exposed:
        return "exposed " + ("embedding traffic" if name == "emb" else words(name))
    return _PARTS.get(name, words(name))


def label(column: str) -> str:
    """A column's name in words, with its unit: `task.step_time_s` is 'step time (s)'."""
    group, _, name = str(column).partition(".")
    if group == "breakdown" and name:
        return f"{part_label(name, name in DOMAINS)} time (s)"
    if group == "calibration" and name:
        return _constant_label(name)
    if " " in str(column):  # already in words
        return str(column)
    key = str(column).rpartition(".")[2]
    stem, _, side = key.rpartition("_")
    if side in ("low", "high") and stem in _BETTER:
        return f"{label(stem)}, {side} end"
    if key in _LABELS:
        return _LABELS[key]
    end = next((end for end in _UNITS if key.endswith(end)), "")
    return words(key.removesuffix(end)) + _UNITS.get(end, "")


def _constant_label(name: str) -> str:
    if (prior := priors().get(name)) is None:
        return words(name)
    unit = prior.unit.split()[0].lower()
    said = " ".join(word for word in words(name).split() if word not in (unit, "s"))
    return f"{said} ({'µs' if prior.unit == 'us' else prior.unit})"


def unit_size(column: str) -> float:
    """The unit that `label` names, in the column's own."""
    sized = str(column).removesuffix("_low").removesuffix("_high").endswith("_bytes")
    return GIB if sized and not str(column).startswith("calibration.") else 1


def value_text(column: str, value: Any) -> str:
    """One of a column's values, in the unit of its label."""
    if isinstance(value, bool) or not isinstance(value, int | float):
        return str(value)
    value = float(value / unit_size(column))
    return f"{value:,.0f}" if value.is_integer() or abs(value) >= 100 else f"{value:.3g}"


def distinct_texts(column: str, values: Sequence[Any]) -> list[str]:
    """Some distinct values, with as many digits as tell them apart."""
    texts = [value_text(column, value) for value in values]
    for digits in range(4, 18):
        if len(set(texts)) < len(texts) and all(isinstance(x, int | float) for x in values):
            texts = [f"{value / unit_size(column):,.{digits}g}" for value in values]
    return texts


def setting(column: str, value: Any) -> str:
    """A value that can stand alone. A name speaks for itself; a number needs its column's."""
    if isinstance(value, str):
        return f"{label(column)} {value}" if value in ("none", "full", "auto") else value
    name, _, unit = label(column).removesuffix(")").partition(" (")
    if isinstance(value, bool):
        return name if value else f"no {name}"
    text = value_text(column, value)
    return f"{text} GPUs" if name == "GPUs" else f"{name} {text} {unit}".strip()


def direction(column: str, better: Better | None = None) -> Better | None:
    """`better` if it is given, else what is declared for a result's column or its unit."""
    if better not in (None, "higher", "lower"):
        raise ConfigError(f"better = {better!r}: must be 'higher' or 'lower'")
    if better is None and str(column).startswith("breakdown."):
        return "lower"
    name = str(column).removesuffix("_low").removesuffix("_high")
    by_unit = (way for units, way in _BETTER_UNITS.items() if name.endswith(units))
    return better or _BETTER.get(name) or next(by_unit, None)
