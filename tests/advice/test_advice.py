"""What to change, and why a run was slow."""

import numpy as np
import pandas as pd
import pytest

import perfmodel as pm
from perfmodel.advice import causes
from perfmodel.advice.causes import explanations
from perfmodel.launch import TARGETS
from perfmodel.tasks.case import load_case

H100 = {"gpu": "h100-sxm", "num_devices": 64}
TIGHT = {"seq_len": 8192, "global_batch": 128, "tp": 8, "pp": 4, "zero": 1}
BALANCED = {"routing": "balanced"}  # so that real routing can be planted as a fault
JOBS = [
    ("llama3-8b", {"seq_len": 4096, "global_batch": 128, "zero": 1, "tp": 2}),
    ("llama3-70b", {**TIGHT, "sequence_parallel": True}),
    ("llama3-8b", {"seq_len": 8192, "global_batch": 64, "zero": 3}),
    (
        "mixtral-8x7b",
        {"seq_len": 4096, "global_batch": 256, "zero": 1, "ep": 8, "pp": 4} | BALANCED,
    ),
]


def test_a_job_that_does_not_fit_is_told_the_cheapest_change():
    table = pm.advise("llama3-70b", H100, TIGHT)
    assert not table.attrs["fits"]
    assert table.fits.all()
    assert table.step_time_s[0] == table.step_time_s[~table.changes_numerics].min()
    assert (
        dict(zip(table.change, table.flag, strict=True))["sequence_parallel=true"]
        == "--sequence-parallel"
    )
    assert table.change[0] in pm.simulate("llama3-70b", H100, TIGHT).warnings[0]


def test_several_changes_are_joined_where_no_one_is_enough():
    task = {"seq_len": 8192, "global_batch": 128, "framework": "fsdp"}
    keys = pm.advise("llama3-70b", H100, task)["keys"][0]
    assert len(keys) > 1
    assert pm.simulate("llama3-70b", H100, task | keys).fits


def test_each_change_gains_what_it_says_and_the_best_is_first():
    model, task = JOBS[0][0], {**JOBS[0][1], "dp_overlap": False, "recompute": "full"}
    table, start = pm.advise(model, H100, task), pm.simulate(model, H100, task)
    assert table.time_gain.is_monotonic_decreasing
    assert {"recompute=none", "dp_overlap=true"} <= set(table.change)
    for row in table.itertuples():
        changed = pm.simulate(model, H100, task | row.keys)
        assert row.time_gain == pytest.approx(1 - changed.step_time_s / start.step_time_s)
        assert row.memory_gain_bytes == start.peak_memory_bytes - changed.peak_memory_bytes


def planted(cause, rng, model, task):
    """A fault through the product's own keys, as a function from an experiment to a step's time."""
    system, keys, calibration = {}, {}, None
    if cause == "nic_rate":
        system = {"nic_gbps_per_gpu": rng.choice([50, 100, 200])}
    elif cause == "no_overlap":
        keys = {"dp_overlap": False}
    elif cause == "host":
        calibration = {"training.site_host": rng.uniform(2, 6)}
    elif cause == "input_pipeline":
        start = pm.simulate(model, H100, task)
        each = start.samples_per_s / start.layout["dp"] / rng.uniform(1.5, 4)
        keys = {"loader_workers": 1, "loader_samples_per_s": each}
    elif cause == "slow_gpu":
        system = {"network": {"slow_gpus": {"0": rng.uniform(0.67, 0.9)}}}
    else:
        keys = {"routing": "real"}

    def time_s(experiment):
        own = {key.partition(".")[2]: value for key, value in experiment.items()}
        count = {"num_devices": own.pop("num_devices", 64)}
        job = model, H100 | system | count, task | keys | own
        return pm.simulate(*job, calibration=calibration).step_time_s * rng.normal(1, 0.01)

    return time_s


def ranks(seed, jobs):
    """The place of each fault that slows its job by 5%: before the experiment, and after."""
    rng = np.random.default_rng(seed)
    for model, task in jobs:
        case = load_case(model, H100, task)
        for cause in (
            "nic_rate",
            "no_overlap",
            "host",
            "input_pipeline",
            "slow_gpu",
            "unbalanced_routing",
        ):
            time_s = planted(cause, rng, model, task)
            if (measured := time_s({})) > 1.05 * pm.simulate(model, H100, task).step_time_s:
                first = explanations(case, measured, None)
                second = explanations(case, measured, time_s(first["experiment"]))
                yield [
                    [x["cause"] for x in each["explanations"]].index(cause)
                    for each in (first, second)
                ]


