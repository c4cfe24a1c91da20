"""Print the tables of docs/accuracy.md, from the folder of measurements given as the argument."""

import sys
from pathlib import Path

import pandas as pd

import perfmodel as pm
from perfmodel.validation.accuracy import load_runs, predict
from perfmodel.validation.objective import Objective
from perfmodel.validation.scoring import Validation, in_range, ranges, score
from perfmodel.validation.tables import read_table

FITS = ("training",), ("inference",), ("dlrm", "vit")  # tables that share their constants
SHIPPED = pm.load_calibration()


def markdown(table: pd.DataFrame) -> None:
    cells = table.map(lambda x: x if not isinstance(x, float) else "" if pd.isna(x) else f"{x:.1%}")
    for row in (table.columns, ["---"] * len(table.columns), *cells.itertuples(index=False)):
        print("|", " | ".join(map(str, row)), "|")
    print()


def both_ways(folder: Path) -> dict[str, tuple[Validation, Validation]]:
    """Each table scored with the shipped constants, and with each family left out of the fit."""
    found = {}
    for names in FITS:
        tables = [load_runs(folder / f"{name}.csv", None)[0] for name in names]
        for name, runs, left_out in zip(names, tables, Objective(tables).left_out(), strict=True):
            fitted = predict(runs, SHIPPED)
            found[name] = score(runs, fitted, SHIPPED), score(runs, left_out, SHIPPED)
    return found


def coverage(rows: pd.DataFrame) -> float:
    """The share of left-out rows inside a range that the other families' errors alone set."""
    rows = rows[rows["scored"] & rows["measured"].notna()]
    inside = [
        len(own) * in_range(own, SHIPPED.updated(ranges(rows[rows["family"] != family])))
        for family, own in rows.groupby("family")
    ]
    return sum(inside) / len(rows)


def after_five_runs(folder: Path) -> pd.DataFrame:
    """Fit without a family, calibrate on five of its runs, and score its others."""
    table, models = read_table(folder / "training.csv"), folder / "models"
    timed = table[table["scored"].astype(bool) & table["step_time_s"].notna()]
    rows = []
    for family, own in timed.groupby("family"):
        if len(own) < 15:
            continue
        rest = Objective(load_runs(table[table["family"] != family], models))
        start = rest.from_priors()  # the shipped constants have seen the family
        without = start.updated(rest.fit(start))
        five = own.sample(5, random_state=0)
        tuned = pm.calibrate(five, models=models, calibration=without)
        errors = [
            pm.validate(own.drop(five.index), models=models, calibration=each).scores["error"]
            for each in (without, tuned)
        ]
        rows.append((family, *errors))
    return pd.DataFrame(rows, columns=["family", "left out", "after five of its runs"])


def main(folder: Path) -> None:
    found = both_ways(folder)
    scores = [
        (name, key, value, left_out.scores[key])
        for name, (fitted, left_out) in found.items()
        for key, value in fitted.scores.items()
        if key not in ("rows", "predicted")
    ]
    scores += [
        (name, "in others' range", None, coverage(each[1].rows)) for name, each in found.items()
    ]
    markdown(pd.DataFrame(scores, columns=["table", "score", "fitted", "left out"]))
    for fitted, left_out in found.values():
        merged = fitted.families.merge(
            left_out.families, on=["family", "rows"], suffixes=("", " left out")
        )
        markdown(merged.drop(columns="bias"))
    markdown(after_five_runs(folder))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
