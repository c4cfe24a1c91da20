"""The room that an engine gives its KV cache, and how many requests that holds."""

import math
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

from perfmodel.arrays import (
    GIB,
    Num,
    clip,
    floor,
    largest,
    masked,
    maximum,
    minimum,
    some,
    total,
    where,
)
from perfmodel.constants import Constants
from perfmodel.lazy import cached_property
from perfmodel.lowering.layer import Weights
from perfmodel.models.parts import Lengths
from perfmodel.operations import DTYPE_BYTES
from perfmodel.parallel.stages import Stage
from perfmodel.systems.runtime import gpu_share
from perfmodel.tasks.serving.deployment import Deployment
from perfmodel.tasks.serving.footprint import Footprint

_TUNED_SHARE = 0.5  # of the free memory: whoever tunes a job gives the cache at least this
_PAST_WINDOWS = 2**24  # tokens, at which only layers without a sliding window still grow
_STATE_DTYPE_KEYS = {"mamba_ssm_dtype", "mamba_ssm_cache_dtype", "state_dtype"}


class Budget(NamedTuple):
    """One stage's bytes for the cache, as a line in the memory fraction, and their ceiling."""

    slope_bytes: Num
    taken_bytes: Num
    free_bytes: Num  # that nothing else needs
    most_bytes: Num  # of those, what the engine will use

    def offered_bytes(self, fraction: Num) -> Num:
        """Return what a fraction leaves, which is below 0 where it is too small."""
        return minimum(fraction * self.slope_bytes - self.taken_bytes, self.most_bytes)

    def fraction(self, room_bytes: Num) -> Num:
        """Return the fraction that leaves so much room, or as much as there is."""
        return (minimum(room_bytes, self.most_bytes) + self.taken_bytes) / self.slope_bytes


