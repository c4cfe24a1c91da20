"""The load and the results of `vllm bench serve` or SGLang's bench_serving, printed or as JSON."""

import json
import re
from collections.abc import Mapping
from typing import Any

from perfmodel.launch.job_file import JobFile
from perfmodel.launch.reading import CHECKPOINT, Reading, Unknown, agreed
from perfmodel.launch.table import typed

# Printed labels, and the JSON's names for them.
_LABELS = {
    "successful requests": "completed",
    "total input tokens": "total_input_tokens",
    "total generated tokens": "total_output_tokens",
    "maximum request concurrency": "max_concurrency",
    "max request concurrency": "max_concurrency",
    "traffic request rate": "request_rate",
    "request rate configured (rps)": "request_rate",
    "burstiness factor": "burstiness",
    "output token throughput (tok/s)": "output_throughput",
    "mean ttft (ms)": "mean_ttft_ms",
    "mean tpot (ms)": "mean_tpot_ms",
}
_LINE = re.compile(
    rf"({'|'.join(map(re.escape, _LABELS))}):[ \t]+(not set|[\w.,+-]+)", re.IGNORECASE
)
_MEASURED = {
    "ttft_ms": "mean_ttft_ms",
    "tpot_ms": "mean_tpot_ms",
    "output_tokens_per_s": "output_throughput",
}
_LENGTHS = {"input_len": "total_input_tokens", "output_len": "total_output_tokens"}
_NO_LIMIT = ("none", "not set", "inf", "infinity")


def read_benchmark(file: JobFile) -> Reading | None:
    """Of several runs in one file, what they have in common."""
    runs = _saved(file.text) or _printed(file.text)
    readings = [_reading(run) for run in runs if {"completed", "total_input_tokens"} <= run.keys()]
    return agreed(readings) if readings else None


def _saved(text: str) -> list[dict[str, Any]]:
    """One JSON document, or one on each line."""
    for documents in [text], text.strip().splitlines():
        try:
            found = [json.loads(each) for each in documents]
        except (ValueError, RecursionError):
            continue
        runs = [run for each in found for run in (each if isinstance(each, list) else [each])]
        return [run for run in runs if isinstance(run, dict)]
    return []


def _printed(text: str) -> list[dict[str, Any]]:
    """A run ends at a rule of equals signs, or where its results start again."""
    runs: list[dict[str, Any]] = []
    for part in re.split(r"(?m)={40,}\s*$", re.sub(r"\x1b\[[\d;]*m", "", text)):
        runs.append({})
        for label, value in _LINE.findall(part):
            if (name := _LABELS[label.lower()]) == "completed" and name in runs[-1]:
                runs.append({})
            runs[-1][name] = value.replace(",", "")
    return runs


def _reading(run: Mapping[str, Any]) -> Reading:
    reading = Reading("vllm_bench", {"task.type": "inference"})
    reading.set(CHECKPOINT, run.get("model_id"))
    completed = _positive(run["completed"], "int")
    for key, name in _LENGTHS.items():
        tokens = _positive(run.get(name), "float")
        if isinstance(completed, Unknown) or isinstance(tokens, Unknown):
            reading.missing[f"task.{key}"] = f"it is {tokens} tokens over {completed} requests"
        else:
            reading.set(f"task.{key}", max(round(tokens / completed), 1))
    for key, name in _MEASURED.items():
        if run.get(name) is not None:
            reading.set(f"measured.{key}", _positive(run[name], "float"))
    _load(reading, run, completed)
    return reading


def _load(reading: Reading, run: Mapping[str, Any], completed: Any) -> None:
    capped, paced = (
        str(run.get(name)).lower() not in _NO_LIMIT for name in ("max_concurrency", "request_rate")
    )
    if capped:
        reading.set("task.mode", "concurrency")
        reading.set("task.batch", _positive(run["max_concurrency"], "int"))
        reading.ignored += [f"request rate {run.get('request_rate')}, beside a concurrency"] * paced
    elif paced:
        reading.set("task.mode", "rate")
        reading.set("task.request_rate", _positive(run["request_rate"], "float"))
        reading.set("task.num_requests", completed)
        if (burstiness := _positive(run.get("burstiness") or 1, "float")) != 1:
            reading.set("task.arrivals", burstiness)
    elif {"max_concurrency", "request_rate"} <= run.keys():  # all were sent at once
        reading.set("task.mode", "offline")
        reading.set("task.num_requests", completed)
    else:
        reading.missing["task.batch"] = "the output gives no concurrency; see the client's command"


def _positive(value: Any, kind: str) -> Any:
    number = typed(value, kind)
    return number if isinstance(number, Unknown) or number > 0 else Unknown(value)
