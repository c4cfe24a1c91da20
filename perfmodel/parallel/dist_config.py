"""LMDeploy's DistConfig: a tensor-parallel degree for each type of layer."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from perfmodel.arrays import Num, floor, maximum, where
from perfmodel.errors import ConfigError, suggest
from perfmodel.parallel.checks import check_divides, index, whole


class TPMode(Enum):
    """How a layer's tensor-parallel group relates to attention's."""

    DEFAULT = auto()  # the same group, or none: one all-reduce at most
    DP_TP = auto()  # it spans several attention replicas: gather their tokens, scatter the results


class Degrees(NamedTuple):
    world_size: Num
    attn_tp: Num
    mlp_tp: Num
    moe_tp: Num


class Divisibility(NamedTuple):
    """`divisor` must divide `value`."""

    divisor_name: str
    divisor: Num
    value_name: str
    value: Num


def resolve(
    dp: Num,
    ep: Num,
    tp: Num,
    attn_tp: Num | None = None,
    mlp_tp: Num | None = None,
    moe_tp: Num | None = None,
) -> Degrees:
    """Fill in the degrees that are None. It checks nothing: see `rules`."""

    def given_or(given: Num | None, default: Num) -> Num:
        return default if given is None else where(dp == 1, default, given)

    mlp = given_or(mlp_tp, tp)
    moe = given_or(moe_tp, where(ep > 1, 1, mlp))
    world = where(ep > 1, ep, maximum(mlp, moe))
    return Degrees(world, given_or(attn_tp, maximum(floor(world / dp), 1)), mlp, moe)


def rules(dp: Num, degrees: Degrees) -> tuple[Divisibility, ...]:
    """What resolved degrees must obey. The world is a multiple of ep by construction."""
    world, attn, mlp, moe = degrees
    return (
        Divisibility("dp", dp, "world_size", world),
        Divisibility("mlp_tp", mlp, "world_size", world),
        Divisibility("moe_tp", moe, "world_size", world),
        Divisibility("attn_tp", attn, "world_size", world),
        Divisibility("attn_tp", where(mlp > 1, attn, 1), "mlp_tp", mlp),
        Divisibility("attn_tp", where(moe > 1, attn, 1), "moe_tp", moe),
    )


@dataclass(frozen=True, init=False)
class DistConfig:
    """The degrees of one serving replica, resolved and checked. `tp` reads back as `attn_tp`."""

    dp: int
    ep: int
    dp_rank: int
    tp: int
    attn_tp: int
    mlp_tp: int
    moe_tp: int
    enable_microbatch: bool
    enable_eplb: bool
    world_size: int
    warnings: tuple[str, ...] = field(compare=False)  # about degrees that were discarded

    def __init__(
        self,
        dp: int = 1,
        ep: int = 1,
        dp_rank: int = 0,
        tp: int = 1,
        attn_tp: int | None = None,
        mlp_tp: int | None = None,
        moe_tp: int | None = None,
        enable_microbatch: bool = False,
        enable_eplb: bool = False,
    ) -> None:
        dp, ep, tp = whole("dp", dp), whole("ep", ep), whole("tp", tp)
        dp_rank = index("dp_rank", dp_rank, "dp", dp)
        per_layer = {"attn_tp": attn_tp, "mlp_tp": mlp_tp, "moe_tp": moe_tp}
        given = {key: whole(key, value) for key, value in per_layer.items() if value is not None}
        degrees = resolve(dp, ep, tp, **given)
        try:
            for rule in rules(dp, degrees):
                check_divides(
                    rule.divisor_name, int(rule.divisor), rule.value_name, int(rule.value)
                )
        except ConfigError as error:
            raise ConfigError(
                f"{error} (with dp = {dp}, ep = {ep} and tp = {tp}; world_size is ep if that "
                "exceeds 1, or else the larger of mlp_tp and moe_tp, which follow tp)"
            ) from None
        discarded = tuple(
            f"{key} = {value} is discarded: a degree for one type of layer needs dp above 1"
            for key, value in given.items()
            if dp == 1
        )
        vars(self).update(
            {key: int(value) for key, value in degrees._asdict().items()},
            dp=dp,
            ep=ep,
            dp_rank=dp_rank,
            tp=int(degrees.attn_tp),
            enable_microbatch=enable_microbatch,
            enable_eplb=enable_eplb,
            warnings=discarded,
        )

    @property
    def mlp_tp_mode(self) -> TPMode:
        return self._mode(self.mlp_tp)

    @property
    def moe_tp_mode(self) -> TPMode:
        return self._mode(self.moe_tp)

    def get_tp_by_layer(self, layer_type: str | None) -> tuple[int, TPMode]:
        """The degree and mode of "attn", "mlp" or "moe" layers; None is an uncut layer."""
        degrees = {"attn": self.attn_tp, "mlp": self.mlp_tp, "moe": self.moe_tp}
        if layer_type is not None and layer_type not in degrees:
            raise ConfigError(
                f"layer type {layer_type!r} is unknown; {suggest(layer_type, degrees)}"
            )
        degree = 1 if layer_type is None else degrees[layer_type]
        return degree, self._mode(degree)

    def _mode(self, degree: int) -> TPMode:
        return TPMode.DEFAULT if degree in (1, self.attn_tp) else TPMode.DP_TP
