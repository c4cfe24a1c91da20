"""Turn a profile into a calibration: measured GEMMs, offsets by kind, and the host's speed.

GEMMs and collectives of known sizes are priced one by one. The job, if given, says what all the
other kernels did, so that their summed times can be set against it too.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from scipy.optimize import brentq

from perfmodel.arrays import Array, scalar
from perfmodel.constants import Constants, Traced, TracedGemm, priors
from perfmodel.costs.calibrated import Calibrated, Software
from perfmodel.costs.serving import ServingCosts
from perfmodel.costs.traced import (
    collective_shares,
    kernel_shares,
    kind_of,
    link_kind,
    profiled_gpu,
)
from perfmodel.errors import ConfigError
from perfmodel.operations import DTYPE_BYTES, Collective, Gemm, Kernel
from perfmodel.profiles.offsets import Observation, fit_offsets
from perfmodel.profiles.prediction import Prediction, Priced, part_of
from perfmodel.profiles.profile import Profile
from perfmodel.profiles.sized import Timed
from perfmodel.systems.accelerators import Accelerator
from perfmodel.systems.cluster import System
from perfmodel.tasks.case import Case

# What the profiler adds to the host for an event. An operator with shapes and memory took 1 us on
# PyTorch 2.13's CPU build; twice that is an estimate, since a launch is also traced by the driver.
PROFILER_EVENT_S = 2e-6
_POWER_ROUNDS = 12  # of a fixed point; each takes off a third of the miss or more
MOST_GEMMS = 256  # shapes that are kept, the longest in all
_MOST_UNEXPLAINED = 3.0  # a collective this many times its curve, on one rank, may be a wait
_NEGLIGIBLE = 0.01  # of a step, or of its kernels' time
# How far a fit may miss, as logarithms: one shape, which has luck of its own; a kind, which is told
# by kernels' names; a family; and all kernels together.
_SHAPE_SIGMA, _KIND_SIGMA, _FAMILY_SIGMA, _ALL_SIGMA = 0.1, 0.05, 0.02, 0.002
_BINDS = 1 / 3  # of a time: a regime with this share is measured by it


@dataclass(eq=False)
class ProfileFit:
    """One profile's calibration, on top of `start`."""

    profile: Profile
    system: System
    job: Case | None
    start: Constants
    warnings: list[str] = field(default_factory=list)
    regimes: set[int] = field(default_factory=set)  # that bind some GEMM of it, by their places

    @cached_property
    def _before(self) -> Traced:
        """What earlier profiles of this GPU gave."""
        same = (x for x in self.start.traced if _same_curves(profiled_gpu(x), self.system.gpu))
        return next(same, Traced(gpu=_written(self.system.gpu)))

    def _with(self, traced: Traced) -> Constants:
        others = (x for x in self.start.traced if x is not self._before)
        return Constants(self.start.values, traced=(*others, traced))

    def _predicted(self, job: Case, constants: Constants) -> Prediction:
        return Prediction(replace(job, constants=constants), self.profile)

    def _costs(self, constants: Constants) -> dict[str, Calibrated]:
        """Return each workload's costs: the job's for its own, and a plain job's for the others."""
        system, plain = self.system, {"runtime": (), "fusion": "fused", "compiled": False}
        found = {
            name: Calibrated(system, constants, Software(name, **plain))  # type: ignore[arg-type]
            for name in ("training", "general")
        }
        software = replace(found["general"].software, workload="serving")
        found["serving"] = ServingCosts(system, constants, software, 1, 1.0, True, True, 1)
        if self.job:
            own = self._predicted(self.job, constants).cost.calibrated
            found[own.software.workload] = own
        return found

    @cached_property
    def timed(self) -> list[Timed]:
        """The operations of known sizes whose times can be trusted."""
        found, gpu = self.profile.timed(self.system), self.system.gpu
        gemms = [
            x
            for x in found
            if isinstance(x.op, Gemm) and DTYPE_BYTES[x.dtype] >= 2 and gpu.supports(x.dtype)
        ]
        # Small operands may still lie in the cache, but no kernel computes faster than the peak.
        quick = [x for x in gemms if x.each_s < x.op.flops / gpu.peak_flops(x.dtype)]  # type: ignore[union-attr]
        if sum(x.time_s for x in quick) > _NEGLIGIBLE * self.profile.launched.compute_s:
            raise ConfigError(
                f"{self.profile.path}: its GEMM of {quick[0].op.shape[1:]} is quicker than the "
                f"datasheet of {gpu.name} allows; give the system that it ran on (-s)"
            )
        gemms = [x for x in gemms if x not in quick][:MOST_GEMMS]
        job = self._predicted(self.job, Constants(self.start.values)) if self.job else None
        sent = [
            x._replace(op=job.placed(x.op)) if job else x
            for x in found
            if isinstance(x.op, Collective)
        ]
        return gemms + self._without_waits(sent)

    def _without_waits(self, collectives: list[Timed]) -> list[Timed]:
        cost = self._costs(Constants(self.start.values))["general"]
        limits_s = (_MOST_UNEXPLAINED * _usual(x.op, cost)[1].sum() for x in collectives)
        kept = [
            x
            for x, most_s in zip(collectives, limits_s, strict=True)
            if x.all_ranks or x.each_s < most_s
        ]
        own = self.profile.launched
        if len(kept) < len(collectives):
            self.warnings.append(
                f"{len(collectives) - len(kept)} of its {len(collectives)} sizes of collective are "
                f"not fitted: they take over {_MOST_UNEXPLAINED:g} times their curve, and only the "
                "traces of all ranks can tell a slow network from waiting"
            )
        elif not kept and own.comm_s > _NEGLIGIBLE * own.step_time_s:
            self.warnings.append("it gives no collective's size, so the network is not fitted")
        return kept

    @cached_property
    def constants(self) -> Constants:
        self._check()
        measured = self._at_full_power(self._measured_gemms())
        bare = self._with(measured.model_copy(update={"offsets": {}}))
        predicted = self._predicted(self.job, bare) if self.job else None
        offsets = {}
        for workload, cost in self._costs(Constants(self.start.values)).items():
            seen = list(_by_shape(self.timed, cost))
            if predicted and predicted.cost.calibrated.software.workload == workload:
                seen += _by_kind(predicted, self._kinds_s(predicted))
            self.regimes.update(_regimes(seen))
            offsets[workload] = fit_offsets(seen, self._before.offsets.get(workload, {}))
        found = self._with(measured.model_copy(update={"offsets": offsets}))
        return self._with_host(self.job, found) if self.job else found

    def _check(self) -> None:
        trace, gpu = self.profile, self.system.gpu
        if self.job:
            predicted = self._predicted(self.job, Constants(self.start.values))
            for sign in predicted.mismatches():
                raise ConfigError(f"{trace.path}: is not of this job: {sign}")
            self.warnings.extend(predicted.doubts())
        for sign in trace.other_gpu(gpu):
            raise ConfigError(f"{trace.path}: {sign}")
        if not _same_rates(profiled_gpu(self._before), gpu):
            raise ConfigError(
                f"{trace.path}: the calibration has a profile of a {gpu.name} with other rates; "
                "start from one without it"
            )
        if self.job:
            return
        share = (
            sum(x.time_s for x in self.timed if isinstance(x.op, Gemm)) / trace.launched.compute_s
        )
        if not self.timed:
            because = "".join(
                f"{line}. It " for line in self.warnings[:1] if trace.timed(self.system)
            )
            raise ConfigError(
                f"{trace.path}: {because}gives the sizes of no GEMM that can be fitted, as "
                "under CUDA graphs or without record_shapes=True; give its job with -m and -t"
            )
        self.warnings.append(
            f"GEMMs of known shape are {share:.0%} of its compute. To fit its other kernels and "
            "the host too, give its job with -m and -t"
        )

    def _measured_gemms(self) -> Traced:
        """Return earlier profiles' GEMMs and this one's. A product and its transpose are one."""
        alike: dict[tuple[object, ...], list[Timed]] = defaultdict(list)
        for each in self.timed:
            if isinstance(op := each.op, Gemm):
                alike[op.dtype, op.count, *sorted((op.m, op.n)), op.k].append(each)
        keys = ("dtype", "count", "m", "n", "k")
        gemms = {tuple(getattr(x, key) for key in keys): x for x in self._before.gemms}
        for shape, timed in alike.items():
            each_s = np.average([x.each_s for x in timed], weights=[x.runs for x in timed])
            row = dict(zip(keys, shape, strict=True), time_us=float(f"{each_s * 1e6:.5g}"))
            gemms[shape] = TracedGemm.model_validate(row)
        sites = {k: scalar(x.site_offset("compute")) for k, x in self._costs(self.start).items()}
        changes = {"gemms": tuple(gemms.values()), "site_compute": sites}
        return self._before.model_copy(update=changes)

    def _at_full_power(self, measured: Traced) -> Traced:
        """Take a power limit's slowing out of the new times, since a prediction puts it back."""
        found = measured
        for _ in range(_POWER_ROUNDS):
            bare = self._with(found.model_copy(update={"offsets": {}}))
            cost = Calibrated(self.system, bare, Software("training", (), "fused", False))
            if cost.chip.limit_w is None:
                break
            gemms = []
            for each, wanted in zip(found.gemms, measured.gemms, strict=True):
                op = Gemm("gemm", each.m, each.n, each.k, each.dtype, count=each.count)
                ratio = wanted.time_us * 1e-6 / scalar(cost.kernel_s(op) / cost.jitter)
                slowed = each.model_copy(update={"time_us": each.time_us * ratio})
                gemms.append(wanted if wanted in self._before.gemms else slowed)
            found = found.model_copy(update={"gemms": tuple(gemms)})
        return found

    def _kinds_s(self, predicted: Prediction) -> dict[str, float]:
        """Return the kernels' time by kind, less what GEMMs of known shape lose to collectives.
        Copies are passes over memory, unless the job offloads."""
        own = self.profile.launched
        sums_s = own.kernels.groupby("kind")["time_s"].sum()
        found = dict(own.compute_by_kind_s)
        if "expert" in sums_s:
            found["expert"] = (
                found["gemm"] * sums_s["expert"] / sums_s.filter(["gemm", "expert"]).sum()
            )
            found["gemm"] -= found["expert"]
        if not predicted.breakdown_s["copies"]:
            found["elementwise"] = found.get("elementwise", 0.0) + own.exposed_copy_s
        lost_s = sum(x.time_s - x.runs * x.each_s for x in self.timed if isinstance(x.op, Gemm))
        return found | {"gemm": found.get("gemm", 0.0) - lost_s}

    def _with_host(self, job: Case, constants: Constants) -> Constants:
        """Move the host's speed only as far as the idle time demands, whatever profiling added."""
        predicted = self._predicted(job, constants)
        name = f"{predicted.cost.calibrated.software.workload}.site_host"
        least_s, most_s = idle_bounds_s(self.profile)
        slack_s = _NEGLIGIBLE * predicted.step_time_s  # no host leaves a GPU no gap at all
        wanted_s = min(max(predicted.idle_s, least_s), max(most_s, slack_s))
        if abs(wanted_s - predicted.idle_s) < slack_s:
            return constants

        def miss_s(log: float) -> float:
            return (
                self._predicted(job, constants.updated({name: np.exp(log).item()})).idle_s
                - wanted_s
            )

        low, high = np.log([priors()[name].low, priors()[name].high])
        if miss_s(low) > 0:
            return constants.updated({name: priors()[name].low})
        if miss_s(high) < 0:
            self.warnings.append("no speed of the host explains its idle time, so none is fitted")
            return constants
        return constants.updated({name: float(np.exp(brentq(miss_s, low, high, xtol=1e-3)))})

    @property
    def rows(self) -> int:
        return len(self.profile.launched.kernels)

    def error(self, constants: Constants) -> float:
        """Return the miss on its step, less any idle time that Python stacks spoil. Without a job,
        return that on the operations of known sizes."""
        if self.job:
            pair = self._predicted(self.job, constants), self.profile.launched
            predicted_s, own_s = (x.step_time_s - x.idle_s * self.profile.has_stacks for x in pair)
            return abs(predicted_s / own_s - 1)
        cost = self._costs(constants)["serving" if self.profile.loads else "training"]
        misses_s = (x.runs * abs(_usual(x.op, cost)[1].sum() - x.each_s) for x in self.timed)
        return float(sum(misses_s) / sum(x.runs * x.each_s for x in self.timed))


