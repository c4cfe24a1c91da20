"""Captures, against PyTorch's own counts on real tensors, and against their models' configs."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import perfmodel as pm
from perfmodel.capture import CaptureWarning

torch = pytest.importorskip("torch")
nn, functional = torch.nn, torch.nn.functional
pytestmark = pytest.mark.filterwarnings("error::perfmodel.capture.CaptureWarning")
GPU = {"gpu": "h100-sxm", "num_devices": 1}
STEPS = (Path(__file__).parents[1] / "counts" / "pytorch_steps.jsonl").read_text().splitlines()


class Code(nn.Module):
    def __init__(self, code, **modules):
        super().__init__()
        self.code = code
        for name, module in modules.items():
            self.add_module(name, module)

    def forward(self, *inputs):
        return self.code(self, *inputs)


def mlp():
    return nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64))


def convolutions(inputs, outputs):
    first, second = (nn.Conv2d(x, outputs, 3, padding=1) for x in (inputs, outputs))
    return nn.Sequential(first, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True), second)


def unet():
    def forward(self, x):
        skips = []
        for down in self.down:
            skips.append(down(x))
            x = functional.max_pool2d(skips[-1], 2)
        for widen, up in zip(self.widen, self.up, strict=True):
            x = up(torch.cat([widen(x), skips.pop()], 1))
        return x

    return Code(
        forward,
        down=nn.ModuleList([convolutions(3, 8), convolutions(8, 16)]),
        widen=nn.ModuleList([nn.ConvTranspose2d(16, width, 2, 2) for width in (16, 8)]),
        up=nn.ModuleList([convolutions(32, 16), convolutions(16, 8)]),
    )


def resnet():
    def block():
        return Code(lambda self, x: (x + self.path(x)).relu(), path=convolutions(8, 8))

    pool = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 10)
    return nn.Sequential(nn.Conv2d(3, 8, 7, 2), nn.Sequential(*(block() for _ in range(4))), *pool)


def tuned():
    module = nn.Sequential(mlp(), mlp(), mlp())
    module[0].requires_grad_(False), module[2].requires_grad_(False)
    return module


def train(model, batch=8, system=GPU, **keys):
    return pm.simulate(model, system, {"type": "pretrain", "global_batch": batch, **keys})


def flops(result):
    return result.operations.flops @ result.operations["count"]


@pytest.mark.parametrize(
    ("build", "shape"), [(unet, (3, 32, 32)), (resnet, (3, 37, 37)), (tuned, (64,))]
)
def test_a_capture_has_a_real_passs_flops_and_tensors_at_another_batch(build, shape):
    from torch.utils.flop_counter import FlopCounterMode

    module, saved = build(), {}
    before = {name: value.clone() for name, value in module.state_dict().items()}
    result = train(pm.from_torch(module, (torch.randn(1, *shape),)), 13, precision="fp32")
    assert all(value.equal(before[name]) for name, value in module.state_dict().items())
    assert all(weight.grad is None for weight in module.parameters())

    def keep(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    inputs = keep(torch.randn(13, *shape))
    with FlopCounterMode(display=False) as counter:
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
            loss = module(inputs).sum()  # what a loss saves counts as logits
        loss.backward()
    for weight in module.state_dict().values():
        saved.pop(weight.untyped_storage().data_ptr(), None)
    trained = sum(x.numel() for x in module.parameters() if x.requires_grad)
    assert flops(result) == counter.get_total_flops()
    assert result.mfu * result.mfu_peak_flops * result.step_time_s == pytest.approx(flops(result))
    assert result.details.saved_bytes == pytest.approx(sum(saved.values()), rel=0.005)
    assert result.params == sum(x.numel() for x in module.parameters())
    assert result.memory_bytes["optimizer"] == 8 * trained


def test_alike_submodules_are_one_block_and_a_pipeline_sends_the_skips():
    model = pm.from_torch(resnet(), torch.zeros(1, 3, 37, 37))
    assert [block.repeat for block in model.blocks if block.depth] == [4]
    model = pm.from_torch(unet(), torch.zeros(1, 3, 32, 32))
    ops = train(model, system=GPU | {"num_devices": 2}, pp=2, micro_batch=1).operations
    skips, widened = 8 * 32 * 32 + 16 * 16 * 16, 16 * 16 * 16
    assert set(ops.bytes[ops.name == "stage output"]) == {2 * (skips + widened)}


@pytest.mark.parametrize("kind", ["llama", "bert", "vit"])
def test_a_capture_agrees_with_its_config(kind):
    transformers = pytest.importorskip("transformers")
    job = next(x for x in map(json.loads, STEPS) if x["model"]["model_type"] == kind)
    config = transformers.AutoConfig.for_model(**job["model"])
    with torch.device("meta"):
        module = getattr(transformers, config.architectures[0])._from_config(config)
    tokens = torch.zeros(1, job["task"].get("seq_len", 1), dtype=torch.int64)
    model = pm.from_torch(module, torch.zeros(1, 3, 224, 224) if kind == "vit" else tokens)
    for keys in ({}, {"zero": 3}, {"recompute": "full"}, {"master_weights": False, "pp": 2}):
        keys |= {"framework": "pytorch", "micro_batch": 8, **model.sample}
        ours, theirs = (train(x, 128, "h100-8", **keys) for x in (model, job["model"]))
        assert flops(ours) == pytest.approx(flops(theirs), rel=0.02)
        assert ours.allocated_bytes == pytest.approx(theirs.allocated_bytes, rel=0.1)


def looped_experts(self, x):
    weights, picks = self.router(x).topk(2)
    y = torch.zeros_like(x)
    for index, expert in enumerate(self.experts):
        rows, slots = torch.where(picks == index)
        y.index_add_(0, rows, (expert(x[rows]) * weights[rows, slots, None]).to(y.dtype))
    return y


def experts():
    each = nn.ModuleList(mlp() for _ in range(8))
    return Code(
        lambda s, x: looped_experts(s, x.flatten(0, 1)), router=nn.Linear(64, 8), experts=each
    )


def test_looped_experts_are_named_and_get_top_k_of_the_tokens():
    with pytest.warns(CaptureWarning, match="looped experts"):
        model = pm.from_torch(experts(), torch.zeros(1, 16, 64))
    assert pm.inspect_model(model)["forward_flops"] == 16 * 2 * (64 * 8 + 2 * 2 * 64 * 256)


def unfused(self, x):
    return (self.a(x) @ x.mT).softmax(-1) @ x


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (nn.LSTM(64, 8, batch_first=True), "fallback code"),
        (Code(unfused, a=mlp()), "attention is unfused"),
        (Code(lambda s, x: s.a(x), a=mlp(), b=mlp()), r"\(50.0%\) got no gradient, in b\.N"),
        (Code(lambda s, x: torch.fft.fft(s.a(x).float()).real, a=mlp()), "cannot price aten._fft"),
        (Code(lambda s, x: -y if (y := s.a(x)).sum() > 0 else y, a=mlp()), "reads values"),
        (nn.TransformerEncoderLayer(64, 4, 64), "put the batch first"),
    ],
)
def test_what_would_mislead_is_warned_of_and_stays_with_the_model(module, message):
    with pytest.warns(CaptureWarning):
        model = pm.from_torch(module, torch.zeros(1, 30, 64))
    assert any(re.search(message, text) for text in train(model.config).warnings)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_modules_own_checkpoints_become_the_tasks_default(reentrant):
    from torch.utils.checkpoint import checkpoint

    def forward(self, x):
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=reentrant)
        return x

    with pytest.warns(CaptureWarning, match="checkpoints"):
        model = pm.from_torch(
            Code(forward, layers=nn.ModuleList([mlp(), mlp()])), torch.zeros(1, 64)
        )
    matmul = 2 * 8 * 64 * 256
    assert flops(train(model, recompute="none")) == 11 * matmul  # the input needs no gradient
    assert flops(train(model)) == 13 * matmul  # a layer's last matmul is not repeated


@pytest.mark.parametrize(
    "code",
    [
        lambda s, x: (s.a(x), s.b(x).mean()),
        lambda s, x: {"x": s.a(x).sum(), "y": s.b(x.cuda()).sum()},
    ],
)
def test_every_output_is_trained(code):
    result = train(pm.from_torch(Code(code, a=mlp(), b=mlp()).eval(), torch.zeros(1, 64)))
    assert result.memory_bytes["optimizer"] == 8 * result.params


@pytest.mark.parametrize(
    ("module", "inputs", "message"),
    [
        (len, torch.zeros(1), "takes a torch.nn.Module"),
        (mlp(), (), "example_inputs must be"),
        (mlp(), torch.zeros(1, 63), "failed on fake tensors"),
        (mlp().requires_grad_(False), torch.zeros(1, 64), "unfreeze"),
        (Code(lambda s, x: s.a(x.view(8, 64)), a=mlp()), torch.zeros(8, 64), "test_from_torch.py"),
        (Code(lambda s, x: sum(map(s.a, x)), a=mlp()), torch.zeros(8, 64), "loop over samples"),
        (nn.Embedding(9, 9, sparse=True), torch.zeros(1, 1).long(), "sparse gradients"),
    ],
)
def test_what_cannot_be_captured_is_refused_and_leaves_pytorch_as_it_was(module, inputs, message):
    with pytest.raises(pm.ConfigError, match=message):
        pm.from_torch(module, inputs)
    ones = torch.ones(1, 1, 2, 4)
    assert functional.scaled_dot_product_attention(ones, ones, ones).equal(ones)


def test_a_saved_capture_runs_without_pytorch(tmp_path):
    model = pm.from_torch(tuned(), {"input": torch.zeros(1, 64)})
    model.save(path := tmp_path / "mine.json")
    script = "import sys; sys.modules['torch'] = None; from perfmodel.cli import main; main()"
    job = "-m", path, "-s", "h100-sxm", "--set", 'task={"type": "pretrain", "global_batch": 8}'
    command = [sys.executable, "-c", script, "run", *job, "--json", "--no-figures"]
    printed = subprocess.run(command, capture_output=True, check=True).stdout
    assert json.loads(printed)["step_time_s"] == train(model).step_time_s


def test_the_manuals_example_runs(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "pytorch.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```py\n(.*?)```", page, re.DOTALL)[1], names := {})
    assert names["result"].fits and pm.load_model("mine.json").params == names["model"].params
