"""Try a job with one setting changed, and then with more, until it fits."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from perfmodel.arrays import scalar
from perfmodel.config import parse
from perfmodel.errors import ConfigError
from perfmodel.lowering.constraints import enforce

if TYPE_CHECKING:
    from perfmodel.results.evaluation import Evaluation

# Keys that change what is computed, and so perhaps the model's quality.
NUMERICS = ("precision", "grad_dtype", "optimizer", "exchange_dtype", "weights", "kv_cache")
_MOST_CHANGES, _FOLLOWED = 4, 2  # together; and the leanest that are built on


class Variant(NamedTuple):
    keys: Mapping[str, Any]
    evaluation: "Evaluation[Any]"
    columns: Mapping[str, Any]

    @property
    def fits(self) -> bool:
        return bool(self.columns["fits"])

    @property
    def cost_s(self) -> float:
        """Of a sample; under a rate, which fixes that, a request's latency."""
        timed = "request_rate" in self.columns
        return scalar(self.columns["e2e_s"] if timed else 1 / self.columns["samples_per_s"])

    @property
    def exact(self) -> bool:
        return self.keys.keys().isdisjoint(NUMERICS)

    def __str__(self) -> str:
        return ", ".join(f"{key}={str(value).lower()}" for key, value in self.keys.items())


def as_given(evaluation: "Evaluation[Any]") -> Variant:
    return Variant({}, evaluation, evaluation.columns())


def neighbours(start: Variant, leaner: bool = False) -> Iterator[Variant]:
    return changed(start, start.evaluation.changes(), leaner)


def changed(
    start: Variant, changes: Iterable[tuple[str, Any]], leaner: bool = False
) -> Iterator[Variant]:
    """With each change alone, if it is legal and the framework refuses it for no new reason."""
    base = start.evaluation
    refused = {rule.reason for rule in base.launch_rules() if not rule.holds}
    for key, value in changes:
        keys = {
            k: x
            for k, x in base.given.given().items()
            if k != "dp" or key not in ("tp", "pp", "cp")
        }
        try:
            task = parse(type(base.given), {**keys, key: value}, "task")
            other = replace(base, given=task)
            enforce(other.rules())
            enforce(rule for rule in other.launch_rules() if rule.reason not in refused)
            if not leaner or other.peak_memory_bytes < base.peak_memory_bytes:
                yield Variant({**start.keys, key: value}, other, other.columns())
        except ConfigError:
            continue


def ways_to_fit(evaluation: "Evaluation[Any]") -> list[Variant]:
    """The fewest changes that fit, the quickest first; any that change numerics come last."""
    level, found = [as_given(evaluation)], []
    for _ in range(_MOST_CHANGES):
        tried = {
            frozenset(x.keys.items()): x for each in level for x in neighbours(each, leaner=True)
        }
        found += [x for x in tried.values() if x.fits]
        if any(x.exact for x in found):
            break
        exact = (x for x in tried.values() if x.exact)
        level = sorted(exact, key=lambda x: scalar(x.evaluation.peak_memory_bytes))[:_FOLLOWED]
    return sorted(found, key=lambda x: (not x.exact, x.cost_s))
