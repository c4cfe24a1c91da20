"""One engine step, as a workload: prefill, decode or a mix of the two."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from perfmodel.arrays import Num, ceil, clip, masked, maximum, minimum, scale, some, where
from perfmodel.constants import Constants
from perfmodel.costs.serving import touched_experts
from perfmodel.engine.pipeline_schedules import ForwardLoop
from perfmodel.engine.workload import Workload
from perfmodel.lazy import cached_property
from perfmodel.lowering.attention_data_parallel import dispatches
from perfmodel.lowering.block import BlockWork
from perfmodel.lowering.launch import Launching
from perfmodel.lowering.options import Batch, Dispatcher, Gradients, Sequences
from perfmodel.models.structure import Block
from perfmodel.operations import Host
from perfmodel.tasks.serving.deployment import DRAFT, Deployment


@dataclass(frozen=True, eq=False)
class Load:
    """What one step of a replica holds."""

    deployment: Deployment
    constants: Constants
    requests: Num = 0.0  # that decode, over all attention ranks
    queries: Num = 1.0  # positions of each: more than one when drafts are checked
    prompt_tokens: Num = 0.0  # on each attention rank that has any
    prompt_ranks: Num = 1.0
    context: Num | None = None  # of a decoding request. Default: the task's mean
    position: Num | None = None  # of the prompt tokens, on average. The same

    @cached_property
    def decodes(self) -> Num:
        """On the busiest attention rank."""
        each = self.requests / self.deployment.task.dp
        if self.deployment.task.mode in ("static", "decode"):  # no turnover evens the ranks out
            return ceil(each - 1e-9)
        return maximum(each, minimum(self.requests, 1))

    @cached_property
    def prompts(self) -> Num:
        """Those that end in this step, on the busiest attention rank."""
        return self.prompt_tokens / self.deployment.new_tokens

    def workload(self, name: str, microbatches: Num = 1) -> Workload:
        """A pipeline's micro-batches are uneven, and all go at the pace of the fullest."""
        if not some((stages := self.deployment.task.pp) > 1) or not some(self.requests):
            return self._workload(name, microbatches)
        excess = stages ** self.constants("serving.uneven_microbatches") - 1
        fullest = self.requests + excess * maximum(self.requests - 1, 0)
        return replace(self, requests=fullest)._workload(name, microbatches)

    def _workload(self, name: str, microbatches: Num) -> Workload:
        deployment, blocks = self.deployment, []
        proposed = masked(deployment.task.speculative_tokens, self.requests > 0)
        drafting = replace(self, queries=1.0, prompt_tokens=0.0)
        for block, share in deployment.blocks.items():
            if block.name == DRAFT:  # a pass for each token that it proposes
                blocks.append(drafting.work(block, scale(proposed, share)))
            else:
                blocks.append(self.work(block, 1))
        return Workload(
            name,
            blocks,
            replace(deployment.layout, microbatches=microbatches),
            deployment.partition,
            deployment.options.policy,
            ForwardLoop(),
            host=Host("schedule and sample", 0, sequences=self.decodes, drafts=proposed),
        )

    def work(self, block: Block, passes: Num) -> BlockWork:
        """Decode replays a captured graph; a step with prompts is launched kernel by kernel, and
        one rank with a prompt puts all of them on DeepEP's normal path."""
        deployment, load, prompts = self.deployment, self, some(self.prompt_tokens)
        options = deployment.options
        if not (block.runs_in("prefill") or block.follows_output):
            load = replace(self, prompt_tokens=0.0)
        elif not block.runs_in("decode"):
            load = replace(self, requests=0.0)
        halves = load._halves(block)
        dispatcher: Dispatcher = "deepep" if prompts else "deepep_low_latency"
        small = (
            self.decodes * self.queries + self.prompt_tokens
            <= deployment.engine.serving.graph_tokens
        )
        graphs = deployment.task.compiled
        share = where(small & graphs, self.constants("serving.piecewise_launch"), 1.0)
        options = options.in_step(dispatcher, halves - 1, share)
        batch = load._batch(block, halves)
        passes = scale(passes if load is self else masked(passes, batch.tokens > 0), halves)
        passes = (
            passes if block.follows_text else masked(passes, block.tokens(deployment.sample) > 0)
        )
        launching: Launching = "paced" if (prompts or not graphs) and block.depth else "graph"
        adapted = Gradients(adapters=deployment.task.lora_rank is not None and block.name != DRAFT)
        return BlockWork(block, deployment.plan, options, batch, passes, adapted, launching)

    def _halves(self, block: Block) -> Num:
        """Two-batch overlap halves the layers with experts, if each rank has two requests."""
        deployment = self.deployment
        if not deployment.task.enable_microbatch or all(x.kind != "experts" for x in block.layers):
            return 1
        sent = dispatches(deployment.plan, deployment.engine)
        return where(sent & (self.decodes + ceil(self.prompts) >= 2), 2, 1)

    def _batch(self, block: Block, halves: Num) -> Batch:
        deployment = self.deployment
        if block.follows_output:
            return self._output(block)
        if not block.follows_text:  # such as an image's patches: all of them, once for a prompt
            length = maximum(block.tokens(deployment.sample), 1)
            count = scale(self.prompts / halves, block.sequences(deployment.sample))
            own = Sequences(count, length, length)
            return Batch(own.batch * length, (own,), active_experts=self._active_experts)
        source_len = block.source_tokens(deployment.sample) if block.source_tokens else 0
        whole = self._text
        if not some(source_len) and not some(halves > 1):
            return whole
        return replace(
            whole,
            tokens=whole.tokens / halves,
            sequences=tuple(each._replace(batch=each.batch / halves) for each in whole.sequences),
            source_len=source_len,
            source_tokens=scale(self.prompts, source_len),
            mean_tokens=self._mean_tokens / halves,
        )

    def _output(self, block: Block) -> Batch:
        """A decoder's batch. Of a prompt it runs a start token, and makes the keys and values that
        cross-attention will read."""
        task, decoded = self.deployment.task, self.decodes * self.queries
        source_len = block.source_tokens(self.deployment.sample) if block.source_tokens else 0
        count, tokens = self.decodes + self.prompts, decoded + self.prompts
        keys = tokens + self.decodes * maximum(self._context - task.input_len, 0)
        queries, keys = (maximum(each / maximum(count, 1e-9), 1) for each in (tokens, keys))
        return Batch(
            tokens,
            (Sequences(count, queries, keys, "decode"),),
            source_len,
            scale(self.prompts, source_len),
            mean_tokens=(self.requests * self.queries + self.prompts * self.prompt_ranks) / task.dp,
            sampled=decoded + ceil(self.prompts),
        )

    @cached_property
    def _context(self) -> Num:
        usual = self.deployment.task.input_len + self.deployment.mean_generated
        return usual if self.context is None else self.context

    @cached_property
    def _mean_tokens(self) -> Num:
        together = self.requests * self.queries + self.prompt_tokens * self.prompt_ranks
        return together / self.deployment.task.dp

    @cached_property
    def _text(self) -> Batch:
        task, new, sequences = self.deployment.task, self.deployment.new_tokens, []
        if some(self.prompt_tokens):
            # A chunk attends to what is cached and to the chunks before it: take the middle one.
            position = self.position
            if position is None:
                position = (task.input_len - new / 2) * (1 + task.length_spread**2)
                queries = clip(self.prompt_tokens, 1, new)
            else:
                queries = clip(self.prompt_tokens, 1, 2 * position)
            keys = position + queries / 2
            sequences.append(Sequences(self.prompt_tokens / queries, queries, keys))
        if some(self.requests):
            keys = self._context + self.queries
            sequences.append(Sequences(self.decodes, self.queries, keys, "decode"))
        decoded = self.decodes * self.queries
        return Batch(
            decoded + self.prompt_tokens,
            tuple(sequences),
            active_experts=self._active_experts,
            mean_tokens=self._mean_tokens,
            sampled=decoded + ceil(self.prompts),
        )

    @property
    def _active_experts(self) -> Callable[[Num, int, Num], Num]:
        """It holds no load, so that a load and its batch are freed as soon as they are dropped."""
        task = self.deployment.task
        if task.routing == "balanced":
            return lambda local, _, copies: clip(copies, minimum(copies * task.ep, 1), local)
        return partial(touched_experts, self.constants, task.ep)
