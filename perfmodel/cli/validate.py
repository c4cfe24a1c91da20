"""`perfmodel validate`: predictions against measured runs."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from perfmodel.cli.options import CalibrationOption, FormatOption, JsonOption, OutOption
from perfmodel.cli.output import note, print_json, show, write_figure, write_table

ModelsOption = Annotated[
    Path | None,
    Option("--models", metavar="DIR", help="The rows' configs. Default: models/ beside the table."),
]


def validate(
    table: Annotated[
        str | None,
        Argument(
            help="Runs, as CSV or JSON Lines; or perfmodel's own: training (the default), serving "
            "or finetuning."
        ),
    ] = None,
    models: ModelsOption = None,
    out: OutOption = None,
    calibration: CalibrationOption = None,
    leave_one_family_out: Annotated[
        bool, Option("--leave-one-family-out", help="Refit without each family, then score it.")
    ] = False,
    leave_one_source_out: Annotated[
        bool, Option("--leave-one-source-out", help="The same, for each repository or paper.")
    ] = False,
    figures_dir: Annotated[
        Path | None,
        Option("--figures-dir", metavar="DIR", help="Draw predicted against measured here."),
    ] = None,
    figure_format: FormatOption = "png",
    as_json: JsonOption = False,
) -> None:
    """Predict a table of runs, and score those that were measured."""
    from perfmodel.report.plots.accuracy import plot_accuracy
    from perfmodel.report.scores import not_predicted, validation_page
    from perfmodel.report.text import page_text
    from perfmodel.validation import accuracy

    found = accuracy.validate(
        table,
        models=models,
        calibration=calibration,
        leave_one_family_out=leave_one_family_out,
        leave_one_source_out=leave_one_source_out,
    )
    rows, scores = found.rows, found.scores
    for warning in found.warnings:
        note(f"warning: {warning}")
    if out:
        write_table(rows, out)
    if figures_dir and "error" not in scores:
        note("no figure: no scored row has a measured time")
    elif figures_dir:
        unit = "each row's metric" if found.kind in ("serving", "capacity") else "s"
        # Whether the constants saw the user's own runs is not known here.
        fitted = True if accuracy.own_table(table) and calibration is None else None
        in_sample = False if leave_one_family_out or leave_one_source_out else fitted
        figure = plot_accuracy(rows[rows["scored"]], unit=unit, in_sample=in_sample)
        write_figure(figure, figures_dir / f"accuracy.{figure_format}")
    if as_json:
        families = found.families.astype(object).where(found.families.notna(), None)
        print_json({"kind": found.kind, **scores, "families": families.to_dict("records")})
        for reason in not_predicted(found):
            note(reason)
        return
    show(page_text(replace(validation_page(found), warnings=())))
