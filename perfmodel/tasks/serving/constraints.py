"""Which serving layouts are legal."""

import math
from collections.abc import Iterator

from perfmodel.arrays import Mask, divides
from perfmodel.errors import ConfigError, either, suggest
from perfmodel.lowering.constraints import Rule, images_rule, no_experts_rule, shard_rule, shown
from perfmodel.models.parts import Linear
from perfmodel.parallel import dist_config
from perfmodel.parallel.dist_config import DistConfig
from perfmodel.parallel.stages import total_layers
from perfmodel.tasks.serving.config import ServingTask
from perfmodel.tasks.serving.deployment import Deployment
from perfmodel.tasks.training.finetune import matrix_names


def rules(deployment: Deployment) -> Iterator[Rule]:
    """In order: each may take those before it to hold."""
    yield from layout_rules(deployment)
    gpus, devices = deployment.replica_gpus, deployment.system.num_devices
    pool = "this pool" if deployment.task.prefill_gpus else "the system"
    yield Rule(
        "a replica must not need more GPUs than num_devices",
        gpus <= devices,
        lambda: (
            f"world_size {shown(deployment.degrees.world_size)} x pp {deployment.task.pp} is "
            f"{shown(gpus)}, and {pool} has {devices}; lower tp, ep or pp, or add GPUs"
        ),
    )


def layout_rules(deployment: Deployment) -> Iterator[Rule]:
    """Those that hold on a cluster of any size."""
    _ = deployment.head  # a model without one is refused
    task, model, degrees = deployment.task, deployment.model, deployment.degrees
    yield images_rule("input_len", model, deployment.sample)
    if not model.generates and task.mode != "prefill":
        raise ConfigError(
            f"{model.name or 'the model'} is an encoder or a classifier, and generates no tokens; "
            "set mode to prefill, or for a forward pass give type inference with global_batch"
        )
    if task.max_model_len is not None:
        yield Rule(
            "max_model_len must hold a request",
            task.max_model_len >= deployment.full_len,
            lambda: f"it is {task.max_model_len}, and a request has {deployment.full_len} tokens",
        )
    for name in sorted(set(task.lora_targets) - (known := matrix_names(model.deployed))):
        raise ConfigError(f"lora_targets: the model has no matrix '{name}'; {suggest(name, known)}")
    yield Rule(
        "prefix_hit_rate and history_hit_rate must not exceed 1 together",
        task.prefix_hit_rate + task.history_hit_rate <= 1 + 1e-9,
        lambda: f"they are {task.prefix_hit_rate} and {task.history_hit_rate}, of the same prompt",
    )
    if deployment.bidirectional:
        yield Rule(
            "prefix_hit_rate needs causal attention",
            task.prefix_hit_rate + task.history_hit_rate == 0,
            lambda: "an encoder's tokens see the whole prompt, so none can be reused; set it to 0",
        )
    legal: Mask = task.dp_rank < task.dp
    for rule in dist_config.rules(task.dp, degrees):
        legal = legal & divides(rule.divisor, rule.value)
    yield Rule("the degrees must make a DistConfig", legal, lambda: _refusal(task))
    yield Rule(
        "dp x attn_tp must be the world size",
        task.dp * degrees.attn_tp == degrees.world_size,
        lambda: (
            f"{task.dp} x {task.attn_tp} is not {shown(degrees.world_size)}, so some ranks would "
            "have no batch; leave attn_tp out"
        ),
    )
    yield shard_rule("tp", degrees.attn_tp, model, "attention", deployment.engine)
    yield shard_rule("tp", degrees.mlp_tp, model, "mlp", deployment.engine)
    if model.has_experts:
        slots = model.experts + task.redundant_experts * task.enable_eplb
        yield Rule(
            "ep must not exceed the experts",
            task.ep <= slots,
            lambda: f"ep is {task.ep} and there are {slots}; lower it, or set enable_eplb",
        )
        yield shard_rule("tp", deployment.plan.etp.size, model, "experts", deployment.engine)
    else:
        yield no_experts_rule(task.ep)
    yield from _scale_block_rules(deployment)
    layers = total_layers(model.deployed)
    yield Rule(
        "pp must not exceed the layers",
        task.pp <= layers,
        lambda: f"pp is {task.pp}; use {layers} or less",
    )


def _scale_block_rules(deployment: Deployment) -> Iterator[Rule]:
    """Yield, for each kind of layer, that its shards hold whole blocks of an fp8 checkpoint."""
    checkpoint, degrees = deployment.checkpoint, deployment.degrees
    if not (checkpoint and checkpoint.scale_block):
        return
    outputs, inputs = checkpoint.scale_block
    ranks = {
        "attention": degrees.attn_tp,
        "mlp": degrees.mlp_tp,
        "experts": deployment.plan.etp.size,
    }

    def rule(kind: str) -> Rule:
        # A layer's last matrix takes what its first ones give, so its inputs are what is cut.
        parts = (
            x for layer in deployment.model.main_layers if layer.kind == kind for x in layer.core
        )
        widths = [
            x.inputs for x in parts if isinstance(x, Linear) and x.split == "row" and not x.spared
        ]
        block = math.lcm(outputs, inputs)
        holds: Mask = True
        for width in widths:
            holds = holds & ((ranks[kind] == 1) | divides(ranks[kind] * block, width))
        way_out = "lower tp, or use ep" if kind == "experts" else "lower tp, or use attention dp"
        return Rule(
            f"tp must not cut the checkpoint's fp8 blocks in {kind} layers",
            holds,
            lambda: (
                f"a width of {either(sorted(set(widths)))} over {shown(ranks[kind])} ranks is no "
                f"multiple of {block}, and {deployment.engine.name} will not load it; {way_out}"
            ),
        )

    kinds = deployment.engine.serving.whole_scale_blocks
    yield from (rule(kind) for kind in kinds if deployment.formats[kind].stored == "fp8")


def as_dist_config(task: ServingTask) -> DistConfig:
    """For a batch of one."""
    keys = ("dp", "ep", "dp_rank", "tp", "attn_tp", "mlp_tp", "moe_tp")
    switches = ("enable_microbatch", "enable_eplb")
    return DistConfig(**{key: getattr(task, key) for key in (*keys, *switches)})


def _refusal(task: ServingTask) -> str:
    try:
        as_dist_config(task)
    except ConfigError as error:
        replicas = "; for whole replicas leave dp at 1, and spare GPUs run them"
        return f"{error}{replicas if task.dp > max(task.tp, task.ep) else ''}"
    return ""
