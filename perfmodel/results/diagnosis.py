"""A result's words: whether it fits, what limits it, and how far to trust it."""

from collections.abc import Mapping

from perfmodel.arrays import GIB, Num
from perfmodel.files import read_data
from perfmodel.models.structure import Model
from perfmodel.results.breakdown import Domain
from perfmodel.systems.cluster import System

MARGIN = 0.10  # within this share of capacity the verdict is too close to call


_UNMEASURED_TYPES = {
    "Encoder": "a text encoder",
    "EncoderDecoder": "an encoder-decoder",
    "Diffusion": "a diffusion model",
    "Captured": "a captured module",
}
_CAUSES = {
    "gemm": "matrix multiplication",
    "attention": "attention",
    "embedding": "embedding lookups",
    "elementwise": "elementwise kernels",
    "optimizer": "the optimizer",
    "host": "the host, which launches kernels more slowly than the GPU runs them",
    "offload": "host memory: copies over its link, and any update on the CPU",
    "bubble": "the pipeline bubble",
    "input": "the input pipeline",
}


def verdict(peak_bytes: float, capacity_bytes: float) -> str:
    if peak_bytes > capacity_bytes:
        return "does not fit"
    return "marginal" if peak_bytes > (1 - MARGIN) * capacity_bytes else "fits"


def shortfall(peak_bytes: float, capacity_bytes: float, of: str = "") -> str:
    close = " (a close call)" if peak_bytes < (1 + MARGIN) * capacity_bytes else ""
    needed, room = peak_bytes / GIB, capacity_bytes / GIB
    return (
        f"does not fit: it needs {needed:,.1f} GiB of each GPU's {room:,.1f}{of}, "
        f"so is {needed - room:,.1f} GiB short{close}"
    )


def reserve_decides(tensor_bytes: float, capacity_bytes: float) -> str:
    """What to add to a shortfall that the tensors alone would not cause."""
    if tensor_bytes > capacity_bytes:
        return ""
    return (
        f"; its tensors take {tensor_bytes / GIB:,.1f} GiB, so only the estimated reserve for the "
        "runtime and fragmentation rules it out, and it may still run"
    )


def bottleneck(breakdown_s: Mapping[str, float], domains: Mapping[str, Domain]) -> str:
    """One sentence on the largest part of a step, and the largest loss if that part is compute."""
    step_s = sum(breakdown_s.values())

    def named(part: str) -> str:
        cause = _CAUSES.get(part) or f"exposed {part} traffic on the {domains[part].link} link"
        return f"{cause} ({breakdown_s[part] / step_s:.0%})"

    ranked = sorted(breakdown_s, key=lambda part: -breakdown_s[part])
    waits = [part for part in ranked if part in ("host", "offload", "bubble", "input", *domains)]
    sentence = f"The step is bound by {named(ranked[0])}"
    if waits and waits[0] != ranked[0] and breakdown_s[waits[0]] >= 0.02 * step_s:
        sentence += f"; the longest wait is for {named(waits[0])}"
    return sentence + "."


def long_sample(seq_len: Num, positions: int | None) -> list[str]:
    if positions and seq_len > positions:
        return [f"seq_len {seq_len} exceeds the {positions} model positions"]
    return []


def long_request(model: Model, input_len: Num, tokens: Num) -> list[str]:
    """Warn of a request whose `tokens`, in and out together, pass the model's positions."""
    if model.is_encoder_decoder:  # each side has positions of its own
        tokens = max(input_len, tokens - input_len)
    if (positions := model.max_positions) and tokens > positions:
        return [f"a request's {tokens} tokens exceed the {positions} model positions"]
    return []


def unmeasured_gpu(system: System) -> list[str]:
    gpu = system.gpu
    if gpu.base in read_data("measured.toml")["gpus"]:
        return []
    return [
        f"no measured run used {gpu.name}, so it is priced from its datasheet: expect more error"
    ]


def unmeasured_type(name: str) -> list[str]:
    if name not in _UNMEASURED_TYPES:
        return []
    what = _UNMEASURED_TYPES[name]
    return [f"no calibration run used {what}: its range is borrowed, so expect more error"]


def unread_graph(system: System) -> list[str]:
    if not system.network.graph:
        return []
    from perfmodel.systems.graphs import graph_warnings  # networkx is slow to import

    return graph_warnings(system.plain_fabric)


def no_effect(key: str) -> str:
    return f"{key} has no effect on this job"
