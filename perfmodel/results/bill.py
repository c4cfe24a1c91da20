"""A system's capital, power and hourly cost."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from perfmodel.arrays import Num, scalar, scale, total
from perfmodel.constants import Constants, shipped
from perfmodel.costs.power import CHECKED_SHARE, ChipPower
from perfmodel.lowering.constraints import Rule, shown
from perfmodel.systems.cluster import System
from perfmodel.systems.inventory import inventory, long_links
from perfmodel.systems.prices import ON_CHIP, PerPart

_HOURS_A_YEAR = 8766


class Bill(NamedTuple):
    """Of all its devices. None where the system does not say. Watts include the building's."""

    dollars_per_hour: Num | None
    chips_w: Num | None  # at full load; they draw less while they wait
    others_w: Num = 0.0
    capital_dollars: Num | None = None


def bill(system: System, constants: Constants | None = None) -> Bill:
    """From its parts if they have `prices`; else from its rent and its chips' power."""
    if system.stage_gpus:
        figures = zip(*(bill(each, constants) for each in system.stage_systems), strict=True)
        means = (None if any(x is None for x in xs) else total(xs) / len(xs) for xs in figures)
        return Bill._make(means)
    chip, count = ChipPower(system, constants or shipped()), system.num_devices
    if (prices := system.prices) is None:
        rent = system.price_per_gpu_hour
        return Bill(
            None if rent is None else rent * count, chip.full_w * count if chip.is_known else None
        )
    counts = parts(system) | {"chip_w": chip.rated_w * count}
    capital = total(scale(n, getattr(prices.dollars, name)) for name, n in counts.items())
    others_w = total(
        scale(n, getattr(prices.watts, x)) for x, n in counts.items() if x not in ON_CHIP
    )
    chips_w, others_w = chip.full_w * count * prices.pue, others_w * prices.pue
    hourly = capital / (prices.lifetime_years * _HOURS_A_YEAR)
    hourly = hourly + (chips_w + others_w) * prices.dollars_per_kwh / 1e3
    return Bill(hourly, chips_w, others_w, capital)


def parts(system: System) -> dict[str, Num]:
    """How much it has of each thing that `PerPart` prices."""
    each = system.gpu.priced_parts | {"host": system.cpu_speed}
    each["host_gbytes_per_s"] = system.host_bytes_per_s / 1e9
    each["host_memory_gib"] = 0.0 if system.host_memory_gib is None else system.host_memory_gib
    fabric = {x: n for x, n in inventory(system)._asdict().items() if x in PerPart.model_fields}
    fabric |= long_links(system, fabric["scaleup_link_gbps"])._asdict()
    return {name: amount * system.num_devices for name, amount in each.items()} | fabric


def power_rules(system: System, constants: Constants) -> Iterator[Rule]:
    if (limit_w := (chip := ChipPower(system, constants)).limit_w) is None:
        return

    def explain() -> str:
        key = "power_limit_w" if system.power_limit_w == limit_w else "gpu.tdp_w"
        return (
            f"{key} is {shown(limit_w)}, and {system.gpu.name} idles at {scalar(chip.idle_w):.3g} "
            "W; raise it, or for a smaller chip give gpu.idle_w, or a datasheet with no base"
        )

    # A chip whose prices give it no watts at all is not limited.
    holds = (limit_w > chip.idle_w) | (chip.awake_w == 0)
    yield Rule("a chip needs more power than it draws when idle", holds, explain)


def power_warnings(systems: Sequence[System], constants: Constants) -> Iterator[str]:
    """For a batch of one, with a system for each kind of GPU in the job."""
    chips = [ChipPower(system, constants) for system in systems]
    for chip in chips:
        yield from _chip_warnings(chip)
    cap_w, most_w = systems[0].power_limit_w, max(scalar(chip.full_w) for chip in chips)
    if cap_w is not None and cap_w > most_w and not any(map(_is_guessed, chips)):
        yield f"power_limit_w is above the GPU's {most_w:,.0f} W (gpu.tdp_w), so gains nothing"


def _is_guessed(chip: ChipPower) -> bool:
    gpu = chip.system.gpu
    return chip.is_known and gpu.tdp_w is None and gpu.pj_per_flop is None


def _chip_warnings(chip: ChipPower) -> Iterator[str]:
    system, gpu = chip.system, chip.system.gpu
    rates = "as_16_bit_tflops", "hbm_gbytes_per_s"
    changed = gpu.base and any(getattr(gpu, key) != gpu.stock(key) for key in rates)
    if changed and system.prices is None and system.price_per_gpu_hour is not None:
        yield "the GPU's rates are changed, but not its price_per_gpu_hour; give prices"
    if _is_guessed(chip) and (system.prices is None or not system.prices.watts.covers_chip):
        yield f"{gpu.name} has no tdp_w, so its watts are those of a usual GPU with its rates"
    if chip.starving > 1:
        yield (
            f"{chip.full_w:,.0f} W is under {CHECKED_SHARE:.0%} of what {gpu.name}'s rates call "
            "for; measured speeds there miss by a third, so the range is wider"
        )
