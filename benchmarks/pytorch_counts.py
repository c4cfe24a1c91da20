"""Count what PyTorch does in a training step, with no GPU, and write the tests' fixture.

Each job of tests/counts/pytorch_steps.jsonl is built from transformers' own modules and run for one
optimizer step on fake tensors, which have shapes and no data, in a fake process group. A dispatch
mode sees every operator and follows every storage until it is freed. The job's `counts` are then
rewritten. To add a job, append a line with its `name`, `model`, `gpus` and `task`.

    pip install torch transformers peft
    python benchmarks/pytorch_counts.py [--only WORD] [--trace] [FILE]

An operator counts as one kernel. Kernels' workspaces and the allocator's rounding are not seen.
"""

import argparse
import json
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

import peft
import torch
import torch.distributed as dist
import transformers
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed import fsdp, tensor
from torch.distributed.tensor import parallel
from torch.distributed.tensor._sharding_prop import ShardingPropagator
from torch.nn import functional
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

FIXTURE = Path(__file__).parents[1] / "tests" / "counts" / "pytorch_steps.jsonl"
NO_KERNEL = ("empty", "_unsafe_view", "_local_scalar", "lift_fresh", "wait_tensor", "_wrap_tensor")
COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter")

Job = dict[str, Any]


def tensors_in(*trees: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, torch.Tensor)]


class Ledger(TorchDispatchMode):
    """Records each operator, and the size and purpose of every storage that is alive."""

    def __init__(self, vocabulary: int | None, trace: bool) -> None:
        super().__init__()
        self.vocabulary, self.trace = vocabulary, trace
        self.stage: str | None = "setup"  # None while operators are only being planned
        self.storages: dict[int, tuple[str, int]] = {}
        self.live_bytes = self.peak_bytes = 0
        self.counts: Counter[str] = Counter()

    @contextmanager
    def at(self, stage: str | None) -> Iterator[None]:
        outer, self.stage = self.stage, stage
        try:
            yield
        finally:
            self.stage = outer

    def follow(self, storage: torch.UntypedStorage, purpose: str) -> None:
        """Note a new storage, or the new size of a known one."""
        if id(storage) not in self.storages:
            self.storages[id(storage)] = purpose, 0
            weakref.finalize(storage, self._forget, id(storage))
        purpose, old_bytes = self.storages[id(storage)]
        self.storages[id(storage)] = purpose, storage.nbytes()
        self.live_bytes += storage.nbytes() - old_bytes
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)

    def _forget(self, key: int) -> None:
        self.live_bytes -= self.storages.pop(key)[1]

    def bytes_of(self, purpose: str) -> int:
        return sum(size for kind, size in self.storages.values() if kind == purpose)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if tensor.DTensor in types:  # DTensor will issue the local operators
            return NotImplemented
        kwargs = kwargs or {}
        result = op(*args, **kwargs)
        if self.stage is None or op.is_view or op.namespace in ("prim", "profiler"):
            return result
        name = op.overloadpacket.__name__
        for output in tensors_in(result):
            self.follow(output.untyped_storage(), self._purpose(name, args, output))
        if self.stage != "setup" and tensors_in(args, result):
            self._count(op, name, args, kwargs, result)
        return result

    def _purpose(self, name: str, args: Any, output: torch.Tensor) -> str:
        if self.stage != "forward" or name in ("empty", "all_gather_copy_in"):  # FSDP's buffers
            return "other"
        if name == "_to_copy" and isinstance(args[0], torch.nn.Parameter):
            return "weight casts"
        is_logits = output.dim() > 0 and output.shape[-1] == self.vocabulary
        return "logits" if is_logits else "activations"

    def _count(self, op: Any, name: str, args: Any, kwargs: Any, result: Any) -> None:
        if any(word in name for word in NO_KERNEL):
            return
        if self.trace:
            made = " ".join(f"{str(x.dtype)[6:]}{list(x.shape)}" for x in tensors_in(result)[:3])
            print(f"{self.stage:9}{self.live_bytes / 2**20:10.1f} MiB  {name} {made}")
        plain = name.replace("_", "")
        sent = [kind for kind in COLLECTIVES if kind.replace("_", "") in plain]
        if sent and "c10d" in op.namespace:
            self.counts[f"{sent[0]}_bytes"] += max(x.nbytes for x in tensors_in(args, result))
            return
        self.counts["kernels"] += 1
        if name == "_grouped_mm":
            self.counts["matmul_flops"] += 2 * args[0].numel() * args[1].shape[-1]
        elif "attention" not in name and op.overloadpacket in flop_registry:
            formula = flop_registry[op.overloadpacket]
            self.counts["matmul_flops"] += formula(*args, **kwargs, out_val=result)


