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
    assert result.timeline.end_s == pytest.approx(result.step_time_s, rel=0.01)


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
