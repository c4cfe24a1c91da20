"""What one device is asked to do. Operations hold sizes only: no times and no fitted constants.

Every size may be an array. An operation of size zero is absent, and costs nothing.
"""

from typing import TypeAlias

from perfmodel.operations.base import DTYPE_BYTES
from perfmodel.operations.kernels import (
    Attention,
    Gemm,
    Lookup,
    MemoryPass,
    PassKind,
    Recurrence,
    ScanRule,
    Selection,
    SparseAttention,
    mean_context,
    scan_flops,
)
from perfmodel.operations.traffic import Axis, Collective, CollectiveKind, Group, Host, Offload

__all__ = [
    "DTYPE_BYTES",
    "Attention",
    "Axis",
    "Collective",
    "CollectiveKind",
    "Gemm",
    "Group",
    "Host",
    "Kernel",
    "Lookup",
    "MemoryPass",
    "Mixer",
    "Offload",
    "Operation",
    "PassKind",
    "Recurrence",
    "ScanRule",
    "Selection",
    "SparseAttention",
    "category",
    "mean_context",
    "scan_flops",
]

Kernel: TypeAlias = Gemm | Attention | Recurrence | Selection | MemoryPass | Lookup
Operation: TypeAlias = Kernel | Collective | Host | Offload
Mixer: TypeAlias = Recurrence | Selection | SparseAttention


def category(op: Operation) -> str:
    if isinstance(op, Collective):
        return op.kind
    if isinstance(op, Gemm):
        return "attention" if op.role == "scores" else "gemm"
    if isinstance(op, (Attention, Recurrence, Selection)):
        return "attention"
    if isinstance(op, Lookup):
        return "embedding"
    if isinstance(op, (Host, Offload)):
        return op.domain
    return {"softmax": "attention", "optimizer": "optimizer"}.get(op.kind, "elementwise")
