"""Find a module's repeated submodules: its layers."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch import nn

_LISTS = (nn.ModuleList, nn.ModuleDict)  # they hold modules, and are never called


def layer_paths(root: Any) -> set[str]:
    """Return the paths of the layers. A single matrix is one only if there is nothing larger."""
    layers = {*map(id, _layers(root, leaves=False))} or {*map(id, _layers(root, leaves=True))}
    return {path for path, module in root.named_modules() if id(module) in layers}


def _layers(module: Any, leaves: bool) -> Iterator[Any]:
    """A list with two alike members holds layers. Any other may hold stages of them."""
    members = [x for x in _members(module) if _has_weights(x) and (leaves or _is_composite(x))]
    is_list = isinstance(module, (*_LISTS, nn.Sequential))
    if is_list and len({*map(_outline, members)}) < len(members):
        yield from members
        return
    classes = Counter(map(type, members))
    for member in members:
        inner = list(_layers(member, leaves))
        recurs = is_list or (classes[type(member)] > 1 and _is_composite(member))
        yield from inner or ([member] if recurs and not isinstance(member, _LISTS) else [])


def _members(module: Any) -> Iterator[Any]:
    """A list of lists counts as one."""
    for name, child in module._modules.items():
        if "expert" in name:  # they run side by side, each on some of the tokens
            continue
        if isinstance(module, _LISTS) and isinstance(child, _LISTS):
            yield from _members(child)
        elif child is not None:
            yield child


def _has_weights(module: Any) -> bool:
    return next(module.parameters(), None) is not None


def _is_composite(module: Any) -> bool:
    return any(map(_has_weights, module.children())) or len(module._parameters) > 2


def _outline(module: Any) -> tuple[Any, ...]:
    return type(module), *(weight.shape for weight in module.parameters())
