"""Record a forward and a backward pass: each operator, in its submodule, and each storage's life.

A call of a submodule starts a new part, and so does its return. Autograd numbers its nodes in the
order in which forward makes them, so a node's number tells whose backward is running.
"""

import weakref
from bisect import bisect_right
from collections.abc import Callable
from functools import wraps
from math import prod
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from perfmodel.capture.fakes import CPU, Fakes, name_of, tensors_in
from perfmodel.capture.operators import (
    Work,
    is_matmul,
    is_unpriced,
    launches_kernel,
    size_bytes,
    works,
)
from perfmodel.capture.trace import Call, PartTrace, Storage, Trace
from perfmodel.models.captured import LOSS, Phase

_DEVICE = torch.ops.prim.device.default


class Recorder(TorchDispatchMode):
    def __init__(self, fakes: Fakes, trace: Trace, layers: set[str]) -> None:
        super().__init__()
        self.fakes, self.trace, self.layers = fakes, trace, layers
        ancestors = {path[:end] for path in layers for end, x in enumerate(path) if x == "."}
        self._outer = {"", *ancestors, *layers}  # the modules whose submodules are parts
        self._stack: list[str] = []
        self._alive: dict[int, Storage] = {}
        self._activation_bytes = 0
        # From each node's number on: the part and the module that were running.
        self._numbers: list[int] = []
        self._places: list[tuple[int, str]] = []
        self._weighted: set[int] = set()  # the nodes of matmuls that read a weight
        self.in_backward = False
        self._begin("", None)

    def watch(self, module: Any) -> None:
        """Follow a module's calls, and note its weights."""
        for path, each in module.named_modules():
            each.forward = self._watched(each.forward, path)
        for name, weight in module.named_parameters():
            self.trace.parameters[name] = weight.numel()
            self.follow(weight, -1, is_weight=True).parameter = name
            if weight.requires_grad:
                weight.register_hook(self._adopt)
        for buffer in module.buffers():
            self.trace.buffer_bytes += buffer.nbytes
            self.follow(buffer, -1, is_weight=True)

    def _watched(self, forward: Callable[..., Any], path: str) -> Callable[..., Any]:
        @wraps(forward)
        def watched(*args: Any, **kwargs: Any) -> Any:
            if self.in_backward:
                return forward(*args, **kwargs)
            caller, layer = (self._stack or [""])[-1], self.trace.parts[-1].layer
            is_part, opens = self._outer.issuperset(self._stack), path in self.layers and not layer
            self._stack.append(path)
            self._begin(path, path if opens else layer, is_part or opens, opens)
            try:
                return forward(*args, **kwargs)
            finally:
                self._stack.pop()
                self._begin(caller, None if opens else layer, is_part or opens)

        return watched

    def _begin(
        self, module: str, layer: str | None, is_part: bool = True, opens: bool = False
    ) -> None:
        if is_part:
            self.trace.parts.append(PartTrace(module, layer, opens))
        self._numbers.append(torch.autograd._get_sequence_nr())
        self._places.append((len(self.trace.parts) - 1, module))

    def begin_loss(self) -> None:
        self._begin(LOSS, None)

    def saving(self, tensor: Any) -> Any:
        """Note that autograd saves a tensor now."""
        part = self.trace.parts[-1]
        part.saves_at = len(part.calls)
        return tensor.detach()

    def turn(self) -> None:
        """End forward: all that is still alive is saved for backward."""
        self.in_backward = True
        for storage in self._alive.values():
            storage.saved = True

    def follow(self, tensor: Any, part: int, is_weight: bool = False) -> Storage:
        memory = tensor.untyped_storage()
        if (storage := self._alive.get(id(memory))) is None:
            size = memory.nbytes()
            storage = Storage(size, size // tensor.element_size(), part, is_weight)
            self._alive[id(memory)] = storage
            self._activation_bytes += 0 if is_weight else size
            weakref.finalize(memory, self._forget, id(memory))
            if not self.in_backward:
                self.trace.storages.append(storage)
        return storage

    def _adopt(self, gradient: Any) -> None:
        """Stop counting a weight's gradient among the activations."""
        storage = self.follow(gradient, -1, is_weight=True)
        self._activation_bytes -= 0 if storage.is_weight else storage.size_bytes
        storage.is_weight = True

    def _forget(self, key: int) -> None:
        storage = self._alive.pop(key)
        self._activation_bytes -= 0 if storage.is_weight else storage.size_bytes

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is _DEVICE:
            return CPU
        kwargs, guesses = kwargs or {}, self.fakes.guesses
        result = self.fakes.run(op, self._alike(args) if is_matmul(op) else args, kwargs)
        if self.fakes.guesses > guesses:
            self.trace.guessed.add(self._places[-1][1])
        if not op.is_view:
            self._record(op, args, kwargs, result)
        return result

    def _alike(self, args: Any) -> Any:
        """Return a matmul's operands in one type: code may bring fp32 ones of its own."""
        types = {x.dtype for x in tensors_in(args) if x.is_floating_point()}
        if len(types) < 2:
            return args
        floats = {id(x) for x in tensors_in(args) if x.is_floating_point()}
        return [self.fakes.like(x, torch.bfloat16) if id(x) in floats else x for x in args]

    def _record(self, op: Any, args: Any, kwargs: Any, result: Any) -> None:
        node = torch._C._current_autograd_node() if self.in_backward else None
        if node is not None and node.name().endswith("AccumulateGrad"):  # the engine prices that
            return
        number = node._sequence_nr() if node else torch.autograd._get_sequence_nr() - 1
        index, module = self._places[bisect_right(self._numbers, number) - 1 if node else -1]
        part, inputs, outputs = (
            self.trace.parts[index],
            [*tensors_in(args, kwargs)],
            [*tensors_in(result)],
        )
        read = [self.follow(x, -1, is_weight=True) for x in inputs]  # an unknown one is a constant
        found = [*works(op, args, kwargs, result)] if launches_kernel(op) and outputs else []
        reads_weight, only_weights = (f(x.is_weight for x in read) for f in (any, all))
        if is_matmul(op) and not self.in_backward and any(x.is_weight for x in read[-2:]):
            self._weighted.add(number)
        is_weighted = is_matmul(op) and number in self._weighted
        makes_weights = bool(read) and only_weights
        if self.in_backward:
            makes_weights |= is_weighted and not reads_weight and len(outputs) == 1
            makes_weights |= bool(found) and all(work.for_weights for work in found)
        for work in found:
            call = self._call(op, work, module, makes_weights, is_weighted or reads_weight)
            part.calls.append((call, work.sizes))
            if is_unpriced(op, work):
                self.trace.unpriced.add(str(op.overloadpacket))
        # The gradients of a convolution's weights come after that of its input.
        later = self.in_backward and name_of(op) == "convolution_backward"
        made = [
            self.follow(x, index, makes_weights or (later and x is not result[0])) for x in outputs
        ]
        if self.in_backward:
            part.backward_peak_bytes = max(part.backward_peak_bytes, self._activation_bytes)
        else:
            self._note_forward(index, [*zip(inputs + outputs, read + made, strict=True)], len(read))

    def _call(self, op: Any, work: Work, module: str, for_weights: bool, weighted: bool) -> Call:
        phase: Phase = "forward"
        if self.in_backward:
            phase = "weight_gradient" if for_weights or work.for_weights else "input_gradient"
        is_scores = work.kind == "dense" and work.sizes[0] > 1 and not weighted
        kind = "scores" if is_scores else work.kind
        return Call(name_of(op).strip("_"), module, phase, kind, work.wide)

    def _note_forward(self, index: int, touched: list[tuple[Any, Storage]], inputs: int) -> None:
        part, read = self.trace.parts[index], [storage for _, storage in touched[:inputs]]
        is_activation = any(x.is_activation or x.parameter for x in read)
        for storage in read:
            storage.last_read = index
            if storage.parameter:
                part.parameters.add(storage.parameter)
        for tensor, storage in touched[inputs:]:
            if storage.part >= 0:
                storage.part, storage.is_activation = index, is_activation
            if not storage.is_weight and tensor.numel() > prod(part.largest):
                part.largest = tuple(tensor.shape)
        activations = {storage: x for x, storage in touched if not storage.is_weight}
        part.widest_bytes = max(part.widest_bytes, size_bytes(*activations.values()))
        part.forward_peak_bytes = max(part.forward_peak_bytes, self._activation_bytes)
