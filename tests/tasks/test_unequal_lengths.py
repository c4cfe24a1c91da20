"""Samples of unequal length: by hand, and against lengths that are drawn."""

import json

import numpy as np
import pandas as pd
import pytest

import perfmodel as pm
from perfmodel.models.lengths import LengthDistribution, power_law_spread

MODEL = "llama3.2-1b"
LAYERS, HIDDEN = 16, 2048


def run(gpus=1, model=MODEL, **keys):
    task = {"type": "finetune", "seq_len": 4096, "global_batch": 16} | keys
    return pm.simulate(model, {"gpu": "h100-sxm", "num_devices": gpus}, task)


def flops(result, name):
    rows = result.operations
    return rows[(rows["name"] == name) & (rows["pass"] == "forward")].eval("flops * count").sum()


def tokens(result):
    """A rank's in a step, from the output matrix of attention."""
    return flops(result, "o") / (2 * LAYERS * HIDDEN**2)


def squares(result):
    return flops(result, "attention") / (2 * LAYERS * HIDDEN)


def drawn(mean, spread, cap, shape):
    both = (cap / mean - 1) / spread**2 - 1
    return cap * np.random.default_rng(0).beta(both * mean / cap, both * (1 - mean / cap), shape)


@pytest.mark.parametrize("spread", [0, 0.5, 1.5])
def test_packing_cuts_attention_by_the_ratio_of_the_squares_and_leaves_memory(spread):
    whole = run(seq_len=65536)
    packed = run(seq_len=65536, sample_packing=True, mean_seq_len=2048, length_spread=spread)
    assert squares(packed) / squares(whole) == pytest.approx((1 + spread**2) / 32, rel=1e-3)
    assert tokens(packed) == pytest.approx(tokens(whole))
    assert packed.peak_memory_bytes == pytest.approx(whole.peak_memory_bytes)
    assert packed.tokens_per_s * packed.step_time_s == pytest.approx(16 * 65536)
    assert packed.step_time_s < whole.step_time_s / 2
    assert packed.mfu < 0.6
    assert packed.padding_share == 0


def test_samples_above_half_a_pack_have_one_each():
    result = run(sample_packing=True, mean_seq_len=3072, length_spread=0)
    assert result.padding_share == pytest.approx(0.25)
    assert (tokens(result), squares(result)) == pytest.approx((16 * 4096, 16 * 3072**2), rel=1e-3)


def test_packing_says_when_it_cannot_shorten_attention():
    alone = run(sample_packing=True)
    assert alone.step_time_s == run().step_time_s
    assert [x for x in alone.warnings if "sample_packing" in x and "priced as one sample" in x]
    masked = run(sample_packing=True, mean_seq_len=512, attention="unfused")
    assert masked.step_time_s == pytest.approx(run(attention="unfused").step_time_s)


@pytest.mark.parametrize(
    "model", [MODEL, "bert-base", "t5-v1.1-xxl", "mixtral-8x7b", "hstu-ranking"]
)
@pytest.mark.parametrize("keys", [{}, {"padding": "none"}, {"zero": 3}, {"type": "inference"}])
def test_equal_lengths_give_the_answers_of_one_length(model, keys):
    plain = run(
        4,
        model,
        seq_len=256,
        micro_batch=2,
        type=keys.get("type", "finetune"),
        zero=keys.get("zero", 0),
    )
    equal = run(
        4,
        model,
        seq_len=512,
        micro_batch=2,
        mean_seq_len=256,
        length_spread=0,
        **{"zero": 0} | keys,
    )
    for name in ("step_time_s", "peak_memory_bytes", "mfu", "tokens_per_s"):
        assert getattr(equal, name) == pytest.approx(getattr(plain, name)), name


def test_padding_to_the_cap_takes_its_time_for_fewer_tokens():
    full, padded = run(), run(mean_seq_len=1024, length_spread=1, padding="max_length")
    assert (padded.step_time_s, padded.peak_memory_bytes) == pytest.approx(
        (full.step_time_s, full.peak_memory_bytes)
    )
    assert (padded.padding_share, padded.tokens_per_s) == pytest.approx(
        (0.75, full.tokens_per_s / 4)
    )
    days = [
        run(train_tokens=1e9, **x).days
        for x in ({}, {"mean_seq_len": 1024, "padding": "max_length"})
    ]
    assert days[1] == pytest.approx(4 * days[0])


def test_the_longest_of_a_batch_is_that_of_real_samples():
    """Orca-Math under fms-hf-tuning: 289 tokens a sample, and these once a batch is padded."""
    lengths = LengthDistribution(289.0, 0.5, 4096.0)
    assert lengths.moment(1, np.array([2, 4, 8])) == pytest.approx([369, 444, 524], rel=0.02)


