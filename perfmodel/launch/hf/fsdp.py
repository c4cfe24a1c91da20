"""FSDP and the device mesh, as accelerate, Axolotl and the Trainer set them up."""

from math import prod

from perfmodel.launch.hf.settings import is_on, text
from perfmodel.launch.reading import Reading, Unknown
from perfmodel.launch.table import Options, take

# In the order of the numbers that older files give them, from 1.
_STAGES = {
    "full_shard": 3,
    "shard_grad_op": 2,
    "no_shard": 0,
    "hybrid_shard": 3,
    "hybrid_shard_zero2": 2,
}
_STRATEGIES = {str(n): name for n, name in enumerate(_STAGES, 1)}
_STRATEGIES |= {"true": "full_shard", "false": "shard_grad_op"}  # reshard_after_forward


def read_fsdp(options: Options, reading: Reading) -> None:
    own = {
        name.removeprefix("fsdp-config.").removeprefix("fsdp-"): options.pop(name)
        for name in list(options)
        if name.startswith(("fsdp-config.", "fsdp-version"))
    }
    words = text(options, "fsdp").split()
    listed = next((word for word in words if word in _STAGES), "")
    named, reshards = text(own, "sharding_strategy") or listed, text(own, "reshard_after_forward")
    strategy = (reshards or named) if text(own, "version") == "2" else (named or reshards)
    strategy = _STRATEGIES.get(strategy, strategy)
    reading.set("task.framework", "fsdp")  # `hf` shards as DeepSpeed does
    reading.set("task.zero", _STAGES.get(strategy or "full_shard", Unknown(strategy)))
    if strategy.startswith("hybrid") and not reading.get("mesh.shard"):
        node = reading.get("system.gpus_per_node") or reading.get("system.num_devices")
        reading.set("task.shard_degree", node or Unknown("the GPUs of one node"))
    offloads = is_on(own, "offload_params") or is_on(own, "cpu_offload") or "offload" in words
    reading.set("task.offload_params", offloads)
    reading.set("task.offload_optimizer", offloads)  # the update runs where the weights are
    if is_on(own, "activation_checkpointing"):
        reading.set("task.recompute", "full")
    for name, usual in (
        ("auto_wrap_policy", "transformer_based_wrap"),
        ("backward_prefetch", "backward_pre"),
    ):
        if (value := text(own, name)) not in ("", usual):
            reading.ignored.append(f"fsdp_{name} {value}")
    if path := take(options, "fsdp_config"):
        reading.ignored.append(f"fsdp_config {path[0]}")


def read_mesh(reading: Reading) -> None:
    """The sizes multiply to the GPUs, and weights are sharded over cp as well."""
    if reading.stated.get("mesh.shard", 1) < 1:  # whatever GPUs are left
        del reading.stated["mesh.shard"]
    sizes = ("mesh.shard", "mesh.replicate", "task.tp", "task.cp")
    if not any(key in reading.stated or key in reading.missing for key in sizes[:2]):
        return
    shard, replicate, tp, cp = (reading.get(key, 1) or 1 for key in sizes)
    whole = "mesh.replicate" not in reading.stated or "mesh.shard" in reading.stated
    if (
        whole
        and "system.num_devices" not in reading.stated
        and reading.rests_on("system.num_devices", *sizes)
    ):
        reading.set("system.num_devices", prod((shard, replicate, tp, cp)))
    hybrid = reading.get("task.zero") and (replicate > 1 or "mesh.replicate" in reading.missing)
    if hybrid and reading.rests_on("task.shard_degree", *sizes):
        gpus = reading.get("system.num_devices")
        reading.set(
            "task.shard_degree",
            gpus // (replicate * tp) if gpus else Unknown("the GPUs of one replica"),
        )
