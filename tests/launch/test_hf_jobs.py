import json
from pathlib import Path

import pytest

import perfmodel as pm
from perfmodel.launch import hf
from perfmodel.launch.job_file import JobFile
from perfmodel.launch.reading import ACCUMULATION, PER_REPLICA

READERS = {
    "deepspeed_json": hf.read_deepspeed,
    "accelerate_yaml": hf.read_accelerate,
    "axolotl_yaml": hf.read_axolotl,
    "llamafactory_yaml": hf.read_llamafactory,
    "swift": hf.read_swift,
    "hf_trainer": hf.read_trainer,
}


def read(text, name="job.yaml"):
    (found,) = filter(None, (each(JobFile(Path(name), text)) for each in READERS.values()))
    return found


def test_reference_files_are_read_right_and_by_one_reader(shared):
    folder = shared / "reference/jobs"
    for row in map(json.loads, (folder / "key.jsonl").read_text().splitlines()):
        file = JobFile.read(folder / row["file"])
        found = {name: x for name, each in READERS.items() if (x := each(file))}
        assert list(found) == [row["format"]] * (row["format"] in READERS)
        for reading in found.values():
            values = reading.defaults | reading.stated
            if "task.global_batch" in row["expect"] and "task.global_batch" not in values:
                dp = values["system.num_devices"] // values["task.tp"] // values["task.cp"]
                values["task.global_batch"] = values[PER_REPLICA] * values[ACCUMULATION] * dp
            assert {key: values.get(key) for key in row["expect"]} == row["expect"], row["file"]


AXOLOTL, FACTORY = "base_model: m\n", "model_name_or_path: m\nstage: sft\n"
FSDP = "distributed_type: FSDP\nnum_processes: 16\nnum_machines: 2\nfsdp_config:\n  "


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("zero_optimization: {stage: 3}", {"dp_overlap": True, "precision": "fp32"}),
        (
            "zero_optimization: {stage: 2, cpu_offload: true}",
            {"dp_overlap": False, "offload_optimizer": True},
        ),
        ("zero_optimization: {stage: 2, offload_param: {device: cpu}}", {"offload_params": False}),
        (FSDP + "fsdp_sharding_strategy: 4", {"zero": 3, "shard_degree": 8}),
        (FSDP + "{fsdp_version: 2, fsdp_reshard_after_forward: false}", {"zero": 2}),
        (
            "distributed_type: DEEPSPEED\ndeepspeed_config: {offload_param_device: none}",
            {"zero": 2},
        ),
        (
            AXOLOTL + "adapter:\nlora_r: 8\nbf16: false\nfp16: true",
            {"lora_rank": None, "precision": "fp16"},
        ),
        (AXOLOTL + "deepspeed: {zero_optimization: {stage: 1}}", {"zero": 1, "precision": "bf16"}),
        (
            FACTORY + "lora_target: q_proj,v_proj\nquantization_bit: 4",
            {"lora_rank": 8, "quantize": "nf4"},
        ),
        (FACTORY + "disable_gradient_checkpointing: true", {"recompute": "none"}),
        (AXOLOTL + "activation_checkpointing: true", {"recompute": "full"}),
        (AXOLOTL + "bf16: auto\nfp16: true", {"precision": "fp16"}),
        (AXOLOTL, {"master_weights": False}),
        (
            AXOLOTL + "fsdp_version: 2\nfsdp_config: {offload_params: false}",
            {"master_weights": True},
        ),
        (
            AXOLOTL + "gradient_checkpointing: offload",
            {"recompute": "full", "offload_activations": True},
        ),
        (
            AXOLOTL + r"lora_target_modules: 'model.layers.[\d]+.(mlp|self_attn).(up|q)_proj'"
            "\nadapter: lora\nlora_r: 8",
            {"lora_targets": ["up_proj", "q_proj"]},
        ),
        (
            "model: m\ntemplate: t\ntrain_dataset: d\ndist_config: {name: fsdp2, cp_size: 2}",
            {"zero": 3, "cp": 2, "micro_batch": 1, "precision": "bf16", "lora_rank": None},
        ),
        (
            "model_name_or_path: m\ndataset_name: d\n"
            "gradient_checkpointing_kwargs: {every_n_layers: 2}",
            {"precision": "bf16", "recompute": "half", "fused_loss": True},
        ),
    ],
)
def test_settings_and_real_defaults(text, wanted):
    reading = read(text)
    assert {key: reading.get(f"task.{key}") for key in wanted} == wanted


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("bf16: {enabled: auto}", "precision"),
        ("zero_optimization: {stage: many}", "zero"),
        ("distributed_type: NO\nmixed_precision: no", "precision"),
        (AXOLOTL + "deepspeed: absent/zero2.json", "zero"),
        (AXOLOTL + "optimizer: adafactor", "optimizer"),
        (FACTORY + "finetuning_type: freeze", "freeze_layers"),
        (FACTORY + "finetuning_type: oft", "lora_rank"),
    ],
)
def test_what_a_file_does_not_settle_is_missing(text, key):
    reading = read(text)
    assert f"task.{key}" in reading.missing.keys() - reading.stated.keys() - reading.defaults.keys()


