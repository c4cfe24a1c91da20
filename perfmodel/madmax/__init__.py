"""MAD-Max (Hsia et al., ISCA 2024): its costs and its policy. Importing this registers the policy.

Its files are read beside the others, in `models/types/madmax.py` and `systems/madmax_format.py`.
"""

from perfmodel.madmax import policy

__all__ = ["policy"]
