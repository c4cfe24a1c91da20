"""Which layouts can be lowered. A broken rule is a reason in a batch, and an error alone."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from perfmodel.arrays import Mask, Num, divides, divisors, scalar, some
from perfmodel.errors import ConfigError, either
from perfmodel.frameworks.conventions import Conventions
from perfmodel.lowering.shards import shard_units
from perfmodel.models.structure import Layer, Model, Sample


class Rule(NamedTuple):
    reason: str  # the rule, in words that hold for any row
    holds: Mask
    explain: Callable[[], str]  # the values, and a way out; for a batch of one


def enforce(rules: Iterator[Rule]) -> None:
    for rule in rules:
        if not rule.holds:
            raise ConfigError(f"{rule.reason}: {rule.explain()}")


def shown(value: Num) -> str:
    return f"{scalar(value):.12g}"


def nearest(value: Num, legal: list[int]) -> str:
    """The legal values on either side of `value`."""
    below = [each for each in legal if each < value]
    above = [each for each in legal if each > value]
    return either(below[-1:] + above[:1])


def multiples(value: Num, step: Num) -> str:
    low = int(value // step * step)
    return either(each for each in (low, int(low + step)) if each)


def shardable(layers: list[Layer], ranks: Num, conventions: Conventions) -> Mask:
    """Whether tensor parallelism over `ranks` can shard these layers."""
    legal: Mask = True
    for layer in layers:
        units = shard_units(layer)
        whole = not (layer.scores or layer.scan) and units == 1
        if conventions.sharding.shards == "fractional" or not some(whole == 0):
            continue
        cut = divides(ranks, units) if conventions.sharding.shards == "even" else ranks <= units
        legal = legal & (cut | whole)
        if some(shared := _shared_heads(layer)) and conventions.sharding.shards == "even":
            # Megatron gathers KV heads that it has cut too finely, but not a scan's groups.
            copies = ("replicate",) if layer.scan else ("replicate", "gather")
            spare = conventions.sharding.spare_kv_ranks in copies and divides(shared, ranks)
            legal = legal & (divides(ranks, shared) | spare)
    return legal


def _shared_heads(layer: Layer) -> int:
    """Its KV heads, or its scan's groups; 0 where every rank makes all the keys."""
    if scan := layer.scan:
        return 0 if scan.rule == "selective" else scan.groups
    scores = layer.scores
    if not scores or scores.shares_latent:
        return 0
    return scores.kv_heads


def shard_rule(key: str, ranks: Num, model: Model, kind: str, conventions: Conventions) -> Rule:
    """The rule that `ranks`, the task's `key`, must be able to shard the layers of one kind."""
    layers = [layer for layer in model.main_layers if layer.kind == kind]
    what = "attention heads" if kind == "attention" else f"{kind} width"
    verb = "divide" if conventions.sharding.shards == "even" else "not exceed"

    def explain() -> str:
        headed = [layer for layer in layers if layer.scores or layer.scan]
        sizes = sorted({shard_units(layer) for layer in headed or layers})
        kv_heads = sorted({_shared_heads(layer) for layer in headed if layer.scores} - {0})
        groups = sorted({_shared_heads(layer) for layer in headed if layer.scan} - {0})
        near = [n for n in divisors(sizes[0]) if n <= 2 * ranks or n <= 8]  # 8: a usual node
        legal = [n for n in near if shardable(layers, n, conventions)]
        return (
            f"{key} is {shown(ranks)}, and the model has {either(sizes)}"
            + (" heads" if headed else "")
            + (f" and {either(kv_heads)} KV heads" if kv_heads else "")
            + (f" and {either(groups)} groups of scan heads" if groups else "")
            + f"; {conventions.name} can run {key} {either(legal)}"
            + (" (`other` allows uneven shards)" if conventions.sharding.shards == "even" else "")
        )

    return Rule(f"{key} must {verb} the {what}", shardable(layers, ranks, conventions), explain)


def no_experts_rule(ep: Num) -> Rule:
    return Rule("ep needs experts", ep == 1, lambda: "the model has none; set ep to 1")


def images_rule(key: str, model: Model, sample: Sample) -> Rule:
    tokens = model.image_tokens(sample)
    return Rule(
        f"{key} must hold the images' tokens",
        tokens <= sample.seq_len,
        lambda: (
            f"{sample.images_per_sample} of {shown(sample.image_size)} pixels a side make "
            f"{shown(tokens)}, and {key} is {shown(sample.seq_len)}; raise it, or lower image_size"
        ),
    )
