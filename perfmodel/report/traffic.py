"""One step's communication: by domain, and on the fabric."""

from typing import TYPE_CHECKING

from perfmodel.operations import Collective, Group
from perfmodel.report import style
from perfmodel.report.formatting import amount, time_unit
from perfmodel.report.stamps import stamped
from perfmodel.report.summary import title
from perfmodel.results.result import Result
from perfmodel.systems.patterns import pattern_of
from perfmodel.tasks.rl.result import RLResult

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_HIDDEN_ALPHA = 0.35


@stamped
def plot_traffic(result: Result, ax: "Axes | None" = None) -> "Axes":
    """Each domain's time on the links, exposed and hidden, with its bytes and limiting link."""
    from matplotlib.patches import Patch

    names = style.in_order(result.domains)
    ax = style.axes(ax, style.COLUMN_IN, max(0.9 + 0.3 * len(names), 1.4))
    longest_s = max((each.time_s for each in result.domains.values()), default=result.step_time_s)
    size, unit = time_unit(longest_s)
    for row, name in enumerate(names):
        domain = result.domains[name]
        ax.barh(row, domain.time_s / size, 0.7, alpha=_HIDDEN_ALPHA, **style.fill(name))
        ax.barh(row, domain.exposed_s / size, 0.7, **style.fill(name, hatched=True))
        note = f"{amount(domain.bytes, 'B')}, {domain.link}"
        style.annotate(ax, note, (domain.time_s / size, row), (3, 0), va="center")
    ax.set_yticks(range(len(names)), [f"{name} {result.domains[name].size:,}" for name in names])
    ax.set(xlim=(0, 1.9 * longest_s / size), ylim=(max(len(names), 1) - 0.4, -0.6))
    if names:
        grey = style.SERIES[-1]
        exposed = Patch(facecolor=grey, edgecolor="white", linewidth=0, hatch="////")
        style.legend(ax, {"exposed": exposed, "hidden": Patch(fc=grey, alpha=_HIDDEN_ALPHA)})
    else:
        style.annotate(ax, "no communication", (0, 0), (6, 0), va="center")
    return style.finish(ax, f"time per step ({unit})", "domain", title(result))


@stamped
def plot_fabric(
    result: Result, ax: "Axes | None" = None, *, highlight: str | None = None
) -> "Axes":
    """The interconnect, with links coloured by load and one domain marked.

    Each domain's bytes are drawn as its longest collective would send them. Of an RL step, it draws
    the trainer's update.
    """
    from perfmodel.report import fabric

    result = result.cases["update"] if isinstance(result, RLResult) else result
    domains = {}
    for name, rows in result.operations.groupby("domain"):
        longest = rows.loc[rows["time_s"].idxmax()]
        group = _group(result, name, longest["ranks"])
        op = Collective(longest["name"], longest["category"], name, group, 0, ring=name == "cp")
        domains[name] = group, pattern_of(op), result.domains[name].bytes
    system = result.details.placed_system
    ax = style.axes(ax, *fabric.SIZE_IN)
    return fabric.plot_fabric(system, domains, highlight, ax)


def _group(result: Result, domain: str, ranks: int) -> Group:
    """A domain's groups. Gradients are reduced over the context-parallel ranks too."""
    groups = result.details.groups
    own = groups[domain]
    if domain != "dp" or "cp" not in groups or ranks != own.size * groups["cp"].size:
        return own
    return Group(tuple(sorted(own.axes + groups["cp"].axes, key=lambda a: a.stride)), own.world)
