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
    "max reqeuest concurrency": "max_concurrency",  # as SGLang spelled it in early 2025
    "failed requests": "failed",
    "traffic request rate": "request_rate",
    "request rate configured (rps)": "request_rate",
    "burstiness factor": "burstiness",
    "output token throughput (tok/s)": "output_throughput",
    "mean ttft (ms)": "mean_ttft_ms",
    "mean tpot (ms)": "mean_tpot_ms",
}
# A label follows no word of a longer one, such as "Peak"; a logger's prefix may stand before it.
_LINE = re.compile(
    rf"(?<![\w-])(?<![a-z] )(?i:({'|'.join(map(re.escape, _LABELS))}):[ \t]+(not set|[\w.,+-]+))"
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
    if not isinstance(failed := _positive(run.get("failed"), "int"), Unknown):
        reading.ignored.append(f"{failed} requests that failed")
    _load(reading, run, completed)
    return reading


def _load(reading: Reading, run: Mapping[str, Any], completed: Any) -> None:
    cap, rate = (
        None if str(run.get(name)).lower() in _NO_LIMIT else _positive(run[name], kind)
        for name, kind in (("max_concurrency", "int"), ("request_rate", "float"))
    )
    if cap and rate:
        if (reached := _reaches_cap(reading, cap, rate, completed)) is None:
            reading.missing["task.batch"] = "the output does not show whether its cap was reached"
            return
        unused = f"request rate {rate}" if reached else f"concurrency cap {cap}"
        reading.ignored.append(f"{unused}, which did not limit the load")
        cap = cap if reached else None
    if cap:
        one_wave = isinstance(cap, int) and isinstance(completed, int) and completed <= cap
        reading.set("task.mode", "concurrency")
        reading.set("task.batch", completed if one_wave else cap)
        reading.set("task.num_requests", completed if one_wave else None)
    elif rate:
        reading.set("task.mode", "rate")
        reading.set("task.request_rate", rate)
        reading.set("task.num_requests", completed)
        if (burstiness := _positive(run.get("burstiness") or 1, "float")) != 1:
            reading.set("task.arrivals", burstiness)
    elif {"max_concurrency", "request_rate"} <= run.keys():  # all were sent at once
        reading.set("task.mode", "offline")
        reading.set("task.num_requests", completed)
    else:
        reading.missing["task.batch"] = "the output gives no concurrency; see the client's command"


def _reaches_cap(reading: Reading, cap: Any, rate: Any, completed: Any) -> bool | None:
    """Say whether a rate keeps as many requests in flight as the cap allows, by Little's law."""
    if any(isinstance(value, Unknown) for value in (cap, rate, completed)):
        return None
    if completed <= cap:
        return False
    keys = "measured.ttft_ms", "measured.tpot_ms", "task.output_len"
    ttft_ms, tpot_ms, output_len = map(reading.get, keys)
    if None in (ttft_ms, tpot_ms, output_len):
        return None
    return bool(rate * (ttft_ms + tpot_ms * (output_len - 1)) / 1e3 >= cap)


def _positive(value: Any, kind: str) -> Any:
    number = typed(value, kind)
    return number if isinstance(number, Unknown) or number > 0 else Unknown(value)
