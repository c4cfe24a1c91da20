"""A few lines and tables about one object, apart from how they are laid out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from perfmodel.report.tables import Column


@dataclass(frozen=True)
class Page:
    title: str
    facts: Mapping[str, str] = field(default_factory=dict)  # by label
    tables: Sequence[Sequence[Column]] = ()
    summary: str = ""
    warnings: Sequence[str] = ()
