"""The GEMMs that one GEMM's backward pass runs."""

from perfmodel.operations import Gemm
from perfmodel.program import Run


def gradient_gemms(gemm: Gemm) -> tuple[Run, Run]:
    """Return the GEMM for the input's gradient, and that for the weights'."""
    name, m, n, k, dtype, module = gemm.name, gemm.m, gemm.n, gemm.k, gemm.dtype, gemm.module
    count, role = gemm.count, gemm.role
    dgrad = Gemm(f"{name} dgrad", m, k, n, dtype, gemm.weight_dtype, count, role, module=module)
    return Run(dgrad), Run(Gemm(f"{name} wgrad", k, n, m, dtype, None, count, role, module=module))
