"""A figure remembers what it shows, so that its file can say what made it."""

import json
from collections.abc import Callable, Mapping
from functools import wraps
from inspect import signature
from typing import TYPE_CHECKING, Any, ParamSpec
from weakref import WeakKeyDictionary

from perfmodel.results.result import Result
from perfmodel.tasks.provenance import KEY, of_result, provenance, published

if TYPE_CHECKING:
    from matplotlib.axes import Axes

P = ParamSpec("P")

_SHOWN: WeakKeyDictionary[object, list[dict[str, Any]]] = WeakKeyDictionary()  # by figure


def provenance_of(subject: Any) -> dict[str, Any]:
    """Return what made a result, results by name, a table or a plan. Else, just the version."""
    if isinstance(subject, Result):
        return of_result(subject)
    if isinstance(subject, Mapping):
        named = ({"run": published(name), **provenance_of(x)} for name, x in subject.items())
        return provenance() | {"runs": list(named)}
    table = subject if hasattr(subject, "attrs") else getattr(subject, "best", None)
    found: dict[str, Any] = getattr(table, "attrs", {}).get(KEY) or provenance()
    return found


def stamped(plot: Callable[P, "Axes"]) -> Callable[P, "Axes"]:
    """Have a plot's figure remember what made the plot's first argument."""
    first = next(iter(signature(plot).parameters))

    @wraps(plot)
    def drawn(*args: P.args, **keys: P.kwargs) -> "Axes":
        ax = plot(*args, **keys)
        made = dict(provenance_of(args[0] if args else keys[first]))
        if made not in (shown := _SHOWN.setdefault(ax.figure.figure, [])):
            shown.append(made)
        return ax

    return drawn


def stamp(figure: object) -> str:
    """Return what made a figure, as JSON. One that shows several things lists them as `panels`."""
    shown = _SHOWN.get(figure, [])
    return json.dumps(shown[0] if len(shown) == 1 else provenance() | {"panels": shown})
