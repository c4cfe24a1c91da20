"""Print the left-out errors of docs/accuracy.md, from the folders of measurements given."""

import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

import perfmodel as pm
from perfmodel.validation import scoring
from perfmodel.validation.accuracy import load_runs, predict
from perfmodel.validation.objective import Objective
from perfmodel.validation.sources import SourceFit
from perfmodel.validation.tables import read_table

FITS = ("training",), ("inference",), ("dlrm", "vit")  # tables that share their constants
SHIPPED = pm.load_calibration()
RUNS, DRAWS, FEWEST_ROWS = 2, 3, 8  # for calibrating on a few of a source's runs


def markdown(table: pd.DataFrame) -> None:
    cells = table.map(lambda x: x if not isinstance(x, float) else "" if pd.isna(x) else f"{x:.1%}")
    for row in (table.columns, ["---"] * len(table.columns), *cells.itertuples(index=False)):
        print("|", " | ".join(map(str, row)), "|")
    print(flush=True)


def scored_rows(paths: list[Path], fit: SourceFit, predicted: list[dict]) -> pd.DataFrame:
    """Those of all the tables, with the columns that scoring them together needs."""
    return pd.concat(
        scoring.score(runs, columns).rows.assign(
            path=path,
            source=scoring.sources(runs),
            sweep=runs.column("sweep"),
            oom=runs.numbers("oom"),
        )
        for path, runs, columns in zip(paths, fit.objective.tables, predicted, strict=True)
    ).reset_index(names="row")


def timed(rows: pd.DataFrame) -> pd.DataFrame:
    kept = rows[rows["scored"] & rows["measured"].notna()]
    slower = (kept["predicted"] / kept["measured"]) ** np.where(kept["is_rate"], -1, 1)
    return kept.assign(bias=slower - 1)


def scores(rows: pd.DataFrame) -> dict[str, float]:
    found = {
        "error": scoring.family_mean(rows),
        **{
            f"  in {x.parent.name}/{x.name}": scoring.family_mean(y)
            for x, y in rows.groupby("path")
        },
        "median bias of the sources": timed(rows).groupby("source")["bias"].median().median(),
        "in range": scoring.in_range(rows),
    }
    return found | (scoring.training_scores(rows) if "predicted_oom" in rows else {})


def after_a_few_runs(fit: SourceFit, rows: pd.DataFrame) -> Iterator[tuple[str, float, float]]:
    """Fit without a source, calibrate on a few runs of one family, and score its others."""
    for (source, family, path), own in timed(rows).groupby(["source", "family", "path"]):
        if len(own) < FEWEST_ROWS:
            continue
        table, models = read_table(path).iloc[own["row"]], path.parent / "models"
        without, after = fit.without(fit.groups == source), []
        runs = load_runs(table, models)[0]
        for seed in range(DRAWS):
            drawn = np.random.default_rng(seed).permutation(len(own)) < RUNS
            tuned = pm.calibrate(table[drawn], models=models, calibration=without)
            errors = scoring.score(runs, predict(runs, tuned)).rows["error"].to_numpy()
            after.append((own["error"].to_numpy()[~drawn].mean(), errors[~drawn].mean()))
        yield family, *np.mean(after, axis=0)


def report(paths: list[Path]) -> None:
    tables = [load_runs(path, None)[0] for path in paths]
    fit = SourceFit(Objective(tables), SHIPPED).run()
    fitted = scored_rows(paths, fit, [predict(runs, SHIPPED) for runs in tables])
    left_out = scored_rows(paths, fit, fit.left_out())
    both = {"fitted": scores(fitted), "left out": scores(left_out)}
    markdown(pd.DataFrame(both).reset_index(names=paths[0].stem))

    after = pd.DataFrame(after_a_few_runs(fit, left_out), columns=["family", "before", "after"])
    by_family = timed(left_out).groupby("family")
    families = by_family.agg(
        rows=("error", "size"), left_out=("error", "mean"), bias=("bias", "median")
    )
    families.insert(1, "fitted", timed(fitted).groupby("family")["error"].mean())
    markdown(families.reset_index().merge(after, how="left"))
    worse = after["after"] - after["before"]
    print(
        f"After {RUNS} runs: {after['before'].mean():.1%} to {after['after'].mean():.1%}; "
        f"{(worse > 0.01).sum()} of {len(after)} worse by over a point, at most {worse.max():.1%}\n"
    )


if __name__ == "__main__":
    for names in FITS:
        wanted = [Path(folder) / f"{name}.csv" for folder in sys.argv[1:] for name in names]
        report([path for path in wanted if path.exists()])
