"""JSON Schemas of the three kinds of config, for editors and linters.

They check keys, types and ranges as a clean file writes them. The loaders take more (any letter
case, numbers as text) and check more (rules between keys).
"""

import ast
import inspect
import textwrap
from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import Any, TypeAlias

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import core_schema

from perfmodel.files import Kind
from perfmodel.frameworks.conventions import CONCERNS, Conventions, frameworks
from perfmodel.models import registry
from perfmodel.models.huggingface import NAMING_KEYS
from perfmodel.models.huggingface.table import names as architectures
from perfmodel.systems import madmax_format as madmax
from perfmodel.systems.accelerators import catalogue
from perfmodel.systems.cluster import System
from perfmodel.tasks.rl.config import ENGINE_KEYS, TRAINER_KEYS, RLTask, RolloutPool
from perfmodel.tasks.serving.config import ALIASES, ServingTask
from perfmodel.tasks.training.config import Task
from perfmodel.tasks.training.spellings import FREEZE_SWITCHES

Schema: TypeAlias = dict[str, Any]

_TEXT = {"type": "string"}


class _Generator(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def function_before_schema(self, schema: core_schema.BeforeValidatorFunctionSchema) -> Schema:
        """Such a list may also be written as its one item."""
        inner = super().function_before_schema(schema)
        return {"anyOf": [inner, inner["items"]]} if "items" in inner else inner

    def model_schema(self, schema: core_schema.ModelSchema) -> Schema:
        found = super().model_schema(schema)
        for key, text in _docstrings(schema["cls"]).items():
            if key in found["properties"]:
                found["properties"][key]["description"] = text
        return found


def _docstrings(config: type[BaseModel]) -> dict[str, str]:
    """Each field's. pydantic can read them too, but only on import, which slows every start."""
    found: dict[str, str | None] = {}
    for base in reversed(config.__mro__):
        if base.__module__.startswith("perfmodel."):
            source = ast.parse(textwrap.dedent(inspect.getsource(base))).body[0]
            for pair in pairwise([*ast.iter_child_nodes(source), None]):
                match pair:
                    case ast.AnnAssign(ast.Name(key)), ast.Expr(ast.Constant(str(text))):
                        found[key] = inspect.cleandoc(text)
                    case ast.AnnAssign(ast.Name(key)), _:  # declared again, without one
                        found[key] = None
    return {key: text for key, text in found.items() if text}


def json_schema(kind: Kind) -> Schema:
    definitions: Schema = {}
    body = {"model": _model, "system": _system, "task": _task}[kind](definitions)
    head = {"$schema": _Generator.schema_dialect, "title": f"perfmodel {kind}"}
    return {**head, **body, **head} | ({"$defs": definitions} if definitions else {})


def _keys(config: type[BaseModel], definitions: Schema) -> Schema:
    """The schema of one class. Those of the classes in it join `definitions`."""
    schema = config.model_json_schema(schema_generator=_Generator)
    definitions |= schema.pop("$defs", {})
    return schema


def _one_of(names: Iterable[str], given: Schema) -> Schema:
    """A key that the loader checks against a table of names."""
    return {key: given[key] for key in ("default", "description") if key in given} | {
        "enum": sorted(names)
    }


def _model(definitions: Schema) -> Schema:
    formats = []
    for suffix, table in (("", registry.TYPES), (", MAD-Max's format", registry.MADMAX_TYPES)):
        for name, entry in sorted(table.built_in.items()):
            if entry.schema:
                schema = _keys(entry.schema, definitions)
                schema["title"] = entry.name + suffix
                labels: Schema = {
                    "type": {"enum": [entry.name, name]},
                    "name": _TEXT,
                    "note": _TEXT,
                    "quantization_config": {"type": "object"},
                }
                schema["properties"] |= labels
                formats.append(schema | {"required": ["type", *schema.get("required", ())]})
    for key in NAMING_KEYS:  # diffusers names classes, and transformers writes in lower case
        known = sorted(x for x in architectures() if x.islower() == (key == "model_type"))
        properties = {key: {"enum": known}, "type": False}
        theirs = {"title": f"Hugging Face's config.json, with a {key}", "properties": properties}
        formats.append(theirs | {"required": [key]})
    return {"type": "object", "anyOf": formats}


def _system(definitions: Schema) -> Schema:
    schema = _keys(System, definitions)
    keys, sheet = schema["properties"], definitions["Accelerator"]
    names = {"enum": sorted(catalogue())}
    sheet["properties"]["base"] = _one_of(catalogue(), sheet["properties"]["base"])
    sheet["properties"]["hbm_gb"] = sheet["properties"]["hbm_gib"] | {"description": "Decimal GB."}
    keys["gpu"] = {"anyOf": [names, {"$ref": keys["gpu"].pop("$ref")}], **keys["gpu"]}
    stages = next(x for x in keys["stage_gpus"]["anyOf"] if x.get("type") == "array")
    stages["items"] = {"anyOf": keys["gpu"]["anyOf"]}
    keys["prices"]["anyOf"].append({"enum": ["illustrative"]})
    keys |= {"type": {"enum": ["GPU", "gpu"]}, "num_gpus": keys["num_devices"]}
    keys |= _keys(madmax.MadMaxSystem, definitions)["properties"] | keys
    own = sheet.pop("required")
    marketed = ["hbm_gb" if key == "hbm_gib" else key for key in own]
    whole = {"properties": {"gpu": _requires(["base"], own, marketed)}, "required": ["gpu"]}
    del schema["required"]
    count = _requires(["num_devices"], ["num_gpus"])
    others = _requires(["stage_gpus"], list(madmax.REQUIRED))["anyOf"]
    return schema | {"allOf": [count, {"anyOf": [whole, *others]}]}


def _requires(*choices: list[str]) -> Schema:
    return {"anyOf": [{"required": keys} for keys in choices]}


def _task(definitions: Schema) -> Schema:
    stepped, serving = (_keys(config, definitions) for config in (Task, ServingTask))
    for role, schema in ("framework", stepped), ("engine", serving):
        keys, inline = schema["properties"], _keys(Conventions, definitions)
        del inline["required"]
        for concern in CONCERNS.values():  # a task writes their keys flat
            inline["properties"] |= definitions.pop(concern.__name__)["properties"]
        inline["properties"] = {k: v for k, v in inline["properties"].items() if k not in CONCERNS}
        inline["properties"]["base"] = {"enum": sorted(frameworks(role))}
        keys[role]["anyOf"] = [inline["properties"]["base"], inline]
        keys["qos"]["anyOf"].append({"type": "object", "additionalProperties": _TEXT})
    keys["prefill_gpu"]["anyOf"].insert(0, {"enum": sorted(catalogue())})
    definitions["Accelerator"].pop("required")  # a base supplies them
    keys |= {alias: keys[name] for alias, name in ALIASES.items()}
    for switch in ("gradient_checkpointing", *(f"freeze_{name}" for name in FREEZE_SWITCHES)):
        stepped["properties"][switch] = {"type": "boolean"}
    for schema in (stepped, serving):
        schema["properties"] = {key: _or_null(each) for key, each in schema["properties"].items()}
    return {"type": "object", "anyOf": [stepped, serving, _rl(stepped, serving, definitions)]}


def _rl(stepped: Schema, serving: Schema, definitions: Schema) -> Schema:
    """Its two sections have some of the other tasks' keys."""
    schema, pool = _keys(RLTask, definitions), _keys(RolloutPool, {})["properties"]
    pool["gpu"]["anyOf"].insert(0, {"enum": sorted(catalogue())})
    engine = {key: serving["properties"][key] for key in ENGINE_KEYS} | pool
    trainer = {key: stepped["properties"][key] for key in TRAINER_KEYS}
    for section, keys in ("rollout", engine), ("train", trainer):
        schema["properties"][section] |= {"properties": keys, "additionalProperties": False}
    return schema | {"properties": {key: _or_null(x) for key, x in schema["properties"].items()}}


def _or_null(schema: Mapping[str, Any]) -> Schema:
    """In a task, null leaves any key to its default."""
    notes = {key: schema[key] for key in ("default", "description") if key in schema}
    rule = {key: value for key, value in schema.items() if key not in notes}
    null = {"type": "null"}
    return {"anyOf": [*(each for each in rule.get("anyOf", [rule]) if each != null), null], **notes}
