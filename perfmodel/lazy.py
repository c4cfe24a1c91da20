"""Attributes that are worked out when they are first read."""

import functools
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from functools import cached_property
else:

    class cached_property(functools.cached_property):
        """Python 3.12's, which takes no lock. A pass through the engine sets hundreds of these."""

        def __get__(self, instance, owner=None):
            if instance is None:
                return self
            object.__setattr__(instance, self.attrname, value := self.func(instance))
            return value


__all__ = ["cached_property"]
