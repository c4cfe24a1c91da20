"""A serving plan, as a short table and as its front."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from perfmodel.errors import ConfigError
from perfmodel.explore.search.batches import BatchPlan
from perfmodel.explore.search.serving import ServingPlan
from perfmodel.report import style
from perfmodel.report.formatting import number
from perfmodel.report.plots.marks import band

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

_X, _Y = "tokens_per_s_per_user", "tokens_per_s_per_gpu"
_MOST_NAMES = 12  # of layouts, over all the fronts of a figure
_POOLS = {"together": "together", "separate": "separate pools"}
_HEADINGS = {
    "requests_per_s": "req/s",
    "ttft_ms": "TTFT ms",
    "ttft_p99_ms": "p99",
    "tpot_ms": "TPOT ms",
    "tpot_p99_ms": "p99 ",
    _Y: "tok/s/GPU",
    "dollars_per_million_tokens": "$/M tok",
}


def degrees(row: Mapping[Any, Any], prefix: str = "") -> str:
    """One replica in words: 'tp4 pp2'."""
    words = [f"{k}{row[prefix + k]}" for k in ("tp", "dp", "ep", "pp") if row[prefix + k] > 1]
    switches = [name for name in ("microbatch", "eplb") if row[f"{prefix}enable_{name}"]]
    return " ".join([*(words or ["tp1"]), *switches])


def replicas(row: Mapping[Any, Any], prefix: str = "") -> str:
    """One pool in words: '2 x tp4 pp2'."""
    return f"{row[prefix + 'replicas']} x {degrees(row, prefix)}"


def short_table(table: "pd.DataFrame", sized: bool = False) -> "pd.DataFrame":
    """One of a plan's tables, with each pool's layout in one cell. Rows that are `sized` for a
    rate differ in their GPUs and their bill, and not in their throughput."""
    rows, headings = table.to_dict("records"), dict(_HEADINGS)
    if sized:
        del headings["requests_per_s"], headings[_Y]
        headings = {"max_request_rate": "most req/s", **headings, "dollars_per_hour": "$/h"}
    figures = [key for key in headings if key in table]
    short = table[["batch", *figures]].rename(columns=headings)
    short.insert(0, "replicas", [replicas(row) for row in rows])
    if (table["pools"] == "separate").any():
        apart = [replicas(row, "prefill_") if row["pools"] == "separate" else "" for row in rows]
        short.insert(1, "separate prefill pool", apart)
    if sized:
        short.insert(0, "GPUs", table["gpus"])
    if table["system"].nunique() > 1:
        short.insert(0, "system", table["system"])
    return short


def _plot_batches(plan: BatchPlan, ax: "Axes") -> "Axes":
    front = plan.front[
        plan.front["latency_ms"] <= 4 * max(plan.latency_ms, plan.front["latency_ms"].min())
    ]
    sizes = front.groupby([front["system"], front["gpus"] // front["replicas"]], sort=False)
    for index, (_, rows) in enumerate(sizes):
        first = rows.iloc[0]
        label = f"{first['gpus'] // first['replicas']} of {first['system']}"
        paint = style.series(index, markersize=1.5)
        ax.plot(rows["latency_ms"], rows["samples_per_s_per_gpu"], label=label, **paint)
        band(ax, rows, "latency_ms", "samples_per_s_per_gpu", paint["color"])
    target = f"target, {plan.latency_ms:g} ms"
    ax.axvline(plan.latency_ms, color=style.MUTED, ls="--", linewidth=0.8, label=target)
    for _, row in plan.best.head(1).iterrows():
        label = f"fewest GPUs: batch {row['batch']:,}"
        ax.scatter(row["latency_ms"], row["samples_per_s_per_gpu"], label=label, **style.RING)
    ax.set(xscale="log", ylim=(0, None))
    ax.yaxis.set_major_formatter(lambda value, _: style.tick(value))
    style.plain_log_ticks(ax)
    style.legend_below(ax)
    return style.finish(ax, "latency (ms)", "samples/s per GPU", grid="both")


def plot_front(plan: ServingPlan | BatchPlan, ax: "Axes | None" = None) -> "Axes":
    """Throughput per GPU against speed per user, with the TPOT target and the best deployment.
    The layouts that hold most of each front are named."""
    if plan.front.empty:
        raise ConfigError(f"there is no front to draw: the model {plan.limit}")
    ax = style.axes(ax, height_in=2.5)
    if isinstance(plan, BatchPlan):
        return _plot_batches(plan, ax)
    systems, names = list(plan.front["system"].unique()), []
    fronts = plan.front.groupby(["system", "pools"], sort=False)
    for (system, pools), rows in fronts:
        apart, several = pools == "separate", len(systems) > 1
        name = f"{system}, {_POOLS[str(pools)]}" if several else _POOLS[str(pools)]
        index = systems.index(system) if several else int(apart)
        line = style.series(index, markersize=1.5, linewidth=1, linestyle=":" if apart else "-")
        line["marker"] = style.MARKERS[(index + (apart and several)) % len(style.MARKERS)]
        ax.plot(rows[_X], rows[_Y], label=name, **line)
        band(ax, rows, _X, _Y, line["color"])
        layouts = [degrees(row) for row in rows.to_dict("records")]
        longest = sorted(rows.groupby(layouts), key=lambda each: -len(each[1]))
        for layout, own in longest[: max(_MOST_NAMES // len(fronts), 1)]:
            middle = own.iloc[len(own) // 2]
            names.append(style.Name(str(layout), (middle[_X], middle[_Y]), line["color"], len(own)))
    if tpot_ms := plan.tpot_ms or plan.tpot_p99_ms:
        target = f"TPOT target, {tpot_ms:g} ms"
        ax.axvline(1e3 / tpot_ms, color=style.MUTED, ls="--", linewidth=0.8, label=target)
    chosen, name = (plan.best, "best") if len(plan.best) else (plan.nearest_miss, "nearest miss")
    if len(chosen):
        row = chosen.iloc[0]
        ax.scatter(row[_X], row[_Y], label=f"{name}: {number(row[_Y], 3)} per GPU", **style.RING)
    # The front is in closed form, so a replayed deployment may lie a little outside it.
    ax.set_xlim(0, 1.15 * max([*plan.front[_X], *chosen[_X][:1]]))
    ax.set_ylim(0, 1.1 * max([*plan.front[_Y], *chosen[_Y][:1]]))
    style.legend_below(ax)
    timely = plan.ttft_ms is not None and plan.front["ttft_ms"].max() <= plan.ttft_ms
    title = f"TTFT within {plan.ttft_ms:g} ms (good to a factor of two)" if timely else ""
    style.finish(ax, "tokens/s per user", "output tokens/s per GPU", title, grid="both")
    style.name_points(ax, names)
    return ax
