"""Print how honest `chance_better` is, and what calibrating on two runs gains.

The arguments are folders of measurements; `--chances` or `--calibrating` runs one part alone. Both
start from the shipped constants. A replay takes seconds to fit, so in calibrating it is priced in
closed form, and its measurement is scaled to leave it the error that the replay had.
"""

import sys
from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd

import perfmodel as pm
from perfmodel.results import chances
from perfmodel.tasks.case import Case
from perfmodel.validation import scoring
from perfmodel.validation.accuracy import load_runs, predict
from perfmodel.validation.causes import narrowed
from perfmodel.validation.objective import Objective
from perfmodel.validation.runs import Runs, assembled
from perfmodel.validation.site import fit_site

SHIPPED = pm.load_calibration()
RUNS, DRAWS, FEWEST_ROWS, MOST_ROWS = 2, 6, 4, 16  # a larger source is sampled
BINS = [0.5, 0.6, 0.7, 0.75, 0.85, 0.95, 1.001]


def sampled_rows(folders: list[str], name: str) -> tuple[Runs, pd.DataFrame]:
    """Return one of the tables, and the scored runs of them all: at most so many of a source."""
    found = []
    for folder in folders:
        runs = load_runs(Path(folder) / f"{name}.csv", None)[0]
        measured = scoring.metric(runs, scoring.measurements(runs))
        columns = {x: np.full(len(measured), float(i)) for i, x in enumerate(runs.kind.measured)}
        rows = pd.DataFrame({"cells": runs.table.to_dict("records"), "case": runs.cases})
        rows = rows.assign(source=scoring.sources(runs), family=scoring.families(runs))
        rows = rows.assign(measured=measured, by=scoring.metric(runs, columns))
        found.append(rows[scoring.scored(runs)].dropna())
    rows = pd.concat(found, ignore_index=True)
    rows["by"] = [runs.kind.measured[int(at)] for at in rows["by"]]
    rows = rows.sample(frac=1, random_state=0).groupby("source").head(MOST_ROWS)
    rows["figures"] = [case.evaluation.columns() for case in rows["case"]]
    return runs, rows


def pairs(rows: pd.DataFrame) -> Iterator[dict]:
    """Yield each two runs of a family: how sure we are of the better one, and whether it was."""
    for (source, _, by), own in rows.groupby(["source", "family", "by"]):
        doubted = [
            chances.with_draws(
                figures,
                by,
                chances.responses(case.evaluation, by)[:, 0],
                chances.job_keys(case.evaluation),
            )
            for case, figures in zip(own["case"], own["figures"], strict=True)
        ]
        for (a, one), (b, other) in combinations(zip(doubted, own["measured"], strict=True), 2):
            logs, measured = chances.log_ratios(a, b), np.log(one / other)
            chance, won = chances.chance(logs, by), chances.chance(measured, by)
            yield {
                "source": source,
                "sure": max(chance, 1 - chance),
                "right": won if chance >= 0.5 else 1 - won,
                "inside": 0.1 <= np.mean(logs < measured) <= 0.9,
            }


def print_chances(rows: pd.DataFrame) -> None:
    found = pd.DataFrame(pairs(rows))
    bins = found.groupby(pd.cut(found["sure"], BINS, right=False), observed=True)
    means = {"said": ("sure", "mean"), "right": ("right", "mean")}
    print(bins.agg(pairs=("sure", "size"), **means).round(2))
    inside = found.groupby("source")["inside"].mean()
    print(f"{len(found)} pairs of {len(inside)} sources; {inside.mean():.0%} in the ratio's range")


def in_closed_form(row: pd.Series, like: Runs) -> tuple[dict, Case]:
    """Return a run's cells and its case, with no replay."""
    case, cells = row["case"], dict(row["cells"])
    if not case.replayed:
        return cells, case
    case = replace(case, task=case.evaluation.stand_in)
    quick = case.evaluation.columns()
    for name in like.kind.measured:
        known = cells[name] is not None and name in quick and row["figures"].get(name)
        cells[name] = cells[name] * quick[name] / row["figures"][name] if known else None
    return cells, case


def as_runs(like: Runs, rows: pd.DataFrame) -> Runs:
    cells, cases = zip(*(in_closed_form(x, like) for _, x in rows.iterrows()), strict=True)
    return assembled(list(cells), like.kind, cases.__getitem__, [], False)


def after_two_runs(like: Runs, rows: pd.DataFrame) -> Iterator[dict]:
    """Yield, for each source and draw, the error of its other runs before and after."""
    for source, own in rows.groupby("source"):
        if len(own) < FEWEST_ROWS:
            continue
        runs = as_runs(like, own)
        before = scoring.score(runs, predict(runs, SHIPPED)).rows
        for seed in range(DRAWS):
            drawn = np.random.default_rng(seed).permutation(len(own)) < RUNS
            given = as_runs(like, own[drawn])
            fitted = SHIPPED.updated(fit_site(Objective([given]), SHIPPED))
            fitted = fitted.updated(narrowed([given], fitted))
            after = scoring.score(runs, predict(runs, fitted)).rows[~drawn]
            errors = {"before": before["error"][~drawn].mean(), "after": after["error"].mean()}
            inside = {"was_in": scoring.in_range(before[~drawn]), "is_in": scoring.in_range(after)}
            yield {"source": source, **errors, **inside}


def print_calibrating(like: Runs, rows: pd.DataFrame) -> None:
    draws = pd.DataFrame(after_two_runs(like, rows)).eval("worse = after - before")
    sources = draws.groupby("source").mean()
    mean = sources.mean()
    print(sources.nlargest(3, "worse").round(3).to_string())
    print(
        f"After {RUNS} runs: {mean['before']:.1%} to {mean['after']:.1%}; in range "
        f"{mean['was_in']:.0%} to {mean['is_in']:.0%}. Worse by over 3 points: "
        f"{(sources['worse'] > 0.03).sum()} of {len(sources)} sources, and "
        f"{(draws['worse'] > 0.03).mean():.0%} of the draws"
    )


if __name__ == "__main__":
    parts = [x for x in sys.argv[1:] if x.startswith("--")] or ["--chances", "--calibrating"]
    for table in ("training", "inference"):
        print(f"\n{table}")
        sample = sampled_rows([x for x in sys.argv[1:] if not x.startswith("--")], table)
        if "--chances" in parts:
            print_chances(sample[1])
        if "--calibrating" in parts:
            print_calibrating(*sample)
