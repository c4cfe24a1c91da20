import numpy as np
import pandas as pd
import pytest

from perfmodel.constants import priors, shipped, unfitted
from perfmodel.costs.kernels import gemm_s
from perfmodel.errors import ConfigError
from perfmodel.operations import Gemm
from perfmodel.systems.accelerators import Accelerator
from perfmodel.validation.fitting import Unknowns, fit
from perfmodel.validation.kernels import kernel_residuals, weights


def gemms(**changes):
    sizes = {"m": [1, 4096, 64], "n": 8192, "k": 4096, "time_us": 100.0}
    words = {"gpu": ["h100-sxm", "a100-sxm-80gb", "h100-sxm"], "dtype": "bf16"}
    return pd.DataFrame(sizes | words | changes, index=[7, 3, 7])


def errors(table):
    return np.abs(np.expm1(kernel_residuals(table)(shipped())))


@pytest.fixture(scope="module")
def tables(shared):
    folder = shared / "measurements" / "kernels"
    use = pd.read_csv(folder / "sources.csv").set_index("source")["use"]
    found = {
        name: pd.read_csv(folder / f"{name}.csv") for name in ("gemm", "attention", "mla", "moe")
    }
    return {name: table.assign(use=table["source"].map(use)) for name, table in found.items()}


def test_residuals_are_log_errors_in_the_order_of_the_rows():
    table = gemms()
    predicted_s = [
        gemm_s(Gemm("g", row.m, row.n, row.k, "bf16"), Accelerator(base=row.gpu), shipped())
        for row in table.itertuples()
    ]
    assert np.exp(kernel_residuals(table)(shipped())) * 1e-4 == pytest.approx(predicted_s)


def test_a_lookup_row_is_priced_by_its_bytes():
    shape = {"rows": 1e15, "row_bytes": 256, "batch": 1e6, "pooling": 10, "time_us": 1e6}
    table = pd.DataFrame({"gpu": "h100-sxm", "op": ["lookup", "update"], "dtype": "fp16"} | shape)
    plain = {"efficiency": 1.0, "row_overhead_bytes": 0.0, "kernels": 0.0}
    values = {f"lookup_{k}.{op}": v for k, v in plain.items() for op in ("gather", "update")}
    moved = np.exp(kernel_residuals(table)(unfitted().updated(values))) * 3350e9
    # 2.56 GB of rows, once or twice; 256 MB of outputs; 88 MB of indices and offsets.
    assert moved == pytest.approx([2.904e9, 5.464e9])
    assert weights(table).tolist() == [1, 1]


def test_a_fit_recovers_a_known_constant():
    name = "gemm_efficiency.hopper"
    table = pd.DataFrame({"m": 1024 * np.arange(1, 31), "n": 8192, "k": 4096, "time_us": 1.0})
    table = table.assign(gpu="h100-sxm", dtype="bf16")
    table["time_us"] = np.exp(kernel_residuals(table)(unfitted().updated({name: 0.6})))
    unknowns = Unknowns.around(unfitted(), [name])
    found = fit(kernel_residuals(table), weights(table), unknowns, unfitted())
    assert found[name] == pytest.approx(0.6, rel=0.01)


def test_a_gpu_with_more_rows_counts_no_more():
    table = pd.DataFrame({"gpu": ["h100-sxm"] * 3000 + ["b200"] * 100})
    table = table.assign(dtype="bf16", m=4096, n=4096, k=4096, time_us=100.0)
    weight = weights(table)
    assert weight[:3000].sum() == pytest.approx(weight[3000:].sum())


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (gemms().drop(columns="k"), "no column k; a table of GEMM timings has gpu, dtype"),
        (gemms(time_us=[1, 0, 1]), "row 2: time_us = 0: must be greater"),
        (gemms(m=[1, "many", 1]), "row 2: m = 'many': must be a plain number"),
        (gemms(dtype="bf17"), "dtype = 'bf17': .*bf16"),
        (gemms(gpu="h100-sxn"), "gpu = 'h100-sxn'.*did you mean 'h100-sxm'"),
        (gemms(gpu=None), "'gpu' is required"),
    ],
)
def test_a_bad_table_is_refused(table, message):
    with pytest.raises(ConfigError, match=message):
        kernel_residuals(table)


def test_shipped_constants_lie_within_their_bounds():
    for name, prior in priors().items():
        assert prior.set != "kernels" or prior.low <= shipped()(name) <= prior.high, name


SIXTEEN = "use == 'fit' and dtype in ('bf16', 'fp16')"


# Bounds on the median of |predicted / measured - 1|; docs/kernels.md has the figures.
@pytest.mark.parametrize(
    ("name", "rows", "bound"),
    [
        ("gemm", f"{SIXTEEN} and m <= 512", 0.08),
        ("gemm", f"{SIXTEEN} and m > 512", 0.08),
        ("gemm", "use == 'fit' and dtype in ('fp8', 'fp8_block')", 0.13),
        ("gemm", "use == 'fit' and dtype == 'fp4'", 0.12),
        ("gemm", "use == 'check' and not source.str.startswith('simumax')", 0.12),
        ("gemm", "source.str.startswith('simumax')", 0.35),  # a slower B200: a known miss
        ("attention", f"{SIXTEEN} and phase == 'prefill' and kernel != 'trtllm'", 0.11),
        ("attention", f"{SIXTEEN} and phase == 'prefill' and kernel == 'trtllm'", 0.25),
        ("attention", f"{SIXTEEN} and phase == 'backward'", 0.13),
        ("attention", "use == 'fit' and phase == 'decode'", 0.11),
        ("attention", "use == 'check'", 0.1),
        ("mla", "use == 'fit' and phase != 'decode' and kv_dtype == 'bf16'", 0.11),
        ("mla", "use == 'fit' and phase == 'decode' and gpu != 'a100-sxm-80gb'", 0.12),
        ("mla", "use == 'check'", 0.13),
        ("moe", "routing == 'balanced'", 0.12),
        ("moe", "routing != 'balanced'", 0.15),
    ],
)
def test_error_on_published_timings(tables, name, rows, bound):
    assert np.median(errors(tables[name].query(rows))) < bound


def test_no_gpu_is_left_behind(tables):
    table = tables["gemm"].query(SIXTEEN)
    assert pd.Series(errors(table), table["gpu"]).groupby("gpu").median().max() < 0.11
