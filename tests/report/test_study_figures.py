import io

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from matplotlib.image import imread

import perfmodel as pm
from perfmodel import report
from perfmodel.report.columns import label

COLUMNS = ["system.num_devices", "task.tp", "step_time_s", "dollars_per_step", "fits", "valid"]
TABLE = pd.DataFrame(
    [
        (8, 1, 7.0, 0.5, False, True),
        (8, 2, 8.0, 1.0, True, True),
        (16, 1, 4.0, 2.0, True, True),
        (16, 2, 5.0, 2.5, True, True),
        (32, 1, 3.0, 3.0, False, True),
        (32, 2, None, None, False, False),
    ],
    columns=COLUMNS,
).assign(samples_per_s=lambda table: 40 / table["step_time_s"])


@pytest.fixture
def ax():
    return Figure(dpi=50).add_subplot()


def test_scaling_takes_the_best_row_that_fits(ax):
    best, hollow, _, linear = report.plot_scaling(TABLE, ax=ax).lines
    assert best.get_xydata().tolist() == [[8, 5], [16, 10], [32, 40 / 3]]
    assert hollow.get_xdata().tolist() == [32]
    assert linear.get_ydata().tolist() == [5, 10, 20]


@pytest.mark.parametrize("x", ["step_time_s", "samples_per_s"])
def test_the_front_knows_which_way_is_better(ax, x):
    report.plot_pareto(TABLE, x, "dollars_per_step", ax, labels="system.num_devices")
    assert sorted(ax.lines[0].get_ydata()) == [1.0, 2.0]
    assert {text.get_text() for text in ax.texts} == {"8 GPUs", "16 GPUs"}


def key(ax):
    return [text.get_text().strip() for text in ax.get_legend().get_texts()]


def boxes(ax):
    return [(x + 0.5, y + 0.5) for x, y in (patch.get_xy() for patch in ax.patches)]


def designs(count):
    """A sweep with ranges and a breakdown. Later designs are faster, and draw more power."""
    rows = [
        (f"design {i}", n, True, 800 / n / (1 + i), n * (1.0 + i) ** 2)
        for i in range(count)
        for n in (8, 16)
    ]
    table = pd.DataFrame(
        rows, columns=["system", "system.num_devices", "valid", "step_time_s", "power_w"]
    )
    time_s, shares = table["step_time_s"], {"gemm": 0.7, "tp": 0.28, "pp": 0.01, "host": 0.01}
    parts = {f"breakdown.{name}": share * time_s for name, share in shares.items()}
    return table.assign(step_time_s_low=0.9 * time_s, step_time_s_high=1.2 * time_s, **parts)


def test_a_column_of_the_users_own_is_never_guessed_at(ax):
    table = TABLE.assign(speedup=8 / TABLE["step_time_s"])
    with pytest.raises(pm.ConfigError, match="pass better='higher'"):
        report.plot_scaling(table, y="speedup", ax=ax)
    with pytest.warns(UserWarning, match="'speedup' has no known direction"):
        report.plot_pareto(table, "speedup", "dollars_per_step", ax, better="lower")
    with pytest.raises(pm.ConfigError, match="must be 'higher' or 'lower'"):
        report.plot_scaling(table, ax=ax, better="more")
    for better, at_16 in (("higher", 2), ("lower", 1.6)):
        ax.clear()
        assert (
            report.plot_scaling(table, y="speedup", ax=ax, better=better).lines[0].get_ydata()[1]
            == at_16
        )
    ax.clear()  # with one row to a point, there is nothing to choose
    assert (
        len(report.plot_scaling(table, y="speedup", ax=ax, by="task.tp").lines[0].get_ydata()) == 3
    )


def test_a_band_spans_the_range(ax):
    report.plot_scaling(designs(1), y="step_time_s", ax=ax)
    corners = {tuple(each) for each in ax.collections[0].get_paths()[0].vertices}
    assert corners == {(8, 90), (8, 120), (16, 45), (16, 60)}


@pytest.mark.parametrize("count", [5, 50])
def test_every_design_is_in_the_legend_unlike_the_others_and_within_a_column(count, tmp_path):
    table = designs(count)
    for drawn in (
        report.plot_scaling(table, y="step_time_s", by="system"),
        report.plot_pareto(table, "power_w", "step_time_s", by="system"),
    ):
        assert key(drawn)[:count] == list(table["system"].unique())
        lines = drawn.get_legend().legend_handles
        assert len({(line.get_color(), line.get_marker()) for line in lines}) == len(lines)
        report.save_figure(drawn, tmp_path / "figure.png", dpi=100)
        assert imread(tmp_path / "figure.png").shape[1] == pytest.approx(333, abs=4)


