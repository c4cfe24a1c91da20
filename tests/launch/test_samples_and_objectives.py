"""Packing, padding, DPO and distillation, read from a job's files and written as flags."""

import shlex

import pytest

import perfmodel as pm
from perfmodel.launch import launch_flags

TRL = "trl sft --model_name_or_path m --max_length 512 "
SWIFT = "swift sft --model m --max_length 512 "
AXOLOTL, FACTORY = "base_model: m\n", "model_name_or_path: m\ntemplate: llama3\n"
KEYS = ("sample_packing", "padding", "balance_lengths", "objective", "reference", "teacher")
PACKED, DPO = {"sample_packing": True}, {"objective": "dpo"}
DISTILL = {"objective": "distillation", "teacher": "llama3.2-3b"}
NO_REFERENCE = DPO | {"reference": False}


def imported(folder, text, name=None):
    path = folder / (name or ("job.yaml" if "\n" in text else "job.sh"))
    path.write_text(text)
    return pm.import_job(path)


def own_keys(job):
    return {key: job.task[key] for key in KEYS if key in job.task}


@pytest.mark.parametrize(
    ("text", "keys", "cap_is_named"),
    [
        (TRL, {}, True),
        (TRL + "--packing --padding_free", PACKED, False),
        (TRL + "--packing --packing_strategy wrapped", {}, False),
        (TRL + "--padding_free", {"padding": "none"}, True),
        (TRL + "--train_sampling_strategy group_by_length", {"balance_lengths": True}, True),
        ("python tune.py --per_device_train_batch_size 2 --model_max_length 512", {}, True),
        ("python run_clm.py --per_device_train_batch_size 2 --block_size 512", {}, False),
        (AXOLOTL + "sample_packing: true\npad_to_sequence_len: true", PACKED, False),
        (AXOLOTL + "pad_to_sequence_len: true", {"padding": "max_length"}, False),
        (FACTORY + "neat_packing: true", PACKED, False),
        (FACTORY + "packing: true\nneat_packing: false", {}, False),
        (FACTORY + "stage: pt", {}, False),
        (FACTORY + "stage: pt\npacking: false", {}, True),
        (SWIFT + "--packing true", PACKED, False),
        ("megatron sft --model m --packing true", PACKED, False),
        ("megatron sft --model m", {"padding": "none"}, True),
    ],
)
def test_packing_is_read_and_a_cap_is_never_a_mean_in_silence(tmp_path, text, keys, cap_is_named):
    job = imported(tmp_path, text)
    assert own_keys(job) == keys
    assert all("mean_seq_len" in x for x in job.ignored)
    assert sum("mean_seq_len" in x for x in job.ignored + job.notes) == cap_is_named


def test_the_warning_about_a_cap_ends_once_the_mean_is_given(cli, tmp_path):
    (tmp_path / "job.sh").write_text(TRL)
    words = "run", "--from", "job.sh", "-m", "llama3.2-1b", "-s", "h100-8", "--no-figures"
    assert "shorter than max_length" in " ".join(cli(*words).err.split())
    assert "max_length" not in cli(*words, "--set", "task.mean_seq_len=200").err


@pytest.mark.parametrize(
    ("text", "keys"),
    [
        ("trl dpo --model_name_or_path m --beta 0.1 --loss_type ipo", DPO),
        ("trl dpo --model_name_or_path m --precompute_ref_log_probs", NO_REFERENCE),
        ("model_name_or_path: m\ndataset_name: d\nbeta: 0.01\nmax_prompt_length: 512", DPO),
        (AXOLOTL + "rl: dpo\nrl_beta: 0.1", DPO),
        (FACTORY + "stage: dpo\npref_beta: 0.1\npref_loss: sigmoid", DPO),
        (FACTORY + "stage: dpo\npref_loss: simpo", NO_REFERENCE),
        (FACTORY + "stage: dpo\nref_model: llama3.2-3b", DPO | {"reference": "llama3.2-3b"}),
        ("swift rlhf --rlhf_type dpo --model m --rpo_alpha 0.1", DPO),
        ("megatron rlhf --model m --packing true", DPO | PACKED),
        ("swift rlhf --rlhf_type gkd --model m --teacher_model llama3.2-3b --lmbda 0", DISTILL),
        (
            "trl distillation --model_name_or_path m --teacher_model_name_or_path llama3.2-3b",
            DISTILL,
        ),
        (
            "model_name_or_path: m\ndataset_name: d\n"
            "teacher_model_name_or_path: llama3.2-3b\nlmbda: 0",
            DISTILL,
        ),
        (AXOLOTL + "kd_trainer: true\nkd_alpha: 0.9", {}),
    ],
)
def test_dpo_and_distillation_are_read_and_priced(tmp_path, text, keys):
    job = imported(tmp_path, text)
    assert own_keys(job) == keys
    expected = ("unpacked samples", "the reference's one pass", "the teacher,", "the generation")
    assert all(x.startswith(expected) for x in job.ignored), job.ignored
    assert any("generation" in x for x in job.ignored) == text.startswith("trl distillation")
    result = pm.simulate(*job.configs("llama3.2-1b", "h100-8", {"task.seq_len": 512}))
    assert bool(result.phase_s) == ("objective" in keys and keys.get("reference") is not False)


def test_a_config_that_is_named_for_another_trainer_is_not_taken_for_dpo(tmp_path):
    job = imported(tmp_path, "model_name_or_path: m\ndataset_name: d\nbeta: 0.1", "orpo.yaml")
    assert "task.type" in job.missing


def test_trl_keeps_the_reference_of_an_fp32_model_in_fp32(tmp_path):
    def reference_bytes(flags):
        job = imported(tmp_path, f"trl dpo --model_name_or_path m {flags}")
        result = pm.simulate(*job.configs("llama3.2-1b", "h100-8"))
        return result.memory_bytes["reference"] / result.params

    assert reference_bytes("") - reference_bytes("--dtype bfloat16") == pytest.approx(2, abs=0.3)


def predicted(**keys):
    task = {"type": "finetune", "seq_len": 1024, "global_batch": 16, "mean_seq_len": 300}
    return pm.simulate("llama3.2-1b", "h100-8", task | keys)


@pytest.mark.parametrize(
    "keys", [PACKED, {"padding": "none"}, {"balance_lengths": True}, DPO, NO_REFERENCE]
)
def test_the_trainers_flags_read_back(tmp_path, keys):
    launch = launch_flags(predicted(framework="hf", **keys), "hf")
    program = "dpo" if "objective" in keys else "sft"
    job = imported(tmp_path, f"trl {program} --model_name_or_path m {shlex.join(launch.args)}")
    assert own_keys(job) == keys
    assert not [x for x in launch.notes if "no flag carries" in x]


def test_megatron_is_told_to_mask_by_document_and_refuses_what_it_cannot_run():
    flags = launch_flags(predicted(**PACKED), "megatron").args
    assert "--dataloader-inter-document-masking" in flags
    for keys, words in (({}, "unequal length"), (PACKED | DPO, "objective dpo")):
        with pytest.raises(pm.ConfigError, match=words):
            launch_flags(predicted(**keys), "megatron")


def test_swift_may_shard_its_teacher_alone(tmp_path):
    flags = (
        "--rlhf_type gkd --model m --teacher_model t --deepspeed zero2 --teacher_deepspeed zero3"
    )
    task = imported(tmp_path, f"swift rlhf {flags}").task
    assert (task["zero"], task["shard_teacher"]) == (2, True)
