"""Score the shipped constants on runs that no fit has seen. A fresh clone has all that it needs."""

import numpy as np
import pandas as pd

import perfmodel as pm
from perfmodel.validation.accuracy import own_table

FIGURES = {  # the table, and the column of its rows' errors
    "training step time": ("unseen-training", "error"),
    "peak memory": ("unseen-training", "memory_error"),
    "serving": ("unseen-serving", "error"),
}
DRAWS = 2000
MORE = """
These runs are few, so the intervals are wide. Given the larger tables that the constants were
fitted to, which are not shipped, `make left-out` refits without each source in turn and scores it;
docs/accuracy.md has those figures. `perfmodel validate unseen-training --out FILE` writes each
row."""


def scored_rows(name: str) -> pd.DataFrame:
    repository = pd.read_csv(own_table(name))["source"].str.partition(":")[0]
    rows = pm.validate(name).rows.assign(source=repository)
    slower = (rows["predicted"] / rows["measured"]) ** np.where(rows["is_rate"], -1, 1)
    inside = rows["measured"].between(rows["predicted_low"], rows["predicted_high"])
    return rows.assign(bias=slower - 1, inside=inside)


def interval(by_family: pd.Series) -> tuple[float, float]:
    """Return the 90% interval of a family mean, from drawing its sources again with replacement."""
    sums, counts = (by_family.groupby("source").agg(how).to_numpy() for how in ("sum", "size"))
    drawn = np.random.default_rng(0).integers(len(sums), size=(DRAWS, len(sums)))
    return tuple(np.quantile(sums[drawn].sum(axis=1) / counts[drawn].sum(axis=1), [0.05, 0.95]))


def table() -> str:
    tables = {name: scored_rows(name) for name in dict(FIGURES.values())}
    lines = [
        "| unseen runs | sources | rows | error | 90% interval | median bias | in the 80% range |",
        "|---|--:|--:|--:|--:|--:|--:|",
    ]
    for figure, (name, column) in FIGURES.items():
        rows = tables[name].dropna(subset=column)
        if column == "memory_error":
            ends = (rows[f"predicted_peak_mem_gib_{x}"] for x in ("low", "high"))
            measured = rows["memory_ratio"] * rows["predicted_peak_mem_gib"]
            rows = rows.assign(bias=1 / rows["memory_ratio"] - 1, inside=measured.between(*ends))
        by_family = rows.groupby(["source", "family"])[column].mean()
        low, high = interval(by_family)
        bias = rows.groupby("source")["bias"].median().median()
        lines.append(
            f"| {figure} | {rows['source'].nunique()} | {len(rows)} | {by_family.mean():.1%} "
            f"| {low:.0%} to {high:.0%} | {bias:+.0%} | {rows['inside'].mean():.0%} |"
        )
    return "\n".join(lines)


if __name__ == "__main__":
    print(table(), MORE, sep="\n")
