"""`perfmodel calibrate`: fit the constants to measurements."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from perfmodel.cli import options
from perfmodel.cli.options import CalibrationOption, JsonOption
from perfmodel.cli.output import note, print_frame, writing
from perfmodel.cli.profile import StepsOption, TracedSystemOption, traced_job
from perfmodel.cli.validate import ModelsOption


def calibrate(
    tables: Annotated[
        list[Path],
        Argument(help="Tables of runs or kernels, nccl-tests output, traces, or folders."),
    ],
    models: ModelsOption = None,
    model: options.ModelOption = "",
    system: TracedSystemOption = "",
    task: options.TaskOption = "",
    files: options.FromOption = None,
    settings: options.SetOption = None,
    steps: StepsOption = None,
    out: Annotated[
        Path, Option("--out", metavar="FILE", help="The file for --calibration.")
    ] = Path("calibration.json"),
    calibration: CalibrationOption = None,
    from_priors: Annotated[
        bool, Option("--from-priors", help="Start afresh, as the shipped constants did.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Fit the constants to your cluster. Shows the error before and after."""
    from perfmodel.profiles.inputs import Traces, set_apart
    from perfmodel.validation import calibration as fitter

    others, traces = set_apart(tables, Traces(steps=steps))
    first = next(iter(traces.profiles), None)
    job = traced_job(first, model, system, task, files, settings)
    how: dict[str, Any] = {"calibration": calibration, "from_priors": from_priors}
    fit = fitter.calibrate(*others, *traces.profiles, models=models, **job, **how)
    for warning in fit.warnings:
        note(f"warning: {warning}")
    with writing(out):
        fit.save(out)
    shares = fit.errors.iloc[:, 2:].map("{:.1%}".format)
    print_frame(fit.errors if as_json else fit.errors.iloc[:, :2].join(shares), as_json=as_json)
