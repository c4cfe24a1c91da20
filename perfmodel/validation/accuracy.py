"""`validate`: predict a table of runs, and score the predictions."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

import pandas as pd

from perfmodel.arrays import Array
from perfmodel.constants import Calibration, Constants, load_calibration
from perfmodel.errors import ConfigError
from perfmodel.files import DATA, as_path
from perfmodel.validation import lines
from perfmodel.validation.objective import Objective
from perfmodel.validation.runs import WATTS, Runs, read_runs
from perfmodel.validation.scoring import Validation, families, joined, score, sources
from perfmodel.validation.sources import SourceFit
from perfmodel.validation.tables import Table, name_of, naming, read_table
from perfmodel.validation.watts import WattsFit, has_watts, is_timed

REFERENCE = DATA / "reference" / "training.csv"
# No constant is fitted to the unseen tables, and no form is chosen by them.
OWN_TABLES = ("training", "serving", "finetuning", "unseen-training", "unseen-serving")

Folder = str | os.PathLike[str] | None


def is_lines(table: Table) -> bool:
    return Path(name_of(table)).suffix.lower() in lines.SUFFIXES


def own_table(table: "Table | None") -> Path | None:
    """The reference table that a name stands for, unless the user has a file of that name."""
    if table is None:
        return REFERENCE
    if isinstance(table, str) and table in OWN_TABLES and not Path(table).is_file():
        return REFERENCE.parent / f"{table.replace('-', '/')}.csv"
    return None


def load_runs(table: Table, models: Folder) -> list[Runs]:
    """Those of each kind. Without `models`, the configs are looked for in a folder of that name
    beside the table."""
    if (folder := models_folder(models)) is None and not isinstance(table, pd.DataFrame):
        folder = Path(name_of(table)).parent / "models"
    if is_lines(table):
        return lines.read_lines(Path(name_of(table)), folder)
    frame = read_table(table)
    with naming(name_of(table)):
        return [read_runs(frame, folder)]


def models_folder(models: Folder) -> Path | None:
    folder = None if models is None else as_path(models, "models is a folder")
    if folder and not os.path.isdir(folder):  # noqa: PTH112 (Path.is_dir raises on a long name)
        raise ConfigError(f"models: {folder} is not a folder")
    return folder


def unused_models(models: Folder, tables: Sequence[Runs]) -> list[str]:
    if (folder := models_folder(models)) is None or any(runs.uses_folder for runs in tables):
        return []
    return [f"models (--models) has no effect: no row names a config in {folder}"]


def validate(
    table: "Table | None" = None,
    *,
    models: Folder = None,
    calibration: Calibration = None,
    leave_one_family_out: bool = False,
    leave_one_source_out: bool = False,
) -> Validation:
    """Predict every row of a table of runs, and score those that carry a measurement.

    "training", the default, "serving", "finetuning", "unseen-training" and "unseen-serving" name
    perfmodel's own small tables.
    `leave_one_family_out` refits the constants from their priors without each family before it
    scores that family; `leave_one_source_out` does so
    for all the families of one repository or paper together.
    """
    tables = load_runs(own_table(table) or cast("Table", table), models)
    constants = load_calibration(calibration)
    if leave_one_family_out and leave_one_source_out:
        raise ConfigError("leave one family out, or one source; not both")
    if leave_one_family_out or leave_one_source_out:
        if not all(runs.kind.constants for runs in tables):
            raise ConfigError("no constant is fitted to KV capacities, so none can be left out")
        label = families if leave_one_family_out else sources
        if any(map(is_timed, tables)) or not any(map(has_watts, tables)):
            predicted = SourceFit(Objective(tables), constants).run().left_out(label)
        else:
            predicted = [predict(runs, constants) for runs in tables]
        if any(map(has_watts, tables)):
            watts = WattsFit.from_priors(tables, constants).left_out(label)
            predicted = [each | {WATTS: own} for each, own in zip(predicted, watts, strict=True)]
    else:
        predicted = [predict(runs, constants) for runs in tables]
    found = joined(tables, list(map(score, tables, predicted)))
    return replace(found, warnings=found.warnings + unused_models(models, tables))


def predict(runs: Runs, constants: Constants) -> dict[str, Array]:
    return {name: each[0] for name, each in runs.predict(constants, ranged=True).items()}
