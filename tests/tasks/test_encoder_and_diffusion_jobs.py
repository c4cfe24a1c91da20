"""Jobs of encoders, encoder-decoders and diffusion transformers."""

import pytest

import perfmodel as pm
from perfmodel.operations import Attention, Gemm
from perfmodel.results.breakdown import entries

T5, FLUX, WAN = "t5-v1.1-xxl", "flux.1-dev", "wan2.2-t2v-a14b"
MODELS = ["bert-base", "modernbert-base", T5, "dit-xl-2", FLUX, WAN]
LAYOUTS = [{"tp": 2}, {"pp": 4}, {"cp": 2}, {"cp": 4, "cp_kind": "all_to_all"}, {"zero": 3}]
TRAIN, INFER = {"global_batch": 8}, {"type": "inference", "global_batch": 8}
SERVE = {"mode": "static", "input_len": 512, "output_len": 128, "batch": 8}
TUNE = TRAIN | {"type": "finetune"}
DUAL = {"_class_name": "SD3Transformer2DModel", "dual_attention_layers": [0, 1, 2]}


def run(model, task):
    return pm.simulate(model, "h100-8", task)


def useful_flops(result):
    """Of one sample."""
    return result.mfu * 8 * result.details.system.gpu.peak_flops("bf16") / result.samples_per_s


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    "task", [TRAIN, INFER, TUNE | {"lora_rank": 8}, TUNE | {"freeze_layers": 4}], ids=str
)
def test_every_layout_runs(model, task):
    for layout in LAYOUTS:
        assert 0 < run(model, task | layout).mfu < 1


@pytest.mark.parametrize(
    ("model", "task", "key", "values"),
    [
        ("bert-base", TRAIN, "seq_len", [128, 512]),
        (T5, TRAIN, "output_tokens", [32, 512]),
        (T5, SERVE, "output_len", [32, 512]),
        (FLUX, INFER | {"zero": 3, "pp": 2}, "denoising_steps", [1, 28]),
        (DUAL, TRAIN, "image_size", [256, 1024]),
        (WAN, INFER, "frames", [1, 81]),
        (WAN, INFER, "seq_len", [1000, 32760]),
    ],
)
def test_a_sweep_agrees_with_single_runs(model, task, key, values):
    table = pm.sweep(model, "h100-8", task, {f"task.{key}": values})
    alone = [run(model, task | {key: value}).step_time_s for value in values]
    assert list(table["step_time_s"]) == pytest.approx(alone)
    assert alone[0] != alone[1]


@pytest.mark.parametrize("model", ["bert-base", T5, FLUX])
def test_a_search_finds_a_layout_and_a_result_says_how_far_to_trust_it(model):
    assert len(pm.search(model, "h100-8", TRAIN, top=1)) == 1
    assert any("no calibration run" in each for each in run(model, TRAIN).warnings)


@pytest.mark.parametrize("model", ["bert-base", "dit-xl-2", DUAL, FLUX, WAN], ids=str)
def test_the_kernels_do_the_flops_that_are_counted(model):
    done = 0.0
    for _, op, times, _ in entries(run(model, INFER | {"framework": "other"}).details.steps):
        if isinstance(op, Gemm):
            done += times * 2 * op.m * op.n * op.k * op.count
        elif isinstance(op, Attention):
            done += times * 2 * op.batch * op.heads * op.queries * op.keys * (op.qk_dim + op.v_dim)
    assert done == pytest.approx(pm.inspect_model(model)["forward_flops"])


def test_an_encoder_over_plain_ethernet():
    bert = {"model_type": "bert", "architectures": ["BertForMaskedLM"]}
    system = {"gpu": "v100-sxm-32gb", "num_devices": 8, "gpus_per_node": 4, "nic_gbps_per_gpu": 10}
    result = pm.simulate(bert, system, {"global_batch": 64, "precision": "fp16"})
    assert "dp traffic on the nic link" in result.bottleneck
    # Under autocast the weights, and so their gradients, stay in fp32.
    assert result.domains["dp"].bytes == pytest.approx(2 * 7 / 8 * 4 * result.params, rel=0.01)


