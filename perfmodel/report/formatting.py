"""Numbers and users' text, as people read them."""

import math
import re
from collections.abc import Container

_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_TIME_UNITS = ((1.0, "s"), (1e-3, "ms"), (1e-6, "us"))


def printable(text: str) -> str:
    """Text without the control characters that would drive a terminal or reverse a line."""
    return _UNPRINTABLE.sub("?", text)


def shorten(text: str, width: int) -> str:
    """One line of at most `width` characters."""
    line = " ".join(printable(text).split())
    return line if len(line) <= width else line[: width - 3] + "..."


def number(value: float, digits: int = 4) -> str:
    """`digits` significant digits, and every digit before the point: 0.07296, 54.00, 898,204."""
    if not value or not 1e-5 <= abs(value) < 1e15:
        return f"{value:.{digits}g}"
    return f"{value:,.{max(digits - 1 - math.floor(math.log10(abs(value))), 0)}f}"


def time_unit(time_s: float) -> tuple[float, str]:
    """The unit that suits a time: its length in seconds, and its name."""
    return next((unit for unit in _TIME_UNITS if abs(time_s) >= unit[0]), _TIME_UNITS[-1])


def duration(time_s: float, digits: int = 4) -> str:
    size, unit = time_unit(time_s)
    return f"{number(time_s / size, digits)} {unit}" if time_s else "0"


def amount(value: float, unit: str = "") -> str:
    """With an SI prefix: '1.21 M', or '3.20 GB' for a unit."""
    power = min(int(math.log10(max(abs(value), 1)) // 3), 6)
    return f"{number(value / 1000**power, 3)} {' kMGTPE'[power].strip()}{unit}".strip()


def parameters(count: float) -> str:
    """As models are named: 70.6 B."""
    return amount(count).replace("G", "B")


def gib(size_bytes: float) -> str:
    return f"{size_bytes / 2**30:,.1f} GiB"


def dollars(value: float) -> str:
    return "$" + amount(value).replace("G", "B")


def part_name(name: str, domains: Container[str] = ()) -> str:
    """A part of a step. A domain's part is the time that it leaves exposed."""
    return f"exposed {name}" if name in domains else name.replace("_", "-")


def odds(chance: float) -> str:
    """Nothing is certain, so the last percent at each end is not told apart."""
    return "<1%" if chance < 0.01 else ">99%" if chance > 0.99 else f"{chance:.0%}"
