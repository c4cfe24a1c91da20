"""MAD-Max (Hsia et al., ISCA 2024): its files, costs and policy. Importing this registers them."""

from perfmodel.madmax import models, policy, system

__all__ = ["models", "policy", "system"]