@pytest.mark.parametrize("head", ["vocabulary", "labels", "none"])
def test_an_encoder_is_served_by_prefill_alone(head):
    model = {**pm.load_model("bert-base").config, "head": head}
    assert run(model, SERVE | {"mode": "prefill"}).kv_bytes_per_request == 0
    with pytest.raises(pm.ConfigError, match="generates no tokens"):
        run(model, SERVE)


def t5_flops(source, target):
    d, ffn = 4096, 10240
    encoder = source * (2 * (4 * d * d + 3 * d * ffn) + 4 * source * d)
    decoder = target * (2 * (6 * d * d + 3 * d * ffn) + 4 * (target / 2 + source) * d)
    return 24 * (encoder + decoder + source * 4 * d * d) + 2 * target * d * 32128


@pytest.mark.parametrize(
    ("task", "expected"),
    [
        (TRAIN | {"seq_len": 256}, 3 * t5_flops(256, 256)),
        (TRAIN | {"seq_len": 256, "output_tokens": 32}, 3 * t5_flops(256, 32)),
        (INFER | {"input_tokens": 256, "output_tokens": 32}, t5_flops(256, 32)),
        (SERVE, t5_flops(512, 128)),
        (SERVE | {"mode": "prefill"}, t5_flops(512, 1)),
    ],
)
def test_each_side_of_an_encoder_decoder_has_its_own_length(task, expected):
    assert useful_flops(run(T5, task)) == pytest.approx(expected)


def test_a_served_decoder_caches_the_source_and_its_own_tokens():
    result = run(T5, SERVE)
    assert result.kv_bytes_per_request == 24 * 2 * 4096 * 2 * (512 + 128)
    prefill, decode = (
        [op for _, op, _, each_s in entries([step]) if each_s > 0] for step in result.details.steps
    )
    assert {op.m for op in prefill if op.name == "kv"} == {512}
    assert {op.m for op in prefill if op.name == "qkv"} == {512, 1}
    assert {op.m for op in decode if isinstance(op, Gemm)} == {1}
    assert {op.keys for op in decode if isinstance(op, Attention)} == {512, 128 / 2 + 1}


def test_an_encoder_cannot_reuse_a_prefix():
    with pytest.raises(pm.ConfigError, match="prefix_hit_rate"):
        run(T5, SERVE | {"prefix_hit_rate": 0.5})


@pytest.mark.parametrize("model", [FLUX, WAN])
@pytest.mark.parametrize("layout", [{}, *LAYOUTS], ids=str)
def test_time_and_traffic_grow_with_the_passes(model, layout):
    one = run(model, INFER | layout)
    many = run(model, INFER | layout | {"denoising_steps": 10, "guidance_passes": 2})
    assert many.step_time_s == pytest.approx(20 * one.step_time_s, rel=0.01)
    assert many.peak_memory_bytes == one.peak_memory_bytes
    for name, domain in one.domains.items():
        assert many.domains[name].bytes == pytest.approx(20 * domain.bytes)


def test_a_pipeline_keeps_its_weights_gathered_between_passes():
    task = INFER | {"pp": 2, "zero": 3}
    one, many = (run(FLUX, task | {"denoising_steps": n}).domains["dp"].bytes for n in (1, 20))
    assert many == pytest.approx(one)


def test_training_takes_one_pass():
    result = run(FLUX, TRAIN | {"denoising_steps": 28})
    assert result.step_time_s == run(FLUX, TRAIN).step_time_s
    assert "denoising_steps has no effect on this job" in result.warnings


@pytest.mark.parametrize(
    ("model", "size", "tokens"),
    [
        ("dit-xl-2", {"image_size": 512}, 32 * 32),
        (FLUX, {"image_size": 512}, 32 * 32 + 512),
        (WAN, {"image_size": 480, "frames": 17}, 5 * 30 * 30),
    ],
)
def test_pixels_and_frames_make_tokens(model, size, tokens):
    stated = run(model, INFER | {"seq_len": tokens})
    assert run(model, INFER | size).step_time_s == stated.step_time_s
    assert stated.tokens_per_s is None


def test_a_diffusion_model_refuses_serving_keys_and_a_sequence_with_no_image():
    with pytest.raises(pm.ConfigError, match="is a diffusion model"):
        run(FLUX, SERVE)
    with pytest.raises(pm.ConfigError, match="prompt"):
        run(FLUX, INFER | {"seq_len": 512})
