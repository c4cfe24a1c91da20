"""What some GPUs can do with a model, in words and as plain data."""

from collections.abc import Iterator, Sequence
from typing import Any

from perfmodel.advice.overview import FITS, NO_FIT, OFFLOADED, Answer, replica_gpus
from perfmodel.arrays import integer, scalar
from perfmodel.models.structure import Model
from perfmodel.report.formatting import amount, duration, gib, parameters, shorten
from perfmodel.report.summary import degrees
from perfmodel.results import diagnosis
from perfmodel.results.result import Result, ServingResult
from perfmodel.systems.cluster import System
from perfmodel.tasks.serving.warnings import TTFT_NOTE

NAMES = {
    **{"serving": "Serving", "inference": "Inference", "training": "Training"},
    **{"full_finetuning": "Full fine-tuning", "lora": "LoRA", "qlora": "QLoRA"},
}
_NOT_SIZES = ("denoising_steps", "guidance_passes")
_FIGURES = (
    *("precision", "layout", "global_batch", "step_time_s", "step_time_range_s", "samples_per_s"),
    *("tokens_per_s", "peak_memory_bytes", "capacity_bytes", "host_memory_bytes", "replicas"),
    *("ttft_ms", "tpot_ms", "output_tokens_per_s", "tokens_per_s_per_user", "max_batch"),
)


def heading(model: Model, system: System) -> str:
    unnamed = {"custom": f"{system.name}'s GPU"} if system.name else {}
    parts = system.stage_gpus or [system.gpu]
    kinds = {shorten(unnamed.get(x.name, x.name), 40): x.memory_bytes for x in parts}
    gpus = " and ".join(f"{name} ({gib(scalar(size))} each)" for name, size in kinds.items())
    name, count = shorten(model.name, 40), integer(system.num_devices)
    return f"{name} ({parameters(model.params)} parameters) on {count:,} x {gpus}"


def verdict(answer: Answer) -> str:
    """The answer in one line."""
    if answer.reason:
        return f"{answer.verdict}: {answer.reason}"
    return _fit(answer) + f" (under {answer.keys.get('framework')})" * ("framework" in answer.keys)


def _fit(answer: Answer) -> str:
    weights = f" in {answer.weights}" if answer.weights else ""
    if answer.job in ("serving", "inference") and answer.verdict not in (NO_FIT, OFFLOADED):
        return f"{answer.verdict} on {_gpus(answer.fewest_gpus or 1)}{weights}"
    if answer.verdict == NO_FIT:
        return f"{NO_FIT}{weights}; {_needs(answer)}"
    if answer.verdict == OFFLOADED and answer.fewest_gpus and answer.job != "inference":
        return f"{OFFLOADED}; without, it needs {_gpus(answer.fewest_gpus)}"
    return answer.verdict if answer.verdict in (FITS, OFFLOADED) else "marginal; it may not fit"


def _needs(answer: Answer) -> str:
    if not answer.fewest_gpus:
        trainer = answer.preset and "framework" not in answer.keys
        return "nor would any count of GPUs that was tried" + ", under Trainer" * bool(trainer)
    fewer = (
        f", or {answer.fewest_with_offload:,} with offload" if answer.fewest_with_offload else ""
    )
    return f"it needs {_gpus(answer.fewest_gpus)}{fewer}"


def details(answer: Answer) -> Iterator[str]:
    """How it runs, a line for each layout."""
    if not answer.runs:
        return
    first, last = answer.runs[0], answer.runs[-1]
    if isinstance(first, ServingResult):
        yield from _serving(answer)
    elif answer.job == "inference":
        each, each_s = last.global_batch // last.num_devices, duration(first.step_time_s, 3)
        unit = "denoising step" if last.details.model.denoises else "sample"
        rate = f"{amount(last.samples_per_s)} {unit}s/s in batches of {last.global_batch:,}"
        many = each > 1 or last.num_devices > 1
        yield f"{each_s} a {unit}{f'; {rate}' * many}, {_placed(last)}"
    else:
        for run in answer.runs:
            tokens = run.tokens_per_s if run.details.model.is_llm else None
            rate = f"{amount(tokens or run.samples_per_s)} {'tokens' if tokens else 'samples'}/s"
            yield f"{'with offload, ' * (run is not first)}{rate}, {_placed(run)}"


