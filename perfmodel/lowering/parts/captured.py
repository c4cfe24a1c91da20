"""A captured part: its own operators, at a micro-batch and in a job's number format."""

from dataclasses import replace

from perfmodel.arrays import Num, maximum
from perfmodel.lowering.part import Context, LoweredPart, lower
from perfmodel.models.captured import LOSS, CapturedOperator, CapturedPart, CapturedRun, at
from perfmodel.operations import MemoryPass
from perfmodel.program import Run

_DROPOUTS = ("native_dropout", "bernoulli")


@lower.register
def _captured(part: CapturedPart, context: Context) -> LoweredPart:
    config, options, trains = part.config, context.options, context.gradients.backward
    run = config.autocast if options.precision.autocast else config.narrow
    run = config.wide if options.activation_bytes >= 4 else run
    lowered = LoweredPart(
        params=config.params,
        frozen_params=config.frozen_params,
        borrowed_params=config.shared_params,
        stored_bytes=config.params * options.activation_bytes + config.buffer_bytes,
        weight_tensors=config.trained_tensors,
    )
    for each in run.operators:
        if trains or _predicts(each):
            getattr(lowered, each.phase).append(step := _step(each, context))
            lowered.after_saving += [step.op] if each.last else []
    is_loss = not config.params and any("loss" in each.name for each in run.operators)
    _add_tensors(run, context.tokens, trains, "logits" if is_loss else "pointwise", lowered)
    return lowered


def _predicts(operator: CapturedOperator) -> bool:
    is_training_only = operator.module == LOSS or operator.name in _DROPOUTS
    return operator.phase == "forward" and not is_training_only


def _step(operator: CapturedOperator, context: Context) -> Run:
    options, batch = context.options, context.tokens
    dtype = "fp32" if operator.wide and options.activation_bytes < 4 else context.format.compute
    # In fp32 PyTorch has a fused kernel too, which is built as FlashAttention 2 is.
    attention = "flash2" if options.kernels.attention == "unfused" else options.kernels.attention
    op, times = operator.kernel(batch, dtype, attention), at(operator.times, batch)
    if isinstance(op, MemoryPass):  # its bytes are those of all its runs
        return Run(replace(op, kernels=times))
    return Run(op, times)


def _add_tensors(
    run: CapturedRun, batch: Num, trains: bool, tag: str, lowered: LoweredPart
) -> None:
    lowered.stream_bytes = stream_bytes = at(run.input_bytes, batch)
    alive_bytes = at(run.forward_bytes if trains else run.widest_bytes, batch)
    # The walk allows for a layer's input and output by itself.
    lowered.scratch_bytes = maximum(alive_bytes - 2 * stream_bytes, 0.0)
    if trains:
        lowered.saved = {tag: at(run.saved_bytes, batch)}
        if any(run.cast_bytes):
            lowered.saved["cast weights"] = at(run.cast_bytes, batch)
        lowered.working_bytes = at(run.backward_bytes, batch)
        lowered.keeps_input = run.keeps_input
