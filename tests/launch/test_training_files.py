"""torchtitan's recipes, and both frameworks' logs. Expected values are from their source."""

import pytest

import perfmodel as pm
from perfmodel.report import launch_flags

TRAIN = "torchrun --nnodes 2 --nproc_per_node 8 -m torchtitan.train"
RECIPES = """
from torchtitan.config.transform import apply_transforms, AsyncTensorParallelTransform
from torchtitan_recipes.models.llama3 import llama3_8b
from elsewhere import pick_tp, tweak

LENGTH = 2 * 4096

def _base(tp=2):
    config = llama3_8b(seq_len=LENGTH)
    config.parallelism.tensor_parallel_degree = tp
    config.training.num_tokens_per_train_step = 64 * config.model.max_context_length
    return config

def mine():
    config = _base(tp=4)
    config.activation_remat = None
    config.training.cuda_graph_per_microbatch_group = True
    return apply_transforms(config, [AsyncTensorParallelTransform(enable_sequence_parallel=True)])

def computed():
    return _base(pick_tp())

def branching():
    config = _base()
    if pick_tp():
        config.parallelism.tensor_parallel_degree = 8
    return config

def handed_on():
    config = _base()
    tweak(config)
    return config

def endless():
    return endless()
"""


@pytest.fixture
def imported(tmp_path):
    def run(text, name="job.sh"):
        (tmp_path / "recipes.py").write_text(RECIPES)
        (tmp_path / name).write_text(text)
        return pm.import_job(tmp_path / name)

    return run


def has(keys, **wanted):
    return {key: keys.get(key) for key in wanted} == wanted


def test_a_command_of_0_3_starts_from_its_recipe(imported):
    line = "NGPU=8 MODULE=llama3 CONFIG=llama3_8b ./run_train.sh --training.local_batch_size 2"
    job = imported(line)
    assert has(job.task, seq_len=8192, recompute="per_op", global_batch=16, fused_loss=True)
    assert not job.ignored
    assert imported(f"{line} activation-checkpoint:full").task["recompute"] == "full"


def test_a_recipe_that_is_not_found_leaves_its_settings_missing(imported):
    job = imported(f"{TRAIN} --module llama3 --config mine --training.local_batch_size 2")
    assert {"task.seq_len", "task.recompute", "task.tp"} <= set(job.missing)


def test_a_recipe_is_followed_through_its_helpers(imported):
    job = imported(f"{TRAIN} --module recipes --config mine")
    assert has(job.task, tp=4, tp_overlap=True, seq_len=8192, micro_batch=1, global_batch=64)
    assert has(job.task, recompute="none", attention="flash3", compiled=True)
    assert job.ignored == ["training.cuda-graph-per-microbatch-group True"]
    assert job.configs(system="h100-sxm")[0].name == "llama3-8b"


@pytest.mark.parametrize("function", ["computed", "branching", "handed_on", "endless", "absent"])
def test_what_a_recipe_computes_is_missing(imported, function):
    assert "task.tp" in imported(f"{TRAIN} --module recipes --config {function}").missing


@pytest.mark.parametrize("attention", ["flash2", "flash3"])
def test_an_emitted_recipe_is_the_job_that_was_priced(imported, attention):
    task = {"seq_len": 4096, "global_batch": 64, "zero": 3, "attention": attention}
    task |= {"pp": 4, "pp_layers": [9, 7, 8, 8]}
    system = {"gpu": "h100-sxm", "num_devices": 16}
    result = pm.simulate("llama3-8b", system, task)
    launch = launch_flags(result, "torchtitan")
    for job in (imported(f"{TRAIN} {launch}"), imported(launch.document, "saved.py")):
        assert has(job.task, **task)
        assert not job.ignored
        assert pm.simulate(*job.configs(system=system)).step_time_s == result.step_time_s


