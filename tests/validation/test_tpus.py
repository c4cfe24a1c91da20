import math

import pandas as pd
import pytest

import perfmodel as pm
from perfmodel.constants import shipped
from perfmodel.costs.collectives import Collectives
from perfmodel.operations import Axis, Collective, Group


@pytest.mark.parametrize(
    ("name", "metric", "rows"), [("training", "step_time_s", 36), ("inference", "tpot_ms", 2)]
)
def test_every_published_tpu_run_is_predicted(shared, name, metric, rows):
    table = pd.read_csv(shared / f"field/{name}.csv")
    table = table[table["gpu"].str.startswith("tpu")].reset_index(drop=True)
    scored = pm.validate(table, models=shared / "field/models").rows
    error = abs(scored["predicted"].to_numpy() / table[metric].to_numpy() - 1)
    assert len(error) >= rows
    assert error.mean() < 0.15
    assert error.max() < 0.4


def test_published_tpu_collectives(shared):
    for row in pd.read_csv(shared / "field/kernels/tpu_collectives.csv").itertuples():
        shape = sorted(map(int, row.slice.split("x")))
        chips = math.prod(shape)
        system = pm.load_system({"gpu": row.chip, "num_gpus": chips, "network": {"shape": shape}})
        size = row.full_array_bytes * (2 if "both cores" in row.note else 1)
        op = Collective("", row.op, "dp", Group((Axis(row.ranks, 1),), chips), size)
        time_us = Collectives(system, shipped()).transfer(op).time_s * 1e6
        assert time_us == pytest.approx(row.time_us, rel=0.4), row
