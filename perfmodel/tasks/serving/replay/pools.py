"""From a deployment to what its replicas' schedulers go by."""

import math
from typing import Any

from perfmodel.arrays import integer, scalar
from perfmodel.tasks.phases.graph import JobPhase, PhaseGraph
from perfmodel.tasks.serving.config import POOL_KEYS, PREFILL_KEYS, TRAFFIC_KEYS, ServingTask
from perfmodel.tasks.serving.kv_cache import KVCache
from perfmodel.tasks.serving.metrics import Serving
from perfmodel.tasks.serving.replay.records import SchedulerRules
from perfmodel.tasks.serving.replay.step_times import step_times
from perfmodel.tasks.serving.steady_state import reserve_share, steps_missed
from perfmodel.tasks.serving.step import Load

_MOST_RUNNING = 2**16  # on a replica, as far as steps are priced; the grid is extended past it


def steady_task(task: ServingTask, **changes: Any) -> ServingTask:
    """The task without the keys of a replay. Its own checks have been made."""
    keys = {key: getattr(task, key) for key in task.model_fields_set.difference(TRAFFIC_KEYS)}
    return ServingTask.model_construct(**(keys | changes))


def prefill_pool(whole: Serving) -> Serving:
    """Return the case of a job's prefill pool."""
    task = whole.deployment.task
    own = {key: getattr(task, f"prefill_{key}") for key in POOL_KEYS}
    keys: dict[str, Any] = {key: own[key] or 1 for key in ("tp", "dp", "ep", "pp")}
    if all(own[key] is None for key in keys):
        keys = {key: getattr(task, key) for key in keys}
    elif own["tp"] is None and own["dp"] is None and own["ep"] is None:
        keys["tp"] = task.tp
    for key in POOL_KEYS[4:]:
        keys[key] = getattr(task, key) and keys["ep"] > 1 if own[key] is None else own[key]
    unset = dict.fromkeys(("attn_tp", "mlp_tp", "moe_tp", "batch", "max_num_seqs", *PREFILL_KEYS))
    keys |= {"mode": "prefill", "dp_rank": 0, "speculative_tokens": 0, "expert_load": None}
    keys["prefill_gpus"] = task.prefill_gpus
    given = steady_task(task, **(unset | keys))
    system = whole.device_pools[0].system
    return Serving(whole.model, system, given, whole.cost_model, whole.constants)


def pools_graph(whole: Serving, prefill: Serving) -> PhaseGraph:
    """Return the two phases of a request, each on a pool of its own."""
    senders, receivers = whole.device_pools
    task = whole.deployment.task
    decode = Serving(whole.model, whole.system, task, whole.cost_model, whole.constants)
    return PhaseGraph(
        (
            JobPhase("prefill", (senders,), prefill),
            JobPhase("decode", (receivers,), decode, task.output_len, after=("prefill",)),
        )
    )


def scheduler_rules(pool: Serving, most_running: float, prefills: bool) -> SchedulerRules:
    deployment, task, engine = pool.deployment, pool.deployment.task, pool.deployment.engine
    ranks, queries = integer(task.dp), 1 + scalar(task.speculative_tokens)
    limits = deployment.max_seqs or math.inf, pool.state.cache.most_running
    most_running = min(most_running, min(map(scalar, limits)) * ranks)
    room, state_tokens = _room_tokens(pool.state.cache)
    cached = scalar(task.prefix_hit_rate) * (reuses := prefills and task.prefix_caching)
    together = task.mode == "static"
    empty = Load(deployment, pool.constants, queries=queries)
    priced = int(min(most_running, _MOST_RUNNING))
    times = step_times(empty, priced, lambda load: pool.prioritised(pool.estimate("step", load)))
    served = task.mode in ("concurrency", "rate")
    return SchedulerRules(
        *times,
        budget=scalar(deployment.token_budget),
        max_running=most_running,
        room=(room - cached * scalar(task.input_len)) * ranks,
        state_tokens=state_tokens,
        cached=cached,
        chunks=deployment.chunked,
        mixes=engine.serving.mixes and not together,
        reserve=_reserve(pool, together),
        preempts_newest=engine.serving.preempts == "newest",
        steps_ahead=scalar(steps_missed(deployment, pool.constants)) * served,
        queries=queries,
        gain=scalar(deployment.tokens_per_step),
        stages=integer(task.pp),
        prefills=prefills,
        decodes=task.mode != "prefill",
        history=scalar(task.history_hit_rate) * reuses,
    )


def whole_room_tokens(pool: Serving) -> float:
    """Return the tokens that a replica's cache holds, with nothing set aside."""
    return _room_tokens(pool.state.cache)[0] * integer(pool.deployment.task.dp)


def _reserve(pool: Serving, together: bool) -> tuple[float, float, int]:
    engine = pool.deployment.engine
    if pool.deployment.task.mode == "prefill":
        return 0.0, 0.0, 1
    if together or engine.serving.reserves_output:
        return 1.0, 1.0, 1
    first, last, steps = engine.serving.output_reserve
    share = scalar(reserve_share(pool.deployment))
    return first * share, last * share, steps


def _room_tokens(cache: KVCache) -> tuple[float, float]:
    """An attention rank's cache and a request's fixed state, in tokens: the line through a request
    of the mean length and one of twice that. A model that does not fit is timed as if it did."""
    length = scalar(cache.held_len)
    if not scalar(cache.max_requests) and scalar(cache.requests(length)) < 1:
        return math.inf, 0.0
    one, double = (1 / scalar(cache.requests(x)) for x in (length, 2 * length))
    each = max(double - one, 1e-6 * one) / length
    return 1 / each, one / each - length
