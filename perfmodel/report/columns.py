"""The columns of sweeps and searches, as the axes of a figure."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from perfmodel.arrays import GIB
from perfmodel.errors import ConfigError, suggest

if TYPE_CHECKING:
    import pandas as pd

_LABELS = {
    "num_devices": "GPUs",
    "mfu": "MFU",
    "ttft_ms": "time to first token (ms)",
    "tpot_ms": "time per output token (ms)",
    **{
        f"{x}_{p}_ms": f"{p} {x.upper()} (ms)"
        for x in ("ttft", "tpot", "itl")
        for p in ("p50", "p99")
    },
    "request_rate": "requests/s",
    "max_request_rate": "capacity (requests/s)",
    "within_targets": "share of requests within the targets",
    "kv_transfer_ms": "KV transfer (ms)",
    "e2e_s": "time per request (s)",
    "nic_gbps_per_gpu": "NIC rate per GPU (Gbit/s)",
    "gpu_hours": "GPU-hours",
    "idle_gpus": "idle GPUs",
    "mtbf_gpu_hours": "GPU-hours between failures",
    "seq_len": "sequence length (tokens)",
}
# The ends of names, and their units. The first that matches counts.
_UNITS = {
    "_gbytes_per_s": " (GB/s)",
    "_per_s": "/s",
    "_per_s_per_gpu": "/s per GPU",
    "_per_s_per_user": "/s per user",
    "_s": " (s)",
    "_ms": " (ms)",
    "_bytes": " (GiB)",
    "_gib": " (GiB)",
    "_tflops": " (TFLOP/s)",
    "_kwh": " (kWh)",
    "_j": " (J)",
}


def label(column: str) -> str:
    """A column's name in words, with its unit: `task.step_time_s` is 'step time (s)'."""
    key = str(column).rpartition(".")[2]
    if key in _LABELS:
        return _LABELS[key]
    end = next((end for end in _UNITS if key.endswith(end)), "")
    return key.removesuffix(end).replace("_", " ") + _UNITS.get(end, "")


def more_is_better(column: str) -> bool:
    return "_per_s_" in column or column.endswith(
        ("_per_s", "mfu", "_per_dollar", "goodput", "max_request_rate", "within_targets")
    )


def numbers(table: "pd.DataFrame", column: str) -> "pd.Series":
    """A column of numbers, in the unit that `label` names."""
    try:
        values = table[column].astype(float)
    except (TypeError, ValueError):
        raise ConfigError(f"column '{column}' holds text, where numbers are needed") from None
    return values / GIB if column.endswith("_bytes") else values


def require(table: "pd.DataFrame", columns: Iterable[str | None]) -> list[str]:
    """The columns that are named, all of which the table must have."""
    named = [column for column in columns if column is not None]
    for column in named:
        if column not in table:
            known = map(str, table.columns)
            raise ConfigError(f"the table has no column '{column}'; {suggest(column, known)}")
    return named


def usable(table: "pd.DataFrame", *columns: str | None) -> "pd.DataFrame":
    """The valid rows that have a value in each of some columns."""
    rows = table.dropna(subset=require(table, columns)).reset_index(drop=True)
    rows = rows[rows["valid"].astype(bool)] if "valid" in rows else rows
    if rows.empty:
        raise ConfigError("the table has no valid row to draw; see its 'reason' column")
    return rows


def fitting(rows: "pd.DataFrame") -> "pd.Series":
    """Which rows fit in memory: all, where the table does not say."""
    return rows.assign(fits=rows.get("fits", True))["fits"].astype(bool)
