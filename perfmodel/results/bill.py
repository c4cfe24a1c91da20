"""A system's capital, power and hourly cost."""

from typing import NamedTuple

from perfmodel.arrays import Num, largest, scale, total
from perfmodel.systems.accelerators import Accelerator, catalogue
from perfmodel.systems.cluster import System
from perfmodel.systems.inventory import inventory
from perfmodel.systems.prices import PerPart

_HOURS_A_YEAR = 8766
_ON_CHIP = ("chip", "tflops", "hbm_gib", "hbm_gbytes_per_s")
_AS_16_BIT = {"bf16_tflops": 1, "fp8_tflops": 0.5, "int8_tops": 0.5, "fp4_tflops": 0.25}


class Bill(NamedTuple):
    """Of all its devices. None where the system does not say."""

    dollars_per_hour: Num | None
    chips_w: Num | None  # at full load; they draw less while they wait
    others_w: Num = 0.0
    capital_dollars: Num | None = None


def bill(system: System) -> Bill:
    """From its parts if they have `prices`; else from its rent and its GPU's TDP."""
    count, rent, tdp_w = system.num_devices, system.price_per_gpu_hour, system.gpu.tdp_w
    if (prices := system.prices) is None:
        return Bill(*(None if each is None else each * count for each in (rent, tdp_w)))  # type: ignore[arg-type]
    counts = parts(system)

    def summed(each: PerPart, on_chip: bool) -> Num:
        return total(
            scale(n, getattr(each, x)) for x, n in counts.items() if (x in _ON_CHIP) == on_chip
        )

    capital = summed(prices.dollars, True) + summed(prices.dollars, False)
    chips_w, others_w = (summed(prices.watts, x) * prices.pue for x in (True, False))
    hourly = capital / (prices.lifetime_years * _HOURS_A_YEAR)
    return Bill(
        hourly + (chips_w + others_w) * prices.dollars_per_kwh / 1e3, chips_w, others_w, capital
    )


def parts(system: System) -> dict[str, Num]:
    """How much it has of each thing that `PerPart` prices."""
    gpu, count = system.gpu, system.num_devices
    each = {"chip": 1.0, "host": 1.0, "tflops": _tflops(gpu)}
    each |= {"hbm_gib": gpu.hbm_gib, "hbm_gbytes_per_s": gpu.hbm_gbytes_per_s}
    fabric = {x: n for x, n in inventory(system)._asdict().items() if x in PerPart.model_fields}
    return {name: amount * count for name, amount in each.items()} | fabric


def _tflops(gpu: Accelerator) -> Num:
    peaks = ((getattr(gpu, key), share) for key, share in _AS_16_BIT.items())
    return largest(peak * share for peak, share in peaks if peak is not None)


def borrowed_power(system: System) -> list[str]:
    """For a batch of one."""
    gpu, stock = system.gpu, catalogue().get(system.gpu.base or "", {})
    changed = [
        key for key in (*_AS_16_BIT, "hbm_gbytes_per_s") if getattr(gpu, key) != stock.get(key)
    ]
    if system.prices or not changed or gpu.tdp_w is None or gpu.tdp_w != stock.get("tdp_w"):
        return []
    return [f"gpu.{changed[0]} is changed, but energy and cost are the base GPU's; give prices"]
