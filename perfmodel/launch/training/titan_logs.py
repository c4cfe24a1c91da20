"""torchtitan's logs."""

import math
import re
from datetime import datetime
from itertools import pairwise
from statistics import median

from perfmodel.files import read_data
from perfmodel.launch.job_file import JobFile
from perfmodel.launch.reading import CHECKPOINT, PER_REPLICA, Reading, Unknown
from perfmodel.launch.training.drafts import steady, uncoloured
from perfmodel.launch.training.logs import last_launch
from perfmodel.launch.training.titan_catalog import model_name
from perfmodel.launch.training.titan_flags import schedule_names
from perfmodel.launch.training.titan_options import POLICIES, samples

_STEP = re.compile(r"(?<!validate )\bstep: *(\d{1,12}) .{0,200}?\b[tw]ps: *(\d[\d,]{0,15}\.?\d*)")
_CLOCK = re.compile(r"(\d{4}-\d\d-\d\d \d\d:\d\d:\d\d),(\d{3})")
_OPENS = (
    r"torchtitan version:|Starting job:|Building .{0,20}device mesh with|capacity: .{1,80} with"
)
_IS_UP = r"with local batch size|tokens per train step"
_SIZES = {
    PER_REPLICA: r"\blocal batch size (\d{1,12})",
    "task.global_batch": r"\bglobal batch size (\d{1,12})",
    "task.seq_len": r"\b(?:sequence|maximum context) length (\d{1,12})",
    "model.hidden_size": r"Args\(.{0,400}?\bdim=(\d{1,12})",
    "model.num_hidden_layers": r"\bn_layers=(\d{1,12})",
    "model.num_attention_heads": r"\bn_heads=(\d{1,12})",
    "model.num_key_value_heads": r"\bn_kv_heads=(\d{1,12})",
    "model.vocab_size": r"\bvocab_size=(\d{1,12})",
}
_TOKENS = {
    PER_REPLICA: r"(\d+) tokens per DP rank",
    "task.global_batch": r"(\d+) tokens per train step",
}
_SIGNS = (
    (r"Compiling each TransformerBlock", "task.compiled", True),
    (r"Float8 (\w+ )?training active|Swapped to Float8Linear|MXFP8Linear", "task.precision", "fp8"),
    (r"Float8 training active with recipe rowwise", "task.fp8_recipe", "rowwise"),
    (r"layers to MXFP8Linear", "task.fp8_recipe", "mxfp8"),
    (r"layers to NVFP4Linear", "task.precision", "fp4"),
    (r"Async (TP|Tensor Parallel)", "task.tp_overlap", True),
    (r"Applied CPU Offloading", "task.offload_params", True),
    (r"Applied CPU Offloading", "task.offload_optimizer", True),
    (r"Applied [FH]SDP", "task.zero", 3),
    (r"Applied DDP", "task.zero", 0),
)
_SPLITS_THE_MODEL = r"Applied .{0,30}(Tensor|Context) Parallel|pipeline schedule|PP rank \d"
_MOST_IDLE = 1.5  # wall time over the time that tps implies; two GPUs for a replica would make it 2


def read_torchtitan_log(file: JobFile) -> Reading | None:
    whole = uncoloured(file.text)
    if not (
        _STEP.search(whole) or re.search(f"Building .{{0,20}}device mesh with|{_IS_UP}", whole)
    ):
        return None
    # A paste may begin with the line that ends a start-up.
    opens = _OPENS if re.search(_OPENS, whole) else _IS_UP
    text = last_launch(file, opens, rf"{_IS_UP}|\b[tw]ps: ", lambda x: steady(_STEP.findall(x)))
    reading = Reading("torchtitan_log", {"task.framework": "torchtitan"}, {"task.type": "pretrain"})
    _read_start_up(text, reading)
    _read_recompute(text, reading)
    mesh = _mesh(text)
    if mesh:
        _read_mesh(mesh, reading)
    elif replicas := _replicas_alone(text, reading):
        reading.set("system.num_devices", replicas)
        file.notes.append(f"{file.path} has no mesh line; it is read as data parallelism alone")
    _read_pipeline(text, mesh.get("pp", 1), reading)
    _read_step_time(text, reading)
    return reading


def _read_start_up(text: str, reading: Reading) -> None:
    for key, pattern in _SIZES.items():
        if match := re.search(pattern, text):
            reading.set(key, int(match[1]) or None)
    for key, pattern in _TOKENS.items():
        if match := re.search(rf"\b{pattern}", text):
            reading.set(key, samples(match[1], reading.get("task.seq_len")))
    if "tokens per train step" in text:  # 0.4 logs none of these, and its recipes have all three
        usual = {"task.compiled": True, "task.attention": "flash3", "task.fused_loss": True}
        reading.defaults |= usual
    for pattern, key, value in _SIGNS:
        if re.search(pattern, text):
            reading.set(key, value)
    if match := re.search(r"Building (\w+) (\d\S*)(?: with \w*Args|\s*$)", text, re.MULTILINE):
        reading.set(CHECKPOINT, model_name(match[1], match[2]))
    if match := re.search(r"capacity: (.{1,80}?) with (\d+\.?\d*) ?GiB", text):
        reading.set("system.gpu", _gpu(match[1], float(match[2])))