@dataclass(eq=False)
class KVCache:
    """Bytes on one GPU. The cache gets what weights, activations and the engine's reserve leave."""

    deployment: Deployment
    constants: Constants

    @cached_property
    def footprint(self) -> Footprint:
        return Footprint(self.deployment, self.constants)

    def weights(self, stage: Stage) -> Weights:
        return self.footprint.weights(stage)

    def sequence_bytes(self, stage: Stage, length: Num) -> Num:
        """Return one request's cache on one GPU, once it is `length` tokens long."""
        sizes = self.deployment.state_bytes(length, self.deployment.degrees.attn_tp)
        return self.footprint.on_stage(sizes, stage)

    @property
    def _stages(self) -> list[Stage]:
        return list(self.deployment.partition.representatives)

    def _budget(self, stage: Stage) -> Budget:
        engine, held = self.deployment.engine.serving, self.footprint
        gpu = self.deployment.system.gpu
        capacity, weights = gpu.memory_bytes, held.weights(stage).stored_bytes
        peak = held.peak_bytes(stage)
        free = capacity - weights - held.runtime_bytes - peak
        most = free - maximum(engine.margin[0] * GIB * gpu_share(gpu), engine.margin[1] * peak)
        if engine.static_reserve:  # its fraction is of what is free before the weights load
            unloaded = maximum(capacity - held.context_bytes - held.communicator_bytes, 1)
            return Budget(unloaded, weights, free, most)
        runtime = held.runtime_bytes - (0 if engine.counts_context else held.context_bytes)
        return Budget(capacity, weights + runtime + held.measured_bytes(stage), free, most)

    @cached_property
    def _budgets(self) -> list[Budget]:
        return list(map(self._budget, self._stages))

    @cached_property
    def memory_fraction(self) -> Num:
        """The one to launch with. Where the task gives none it is the engine's, raised as far as
        it takes to start; fixed batches, pools and attention dp are taken to be tuned further."""
        deployment, task = self.deployment, self.deployment.task
        if task.memory_fraction is not None:
            return task.memory_fraction
        if "memory_fraction" in task.untuned:
            return deployment.usual_fraction
        tuned = (task.dp > 1) | (task.mode in ("static", "prefill")) | deployment.decodes_only

        def wanted(stage: Stage, budget: Budget) -> Num:
            needed = self._starting_bytes(stage) / self.kv_fraction
            return budget.fraction(maximum(needed, masked(_TUNED_SHARE * budget.free_bytes, tuned)))

        thousandths = floor(1000 * largest(map(wanted, self._stages, self._budgets))) + 1
        usual = masked(deployment.engine.serving.memory_fraction, tuned)
        return clip(thousandths / 1000, maximum(deployment.usual_fraction, usual), 1)

    @property
    def kv_fraction(self) -> Num:
        task, engine = self.deployment.task, self.deployment.engine.serving
        if task.kv_fraction is not None:
            return task.kv_fraction
        return 1.0 if task.mode == "static" and engine.sizes_static_cache else engine.kv_fraction

    def cache_bytes(self, stage: Stage) -> tuple[Num, Num]:
        """Return the room for the cache, and what the engine leaves unused."""
        budget = self._budget(stage)
        offered = budget.offered_bytes(self.memory_fraction)
        room = maximum(offered, 0) * self.kv_fraction
        return room, budget.free_bytes - minimum(room, offered)

    @cached_property
    def _rooms(self) -> list[Num]:
        offered = (budget.offered_bytes(self.memory_fraction) for budget in self._budgets)
        return [maximum(size, 0) * self.kv_fraction for size in offered]

    @cached_property
    def _state_share(self) -> float:
        """Of the room, what an engine gives to a separate pool of recurrent states."""
        ratio = self.deployment.engine.serving.state_pool_ratio
        recurs = any(layer.scan for layer in self.deployment.model.layers)
        return ratio / (1 + ratio) if recurs else 0.0

    def _slots_bytes(self, stage: Stage) -> Num:
        """Return what a running request takes of that pool, which is in fp32 by default."""
        deployment, config = self.deployment, self.deployment.model.config
        state = self.sequence_bytes(stage, 0)
        stated = {*config, *(config.get("text_config") or ()), *(config.get("scan") or ())}
        if _STATE_DTYPE_KEYS.isdisjoint(stated):
            ranks, widened = deployment.degrees.attn_tp, []
            for block in deployment.blocks:
                states = (x.scan.state(Lengths(0, 0), ranks) for x in block.layers if x.scan)
                widened.append(total(size * (4 - DTYPE_BYTES[str(kind)]) for size, kind in states))
            state = state + self.footprint.on_stage(widened, stage)
        return state * deployment.engine.serving.state_slots

    @cached_property
    def _window_ratio(self) -> float:
        """The size of a separate pool for sliding windows, in tokens for each of the others'."""
        scores = [x.scores for x in self.deployment.model.layers if x.scores]
        mixed = {x.window is not None and some(x.window) for x in scores} == {True, False}
        plain = not any(x.pooling for x in scores)
        return self.deployment.engine.serving.window_pool_ratio if mixed and plain else 0.0

    def _growth_bytes(self, stage: Stage, length: Num) -> Num:
        """Return what a token adds, between `length` and twice that."""
        longer, shorter = (self.sequence_bytes(stage, n * length) for n in (2, 1))
        return (longer - shorter) / length

    def _request_bytes(self, stage: Stage, length: Num) -> Num:
        """Return what a request takes of the pool of tokens."""
        if self._window_ratio:
            growth = self._growth_bytes(stage, _PAST_WINDOWS)
            windows = self._growth_bytes(stage, 1) - growth
            return length * (growth + self._window_ratio * windows)
        pooled_apart = self.sequence_bytes(stage, 0) if self._state_share else 0.0
        return self.sequence_bytes(stage, length) - pooled_apart

    def _starting_bytes(self, stage: Stage) -> Num:
        """Return the least room with which the engine starts, and can finish a request."""
        tokens = self._request_bytes(stage, self.deployment.start_len) / (1 - self._state_share)
        if not self._state_share:
            return tokens
        return maximum(tokens, self._slots_bytes(stage) / self._state_share)

    @property
    def pool_bytes(self) -> Num:
        """The pool of tokens on the GPU that has the smallest, which engines log as they start."""
        return reduce(minimum, self._rooms) * (1 - self._state_share)

    @property
    def host_bytes(self) -> Num:
        """Each GPU's share of the host tier."""
        task, gpus = self.deployment.task, self.deployment.replica_gpus
        return task.kv_offload_gib * GIB / gpus + task.kv_offload_ratio * self.pool_bytes

    @cached_property
    def held_len(self) -> Num:
        """The tokens set aside for a running request. Paged caches hold staggered requests at
        their mean length."""
        task = self.deployment.task
        staggered = task.mode not in ("static", "prefill")
        if staggered and not self.deployment.engine.serving.reserves_output:
            return task.input_len + self.deployment.mean_generated
        return self.deployment.full_len

    def prefix_bytes(self, stage: Stage) -> Num:
        """Of the prefix that requests share. Only layers whose cache keeps growing can share it."""
        if not some(tokens := self.deployment.shared_tokens):
            return 0.0
        return self._growth_bytes(stage, self.deployment.full_len) * tokens

    def _row_bytes(self, stage: Stage) -> Num:
        """Return what the sampler takes from the cache for each request past the engine's limit,
        where that limit is lifted to suit the load."""
        return self.footprint.row_bytes(stage) if self.deployment.max_seqs is None else 0.0

    def requests(self, length: Num, running: bool = False) -> Num:
        """Return how many requests of one length an attention rank's pool of tokens holds: not a
        whole number. Those that are `running` share their prefix, and need the sampler."""

        def count(room: Num, stage: Stage) -> Num:
            shared = self.prefix_bytes(stage) if running else 0.0
            room = maximum(room * (1 - self._state_share) - shared, 0)
            request = maximum(self._request_bytes(stage, length) - shared, 1e-9)
            if not (running and some(row := self._row_bytes(stage))):
                return room / request
            lifted = (room + self.deployment.profiled_seqs * row) / (request + row)
            return minimum(room / request, lifted)

        # With nothing to hold, the limit is the sequences that a step's activations are sized for.
        stateless = total(self.deployment.state_bytes(length, 1)) == 0
        fitting = reduce(minimum, map(count, self._rooms, self._stages))
        return minimum(fitting, where(stateless, self.deployment.chunk_tokens, math.inf))

    @property
    def capacity_tokens(self) -> Num:
        """On one attention rank, for requests of the task's length."""
        fitting = self.requests(self.held_len)
        attends = any(layer.scores for layer in self.deployment.model.layers)
        return (fitting if attends else minimum(fitting, self.most_running)) * self.held_len

    @cached_property
    def most_running(self) -> Num:
        """The requests for which an attention rank's separate pool of states has slots."""
        if not self._state_share:
            return math.inf
        slots = (maximum(self._slots_bytes(stage), 1e-9) for stage in self._stages)
        counts = (room * self._state_share / x for room, x in zip(self._rooms, slots, strict=True))
        return floor(reduce(minimum, counts))

    @cached_property
    def max_requests(self) -> Num:
        """On one attention rank; none if the engine does not start, or one could not finish."""
        starts = self.requests(self.deployment.start_len) >= 1
        running = maximum(floor(self.requests(self.held_len, running=True)), 1)
        return where(starts, minimum(running, self.most_running), 0)

    def itemised(self, stage: Stage, requests: Num) -> dict[str, Num]:
        """Return a stage's peak, with `requests` on each attention rank."""
        deployment, held, shared = self.deployment, self.footprint, self.prefix_bytes(stage)
        tokens = requests * (self._request_bytes(stage, self.held_len) - shared) + shared
        cache = tokens / (1 - self._state_share)
        if self._state_share:  # the two pools keep their ratio, so the fuller one sets the size
            cache = maximum(cache, requests * self._slots_bytes(stage) / self._state_share)
        lifted = maximum(requests - deployment.profiled_seqs, 0) * self._row_bytes(stage)
        return {
            "weights": self.weights(stage).stored_bytes,
            "gradients": 0.0,
            "optimizer": 0.0,
            "kv_cache": maximum(cache, self._starting_bytes(stage)),
            "activations": held.peak_bytes(stage) + lifted,
            "runtime": held.runtime_bytes + self.cache_bytes(stage)[1],
        }
