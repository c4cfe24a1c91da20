"""What some runs can tell of why they differ from the prediction."""

from collections.abc import Iterator, Sequence
from itertools import combinations, product

import numpy as np

from perfmodel.arrays import Array, scalar
from perfmodel.constants import Constants, priors
from perfmodel.validation import scoring
from perfmodel.validation.runs import Runs
from perfmodel.validation.site import SCATTER

SITE = {"site_compute": "the kernels", "site_network": "the network", "site_host": "the host"}
_WAYS_OUT = {"site_network": "a run on one node", "site_host": "a run with larger micro-batches"}
_TOLD_BY = {name.removeprefix("site_"): name for name in SITE} | {"hardware": "site_compute"}
_FACTOR = 2.0  # large, so that traffic and launches that are now hidden show
_LEAST_GAP = _LEAST_RESPONSE = 0.03  # logarithms of a time
_WITHIN_A_SITE = 0.3  # of the variance: what separates a site's own jobs, and no run removes
_ALIKE = 0.97  # the cosine between two causes' effects on the runs


def confusions(tables: Sequence[Runs], constants: Constants) -> Iterator[str]:
    """A warning for each pair of causes that move all the runs alike."""
    if not (tables := _with_sites(tables)):
        return
    gaps, effects, _ = _responses(tables, constants)
    if not gaps.size or np.abs(gaps).mean() < _LEAST_GAP:
        return
    units = {
        x: each / np.linalg.norm(each)
        for x, each in effects.items()
        if each.max() > _LEAST_RESPONSE
    }
    for one, other in combinations(units, 2):
        if units[one] @ units[other] > _ALIKE:
            yield (
                f"these runs cannot separate {SITE[one]} from {SITE[other]}, so the fit blames "
                f"both, and jobs unlike them may move wrongly; add {_WAYS_OUT[other]}"
            )


def narrowed(tables: Sequence[Runs], fitted: Constants) -> dict[str, float]:
    """The doubts that are left on each GPU architecture of the runs: a cause's falls as far as they
    lean on it, and that of thinly measured hardware with the kernels'."""
    if not _with_sites(tables):
        return {}
    gaps, effects, gpus = _responses(tables, fitted)
    workload, found = tables[0].kind.constants[0], {}
    noise = np.hypot(SCATTER, gaps)  # a run that still misses has told less
    for (term, cause), gpu in product(_TOLD_BY.items(), np.unique(gpus)):
        signal = priors()[f"{workload}.{cause}"].sigma * effects[cause] / np.log(_FACTOR)
        told = np.sum((signal / noise)[gpus == gpu] ** 2)
        left, key = _WITHIN_A_SITE + (1 - _WITHIN_A_SITE) / (1 + told), f"{workload}-{term}-{gpu}"
        found[f"doubt_left.{key}"] = min(scalar(fitted("doubt_left", key)), float(left))
    return found


def _with_sites(tables: Sequence[Runs]) -> list[Runs]:
    """RL's runs move a constant for each phase, in place of a site's three."""
    return [runs for runs in tables if f"{runs.kind.constants[0]}.site_host" in priors()]


def _responses(
    tables: Sequence[Runs], constants: Constants
) -> tuple[Array, dict[str, Array], Array]:
    """The runs' log errors, how far each cause moves them, and their GPUs' architectures."""
    factors = 1 + (_FACTOR - 1) * np.eye(len(SITE) + 1)[:, 1:]
    own = (
        (name, at) for at, end in enumerate(SITE) for name in constants.values if name.endswith(end)
    )
    batch = constants.updated({name: constants(name) * factors[:, [at]] for name, at in own})
    gaps = np.hstack([_log_gaps(runs, batch) for runs in tables])
    cases = [case for runs in tables for case in runs.cases]
    gpus = np.array([case.system.gpu.architecture if case else "" for case in cases])
    gaps, gpus = gaps[:, np.isfinite(gaps[0])], gpus[np.isfinite(gaps[0])]
    return gaps[0], dict(zip(SITE, np.abs(gaps[1:] - gaps[0]), strict=True)), gpus


def _log_gaps(runs: Runs, constants: Constants) -> np.ndarray:
    measured = scoring.metric(runs, scoring.measurements(runs))
    gaps = np.log(scoring.metric(runs, runs.predict(constants, scoring.scored(runs))) / measured)
    return np.where(scoring.scored(runs), gaps, np.nan)
