"""The options that commands share."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

from perfmodel.cli.output import warn
from perfmodel.errors import ConfigError
from perfmodel.files import Kind

# MAD-Max's defaults. Where no such file exists, the path names a preset.
DEFAULT_MODEL = "model_cfgs/dlrm/dlrm_a.json"
DEFAULT_SYSTEM = "system_cfgs/zionex/zionex_128.json"
DEFAULT_TASK = "task_cfgs/dlrm/dlrm_train.json"
DEFAULT_FIGURES_DIR = Path("figures")


def _config_option(kind: Kind, help: str) -> Any:
    return Option(f"--{kind}-cfg-file", f"-{kind[0]}", metavar=kind.upper(), help=help)


def _table_name(path: Path | None) -> Path | None:
    if path is not None and path.suffix.lower() not in ("", ".csv", ".parquet"):
        raise ConfigError(f"--out {path}: a table's name must end in .csv or .parquet")
    return path


def _page_name(path: Path | None) -> Path | None:
    if path is not None and path.suffix.lower() not in (".html", ".htm"):
        raise ConfigError(f"--html {path}: a page's name must end in .html")
    return path


def count(text: str) -> int:
    """A whole number as typed: 1000, 1e3 or 1000.0."""
    if not (number := float(text)).is_integer():
        raise ValueError(text)
    return int(number)


ModelOption = Annotated[
    str, _config_option("model", "A preset, a file, or a folder with config.json.")
]
SystemOption = Annotated[str, _config_option("system", "A preset, a file, or GPUs, as in 4xh100.")]
SystemsOption = Annotated[
    list[str], _config_option("system", "A preset, a file, or GPUs, as in 4xh100. May be repeated.")
]
TaskOption = Annotated[
    str, _config_option("task", "A preset or a file; or give its keys by --set.")
]
FromOption = Annotated[
    list[Path] | None,
    Option("--from", metavar="FILE", help="A job's own command, config or log. May be repeated."),
]
SetOption = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Change one key, as in tp=8. May be repeated."),
]
CostModelOption = Annotated[
    str | None,
    Option(
        "--cost-model",
        metavar="calibrated|madmax",
        help="Default: madmax if all three configs are in MAD-Max's format, else calibrated.",
    ),
]
CalibrationOption = Annotated[
    Path | None,
    Option("--calibration", metavar="FILE", help="Constants from `perfmodel calibrate`."),
]
JsonOption = Annotated[bool, Option("--json", help="Print JSON, and nothing else.")]
OutOption = Annotated[
    Path | None,
    Option(
        "--out", metavar="FILE", callback=_table_name, help="Write the table, as .csv or .parquet."
    ),
]
HtmlOption = Annotated[
    Path | None,
    Option("--html", metavar="FILE", callback=_page_name, help="Write a page that works offline."),
]
WhereOption = Annotated[
    list[str] | None,
    Option(metavar="CONSTRAINT", help='On any column, as in "days <= 30". May be repeated.'),
]
BreakdownOption = Annotated[
    bool, Option("--breakdown", help="Add a column for each part of the step, and bottleneck.")
]
FiguresDirOption = Annotated[Path, Option("--figures-dir", metavar="DIR", help="Where figures go.")]
NoFiguresOption = Annotated[bool, Option("--no-figures", help="Draw nothing.")]
FormatOption = Annotated[
    Literal["png", "pdf", "svg"], Option("--format", case_sensitive=False, help="Of the figures.")
]


def check_figures(no_figures: bool, folder: Path, kind: str, **others: object) -> None:
    given = {"figures-dir": folder != DEFAULT_FIGURES_DIR, "format": kind != "png", **others}
    warn(f"--{x} has no effect beside --no-figures" for x in given if no_figures and given[x])


def parse_value(text: str) -> Any:
    """A value as typed: JSON where it is valid JSON, else plain text."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