def titan_steps(tps, seconds=None, first=1):
    return "".join(
        (f"2026-01-01 10:00:{seconds * n:02},000 - " if seconds else "")
        + f"step: {n:2}  loss:  9.0  memory: 40.00GiB(50.00%)  tps: {tps:,}  mfu: 40%\n"
        for n in range(first, first + 4)
    )


def test_a_log_of_0_4_counts_tokens(imported):
    job = imported(
        "Building device mesh with parallelism: pp=2, dp_replicate=1, dp_shard=4, cp=1, tp=2\n"
        "Applied FullActivationRematConfig to 8 transformer blocks. Save patterns: none\n"
        "Using pipeline schedule Interleaved1F1B with 4 microbatches and 4 stages.\n"
        "Trainer is initialized with 32768 tokens per DP rank, 262144 tokens per train step, "
        "gradient accumulation steps 2, maximum context length 4096, total steps 9 (warmup 2)\n"
        f"{titan_steps(8192)}validate step:  4  loss: 9.0  memory: 9.00GiB(9%)  tps: 30,000\n"
        "validate step:  3  loss: 9.0  memory: 9.00GiB(9%)  tps: 30,000\n",
        "job.log",
    )
    assert has(job.task, seq_len=4096, global_batch=64, micro_batch=2, vpp=2, recompute="full")
    assert job.measured == {"step_time_s": 2.0}


BATCHES = (
    "Trainer is initialized with local batch size 2, global batch size 32, "
    "gradient accumulation steps 4, sequence length 1024, total steps 9\n"
)


def test_a_log_with_no_mesh_line_gives_its_gpus_unless_its_clock_denies_them(imported):
    job = imported(BATCHES + titan_steps(1024, seconds=8), "job.log")
    assert (job.system["num_devices"], job.measured["step_time_s"]) == (4, 8.0)
    # Each replica has two GPUs here, so a step takes half as long as one GPU's rate implies.
    job = imported(BATCHES + titan_steps(1024, seconds=4), "job.log")
    assert "system.num_devices" in job.missing
    assert not job.measured


def megatron_launch(tp, steps, ms):
    keys = {"bf16": True, "global_batch_size": 128, "tensor_model_parallel_size": tp}
    dump = "".join(f"  {key} ........ {value}\n" for key, value in keys.items())
    line = " iteration {}/ 999 | elapsed time per iteration (ms): {} | global batch size: 128 |\n"
    head = f"using world size: 64\n---- arguments ----\n{dump}---- end of arguments ----\n"
    return head + "".join(line.format(step, ms) for step in steps)


def titan_launch(tp, steps, ms):
    mesh = f"Building device mesh with parallelism: pp=1, dp_shard={8 // tp}, tp={tp}\n"
    policy = "Applied FullAC activation checkpointing\n" if tp == 8 else ""
    lines = titan_steps(4096 * 1000 // ms, first=steps[0]) if steps else ""
    return 2 * mesh + policy + 2 * BATCHES + lines  # from two ranks


@pytest.mark.parametrize("launch", [megatron_launch, titan_launch])
def test_the_launches_of_a_restarted_log_stay_apart(imported, launch):
    first, second = launch(8, range(1, 50), 8000), launch(2, range(50, 54), 4000)
    for text in (first + second, first + second + launch(4, [], 1), launch(8, [], 1) + second):
        job = imported(text, "job.log")
        assert (job.task["tp"], job.measured["step_time_s"]) == (2, 4.0)
        assert job.task.get("recompute", "none") == "none"
        assert any("launches" in note for note in job.notes)


def test_a_megatron_script_names_only_what_may_bear_on_speed(imported):
    job = imported(
        "NCCL_ALGO=Ring torchrun --nproc_per_node 8 pretrain_gpt.py --bf16 --seq-length 4096 "
        "--lr 3e-4 --save out --log-interval 1 --data-path a --no-rope-fusion --our-new-kernel 2"
    )
    assert sorted(job.ignored) == ["NCCL_ALGO=Ring", "no-rope-fusion", "our-new-kernel 2"]
