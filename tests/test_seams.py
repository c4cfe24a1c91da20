"""Extensions written with public names alone, against sums worked by hand."""

import pickle
from dataclasses import dataclass, replace

import numpy as np
import pytest

import perfmodel as pm
from perfmodel.costs.base import CostModel
from perfmodel.costs.collectives import Transfer
from perfmodel.engine.pipeline_schedules import Pass, PipelineSchedule, register_schedule
from perfmodel.lowering.data_parallel import CommPolicy, register_policy
from perfmodel.lowering.part import LoweredPart, lower
from perfmodel.models import Block, Layer, Linear, Model, Table, dense, embedding, head, mlp, tables
from perfmodel.models.parts import Part, State
from perfmodel.operations import Gemm, MemoryPass
from perfmodel.program import Run

H = 1024
TRAIN = {"global_batch": 16, "seq_len": 2048}
SERVE = {"input_len": 1000, "output_len": 100, "batch": 8}


@dataclass(frozen=True)
class Recurrence(Part):
    width: int
    size: int
    params: int = 512

    def flops(self, lengths):
        return 4.0 * self.width * self.size

    def state(self, lengths, ranks):
        return State(self.width * self.size / ranks, "fp32")


@lower.register
def _(part: Recurrence, context):
    rows, width = context.tokens, part.width * context.share
    scan, decay = (Run(Gemm(x, rows, width, 2 * part.size, "bf16")) for x in ("scan", "decay"))
    return LoweredPart([scan], [scan], [decay], saved={"states": rows * width * 4})


def language_model(*core):
    mixer = Layer(
        "attention", H, H, (Linear("in", H, H, "column"), *core, Linear("o", H, H, "row"))
    )
    body = Block("body", (mixer, mlp(H, 4 * H)), 8, depth=1)
    blocks = Block("emb", (embedding(8192, H),)), body, Block("head", (head(H, 8192, None),))
    return Model(blocks, {"seq_len": 2048})


RECURRENT = language_model(Recurrence(H, 16))
LLAMA = pm.load_model("llama3-8b")
TOWER = pm.load_model("vit-b16").blocks[:2]
VISION = Model((*TOWER, *LLAMA.blocks), {**LLAMA.sample, "image_size": 224})


class GPipe(PipelineSchedule):
    def time_s(self, times):
        others_s = times.all_stages_s - times.slowest_s
        return times.microbatches * times.slowest_s + others_s / times.interleaving

    def in_flight(self, stage, pp, vpp, microbatches):
        return microbatches * vpp

    def order(self, stage, pp, vpp, microbatches):
        each = [(chunk, n) for chunk in range(vpp) for n in range(microbatches)]
        back = [(vpp - 1 - chunk, n) for chunk, n in each]
        return [Pass("forward", *x) for x in each] + [Pass("backward", *x) for x in back]


class WeightsLast(GPipe):
    """The pipeline fills and drains without its weight gradients."""

    def time_s(self, times):
        filling_s = times.part_s("forward") + times.part_s("input_gradient")
        return times.microbatches * times.slowest_s + (times.stages - 1) * filling_s

    def order(self, stage, pp, vpp, microbatches):
        phases = "forward", "input_gradient", "weight_gradient"
        return [Pass(phase, 0, n) for phase in phases for n in range(microbatches)]


register_schedule("test_gpipe", GPipe)
register_schedule("test_weights_last", WeightsLast)


@dataclass(frozen=True)
class Flat(CostModel):
    share: float

    def kernel_s(self, op):
        return op.flops / (self.share * self.system.gpu.peak_flops("bf16"))

    def transfer(self, op):
        far = self.crosses_nodes(op)
        rate = np.where(far, self.system.nic_bytes_per_s, self.system.scaleup_bytes_per_s)
        return Transfer(op.wire_bytes / rate, far)

    def host_s(self, op):
        return 0.0


