"""An analytical performance simulator for distributed machine learning."""

from perfmodel.constants import load_calibration
from perfmodel.errors import ConfigError
from perfmodel.models.counts import inspect_model
from perfmodel.models.registry import load_model, register_model
from perfmodel.systems.cluster import load_system
from perfmodel.tasks.result import Result
from perfmodel.tasks.simulate import load_task, simulate

__all__ = [
    "ConfigError",
    "Result",
    "inspect_model",
    "load_calibration",
    "load_model",
    "load_system",
    "load_task",
    "register_model",
    "simulate",
]
