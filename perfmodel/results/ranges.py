"""How far to trust a prediction: its 80% range, by what the job leans on and what was measured."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from typing import NamedTuple

import numpy as np

from perfmodel.arrays import Num, add, largest, maximum, scalar, scale, some, total, where
from perfmodel.constants import Constants
from perfmodel.costs.power import ChipPower
from perfmodel.files import read_data
from perfmodel.systems.accelerators import Accelerator, catalogue
from perfmodel.systems.cluster import System

WORKLOADS = {"dense": "training", "moe": "training", "serving": "serving"}  # by kind of job
_NOTED = 1.25  # times past the measured span; nearer than this, there is no warning


class Reach(NamedTuple):
    """One of a system's rates or sizes, beside the span that measured runs cover."""

    name: str
    value: Num
    low: float
    high: float
    distance: Num  # the logarithm of how many times it is outside


@cache
def _spans() -> dict[str, tuple[float, float]]:
    measured = read_data("measured.toml")
    sheets = [catalogue()[name] for name in measured["gpus"]]
    keys = "bf16_tflops", "fp8_tflops", "hbm_gbytes_per_s", "scaleup_gbytes_per_s"
    values = {f"gpu.{key}": [x[key] for x in sheets if key in x] for key in keys}
    values["FLOPs per byte of HBM"] = [1e3 * x[keys[0]] / x[keys[2]] for x in sheets]
    values |= {key: measured[key] for key in ("nic_gbps_per_gpu", "num_devices")}
    return {name: (min(each), max(each)) for name, each in values.items()}


def reaches(system: System) -> Iterator[Reach]:
    """A link counts only where the job has one."""
    gpu, count = system.gpu, system.num_devices
    own = {
        "gpu.bf16_tflops": (gpu.bf16_tflops, True),
        "gpu.fp8_tflops": (gpu.fp8_tflops, True),
        "gpu.hbm_gbytes_per_s": (gpu.hbm_gbytes_per_s, True),
        "FLOPs per byte of HBM": (1e3 * gpu.bf16_tflops / gpu.hbm_gbytes_per_s, True),
        "gpu.scaleup_gbytes_per_s": (gpu.scaleup_gbytes_per_s, count > 1),
        "nic_gbps_per_gpu": (system.nic_bytes_per_s * 8e-9, count > system.node_size),
        "num_devices": (count, True),
    }
    for name, (value, used) in own.items():
        low, high = _spans()[name]
        if value is not None and some(outside := (value > high) | (value < low)):
            distance = np.log(maximum(value / high, low / value))
            yield Reach(name, value, low, high, where(outside & used, distance, 0.0))


class Reliance(NamedTuple):
    """What a job leans on besides its kernels."""

    network: Num  # shares of its time
    host: Num
    switch: Num  # how many are unstated
    hardware: Num  # how thinly its GPU is measured


def thinness(gpu: Accelerator) -> Num:
    """Return one over a GPU's sources and one, less that of the best measured GPU."""
    sources = read_data("measured.toml")["gpus"]
    least = 1 / (1 + max(sources.values()))
    return gpu.each(lambda each: 1 / (1 + sources.get(each.base, 0)) - least)


def doubt(kind: str, reliance: Reliance, gpu: Accelerator, constants: Constants) -> Num:
    """The variance of a job's error, over the usual job's."""
    workload, terms = WORKLOADS.get(kind, "general"), {"compute": 1.0, **reliance._asdict()}
    return total(scale(x, weight(term, workload, gpu, constants)) for term, x in terms.items())


def weight(term: str, workload: str, gpu: Accelerator, constants: Constants) -> Num:
    """Return what one term of the doubt counts for, once a site's runs have told what they can."""
    left = constants("doubt_left", f"{workload}-{term}-{gpu.architecture}")
    return scale(constants(f"doubt_{term}", workload), left)


def ends(columns: Mapping[str, Num], names: Iterable[str], low: Num, high: Num) -> dict[str, Num]:
    """Return the ends of some columns, from the ratios of a time. A rate has their inverses."""
    found: dict[str, Num] = {}
    for name in (name for name in names if name in columns):
        x = columns[name]
        both = (x / high, x / low) if name.endswith("_per_s") else (x * low, x * high)
        found[f"{name}_low"], found[f"{name}_high"] = both
    return found


def memory_ends(columns: Mapping[str, Num], constants: Constants) -> dict[str, Num]:
    low, high = constants("usual_low", "memory"), constants("usual_high", "memory")
    return ends(columns, ["peak_memory_bytes"], low, high)


def _beyond(system: System, constants: Constants) -> Num:
    """Return the variance that a system adds by lying beyond the measured ones."""
    squares = total(each.distance**2 for each in reaches(system))
    more = scale(squares, constants("range_per_distance") ** 2)
    starving = ChipPower(system, constants).starving
    return add(more, np.log(starving) ** 2) if some(starving > 1) else more


def likely_ratios(
    kind: str, doubt: Num, systems: Iterable[System], constants: Constants
) -> tuple[Num, Num]:
    """The 10th and 90th percentiles of measured over predicted time, for a kind of job. Of several
    kinds of GPU, the one that is furthest from the measured ones counts."""
    more = largest(_beyond(system, constants) for system in systems)
    spread = np.sqrt(doubt)

    def ratio(end: str, sign: int) -> Num:
        own = constants.values.get(f"range_{end}.{kind}")  # an older calibration's, for every job
        usual = np.log(constants(f"usual_{end}", kind))
        if not some(more):
            return np.exp(usual * spread) if own is None else own
        variance = usual**2 * doubt if own is None else np.log(own) ** 2
        return np.exp(sign * np.sqrt(add(variance, more)))  # type: ignore[no-any-return]

    return ratio("low", -1), ratio("high", 1)


def extrapolations(*systems: System) -> Iterator[str]:
    """For a batch of one."""
    for name, value, low, high, distance in (x for each in systems for x in reaches(each)):
        if (times := np.exp(scalar(distance))) > _NOTED:
            way, end = ("above", high) if value > high else ("below", low)
            yield (
                f"this extrapolates: {name} is {scalar(value):,.0f}, {times:.1f} times {way} any "
                f"measured run's ({end:,.0f}), so the range is wider"
            )
