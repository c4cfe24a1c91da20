import math
import re

import pytest

import perfmodel as pm
from perfmodel.files import PRESETS, presets, read_keys
from perfmodel.models.registry import model_types


def job_of(task):
    """The model and the system that a task preset's note names."""
    return re.match(r"For (\S+) on ([^\s:]+):", read_keys(presets("task")[task])["note"]).groups()


def is_sound(result):
    return math.isfinite(result.step_time_s) and result.step_time_s > 0 and 0 < result.mfu < 1


@pytest.mark.parametrize("kind", ["model", "system", "task"])
def test_names_are_unique_however_they_are_spelled(kind):
    stems = [path.stem for path in (PRESETS / f"{kind}_cfgs").rglob("*.json")]
    assert len({stem.lower().replace("_", "-") for stem in stems}) == len(stems)


@pytest.mark.parametrize("task", presets("task"))
def test_each_task_runs_and_fits_where_its_note_says(task):
    result = pm.simulate(*job_of(task), task)
    assert is_sound(result)
    assert result.fits == ("cannot hold" not in read_keys(presets("task")[task])["note"])


@pytest.mark.parametrize("model", presets("model"))
def test_each_model_runs(model):
    assert is_sound(pm.simulate(model, "h100-8", {"global_batch": 64}))


@pytest.mark.parametrize("system", presets("system"))
def test_each_system_runs(system):
    task = {"global_batch": pm.load_system(system).num_devices, "zero": 3}
    assert is_sound(pm.simulate("llama3-8b", system, task))


def test_every_model_type_and_task_type_has_a_task():
    built_in = {pm.load_model(name).type for name in presets("model")}
    assert built_in <= set(model_types())
    assert {pm.load_model(job_of(task)[0]).type for task in presets("task")} == built_in
    kinds = {pm.load_task(task).type for task in presets("task")}
    assert kinds == {"pretrain", "finetune", "inference", "rl"}
