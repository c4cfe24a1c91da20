"""The pages of many rows: a search, a sweep, and a serving plan."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from perfmodel.errors import ConfigError
from perfmodel.explore.search.criteria import CRITERIA, column_of
from perfmodel.explore.search.training_candidates import LAYOUT_KEYS
from perfmodel.explore.serve.batches import BatchPlan
from perfmodel.explore.serve.plan import ServingPlan
from perfmodel.report import deployments
from perfmodel.report.columns import label, setting, value_text
from perfmodel.report.formatting import gib
from perfmodel.report.plots.rows import fitting
from perfmodel.report.stamps import provenance_of
from perfmodel.report.summary import Grid
from perfmodel.report.web.parts import Page, picture, tiles
from perfmodel.report.web.results import RANGES, cells_of, layout_line, result_page, sentence
from perfmodel.report.web.rows import MOST_ROWS, explorer
from perfmodel.results.result import Result

if TYPE_CHECKING:
    import pandas as pd

# The first column that a table has is what it is judged by. True: more is better.
_THROUGHPUT = {"tokens_per_s_per_gpu": True, "tokens_per_s": True, "samples_per_s": True}
_JUDGED_BY = {
    "cost": dict.fromkeys(("dollars_per_million_tokens", "dollars", "dollars_per_step"), False),
    "energy": dict.fromkeys(("energy_per_token_j", "energy_kwh", "energy_per_step_j"), False),
}
_STEPPED = ("step_time_s", "tokens_per_s", "mfu", "peak_memory_bytes", "days", "dollars")
_SERVED = ("tokens_per_s_per_gpu", "ttft_ms", "tpot_ms", "dollars_per_million_tokens")
_PLANNED = (
    *("role", "system", "gpus", "latency_ms", "samples_per_s_per_gpu", *_SERVED),
    *("dollars_per_hour", "pools", "replicas", "tp", "dp", "ep", "pp", "batch", "prefill_gpus"),
)
_MOST_COLOURS = 10


def table_page(table: "pd.DataFrame", framework: str | None, count: int | None = None) -> Page:
    """Return the page of a search or a sweep. `table` may be the `leading` rows of `count`."""
    made, count = provenance_of(table), count or len(table)
    is_search, kept = "search" in made, leading(table)
    page = Page(kind="", title=_title(made), provenance=made, answer=["No row is legal and fits."])
    if len(usable := kept[_usable(kept)]) and _judge(table):
        row = usable[:1].to_dict("records")[0]
        result = _rerun(made, usable.index[:1].tolist()[0], row)
        page = _of_row(page, row, result, framework)
        best = _best_layout(table, made) if is_search else _best_point(table, made, row, count)
        layout = [layout_line(result), result.bottleneck] if result else []
        page = replace(page, answer=[best, *layout, *_close_calls(table)])
    elif is_search:
        page = replace(page, answer=list(_nearest_miss(table.attrs)))
    rejected = Grid(("layouts left out", "count"), [])
    rejected.rows.extend((why, f"{x:,}") for why, x in table.attrs.get("rejected", {}).items())
    return replace(
        page,
        kind="Search" if is_search else "Sweep" if "over" in made else "Table",
        warnings=list(dict.fromkeys([*table.attrs.get("warnings", ()), *page.warnings])),
        rows=_explorer(kept, made, count) if len(kept) else None,
        details=[*page.details, *[rejected] * bool(rejected.rows)],
    )


def leading(table: "pd.DataFrame") -> "pd.DataFrame":
    """Return the rows that a page holds, the best first. A search's are in that order already."""
    import numpy as np

    if "search" in provenance_of(table) or not (judge := _judge(table)):
        return table[:MOST_ROWS]
    scores = table[judge[0]].to_numpy(float) * (-1 if judge[1] else 1)
    return table.iloc[np.lexsort((scores, ~_usable(table)))[:MOST_ROWS]]


def _usable(table: "pd.DataFrame") -> "pd.Series":
    return fitting(table) & (table["valid"].astype(bool) if "valid" in table else True)


def _judge(table: "pd.DataFrame") -> tuple[str, bool] | None:
    """Return the column by which a sweep's rows are ranked, and whether more is better."""
    by = provenance_of(table).get("best", "time")
    own = _JUDGED_BY.get(by, {}) if by in CRITERIA else dict(filter(None, [column_of(by)]))
    ways = (own | _THROUGHPUT | {"step_time_s": False} | own).items()
    return next((x for x in ways if x[0] in table and table[x[0]].notna().any()), None)


