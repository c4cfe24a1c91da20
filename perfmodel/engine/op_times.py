"""Operations' times as the scheduler sees them: each is asked of the cost model once."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from functools import cache, reduce
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

from numpy import ndarray

from perfmodel.arrays import Num, checked, maximum, some
from perfmodel.costs.base import CostModel
from perfmodel.costs.collectives import Transfer
from perfmodel.errors import ConfigError
from perfmodel.operations import Collective, Host, Kernel, Offload, Operation

Op = TypeVar("Op", bound=Operation)


class PerLink(NamedTuple):
    scale_up: Num
    scale_out: Num


@dataclass(eq=False)
class _Duplicates:
    """Operations that differ only in name, as a layer's two gathers do, need one time."""

    _first: dict[Operation, Operation] = field(default_factory=dict)
    _by_outline: dict[tuple[Any, ...], Operation] = field(default_factory=dict)

    def first(self, op: Op) -> Op:
        if (first := self._first.get(op)) is None:
            sizes = (read := _sizes(kind := type(op)))(op)  # type: ignore[arg-type]
            if ndarray in map(type, sizes):
                outline = [(v.shape, v.item(-1)) if type(v) is ndarray else v for v in sizes]
                first = self._by_outline.setdefault((kind, *outline), op)
                first = first if first is op or all(map(_equal, sizes, read(first))) else op
            else:
                first = self._by_outline.setdefault((kind, sizes), op)
            self._first[op] = first
        return first  # type: ignore[return-value]


@cache
def _sizes(kind: Any) -> Callable[[Operation], tuple[Any, ...]]:
    return attrgetter(*(x.name for x in fields(kind) if x.name not in ("name", "module", "shape")))


def _equal(a: Any, b: Any) -> bool:
    return a is b or not some(a != b)


@dataclass(eq=False)
class OpTimes:
    cost: CostModel
    waits: Mapping[str, PerLink] = field(default_factory=dict)  # per second of a domain's wire time
    _duplicates: _Duplicates = field(default_factory=_Duplicates)
    _alone: dict[Operation, Num] = field(default_factory=dict)
    _transfers: dict[Collective, Transfer] = field(default_factory=dict)
    stalls: dict[str, Num] = field(default_factory=dict)
    _times: dict[Operation, Num] = field(default_factory=dict, init=False)  # with the waits

    def first(self, op: Op) -> Op:
        """Return the one operation that stands for all of these sizes."""
        return self._duplicates.first(op)

    def transfer(self, op: Collective) -> Transfer:
        if (op := self._duplicates.first(op)) not in self._transfers:
            found = self._transfers[op] = self.cost.transfer(op)
            if not isinstance(found, Transfer):
                raise ConfigError(f"cost model '{self.cost.name}': transfer must return a Transfer")
            checked(found.time_s, "the cost model's transfer")
        return self._transfers[op]

    def time_s(self, op: Operation) -> Num:
        if (time_s := self._alone.get(op)) is not None:
            return time_s
        if not isinstance(op, Collective):
            first = self._duplicates.first(op)
            time_s = self._alone[op] = self._local_s(op) if first is op else self.time_s(first)
            return time_s
        if (op := self._duplicates.first(op)) not in self._times:
            alone = self.transfer(op)
            self._times[op] = alone.time_s
            if not op.alone and (wait := self.waits.get(op.domain)):
                links = (alone.scale_up_s, wait.scale_up), (alone.scale_out_s, wait.scale_out)
                if queued_s := [
                    busy_s * share for busy_s, share in links if some(busy_s) and some(share)
                ]:
                    self._times[op] = alone.time_s + reduce(maximum, queued_s)
        return self._times[op]

    def _local_s(self, op: Kernel | Host | Offload) -> Num:
        if isinstance(op, Offload):
            return checked(self.cost.offload_s(op), "the cost model's offload_s")
        time_s = self.cost.host_s(op) if isinstance(op, Host) else self.cost.kernel_s(op)
        return checked(time_s, "the cost model's kernel_s or host_s")

    def stall(self, domain: str) -> Num:
        if domain not in self.stalls:
            self.stalls[domain] = checked(self.cost.stall(domain), "the cost model's stall")
        return self.stalls[domain]