def flash_attention(module: Any, *qkv_and_mask: Any, dropout: float = 0.0, **_: Any) -> Any:
    """Call CUDA's fused operator, which the CPU's dispatcher would never choose."""
    query, key, value = (x.transpose(1, 2).to(torch.bfloat16) for x in qkv_and_mask[:3])
    lengths, causal = (query.shape[1], key.shape[1]), getattr(module, "is_causal", False)
    kernel = torch.ops.aten._flash_attention_forward
    return kernel(query, key, value, None, None, *lengths, dropout, causal, False)[0], None


def as_on_cuda(ledger: Ledger) -> Iterator[Any]:
    """Yield the patches that make a CPU build dispatch what a CUDA build would."""

    def in_fp32(function: Callable[..., Any]) -> Callable[..., Any]:
        def autocast(x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            return function(x.float() if torch.is_autocast_enabled("cpu") else x, *args, **kwargs)

        return autocast

    def fused_dropout(x: torch.Tensor, p: float = 0.5, training: bool = True, *_: Any) -> Any:
        return torch.native_dropout(x, p, training)[0] if training and p > 0 else x

    def resized(storage: torch.UntypedStorage, size: int) -> None:
        resize(storage, size)
        ledger.follow(storage, "gathered")

    resize = torch.UntypedStorage.resize_  # FSDP frees gathered weights with it
    plan = ShardingPropagator._propagate_tensor_meta_non_cached
    yield mock.patch.object(torch.UntypedStorage, "resize_", resized)
    yield mock.patch.object(ShardingPropagator, plan.__name__, ledger.at(None)(plan))
    yield mock.patch.object(functional, "dropout", fused_dropout)
    yield mock.patch.object(functional, "layer_norm", in_fp32(functional.layer_norm))
    yield mock.patch.object(functional, "softmax", in_fp32(functional.softmax))
    yield mock.patch.object(torch, "pow", in_fp32(torch.pow))
    # Fake tensors have no values to initialise, and cannot be swapped for others.
    yield mock.patch.object(transformers.PreTrainedModel, "initialize_weights")
    yield mock.patch.object(torch.nn.Module, "to", lambda module, *_, **__: module)


def build_model(config: Any, task: Job) -> Any:
    transformers.AttentionInterface.register("cuda_kernel", flash_attention)
    wide = task.get("master_weights", True) and "lora_rank" not in task
    model = getattr(transformers, config.architectures[0])._from_config(
        config, dtype=torch.float32 if wide else torch.bfloat16, attn_implementation="cuda_kernel"
    )
    if task.get("recompute") == "full":
        model.gradient_checkpointing_enable()
    if "lora_rank" in task:
        names = [f"{name}_proj" for name in task.get("lora_targets", [])]
        adapters = peft.LoraConfig(r=task["lora_rank"], target_modules=names or "all-linear")
        model = peft.get_peft_model(model, adapters)
    return model.train()


def split_tensors(model: Any, mesh: Any) -> Any:
    """Apply the plain plan of PyTorch's tutorial: columns, then rows, and whole logits."""
    whole = tensor.Replicate()
    plan: dict[str, Any] = {
        "model.embed_tokens": parallel.RowwiseParallel(input_layouts=whole),
        "lm_head": parallel.ColwiseParallel(output_layouts=whole),
    }
    for name, _ in model.named_modules():
        if name.endswith("_proj"):
            by_rows = name.endswith(("o_proj", "down_proj"))
            plan[name] = parallel.RowwiseParallel() if by_rows else parallel.ColwiseParallel()
    return parallel.parallelize_module(model, mesh, plan, src_data_rank=None)


def shard(model: Any, mesh: Any, zero: int) -> Any:
    policy = fsdp.MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.bfloat16)
    for module in list(model.modules()):
        if isinstance(module, transformers.GradientCheckpointingLayer):
            fsdp.fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=zero == 3)
    return fsdp.fully_shard(model, mesh=mesh, mp_policy=policy)


