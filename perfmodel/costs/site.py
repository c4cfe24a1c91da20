"""A site's offsets, each of which acts on a job as far as it is like the runs that showed it.

An offset is a product: one factor for the whole site, and one for each of the job's traits that the
cause may depend on. A fit spreads what it finds evenly over the factors of its runs, so a job that
shares half of them gets the root of the offset, and one that shares all gets it whole.
"""

from collections.abc import Mapping

from perfmodel.arrays import Num, clip, log2, scale, some
from perfmodel.constants import Constants, priors

FACTOR = "site_factor"
# For each cause, the traits on which the errors of one source's runs were seen to depend.
TRAITS = {
    "compute": ("gpu", "framework", "layers", "precision"),
    "network": ("framework", "nodes"),
    "host": ("framework",),
    "scale_up": ("gpu",),
}
# The factor for each count sets in over the three doublings below it, and then stays. So a fabric
# that is slow on few nodes is as slow on many, but one that is slow on many need not be on few.
_NODES, _DOUBLINGS = (16, 128, 1024), 3


def offset(
    constants: Constants, workload: str, cause: str, traits: Mapping[str, str], nodes: Num
) -> Num:
    """Return the time of one cause at this site over the usual, for a job with some traits."""
    value = constants(f"{workload}.site_{cause}")
    for trait in TRAITS[cause]:
        stem = f"{workload}-{cause}-{trait}"
        if trait != "nodes":
            value = scale(value, constants(FACTOR, f"{stem}-{traits[trait]}"))
            continue
        for count in _NODES:
            if some((factor := constants(FACTOR, f"{stem}-{count}")) != 1):
                value = value * factor ** clip(1 + log2(nodes / count) / _DOUBLINGS, 0.0, 1.0)
    return value


def offset_of(name: str) -> str:
    """Return the name of the offset that a factor is part of; any other name as it is."""
    if not name.startswith(f"{FACTOR}."):
        return name
    workload, cause, _ = name.removeprefix(f"{FACTOR}.").split("-", 2)
    return f"{workload}.site_{cause}"


def cause_of(name: str) -> str | None:
    """Return the cause of an offset or of one of its factors; None for any other constant."""
    cause = offset_of(name).partition(".site_")[2]
    return cause if cause in TRAITS else None


def factor_sigma(name: str) -> float:
    """Return the spread of one factor's logarithm: each has an equal part of the variance."""
    return float(priors()[offset_of(name)].sigma / (1 + len(TRAITS[cause_of(name) or ""])) ** 0.5)
