import json
import random
from pathlib import Path

import pytest

import perfmodel as pm
from perfmodel.launch import launch_flags, serving
from perfmodel.launch.job_file import JobFile
from perfmodel.launch.table import command_options

ENGINES = ("vllm", "sglang", "lmdeploy")
READERS = serving.read_vllm, serving.read_sglang, serving.read_lmdeploy, serving.read_benchmark
LOAD = {"input_len": 1024, "output_len": 256, "batch": 64}


def read(file):
    file = JobFile(Path("job.sh"), file) if isinstance(file, str) else file
    (reading,) = filter(None, (reader(file) for reader in READERS))
    return reading


def emit(engine, model="llama3-8b", system="h100-8", **keys):
    return launch_flags(pm.simulate(model, system, {**LOAD, "engine": engine, **keys}), engine)


def flags(launch):
    return {name: " ".join(values) for name, values in command_options(launch.args).items()}


def test_reference_files_are_read_right(shared):
    folder = shared / "reference/jobs"
    for row in map(json.loads, (folder / "key.jsonl").read_text().splitlines()):
        if row["format"].startswith(ENGINES):
            reading = read(JobFile.read(folder / row["file"]))
            found = {key: reading.get(key) for key in row["expect"]}
            assert found == pytest.approx(row["expect"]), row["file"]


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("vllm serve m -tp 2 -dp 4", {"tp": 2, "dp": 4, "moe_tp": 8, "memory_fraction": None}),
        ("vllm serve m -q fp8 --max-model-len 32K", {"kv_cache": "bf16", "max_model_len": 32768}),
        ("vllm serve m --tensor-parallel 4 -ep --no-enable-expert-parallel", {"tp": 4, "ep": 1}),
        ("docker run --gpus all vllm/vllm-openai:latest --model m -pp 2", {"pp": 2}),
        ("vllm serve m-AWQ --dtype half --enable-eplb", {"weights": None, "redundant_experts": 0}),
        ("""vllm serve m -sc '{"num_speculative_tokens": 2}'""", {"speculative_tokens": 2}),
        ("sglang serve --tp 2 --dp 4 --max-running-requests 64", {"dp": 1, "max_num_seqs": 64}),
        (
            "sglang serve --tp 8 --attn-dp-size 4 --chunked-prefill-size 8192",
            {"max_num_tokens": 2048},
        ),
        ("lmdeploy serve api_server m --quant-policy 0", {"kv_cache": None, "kv_fraction": 0.8}),
        (
            "Max request concurrency: not set\nTraffic request rate: 4.0\nSuccessful requests: 10\n"
            "Total input tokens: 1000\nTotal generated tokens: 500",
            {"request_rate": 4.0, "input_len": 100, "output_len": 50, "batch": None},
        ),
    ],
)
def test_a_file_becomes_task_keys(text, wanted):
    reading = read(text)
    assert {key: reading.get(f"task.{key}") for key in wanted} == wanted


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("vllm serve m -tp $N", "system.num_devices"),
        ("vllm serve m --trust-remote-code $(cat more)", "task.tp"),
        ("vllm serve m --config absent.yaml", "task.tp"),
        ("vllm serve m --speculative-config {", "task.speculative_tokens"),
        ("sglang serve --tp 8 --ep 4", "task.ep"),
        ("sglang serve --attn-dp-size 0 --max-running-requests 8", "task.max_num_seqs"),
        ('{"completed": 0, "total_input_tokens": 0}', "task.input_len"),
    ],
)
def test_what_a_file_does_not_settle_is_missing(text, key):
    assert key in read(text).missing


def test_lmdeploy_takes_an_fp8_cache_only_on_pytorch():
    assert flags(emit("lmdeploy", weights="fp8"))["backend"] == "pytorch"


def test_deepep_buffer_holds_every_decode():
    launch = emit("sglang", "deepseek-v3", "h200-64", dp=32, ep=32, batch=64 * 279, mode="decode")
    assert int(launch.env["SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK"]) >= 279


@pytest.mark.parametrize(
    ("engine", "ep", "eplb"), [("vllm", 64, True), ("sglang", 64, True), ("sglang", 24, False)]
)
def test_experts_must_divide_by_ep(engine, ep, eplb):
    with pytest.raises(pm.ConfigError, match="does not divide the experts"):
        emit(engine, "deepseek-v3", "h200-64", dp=ep, ep=ep, enable_eplb=eplb)


def test_vllm_budget_holds_the_longest_request_and_all_sequences():
    whole = flags(emit("vllm", input_len=16000, chunked_prefill=False))
    assert int(whole["max-num-batched-tokens"]) >= int(whole["max-model-len"]) > 16000
    many = flags(emit("vllm", system={"gpu": "a100-sxm-80gb", "num_devices": 1}, max_num_seqs=4000))
    assert many["max-num-batched-tokens"] == "4000"


def test_two_batch_overlap_is_refused_on_a_dense_model():
    with pytest.raises(pm.ConfigError, match="enable_microbatch"):
        emit("sglang", tp=2, enable_microbatch=True)


