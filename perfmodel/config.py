"""What all configs share: field types that take values as people type them, and clear errors."""

import operator
from collections.abc import Collection, Iterator, Mapping
from itertools import product
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, TypeAlias, TypeVar, get_args

import numpy as np
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from perfmodel.arrays import Array
from perfmodel.errors import ConfigError, UnknownKeyError, suggest
from perfmodel.redaction import quoted

MAX_DEVICES = 2**22
MAX_LAYERS = 2**14
MAX_COUNT = 2**40

# In place of pydantic's words.
_RULES = {
    "int_type": "must be one whole number",
    "int_from_float": "must be a whole number",
    "int_parsing_size": "is far too large",
    "finite_number": "must be a finite number; give one, or leave the key out",
    "bool_type": "must be true or false",
    "bool_parsing": "must be true or false",
    "string_type": "must be text",
    "tuple_type": "must be a list",
    "model_type": 'must be an object, {{"key": value}}',
    "too_long": "has more than the limit of {max_length:,} items",
    "too_short": "must not be empty",
}
# Other tools' words for values of ours.
_SYNONYMS = {
    **{"float64": "fp64", "float32": "fp32", "float16": "fp16", "bfloat16": "bf16"},
    **{"nvfp4": "fp4", "mxfp4": "fp4"},
    **dict.fromkeys(("adamw", "adamw_torch", "adamw_torch_fused", "fused_adam"), "adam"),
}


def _number(value: Any) -> Any:
    if isinstance(value, (bool, np.bool_)):
        raise ValueError("must be a number, not true or false")
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, str):
        try:
            return float(value)
        except ValueError:
            raise ValueError("must be a plain number, such as 8 or 1e3") from None
    return value


