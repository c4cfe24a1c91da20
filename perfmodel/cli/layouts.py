"""What `perfmodel search` prints: the best layouts, the close calls and the nearest miss."""

import json
import textwrap
from typing import TYPE_CHECKING, Any

from perfmodel.arrays import GIB, integer
from perfmodel.cli.output import print_frame, show, terminal_width, warn
from perfmodel.cli.plans import show_plans
from perfmodel.explore.limits import parse_limits
from perfmodel.explore.search.close_calls import CLOSE
from perfmodel.explore.search.training_candidates import LAYOUT_KEYS, SWITCH_KEYS
from perfmodel.models.structure import Model
from perfmodel.report.formatting import dollars, duration, gib, part_name
from perfmodel.results.chances import SURE
from perfmodel.results.result import Result
from perfmodel.systems.cluster import System
from perfmodel.tasks.case import AnyTask
from perfmodel.tasks.rl.config import RLTask
from perfmodel.tasks.simulate import simulate
from perfmodel.tasks.training.config import Task

if TYPE_CHECKING:
    import pandas as pd

_SHOWN = 8
_NOTICEABLE = 0.0005  # of a step: a smaller difference between two layouts is not named
_HEADINGS = {
    "shard_degree": "shard",
    "micro_batch": "mb",
    "world_size": "GPUs",
    "sequence_parallel": "sp",
    "recompute_layers": "layers",
    "pp_schedule": "schedule",
    "pp_balance": "balance",
    "mfu": "MFU",
    "tokens_per_s": "tokens/s",
    "samples_per_s": "samples/s",
    "step_time_s": "step_s",
    "dollars_per_step": "$/step",
    "energy_per_step_j": "J/step",
    "energy_per_token_j": "J/token",
    "tokens_per_s_per_gpu": "tokens/s/GPU",
    "dollars_per_million_tokens": "$/M tokens",
}


def show_search(
    table: "pd.DataFrame",
    configs: tuple[Model, System, AnyTask],
    engine: dict[str, Any],
    by: str,
    margin: float,
    where: list[str] | None,
    rejected: bool,
) -> None:
    if isinstance(configs[2], RLTask):
        devices, asked = integer(configs[1].num_devices), [x.column for x in parse_limits(where)]
        heading = f"{configs[0].name} on {_gpus(devices)}: the best by {by}"
        show_plans(table, heading, devices, [*asked, "bottleneck"])
    elif len(table):
        # Layouts that differ only in these are near twins: show the best of each set.
        twins = ("vpp", "shard_degree", *SWITCH_KEYS)
        main = [key for key in LAYOUT_KEYS if key in table and key not in twins]
        shown = table.drop_duplicates(main).index[:_SHOWN]
        best = table[table.index.isin(shown) | table["preferred"]]
        layouts = best[[key for key in LAYOUT_KEYS if key in best]].to_dict("records")
        tasks = [configs[2].given() | layout for layout in layouts]
        asked = [*(limit.column for limit in parse_limits(where)), "bottleneck"]
        _show_best(best, [simulate(*configs[:2], each, **engine) for each in tasks], by, asked)
        _show_close(table)
    if "nearest_miss" in table.attrs:
        if len(table):
            show("\nWithout offload:")
        _show_miss(table.attrs, integer(configs[1].num_devices), margin)
    _show_rejected(table.attrs, rejected)
    warn(table.attrs["warnings"])


def _show_best(best: "pd.DataFrame", results: list[Result], by: str, asked: list[str]) -> None:
    first = results[0]
    layout = [key for key in LAYOUT_KEYS if key in best and not _is_unused(best[key], key)]
    shared = [key for key in layout if best[key].nunique(dropna=False) == 1]
    show(f"{first.model} on {_gpus(first.num_devices)} of {first.system}: the best by {by}")
    if shared:
        show(f"All have {_listed(best[shared].to_dict('records')[0])}")
    if "tpot_ms" in best:
        figures = ["ttft_ms", "tpot_ms", "tokens_per_s_per_gpu"]
        figures += {"cost": ["dollars_per_million_tokens"], "energy": ["energy_per_token_j"]}.get(
            by, []
        )
    else:
        rate = "tokens_per_s" if "tokens_per_s" in best else "samples_per_s"
        figures = [x for x in ("step_time_s", rate, "mfu", "days", "dollars") if x in best]
        if by != "time" and not (by == "cost" and "dollars" in best):
            figures.append("dollars_per_step" if by == "cost" else "energy_per_step_j")
    figures += [x for x in dict.fromkeys(asked) if x in best and x not in (*layout, *figures)]
    table = best[figures].assign(GiB=(best.peak_memory_bytes / GIB).round(1).map("{:.1f}".format))
    table = table.join(best[[key for key in layout if key not in shared]])
    if "dollars" in table:
        table["dollars"] = table["dollars"].map(dollars, na_action="ignore")
    if "mfu" in table:
        table["mfu"] = table["mfu"].map("{:.1%}".format)
    table["against the best"] = ["", *(_difference(each, first) for each in results[1:])]
    if best["too_close_to_call"].sum() > 1:
        marks = best["too_close_to_call"].map({True: "~", False: ""})
        table.insert(0, "", marks.mask(best["preferred"], "*"))
    show("")
    print_frame(table.rename(columns=_HEADINGS), keys=0)


