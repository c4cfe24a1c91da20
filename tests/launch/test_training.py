import json
import random
import shlex
from pathlib import Path

import pytest

import perfmodel as pm
from perfmodel.launch import launch_flags, training
from perfmodel.launch.job_file import JobFile
from perfmodel.tasks.training.config import Task

DENSE = {"seq_len": 4096, "global_batch": 64, "micro_batch": 1}
READERS = (training.read_megatron, training.read_torchtitan_log, training.read_torchtitan)
PROGRAMS = {"megatron": "pretrain_gpt.py", "torchtitan": "-m torchtitan.train"}
MODEL_KEYS = {
    "model.layers": "model.num_hidden_layers",
    "model.hidden": "model.hidden_size",
    "model.heads": "model.num_attention_heads",
}


def read(text, name="job.sh"):
    file = JobFile(Path(name), text)
    return next(found for reader in READERS if (found := reader(file)))


def emit(framework, task, model="llama3-8b", system="h200-64"):
    return launch_flags(pm.simulate(model, system, DENSE | task), framework)


def test_the_reference_files_are_read_as_their_key_says(shared):
    folder, wrong = shared / "reference/jobs", []
    for row in map(json.loads, (folder / "key.jsonl").read_text().splitlines()):
        if row["format"].startswith(("megatron", "torchtitan")):
            reading = read((folder / row["file"]).read_text(), row["file"])
            for key, value in row["expect"].items():
                if (found := reading.get(MODEL_KEYS.get(key, key))) != pytest.approx(
                    value, abs=1e-3
                ):
                    wrong.append((row["file"], key, found))
    assert not wrong


@pytest.mark.parametrize("framework", ["megatron", "torchtitan"])
def test_emitted_flags_read_back_as_the_same_prediction(framework):
    pick, tried = random.Random(0).choice, 0
    while tried < 25:
        model, layers = pick([("llama3-8b", 32), ("mixtral-8x7b", 32), ("llama3-70b", 80)])
        task = DENSE | {key: pick([1, 2, 4]) for key in ("tp", "pp", "vpp")}
        task |= {"framework": framework, "cp": pick([1, 2]), "sequence_parallel": True}
        task |= {"zero": pick([0, 1, 2, 3]), "shard_degree": pick([None, None, 4])}
        task |= {"ep": pick([1, 4]) if "x" in model else 1, "precision": pick(["bf16", "fp8"])}
        task |= {key: pick([False, True]) for key in ("compiled", "tp_overlap")}
        task |= pick([{}, {"attention": "flash3"}, {"cp_kind": "all_to_all"}, {"fused_loss": True}])
        recomputes = [{"recompute": each} for each in ("none", "full", "modules", "per_op")]
        task |= pick([*recomputes, {"recompute_layers": 1}])
        task |= pick([{}, {"pp_schedule": pick(["gpipe", "zb1p", "zbv", "dualpipev"])}])
        task |= pick([{}, {"fp8_recipe": "tensorwise"}, {"offload_optimizer": True}])
        task |= pick([{}, {}, {"optimizer": pick(["muon", "adam8bit", "sgd"])}])
        task |= pick([{}, {}, {"optimizer_dtype": "bf16"}])
        if framework == "torchtitan":  # it would refuse nearly every draw
            task |= {"precision": "bf16", "optimizer": "adam", "offload_optimizer": False}
        try:
            result = pm.simulate(model, "h200-64", task)
            flags = str(launch_flags(result, framework))
        except pm.ConfigError:
            continue
        tried += 1
        reading = read(f"python {PROGRAMS[framework]} {flags}")
        training.settle(reading, layers, 64)
        assert not reading.missing, flags
        keys = (reading.defaults | reading.stated).items()
        again = pm.simulate(model, "h200-64", {k[5:]: x for k, x in keys if k.startswith("task.")})
        assert again.step_time_s == pytest.approx(result.step_time_s), flags
        assert again.peak_memory_bytes == pytest.approx(result.peak_memory_bytes), flags


