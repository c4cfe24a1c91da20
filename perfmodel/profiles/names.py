"""What a profiler's names say: a kernel's kind, an operator's sizes, a step's load."""

import math
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from perfmodel.files import read_data
from perfmodel.operations import DTYPE_BYTES

# The places of a product's two matrices among an operator's inputs.
_MATRICES = {
    **dict.fromkeys(("aten::mm", "aten::bmm", "aten::_scaled_mm", "aten::_int_mm"), (0, 1)),
    **dict.fromkeys(("aten::addmm", "aten::baddbmm", "aten::_addmm_activation"), (1, 2)),
}
_VLLM_STEP = re.compile(r"execute_(?:\d+_)?context_\d+\((\w+)\)_generation_(\d+)\((\w+)\)")
_SGLANG_STEP = re.compile(r"step\[(EXTEND|DECODE) bs=(\d+)(?: toks=(\d+))?")
_SUMS = re.compile(r"sq(\d+)sk(\d+)sqsq(\d+)sqsk(\d+)")


class Sizes(NamedTuple):
    """What is known of the operator that launched a kernel."""

    operator: str = ""
    dtype: str = ""
    shape: tuple[int, ...] = ()  # a GEMM's count, m, n and k; a collective's ranks and bytes
    collective: str = ""
    stride: int = 1  # between a collective's ranks


class StepLoad(NamedTuple):
    """What a serving engine says that one step held, on one attention rank."""

    requests: float  # that decode
    prompt_tokens: float
    queries: float = 1.0  # of each decoding request
    context: float | None = None  # the same
    position: float | None = None  # of the prompt tokens, on average


@lru_cache(maxsize=2**14)
def meaning(table: str, name: str) -> str:
    """Return what a table of `kernel_names.toml` makes of a name; nothing if no row matches."""
    rows = read_data("kernel_names.toml")[table]
    return next((word for word, pattern in rows if re.search(pattern, name, re.IGNORECASE)), "")


def operator_sizes(name: str, args: Mapping[str, Any]) -> Sizes | None:
    """Return an operator's sizes, or None if it says nothing of the kernels that it launches."""
    dims, types = args.get("Input Dims"), args.get("Input type")
    if name == "record_param_comms":
        return collective_sizes(args)
    if name.startswith("symm_mem::") and meaning("collectives", name) == "all_reduce" and dims:
        dtype = meaning("dtypes", types[0]) if types else ""
        sent = (0, round(math.prod(dims[0]) * DTYPE_BYTES[dtype])) if dtype else ()
        return Sizes(name, dtype, sent, "all_reduce")  # its ranks are not recorded
    if name in _MATRICES and dims and types:
        first, second = _MATRICES[name]
        if len(dims[first]) >= 2 and len(dims[second]) >= 2:
            *batch, m, k = dims[first]
            shape = tuple(map(int, (math.prod(batch), m, dims[second][-1], k)))
            return Sizes(name, meaning("dtypes", types[first]), shape)
    return Sizes(name) if meaning("operators", name) else None


def collective_sizes(args: Mapping[str, Any]) -> Sizes | None:
    """Return a collective's sizes from the arguments of its kernel or its operator."""
    if not (name := str(args.get("Collective name", ""))):
        return None
    dtype, kind = meaning("dtypes", str(args.get("dtype"))), meaning("collectives", name)
    if not (dtype and "Group size" in args):
        return Sizes(name, collective=kind)
    elements = max(int(args.get("In msg nelems", 0)), int(args.get("Out msg nelems", 0)))
    ranks = [int(x) for x in re.findall(r"\d+", str(args.get("Process Group Ranks"))[:40])[:2]]
    stride = abs(ranks[1] - ranks[0]) if len(ranks) == 2 else 1
    shape = int(args["Group size"]), round(elements * DTYPE_BYTES[dtype])
    return Sizes(name, dtype, shape, kind, max(stride, 1))


def step_load(name: str) -> tuple[str, StepLoad] | None:
    """Return the form of an engine's annotation of a step, and the load that it states."""
    if found := _SGLANG_STEP.match(name):
        decodes = found[1] == "DECODE"
        return "step", StepLoad(int(found[2]) * decodes, int(found[3] or 0) * (not decodes))
    if not (found := _VLLM_STEP.match(name)):
        return None
    requests = int(found[2])
    (tokens, _, squares, products), (queries, keys, _, _) = _sums(found[1]), _sums(found[3])
    each = max(queries / requests, 1) if requests else 1.0
    context = keys / requests - each if keys and requests else None
    position = (products - squares / 2) / tokens if products and tokens else None
    return "execute", StepLoad(requests, tokens, each, context, position)


def _sums(text: str) -> list[int]:
    """Return the sums, over requests, of queries, keys, queries squared and queries times keys.
    All but the first may be unstated, and are then zero."""
    if found := _SUMS.fullmatch(text):
        return [int(number) for number in found.groups()]
    first = text.partition("_")[0]
    return [int(first) if first.isdecimal() else 0, 0, 0, 0]
