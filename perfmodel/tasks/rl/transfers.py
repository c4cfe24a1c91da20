"""What moves between phases: new weights to the engine, and state to the host and back."""

from dataclasses import dataclass

from perfmodel.arrays import Num, clip, maximum, minimum, total, where
from perfmodel.constants import Constants
from perfmodel.lazy import cached_property
from perfmodel.lowering.parts.adapters import adapter_targets
from perfmodel.models.parts import Linear
from perfmodel.operations import Axis, Collective, Group
from perfmodel.tasks.rl.job import RLJob
from perfmodel.tasks.rl.trainer import Trainer

_WEIGHT_BYTES = 2  # as they are sent; an engine that quantises does so itself


def host_copy_s(job: RLJob, size_bytes: Num, constants: Constants) -> Num:
    """Return the time to move so much of each GPU's state one way, while all the others do too."""
    byte_s = constants("rl.host_byte_s", job.task.framework)
    return size_bytes * (1 / job.system.host_bytes_per_s + byte_s)


@dataclass(frozen=True, eq=False)
class WeightSync:
    """Bringing the trainer's new weights, or its adapters, to every engine."""

    trainer: Trainer

    @cached_property
    def sent(self) -> tuple[Num, Num]:
        """The bytes and the tensors. Each expert's matrices are tensors of their own."""
        model, task = self.trainer.job.model, self.trainer.task
        matrices = [
            (part, block.repeat * (layer.experts if layer.experts and part in layer.core else 1))
            for block in model.deployed
            for layer in block.layers
            for part in layer.parts
            if isinstance(part, Linear)
        ]
        if task.lora_rank is None:
            tensors = total(copies * max(len(part.fuses), 1) for part, copies in matrices)
            return model.params * _WEIGHT_BYTES, tensors
        adapted = [
            (copies, part.inputs + outputs)
            for part, copies in matrices
            for _, outputs in adapter_targets(part, task.lora_targets)
        ]
        params = task.lora_rank * total(copies * width for copies, width in adapted)
        return params * _WEIGHT_BYTES, 2 * total(copies for copies, _ in adapted)

    @cached_property
    def wire_s(self) -> Num:
        """The links' time. The ranks that hold one copy gather each tensor. On separate pools it is
        meanwhile broadcast, down a chain of nodes and over all of a node's NICs."""
        job, update, size_bytes = self.trainer.job, self.trainer.update, self.sent[0]
        degrees, world = update.job.degrees, update.job.layout.world
        holders = degrees.pp * maximum(degrees.tp, degrees.ep * degrees.etp)
        if update.task.zero == 3:
            holders = maximum(holders, degrees.pp * degrees.tp * degrees.shard)
        group = Group((Axis(clip(holders, 1, world), 1),), world)
        op_times = update.steps[0].estimate.op_times
        gather_s = op_times.time_s(Collective("weights", "all_gather", "dp", group, size_bytes))
        if job.task.colocated:
            return gather_s
        own = job.pools[1]
        nics = minimum(*(minimum(x.system.num_devices, x.system.node_size) for x in job.pools))
        lanes = where(own.apart or own.whole.num_devices > own.whole.node_size, nics, 1)
        return maximum(gather_s, own.send_s(op_times.cost, size_bytes / lanes))

    def time_s(self, constants: Constants) -> Num:
        """Return the links' time, and that to cast, rename, pack and load the tensors."""
        task, (size_bytes, tensors) = self.trainer.job.task, self.sent
        path = "colocated" if task.colocated else "separate"
        byte_s = constants("rl.sync_byte_s", f"{task.framework}-{path}", task.framework)
        return self.wire_s + size_bytes * byte_s + tensors * constants("rl.sync_tensor_s")
