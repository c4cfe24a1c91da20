"""A serving plan, as a short table and as its front."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from perfmodel.errors import ConfigError
from perfmodel.explore.serve.batches import BatchPlan
from perfmodel.explore.serve.plan import ServingPlan
from perfmodel.report import style
from perfmodel.report.formatting import dollars, number
from perfmodel.report.plots.marks import band
from perfmodel.report.plots.names import Name, name_points
from perfmodel.report.stamps import stamped

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

_X, _Y, _COST = "tokens_per_s_per_user", "tokens_per_s_per_gpu", "dollars_per_million_tokens"
_MOST_NAMES = 12  # of layouts, over all the fronts of a figure
_POOLS = {"together": "together", "separate": "separate pools"}
_HEADINGS = {
    "requests_per_s": "req/s",
    "ttft_ms": "TTFT ms",
    "ttft_p99_ms": "p99",
    "tpot_ms": "TPOT ms",
    "tpot_p99_ms": "p99 ",
    _Y: "tok/s/GPU",
    _COST: "$/M tok",
}
_BATCH_HEADINGS = {
    **{"system": "system", "gpus": "GPUs", "dollars_per_hour": "$/h", "latency_ms": "latency ms"},
    **{"samples_per_s": "samples/s", "samples_per_s_per_gpu": "a GPU"},
}


def degrees(row: Mapping[Any, Any], prefix: str = "") -> str:
    """One replica in words: 'tp4 pp2'."""
    words = [f"{k}{row[prefix + k]}" for k in ("tp", "dp", "ep", "pp") if row[prefix + k] > 1]
    switches = [name for name in ("microbatch", "eplb") if row[f"{prefix}enable_{name}"]]
    return " ".join([*(words or ["tp1"]), *switches])


def replicas(row: Mapping[Any, Any], prefix: str = "") -> str:
    """One pool in words: '2 x 8 GPUs (tp4 pp2)'."""
    gpus = row[f"{prefix}replica_gpus"]
    return f"{row[prefix + 'replicas']} x {gpus} GPU{'s' * (gpus > 1)} ({degrees(row, prefix)})"


def _cache_columns(table: "pd.DataFrame") -> dict[str, Any]:
    if "router" not in table:
        return {}
    hits = table["cache_hit_rate"].map("{:.0%}".format)
    return {
        "router": table["router"],
        "host GiB": table["kv_offload_gib"].round().astype(int),
        "hits": hits,
    }


def caching_table(table: "pd.DataFrame") -> "pd.DataFrame":
    """A plan's `caching`, under short headings."""
    figures = table[[key for key in _HEADINGS if key in table]].rename(columns=_HEADINGS)
    first = {"system": table["system"]} if table["system"].nunique() > 1 else {}
    first |= {"GPUs": table["gpus"], **_cache_columns(table)}
    short = figures.assign(**first)[[*first, *figures.columns]]
    return short.assign(holds=table["holds"].map({True: "yes", False: "no"}))


def hourly_summary(table: "pd.DataFrame") -> str:
    """A plan's `hourly`, in a sentence or two."""

    def spent(prefix: str) -> str:
        hours = f"{(table[prefix + 'gpus'] * table['duration_s']).sum() / 3600:,.1f} GPU-hours"
        cost = table[prefix + "dollars"].sum() if "dollars" in table else 0
        return f"{hours} and {dollars(cost)}" if cost else hours

    said = [
        f"Scaled hour by hour, it takes {table['gpus'].min()} to {table['gpus'].max()} GPUs, "
        f"{spent('')}; the fixed {table['fixed_gpus'].iloc[0]} take {spent('fixed_')}."
    ]
    if short := int((table["gpus"] > table["fixed_gpus"]).sum()):
        said.append(f"They meet the targets over the whole trace, but not in {short} of its hours.")
    if missed := int((~table["holds"]).sum()):
        said.append(f"In {missed} of the hours twice as many would miss, so the fixed stay.")
    return " ".join(said)


@stamped
def plot_hourly(plan: ServingPlan, ax: "Axes | None" = None) -> "Axes":
    """The GPUs that each hour of a trace needs, beside the fixed fleet."""
    if (table := getattr(plan, "hourly", None)) is None:
        raise ConfigError("plot_hourly needs a plan that meets its targets on a trace over an hour")
    ax = style.axes(ax, height_in=2.2)
    edges = [0, *(table["duration_s"].cumsum() / 3600)]
    for index, (prefix, name) in enumerate((("", "hour by hour"), ("fixed_", "fixed"))):
        cost = table[prefix + "dollars"].sum() if "dollars" in table else 0
        label = f"{name}: {dollars(cost)}" if cost else name
        paint = {"color": style.series(index)["color"], "linestyle": "--" if prefix else "-"}
        ax.stairs(table[prefix + "gpus"], edges, baseline=None, label=label, linewidth=1.2, **paint)
    ax.set(xlim=(0, edges[-1]), ylim=(0, 1.15 * table[["gpus", "fixed_gpus"]].max(axis=None)))
    ax.locator_params(axis="y", integer=True)
    style.legend_below(ax)
    return style.finish(ax, "hours into the trace", "GPUs", grid="both")


