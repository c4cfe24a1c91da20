"""Stand-ins for what a checker's environment lacks: a GPU, and packages that only run or load."""

import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from unittest.mock import MagicMock

import torch._dynamo
import torch.utils.flop_counter  # these two must load before Triton seems to be there


class _Mocks(MetaPathFinder, Loader):
    def __init__(self, packages: tuple[str, ...]) -> None:
        self.packages = packages

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        is_mocked = name.partition(".")[0] in self.packages
        return ModuleSpec(name, self, is_package=True) if is_mocked else None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return MagicMock(__path__=[], __spec__=spec, __version__="99.0.0")

    def exec_module(self, module: ModuleType) -> None:
        """A mock has no code to run."""


def mock_packages(*packages: str) -> None:
    """Let these packages, and any module in them, be imported as mocks. Nothing is compiled."""
    torch.compile = lambda function=None, **_: function or (lambda later: later)
    sys.meta_path.append(_Mocks(packages))


def fake_gpu(major: int) -> None:
    """Make PyTorch report a GPU with this compute capability."""
    torch.cuda.is_available = lambda: True
    torch.cuda.get_device_capability = lambda *_: (major, 0)
    torch.cuda.get_device_properties = lambda *_: SimpleNamespace(major=major, minor=0)
