import pytest

from perfmodel import load_system
from perfmodel.operations import Axis, Group
from perfmodel.report.fabric import plot_fabric


def drawn(devices, **network):
    system = load_system({"gpu": "h100-sxm", "num_devices": devices, "network": network})
    tp, dp = (Group((axis,), devices) for axis in (Axis(4, 1), Axis(devices // 4, 4)))
    return plot_fabric(system, {"tp": (tp, "ring", 1e9), "dp": (dp, "ring", 1e9)}, "tp")


@pytest.mark.parametrize(("wraps", "links"), [(True, 2 * 32), (False, 3 * 8 + 7 * 4)])
def test_a_flat_torus_shows_every_chip_and_link(wraps, links):
    ax = drawn(32, shape=[4, 8], wraparound=wraps)
    lines, _, chips = ax.collections
    assert (len(lines.get_segments()), len(chips.get_offsets())) == (links, 32)
    assert ax.get_legend().get_title().get_text().split() == ["x:", "tp", "y:", "dp"]


@pytest.mark.parametrize(
    ("network", "word"),
    [
        ({"shape": [64], "failed": ["gpu0--gpu1"]}, "torus"),
        ({"shape": [4, 4, 4], "failed": ["gpu21--gpu22"]}, "torus"),
        ({"shape": [4, 2, 2, 4], "degraded": {"gpu0--gpu1": 0.5}}, "torus"),
        ({"topology": "dragonfly", "groups": 4, "failed": ["leaf0--leaf1"]}, "dragonfly"),
    ],
)
def test_a_direct_fabric_fits_a_column_and_marks_a_fault_once(network, word):
    ax = drawn(64, **network)
    assert word in ax.get_title(loc="left")
    assert len(ax.collections[1].get_segments()) == 1
    ax.figure.draw_without_rendering()
    assert ax.figure.get_tightbbox().width <= 3.33
