"""torchtitan's logs."""

import math
import re

from perfmodel.files import read_data
from perfmodel.launch.job_file import JobFile
from perfmodel.launch.reading import CHECKPOINT, PER_REPLICA, Reading, Unknown
from perfmodel.launch.training.drafts import steady, uncoloured

_STEP = re.compile(r"step: *(\d+) .*?\b[tw]ps: *(\d[\d,]*\.?\d*)")
_SIZES = {
    PER_REPLICA: r"local batch size (\d+)",
    "task.global_batch": r"global batch size (\d+)",
    "task.seq_len": r"sequence length (\d+)",
    "model.hidden_size": r"Args\(.*?\bdim=(\d+)",
    "model.num_hidden_layers": r"\bn_layers=(\d+)",
    "model.num_attention_heads": r"\bn_heads=(\d+)",
    "model.num_key_value_heads": r"\bn_kv_heads=(\d+)",
    "model.vocab_size": r"\bvocab_size=(\d+)",
}
_SIGNS = (
    (r"Applied (full|FullAC) activation", "task.recompute", "full"),
    (r"Applied selective activation", "task.recompute", Unknown("selective: per_op or half")),
    (r"Applied SelectiveAC activation", "task.recompute", "per_op"),
    (r"Compiling each TransformerBlock", "task.compiled", True),
    (r"Float8 (\w+ )?training active|Swapped to Float8Linear", "task.precision", "fp8"),
    (r"Float8 training active with recipe rowwise", "task.fp8_recipe", "rowwise"),
    (r"Async (TP|Tensor Parallel)", "task.tp_overlap", True),
    (r"Applied CPU Offloading", "task.offload_params", True),
    (r"Applied CPU Offloading", "task.offload_optimizer", True),
    (r"Applied [FH]SDP", "task.zero", 3),
    (r"Applied DDP", "task.zero", 0),
)


def read_torchtitan_log(file: JobFile) -> Reading | None:
    text = uncoloured(file.text)
    if not (
        _STEP.search(text) or re.search(r"Building .*device mesh with|with local batch size", text)
    ):
        return None
    reading = Reading("torchtitan_log", {"task.framework": "torchtitan"}, {"task.type": "pretrain"})
    for key, pattern in _SIZES.items():
        if found := re.search(pattern, text):
            reading.set(key, int(found[1]) or None)
    for pattern, key, value in _SIGNS:
        if re.search(pattern, text):
            reading.set(key, value)
    if found := re.search(r"Building (\w+ \S+) with \w*Args", text):
        reading.set(CHECKPOINT, found[1])
    if found := re.search(r"capacity: (.+?) with (\d+\.?\d*) ?GiB", text):
        reading.set("system.gpu", _gpu(found[1], float(found[2])))
    _read_mesh(_mesh(text), reading)
    _read_steps(text, reading)
    return reading


def _mesh(text: str) -> dict[str, int]:
    if found := re.search(r"device mesh with parallelism: (.*)", text):
        sizes = re.findall(r"(\w+)=(\d+)", found[1])
    elif found := re.search(r"device mesh with [\[(](.*?)[\])], [\[(](.*?)[\])]", text):
        sizes = list(zip(re.findall(r"\w+", found[1]), re.findall(r"\d+", found[2]), strict=False))
    else:
        return {}
    return {"pp": 1} | {axis: max(int(size), 1) for axis, size in sizes}


def _read_mesh(mesh: dict[str, int], reading: Reading) -> None:
    if mesh:
        devices = math.prod(size for axis, size in mesh.items() if axis not in ("ep", "etp"))
        tp, cp, pp = (mesh.get(axis, 1) for axis in ("tp", "cp", "pp"))
        reading.stated |= {
            "system.num_devices": devices,
            "task.tp": tp,
            "task.cp": cp,
            "task.pp": pp,
        }
        borrowed = Unknown("taken from dp, cp and tp") if "dp_shard_in_ep" in mesh else 1
        reading.set("task.ep", mesh.get("ep", borrowed))
        shard = devices // (tp * pp * (copies := mesh.get("dp_replicate", 1)))
        reading.set("task.shard_degree", shard if copies > 1 and shard > 1 else None)
        if shard > 1:
            reading.stated.pop("task.zero", None)  # the log does not say whether it reshards
            reading.defaults["task.zero"] = 3 if pp == 1 else 2
    if mesh.get("pp", 1) == 1:
        reading.set("task.micro_batch", reading.get(PER_REPLICA))
    else:
        for key in ("task.micro_batch", "task.vpp", "task.pp_schedule"):
            reading.missing[key] = "the pipeline's settings are in the job's TOML file"


def _read_steps(text: str, reading: Reading) -> None:
    """Tokens per second are each GPU's."""
    if not (rate := steady(_STEP.findall(text))):
        return
    get = reading.get
    batch, length, devices = (
        get("task.global_batch"),
        get("task.seq_len"),
        get("system.num_devices"),
    )
    if devices and batch and length:
        reading.set("measured.step_time_s", batch * length / (devices * rate))
    elif length and get(PER_REPLICA) and "accumulation" not in text:
        reading.set("measured.step_time_s", get(PER_REPLICA) * length / rate)
        reading.ignored.append(
            "the log has no mesh line; its step time assumes data parallelism alone"
        )
    else:
        reading.missing["measured.step_time_s"] = "it follows from the batch and the number of GPUs"


def _gpu(name: str, gib: float) -> str:
    """The catalog's name for what the driver calls a GPU."""
    words = set(re.findall(r"[a-z0-9]+", name.lower()))
    words |= {"pcie" if "pcie" in words else "nvl" if "nvl" in words else "sxm"}
    words |= {f"{size}gb" for size in (16, 32, 40, 80, 96, 141) if 0.95 * size < gib <= size}
    words |= {"hbm2e"} if "96gb" in words else set()
    fitting = [each for each in read_data("gpus.toml") if set(each.split("-")) <= words]
    return max(fitting, key=len, default=Unknown(name))
