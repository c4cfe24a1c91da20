"""Score predictions of runs. A row's error is |predicted / measured - 1|, at most 100%."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from perfmodel.arrays import Array
from perfmodel.constants import Constants
from perfmodel.display import Displayed
from perfmodel.validation.rl_steps import PHASE
from perfmodel.validation.runs import CAPACITY, WATTS, Runs

Label = Callable[[Runs], Array]


@dataclass(frozen=True, eq=False)
class Validation(Displayed):
    """How a table of runs was predicted."""

    kind: str  # training, serving, dlrm, vit, rl, capacity, or mixed
    rows: pd.DataFrame  # id, each predicted_<column>, the reason if there is none, and the errors
    families: pd.DataFrame  # scored rows, mean error and bias of each family
    scores: dict[str, float]  # those that the table has measurements for
    warnings: list[str]


def families(runs: Runs) -> Array:
    return runs.column("family", "runs").astype(str)


def sources(runs: Runs) -> Array:
    """The repository or paper of each row's family: its `source`, up to a path or a commit."""
    family = pd.Series(families(runs))
    origin = (
        pd.Series(runs.column("source", "")).astype(str).str.extract(r"(\w+://[^\s#]+|[^\s:@]+)")[0]
    )
    return np.asarray(origin.fillna(family).groupby(family).transform(lambda x: x.mode()[0]), str)


def scored(runs: Runs) -> Array:
    return np.asarray(runs.column("scored").astype(bool) & ~runs.only_in_ratio)


def metric(runs: Runs, columns: Mapping[str, Array]) -> Array:
    """Of some columns, the one that each row is scored on: its `metric`, or the last measured."""
    names = runs.kind.measured[: {"serving": None, "capacity": 2}.get(runs.kind.name, 1)]
    wanted = runs.column("metric", "")
    chosen = np.full_like(columns[names[0]], np.nan)
    for name in names:
        applies = (wanted == name) | ((wanted == "") & np.isfinite(runs.numbers(name)))
        chosen = np.where(applies, columns[name], chosen)
    return chosen


def measurements(runs: Runs) -> dict[str, Array]:
    return {name: runs.numbers(name) for name in runs.kind.measured}


def job_kinds(runs: Runs) -> Array:
    """The kind of job whose range applies to each row."""
    if runs.kind.name != "training":
        return np.full(len(runs.table), runs.kind.name)
    return np.array(["moe" if case and case.model.experts else "dense" for case in runs.cases])


def error(predicted: Array, measured: Array) -> Array:
    """NaN where nothing was measured; 100% where nothing was predicted."""
    capped = np.minimum(np.nan_to_num(np.abs(predicted / measured - 1), nan=1.0), 1)
    return np.where(np.isfinite(measured), capped, np.nan)


def family_mean(rows: pd.DataFrame, column: str = "error") -> float:
    return float(rows[rows["scored"]].groupby("family")[column].mean().mean())


