"""`perfmodel inspect`: what follows from a model alone."""

from typing import Annotated

from typer import Argument, Option

from perfmodel.cli.options import JsonOption, count
from perfmodel.cli.output import print_json, show
from perfmodel.report.formatting import shorten


def inspect(
    model: Annotated[str, Argument(help="A preset, a file, a folder or a Hub model.")],
    seq_len: Annotated[
        int | None, Option("--seq-len", metavar="N", parser=count, help="Default: the model's.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Count a model's parameters, FLOPs and KV cache."""
    from perfmodel.models.counts import inspect_model
    from perfmodel.report.configs import model_facts
    from perfmodel.report.text import Facts

    counts = inspect_model(model, seq_len)
    if as_json:
        print_json(counts)
        return
    name = f"{shorten(counts['name'], 50)} ({counts['type']})"
    show(Facts({"Model": name, **model_facts(counts)}))
