"""Strategy lists share passes through the engine, and each row is still what it gives alone."""

import pytest

import perfmodel as pm
from perfmodel.explore.search.strategies import LIST_KEYS

JOB = "dlrm_a_transformer", "zionex_128"
TASK = {"global_batch": 65536, "sharding": "table_wise", "recompute": "full"}


def search(**options):
    return pm.search(*JOB, TASK, cost_model="calibrated", top=None, **options)


@pytest.fixture(scope="module")
def table():
    return search()


def test_each_row_is_what_simulate_gives(table):
    assert table.attrs["candidates"] == 6 * 9 * 9
    unsharded = table[table["mlp_parallel"] == "tp"].head(9)
    for _, row in [*table.iloc[::15].iterrows(), *unsharded.iterrows()]:
        lists = {key: row[key].split(",") for key in LIST_KEYS}
        lists |= {key: [*map(int, x)] for key, x in lists.items() if key.endswith("degree")}
        alone = pm.simulate(*JOB, TASK | lists, cost_model="calibrated")
        assert row["step_time_s"] == pytest.approx(alone.step_time_s, rel=1e-9)
        assert row["peak_memory_bytes"] == pytest.approx(alone.peak_memory_bytes, rel=1e-9)


def test_a_limit_reads_each_rows_own_list(table):
    limited = search(where=["mlp_parallel == fsdp"])
    expected = table[table["mlp_parallel"] == "fsdp"]
    assert len(limited) and list(limited["step_time_s"]) == list(expected["step_time_s"])
