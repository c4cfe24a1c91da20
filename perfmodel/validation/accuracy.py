"""`validate`: predict a table of runs, and score the predictions."""

import os
from pathlib import Path

from perfmodel.arrays import Array
from perfmodel.constants import Calibration, Constants, load_calibration
from perfmodel.errors import ConfigError
from perfmodel.files import DATA
from perfmodel.validation.objective import Objective
from perfmodel.validation.runs import Runs, read_runs
from perfmodel.validation.scoring import Validation, score
from perfmodel.validation.tables import Table, read_table

REFERENCE = DATA / "reference" / "training.csv"

Folder = str | os.PathLike[str] | None


def load_runs(table: Table, models: Folder) -> Runs:
    """Without `models`, the configs are looked for in a folder of that name beside the table."""
    if models is not None and not Path(models).is_dir():
        raise ConfigError(f"models: {os.fspath(models)} is not a folder")
    if models is None and isinstance(table, str | os.PathLike):
        models = Path(table).parent / "models"
    return read_runs(read_table(table), None if models is None else Path(models))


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
    runs, constants = (
        load_runs(REFERENCE if table is None else table, models),
        load_calibration(calibration),
    )
    if leave_one_family_out:
        return score(runs, Objective([runs]).left_out(constants)[0], constants)
    return score(runs, predict(runs, constants), constants)


def predict(runs: Runs, constants: Constants) -> dict[str, Array]:
    return {name: each[0] for name, each in runs.predict(constants).items()}
