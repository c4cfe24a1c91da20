"""Print the left-out errors of docs/accuracy.md, from the folders of measurements given."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

import perfmodel as pm
from perfmodel.validation import scoring
from perfmodel.validation.accuracy import load_runs, predict
from perfmodel.validation.objective import Objective
from perfmodel.validation.sources import SourceFit

FITS = ("training",), ("inference",), ("dlrm", "vit")  # tables that share their constants
SHIPPED = pm.load_calibration()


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
    if "predicted_oom" not in rows:
        return found
    ratios = rows.loc[rows["scored"], "memory_ratio"].dropna()
    ends = (SHIPPED(f"usual_{end}", "memory") for end in ("low", "high"))
    memory = {
        f"memory in {path.parent.name}": scoring.family_mean(each, "memory_error")
        for path, each in rows.groupby("path")
    }
    memory["memory in range"] = ratios.between(*ends).mean()
    return found | scoring.training_scores(rows) | memory


def report(paths: list[Path]) -> None:
    tables = [load_runs(path, None)[0] for path in paths]
    fit = SourceFit(Objective(tables), SHIPPED).run()
    fitted = scored_rows(paths, fit, [predict(runs, SHIPPED) for runs in tables])
    left_out = scored_rows(paths, fit, fit.left_out())
    both = {"fitted": scores(fitted), "left out": scores(left_out)}
    markdown(pd.DataFrame(both).reset_index(names=paths[0].stem))

    by_family = timed(left_out).groupby("family")
    families = by_family.agg(
        rows=("error", "size"), left_out=("error", "mean"), bias=("bias", "median")
    )
    families.insert(1, "fitted", timed(fitted).groupby("family")["error"].mean())
    markdown(families.reset_index())


if __name__ == "__main__":
    for names in FITS:
        wanted = [Path(folder) / f"{name}.csv" for folder in sys.argv[1:] for name in names]
        report([path for path in wanted if path.exists()])