def imported(folder, text, name="job.sh"):
    (folder / name).write_text(text)
    return pm.import_job(folder / name)


def predicted(job, gpu="h100-sxm", model="llama3-8b", **task):
    settings = {"system.num_devices": job.system.get("num_devices", 1)}
    settings |= {f"task.{key}": value for key, value in task.items()}
    return pm.simulate(*job.configs(model, gpu, settings))


TRL = "trl sft --model_name_or_path m "
SWIFT = "swift sft --model m --max_length 4096 "
SCRIPT = "python train.py --per_device_train_batch_size 2 "


@pytest.mark.parametrize(
    ("line", "wanted"),
    [
        (TRL, {"precision": "bf16", "recompute": "full", "fused_loss": True, "seq_len": 1024}),
        (TRL + "--tf32 --no_gradient_checkpointing", {"precision": "bf16", "recompute": "none"}),
        (TRL + "--bf16 False", {"precision": "fp32"}),
        (TRL + "--lora_r 8", {"lora_rank": None}),
        (TRL + "--dtype bfloat16", {"master_weights": False}),
        (
            TRL + "--dtype bfloat16 --accelerate_config zero3",
            {"zero": 3, "master_weights": True, "global_batch": 64},
        ),
        (
            TRL + """--nproc_per_node 4 --deepspeed '{"zero_optimization": {"stage": 2}}'""",
            {"zero": 2, "global_batch": 32},
        ),
        (SCRIPT, {"precision": "fp32", "recompute": "none", "fused_loss": None}),
        (SCRIPT + "--activation_checkpointing", {"recompute": "full"}),
        (SCRIPT + "--fsdp", {"framework": "fsdp", "zero": 3}),
        (
            "accelerate launch --num_processes 4 --use_deepspeed --zero_stage 1 "
            "--mixed_precision fp16 train.py --per_device_train_batch_size 2",
            {"zero": 1, "precision": "fp16", "global_batch": 8},
        ),
        (SWIFT, {"precision": "bf16", "recompute": "full", "lora_rank": 8, "micro_batch": 1}),
        (SWIFT + "--train_type full", {"lora_rank": None, "master_weights": False}),
        (SWIFT + "--torch_dtype float16 --quant_bits 4", {"precision": "fp16", "quantize": "nf4"}),
        (
            "NPROC_PER_NODE=8 " + SWIFT + "--deepspeed zero3_offload --sequence_parallel_size 4 "
            "--tuner_type full --gradient_accumulation_steps 3",
            {"zero": 3, "offload_params": True, "cp": 4, "global_batch": 6, "master_weights": True},
        ),
        ("NPROC_PER_NODE=3 " + SWIFT, {"global_batch": 18}),
        (SWIFT + "--fsdp fsdp2", {"framework": "fsdp", "zero": 3}),
        (
            "NPROC_PER_NODE=8 megatron sft --model m --max_length 2048 "
            "--tensor_model_parallel_size 2 --sequence_parallel true",
            {"precision": "bf16", "zero": 1, "recompute": "attention", "global_batch": 16}
            | {"tp": 2, "sequence_parallel": True, "seq_len": 2048, "type": "finetune"},
        ),
    ],
)
def test_commands_take_their_own_tools_defaults(tmp_path, line, wanted):
    job = imported(tmp_path, line)
    assert {key: job.task.get(key) for key in wanted} == wanted


@pytest.mark.parametrize(
    ("config", "line"),
    [
        ("model_name_or_path: m\nmax_length: 64", "trl sft --config c.yaml --max_length 256"),
        (AXOLOTL + "sequence_len: 64", "axolotl train c.yaml --sequence-len 256"),
        (FACTORY + "cutoff_len: 64", "llamafactory-cli train c.yaml cutoff_len=256"),
        (FACTORY + "cutoff_len: 256", "torchrun src/train.py c.yaml"),
        ("model: m\nmax_length: 64", "swift sft c.yaml --max_length 256"),
    ],
)
def test_flags_win_over_a_config_which_must_be_found(tmp_path, config, line):
    if not line.startswith("torchrun"):
        assert "task.recompute" in imported(tmp_path, line).missing
    (tmp_path / "c.yaml").write_text(config)
    job = imported(tmp_path, line)
    assert (job.model["name"], job.task["seq_len"]) == ("m", 256)


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("trl kto --model_name_or_path m", "job.sh"),
        ("python run_grpo.py --per_device_train_batch_size 2", "job.sh"),
        ("swift rlhf --rlhf_type kto --model m", "job.sh"),
        ("megatron rlhf --rlhf_type kto --model m", "job.sh"),
        ("model_name_or_path: m\ndataset_name: d\nnum_generations: 8", "job.yaml"),
        ("model_name_or_path: m\nstage: kto", "job.yaml"),
        (AXOLOTL + "rl: orpo", "job.yaml"),
        (AXOLOTL + "reward_model: true", "job.yaml"),
    ],
)
def test_another_objective_is_priced_only_on_request(tmp_path, text, name):
    job = imported(tmp_path, text, name)
    assert any("not plain fine-tuning" in setting for setting in job.ignored)
    with pytest.raises(pm.ConfigError, match=r"task\.type"):
        predicted(job, seq_len=128)
    assert predicted(job, seq_len=128, type="finetune").step_time_s > 0


