"""What a deployment is asked to meet."""

import math
from collections.abc import Mapping
from functools import reduce
from typing import Annotated, Any, Literal

import numpy as np

from perfmodel.arrays import Array
from perfmodel.config import Config, Count, Positive, Word

LATENCIES = ("ttft_ms", "ttft_p99_ms", "tpot_ms", "tpot_p99_ms")


class Targets(Config):
    ttft_ms: Positive | None = None
    tpot_ms: Positive | None = None
    ttft_p99_ms: Positive | None = None
    tpot_p99_ms: Positive | None = None
    by: Annotated[Literal["gpus", "cost"], Word] | None = None
    top: Count = 10
    whole_nodes: bool = False

    @property
    def has_tails(self) -> bool:
        return bool(self.ttft_p99_ms or self.tpot_p99_ms)

    def limits(self, kind: str = "") -> dict[str, float]:
        """Return the targets that are given, of the kind "ttft" or "tpot", or of both."""
        return {x: ms for x in LATENCIES if x.startswith(kind) and (ms := getattr(self, x))}

    def least_ms(self, kind: str) -> float:
        """Return the tightest target of a kind: a mean must be within it, if its tail is to be."""
        return min(self.limits(kind).values(), default=math.inf)

    def excess(self, figures: Mapping[str, Any], kind: str = "") -> float:
        """Return the largest ratio of a figure to its target. Up to 1, all are met."""
        return max((float(figures[x]) / ms for x, ms in self.limits(kind).items()), default=0.0)

    def mean_excess(self, means: Mapping[str, Array]) -> Array:
        """Return `excess` for many rows, with each mean standing in for its tail too."""
        ratios = (means[f"{key[:4]}_ms"] / ms for key, ms in self.limits().items())
        return np.asarray(reduce(np.maximum, ratios, np.zeros(means["ttft_ms"].shape)))
