"""An RL step's phases: when they run and on which GPUs, and the memory of each."""

from typing import TYPE_CHECKING, cast

import numpy as np

from perfmodel.arrays import GIB
from perfmodel.errors import ConfigError
from perfmodel.report import style
from perfmodel.report.columns import words
from perfmodel.report.formatting import duration, time_unit
from perfmodel.report.rl import gpus
from perfmodel.report.stamps import stamped
from perfmodel.report.summary import title
from perfmodel.results.result import Result
from perfmodel.tasks.rl.metrics import Reinforcement
from perfmodel.tasks.rl.result import RLResult

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes

_LEAST_LANE = 0.08  # of the GPUs: the height of the host's lane


@stamped
def plot_phases(result: Result, ax: "Axes | None" = None) -> "Axes":
    """Draw an RL step. A lane's height is its GPUs, so the hatched area is the idle GPU time. A
    line in the rollout is the share of its responses that are not finished."""
    if not isinstance(result, RLResult):
        raise ConfigError("plot_phases needs the result of an RL task")
    step, (size, unit) = cast(Reinforcement, result.details), time_unit(result.step_time_s)
    ax, end = style.axes(ax, style.PAGE_IN, 2.2), result.step_time_s / size
    heights = {pool.name: float(pool.system.num_devices) for pool in step.device_pools[::-1]}
    labels = [f"{name}\n{gpus(count)}" for name, count in heights.items()]
    if "reward" in result.phases:
        heights, labels = {"host": _LEAST_LANE * result.num_devices, **heights}, ["host", *labels]
    gap = 0.03 * result.num_devices
    floors = dict(zip(heights, np.cumsum([0, *(x + gap for x in heights.values())]), strict=False))
    entries: dict[str, Artist] = {}
    for pool in step.device_pools:
        lane = floors[pool.name], heights[pool.name]
        idle = ax.broken_barh([(0, end)], lane, **style.fill("bubble", hatched=True))
    for name, phase in result.phases.items():
        span = phase.start_s / size, result.phase_s[name] / size
        for own in phase.pools or ("host",):
            bar = ax.broken_barh([span], (floors[own], heights[own]), **style.fill(name))
        entries[f"{name} {duration(result.phase_s[name], 3)}"] = bar
    if result.waiting_share > 1e-9:
        entries[f"idle, {result.waiting_share:.0%} of GPU time"] = idle
    if step.rollout.batches == 1:  # else several steps' responses share the engines
        phase, done_s = result.phases["rollout"], np.sort(step.rollout.replica.played.done_s)
        times_s = phase.start_s + np.append(0, done_s) / done_s[-1] * result.phase_s["rollout"]
        (own,) = phase.pools
        left = floors[own] + heights[own] * np.linspace(1, 0, len(times_s))
        line = ax.step(times_s / size, left, where="post", color=style.INK, linewidth=0.9)
        entries["responses not finished"] = line[0]
    ax.set_yticks([floors[name] + height / 2 for name, height in heights.items()], labels)
    ax.set(xlim=(0, end), ylim=(0, sum(heights.values()) + gap * len(heights)))
    ax.spines["left"].set_visible(False)
    ax.tick_params(axis="y", length=0)
    style.legend_below(ax, 5, entries=entries)
    heading = f"{title(result)}: {duration(result.step_time_s)} a step"
    return style.finish(ax, f"time in the step ({unit})", "", heading)


def plot_phase_memory(result: RLResult, ax: "Axes | None") -> "Axes":
    """Draw the fullest GPU of each phase. Hatched, what other phases keep there."""
    ax = style.axes(ax, style.PAGE_IN, 2.4)
    phases = {name: phase for name, phase in result.phases.items() if phase.pools}
    entries: dict[str, Artist] = {}
    tops = np.zeros(len(phases))
    for name in style.in_order(x for phase in phases.values() for x in phase.memory_bytes):
        sizes = np.array([phase.memory_bytes.get(name, 0.0) for phase in phases.values()]) / GIB
        if sizes.any():
            paint = style.fill(name.rpartition(" ")[2], hatched=" " in name)
            paint |= {"alpha": 0.55} if name.startswith("critic") else {}
            entries[words(name)] = ax.bar(range(len(phases)), sizes, 0.7, tops, **paint)[0]
            tops = tops + sizes
    capacities = [phase.capacity_bytes / GIB for phase in phases.values()]
    edges = np.arange(len(phases) + 1) - 0.5
    entries["capacity"] = ax.stairs(capacities, edges, baseline=None, color=style.ALERT, ls="--")
    ax.set_xticks(range(len(phases)), [f"{name}\n{x.verdict}" for name, x in phases.items()])
    ax.set(ylim=(0, 1.05 * max(*capacities, tops.max())))
    style.legend_below(ax, 6, entries=entries)
    return style.finish(ax, "", "memory per GPU (GiB)", f"{title(result)}: {result.verdict}", "y")
