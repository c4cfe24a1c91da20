"""The load that a replay is offered: its lengths as they are served, its rate and its clients."""

from dataclasses import replace
from functools import cached_property
from typing import cast

import numpy as np

from perfmodel.arrays import Array, integer
from perfmodel.errors import ConfigError
from perfmodel.tasks.serving.config import MAX_REQUESTS
from perfmodel.tasks.serving.deployment import Deployment
from perfmodel.tasks.serving.metrics import Serving
from perfmodel.tasks.serving.replay.pools import (
    steady_task,
)
from perfmodel.tasks.serving.replay.requests import (
    Requests,
    cut_to,
    drawn,
    mean_rate,
    peak_rate,
    recorded,
)

SAMPLED_LENGTHS = 20_000  # that stand for a steady state's
_SAME_MEAN = 0.01  # drawn lengths whose means are this near the task's are taken to have its means


class Offered(Serving):
    """A serving task whose requests are drawn or recorded, and have yet to be played."""

    _narrowed, _lead_in = False, 0  # to a part of its trace, with so many requests before it

    @cached_property
    def trace(self) -> Requests | None:
        return None if self.given.requests is None else recorded(self.given)

    @cached_property
    def _as_given(self) -> Deployment:
        return Deployment(self.model, self.device_pools[-1].system, self.given)

    @cached_property
    def _uncut(self) -> Requests:
        """Drawn lengths that stand for the load's. Those of a finite run are its very own."""
        if self.is_steady:
            return drawn(self.given.model_copy(update={"seed": 0}), SAMPLED_LENGTHS, 1.0)
        return drawn(self.given, self._checked_count(self._finite_count), 1.0)

    def _cut(self, requests: Requests) -> Requests:
        longest = max(integer(self._as_given.longest), integer(self._as_given.full_len))
        return cut_to(requests, longest, self.given.mode != "prefill")

    @property
    def cut_share(self) -> float:
        """The share of drawn requests that stop early, at the longest that the engine accepts."""
        if not self.given.length_spread:
            return 0.0
        whole, cut = self._uncut, self._cut(self._uncut)
        return float(np.mean(cut.inputs + cut.outputs < whole.inputs + whole.outputs))

    @cached_property
    def deployment(self) -> Deployment:
        """Its task has the mean lengths of the requests that are really served."""
        task, nominal = self.given, self._as_given
        if self.trace is not None:
            longest = int(np.max(self.trace.inputs + self.trace.outputs * (task.mode != "prefill")))
            if task.max_model_len is not None and longest > task.max_model_len:
                raise ConfigError(
                    f"max_model_len = {task.max_model_len}: {task.requests} has requests of up to "
                    f"{longest:,} tokens; raise it, or leave it out"
                )
            return self._with_lengths(self.trace, integer(task.max_model_len or longest))
        if not task.length_spread or nominal.full_len > nominal.longest:  # the rules refuse that
            return nominal
        served = self._cut(self._uncut)
        means = served.inputs.mean(), served.outputs.mean()
        if np.allclose(means, np.array([task.input_len, task.output_len]), rtol=_SAME_MEAN):
            return nominal
        return self._with_lengths(served, integer(nominal.longest))

    def _with_lengths(self, requests: Requests, longest: int) -> Deployment:
        lengths = requests.inputs if self.given.mode == "prefill" else requests.outputs
        task = steady_task(
            self.given,
            input_len=float(requests.inputs.mean()),
            output_len=float(requests.outputs.mean()),
            length_spread=float(lengths.std() / lengths.mean()),
            max_model_len=longest,
        )
        return replace(self._as_given, task=task)

    def narrow(self, rows: slice, lead_in: int) -> None:
        """Replay only some rows of its trace, of which the first `lead_in` are not scored."""
        times_s, inputs, outputs, prefixes, _ = cast(Requests, self.trace)
        times_s = cast(Array, times_s)[rows]
        own = times_s - times_s[0], inputs[rows], outputs[rows], prefixes and prefixes.of(rows)
        self.trace, self._narrowed, self._lead_in = Requests(*own), True, lead_in

    @property
    def is_steady(self) -> bool:
        """Whether the load goes on for ever, so that a replay is only a sample of it."""
        task = self.given
        ends = task.mode == "static" or (task.mode == "offline" and task.batch)
        return not (ends or task.num_requests or task.requests)

    @property
    def offered_rate(self) -> float | None:
        times_s = self.trace and self.trace.arrival_s
        if times_s is None or (self.given.request_rate and not self._narrowed):
            return self.given.request_rate
        return mean_rate(times_s)

    def peak_rate(self, slack_s: float) -> float:
        """Return the rate of service that rides out the load's bursts, if each request may wait
        `slack_s`. Poisson arrivals have no bursts beyond what a queue's formula allows for."""
        bursty = not isinstance(self.given.arrivals, str) and self.given.arrivals < 1
        times_s = (self.trace or self._uncut).arrival_s if bursty or self.trace else None
        return 0.0 if times_s is None else peak_rate(times_s, slack_s)

    @property
    def tail_len(self) -> int:
        """The 99th percentile of its prompts' lengths."""
        return int(np.percentile((self.trace or self._cut(self._uncut)).inputs, 99))

    @property
    def _clients(self) -> int:
        """Requests in flight, where the load fixes them. Offline, all of them are."""
        task = self.given
        if task.mode == "offline":
            return MAX_REQUESTS
        return integer(self._as_given.replicas if task.batch is None else task.batch)

    @property
    def _finite_count(self) -> int:
        return self.given.num_requests or integer(self.given.batch or self._clients)

    @staticmethod
    def _checked_count(count: int) -> int:
        if count > MAX_REQUESTS:
            raise ConfigError(
                f"this load takes {count:,} requests to replay, past the limit of "
                f"{MAX_REQUESTS:,}; give num_requests, or a smaller load"
            )
        return count
