"""Print the table of docs/madmax.md: what the best strategy gains over FSDP, by both cost models.

Each layer group takes one strategy over all GPUs, or one inside a node and another between nodes.
"""

from contextlib import suppress
from itertools import permutations, product

import perfmodel as pm

RECOMMENDER, LLM = "zionex_128", "madmax-a100-80gb-2048"
# The paper's ten models: each one's system, layer groups and batch.
WORKLOADS = {
    "dlrm_a": (RECOMMENDER, ["mlp"], 65536),
    "dlrm_a_transformer": (RECOMMENDER, ["mlp", "transformer"], 65536),
    "dlrm_a_moe": (RECOMMENDER, ["mlp"], 65536),
    "dlrm_b": (RECOMMENDER, ["mlp"], 262144),
    "dlrm_b_transformer": (RECOMMENDER, ["mlp", "transformer"], 262144),
    "dlrm_b_moe": (RECOMMENDER, ["mlp"], 262144),
    "madmax-gpt3-175b": (LLM, ["transformer"], 2048),
    "madmax-llama-65b": (LLM, ["transformer"], 2048),
    "madmax-llama2-70b": (LLM, ["transformer"], 2048),
    "madmax-moe-1.8t": (LLM, ["transformer"], 2048),
}
PLAIN = ("fsdp", "ddp", "tp")
STRATEGIES = [*((each,) for each in PLAIN), *permutations(PLAIN, 2)]
NODE = 8


def runs(name, kind, cost_model):
    """Yield the result of each legal choice of strategies. FSDP for all comes first."""
    system, groups, batch = WORKLOADS[name]
    model, system = pm.load_model(name), pm.load_system(system)
    gpus = system.num_devices
    task = {"type": kind, "global_batch": batch, "emb_parallel_degree": [gpus]}
    task["emb_parallel"] = ["mp" if model.has_tables else "ddp"]
    if kind == "pretrain" and not model.has_tables:  # else their activations do not fit
        task["recompute"] = "full"
    for place, chosen in enumerate(product(STRATEGIES, repeat=len(groups))):
        for group, strategy in zip(groups, chosen, strict=True):
            task[f"{group}_parallel"] = strategy
            task[f"{group}_parallel_degree"] = [NODE, gpus // NODE] if strategy[1:] else [gpus]
        with suppress(*[pm.ConfigError] * bool(place)):
            yield pm.simulate(model, system, task, cost_model=cost_model)


def gains(name, kind, cost_model):
    """Return the best gain among strategies that fit, if FSDP fits too; and the best of all."""
    fsdp, *others = runs(name, kind, cost_model)
    every = [(x.samples_per_s / fsdp.samples_per_s, x.fits) for x in (fsdp, *others)]
    return max(gain for gain, fits in every if fits) if fsdp.fits else None, max(every)[0]


def cell(*job):
    try:
        fitting, any_size = gains(*job)
    except pm.ConfigError:
        return "refused"
    shown = "-" if fitting is None else f"{fitting:.2f}"
    return shown if shown == f"{any_size:.2f}" else f"{shown} ({any_size:.2f})"


if __name__ == "__main__":
    columns = list(product(("pretrain", "inference"), ("madmax", "calibrated")))
    print("| model |", " | ".join(f"{kind}, `{costs}`" for kind, costs in columns), "|")
    print("|---|" + "--:|" * len(columns))
    for name in WORKLOADS:
        print(f"| `{name}` |", " | ".join(cell(name, *column) for column in columns), "|")
