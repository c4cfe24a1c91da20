"""Random pre-training jobs, for the frameworks that take a layout in degrees."""

import random
from typing import Any

import perfmodel as pm
from perfmodel.results.result import Result

CAPABILITIES = {"v100-sxm-32gb": 7, "a100-sxm-80gb": 8, "h100-sxm": 9, "b200": 10, "gb200": 10}


def draw_result(
    rng: random.Random, models: list[str], framework: str, choices: dict[str, list[Any]]
) -> tuple[Result, str]:
    """Return a priced job and its label. Each key in `choices` is set in one job of three."""
    name, pick = rng.choice(models), rng.choice
    model = pm.load_model(name)
    system = {"gpu": pick(list(CAPABILITIES)), "num_devices": pick([8, 32, 64, 256])}
    task = {"framework": framework, "seq_len": pick([1024, 4096, 8192])}
    task |= {"global_batch": pick([64, 256, 1024]), "micro_batch": pick([1, 1, 2])}
    task |= {"tp": pick([1, 2, 4, 8]), "pp": pick([1, 1, 2, 4]), "vpp": pick([1, 1, 2, 4])}
    task |= {"cp": pick([1, 1, 2, 4]), "zero": pick([0, 1, 2, 3])}
    if model.has_experts:
        task |= {"ep": pick([1, 4, 8]), "ep_overlap": rng.random() < 0.2}
        task |= {"dispatcher": pick(["nccl", "deepep"]), "routing": pick(["real", "balanced"])}
    task |= {key: pick(values) for key, values in choices.items() if rng.random() < 1 / 3}
    return pm.simulate(model, system, task), f"{name} {system} {task}"