def _read_recompute(text: str, reading: Reading) -> None:
    if match := re.search(r"Applied (\w+) (?:activation checkpointing|to \d+ transformer)", text):
        policy = POLICIES.get(match[1], Unknown(match[1]))
        if "Save patterns: ['*'], recompute patterns: none" in text:
            policy = "modules"
        is_vague = match[1] == "selective"
        reading.set("task.recompute", Unknown("selective: per_op or half") if is_vague else policy)


def _mesh(text: str) -> dict[str, int]:
    if match := re.search(r"device mesh with parallelism: (.*)", text):
        sizes = re.findall(r"(\w+)=(\d{1,9})", match[1])
    elif match := re.search(r"device mesh with [\[(](.{0,200}?)[\])], [\[(](.*?)[\])]", text):
        axes, degrees = re.findall(r"\w+", match[1]), re.findall(r"\d{1,9}", match[2])
        sizes = list(zip(axes, degrees, strict=False))
    else:
        return {}
    return {"pp": 1} | {axis: max(int(size), 1) for axis, size in sizes}


def _read_mesh(mesh: dict[str, int], reading: Reading) -> None:
    devices = math.prod(size for axis, size in mesh.items() if axis not in ("ep", "etp"))
    tp, cp, pp = (mesh.get(axis, 1) for axis in ("tp", "cp", "pp"))
    reading.stated |= {"system.num_devices": devices, "task.tp": tp, "task.cp": cp, "task.pp": pp}
    borrowed = Unknown("taken from dp, cp and tp") if "dp_shard_in_ep" in mesh else 1
    reading.set("task.ep", mesh.get("ep", borrowed))
    reading.set("task.etp", mesh.get("etp") if mesh.get("ep", 1) > 1 else None)
    shard = devices // (tp * pp * (copies := mesh.get("dp_replicate", 1)))
    reading.set("task.shard_degree", shard if copies > 1 and shard > 1 else None)
    reading.stated.pop("task.zero", None)  # the log does not say whether it reshards
    reading.defaults["task.zero"] = 0 if shard == 1 else 3 if pp == 1 else 2


def _replicas_alone(text: str, reading: Reading) -> int | None:
    """Return the replicas that the batches imply, unless each seems to take several GPUs."""
    batch, local, length = map(reading.get, ("task.global_batch", PER_REPLICA, "task.seq_len"))
    match = re.search(r"gradient accumulation steps (\d{1,9})", text)
    share = (local or 0) * (int(match[1]) if match else 1)
    if not (batch and share and length) or batch % share or re.search(_SPLITS_THE_MODEL, text):
        return None
    rate, wall_s = steady(_STEP.findall(text)), _wall_step_s(text)
    if rate and wall_s and share * length / rate > _MOST_IDLE * wall_s:
        return None
    return int(batch // share)


def _wall_step_s(text: str) -> float | None:
    """Return a step's time by the clock at the start of each line."""
    times = {}
    for line in text.splitlines():
        if (step := _STEP.search(line)) and (clock := _CLOCK.search(line)):
            try:
                times[int(step[1])] = datetime.fromisoformat(f"{clock[1]}.{clock[2]}")
            except ValueError:
                return None
    pairs = pairwise(sorted(times.items()))
    steps_s = [
        (end - start).total_seconds() / (last - first) for (first, start), (last, end) in pairs
    ]
    return median(steps_s) if steps_s else None


def _read_pipeline(text: str, pp: int, reading: Reading) -> None:
    local = reading.get(PER_REPLICA)
    match = re.search(r"schedule (\w+) with ([1-9]\d{0,8}) microbatches and (\d{1,9}) stages", text)
    ours = {theirs: name.removeprefix("looped_") for name, theirs in schedule_names().items()}
    if pp == 1 and not match:
        reading.set("task.micro_batch", local)
    elif match and local and pp > 1:
        reading.set("task.micro_batch", max(local // int(match[2]), 1))
        reading.set("task.vpp", max(int(match[3]) // pp, 1))
        reading.set("task.pp_schedule", ours.get(match[1], Unknown(match[1])))
    else:
        for key in ("task.micro_batch", "task.vpp", "task.pp_schedule"):
            reading.missing[key] = "the pipeline's settings are in the job's config"


def _read_step_time(text: str, reading: Reading) -> None:
    """Read the step's time from the tokens per second, which are each GPU's."""
    if not (rate := steady(_STEP.findall(text))):
        return
    keys = ("task.global_batch", "task.seq_len", "system.num_devices")
    batch, length, devices = map(reading.get, keys)
    if devices and batch and length:
        reading.set("measured.step_time_s", batch * length / (devices * rate))
    else:
        reading.missing["measured.step_time_s"] = "it follows from the batch and the number of GPUs"


def _gpu(name: str, gib: float) -> str:
    """Return the catalog's name for what the driver calls a GPU."""
    words = set(re.findall(r"[a-z0-9]+", name.lower()))
    words |= {"pcie" if "pcie" in words else "nvl" if "nvl" in words else "sxm"}
    words |= {f"{size}gb" for size in (16, 32, 40, 80, 96, 141) if 0.95 * size < gib <= size}
    words |= {"hbm2e"} if "96gb" in words else set()
    fitting = [gpu for gpu in read_data("gpus.toml") if set(gpu.split("-")) <= words]
    return max(fitting, key=len, default=Unknown(name))
