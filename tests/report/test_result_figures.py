import io

import matplotlib
import pytest
from matplotlib import pyplot
from matplotlib.figure import Figure

import perfmodel as pm
from perfmodel import report
from perfmodel.report.timeline import plot_step

NAME = r"$\broken{ <b>$"
PLOTS = [
    getattr(report, f"plot_{name}")
    for name in ("breakdown", "timeline", "pipeline", "memory", "traffic", "roofline", "fabric")
]


def simulate(devices=8, **task):
    model = {**pm.load_model("llama3.2-1b").config, "name": NAME}
    system = {"gpu": "h100-sxm", "num_devices": devices, "name": NAME}
    return pm.simulate(model, system, {"seq_len": 1024, "global_batch": 8, **task})


def blank():
    return Figure(dpi=30).add_subplot()


@pytest.fixture(scope="module")
def piped():
    return simulate(tp=2, pp=2, zero=1)


@pytest.fixture(scope="module")
def dlrm():
    return pm.simulate("dlrm_a", "zionex_128", "dlrm_train")


@pytest.mark.parametrize("plot", PLOTS)
def test_each_figure_draws_on_the_axes_given_and_keeps_names_as_text(plot, piped):
    matplotlib.get_backend()  # it is chosen on first use, which would count as a change
    settings, ax = matplotlib.rcParams.copy(), blank()
    assert plot(piped, ax) is ax
    ax.figure.savefig(io.BytesIO(), format="png")
    assert "broken" in ax.get_title("left")
    assert matplotlib.rcParams == settings


def test_each_figure_takes_one_gpu_and_a_serving_result():
    serving = pm.simulate("llama3.2-1b", "h100-8", {"input_len": 64, "tp": 2, "pp": 2, "batch": 8})
    for result in (simulate(1), serving):
        assert all(plot(result, blank()).get_title("left") for plot in PLOTS)


def test_the_bars_are_madmaxs_serialized_and_overlapped_times(dlrm):
    ax = report.plot_breakdown(dlrm, blank())
    heights = [sum(bars[side].get_height() for bars in ax.containers) for side in (0, 1)]
    assert heights == pytest.approx([sum(dlrm.serialized_s.values()) * 1e3, 72.96], abs=0.01)
    assert ax.get_ylabel() == "time per step (ms)"


def test_a_category_has_one_colour_in_every_figure(dlrm):
    def colours(ax):
        key = ax.get_legend()
        pairs = zip(key.get_texts(), key.legend_handles, strict=True)
        return {text.get_text(): tuple(patch.get_facecolor()) for text, patch in pairs}

    bars = colours(report.plot_breakdown(dlrm, blank(), merge_below=0))
    lanes = colours(report.plot_timeline(dlrm, blank()))
    assert len(set(bars.values())) == len(bars)
    assert lanes == {name: bars[name] for name in lanes}


def test_the_overlapped_form_is_the_step_with_its_range(piped):
    ax = report.plot_breakdown({NAME: piped}, blank(), form="overlapped")
    ax.figure.savefig(io.BytesIO(), format="png")
    assert sum(bars[0].get_width() for bars in ax.containers) == pytest.approx(
        piped.step_time_s * 1e3
    )
    assert ax.lines[0].get_xdata() / 1e3 == pytest.approx(piped.step_time_range_s)


def test_the_roofline_names_its_longest_kernel(piped):
    kernels = piped.operations.query("flops > 0")
    longest = kernels.loc[kernels["time_s"].idxmax()]
    first = report.plot_roofline(piped, blank()).texts[0]
    assert first.get_text().split(", ")[0] == longest["name"].removesuffix(" dgrad")
    assert first.xy[0] == pytest.approx(longest["flops"] / longest["bytes"])


def test_the_tallest_stage_is_the_peak(piped):
    ax = report.plot_memory(piped, blank(), by="stage")
    stages = [sum(bars[stage].get_height() for bars in ax.containers) for stage in (0, 1)]
    assert max(stages) * 2**30 == pytest.approx(piped.peak_memory_bytes)


def test_a_dense_timeline_keeps_each_categorys_time():
    result = simulate(global_batch=128)
    ax = report.plot_timeline(result, blank())
    gemm = next(patch for patch in ax.patches if hasattr(patch, "get_data")).get_data()
    share = (gemm.baseline - gemm.values).mean() / 0.8
    assert share * result.timeline.end_s == pytest.approx(result.serialized_s["gemm"], rel=0.01)
    assert len(ax.patches) < 30


def test_a_long_pipeline_shows_its_start():
    ax = report.plot_pipeline(simulate(pp=2, global_batch=1024), blank())
    assert "the start of 256 micro-batches" in ax.get_title("left")
    assert sum(len(bars.get_paths()) for bars in ax.collections) < 200


def test_a_page_is_saved_and_closed(piped, tmp_path):
    before = pyplot.get_fignums()
    report.save_figure(plot_step(piped), tmp_path / "step.svg")
    assert "<svg" in (tmp_path / "step.svg").read_text(encoding="utf-8")
    assert pyplot.get_fignums() == before


def test_bad_arguments_are_refused(piped, tmp_path):
    with pytest.raises(pm.ConfigError, match="0 to 1"):
        report.plot_timeline(piped, blank(), stage=2)
    with pytest.raises(pm.ConfigError, match="start first"):
        report.plot_timeline(piped, blank(), window_s=(2, 1))
    with pytest.raises(pm.ConfigError, match="png, pdf or svg"):
        report.save_figure(blank(), tmp_path / "figure.doc")
