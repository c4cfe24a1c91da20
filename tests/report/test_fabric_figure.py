import io

import pytest

from perfmodel.errors import ConfigError
from perfmodel.operations import Axis, Group
from perfmodel.report.fabric import plot_fabric
from perfmodel.systems.cluster import load_system


def domains(world):
    return {
        "tp": (Group((Axis(8, 1),), world), "ring", 4.5e9),
        "dp": (Group((Axis(world // 8, 8),), world), "ring", 1e9),
    }


def busiest_ms(ax):
    return ax.figure.axes[1].get_xlim()[1]


def test_one_node_is_drawn_whole():
    ax = plot_fabric(load_system("h100-8"), domains(8), "tp")
    assert [text.get_text() for text in ax.texts] == [*"01234567", "0"]
    assert busiest_ms(ax) == pytest.approx(4.5e9 / 450e9 * 1e3)


def test_a_large_fabric_folds_and_still_shows_its_faults():
    network = {"degraded": {"nic1003": 0.25}, "failed": ["leaf40--spine3"]}
    keys = {"name": "$x^$", "gpu": "h100-sxm", "num_devices": 2048, "network": network}
    ax = plot_fabric(load_system(keys), domains(2048), "dp")
    labels = [text.get_text() for text in ax.texts]
    assert len(labels) < 90
    assert {"1003", "40"} <= set(labels)
    assert busiest_ms(ax) == pytest.approx(1e9 / 12.5e9 * 1e3)
    ax.figure.savefig(io.BytesIO(), format="png", dpi=20)


def test_an_unknown_domain_is_refused():
    with pytest.raises(ConfigError, match="did you mean 'dp'"):
        plot_fabric(load_system("h100-8"), domains(8), "ddp")
