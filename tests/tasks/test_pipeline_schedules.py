"""Pipeline schedules against figures worked by hand, their own orders, and their timelines."""

import json
import random
from collections import deque
from itertools import accumulate, product

import pytest

import perfmodel as pm
from perfmodel.engine.pass_orders import PairedPass
from perfmodel.engine.pipeline_schedules import SCHEDULES, PipelineTimes
from perfmodel.errors import ConfigError
from perfmodel.report.trace import chrome_trace

KINDS = [
    *product(("1f1b", "gpipe", "zb1p"), (1, 2)),
    *[("zb2p", 1), ("zbv", 2), ("dualpipe", 1), ("dualpipev", 2)],
]
NAMES = list(dict(KINDS))
EVEN = {**pm.load_model("llama2-7b").config, "vocab_size": 128}


def closed_form(name, pp, vpp, microbatches, f, b, w):
    parts = {"forward": f * vpp, "input_gradient": b * vpp, "weight_gradient": w * vpp}
    stage = sum(parts.values())
    times = PipelineTimes(pp, microbatches, vpp, stage, pp * stage, parts.get, None)
    return SCHEDULES[name].time_s(times)


def replayed(name, pp, vpp, microbatches, f, b, w):
    """The step that the order takes when sends are free."""
    schedule = SCHEDULES[name]
    cost = {"forward": f, "backward": b + w, "input_gradient": b, "weight_gradient": w}
    queues = [deque(schedule.order(stage, pp, vpp, microbatches)) for stage in range(pp)]
    done, starts, clocks = {}, {}, [0.0] * pp

    def ready(phase, place, n):
        if phase == "forward":
            return done.get((True, place - 1, n)) if place else 0.0
        if phase == "weight_gradient":
            return done.get((False, place, n))
        return done.get((True, place, n) if place == pp * vpp - 1 else (False, place + 1, n))

    for _ in range(sum(map(len, queues))):
        for stage, queue in enumerate(queues):
            group = list(queue)[: 1 + (bool(queue) and isinstance(queue[0], PairedPass))]
            group = [(x, schedule.placement.place(stage, chunk, pp), n) for x, chunk, n in group]
            if not group or None in (inputs := [ready(*each) for each in group]):
                continue
            start = max(clocks[stage], *inputs)
            starts.setdefault(stage, start)
            clocks[stage] = start + sum(cost[queue.popleft().phase] for _ in group)
            for phase, place, n in group:
                done.setdefault((phase == "forward", place, n), clocks[stage])
    assert not any(queues)
    return max(end - starts[stage] * schedule.staggered for stage, end in enumerate(clocks))


def run(name, model=EVEN, devices=4, **task):
    task = {"pp": 4, "global_batch": 4 * devices, "pp_schedule": name} | task
    return pm.simulate(model, {"gpu": "h100-sxm", "num_devices": devices}, task)


@pytest.mark.parametrize(
    ("name", "vpp", "bubble", "peak"),
    [
        ("gpipe", 1, 5 * 6, 18),
        ("1f1b", 1, 5 * 6, 6),
        ("zb1p", 1, 5 * 2, 6),  # (p - 1)(F + B - 2W)
        ("zb2p", 1, 0, 12),
        ("zbv", 2, 5 * 2, 12),  # the last stage still waits for its first input
        ("dualpipe", 1, 2 * 4, 7),  # (p/2 - 1)(F&B + B - 3W)
        ("dualpipev", 2, 5 * 4, 13),
    ],
)
def test_textbook_figures_for_six_stages_and_passes_of_two_seconds(name, vpp, bubble, peak):
    assert closed_form(name, 6, vpp, 18, 2, 2, 2) == pytest.approx(18 * vpp * 6 + bubble)
    assert SCHEDULES[name].in_flight(0, 6, vpp, 18) == peak


