import gzip
import json
import random

import pandas as pd
import pytest
from pytest import approx

import perfmodel as pm


@pytest.fixture
def small(new_trace):
    """A GEMM, an all-reduce half under it, a copy, a gap and a norm: 1,000 us a step."""
    trace = new_trace(rank=1, world=2)
    for at in (0, 1000):
        trace.mark(f"ProfilerStep#{at}")
        trace.gemm(4096, 2048, 1024, 400, at)
        trace.collective("allreduce", 2**20, 2, 400, at + 200)
        trace.kernel("Memcpy HtoD", 150, at + 550, cat="gpu_memcpy")
        trace.kernel("rms_norm", 100, at + 900)
    return trace


@pytest.mark.parametrize("name", ["t.json", "t.json.gz"])
def test_a_step_is_split_into_parts_that_add_up(small, tmp_path, name):
    profile = pm.read_profile(small.save(tmp_path / name))
    parts_us = {"gemm": 400, "elementwise": 100, "exposed communication": 200}
    parts_us |= {"copies": 100, "idle": 200}
    assert profile.breakdown_s == approx({part: x * 1e-6 for part, x in parts_us.items()})
    assert (profile.step_time_s, profile.comm_s) == approx((1e-3, 4e-4))
    assert (profile.gpu, profile.rank, len(profile.kernels)) == ("h100-sxm", 1, 6)
    assert profile.warnings == []
    rows = profile.operations().set_index("operation")
    assert rows.loc["gemm", "shape"] == (1, 4096, 2048, 1024)
    assert rows.loc["gemm", "datasheet_s"] == approx(2 * 4096 * 2048 * 1024 / 989e12, rel=0.01)
    assert rows.loc["all_reduce", "datasheet_s"] == approx(2**20 / 450e9)


@pytest.mark.parametrize("seed", range(5))
def test_times_are_those_of_counting_each_microsecond(new_trace, tmp_path, seed):
    rng, trace, busy = random.Random(seed), new_trace(), {"norm": set(), "nccl": set()}
    trace.mark("ProfilerStep#1")
    for _ in range(40):
        name, at, dur = rng.choice(list(busy)), rng.randrange(2000), rng.randrange(1, 120)
        trace.kernel(name, dur, at + 1_661_203_462_602_585)
        busy[name] |= set(range(at, at + dur))
    rng.shuffle(trace.events)
    profile, both = pm.read_profile(trace.save(tmp_path / "t.json")), busy["norm"] | busy["nccl"]
    assert profile.compute_s * 1e6 == approx(len(busy["norm"]))
    assert profile.exposed_comm_s * 1e6 == approx(len(busy["nccl"] - busy["norm"]))
    assert profile.idle_s * 1e6 == approx(max(both) + 1 - min(both) - len(both))


def test_real_traces_give_their_published_times(shared):
    folder = shared / "reference" / "profiles"
    for row in pd.read_csv(folder / "index.csv").query("format == 'kineto'").itertuples():
        profile = pm.read_profile(folder / row.file)
        assert profile.step_time_s * 1e3 == approx(row.step_ms, rel=1e-3), row.file
        assert len(profile.kernels) == row.kernels and profile.gpu
        for part in ("compute", "comm", "exposed_comm", "exposed_copy", "idle"):
            window_ms = getattr(profile, f"{part}_s") * 1e3 * profile.steps
            assert window_ms == approx(getattr(row, f"{part}_ms"), abs=1e-3), (row.file, part)


def test_a_stray_kernel_is_left_out_but_a_stall_is_not(new_trace, tmp_path):
    trace = new_trace()
    for at, dur in ((0, 2), (500_000, 5000), (525_000, 5000)):
        trace.kernel("norm", dur, at)
    profile = pm.read_profile(trace.save(tmp_path / "t.json"))
    assert (profile.step_time_s, profile.long_gaps_s) == approx((0.03, 0.02))
    assert "--steps" in profile.warnings[0] and "stray" in profile.warnings[1]
    assert pm.read_profile(tmp_path / "t.json", steps=2).step_time_s == approx(0.015)


def test_work_of_an_earlier_step_is_told_apart(small, tmp_path):
    small.kernel("norm", 1000, -1000, launched=False)
    profile = pm.read_profile(small.save(tmp_path / "t.json"))
    assert (profile.step_time_s, profile.launched.step_time_s) == approx((1.5e-3, 1e-3))
    assert "33% of its window" in profile.warnings[0]