def test_the_front_is_framed_and_named_by_its_inputs(ax):
    table = pd.DataFrame(
        {"task.tp": [1, 2, 4], "valid": True, "power_w": [10, 20, 900], "days": [4, 2, 90]}
    )
    report.plot_pareto(table, "power_w", "days", ax)
    assert 8 < ax.get_xlim()[0] < 10 < 20 < ax.get_xlim()[1] < 22
    assert {text.get_text(): text.xy for text in ax.texts} == {"TP 1": (10, 4), "TP 2": (20, 2)}


def test_a_front_of_one_point_is_drawn(ax):
    report.plot_pareto(designs(1), "power_w", "step_time_s", ax, better=("higher", "lower"))
    assert ax.lines[0].get_xydata().tolist() == [[16, 50]]


def test_a_heat_map_greys_what_does_not_fit_and_boxes_the_best_that_does(ax):
    report.plot_heatmap(TABLE, "system.num_devices", "task.tp", ax=ax)
    coloured, grey = (image.get_array() for image in ax.images)
    np.testing.assert_equal(coloured.filled(np.nan), [[np.nan, 4, np.nan], [8, 5, np.nan]])
    assert np.argwhere(~grey.mask).tolist() == [[0, 0], [0, 2]]
    assert boxes(ax) == [(1, 0)]


def test_a_ratio_is_centred_on_one(ax):
    table = TABLE.assign(speedup=6 / TABLE["step_time_s"])
    report.plot_heatmap(
        table, "system.num_devices", "task.tp", "speedup", ax, better="higher", best_of="row"
    )
    assert ax.images[0].norm(1.0) == pytest.approx(0.5)
    assert boxes(ax) == [(1, 0), (1, 1)]


def test_a_sweeps_rows_are_broken_down_with_small_parts_merged(ax):
    report.plot_breakdown(designs(1), ax)
    assert key(ax) == ["GEMM", "exposed TP", "other", "80% range"]
    assert [bars[0].get_width() for bars in ax.containers] == pytest.approx([70, 28, 2])
    assert [text.get_text() for text in ax.get_yticklabels()] == ["8", "16"]
    assert ax.lines[1].get_xdata().tolist() == [45, 60]
    ax.clear()
    report.plot_breakdown(designs(1), ax, form="normalized", merge_below=0)
    assert [bars[1].get_width() for bars in ax.containers] == pytest.approx([70, 28, 1, 1])


def test_a_breakdown_refuses_what_a_table_cannot_give(ax):
    with pytest.raises(pm.ConfigError, match="breakdown=True"):
        report.plot_breakdown(TABLE, ax)
    with pytest.raises(pm.ConfigError, match="only the overlapped step"):
        report.plot_breakdown(designs(1), ax, form="both")


def test_accuracy_weighs_families_equally_and_keeps_their_names_as_text(ax):
    names = ["$a^$", "$a^$", "_b", "_b"]
    table = pd.DataFrame(
        {"family": names, "measured": [1, 2, 4, None], "predicted": [1.1, 1.8, 6, 1]}
    )
    report.plot_accuracy(table, ax, in_sample=True).figure.savefig(io.BytesIO(), format="png")
    assert ax.get_title("left") == "In-sample: 3 runs; family mean error 30.0%"
    assert len(ax.get_legend().get_texts()) == 2


def test_axes_carry_units():
    assert label("step_time_s") == "step time (s)"
    assert label("tokens_per_s_per_gpu") == "tokens/s per GPU"
    assert label("system.gpu.hbm_gbytes_per_s") == "HBM bandwidth (GB/s)"
    assert label("capital_dollars") == "capital cost ($)"
    assert label("power_w") == "power (W)"
    assert label("energy_per_step_j") == "energy per step (J)"
    assert label("breakdown.tp") == "exposed TP time (s)"
    assert label("calibration.gemm_efficiency") == "GEMM efficiency (share of peak)"
    assert label("calibration.training.launch_s") == "training launch (s)"


def test_a_table_that_cannot_be_drawn_says_why(ax):
    with pytest.raises(pm.ConfigError, match=r"did you mean 'task\.tp'"):
        report.plot_scaling(TABLE, "task.pt", ax=ax)
    with pytest.raises(pm.ConfigError, match="no valid row"):
        report.plot_scaling(TABLE.assign(valid=False), ax=ax)
    with pytest.raises(pm.ConfigError, match="holds text"):
        report.plot_scaling(TABLE.assign(name="x"), y="name", ax=ax)
