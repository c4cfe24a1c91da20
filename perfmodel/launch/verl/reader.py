"""Read a command that starts verl: Hydra's overrides, over verl's defaults."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from perfmodel.launch.job_file import JobFile
from perfmodel.launch.programs import Command
from perfmodel.launch.reading import CHECKPOINT, HOST_GPUS, Reading, Unknown, agreed
from perfmodel.launch.table import Options, flag_table, spelled, take

ROLES = "actor_rollout_ref."
_OWN = ("verl.", "fsdp.", "megatron.")
_STOCK_CONFIG = re.compile(r"(one_step_off_|fully_async_)?ppo(_megatron)?_trainer(\.yaml)?")
_ONLY_A_CAP = "verl states only its cap, and the mean is in its log"
# The other models' sizes and layouts, each with the actor's setting that it is taken to equal.
_LIKE_THE_ACTOR = {
    r"(ref|rollout)\.log-prob-|critic\.ppo-|critic\.forward-": "actor.ppo-",
    r"(ref|rollout)\.log-prob-|critic\.": "actor.",
    r"ref\.|critic\.(model\.)?": "actor.",
    r"critic\.model\.": "model.",
    r"critic\.(model\.)?fsdp(-config)?\.": "actor.fsdp-config.",
}


def read_verl(file: JobFile) -> Reading | None:
    table = flag_table("verl")
    commands = [x for x in file.commands if table.arguments(x) is not None]
    return agreed(list(map(_read, commands))) if commands else None


def _overrides(words: Sequence[str]) -> tuple[Options, list[Unknown]]:
    """Return the settings by name, and the words that may hold any others."""
    options: Options = {}
    strays, flag = [], ""
    for word in words:
        name, equals, value = word.partition("=")
        if flag:
            options[flag], flag = [word], ""
        elif not equals and word.startswith("-"):
            flag = spelled(word)
        elif not equals or "$" in name:
            strays.append(word if isinstance(word, Unknown) else Unknown(word))
        else:
            name = re.sub(r"^rollout\.", "pool.", name.lstrip("+")).removeprefix(ROLES)
            value = word.part(value) if isinstance(word, Unknown) else value.strip("'\"")
            options.pop(spelled(name), None)
            if value.lower() not in ("null", "none"):
                options[spelled(name)] = [value]
    return options, strays


def _read(command: Command) -> Reading:
    table, reading = flag_table("verl"), Reading("verl")
    options, strays = _overrides(table.arguments(command) or ())
    config = str((take(options, "config-name") or ["ppo_trainer"])[0])
    if not _STOCK_CONFIG.fullmatch(config):
        strays.append(Unknown.because(config, "is a config that import does not read"))
    _drop_likes(options)
    table.read(options, reading)
    reading.doubt(strays)
    reading.stated |= {"task.type": "rl", "task.framework": "verl"}
    reading.missing |= dict.fromkeys(("task.input_len", "task.output_len"), _ONLY_A_CAP)
    _samples(reading)
    _placement(reading, command.program)
    megatron = "megatron" in config or reading.get("verl.strategy") == "megatron"
    (_megatron if megatron else _fsdp)(reading)
    _micro_batches(reading, "megatron.cp" if megatron else "fsdp.cp")
    if (strategy := reading.get("verl.strategy", "fsdp")) not in (
        "fsdp",
        "fsdp2",
        "dp",
        "megatron",
    ):
        reading.ignored.append(f"actor.strategy {strategy}, which is taken as FSDP")
    reading.ignored += table.unread(options)
    for keys in reading.stated, reading.defaults, reading.missing:
        for key in [key for key in keys if key.startswith(_OWN)]:
            del keys[key]
    return reading


def _drop_likes(options: Options) -> None:
    """Remove the reference's and the critic's settings that repeat the actor's."""
    for name in list(options):
        for start, actors in _LIKE_THE_ACTOR.items():
            twin = re.sub(f"^(?:{start})", actors, name)
            if twin != name and name != "critic.model.path" and options.get(twin) == options[name]:
                del options[name]
                break


def _derive(reading: Reading, key: str, value: Callable[..., Any], *sources: str) -> None:
    """Set one of our keys from some of verl's, or say which of them is not known."""
    if why := next((reading.missing[x] for x in sources if x in reading.missing), None):
        reading.missing[key] = why
    else:
        reading.set(key, value(*map(reading.get, sources)))


