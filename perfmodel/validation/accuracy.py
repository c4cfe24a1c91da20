"""`validate`: predict a table of runs, and score the predictions."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd

from perfmodel.arrays import Array
from perfmodel.constants import Calibration, Constants, load_calibration
from perfmodel.errors import ConfigError
from perfmodel.files import DATA, as_path
from perfmodel.validation.objective import Objective
from perfmodel.validation.runs import Runs, read_runs
from perfmodel.validation.scoring import Validation, score
from perfmodel.validation.tables import Table, name_of, naming, read_table

REFERENCE = DATA / "reference" / "training.csv"

Folder = str | os.PathLike[str] | None


def load_runs(table: Table, models: Folder) -> Runs:
    """Without `models`, the configs are looked for in a folder of that name beside the table."""
    frame = read_table(table)
    if (folder := models_folder(models)) is None and not isinstance(table, pd.DataFrame):
        folder = Path(name_of(table)).parent / "models"
    with naming(name_of(table)):
        return read_runs(frame, folder)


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
) -> Validation:
    """Predict every row of a table of runs, and score those that carry a measurement.

    The default table is perfmodel's own small one. `leave_one_family_out` refits the constants from
    their priors without each family before it scores that family.
    """
    runs = load_runs(REFERENCE if table is None else table, models)
    runs = replace(runs, warnings=runs.warnings + unused_models(models, [runs]))
    constants = load_calibration(calibration)
    if leave_one_family_out:
        return score(runs, Objective([runs]).left_out(constants)[0], constants)
    return score(runs, predict(runs, constants), constants)


def predict(runs: Runs, constants: Constants) -> dict[str, Array]:
    return {name: each[0] for name, each in runs.predict(constants).items()}
