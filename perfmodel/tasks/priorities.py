"""QoS: give a job's domains their priorities, and see what that does to the step."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from perfmodel.arrays import scalar
from perfmodel.parallel.qos import ParallelCommDomain, Qos
from perfmodel.parallel.ranks import rank_lists
from perfmodel.tasks.breakdown import Domain, domain_groups, tally
from perfmodel.tasks.estimate import Estimate
from perfmodel.tasks.pricing import PerLink

DOMAINS = ("tp", "dp", "pp", "ep", "cp")
# The process group that carries each domain's traffic, and those it takes its priority from.
_GROUPS = {
    **{name: (name,) for name in DOMAINS},
    "dp": ("dp-cp", "dp"),
    "etp": ("ep-tp", "tp"),
    "emb": ("embd",),
}
_LEVELS = (2, 4, 6), (3, 4, 5)  # low, middle and high, on scale-up and scale-out links


@dataclass(frozen=True)
class Prioritised:
    qos: Qos
    step_time_change_s: float  # against no QoS


def with_qos(estimate: Estimate, qos: Qos) -> Estimate:
    def value(given: Mapping[str, int], names: tuple[str, ...]) -> int:
        return next((given[name] for name in names if name in given), 4)

    priorities = {
        domain: PerLink(value(qos.sdma, names), value(qos.roce, names))
        for domain, names in _GROUPS.items()
    }
    return replace(estimate, priorities=priorities)


def comm_domains(estimate: Estimate, domains: Mapping[str, Domain]) -> list[ParallelCommDomain]:
    """Each domain with its rank groups, for a batch of one."""
    groups, world = domain_groups(estimate.job), int(scalar(estimate.job.layout.world))
    found = []
    for name in DOMAINS:
        ranks = rank_lists(replace(groups[name], world=world))
        each = domains.get(name)
        sent = each.bytes if each else 0.0
        unhidden = sent * min(each.exposed_s / each.time_s, 1) if each and each.time_s else 0.0
        found.append(ParallelCommDomain(name, ranks, len(ranks[0]), sent, unhidden))
    return found


def choose_qos(plain: Estimate, mode: str) -> Qos:
    """The priorities that a task's `qos` asks for. `auto` and `best` need a batch of one."""
    if mode not in ("auto", "best"):
        return Qos.manual(mode)
    job = plain.job
    domains = comm_domains(plain, tally(plain).domains)
    auto = Qos.auto(domains, job.task.dp_overlap, int(job.system.node_size))
    return auto if mode == "auto" else _best(plain, auto)


def _best(plain: Estimate, auto: Qos) -> Qos:
    """From the better of two starts, try every assignment on each kind of link in turn."""
    active = [name for name in DOMAINS if name in plain.domains]
    best = min((Qos({}, {}), auto), key=lambda qos: scalar(with_qos(plain, qos).step_time_s))
    if len(active) < 2:
        return best
    for link in (1, 0, 1):
        tried = np.array(list(product(_LEVELS[link], repeat=len(active))))
        current = with_qos(plain, best)
        priorities = dict(current.priorities)
        for name, values in zip(active, tried.T, strict=True):
            priorities[name] = priorities[name]._replace(**{PerLink._fields[link]: values})
        priorities["etp"] = priorities["tp"]
        times = np.broadcast_to(replace(plain, priorities=priorities).step_time_s, len(tried))
        if times.min() < scalar(current.step_time_s) * (1 - 1e-9):
            chosen = dict(zip(active, tried[times.argmin()].tolist(), strict=True))
            chosen |= {"dp-cp": chosen["dp"]} if "dp" in chosen else {}
            best = Qos(chosen, best.roce) if link == 0 else Qos(best.sdma, chosen)
    return best
