"""The loss that backward starts from: the module's own, or the usual one for its output."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.nn import functional

from perfmodel.capture.fakes import tensors_in
from perfmodel.capture.trace import Trace
from perfmodel.errors import ConfigError


def are_tokens(tensor: Any) -> bool:
    return tensor.dim() == 2 and tensor.dtype in (torch.int32, torch.int64)


def is_causal(module: Any, trace: Trace) -> bool:
    """Return whether a module generates from a prompt, or all its attention is causal."""
    if hasattr(module, "generate"):
        return not getattr(getattr(module, "config", None), "is_encoder_decoder", False)
    kinds = {call.kind for part in trace.parts for call, _ in part.calls}
    return "causal_attention" in kinds and "attention" not in kinds


def loss_of(output: Any, first_input: Any, causal: bool) -> Any:
    """Return an output named `loss`. Else add up the scalars, and a loss on any other output that
    does not lead to them."""
    named = output if isinstance(output, Mapping) else getattr(output, "__dict__", {})
    values = named.get("loss"), named.get("logits"), output, named
    results = {id(x): x for x in tensors_in(values) if x.requires_grad}
    if not results:
        raise ConfigError(
            "from_torch: no output depends on a weight that requires a gradient; unfreeze some"
        )
    if id(named.get("loss")) in results:
        return named["loss"].mean() if named["loss"].dim() else named["loss"]
    terms = [x for x in results.values() if not x.dim()]
    reached: set[Any] = set()
    for result in results.values():
        _add_ancestors(terms, reached)
        if result.grad_fn not in reached:
            has_classes = result.dim() == 2 or (result.dim() == 3 and are_tokens(first_input))
            is_logits = result is named.get("logits") or (has_classes and not named)
            terms.append(_cross_entropy(result, causal) if is_logits else _squared_error(result))
    return sum(terms[1:], terms[0])


def _add_ancestors(tensors: list[Any], reached: set[Any]) -> None:
    nodes = [x.grad_fn for x in tensors]
    while nodes:
        if (node := nodes.pop()) is not None and node not in reached:
            reached.add(node)
            nodes += [earlier for earlier, _ in node.next_functions]


def _cross_entropy(logits: Any, causal: bool) -> Any:
    """Causal language models take it on an fp32 copy."""
    rows = (logits.float() if causal else logits).reshape(-1, logits.shape[-1])
    return functional.cross_entropy(rows, torch.zeros(len(rows), dtype=torch.int64))


def _squared_error(result: Any) -> Any:
    return functional.mse_loss(result, result.detach())
