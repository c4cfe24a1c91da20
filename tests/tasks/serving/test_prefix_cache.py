"""The prefix cache, against a cache of single blocks and against the reference hit rates."""

import gzip
import json
from collections import OrderedDict
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import perfmodel as pm
from perfmodel.tasks.case import load_case
from perfmodel.tasks.serving.replay.play import Clients, Pool, play
from perfmodel.tasks.serving.replay.prefix_cache import CacheRules
from perfmodel.tasks.serving.replay.prefixes import Prefixes
from perfmodel.tasks.serving.replay.requests import Requests, recorded

REFERENCE = Path(__file__).parents[4] / "shared" / "reference" / "conversations"
GPU = {"name": "large", "hbm_gib": 4000, "bf16_tflops": 1e3, "hbm_gbytes_per_s": 3e3}
LARGE = {"gpu": GPU, "num_devices": 1}
ONE_AT_A_TIME = {"mode": "concurrency", "batch": 1, "engine": "sglang"}


def random_hashes(seed, count=300):
    """Each request goes on from some part of an earlier one. Ids are not chained."""
    rng, lists = np.random.default_rng(seed), [[0]]
    for _ in range(count - 1):
        earlier = lists[rng.integers(len(lists))]
        lists.append([*earlier[: rng.integers(1, len(earlier) + 3)], *rng.integers(4, size=3)])
    return [list(map(int, ids[: rng.integers(1, 2 * len(ids))])) for ids in lists]


def block_by_block(lists, capacity):
    """Return each request's leading blocks that a plain LRU cache has."""
    cache, hits = OrderedDict(), []
    for ids in lists:
        blocks = [tuple(ids[: n + 1]) for n in range(len(ids))]
        hits.append(next((n for n, x in enumerate(blocks) if x not in cache), len(blocks)))
        for block in reversed(blocks):
            cache.pop(block, None)
            cache[block] = True
        while len(cache) > capacity:
            cache.popitem(last=False)
    return np.array(hits)


def write(path, lists, block=16, short=0, **columns):
    rows = (
        {"input_length": block * len(ids) - short, "output_length": 1, "hash_ids": ids}
        | {name: cells[row] for name, cells in columns.items()}
        for row, ids in enumerate(lists)
    )
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def rules(**changes):
    case = load_case("llama3-8b", "h100-sxm", {"request_rate": 1}).checked()
    return replace(case.schedulers[0], **{"state_tokens": 0, "cache": CacheRules(), **changes})


def played(requests, rules, clients=1):
    none = np.zeros(len(requests.inputs))
    return play(requests, [Pool(rules, 1, "sticky")], Clients(clients), none, none)


@pytest.mark.parametrize("seed", range(4))
def test_each_tier_hits_what_a_cache_of_single_blocks_does(tmp_path, seed):
    lists, (gpu, host) = random_hashes(seed), (30 + 20 * seed, 200)
    trace = recorded(pm.load_task({"requests": write(tmp_path / "t", lists), **ONE_AT_A_TIME}))
    reuse = played(trace, rules(room=16 * gpu, cache=CacheRules(1, 16 * host, 1e-6))).reuse
    on_gpu, on_host = (
        np.minimum(16 * block_by_block(lists, n), trace.inputs - 1) for n in (gpu, host)
    )
    assert 0 < on_gpu.sum() < on_host.sum()
    assert reuse.hits == pytest.approx(on_host)
    assert reuse.hits - reuse.host_hits == pytest.approx(on_gpu)


@pytest.mark.skipif(not REFERENCE.exists(), reason="needs the reference traces")
@pytest.mark.parametrize("name", ["mooncake_conversation_3000", "mooncake_synthetic_3000"])
def test_hit_rates_are_the_references_at_every_capacity(name):
    task = {"requests": REFERENCE / f"{name}.jsonl.gz", **ONE_AT_A_TIME}
    whole = load_case("llama3.2-1b", LARGE, task).checked().state.cache.capacity_tokens
    for row in pd.read_csv(REFERENCE / "hit_rates.csv").query("trace == @name").itertuples():
        sized = task | {"kv_fraction": min(row.capacity_tokens / whole, 1)}
        found = load_case("llama3.2-1b", LARGE, sized).checked().measured["cache_hit_rate"]
        assert found == pytest.approx(row.hit_rate_tokens, abs=0.005)


def test_requests_that_run_together_hold_their_prefix_once():
    shared = Prefixes.of_groups(np.zeros(8, int), [1000])
    run = played(Requests(None, np.full(8, 1100), np.full(8, 51), shared), rules(room=2300), 8)
    assert run.peak_tokens == 1000 + 8 * 150
    assert (run.reuse.hits.tolist(), run.preemptions.sum()) == ([0] + 7 * [1000], 0)


