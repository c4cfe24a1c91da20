"""The shipped fit, in which each source has offsets of its own for its kernels, network and host.

The shared constants then learn from the differences within a source, which are what rank layouts.
"""

from copy import copy
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from perfmodel.arrays import Array
from perfmodel.constants import Constants
from perfmodel.errors import ConfigError
from perfmodel.validation import scoring
from perfmodel.validation.fitting import ROUNDS, Unknowns, bearing, linearised, reach
from perfmodel.validation.objective import Objective

_FEWEST_SOURCES = 10  # fewer cannot tell their own offsets from the shared constants
_MOST_REFITTED = 20  # batches of runs, up to which a fit from the priors takes seconds
_USUAL_SCATTER = 0.05  # of a source's log errors about its own offsets
_SCATTER_WEIGHT = 3.0  # measurements that this usual value counts as
_SKEW = 1.2  # less than a user's site has, so that the constants are the usual job's, not the best
_HELD = 1e-5  # the sigma of a constant that may not move
_FOLD_REACH = 1.0  # in a logarithm: far enough for one source's constants to regain their priors


@dataclass(eq=False)
class SourceFit:
    """From the priors, with the other constants as in `base`."""

    objective: Objective
    base: Constants
    logs: Array = field(init=False)  # the shared constants, then each source's offsets

    def __post_init__(self) -> None:
        self.shared, self.sites = self.objective.names(), self.objective.site_names()
        self.centre = self.objective.from_priors(self.base)
        self.weights = self._counts = self.objective.shared_weights()
        self.groups = self.objective.labels(scoring.sources)
        self.sources = sorted(set(self.groups[self.weights > 0]))
        if len(self.sources) < _FEWEST_SOURCES:
            self.sites = []
        names = [*self.shared, *self.sites * len(self.sources)]
        self.unknowns = replace(Unknowns.around(self.centre, names), skew=_SKEW)
        self.logs = self.unknowns.start

    def run(self, turns: range = range(ROUNDS)) -> "SourceFit":
        for turn in turns:
            self._linear = (self.logs, *self._linearised())
            self.weights = self._counts * self._trust(self._linear[1])
            self.logs = self._best(self.weights, reach(turn))
        self._settled = self._best(self.weights, _FOLD_REACH)
        return self

    def _best(self, weights: Array, reach: float) -> Array:
        """Solve the linear problem. A constant that only one source bears on would be that source's
        offset under another name, so it stays at its prior."""
        unknowns = self.unknowns
        if self.sites:
            lone = ~unknowns.of_site & (bearing(self._linear[2], weights, self.groups) < 2)
            unknowns = replace(unknowns, sigma=np.where(lone, _HELD, unknowns.sigma))
        return unknowns.best(*self._linear, weights, reach)

    def source_counts(self) -> dict[str, int]:
        """Return how many sources bear on each shared constant."""
        counts = bearing(self._linear[2], self.weights, self.groups).tolist()
        return dict(zip(self.shared, counts, strict=False))

    def _trust(self, error: Array) -> Array:
        """Return how much each measurement counts. A source whose times scatter widely even with
        its own offsets does something that we do not model, and would bend the constants to it."""
        trust, timed = np.ones(len(error)), self.objective.of_time() & np.isfinite(error)
        for source in self.sources if self.sites else ():
            own = timed & (self.groups == source)
            counts = np.append(self._counts[own], _SCATTER_WEIGHT)
            scatter = np.average(np.append(np.abs(error[own]), _USUAL_SCATTER), weights=counts)
            trust[own] = min(_USUAL_SCATTER / scatter, 1) ** 2
        return trust

    def values(self, logs: Array | None = None) -> dict[str, float]:
        shared = np.exp(self.logs if logs is None else logs).tolist()
        return dict(zip(self.shared, shared, strict=False))

    def offsets(self) -> dict[str, Array]:
        """Each source's ratios, in the order of `sites`."""
        own = np.exp(self.logs[len(self.shared) :]).reshape(len(self.sources), len(self.sites))
        return dict(zip(self.sources, own, strict=True))

    def _linearised(self) -> tuple[Array, Array]:
        offsets, plain = self.offsets(), np.ones(len(self.sites))
        factors = []
        for runs in self.objective.tables:
            rows = np.array([offsets.get(name, plain) for name in scoring.sources(runs)])
            factors.append(dict(zip(self.sites, rows.T, strict=True)))
        residuals = partial(self.objective.residuals, factors=factors)
        error, slopes = linearised(
            residuals, [*self.shared, *self.sites], self.centre.updated(self.values())
        )
        shared, site = np.hsplit(slopes, [len(self.shared)])
        return error, np.hstack(
            [shared, *(site * (self.groups == x)[:, None] for x in self.sources)]
        )

    def without(self, rows: Array) -> Constants:
        """Refitted without some rows. For large tables, to first order about the whole fit."""
        priced_anew = (runs for runs in self.objective.tables if runs.kind.name != "rl")
        if sum(len(runs.batches) for runs in priced_anew) <= _MOST_REFITTED:
            again = copy(self)
            again._counts, again.logs = self._counts * ~rows, self.unknowns.start
            return self.centre.updated(again.run().values())
        # The difference of two solutions of one linear problem is the rows' pull alone, and
        # holds none of the way that the whole fit had yet to go.
        pull = self._best(self.weights * ~rows, _FOLD_REACH) - self._settled
        logs = np.clip(self.logs + pull, self.unknowns.low, self.unknowns.high)
        return self.centre.updated(self.values(logs))

    def left_out(self, label: scoring.Label = scoring.sources) -> list[dict[str, Array]]:
        """Each table's predictions, by a fit without the row's source, or its family."""
        labels = self.objective.labels(label)
        if len(folds := set(labels[self.weights > 0])) < 2:
            raise ConfigError(
                "leaving one out needs measured runs of two or more families or sources"
            )
        fits, whole = (
            {x: self.without(labels == x) for x in folds},
            self.centre.updated(self.values()),
        )
        found = []
        for runs in self.objective.tables:
            own = [fits.get(name, whole) for name in label(runs)]
            factors = {x: np.array([each(x) for each in own]) / whole(x) for x in self.shared}
            columns = runs.predict(whole, factors=factors, ranged=True)
            found.append({name: x[0] for name, x in columns.items()})
        return found