@pytest.mark.parametrize(("name", "vpp"), KINDS)
@pytest.mark.parametrize("costs", [(1, 1, 1), (4, 5, 3), (3, 6, 2)])
def test_the_closed_forms_are_those_of_the_orders(name, vpp, costs):
    schedule = SCHEDULES[name]
    for pp, microbatches in product((2, 3, 4, 6), (1, 2, 3, 6, 8, 12, 18)):
        legal = all(rule.holds for rule in schedule.rules(pp, vpp, microbatches))
        if not legal or (vpp > 1 and microbatches < pp):
            continue
        case = name, pp, vpp, microbatches, *costs
        # Too few micro-batches for ZB-2P, and a slow weight gradient, can cost one pass more.
        short = schedule.staggered and microbatches < 2 * pp and costs[2] >= costs[1]
        assert closed_form(*case) == pytest.approx(replayed(*case), abs=costs[2] * short + 1e-9)
        for stage in range(pp):
            order = schedule.order(stage, pp, vpp, microbatches)
            alive = accumulate({"forward": 1, "input_gradient": 0}.get(x.phase, -1) for x in order)
            assert max(alive) == schedule.in_flight(stage, pp, vpp, microbatches), case


@pytest.mark.parametrize(("name", "vpp"), KINDS)
@pytest.mark.parametrize("pp", [2, 4, 8])
def test_the_timeline_agrees_with_the_estimate(name, vpp, pp):
    result = run(name, devices=8, pp=pp, vpp=vpp)
    assert result.timeline.end_s == pytest.approx(result.step_time_s, rel=0.015)
    assert sum(result.breakdown_s.values()) == pytest.approx(result.step_time_s)


@pytest.mark.parametrize(("name", "vpp"), KINDS)
@pytest.mark.parametrize("layers", [27, 30, 37])
def test_the_timeline_stays_near_the_estimate_for_uneven_stages(name, vpp, layers):
    model = {**pm.load_model("llama3-8b").config, "num_hidden_layers": layers}
    result = run(name, model, vpp=vpp)
    assert result.timeline.end_s == pytest.approx(result.step_time_s, rel=0.12)


@pytest.mark.parametrize("name", NAMES)
def test_a_sweep_agrees_with_single_runs(name):
    job, task = ("gpt2", "h100-8"), {"global_batch": 64, "pp_schedule": name, "zero": 1}
    table = pm.sweep(*job, task, {"task.pp": [1, 2, 4]})
    for pp, row in zip((1, 2, 4), table.itertuples(), strict=True):
        alone = pm.simulate(*job, task | {"pp": pp})
        assert row.step_time_s == pytest.approx(alone.step_time_s)
        assert row.peak_memory_bytes == pytest.approx(alone.peak_memory_bytes)


@pytest.mark.parametrize("name", NAMES)
def test_without_a_pipeline_the_schedule_changes_nothing(name):
    result, plain = run(name, pp=1), run("1f1b", pp=1)
    assert result.step_time_s == pytest.approx(plain.step_time_s)
    assert result.peak_memory_bytes == pytest.approx(plain.peak_memory_bytes)
    assert result.timeline.end_s == pytest.approx(plain.timeline.end_s)


def test_dualpipe_holds_the_weights_twice_and_a_v_once():
    plain, both, folded = (run(x).memory_bytes for x in ("1f1b", "dualpipe", "dualpipev"))
    assert both["weights"] == pytest.approx(2 * plain["weights"], rel=0.01)
    assert folded["weights"] == pytest.approx(plain["weights"], rel=0.01)
    assert both["activations"] / plain["activations"] == pytest.approx(5 / 4, rel=0.02)


def test_dualpipe_hides_expert_traffic_unless_told_not_to():
    hidden, exposed = (
        run("dualpipe", "mixtral-8x7b", 32, ep=8, **x) for x in ({}, {"ep_overlap": False})
    )
    assert hidden.step_time_s < exposed.step_time_s
    assert hidden.peak_memory_bytes == exposed.peak_memory_bytes


