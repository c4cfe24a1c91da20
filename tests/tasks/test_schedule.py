"""The scheduler against sums worked by hand, and the estimate against the full timeline."""

import random

import numpy as np
import pytest

import perfmodel as pm
from perfmodel.engine.scheduler import Scheduler
from perfmodel.operations import Collective, MemoryPass
from perfmodel.parallel.layout import ALONE
from perfmodel.program import STREAMS, Launch, Repeat, Run, Wait


class BytesAreSeconds:
    def time_s(self, op):
        return op.size_bytes

    def stall(self, op):
        return 0.0


def compute(seconds):
    return Run(MemoryPass("compute", seconds))


def send(seconds):
    return Launch(Collective("send", "all_reduce", "dp", ALONE, seconds), STREAMS["dp"])


def run(*program):
    return Scheduler(BytesAreSeconds()).run([*program, Repeat([Wait(STREAMS["dp"], "dp")])])


@pytest.mark.parametrize(("send_s", "end_s"), [(1, 2 * 100 + 1), (3, 2 + 3 * 100)])
def test_only_the_traffic_that_compute_cannot_hide_is_exposed(send_s, end_s):
    clocks = run(Repeat([compute(2), send(send_s)], 100))
    assert (clocks.compute_s, clocks.exposed["dp"]) == (end_s, end_s - 200)


def test_a_backlog_drains_at_its_own_rate():
    repeats = np.array([0, 1, 2, 10, 1000])
    clocks = run(Repeat([send(50)]), Repeat([compute(2), send(1)], repeats))
    assert list(clocks.compute_s) == [50, 51, 52, 60, 2001]


def random_layout(rng):
    tp, pp, cp, dp = (rng.choice(sizes) for sizes in ((1, 2, 4), (1, 2, 4, 8), (1, 2), (1, 2, 8)))
    task = {"tp": tp, "pp": pp, "cp": cp, "vpp": rng.choice((1, 2)), "zero": rng.randrange(4)}
    task |= {"global_batch": dp * pp * rng.choice((1, 2, 4)), "seq_len": 4096}
    task |= {key: rng.random() < 0.5 for key in ("tp_overlap", "dp_overlap", "sequence_parallel")}
    task["recompute"] = rng.choice(("none", "full"))
    return {"gpu": "h100-sxm", "num_devices": tp * pp * cp * dp}, task


@pytest.mark.parametrize("seed", range(40))
def test_the_timeline_agrees_with_the_estimate_for_equal_stages(seed):
    model = {**pm.load_model("llama2-7b").config, "vocab_size": 128}
    result = pm.simulate(model, *random_layout(random.Random(seed)))
    assert result.timeline.end_s == pytest.approx(result.step_time_s, rel=0.015)


@pytest.mark.parametrize("seed", range(20))
def test_the_timeline_stays_near_the_estimate_for_uneven_stages(seed):
    model = {**pm.load_model("llama3-70b").config, "num_hidden_layers": 30 + seed}
    result = pm.simulate(model, *random_layout(random.Random(seed)))
    assert result.timeline.end_s == pytest.approx(result.step_time_s, rel=0.12)


def test_no_stream_runs_two_operations_at_once():
    result = pm.simulate("llama3-8b", "h100-8", {"global_batch": 16, "zero": 3, "tp": 2})
    ends = {}
    for span in sorted(result.timeline.spans(), key=lambda span: span.start_s):
        assert span.start_s >= ends.get(span.stream, 0) - 1e-9
        ends[span.stream] = span.end_s
    assert set(ends) == {"compute", "tp", "dp", "host"}


def test_a_very_long_step_is_written_out_in_part():
    timeline = pm.simulate("llama3-8b", "h100-8", {"global_batch": 32768, "pp": 8}).timeline
    assert timeline.microbatches < timeline.all_microbatches == 32768


@pytest.mark.parametrize("seed", range(60))
def test_the_parts_sum_to_the_step_on_slow_and_fast_fabrics(seed):
    rng = random.Random(seed)
    system = {"gpu": "h100-sxm", "num_devices": 64, "nic_gbps_per_gpu": 10 ** rng.uniform(0, 3)}
    task = {"global_batch": 128, "zero": rng.choice((0, 1, 2, 3, 3, 3)), "framework": "other"}
    task |= {
        "tp": rng.choice((1, 8)),
        "pp": rng.choice((1, 1, 2)),
        "shard_degree": rng.choice((None, 4)),
    }
    result = pm.simulate(
        rng.choice(("llama3-8b", "whisper-large-v3", "mixtral-8x7b")), system, task
    )
    assert sum(result.breakdown_s.values()) == pytest.approx(result.step_time_s, rel=1e-9)
    if task["pp"] == 1:  # the timeline walks every repeat
        assert result.timeline.end_s == pytest.approx(result.step_time_s, rel=0.01)


def test_a_deep_pipeline_is_written_out_within_the_limit():
    model = {**pm.load_model("gpt2").config, "num_hidden_layers": 512}
    task = {"global_batch": 1024, "pp": 256, "vpp": 2}
    timeline = pm.simulate(model, {"gpu": "h100-sxm", "num_devices": 256}, task).timeline
    assert 0 < timeline.microbatches < 256
    assert len(timeline.slots) < 60_000


def test_overlapping_experts_without_a_pipeline_holds_one_more_layer():
    task = {"global_batch": 64, "ep": 8, "zero": 1}
    plain, both = (
        pm.simulate("mixtral-8x7b", "h100-8", task | {"ep_overlap": x}) for x in (False, True)
    )
    ratio = both.memory_bytes["activations"] / plain.memory_bytes["activations"]
    assert ratio == pytest.approx(33 / 32, rel=0.002)


def test_a_speech_decoder_holds_its_cache_for_a_single_token_too():
    task = {"type": "inference", "global_batch": 16}
    table = pm.sweep("whisper-large-v3", "h100-8", task, {"task.output_tokens": [1, 2]})
    alone = pm.simulate("whisper-large-v3", "h100-8", task | {"output_tokens": 1})
    assert table.peak_memory_bytes[0] == pytest.approx(alone.peak_memory_bytes)
    assert alone.memory_bytes["activations"] > 2 * 32 * 1500 * 2 * 1280 * 2  # two samples' source


@pytest.mark.parametrize("model", ["dlrm-criteo", "dlrm-dcnv2"])
@pytest.mark.parametrize("devices", [8, 16, 64])
def test_more_memory_never_slows_a_plan_of_tables(model, devices):
    system, sizes = {"gpu": "v100-sxm-32gb", "num_devices": devices}, np.arange(8, 200, 6)
    table = pm.sweep(model, system, {"global_batch": 2048}, {"system.gpu.hbm_gib": sizes})
    assert table[table.fits].step_time_s.round(12).is_monotonic_decreasing


def test_a_reduction_held_from_the_head_does_not_slow_every_frozen_layer():
    task = {"type": "finetune", "global_batch": 8, "zero": 3, "min_frozen_layer": 3}
    result = pm.simulate(
        "qwen3-8b", {"gpu": "l40s", "num_devices": 8}, task | {"framework": "other"}
    )
    assert result.step_time_s <= sum(result.serialized_s.values())


def test_a_timeline_prints_in_a_line():
    assert len(repr(pm.simulate("llama3-8b", "h100-8", {"global_batch": 8, "pp": 2}).timeline)) < 99
