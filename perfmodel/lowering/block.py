"""A block's work on one device. Nothing is lowered until it is asked for."""

from dataclasses import dataclass, field, replace
from functools import cached_property

from perfmodel.arrays import Num, some
from perfmodel.lowering.attention_data_parallel import lower_uneven_layer
from perfmodel.lowering.data_parallel import Unit
from perfmodel.lowering.launch import Launching
from perfmodel.lowering.layer import LoweredLayer, lower_layer
from perfmodel.lowering.options import Batch, Gradients, Options
from perfmodel.lowering.tables.lookups import lower_tables
from perfmodel.lowering.tables.planner import TableSet, table_set
from perfmodel.lowering.tables.shards import TableShards, even_shards
from perfmodel.models.parts import Embedding, Table, Tables
from perfmodel.models.structure import Block, Layer
from perfmodel.parallel.layout import Plan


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
    lowered: dict[Layer, LoweredLayer] = field(default_factory=dict)

    @cached_property
    def _sparse_tables(self) -> tuple[Table, ...]:
        """Its tables, if it is trained by the rows it looks up rather than as dense weights."""
        parts = [part for layer in self.block.layers for part in layer.core]
        dense = [part for part in parts if isinstance(part, Embedding)]
        if len(dense) == len(parts) and self.options.policy.words_are_sparse(self.plan):
            dtype = self.options.formats.get("embedding", self.options.matrices).stored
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
        lower = lower_layer if batch.mean_tokens is None else lower_uneven_layer
        found = []
        for layer in self.block.layers:
            if (each := self.lowered.get(layer)) is None:
                each = self.lowered[layer] = lower(layer, plan, options, self.gradients, batch)
            found.append(each)
        return found

    @cached_property
    def units(self) -> list[Unit]:
        return self.options.policy.units(self)

    @cached_property
    def output_bytes(self) -> Num:
        """What one pass hands to the next layer."""
        width = self.block.layers[-1].width * self.options.activation_bytes
        return self.batch.tokens * width / (self.plan.mp.size if self.tables else 1)

    @property
    def tied_params(self) -> Num:
        tied = self.block.tied_params
        return tied / self.plan.tp.size if some(tied) else 0