@pytest.mark.parametrize(
    ("model", "task", "keys"),
    [
        (RECURRENT, TRAIN, {}),
        (RECURRENT, SERVE, {}),
        (VISION, TRAIN, {}),
        (VISION, SERVE, {}),
        ("gpt2", TRAIN | {"pp_schedule": "test_gpipe"}, {}),
        ("gpt2", TRAIN, {"cost_model": Flat(0.5)}),
        ("gpt2", SERVE, {"cost_model": Flat(0.5)}),
    ],
)
def test_a_sweep_and_a_search_agree_with_simulate(model, task, keys):
    over = {"task.tp": [1, 2], "task.pp": [1, 2, 4]}
    for row in pm.sweep(model, "h100-8", task, over, **keys).to_dict("records"):
        one = pm.simulate(model, "h100-8", task | {x[5:]: row[x] for x in over}, **keys)
        assert row["step_time_s"] == pytest.approx(one.step_time_s)
        assert row["peak_memory_bytes"] == pytest.approx(one.peak_memory_bytes)
    fixed = task | {"cp": 1, "zero": 1} if task is not SERVE else task
    best, every = (pm.search(model, "h100-8", fixed, top=top, **keys) for top in (1, None))
    won = pm.simulate(model, "h100-8", best.attrs["task"], **keys)
    assert won.samples_per_s == pytest.approx(every.samples_per_s.max())


def test_a_recurrent_part_counts_and_holds_its_state_whatever_the_length():
    plain, own = (pm.inspect_model(x) for x in (language_model(), RECURRENT))
    assert own["params"] - plain["params"] == 8 * 512
    assert own["forward_flops"] - plain["forward_flops"] == 8 * 2048 * 4 * H * 16
    assert own["kv_bytes_per_token"] == 0
    short, long = (pm.simulate(RECURRENT, "h100-8", SERVE | {"input_len": n}) for n in (10, 5000))
    assert short.kv_bytes_per_request == long.kv_bytes_per_request == 8 * H * 16 * 4
    assert short.max_batch == long.max_batch < 8 * 80e9 / (8 * H * 16 * 4)


def test_a_parts_saved_tensors_and_weight_gradient_follow_the_task():
    plain, own = (pm.simulate(x, "h100-8", TRAIN) for x in (language_model(), RECURRENT))
    extra = own.memory_bytes["activations"] - plain.memory_bytes["activations"]
    assert extra == pytest.approx(8 * 2048 * H * 4)
    assert own.params_per_device - plain.params_per_device == 8 * 512
    frozen = pm.simulate(RECURRENT, "h100-8", TRAIN | {"type": "finetune", "freeze": ["body"]})
    assert {"scan", "decay"} <= set(own.operations.name)
    assert {"scan", "decay"} & set(frozen.operations.name) == {"scan"}


def test_a_model_with_no_state_is_limited_by_the_tokens_of_a_step():
    assert pm.simulate(language_model(), "h100-8", SERVE | {"tp": 8}).max_batch == 8192


@pytest.mark.parametrize(("layers", "size_bytes"), [([6, 38], 197 * 768 * 2), ([22, 22], 2**24)])
def test_a_pipeline_sends_the_tensor_at_its_boundary(layers, size_bytes):
    rows = pm.simulate(VISION, "h100-8", TRAIN | {"pp": 2, "pp_layers": layers}).operations
    assert set(rows[rows.name == "stage output"].bytes) == {size_bytes}


def test_a_tower_runs_once_for_a_prompt_and_holds_no_cache():
    text, both = (pm.simulate(x, "h100-8", SERVE | {"mode": "static"}) for x in (LLAMA, VISION))
    assert both.phases["decode"].step_time_s == pytest.approx(text.phases["decode"].step_time_s)
    assert both.kv_bytes_per_request == text.kv_bytes_per_request == 1100 * 131072
    flops = [(x.operations.flops * x.operations["count"]).sum() * 100 for x in (text, both)]
    tower = pm.inspect_model(Model(TOWER, {"image_size": 224}))["forward_flops"]
    assert flops[1] - flops[0] == pytest.approx(tower, rel=1e-6)


