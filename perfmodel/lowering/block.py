"""A block's work on one device. Nothing is lowered until it is asked for."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from perfmodel.arrays import Num, some
from perfmodel.lazy import cached_property
from perfmodel.lowering.attention_data_parallel import lower_uneven_layer
from perfmodel.lowering.data_parallel import HeldUnit, Unit, param_groups
from perfmodel.lowering.launch import Launching, launched
from perfmodel.lowering.layer import lower_layer
from perfmodel.lowering.lowered import LoweredLayer
from perfmodel.lowering.offload import with_copies
from perfmodel.lowering.options import Batch, Gradients, Options
from perfmodel.lowering.tables.lookups import averaging, lower_tables
from perfmodel.lowering.tables.planner import TableSet, table_set
from perfmodel.lowering.tables.shards import TableShards, even_shards
from perfmodel.models.parts import Embedding, Linear, Table, Tables
from perfmodel.models.structure import Block, Layer
from perfmodel.operations import Collective
from perfmodel.parallel.layout import Plan, degree
from perfmodel.program import Run, Step, present


@dataclass(frozen=True, eq=False)
class BlockWork:
    block: Block
    plan: Plan
    options: Options
    batch: Batch  # of one pass
    passes: Num  # per micro-batch: 0 if the step does not use it, and one per decoded position
    gradients: Gradients
    launching: Launching
    planned: TableShards | None = None  # its tables' shards; by default they are exactly even
    # Shared by the blocks that have this plan, batch and options, as layers often recur in them.
    lowered: dict[tuple[Layer, bool], LoweredLayer] = field(default_factory=dict)

    @cached_property
    def _sparse_tables(self) -> tuple[Table, ...]:
        """Return its tables, if it is trained by the rows it looks up, not as dense weights."""
        parts = [part for layer in self.block.layers for part in layer.core]
        dense = [part for part in parts if isinstance(part, Embedding)]
        if len(dense) == len(parts) and self.options.policy.words_are_sparse(self.plan):
            dtype = self.options.format_of("embedding").stored
            return tuple(Table(part.rows, part.width, 1.0, dtype) for part in dense)
        return tuple(table for part in parts if isinstance(part, Tables) for table in part.tables)

    @cached_property
    def table_set(self) -> TableSet | None:
        tables = self._sparse_tables
        return table_set(tables, self.options.tables.optimizer) if tables else None

    @cached_property
    def tables(self) -> TableShards | None:
        if self.planned or self.table_set is None:
            return self.planned
        return even_shards(self.table_set, self.plan.mp.size)

    @cached_property
    def layers(self) -> list[LoweredLayer]:
        plan, options, batch = self.plan, self.options, self.batch
        if self.tables:
            whole = replace(plan, micro_batch=batch.tokens)
            return [lower_tables(self._sparse_tables, self.tables, whole, options, self.gradients)]
        uneven, layers = batch.mean_tokens is not None, []
        recomputes = self.gradients.backward and options.recomputation.policy != "none"
        stops_early = recomputes and options.conventions.kernels.recompute_stops_early
        ends = {cut.stop - 1 for cut in self.block.units} if stops_early else ()
        for index, layer in enumerate(self.block.layers):
            if (lowered := self.lowered.get(key := (layer, index in ends))) is None:
                placed = layer, plan, options, self.gradients, batch
                lowered = lower_uneven_layer(*placed) if uneven else lower_layer(*placed, key[1])
                self.lowered[key] = lowered
            layers.append(lowered)
        return layers

    @cached_property
    def _cuts(self) -> list[slice]:
        if self.options.policy.joins_layers:
            return [cut for cut in self.block.units if self.layers[cut]]
        return [slice(index, index + 1) for index in range(len(self.layers))]

    @cached_property
    def held_units(self) -> list[HeldUnit]:
        plan, root = self.plan, self.in_root_unit and self.options.policy.joins_layers
        layers = (self.layers[cut] for cut in self._cuts)
        return [HeldUnit(each, param_groups(plan, each), plan.zero, root) for each in layers]

    @cached_property
    def unit_passes(self) -> list[tuple[Sequence[Step], Sequence[Step]]]:
        """Each unit's forward and backward, without data parallelism."""
        if self.options.policy.joins_layers:
            return [self._launched(cut) for cut in self._cuts]
        return [(layer.forward, layer.backward) for layer in self.layers]

    @cached_property
    def units(self) -> list[Unit]:
        policy = self.options.policy
        units = [
            policy.unit(held, *passes)
            for held, passes in zip(self.held_units, self.unit_passes, strict=True)
        ]
        if self.tables and self.gradients.weights:
            size_bytes = self.tables.replicated_params * policy.activation_bytes
            op = Collective("replicated tables", "all_reduce", "dp", self.plan.mp, size_bytes)
            units[0].reductions += map(Run, present(op))
            units[0].after_update += averaging(self.tables, self.plan, self.options)
        return units

    def _launched(self, cut: slice) -> tuple[Sequence[Step], Sequence[Step]]:
        """Return the passes of some of its layers, with the host's work of launching them."""
        layers, options = self.layers[cut], self.options
        forward = [step for layer in layers for step in layer.forward]
        backward = [step for layer in layers[::-1] for step in layer.backward]
        if not self.tables:
            forward, backward = with_copies(layers, self.plan, options, forward, backward)
        hooked = options.conventions.data_parallel.hooks_modules
        how = (
            "ahead" if self.tables else self.launching,
            options.exchanges.ep_overlap,
            _hooks(self.block.layers[cut], self.plan) if hooked else 0,
            options.kernels.launched_share,
        )
        return launched(forward, *how), launched(backward, *how)

    @property
    def in_root_unit(self) -> bool:
        """FSDP wraps each layer by itself. What is left, such as the embedding, is the root's."""
        block = self.block
        wrapped = block.depth or block.group == "mlp" or (block.is_tower and block.repeats)
        return self.options.conventions.data_parallel.root_unit and not wrapped

    @property
    def tied_params(self) -> Num:
        tied = self.block.tied_params
        return tied / self.plan.tp.size if some(tied) else 0


def _hooks(layers: Sequence[Layer], plan: Plan) -> Num:
    """Count one for each module with weights, and one more if that is gathered from other ranks."""
    parts = (part for layer in layers for part in layer.parts if some(part.params))
    modules = sum(len(x.fuses) if isinstance(x, Linear) and x.separable else 1 for x in parts)
    return modules * (1 + (degree(plan.levels, "fsdp") > 1))
