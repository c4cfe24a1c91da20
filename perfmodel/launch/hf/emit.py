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
from perfmodel.tasks.training.job import Job, make_job
from perfmodel.tasks.training.launch_settings import launch_settings

_FILE = "ds_config.json"
_PEFT_NAMES = {"q_down": "q_a_proj", "q_up": "q_b_proj"}
_PEFT_NAMES |= {"kv_down": "kv_a_proj_with_mqa", "kv_up": "kv_b_proj"}
_DTYPES = {"fp32": "float32", "tf32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_BEST_ATTENTION = {"hopper": "flash_attention_3", "blackwell": "flash_attention_4"}


def deepspeed(result: Result) -> LaunchFlags:
    details, launch = result.details, LaunchFlags()
    job = make_job(details.model, details.system, details.task)
    is_described = job.model.is_llm and not job.model.capture
    launch.refuse(f"a model of type {job.model.type}", not is_described)
    if launch.refusals:
        return launch
    keys = launch_settings(job)
    keys["precision"] = _precision(job, keys["gpu_lacks_bf16"], launch)
    _refuse(job, keys | {"optimizer": details.given.optimizer}, launch)
    if launch.refusals:
        return launch
    settings = {f"task.{key}": value for key, value in keys.items()}
    settings |= _batch(job, result.layout["dp"], launch)
    launch.document = json.dumps(_config(settings), indent=2)
    _write_arguments(job, settings, launch)
    if job.task.cp > 1:
        _write_ulysses(int(job.task.cp), result.layout["dp"], launch)
    _write_notes(job, launch)
    return launch


def _precision(job: Job, gpu_lacks_bf16: bool, launch: LaunchFlags) -> str:
    """Return the precision that was priced, by the name under which this GPU runs it."""
    precision, gpu = job.task.precision, job.system.gpu
    if precision == "bf16" and gpu_lacks_bf16:
        launch.notes.append(f"{gpu.name} has no bf16, so the flags ask for fp16, at the same rate")
        return "fp16"
    return "fp32" if precision == "tf32" and gpu.tf32_tflops is None else precision


def _refuse(job: Job, keys: Mapping[str, Any], launch: LaunchFlags) -> None:
    task = job.task
    rules = conventions("hf", task.year, "framework", task.zero)
    for key, allowed in rules.runs.items():
        value = getattr(task, key)
        launch.refuse(f"{key} {value}", value is not None and not matches(value, allowed))
    for what, applies in refusals(rules, keys):
        launch.refuse(what, applies)
    launch.refuse("a layout in *_parallel lists (give zero)", task.has_strategies)
    launch.refuse(f"precision {task.precision}", task.precision not in _DTYPES)
    is_wide = _DTYPES.get(task.precision) == "float32"
    launch.refuse(
        f"attention {task.attention} in {task.precision}", is_wide and task.attention != "unfused"
    )
    launch.refuse("attention flash1", task.attention == "flash1")
    launch.refuse("an adapter on the head", "head" in task.lora_targets)
    launch.refuse(f"qos {task.qos}", task.qos)
    launch.refuse("max_num_tokens (give micro_batch)", task.max_num_tokens)
    joins = task.sample_packing or task.padding == "none"
    launch.refuse(
        f"{task.objective} on packed or unpadded samples", joins and task.objective != "sft"
    )
    launch.refuse("a reference other than the model", not isinstance(task.reference, bool))


def _batch(job: Job, dp: int, launch: LaunchFlags) -> dict[str, Any]:
    micro = job.task.micro_batch or 1
    batch = job.task.global_batch or micro * dp
    launch.refuse(f"global_batch {batch}, no multiple of {micro} x {dp}", batch % (micro * dp))
    return {
        # The Trainer would check it against all the GPUs, which under cp hold fewer samples.
        "task.global_batch": batch if job.task.cp == 1 else None,
        "task.micro_batch": micro,
        "task.seq_len": job.sample.seq_len,
        ACCUMULATION: batch // (micro * dp),
    }


def _loaded_dtype(job: Job, precision: str) -> str:
    """Return the type to load the weights in. Without DeepSpeed, they are their own master copy."""
    task = job.task
    if task.lora_rank:
        is_wide = job.conventions.update.fp32_frozen and not task.quantize
    else:
        is_wide = task.master_weights
    return "float32" if is_wide and not task.zero else _DTYPES[precision]


def _attention(job: Job, gpu_lacks_bf16: bool) -> str:
    if job.task.attention == "unfused":
        return "eager"
    if gpu_lacks_bf16:  # FlashAttention 2 begins with Ampere too
        return "sdpa"
    best = _BEST_ATTENTION.get(job.system.gpu.architecture)
    return best if best and job.task.attention == "flash3" else "flash_attention_2"


def _write_arguments(job: Job, settings: Mapping[str, Any], launch: LaunchFlags) -> None:
    task, precision = job.task, settings["task.precision"]
    dtype = _loaded_dtype(job, precision)
    derived = {"own.dtype": dtype, "own.deepspeed": _FILE if task.zero else None}
    by_hand = dict.fromkeys(("task.attention", "task.precision"))
    flag_table("trainer").write({**settings, **derived, **by_hand}, launch)
    # TRL's parser wants a value after each of these. Its default is bf16, and compiling means tf32.
    launch.add(f"--{precision}", True, when=precision != "fp32")
    launch.add("--bf16", False, when=precision in ("fp32", "tf32"))
    launch.add("--tf32", False, when=precision == "fp32" and task.compiled)
    launch.add("--attn_implementation", _attention(job, settings["task.gpu_lacks_bf16"]))
    _write_samples(job, launch)
    if task.lora_rank:
        names = [_PEFT_NAMES.get(name, f"{name}_proj") for name in task.lora_targets]
        launch.add("--use_peft")
        launch.add("--lora_target_modules", *(names or ["all-linear"]))
        launch.add("--lora_dropout", 0)
    if task.quantize == "nf4":
        launch.add("--use_bnb_nested_quant")
        launch.add("--bnb_4bit_quant_storage", dtype, when=task.zero == 3)  # so that it is sharded


def _write_samples(job: Job, launch: LaunchFlags) -> None:
    task = job.task
    launch.add("--train_sampling_strategy", "group_by_length", when=task.balance_lengths)
    launch.add("--pad_to_multiple_of", job.sample.seq_len, when=task.padding == "max_length")
    if task.objective == "dpo":
        launch.add("--precompute_ref_log_probs", when=not task.reference)
        launch.notes.append("these are for `trl dpo`")
    elif task.objective == "distillation":
        launch.add("--teacher_model_name_or_path", "TEACHER")
        launch.add("--lmbda", 0)
        launch.notes.append("these are for TRL's GKDTrainer; replace TEACHER by the teacher's path")


def _write_ulysses(cp: int, dp: int, launch: LaunchFlags) -> None:
    """Ask for DeepSpeed's sequence parallelism, which the Trainer takes from the environment."""
    launch.add("--pad_to_multiple_of", cp, when="--pad_to_multiple_of" not in launch.args)
    launch.env |= {
        "ACCELERATE_USE_PARALLELISM_CONFIG": "true",
        "PARALLELISM_CONFIG_SP_SIZE": str(cp),
        "PARALLELISM_CONFIG_DP_SHARD_SIZE": str(dp),
    }


def _write_notes(job: Job, launch: LaunchFlags) -> None:
    task = job.task
    launch.notes.append(
        f"save this as {_FILE}"
        if task.zero
        else "stage 0 is predicted as plain DDP, which needs no DeepSpeed"
    )
    launch.notes.append(f"give the trainer (in TRL's names): {shlex.join(launch.args)}")
    if not task.fused_loss:
        launch.notes.append(
            "the prediction keeps the logits whole, as the Trainer does; "
            "for `trl sft`, which never does, set task.fused_loss to true"
        )


def _config(settings: Mapping[str, Any]) -> dict[str, Any]:
    precision, is_narrow = settings["task.precision"], settings["task.grad_dtype"] != "fp32"
    # Both 16-bit types cost the same, and DeepSpeed's gradients are in the model's.
    gradients = precision if is_narrow and precision in ("bf16", "fp16") else "fp32"
    is_pure = precision == "bf16" and settings["task.zero"] and not settings["task.master_weights"]
    settings = {**settings, "task.grad_dtype": gradients, "task.master_weights": not is_pure}
    table, written = flag_table("deepspeed"), LaunchFlags()
    table.write(settings, written)
    config: dict[str, Any] = {}
    for flag in (flag for flag in table.flags if flag.name in written.args):
        *path, name = flag.name.split(".")
        section = config
        for part in path:
            section = section.setdefault(part, {})
        if name == "device":
            section |= {"device": "cpu", "pin_memory": True}
        else:
            section[name] = flag.kind == "switch" or settings[flag.key]
    if is_pure:
        config["bf16"]["bf16_master_weights_and_grads"] = True
    return config