def test_a_block_says_in_which_phase_it_runs():
    words, body, logits = LLAMA.blocks
    extra = replace(body, name="extra", phase="prefill")
    task = SERVE | {"mode": "static"}
    text, both = (
        pm.simulate(x, "h100-8", task)
        for x in (LLAMA, Model((words, extra, body, logits), LLAMA.sample))
    )
    assert both.tpot_ms == pytest.approx(text.tpot_ms)
    assert both.ttft_ms == pytest.approx(2 * text.ttft_ms, rel=0.03)


EVEN = {**pm.load_model("llama2-7b").config, "vocab_size": 128}
PIPELINE = {"global_batch": 16, "pp": 8, "seq_len": 4096}


def test_gpipe_keeps_every_micro_batch_and_takes_as_long_as_1f1b():
    usual, own = (
        pm.simulate(EVEN, "h100-8", PIPELINE | {"pp_schedule": x}) for x in ("1f1b", "test_gpipe")
    )
    assert own.step_time_s == pytest.approx(usual.step_time_s)
    assert own.timeline.end_s == pytest.approx(own.step_time_s, rel=0.01)
    held = [x.stages[0].memory_bytes["activations"] for x in (usual, own)]
    assert held[1] / held[0] == pytest.approx(16 / 8, rel=0.01)


def test_a_schedule_may_defer_the_weight_gradients():
    own, whole = (
        pm.simulate(EVEN, "h100-8", PIPELINE | {"pp_schedule": x})
        for x in ("test_weights_last", "test_gpipe")
    )
    assert 0.6 < own.bubble_s / whole.bubble_s < 0.8  # a little under a third of a pass is theirs
    assert own.timeline.end_s == pytest.approx(own.step_time_s, rel=0.02)


def test_a_flat_cost_model_gives_its_own_mfu():
    alone = {"gpu": "h100-sxm", "num_devices": 1}
    result = pm.simulate(
        "llama3-8b", alone, {"global_batch": 1, "framework": "other"}, cost_model=Flat(0.5)
    )
    assert result.mfu == pytest.approx(0.5)
    low_s, high_s = result.step_time_range_s
    assert result.cost_model == "flat" and low_s < result.step_time_s < high_s


def test_conventions_may_be_given_inline_and_swept():
    over = {"task.framework.bucket_params": [40e6, 4e9]}
    times_s = pm.sweep("gpt2", "h100-8", TRAIN | {"framework": "megatron"}, over).step_time_s
    assert times_s[0] == pm.simulate("gpt2", "h100-8", TRAIN).step_time_s != times_s[1]
    ours = {"base": "vllm", "name": "ours", "memory_fraction": 0.8}
    stock, own = (pm.simulate("gpt2", "h100-8", SERVE | {"engine": x}) for x in ("vllm", ours))
    stated = pm.simulate("gpt2", "h100-8", SERVE | {"engine": "vllm", "memory_fraction": 0.8})
    assert own.framework == "ours" and own.max_batch == stated.max_batch < stock.max_batch


def test_a_policy_changes_what_data_parallelism_sends():
    class Halved(CommPolicy):
        def reduced_params(self, params, level):
            return super().reduced_params(params, level) / 2

    register_policy("test_halved", Halved)
    own = TRAIN | {"framework": {"base": "megatron", "comm_policy": "test_halved"}}
    sent = [pm.simulate("gpt2", "h100-8", x).domains["dp"].bytes for x in (TRAIN, own)]
    assert sent[1] == pytest.approx(sent[0] / 2)


@pytest.mark.parametrize("repeat", [1, 3])
def test_a_block_may_wait_for_the_tables_just_before_it(repeat):
    lookups = Block("emb", (tables(Table(10**6, 64, count=16)),), group="emb", tokens=lambda _: 1)
    top = Block("top", (dense(H, H),), repeat, "mlp", tokens=lambda _: 1, waits_for=("emb",))
    exchange = pm.simulate(Model((lookups, top)), "h100-8", {"global_batch": 65536}).domains["emb"]
    assert exchange.exposed_s == pytest.approx(exchange.time_s, rel=0.2)  # nothing runs beside it


