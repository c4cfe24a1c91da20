"""The points of a sweep: its keys, their values, and the configs that these make."""

import contextlib
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any, get_args

import numpy as np

from perfmodel.arrays import Array
from perfmodel.config import Config, with_key, within_limits
from perfmodel.errors import ConfigError, UnknownKeyError
from perfmodel.explore.sweep.factors import FACTORS, Factor, check_numbers, factor_named, faults
from perfmodel.explore.sweep.over import Over, key_names, unzipped, value_count
from perfmodel.files import MAX_NESTING, Kind, own_key, read_config
from perfmodel.models.loading import check_read, load_model
from perfmodel.models.structure import Model
from perfmodel.systems import madmax_format as madmax
from perfmodel.systems.cluster import System, load_system, with_system_keys
from perfmodel.tasks.case import AnyTask, load_task, task_schema

LOADERS: dict[Kind, Callable[[Any], Any]] = {
    "model": load_model,
    "system": load_system,
    "task": load_task,
}


@dataclass(frozen=True, eq=False)
class SweptKey:
    """One varied key."""

    key: str  # as it was given
    kind: Kind | Factor
    path: str  # within the config; empty for the whole of it
    axis: int  # keys that move together share one
    values: Array  # of objects, unless all are numbers
    offsets: Array  # what each value adds to the number of a row

    def __len__(self) -> int:
        return len(self.values)

    def only(self, chosen: Any) -> "SweptKey":
        values, offsets = self.values[chosen], self.offsets[chosen]
        return SweptKey(self.key, self.kind, self.path, self.axis, values, offsets)

    def within_limits(self, schema: type[Config]) -> Array | None:
        """Return which values its declaration allows; None if they cannot be an array."""
        numbers = self.values.dtype != object and len(self) > 1
        if numbers and schema not in self._allowed:
            self._allowed[schema] = within_limits(schema, self.path, self.values)
        return self._allowed.get(schema)

    @cached_property
    def _allowed(self) -> dict[type[Config], Array | None]:
        return {}

    @cached_property
    def may_be_array(self) -> bool:
        if self.kind not in ("system", "task"):
            return self.kind in FACTORS
        schemas = [System] if self.kind == "system" else get_args(AnyTask)
        return self.path != "gpus_per_node" and any(
            self.within_limits(x) is not None for x in schemas
        )

    @property
    def may_stack(self) -> bool:
        """Whether its values are likely to give configs that differ only in their numbers."""
        if self.kind == "model":
            return not self.path or self.values.dtype != object
        return self.kind == "system" and self.path in ("", "gpu", "gpu.base")


@dataclass(frozen=True, eq=False)
class SweepAxis:
    """One side of the product: a key, or several that move together."""

    keys: tuple[SweptKey, ...]

    def __len__(self) -> int:
        return len(self.keys[0])

    def only(self, chosen: Any) -> "SweepAxis":
        if isinstance(chosen, slice) and len(range(len(self))[chosen]) == len(self):
            return self  # with what is known of its keys
        return SweepAxis(tuple(key.only(chosen) for key in self.keys))

    @property
    def may_be_array(self) -> bool:
        return all(key.may_be_array for key in self.keys)

    @property
    def may_stack(self) -> bool:
        return all(key.may_be_array or key.may_stack for key in self.keys)


@dataclass(frozen=True, eq=False)
class ConfigVariant:
    """A config with every key set, and the keys that go on to take arrays of legal values."""

    config: Any  # or None, if it breaks a rule
    held: tuple[SweptKey, ...]  # each at the one value that the config has
    axes: tuple[SweptKey, ...] = ()
    reason: str = ""


