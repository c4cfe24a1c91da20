from dataclasses import replace

import pytest

import perfmodel as pm

DEFAULTS = "dlrm_a", "zionex_128"


@pytest.mark.parametrize(("strategy", "step_ms"), [("fsdp", 72.96), ("ddp", 54.00)])
def test_the_papers_figures(strategy, step_ms):
    task = {**pm.load_task("dlrm_train").given(), "mlp_parallel": [strategy]}
    result = pm.simulate(*DEFAULTS, task)
    assert (result.cost_model, round(result.step_time_s * 1e3, 2)) == ("madmax", step_ms)


def test_every_reference_case(shared, cases):
    folder = shared / "reference" / "madmax"
    for case in cases("madmax_cases"):
        result = pm.simulate(folder / case["model"], folder / case["system"], case["task"])
        found = replace(result, warnings=[]).to_dict()  # they are slow to find
        found |= {f"{k}_s": v for k, v in result.serialized_s.items()}
        expected = case["expected"]
        assert {key: found[key] for key in expected} == pytest.approx(expected, rel=0.002), case


def test_the_same_files_run_under_the_calibrated_model(shared, cases):
    folder = shared / "reference" / "madmax"
    for case in cases("madmax_cases")[::10]:
        configs = folder / case["model"], folder / case["system"], case["task"]
        result = pm.simulate(*configs, cost_model="calibrated")
        assert result.cost_model == "calibrated"
        assert 0 < result.mfu < 1


def test_a_strategy_may_have_three_levels():
    task = {"transformer_parallel": ["tp", "fsdp", "ddp"], "transformer_parallel_degree": [4, 8, 2]}
    for cost_model in ("calibrated", "madmax"):
        keys = {**task, "local_transformer_bs": 2, "seq_len": 2048}
        result = pm.simulate("llama2-7b", "h200-64", keys, cost_model=cost_model)
        assert result.global_batch == 32
        assert all(
            result.serialized_s[kind] for kind in ("all_reduce", "all_gather", "reduce_scatter")
        )


def test_freezing_sends_no_gradient_and_costs_the_same_backward():
    task = pm.load_task("dlrm_train").given() | {"mlp_parallel": ["ddp"]}
    whole = pm.simulate(*DEFAULTS, task).serialized_s
    top = pm.simulate(*DEFAULTS, task | {"type": "finetune", "freeze_top_mlp": True}).serialized_s
    bottom = pm.simulate(
        *DEFAULTS, task | {"type": "finetune", "freeze_bot_mlp": True}
    ).serialized_s
    assert (top["gemm"], top["all_reduce"]) == pytest.approx(
        (whole["gemm"], whole["all_reduce"] / 2)
    )
    assert bottom["gemm"] == pytest.approx(whole["gemm"] * 4 / 6)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"mlp_parallel_degree": [64]}, "multiply to num_devices"),
        ({"local_emb_bs": 512}, "set it to 65536"),
        ({"mlp_parallel": ["tp", "ddp"]}, "equally long"),
        ({"tp": 2}, "keep one"),
    ],
)
def test_strategies_that_do_not_add_up_are_refused(keys, message):
    with pytest.raises(pm.ConfigError, match=message):
        pm.simulate(*DEFAULTS, pm.load_task("dlrm_train").given() | keys)