def idle_bounds_s(profile: Profile) -> tuple[float, float]:
    """Return the least and the most that launches may leave the GPU idle, unprofiled."""
    own, steps = profile.launched, profile.steps
    least_s = own.idle_s - own.long_gaps_s - profile.host_events * PROFILER_EVENT_S
    # The window holds one gap between steps fewer than it has steps.
    most_s = own.idle_s * steps / (steps - 1) if steps > 1 else np.inf
    return 0.0 if profile.has_stacks else max(least_s, 0.0), most_s


def _usual(op: Kernel | Collective, cost: Calibrated) -> tuple[str, Array]:
    """Return an operation's kind, and its time in each regime."""
    if isinstance(op, Collective):
        sent = cost.transfer(op)
        shares = np.array(collective_shares(op, cost.collectives), float)
        return link_kind(op, bool(sent.crosses_nodes)), shares * scalar(sent.time_s)
    each_s = scalar(cost.kernel_s(op) / cost.jitter)
    return kind_of(op), np.array([scalar(x) for x in kernel_shares(op, cost.curves)]) * each_s


def _by_shape(timed: Sequence[Timed], cost: Calibrated) -> Iterator[Observation]:
    """Yield each one's time, however little of the step it is, since it may be the only one of its
    regime; and their sums, in which the long ones decide."""
    for sort in (Gemm, Collective):
        alike = [x for x in timed if isinstance(x.op, sort)]
        sums_s: dict[str, Array] = defaultdict(lambda: np.zeros(3))
        for each in alike:
            kind, times_s = _usual(each.op, cost)
            sums_s[kind] += each.runs * times_s
            yield Observation({kind: times_s}, each.each_s, _SHAPE_SIGMA)
        if alike:
            yield Observation(dict(sums_s), sum(x.runs * x.each_s for x in alike), _FAMILY_SIGMA)


