"""The points of a sweep: its keys, their values, and the configs that these make."""

import contextlib
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any, TypeAlias, get_args

import numpy as np

from perfmodel.arrays import Array
from perfmodel.config import Config, with_key, within_limits
from perfmodel.errors import ConfigError, UnknownKeyError
from perfmodel.files import MAX_NESTING, MAX_VALUES, Kind, read_config
from perfmodel.madmax import system as madmax
from perfmodel.models.registry import check_read, load_model
from perfmodel.models.structure import Model
from perfmodel.systems.cluster import System, load_system
from perfmodel.tasks.case import AnyTask, load_task, task_schema

Over: TypeAlias = Mapping[str, Collection[Any]]

LOADERS: dict[Kind, Callable[[Any], Any]] = {
    "model": load_model,
    "system": load_system,
    "task": load_task,
}


@dataclass(frozen=True, eq=False)
class SweptKey:
    """One varied key."""

    key: str  # as it was given
    kind: Kind
    path: str  # within the config; empty for the whole of it
    values: Array  # of objects, unless all are numbers
    offsets: Array  # what each value adds to the number of a row

    def __len__(self) -> int:
        return len(self.values)

    def only(self, chosen: Any) -> "SweptKey":
        return replace(self, values=self.values[chosen], offsets=self.offsets[chosen])

    def within_limits(self, schema: type[Config]) -> Array | None:
        """Which values its declaration allows; None if they cannot be an array."""
        numbers = self.values.dtype != object and len(self) > 1
        return within_limits(schema, self.path, self.values) if numbers else None

    @cached_property
    def may_be_array(self) -> bool:
        schemas = [System] if self.kind == "system" else get_args(AnyTask) * (self.kind == "task")
        return self.path != "gpus_per_node" and any(
            self.within_limits(x) is not None for x in schemas
        )


@dataclass(frozen=True, eq=False)
class Variant:
    """A config with every key set, and the keys that go on to take arrays of legal values."""

    config: Any  # or None, if it breaks a rule
    offset: int
    axes: tuple[SweptKey, ...] = ()
    reason: str = ""


