"""Read the keys of MAD-Max's system files (Hsia et al., ISCA 2024) as perfmodel's own."""

from collections.abc import Mapping
from typing import Any

from perfmodel.config import Amount, Config, Degree, Fraction, Positive, Share, parse, with_key
from perfmodel.errors import ConfigError
from perfmodel.systems.accelerators import catalogue


class MadMaxSystem(Config):
    """SI units. Link rates count both directions, and ports are per node."""

    num_devices: Degree
    num_nodes: Degree | None = None
    f64_flops: Positive | None = None
    f32_flops: Positive | None = None
    f16_flops: Positive | None = None
    i8_ops: Positive | None = None
    flops_util: Fraction | None = None
    mem_cap: Positive | None = None
    mem_bw: Positive | None = None
    mem_bw_util: Fraction | None = None
    num_nvlinks: Amount | None = None
    bw_per_nvlink: Amount | None = None
    nvlink_util: Fraction | None = None
    num_ibroce_ports: Amount | None = None
    ibroce_bw: Amount | None = None
    ibroce_util: Fraction | None = None
    ar_perc_intra: Share | None = None
    ibroce_one_way: bool = False
    """Our own key: ibroce_bw is really the one-way rate, though MAD-Max's cost model halves it."""


KEYS = tuple(key for key in MadMaxSystem.model_fields if key != "num_devices")
REQUIRED = tuple(key for key in KEYS if key != "ibroce_one_way")

# For each key: perfmodel's keys, and their unit.
_RENAMED: dict[str, tuple[tuple[str, ...], float]] = {
    "f64_flops": (("gpu.fp64_tflops",), 1e12),
    "f32_flops": (("gpu.fp32_tflops", "gpu.tf32_tflops"), 1e12),
    "f16_flops": (("gpu.bf16_tflops",), 1e12),
    "i8_ops": (("gpu.int8_tops", "gpu.fp8_tflops"), 1e12),
    "mem_cap": (("gpu.hbm_gib",), 2**30),
    "mem_bw": (("gpu.hbm_gbytes_per_s",), 1e9),
    **{key: ((f"utilisation.{key}",), 1) for key in KEYS if key.endswith(("_util", "_intra"))},
}


def translated(data: Mapping[str, Any], origin: str) -> dict[str, Any]:
    """A whole file, where perfmodel's keys amend MAD-Max's; or a few keys that amend a system."""
    theirs = {key: value for key, value in data.items() if key in MadMaxSystem.model_fields}
    ours = {key: value for key, value in data.items() if key not in KEYS}
    file = parse(MadMaxSystem, theirs, origin)
    missing = [key for key in KEYS if getattr(file, key) is None]
    if missing and "gpu" not in data:
        raise ConfigError(
            f"{origin}: MAD-Max's format also needs {', '.join(missing)}; or name a 'gpu'"
        )
    values = _values(file, origin)
    if missing and not data.get("madmax_format"):
        _check_nodes(file, data.get("gpus_per_node"), origin)
    if not missing:
        values = {**_family(file), "madmax_format": True, **values}
        values = {path: value for path, value in values.items() if not _is_set(ours, path)}
    for path, value in values.items():
        ours = with_key(ours, path, value)
    return ours


def _check_nodes(file: MadMaxSystem, node_size: object, origin: str) -> None:
    """In perfmodel's format, num_nodes would be taken for a way to resize the cluster."""
    if file.num_nodes and node_size not in (None, file.num_devices // file.num_nodes):
        raise ConfigError(
            f"{origin}: num_nodes = {file.num_nodes} of gpus_per_node = {node_size} is not "
            f"num_devices = {file.num_devices}; leave num_nodes out, and set num_devices"
        )


def _values(file: MadMaxSystem, origin: str) -> dict[str, Any]:
    values: dict[str, Any] = {
        path: value / unit
        for key, (paths, unit) in _RENAMED.items()
        if (value := getattr(file, key)) is not None
        for path in paths
    }
    if file.num_nodes:
        if file.num_devices % file.num_nodes:
            raise ConfigError(
                f"{origin}: num_nodes = {file.num_nodes}: must divide num_devices "
                f"({file.num_devices})"
            )
        values["gpus_per_node"] = file.num_devices // file.num_nodes
    nodes = file.num_nodes or 0
    links = {
        "gpu.scaleup_gbytes_per_s": (("num_nvlinks", "bw_per_nvlink"), nodes < file.num_devices),
        "nic_gbps_per_gpu": (("num_ibroce_ports", "ibroce_bw", "num_nodes"), nodes > 1),
    }
    for path, (keys, needed) in links.items():
        count, rate, *rest = (getattr(file, key) for key in keys)
        if count is None and rate is None:
            continue
        if None in (count, rate, *rest):
            raise ConfigError(f"{origin}: give {', '.join(keys)} together, or set {path}")
        if one_way := count * rate / 2 / 1e9:
            values[path] = one_way * 8 / values["gpus_per_node"] if rest else one_way
        elif needed:
            raise ConfigError(f"{origin}: {keys[0]} x {keys[1]} = 0: must be above 0")
    if file.ibroce_one_way and "nic_gbps_per_gpu" in values:
        values |= {"nic_gbps_per_gpu": 2 * values["nic_gbps_per_gpu"], "utilisation.nic_share": 0.5}
    return values


def _family(file: MadMaxSystem) -> dict[str, Any]:
    """The architecture and SM count of the catalogue GPU with the file's peaks, if any."""
    for sheet in catalogue().values():
        peaks = sheet["bf16_tflops"] * 1e12, sheet.get("int8_tops", 0) * 1e12
        if peaks == (file.f16_flops, file.i8_ops):
            return {
                f"gpu.{key}": sheet[key] for key in ("architecture", "sm_count") if key in sheet
            }
    return {}


def _is_set(data: Mapping[str, Any], path: str) -> bool:
    key, _, rest = path.partition(".")
    inner = data.get(key)
    return rest in inner if rest and isinstance(inner, dict) else inner is not None
