"""An analytical performance simulator for distributed machine learning."""

from perfmodel import report
from perfmodel.constants import load_calibration
from perfmodel.errors import ConfigError
from perfmodel.explore.fronts import pareto
from perfmodel.explore.search import search
from perfmodel.explore.sensitivity import sensitivity
from perfmodel.explore.sweep import sweep
from perfmodel.models.counts import inspect_model
from perfmodel.models.registry import load_model, register_model
from perfmodel.systems.cluster import load_system
from perfmodel.tasks.result import Result
from perfmodel.tasks.serving.result import ServingResult
from perfmodel.tasks.simulate import load_task, simulate

__all__ = [
    "ConfigError",
    "Result",
    "ServingResult",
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
    "simulate",
    "sweep",
]
