"""A validation's scores and a fit's errors, in words."""

from typing import TYPE_CHECKING

from perfmodel.report.formatting import shorten
from perfmodel.report.page import Page
from perfmodel.report.tables import Column, frame_columns
from perfmodel.validation.calibration import Fit
from perfmodel.validation.scoring import Validation

if TYPE_CHECKING:
    import pandas as pd

_SCORES = {
    "error": "Error, family mean",
    "moe_error": "  of MoE rows",
    "memory_error": "Peak memory error",
    "power_error": "Error in a GPU's watts",
    "cap_error": "Error in a cap's effect on speed",
    "cap_power_error": "Error in its effect on watts",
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


def validation_page(found: Validation) -> Page:
    scores = found.scores
    phases = {
        x: f"  {x.removesuffix(_OF_A_PHASE)}, median" for x in scores if x.endswith(_OF_A_PHASE)
    }
    names = {"error": "", **phases} | _SCORES
    return Page(
        f"Predicted {scores['predicted']:,} of {scores['rows']:,} {found.kind} runs",
        {text: f"{scores[key]:.1%}" for key, text in names.items() if key in scores},
        [_with_shares(found.families)] if len(found.families) else [],
        "\n".join(not_predicted(found)),
        found.warnings,
    )


def not_predicted(found: Validation) -> list[str]:
    missed = found.rows[found.rows["reason"] != ""].head(_REASONS_SHOWN).itertuples()
    return [shorten(f"Not predicted, {row.id}: {row.reason}", 200) for row in missed]


def fit_page(fit: Fit) -> Page:
    tables = [_with_shares(fit.errors)]
    return Page("Errors before and after the fit", tables=tables, warnings=fit.warnings)


def _with_shares(table: "pd.DataFrame") -> list[Column]:
    """A table of a name, a count and then shares."""
    shares = table.iloc[:, 2:].map("{:.1%}".format, na_action="ignore")
    return frame_columns(table.iloc[:, :2].join(shares))
