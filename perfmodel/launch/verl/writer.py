"""Write an RL result's layouts as verl's overrides."""

import math
from typing import Any, cast

from perfmodel.arrays import integer, scalar
from perfmodel.launch.flags import LaunchFlags
from perfmodel.launch.table import flag_table
from perfmodel.launch.verl.reader import ROLES
from perfmodel.results.result import Result
from perfmodel.tasks.rl.metrics import Reinforcement

_ROLE_NAMES = ("actor.", "rollout.", "ref.", "model.")
# The keys of each section that the overrides carry, or refuse.
_CARRIED = {
    "rollout": {
        *("engine", "tp", "dp", "ep", "pp", "memory_fraction", "compiled", "max_num_tokens"),
        *("max_num_seqs", "max_model_len", "chunked_prefill", "weights", "num_devices", "gpu"),
        *("price_per_gpu_hour", "prefix_hit_rate"),
    },
    "train": {
        *("framework", "global_batch", "micro_batch", "max_num_tokens", "seq_len", "tp", "pp"),
        *("vpp", "cp", "ep", "etp", "dp", "zero", "shard_degree", "sequence_parallel", "recompute"),
        *("recompute_layers", "lora_rank", "lora_targets", "fused_loss", "offload_activations"),
    },
}


def verl(result: Result) -> LaunchFlags:
    step, pairs = cast(Reinforcement, result.details), LaunchFlags()
    task, trainer = step.given, step.trainer.update.conventions.name
    settings = _batches(step, pairs) | _placement(step, pairs) | _engine(step, pairs)
    settings |= _megatron(step, pairs) if trainer == "megatron" else _fsdp(step, pairs)
    pairs.refuse(f"train.framework {trainer}", trainer not in ("fsdp", "megatron"))
    pairs.refuse("a reference that is another model", not isinstance(task.reference, bool))
    flag_table("verl").write(settings, pairs)
    own = dict(zip(pairs.args[::2], pairs.args[1::2], strict=True))
    own |= _repeated(own, step, trainer)
    launch = LaunchFlags([f"{_full(name)}={value}" for name, value in own.items()], pairs.notes)
    launch.refusals = pairs.refusals
    if trainer == "megatron":
        apart = "--config-name=one_step_off_ppo_megatron_trainer"
        launch.args.insert(0, "model_engine=megatron" if task.colocated else apart)
    program = "verl.trainer" if task.colocated else "verl.experimental.one_step_off_policy"
    paths = "model.path and critic.model.path" if task.critic else "model.path"
    launch.notes.append(
        f"give them to python -m {program}.main_ppo, with the data and {ROLES}{paths}"
    )
    lost = [
        f"{x}.{key}"
        for x, known in _CARRIED.items()
        for key in getattr(task, x)
        if key not in known
    ]
    if lost:
        launch.notes.append(f"the prediction rests on {', '.join(lost)}, which no override carries")
    return launch


def _full(name: str) -> str:
    return ROLES + name if name.startswith(_ROLE_NAMES) else name.replace("pool.", "rollout.")


def _repeated(own: dict[str, str], step: Reinforcement, trainer: str) -> dict[str, str]:
    """Return what verl wants said again for the scoring passes, the critic and its own checks."""
    more: dict[str, str] = {}
    if size := own.get("actor.ppo_micro_batch_size_per_gpu"):
        more |= {f"{x}.log_prob_micro_batch_size_per_gpu": size for x in ("rollout", "ref")}
    if step.given.reference and trainer == "megatron":
        more["ref.megatron.param_offload"] = "True"
    if step.given.critic:
        actors = {name.removeprefix("actor."): x for name, x in own.items() if "actor." in name}
        actors.pop("use_kl_loss")
        more |= {f"critic.{name.replace('fsdp_config', 'fsdp')}": x for name, x in actors.items()}
    if not step.given.colocated:
        more["actor_rollout_ref.hybrid_engine"] = "False"
    return more