def test_lost_kernels_are_noticed(small, tmp_path):
    small.events.pop()
    assert "have no kernel" in pm.read_profile(small.save(tmp_path / "t.json")).warnings[0]


def test_one_operators_kernels_are_one_gemm_and_fp32_may_be_tf32(new_trace, tmp_path):
    trace = new_trace()
    trace.gemm(512, 256, 128, 30, dtype="float", name="sm90_xmma_gemm_tf32f32")
    trace.event("cuda_runtime", "cudaLaunchKernel", 13, 1, correlation=99)
    trace.event("kernel", "splitKreduce_kernel", 30, 10, correlation=99)
    (row,) = pm.read_profile(trace.save(tmp_path / "t.json")).operations().to_dict("records")
    assert (row["dtype"], row["count"], row["each_s"]) == ("tf32", 1, approx(40e-6))


def test_an_unnamed_gpu_is_known_by_its_sizes(new_trace, tmp_path):
    trace = new_trace(device={"id": 0, "name": "", "numSms": 304, "totalGlobalMem": 206141652992})
    trace.kernel("norm", 5)
    assert pm.read_profile(trace.save(tmp_path / "t.json")).gpu == "mi300x"


@pytest.mark.parametrize(("visible", "node"), [(1, 8), (4, 4), (8, 8)])
def test_a_node_has_the_gpus_that_a_process_saw(new_trace, tmp_path, visible, node):
    trace = new_trace(0, 16)
    trace.head["deviceProperties"] *= visible
    trace.kernel("norm", 5)
    assert pm.read_profile(trace.save(tmp_path / "t.json")).own_system().node_ranks == node


def test_a_folder_gives_the_slowest_rank_and_collectives_without_waits(new_trace, tmp_path):
    for rank, compute_us in enumerate((100, 900)):
        trace = new_trace(rank, 2)
        trace.kernel("norm", compute_us)
        trace.collective("allreduce", 2**20, 2, 1000 - compute_us)
        trace.save(tmp_path / f"rank{rank}.json.gz")
    new_trace().save(tmp_path / "frontend.json")
    profile = pm.read_profile(tmp_path)
    assert profile.rank == 1 and profile.ranks["compute_s"].tolist() == approx([1e-4, 9e-4])
    assert profile.operations()["each_s"].tolist() == approx([1e-4])
    assert "frontend.json" in profile.warnings[-1]
    trace.save(tmp_path / "rank1-again.json")
    with pytest.raises(pm.ConfigError, match="two recordings"):
        pm.read_profile(tmp_path)


def _without_kernels(text):
    data = json.loads(text)
    data["traceEvents"] = [x for x in data["traceEvents"] if x["cat"] == "cpu_op"]
    return json.dumps(data).encode()


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda text: text[: len(text) // 2], "cut off"),
        (lambda text: text[:-1], "cut off"),
        (lambda text: gzip.compress(text)[:-30], "cut off"),
        (_without_kernels, "ProfilerActivity.CUDA"),
        (lambda text: b"", "is empty"),
        (lambda text: text.replace(b'"dur": 400', b'"dur": null'), "event 4 lacks"),
        (lambda text: text.replace(b'"dur": 400', b'"dur": oops'), "not valid JSON"),
        (lambda text: text.decode().encode("utf-16"), "UTF-16"),
        (lambda text: b'{"hidden_size": 4096}', "no PyTorch profiler trace"),
    ],
)
def test_a_bad_file_gets_its_cause(small, cli, tmp_path, spoil, cause):
    path = small.save(tmp_path / "t.json")
    path.write_bytes(spoil(path.read_bytes()))
    outcome = cli("profile", path)
    assert outcome.code == 2 and cause in outcome.err and "t.json" in outcome.err


def test_keys_may_follow_the_events_and_others_are_never_shown(small, cli, tmp_path):
    data = {"metadata": {"env": "TOKEN=sesame " * 20_000}, "traceEvents": small.events}
    (tmp_path / "t.json").write_bytes(b"\xef\xbb\xbf" + json.dumps(data | small.head).encode())
    outcome = cli("profile", "t.json", "--json", "--no-figures")
    assert (outcome.json["gpu"], outcome.json["rank"]) == ("h100-sxm", 1)
    assert outcome.json["step_time_s"] == approx(1e-3) and "sesame" not in outcome.out


def test_a_notebook_shows_a_table_and_names_stay_text(small, tmp_path):
    html = pm.read_profile(small.save(tmp_path / "<script>.json"))._repr_html_()
    assert "<td>exposed communication</td>" in html and "<script>" not in html