def _title(made: Mapping[str, Any], counted: bool = True) -> str:
    def named(kind: str, config: Mapping[str, Any]) -> str:
        gpu = config.get("gpu")
        if not counted and isinstance(gpu, str):
            return gpu
        plain = f"{config.get('num_devices', '')} {gpu if isinstance(gpu, str) else 'GPUs'}"
        return str(config.get("name") or (plain.strip() if kind == "system" else "a model"))

    if not made.keys() & {"model", "system", "over"}:
        return "A table of predictions"
    systems = made.get("systems") or ([made["system"]] if "system" in made else [])
    model = named("model", made["model"]) if "model" in made else "Several models"
    return f"{model} on {', '.join(named('system', x) for x in systems) or 'several systems'}"


def _rerun(made: Mapping[str, Any], place: object, row: Mapping[str, Any]) -> Result | None:
    """Return a row's whole prediction. A table that was stored, or edited, may not give it."""
    rerun = getattr(made, "rerun", None)
    try:
        result: Result | None = rerun(place, row) if rerun and isinstance(place, int) else None
    except (ConfigError, IndexError):
        return None
    checked = row.keys() & {"step_time_s", "peak_memory_bytes"}
    same = result and all(math.isclose(row[x], getattr(result, x), rel_tol=1e-6) for x in checked)
    return result if same else None


def _of_row(page: Page, row: Mapping[str, Any], result: Result | None, name: str | None) -> Page:
    """Return the page with what is known of its best row."""
    if result is None:
        ranged = any(str(key).endswith("_low") for key in row)
        return replace(page, tiles=tiles(row), assumptions=[RANGES] * ranged)
    cells, whole = cells_of(result), result_page(result, name)
    for key in (key for key in row.keys() & cells.keys() if isinstance(row[key], float)):
        if not math.isclose(row[key], cells[key] or 0, rel_tol=0.01):
            cells |= {f"{key}_low": None, f"{key}_high": None}  # they are of another figure
    cells |= row
    return replace(whole, title=page.title, provenance=page.provenance, tiles=tiles(cells))


def _best_layout(table: "pd.DataFrame", made: Mapping[str, Any]) -> str:
    asked = made["search"]
    rules = " and ".join([f"{asked['margin']:.0%} of memory to spare", *asked["where"]])
    tried = f" of {table.attrs['candidates']:,} candidates" if "candidates" in table.attrs else ""
    if table.index[0] != 0:
        return f"The first of these rows from a search by {asked['by']}, with {rules}."
    return f"The best by {asked['by']}{tried}, with {rules}."


def _best_point(
    table: "pd.DataFrame", made: Mapping[str, Any], row: Mapping[str, Any], count: int
) -> str:
    column, more = _judge(table) or ("", False)
    point = ", ".join(f"{x} = {_exact(row[x])}" for x in made.get("over", ()) if x in row)
    best = f"the {'highest' if more else 'lowest'} {label(column)}"
    return f"Of {count:,} points, this has {best} among those that fit{f': {point}' * bool(point)}."


def _exact(value: Any) -> str:
    return f"{value:,.10g}" if isinstance(value, float) else str(value)


def _close_calls(table: "pd.DataFrame") -> Iterator[str]:
    if "too_close_to_call" not in table or (close := table["too_close_to_call"].sum()) < 2:
        return
    line = f"At least {close:,} layouts are too close to call."
    for place in table.index[table["preferred"]][:1]:
        line += f" Row {table.index.get_loc(place) + 1} is preferred."
    yield line


def _nearest_miss(found: Mapping[Any, Any]) -> Iterator[str]:
    yield "No layout is legal, fits and meets the constraints."
    if miss := found.get("nearest_miss"):
        needs, has = gib(miss["peak_memory_bytes"]), gib(miss["capacity_bytes"])
        yield f"The nearest miss needs {needs} of each GPU's {has}."
    if fewest := found.get("fewest_gpus"):
        yield f"The fewest GPUs that would do: {fewest:,}."