def replicate(model: Any) -> Any:
    def all_reduce(_: None, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        done: torch.futures.Future[torch.Tensor] = torch.futures.Future()
        dist.all_reduce(bucket.buffer())
        done.set_result(bucket.buffer())  # the fake group's own futures hold nothing
        return done

    wrapped = torch.nn.parallel.DistributedDataParallel(model, init_sync=False)
    wrapped.register_comm_hook(None, all_reduce)
    return wrapped


def train(model: Any, config: Any, job: Job, ledger: Ledger) -> None:
    """Run one step, after an update that makes the optimizer's state."""
    task = job["task"]
    by_type: dict[type, list[Any]] = {}  # a fused update cannot mix DTensors with others
    for weight in model.parameters():
        if weight.requires_grad:
            by_type.setdefault(type(weight), []).append(weight)
            weight.grad = torch.zeros_like(weight)
    optimizer = torch.optim.AdamW([{"params": group} for group in by_type.values()], fused=True)
    optimizer.step()
    optimizer.zero_grad()

    samples = task["micro_batch"]
    labels = inputs = torch.zeros(samples, task.get("seq_len", 1), dtype=torch.int64)
    if ledger.vocabulary is None:
        inputs = torch.zeros(samples, config.num_channels, config.image_size, config.image_size)
    microbatches = task["global_batch"] // (samples * job["gpus"] // task.get("tp", 1))
    autocast = task.get("master_weights", True) and "zero" not in task
    ledger.peak_bytes = 0
    for index in range(microbatches):
        accumulates = index + 1 < microbatches and hasattr(model, "no_sync")
        with model.no_sync() if accumulates else nullcontext():
            with ledger.at("forward"), torch.autocast("cpu", torch.bfloat16, enabled=autocast):
                loss = model(inputs, labels=labels).loss
            ledger.counts["saved_bytes"] = ledger.bytes_of("activations")
            with ledger.at("backward"):
                loss.backward()
    with ledger.at("update"):
        for group in by_type.values():
            torch.nn.utils.clip_grad_norm_(group, max_norm=1.0, foreach=True)
        optimizer.step()


def count(job: Job, trace: bool) -> dict[str, int]:
    config = transformers.AutoConfig.for_model(**job["model"], use_cache=False)
    ledger, task = Ledger(getattr(config, "vocab_size", None), trace), job["task"]
    dist.init_process_group("fake", rank=0, world_size=job["gpus"], store=FakeStore())
    try:
        mesh = dist.init_device_mesh("cpu", (job["gpus"],))  # before tensors become fake
        with ExitStack() as modes:
            for mode in (*as_on_cuda(ledger), FakeTensorMode(allow_non_fake_inputs=True), ledger):
                modes.enter_context(mode)
            model = build_model(config, task)
            if task.get("tp", 1) > 1:
                model = split_tensors(model, mesh)
            elif "zero" in task:
                model = shard(model, mesh, task["zero"])
            elif job["gpus"] > 1:
                model = replicate(model)
            train(model, config, job, ledger)
    finally:
        dist.destroy_process_group()
    return {**ledger.counts, "peak_bytes": ledger.peak_bytes}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", nargs="?", type=Path, default=FIXTURE)
    parser.add_argument("--only", default="", help="count only the jobs with this in their name")
    parser.add_argument("--trace", action="store_true", help="print each operator")
    options = parser.parse_args()
    jobs = [json.loads(line) for line in options.file.read_text().splitlines()]
    libraries = (torch, transformers, peft)
    for job in jobs:
        if options.only in job["name"]:
            print(job["name"], flush=True)
            job["counts"] = count(job, options.trace)
            job["versions"] = ", ".join(f"{x.__name__} {x.__version__}" for x in libraries)
            options.file.write_text("".join(json.dumps(line) + "\n" for line in jobs))


if __name__ == "__main__":
    main()
