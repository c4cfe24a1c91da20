"""What some GPUs can do with a model: serve it, train every weight, or train adapters.

Each job is a usual one of its kind. Its layout is searched, and where none fits, so are the
remedies: narrower weights in serving, offload in training, and more GPUs in both.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from perfmodel.arrays import Array, integer, scalar
from perfmodel.constants import Calibration, load_calibration
from perfmodel.errors import ConfigError
from perfmodel.explore.search.close_calls import RankedLayout
from perfmodel.explore.search.found import Found, candidates, find
from perfmodel.explore.search.points import Points
from perfmodel.explore.search.ranking import Goal
from perfmodel.explore.search.run import fewest_gpus
from perfmodel.explore.search.training_candidates import OFFLOAD_KEYS
from perfmodel.files import presets, read_keys
from perfmodel.models.counts import default_sample, forward_flops
from perfmodel.models.structure import Model
from perfmodel.results.diagnosis import MARGIN
from perfmodel.results.result import Result
from perfmodel.systems.cluster import USUAL_HOST_GIB, System
from perfmodel.tasks.case import Case, load_task, serving_task
from perfmodel.tasks.serving.deployment import Deployment
from perfmodel.tasks.serving.layouts import LAYOUT_KEYS, requests_held

QUESTION_KEYS = ("seq_len", "input_len", "output_len", "precision")
USERS = 32  # of one replica, under load
FITS, MARGINAL, OFFLOADED, NO_FIT = "fits", "marginal", "fits with offload", "does not fit"
REFUSED = "cannot run"

_LLM_PRESETS = {"full_finetuning": "full-finetune", "lora": "lora", "qlora": "qlora"}
_ADAPTER_KEYS = ("type", "lora_rank", "quantize")
_FOR_EXPERTS = {"framework": "megatron", "micro_batch": 1}
_DATA_PARALLEL = {"task.tp": 1, "task.cp": 1, "task.pp": 1}
_NARROWER = ("fp8", "int4")
_MOST_LAYOUTS = 8  # of one size that are timed; the plainest come first
_SEQUENCES_PER_GPU = 4  # where the GPUs do not divide a preset's batch
# Other models get the batch that keeps a GPU busy: 64 images of ViT-B, or one of a large DiT.
_FORWARD_FLOPS_PER_GPU, _MOST_SAMPLES_PER_GPU = 4e12, 512
_LAYOUTS_KEPT, _NEAR = 300, 0.1  # of a search; and how much slower than the best one may be
_MUCH = 0.25  # quicker, for which a layout with offload is shown beside one without


@dataclass(frozen=True)
class Answer:
    """Whether one job fits. `runs` show how: for inference, first alone and then under load; for
    training, without offload and then, if that is much quicker, with it."""

    job: str  # serving or inference; full_finetuning or training; lora; qlora
    verdict: str
    runs: tuple[Result, ...] = ()
    fewest_gpus: int | None = None  # that do without a remedy; in training, only if these do not
    reason: str = ""  # why it cannot run
    weights: str = ""  # in serving, the format that the verdict and `fewest_gpus` are for
    # The search that goes further: its task's preset and other keys, and its GPUs if not these.
    preset: str = ""
    keys: Mapping[str, Any] = field(default_factory=dict)
    gpus: int | None = None
    fewest_with_offload: int | None = None  # where these do not do even with it

    @property
    def task(self) -> dict[str, Any]:
        return {**_preset(self.preset), **self.keys}


def overview(
    model: Model, system: System, keys: Mapping[str, Any], calibration: Calibration = None
) -> list[Answer]:
    """Answer for each job that suits the model. `keys` are any of `QUESTION_KEYS`."""
    base = Case(model, system, load_task({}), constants=load_calibration(calibration))
    sizes = {key: keys[key] for key in ("seq_len",) if key in keys}
    narrow = {key: keys[key] for key in ("precision",) if key in keys}
    usual = {"precision": "fp16"} if system.gpu.lacks_bf16 else {}
    load_task(sizes)  # a bad value is an error, and not a job that cannot run
    if sizes and "seq_len" not in model.sample:
        raise ConfigError(f"seq_len is for a model that reads sequences, and not {model.name}")
    jobs: dict[str, Callable[[], Answer]] = {}
    if model.is_llm and model.generates and not model.capture:
        load = _usual_request(model) | ({} if model.checkpoint else usual)
        load |= {key: keys[key] for key in keys if key not in sizes}
        jobs["serving"] = partial(_serving, base, serving_task(load, "task").given())
    else:
        for key in keys.keys() - sizes.keys() - narrow.keys():
            raise ConfigError(f"{key} is for a model that answers prompts, and not {model.name}")
        sizes = _usual_sequence(model) | sizes if model.is_llm else sizes
        load_task(forward := {"type": "inference", **sizes, **usual, **narrow})
        jobs["inference"] = partial(_inference, base, forward)
    for job, preset in _LLM_PRESETS.items():
        if model.is_llm and (job == "full_finetuning" or not model.capture):
            own = _usual_sequence(model) | sizes | usual
            jobs[job] = partial(_fine_tuning, base, job, preset, own)
        elif job == "full_finetuning":
            jobs["training"] = partial(_training, base, "training", "", sizes | usual)
        elif not (model.has_tables or model.capture):
            adapters = {k: x for k, x in _preset(preset).items() if k in _ADAPTER_KEYS}
            jobs[job] = partial(_training, base, job, "", adapters | sizes | usual)
    answers = [_or_refused(job, answer) for job, answer in jobs.items()]
    if all(answer.reason for answer in answers):
        raise ConfigError(answers[0].reason)
    return answers


def _or_refused(job: str, answer: Callable[[], Answer]) -> Answer:
    try:
        return answer()
    except ConfigError as error:
        return Answer(job, REFUSED, reason=str(error))


def _preset(name: str) -> dict[str, Any]:
    return dict(read_keys(presets("task")[name])) if name else {}


def _usual_request(model: Model) -> dict[str, int]:
    prompt = min(1024, (model.max_positions or 2048) // 2)
    return {"input_len": max(prompt, 1), "output_len": max(prompt // 4, 1)}


def _usual_sequence(model: Model) -> dict[str, int]:
    usual = _preset("lora")["seq_len"]
    return {"seq_len": min(usual, model.max_positions or usual)}


def _run(base: Case, task: Mapping[str, Any]) -> Result:
    return replace(base, task=load_task(task)).checked().result()


def _serving(base: Case, load: dict[str, Any]) -> Answer:
    """Try the checkpoint's own weights, and if they do not fit, narrower ones."""
    deployment = Deployment(base.model, base.system, serving_task(load, "task"))
    layouts, gpus, held = requests_held(deployment, base.constants)
    fewest = int(gpus[held >= 1].min()) if (held >= 1).any() else None
    answer = Answer("serving", NO_FIT, (), fewest, weights=deployment.headline.stored, keys=load)
    if runs := _smallest_replicas(base, load, layouts, gpus, held):
        return replace(answer, verdict=FITS, runs=runs, fewest_gpus=replica_gpus(runs[0]))
    if fewest and fewest <= base.system.num_devices:
        _run(base, load | _layout(layouts, int(np.argmax(held >= 1))))  # raises why it is refused
    for weights in _NARROWER:
        keys = load | {"weights": weights}
        narrower = replace(deployment, task=serving_task(keys, "task"))
        if runs := _smallest_replicas(base, keys, *requests_held(narrower, base.constants)):
            return replace(answer, runs=runs, keys=keys)
    return answer