def test_a_types_name_does_not_move_a_madmax_step():
    model = pm.load_model("dlrm_a")
    steps = [
        pm.simulate(x, "zionex_128", "dlrm_train") for x in (model, replace(model, type="Mine"))
    ]
    assert steps[0].step_time_s == steps[1].step_time_s


@pytest.mark.parametrize("task", [TRAIN | {"pp": 2, "qos": "auto"}, SERVE | {"pp": 2}])
def test_a_result_survives_pickling(task):
    result = pm.simulate("gpt2", "h100-8", task)
    end_s = result.timeline.end_s
    copy = pickle.loads(pickle.dumps(result))
    assert (copy.to_dict(), copy.timeline.end_s) == (result.to_dict(), end_s)
    assert copy.operations.equals(result.operations)


def test_inspect_takes_what_simulate_takes():
    assert pm.inspect_model(dict(LLAMA.config)) == pm.inspect_model("llama3-8b")


@dataclass(frozen=True)
class Stranger:
    params: int = 1


class Unlowered(Part):
    pass


class Bare(Part):
    pass


lower.register(Bare, lambda part, context: LoweredPart([MemoryPass("bare", 1.0)]))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (language_model(Stranger()), "derive your own from perfmodel.extend.Part"),
        (language_model(Unlowered()), "part Unlowered has no lowering"),
        (language_model(Bare()), r"write each as Run\(operation\)"),
        (Model((replace(TOWER[1], waits_for=("embs",)),)), "waits for 'embs', but no block"),
        (Model((replace(TOWER[1], phase="always"),)), "must be prefill, decode or both"),
        (Model((replace(TOWER[1], tokens=576),)), "tokens must be a function"),
        (Model(TOWER[1].layers), "must be a Block"),
    ],
)
def test_a_wrong_model_is_named(model, message):
    with pytest.raises(pm.ConfigError, match=message):
        pm.simulate(model, "h100-8", TRAIN)


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"time_s": lambda *_: None}, "time_s returned None"),
        ({"in_flight": lambda *_: -1}, "in_flight returned -1"),
        ({"order": lambda *_: [Pass("forward", 0, 0)]}, "once for each chunk and micro-batch"),
        ({"order": lambda *x: GPipe.order(*x)[::-1]}, "waits for itself"),
    ],
)
def test_a_wrong_schedule_is_named(methods, message):
    register_schedule("test_wrong", type("Wrong", (GPipe,), methods))
    with pytest.raises(pm.ConfigError, match=message):
        _ = pm.simulate("gpt2", "h100-8", TRAIN | {"pp": 2, "pp_schedule": "test_wrong"}).timeline


@pytest.mark.parametrize(
    ("keys", "cost_model", "message"),
    [
        ({}, Flat, "an instance of a CostModel"),
        ({}, type("Mute", (CostModel,), {"kernel_s": lambda *_: None})(), "returned None"),
        ({}, type("Terse", (CostModel,), {"transfer": lambda *_: 1.0})(), "return a Transfer"),
        ({"pp_schedule": "1f2b"}, None, "schedule '1f2b' is not known"),
        ({"framework": {"base": "megatron", "bucket_param": 1}}, None, "mean 'bucket_params'"),
        ({"framework": {"base": "vllm"}}, None, "base = 'vllm'"),
        ({"framework": {"fusion": "total"}}, None, "fusion = 'total'"),
        ({"framework": {"defaults": {"zero": 7}}}, None, "zero = 7"),
        ({"framework": {"comm_policy": "none"}}, None, "policy 'none' is not known"),
    ],
)
def test_a_wrong_cost_model_or_framework_is_named(keys, cost_model, message):
    with pytest.raises(pm.ConfigError, match=message):
        pm.simulate("gpt2", "h100-8", TRAIN | keys, cost_model=cost_model)


def test_a_schedule_must_be_whole_and_may_not_take_a_built_in_name():
    with pytest.raises(pm.ConfigError, match="must define in_flight, order, time_s"):
        register_schedule("test_empty", PipelineSchedule)
    with pytest.raises(pm.ConfigError, match="already registered"):
        register_schedule("1F1B", GPipe)
