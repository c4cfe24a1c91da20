"""The curves of scans, indexers and sparse attention, against published timings."""

import numpy as np
import pandas as pd
import pytest

import perfmodel as pm
from perfmodel.constants import priors, shipped, unfitted
from perfmodel.costs.mixers import mixer_s
from perfmodel.errors import ConfigError
from perfmodel.operations import Recurrence, Selection, SparseAttention
from perfmodel.systems.accelerators import Accelerator, catalogue
from perfmodel.validation.mixers import mixer_residuals, weights

H100, B200 = Accelerator(base="h100-sxm"), Accelerator(base="b200")
TABLES = ("mamba2", "gdn", "kda", "dsa", "dsv4")


def delta(phase, batch, queries):
    return Recurrence("scan", phase, "delta", batch, queries, 32, 16, 128, 128)


def sparse(phase, batch, queries, heads=128):
    sizes = batch, queries, 8192, heads, 1, 576, 512, True
    return SparseAttention("a", phase, "flash3", *sizes, latent=True, seen=2048, slots=2048)


def modules(**changes):
    words = {"gpu": "h100_sxm", "model": "deepseek-ai/DeepSeek-V3.2", "phase": "context"}
    types = {"gemm_type": "fp8_block", "kv_cache_dtype": "fp8"}
    sizes = {"num_heads": [128, 16], "batch_size": 1, "isl": 8192, "step": 0}
    return pd.DataFrame(words | types | sizes | {"latency_us": [14_700, 10_300]} | changes)


def test_a_scan_by_hand():
    plain = {"floor_s": 0, "overhead_tokens": 0, "tail_waves": 0, "efficiency": 0.5}
    plain |= {"token_s.delta": 0, "staging.delta": 0}
    constants = unfitted().updated({f"scan_{name}": value for name, value in plain.items()})
    # One head's token is 6 x 128 x 128 + 64 x 10 x 128 FLOPs, on one of 132 multiprocessors.
    alone_s = 1000 * 180_224 * 132 / (0.5 * 989e12)
    assert mixer_s(delta("prefill", 1, 1000), H100, constants) == pytest.approx(alone_s)
    assert mixer_s(delta("prefill", 33, 1000), H100, constants) == pytest.approx(8 * alone_s)


@pytest.mark.parametrize(
    ("op", "gpu", "measured_s"),
    [
        (Recurrence("scan", "prefill", "decay", 1, 8192, 128, 8, 128, 64, 128), B200, 8192 * 87e-9),
        (delta("prefill", 1, 8192), H100, 8192 * 48e-9),
        (delta("prefill", 8, 8192), H100, 8 * 8192 * 13e-9),
        (delta("decode", 1, 1), H100, 5e-6),
        (delta("decode", 1024, 1), H100, 1024 * 2 * 32 * 128 * 128 * 4 / 2.95e12),
    ],
)
def test_measured_scans(op, gpu, measured_s):
    assert mixer_s(op, gpu, shipped()) == pytest.approx(measured_s, rel=0.12)


def test_an_eighth_of_the_heads_takes_over_half_of_a_sparse_prefill():
    all_heads, few = np.exp(mixer_residuals(modules())(shipped()))
    assert all_heads == pytest.approx(1, abs=0.1)
    assert few == pytest.approx(1, abs=0.3)  # the engine takes a slower kernel for few heads


@pytest.mark.parametrize("name", catalogue())
@pytest.mark.parametrize("phase", ["prefill", "backward", "decode"])
def test_no_time_beats_the_roofline_or_falls_with_more_work(name, phase):
    gpu, batch = Accelerator(base=name), np.array([0.0, 1, 2, 5, 64, 4096])
    queries = 1 if phase == "decode" else 4096
    for op in (
        delta(phase, batch, queries),
        Recurrence("scan", phase, "selective", batch, queries, 8192, 1, 16, 1),
        Selection("indexer", phase, batch, queries, 8192, 6144, 64, 128, 2048),
        sparse(phase, batch, queries),
    ):
        time_s = mixer_s(op, gpu, shipped())
        assert time_s[0] == 0
        assert (np.diff(time_s) >= 0).all()
        assert (time_s >= op.flops / gpu.peak_flops("bf16")).all()
        assert (time_s >= op.moved_bytes / gpu.memory_bytes_per_s).all()


def test_rows_on_the_hosts_floor_are_not_fitted():
    table = modules(num_heads=128, isl=[512, 2048, 8192], latency_us=[1675, 1700, 14_700])
    assert weights(table).tolist() == [0, 0, 1]
    assert weights(table.assign(latency_us=[400, 1700, 14_700])).tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (modules(model="a/b"), "row 1: model.*deepseek-v3.2"),
        (modules().drop(columns="step"), "no column step; a table of sparse attention timings"),
        (modules(gpu="h100_sxn"), "did you mean 'h100-sxm'"),
    ],
)
def test_a_bad_table_is_refused(table, message):
    with pytest.raises(ConfigError, match=message):
        pm.calibrate(table)


@pytest.fixture(scope="module")
def paths(shared):
    return [shared / "field" / "kernels" / f"{name}.csv" for name in TABLES]


def error(table, constants):
    return np.median(np.abs(np.expm1(mixer_residuals(table)(constants))))


def test_calibrate_rebuilds_the_shipped_constants_and_moves_no_others(paths):
    fit = pm.calibrate(*paths, from_priors=True)
    assert fit.errors["error_after"].max() < 0.15
    assert {priors()[name].set for name in fit.rebuilt} == {"mixers"}
    assert fit.values == pytest.approx(shipped().values, rel=0.02, abs=0)


@pytest.mark.parametrize("gpu", ["h100_sxm", "b200_sxm"])
def test_a_fit_on_one_gpu_predicts_the_other(paths, gpu):
    tables = [pd.read_csv(path) for path in paths]
    fit = pm.calibrate(*(table[table["gpu"] == gpu] for table in tables), from_priors=True)
    assert max(error(table[table["gpu"] != gpu], fit) for table in tables) < 0.18
