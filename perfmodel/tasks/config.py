"""The keys and the checks that all tasks share."""

from functools import partial
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, model_validator

from perfmodel.config import Config, Number, Word
from perfmodel.display import Displayed
from perfmodel.errors import suggest
from perfmodel.frameworks.conventions import conventions, frameworks
from perfmodel.lowering.data_parallel import POLICIES
from perfmodel.parallel.qos import Qos, as_text
from perfmodel.systems.cluster import System

Name = Annotated[str, Word]
Year = Annotated[int, Field(ge=2015, le=2100), Number]
_SYSTEM_KEYS = {*System.model_fields, "num_gpus"} - {"name", "note", "type"}


class TaskKeys(Displayed, Config):
    untried = (*Config.untried, "tp", "cp", "pp", "ep", "dp", "qos")
    untried += ("global_batch", "micro_batch", "batch", "input_len", "mode")

    @model_validator(mode="before")
    @classmethod
    def _not_the_systems(cls, data: Any) -> Any:
        if isinstance(data, dict) and (strays := _SYSTEM_KEYS.intersection(data)):
            raise ValueError(f"'{min(strays)}' is a key of the system, not the task; move it there")
        return data


def _software(role: str, given: Any) -> Any:
    if given and isinstance(given, dict):
        _ = POLICIES[conventions(given, None, role).data_parallel.comm_policy]
        return given
    name = str(given).strip().lower()
    name = "trtllm" if name in ("tensorrt-llm", "trt-llm") else name
    if name not in frameworks(role):
        raise ValueError(f"not known; {suggest(name, frameworks(role))}")
    return name


def _priorities(qos: Any) -> Any:
    qos = as_text(qos) if isinstance(qos, dict) else qos
    if isinstance(qos, str) and qos.strip().lower() not in ("auto", "best"):
        Qos.manual(qos)
    return qos


Framework = Annotated[str | dict[str, Any], BeforeValidator(partial(_software, "framework"))]
Engine = Annotated[str | dict[str, Any], BeforeValidator(partial(_software, "engine"))]
Priorities = Annotated[Name, BeforeValidator(_priorities)]
