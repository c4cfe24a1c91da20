import numpy as np
import pandas as pd
import pytest

from perfmodel.constants import shipped, unfitted
from perfmodel.errors import ConfigError
from perfmodel.systems.cluster import load_system
from perfmodel.validation import fitting
from perfmodel.validation.collectives import (
    collective_residuals,
    dispatch_residuals,
    read_nccl_tests,
    weights,
)

NEW = """\
# Collective test starting: all_gather_perf
# nThread 1 nGpus 1 minBytes 8 maxBytes 1073741824 step: 2(factor) warmup iters: 5 iters: 20
#  Rank  0 Group  0 Pid  11 on  host-a device  0 [0x19] NVIDIA H100 80GB HBM3
#  Rank  1 Group  0 Pid  12 on  host-b device  0 [0x19] NVIDIA H100 80GB HBM3
#                                            out-of-place                in-place
#     size    count  type redop root    time  algbw  busbw #wrong    time  algbw  busbw #wrong
         0        0 float  none   -1    0.21   0.00   0.00      0    0.20   0.00   0.00      0
host-a:11:11 [0] NCCL INFO Connected all rings
1073741824 134217728 float none   -1   11200  95.87  47.94      0   11100  96.73  48.37    N/A
# Collective test concluded: all_gather_perf
# Collective test starting: broadcast_perf
      1024      256 float  none    0   20.00   0.05   0.05      0   20.00   0.05   0.05      0
[1,0]<stdout>:# Collective test starting: alltoall_perf
[1,0]<stdout>:  1024   32 float  none   -1   30.50   0.03   0.03    N/A   30.00   0.03   0.03  N/A
"""
OLD = """\
#                                     out-of-place                       in-place
#     size   count  type redop   time   algbw   busbw  error   time   algbw   busbw  error
 134217728 33554432 float  sum   1000  134.22  251.66  5e-07   1001  134.08  251.41  5e-07
"""
OLD_GATHER = "   1048576   16384  float   120   8.74   8.19  0e+00   119   8.81   8.26  0e+00\n"


def fit_rows(shared, name):
    folder = shared / "measurements/kernels"
    use = pd.read_csv(folder / "sources.csv").set_index("source")["use"]
    table = pd.read_csv(folder / name)
    return table[table["source"].map(use) == "fit"]


def test_median_errors_of_collectives(shared):
    table = fit_rows(shared, "collectives.csv")
    error = np.abs(np.expm1(collective_residuals(table)(shipped())))
    inside, large = table["num_gpus"] <= table["gpus_per_domain"], table["size_bytes"] >= 2**26
    assert np.median(error[inside]) <= 0.10
    assert np.median(error[inside & large]) <= 0.10
    assert np.median(error[inside & (table["size_bytes"] <= 2**18)]) <= 0.10
    assert np.median(error[~inside & large]) <= 0.20


def test_median_errors_of_expert_dispatch(shared):
    table = fit_rows(shared, "deepep.csv")
    error = np.abs(np.expm1(dispatch_residuals(table)(shipped())))
    assert pd.Series(error).groupby(table["kernel"].to_numpy()).median().max() <= 0.15


def read(folder, text, name="run.log"):
    (folder / name).write_text(text)
    return read_nccl_tests(folder / name, load_system({"gpu": "h100-sxm", "num_devices": 16}))[0]


def test_several_tests_in_one_file(tmp_path):
    columns = ["op", "num_gpus", "gpus_per_domain", "size_bytes", "time_us"]
    assert read(tmp_path, NEW + OLD)[columns].to_numpy().tolist() == [
        ["all_gather", 2, 1, 2**30, 11200],
        ["all_to_all", 16, 8, 1024, 30.5],
        ["all_reduce", 16, 8, 2**27, 1000],
    ]


def test_an_unnamed_test_needs_a_hint(tmp_path):
    table = read(tmp_path, OLD_GATHER, "allgather_16.txt")
    assert table[["op", "time_us"]].to_numpy().tolist() == [["all_gather", 120]]
    with pytest.raises(ConfigError, match="cannot tell which collective"):
        read(tmp_path, OLD_GATHER)
    with pytest.raises(ConfigError, match="no nccl-tests results"):
        read(tmp_path, "Segmentation fault\n")


def test_a_fit_finds_a_slow_network():
    sizes = np.geomspace(2**28, 2**34, 7)
    keys = {"gpu": "h100-sxm", "op": "all_gather", "num_gpus": 4, "gpus_per_domain": 1}
    table = pd.DataFrame({**keys, "size_bytes": sizes, "time_us": sizes * 0.75 / 35e9 * 1e6})
    residuals, names = collective_residuals(table), ["nic_efficiency"]
    unknowns = fitting.Unknowns.around(unfitted(), names)
    found = fitting.fit(residuals, weights(table), unknowns, unfitted())
    assert found["nic_efficiency"] == pytest.approx(35 / 50, rel=0.05)


def test_a_source_with_many_sweeps_does_not_outweigh_the_rest():
    sweeps = [("big", n) for n in range(16) for _ in range(50)] + [("small", 2)] * 10
    table = pd.DataFrame(sweeps, columns=["source", "num_gpus"])
    total = pd.Series(weights(table)).groupby(table["source"]).sum()
    assert total["big"] / total["small"] == pytest.approx(4)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"op": "allreduce"}, "all_reduce"), ({"time_us": -1}, "time_us = -1"), ({"gpu": "x"}, "gpu")],
)
def test_a_bad_table_is_refused(change, message):
    row = {"gpu": "b200", "op": "all_reduce", "num_gpus": 8, "size_bytes": 8, "time_us": 9}
    with pytest.raises(ConfigError, match=message):
        collective_residuals(pd.DataFrame([{**row, **change}]))
