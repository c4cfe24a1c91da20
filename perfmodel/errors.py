"""The one error that bad input raises, and the hints that go with it."""

import difflib
from collections.abc import Iterable


class ConfigError(ValueError):
    """Input that breaks a rule. The message names the key, the value, the rule and a way out."""


def suggest(given: object, known: Iterable[str]) -> str:
    """A hint for a name that is not one of `known`: the closest one, or else all of them."""
    names = sorted(known)
    close = difflib.get_close_matches(str(given).lower(), names, n=1)
    return f"did you mean '{close[0]}'?" if close else f"choose from {', '.join(names)}"


def either(values: Iterable[object]) -> str:
    """'1, 2 or 4'."""
    *others, last = [str(value) for value in values] or ["nothing"]
    return f"{', '.join(others)} or {last}" if others else last
