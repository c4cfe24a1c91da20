"""A serving plan, as a short table and as its front."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from perfmodel.errors import ConfigError
from perfmodel.explore.search.serving import ServingPlan
from perfmodel.report import style
from perfmodel.report.formatting import number

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

_X, _Y = "tokens_per_s_per_user", "tokens_per_s_per_gpu"
_SERIES = {"together": "prefill and decode together", "separate": "separate pools"}
_HEADINGS = {
    "ttft_ms": "TTFT ms",
    "tpot_ms": "TPOT ms",
    _Y: "tok/s/GPU",
    "dollars_per_million_tokens": "$/M tok",
}


def replicas(row: Mapping[Any, Any], prefix: str = "") -> str:
    """One pool in words: '2 x tp4 pp2'."""
    degrees = [f"{k}{row[prefix + k]}" for k in ("tp", "dp", "ep", "pp") if row[prefix + k] > 1]
    switches = [name for name in ("microbatch", "eplb") if row[f"{prefix}enable_{name}"]]
    return " ".join([f"{row[prefix + 'replicas']} x", *(degrees or ["tp1"]), *switches])


def short_table(table: "pd.DataFrame") -> "pd.DataFrame":
    """One of a plan's tables, with each pool's layout in one cell."""
    rows = table.to_dict("records")
    figures = [key for key in _HEADINGS if key in table]
    short = table[["batch", *figures]].rename(columns=_HEADINGS)
    short.insert(0, "replicas", [replicas(row) for row in rows])
    if (table["pools"] == "separate").any():
        apart = [replicas(row, "prefill_") if row["pools"] == "separate" else "" for row in rows]
        short.insert(1, "separate prefill pool", apart)
    return short


def plot_front(plan: ServingPlan, ax: "Axes | None" = None) -> "Axes":
    """Throughput per GPU against speed per user, with the TPOT target and the best deployment."""
    if plan.front.empty:
        raise ConfigError(f"there is no front to draw: the model {plan.limit}")
    ax = style.axes(ax)
    for index, (pools, name) in enumerate(_SERIES.items()):
        if len(rows := plan.front[plan.front["pools"] == pools]):
            ax.plot(rows[_X], rows[_Y], label=name, **style.series(index, markersize=2))
    if plan.tpot_ms is not None:
        target = f"TPOT target, {plan.tpot_ms:g} ms"
        ax.axvline(1e3 / plan.tpot_ms, color=style.MUTED, ls="--", linewidth=0.8, label=target)
    chosen, name = (plan.best, "best") if len(plan.best) else (plan.nearest_miss, "nearest miss")
    row = chosen.iloc[0]
    ring: dict[str, Any] = {
        "facecolor": "none",
        "edgecolor": style.INK,
        "linewidth": 0.9,
        "zorder": 3,
    }
    ax.scatter(row[_X], row[_Y], 45, label=f"{name}: {number(row[_Y], 3)} per GPU", **ring)
    ax.set_xlim(left=0)
    ax.set_ylim(0, 1.35 * plan.front[_Y].max())  # the key goes above the curves
    style.legend(ax, beside=False)
    timely = plan.ttft_ms is not None and plan.front["ttft_ms"].max() <= plan.ttft_ms
    title = f"TTFT within {plan.ttft_ms:g} ms (good to a factor of two)" if timely else ""
    return style.finish(ax, "tokens/s per user", "output tokens/s per GPU", title, grid="both")
