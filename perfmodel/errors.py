"""The one error that bad input raises, and the hints that go with it."""

import difflib
import re
from collections.abc import Iterable

from perfmodel.redaction import redacted

_RUNS_ON = re.compile(r"(?<!\S)(\S{400})\S+")  # such as a file pasted where a name belongs
_MOST_HINTS = 4
_MOST_LISTED = 12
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
    "train": ("pretrain", "finetune"),
    "per_device_train_batch_size": ("micro_batch",),
    "max_seq_length": ("seq_len",),
    "lora_r": ("lora_rank",),
    "target_modules": ("lora_targets",),
    "zero_stage": ("zero",),
}


class ConfigError(ValueError):
    """Input that breaks a rule. The message names the key, the value, the rule and a way out."""

    def __init__(self, message: str) -> None:
        super().__init__(redacted(_RUNS_ON.sub(r"\1...", message)))


class UnknownKeyError(ConfigError):
    """A key that no value would make right."""


def suggest(given: object, known: Iterable[str]) -> str:
    """A hint for a name that is not one of `known`: the closest, or else a short list."""
    names, word = sorted(set(known)), str(given).lower()[:100]
    # In a short name, such as a number format, the digits are the meaning: fp4 is not near fp64.
    digits = re.findall(r"\d+", word)
    alike = [x for x in names if len(x) > 5 or not digits or re.findall(r"\d+", x) in (digits, [])]
    close = (
        [name for name in _MEANT.get(word, ()) if name in names]
        or [name for name in names if name.startswith(f"{word}-")][:_MOST_HINTS]
        or difflib.get_close_matches(word, alike, n=1)
    )
    if close:
        return f"did you mean {either(map(repr, close))}?"
    if len(names) <= _MOST_LISTED:
        return f"choose from {', '.join(names)}"
    nearest = difflib.get_close_matches(word, names, _MOST_HINTS, cutoff=0)
    return f"the nearest of {len(names)} are {', '.join(nearest)}"


def either(values: Iterable[object]) -> str:
    """'1, 2 or 4'."""
    *others, last = [str(value) for value in values] or ["nothing"]
    return f"{', '.join(others)} or {last}" if others else last