def _regimes(seen: Sequence[Observation]) -> set[int]:
    gemms = (x for each in seen for kind, x in each.usual_s.items() if part_of(kind) == "gemm")
    return {int(index) for x in gemms for index in np.flatnonzero(x > _BINDS * x.sum())}


def _by_kind(predicted: Prediction, kinds_s: Mapping[str, float]) -> Iterator[Observation]:
    """Yield the summed time of each kind that both have, of each family, and of all kernels."""

    def label(each: Priced) -> str:
        kind = kind_of(each.op)
        return "expert" if kind == "gemm.expert" else part_of(kind)

    families: Sequence[tuple[str, ...]]
    families = ("gemm", "expert"), ("attention",), ("elementwise", "embedding", "optimizer")
    sets: list[tuple[tuple[str, ...], float]]
    sets = [((name,), _KIND_SIGMA) for family in families if len(family) > 1 for name in family]
    sets += [(family, _FAMILY_SIGMA) for family in families]
    sets += [(sum(families, ()), _ALL_SIGMA)]
    least_s = _NEGLIGIBLE * sum(kinds_s.values())
    counted = {label(x) for x in predicted.kernels}
    alike = {name for name in counted if kinds_s.get(name, 0) > 0}
    for names, sigma in sets:
        family = next((x for x in families if names[0] in x), names)
        if len(names) == 1 and counted.intersection(family) - alike:
            continue  # its kernels' names do not tell it from the rest of its family
        own = (x for x in predicted.kernels if label(x) in names)
        usual_s, known_s = _summed(own, predicted.cost.calibrated)
        rest_s = sum(kinds_s.get(name, 0.0) for name in names) - known_s
        if min(rest_s, sum(x.sum() for x in usual_s.values())) > least_s:
            yield Observation(usual_s, rest_s, sigma * (1 + known_s / rest_s))


def _summed(kernels: Iterable[Priced], cost: Calibrated) -> tuple[dict[str, Array], float]:
    """Return the time of those that follow a curve, by kind and regime, and that of the others."""
    usual_s: dict[str, Array] = defaultdict(lambda: np.zeros(3))
    known_s = 0.0
    for op, runs, each_s in kernels:
        if cost.is_measured(op):
            known_s += runs * each_s
        else:
            kind, times_s = _usual(op, cost)
            usual_s[kind] += runs * times_s
    return dict(usual_s), known_s


def _same_curves(first: Accelerator, second: Accelerator) -> bool:
    return (first.base, first.architecture) == (second.base, second.architecture)


def _same_rates(first: Accelerator, second: Accelerator) -> bool:
    keys = ("bf16_tflops", "hbm_gbytes_per_s", "sm_count", "tdp_w")
    return all(getattr(first, key) == getattr(second, key) for key in keys)


def _written(gpu: Accelerator) -> str | dict[str, object]:
    """Return a GPU as a file names it."""
    is_stock = gpu.base and gpu == profiled_gpu(Traced(gpu=gpu.base))
    return gpu.base if gpu.base and is_stock else gpu.given()