def score(runs: Runs, predicted: Mapping[str, Array]) -> Validation:
    """`predicted` has one value per row for each measurement column, and for its range's ends."""
    measured = measurements(runs)
    ids = [row + 1 if name is None else name for row, name in enumerate(runs.column("id"))]
    rows = pd.DataFrame({"id": ids, **{f"predicted_{k}": v for k, v in predicted.items()}})
    rows["reason"], rows["family"], rows["scored"] = runs.reasons, families(runs), scored(runs)
    rows["job"] = job_kinds(runs)
    rows["measured"], rows["predicted"] = metric(runs, measured), metric(runs, predicted)
    for end in ("low", "high"):
        ends = {name: predicted.get(f"{name}_{end}", predicted[name]) for name in measured}
        rows[f"predicted_{end}"] = metric(runs, ends)
    rates = {name: np.full(len(rows), 1.0 * name.endswith("_per_s")) for name in measured}
    rows["is_rate"] = metric(runs, rates) == 1
    rows["error"] = error(rows["predicted"].to_numpy(), rows["measured"].to_numpy())
    scores = {
        "rows": len(rows),
        "predicted": int((rows["reason"] == "").sum()),
        "error": family_mean(rows),
        "in_range": in_range(rows),
    }
    if "oom" in predicted:
        rows["predicted_oom"] = [None if np.isnan(x) else bool(x > 1) for x in predicted["oom"]]
        rows["memory_error"] = error(predicted["peak_mem_gib"], measured["peak_mem_gib"])
        rows["memory_ratio"] = measured["peak_mem_gib"] / predicted["peak_mem_gib"]
        scores |= training_scores(rows.assign(sweep=runs.column("sweep"), oom=measured["oom"]))
    if WATTS in predicted and np.isfinite(watts := runs.numbers(WATTS)).any():
        rows["power_error"] = error(predicted[WATTS], watts)
        scores["power_error"] = family_mean(rows, "power_error")
    scores |= _cap_scores(runs, rows, predicted)
    if "starts" in predicted:
        rows["predicted_starts"] = [None if np.isnan(x) else bool(x) for x in predicted["starts"]]
    if runs.kind is CAPACITY:
        del scores["in_range"]  # a capacity is counted, and has no range
        scores |= _capacity_scores(rows, predicted, measured)
    if "ttft_ms" in predicted:
        loaded = (runs.column("mode") == "concurrency") & scored(runs)
        ratios = pd.Series(predicted["ttft_ms"] / measured["ttft_ms"])
        scores["ttft_within_2x"] = ratios[loaded & (measured["ttft_ms"] > 0)].between(0.5, 2).mean()
        scores |= _percentile_scores(runs, rows, predicted, measured)
    for name in measured:
        if name.startswith(PHASE):
            errors = pd.Series(error(predicted[name], measured[name]))[scored(runs)].dropna()
            scores[f"{name.removeprefix(PHASE)}_median_error"] = errors.median()
    known = {name: value for name, value in scores.items() if np.isfinite(value)}
    return Validation(runs.kind.name, rows, _by_family(rows), known, runs.warnings)


def joined(tables: Sequence[Runs], parts: Sequence[Validation]) -> Validation:
    """Of one file's kinds of run, with its rows back in their order."""
    if len(parts) == 1:
        return parts[0]
    order = np.argsort(np.concatenate([runs.column("line") for runs in tables]))
    rows = pd.concat([each.rows for each in parts]).iloc[order].reset_index(drop=True)
    scores = {name: value for each in parts for name, value in each.scores.items()}
    scores |= {name: sum(each.scores[name] for each in parts) for name in ("rows", "predicted")}
    scores |= {name: family_mean(rows, name) for name in ("error", "power_error") if name in scores}
    for name in scores.keys() & {"cap_error", "cap_power_error"}:
        scores[name] = float(np.mean([each.scores[name] for each in parts if name in each.scores]))
    shares = [each.scores["in_range"] for each in parts if "in_range" in each.scores]
    scores |= {"in_range": float(np.mean(shares))} if shares else {}
    warnings = list(dict.fromkeys(text for each in parts for text in each.warnings))
    return Validation("mixed", rows, _by_family(rows), scores, warnings)


def _cap_scores(runs: Runs, rows: pd.DataFrame, predicted: Mapping[str, Array]) -> dict[str, float]:
    """Score capped runs by their figures over those of their uncapped ones."""
    if not (paired := runs.uncapped >= 0).any():
        return {}
    pairs = {"cap_error": (rows["predicted"].to_numpy(), rows["measured"].to_numpy())}
    if WATTS in predicted:
        pairs["cap_power_error"] = predicted[WATTS], runs.numbers(WATTS)
    for name, both in pairs.items():
        rows[name] = np.where(paired, error(*(x / x[runs.uncapped] for x in both)), np.nan)
    counted = rows.assign(scored=runs.column("scored").astype(bool))
    return {name: family_mean(counted, name) for name in pairs}


def _capacity_scores(
    rows: pd.DataFrame, predicted: Mapping[str, Array], measured: Mapping[str, Array]
) -> dict[str, float]:
    """Where a log gives only tokens, its GiB are those of as many of the predicted cache's."""
    token_gib = pd.Series(predicted["kv_gib"]) / predicted["kv_capacity_tokens"]
    logged_gib = pd.Series(measured["kv_gib"]).fillna(token_gib * measured["kv_capacity_tokens"])
    near = (logged_gib - predicted["kv_gib"]).abs() <= 1
    said, refused = rows["predicted_starts"], measured["starts"] == 0
    logged = np.isfinite(measured["kv_gib"]) | np.isfinite(measured["kv_capacity_tokens"])
    return {
        "kv_within_gib": near[rows["scored"] & rows["measured"].notna()].mean(),
        "refusals_caught": said[refused].eq(False).mean(),
        "started_fit": said[logged & ~refused].eq(True).mean(),
    }


