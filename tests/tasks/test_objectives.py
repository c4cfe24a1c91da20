"""DPO and distillation: a frozen model's passes beside the update."""

import json

import pandas as pd
import pytest
from matplotlib import pyplot

import perfmodel as pm
from perfmodel import report

SMALL, LARGE = "llama3.2-1b", "llama3.2-3b"
JOB = {"type": "finetune", "framework": "hf", "seq_len": 1024, "global_batch": 16}
DPO, DISTILL = {"objective": "dpo"}, {"objective": "distillation", "teacher": LARGE}


def run(gpus=1, model=SMALL, **keys):
    return pm.simulate(model, {"gpu": "h100-sxm", "num_devices": gpus}, JOB | keys)


def flops(result, phase):
    rows = result.operations.query("category in ('gemm', 'attention')")
    return rows[rows["pass"] == phase].eval("flops * count").sum()


@pytest.mark.parametrize("keys", [{}, {"zero": 3}, {"mean_seq_len": 300, "length_spread": 0.6}])
def test_dpo_is_an_update_on_twice_the_sequences_and_one_more_forward_pass(keys):
    dpo, sft = run(4, **DPO, **keys), run(4, global_batch=32, micro_batch=2, **keys)
    assert dpo.phase_s["update"] == pytest.approx(sft.step_time_s)
    assert flops(dpo, "reference") == pytest.approx(flops(sft, "forward"))
    assert 0.15 < dpo.phase_s["reference"] / sft.step_time_s < 0.5
    assert sum(dpo.phase_s.values()) == pytest.approx(dpo.step_time_s)
    assert sum(dpo.breakdown_s.values()) == pytest.approx(dpo.step_time_s, rel=0.01)
    assert dpo.samples_per_s * dpo.step_time_s == pytest.approx(16)
    assert dpo.tokens_per_s * dpo.step_time_s == pytest.approx(sft.tokens_per_s * sft.step_time_s)
    assert dpo.mfu * dpo.step_time_s == pytest.approx(4 / 3 * sft.mfu * sft.step_time_s)
    alone = run(4, **DPO, reference=False, **keys)
    assert (alone.step_time_s, alone.peak_memory_bytes) == (sft.step_time_s, sft.peak_memory_bytes)


@pytest.mark.parametrize(("zero", "shards"), [(0, 1), (2, 1), (3, 4)])
def test_the_reference_stays_in_memory_in_16_bits_and_only_zero_3_shards_it(zero, shards):
    dpo, sft = run(4, **DPO, zero=zero), run(4, global_batch=32, micro_batch=2, zero=zero)
    added = dpo.peak_memory_bytes - sft.peak_memory_bytes
    assert added == pytest.approx(dpo.memory_bytes["reference"])
    assert 2 * dpo.params / shards <= added * 1.0001 < 2 * dpo.params / shards + 1.2e9
    assert sum(dpo.memory_bytes.values()) == pytest.approx(dpo.peak_memory_bytes)


@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_under_lora_the_reference_is_the_model_itself(quantize):
    keys = {"lora_rank": 16, "quantize": quantize, "fused_loss": True, "model": LARGE}
    dpo, sft = run(**DPO, **keys), run(global_batch=32, micro_batch=2, **keys)
    assert dpo.peak_memory_bytes - sft.peak_memory_bytes < 0.1 * dpo.params
    assert dpo.phase_s["reference"] > 0.2 * sft.step_time_s
    other = run(**DPO, **keys, reference=LARGE)
    added = other.peak_memory_bytes - sft.peak_memory_bytes
    assert added == pytest.approx(2 * dpo.params, rel=0.05)


def test_a_teacher_adds_its_forward_pass_its_weights_and_its_logits():
    taught, alone, teacher = run(**DISTILL), run(), run(model=LARGE)
    assert taught.phase_s["update"] == pytest.approx(alone.step_time_s)
    assert flops(taught, "teacher") == pytest.approx(flops(teacher, "forward"))
    fp32_logits = 1024 * 128256 * 4
    added = taught.peak_memory_bytes - alone.peak_memory_bytes
    assert added == pytest.approx(2 * teacher.params + fp32_logits, rel=0.02)
    assert run(**DISTILL, lora_rank=8).memory_bytes["teacher"] > 2 * teacher.params
    assert not run(objective="distillation", teacher="llama3-70b").fits


def test_a_teacher_may_be_any_source_of_a_model(tmp_path):
    model = pm.load_model(LARGE)
    (tmp_path / "mine.json").write_text(json.dumps(model.config))
    (tmp_path / "task.json").write_text(json.dumps(JOB | DISTILL | {"teacher": "mine.json"}))
    beside = pm.simulate(SMALL, {"gpu": "h100-sxm", "num_devices": 1}, tmp_path / "task.json")
    times = [run(**DISTILL | {"teacher": x}).step_time_s for x in (model, tmp_path / "mine.json")]
    assert times == [beside.step_time_s] * 2 == [run(**DISTILL).step_time_s] * 2