MOE = "mixtral-8x7b"
BOTH_OVERLAPS = {"tp_overlap": True, "ep_overlap": True}
REFUSED = {
    "delayed scaling": ("megatron", {"precision": "fp8", "recompute": "modules"}),
    "compiled with whole layers": ("megatron", {"framework": "nemo", "recompute": "full"}),
    "recomputed experts": ("megatron", {"ep": 8, "ep_overlap": True, "recompute": "moe"}, MOE),
    "tp x 2 cp": ("torchtitan", {"zero": 3, "tp": 2, "cp": 2, "seq_len": 4100}),
    "muon at zero 2 or 3": ("megatron", {"zero": 3, "optimizer": "muon"}),
    "optimizer but adam": ("megatron", {"zero": 1, "optimizer": "sgd", "offload_optimizer": True}),
    "compiled with offload": ("megatron", {"framework": "nemo", "offload_activations": True}),
    "before Blackwell": ("megatron", {"tp": 2, "ep": 4} | BOTH_OVERLAPS, MOE),
    "fp8_recipe mxfp8": ("torchtitan", {"zero": 3, "precision": "fp8"}),
    "cp_kind ring": ("torchtitan", {"zero": 3, "cp": 2, "cp_kind": "ring"}),
    "recompute half": ("torchtitan", {"zero": 3, "recompute": "half"}),
    "ep below tp": ("torchtitan", {"zero": 3, "tp": 4, "ep": 2}, MOE),
    "tied embeddings": ("torchtitan", {"zero": 3, "pp": 2}, "llama3.2-1b"),
    "multi-token": ("torchtitan", {"zero": 3, "pp": 2}, "deepseek-v3"),
    "above 40960": ("torchtitan", {"zero": 3, "seq_len": 65536}, "qwen3-8b"),
    "attention unfused": ("torchtitan", {"zero": 3, "attention": "unfused"}),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_would_not_launch_as_predicted_is_refused(message):
    with pytest.raises(pm.ConfigError, match=message):
        emit(*REFUSED[message])


def test_megatrons_connections_are_set_for_tp_and_for_fsdp():
    assert emit("megatron", {"tp": 2}).env == {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}
    assert emit("megatron", {"zero": 3}).env["CUDA_DEVICE_MAX_CONNECTIONS"] != "1"


def test_megatrons_fusions_are_written_and_priced_only_if_given():
    fusions = {"--moe-permute-fusion", "--cross-entropy-loss-fusion"}
    tuned, old = (emit("megatron", {"ep": 8} | year, MOE) for year in ({}, {"year": 2024}))
    assert fusions <= set(tuned.args)
    assert read(str(tuned)).get("task.framework") == "megatron"
    framework = read(str(old)).get("task.framework")
    assert (framework["loss"], framework["fused_permute"]) == ("fp32", False)


def test_torchtitan_converts_the_experts_to_fp8_too():
    task = {"zero": 3, "ep": 8, "precision": "fp8", "fp8_recipe": "mxfp8"}
    launch = emit("torchtitan", task, MOE, {"gpu": "b200", "num_devices": 64})
    assert "MXFP8GroupedLinearConverter.Config(" in launch.document


def test_megatrons_flags_suit_the_gpu():
    on_volta = emit("megatron", {}, system={"gpu": "v100-sxm-32gb", "num_devices": 64}).args
    assert "--fp16" in on_volta
    assert "--bf16" not in on_volta
    rack = {"gpu": "gb200", "num_devices": 64}
    in_a_rack = emit("megatron", {"tp": 2, "ep": 4} | BOTH_OVERLAPS, MOE, rack)
    assert "--moe-flex-dispatcher-backend hybridep" in str(in_a_rack)
    assert read(str(in_a_rack)).get("task.dispatcher") == "deepep"
    assert "--moe-flex-dispatcher-backend deepep" in str(emit("megatron", {"ep": 8}, MOE))


def test_megatron_gets_the_dropout_and_the_routing_that_were_priced():
    assert "--attention-dropout 0.0 --hidden-dropout 0.0" in str(emit("megatron", {}))
    assert "dropout" not in str(emit("megatron", {"seq_len": 1024}, "gpt2"))
    forced = "--moe-router-force-load-balancing"
    assert forced not in emit("megatron", {"ep": 8}, MOE).args
    assert forced in emit("megatron", {"ep": 8, "routing": "balanced"}, MOE).args


def test_the_deepseek_preset_can_be_launched():
    result = pm.simulate("deepseek-v3", "h800-2048", "deepseek-v3-pretrain")
    assert "--fp8-recipe blockwise" in str(launch_flags(result, "megatron"))


def test_a_script_gives_its_gpus_and_names_what_it_computes():
    reading = read(
        "torchrun --nnodes 2 --nproc_per_node 8 pretrain_gpt.py --num-layers 30 --bf16 "
        "--pipeline-model-parallel-size 4 --account-for-embedding-in-pipeline-split "
        "--account-for-loss-in-pipeline-split --num-layers-per-virtual-pipeline-stage 4 "
        "--micro-batch-size $(cat size)"
    )
    assert (reading.get("system.num_devices"), reading.get("task.vpp")) == (16, 2)
    assert reading.get("task.pp_layers") == [3, 4, 4, 4, 4, 4, 4, 3]
    assert "task.micro_batch" in reading.missing


def test_a_logs_first_step_is_left_out():
    line = " iteration {}/ 9 | elapsed time per iteration (ms): {} | global batch size: 8 |\n"
    reading = read(line.format(1, 900.0) + line.format(2, 250.0))
    assert reading.get("measured.step_time_s") == 0.25
    assert reading.get("task.precision") is None


def test_torchtitans_file_takes_its_real_defaults():
    reading = read("[training]\nseq_len = 4096\n", "job.toml")
    assert [reading.get(f"task.{x}") for x in ("micro_batch", "zero", "recompute")] == [
        8,
        3,
        "half",
    ]


def flags(framework, task, model="llama3-8b"):
    """Each flag's values, as a shell would pass them."""
    found = {}
    for word in shlex.split(str(launch_flags(pm.simulate(model, "h200-64", task), framework))):
        if word.startswith("--"):
            found[flag := word[2:]] = ""
        else:
            found[flag] = f"{found[flag]} {word}".strip()
    return found


@pytest.mark.parametrize(
    ("framework", "task", "wanted"),
    [
        (
            "megatron",
            {**DENSE, "tp": 2, "pp": 2, "vpp": 4, "cp": 2, "zero": 1, "shard_degree": 8},
            {
                "tensor-model-parallel-size": "2",
                "num-virtual-stages-per-pipeline-rank": "4",
                "cp-comm-type": "p2p",
                "num-distributed-optimizer-instances": "2",
                "global-batch-size": "64",
            },
        ),
        (
            "megatron",
            {**DENSE, "pp": 2, "pp_layers": [17, 15], "order": "pp-dp", "recompute": "full"},
            {
                "pipeline-model-parallel-layout": "Et*17|t*15,L",
                "use-tp-pp-dp-mapping": "",
                "recompute-granularity": "full",
            },
        ),
    ],
)
def test_a_layout_becomes_flags(framework, task, wanted):
    found = flags(framework, task)
    assert {flag: found.get(flag) for flag in wanted} == wanted


def test_megatrons_layout_places_the_prediction_module():
    task = {**DENSE, "pp": 2, "ep": 8, "pp_layers": [32, 30]}
    found = flags("megatron", task, "deepseek-v3")
    assert found["pipeline-model-parallel-layout"] == "Et*32|t*29,m*1,L"


@pytest.mark.parametrize(
    ("framework", "task", "message"),
    [
        ("megatron", {**DENSE, "tp": 2, "order": "dp-tp"}, "order dp-tp"),
        ("megatron", {**DENSE, "type": "finetune", "lora_rank": 8}, "lora_rank"),
        ("torchtitan", {**DENSE, "zero": 1}, "zero 1"),
    ],
)
def test_what_a_framework_cannot_express_is_named(framework, task, message):
    with pytest.raises(pm.ConfigError, match=message):
        flags(framework, task)


@pytest.mark.parametrize(("framework", "precision"), [("nemo", "fp8"), ("torchtitan", "bf16")])
def test_a_searchs_best_layouts_can_be_launched(framework, precision):
    task = {"seq_len": 8192, "global_batch": 16, "precision": precision, "framework": framework}
    system = "h100-8"
    found = pm.search("llama3-8b", system, task)
    for row in json.loads(found.head(10).to_json(orient="records")):
        keys = {k: x for k, x in row.items() if k in Task.model_fields and x is not None}
        result = pm.simulate("llama3-8b", system, task | keys)
        launch_flags(result, framework.replace("nemo", "megatron"))
