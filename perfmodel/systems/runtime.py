"""The memory that a chip's runtime holds outside the framework's allocator."""

from typing import NamedTuple

from perfmodel.arrays import GIB, Num, maximum, minimum, scale, where
from perfmodel.constants import Constants
from perfmodel.systems.accelerators import Accelerator

_SMALLEST_GPU_GIB = 16.0  # a chip with less memory has a runtime that is smaller in proportion


class Runtime(NamedTuple):
    context_bytes: Num
    communicator_bytes: Num


def runtime(gpu: Accelerator, constants: Constants, most_gib: Num, share: Num) -> Runtime:
    """The context, and a `share` of the communicators that bring it to `most_gib`. NCCL has buffers
    for each channel of each, and PCIe needs few channels."""
    if gpu.runtime_gib is not None:
        return Runtime(gpu.runtime_gib * GIB, 0.0)
    share = share * constants("communicator_share", gpu.family)
    if gpu.scaleup_kind == "pcie":
        share = share * constants("pcie_channel_share")
    context_gib, own = constants("context_gib", gpu.family), gpu_share(gpu)
    sizes_gib = context_gib, share * maximum(most_gib - context_gib, 0)
    return Runtime(scale(sizes_gib[0] * GIB, own), scale(sizes_gib[1] * GIB, own))


def gpu_share(gpu: Accelerator) -> Num:
    """Return the share that a chip has of a GPU's fixed workspaces and buffers."""
    if gpu.runtime_gib is not None:
        return 0.0
    least_gib = where(gpu.stock("hbm_gib") > 0, gpu.stock("hbm_gib"), _SMALLEST_GPU_GIB)
    return minimum(gpu.hbm_gib / minimum(least_gib, _SMALLEST_GPU_GIB), 1.0)