def _serving(answer: Answer) -> Iterator[str]:
    alone, smallest, *roomy = (x for x in answer.runs if isinstance(x, ServingResult))
    narrower = ""
    if answer.verdict == NO_FIT:
        narrower = f"in {answer.keys['weights']} it fits on {_gpus(replica_gpus(alone))}, "
    rates = [f"{amount(alone.tokens_per_s_per_user)} tokens/s for one user"]
    if smallest.global_batch > alone.global_batch:
        rates.append(_under_load(smallest) + ", which fill its cache" * _is_full(smallest))
    else:
        rates.append("its cache holds no more")
    yield f"{narrower}{_replica(alone)}: {'; '.join(rates)}"
    for run in roomy:
        yield f"on {_gpus(replica_gpus(run))}, {_replica(run)}: {_under_load(run, 'tokens/s ')}"
    if (last := (roomy or [smallest])[0]).replicas > 1:
        yield f"{last.replicas:,} such replicas: {amount(last.output_tokens_per_s)} tokens/s"


def _is_full(run: ServingResult) -> bool:
    return run.global_batch >= run.max_batch


def _under_load(run: ServingResult, unit: str = "") -> str:
    rate, users = run.output_tokens_per_s / run.replicas, run.global_batch // run.replicas
    return f"{amount(rate)} {unit}in all for {users:,} users"


def _replica(run: Result) -> str:
    keys = run.details.task.given()
    return ", ".join(f"{x} {keys[x]}" for x in ("tp", "dp", "ep", "pp") if keys[x] > 1) or "tp 1"


def _placed(run: Result) -> str:
    """Its memory, and its layout."""
    host = f" and {gib(run.host_memory_bytes)} on its host" if run.host_memory_bytes else ""
    keys = [x for x in degrees(run).split(", ") if not x.startswith(("offload", "one GPU"))]
    return f"{gib(run.peak_memory_bytes)} a GPU{host}" + f"; {', '.join(keys)}" * bool(keys)


def _gpus(count: int) -> str:
    return f"{count:,} GPU" + "s" * (count != 1)


def assumed(answers: Sequence[Answer], model: Model) -> str:
    """The jobs' sizes and software, which the question left open."""
    said, first, last = [], answers[0], answers[-1]
    if "input_len" in first.keys:
        lengths = first.keys["input_len"], first.keys["output_len"]
        said.append("vLLM, with {:,} tokens in and {:,} out".format(*lengths))
    if last.preset:
        tokens = last.task["seq_len"]
        said.append(f"Hugging Face's Trainer, with samples of {tokens:,} tokens")
    else:
        sample = {**model.sample, **{x: first.keys[x] for x in ("seq_len",) if x in first.keys}}
        sizes = [f"{k} {x}" for k, x in sample.items() if x and k not in _NOT_SIZES]
        said += [f"samples of {', '.join(sizes)}"] if sizes else []
    if "lora_rank" in last.task:
        said.append(f"adapters of rank {last.task['lora_rank']}")
    return f"Assumed: {'; '.join(said)}." if said else ""


def warnings(answers: Sequence[Answer], model: Model) -> list[str]:
    """Return the jobs' warnings, but for what their lines already say."""
    lines = dict.fromkeys(line for answer in answers for line in _job_warnings(answer, model))
    return [line for line in lines if line != TTFT_NOTE and "stand idle" not in line]


def _job_warnings(answer: Answer, model: Model) -> list[str]:
    """A job that does not fit has no run to warn that it is longer than the model allows."""
    if answer.runs or answer.reason:
        return [line for run in answer.runs for line in run.warnings]
    task = answer.task
    if "input_len" in task:
        tokens = task["input_len"] + task["output_len"]
        return diagnosis.long_request(model, task["input_len"], tokens)
    return diagnosis.long_sample(task.get("seq_len", 0), model.max_positions)


def as_dict(answer: Answer) -> dict[str, Any]:
    runs = [
        {"gpus": replica_gpus(run), "task": run.details.task.given()}
        | {name: value for name, value in run.to_dict().items() if name in _FIGURES}
        for run in answer.runs
    ]
    fits = bool(answer.runs) and answer.verdict != NO_FIT
    why = {"reason": answer.reason} if answer.reason else {}
    found = {"fits": fits, "verdict": answer.verdict, "fewest_gpus": answer.fewest_gpus}
    return {**found, "fewest_gpus_with_offload": answer.fewest_with_offload, **why, "runs": runs}
