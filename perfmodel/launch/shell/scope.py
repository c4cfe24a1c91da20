"""A script's variables at one point, with what is not known of them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from perfmodel.launch.reading import Unknown, Unset
from perfmodel.redaction import is_secret

# What is not known travels inside text as a gap: its name and its reason, in hexadecimal between
# two private characters. Splitting and `eval` leave that whole.
_GAP = re.compile("\ue000((?:[0-9a-f]{2})*)_((?:[0-9a-f]{2})*)\ue001")
_UNSET_GAP = re.compile("\ue000[0-9a-f]*_\ue001")
_LONGEST_VALUE = 2**20  # characters
_SET_BY_A_SCHEDULER = ("SLURM_", "PBS_", "LSB_", "OMPI_")

Value = tuple[str, ...]  # a plain variable is an array of one


def gap(written: str, why: str = "") -> str:
    """Return a stand-in for something unknown. With no reason, it is an unset variable."""
    return f"\ue000{written[:80].encode(errors='replace').hex()}_{why.encode().hex()}\ue001"


def certain(text: str) -> str | None:
    """Return a text with unset variables empty, or None if some other part is unknown."""
    text = _UNSET_GAP.sub("", text)
    return None if has_gap(text) else text


def has_gap(text: str) -> bool:
    return "\ue000" in text


def as_word(text: str) -> str:
    """Return a text as readers take it: an `Unknown`, as it is written, if it has a gap."""
    if not has_gap(text):
        return text
    written = _GAP.sub(lambda match: _decoded(match[1]), text)
    why = next((_decoded(why) for _, why in _GAP.findall(text) if why), None)
    return Unknown.because(written, why) if why else Unset(written)


def _decoded(digits: str) -> str:
    return bytes.fromhex(digits).decode(errors="replace")


@dataclass(frozen=True)
class Scope:
    variables: dict[str, Value] = field(default_factory=dict)
    exported: frozenset[str] = frozenset()
    files: dict[str, str] = field(default_factory=dict)  # written by here-documents
    doubt: str = ""  # why a variable that was not seen to be set may be set all the same
    succeeded: bool | None = True  # the last command's outcome, if it is known
    ended_by: str = ""  # "exit", "failure" or "return", where the script goes no further

    def get(self, name: str) -> Value:
        if name in self.variables:
            return self.variables[name]
        if name.startswith(_SET_BY_A_SCHEDULER):
            return (gap(f"${name}", "the scheduler sets"),)
        return (gap(f"${name}", self.doubt if name.isidentifier() else ""),)

    def setting(self, name: str, value: Value) -> "Scope":
        if sum(map(len, value)) + len(value) > _LONGEST_VALUE:
            return self.forgetting([name], "is too long to follow")
        if is_secret(name) and certain("".join(value)):
            return self.forgetting([name], "is a secret")
        return replace(self, variables=self.variables | {name: value})

    def forgetting(self, names: Sequence[str], why: str) -> "Scope":
        unknown = {name: (gap(f"${name}", why),) for name in names}
        return replace(self, variables=self.variables | unknown)

    def doubting(self, why: str) -> "Scope":
        """Return the scope after code that was not read, and so may have set anything."""
        names = [name for name in self.variables if name.isidentifier()]
        return replace(self.forgetting(names, why), doubt=why)

    def environment(self) -> dict[str, Value]:
        exports_all = "*" in self.exported
        return {k: x for k, x in self.variables.items() if exports_all or k in self.exported}


def merged(scopes: Sequence[Scope], why: str) -> Scope:
    """Return what several scopes agree on."""
    first = scopes[0]
    names = {name for scope in scopes for name in scope.variables}
    differing = [x for x in sorted(names) if any(s.get(x) != first.get(x) for s in scopes)]
    files = {k: x for k, x in first.files.items() if all(s.files.get(k) == x for s in scopes)}
    return replace(
        first.forgetting(differing, why),
        exported=frozenset().union(*(scope.exported for scope in scopes)),
        files=files,
        doubt=max(scope.doubt for scope in scopes),
        succeeded=first.succeeded if len({scope.succeeded for scope in scopes}) == 1 else None,
    )