def replica_gpus(run: Result) -> int:
    return (run.num_devices - run.idle_gpus) // int(getattr(run, "replicas", 1))


def _layout(layouts: Mapping[str, Array], row: int) -> dict[str, int]:
    return {key: int(layouts[key][row]) for key in LAYOUT_KEYS}


def _smallest_replicas(
    base: Case, load: dict[str, Any], layouts: Mapping[str, Array], gpus: Array, held: Array
) -> tuple[Result, ...]:
    """Return the smallest replica with one user, and with many; and if it has no room for
    `USERS` or leaves GPUs idle, the smallest that does neither."""
    devices = integer(base.system.num_devices)

    def loaded(able: Array) -> Result | None:
        for size in np.unique(gpus[able]):
            runs = []
            for row in np.flatnonzero(able & (gpus == size))[:_MOST_LAYOUTS]:
                batch = int(min(held[row], USERS) * (devices // size))
                with suppress(ConfigError):  # the engine cannot launch it
                    runs.append(_run(base, {**load, **_layout(layouts, row), "batch": batch}))
            if runs := [run for run in runs if run.fits]:
                return max(runs, key=lambda run: run.samples_per_s)
        return None

    if (smallest := loaded((held >= 1) & (gpus <= devices))) is None:
        return ()
    replicas = devices // replica_gpus(smallest)
    alone = _run(base, smallest.details.task.given() | {"batch": replicas})
    roomy = None
    if smallest.global_batch < USERS * replicas or smallest.idle_gpus:
        roomy = loaded((held >= USERS) & (devices % gpus == 0))
    gains = roomy is not None and roomy.samples_per_s > smallest.samples_per_s
    return (alone, smallest, roomy) if roomy and gains else (alone, smallest)


def _samples_per_gpu(model: Model, keys: Mapping[str, Any]) -> int:
    sample = replace(default_sample(model), **{x: keys[x] for x in ("seq_len",) if x in keys})
    busy = _FORWARD_FLOPS_PER_GPU / max(scalar(forward_flops(model, sample)), 1)
    return 1 << int(np.log2(np.clip(busy, 1, _MOST_SAMPLES_PER_GPU)))


def _searched(case: Case, margin: float) -> Found:
    goal = Goal("time", margin, _LAYOUTS_KEPT)
    return find(Points.alone(case), goal, candidates(case, goal))[0]


def _best(case: Case) -> tuple[str, tuple[Result, ...]]:
    """Return the verdict, a layout that earns it, and any that offload makes much quicker."""
    found = None
    if not (case.model.is_llm or case.model.has_tables):  # few need more, and it is slow to search
        with suppress(ConfigError):  # the system may call for stages
            found = _searched(case.changed(_DATA_PARALLEL), MARGIN)
    if not (found and found.fits_plainly):
        found = _searched(case, MARGIN)
    if not found.some_legal:
        reason = found.best_row()["reason"]
        rules = [] if found.ranking.failure else list(found.rejected)[:1]
        raise ConfigError(": ".join([reason, *rules]))
    miss = None if found.fits_plainly else found.nearest_miss()
    if miss and miss["peak_memory_bytes"] <= miss["capacity_bytes"]:
        found = _searched(case, 0.0)
    if not (layouts := _layouts(found)):
        return NO_FIT, ()
    plain = [x for x in layouts if not any(x.keys.get(key) for key in OFFLOAD_KEYS)]
    if found.fits_plainly and not plain:  # they are all further down
        keys = dict.fromkeys(OFFLOAD_KEYS, False)
        plain = _layouts(_searched(found.case.having(keys), found.ranking.goal.margin))
    quicker = plain and layouts[0].score * (1 + _MUCH) < plain[0].score
    chosen = [_plainest(x) for x in ((plain, layouts) if quicker else (plain or layouts,))]
    runs = tuple(_run(case, {**found.case.task.given(), **x.keys}) for x in chosen)
    return OFFLOADED if runs[0].host_memory_bytes else runs[0].verdict, runs


def _layouts(found: Found) -> list[RankedLayout]:
    return [found.layout(place) for place in range(len(found.order))]


def _plainest(best_first: list[RankedLayout]) -> RankedLayout:
    """Return, of the layouts that are nearly the quickest, the plainest and leanest."""
    near = [x for x in best_first if x.score <= (1 + _NEAR) * best_first[0].score]
    return min(near, key=lambda x: (_intricacy(x.keys), x.figures["peak_memory_bytes"]))


def _intricacy(keys: Mapping[str, Any]) -> int:
    """Count what a layout needs beyond plain data parallelism."""
    degrees = sum((keys.get(key) or 1) > 1 for key in ("tp", "cp", "pp", "vpp", "shard_degree"))
    return degrees + sum(bool(keys.get(key)) for key in ("zero", "recompute_layers", *OFFLOAD_KEYS))


def _sized(base: Case, keys: Mapping[str, Any], gpus: int, batch: int) -> Case:
    case = replace(base, task=load_task({**keys, "global_batch": batch}))
    return case if gpus == base.system.num_devices else case.changed({"system.num_devices": gpus})


def _fine_tuning(base: Case, job: str, preset: str, keys: Mapping[str, Any]) -> Answer:
    """Trainer gathers all of a layer's experts on each GPU, so where it has no room for them,
    a framework with expert parallelism is asked too."""
    answer = _training(base, job, preset, keys)
    if answer.verdict in (FITS, MARGINAL) or not base.model.has_experts or job == "qlora":
        return answer
    other = _or_refused(job, partial(_training, base, job, preset, {**keys, **_FOR_EXPERTS}))
    if other.verdict in (FITS, MARGINAL):
        return other
    fewer = (other.fewest_gpus or np.inf) < (answer.fewest_gpus or np.inf)
    return other if fewer and (other.runs or not answer.runs) else answer


def _training(base: Case, job: str, preset: str, keys: Mapping[str, Any]) -> Answer:
    usual, devices = _preset(preset), integer(base.system.num_devices)
    each = _SEQUENCES_PER_GPU if preset else _samples_per_gpu(base.model, keys)

    def batch(gpus: int) -> int:
        own = int(usual.get("global_batch", 0))
        return own if own and own % gpus == 0 else each * gpus

    case = _sized(base, {**usual, **keys}, devices, batch(devices))
    verdict, runs = _best(case)
    fewest = offloaded = None
    if verdict in (NO_FIT, OFFLOADED) and not (runs and base.model.has_tables):
        fewest = fewest_gpus(case, Goal("time", MARGIN, 1), each)
    if fewest and not runs and not base.model.has_tables:
        offloaded = _fewest_with_offload(case, each, fewest)
    gpus = None if runs else fewest
    own = {**keys, "global_batch": batch(gpus or devices)}
    changed = {key: value for key, value in own.items() if usual.get(key) != value}
    return Answer(job, verdict, runs, fewest, "", "", preset, changed, gpus, offloaded)


def _fewest_with_offload(case: Case, samples_per_gpu: int, without: int) -> int | None:
    """Return the GPUs that do with weights and optimizer on the hosts, if they are fewer."""
    keys = {"task.offload_optimizer": True, "task.offload_params": True}
    host = {"system.host_memory_gib": case.system.host_memory_gib or USUAL_HOST_GIB}
    count = fewest_gpus(case.changed(keys | host), Goal("time", MARGIN, 1), samples_per_gpu)
    return count if count and count < without else None


def _inference(base: Case, keys: Mapping[str, Any]) -> Answer:
    """Find the fewest GPUs that hold a forward pass."""
    devices, each = integer(base.system.num_devices), _samples_per_gpu(base.model, keys)
    for gpus in _counts(devices):
        try:
            verdict, loaded = _best(case := _sized(base, keys, gpus, each * gpus))
        except ConfigError:  # too few for the system's stages, perhaps
            if gpus == devices:
                raise
            continue
        if loaded and (verdict != OFFLOADED or gpus == devices):
            alone = _best(_sized(base, keys, gpus, gpus))[1] if each > 1 else ()
            further = {**keys, "global_batch": each * devices}
            return Answer(
                "inference", verdict, ((alone or loaded)[0], loaded[0]), gpus, keys=further
            )
    fewest = fewest_gpus(case, Goal("time", MARGIN, 1), each)
    further = {**keys, "global_batch": each * (fewest or devices)}
    return Answer("inference", NO_FIT, (), fewest, keys=further, gpus=fewest)


def _counts(devices: int) -> list[int]:
    return [*(1 << power for power in range((devices - 1).bit_length())), devices]
