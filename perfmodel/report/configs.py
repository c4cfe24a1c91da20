"""Models, systems and tasks, in words."""

import json
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

from perfmodel.arrays import integer, scalar
from perfmodel.models.counts import inspect_model
from perfmodel.models.structure import Model
from perfmodel.report.formatting import amount, dollars, gib, number, parameters, shorten
from perfmodel.report.page import Page
from perfmodel.report.tables import Column
from perfmodel.systems.cluster import System
from perfmodel.tasks.config import TaskKeys

_MOST_BLOCKS = 12
_LONGEST_VALUE = 200
# The keys that a system's own lines give.
_DESCRIBED = (
    *("name", "note", "type", "gpu", "num_devices", "gpus_per_node", "nic_gbps_per_gpu"),
    *("price_per_gpu_hour", "madmax_format"),
)


def model_facts(counts: Mapping[str, Any]) -> dict[str, str]:
    """Lines for what `inspect_model` returns."""
    sample = ", ".join(f"{key} {value}" for key, value in counts["sample"].items())
    flops, unmasked = (amount(counts[f"forward_flops{end}"], "FLOP") for end in ("", "_unmasked"))
    halves = counts["lm_params"], counts["vision_params"]
    kv_bytes = counts["kv_bytes_per_token"]
    facts = {
        "Parameters": f"{parameters(counts['params'])} ({counts['params']:,})",
        "Active": f"{parameters(counts['active_params'])} ({counts['active_params']:,})",
        "Of these": all(halves) and "{} language, {} vision".format(*map(parameters, halves)),
        "KV cache": kv_bytes and f"{kv_bytes:,} bytes a token, in bf16",
        "State": counts["state_elements"] and f"{counts['state_elements']:,} elements a sequence",
        "Sample": sample,
        "Forward": f"{flops} a sample; {unmasked} with attention unmasked",
    }
    return {label: line for label, line in facts.items() if line}


def model_page(model: Model) -> Page:
    params: Counter[str] = Counter()
    layers: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for block in model.deployed:
        for layer in block.layers:
            params[block.name] += round(scalar(block.repeat * layer.count_params(layer.experts)))
            layers[block.name][layer.kind] += block.repeat
    names = list(params)[:_MOST_BLOCKS]
    kinds = [", ".join(f"{n:,} {kind}" for kind, n in layers[name].items()) for name in names]
    columns = [
        Column("block", [shorten(name, 40) for name in names]),
        Column("parameters", [parameters(params[name]) for name in names], right=True),
        Column("layers", kinds),
    ]
    facts = {"Note": model.config.get("note") or "", **model_facts(inspect_model(model))}
    if model.checkpoint:
        facts["Weights"] = f"quantised by {model.checkpoint.method}"
    more = len(params) - len(names)
    title = f"{model.name or 'A model'}" + f" ({model.type})" * bool(model.type)
    return Page(title, facts, [columns], f"It has {more:,} more blocks." * bool(more))


def system_page(system: System) -> Page:
    gpu, count, node = system.gpu, integer(system.num_devices), integer(system.node_size)
    link = gpu.scaleup_gbytes_per_s if min(count, node) > 1 else None
    nic_gbps, price = scalar(system.nic_bytes_per_s) * 8e-9, system.price_per_gpu_hour
    hbm_bytes_per_s = scalar(gpu.hbm_gbytes_per_s) * 1e9
    facts = {
        "Note": system.note,
        "GPUs": f"{count:,} x {gpu.name}" + f", {node:,} in a node" * (count > node),
        "Compute": f"{number(scalar(gpu.peak_flops('bf16')) / 1e12, 3)} TFLOP/s each, in 16 bits",
        "Memory": f"{gib(scalar(gpu.memory_bytes))} each, at {amount(hbm_bytes_per_s, 'B/s')}",
        "Scale-up": f"{gpu.scaleup_kind}, {link:g} GB/s a GPU, one way" if link else "",
        "Network": f"{system.topology}, {nic_gbps:g} Gbit/s a GPU" * (count > node),
        "Price": "" if price is None else f"{dollars(scalar(price))} a GPU-hour",
    }
    keys = {key: x for key, x in system.given().items() if key not in _DESCRIBED}
    return Page(system.name or f"{count:,} x {gpu.name}", facts | key_lines(keys))


def task_page(task: TaskKeys) -> Page:
    keys = task.given()
    return Page(keys.pop("name", "") or "A task", key_lines(keys))


def key_lines(keys: Mapping[str, Any]) -> dict[str, str]:
    return {
        key: shorten(value if isinstance(value, str) else json.dumps(value), _LONGEST_VALUE)
        for key, value in keys.items()
    }
