"""No two labels of a figure overlap or read alike."""

from itertools import combinations

import pandas as pd
import pytest
from matplotlib import pyplot
from matplotlib.text import Text

import perfmodel as pm
from perfmodel import report


@pytest.fixture(autouse=True)
def closed():
    yield
    pyplot.close("all")


def check(ax, texts, distinct=True):
    ax.figure.draw_without_rendering()
    words = [text.get_text() for text in texts]
    assert len(words) > 1
    assert not distinct or len(set(words)) == len(words)
    for one, other in combinations(texts, 2):  # an annotation's own extent has its leader too
        assert not Text.get_window_extent(one).overlaps(Text.get_window_extent(other)), words


@pytest.mark.parametrize(
    "job", [("h100-8", "llama3-70b-serve"), ("h100-512", "llama3-70b-pretrain")]
)
def test_the_roofline(job):
    ax = report.plot_roofline(pm.simulate("llama3-70b", *job))
    check(ax, ax.texts)
    roof = ax.lines[0].get_transform().transform_path(ax.lines[0].get_path())
    assert not any(roof.intersects_bbox(Text.get_window_extent(x), False) for x in ax.texts)


def test_a_pareto_front_names_each_setting_once():
    table = pd.DataFrame(
        {"tp": [1, 1, 2, 1, 2, 4], "days": range(1, 7), "dollars": range(6, 0, -1)}
    )
    ax = report.plot_pareto(table, "days", "dollars", labels="tp")
    check(ax, ax.texts)
    assert len(ax.texts) == 3


def test_a_searchs_front_is_named_by_layouts():
    table = pm.search("gpt2", "h100-8", {"global_batch": 16}, top=200)
    ax = report.plot_pareto(table, "peak_memory_bytes", "step_time_s")
    check(ax, ax.texts)
    assert not any("tokens/s" in text.get_text() for text in ax.texts)


def test_a_serving_front():
    ax = report.plot_front(pm.serve("gpt2", ["2xh100", "2xa100"], input_len=64, output_len=64))
    check(ax, ax.texts)


@pytest.mark.parametrize("xs", [[1024 * 2**i for i in range(7)], [1e6, 1.001e6, 1.002e6]])
def test_scaling_ticks_and_series(xs):
    rows = [(x, scale, 479e3 * scale + i) for i, x in enumerate(xs) for scale in (1, 1.001)]
    ax = report.plot_scaling(pd.DataFrame(rows, columns=["x", "by", "y"]), "x", "y", by="by")
    ax.figure.draw_without_rendering()
    for texts in (ax.get_xticklabels(), ax.get_yticklabels(), ax.get_legend().get_texts()):
        check(ax, texts)


@pytest.mark.parametrize("network", [{}, {"degraded": {"nic9": 0.5, "nic100": 0.5}}])
def test_a_switched_fabric_fits_a_column(network):
    system = {"gpu": "h100-sxm", "num_devices": 512, "network": network}
    result = pm.simulate("gpt2", system, {"global_batch": 512, "tp": 4})
    ax = report.plot_fabric(result, highlight="dp")
    check(ax, ax.texts, distinct=False)
    assert ax.figure.get_tightbbox().width <= 3.33