def _word(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    return _SYNONYMS.get(word := value.strip().lower(), word)


def _items(value: Any) -> Any:
    if isinstance(value, (int, float)):
        return [value]
    if isinstance(value, str):
        return [item.strip() for item in value.replace(";", ",").split(",") if item.strip()]
    return value


Number = BeforeValidator(_number)
Word = BeforeValidator(_word)  # any letter case: Annotated[Literal["a", "b"], Word]
Items = BeforeValidator(_items)  # a list, also written "a;b" or "a,b"

Count = Annotated[int, Field(ge=1, le=MAX_COUNT), Number]
Whole = Annotated[int, Field(ge=0, le=MAX_COUNT), Number]
Degree = Annotated[int, Field(ge=1, le=MAX_DEVICES), Number]
Depth = Annotated[int, Field(ge=1, le=MAX_LAYERS), Number]
Positive = Annotated[float, Field(ge=1e-9, le=1e24), Number]
Amount = Annotated[float, Field(ge=0, le=1e24), Number]
Fraction = Annotated[float, Field(ge=1e-9, le=1), Number]
Share = Annotated[float, Field(ge=0, le=1), Number]

T = TypeVar("T")
_ARRAY = "in a batch, an array"
if TYPE_CHECKING:
    Batched: TypeAlias = T | Array
else:
    Batched = Annotated[T, _ARRAY]  # a number that a batch may replace with an array of them


class Config(BaseModel):
    """A frozen, checked set of keys. A field's docstring is its entry in the JSON Schema."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    # Keys that are labels, facts that a job need not use, or always act: none is tried for effect.
    untried: ClassVar[tuple[str, ...]] = ("name", "note", "type")

    def given(self) -> dict[str, Any]:
        """The keys that were set, as they would stand in a file."""
        return self.model_dump(mode="json", exclude_unset=True)

    @classmethod
    def fixed_keys(cls, data: Mapping[str, Any]) -> Collection[str]:
        """The `Batched` keys that a sweep must take one value at a time, given the other keys."""
        return ()


C = TypeVar("C", bound=BaseModel)


def parse(schema: type[C], data: Mapping[str, Any], origin: str) -> C:
    """Check `data` against a schema; `origin` names the file in any error."""
    try:
        return schema.model_validate(data)
    except ValidationError as error:
        faults = dict.fromkeys(_explain(schema, fault) for fault in error.errors()[:5])
        causes = [fault.get("ctx", {}).get("error", fault["type"]) for fault in error.errors()]
        unknown = any(x == "extra_forbidden" or isinstance(x, UnknownKeyError) for x in causes)
        kind = UnknownKeyError if unknown else ConfigError
        raise kind(f"{origin}: {'; '.join(faults)}") from None


def within_limits(schema: type[BaseModel], path: str, values: Array) -> Array | None:
    """Which values a (dotted) key's declaration allows; None unless it is `Batched`."""
    key, _, rest = path.partition(".")
    marks = list(declared(schema.model_fields.get(key)))
    if rest:
        inner = (each for each in marks if isinstance(each, type) and issubclass(each, BaseModel))
        return next((within_limits(each, rest, values) for each in inner), None)
    if _ARRAY not in marks:
        return None
    allowed = np.isfinite(values) & ((values == np.floor(values)) | (int not in marks))
    for mark, limit in product(marks, ("ge", "gt", "le", "lt")):
        if (bound := getattr(mark, limit, None)) is not None:
            allowed &= getattr(operator, limit)(values, bound)
    return np.asarray(allowed)


def declared(field: Any) -> Iterator[Any]:
    """The types and the constraints in a field's declaration."""
    yield field
    own = (field.annotation, *field.metadata) if isinstance(field, FieldInfo) else ()
    for inner in own or get_args(field):
        yield from declared(inner)


def with_arrays(config: C, values: Mapping[str, Any]) -> C:
    """A batch: `config` with arrays of already checked values at some (dotted) `Batched` keys."""
    update: dict[str, Any] = {}
    for path, value in values.items():
        key, _, rest = path.partition(".")
        inner = update.get(key, getattr(config, key))
        update[key] = with_arrays(inner, {rest: value}) if rest else value
    return config.model_copy(update=update)


def array_dimensions(config: BaseModel) -> int:
    """The axes of a batch."""
    values = (
        x for item in vars(config).values() for x in (item if type(item) is tuple else [item])
    )
    return max(
        (
            array_dimensions(x) if isinstance(x, BaseModel) else x.ndim
            for x in values
            if isinstance(x, (BaseModel, np.ndarray))
        ),
        default=0,
    )


def with_key(data: Mapping[str, Any], path: str, value: Any) -> dict[str, Any]:
    """A copy of a config's keys with one (dotted) key set. A name grows into {"base": name}."""
    key, _, rest = path.partition(".")
    if not rest:
        return {**data, key: value}
    inner = data.get(key) or {}
    return {
        **data,
        key: with_key(inner if isinstance(inner, dict) else {"base": inner}, rest, value),
    }


def without_key(data: Mapping[str, Any], path: str) -> dict[str, Any]:
    key, _, rest = path.partition(".")
    if rest and isinstance(data.get(key), dict):
        return {**data, key: without_key(data[key], rest)}
    return {name: value for name, value in data.items() if rest or name != key}


def _explain(schema: type[BaseModel], fault: ErrorDetails) -> str:
    key = ".".join(str(step) for step in fault["loc"])
    if fault["type"] == "missing":
        return f"'{key}' is required"
    if fault["type"] == "extra_forbidden":
        return f"unknown key '{key}'; {_key_hint(schema, fault['loc'])}"
    rule = fault["msg"].removeprefix("Value error, ").replace("Input should", "must")
    if fault["type"] in _RULES:
        rule = _RULES[fault["type"]].format(**fault.get("ctx", {}))
    if rule.startswith((f"{key} = ", f"{key}: ")):
        return rule
    if fault["type"] == "literal_error":
        choices = fault["ctx"]["expected"].replace(" or ", ", ").replace("'", "").split(", ")
        rule = f"not a known value; {suggest(fault['input'], choices)}"
    if not key or isinstance(fault["input"], dict):
        return f"{key}: {rule}" if key else rule
    return f"{key} = {quoted(key, fault['input'])}: {rule}"


def _key_hint(schema: type[BaseModel], place: tuple[int | str, ...]) -> str:
    *outer, key = place
    known = _keys_at(schema, tuple(outer))
    for section in known:
        if key in _keys_at(schema, (*outer, section)):
            return f"it belongs inside '{section}', as {section}.{key}"
    return suggest(key, known)


def _keys_at(annotation: Any, path: tuple[int | str, ...]) -> list[str]:
    """The keys allowed at a place inside a schema."""
    if not (isinstance(annotation, type) and issubclass(annotation, BaseModel)):
        return [key for inner in get_args(annotation) for key in _keys_at(inner, path)]
    fields = annotation.model_fields
    steps = [step for step in path if isinstance(step, str)]
    if steps and steps[0] in fields:
        return _keys_at(fields[steps[0]].annotation, tuple(steps[1:]))
    return list(fields)