def short_table(table: "pd.DataFrame", sized: bool = False) -> "pd.DataFrame":
    """One of a plan's tables, with each pool's layout in one cell. Rows that are `sized` for a
    rate differ in their GPUs and their bill, and not in their throughput."""
    rows, headings = table.to_dict("records"), {_Y: "", _COST: ""} | _HEADINGS
    if sized:
        del headings["requests_per_s"], headings[_Y]
        first = {"gpus": "GPUs", "dollars_per_hour": "$/h", "max_request_rate": "most req/s"}
        headings = first | headings
    short = table[[key for key in headings if key in table]].rename(columns=headings)
    short["replicas"] = [replicas(row) for row in rows]
    if (table["pools"] == "separate").any():
        apart = [replicas(row, "prefill_") if row["pools"] == "separate" else "" for row in rows]
        short["separate prefill pool"] = apart
    short = short.assign(**_cache_columns(table), batch=table["batch"])
    if table["system"].nunique() > 1:
        short.insert(0, "system", table["system"])
    return short


def batch_table(table: "pd.DataFrame") -> "pd.DataFrame":
    """One of a `BatchPlan`'s tables, under short headings."""
    names = [key for key in _BATCH_HEADINGS if key in table]
    return table[[*names, *table.columns.drop(names)]].rename(columns=_BATCH_HEADINGS)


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


@stamped
def plot_front(plan: ServingPlan | BatchPlan, ax: "Axes | None" = None, by: str = "gpus") -> "Axes":
    """Throughput per GPU against speed per user, with the TPOT target and the best deployment; or
    `by` cost, dollars a million tokens. The layouts that hold most of a front are named once."""
    if plan.front.empty:
        raise ConfigError(f"there is no front to draw: the model {plan.limit}")
    if by not in ("gpus", "cost"):
        raise ConfigError(f"by = {by!r}: must be gpus or cost")
    if by == "cost" and (_COST not in plan.front or plan.front[_COST].isna().all()):
        raise ConfigError("a front by cost needs a language model, and a price_per_gpu_hour")
    ax, y = style.axes(ax, height_in=2.5), _COST if by == "cost" else _Y
    if isinstance(plan, BatchPlan):
        return _plot_batches(plan, ax)
    systems, names = list(plan.front["system"].unique()), []
    fronts = plan.front.dropna(subset=y).groupby(["system", "pools"], sort=False)
    for (system, pools), rows in fronts:
        apart, several = pools == "separate", len(systems) > 1
        name = f"{system}, {_POOLS[str(pools)]}" if several else _POOLS[str(pools)]
        index = systems.index(system) if several else int(apart)
        line = style.series(index, markersize=1.5, linewidth=1, linestyle=":" if apart else "-")
        line["marker"] = style.MARKERS[(index + (apart and several)) % len(style.MARKERS)]
        ax.plot(rows[_X], rows[y], label=name, **line)
        band(ax, rows, _X, y, line["color"])
        layouts = [degrees(row) for row in rows.to_dict("records")]
        longest = sorted(rows.groupby(layouts), key=lambda each: -len(each[1]))
        for layout, own in longest[: max(_MOST_NAMES // len(fronts), 1)]:
            middle, text = own.iloc[len(own) // 2], f"{layout}{' decode' * apart}"
            names.append(Name(text, (middle[_X], middle[y]), line["color"], len(own)))
    if tpot_ms := plan.tpot_ms or plan.tpot_p99_ms:
        target = f"TPOT target, {tpot_ms:g} ms"
        ax.axvline(1e3 / tpot_ms, color=style.MUTED, ls="--", linewidth=0.8, label=target)
    chosen, name = (plan.best, "best") if len(plan.best) else (plan.nearest_miss, "nearest miss")
    for _, row in (chosen := chosen.dropna(subset=y)[:1]).iterrows():
        value = dollars(row[y]) if by == "cost" else f"{number(row[y], 3)} per GPU"
        ax.scatter(row[_X], row[y], label=f"{name}: {value}", **style.RING)
    # The front is in closed form, so a replayed deployment may lie a little outside it.
    ax.set_xlim(0, 1.15 * max([*plan.front[_X], *chosen[_X][:1]]))
    if by == "cost":  # the quickest end costs a hundred times the cheapest
        ax.set_yscale("log")
        style.plain_log_ticks(ax)
    else:
        ax.set_ylim(0, 1.1 * max([*plan.front[_Y], *chosen[_Y]]))
    style.legend_below(ax)
    timely = plan.ttft_ms is not None and plan.front["ttft_ms"].max() <= plan.ttft_ms
    title = f"TTFT within {plan.ttft_ms:g} ms (good to a factor of two)" if timely else ""
    measure = "$ a million output tokens" if by == "cost" else "output tokens/s per GPU"
    style.finish(ax, "tokens/s per user", measure, title, grid="both")
    name_points(ax, names)
    return ax
