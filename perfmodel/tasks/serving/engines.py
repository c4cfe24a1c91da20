"""How a serving engine behaves, as one value. No other code asks which engine it is."""

from dataclasses import dataclass
from functools import cache

from perfmodel.tasks.conventions import Conventions, settings

_FIRST_ERA = 2024  # of the measured runs; it stands for earlier years too


@dataclass(frozen=True, eq=False)
class Engine(Conventions):
    """The defaults here are `other`'s. data/frameworks.toml holds what each engine changes."""

    # Scheduling
    chunked_prefill: bool = True
    max_num_tokens: int = 8192
    mixes: bool = True  # decodes go on in a step that holds prompts; else prompts go first
    holds_prompts: bool = False  # under attention dp, until every rank has one

    # Memory
    memory_fraction: float = 0.9
    kv_fraction: float = 1.0
    reserves_output: bool = False  # admits a request only if its whole output will fit

    # Kernels and collectives
    int8_arithmetic: bool = False  # else int8 is weight-only
    splits_context: bool = True  # decode attention spreads one long context over the GPU
    always_dispatches: bool = False  # expert parallelism sends tokens even without attention dp
    gather_round_tokens: int = 0  # DP_TP experts gather this many at a time, under the GEMMs


@cache
def engine(name: str, year: int | None = None) -> Engine:
    """An engine as it stood in `year`. Its last key for fitted constants is its era."""
    values = settings(name, year)
    era = [] if year is None else [str(max(year, _FIRST_ERA))]
    values["runtime"] = (*values.get("runtime", ()), *era)
    return Engine(name=name, **values)