@pytest.mark.parametrize("padding", ["longest", "none"])
@pytest.mark.parametrize(
    ("zero", "gpus", "rows"), [(0, 1, 4), (0, 8, 1), (0, 8, 4), (3, 8, 1), (3, 32, 4)]
)
def test_the_step_follows_the_slowest_rank_of_drawn_lengths(padding, zero, gpus, rows):
    keys = {"mean_seq_len": 600, "length_spread": 0.8, "padding": padding, "zero": zero}
    result = run(gpus, global_batch=gpus * rows * 4, micro_batch=rows, **keys)
    lengths = drawn(600, 0.8, 4096, (2000, gpus, 4, rows))
    for power, found in ((1, tokens(result)), (2, squares(result))):
        each = rows * lengths.max(3) ** power if padding == "longest" else (lengths**power).sum(3)
        slowest = each.max(1).sum(1) if zero == 3 else each.sum(2).max(1)
        assert found == pytest.approx(slowest.mean(), rel=0.03 * power)
    padded = lengths.max(3).mean() if padding == "longest" else lengths.mean()
    assert result.padding_share == pytest.approx(1 - lengths.mean() / padded, abs=0.01)
    assert (result.straggler_share > 0) == (gpus > 1)


def one_forward_one_backward_s(times_s, stages):
    """Replay 1F1B. A forward takes a third of its micro-batch's time on a stage."""
    count, ends, free = len(times_s), {}, [0.0] * stages
    orders = []
    for stage in range(stages):
        ahead = min(stages - 1 - stage, count)
        order = [("f", i) for i in range(ahead)]
        for i in range(count):
            order += [("f", i + ahead)] * (i + ahead < count) + [("b", i)]
        orders.append(order[::-1])
    while any(orders):
        for stage, order in enumerate(orders):
            while order:
                kind, i = order[-1]
                source = stage + (1 if kind == "b" else -1)
                if 0 <= source < stages and (kind, i, source) not in ends:
                    break
                start = max(free[stage], ends.get((kind, i, source), 0.0))
                free[stage] = ends[*order.pop(), stage] = (
                    start + times_s[i] * (1 + (kind == "b")) / 3
                )
    return max(free)


@pytest.mark.parametrize(("stages", "count"), [(2, 16), (4, 8), (4, 32), (8, 32)])
def test_a_pipeline_is_slowed_as_a_replay_of_unequal_micro_batches_is(stages, count):
    result = run(stages, pp=stages, global_batch=count, mean_seq_len=600, length_spread=0.8)
    replays = [one_forward_one_backward_s(x, stages) for x in drawn(600, 0.8, 4096, (60, count))]
    length = tokens(result) * stages / count
    assert length * (count + stages - 1) == pytest.approx(np.mean(replays), rel=0.08)


def test_memory_holds_the_longest_micro_batch():
    keys = {"mean_seq_len": 500, "length_spread": 0.5, "micro_batch": 4}
    assert run(**keys).peak_memory_bytes == pytest.approx(run(micro_batch=4).peak_memory_bytes)
    assert run(mean_seq_len=500).peak_memory_bytes == pytest.approx(run().peak_memory_bytes)
    unpadded = run(**keys, padding="none").peak_memory_bytes
    assert (
        run(seq_len=4096 + 3 * 500).peak_memory_bytes
        < unpadded
        < run(micro_batch=2).peak_memory_bytes
    )


def test_a_budget_of_tokens_sizes_the_micro_batches():
    keys = {"global_batch": 100, "mean_seq_len": 1000, "length_spread": 0.7}
    result = run(max_num_tokens=16384, **keys)
    assert result.layout["microbatches"] == 7  # 100,000 tokens
    assert (tokens(result), squares(result)) == pytest.approx((1e5, 1.49e8), rel=1e-3)
    assert result.peak_memory_bytes == pytest.approx(run(micro_batch=4).peak_memory_bytes, rel=1e-3)
    assert run(4, pp=4, max_num_tokens=16384, **keys).layout["microbatches"] == 8
    assert run(max_num_tokens=9000).step_time_s == pytest.approx(run(micro_batch=2).step_time_s)
    forward = run(type="inference", max_num_tokens=16384, **keys)
    assert (forward.task, tokens(forward)) == ("inference", pytest.approx(1e5))


def test_a_recommender_has_the_spread_of_a_power_law():
    lengths = np.minimum(np.random.default_rng(0).random(10**6) ** (-1 / 0.2), 4096)
    assert power_law_spread(lengths.mean(), 4096) == pytest.approx(
        lengths.std() / lengths.mean(), rel=0.01
    )