def test_a_planted_fault_is_among_the_first_two_explanations(monkeypatch):
    curves, price = {}, causes._Hypothesis.curve

    def priced_once(self, case):  # a cause's curve for a job is the same whatever was measured
        key = self.cause.name, case.model.name, str(case.system.given()), str(case.task.given())
        key += (str(self.job.task.given()),)
        return curves[key] if key in curves else curves.setdefault(key, price(self, case))

    monkeypatch.setattr(causes._Hypothesis, "curve", priced_once)
    places = np.array([each for seed in range(3) for each in ranks(seed, JOBS)])
    assert len(places) > 36
    assert ((places < 2).mean(axis=0) >= 0.9).all()


def test_each_explanation_has_the_size_that_gives_the_measured_time():
    model, task = JOBS[2]
    slow = pm.simulate(model, {**H100, "nic_gbps_per_gpu": 40}, task).step_time_s
    found = pm.advise(model, H100, task, measured=slow).attrs["explanations"]
    assert {x["cause"]: x["size"] for x in found}["nic_rate"] == pytest.approx(10, rel=0.05)
    assert pm.advise(model, H100, task, measured=0.01).attrs["explanations"] == []


def test_calibrate_says_when_its_runs_cannot_separate_causes():
    model, task = JOBS[2]
    slow = {**H100, "nic_gbps_per_gpu": 50}
    rows = [
        {"model": model, **H100, **task, "step_time_s": pm.simulate(model, slow, task).step_time_s}
    ]
    assert any(
        "cannot separate the kernels from the network" in x
        for x in pm.calibrate(pd.DataFrame(rows)).warnings
    )
    node = {**H100, "num_devices": 8}
    rows.append(
        {"model": model, **node, **task, "step_time_s": pm.simulate(model, node, task).step_time_s}
    )
    assert not any(
        "the kernels from the network" in x for x in pm.calibrate(pd.DataFrame(rows)).warnings
    )


@pytest.mark.parametrize("framework", ["megatron", "torchtitan"])
def test_no_change_is_advised_that_the_framework_cannot_launch(framework):
    task = {"seq_len": 8192, "global_batch": 64, "zero": 1 if framework == "megatron" else 3}
    task |= {"framework": framework, "tp": 2, "year": 2025}  # torchtitan has chunked its loss since
    changes = pm.advise("llama3-8b", H100, task, top=50).change
    assert len(changes) > 1
    assert not changes.str.contains("fused_loss").any()


def test_a_dense_model_is_launched_without_flags_for_experts():
    result = pm.simulate("llama3-70b", H100, TIGHT | {"sequence_parallel": True})
    assert not [word for word in TARGETS["megatron"].write(result).args if "moe" in word]


def test_the_printed_flags_give_the_advised_step_under_madmaxs_costs(cli):
    table = pm.advise("dlrm_a", "zionex_128", "dlrm_train", top=2)
    assert len(table)
    for row in table.itertuples():
        ran = cli("run", "--no-figures", "--json", *row.flag.split()).json
        assert ran["step_time_s"] == pytest.approx(row.step_time_s)


def test_a_stated_dp_follows_an_advised_degree():
    task = {"seq_len": 2048, "global_batch": 64, "tp": 8, "dp": 8, "zero": 1}
    row = pm.advise("llama3-8b", H100, task).query("change.str.startswith('tp=')").iloc[0]
    assert row["keys"] == {"tp": 4, "dp": None}
    assert pm.simulate("llama3-8b", H100, task | row["keys"]).step_time_s == row.step_time_s


def test_no_advice_takes_away_the_trainers_batch():
    flags = pm.advise("llama3-8b", "rtx-4090", "llama3-8b-hf-qlora").flag
    assert not flags.str.contains("without --per_device_train_batch_size").any()


def test_a_served_model_gets_advice_that_holds():
    task = {"input_len": 2048, "batch": 64, "tp": 8}
    table, start = (
        pm.advise("llama3-70b", "h100-8", task),
        pm.simulate("llama3-70b", "h100-8", task),
    )
    assert "weights=fp8" in set(table.change)
    for row in table.itertuples():
        changed = pm.simulate("llama3-70b", "h100-8", task | row.keys)
        assert row.time_gain == pytest.approx(1 - start.samples_per_s / changed.samples_per_s)


def test_a_gap_inside_the_range_is_called_that_before_any_fault(cli):
    job = "-m", "llama3-8b", "-s", "h100-8", "-t", "llama3-8b-pretrain"
    high_s = pm.simulate(*job[1::2]).step_time_s_high
    inside, outside = (cli("advise", *job, "--measured", x * high_s).out for x in (0.99, 1.3))
    assert inside.index("inside the 80% range") < inside.index("one GPU at")
    assert "outside the 80% range" in outside
