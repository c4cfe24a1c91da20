"""What one of a job's files says, in our keys."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

# Keys that are no config's. A global batch follows from them, once the GPUs are known.
PER_REPLICA, ACCUMULATION = "batch.per_replica", "batch.accumulation"
LEAST_BATCH = "batch.least"  # where accumulation is not given, it grows to reach this many samples
HOST_GPUS = "system.gpus_per_node"  # of one host, which in a rack is less than a scale-up domain
CHECKPOINT = "model.name"  # as the job names it
UNKNOWN_LENGTHS = "unpacked samples, which may be shorter than {cap}; set task.mean_seq_len"


class Unknown(str):
    """A word, as it is written, whose value the file does not settle; `why` ends that sentence."""

    why = "the file does not settle"

    def part(self, text: str) -> "Unknown":
        """Return some of the word, which is unknown for the same reason."""
        return type(self).because(text, self.why)

    @classmethod
    def because(cls, text: str, why: str) -> "Unknown":
        word = cls(text)
        word.why = why
        return word


class Unset(Unknown):
    """A variable that nothing sets. It is empty, unless the user's environment fills it."""

    why = "the file does not set"


@dataclass
class Reading:
    """Keys are dotted: `task.tp`, `system.num_devices`, `model.hidden_size`, `measured.ttft_ms`."""

    format: str
    stated: dict[str, Any] = field(default_factory=dict)
    defaults: dict[str, Any] = field(default_factory=dict)  # the framework's; any file may override
    missing: dict[str, str] = field(
        default_factory=dict
    )  # keys that it sets to who knows what: why
    ignored: list[str] = field(default_factory=list)  # settings that may bear on speed, with no key

    def set(self, key: str, value: Any) -> None:
        if isinstance(value, Unknown):
            self.missing[key] = f"it is {value}, which {value.why}"
        elif value is not None:
            self.stated[key] = value

    def get(self, key: str, otherwise: Any = None) -> Any:
        """None if it is missing."""
        return None if key in self.missing else (self.defaults | self.stated).get(key, otherwise)

    def rests_on(self, key: str, *others: str) -> bool:
        """Whether the keys that one follows from are known. If not, it is missing too."""
        if unknown := [each for each in others if each in self.missing]:
            self.missing[key] = f"it follows from {', '.join(unknown)}"
        return not unknown

    def doubt(self, strays: Sequence[Unknown]) -> None:
        """Account for words that may hold any flags: no default is safe beside one."""
        for word in strays:
            if isinstance(word, Unset):
                self.ignored.append(f"{word}, which is taken as empty")
                continue
            self.ignored.append(f"whatever {word} holds")
            for key in [key for key in self.defaults if key not in self.stated]:
                self.missing.setdefault(key, f"it may be set in {word}, which {word.why}")

    def include(self, other: "Reading") -> None:
        """Take in a file that this one links to. This one's own settings win."""
        self.stated = other.stated | self.stated
        self.defaults = self.defaults | other.defaults
        self.missing = {
            k: x for k, x in other.missing.items() if k not in self.stated
        } | self.missing
        self.ignored += other.ignored


def agreed(readings: Sequence[Reading]) -> Reading:
    """What the commands that a script may run have in common."""
    found = Reading(
        readings[0].format, ignored=_distinct(x for each in readings for x in each.ignored)
    )
    for key in _distinct(
        k for each in readings for k in (*each.stated, *each.defaults, *each.missing)
    ):
        values = _distinct(repr(each.get(key)) for each in readings)
        if why := next((each.missing[key] for each in readings if key in each.missing), None):
            found.missing[key] = why
        elif len(values) > 1:
            found.missing[key] = f"the file's commands make it {' or '.join(values)}"
        else:
            own = found.stated if any(key in each.stated for each in readings) else found.defaults
            own[key] = readings[0].get(key)
    return found


def _distinct(items: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(items))