def _samples(reading: Reading) -> None:
    """verl counts its batches in prompts."""
    group = "task.samples_per_prompt"
    _derive(reading, "task.samples_per_step", int.__mul__, "verl.prompts", group)
    _derive(reading, "task.train.global_batch", int.__mul__, "verl.update_prompts", group)
    _derive(reading, "task.reference", bool.__or__, "verl.kl_loss", "verl.kl_reward")
    _derive(reading, "task.rollout.compiled", lambda eager: not eager, "verl.eager")
    _derive(reading, "task.train.lora_rank", lambda rank: rank or None, "verl.lora_rank")
    if reading.get("task.train.lora_rank") and (names := reading.get("verl.lora_targets")):
        reading.set("task.train.lora_targets", re.findall(r"[\w.-]+", names))

    def critic(estimator: str, enabled: bool | None, model: str | None) -> bool | str:
        trains = estimator == "gae" if enabled is None else enabled
        return trains and (model if model and model != reading.get(CHECKPOINT) else True)

    _derive(reading, "task.critic", critic, "verl.estimator", "verl.critic", "verl.critic_model")
    sources = "verl.rollout_dp", "task.rollout.ep"  # without ep, its ranks are whole replicas
    _derive(reading, "task.rollout.dp", lambda dp, ep: dp if ep > 1 else None, *sources)


def _placement(reading: Reading, program: str) -> None:
    sizes, own = ("verl.nodes", "verl.node_gpus"), ("verl.pool_nodes", "verl.pool_node_gpus")
    apart = "one_step_off" in program or "fully_async" in program
    _derive(reading, "task.logprob", lambda x: not (apart if x is None else x), "verl.bypass")
    if not apart:
        _derive(reading, "system.num_devices", int.__mul__, *sizes)
        _derive(reading, HOST_GPUS, int, sizes[1])
        return
    _derive(reading, "system.num_devices", lambda a, b, c, d: a * b + c * d, *sizes, *own)
    _derive(reading, "task.rollout.num_devices", int.__mul__, *own)
    if "one_step_off" in program:
        reading.set("task.max_staleness", 1)
    else:
        reading.missing["task.max_staleness"] = "a fully asynchronous run does not count in steps"


def _parks(reading: Reading, trainer: str) -> None:
    sources = f"{trainer}.parks_weights", f"{trainer}.parks_optimizer"
    if reading.get("task.rollout.num_devices") is None:
        _derive(reading, "task.offload_between_phases", bool.__and__, *sources)
    if len({*map(reading.get, sources)}) > 1:
        reading.ignored.append("param_offload and optimizer_offload differ: both are taken as off")


def _fsdp(reading: Reading) -> None:
    reading.stated["task.train.framework"] = "fsdp"
    _derive(reading, "task.train.cp", int, "fsdp.cp")
    _derive(
        reading, "task.train.recompute", lambda on: "full" if on else "none", "fsdp.checkpoints"
    )
    _derive(reading, "task.train.shard_degree", lambda n: n if n > 0 else None, "fsdp.shard_degree")
    _derive(reading, "task.train.offload_activations", bool, "fsdp.offloads_activations")
    _parks(reading, "fsdp")


def _megatron(reading: Reading) -> None:
    reading.stated["task.train.framework"] = "megatron"
    for key in ("tp", "pp", "vpp", "cp", "ep", "etp", "sequence_parallel", "recompute"):
        _derive(reading, f"task.train.{key}", lambda value: value, f"megatron.{key}")
    _derive(reading, "task.train.zero", int, "megatron.shards_optimizer")
    if reading.get("megatron.recompute_method") == "block":
        reading.set("task.train.recompute_layers", reading.get("megatron.recompute_layers"))
    _parks(reading, "megatron")


def _micro_batches(reading: Reading, cp: str) -> None:
    """Its budget of tokens is for one of the GPUs that share a sequence."""
    if not reading.rests_on("task.train.max_num_tokens", "verl.dynamic"):
        return
    if reading.get("verl.dynamic"):
        _derive(reading, "task.train.max_num_tokens", int.__mul__, "verl.gpu_tokens", cp)
    else:
        _derive(reading, "task.train.micro_batch", lambda size: size, "verl.micro_batch")
    sources = "verl.unpads", "verl.prompt_cap", "task.max_output_len"
    _derive(reading, "task.train.seq_len", lambda x, a, b: None if x else a + b, *sources)