def test_a_v_puts_both_ends_of_the_model_on_the_first_stage():
    result = run("zbv", pp_layers=[1, 2, 3, 4, 5, 5, 6, 6])
    assert [stage.layers for stage in result.stages] == [7, 8, 8, 9]


@pytest.mark.parametrize(
    ("name", "task", "message"),
    [
        ("zbv", {"vpp": 4}, "zbv needs vpp 2"),
        ("zb2p", {"vpp": 2}, "zb2p needs vpp 1"),
        ("zbv", {"global_batch": 3}, "there are 3, and it takes 4"),
        ("dualpipev", {"global_batch": 7}, "there are 7, and it takes 8"),
        ("dualpipe", {"global_batch": 9}, "an even number of micro-batches"),
        ("dualpipe", {"pp": 3, "devices": 3}, "an even pp"),
        ("zb1p", {"type": "inference"}, "needs a backward pass"),
    ],
)
def test_an_illegal_pipeline_says_why(name, task, message):
    with pytest.raises(ConfigError, match=message):
        run(name, **task)


def test_a_trace_shows_both_halves_of_backward():
    text = json.dumps(chrome_trace(run("zbv", "gpt2")))
    assert "input_gradient 3, chunk 1" in text
    assert "weight_gradient 3, chunk 1" in text


@pytest.mark.parametrize("name", NAMES)
def test_a_search_finds_the_best_that_a_sweep_does(name):
    job, task = ("gpt2", "h100-8"), {"global_batch": 32, "pp_schedule": name, "tp": 1, "cp": 1}
    task |= {"pp": 4, "zero": 1, "shard_degree": 2, "recompute": "none", "pp_balance": "layers"}
    table = pm.sweep(*job, task, {"task.vpp": [1, 2, 3], "task.micro_batch": [1, 2, 4, 8, 16]})
    best = pm.search(*job, task, top=1)
    assert best.step_time_s[0] == pytest.approx(table.step_time_s.min())


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("model", "task"), [("t5-v1.1-xxl", {}), ("llama3-8b", {"type": "finetune", "lora_rank": 8})]
)
def test_unlike_blocks_and_frozen_weights(name, model, task):
    result = run(name, model, **task)
    assert result.timeline.end_s == pytest.approx(result.step_time_s, rel=0.12)


@pytest.mark.parametrize("seed", range(10))
def test_uneven_interleaved_chunks_agree_with_their_timeline(seed):
    rng = random.Random(seed)
    pp, vpp = rng.choice((2, 3, 4)), rng.choice((2, 3, 5))
    model = {**pm.load_model("llama3-8b").config, "num_hidden_layers": rng.choice((23, 29, 37))}
    task = {"pp": pp, "vpp": vpp, "global_batch": pp * rng.choice((1, 2, 3, 7)), "seq_len": 4096}
    task["pp_balance"] = rng.choice(("layers", "flops"))
    result = pm.simulate(model, {"gpu": "h100-sxm", "num_devices": pp}, task)
    assert result.timeline.end_s == pytest.approx(result.step_time_s, rel=0.015)


def test_a_sweep_replays_each_row_as_simulate_does():
    task = {"global_batch": 24, "seq_len": 2048, "pp_balance": "flops"}
    over = {"task.pp": [2, 4], "task.vpp": [1, 3, 5], "model.num_hidden_layers": [23, 30]}
    for _, row in pm.sweep("llama3-8b", "h100-8", task, over).iterrows():
        model = pm.load_model("llama3-8b").config | {
            "num_hidden_layers": row["model.num_hidden_layers"]
        }
        alone = pm.simulate(model, "h100-8", task | {"pp": row["task.pp"], "vpp": row["task.vpp"]})
        assert row["step_time_s"] == pytest.approx(alone.step_time_s, rel=1e-9)
