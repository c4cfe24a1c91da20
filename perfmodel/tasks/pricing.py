"""Prices as the scheduler sees them: each found once, and raised where traffic shares a link."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from perfmodel.arrays import Num, maximum, minimum, some, total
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
                host = isinstance(op, Host)
                self._alone[op] = self.cost.host_s(op) if host else self.cost.kernel_s(op)  # type: ignore[arg-type]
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
        """Prices once the domains of a step's `runs` share their links.

        A transfer meets another domain's traffic for the share of the step that this keeps the link
        busy. At equal priority the two take turns; otherwise the lower one does all the waiting.
        """
        wire: dict[str, list[tuple[Transfer, Num]]] = {}
        computing = []
        for op, times in runs:
            if isinstance(op, Collective):
                wire.setdefault(op.domain, []).append((self.transfer(op), times))
            elif not isinstance(op, Host):
                computing.append(self.time_s(op) * times)
        if not any(overlap_in_time(one, other, dp_overlap) for one in wire for other in wire):
            return self
        window_s = maximum(total(computing), 1e-12)
        busy = {
            domain: PerLink(
                minimum(total(each.scale_up_s * times for each, times in sent) / window_s, 1),
                minimum(total(each.scale_out_s * times for each, times in sent) / window_s, 1),
            )
            for domain, sent in wire.items()
        }

        def wait(domain: str, link: int) -> Num:
            own = priorities.get(domain, _EQUAL)[link]
            sends = busy[domain].scale_up + busy[domain].scale_out > 0  # in this row of a batch
            return sends * total(
                busy[other][link] * (1 * (theirs >= own) + 1 * (theirs > own))
                for other in busy
                if overlap_in_time(domain, other, dp_overlap) and some(busy[other][link])
                for theirs in [priorities.get(other, _EQUAL)[link]]
            )

        waits = {domain: PerLink(wait(domain, 0), wait(domain, 1)) for domain in busy}
        return Pricing(self.cost, waits, self._alone, self._transfers)
