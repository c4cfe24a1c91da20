"""What all operations share: a name, a module, and the widths of their number formats."""

from dataclasses import dataclass, field
from typing import TypeAlias

from perfmodel.arrays import Num

# Block-scaled formats include their scales: a byte for 16 fp4 values, two bytes for 64 nf4 or int4.
DTYPE_BYTES = {
    "fp64": 8.0,
    "fp32": 4.0,
    "tf32": 4.0,
    "bf16": 2.0,
    "fp16": 2.0,
    "fp8": 1.0,
    "int8": 1.0,
    "fp4": 0.5625,
    "int4": 0.53125,
    "nf4": 0.53125,
}


Shape: TypeAlias = tuple[Num, ...]


@dataclass(frozen=True, eq=False)
class Identified:
    """What tells an operation from others, and matches it to a profiler's record of it.

    Each kind also has a `shape`, and the number of compute `kernels` that one run of it launches.
    """

    name: str
    module: str = field(default="", kw_only=True)  # its path inside its block: attention.q
