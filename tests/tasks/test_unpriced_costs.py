"""Costs that a search would exploit if they were missing, and keys that must not be ignored."""

import pytest

import perfmodel as pm


def run(model, devices, nic_gbps=400, gpu="h100-sxm", **task):
    system = {"gpu": gpu, "num_devices": devices, "nic_gbps_per_gpu": nic_gbps}
    return pm.simulate(model, system, {"global_batch": 64, **task})


def test_an_automatic_split_sees_every_kind_of_middle_stage():
    task = {"type": "finetune", "tp": 4, "pp": 8, "freeze_layers": 10, "min_frozen_layer": 40}
    automatic, given = (
        run("llama3-70b", 32, **task, **keys) for keys in ({}, {"pp_layers": [10] * 8})
    )
    assert automatic.step_time_s == pytest.approx(given.step_time_s, rel=0.01)
    assert automatic.peak_memory_bytes == pytest.approx(given.peak_memory_bytes)


def test_hsdp_cannot_use_a_nic_twice_at_once():
    result = run("mixtral-8x7b", 64, 100, zero=3, ep=8, shard_degree=16, seq_len=2048)
    assert result.step_time_s >= result.domains["dp"].time_s


def test_a_pipeline_accumulates_gradients_at_any_zero_stage():
    for zero in range(4):
        table = run("llama3-8b", 8, framework="other", pp=2, zero=zero).operations
        assert "accumulate gradients" in set(table["name"])


@pytest.mark.parametrize("layers", [[4] * 8, [7] * 4 + [1] * 4, [8] * 4 + [0] * 4])
def test_given_chunks_are_timed_as_the_timeline_runs_them(layers):
    result = run("llama3-8b", 4, pp=4, vpp=2, global_batch=8, pp_layers=layers)
    assert result.step_time_s == pytest.approx(result.timeline.end_s, rel=0.08)


def test_expert_overlap_needs_a_second_microbatch_and_its_memory():
    def both(global_batch):
        task = {"ep": 64, "zero": 1, "seq_len": 4096, "global_batch": global_batch}
        return [run("qwen3-235b-a22b", 64, **task, ep_overlap=on) for on in (False, True)]

    plain, overlapped = both(64)
    assert overlapped.step_time_s == pytest.approx(plain.step_time_s)
    plain, overlapped = both(512)
    assert overlapped.step_time_s < plain.step_time_s
    assert overlapped.memory_bytes["activations"] > plain.memory_bytes["activations"]


def test_layers_without_a_strategy_follow_the_main_group():
    listed = {"transformer_parallel": ["tp"], "transformer_parallel_degree": [8]}
    one, other = (
        run("llama3-8b", 8, framework="other", global_batch=1, **keys)
        for keys in (listed, {"tp": 8})
    )
    assert (one.step_time_s, one.peak_memory_bytes) == pytest.approx(
        (other.step_time_s, other.peak_memory_bytes)
    )


def test_both_ways_to_replicate_tables_send_the_touched_rows():
    listed = {"emb_parallel": ["ddp"], "emb_parallel_degree": [16]}
    one, other = (
        run("dlrm-dcnv2", 16, global_batch=65536, **keys).domains["dp"].bytes
        for keys in (listed, {"sharding": "replicated"})
    )
    assert 1 / 4 < one / other < 4


def test_gathered_keys_and_values_take_memory():
    task = {"seq_len": 2**20, "cp": 64, "zero": 3, "recompute": "full", "global_batch": 1}
    ring, gathered = (run("llama2-7b", 64, **task, cp_kind=kind) for kind in ("ring", "all_gather"))
    assert gathered.peak_memory_bytes - ring.peak_memory_bytes > 2**20 * 2 * 4096 * 2


def test_a_ring_of_short_pieces_is_inefficient():
    whole, cut = (
        run("llama2-7b", 64, seq_len=2048, cp=cp).serialized_s["attention"] for cp in (1, 64)
    )
    assert cut > 5 * whole


def test_deepep_is_a_default_only_where_it_runs():
    chosen = [
        run("mixtral-8x7b", 8, gpu=gpu, ep=8).details.task.dispatcher
        for gpu in ("h100-sxm", "mi300x")
    ]
    assert chosen == ["deepep", "nccl"]


def test_a_tied_head_on_a_later_stage_holds_its_own_copy():
    first, last = run("llama3.2-1b", 2, type="inference", pp=2).stages
    assert last.memory_bytes["weights"] == pytest.approx(first.memory_bytes["weights"], rel=1e-4)


@pytest.mark.parametrize(
    "keys",
    [
        {"image_size": 224},
        {"sharding": "row_wise"},
        {"etp": 2},
        {"recompute": "moe"},
        {"shard_degree": 4},
        {"num_beams": 5},
        {"type": "finetune", "freeze_bot_mlp": True},
        {"type": "finetune", "min_frozen_layer": 99},
    ],
)
def test_a_key_with_nothing_to_act_on_is_a_warning(keys):
    warnings = run("llama3.2-1b", 8, seq_len=1024, **keys).warnings
    assert [text.split(" has no effect")[0] for text in warnings] == [list(keys)[-1]]


def test_a_calibration_brings_its_own_range():
    wide = pm.load_calibration().updated({"range_high.dense": 2.0})
    result = pm.simulate("gpt2", "h100-8", {"global_batch": 8}, calibration=wide)
    assert result.step_time_range_s[1] == 2 * result.step_time_s
