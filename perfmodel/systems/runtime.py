"""The memory that a GPU's runtime holds outside the framework's allocator."""

from perfmodel.arrays import GIB, Num, maximum
from perfmodel.constants import Constants
from perfmodel.systems.accelerators import Accelerator


def runtime_bytes(gpu: Accelerator, constants: Constants, most_gib: Num, share: Num) -> Num:
    """The context, and a `share` of the communicators that bring it to `most_gib`. NCCL has buffers
    for each channel of each, and PCIe needs few channels."""
    share = share * constants("communicator_share", gpu.family)
    if gpu.scaleup_kind == "pcie":
        share = share * constants("pcie_channel_share")
    context_gib = constants("context_gib", gpu.family)
    return (context_gib + share * maximum(most_gib - context_gib, 0)) * GIB
