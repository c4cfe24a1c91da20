"""What the simulation of an RL task returns."""

from dataclasses import dataclass
from typing import Any, cast

from perfmodel.lazy import cached_property
from perfmodel.results.builder import result_of
from perfmodel.results.result import Result


@dataclass(frozen=True)
class PhaseReport:
    """One phase of a step. Bytes are those of its fullest GPU."""

    pools: tuple[
        str, ...
    ]  # that it keeps busy: all, or rollout and train; none for the host's work
    start_s: float
    end_s: float
    memory_bytes: dict[str, float]  # its own, and what the other phases keep there
    capacity_bytes: float
    verdict: str

    @property
    def peak_memory_bytes(self) -> float:
        return sum(self.memory_bytes.values())


@dataclass(frozen=True, kw_only=True, eq=False)
class RLResult(Result):
    """A sample is a response. `breakdown_s` has the phases that the step waits for, the memory
    figures are the tightest phase's, and `domains` and `exposed_comm_s` the trainer's."""

    phases: dict[str, PhaseReport]
    waiting_share: float  # of all GPUs' time: waiting for the other pool, or for rewards

    @cached_property
    def cases(self) -> dict[str, Result]:
        """Each phase's own result: the slowest replica's, a forward pass's, an optimizer step's."""
        phases = cast(Any, self.details).graph.phases
        return {phase.name: result_of(phase.case) for phase in phases if phase.case}