def _batches(step: Reinforcement, launch: LaunchFlags) -> dict[str, Any]:
    task, train = step.given, step.trainer.update.task
    group, cap = task.samples_per_prompt, task.max_output_len or step.job.responses.longest()
    batch = integer(step.trainer.update.job.global_batch)
    launch.refuse("an update that splits a prompt's samples", batch % group)
    launch.refuse(f"train.padding {train.padding}", train.padding == "longest")
    pads, budget = train.padding == "max_length", train.max_num_tokens
    if not pads:
        launch.notes.append("data.max_prompt_length is the mean prompt's; raise it to the longest")
    return {
        "verl.estimator": "gae" if task.critic else "grpo",
        "verl.kl_loss": bool(task.reference),
        "verl.bypass": None if task.logprob and task.colocated else not task.logprob,
        "verl.prompts": task.samples_per_step // group,
        "verl.update_prompts": batch // group,
        "verl.prompt_cap": integer(step.trainer.update.job.sample.seq_len) - cap
        if pads
        else task.input_len,
        "verl.unpads": not pads,
        "verl.dynamic": budget is not None,
        "verl.gpu_tokens": budget and math.ceil(budget / train.cp),
        "verl.micro_batch": train.micro_batch,
        "verl.lora_rank": train.lora_rank,
        "verl.lora_targets": _peft(train.lora_targets),
        "task.max_output_len": cap,
        "task.train.fused_loss": train.fused_loss,
        **{f"task.{x}": getattr(task, x) for x in ("samples_per_prompt", "ppo_epochs", "steps")},
    }


def _peft(names: tuple[str, ...]) -> str | None:
    return f"[{','.join(f'{name}_proj' for name in names)}]" if names else None


def _placement(step: Reinforcement, launch: LaunchFlags) -> dict[str, Any]:
    task, settings = step.given, dict[str, Any]()
    apart = not task.colocated
    launch.refuse(
        f"max_staleness {task.max_staleness} on separate pools", apart and task.max_staleness != 1
    )
    for prefix, pool in zip(("verl.", "verl.pool_"), step.device_pools[::-1], strict=False):
        count, most = integer(pool.system.num_devices), integer(pool.system.ranks_per_host)
        each = next(n for n in range(min(most, count), 0, -1) if count % n == 0)
        settings |= {f"{prefix}nodes": count // each, f"{prefix}node_gpus": each}
    if "gpu" in task.rollout:
        launch.notes.append("Ray must place the rollout's nodes on the other kind of GPU")
    return settings


def _engine(step: Reinforcement, launch: LaunchFlags) -> dict[str, Any]:
    replica = step.rollout.replica
    deployment, given = replica.deployment, replica.given
    for rule in step.launch_rules():
        launch.refuse(rule.reason, not rule.holds)
    launch.refuse("attention dp without ep", given.dp > 1 and given.ep == 1)
    launch.refuse("a rollout whose tp x dp is not its ep", given.ep not in (1, given.tp * given.dp))
    keys = {key: getattr(given, key) for key in ("tp", "ep", "pp", "chunked_prefill")}
    keys |= {
        "engine": deployment.engine.name,
        "memory_fraction": min(round(scalar(replica.state.cache.memory_fraction), 3), 1),
        "max_num_tokens": integer(deployment.token_budget),
        "max_num_seqs": integer(deployment.profiled_seqs),
        "max_model_len": step.given.rollout.get("max_model_len"),
        "weights": None if given.weights == "bf16" else given.weights,
    }
    own = {"verl.rollout_dp": given.dp, "verl.eager": not given.compiled}
    return own | {f"task.rollout.{key}": value for key, value in keys.items()}


def _fsdp(step: Reinforcement, launch: LaunchFlags) -> dict[str, Any]:
    task = step.trainer.update.task
    launch.refuse("tp, pp or ep under FSDP", max(task.tp, task.pp, task.ep) > 1)
    launch.refuse(f"FSDP at zero {task.zero}", task.zero != 3)
    whole = task.recompute in ("none", "full") and task.recompute_layers is None
    launch.refuse("recomputing part of a model under FSDP", not whole)
    return {
        "fsdp.checkpoints": task.recompute == "full",
        "fsdp.offloads_activations": task.offload_activations,
        "fsdp.cp": task.cp,
        "fsdp.shard_degree": task.shard_degree,
        **dict.fromkeys(("fsdp.parks_weights", "fsdp.parks_optimizer"), step.job.offloads),
    }


def _megatron(step: Reinforcement, launch: LaunchFlags) -> dict[str, Any]:
    task = step.trainer.update.task
    launch.refuse(f"Megatron at zero {task.zero}", task.zero > 1)
    launch.refuse(
        "LoRA or offload_activations under Megatron", task.lora_rank or task.offload_activations
    )
    keys = {
        x: getattr(task, x) for x in ("tp", "pp", "vpp", "cp", "ep", "etp", "sequence_parallel")
    }
    keys |= dict.fromkeys(("parks_weights", "parks_optimizer"), step.job.offloads)
    keys["shards_optimizer"] = task.zero == 1
    if task.recompute != "none":
        keys["recompute"] = task.recompute
    if task.recompute == "full":
        keys["recompute_method"] = "uniform" if task.recompute_layers is None else "block"
        keys["recompute_layers"] = task.recompute_layers or 1
    return {f"megatron.{key}": value for key, value in keys.items()}