@dataclass(frozen=True, eq=False)
class Space:
    """The product of some keys' values, over three configs."""

    bases: Mapping[Kind, Any]  # the keys of each config
    axes: tuple[SweepAxis, ...]

    def __len__(self) -> int:
        return math.prod(map(len, self.axes))

    @property
    def keys(self) -> list[SweptKey]:
        return [key for axis in self.axes for key in axis.keys]

    def chunks(self, most: int) -> Iterator[tuple[slice, ...]]:
        """Yield runs of at most `most` consecutive points, each a product itself."""
        return self.boxes(self.sides(most, reversed(range(len(self.axes)))))

    def sides(self, most: int, order: Iterable[int]) -> list[int]:
        """Return the sides of a box of at most `most` points, with whole axes in this `order`."""
        sides, taken = [1] * len(self.axes), 1
        for index in order:
            length = len(self.axes[index])
            sides[index] = math.ceil(length / math.ceil(length / max(most // taken, 1)))
            taken *= length
        return sides

    def boxes(self, sides: Sequence[int]) -> Iterator[tuple[slice, ...]]:
        cuts = (
            [slice(start, min(start + side, len(axis))) for start in range(0, len(axis), side)]
            for axis, side in zip(self.axes, sides, strict=True)
        )
        return product(*cuts)

    def only(self, chunk: Sequence[slice]) -> "Space":
        """Return some of its points, which keep the numbers of their rows."""
        pairs = zip(self.axes, chunk, strict=True)
        return Space(self.bases, tuple(axis.only(cut) for axis, cut in pairs))

    def part(self, chunk: Sequence[slice]) -> "Space":
        """Return some of its points, numbered from 0."""
        return Space(self.bases, _numbered(self.only(chunk).axes))

    @property
    def rows(self) -> Array:
        return np.ravel(sum(np.ix_(*(axis.keys[0].offsets for axis in self.axes))))

    def untied(self, arrays: bool, stacks: bool = False) -> Iterator["Space"]:
        """Yield a space for each value of the zipped axes whose keys cannot all be arrays."""
        arrays = arrays and not any(key.path in madmax.KEYS for key in self.keys)
        choices = [
            [axis]
            if len(axis.keys) == 1 or (arrays and (axis.may_stack if stacks else axis.may_be_array))
            else [axis.only([index]) for index in range(len(axis))]
            for axis in self.axes
        ]
        return (Space(self.bases, axes) for axes in product(*choices))

    def variants(self, kind: Kind, arrays: bool = True) -> list[ConfigVariant]:
        """Return one config for each choice of its keys that cannot be arrays."""
        # A whole config is set before its keys, and a GPU before its rates.
        axes = [key for key in self.keys if key.kind == kind]
        axes.sort(key=lambda axis: len(axis.path))
        arrays = arrays and not any(axis.path in madmax.KEYS for axis in axes)
        loaded = {key.axis for key in axes if not key.may_be_array}
        spread = [key for key in axes if arrays and key.axis not in loaded]
        looped = [axis for axis in axes if axis not in spread]
        return list(_variants(kind, self.bases[kind], (), looped, spread))

    def factor_variants(self) -> Iterator[ConfigVariant]:
        """Yield a reason for each illegal value of the keys that no config holds, then the rest."""
        left = [key for key in self.keys if key.kind in FACTORS]
        for index, key in enumerate(left):
            reasons = faults(key.kind, key.path, key.values)
            for place, reason in reasons.items():
                rows = (*left[:index], key.only([place]), *left[index + 1 :])
                yield ConfigVariant(None, (), rows, reason)
            left[index] = key.only(np.delete(np.arange(len(key)), list(reasons)))
        yield ConfigVariant(None, (), tuple(left))


def make_space(sources: Mapping[Kind, Any], over: Over, most_points: int, way_out: str) -> Space:
    """Check the keys of a sweep. A value that a loader refuses is left to become a row."""
    count = math.prod(value_count(key, values) for key, values in over.items())
    if count > most_points:
        raise ConfigError(f"the sweep has {count:,} points, past {most_points:,}; {way_out}")
    paths = _paths([name for key in over for name in key_names(key)])
    as_written = any(path in madmax.KEYS for _, path in paths.values())

    def swept(key: str, given: Collection[Any], axis: int) -> SweptKey:
        kind, path = paths[key]
        values = _as_array(given if path else [_keys(kind, x, as_written) for x in given])
        if kind in FACTORS or path == "gpu.peak_scale":
            check_numbers(key, values)
        return SweptKey(key, kind, path, axis, values, np.arange(0))

    axes = [
        SweepAxis(tuple(swept(name, given, index) for name, given in unzipped(*pair)))
        for index, pair in enumerate(over.items())
    ]
    bases: dict[Kind, Any] = {
        kind: {} if (kind, "") in paths.values() else _keys(kind, source, as_written)
        for kind, source in sources.items()
    }
    space = Space(bases, _numbered(axes))
    for kind in LOADERS:
        _check_keys(space, kind)
    return space


def _paths(keys: Sequence[str]) -> dict[str, tuple[Any, str]]:
    """Return the kind and the path of each key."""
    first: dict[tuple[str, str], str] = {}
    for key in keys:
        if (path := factor_named(key) or _split(key)) in first:
            if first[path] == key:
                raise ConfigError(f"over: {key} is on two axes, or twice on one; give it once")
            raise ConfigError(f"over: {key} and {first[path]} are one key; give one")
        first[path] = key
    return {key: path for path, key in first.items()}


def _split(key: str) -> tuple[Kind, str]:
    kind, *steps = key.split(".")
    if kind not in LOADERS or not all(steps) or len(steps) > MAX_NESTING:
        raise ConfigError(
            f"over: unknown key '{key}'; write model.KEY, system.KEY or task.KEY, as in task.tp, "
            "or calibration.NAME"
        )
    return kind, own_key(kind, ".".join(steps))


def _as_array(values: Collection[Any]) -> Array:
    if isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype.kind in "iuf":
        return np.asarray(values)  # the engine takes no subclass
    plain = [x.tolist() if isinstance(x, np.generic | np.ndarray) else x for x in values]
    if all(type(x) in (int, float) and abs(x) < 2**53 for x in plain):
        return np.array(plain)
    plain = [x.given() if isinstance(x, Config) else x for x in plain]
    return np.fromiter(plain, object, len(plain))


def _numbered(axes: Sequence[SweepAxis]) -> tuple[SweepAxis, ...]:
    strides = [math.prod(map(len, axes[index + 1 :])) for index in range(len(axes))]
    return tuple(
        SweepAxis(tuple(replace(key, offsets=np.arange(len(axis)) * stride) for key in axis.keys))
        for axis, stride in zip(axes, strides, strict=True)
    )


def _keys(kind: Kind, source: Any, as_written: bool) -> Any:
    """Return a config's keys. One that does not load yet is left for the sweep to complete."""
    if not (as_written and kind == "system" and not isinstance(source, System)):
        with contextlib.suppress(ConfigError):
            source = LOADERS[kind](source)
    if isinstance(source, Model):
        return dict(source.config) or source
    return source.given() if isinstance(source, Config) else read_config(kind, source)[0]


def _with(data: Any, axes: Sequence[SweptKey], values: Sequence[Any]) -> Any:
    for axis, value in zip(axes, values, strict=True):
        if isinstance(data, Model) and axis.path:
            raise ConfigError(
                f"over: {axis.key}: this model was not loaded from keys, or was edited"
            )
        if not axis.path:
            data = value
        elif axis.kind == "system":
            data = with_system_keys(data, {axis.path: value})
        else:
            data = with_key(data, axis.path, value)
    return data


def _check_keys(space: Space, kind: Kind) -> None:
    """Refuse what would be wrong at every point: a config that never loads, or an unknown key."""
    axes = sorted((axis for axis in space.keys if axis.kind == kind), key=lambda a: len(a.path))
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
    kind: Kind,
    data: Any,
    held: tuple[SweptKey, ...],
    looped: Sequence[SweptKey],
    spread: Sequence[SweptKey],
) -> Iterator[ConfigVariant]:
    lengths = {key.axis: len(key) for key in looped}
    singles = [[key.only(slice(i, i + 1)) for i in range(len(key))] for key in looped]
    for chosen in product(*map(range, lengths.values())):
        places = dict(zip(lengths, chosen, strict=True))
        more = [values[places[key.axis]] for key, values in zip(looped, singles, strict=True)]
        keys = _with(data, looped, [key.values.item() for key in more])
        yield from _checked(kind, keys, (*held, *more), spread)


def _checked(
    kind: Kind, data: Any, held: tuple[SweptKey, ...], axes: Sequence[SweptKey]
) -> Iterator[ConfigVariant]:
    """Yield a variant with a reason for each illegal value of `axes`, and one with the rest."""
    if not axes:
        config, reason = _load(kind, data)
        yield ConfigVariant(config, held, (), reason)
        return
    named = _with(data, axes, [1] * len(axes))
    schema = task_schema(named) if kind == "task" else System
    fixed = schema.fixed_keys(data)
    masks = [None if axis.path in fixed else axis.within_limits(schema) for axis in axes]
    allowed = {axis: mask for axis, mask in zip(axes, masks, strict=True) if mask is not None}
    if looped := [axis for axis in axes if axis not in allowed or not allowed[axis].any()]:
        yield from _variants(kind, data, held, looped, [a for a in axes if a not in looped])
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
            yield ConfigVariant(None, held, rows, reasons[position])
        left[index] = axis.only(np.delete(np.arange(len(axis)), refused)) if refused else axis
    yield ConfigVariant(config, held, tuple(left), reason)


def _load(kind: Kind, keys: Any) -> tuple[Any, str]:
    """Return a config, or else why it is refused."""
    try:
        return LOADERS[kind](keys), ""
    except ConfigError as error:
        return None, str(error)