@pytest.mark.parametrize(
    ("text", "name"),
    [
        (TRL + "--packing --learning_rate 1e-4 --novel_kernel 3", "job.sh"),
        (SWIFT + "--packing true --eval_steps 50 --novel_kernel 3", "job.sh"),
        ("megatron sft --model m --packing true --lr 1e-5 --novel_kernel 3", "job.sh"),
        (AXOLOTL + "sample_packing: true\nwandb_project: p\nnovel_kernel: 3", "job.yaml"),
        (FACTORY + "packing: true\nplot_loss: true\nnovel_kernel: 3", "job.yaml"),
        (FSDP + "{fsdp_state_dict_type: FULL_STATE_DICT, fsdp_novel_kernel: 3}", "job.yaml"),
        ('{"train_batch_size": 8, "steps_per_print": 1, "novel_kernel": 3}', "job.json"),
    ],
)
def test_only_the_unknown_setting_is_named(tmp_path, text, name):
    ignored = imported(tmp_path, text, name).ignored
    assert [setting.replace("-", "_") for setting in ignored] == ["novel_kernel 3"]


def test_a_config_of_the_same_name_in_another_folder_is_not_taken_in_silence(tmp_path):
    (tmp_path / "ds.json").write_text('{"zero_optimization": {"stage": 1}}')
    job = imported(tmp_path, AXOLOTL + "deepspeed: /elsewhere/ds.json", "job.yaml")
    assert "task.zero" in job.missing or any("ds.json" in note for note in job.notes)


def test_trl_loads_four_bytes_for_each_frozen_weight_unless_told_otherwise(tmp_path):
    line = TRL + "--use_peft --per_device_train_batch_size 1 "
    head_copy = 128256 * 4096 * 2  # autocast's, at the peak; it caches no frozen weight
    for flag, size in (("", 8.03e9 * 4 + head_copy), ("--dtype bfloat16", 8.03e9 * 2)):
        result = predicted(imported(tmp_path, line + flag))
        assert result.memory_bytes["weights"] == pytest.approx(size, rel=0.005)


def test_a_tool_starts_a_rank_on_each_visible_gpu_of_each_node(tmp_path):
    (tmp_path / "c.yaml").write_text("model_name_or_path: m\nstage: sft\ndo_train: true")
    line = "NNODES=2 CUDA_VISIBLE_DEVICES=0,1,2,3 llamafactory-cli train c.yaml"
    assert imported(tmp_path, line).system["num_devices"] == 8


def test_axolotl_tunes_34b_with_qlora_in_24_gib(tmp_path):
    """A user's run took 97% of an RTX 4090, with the embedding and the head in 16 bits."""
    sizes = {"hidden_size": 7168, "num_hidden_layers": 60, "num_attention_heads": 56}
    sizes |= {"intermediate_size": 20480, "vocab_size": 64000}
    text = AXOLOTL + (
        "adapter: qlora\nload_in_4bit: true\nlora_r: 32\nlora_target_linear: true\n"
        "optimizer: adamw_bnb_8bit\nsequence_len: 1024\ngradient_checkpointing: true"
    )
    model = {**pm.load_model("llama2-70b").config, **sizes}
    result = predicted(imported(tmp_path, text, "job.yaml"), "rtx-4090", model)
    assert result.verdict != "does not fit"
    assert result.peak_memory_bytes == pytest.approx(23 * 2**30, rel=0.1)


@pytest.mark.parametrize("program", ["-m axolotl.cli.train", "train.py"])
def test_a_flag_that_megatron_also_has_does_not_make_a_job_megatrons(tmp_path, program):
    (tmp_path / "c.yml").write_text(AXOLOTL)
    job = imported(tmp_path, f"torchrun --nproc_per_node 2 {program} c.yml --micro-batch-size 3")
    assert (job.task["framework"], job.task["micro_batch"]) == ("hf", 3)


def test_no_limit_on_length_is_not_the_default_limit(tmp_path):
    config = "model_name_or_path: m\ndataset_name: d\nmax_length: null"
    assert "task.seq_len" in imported(tmp_path, config, "c.yaml").missing
