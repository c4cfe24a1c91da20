"""How sure a comparison is. Two designs share most of their error, which cancels in their ratio.

Each design is priced, in one batch, under the same seeded draws of the fitted constants and of a
site's offsets. Added to that is an error of each job's own, for all that the model leaves out. It
grows with the number of keys in which the two differ, up to a share of their own ranges.
"""

import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from perfmodel.arrays import Array, Num, scalar
from perfmodel.constants import Constants, priors, shipped
from perfmodel.costs.site import FACTOR, cause_of, factor_sigma, offset_of
from perfmodel.errors import ConfigError, suggest
from perfmodel.results import ranges
from perfmodel.results.evaluation import Evaluation
from perfmodel.results.result import Result

SURE = 0.8  # a chance of less is too close to call
DRAWS = 128
_TAILS = 4  # Student's degrees of freedom: the errors of measured runs have heavy tails
_CURVES = ("kernels", "mixers", "collectives")  # benchmarks leave little doubt of these
# The rest are from the pairs of measured runs within one source; see benchmarks/doubt.py.
_OWN_SHARE = 0.25  # the scale of two unlike jobs' own errors, over the width of their 80% range
_LIKENESS = 0.75  # the share of their own errors' variance that still cancels for each changed key
_REPEAT = 0.016  # the scale of the difference between two runs of one job
_OWN_DRAWS = 64
_THIN = 0.15  # a GPU with four sources or fewer

# Each figure that can be compared, and the one whose range and response stand for its own.
HIGHER = {
    **{x: x for x in ("samples_per_s", "tokens_per_s", "output_tokens_per_s")},
    "mfu": "samples_per_s",
    "tokens_per_s_per_gpu": "output_tokens_per_s",
    "max_request_rate": "samples_per_s",
}
LOWER = {
    **{x: x for x in ("step_time_s", "ttft_ms", "tpot_ms", "e2e_s", "peak_memory_bytes")},
    **{f"{x}_{share}_ms": f"{x}_ms" for x in ("ttft", "tpot") for share in ("p50", "p99")},
    **dict.fromkeys(("itl_p50_ms", "itl_p99_ms"), "tpot_ms"),
    **dict.fromkeys(("days", "gpu_hours", "dollars", "dollars_per_step"), "step_time_s"),
    **dict.fromkeys(("energy_per_step_j", "energy_kwh"), "step_time_s"),
    **dict.fromkeys(("carbon_per_step_g", "carbon_kg"), "step_time_s"),
    "carbon_per_token_g": "output_tokens_per_s",
    **dict.fromkeys(("dollars_per_million_tokens", "energy_per_token_j"), "output_tokens_per_s"),
}
FIGURES = HIGHER | LOWER
_PRICED: WeakKeyDictionary[Evaluation[Any], dict[str, Num]] = WeakKeyDictionary()


class Doubted(NamedTuple):
    """One design's figure, under each draw."""

    logs: Array
    width: float  # the logarithm of its 80% range's high end over the low
    keys: Mapping[str, Any]  # that say which job it is
    step_time_s: float


class Against(NamedTuple):
    """One design's figure over another's, the 80% range of that, and its chance to be better."""

    ratio: float
    low: float
    high: float
    chance_better: float


def chance_better(a: Result, b: Result, by: str = "step_time_s") -> float:
    """Return the chance that `a` really has the better `by`, if both are run at one site.

    Less is better for a time, a cost or memory, and more for a rate.
    """
    return against(a, b, by).chance_better


def ratio_range(a: Result, b: Result, by: str = "step_time_s") -> tuple[float, float]:
    """Return the 80% range of `a`'s figure over `b`'s, if both are run at one site."""
    return against(a, b, by)[1:3]


def against(a: Result, b: Result, by: str) -> Against:
    logs = log_ratios(doubted(a, by), doubted(b, by))
    low, high = np.exp(np.quantile(logs, [0.1, 0.9])).tolist()
    return Against(getattr(a, by) / getattr(b, by), low, high, chance(logs, by))


def chance(logs: Array, by: str) -> float:
    """Return the share of some logarithms of ratios that are on the better side. A tie is half."""
    return float(1 + np.sign(logs).mean() * (1 if by in HIGHER else -1)) / 2


def log_ratios(a: Doubted, b: Doubted) -> Array:
    """Return the logarithms of equally likely ratios of `a`'s figure over `b`'s."""
    changed = sum(a.keys.get(key) != b.keys.get(key) for key in a.keys.keys() | b.keys.keys())
    if math.isclose(a.step_time_s, b.step_time_s):  # what differs costs no time, as with a price
        changed = 0
    own = _OWN_SHARE**2 * (a.width**2 + b.width**2) / 2 * (1 - _LIKENESS**changed)
    return np.asarray((a.logs - b.logs)[:, None] + math.sqrt(own + _REPEAT**2) * _own_errors())


def can_compare(figures: Mapping[str, Any], by: str) -> bool:
    return by in FIGURES and all((figures.get(x) or 0) > 0 for x in (by, f"{FIGURES[by]}_high"))


