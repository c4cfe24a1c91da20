"""Systems of one structure as one system, with arrays at the rates in which they differ.

The words that pick a GPU's constants are placeholders in a stack, so the cost model builds its keys
as for one GPU, and `StackedConstants` spells them out for each.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from operator import attrgetter
from typing import Any, TypeVar

import numpy as np

from perfmodel.arrays import Array, Num, where
from perfmodel.config import Config, within_limits
from perfmodel.constants import Constants
from perfmodel.systems.accelerators import FOLLOWERS, PEAKS, Accelerator
from perfmodel.systems.cluster import System

T = TypeVar("T", bound=Hashable)
_WORDS = ("base", "architecture", "family", "best_flash")
_WORDS_OF = attrgetter(*_WORDS)
_PEAKS = {key for keys in PEAKS.values() for key in keys}
_LABELS = ("name", "note", "source", "hbm_gib_from", "device_name")
_RENT = "price_per_gpu_hour"  # NaN in the rows that have none, and so are their dollars
_SCALE_UP = ("scaleup_kind", "scaleup_domain")


class UnlikeGpusError(Exception):
    """The GPUs of a stack would run different operations, by their answers to a question."""

    def __init__(self, question: Callable[[Accelerator], Hashable]) -> None:
        self.question = question


class _StackedGpu(Accelerator):
    """Several GPUs as one. A peak that some of them lack is NaN in their rows."""

    members: Any = ()
    place: Any = 0  # of each row's GPU, among them
    uneven_peaks: Any = ()

    def _same(self, question: Callable[[Accelerator], T]) -> T:
        first, *others = set(map(question, self.members))
        if others:
            raise UnlikeGpusError(question)
        return first

    def each(self, figure: Callable[[Accelerator], float]) -> Num:
        return _by_row([figure(gpu) for gpu in self.members], self.place)

    @property
    def family(self) -> str:
        return "<family>" if len(self.members) > 1 else super().family

    @property
    def best_flash(self) -> str:
        return "<best_flash>" if len(self.members) > 1 else super().best_flash

    @property
    def runs_ports(self) -> bool:
        return self._same(lambda gpu: gpu.runs_ports)

    def runs_deepep(self, needed: bool) -> bool:
        return needed and self._same(lambda gpu: gpu.runs_deepep(needed))

    def supports(self, dtype: str) -> bool:
        self._share_peaks(dtype)
        return super().supports(dtype)

    def peak_flops(self, dtype: str) -> Num:
        self._share_peaks(dtype)
        return super().peak_flops(dtype)

    def _share_peaks(self, dtype: str) -> None:
        for key in PEAKS.get(dtype, ()):
            if key in self.uneven_peaks:
                raise UnlikeGpusError(lambda gpu: getattr(gpu, key) is None)  # noqa: B023


@dataclass(frozen=True, eq=False)
class StackedConstants(Constants):
    """Constants for a stack: one that is keyed by the GPU is an array, with each row's value."""

    words: Sequence[tuple[str | None, ...]]  # each distinct setting of the placeholders
    place: Array  # of each row's, among them
    _spelled: dict[str, list[str]] = field(default_factory=dict, init=False)

    def _look_up(self, name: str, *keys: str) -> Num:
        if "<" not in name and not any("<" in key for key in keys):
            return super()._look_up(name, *keys)
        if keys and (shared := self.values.get(f"{name}.{keys[0]}")) is not None:
            return shared
        values = [
            self._first(*words) for words in zip(*map(self._spell, (name, *keys)), strict=True)
        ]
        # A GPU without a value has no use for it, so another's may stand in its masked rows.
        spare = next(value for value in values if value is not None)
        return _by_row([spare if value is None else value for value in values], self.place)

    def _first(self, name: str, *keys: str) -> Num | None:
        try:
            return super()._look_up(name, *keys)
        except KeyError:
            return None

    def _spell(self, key: str) -> list[str]:
        if key not in self._spelled:
            spelled = [key] * len(self.words)
            for index, mark in enumerate(f"<{word}>" for word in _WORDS):
                if mark in key:
                    pairs = zip(spelled, self.words, strict=True)
                    spelled = [text.replace(mark, words[index] or "") for text, words in pairs]
            self._spelled[key] = spelled
        return self._spelled[key]


