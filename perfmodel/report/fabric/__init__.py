"""Draw the interconnect, with links coloured by how long a step keeps them busy."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from perfmodel.errors import ConfigError, suggest
from perfmodel.report.fabric.direct import draw_dragonfly, draw_torus
from perfmodel.report.fabric.links import Domains, healthy_fabric
from perfmodel.report.fabric.tiers import draw_tiers
from perfmodel.report.style import COLUMN_IN
from perfmodel.systems.cluster import System
from perfmodel.systems.paths import wiring

SIZE_IN = COLUMN_IN, 3.7


def plot_fabric(
    system: System, groups: Domains, highlight: str | None = None, ax: Axes | None = None
) -> Axes:
    """The fabric under a step's traffic. A line that stands for several links has the colour of
    the busiest."""
    if highlight is not None and highlight not in groups:
        raise ConfigError(
            f"highlight = '{highlight}': no such domain; {suggest(highlight, groups)}"
        )
    if ax is None:
        ax = Figure(figsize=SIZE_IN, layout="constrained").add_subplot()
    wires = wiring(healthy_fabric(system))
    if system.network.sites > 1:
        draw_tiers(ax, system, groups, highlight)
    elif wires.torus:
        draw_torus(ax, system, wires.torus, groups, highlight)
    elif wires.adaptive.any():
        draw_dragonfly(ax, system, groups, highlight)
    else:
        draw_tiers(ax, system, groups, highlight)
    return ax
