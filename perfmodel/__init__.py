"""An analytical performance simulator for distributed machine learning."""

from typing import TYPE_CHECKING

from perfmodel.loading import on_first_use

if TYPE_CHECKING:
    from perfmodel import extend, report
    from perfmodel import models as models
    from perfmodel import parallel as parallel
    from perfmodel import systems as systems
    from perfmodel.advice.changes import advise
    from perfmodel.constants import load_calibration
    from perfmodel.errors import ConfigError
    from perfmodel.explore.pareto import pareto
    from perfmodel.explore.search.run import search
    from perfmodel.explore.search.serving import serve
    from perfmodel.explore.sensitivity import sensitivity
    from perfmodel.explore.sweep.parquet import sweep_to_file
    from perfmodel.explore.sweep.run import sweep
    from perfmodel.launch.importing import import_job
    from perfmodel.models.counts import inspect_model
    from perfmodel.models.registry import load_model, register_model
    from perfmodel.results.result import Result, ServingResult
    from perfmodel.systems.cluster import load_system
    from perfmodel.tasks.case import load_task
    from perfmodel.tasks.simulate import simulate
    from perfmodel.validation.accuracy import validate
    from perfmodel.validation.calibration import calibrate
else:
    __getattr__, __dir__ = on_first_use(
        __name__,
        {
            "ConfigError": "errors",
            "Result": "results.result",
            "ServingResult": "results.result",
            "advise": "advice.changes",
            "calibrate": "validation.calibration",
            "import_job": "launch.importing",
            "inspect_model": "models.counts",
            "load_calibration": "constants",
            "load_model": "models.registry",
            "load_system": "systems.cluster",
            "load_task": "tasks.case",
            "pareto": "explore.pareto",
            "register_model": "models.registry",
            "search": "explore.search.run",
            "sensitivity": "explore.sensitivity",
            "serve": "explore.search.serving",
            "simulate": "tasks.simulate",
            "sweep": "explore.sweep.run",
            "sweep_to_file": "explore.sweep.parquet",
            "validate": "validation.accuracy",
        },
    )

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
