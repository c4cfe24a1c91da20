"""Try a job with one setting changed, and then with more, until it fits."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from perfmodel.arrays import GIB, scalar
from perfmodel.config import parse
from perfmodel.errors import ConfigError
from perfmodel.lowering.constraints import enforce
from perfmodel.results.evaluation import Evaluation
from perfmodel.systems.cluster import USUAL_HOST_GIB

# Keys that change what is computed, and so perhaps the model's quality.
NUMERICS = ("precision", "grad_dtype", "optimizer", "exchange_dtype", "weights", "kv_cache")
_MOST_CHANGES, _FOLLOWED = 4, 2  # together; and the leanest that are built on
_HOST_BYTES = USUAL_HOST_GIB * GIB


class Variant(NamedTuple):
    """A job with some keys of its task changed. None leaves a key out."""

    keys: Mapping[str, Any]
    evaluation: Evaluation[Any]
    columns: Mapping[str, Any]

    @property
    def fits(self) -> bool:
        """Whether it fits. An offload that it adds may count only on a usual host's memory."""
        guessed = self.evaluation.system.host_memory_gib is None
        if guessed and any(key.startswith("offload_") and on for key, on in self.keys.items()):
            return bool(self.columns["fits"] and self.columns["host_memory_bytes"] <= _HOST_BYTES)
        return bool(self.columns["fits"])

    @property
    def cost_s(self) -> float:
        """The time for each sample; under a rate, which fixes that, a request's latency."""
        timed = "request_rate" in self.columns
        return scalar(self.columns["e2e_s"] if timed else 1 / self.columns["samples_per_s"])

    @property
    def exact(self) -> bool:
        return self.keys.keys().isdisjoint(NUMERICS)

    def __str__(self) -> str:
        written = {key: "null" if x is None else str(x).lower() for key, x in self.keys.items()}
        return ", ".join(f"{key}={text}" for key, text in written.items())


def as_given(evaluation: Evaluation[Any]) -> Variant:
    return Variant({}, evaluation, evaluation.columns())


def neighbours(start: Variant, leaner: bool = False) -> Iterator[Variant]:
    return changed(start, start.evaluation.changes(), leaner)


def changed(
    start: Variant, changes: Iterable[tuple[str, Any]], leaner: bool = False
) -> Iterator[Variant]:
    """Yield the job with each change alone, if that is legal and the framework refuses it for no
    new reason. With `leaner`, a change must also save memory."""
    base = start.evaluation
    refused = {rule.reason for rule in base.launch_rules() if not rule.holds}
    for key, value in changes:
        attempts = [{key: value}]
        if key in ("tp", "pp", "cp") and "dp" in base.given.model_fields_set:
            attempts.append({key: value, "dp": None})  # a stated dp may have to follow
        for keys in attempts:
            with suppress(ConfigError):
                given = {k: x for k, x in (base.given.given() | keys).items() if x is not None}
                other = replace(base, given=parse(type(base.given), given, "task"))
                enforce(other.rules())
                enforce(rule for rule in other.launch_rules() if rule.reason not in refused)
                if not leaner or other.peak_memory_bytes < base.peak_memory_bytes:
                    yield Variant({**start.keys, **keys}, other, other.columns())
                break


def ways_to_fit(
    evaluation: Evaluation[Any], allowed: Callable[[Variant], bool] = lambda _: True
) -> list[Variant]:
    """Return the fewest `allowed` changes that fit: the quickest first, and last any that change
    the numerics. Each round builds on the leanest jobs of the round before."""
    leanest, ways = [as_given(evaluation)], []
    for _ in range(_MOST_CHANGES):
        tried = {
            frozenset(x.keys.items()): x for job in leanest for x in neighbours(job, leaner=True)
        }
        ways += [x for x in tried.values() if x.fits and allowed(x)]
        if any(x.exact for x in ways):
            break
        exact = (x for x in tried.values() if x.exact)
        leanest = sorted(exact, key=lambda x: scalar(x.evaluation.peak_memory_bytes))[:_FOLLOWED]
    return sorted(ways, key=lambda x: (not x.exact, x.cost_s))
