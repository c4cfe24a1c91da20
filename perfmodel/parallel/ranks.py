"""Rank groups as slices of one grid, as in Megatron-LM and MindSpeed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from perfmodel.arrays import Array, Num, scalar
from perfmodel.errors import ConfigError, suggest
from perfmodel.operations import Axis, Group
from perfmodel.parallel.checks import check_divides, whole

DEFAULT_ORDER = "tp-cp-ep-dp-pp"
AXES = tuple(DEFAULT_ORDER.split("-"))


def _axis_names(key: str, text: str) -> tuple[str, ...]:
    names = tuple(name.strip() for name in str(text).lower().split("-"))
    for name in names:
        if name not in AXES:
            raise ConfigError(f"{key} = {text!r}: '{name}' is not an axis; {suggest(name, AXES)}")
        if names.count(name) > 1:
            raise ConfigError(f"{key} = {text!r}: names '{name}' twice; name each axis once")
    return names


def parse_order(order: str) -> tuple[str, ...]:
    """The axes of an order such as "tp-cp-ep-dp-pp", as written: the first varies fastest."""
    names = _axis_names("order", order)
    if "ep" in names and "dp" in names and abs(names.index("ep") - names.index("dp")) > 1:
        raise ConfigError(
            f"order = {order!r}: ep is carved out of dp, so it must stand beside it, "
            f"as in '{DEFAULT_ORDER}'"
        )
    return names


def grid_axes(sizes: Mapping[str, Num], order: Sequence[str]) -> dict[str, Axis]:
    """The axes in `sizes`, by rising stride. Those that `order` leaves out come last."""
    axes = {}
    stride: Num = 1
    for name in dict.fromkeys((*order, *sizes)):
        if name in sizes:
            axes[name] = Axis(sizes[name], stride)
            stride = stride * sizes[name]
    return axes


def rank_lists(group: Group) -> list[list[int]]:
    """Every group of one shape, written out in ascending order."""
    lists: list[list[int]] = rank_rows(group).tolist()
    return lists


def rank_rows(group: Group) -> Array:
    """The same as an array, with a row for each group."""
    firsts = np.arange(int(scalar(group.world)))
    offsets = np.zeros(1, dtype=int)
    for axis in group.axes:
        size, stride = int(scalar(axis.size)), int(scalar(axis.stride))
        firsts = firsts[firsts // stride % size == 0]
        offsets = np.add.outer(stride * np.arange(size), offsets).ravel()
    rows: Array = np.add.outer(firsts, np.sort(offsets))
    return rows


@dataclass(frozen=True)
class RankGenerator:
    """A grid of tp x cp x dp x pp ranks, with ep carved out of dp."""

    tp: int
    ep: int
    dp: int
    pp: int
    cp: int
    order: str = DEFAULT_ORDER
    rank_offset: int = 0

    def __post_init__(self) -> None:
        sizes = {name: whole(name, getattr(self, name)) for name in AXES}
        vars(self).update(sizes, rank_offset=whole("rank_offset", self.rank_offset, least=0))
        whole("tp x cp x dp x pp", self.world_size)
        check_divides("ep", self.ep, "dp", self.dp)
        names = parse_order(self.order)
        for name, size in sizes.items():
            if size > 1 and name not in names:
                raise ConfigError(
                    f"order = {self.order!r} leaves out {name} = {size}; only an axis of size 1 "
                    f"may be left out, so add it, as in '{DEFAULT_ORDER}'"
                )

    @classmethod
    def for_experts(
        cls,
        tp: int,
        ep: int,
        dp: int,
        pp: int,
        cp: int,
        etp: int | None = None,
        order: str = DEFAULT_ORDER,
        rank_offset: int = 0,
    ) -> "RankGenerator":
        """Megatron's second grid over the same ranks, etp x ep x edp x pp; etp defaults to tp.

        Ask it with `independent_ep=True`: its "tp" groups are etp's and its "dp" groups edp's.
        """
        dense = cls(tp, 1, dp, pp, cp, order, rank_offset)
        etp, stage = whole("etp", tp if etp is None else etp), dense.world_size // pp
        check_divides("etp", etp, "tp x cp x dp", stage)
        check_divides("ep", whole("ep", ep), "tp x cp x dp / etp", stage // etp)
        experts = cls(etp, ep, stage // etp, pp, 1, order, rank_offset)
        if pp > 1 and experts._axes(True)["pp"] != dense._axes(False)["pp"]:
            raise ConfigError(
                f"order = {order!r} with etp = {etp}, tp = {tp} and cp = {cp} gives expert and "
                "dense layers different pipeline groups; put pp last in the order"
            )
        return experts

    @property
    def world_size(self) -> int:
        return self.tp * self.cp * self.dp * self.pp

    def get_ranks(self, token: str, independent_ep: bool = False) -> list[list[int]]:
        """The groups in which only the axes that `token` names vary, such as "tp" or "dp-cp"."""
        names, axes = _axis_names("token", token), self._axes(independent_ep)
        if "ep" in names and not independent_ep:
            raise ConfigError(f"token = {token!r}: ep is an axis only with independent_ep=True")
        group = Group(tuple(axis for name, axis in axes.items() if name in names), self.world_size)
        return [[rank + self.rank_offset for rank in ranks] for ranks in rank_lists(group)]

    def _axes(self, independent_ep: bool) -> dict[str, Axis]:
        data = {"ep": self.ep, "dp": self.dp // self.ep} if independent_ep else {"dp": self.dp}
        sizes = {"tp": self.tp, "cp": self.cp, **data, "pp": self.pp}
        return grid_axes(sizes, parse_order(self.order))