def _by_row(values: Sequence[Num], place: Array) -> Num:
    if not any(isinstance(value, np.ndarray) for value in values):
        return values[0] if len(set(values)) == 1 else np.array(values, float)[place]
    chosen = values[0]
    for index, value in enumerate(values):
        chosen = chosen if value is values[0] else where(place == index, value, chosen)
    return chosen


@cache
def _rates(schema: type[Config]) -> list[str]:
    """Return a config's keys that may be arrays."""
    keys = (key for key in schema.model_fields if key != "gpus_per_node")
    return [key for key in keys if within_limits(schema, key, np.ones(1)) is not None]


def outline(system: System) -> tuple[Hashable, list[float]]:
    """Return a system's structure and its rates."""
    gpu, fabric = system.gpu, system.fabric
    rates = {key: getattr(gpu, key) for key in _rates(Accelerator)}
    of_system = {key: getattr(system, key) for key in _rates(System)}
    # Prices follow the largest peak that a chip has; otherwise a peak matters only once it is used.
    absent = [key for key, x in rates.items() if x is None and (system.prices or key not in _PEAKS)]
    absent += [f"system.{key}" for key, x in of_system.items() if x is None and key != _RENT]
    # Behind switches, or in a mesh, the fabric holds all that the kind of scale-up decides.
    direct = fabric.torus or gpu.scaleup_kind == "pcie"
    apart = {*rates, *_LABELS, *_WORDS, *(() if direct else _SCALE_UP)}
    shape: tuple[Any, ...] = (
        *(value for key, value in gpu if key not in apart),
        *(value for key, value in system if key not in (*of_system, *_LABELS, "gpu")),
        *absent,
        fabric._replace(num_devices=0),
        "num_devices" in System.fixed_keys({"network": system.network.given()})
        and system.num_devices,
        direct and "scaleup_domain" in gpu.model_fields_set,
        bool(system.network.model_fields_set),
        gpu.has_stock_power,
        FOLLOWERS & gpu.model_fields_set,
    )
    return shape, [math.nan if x is None else x for x in (*rates.values(), *of_system.values())]


def identity(system: System) -> Hashable:
    """Return what may differ between a stack's members, besides their rates."""
    return system.name, *(getattr(system.gpu, key) for key in (*_LABELS, *_WORDS, *_SCALE_UP))


def stacked(
    members: Sequence[System], place: Array, rates: Iterator[Num], constants: Constants
) -> tuple[System, Constants]:
    """Return the system whose rows have these `rates`, in the order that `outline` gives them,
    and the GPU of the member at each `place`."""
    gpus, first = [system.gpu for system in members], members[0]
    lacking = {key: sum(getattr(x, key) is None for x in gpus) for key in _rates(Accelerator)}
    pairs = zip(lacking.items(), rates, strict=False)
    keys: dict[str, Any] = {key: x for (key, count), x in pairs if count < len(gpus)}
    keys["uneven_peaks"] = {key for key, count in lacking.items() if 0 < count < len(gpus)}
    kinds = {_WORDS_OF(gpu): gpu for gpu in gpus}
    numbers = {words: index for index, words in enumerate(kinds)}
    place = np.array([numbers[_WORDS_OF(gpu)] for gpu in gpus])[place]
    keys |= {"members": list(kinds.values()), "place": place}
    if len(kinds) > 1:
        keys |= {"base": "<base>", "architecture": "<architecture>"}
    gpu = _StackedGpu.model_construct(first.gpu.model_fields_set, **dict(first.gpu) | keys)
    of_system = zip(_rates(System), rates, strict=True)
    given = {key for key in _rates(System) if getattr(first, key) is not None}
    given |= {_RENT for system in members if system.price_per_gpu_hour is not None}
    update = {key: x for key, x in of_system if key in given} | {"gpu": gpu}
    by_row = StackedConstants(constants.values, list(kinds), place, traced=constants.traced)
    return first.model_copy(update=update), by_row
