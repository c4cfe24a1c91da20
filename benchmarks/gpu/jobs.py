"""Training steps of Hugging Face models, and the JSON Lines of runs that describe them.

A step is Trainer's without its data loading: forward and backward for each micro-batch, clipping,
and fused AdamW. Each job is measured in a process of its own, so that none inherits another's
cached memory, loaded kernels or profiler.
"""

import json
import multiprocessing
import os
import tempfile
import tomllib
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # else imports start CUDA, which cannot fork

import peft
import torch
import transformers
from harness import CARD, DEVICE_NAME, GPU, Row

CONFIGS = tomllib.loads(Path(__file__).with_name("models.toml").read_text())
CLASSES = {name: getattr(transformers, c["architectures"][0]) for name, c in CONFIGS.items()}
SOFTWARE = ", ".join(f"{x.__name__} {x.__version__}" for x in (torch, transformers, peft))
LORA_RANK = 16


class Job(NamedTuple):
    """`recipe` is `bf16` (weights, gradients and AdamW's state), `amp` (fp32 under bf16 autocast),
    or `lora` or `lora-qv` (fp32 adapters on a bf16 base, under autocast)."""

    model: str
    recipe: str
    seq_len: int  # 0 for images
    micro_batch: int
    passes: int = 1
    recompute: bool = False

    @property
    def name(self) -> str:
        sizes = f"s{self.seq_len}-b{self.micro_batch}-m{self.passes}"
        return f"{self.model}-{self.recipe}-{sizes}{'-recompute' if self.recompute else ''}"

    @property
    def task(self) -> Row:
        """Return the job as perfmodel's task."""
        lora = {"type": "finetune", "lora_rank": LORA_RANK}
        recipes: dict[str, Row] = {
            "bf16": {"master_weights": False, "grad_dtype": "bf16"},
            "amp": {},
            "lora": lora,
            "lora-qv": lora | {"lora_targets": ["q", "v"]},
        }
        return {
            "framework": "hf",
            **recipes[self.recipe],
            **({"seq_len": self.seq_len} if self.seq_len else {}),
            "micro_batch": self.micro_batch,
            "global_batch": self.micro_batch * self.passes,
            "recompute": "full" if self.recompute else "none",
        }


class Training:
    """A job's model, optimizer and random batch on the GPU."""

    def __init__(self, job: Job) -> None:
        self.job = job
        config = transformers.AutoConfig.for_model(**CONFIGS[job.model], use_cache=False)
        dtype = torch.float32 if job.recipe == "amp" else torch.bfloat16
        with torch.device("cuda"):
            model = CLASSES[job.model]._from_config(config, dtype=dtype)
            if job.recompute:
                model.gradient_checkpointing_enable()
            if job.recipe.startswith("lora"):
                targets = ["q_proj", "v_proj"] if job.recipe == "lora-qv" else "all-linear"
                adapters = peft.LoraConfig(r=LORA_RANK, target_modules=targets)
                model = peft.get_peft_model(model, adapters)
            if job.seq_len:
                self.inputs = torch.randint(config.vocab_size, (job.micro_batch, job.seq_len))
                self.labels = self.inputs
            else:
                self.inputs = torch.randn(job.micro_batch, 3, config.image_size, config.image_size)
                self.labels = torch.randint(config.num_labels, (job.micro_batch,))
        self.model = model.train()
        self.trained = [weight for weight in model.parameters() if weight.requires_grad]
        self.optimizer = torch.optim.AdamW(self.trained, 1e-5, fused=True)

    def forward(self) -> torch.Tensor:
        with torch.autocast("cuda", torch.bfloat16, enabled=self.job.recipe != "bf16"):
            return self.model(self.inputs, labels=self.labels).loss

    def step(self) -> None:
        for _ in range(self.job.passes):
            self.forward().backward()
        torch.nn.utils.clip_grad_norm_(self.trained, 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()


def chrome_trace(profiler: torch.profiler.profile) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "trace.json"
        profiler.export_chrome_trace(str(path))
        return json.loads(path.read_text())


def write_runs(path: Path, jobs: Sequence[Job], measure: Callable[[Job], Row]) -> None:
    """Write a line for each job; report and skip one that fails."""
    with path.open("w", buffering=1) as file:
        for job in jobs:
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
                try:
                    measured = process.submit(measure, job).result()
                except torch.OutOfMemoryError:
                    measured = {"oom": True}
                except RuntimeError:  # no kernel for the shape
                    print(f"skipped {job.name}\n{traceback.format_exc(limit=-2)}", flush=True)
                    continue
            line = {
                "id": job.name,
                "source": f"{CARD}-transformers",
                "model": CONFIGS[job.model],
                "system": {"gpu": GPU, "num_devices": 1},
                "task": job.task,
                "measured": measured,
                "note": f"{DEVICE_NAME}; {SOFTWARE}",
            }
            print(json.dumps(line), file=file)
            print(job.name, measured.get("step_time_s", "out of memory"), flush=True)