def test_a_quantised_teacher_keeps_its_formats_and_another_vocabulary_is_named():
    result = run(objective="distillation", teacher="qwen2.5-32b-awq", fused_loss=True)
    assert result.memory_bytes["teacher"] == pytest.approx(19.3e9, rel=0.05)
    assert [x for x in result.warnings if "tokenizer" in x]


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"objective": "distillation"}, "teacher"),
        ({"teacher": LARGE}, "go together"),
        ({"reference": False}, "needs objective dpo"),
        (DPO | {"type": "pretrain"}, "needs type finetune"),
        (DISTILL | {"teacher": "llama3-71b"}, "teacher: model 'llama3-71b'"),
        (DISTILL | {"teacher": "dit-xl-2"}, "same kind"),
        (DPO | {"max_num_tokens": 1024}, "2048"),
        (DISTILL | {"gpus": 16, "tp": 16, "framework": "megatron"}, "for the teacher, tp"),
    ],
)
def test_what_cannot_run_is_refused(keys, words):
    with pytest.raises(pm.ConfigError, match=words):
        run(**keys)


@pytest.mark.parametrize("objective", [DPO, DISTILL])
def test_sweeps_searches_and_tables_agree_with_single_runs(objective):
    system = {"gpu": "h100-sxm", "num_devices": 4}
    task = JOB | objective | {"framework": "megatron"}
    over = {"task.pp": [1, 2], "task.tp": [1, 2], "task.seq_len": [512, 4096]}
    table = pm.sweep(SMALL, system, task, over=over, breakdown=True)
    rows = [task | {k[5:]: row[k] for k in over} for row in table.to_dict("records")]
    singles = [pm.simulate(SMALL, system, row) for row in rows]
    for name in ("step_time_s", "peak_memory_bytes", "frozen_model_s", "mfu"):
        assert list(table[name]) == pytest.approx([getattr(x, name) for x in singles])
    runs = pd.DataFrame([{"model": SMALL, "gpu": "h100-sxm", "num_gpus": 4} | row for row in rows])
    predicted = pm.validate(runs).rows["predicted_step_time_s"]
    assert list(predicted) == pytest.approx(list(table.step_time_s))


def test_a_search_shards_a_teacher_that_one_gpu_cannot_hold():
    task = JOB | {"objective": "distillation", "teacher": "llama3-70b"}
    best = pm.search(SMALL, "h100-8", task, top=1).iloc[0]
    layout = {"zero": 3, "micro_batch": int(best.micro_batch), "recompute": best.recompute}
    again = pm.simulate(SMALL, "h100-8", task | layout | {"shard_degree": int(best.shard_degree)})
    assert (best.zero, again.fits) == (3, True)
    assert again.step_time_s == pytest.approx(best.step_time_s)


@pytest.mark.parametrize("layout", [{}, {"pp": 2, "vpp": 2}, {"pp": 2, "pp_schedule": "zb1p"}])
def test_the_report_and_the_figures_show_the_frozen_model(layout):
    result = run(2, **DISTILL, framework="megatron", **layout)
    assert result.timeline.end_s == pytest.approx(result.step_time_s, rel=0.05)
    assert "teacher" in {slot.phase for slot in result.timeline.slots}
    fullest = max(sum(stage.memory_bytes.values()) for stage in result.stages)
    assert fullest == pytest.approx(result.peak_memory_bytes)
    assert LARGE in result._repr_html_()
    assert result.explain()
    legend = report.plot_memory(result).figure.findobj(lambda x: hasattr(x, "get_text"))
    assert [x for x in legend if str(x.get_text()).startswith("teacher")]
    pyplot.close("all")


def test_a_column_that_cites_a_run_is_not_taken_for_a_reference_model():
    row = {"model": SMALL, "gpu": "h100-sxm", "num_gpus": 1, "reference": "Smith 2024"} | JOB
    predicted = pm.validate(pd.DataFrame([row])).rows["predicted_step_time_s"]
    assert list(predicted) == pytest.approx([run().step_time_s])


def test_a_teacher_may_be_sharded_where_the_model_is_not():
    whole, sharded = (run(4, **DISTILL, zero=2, shard_teacher=x) for x in (None, True))
    assert sharded.phase_s["update"] == whole.phase_s["update"]
    assert sharded.phase_s["teacher"] == run(4, **DISTILL, zero=3).phase_s["teacher"]
    freed = whole.peak_memory_bytes - sharded.peak_memory_bytes
    assert 0.4 < freed / (2 * pm.load_model(LARGE).params) <= 0.7501


@pytest.mark.parametrize("keys", [{"pp_layers": [12, 4]}, {"pp_layers": [6, 2, 6, 2], "vpp": 2}])
def test_a_reference_is_split_over_the_stages_as_its_model_is(keys):
    keys = keys | {"framework": "megatron", "pp": 2, "seq_len": 128}
    first = run(2, **DPO, **keys).stages[0].memory_bytes
    assert first["reference"] == pytest.approx(first["weights"], rel=0.05)


@pytest.mark.parametrize("objective", [DPO, DISTILL])
def test_on_unlike_gpus_a_batch_splits_the_frozen_model_as_a_lone_job_does(objective):
    mixed = {"stage_gpus": ["h100-sxm", "a100-sxm-80gb"], "num_devices": 2}
    task = JOB | objective | {"framework": "megatron", "pp_layers": [13, 3]}
    table = pm.sweep(SMALL, mixed, task, over={"task.global_batch": [8, 16]})
    assert table.step_time_s[1] == pytest.approx(pm.simulate(SMALL, mixed, task).step_time_s)
