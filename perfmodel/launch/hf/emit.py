"""A DeepSpeed JSON for a predicted job, and the Trainer's arguments that go with it."""

import json
import shlex
from collections.abc import Mapping
from typing import Any

from perfmodel.frameworks.conventions import conventions
from perfmodel.frameworks.refusals import matches, refusals
from perfmodel.launch.flags import LaunchFlags
from perfmodel.launch.reading import ACCUMULATION
from perfmodel.launch.table import flag_table
from perfmodel.results.result import Result
from perfmodel.tasks.training.config import Task
from perfmodel.tasks.training.job import make_job

_FILE = "ds_config.json"
_PEFT_NAMES = {"head": "lm_head", "q_down": "q_a_proj", "q_up": "q_b_proj"}
_PEFT_NAMES |= {"kv_down": "kv_a_proj_with_mqa", "kv_up": "kv_b_proj"}


def deepspeed(result: Result) -> LaunchFlags:
    details, launch = result.details, LaunchFlags()
    job = make_job(details.model, details.system, details.task)
    task = job.task
    launch.refuse(f"a model of type {job.model.type}", not job.model.is_llm)
    _refuse(task, launch)
    if launch.refusals:
        return launch
    micro, dp = task.micro_batch or 1, result.layout["dp"]
    batch = task.global_batch or micro * dp
    launch.refuse(f"global_batch {batch}, no multiple of {micro} x {dp}", batch % (micro * dp))
    settings = {f"task.{key}": value for key, value in task} | {
        "task.global_batch": batch,
        "task.micro_batch": micro,
        "task.seq_len": job.sample.seq_len,
        ACCUMULATION: batch // (micro * dp),
    }
    if task.precision in ("fp32", "tf32"):  # the default kernel is then the unfused one
        launch.refuse(
            f"attention {task.attention} in {task.precision}", task.attention != "unfused"
        )
    launch.document = json.dumps(_config(settings), indent=2)
    flag_table("trainer").write(settings, launch)
    if task.lora_rank:
        names = [_PEFT_NAMES.get(name, f"{name}_proj") for name in task.lora_targets]
        launch.add("--use_peft")
        launch.add("--lora_target_modules", *(names or ["all-linear"]))
    launch.add("--deepspeed", _FILE, when=task.zero)
    launch.notes.append(
        f"save this as {_FILE}"
        if task.zero
        else "stage 0 is predicted as plain DDP, which needs no DeepSpeed"
    )
    launch.notes.append(f"give the trainer (in TRL's names): {shlex.join(launch.args)}")
    return launch


def _refuse(task: Task, launch: LaunchFlags) -> None:
    rules = conventions("hf", task.year, "framework", task.zero)
    for key, allowed in rules.runs.items():
        value = getattr(task, key)
        launch.refuse(f"{key} {value}", value is not None and not matches(value, allowed))
    for what, found in refusals(rules, dict(task)):
        launch.refuse(what, found)
    launch.refuse("a layout in *_parallel lists (give zero)", task.has_strategies)
    launch.refuse(
        f"precision {task.precision}", task.precision not in ("fp32", "tf32", "bf16", "fp16")
    )
    launch.refuse(f"qos {task.qos}", task.qos)


def _config(settings: Mapping[str, Any]) -> dict[str, Any]:
    table, written = flag_table("deepspeed"), LaunchFlags()
    table.write(settings, written)
    config: dict[str, Any] = {}
    for flag in (each for each in table.flags if each.name in written.args):
        *path, name = flag.name.split(".")
        section = config
        for part in path:
            section = section.setdefault(part, {})
        if name == "device":
            section |= {"device": "cpu", "pin_memory": True}
        else:
            section[name] = flag.kind == "switch" or settings[flag.key]
    return config
