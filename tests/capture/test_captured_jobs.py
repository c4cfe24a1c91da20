"""Jobs of a captured module, which need no PyTorch."""

import sys

import pytest

import perfmodel as pm

RESNET = pm.load_model("resnet-50")
TASK = {"type": "pretrain", "global_batch": 512}


def test_resnet_50_has_its_published_counts():
    counts = pm.inspect_model("resnet-50")
    assert counts["params"] == 25_557_032
    assert counts["forward_flops"] == pytest.approx(2 * 4.09e9, rel=0.002)


def test_a_sweep_gives_what_each_simulation_does():
    over = {"task.micro_batch": [1, 16], "task.pp": [1, 4], "task.tp": [1, 2]}
    table = pm.sweep(RESNET, "a100-8", TASK, over=over)
    assert list(table.valid) == list(table["task.tp"] == 1)
    for row in table[table.valid].to_dict("records"):
        result = pm.simulate(RESNET, "a100-8", TASK | {x[5:]: row[x] for x in over})
        assert row["step_time_s"] == pytest.approx(result.step_time_s)
        assert row["peak_memory_bytes"] == pytest.approx(result.peak_memory_bytes)


def test_a_search_keeps_to_what_a_capture_can_do():
    found = pm.search(RESNET, "a100-8", TASK)
    assert set(found.tp) == set(found.cp) == {1}
    assert set(found.recompute) <= {"none", "half", "full"}
    assert found.step_time_s[0] <= pm.simulate(RESNET, "a100-8", TASK).step_time_s


def test_recomputing_trades_time_for_memory_and_a_forward_pass_takes_least():
    plain, again, forward = (
        pm.simulate(RESNET, "a100-8", TASK | keys)
        for keys in ({}, {"recompute": "full"}, {"type": "inference"})
    )
    assert forward.allocated_bytes < again.allocated_bytes < plain.allocated_bytes
    assert forward.step_time_s < plain.step_time_s < again.step_time_s


@pytest.mark.parametrize(
    "keys",
    [
        *({key: 2} for key in ("tp", "cp", "ep", "seq_len", "image_size", "mean_seq_len")),
        *({key: True} for key in ("compiled", "fused_loss")),
        *({key: 1, "type": "finetune"} for key in ("lora_rank", "freeze_layers")),
        {"recompute": "per_op"},
        {"precision": "fp8"},
        {"attention": "unfused"},
    ],
    ids=str,
)
def test_what_a_capture_cannot_honour_is_refused_by_name(keys):
    with pytest.raises(pm.ConfigError, match=f"^{next(iter(keys))} .*capture"):
        pm.simulate(RESNET, "h100-8", TASK | keys)


def test_a_capture_is_not_served():
    with pytest.raises(pm.ConfigError, match="captured module"):
        pm.simulate(RESNET, "h100-8", {"batch": 1, "input_len": 8, "output_len": 8})


def test_an_unknown_architecture_points_to_the_ways_out():
    with pytest.raises(pm.ConfigError, match=r"set model_type to .*from_torch"):
        pm.load_model({"model_type": "rwkv"})


def test_without_pytorch_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(pm.ConfigError, match="'torch' extra"):
        pm.from_torch(None, ())
