"""Capture a PyTorch module as a model. Nothing else in perfmodel imports PyTorch."""

from importlib.util import find_spec
from typing import Any
from warnings import warn

from perfmodel.errors import ConfigError
from perfmodel.models.loading import load_model
from perfmodel.models.structure import Model


class CaptureWarning(UserWarning):
    """A way in which a capture may mislead."""


def from_torch(module: Any, example_inputs: Any, *, name: str | None = None) -> Model:
    """Return a model of a `torch.nn.Module`'s forward and backward pass. Nothing is computed, no
    weights are read, and the module is left as it is; it may be on the meta device.

    `example_inputs` is a tuple of forward's arguments, or a dict of its keyword arguments. Their
    first dimension is the batch. The model runs at any batch, and at their other sizes alone.
    """
    if find_spec("torch") is None:
        raise ConfigError("from_torch needs PyTorch: install perfmodel with its 'torch' extra")
    from perfmodel.capture.passes import captured_config

    config = captured_config(module, example_inputs)
    for message in config["warnings"]:
        warn(message, CaptureWarning, stacklevel=2)
    return load_model(config if name is None else config | {"name": name})
