"""Megatron's logs: the dump of its arguments, any command that a script echoed, and its steps."""

import re

from perfmodel.launch.job_file import JobFile
from perfmodel.launch.programs import Command
from perfmodel.launch.reading import Reading
from perfmodel.launch.table import Options, command_options, flag_table, spelled
from perfmodel.launch.training.drafts import drop, finished, steady, uncoloured
from perfmodel.launch.training.launchers import read_devices
from perfmodel.launch.training.logs import last_launch
from perfmodel.launch.training.megatron_commands import read_options

_DUMPED = re.compile(r"(?:^|\s)(?:(\w{1,46}) \.+|(\w{47,120}) ) +(\S.*)")
_DUMP_OPENS, _DUMP_ENDS = "- arguments -", "end of arguments"
_STEP = re.compile(
    r"\biteration +(\d+)/.{0,300}?\| *elapsed time per iteration \((m?s)\): *(\d+\.?\d*)"
)
_BATCH = r"\| *global batch size: *(\d+)"
_DEGREES = re.compile(r", (tensor-model|pipeline-model|context)-parallel[ -]size: *(\d+)")
_TELLTALES = {
    *("tensor-model-parallel-size", "pipeline-model-parallel-size", "use-distributed-optimizer"),
    *("micro-batch-size", "num-layers", "seq-length"),
}
# Keys that an excerpt of a dump leaves open, unless it has one of these names.
_TOLD_BY = {
    "task.tp": ("tensor-model-parallel-size",),
    "task.pp": ("pipeline-model-parallel-size",),
    "task.zero": ("use-distributed-optimizer", "zero-stage"),
    "task.precision": ("params-dtype", "bf16", "fp16"),
    "task.recompute": ("recompute-granularity", "checkpoint-activations"),
    "task.dp_overlap": ("overlap-grad-reduce",),
}
# Switches that are on unless the user turned them off, and the settings under which each acts.
_ON_BY_DEFAULT = {
    "bias-dropout-fusion": {},
    "bias-swiglu-fusion": {"swiglu": ["True"]},
    "apply-rope-fusion": {"position-embedding-type": ["rope"]},
}


def read_log(file: JobFile) -> Reading | None:
    whole = uncoloured(file.text)
    has_dump = len(_dumped(whole).keys() & _TELLTALES) > 1 or "using world size:" in whole
    if not (has_dump or _STEP.search(whole)):
        return None
    opens = f"using world size:|{_DUMP_OPENS}" if has_dump else r"--micro-batch-size\b"
    text = last_launch(file, opens, f"{_DUMP_ENDS}|elapsed time per iteration", _has_steps)
    dumped, echoed = _dumped(text), _echoed(text)
    options = command_options(echoed.arguments if echoed else []) | dumped
    options |= {f"{axis}-parallel-size": [size] for axis, size in _DEGREES.findall(text)}
    given = {name: values for name, values in options.items() if values != ["None"]}
    reading = read_options(file, given, "megatron_log")
    reading.ignored += [
        f"{name} False"
        for name, acts in _ON_BY_DEFAULT.items()
        if dumped.get(name) == ["False"] and acts.items() <= dumped.items()
    ]
    if echoed:
        read_devices(echoed, file, reading)
    elif not (dumped and _DUMP_OPENS in text and _DUMP_ENDS in text):
        _keep_to_the_excerpt(reading, options, bool(dumped))
    _read_sizes(text, reading)
    reading.set("measured.step_time_s", _step_time_s(text, reading.get("task.global_batch")))
    return finished(reading)


def _has_steps(text: str) -> bool:
    return len({step for step, *_ in _STEP.findall(text)}) > 1


def _dumped(text: str) -> Options:
    """Return the arguments. After them, DeepSpeed prints its own config in the same way."""
    options: Options = {}
    for line in text.rpartition(_DUMP_OPENS)[2].partition(_DUMP_ENDS)[0].splitlines():
        if match := _DUMPED.search(line):
            name, value = spelled(match[1] or match[2]), match[3].strip()
            is_list = value.startswith("[") and name != "moe-layer-freq"
            options[name] = (re.findall(r"[\w./+-]+", value) or ["None"]) if is_list else [value]
    return options


def _echoed(text: str) -> Command | None:
    """Return the command that precedes the steps. One after them is the next launch's."""
    before = text[: step.start()] if (step := _STEP.search(text)) else text
    for line in reversed(before.replace("\\\n", " ").splitlines()):
        if " --" in line and (words := [word.strip("'\"") for word in line.split()]):
            script = next((n for n, word in enumerate(words) if word.endswith(".py")), None)
            # Words that are no launcher's, such as `set -x`'s plus sign, may stand in front.
            for start in range(min(script or 0, 8) + 1):
                if flag_table("megatron").owns(command := Command(words[start:])):
                    return command
    return None


def _keep_to_the_excerpt(reading: Reading, options: Options, has_dump: bool) -> None:
    """Withdraw the defaults: what was cut from a log need not be at its default."""
    reading.defaults["task.framework"] = "deepspeed" if reading.get("own.deepspeed") else "megatron"
    del reading.stated["task.framework"]
    if not has_dump:
        reading.stated.pop("task.sequence_parallel", None)
        reading.defaults = {key: reading.defaults[key] for key in ("task.framework", "task.type")}
        return
    for key, names in _TOLD_BY.items():
        if not options.keys() & names:
            reading.missing[key] = "this excerpt of the log does not show it"


def _read_sizes(text: str, reading: Reading) -> None:
    patterns = {
        "system.num_devices": r"(?:using world size|\bWORLD_SIZE|\bworld_size \.+) ?[:= ] *(\d+)",
        "model.vocab_size": r"padded vocab \(size: (\d+)",
    }
    if "task.global_batch" not in reading.stated:  # a ramp's batches lead up to the stated one
        patterns["task.global_batch"] = _BATCH
    for key, pattern in patterns.items():
        if sizes := re.findall(pattern, text):
            reading.missing.pop(key, None)
            reading.set(key, int(sizes[-1][:12]))
            if key == "task.global_batch":
                drop(reading, "batch.")


def _step_time_s(text: str, batch: int | None) -> float | None:
    steps = []
    for line in text.splitlines():
        size = re.search(_BATCH, line)
        if (step := _STEP.search(line)) and (not size or size[1] == str(batch)):
            steps.append((step[1], step[3] + ("e-3" if step[2] == "ms" else "")))
    return steady(steps)
