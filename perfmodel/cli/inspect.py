"""`perfmodel inspect`: what follows from a model alone."""

from typing import Annotated

from typer import Argument, Option

from perfmodel.cli.options import JsonOption, count
from perfmodel.cli.output import print_json, show
from perfmodel.report.formatting import amount, parameters, shorten


def inspect(
    model: Annotated[str, Argument(help="A preset, a file, a folder or a Hub model.")],
    seq_len: Annotated[
        int | None, Option("--seq-len", metavar="N", parser=count, help="Default: the model's.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Count a model's parameters, FLOPs and KV cache."""
    from perfmodel.models.counts import inspect_model
    from perfmodel.report.text import Facts

    counts = inspect_model(model, seq_len)
    if as_json:
        print_json(counts)
        return
    sample = ", ".join(f"{key} {value}" for key, value in counts["sample"].items())
    flops, unmasked = (amount(counts[f"forward_flops{end}"], "FLOP") for end in ("", "_unmasked"))
    halves = counts["lm_params"], counts["vision_params"]
    facts = {
        "Model": f"{shorten(counts['name'], 50)} ({counts['type']})",
        "Parameters": f"{parameters(counts['params'])} ({counts['params']:,})",
        "Active": f"{parameters(counts['active_params'])} ({counts['active_params']:,})",
        "Of these": all(halves) and "{} language, {} vision".format(*map(parameters, halves)),
        "KV cache": f"{counts['kv_bytes_per_token']:,} bytes a token, in bf16",
        "State": counts["state_elements"] and f"{counts['state_elements']:,} elements a sequence",
        "Sample": sample,
        "Forward": f"{flops} a sample; {unmasked} with attention unmasked",
    }
    show(Facts({label: line for label, line in facts.items() if line}))
