"""The busiest rank's share of a layer's core, under tensor and expert parallelism."""

from perfmodel.arrays import Mask, Num, ceil, exp, minimum, some, where
from perfmodel.frameworks.training import ShardingConventions
from perfmodel.lowering.part import Context
from perfmodel.lowering.tensor_parallel import LayerCollectives
from perfmodel.models.parts import Embedding, Linear
from perfmodel.models.structure import Layer
from perfmodel.parallel.layout import Plan
from perfmodel.parallel.sharding import largest_shard

_GRANULARITY = 32  # an MLP's shards are whole multiples of this many features


def core_context(layer: Layer, plan: Plan, route: LayerCollectives, outside: Context) -> Context:
    """Return where the parts of a layer's core run, given where those `outside` it do."""
    ranks, rules = route.group.size, outside.options.conventions.sharding
    share = _share(layer, ranks, rules)
    context = outside._replace(tokens=route.tokens, share=share, in_core=True)
    fractional = rules.shards == "fractional"
    if scores := layer.scores:
        held = _held(scores.kv_heads, scores.kv_heads == scores.heads, share, ranks)
        evenly = rules.spare_kv_ranks == "gather" or fractional
        return context._replace(kv_heads=held, kv_share=share if evenly else held / scores.kv_heads)
    if scan := layer.scan:
        held = _held(scan.groups, (scan.groups == scan.heads) | fractional, share, ranks)
        return context._replace(kv_heads=held, kv_share=held / scan.groups)
    if layer.kind == "experts":
        local = outside.options.local_experts(layer, plan)
        if outside.batch.active_experts:
            active = outside.batch.active_experts(local, layer.top_k, route.tokens)
        else:
            active = local * (1 - exp(-route.tokens / local))
        return context._replace(role="expert", experts=minimum(active, local))
    return context._replace(role="head") if layer.kind == "head" else context


def _held(shared_heads: Num, even: Mask, share: Num, ranks: Num) -> Num:
    """Return a rank's KV heads or groups: its share if they are cut `even`, or else whole ones."""
    if not some(even):
        return largest_shard(shared_heads, ranks)
    return where(even, share * shared_heads, largest_shard(shared_heads, ranks))


def _share(layer: Layer, ranks: Num, rules: ShardingConventions) -> Num:
    matrix = next((part for part in layer.core if isinstance(part, (Linear, Embedding))), None)
    if rules.shards == "fractional" or matrix is None:
        return 1 / ranks
    if layer.kind in ("embedding", "head"):
        rows = matrix.rows if isinstance(matrix, Embedding) else matrix.outputs
        return ceil(rows / (rules.vocab_multiple * ranks)) * rules.vocab_multiple / rows
    units: Num = shard_units(layer)
    if rules.shards == "uneven" and not (layer.scores or layer.scan):
        units = where(units % _GRANULARITY == 0, units // _GRANULARITY, units)
    return largest_shard(units, ranks) / units


def shard_units(layer: Layer) -> int:
    """Return what tensor parallelism shards a layer by: heads, or an MLP's inner features."""
    if mixer := layer.scores or layer.scan:
        return mixer.heads
    sharded = [part for part in layer.core if isinstance(part, Linear) and part.split != "none"]
    if not sharded:
        return 1
    return sharded[-1].inputs if sharded[-1].split == "row" else sharded[-1].outputs
