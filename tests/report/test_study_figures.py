import io

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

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
    return Figure(dpi=30).add_subplot()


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


def test_a_heat_map_blanks_illegal_cells_and_hatches_those_too_big(ax):
    report.plot_heatmap(TABLE, "system.num_devices", "task.tp", ax=ax)
    np.testing.assert_equal(ax.images[0].get_array().filled(np.nan), [[7, 4, 3], [8, 5, np.nan]])
    assert [patch.get_xy() for patch in ax.patches] == [(-0.5, -0.5), (1.5, -0.5)]


def test_accuracy_weighs_families_equally_and_keeps_their_names_as_text(ax):
    names = ["$a^$", "$a^$", "_b", "_b"]
    table = pd.DataFrame(
        {"family": names, "measured": [1, 2, 4, None], "predicted": [1.1, 1.8, 6, 1]}
    )
    report.plot_accuracy(table, ax).figure.savefig(io.BytesIO(), format="png")
    assert ax.get_title("left") == "3 runs; mean error over families 30.0%"
    assert len(ax.get_legend().get_texts()) == 2


def test_axes_carry_units():
    assert label("step_time_s") == "step time (s)"
    assert label("tokens_per_s_per_gpu") == "tokens/s per GPU"
    assert label("system.gpu.hbm_gbytes_per_s") == "hbm (GB/s)"


def test_a_table_that_cannot_be_drawn_says_why(ax):
    with pytest.raises(pm.ConfigError, match=r"did you mean 'task\.tp'"):
        report.plot_scaling(TABLE, "task.pt", ax=ax)
    with pytest.raises(pm.ConfigError, match="no valid row"):
        report.plot_scaling(TABLE.assign(valid=False), ax=ax)
    with pytest.raises(pm.ConfigError, match="holds text"):
        report.plot_scaling(TABLE.assign(name="x"), y="name", ax=ax)
