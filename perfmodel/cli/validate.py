"""`perfmodel validate`: predictions against measured runs."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from perfmodel.cli.options import CalibrationOption, FormatOption, JsonOption, OutOption
from perfmodel.cli.output import note, print_frame, print_json, show, write_figure, write_table
from perfmodel.report.formatting import shorten

ModelsOption = Annotated[
    Path | None,
    Option("--models", metavar="DIR", help="The rows' configs. Default: models/ beside the table."),
]

_SCORES = {
    "error": "Error, family mean",
    "moe_error": "  of MoE rows",
    "memory_error": "Peak memory error",
    "power_error": "Error in a GPU's watts",
    "oom_caught": "Out of memory, foreseen",
    "completed_fit": "Completed, said to fit",
    "kv_within_gib": "KV cache within 1 GiB a GPU",
    "refusals_caught": "Refused to start, foreseen",
    "started_fit": "Started, said to fit",
    "regret": "Regret over sweeps",
    "ttft_within_2x": "Loaded TTFT within 2x",
    "ttft_p99_within_2x": "p99 TTFT within 2x, unsaturated",
    **{
        f"{name}_p{share}_error": f"Error of p{share} {name.upper()}"
        for name in ("ttft", "tpot", "itl")
        for share in (50, 99)
    },
    "in_range": "Inside the 80% range",
}
_REASONS_SHOWN = 5
_OF_A_PHASE = "_median_error"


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
    from perfmodel.report.text import Facts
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
    missed = rows[rows["reason"] != ""].head(_REASONS_SHOWN).itertuples()
    reasons = [shorten(f"Not predicted, {row.id}: {row.reason}", 200) for row in missed]
    if as_json:
        families = found.families.astype(object).where(found.families.notna(), None)
        print_json({"kind": found.kind, **scores, "families": families.to_dict("records")})
        for reason in reasons:
            note(reason)
        return
    show(f"Predicted {scores['predicted']:,} of {scores['rows']:,} {found.kind} runs")
    if len(found.families):
        shares = found.families.iloc[:, 2:].map("{:.1%}".format, na_action="ignore")
        print_frame(found.families.iloc[:, :2].join(shares))
        show("")
    phases = {
        x: f"  {x.removesuffix(_OF_A_PHASE)}, median" for x in scores if x.endswith(_OF_A_PHASE)
    }
    names = {"error": "", **phases} | _SCORES
    show(Facts({text: f"{scores[key]:.1%}" for key, text in names.items() if key in scores}))
    for reason in reasons:
        show(reason)
