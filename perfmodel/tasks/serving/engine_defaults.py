"""The limits and the memory fraction that an engine chooses for itself, by the GPU and the job."""

from collections.abc import Sequence

from perfmodel.arrays import Mask, Num, masked, maximum, where
from perfmodel.frameworks.serving import ServingConventions, StaticReserve
from perfmodel.models.structure import Model
from perfmodel.systems.accelerators import Accelerator

_WIDE_TP = 4  # from which more graphs are captured


def step_limits(engine: ServingConventions, gpu: Accelerator) -> tuple[Num, Num]:
    """Return the tokens and the sequences that a step may hold."""
    tiers = [(0, engine.max_num_tokens, engine.max_num_seqs), *engine.limits_by_memory]
    tokens, sequences = _tier(tiers, gpu)
    for word, limits in engine.limits_by_name.items():
        named = gpu.is_named(word)
        tokens, sequences = where(named, limits[0], tokens), where(named, limits[1], sequences)
    return tokens, sequences


def static_fraction(
    rule: StaticReserve,
    gpu: Accelerator,
    model: Model,
    *,
    tokens: Num,
    stage_gpus: Num,
    dp: Num,
    pp: Num,
    dispatches: Mask,
) -> Num:
    """Return the share of a GPU that is left to weights and the cache. `tokens` are those of one
    attention rank's step."""
    narrow, wide = _tier(rule.graph_batches, gpu)
    batch = where(stage_gpus < _WIDE_TP, narrow, wide)
    rank_mib, large_batch, further_mib = rule.dp_graph_mib
    padding_mib = masked(dp * (rank_mib + masked(further_mib, batch > large_batch)), dp > 1)
    latent = any(layer.scores and layer.scores.is_latent for layer in model.layers)
    reserve_mib = (
        rule.base_mib
        + rule.token_mib * maximum(tokens * dp, rule.least_tokens)
        + rule.gpu_mib * stage_gpus * pp
        + batch * (rule.graph_mib + padding_mib)
        + rule.prompt_graphs_mib[latent]
    )
    large_gib, least_mib = rule.floor
    reserve_mib = maximum(reserve_mib, masked(least_mib, gpu.hbm_gib > large_gib))
    reserve_mib = reserve_mib + masked(rule.dispatch_mib, dispatches)
    sees = any(block.modality == "vision" for block in model.deployed)
    return maximum(1 - reserve_mib / 1024 / gpu.hbm_gib, 0) * (rule.vision_share if sees else 1)


def _tier(tiers: Sequence[tuple[float, int, int]], gpu: Accelerator) -> tuple[Num, Num]:
    """Return the two values of the last tier whose size in GiB the GPU has."""
    first: Num = tiers[0][1]
    second: Num = tiers[0][2]
    for from_gib, *values in tiers[1:]:
        reached = gpu.hbm_gib >= from_gib
        first, second = where(reached, values[0], first), where(reached, values[1], second)
    return first, second
