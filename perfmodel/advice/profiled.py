"""Why a run was slow, read from its profile: the parts of its step that exceed their prediction."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from perfmodel.arrays import scalar
from perfmodel.costs.base import CostModel
from perfmodel.errors import ConfigError
from perfmodel.profiles.fitting import ProfileFit, idle_bounds_s
from perfmodel.profiles.profile import Profile, TracePath, read_profile
from perfmodel.results.breakdown import KERNELS
from perfmodel.tasks.case import Case

_LEAST_GAP = 0.03  # of the step
_SLOW_NETWORK = 1.5  # collectives over their curve; the curves miss by less


class _Finding(NamedTuple):
    cause: str
    lost_s: float  # a step
    explanation: str
    experiment: str


def profiled(case: Case, given: Profile | TracePath) -> tuple[Case, dict[str, Any]]:
    """Return the job calibrated on its profile, and what the profile says of the gap."""
    if type(case.cost_model).kernel_s is not CostModel.kernel_s:
        raise ConfigError(
            f"cost model '{case.cost_model.name}' takes no times from a profile; use 'calibrated'"
        )
    profile = given if isinstance(given, Profile) else read_profile(given)
    fit = ProfileFit(profile, case.system, case, case.constants)
    calibrated = replace(case, constants=fit.constants)
    configs = case.model, case.system, case.task
    table = profile.compare(*configs, cost_model=case.cost_model, calibration=case.constants)
    rows = table.set_index("part")
    measured_s, predicted_s, _ = map(float, rows.loc["step"])
    findings = [
        *_kernels(rows.to_dict("index")),
        *_traffic(case, profile, rows["gap_s"].get("exposed communication", 0.0)),
        *_idling(profile, float(rows["predicted_s"].get("idle", 0.0))),
    ]
    large = (x for x in findings if x.lost_s > _LEAST_GAP * measured_s)
    return calibrated, {
        "figure": "step_time_s",
        "measured": measured_s,
        "predicted": predicted_s,
        "parts": table.to_dict("records"),
        "largest_gap": table.attrs["largest_gap"],
        "explanations": [x._asdict() for x in sorted(large, key=lambda x: -x.lost_s)],
        "warnings": [*profile.warnings, *fit.warnings, *_other_load(case, profile)],
    }


def _other_load(case: Case, profile: Profile) -> Iterator[str]:
    if profile.loads:
        own = scalar(case.evaluation.columns()["global_batch"])
        yield (
            f"the changes are for the task's load, a batch of {own:,.0f}, and not for the "
            "profile's steps; give the load that you serve"
        )


def _kernels(rows: dict[str, dict[str, float]]) -> Iterator[_Finding]:
    for part in (x for x in (*KERNELS, "copies") if x in rows):
        measured_s, predicted_s, gap_s = rows[part].values()
        what = part if part == "copies" else f"{part} kernels"
        words = f"take {measured_s / predicted_s:.2f} times as long" if predicted_s else "also run"
        check = {
            "gemm": "see which shapes in `perfmodel profile`; check clocks and power",
            "attention": "check which attention kernel runs",
            "copies": "pin memory, and copy with non_blocking=True",
        }.get(part, "look in the profile's kernels for those that could be fused")
        yield _Finding(part, gap_s, f"{what} {words}", check)


def _traffic(case: Case, profile: Profile, gap_s: float) -> Iterator[_Finding]:
    table = profile.operations(case.system, calibration=case.constants)
    sent = table[table["operation"] != "gemm"]
    own_s, curve_s = ((sent["count"] * sent[name]).sum() for name in ("each_s", "curve_s"))
    timed = profile.timed(case.system)
    waited_s = min(max(sent["time_s"].sum() - own_s, 0.0), gap_s)
    check = "compare the ranks' compute and idle times in `perfmodel profile`"
    yield _Finding("waiting", float(waited_s), "collectives wait for a late rank", check)
    rest_s, check = float(gap_s - waited_s), "run nccl-tests on these GPUs"
    if sent.empty or (own_s > _SLOW_NETWORK * curve_s and not all(x.all_ranks for x in timed)):
        words = "collectives are slow, or wait for a late rank"
        yield _Finding("communication", rest_s, words, f"give all ranks' traces, or {check}")
    elif own_s > _SLOW_NETWORK * curve_s:
        words = f"collectives take {own_s / curve_s:.1f} times their curve, waits apart"
        yield _Finding("network", rest_s, words, check)
    else:
        words = "less traffic runs under compute than predicted"
        yield _Finding("no_overlap", rest_s, words, "check the job's overlap flags")


def _idling(profile: Profile, predicted_s: float) -> Iterator[_Finding]:
    own = profile.launched
    gap_s = own.idle_s - predicted_s
    stalled_s = min(own.long_gaps_s, gap_s)
    launches_s = max(min(idle_bounds_s(profile)[0] - predicted_s, gap_s - stalled_s), 0.0)
    words = "the GPU stands for over 5 ms at a time, as for input or checkpoints"
    yield _Finding("input_pipeline", stalled_s, words, "run on synthetic data")
    check = "try larger micro-batches, compiling or CUDA graphs"
    yield _Finding("host", launches_s, "the host launches kernels more slowly", check)
    words = "gaps between kernels, which profiling may itself cause"
    check = "time the step without the profiler"
    yield _Finding("profiler", gap_s - stalled_s - launches_s, words, check)
