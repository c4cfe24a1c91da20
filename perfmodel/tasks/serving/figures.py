"""A serving result's scalar figures, for one deployment or a batch."""

from functools import reduce

from perfmodel.arrays import Num, ceil, maximum, total, where
from perfmodel.models.counts import block_flops
from perfmodel.models.structure import Sample
from perfmodel.tasks.serving.cycle import Cycle
from perfmodel.tasks.serving.deployment import Deployment


def columns(cycle: Cycle) -> dict[str, Num]:
    """A step is the mean one of the cycle, and a sample is a request."""
    deployment, budget = cycle.deployment, cycle.budget
    task, system = deployment.task, deployment.system
    steps = total(count for _, count in cycle.steps)
    requests_per_s = cycle.batch / cycle.e2e_s
    output_per_s = requests_per_s * (1 if task.mode == "prefill" else task.output_len)
    input_per_s = requests_per_s * (0 if task.mode == "decode" else task.input_len)
    peak_flops = system.gpu.peak_flops(deployment.format(task.weights).compute)
    held = cached_requests(cycle)
    peaks = (total(budget.itemised(stage, held).values()) for stage in deployment.stages)
    ranks = task.dp * deployment.replicas
    found = {
        "global_batch": cycle.batch,
        "step_time_s": cycle.time_s / steps,
        "samples_per_s": requests_per_s,
        "tokens_per_s": input_per_s + output_per_s,
        "mfu": request_flops(deployment) * requests_per_s / (system.num_devices * peak_flops),
        "exposed_comm_s": total(step.exposed_comm_s * n for step, n in cycle.steps) / steps,
        "fits": budget.max_requests >= held,
        "peak_memory_bytes": reduce(maximum, peaks),
        "capacity_bytes": system.gpu.memory_bytes,
        "ttft_ms": cycle.ttft_s * 1e3,
        "tpot_ms": cycle.tpot_s * 1e3,
        "e2e_s": cycle.e2e_s,
        "output_tokens_per_s": output_per_s,
        "tokens_per_s_per_gpu": output_per_s / system.num_devices,
        "tokens_per_s_per_user": 1 / (cycle.e2e_s if task.mode == "prefill" else cycle.tpot_s),
        "replicas": deployment.replicas,
        "running_batch": cycle.batch * cycle.admitted / cycle.offered,
        "max_batch": budget.max_requests * ranks,
        "kv_capacity_tokens": budget.requests(budget.held_len) * budget.held_len * ranks,
    }
    if (price := system.price_per_gpu_hour) is not None:
        dollars_per_s = system.num_devices * price / 3600
        found["dollars_per_step"] = dollars_per_s * found["step_time_s"]
        found["dollars_per_million_tokens"] = dollars_per_s * 1e6 / output_per_s
    return found


def cached_requests(cycle: Cycle) -> Num:
    """The requests whose caches an attention rank must hold at once. A queue can wait for room,
    and a prefill pool hands its caches on; a batch that runs together cannot."""
    dp = cycle.deployment.task.dp
    if cycle.mode in ("static", "decode"):
        return ceil(cycle.scheduled / dp)
    return where(cycle.budget.max_requests > 0, ceil(cycle.admitted / dp), 1)


def request_flops(deployment: Deployment) -> Num:
    """Useful FLOPs of one request: no cached prefix, no rejected draft, no unsampled logits."""
    task = deployment.task
    *body, head = deployment.blocks
    sampled = 1 if task.mode == "prefill" else task.output_len
    first = task.input_len - (1 if task.mode == "decode" else deployment.new_tokens)

    def up_to(length: Num) -> Num:
        return total(block.repeat * block_flops(block, Sample(length)) for block in body)

    return up_to(task.input_len + sampled - 1) - up_to(first) + block_flops(head, Sample(sampled))
