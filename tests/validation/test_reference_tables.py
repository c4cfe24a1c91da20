"""The serving and fine-tuning figures that a fresh clone holds."""

import shutil

import pandas as pd
import pytest

import perfmodel as pm
from perfmodel.validation.accuracy import REFERENCE


@pytest.mark.parametrize(
    ("name", "rows", "at_most"),
    [("serving", 38, {"error": 0.17}), ("finetuning", 29, {"error": 0.17, "memory_error": 0.145})],
)
def test_the_error_does_not_drift(name, rows, at_most):
    found = pm.validate(name)
    assert found.scores["predicted"] == found.scores["rows"] == rows
    assert not found.warnings
    for score, bound in at_most.items():
        assert found.scores[score] < bound
    sources = pd.read_csv(REFERENCE.with_stem(name))["source"]
    assert sources.str.contains(r"github\.com/.*; licence (?:Apache-2\.0|MIT|BSD)").all()


def test_the_command_takes_a_name_but_a_file_of_that_name_comes_first(cli):
    assert cli("validate", "serving", "--json").json["kind"] == "serving"
    shutil.copy(REFERENCE, "serving")
    assert cli("validate", "serving", "--json").json["kind"] == "training"
