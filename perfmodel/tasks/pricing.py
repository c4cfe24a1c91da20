"""Prices as the scheduler sees them: each found once, and raised where traffic shares a link."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from perfmodel.arrays import Num, maximum, scale, some, total
from perfmodel.costs.models import CostModel
from perfmodel.costs.price import Transfer
from perfmodel.operations import Collective, Host, Operation
from perfmodel.parallel.qos import overlap_in_time
from perfmodel.tasks.schedule import Program, domain_of, gathered, operations

Op = TypeVar("Op", bound=Operation)


class PerLink(NamedTuple):
    scale_up: Num
    scale_out: Num


_EQUAL = PerLink(4, 4)  # the priority of traffic that QoS does not name


@dataclass(eq=False)
class Twins:
    """Operations that differ only in name, as a layer's two gathers do, need one price."""

    _first: dict[Operation, Operation] = field(default_factory=dict)
    _by_outline: dict[tuple[Any, ...], Operation] = field(default_factory=dict)

    def first(self, op: Op) -> Op:
        if op not in self._first:
            sizes = _sizes(op)
            outline = [(v.shape, v.item(-1)) if isinstance(v, np.ndarray) else v for v in sizes]
            other = self._by_outline.setdefault((type(op), *outline), op)
            same = other is op or all(map(_equal, sizes, _sizes(other)))
            self._first[op] = other if same else op
        return cast(Op, self._first[op])


def _sizes(op: Operation) -> list[Any]:
    return [getattr(op, name) for name in op.__dataclass_fields__ if name != "name"]


def _equal(a: Any, b: Any) -> bool:
    return a is b or not some(a != b)


@dataclass(eq=False)
class Pricing:
    cost: CostModel
    waits: Mapping[str, PerLink] = field(default_factory=dict)  # per second of a domain's wire time
    _twins: Twins = field(default_factory=Twins)
    _alone: dict[Operation, Num] = field(default_factory=dict)
    _transfers: dict[Collective, Transfer] = field(default_factory=dict)
    _times: dict[Operation, Num] = field(default_factory=dict)

    def transfer(self, op: Collective) -> Transfer:
        if (op := self._twins.first(op)) not in self._transfers:
            self._transfers[op] = self.cost.transfer(op)
        return self._transfers[op]

    def time_s(self, op: Operation) -> Num:
        op = self._twins.first(op)
        if not isinstance(op, Collective):
            if op not in self._alone:
                cost = self.cost
                self._alone[op] = cost.host_s(op) if isinstance(op, Host) else cost.kernel_s(op)
            return self._alone[op]
        if op not in self._times:
            alone = self.transfer(op)
            self._times[op] = alone.time_s
            if wait := self.waits.get(op.domain):
                links = (alone.scale_up_s, wait.scale_up), (alone.scale_out_s, wait.scale_out)
                if queued_s := [busy_s * share for busy_s, share in links if some(busy_s)]:
                    self._times[op] = alone.time_s + reduce(maximum, queued_s)
        return self._times[op]

    def stall(self, op: Collective | Host) -> Num:
        return self.cost.stall(domain_of(op))

    def contended(
        self, step: Program, dp_overlap: bool, priorities: Mapping[str, PerLink]
    ) -> "Pricing":
        """Prices once the domains of a whole `step` share their links."""
        wire: dict[str, list[tuple[Transfer, Num]]] = {}
        computing = []
        for steps, count in gathered(step):
            kernels_s = []
            for op, times in operations(steps):
                if isinstance(op, Collective):
                    wire.setdefault(op.domain, []).append((self.transfer(op), scale(times, count)))
                elif not isinstance(op, Host):
                    kernels_s.append(scale(self.time_s(op), times))
            computing += [scale(total(kernels_s), count)] if kernels_s else []
        if not any(overlap_in_time(one, other, dp_overlap) for one in wire for other in wire):
            return self
        compute_s = maximum(total(computing), 1e-12)
        up, out = (
            _waits(
                {name: _busy_s(sent, key) for name, sent in wire.items()},
                {name: priorities.get(name, _EQUAL)[link] for name in wire},
                compute_s,
                dp_overlap,
            )
            for link, key in enumerate(("scale_up_s", "scale_out_s"))
        )
        waits = {domain: PerLink(up[domain], out[domain]) for domain in wire}
        return Pricing(self.cost, waits, self._twins, self._alone, self._transfers)


def _busy_s(sent: list[tuple[Transfer, Num]], link: str) -> Num:
    counts: dict[Transfer, list[Num]] = {}
    for transfer, times in sent:
        counts.setdefault(transfer, []).append(times)
    busy = ((getattr(transfer, link), times) for transfer, times in counts.items())
    return total(scale(each_s, total(times)) for each_s, times in busy if some(each_s))


def _waits(
    busy_s: Mapping[str, Num], priority: Mapping[str, Num], compute_s: Num, dp_overlap: bool
) -> dict[str, Num]:
    """How long each domain waits on one kind of link, per second that it sends.

    A transfer meets another domain's traffic for the share of the step that this keeps the link
    busy. At equal priority the two take turns; otherwise the lower one does all the waiting.
    """
    step_s = total([compute_s, *busy_s.values()])
    return {
        name: total(
            scale(busy_s[other], 1 * (priority[other] >= own) + 1 * (priority[other] > own))
            for other in busy_s
            if overlap_in_time(name, other, dp_overlap) and some(busy_s[other])
        )
        / step_s
        for name, own in priority.items()
    }
