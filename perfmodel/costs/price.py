"""What a collective costs."""

from dataclasses import dataclass

from perfmodel.arrays import Mask, Num


@dataclass(frozen=True, eq=False)
class Transfer:
    """A collective's time when it has the fabric to itself."""

    time_s: Num
    scale_up_s: Num  # how long it must keep its busiest scale-up link busy
    scale_out_s: Num  # the same for NICs and the links above them
    crosses_nodes: Mask
