"""`perfmodel calibrate`: fit the constants to measurements."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from perfmodel.cli.options import CalibrationOption, JsonOption
from perfmodel.cli.output import note, print_frame, writing
from perfmodel.cli.validate import ModelsOption


def calibrate(
    tables: Annotated[
        list[Path], Argument(help="Tables of runs or kernels, folders of them, nccl-tests output.")
    ],
    models: ModelsOption = None,
    system: Annotated[
        str | None,
        Option("--system-cfg-file", "-s", metavar="SYSTEM", help="Where nccl-tests ran."),
    ] = None,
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
    from perfmodel.validation import calibration as fitter

    fit = fitter.calibrate(
        *tables, models=models, system=system, calibration=calibration, from_priors=from_priors
    )
    for warning in fit.warnings:
        note(f"warning: {warning}")
    with writing(out):
        fit.save(out)
    shares = fit.errors.iloc[:, 2:].map("{:.1%}".format)
    print_frame(fit.errors if as_json else fit.errors.iloc[:, :2].join(shares), as_json=as_json)
