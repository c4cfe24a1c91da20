"""The one builder of a `Result`, from the evaluation of a legal batch of one."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, cast

import numpy as np

from perfmodel.arrays import integer, scalar
from perfmodel.costs.traced import other_gpus
from perfmodel.parallel.qos import DOMAINS
from perfmodel.results import breakdown, diagnosis, ranges
from perfmodel.results.bill import power_warnings
from perfmodel.results.evaluation import OF_A_RUN, Evaluation, TaskT, step_time_s
from perfmodel.results.result import Result


class ResultBuilder(Evaluation[TaskT]):
    """An evaluation that can write itself out as a result. Each kind of task extends this."""

    @abstractmethod
    def finish(self, shared: dict[str, Any]) -> Result:
        """The result, from the fields that `result` found and those of this kind of task."""

    def result(self, later: Callable[[], list[str]] = list) -> Result:
        """`later` gives more warnings, once they are read."""
        figures: dict[str, Any] = {name: scalar(value) for name, value in self.reported().items()}
        figures = {k: x for k, x in figures.items() if not (k in OF_A_RUN and np.isnan(x))}
        figures |= {"fits": bool(figures["fits"]), "global_batch": round(figures["global_batch"])}
        figures["idle_gpus"] = integer(self.idle_gpus)
        idle_s = breakdown.idle_s(self.steps)
        layers = (x for work in self.workload.blocks if work.block.depth for x in work.layers)
        shared: dict[str, Any] = {
            "model": self.model.name,
            "system": self.system.name or self.system.gpu.name,
            "cost_model": self.cost_model.name,
            "framework": self.workload.policy.conventions.name,
            "num_devices": self.system.num_devices,
            "mfu_precision": self.mfu_precision,
            "mfu_peak_flops": scalar(self.system.peak_flops(self.mfu_precision)),
            "params": self.model.params,
            "active_params": self.model.active_params,
            "params_per_device": lambda: scalar(self.params(self.fullest[0])),
            "serialized_s": lambda: breakdown.serialized_s(self._entries) | idle_s,
            "breakdown_s": self._breakdown_s,
            "bottleneck": lambda: diagnosis.bottleneck(self._breakdown_s(), self._domains),
            "modules_s": lambda: breakdown.modules_s(self.steps),
            "domains": lambda: dict(self._domains),
            "bubble_s": idle_s.get("bubble", 0.0),
            "input_stall_s": idle_s.get("input", 0.0),
            "shard_imbalance": round(max([0.0, *(scalar(x.imbalance) for x in layers)]), 9),
            "qos": self._qos_report(),
            "memory_bytes": self.memory_bytes,
        }
        shared["step_time_range_s"] = likely_range(figures, "step_time_s")

        def warnings() -> list[str]:
            system, found = self.system, [*self.warnings(figures)]
            found += ranges.extrapolations(*self.machines) if shared["step_time_range_s"] else ()
            found += power_warnings(self.machines, self.constants)
            found += [*diagnosis.unread_graph(system), *later()]
            found += other_gpus(self.constants, system.gpu)
            return list(dict.fromkeys(found))

        return self.finish({**shared, **figures, "warnings": warnings, "details": self})

    def memory_bytes(self) -> dict[str, float]:
        return {name: scalar(size) for name, size in self.fullest[1].items()}

    def _breakdown_s(self) -> dict[str, float]:
        serialized_s = breakdown.serialized_s(self._entries)
        parts_s = {name: serialized_s[name] for name in breakdown.KERNELS}
        parts_s |= {name: each.exposed_s for name, each in self._domains.items()}
        return {name: x for name, x in (parts_s | breakdown.idle_s(self.steps)).items() if x > 0}

    def _qos_report(self) -> dict[str, Any] | None:
        if not (qos := self.qos):
            return None
        values = {
            x: {"sdma": qos.sdma_qos(x), "roce": qos.roce_qos(x), "hccl_config": qos.hccl_config(x)}
            for x in DOMAINS
        }
        change_s = scalar(step_time_s(self.steps) - step_time_s(self.plain_steps))
        return {"domains": values, "step_time_change_s": change_s}


def result_of(evaluation: Evaluation[Any]) -> Result:
    """Return the result of a variant of a job, which is of the same kind of task as the job."""
    return cast(ResultBuilder[Any], evaluation).result()


def likely_range(figures: Mapping[str, float], name: str) -> tuple[float, float] | None:
    return (figures[f"{name}_low"], figures[f"{name}_high"]) if f"{name}_low" in figures else None