@pytest.mark.parametrize(
    "text",
    [
        "100\n300\n800\n5000\n",
        "\ufeff100\r\n300\r\n800\r\n5,000\r\n\r\n",
        "id;Num Tokens\n1;100\n2;300\n3;800\n4;5000\n",
        ",length\n0,100\n1,300\n2,800\n3,5000.0\n",
        "[100, 300, 800, 5000]",
        '{"length": 100}\n{"length": 300}\n{"length": 800}\n{"length": 5000}\n',
    ],
)
def test_a_file_of_lengths_gives_its_own_sums(tmp_path, text):
    (tmp_path / "lengths.txt").write_text(text, encoding="utf-8")
    task = {"seq_len": 1000, "global_batch": 4, "lengths": "lengths.txt"}
    (tmp_path / "task.json").write_text(json.dumps(task))
    result = pm.simulate(MODEL, {"gpu": "h100-sxm", "num_devices": 1}, tmp_path / "task.json")
    assert (tokens(result), squares(result)) == pytest.approx((2200, 1_740_000), rel=3e-3)
    assert [x for x in result.warnings if "cuts 1 of the 4 samples" in x]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "no lengths"),
        ("5\n-2\n", "sample 2"),
        ("a,b\n1,2\n", "needs one column"),
        ("[1,", "JSON"),
    ],
)
def test_a_bad_file_of_lengths_is_named(tmp_path, text, words):
    (path := tmp_path / "lengths.csv").write_text(text)
    with pytest.raises(pm.ConfigError, match=words):
        run(lengths=str(path))


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"mean_seq_len": 5000}, "at most seq_len"),
        ({"mean_seq_len": 2048, "length_spread": 1.5}, "at most 1;"),
        ({"length_spread": 0.5}, "needs mean_seq_len"),
        ({"max_num_tokens": 2048}, "must hold the longest"),
        ({"max_num_tokens": 8192, "micro_batch": 2}, "keep one"),
        ({"model": "dlrm-criteo", "seq_len": None, "mean_seq_len": 5}, "are sequences"),
    ],
)
def test_lengths_that_cannot_be_are_refused(keys, words):
    with pytest.raises(pm.ConfigError, match=words):
        run(**keys)


@pytest.mark.parametrize(
    "keys",
    [{"micro_batch": 2}, {"padding": "none"}, {"sample_packing": True}, {"max_num_tokens": 8192}],
)
def test_sweeps_searches_and_tables_agree_with_single_runs(keys):
    system = {"gpu": "h100-sxm", "num_devices": 4}
    task = {"type": "finetune", "global_batch": 32, "seq_len": 4096, "mean_seq_len": 600} | keys
    over = {"task.mean_seq_len": [300, 2048], "task.length_spread": [0, 0.8], "task.pp": [1, 2]}
    table = pm.sweep(MODEL, system, task, over=over)
    names = ["step_time_s", "peak_memory_bytes", "padding_share", "straggler_share", "mfu"]
    rows = [task | {k[5:]: row[k] for k in over} for row in table.to_dict("records")]
    singles = [pm.simulate(MODEL, system, row) for row in rows]
    assert table[names].to_numpy() == pytest.approx(
        np.array([[getattr(x, n) for n in names] for x in singles])
    )
    runs = pd.DataFrame([{"model": MODEL, "gpu": "h100-sxm", "num_gpus": 4} | row for row in rows])
    predicted = pm.validate(runs).rows["predicted_step_time_s"]
    assert list(predicted) == pytest.approx(list(table.step_time_s))

    task |= {"length_spread": 0.8}
    best = pm.search(MODEL, system, task, top=3).iloc[0]
    layout = {
        k: best[k]
        for k in ("tp", "pp", "cp", "vpp", "zero", "recompute", "micro_batch", "shard_degree")
        if k in best
    }
    assert ("micro_batch" in layout) == ("max_num_tokens" not in keys)
    layout |= {k: best[k] for k in ("sequence_parallel", "pp_schedule", "tp_overlap", "pp_balance")}
    again = pm.simulate(MODEL, system, json.loads(pd.Series(task | layout).to_json()))
    assert again.step_time_s == pytest.approx(best.step_time_s)
    assert best.step_time_s <= pm.simulate(MODEL, system, task).step_time_s


def test_a_file_beside_the_task_is_found_when_keys_are_changed_or_swept(cli, tmp_path):
    (folder := tmp_path / "job").mkdir()
    (folder / "lengths.txt").write_text("100\n300\n")
    path = folder / "task.json"
    path.write_text(json.dumps({"global_batch": 8, "lengths": "lengths.txt"}))
    words = "run", "-m", MODEL, "-s", "h100-8", "-t", path, "--json", "--no-figures"
    found = cli(*words, "--set", "task.zero=1").json
    assert found["tokens_per_s"] / found["samples_per_s"] == pytest.approx(200)
    table = pm.sweep(MODEL, "h100-8", path, over={"task.seq_len": [200, 400]})
    assert list(table.tokens_per_s / table.samples_per_s) == pytest.approx([150, 200])
