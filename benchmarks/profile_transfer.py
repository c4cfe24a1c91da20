"""Calibrate on one trace, predict another of the same model, and print docs/profiles.md's table."""

import sys
from itertools import permutations
from pathlib import Path

import perfmodel as pm

OSS_20B = {**pm.load_model("gpt-oss-120b").config, "num_hidden_layers": 24, "n_routed_experts": 32}
JOBS = (
    ("Qwen3-8B, SGLang", "qwen3-8b", "qwen3-8b", "sglang", "prefill"),
    ("gpt-oss-20b, vLLM", OSS_20B, "gpt-oss-20b", "vllm", "mixed"),
)


def main(folder: Path) -> None:
    print("| model | calibrated on | predicts | before | after |\n|---|---|---|--:|--:|")
    for label, model, stem, engine, prompts in JOBS:
        task, phases = {"engine": engine}, (prompts, "decode")
        runs = {x: pm.read_profile(folder / f"{stem}-{engine}-{x}-mi300x.json.gz") for x in phases}
        for seen, other in permutations(phases):
            fit = pm.calibrate(runs[seen], model=model, task=task)
            steps = (runs[other].compare(model, None, task, calibration=x) for x in (None, fit))
            errors = (x["predicted_s"].iloc[-1] / x["measured_s"].iloc[-1] - 1 for x in steps)
            print(f"| {label} | {seen} | {other} | {' | '.join(map('{:+z.1%}'.format, errors))} |")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