def test_running_requests_push_cached_tokens_out():
    prefixes = Prefixes.of_groups(np.array([0, 1, 0]), [1000, 10])
    for output, hits in (1, 1000), (1401, 500):  # of 2,000, the second then takes 100 or 1,500
        requests = Requests(None, np.array([1010, 100, 1010]), np.array([1, output, 1]), prefixes)
        assert played(requests, rules(room=2000)).reuse.hits[2] == hits


def test_a_load_from_the_host_takes_its_links_time_and_holds_up_nobody_else():
    prefixes = Prefixes.of_groups(np.array([0, 1, 0, 2]), [1000, 1200, 10])
    requests = Requests(np.array([0, 1, 2, 2.1]), np.array([1001, 1201, 1001, 20]), np.ones(4, int))
    quick, slow = (
        played(requests._replace(prefixes=prefixes), rules(room=1201, cache=CacheRules(1, 9e3, s)))
        for s in (0.0, 1e-3)
    )
    assert slow.reuse.host_hits.tolist() == [0, 0, 1000, 0]
    assert slow.first_s - quick.first_s == pytest.approx([0, 0, 1, 0])


def test_a_recurrent_state_is_evicted_with_all_its_tokens():
    turns = Prefixes.of_groups(np.zeros(3, int), [0], owner=np.array([0, 1, 0]))
    for other, hits in (100, 1000), (700, 0):
        requests = Requests(None, np.array([1000, other, 1100]), np.ones(3, int), turns)
        assert played(requests, rules(room=2000, state_tokens=200)).reuse.hits[2] == hits


@pytest.mark.parametrize(("block", "short"), [(512, 100), (16, 0), (64, 63), (100, 30), (16, -9)])
def test_the_size_of_a_block_is_read_from_the_lengths(tmp_path, block, short):
    lists = [[*range(40), 100], [*range(40), 101], [*range(200, 230)]]
    path = write(tmp_path / "t", lists, block, short)
    table = pm.simulate("llama3.2-1b", "h100-sxm", {"requests": path, **ONE_AT_A_TIME}).requests
    assert table["cached_tokens"].tolist() == [0, pytest.approx(40 * block, rel=0.011), 0]


def test_a_trace_hits_the_same_however_it_was_saved(tmp_path):
    path = write(tmp_path / "t.jsonl", lists := random_hashes(0, 50))
    table = pd.read_json(path, lines=True)
    table.to_csv(tmp_path / "t.csv")
    table.assign(hash_ids=[" ".join(map(str, x)) for x in lists]).to_csv(tmp_path / "bare.csv")
    (tmp_path / "t.gz").write_bytes(gzip.compress(path.read_bytes()))
    write(tmp_path / "text.jsonl", [[f"{n:x}f" for n in ids] for ids in lists])
    write(tmp_path / "large.jsonl", [[2**64 - n for n in ids] for ids in lists])
    found = [
        recorded(pm.load_task({"requests": each, **ONE_AT_A_TIME})).prefixes.repeated_tokens()
        for each in tmp_path.iterdir()
    ]
    assert found == 6 * [16 * block_by_block(lists, np.inf).sum()]


def test_hashes_that_fit_no_block_are_refused_with_a_way_out(tmp_path):
    path = write(tmp_path / "t", [[1] * 9, [1] * 9], input_length=[100, 9000])
    with pytest.raises(pm.ConfigError, match="give trace_block_size"):
        recorded(pm.load_task({"requests": path, **ONE_AT_A_TIME}))
    with pytest.raises(pm.ConfigError, match="too many hash_ids"):
        recorded(pm.load_task({"requests": path, "trace_block_size": 2000, **ONE_AT_A_TIME}))
    given = {"requests": path, "prefix_hit_rate": 0.5, **ONE_AT_A_TIME}
    assert "not read: hash_ids" in "".join(pm.simulate("llama3-8b", "h100-sxm", given).warnings)


@pytest.mark.parametrize(
    "columns",
    [
        {},
        {"session_id": ["a", "b", "a", "b", "a"]},
        {"chat_id": [10, 11, 12, 13, 14], "parent_chat_id": [-1, -1, 10, 11, 12]},
    ],
)
def test_a_traces_conversations_come_from_its_sessions_or_its_hashes(tmp_path, columns):
    lists = [[0, 1, 2], [0, 3, 4], [0, 1, 5, 6], [0, 3, 7], [0, 1, 5, 8, 9]]
    path = write(tmp_path / "t", lists, 512, 100, **columns)
    numbers = recorded(pm.load_task({"requests": path, **ONE_AT_A_TIME})).prefixes.conversation
    assert pd.factorize(numbers)[0].tolist() == [0, 1, 0, 1, 0]
