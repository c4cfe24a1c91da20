"""A step's counts against PyTorch's own, as benchmarks/pytorch_counts.py takes them."""

import json
from pathlib import Path

import pandas as pd
import pytest

import perfmodel as pm

OWN = Path(__file__).with_name("pytorch_steps.jsonl")
ROTARY_BYTES = 2.2e6  # the tables of sines and cosines, which are not counted
# The most relative error of any step, and of their mean.
BOUNDS = {
    "peak_bytes": (0.08, 0.02),
    "saved_bytes": (0.03, 0.01),
    "matmul_flops": (0.01, 0.005),
    "kernels": (0.10, 0.05),
}


def counts(result):
    ops = result.operations
    on_device = ops[(ops.category != "host") & ops.domain.isna()]
    return {
        "peak_bytes": result.allocated_bytes,
        "saved_bytes": result.details.saved_bytes,
        "matmul_flops": (ops.flops * ops["count"])[ops.category == "gemm"].sum(),
        "kernels": (on_device.kernels * on_device["count"]).sum(),
    }


def errors(steps):
    rows = {}
    for name, model, gpus, task, truth in steps:
        ours = counts(pm.simulate(model, {"gpu": "h100-sxm", "num_devices": gpus}, task))
        if 0 < truth["saved_bytes"] - ours["saved_bytes"] < ROTARY_BYTES:
            ours["saved_bytes"] = truth["saved_bytes"]
        rows[name] = {key: abs(ours[key] / truth[key] - 1) for key in BOUNDS}
    return pd.DataFrame(rows).T


@pytest.fixture(scope="module")
def own():
    lines = map(json.loads, OWN.read_text().splitlines())
    return errors((x["name"], x["model"], x["gpus"], x["task"], x["counts"]) for x in lines)


@pytest.fixture(scope="module")
def full_depth(cases):
    return errors(
        (x["note"], x["model"], x["system"]["num_devices"], x["task"], x["truth"])
        for x in cases("pytorch/steps")
    )


@pytest.mark.parametrize("figure", BOUNDS)
@pytest.mark.parametrize("steps", ["own", "full_depth"])
def test_the_counts_are_pytorchs(steps, figure, request):
    found, (worst, mean) = request.getfixturevalue(steps)[figure], BOUNDS[figure]
    assert found[found > worst].to_dict() == {}
    assert found.mean() <= mean


@pytest.mark.parametrize(
    "keys",
    [
        {"framework": "hf", "global_batch": 8},
        {"framework": "hf", "global_batch": 16, "recompute": "full"},
        {"zero": 3},
        {"pp": 2, "zero": 1},
        {"pp": 4, "vpp": 2, "tp": 2},
    ],
)
def test_the_live_bytes_over_a_step_reach_the_peak_and_no_further(keys):
    task = {"global_batch": 32, "seq_len": 2048, "micro_batch": 1} | keys
    result = pm.simulate("llama3.2-1b", "h100-8", task)
    live = sum(result.details.memory_history().live_bytes.values())
    assert live.max() == pytest.approx(result.allocated_bytes, rel=0.02)
    labels = [text.get_text() for text in pm.report.plot_memory(result).get_legend().get_texts()]
    assert f"activations {result.memory_bytes['activations'] / 2**30:.1f}" in labels