def test_assumed_budget_and_fraction_are_written_out():
    vllm, sglang = flags(emit("vllm")), flags(emit("sglang"))
    assert vllm["max-num-batched-tokens"] == sglang["chunked-prefill-size"] == "8192"
    assert "gpu-memory-utilization" not in vllm  # it measures what is free, and says to give none
    assert flags(emit("vllm", year=2025))["gpu-memory-utilization"] == "0.9"
    assert float(sglang["mem-fraction-static"]) == pytest.approx(0.83, abs=0.005)


def test_a_prefill_pool_has_its_raised_fraction_and_takes_longer_requests():
    launch = emit("vllm", "llama3-70b", tp=2, mode="prefill", year=2025)
    assert float(flags(launch)["gpu-memory-utilization"]) > 0.9
    assert flags(launch).get("max-model-len", "auto") == "auto"
    assert not any("4 replicas" in note for note in launch.notes)


@pytest.mark.parametrize("engine", ENGINES)
def test_serve_proposes_only_what_the_engine_launches(engine):
    keys = {"input_len": 1024, "output_len": 16, "tpot_ms": 100, "engine": engine}
    plan = pm.serve("deepseek-v3", "h200-64", **keys)
    assert len(plan.best)
    for _, row in plan.best.iterrows():
        for pool in ("prefill", "decode") if row["pools"] == "separate" else (None,):
            launch_flags(pm.simulate("deepseek-v3", "h200-64", plan.task(row, pool)), engine)


def test_a_separate_prefill_pool_has_flags_that_batch_prompts():
    (note,) = (x for x in emit("vllm", prefill_gpus=2).notes if "prefill pool" in x)
    assert "start 2 replicas" in note
    assert "--max-num-seqs 1024" in note