@dataclass(frozen=True, eq=False)
class Space:
    """The product of some keys' values, over three configs."""

    bases: Mapping[Kind, Any]  # the keys of each config
    axes: tuple[SweptKey, ...]

    def __len__(self) -> int:
        return math.prod(map(len, self.axes))

    def chunks(self, most: int) -> Iterator[tuple[slice, ...]]:
        """Runs of at most `most` consecutive points, each a product itself."""
        cuts, inner = [], 1
        for axis in reversed(self.axes):
            side = min(max(most // inner, 1), len(axis))
            side = math.ceil(len(axis) / math.ceil(len(axis) / side))
            cuts.append([slice(start, start + side) for start in range(0, len(axis), side)])
            inner *= len(axis)
        return product(*reversed(cuts))

    def part(self, chunk: Sequence[slice]) -> "Space":
        axes = [axis.only(cut) for axis, cut in zip(self.axes, chunk, strict=True)]
        return Space(self.bases, _numbered(axes))

    def variants(self, kind: Kind, arrays: bool = True) -> list[Variant]:
        """One config for each choice of its keys that cannot be arrays."""
        # A whole config is set before its keys, and a GPU before its rates.
        axes = [axis for axis in self.axes if axis.kind == kind]
        axes.sort(key=lambda axis: len(axis.path))
        arrays = arrays and not any(axis.path in madmax.KEYS for axis in axes)
        spread = [axis for axis in axes if arrays and axis.may_be_array]
        looped = [axis for axis in axes if axis not in spread]
        return list(_variants(kind, self.bases[kind], 0, looped, spread))


def make_space(sources: Mapping[Kind, Any], over: Over, most_points: int, way_out: str) -> Space:
    """Check the keys of a sweep. A value that a loader refuses is left to become a row."""
    if not isinstance(over, Mapping):
        raise ConfigError("over: must map keys to lists of values, as in {'task.tp': [1, 2, 4]}")
    count = math.prod(_count(key, values) for key, values in over.items())
    if count > most_points:
        raise ConfigError(f"the sweep has {count:,} points, past {most_points:,}; {way_out}")
    paths = dict(zip(over, map(_split, over), strict=True))
    if len(set(paths.values())) < len(paths):
        raise ConfigError("over: system.num_gpus and system.num_devices are one key; give one")
    as_written = any(path in madmax.KEYS for _, path in paths.values())
    axes = []
    for key, (kind, path) in paths.items():
        values = over[key] if path else [_keys(kind, each, as_written) for each in over[key]]
        axes.append(SweptKey(key, kind, path, _as_array(values), np.arange(0)))
    bases: dict[Kind, Any] = {
        kind: {} if (kind, "") in paths.values() else _keys(kind, source, as_written)
        for kind, source in sources.items()
    }
    space = Space(bases, _numbered(axes))
    for kind in LOADERS:
        _check_keys(space, kind)
    return space


def _count(key: str, values: Any) -> int:
    listed = isinstance(values, Collection) and not isinstance(values, str | bytes | Mapping)
    if not listed or getattr(values, "ndim", 1) == 0:
        raise ConfigError(f"over: {key} = {values!r}: must be a list of values")
    if (isinstance(values, range) and values[MAX_VALUES:]) or len(values) > MAX_VALUES:
        count = (values.stop - values.start) // values.step if isinstance(values, range) else None
        raise ConfigError(
            f"over: {key} has {count or len(values):,} values, past {MAX_VALUES:,}; give fewer"
        )
    if len(values) == 0:
        raise ConfigError(f"over: {key} has no values; give at least one")
    return len(values)


def _split(key: str) -> tuple[Kind, str]:
    kind, *steps = str(key).split(".")
    if kind not in LOADERS or not all(steps) or len(steps) > MAX_NESTING:
        raise ConfigError(
            f"over: unknown key '{key}'; write model.KEY, system.KEY or task.KEY, as in task.tp"
        )
    path = ".".join(steps)
    return kind, "num_devices" if key == "system.num_gpus" else path


def _as_array(values: Collection[Any]) -> Array:
    if isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype.kind in "iuf":
        return values
    plain = [
        each.tolist() if isinstance(each, np.generic | np.ndarray) else each for each in values
    ]
    if all(type(each) in (int, float) and abs(each) < 2**53 for each in plain):
        return np.array(plain)
    plain = [each.given() if isinstance(each, Config) else each for each in plain]
    return np.fromiter(plain, object, len(plain))


def _numbered(axes: Sequence[SweptKey]) -> tuple[SweptKey, ...]:
    strides = [math.prod(map(len, axes[index + 1 :])) for index in range(len(axes))]
    return tuple(
        replace(axis, offsets=np.arange(len(axis)) * stride)
        for axis, stride in zip(axes, strides, strict=True)
    )


def _keys(kind: Kind, source: Any, as_written: bool) -> Any:
    """A config's keys. Those of one that does not load yet are left for the sweep to complete."""
    if not (as_written and kind == "system" and not isinstance(source, System)):
        with contextlib.suppress(ConfigError):
            source = LOADERS[kind](source)
    if isinstance(source, Model):
        return dict(source.config) or source
    return source.given() if isinstance(source, Config) else read_config(kind, source)[0]


def _with(data: Any, axes: Sequence[SweptKey], values: Sequence[Any]) -> Any:
    for axis, value in zip(axes, values, strict=True):
        if isinstance(data, Model) and axis.path:
            raise ConfigError(f"over: {axis.key}: this model was not loaded from keys")
        data = with_key(data, axis.path, value) if axis.path else value
    return data


def _check_keys(space: Space, kind: Kind) -> None:
    """Refuse what would be wrong at every point: a config that never loads, or an unknown key."""
    axes = sorted((axis for axis in space.axes if axis.kind == kind), key=lambda a: len(a.path))
    data = _with(space.bases[kind], axes, [axis.values.item(0) for axis in axes])
    try:
        LOADERS[kind](data)
    except ConfigError as error:
        if isinstance(error, UnknownKeyError) or not axes:
            raise
    # Hugging Face's files are full of keys that mean nothing here, so their reader skips any.
    for axis in axes if kind == "model" and isinstance(data, dict) else ():
        if axis.path:
            check_read(data, axis.path, f"over: {axis.key}")


def _variants(
    kind: Kind, data: Any, offset: int, looped: Sequence[SweptKey], spread: Sequence[SweptKey]
) -> Iterator[Variant]:
    for chosen in product(*(range(len(axis)) for axis in looped)):
        pairs = list(zip(looped, chosen, strict=True))
        keys = _with(data, looped, [axis.values.item(index) for axis, index in pairs])
        start = offset + sum(int(axis.offsets[index]) for axis, index in pairs)
        yield from _checked(kind, keys, start, spread)


def _checked(kind: Kind, data: Any, offset: int, axes: Sequence[SweptKey]) -> Iterator[Variant]:
    """The variant with the legal values of `axes`, and one with a reason for each other value."""
    named = _with(data, axes, [1] * len(axes))
    schema = task_schema(named) if kind == "task" and axes else System
    fixed = schema.fixed_keys(data) if axes else ()
    masks = [None if axis.path in fixed else axis.within_limits(schema) for axis in axes]
    allowed = {axis: mask for axis, mask in zip(axes, masks, strict=True) if mask is not None}
    if looped := [axis for axis in axes if axis not in allowed or not allowed[axis].any()]:
        yield from _variants(kind, data, offset, looped, [a for a in axes if a not in looped])
        return
    # Rules between keys bar large values, so the least ones load if any do.
    keys = _with(data, axes, [axis.values[allowed[axis]].min().item() for axis in axes])
    config, reason = _load(kind, keys)
    left = list(axes)
    for index, axis in enumerate(axes if config else ()):
        most = with_key(keys, axis.path, axis.values[allowed[axis]].max().item())
        doubtful = np.flatnonzero(~allowed[axis] | bool(_load(kind, most)[1])).tolist()
        reasons = {
            i: _load(kind, with_key(keys, axis.path, axis.values.item(i)))[1] for i in doubtful
        }
        for position in (refused := [i for i in doubtful if reasons[i]]):
            rows = (*left[:index], axis.only([position]), *left[index + 1 :])
            yield Variant(None, offset, rows, reasons[position])
        left[index] = axis.only(np.delete(np.arange(len(axis)), refused)) if refused else axis
    yield Variant(config, offset, tuple(left), reason)


def _load(kind: Kind, keys: Any) -> tuple[Any, str]:
    """A config, or else why it is refused."""
    try:
        return LOADERS[kind](keys), ""
    except ConfigError as error:
        return None, str(error)
