"""An analytical performance simulator for distributed machine learning."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from perfmodel import extend, report
from perfmodel.constants import load_calibration
from perfmodel.errors import ConfigError
from perfmodel.explore.pareto import pareto
from perfmodel.explore.search.run import search
from perfmodel.explore.search.serving import serve
from perfmodel.explore.sensitivity import sensitivity
from perfmodel.explore.sweep.parquet import sweep_to_file
from perfmodel.explore.sweep.run import sweep
from perfmodel.models.counts import inspect_model
from perfmodel.models.registry import load_model, register_model
from perfmodel.results.result import Result, ServingResult
from perfmodel.systems.cluster import load_system
from perfmodel.tasks.case import load_task
from perfmodel.tasks.simulate import simulate

if TYPE_CHECKING:
    from perfmodel.advice.changes import advise
    from perfmodel.launch.importing import import_job
    from perfmodel.validation.accuracy import validate
    from perfmodel.validation.calibration import calibrate

__all__ = [
    "ConfigError",
    "Result",
    "ServingResult",
    "advise",
    "calibrate",
    "extend",
    "import_job",
    "inspect_model",
    "load_calibration",
    "load_model",
    "load_system",
    "load_task",
    "pareto",
    "register_model",
    "report",
    "search",
    "sensitivity",
    "serve",
    "simulate",
    "sweep",
    "sweep_to_file",
    "validate",
]

_ON_FIRST_USE = {
    "validate": "validation.accuracy",
    "calibrate": "validation.calibration",
    "advise": "advice.changes",
    "import_job": "launch.importing",
}


def __getattr__(name: str) -> Any:
    if name not in _ON_FIRST_USE:
        raise AttributeError(f"module 'perfmodel' has no attribute '{name}'")
    return getattr(import_module(f"perfmodel.{_ON_FIRST_USE[name]}"), name)
