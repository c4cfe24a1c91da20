"""Size a deployment for each hour of a long trace, as an autoscaler that knew the future would."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from perfmodel.explore.serve.sizing import Sizing
from perfmodel.explore.serve.trials import Row
from perfmodel.tasks.serving.replay.evaluation import ReplayedServing

HOUR_S = 3600
MOST_HOURS = 31 * 24
_LEAD_IN_S = 600  # of the hour before, which is played and not scored, to fill queues and caches
_MOST_GROWTH = 2  # on the fixed fleet: an hour that fails with so many is not short of GPUs


def trace_hours(load: ReplayedServing) -> int:
    """Return the hours in which a trace's requests arrive; 0 for any other load."""
    times_s = load.trace and load.trace.arrival_s
    return 0 if times_s is None else int(times_s[-1] // HOUR_S) + 1


def hours(sizing: Sizing, fixed: Row) -> Iterator[Row]:
    """Yield each hour, with the fewest replicas of the `fixed` deployment's that meet the targets
    in it. An hour with no load keeps one."""
    times_s = np.asarray(sizing.load.trace and sizing.load.trace.arrival_s)
    starts_s = HOUR_S * np.arange(trace_hours(sizing.load) + 1)
    firsts, leads = (np.searchsorted(times_s, starts_s - early_s) for early_s in (0, _LEAD_IN_S))
    spans_s = np.diff(np.minimum(starts_s, times_s[-1]))
    rates = np.diff(firsts) / np.maximum(spans_s, _LEAD_IN_S)
    counts = sizing.replicas(fixed)
    for hour, rate in enumerate(rates):
        lead, first, last = map(int, (leads[hour], firsts[hour], firsts[hour + 1]))
        row, holds = sizing.resized_row(fixed, [1] * len(counts)), True
        if last > first and times_s[last - 1] > times_s[lead]:
            within = replace(sizing, window=(slice(lead, last), first - lead))
            starts = [math.ceil(count * rate / rates.max()) for count in counts]
            outcome = within.fewest(fixed, starts, [_MOST_GROWTH * count for count in counts])
            row = outcome.row if (holds := all(outcome.passes)) else fixed
        yield {
            "hour": hour,
            "duration_s": float(spans_s[hour]),
            "requests": last - first,
            "gpus": row["gpus"],
            "prefill_gpus": row.get("prefill_gpus", 0),
            "holds": holds,
        }
