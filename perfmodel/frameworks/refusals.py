"""The combinations of keys that a framework will not start with."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from perfmodel.arrays import Mask, some
from perfmodel.frameworks.conventions import Conventions


def refusals(
    conventions: Conventions, settings: Mapping[str, Any], given: Collection[str] = ()
) -> Iterator[tuple[str, Mask]]:
    """Each combination in words, and the rows that have it. One that is made of `given` keys alone
    is left out: it is the user's own choice."""
    for what, conditions in conventions.refuses.items():
        if not all(key in given for key in conditions):
            found: Mask = True
            for key, wanted in conditions.items():
                if not some(found := found & matches(settings.get(key), wanted)):
                    break
            yield what, found


def matches(value: Any, wanted: Any) -> Mask:
    """`wanted` is a value, a list of them, or a floor such as ">1"."""
    if isinstance(wanted, str) and wanted.startswith(">"):
        return value is not None and value > float(wanted[1:])
    if isinstance(wanted, (list, tuple)):
        return np.isin(value, wanted) if isinstance(value, np.ndarray) else value in wanted
    return value == wanted  # type: ignore[no-any-return]
