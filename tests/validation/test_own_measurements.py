"""Predictions against the single-GPU measurements in benchmarks/gpu."""

import runpy
from pathlib import Path

import pytest

COMPARE = Path(__file__).parents[2] / "benchmarks" / "gpu" / "compare.py"


@pytest.fixture(scope="module")
def errors():
    script = runpy.run_path(str(COMPARE))
    return {what: each for part in ("kernels", "steps", "tuning") for what, each in script[part]()}


@pytest.mark.parametrize(
    ("what", "median"),
    [
        ("attention: fa2 backward", 0.06),
        ("attention: cudnn backward", 0.08),
        ("lookups: triton lookup", 0.10),
        ("lookups: triton update", 0.12),
        ("ViT inference", 0.18),
    ],
)
def test_times_are_near_the_measured_ones(errors, what, median):
    assert errors[what].abs().median() < median


@pytest.mark.parametrize("what", ["LoRA, peak memory", "full and partial tuning, peak memory"])
def test_every_tuning_peak_is_within_five_percent(errors, what):
    assert errors[what].abs().max() < 0.05
