"""A deployment: a model, a system and a serving task, and the layout and formats they make."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from perfmodel.arrays import Mask, Num, ceil, floor, maximum, minimum, some, where
from perfmodel.errors import ConfigError
from perfmodel.frameworks.conventions import Conventions, conventions
from perfmodel.lazy import cached_property
from perfmodel.lowering.data_parallel import POLICIES
from perfmodel.lowering.options import Adapters, Format, Options, serving_options
from perfmodel.models.counts import state_bytes
from perfmodel.models.structure import Block, Checkpoint, Model, Sample, Stored, single
from perfmodel.operations import DTYPE_BYTES, Axis, Group
from perfmodel.parallel.dist_config import Degrees, resolve
from perfmodel.parallel.layout import Layout, Plan
from perfmodel.parallel.stages import Partition, total_layers
from perfmodel.systems.cluster import System
from perfmodel.systems.racks import placed
from perfmodel.tasks.serving.config import ServingTask
from perfmodel.tasks.serving.engine_defaults import static_fraction, step_limits
from perfmodel.tasks.serving.lengths import longest_over_mean

DRAFT = "draft"
_WHOLE_BATCH_TOKENS = 16384  # a step's prompt tokens where no decode waits for it
_SPARED_SHARE = 0.02  # of a model's weights: past it, AWQ and GPTQ checkpoints quantise them too
_MANY_EXPERTS = (
    64  # models with as many in a layer are published in fp8 with a scale for each block
)


@dataclass(frozen=True, eq=False)
class Deployment:
    model: Model
    system: System  # of its own pool
    task: ServingTask

    @cached_property
    def engine(self) -> Conventions:
        return conventions(self.task.engine, self.task.year, "engine")

    @cached_property
    def effective_system(self) -> System:
        """The system that traffic is priced on. PCIe cards have no scale-up domain, so a node of
        one, with no word of a network, means cards that share a host."""
        system, gpu = placed(self.system, self._spans()), self.system.gpu
        networked = system.nic_gbps_per_gpu is not None or system.network.model_fields_set
        if gpu.scaleup_kind != "pcie" or networked or not some(alone := system.node_size == 1):
            return system
        size = where(alone, gpu.scaleup_domain, system.node_size)
        return system.model_copy(update={"gpus_per_node": size})

    def _spans(self) -> Iterator[Num]:
        yield from self.layout.spans()
        yield self.replica_gpus

    @cached_property
    def degrees(self) -> Degrees:
        task = self.task
        return resolve(task.dp, task.ep, task.tp, task.attn_tp, task.mlp_tp, task.moe_tp)

    @cached_property
    def replica_gpus(self) -> Num:
        return self.degrees.world_size * self.task.pp

    @cached_property
    def replicas(self) -> Num:
        return maximum(floor(self.system.num_devices / self.replica_gpus), 1)

    def group(self, size: Num, stride: Num = 1) -> Group:
        """Groups of `size` ranks, in every replica."""
        return Group((Axis(size, stride),), self.replicas * self.replica_gpus)

    @cached_property
    def plan(self) -> Plan:
        task, degrees = self.task, self.degrees
        return Plan(
            1,
            tp=self.group(degrees.attn_tp),
            mlp_tp=self.group(degrees.mlp_tp),
            etp=self.group(where(task.ep > 1, 1, degrees.moe_tp)),
            ep=self.group(task.ep),
            dp=self.group(task.dp, degrees.attn_tp),
        )

    @cached_property
    def layout(self) -> Layout:
        pipeline = self.group(self.task.pp, self.degrees.world_size)
        return Layout({}, self.plan, pipeline.world, self.task.dp, pp=pipeline)

    @cached_property
    def _text(self) -> list[Block]:
        return [x for x in self.model.deployed if x.follows_text or x.follows_output]

    @cached_property
    def bidirectional(self) -> bool:
        """Whether a prompt's tokens see later ones, so that no part of it can be run alone."""
        scores = (layer.scores for block in self._text for layer in block.layers)
        return any(each and not (each.causal or each.cross) for each in scores)

    @cached_property
    def head(self) -> Block:
        """The block that gives the next token."""
        if self.model.capture:
            raise ConfigError(
                f"{self.model.name} is a captured module, which has no KV cache to serve from; for "
                "a forward pass give type inference with global_batch, and no serving key"
            )
        if self.model.denoises:
            raise ConfigError(
                f"{self.model.name or 'the model'} is a diffusion model, which has no tokens to "
                "serve; give type inference with global_batch and denoising_steps, and no serving "
                "key such as batch, mode or input_len"
            )
        text = self._text
        pooled = [x for x in self.model.deployed if x.tokens is single and not self.model.generates]
        heads = [block for block in (*text, *pooled) if block.is_head]
        if not (self.model.is_language_model and heads and some(total_layers(text))):
            raise ConfigError(
                f"{self.model.name or 'the model'} is of type {self.model.type}, and only a "
                "language model with a head can be served; for a forward pass give type inference "
                "with global_batch, and no serving key such as batch or mode"
            )
        return heads[-1]

    @cached_property
    def blocks(self) -> dict[Block, Num]:
        """Each with its share of `repeat`. A draft model is some layers like the served one's last,
        and its head: they follow the head, and so are on the last stage."""
        blocks: dict[Block, Num] = dict.fromkeys(self.model.deployed, 1)
        if some(drafts := self.task.speculative_tokens > 0):
            body = [block for block in self._text if block.depth][-1]
            for block, share in (body, self.task.draft_layers / body.depth), (self.head, 1):
                blocks[replace(block, name=DRAFT, repeat=1, depth=0)] = share * drafts
        return blocks

    @cached_property
    def partition(self) -> Partition:
        """Spare layers go to the earlier stages: the last one has the head."""
        return Partition(list(self.blocks), self.task.pp, work_ratio=1)

    @cached_property
    def sample(self) -> Sample:
        given = {key: getattr(self.task, key) for key in ("images_per_sample", "image_size")}
        given = {key: value for key, value in given.items() if value is not None}
        return Sample(**{**self.model.sample, **given, "seq_len": self.task.input_len})

    def state_bytes(self, length: Num, ranks: Num) -> list[Num]:
        """What one repeat of each block holds for a request of `length` tokens."""
        sample = replace(self.sample, seq_len=length)
        if self.model.is_encoder_decoder:  # its decoder begins with a start token
            sample = replace(self.sample, output_len=maximum(length - self.task.input_len, 1))
        return [state_bytes(x, x.lengths(sample), ranks, self.kv_dtype) for x in self.blocks]

    @cached_property
    def chunk_tokens(self) -> Num:
        """The most prompt tokens in a step, on one attention rank."""
        task = self.task
        if self.chunked:
            return self.token_budget
        longest = self.new_tokens * self._stretch if task.max_model_len is None else self.longest
        return maximum(self.token_budget, minimum(longest, self.longest))

    @property
    def chunked(self) -> bool:
        given = self.task.chunked_prefill
        return (
            self.engine.serving.chunked_prefill if given is None else given
        ) and not self.bidirectional

    @property
    def decodes_only(self) -> bool:
        """Whether another pool runs the prompts."""
        return self.task.mode == "decode" or self.task.decodes_apart

    @property
    def dispatches(self) -> Mask:
        """Whether tokens are sent to their experts, in place of an all-reduce."""
        task = self.task
        return (task.ep > 1) & ((task.dp > 1) | task.enable_microbatch)

    @cached_property
    def _engine_limits(self) -> tuple[Num, Num]:
        """Its default tokens and sequences in a step, on one attention rank."""
        engine, task = self.engine.serving, self.task
        tokens, sequences = step_limits(engine, self.system.gpu)
        if engine.shares_token_budget:
            return ceil(tokens / task.dp), sequences
        if engine.low_latency_tokens and self.decodes_only:
            asked = 0 if task.max_num_seqs is None else task.max_num_seqs
            least = maximum(asked * (1 + task.speculative_tokens), engine.low_latency_tokens)
            tokens = where(self.dispatches, least, tokens)
        given = tokens if task.max_num_tokens is None else task.max_num_tokens
        return tokens, minimum(sequences, given)

    @cached_property
    def token_budget(self) -> Num:
        if self.task.max_num_tokens is not None:
            return self.task.max_num_tokens
        whole = self.task.mode in ("static", "prefill")
        return _WHOLE_BATCH_TOKENS if whole else self._engine_limits[0]

    @cached_property
    def max_seqs(self) -> Num | None:
        """The cap on an attention rank's running requests. Whoever fixes a batch lifts it."""
        task = self.task
        if task.mode in ("offline", "rate") or "max_num_seqs" in task.untuned:
            return self.profiled_seqs
        return task.max_num_seqs

    @cached_property
    def profiled_seqs(self) -> Num:
        """The requests that the engine samples for as it starts, on one attention rank."""
        given = self.task.max_num_seqs
        return self._engine_limits[1] if given is None else given

    @cached_property
    def profiled_tokens(self) -> Num:
        """The tokens of the step that it tries as it starts."""
        return self.chunk_tokens if self.chunked else maximum(self.chunk_tokens, self.start_len)

    @cached_property
    def usual_fraction(self) -> Num:
        """The memory fraction that the engine takes if it is given none."""
        task, engine = self.task, self.engine.serving
        if engine.static_reserve is None:
            return engine.memory_fraction
        return static_fraction(
            engine.static_reserve,
            self.system.gpu,
            self.model,
            tokens=0 if self.decodes_only else self.token_budget,
            stage_gpus=self.degrees.world_size,
            dp=task.dp,
            pp=task.pp,
            dispatches=self.dispatches,
        )

    @cached_property
    def full_len(self) -> Num:
        """The tokens of a mean request at its end."""
        task = self.task
        return task.input_len + (0 if task.mode == "prefill" else task.output_len)

    @property
    def _stretch(self) -> float:
        return longest_over_mean(self.task.length_spread)

    @cached_property
    def longest(self) -> Num:
        """Those of the longest request that the engine must be ready for."""
        if self.task.max_model_len is not None:
            return self.task.max_model_len
        if not self.task.length_spread:
            return self.full_len
        drawn = minimum(ceil(self.full_len * self._stretch), self.model.max_positions or math.inf)
        return maximum(drawn, self.full_len)

    @cached_property
    def start_len(self) -> Num:
        """The tokens that the cache must hold for the engine to start, and to finish a request."""
        task = self.task
        if not self.engine.serving.holds_max_len:
            return self.longest if task.length_spread else self.full_len
        if task.max_model_len is None and "max_model_len" in task.untuned:
            return maximum(self.longest, self.model.max_positions or 0)
        return self.longest

    @cached_property
    def mean_generated(self) -> Num:
        """Of a running request's output, so far. Long ones run longer, so they count for more."""
        return self.task.output_len * ((1 + self.task.length_spread**2) / 2)

    @cached_property
    def new_tokens(self) -> Num:
        """What prefill computes of a prompt. Its last token is never cached."""
        return self._uncached(self.task.prefix_hit_rate + self.task.history_hit_rate)

    @cached_property
    def shared_tokens(self) -> Num:
        """What all prompts start with, and the cache holds once."""
        return self.task.input_len - self._uncached(self.task.prefix_hit_rate)

    def _uncached(self, share: Num) -> Num:
        reuses = self.task.prefix_caching and self.task.mode != "decode"
        return maximum(self.task.input_len * (1 - (share if reuses else 0)), 1)

    @cached_property
    def tokens_per_step(self) -> Num:
        """What a request gains from a decode step: one token, and the drafts that are kept."""
        if (rate := self.task.acceptance_rate) is None:
            return 1.0
        drafted = self.task.speculative_tokens
        return where(rate < 1, (1 - rate ** (drafted + 1)) / maximum(1 - rate, 1e-300), drafted + 1)

    @property
    def checkpoint(self) -> Checkpoint | None:
        """The model's own formats, unless the task states its weights."""
        return None if "weights" in self.task.model_fields_set else self.model.checkpoint

    @property
    def headline(self) -> Format:
        return self.format(self.checkpoint.headline if self.checkpoint else self.task.weights)

    @property
    def block_scaled(self) -> Mask:
        """Whether fp8 weights have a scale for each block: as the model's own have, or else as
        is usual for its kind."""
        if (own := self.model.checkpoint) and any(x.dtype == "fp8" for x in own.formats.values()):
            return own.scale_block is not None
        return self.model.experts >= _MANY_EXPERTS

    @property
    def plain_dtype(self) -> str:
        return "fp16" if self.task.weights == "fp16" else "bf16"

    @property
    def kv_dtype(self) -> str:
        usual = "fp8" if self.task.weights == "fp8" else self.plain_dtype
        return self.task.kv_cache or (self.checkpoint and self.checkpoint.kv_dtype) or usual

    def format(self, stored: str | Stored) -> Format:
        """Weights that the GPU or the engine cannot multiply are widened as they are read."""
        if isinstance(stored, Stored):
            native = not stored.weight_only and self.system.gpu.supports(stored.dtype)
            return Format(stored.dtype if native else self.plain_dtype, *stored[:2])
        native = self.system.gpu.supports(stored)
        native = native and (stored != "int8" or self.engine.serving.int8_arithmetic)
        return Format(stored if native else self.plain_dtype, stored)

    @property
    def _rest_share(self) -> float:
        """Of the model's weights, those of attention and of dense MLPs."""
        layers = ((x, block.repeat) for block in self._text if block.depth for x in block.layers)
        rest = sum(x.count_params(1) * repeat for x, repeat in layers if x.kind != "experts")
        return rest / self.model.params

    @cached_property
    def formats(self) -> dict[str, Format]:
        """Those of each kind of layer's matrices."""
        task, plain = self.task, self.plain_dtype
        # Experts hold nearly all the weights, so 4-bit checkpoints spare the sensitive rest.
        spares = self.model.has_experts and DTYPE_BYTES[task.weights] < 1
        spares = spares and (task.weights != "int4" or self._rest_share < _SPARED_SHARE)
        stored: dict[str, str | Stored] = {
            "attention": plain if spares else task.weights,
            "mlp": plain if spares and task.weights == "int4" else task.weights,
            "experts": task.weights,
        }
        if self.checkpoint:
            stored |= dict.fromkeys(stored, self.checkpoint.headline) | {**self.checkpoint.formats}
        own = task.attention_weights, task.mlp_weights, task.expert_weights
        stored = {kind: given or stored[kind] for kind, given in zip(stored, own, strict=True)}
        return {kind: self.format(dtype) for kind, dtype in stored.items()}

    @cached_property
    def options(self) -> Options:
        task, plain = self.task, self.plain_dtype
        policy = POLICIES[self.engine.data_parallel.comm_policy]
        options = serving_options(
            policy(self.model, self.effective_system, self.engine, self.layout, DTYPE_BYTES[plain]),
            plain,
            self.formats,
            self.kv_dtype,
            where(task.enable_eplb, task.redundant_experts * (task.ep > 1), 0),
        )
        if task.lora_rank is None:
            return options
        return replace(options, adapters=Adapters(task.lora_rank, task.lora_targets))
