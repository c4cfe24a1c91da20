"""Place one engine step: the model's blocks, for some decodes and some prompt tokens."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from perfmodel.arrays import Num, ceil, clip, log2, maximum, minimum, some, where
from perfmodel.constants import Constants
from perfmodel.models.structure import Block, Layer
from perfmodel.operations import Attention, Collective
from perfmodel.tasks.placement import Placed, place
from perfmodel.tasks.recipe import Batch, Recipe, Sequences, Tuning
from perfmodel.tasks.schedule import Launch, Run, Step, Wait, scaled
from perfmodel.tasks.serving.deployment import Deployment


@dataclass(frozen=True, eq=False)
class Load:
    """What one step of a replica holds."""

    decodes: Num = 0.0  # sequences, over all attention ranks
    queries: Num = 1.0  # positions of each: more than one when drafts are checked
    prompt_tokens: Num = 0.0  # on each attention rank that has any
    prompt_ranks: Num = 1.0


@dataclass(frozen=True, eq=False)
class Placer:
    """Everything waits for the busiest attention rank; shared layers see the mean one."""

    deployment: Deployment
    load: Load
    constants: Constants

    @cached_property
    def recipe(self) -> Recipe:
        """One rank with a prompt puts all of them on DeepEP's normal path."""
        recipe = self.deployment.recipe
        prompts = some(self.load.prompt_tokens)
        return recipe if prompts else replace(recipe, dispatcher="deepep_low_latency")

    @cached_property
    def decodes(self) -> Num:
        """On the busiest attention rank."""
        decodes = self.load.decodes
        each = decodes / self.deployment.task.dp
        if self.deployment.task.mode in ("static", "decode"):  # no turnover evens the ranks out
            return ceil(each - 1e-9)
        return maximum(each, minimum(decodes, 1))

    @cached_property
    def prompts(self) -> Num:
        """Those that end in this step, on the busiest attention rank."""
        return self.load.prompt_tokens / self.deployment.new_tokens

    @cached_property
    def tokens(self) -> Num:
        return self.decodes * self.load.queries + self.load.prompt_tokens

    @cached_property
    def mean_tokens(self) -> Num:
        load = self.load
        together = load.decodes * load.queries + load.prompt_tokens * load.prompt_ranks
        return together / self.deployment.task.dp

    @cached_property
    def sequences(self) -> tuple[Sequences, ...]:
        task, load, new = self.deployment.task, self.load, self.deployment.new_tokens
        found = []
        if some(load.prompt_tokens):
            # A chunk attends to what is cached and to the chunks before it: take the middle one.
            queries = clip(load.prompt_tokens, 1, new)
            keys = task.input_len - (new - queries) / 2
            found.append(Sequences(load.prompt_tokens / queries, queries, keys))
        if some(load.decodes):
            context = task.input_len + task.output_len / 2
            found.append(Sequences(self.decodes, load.queries, context + load.queries, "decode"))
        return tuple(found)

    def halves(self, block: Block) -> Num:
        """Two-batch overlap halves the layers with experts, if each rank has two requests."""
        deployment = self.deployment
        if not deployment.task.enable_microbatch or all(x.kind != "experts" for x in block.layers):
            return 1
        return where(deployment.dispatches & (self.decodes + ceil(self.prompts) >= 2), 2, 1)

    def layers(self, block: Block) -> list[Placed]:
        """One repeat of a block, for one of its `halves`."""
        halves = self.halves(block)
        sequences = tuple(each._replace(batch=each.batch / halves) for each in self.sequences)
        placed = {}
        for layer in block.layers:
            if layer not in placed:
                placed[layer] = self._layer(layer, sequences, halves)
        return [placed[layer] for layer in block.layers]

    def _layer(self, layer: Layer, sequences: tuple[Sequences, ...], halves: Num) -> Placed:
        plan = self.deployment.plan
        own, mean = self.tokens / halves, self.mean_tokens / halves
        if layer.kind == "head":
            return self._head(layer)
        if layer.kind == "experts":
            return self._experts(layer, own, mean)
        if layer.joined:
            return self._shared_expert(layer, own)
        if layer.kind == "mlp":
            own = _gathered(own, mean, plan.mlp_tp.size / plan.tp.size)
        placed = place(layer, plan, self.recipe, Tuning(), Batch(own, sequences))
        return replace(placed, forward=[_unless_empty(step) for step in placed.forward])

    def _head(self, layer: Layer) -> Placed:
        """It sees only the positions that are sampled, and one rank needs all their logits."""
        plan = self.deployment.plan
        tokens = self.decodes * self.load.queries + ceil(self.prompts)
        placed = place(layer, plan, self.recipe, Tuning(), Batch(tokens, ()))
        size_bytes = tokens * (layer.outputs * self.recipe.activation_bytes)
        return _then(placed, Collective("logits", "all_gather", "tp", plan.tp, size_bytes))

    def _shared_expert(self, layer: Layer, tokens: Num) -> Placed:
        """Replicated under attention dp. Otherwise it is cut like an MLP, and its sum rides on the
        routed experts' all-reduce if they have one."""
        deployment = self.deployment
        group = deployment.group(where(deployment.task.dp > 1, 1, deployment.degrees.mlp_tp))
        plan = replace(deployment.plan, mlp_tp=group)
        placed = place(layer, plan, self.recipe, Tuning(), Batch(tokens, ()))
        kernels = [step for step in placed.forward if not _sends(step, "tp")]
        sums = [step for step in placed.forward if _sends(step, "tp")]
        alone = 1.0 * deployment.dispatches
        return replace(placed, forward=kernels + (scaled(sums, alone) if some(alone) else []))

    def _experts(self, layer: Layer, own: Num, mean: Num) -> Placed:
        deployment, task = self.deployment, self.deployment.task
        plan, sent = deployment.plan, deployment.dispatches
        if task.enable_eplb:
            slots = layer.experts + task.redundant_experts * (task.ep > 1)
            layer = replace(layer, experts=slots)
        team, teams = plan.tp.size, plan.etp.size / plan.tp.size
        tokens = where(sent, mean / team, _gathered(own, mean, teams))
        # Each rank of an attention team dispatches its own share of the team's tokens.
        alone = replace(plan, tp=deployment.group(where(sent, 1, team))) if some(sent) else plan
        batch = Batch(tokens, (), active_experts=self._active_experts)
        placed = place(layer, alone, self.recipe, Tuning(), batch)
        if (limit := deployment.engine.gather_round_tokens) and some(teams > 1):
            rounds = where(teams > 1, ceil(own * teams / limit), 1)
            forward = overlapped(placed.forward, "tp", 1 - 1 / maximum(rounds, 1))
            placed = replace(placed, forward=forward)
        size_bytes = own * (sent & (own >= team)) * (layer.outputs * self.recipe.activation_bytes)
        return _then(placed, Collective("rejoin tokens", "all_gather", "tp", plan.tp, size_bytes))

    def _active_experts(self, layer: Layer, copies: Num) -> Num:
        """The experts that get a token on the rank where most do. `copies` is a rank's mean."""
        ep = self.deployment.task.ep
        local = ceil(layer.experts / ep)
        if self.deployment.task.routing == "balanced":
            return clip(copies, minimum(copies * ep, 1), local)
        tokens = copies * ep / layer.top_k
        idle = idle_share(layer.top_k / (local * ep), tokens, self.constants("serving.skew"))
        touched = local * (1 - idle)
        spread = (touched * idle * log2(ep) * math.log(2)) ** 0.5
        return minimum(touched + self.constants("serving.expert_spread") * spread, local)


