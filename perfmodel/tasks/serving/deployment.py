"""A deployment: a model, a system and a serving task, and the layout and formats they make."""

from dataclasses import dataclass
from functools import cached_property

from perfmodel.arrays import Mask, Num, ceil, floor, maximum, some, where
from perfmodel.models.structure import Block, Model
from perfmodel.operations import DTYPE_BYTES, Axis, Group
from perfmodel.parallel.dist_config import Degrees, resolve
from perfmodel.parallel.layout import Plan
from perfmodel.systems.cluster import System
from perfmodel.tasks.job import has_experts
from perfmodel.tasks.pipeline import Stage, holding, total_layers
from perfmodel.tasks.recipe import Format, Recipe
from perfmodel.tasks.serving.config import ServingTask
from perfmodel.tasks.serving.engines import Engine, engine

_WHOLE_BATCH_TOKENS = 16384  # a step's prompt tokens where no decode waits for it


@dataclass(frozen=True, eq=False)
class Deployment:
    model: Model
    system: System
    task: ServingTask

    @cached_property
    def engine(self) -> Engine:
        return engine(self.task.engine, self.task.year)

    @property
    def blocks(self) -> tuple[Block, ...]:
        return self.model.deployed

    @cached_property
    def wired(self) -> System:
        """The system that traffic is priced on. PCIe cards have no scale-up domain, so a node of
        one, with no word of a network, means cards that share a host."""
        system, gpu = self.system, self.system.gpu
        networked = system.nic_gbps_per_gpu is not None or system.network.model_fields_set
        if gpu.scaleup_kind != "pcie" or networked or not some(alone := system.node_size == 1):
            return system
        size = where(alone, gpu.scaleup_domain, system.node_size)
        return system.model_copy(update={"gpus_per_node": size})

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
    def pipeline(self) -> Group:
        return self.group(self.task.pp, self.degrees.world_size)

    @cached_property
    def dispatches(self) -> Mask:
        """Whether tokens travel to their experts. If not, every rank sees them all."""
        return (self.task.ep > 1) & ((self.task.dp > 1) | self.engine.always_dispatches)

    def stage(self, index: Num) -> Stage:
        """Spare layers go to the earlier stages: the last one has the head."""
        pp, layers = self.task.pp, total_layers(self.blocks)
        start, stop = (ceil(edge * layers / pp - 1e-9) for edge in (index, index + 1))
        return holding(self.blocks, index, start, stop, (index == 0, index == pp - 1))

    @cached_property
    def whole(self) -> Stage:
        return holding(self.blocks, 0, 0, total_layers(self.blocks), (True, True))

    @cached_property
    def stages(self) -> list[Stage]:
        """Those that can be the slowest or the fullest: the ends, and the last long one."""
        pp = self.task.pp
        if not some(pp > 1):
            return [self.whole]
        spare = total_layers(self.blocks) % pp
        long = where(spare > 0, floor((spare - 1) * pp / maximum(spare, 1)), maximum(pp - 2, 0))
        return [self.stage(index) for index in (0, long, pp - 1)]

    @cached_property
    def chunk_tokens(self) -> Num:
        """The most prompt tokens in a step, on one attention rank."""
        task, rules = self.task, self.engine
        usual = _WHOLE_BATCH_TOKENS if task.mode in ("static", "prefill") else rules.max_num_tokens
        limit = usual if task.max_num_tokens is None else task.max_num_tokens
        chunked = rules.chunked_prefill if task.chunked_prefill is None else task.chunked_prefill
        return limit if chunked else maximum(limit, self.new_tokens)

    @cached_property
    def longest(self) -> Num:
        """The tokens of a request at its end."""
        task = self.task
        return task.input_len + (0 if task.mode == "prefill" else task.output_len)

    @cached_property
    def new_tokens(self) -> Num:
        """What prefill computes of a prompt. Its last token is never cached."""
        return maximum(self.task.input_len * (1 - self.task.prefix_hit_rate), 1)

    @cached_property
    def tokens_per_step(self) -> Num:
        """What a request gains from a decode step: one token, and the drafts that are kept."""
        if (rate := self.task.acceptance_rate) is None:
            return 1.0
        drafted = self.task.speculative_tokens
        return where(rate < 1, (1 - rate ** (drafted + 1)) / maximum(1 - rate, 1e-300), drafted + 1)

    @property
    def plain_dtype(self) -> str:
        return "fp16" if self.task.weights == "fp16" else "bf16"

    @property
    def kv_dtype(self) -> str:
        return self.task.kv_cache or ("fp8" if self.task.weights == "fp8" else self.plain_dtype)

    def format(self, stored: str) -> Format:
        """Weights that the GPU or the engine cannot multiply are widened as they are read."""
        native = self.system.gpu.supports(stored)
        native = native and (stored != "int8" or self.engine.int8_arithmetic)
        return Format(stored if native else self.plain_dtype, stored)

    @cached_property
    def recipe(self) -> Recipe:
        task, plain = self.task, self.plain_dtype
        # Experts hold nearly all the weights, so 4-bit checkpoints spare the sensitive rest.
        spares = has_experts(self.model) and DTYPE_BYTES[task.weights] < 1
        stored = {
            "attention": task.attention_weights or (plain if spares else task.weights),
            "mlp": task.mlp_weights
            or (plain if spares and task.weights == "int4" else task.weights),
            "experts": task.expert_weights or task.weights,
        }
        formats = {kind: self.format(dtype) for kind, dtype in stored.items()}
        return Recipe(
            self.engine,
            Format(plain, plain),
            plain,
            "flash3",
            self.engine.fusion,
            formats=formats,
            kv_dtype=self.kv_dtype,
            dispatcher="deepep",
            dispatch_dtype=formats["experts"].compute,
            all_reduce="custom",
        )
