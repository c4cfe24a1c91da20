"""QoS: the priorities of a job's domains, and the search for the best ones."""

from collections.abc import Callable, Mapping
from itertools import product

import numpy as np

from perfmodel.arrays import Num, scalar
from perfmodel.engine.op_times import PerLink
from perfmodel.parallel.qos import DOMAINS, Qos

# The process group that carries each domain's traffic, and those it takes its priority from.
_GROUPS = {
    **{name: (name,) for name in DOMAINS},
    "dp": ("dp-cp", "dp"),
    "etp": ("ep-tp", "tp"),
    "emb": ("embd",),
}
_LEVELS = (2, 4, 6), (3, 4, 5)  # low, middle and high, on scale-up and scale-out links


def priorities(qos: Qos) -> dict[str, PerLink]:
    def value(given: Mapping[str, int], names: tuple[str, ...]) -> int:
        return next((given[name] for name in names if name in given), 4)

    return {key: PerLink(value(qos.sdma, x), value(qos.roce, x)) for key, x in _GROUPS.items()}


def best_qos(time_s: Callable[[Mapping[str, PerLink]], Num], active: list[str], auto: Qos) -> Qos:
    """From the better of two starts, try every assignment on each kind of link in turn."""
    best = min((Qos({}, {}), auto), key=lambda qos: scalar(time_s(priorities(qos))))
    for link in (1, 0, 1) if len(active) > 1 else ():
        tried, each = np.array(list(product(_LEVELS[link], repeat=len(active)))), priorities(best)
        for name, values in zip(active, tried.T, strict=True):
            each[name] = each[name]._replace(**{PerLink._fields[link]: values})
        times = np.broadcast_to(time_s(each | {"etp": each["tp"]}), len(tried))
        if times.min() < scalar(time_s(priorities(best))) * (1 - 1e-9):
            chosen = dict(zip(active, tried[times.argmin()].tolist(), strict=True))
            chosen |= {"dp-cp": chosen["dp"]} if "dp" in chosen else {}
            best = Qos(chosen, best.roce) if link == 0 else Qos(best.sdma, chosen)
    return best
