"""`perfmodel search`: the best layouts for a job."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

from perfmodel.cli import options
from perfmodel.cli.output import note, print_json, warn, write_html, write_table, writing
from perfmodel.cli.progress import search_progress
from perfmodel.errors import ConfigError
from perfmodel.files import replacing


def search(
    model: options.ModelOption,
    system: options.SystemOption = "",
    task: options.TaskOption = "",
    settings: options.SetOption = None,
    by: Annotated[
        Literal["time", "cost", "energy"], Option(case_sensitive=False, help="What to rank by.")
    ] = "time",
    margin: Annotated[
        float, Option(metavar="SHARE", help="Of a GPU's memory, to leave free.")
    ] = 0.1,
    top: Annotated[
        int, Option(min=0, metavar="N", help="Layouts to keep; 0 for all that fit.")
    ] = 1000,
    where: options.WhereOption = None,
    breakdown: options.BreakdownOption = False,
    rejected: Annotated[
        bool, Option("--rejected", help="Count the layouts that lost, for each reason.")
    ] = False,
    save: Annotated[
        Path | None, Option(metavar="FILE", help="Write the winner as a task file.")
    ] = None,
    preferred: Annotated[
        bool,
        Option("--preferred", help="Have --save write the preferred layout, not the first."),
    ] = False,
    out: options.OutOption = None,
    cost_model: options.CostModelOption = None,
    calibration: options.CalibrationOption = None,
    as_json: options.JsonOption = False,
    html: options.HtmlOption = None,
) -> None:
    """Find the best values of the layout keys that a task leaves out.

    To free a key that the task sets, write --set task.tp=null.
    """
    from perfmodel.cli.configs import load_configs
    from perfmodel.cli.layouts import show_search
    from perfmodel.explore.search import run as searching

    if save and out and save.resolve() == out.resolve():
        raise ConfigError(f"--save and --out both name {out}; give each a file of its own")
    if save and save.suffix.lower() == ".toml":
        raise ConfigError(f"--save {save}: a task is written as JSON; end its name in .json")
    if preferred and not save:
        warn(["--preferred has no effect without --save"])
    configs = load_configs(model, system, task, settings)
    engine: dict[str, Any] = {"cost_model": cost_model, "calibration": calibration}
    with search_progress() as progress:
        table = searching.search(
            *configs,
            by=by,
            margin=margin,
            top=top or None,
            where=where,
            breakdown=breakdown,
            progress=progress,
            **engine,
        )
    if out:
        write_table(table, out)
    if save and len(table):
        chosen = table.attrs["preferred" if preferred else "task"]
        with writing(save), replacing(save) as draft:
            draft.write_text(json.dumps(chosen, indent=2) + "\n", encoding="utf-8")
    elif save:
        note(f"{save} was not written, since no layout fits" + " and meets --where" * bool(where))
    write_html(table, html)
    if as_json:
        cells = table.astype(object).where(table.notna(), None)
        print_json({**table.attrs, "layouts": cells.to_dict("records")})
    else:
        show_search(table, configs, engine, by, margin, where, rejected)