def random_job(rng):
    model = rng.choice(["llama3-8b", "llama3-70b", "mixtral-8x7b", "deepseek-v3"])
    stage = rng.choice([8, 16] if model == "deepseek-v3" else [2, 4, 8])
    keys = {"tp": stage, "pp": rng.choice([1, 1, 2]), "weights": rng.choice(["bf16", "fp8"])}
    if "llama" not in model:
        dp, ep = rng.choice([1, 2, stage]), rng.choice([1, stage])
        keys |= {"dp": dp, "ep": ep, "tp": rng.choice([stage, stage // dp]) if ep > 1 else stage}
        keys |= {key: ep > 1 and rng.random() < 0.3 for key in ("enable_eplb", "enable_microbatch")}
    extras = {"kv_cache": "bf16", "max_num_tokens": 4096, "max_num_seqs": 8, "max_model_len": 9000}
    extras |= {"speculative_tokens": 2}
    return model, keys | {key: x for key, x in extras.items() if rng.random() < 0.25}


@pytest.mark.parametrize("engine", ENGINES)
def test_emitted_flags_read_back_as_the_same_prediction(engine):
    rng, tried = random.Random(0), 0
    for _ in range(40):
        model, keys = random_job(rng)
        mode = rng.choice(["concurrency", "offline", "static", "prefill", "decode"])
        load = {**LOAD, "mode": mode, "batch": rng.choice([8, 500]), "acceptance_rate": 0.7}
        try:
            result = pm.simulate(model, "h200-64", {**load, **keys, "engine": engine})
            line = str(launch_flags(result, engine))
        except pm.ConfigError:
            continue
        reading, tried = read(line), tried + 1
        found = reading.defaults | reading.stated
        task = {key[5:]: x for key, x in found.items() if key.startswith("task.")}
        again = pm.simulate(model, "h200-64", load | task)
        case = model, keys, load, line
        assert again.step_time_s == pytest.approx(result.step_time_s, rel=1e-5), case
        # A cap below the engine's own needs fewer graphs and logits, which the cache gains.
        assert again.fits >= result.fits, case
        assert again.max_batch >= min(result.max_batch, load["batch"]), case
        for part in ("weights", "kv_cache"):
            wanted = pytest.approx(result.memory_bytes[part], rel=1e-5)
            assert again.memory_bytes[part] == wanted or "max_model_len" in task["untuned"], case
    assert tried >= 15


def printed(*lines):
    totals = "Successful requests: 100\nTotal input tokens: 1000\nTotal generated tokens: 10100"
    return read("\n".join([totals, *lines]))


def test_a_benchmarks_labels_match_whole():
    reading = printed(
        "[12:00:01] Output token throughput (tok/s): 874",
        "Peak output token throughput (tok/s): 1600",
        "Max reqeuest concurrency: 8",
    )
    assert (reading.get("measured.output_tokens_per_s"), reading.get("task.batch")) == (874, 8)


@pytest.mark.parametrize(
    ("cap", "rate", "wanted"),
    [
        (256, "inf", ("concurrency", 100, 100)),
        (256, 2, ("rate", None, 100)),
        (32, 2, ("rate", None, 100)),
        (32, 50, ("concurrency", 32, None)),
    ],
)
def test_a_benchmarks_cap_is_its_batch_only_if_it_is_reached(cap, rate, wanted):
    load = f"Maximum request concurrency: {cap}", f"Traffic request rate: {rate}"
    reading = printed(*load, "Mean TTFT (ms): 100", "Mean TPOT (ms): 10")
    assert tuple(reading.get(f"task.{key}") for key in ("mode", "batch", "num_requests")) == wanted


@pytest.mark.parametrize(
    "command", ["vllm serve m", "sglang serve --model-path m", "lmdeploy serve api_server m"]
)
def test_a_flag_is_read_or_has_no_bearing_or_is_named(command):
    assert read(f"{command} --trust-remote-code --nnodes 1").ignored == []
    assert read(f"{command} --a-newer-flag 3").ignored == ["a-newer-flag 3"]


def test_low_latency_dispatch_has_a_small_budget():
    command = "vllm serve m -dp 8 -ep --all2all-backend deepep_low_latency"
    assert read(command).get("task.max_num_tokens") == 256
    pool = {"model": "deepseek-v3", "system": "h200-64", "dp": 16, "ep": 16}
    for keys in {"mode": "decode"}, {"prefill_gpus": 32}:
        written = flags(emit("vllm", **pool, **keys))
        assert written["all2all-backend"] == "deepep_low_latency"
        assert written["max-num-batched-tokens"] == "256"


@pytest.mark.parametrize("engine", ENGINES)
def test_a_gpu_without_bf16_gets_fp16(engine):
    assert flags(emit(engine, "llama3.2-1b", {"gpu": "t4", "num_devices": 1}))["dtype"] == "float16"


def test_speculation_names_its_drafter():
    drafts = {"speculative_tokens": 2, "acceptance_rate": 0.7}
    mtp = {"model": "deepseek-v3", "system": "h200-64", "tp": 8, **drafts}
    assert json.loads(flags(emit("vllm", **mtp))["speculative-config"])["method"] == "mtp"
    assert flags(emit("lmdeploy", **mtp))["speculative-algorithm"] == "deepseek_mtp"
    for engine in ENGINES:
        launch = emit(engine, **drafts)
        assert "DRAFT_MODEL" in str(launch)
        assert any("replace DRAFT_MODEL" in note for note in launch.notes)
    alone = read("lmdeploy serve api_server m --speculative-num-draft-tokens 3")
    assert alone.get("task.speculative_tokens") is None


@pytest.mark.parametrize(("tag", "year"), [("v0.11.0", 2025), ("v0.19.1", 2026), ("latest", None)])
def test_an_images_tag_gives_the_year(tmp_path, tag, year):
    script = f"# was vllm/vllm-openai:v0.6.3\ndocker run vllm/vllm-openai:{tag} --model m"
    (tmp_path / "job.sh").write_text(script)
    assert pm.import_job(tmp_path / "job.sh").task.get("year") == year


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("vllm serve m --enable-prefix-caching", {}),
        ("vllm serve m --no-enable-prefix-caching", {"prefix_caching": False}),
        ("vllm serve m -tp 2 -dp 2 --kv-offloading-size 40", {"kv_offload_gib": 80}),
        (
            """vllm serve m --kv-transfer-config '{"kv_connector": "OffloadingConnector", """
            """"kv_connector_extra_config": {"cpu_bytes_to_use": 2147483648}}'""",
            {"kv_offload_gib": 2},
        ),
        ("sglang serve --disable-radix-cache", {"prefix_caching": False}),
        ("sglang serve --enable-hierarchical-cache", {"kv_offload_ratio": 2}),
        (
            "sglang serve --enable-hicache --hicache-ratio 3 --hicache-size 0",
            {"kv_offload_ratio": 3},
        ),
        ("sglang serve --tp 4 --enable-hicache --hicache-size 100", {"kv_offload_gib": 372.529}),
        ("sglang serve --hicache-size 100", {}),
        ("lmdeploy serve api_server m", {"prefix_caching": False}),
        ("lmdeploy serve api_server m --enable-prefix-caching", {"prefix_caching": True}),
    ],
)
def test_prefix_caching_and_offload_are_read(text, wanted):
    reading = read(text)
    keys = ("prefix_caching", "kv_offload_gib", "kv_offload_ratio")
    found = {key: x for key in keys if (x := reading.get(f"task.{key}")) is not None}
    assert (found, reading.ignored) == (wanted, [])


def test_prefix_caching_and_offload_are_written():
    chat = {"turns": 3, "num_requests": 6, "tp": 2, "max_num_seqs": 8}
    written = flags(emit("vllm", kv_offload_gib=200, **chat))
    assert (written["kv-offloading-size"], written["enable-prefix-caching"]) == ("200.0", "")
    assert "max-model-len" not in written  # which would refuse a longer conversation than the mean
    assert flags(emit("sglang", kv_offload_ratio=3, **chat))["hicache-ratio"] == "3.0"
    assert "disable-radix-cache" in flags(emit("sglang", prefix_caching=False, **chat))
    assert "enable-prefix-caching" in flags(emit("lmdeploy", **chat))
    with pytest.raises(pm.ConfigError, match="a host tier"):
        emit("lmdeploy", kv_offload_gib=200, **chat)
