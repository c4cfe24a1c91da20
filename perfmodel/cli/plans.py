"""What `perfmodel search` prints for an RL task: the best plan of each placement."""

from typing import TYPE_CHECKING, Any

from perfmodel.arrays import GIB
from perfmodel.cli.output import print_frame, show
from perfmodel.report.formatting import dollars, number

if TYPE_CHECKING:
    import pandas as pd

_SHOWN = 10
_SHORT = {"max_num_tokens": "tokens", "micro_batch": "mb", "max_num_seqs": "seqs"}
_DEGREES = ("tp", "cp", "dp", "ep", "pp")


def show_plans(table: "pd.DataFrame", heading: str, devices: int, asked: list[str]) -> None:
    if not len(table):
        return
    show(f"{heading}\n")
    table = table.assign(GPUs=[_placement(row, devices) for row in table.to_dict("records")])
    best = table.drop_duplicates("GPUs").head(_SHOWN)
    rows = best.to_dict("records")
    shown = best[["GPUs"]].assign(
        step_s=best["step_time_s"].map(lambda time_s: number(time_s, 3)),
        idle=best["waiting_share"].map("{:.0%}".format),
        GiB=(best["peak_memory_bytes"] / GIB).map("{:.0f}".format),
    )
    if "days" in best:
        shown["days"] = best["days"].map(lambda days: number(days, 3))
    for name, label in ("dollars", "cost"), ("dollars_per_step", "$/step"):
        if name in best and "cost" not in shown:
            shown[label] = best[name].map(dollars, na_action="ignore")
    shown = shown.join(best[[x for x in asked if x in best and x not in shown]])
    layouts = {side: [_layout(row, side) for row in rows] for side in ("rollout", "train")}
    print_frame(shown.assign(**layouts), break_at="rollout")
    show("\nGPUs are rollout + train. Each row is its split's best; --out has the others.")


def _placement(row: dict[Any, Any], devices: int) -> str:
    if row["placement"] == "colocated":
        return "all, offload" if row["offload_between_phases"] else "all"
    own = int(row["rollout.num_devices"])
    return f"{own} + {devices - own}"


def _layout(row: dict[Any, Any], side: str) -> str:
    sizes = {key: row.get(f"{side}.{key}", 1) for key in (*_DEGREES, *_SHORT)}
    sizes.pop("dp" if side == "train" else "cp")
    parts = [f"{_SHORT.get(key, key)} {size:.0f}" for key, size in sizes.items() if size > 1]
    parts += ["recompute"] if row.get(f"{side}.recompute", "none") != "none" else []
    return " ".join(parts) or "tp 1"
