"""A key acts or gets a warning, wherever a job is given; and a key that acts gets none."""

import pytest

import perfmodel as pm
from perfmodel.files import presets

H16 = {"gpu": "h100-sxm", "num_devices": 16}
TRAIN = {"global_batch": 64}
SERVE = {"input_len": 2000, "batch": 64, "tp": 2}
LLAMA, DLRM = (dict(pm.load_model(name).config) for name in ("llama3.2-1b", "dlrm-criteo"))


def idle(warnings):
    return [text.split(" has no effect")[0] for text in warnings if " has no effect" in text]


@pytest.mark.parametrize(
    ("model", "system", "task", "key"),
    [
        (LLAMA | {"v_head_dim": 32}, {}, TRAIN, "model.v_head_dim"),
        (LLAMA | {"layer_types": ["sliding_attention"]}, {}, TRAIN, "model.layer_types"),
        (LLAMA | {"norm_bias": False}, {}, TRAIN, "model.norm_bias"),
        (DLRM | {"cross_layers": 9}, {}, TRAIN, "model.cross_layers"),
        (LLAMA, {"flops_util": 0.1}, TRAIN, "system.utilisation.flops_util"),
        (LLAMA, {"network": {"cluster_nodes": 64}}, TRAIN, "system.network.cluster_nodes"),
        (LLAMA, {}, TRAIN | {"routing": "balanced"}, "routing"),
        (DLRM, {}, TRAIN | {"attention": "flash1"}, "attention"),
        ("mixtral-8x7b", {}, SERVE | {"mlp_weights": "fp8"}, "mlp_weights"),
        (LLAMA, {}, SERVE | {"mode": "decode", "prefix_hit_rate": 0.5}, "prefix_hit_rate"),
        (LLAMA, {}, SERVE | {"draft_layers": 2}, "draft_layers"),
    ],
)
def test_a_key_with_no_effect_is_named(model, system, task, key):
    assert idle(pm.simulate(model, H16 | system, task).warnings) == [key]


@pytest.mark.parametrize("network", [{"degraded": {"switch0": 0.1}}, {"topology": "rail_only"}])
def test_madmax_says_that_it_ignores_the_network(network):
    result = pm.simulate(LLAMA, H16 | {"network": network}, TRAIN, cost_model="madmax")
    assert idle(result.warnings) == [f"system.network.{next(iter(network))}"]


@pytest.mark.parametrize(
    "task",
    [
        TRAIN | {"sequence_parallel": True, "tp_overlap": True, "vpp": 2, "cp_kind": "all_gather"},
        TRAIN | {"seq_len": 4096, "framework": "megatron", "dp": 16, "year": 2026},
        TRAIN | {"pp": 2, "pp_layers": [8, 8], "zero": 1, "shard_degree": 8},
        SERVE | {"max_num_seqs": 256, "kv_cache": "bf16", "weights": "fp16"},
    ],
)
def test_a_default_a_check_or_a_switch_that_waits_for_a_degree_is_not(task):
    assert idle(pm.simulate(LLAMA, H16, task).warnings) == []


def test_no_preset_of_a_model_or_a_system_has_an_idle_key(monkeypatch):
    # Many do not fit, and the search for a change that would fit them is slow.
    monkeypatch.setattr("perfmodel.tasks.training.metrics.ways_to_fit", lambda *_: [])
    jobs = [(name, H16) for name in presets("model")] + [("gpt2", x) for x in presets("system")]
    task = {"type": "inference", "global_batch": 9 * 2**14}
    # Only training sends anything between sites.
    tasks = [task | {"type": "pretrain"} if "sites" in str(job[1]) else task for job in jobs]
    results = (pm.simulate(*job, each) for job, each in zip(jobs, tasks, strict=True))
    assert [(x.model, x.system) for x in results if idle(x.warnings)] == []


def test_sweeps_searches_and_plans_warn_too():
    over = {"task.image_size": [224, 448], "system.nic_gbps_per_gpu": [100, 400]}
    assert idle(pm.sweep("gpt2", H16, TRAIN, over).attrs["warnings"]) == ["image_size"]
    one_node = pm.sweep("gpt2", "h100-8", TRAIN | {"etp": 2}, over, margin=0.2).attrs["warnings"]
    assert idle(one_node) == ["margin", "image_size", "etp", "system.nic_gbps_per_gpu"]
    found = pm.search("gpt2", "h100-8", TRAIN | {"num_beams": 4, "tp": 1}, top=1)
    assert idle(found.attrs["warnings"]) == ["num_beams"]
    keys = {"input_len": 64, "output_len": 8, "expert_weights": "fp8", "precision": "fp8"}
    assert idle(pm.serve("gpt2", "h100-8", **keys).warnings) == ["expert_weights"]


def test_a_key_that_acts_at_some_points_of_a_sweep_is_not_named():
    over = {"system.num_devices": [8, 64], "system.nic_gbps_per_gpu": [100, 400]}
    assert pm.sweep("gpt2", "h100-8", TRAIN, over).attrs["warnings"] == []


def test_launch_flags_name_what_they_do_not_carry():
    result = pm.simulate("gpt2", "h100-8", TRAIN | {"zero": 3, "dp_overlap": False})
    assert "rests on dp_overlap," in " ".join(pm.report.launch_flags(result, "torchtitan").notes)
    assert "rests on" not in " ".join(pm.report.launch_flags(result, "megatron").notes)
