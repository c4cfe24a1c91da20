"""The warnings of a serving result."""

from collections.abc import Iterator, Mapping
from typing import Any

from perfmodel.arrays import integer, scalar
from perfmodel.results import diagnosis
from perfmodel.tasks.serving.config import ServingTask
from perfmodel.tasks.serving.constraints import as_dist_config
from perfmodel.tasks.serving.deployment import Deployment
from perfmodel.tasks.serving.kv_cache import KVCache
from perfmodel.tasks.serving.layouts import smallest_that_fits
from perfmodel.tasks.serving.steady_state import SteadyState

TTFT_NOTE = "TTFT under load is a factor-of-two estimate: it depends on the arrivals"


def warnings(state: SteadyState, figures: Mapping[str, Any]) -> Iterator[str]:
    yield from _memory(state, figures)
    yield from deployment_warnings(state.cache)
    if state.mode in ("concurrency", "offline"):
        yield TTFT_NOTE


def deployment_warnings(cache: KVCache) -> Iterator[str]:
    """Yield the warnings about one pool that hold under any load."""
    deployment, fraction = cache.deployment, scalar(cache.memory_fraction)
    raised = deployment.task.memory_fraction is None and fraction > deployment.usual_fraction + 1e-9
    if raised and cache.max_requests:
        yield (
            f"{deployment.engine.name}'s own memory fraction of {deployment.usual_fraction:.3g} is "
            f"taken to be raised to {fraction:.3g}; set memory_fraction to choose another"
        )
    yield from as_dist_config(deployment.task).warnings
    gpus = integer(deployment.replica_gpus)
    if idle := deployment.system.num_devices % gpus:
        yield f"{idle} of the GPUs stand idle: a replica takes {gpus}"
    if deployment.effective_system is not deployment.system and gpus > 1:
        yield "PCIe cards are taken to share a host; give nic_gbps_per_gpu if a network joins them"
    yield from too_long(deployment)
    yield from diagnosis.unmeasured_gpu(deployment.system)
    yield from diagnosis.unmeasured_type(deployment.model.type)


def too_long(deployment: Deployment) -> list[str]:
    return diagnosis.long_request(deployment.model, deployment.task.input_len, deployment.longest)


def _memory(state: SteadyState, figures: Mapping[str, Any]) -> Iterator[str]:
    if not figures["fits"]:
        yield does_not_fit(state.cache, figures, state.deployment.task)
    elif state.mode == "concurrency" and state.admitted < state.scheduled:
        yield f"{_held(state.cache, figures)}; the others queue, which TTFT includes"


def _held(cache: KVCache, figures: Mapping[str, Any]) -> str:
    most, batch = figures["max_batch"], figures["global_batch"]
    store = "engine's pool of states" if cache.max_requests == cache.most_running else "KV cache"
    return f"the {store} holds {most:,.0f} of the {batch:,} requests"


def does_not_fit(cache: KVCache, figures: Mapping[str, Any], given: ServingTask) -> str:
    """Return the shortfall and a way out, in the terms of the task as its user gave it."""
    deployment = cache.deployment
    shortfall = diagnosis.shortfall(figures["peak_memory_bytes"], figures["capacity_bytes"])
    fixed = given.memory_fraction is not None or "memory_fraction" in given.untuned
    if fixed and (fraction := scalar(cache.memory_fraction)) < 1:
        shortfall += f", with the {1 - fraction:.0%} that memory_fraction leaves unused"
    if cache.max_requests:
        return f"{shortfall}; {_held(cache, figures)}, so they are timed in waves"
    if (length := deployment.start_len) > deployment.full_len and (share := cache.requests(length)):
        limit = "max_model_len is" if given.max_model_len else "the longest request may have"
        if not given.max_model_len and length > deployment.longest:
            limit = "without max_model_len it must hold"
        shortfall += (
            f"; the engine will not start, since its cache holds {share * length:,.0f} tokens and "
            f"{limit} {length:,.0f}"
        )
    return f"{shortfall}; {smallest_that_fits(deployment, cache.constants)}"
