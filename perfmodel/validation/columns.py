"""The columns of each kind of table, declared as the keys of a config are."""

import re
from collections.abc import Iterable
from functools import cache
from typing import Annotated, Any, Literal, Self

import pandas as pd
from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from perfmodel.config import Config, Count, Degree, Positive, Whole, Word, parse
from perfmodel.errors import ConfigError, either
from perfmodel.files import read_data
from perfmodel.operations import DTYPE_BYTES, CollectiveKind, ScanRule
from perfmodel.systems.accelerators import Accelerator, catalogue
from perfmodel.tasks.serving.config import Mode
from perfmodel.validation.tables import checked

DTYPES = {name: name for name in DTYPE_BYTES} | {
    "fp8_block": "fp8",
    "mxfp8": "fp8",
    "fp8_e4m3": "fp8",
}
ATTENTION_KERNELS = {
    **{f"{name}{version}": f"flash{version}" for name in ("fa", "flash") for version in (1, 2, 3)},
    # flash3 stands for the GPU's best.
    **dict.fromkeys(("fa4", "cudnn", "te", "trtllm", "flashinfer", "flashinfer_trtllm"), "flash3"),
}
# Whether each convolves, and the rule that it scans by.
SCAN_KERNELS: dict[str, tuple[bool, ScanRule | None]] = {
    "causal_conv1d_fn": (True, None),
    "causal_conv1d_fn_qkv3": (True, None),
    "causal_conv1d_update": (True, None),
    "mamba_chunk_scan_combined": (False, "decay"),
    "selective_state_update": (False, "decay"),
    "chunk_gated_delta_rule_flashinfer": (False, "delta"),
    "fused_recurrent_gated_delta_rule_packed_decode": (False, "delta"),
    "flashkda_fwd": (False, "channel_delta"),
    "fused_recurrent_kda_packed_decode": (False, "channel_delta"),
    "fused_kda_decode": (True, "channel_delta"),
}
LIBRARIES = {
    **dict.fromkeys(("nccl", "rccl"), "nccl"),
    **dict.fromkeys(("custom", "trtllm-custom", "vllm-custom", "sglang-custom"), "custom"),
}
DISPATCH_KERNELS = {
    "deepep-normal": "deepep",
    "deepep-low-latency": "deepep_low_latency",
    "trtllm-nvlink": "deepep",  # it too sends a token once to each rank that the token reaches
}


def _word_of(words: dict[str, Any]) -> Any:
    return Annotated[Literal[tuple(words)], Word]


@cache
def accelerator(name: str) -> Accelerator:
    return parse(Accelerator, {"base": name}, f"gpu = {name!r}")


def _known_gpu(gpu: str | dict[str, Any]) -> str | dict[str, Any]:
    _ = accelerator(gpu) if isinstance(gpu, str) else parse(Accelerator, gpu, "gpu")
    return gpu


def _board(gpu: str) -> str:
    """The catalogue names a form factor only where a GPU has several."""
    name = gpu.replace("_", "-")
    return short if (short := name.removesuffix("-sxm")) in catalogue() else name


def attention_modules() -> dict[str, Any]:
    return read_data("reference/attention_modules.toml")


def _module(model: Any) -> str:
    """A checkpoint's name, without its owner or its precision."""
    return str(model).lower().rpartition("/")[2].removesuffix("-fp8")


def _routing(word: Any) -> Any:
    """One skew serves all power laws."""
    return "real" if re.fullmatch(r"power_law(_[\d.]+)?", str(word), re.IGNORECASE) else word


ServingMetric = Literal[
    "ttft_p50_ms", "ttft_p99_ms", "tpot_p50_ms", "tpot_p99_ms", "itl_p50_ms", "itl_p99_ms",
    "ttft_ms", "tpot_ms", "e2e_s", "output_tokens_per_s",
]  # fmt: skip
CapacityMetric = Literal["kv_gib", "kv_capacity_tokens"]


class RunMeasurements(Config):
    """What a run's score is made of."""

    scored: bool = True
    step_time_s: Positive | None = None
    samples_per_s: Positive | None = None
    peak_mem_gib: Positive | None = None
    oom: bool | None = None
    kv_capacity_tokens: Positive | None = None
    kv_gib: Positive | None = None
    starts: bool | None = None
    gpu_power_w: Positive | None = None
    ttft_ms: Positive | None = None
    tpot_ms: Positive | None = None
    e2e_s: Positive | None = None
    output_tokens_per_s: Positive | None = None
    ttft_p50_ms: Positive | None = None
    ttft_p99_ms: Positive | None = None
    tpot_p50_ms: Positive | None = None
    tpot_p99_ms: Positive | None = None
    itl_p50_ms: Positive | None = None
    itl_p99_ms: Positive | None = None


class SteppedRun(Config):
    """What a row says of its run, beside the keys of its configs."""

    mode: Annotated[Literal["train", "training", "infer", "inference"], Word] | None = None
    metric: Annotated[Literal["step_time_s"], Word] | None = None


class TrainingRun(SteppedRun):
    mem_kind: Annotated[Literal["allocated", "reserved"], Word] = "allocated"


class DescribedRun(SteppedRun):
    """A row that describes its own model. These columns restate others."""

    system: str = ""
    local_batch: Positive | None = None
    seq_len: Count | None = None


class ServingRun(Config):
    mode: Mode | None = None
    metric: Annotated[ServingMetric, Word] | None = None


class CapacityRun(Config):
    mode: Mode | None = None
    metric: Annotated[Literal[CapacityMetric, "none"], Word] | None = None


