"""FSDP and the device mesh, as accelerate, Axolotl and the Trainer set them up."""

from collections.abc import Sequence
from math import prod

from perfmodel.launch.hf.settings import is_on, name_unread, section, text
from perfmodel.launch.reading import Reading, Unknown
from perfmodel.launch.table import Options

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


def read_fsdp(options: Options, reading: Reading, words: Sequence[str] = ()) -> None:
    """Take the settings under `fsdp_config`. `words` are those of the older `fsdp` setting."""
    config = {k.removeprefix("fsdp-"): x for k, x in section(options, "fsdp_config").items()}
    version = text(options, "fsdp_version"), text(config, "version")
    listed = next((word for word in words if word in _STAGES), "")
    chosen = text(config, "sharding_strategy") or listed
    reshards = text(config, "reshard_after_forward")
    strategy = (reshards or chosen) if "2" in version else (chosen or reshards)
    strategy = _STRATEGIES.get(strategy, strategy)
    reading.set("task.framework", "fsdp")  # `hf` shards as DeepSpeed does
    reading.set("task.zero", _STAGES.get(strategy or "full_shard", Unknown(strategy)))
    reading.stated.setdefault("task.master_weights", True)  # accelerate widens the shards
    if strategy.startswith("hybrid") and not reading.get("mesh.shard"):
        node = reading.get("system.gpus_per_node") or reading.get("system.num_devices")
        reading.set("task.shard_degree", node or Unknown("the GPUs of one node"))
    offloads = is_on(config, "offload_params", "cpu_offload") or "offload" in words
    reading.set("task.offload_params", offloads)
    reading.set("task.offload_optimizer", offloads)  # the update runs where the weights are
    if is_on(config, "activation_checkpointing"):
        reading.set("task.recompute", "full")
    if is_on(config, "activation_checkpointing_offload"):
        reading.set("task.offload_activations", True)
    name_unread(config, reading, "fsdp")


def read_mesh(reading: Reading) -> None:
    """Read the device mesh. Its sizes multiply to the GPUs, and cp shards weights too."""
    if reading.stated.get("mesh.shard", 1) < 1:  # whatever GPUs are left
        del reading.stated["mesh.shard"]
    sizes = ("mesh.shard", "mesh.replicate", "task.tp", "task.cp", "task.ep")
    if not any(key in reading.stated or key in reading.missing for key in sizes[:2]):
        return
    shard, replicate, tp, cp, ep = (reading.get(key, 1) or 1 for key in sizes)
    whole = "mesh.replicate" not in reading.stated or "mesh.shard" in reading.stated
    if (
        whole
        and "system.num_devices" not in reading.stated
        and reading.rests_on("system.num_devices", *sizes)
    ):
        reading.set("system.num_devices", prod((shard, replicate, tp, cp, ep)))
    is_hybrid = replicate > 1 or "mesh.replicate" in reading.missing
    is_fsdp = reading.get("task.framework") == "fsdp" and reading.get("task.zero")
    if is_fsdp and is_hybrid and reading.rests_on("task.shard_degree", *sizes):
        gpus = reading.get("system.num_devices")
        reading.set(
            "task.shard_degree",
            gpus // (replicate * tp) if gpus else Unknown("the GPUs of one replica"),
        )
