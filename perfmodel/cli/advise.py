"""`perfmodel advise`: what to change, and why a run was slow."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from perfmodel.cli import options
from perfmodel.cli.output import print_frame, print_json, show, warn
from perfmodel.cli.profile import StepsOption, show_comparison, traced_job
from perfmodel.errors import ConfigError
from perfmodel.report.formatting import duration, gib, number


def advise(
    model: options.ModelOption = options.DEFAULT_MODEL,
    system: options.SystemOption = options.DEFAULT_SYSTEM,
    task: options.TaskOption = options.DEFAULT_TASK,
    files: options.FromOption = None,
    settings: options.SetOption = None,
    measured: Annotated[
        float | None,
        Option(metavar="X", help="The real step in seconds, or TPOT in ms. Default: the log's."),
    ] = None,
    experiment: Annotated[
        float | None, Option(metavar="X", help="The same, from the experiment that this proposed.")
    ] = None,
    traces: Annotated[
        list[Path] | None,
        Option("--profile", metavar="TRACE", help="The run's trace or folder. May be repeated."),
    ] = None,
    steps: StepsOption = None,
    top: Annotated[int, Option(metavar="N", help="How many changes to give.")] = 10,
    cost_model: options.CostModelOption = None,
    calibration: options.CalibrationOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Rank what to change in a job, and why a run was slow."""
    from perfmodel.advice import changes
    from perfmodel.arrays import GIB
    from perfmodel.cli.configs import load_job

    profile, logged = None, dict[str, float]()
    if traces:
        from perfmodel.profiles.profile import read_profile

        profile = read_profile(*traces, steps=steps)
        defaults = options.DEFAULT_MODEL, options.DEFAULT_SYSTEM, options.DEFAULT_TASK
        model, system, task = ("" if x in defaults else x for x in (model, system, task))
        if "model" not in (job := traced_job(profile, model, system, task, files, settings)):
            raise ConfigError("--profile needs the job that it ran: give -m and -t, or --from")
        configs = job["model"], job["system"], job["task"]
    elif steps is not None:
        raise ConfigError("--steps counts those of a trace; give one with --profile")
    else:
        configs, logged = load_job(model, system, task, files, settings)
    asked: dict[str, Any] = {"experiment": experiment, "top": top, "calibration": calibration}
    real = measured if measured is not None else logged or None
    table = changes.advise(*configs, measured=real, profile=profile, cost_model=cost_model, **asked)
    advice = table.attrs
    if as_json:
        print_json({**advice, "changes": table.to_dict("records")})
        return
    verdict = "fits" if advice["fits"] else "does not fit"
    sizes = f"{duration(advice['step_time_s'])} a step, {gib(advice['peak_memory_bytes'])}"
    show(f"As it is: {sizes}; it {verdict}.")
    if profile:
        _show_profile(advice)
    elif "explanations" in advice:
        _show_gap(advice)
    if table.empty:
        what = "single change helps" if advice["fits"] else "few changes make it fit"
        show(f"No {what}; try `perfmodel search`.")
    else:
        short = table[["change"]].assign(
            time=(-table["time_gain"]).map("{:+z.1%}".format),
            GiB=(-table["memory_gain_bytes"] / GIB).map("{:+z.1f}".format),
            memory=table["verdict"].replace("fits", ""),
            numerics=table["changes_numerics"].map({True: "differ", False: ""}),
            flag=table["flag"],
        )
        print_frame(short.loc[:, (short != "").any()])
    if advice.get("explanations") and not profile:
        _show_faults(advice)
    warn(advice["warnings"])


def _show_profile(advice: dict[str, Any]) -> None:
    import pandas as pd

    show("That, and the changes below, are calibrated on the profile. Before that:\n")
    show_comparison(pd.DataFrame(advice["parts"]), advice["largest_gap"])
    for row in advice["explanations"]:
        show(f"- {duration(row['lost_s'], 3)}: {row['explanation']}; {row['experiment']}.")
    show("")


def _show_gap(advice: dict[str, Any]) -> None:
    real, predicted = number(advice["measured"]), number(advice["predicted"])
    show(f"{advice['figure']} is {real} measured, and {predicted} predicted.")
    ends = " to ".join(map(number, advice["range"] or ()))
    if advice["within_range"]:
        show(f"That is inside the 80% range, {ends}: it may well be the prediction's own error.")
    elif ends:
        show(f"That is outside the 80% range, {ends}, as one sound run in five is.")
    if not (advice["explanations"] or advice["within_range"]):
        show("No fault that perfmodel knows would explain it; check the job's keys.")


def _show_faults(advice: dict[str, Any]) -> None:
    import pandas as pd

    figure, rows = advice["figure"], advice["explanations"]
    still = " all the same" if advice["within_range"] else ""
    show(f"\nIf a fault slows the run{still}, each of these alone would explain it:")
    table = pd.DataFrame(rows).assign(chance=lambda rows: rows["chance"].map("{:.0%}".format))
    names = {figure: "gives", "experiment": "to check it"}
    print_frame(table[["explanation", "chance", figure, "experiment"]].rename(columns=names))
    if advice["experiment"]:
        keys = " ".join(f"{key}={value}" for key, value in advice["experiment"].items())
        outcomes = ", ".join(f"{number(x['then'])} for {x['cause']}" for x in rows if x["then"])
        show(f"To tell them apart, run with {keys}: expect {outcomes}. Pass it as --experiment.")