class RLRun(Config):
    mode: None = None
    metric: Annotated[Literal["step_time_s"], Word] | None = None


class PhaseTimes(Config):
    phase_s: dict[str, Positive] = Field(default_factory=dict)


class SourceRow(Config):
    source: str
    use: Annotated[Literal["fit", "check", "degraded", "spec"], Word] = "fit"


class KernelRow(Config):
    gpu: Annotated[str, Word, AfterValidator(_known_gpu)]
    dtype: _word_of(DTYPES)  # type: ignore[valid-type]
    time_us: Positive
    source: str = ""


class GemmRow(KernelRow):
    m: Count
    n: Count
    k: Count


class AnyAttentionRow(KernelRow):
    kernel: _word_of(ATTENTION_KERNELS)  # type: ignore[valid-type]
    phase: Annotated[Literal["prefill", "backward", "decode"], Word]
    kv_dtype: _word_of(DTYPES)  # type: ignore[valid-type]
    causal: bool
    batch: Count
    seq_len: Count
    heads: Count


class AttentionRow(AnyAttentionRow):
    kv_heads: Count
    head_dim: Count


class MlaRow(AnyAttentionRow):
    qk_head_dim: Count
    v_head_dim: Count


class ExpertRow(KernelRow):
    routing: Annotated[Literal["balanced", "real"], Word, BeforeValidator(_routing)]
    tokens: Count
    hidden: Count
    intermediate: Count
    experts: Count
    topk: Count
    tp: Degree
    ep: Degree


class LookupRow(KernelRow):
    op: Annotated[Literal["lookup", "update"], Word]
    rows: Positive
    row_bytes: Count
    batch: Count
    pooling: Positive


class MixerRow(Config):
    gpu: Annotated[str, Word, AfterValidator(_board), AfterValidator(_known_gpu)]
    phase: Annotated[Literal["context", "generation"], Word]
    batch_size: Count
    time_us: Positive
    engine: str = ""


class ScanRow(MixerRow):
    kernel_source: _word_of(SCAN_KERNELS)  # type: ignore[valid-type]
    seq_len: Count
    d_conv: Count
    chunk_size: Count = 64


class MambaRow(ScanRow):
    nheads: Count
    head_dim: Count
    d_state: Count
    n_groups: Count


class DeltaRow(ScanRow):
    num_k_heads: Count
    num_v_heads: Count
    head_k_dim: Count
    head_v_dim: Count


class ModuleRow(MixerRow):
    """A whole attention module on one GPU: `isl` new positions after `step` cached ones."""

    model: Annotated[_word_of(attention_modules()), BeforeValidator(_module)]  # type: ignore[valid-type]
    gemm_type: _word_of(DTYPES)  # type: ignore[valid-type]
    kv_cache_dtype: _word_of(DTYPES)  # type: ignore[valid-type]
    num_heads: Count
    isl: Count
    step: Whole
    compress_ratio: Whole = 0
    tp_size: Degree = 1  # `num_heads` is one GPU's already


class TransferRow(Config):
    gpu: Annotated[str | dict[str, Any], Word, AfterValidator(_known_gpu)]
    num_gpus: Degree
    nic_gbps_per_gpu: Positive | None = None
    source: str = ""


class CollectiveRow(TransferRow):
    op: Annotated[CollectiveKind, Word]
    size_bytes: Positive
    time_us: Positive
    library: _word_of(LIBRARIES) = "nccl"  # type: ignore[valid-type]
    num_nodes: Degree | None = None
    gpus_per_domain: Degree | None = None


class DispatchRow(TransferRow):
    kernel: _word_of(DISPATCH_KERNELS)  # type: ignore[valid-type]
    dtype: _word_of(DTYPE_BYTES)  # type: ignore[valid-type]
    num_nodes: Degree
    tokens_per_gpu: Count
    hidden: Count
    topk: Count
    op: Annotated[Literal["dispatch", "combine"], Word] | None = None
    experts: Count | None = None
    time_us: Positive | None = None
    reported_gbytes_per_s: Positive | None = None

    @model_validator(mode="after")
    def _is_timed(self) -> Self:
        if self.time_us is None and self.reported_gbytes_per_s is None:
            raise ValueError("give time_us or reported_gbytes_per_s")
        return self


BENCHMARKS: dict[type[Config], str] = {
    GemmRow: "GEMM",
    AttentionRow: "attention",
    MlaRow: "MLA",
    ExpertRow: "expert",
    LookupRow: "lookup",
    MambaRow: "Mamba2",
    DeltaRow: "delta rule",
    ModuleRow: "sparse attention",
    CollectiveRow: "collective",
    DispatchRow: "dispatch",
}


def with_time_us(table: pd.DataFrame) -> pd.DataFrame:
    """AIConfigurator calls that column `latency_us`."""
    return table if "time_us" in table else table.rename(columns={"latency_us": "time_us"})


def nearest(table: pd.DataFrame, schemas: Iterable[type[Config]]) -> type[Config]:
    """The kind of benchmark whose columns a table comes closest to."""
    return min(schemas, key=lambda each: len(set(_required(each)) ^ set(table)))


def timings(table: pd.DataFrame, schema: type[Config]) -> pd.DataFrame:
    """A benchmark's table, checked."""
    if missing := [name for name in _required(schema) if name not in table]:
        raise ConfigError(
            f"no column {either(missing)}; a table of {BENCHMARKS[schema]} timings has "
            f"{', '.join(_required(schema))}"
        )
    return checked(table, schema)


def _required(schema: type[Config]) -> list[str]:
    return [name for name, field in schema.model_fields.items() if field.is_required()]
