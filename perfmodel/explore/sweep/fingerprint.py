"""What the rows of a sweep depend on, as a mark for the parts that it leaves on disk."""

import hashlib
import json
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from perfmodel.costs.base import CostModel
from perfmodel.costs.kernel_source import KernelSource
from perfmodel.explore.sweep.run import SweepPlan
from perfmodel.files import PACKAGE

_CODE = (".py", ".toml", ".json")


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def fingerprint(plan: SweepPlan) -> str:
    """Return a hash of all that decides the rows and how they fall into chunks. A checkout can
    change without its version, so the package's own files count too."""
    from importlib.metadata import version

    code = [digest(path) for path in sorted(PACKAGE.rglob("*")) if path.suffix in _CODE]
    axes = [(key.key, key.axis, key.values) for key in plan.space.keys]
    sweep = (
        plan.space.bases,
        axes,
        plan.labels,
        plan.chunks[0],
        plan.goal,
        plan.limits,
        plan.breakdown,
    )
    engine = (
        version("perfmodel"),
        code,
        plan.cost_model,
        plan.constants.values,
        plan.constants.traced,
    )
    return hashlib.sha256(json.dumps(_plain([sweep, engine])).encode()).hexdigest()[:16]


def _plain(value: Any) -> Any:
    """Return a value as JSON, with a hash of each file that it names, and no object's address."""
    if isinstance(value, np.ndarray) and value.dtype != object:
        return str(value.dtype), hashlib.sha256(value.tobytes()).hexdigest()
    if isinstance(value, str):
        named = os.path.isfile(value)  # noqa: PTH113 (a graph, or a trace)
        return [value, digest(Path(value))] if named else value
    if isinstance(value, Mapping):
        return [(str(key), _plain(item)) for key, item in value.items()]
    if isinstance(value, Collection):
        return [_plain(item) for item in value]
    if isinstance(value, CostModel | KernelSource):
        return type(value).__name__, getattr(value, "name", ""), _plain(vars(value))
    return re.sub(r" at 0x[0-9a-f]+", "", repr(value))
