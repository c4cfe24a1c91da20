"""Several results side by side."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from perfmodel.report import style, summary
from perfmodel.report.formatting import (
    amount,
    dollars,
    duration,
    gib,
    number,
    odds,
    part_name,
    shorten,
)
from perfmodel.results.chances import Against, against, can_compare
from perfmodel.results.result import Result

# For each row: the result's field, and how to write it.
_ROWS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "GPUs": ("num_devices", "{:,}".format),
    "batch": ("global_batch", "{:,}".format),
    "cost model": ("cost_model", str),
    "first token": ("ttft_ms", lambda ms: duration(ms / 1e3, 3)),
    "each token": ("tpot_ms", lambda ms: duration(ms / 1e3, 3)),
    "output tokens/s": ("output_tokens_per_s", amount),
    "tokens/s": ("tokens_per_s", amount),
    "samples/s": ("samples_per_s", amount),
    "MFU": ("mfu", "{:.1%}".format),
    "memory": ("peak_memory_bytes", gib),
    "verdict": ("verdict", str),
    "days": ("days", lambda days: number(days, 3)),
    "cost of the run": ("dollars", dollars),
    "cost of 1 M tokens": ("dollars_per_million_tokens", dollars),
    "step": ("step_time_s", duration),
}
# The figures on which a run's chance against the first is given.
_CHANCES = {
    "samples_per_s": "a higher rate",
    "ttft_ms": "a quicker first token",
    "tpot_ms": "quicker tokens",
    "dollars": "a cheaper run",
    "dollars_per_million_tokens": "cheaper tokens",
}


def against_first(runs: Sequence[Result]) -> list[dict[str, Against]]:
    """Return each run's figures against the first run's. Only runs that fit have any."""
    first = runs[0]
    return [
        {
            by: against(run, first, by)
            for by in _CHANCES
            if run is not first and all(x.fits and can_compare(vars(x), by) for x in (run, first))
        }
        for run in runs
    ]


def _doubt_rows(runs: list[dict[str, Against]]) -> Iterator[tuple[str, ...]]:
    if any(rates := [run.get("samples_per_s") for run in runs]):
        yield "  80% range", *(f"{x.low:.2f}-{x.high:.2f}x" if x else "-" for x in rates)
    for by, words in _CHANCES.items():
        if any(cells := [run.get(by) for run in runs]):
            yield f"chance of {words}", *(odds(x.chance_better) if x else "-" for x in cells)


def comparison(results: Mapping[str, Result]) -> summary.Grid:
    """A column for each result, and a row for each figure that any of them has."""
    runs = list(results.values())
    speedups = (f"{run.samples_per_s / runs[0].samples_per_s:.2f}x" for run in runs)
    rows = [("relative rate", *speedups), *_doubt_rows(against_first(runs))]
    for label, (field, write) in _ROWS.items():
        values = [getattr(run, field, None) for run in runs]
        if any(value is not None for value in values):
            rows.append((label, *("-" if value is None else write(value) for value in values)))
    domains = {name for run in runs for name in run.domains}
    for name in style.in_order(name for run in runs for name in run.breakdown_s):
        times = (duration(run.breakdown_s.get(name, 0.0), 3) for run in runs)
        rows.append((f"  {part_name(name, domains)}", *times))
    return summary.Grid(("", *(shorten(label, 80) for label in results)), rows)