def idle_share(chance: Num, tokens: Num, skew: Num) -> Num:
    """The share of experts that no token picks, if one token picks each with a mean `chance` and
    their popularity is gamma-distributed with shape `skew`."""
    missed = maximum(1 - chance, 1e-12)
    rate = -log2(missed) * math.log(2)
    return missed * (1 + maximum(tokens - 1, 0) * rate / skew) ** -skew


def overlapped(steps: Sequence[Step], domain: str, share: Num) -> list[Step]:
    """`steps`, with a share of one domain's traffic moved under the rest of them."""
    if not some(share):
        return list(steps)
    sends = [step for step in steps if isinstance(step, Run) and _sends(step, domain)]
    launches = [
        Launch(op, domain, times * share) for op, times in sends if isinstance(op, Collective)
    ]
    others = [step for step in steps if not _sends(step, domain)]
    blocking = scaled(sends, 1 - share) if some(share < 1) else []
    return [*launches, *others, Wait(domain, domain), *blocking]


def _sends(step: Step, domain: str) -> bool:
    return isinstance(step, Run) and isinstance(step.op, Collective) and step.op.domain == domain


def _unless_empty(step: Step) -> Step:
    """In rows that have no decodes, the host launches no attention for them."""
    if isinstance(step, Run) and isinstance(step.op, Attention):
        return Run(step.op, step.times * (step.op.batch > 0))
    return step


def _gathered(own: Num, mean: Num, teams: Num) -> Num:
    """Tokens per attention team, in a layer that gathers those of `teams` of them."""
    return where(teams > 1, maximum(mean, own / teams), own)


def _then(placed: Placed, op: Collective) -> Placed:
    present = some(op.group.size > 1) and some(op.size_bytes)
    return replace(placed, forward=[*placed.forward, Run(op)]) if present else placed