def _percentile_scores(
    runs: Runs, rows: pd.DataFrame, predicted: Mapping[str, Array], measured: Mapping[str, Array]
) -> dict[str, float]:
    """A run is taken to be below saturation if its mean TTFT is under a quarter of its decoding."""
    names = [name for name in measured if name.endswith(("_p50_ms", "_p99_ms"))]
    errors = rows.assign(**{name: error(predicted[name], measured[name]) for name in names})
    scores = {f"{name.removesuffix('_ms')}_error": family_mean(errors, name) for name in names}
    queued = measured["ttft_ms"] > 0.25 * measured["tpot_ms"] * runs.numbers("output_len")
    ratios = pd.Series(predicted["ttft_p99_ms"] / measured["ttft_p99_ms"])
    counted = scored(runs) & ~queued & (measured["ttft_p99_ms"] > 0)
    return scores | {"ttft_p99_within_2x": ratios[counted].between(0.5, 2).mean()}


def _by_family(rows: pd.DataFrame) -> pd.DataFrame:
    kept = rows[rows["scored"]].assign(bias=lambda each: each["predicted"] / each["measured"] - 1)
    shown = "error", "bias", "memory_error", "power_error"
    means = {name: (name, "mean") for name in shown if name in kept}
    table = kept.groupby("family").agg(rows=("error", "count"), **means).reset_index()
    return table[table.iloc[:, 2:].notna().any(axis=1)]


def in_range(rows: pd.DataFrame) -> float:
    timed = rows[rows["scored"] & rows["measured"].notna()]
    return float(timed["measured"].between(timed["predicted_low"], timed["predicted_high"]).mean())


def ranges(rows: pd.DataFrame, constants: Constants) -> dict[str, float]:
    """The usual job's 80% range, from rows that were predicted with `constants`' one."""
    found: dict[str, float] = {}
    rows = rows[rows["scored"]]
    for job, each in rows.dropna(subset=["measured", "predicted"]).groupby("job"):
        usual = np.log(constants("usual_high", str(job)) / constants("usual_low", str(job)))
        width = np.log(each["predicted_high"] / each["predicted_low"]) / usual
        slower = np.log(each["measured"] / each["predicted"]) * np.where(each["is_rate"], -1, 1)
        found |= _ends(str(job), slower / width, each["family"])
    if "memory_ratio" in rows and len(sized := rows.dropna(subset="memory_ratio")):
        found |= _ends("memory", np.log(sized["memory_ratio"]), sized["family"])
    return found


def _ends(kind: str, log_ratios: Any, family: "pd.Series[str]") -> dict[str, float]:
    """A family weighs the root of its rows, which are neither one measurement nor independent."""
    weights = family.groupby(family).transform("size") ** -0.5
    low, high = np.exp(np.quantile(log_ratios, [0.1, 0.9], weights=weights, method="inverted_cdf"))
    return {f"usual_low.{kind}": min(low, 1), f"usual_high.{kind}": max(high, 1)}


def training_scores(rows: pd.DataFrame) -> dict[str, float]:
    """Of scored rows, with their table's `sweep` and `oom`."""
    said, oom = rows["predicted_oom"], rows["oom"]
    completed = rows["measured"].notna() & (oom != 1)
    timed = rows.dropna(subset=["sweep", "measured", "predicted"])
    regrets = [
        each["measured"][each["predicted"].idxmin()] / each["measured"].min() - 1
        for _, each in timed.groupby("sweep")
    ]
    return {
        "moe_error": family_mean(rows[rows["job"] == "moe"]),
        "memory_error": family_mean(rows, "memory_error"),
        "oom_caught": said[oom == 1].eq(True).mean(),
        "completed_fit": said[completed].eq(False).mean(),
        "regret": pd.Series(regrets, dtype=float).mean(),
    }