def _explorer(table: "pd.DataFrame", made: Mapping[str, Any], count: int) -> dict[str, Any]:
    swept = [name for name in made.get("over", ()) if name in table]
    sides = ("rollout.", "train.", "placement")
    layout = [x for x in table if x in LAYOUT_KEYS or str(x).startswith(sides)]
    varied = [x for x in (*swept, *layout) if table[x].nunique(dropna=False) > 1]
    served, judge = "tpot_ms" in table, _judge(table)
    figures = [*(judge or ())[:1], *(_SERVED if served else _STEPPED)]
    figures = [x for x in dict.fromkeys(figures) if x in table and table[x].notna().any()]
    flags = [x for x in ("fits", "reason") if x in table and not _usable(table).all()]
    shown = [*swept, *figures, *varied, *flags] if judge else [*swept, *table][:12]
    numeric = [x for x in dict.fromkeys([*shown, *table]) if table[x].dtype.kind in "iuf"]
    usual = "tokens_per_s_per_user" if served else "peak_memory_bytes"
    x = max((x for x in swept if x in numeric), key=lambda x: table[x].nunique(), default=usual)
    x = x if x in table else next(iter(numeric), None)
    y = judge[0] if judge else next(reversed(numeric), None)
    colour = next((c for c in varied if c != x and table[c].nunique() <= _MOST_COLOURS), None)
    caption = f"{count:,} row{'s' * (count != 1)}{', the best first' * bool(judge)}."
    if count > len(table):
        which = "best" if judge else "first"
        caption = f"The {which} {len(table):,} of {count:,} rows, which is all that a page holds."
    caption += " A cross marks a row that does not fit, or is not valid." * bool(flags)
    return explorer(table, shown, (x, y, colour), caption)


def plan_page(plan: ServingPlan | BatchPlan, framework: str | None) -> Page:
    import pandas as pd

    made = provenance_of(plan)
    title = _title(made, counted=not plan.request_rate)  # a rate settles how many GPUs there are
    page, answer = Page(kind="", title=title, provenance=made), [sentence(plan.limit)]
    for row in plan.best[:1].to_dict("records"):
        page, answer = _of_row(page, row, _rerun(made, 0, row), framework), [_deployment(row)]
    for row in plan.nearest_miss[:1].to_dict("records"):
        page = replace(page, tiles=tiles(row), assumptions=["The figures are the nearest miss's."])
    asked = made.get("serve", {})
    if targets := [setting(x, asked[x]) for x in asked if x.endswith("_ms")]:
        answer.append(f"Targets: {', '.join(targets)}.")
    if plan.request_rate:
        answer.append(f"It is sized for {plan.request_rate:,.4g} requests/s.")
    drawn = []
    if len(plan.front):
        drawn.append(picture("What each speed costs in throughput", deployments.plot_front(plan)))
    if isinstance(plan, ServingPlan) and plan.hourly is not None:
        answer.append(deployments.hourly_summary(plan.hourly))
        drawn.append(picture("GPUs, hour by hour", deployments.plot_hourly(plan)))
    roles = {"best": plan.best, "nearest miss": plan.nearest_miss, "front": plan.front}
    found = [table.assign(role=role) for role, table in roles.items() if len(table)]
    return replace(
        page,
        kind="Deployment",
        answer=answer,
        tables=_caching(plan),
        warnings=list(dict.fromkeys([*plan.warnings, *page.warnings])),
        pictures=[*drawn, *page.pictures],
        rows=_deployments(pd.concat(found, ignore_index=True)[:MOST_ROWS]) if found else None,
    )


def _deployment(row: Mapping[str, Any]) -> str:
    if "pools" not in row:
        pools = f"{row['replicas']:,} x {row['gpus'] // row['replicas']:,} GPUs"
    elif row["pools"] == "separate":
        prefill, decode = deployments.replicas(row, "prefill_"), deployments.replicas(row)
        pools = f"{prefill} to prefill and {decode} to decode"
    else:
        pools = deployments.replicas(row)
    return f"The best deployment is {pools} of {row['system']}, with a batch of {row['batch']:,}."


def _caching(plan: ServingPlan | BatchPlan) -> dict[str, Grid]:
    if isinstance(plan, BatchPlan) or plan.caching is None or len(plan.caching) < 2:
        return {}
    short = deployments.caching_table(plan.caching)
    rows = [tuple(value_text("", x) for x in row) for row in short.itertuples(index=False)]
    return {"Each router and host tier": Grid(tuple(short.columns), rows)}


def _deployments(table: "pd.DataFrame") -> dict[str, Any]:
    known = (name for name in _PLANNED if name in table and table[name].notna().any())
    shown = [x for x in known if x not in ("system", "dp", "ep", "pp") or table[x].nunique() > 1]
    axes = ("tokens_per_s_per_user", "tokens_per_s_per_gpu")
    axes = axes if axes[0] in table else ("latency_ms", "samples_per_s_per_gpu")
    caption = "The best deployments, and then the front of throughput against speed."
    return explorer(table, shown, (*axes, "role"), caption)