def _show_close(table: "pd.DataFrame") -> None:
    close = table[table["too_close_to_call"]]
    if len(close) < 2:
        return
    sure = close["chance_better"].notna().all()
    why = f"the first is under {SURE:.0%} sure to beat them" if sure else f"within {CLOSE:.0%}"
    cut_short = len(table) > len(close) == int(table["chance_better"].count())
    show(f"\n{'At least ' * cut_short}{len(close)} layouts are too close to call (~): {why}.")
    first, chosen = (rows.to_dict("records")[0] for rows in (close, close[close["preferred"]]))
    if first["preferred"]:
        show("The first is preferred (*): it is the quickest on a worse network and host.")
        return
    differing = {
        key: chosen[key]
        for key in LAYOUT_KEYS
        if key in chosen and str(chosen[key]) != str(first[key])  # a missing value equals no other
    }
    show(f"Preferred (*, saved by --preferred): as the first, but {_listed(differing)}.")
    ours, theirs = (duration(row["stressed_step_time_s"]) for row in (chosen, first))
    show(f"It is the quickest on a worse network and host: a step of {ours}, the first's {theirs}.")


def _is_unused(column: "pd.Series", key: str) -> bool:
    """Whether it is a switch that no row turns."""
    default = Task.model_fields[key].default if key in SWITCH_KEYS else None
    return bool((column.isna() | (column == default)).all())


def _difference(result: Result, best: Result) -> str:
    """The part of the step that grows most, and the one that shrinks most."""
    ours, theirs = result.breakdown_s, best.breakdown_s
    changes = {part: ours.get(part, 0) - theirs.get(part, 0) for part in ours | theirs}
    ranked = sorted(changes, key=lambda part: -changes[part])
    named = [
        f"{part_name(part, result.domains | best.domains)} {sign}{duration(abs(changes[part]), 2)}"
        for part, sign, direction in ((ranked[0], "+", 1), (ranked[-1], "-", -1))
        if direction * changes[part] > _NOTICEABLE * best.step_time_s
    ]
    return ", ".join(named) or "much the same"


def _show_miss(found: dict[str, Any], devices: int, margin: float) -> None:
    if (miss := found["nearest_miss"]) is None:
        rule = next(iter(found["rejected"]), None)
        show(f"No layout is legal on {_gpus(devices)}." + f" Most fail on: {rule}." * bool(rule))
    else:
        layout = {key: miss["task"][key] for key in LAYOUT_KEYS if key in miss["task"]}
        close = miss["peak_memory_bytes"] <= miss["capacity_bytes"]
        show(f"No layout fits on {_gpus(devices)}" + f" with {margin:.0%} to spare" * close + ".")
        show(
            f"The nearest miss needs {gib(miss['peak_memory_bytes'])} of each GPU's "
            f"{gib(miss['capacity_bytes'])}: {_listed(layout)}"
        )
    fewest = found["fewest_gpus"]
    show(
        f"The fewest GPUs that would do: {fewest:,} (past one node, only whole nodes are tried)"
        if fewest
        else "No larger count that was tried would do."
    )


def _show_rejected(found: dict[str, Any], by_reason: bool) -> None:
    kept = found["candidates"] - sum(found["rejected"].values())
    if not by_reason:
        counted = f"{found['candidates']:,}, of which {kept:,} kept"
        show(f"\nCandidates: {counted}; --rejected says why others lost.")
        return
    counts = {"kept": kept, **found["rejected"]} if kept else found["rejected"]
    show(f"\nCandidates: {found['candidates']:,}")
    width, room = len(f"{found['candidates']:,}"), terminal_width()
    for reason, count in counts.items():
        first = f"  {count:>{width},}  "
        show(textwrap.fill(reason, room, initial_indent=first, subsequent_indent=" " * len(first)))


def _gpus(count: int) -> str:
    return f"{count:,} GPU" + "s" * (count != 1)


def _listed(layout: dict[str, Any]) -> str:
    def written(value: Any) -> str:
        if isinstance(value, list):
            return ",".join(map(str, value))
        return json.dumps(value) if isinstance(value, bool | None) else str(value)

    return ", ".join(f"{key} {written(value)}" for key, value in layout.items())
