"""The flags that start a predicted layout in a real framework."""

import shlex
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from perfmodel.config import without_key
from perfmodel.errors import ConfigError, either, suggest
from perfmodel.launch import hf, serving, torchrec, training, verl
from perfmodel.launch.flags import LaunchFlags
from perfmodel.results.result import Result, ServingResult
from perfmodel.tasks.case import Case, load_task
from perfmodel.tasks.effects import changed_keys
from perfmodel.tasks.serving.config import PREFILL_KEYS, TRAFFIC_KEYS


class _Target(NamedTuple):
    release: str  # whose parser the flags were checked against
    serves: bool
    write: Callable[[Result], LaunchFlags]


TARGETS = {
    "megatron": _Target("Megatron-LM (megatron-core 0.21.0)", False, training.megatron),
    "torchtitan": _Target("torchtitan 0.4.0", False, training.torchtitan),
    "deepspeed": _Target("DeepSpeed under Hugging Face's Trainer", False, hf.deepspeed),
    "torchrec": _Target("TorchRec 1.8.0", False, torchrec.torchrec),
    "vllm": _Target("vLLM 0.36.0", True, serving.vllm),
    "sglang": _Target("SGLang 1.0.1", True, serving.sglang),
    "lmdeploy": _Target("LMDeploy 0.18.0", True, serving.lmdeploy),
    "verl": _Target("verl 0.9.1", False, verl.verl),
}


def launch_flags(result: Result, framework: str) -> LaunchFlags:
    """A result's layout, batch and precision as one framework's flags. The model, the data and
    the launcher are the user's to add. What the framework cannot express is a ConfigError."""
    name = framework.strip().lower().removesuffix("-lm")
    name = "deepspeed" if name == "hf" else name
    if name not in TARGETS:
        raise ConfigError(f"no flags are known for '{framework}'; {suggest(name, TARGETS)}")
    target, serves = TARGETS[name], isinstance(result, ServingResult)
    if (name == "verl") != (result.task == "rl"):
        raise ConfigError("verl's overrides are for RL tasks, and an RL task has no other flags")
    forward = result.task == "inference" and not serves and name != "torchrec"
    if target.serves != serves or forward:
        if forward:
            way_out = "a forward pass has no flags; give input_len and output_len to serve it"
        else:
            alike = (n for n, t in TARGETS.items() if t.serves == serves and n != "verl")
            way_out = f"use {either(alike)}"
        job = "serving" if target.serves else "training"
        raise ConfigError(f"{name}'s flags are for {job}, and this task is not; {way_out}")
    launch = target.write(result)
    if launch.refusals:
        raise ConfigError(f"{target.release} cannot express {'; '.join(launch.refusals)}")
    launch.notes.insert(0, f"flags for {target.release}")
    if lost := [key for key in changed_keys(result.details.given) if _is_lost(result, key, target)]:
        launch.notes.append(f"the prediction rests on {', '.join(lost)}, which no flag carries")
    if launch.env:
        settings = (f"{key}={shlex.quote(value)}" for key, value in launch.env.items())
        launch.notes.append(f"in its environment, set {' '.join(settings)}")
    if result.framework != (name := "hf" if name == "deepspeed" else name):
        key = "engine" if serves else "framework"
        launch.notes.append(f"the prediction is for {result.framework}; set task.{key} to {name}")
    return launch


def _is_lost(result: Result, key: str, target: _Target) -> bool:
    """Whether a task key moves the prediction, and yet leaves the flags as they are."""
    if key in (
        "framework",
        "engine",
        "input_len",
        "output_len",
        *("mean_seq_len", "length_spread", "lengths"),  # facts of the data
        "objective",  # the program that takes the flags
        "sample_packing",  # torchtitan's loader always packs, and the others have a flag
        *("reward_s", "max_staleness"),  # the program that is run sets the second
        *TRAFFIC_KEYS,
        *PREFILL_KEYS,
    ):
        return False
    own = result.details
    case = Case(own.model, own.system, own.given, own.cost_model, own.constants)
    try:
        given = load_task(without_key(own.given.given(), key))
        plain = replace(case, task=given).checked().result()
    except ConfigError:
        return False
    sizes = [(x.step_time_s, x.peak_memory_bytes) for x in (result, plain)]
    moves = type(plain) is type(result) and sizes[0] != sizes[1]
    with_it, without = ((x.args, x.document, x.env) for x in map(target.write, (result, plain)))
    return moves and with_it == without
