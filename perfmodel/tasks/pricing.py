"""Prices as the scheduler sees them: each found once, and raised where traffic shares a link."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from perfmodel.arrays import Num, maximum, some, total
from perfmodel.costs.models import CostModel
from perfmodel.costs.price import Transfer
from perfmodel.operations import Collective, Host, Operation
from perfmodel.parallel.qos import overlap_in_time
from perfmodel.tasks.schedule import Run, domain_of


class PerLink(NamedTuple):
    scale_up: Num
    scale_out: Num


_EQUAL = PerLink(4, 4)  # the priority of traffic that QoS does not name


@dataclass(eq=False)
class Pricing:
    cost: CostModel
    waits: Mapping[str, PerLink] = field(default_factory=dict)  # per second of a domain's wire time
    _alone: dict[Operation, Num] = field(default_factory=dict)
    _transfers: dict[Collective, Transfer] = field(default_factory=dict)
    _times: dict[Operation, Num] = field(default_factory=dict)

    def transfer(self, op: Collective) -> Transfer:
        if op not in self._transfers:
            self._transfers[op] = self.cost.transfer(op)
        return self._transfers[op]

    def time_s(self, op: Operation) -> Num:
        if not isinstance(op, Collective):
            if op not in self._alone:
                cost = self.cost
                self._alone[op] = cost.host_s(op) if isinstance(op, Host) else cost.kernel_s(op)
            return self._alone[op]
        if op not in self._times:
            alone = self.transfer(op)
            self._times[op] = alone.time_s
            if wait := self.waits.get(op.domain):
                queued_s = maximum(
                    alone.scale_up_s * wait.scale_up, alone.scale_out_s * wait.scale_out
                )
                self._times[op] = alone.time_s + queued_s
        return self._times[op]

    def stall(self, op: Collective | Host) -> Num:
        return self.cost.stall(domain_of(op))

    def contended(
        self, runs: Iterable[Run], dp_overlap: bool, priorities: Mapping[str, PerLink]
    ) -> "Pricing":
        """Prices once the domains of a step's `runs` share their links."""
        wire: dict[str, list[tuple[Transfer, Num]]] = {}
        computing = []
        for op, times in runs:
            if isinstance(op, Collective):
                wire.setdefault(op.domain, []).append((self.transfer(op), times))
            elif not isinstance(op, Host):
                computing.append(self.time_s(op) * times)
        if not any(overlap_in_time(one, other, dp_overlap) for one in wire for other in wire):
            return self
        compute_s = maximum(total(computing), 1e-12)
        up, out = (
            _waits(
                {name: total(getattr(t, key) * n for t, n in sent) for name, sent in wire.items()},
                {name: priorities.get(name, _EQUAL)[link] for name in wire},
                compute_s,
                dp_overlap,
            )
            for link, key in enumerate(("scale_up_s", "scale_out_s"))
        )
        waits = {domain: PerLink(up[domain], out[domain]) for domain in wire}
        return Pricing(self.cost, waits, self._alone, self._transfers)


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
            busy_s[other] * (1 * (priority[other] >= own) + 1 * (priority[other] > own))
            for other in busy_s
            if overlap_in_time(name, other, dp_overlap) and some(busy_s[other])
        )
        * ((busy_s[name] > 0) / step_s)  # as alone, so in a batch: a silent domain meets nothing
        for name, own in priority.items()
    }