def doubted(result: Result, by: str) -> Doubted:
    if not isinstance(result, Result):
        raise ConfigError(f"a {type(result).__name__} cannot be compared; give simulate's results")
    if not isinstance(by, str) or by not in FIGURES:
        raise ConfigError(f"by = {by!r}: {suggest(str(by), FIGURES)}")
    if not can_compare(figures := vars(result), by):
        why = f"no {by}" if result.fits else f"no {by}, since it does not fit"
        if getattr(result, by, None):
            why = f"no range for {by} under the {result.cost_model} cost model"
        raise ConfigError(f"{result.model} on {result.system} has {why}")
    return with_draws(figures, by, responses(result.details, by)[:, 0], job_keys(result.details))


def with_draws(
    figures: Mapping[str, float], by: str, response: Array, keys: Mapping[str, Any]
) -> Doubted:
    width = math.log(figures[f"{FIGURES[by]}_high"] / figures[f"{FIGURES[by]}_low"])
    return Doubted(math.log(figures[by]) + response, width, keys, figures["step_time_s"])


def job_keys(job: Evaluation[Any]) -> dict[str, Any]:
    """Return what tells one job from another. The draws cover a change of fabric or of rates,
    and so one between two well measured GPUs of an architecture."""
    gpu, model = job.system.gpu, job.model
    sizes = {"model": (model.type, model.params), "num_devices": job.system.num_devices}
    card = gpu.base if ranges.thinness(gpu) > _THIN else None
    tasks = {name: x if isinstance(x, dict) else {"": x} for name, x in job.task}  # RL's has two
    keys = {f"{name}.{key}": x for name, task in tasks.items() for key, x in task.items()}
    return {**keys, **sizes, "gpu": (gpu.architecture, card)}


def responses(job: Evaluation[Any], by: str) -> Array:
    """Return how far each draw moves a figure's logarithm, as (draws, rows of a batch)."""
    with np.errstate(all="ignore"):
        if (columns := _PRICED.get(job)) is None:
            columns = _PRICED[job] = job.columns_under(_drawn(job))
        logs = np.log(columns.get(by, columns[FIGURES[by]])) + np.zeros((1 + DRAWS, 1))
        return np.asarray(np.nan_to_num(logs[1:] - logs[0], posinf=0, neginf=0))


@dataclass(frozen=True, eq=False)
class _Drawn(Constants):
    """Constants with an axis of draws, after their own value. A site's factors are too many to
    list, so each is drawn when a job asks for it."""

    spreads: Mapping[str, float]  # of each offset, over that at a site of which nothing is known

    def _look_up(self, name: str, *keys: str) -> Num:
        value = super()._look_up(name, *keys)
        if name != FACTOR:
            return value
        factor = f"{name}.{keys[0]}"
        sigma = factor_sigma(factor) * self.spreads[offset_of(factor)]
        return _moved(scalar(value), sigma, factor, name)


def _drawn(job: Evaluation[Any]) -> Constants:
    constants, values, spreads = job.constants, dict(job.constants.values), {}
    for name, prior in priors().items():
        if not (sigma := prior.sigma) or prior.set in _CURVES:
            continue
        if cause := cause_of(name):
            spreads[name] = _spread_left(job, name.partition(".")[0], cause)
            sigma = factor_sigma(name) * spreads[name]
        values[name] = _moved(scalar(values[name]), sigma, name, name)
    return _Drawn(values, spreads, traced=constants.traced)


def _spread_left(job: Evaluation[Any], workload: str, cause: str) -> float:
    """Return what a calibration has left of an offset's sigma."""
    term = "network" if cause == "scale_up" else cause
    now = ranges.weight(term, workload, job.system.gpu, job.constants)
    return math.sqrt(scalar(now / shipped()(f"doubt_{term}", workload)))


@lru_cache(maxsize=2**12)
def _moved(value: float, sigma: float, name: str, declared_as: str) -> Array:
    """Return a constant under each draw, within its prior's bounds."""
    prior = priors()[declared_as]
    return np.asarray(np.clip(value * np.exp(sigma * _draws(name)), prior.low, prior.high))


@cache
def _draws(name: str) -> Array:
    """Return a column: zero, then Student's draws in opposite pairs, seeded by a constant's name.
    All constants share each draw's width, so that one site in several is unusual throughout."""
    half = DRAWS // 2
    widths = np.sqrt(_TAILS / np.random.default_rng(0).chisquare(_TAILS, half))
    normal = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(half)
    each = normal / np.sqrt(np.mean(normal**2)) * widths
    return np.concatenate([[0.0], each, -each])[:, None]


@cache
def _own_errors() -> Array:
    """Return evenly spaced quantiles of Student's t, which for four degrees has a closed form."""
    share = (np.arange(_OWN_DRAWS // 2) + 0.5) / _OWN_DRAWS
    root = np.sqrt(4 * share * (1 - share))
    upper = 2 * np.sqrt(np.cos(np.arccos(root) / 3) / root - 1)
    return np.concatenate([-upper, upper])
