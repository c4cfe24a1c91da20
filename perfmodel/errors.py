"""The one error that bad input raises, and the hints that go with it."""

import difflib
import re
from collections.abc import Iterable

_RUNS_ON = re.compile(r"(?<!\S)(\S{400})\S+")  # such as a file pasted where a name belongs
_MOST_HINTS = 4
# Other tools' words, whose nearest spelling here means something else.
_MEANT = {
    "batch_size": ("global_batch", "batch"),
    "num_layers": ("num_hidden_layers",),
    "tensor_parallel": ("tp",),
    "tensor_parallel_size": ("tp",),
    "pipeline_parallel": ("pp",),
    "context_parallel": ("cp",),
    "expert_parallel": ("ep",),
    "data_parallel": ("dp",),
    "selective": ("attention",),
    "fused": ("flash2",),
    "ulysses": ("all_to_all",),
    "serving": ("inference",),
}


class ConfigError(ValueError):
    """Input that breaks a rule. The message names the key, the value, the rule and a way out."""

    def __init__(self, message: str) -> None:
        super().__init__(_RUNS_ON.sub(r"\1...", message))


class UnknownKeyError(ConfigError):
    """A key that no value would make right."""


def suggest(given: object, known: Iterable[str]) -> str:
    """A hint for a name that is not one of `known`: the closest one, or else all of them."""
    names, word = sorted(known), str(given).lower()[:100]
    close = (
        [name for name in _MEANT.get(word, ()) if name in names]
        or [name for name in names if name.startswith(f"{word}-")][:_MOST_HINTS]
        or difflib.get_close_matches(word, names, n=1)
    )
    if close:
        return f"did you mean {either(map(repr, close))}?"
    return f"choose from {', '.join(names)}"


def either(values: Iterable[object]) -> str:
    """'1, 2 or 4'."""
    *others, last = [str(value) for value in values] or ["nothing"]
    return f"{', '.join(others)} or {last}" if others else last
