"""Megatron's scripts, command lines and logs, and Megatron-DeepSpeed's."""

import re
from collections.abc import Sequence

from perfmodel.launch.job_file import JobFile
from perfmodel.launch.reading import Reading, agreed
from perfmodel.launch.shell import Command
from perfmodel.launch.table import Options, command_options, file_options, spelled, typed
from perfmodel.launch.training.drafts import drop, finished, steady, uncoloured
from perfmodel.launch.training.launchers import check_gpus, read_gpus
from perfmodel.launch.training.megatron_options import megatron_draft

_MARKS = {"tensor-model-parallel-size", "pipeline-model-parallel-size", "use-distributed-optimizer"}
_DUMPED = re.compile(r"(?:^|\s)(?:(\w+) \.+|(\w{47,}) ) +(\S.*?)\s*$")
_STEP = re.compile(r"iteration +(\d+)/.*?elapsed time per iteration \((m?s)\): *(\d+\.?\d*)")
_DEGREES = re.compile(r", (tensor-model|pipeline-model|context)-parallel[ -]size: *(\d+)")
# Keys that an excerpt of a dump leaves open, unless it has one of these names.
_TOLD_BY = {
    "task.tp": ("tensor-model-parallel-size",),
    "task.pp": ("pipeline-model-parallel-size",),
    "task.zero": ("use-distributed-optimizer", "zero-stage"),
    "task.precision": ("params-dtype", "bf16", "fp16"),
    "task.recompute": ("recompute-granularity", "checkpoint-activations"),
    "task.dp_overlap": ("overlap-grad-reduce",),
}


def read_megatron(file: JobFile) -> Reading | None:
    if file.data:
        return None
    text = uncoloured(file.text)
    dumped = _dumped(text)
    is_log = len(dumped.keys() & {*_MARKS, "micro-batch-size", "num-layers", "seq-length"}) > 1
    if is_log or "using world size:" in text or _STEP.search(text):
        return _read_log(file, text, dumped)
    readings = []
    for command in file.commands:
        if _is_megatron(command.words):
            reading = _read_options(file, command_options(command.words), "megatron_sh", command)
            read_gpus(command.words, text, reading)
            check_gpus(reading)
            readings.append(finished(reading))
    return agreed(readings) if readings else None


def _is_megatron(words: Sequence[str]) -> bool:
    names = command_options(words).keys()
    sized = len(names & {"micro-batch-size", "seq-length", "num-layers", "global-batch-size"}) > 1
    return bool(sized or names & _MARKS) and words[0] not in ("echo", "printf")


def _read_options(
    file: JobFile, options: Options, form: str, command: Command | None = None
) -> Reading:
    reading = megatron_draft(options, form)
    if not (reading.get("own.deepspeed") and (name := reading.get("own.deepspeed_config"))):
        return reading
    # The JSON's stage is the one that runs; the flag only repeats it.
    linked = file.linked(name, command)
    config = file_options(linked.data) if linked and "$" not in linked.text else {}
    if config:
        reading.set("task.zero", typed((config.get("zero-optimization.stage") or [0])[0], "int"))
        for key, own in (("optimizer", "optimizer"), ("params", "param")):
            device = config.get(f"zero-optimization.offload-{own}.device", ["none"])
            reading.set(f"task.offload_{key}", device != ["none"] or None)
    elif "own.stage" not in reading.stated:
        reading.missing["task.zero"] = f"it is in {name}, which could not be read"
    return reading


def _dumped(text: str) -> Options:
    options: Options = {}
    for line in text.splitlines():
        if found := _DUMPED.search(line):
            name, value = spelled(found[1] or found[2]), found[3]
            listed = value.startswith("[") and name != "moe-layer-freq"
            options[name] = (re.findall(r"[\w./+-]+", value) or ["None"]) if listed else [value]
    return options


def _read_log(file: JobFile, text: str, dumped: Options) -> Reading:
    lines = (line.split() for line in text.replace("\\\n", " ").splitlines() if " --" in line)
    echoed = next(([x.strip("'\"") for x in words] for words in lines if _is_megatron(words)), [])
    options = command_options(echoed) | dumped
    options |= {f"{axis}-parallel-size": [size] for axis, size in _DEGREES.findall(text)}
    given = {name: values for name, values in options.items() if values != ["None"]}
    reading = _read_options(file, given, "megatron_log")
    if not echoed and not (dumped and "end of arguments" in text and "- arguments -" in text):
        _keep_to_the_excerpt(reading, options, bool(dumped))
    read_gpus(echoed, "", reading)
    for key, pattern in (
        ("system.num_devices", r"(?:using world size|\bWORLD_SIZE|\bworld_size \.+) ?[:= ] *(\d+)"),
        ("task.global_batch", r"global batch size: *(\d+)"),
        ("model.vocab_size", r"padded vocab \(size: (\d+)"),
    ):
        # A ramp's batches are on their way to the stated one.
        if (found := re.findall(pattern, text)) and not (
            key == "task.global_batch" and key in reading.stated
        ):
            reading.missing.pop(key, None)
            reading.set(key, int(found[-1]))
            drop(reading, *["batch."] * (key == "task.global_batch"))
    _read_steps(text, reading)
    return finished(reading)


def _keep_to_the_excerpt(reading: Reading, options: Options, dumped: bool) -> None:
    """What was cut from a log need not be at its default."""
    reading.defaults["task.framework"] = "deepspeed" if reading.get("own.deepspeed") else "megatron"
    del reading.stated["task.framework"]
    if not dumped:
        reading.stated.pop("task.sequence_parallel", None)
        reading.defaults = {key: reading.defaults[key] for key in ("task.framework", "task.type")}
        return
    for key, names in _TOLD_BY.items():
        if not options.keys() & names:
            reading.missing[key] = "this excerpt of the log does not show it"


def _read_steps(text: str, reading: Reading) -> None:
    steps, batch = [], reading.get("task.global_batch")
    for line in text.splitlines():
        size = re.search(r"global batch size: *(\d+)", line)
        if (step := _STEP.search(line)) and (not size or int(size[1]) == batch):
            steps.append((step[1], step[3] + ("e-3" if step[2] == "ms" else "")))
    reading.set("measured.step_time_s", steady(steps))
