"""Redraw the gallery from the presets: one of each figure, then MAD-Max's four studies."""

import runpy
from pathlib import Path

import pandas as pd
from matplotlib import pyplot

import perfmodel as pm
from perfmodel import report
from perfmodel.files import presets

HERE = Path(__file__).parent
LLAMA = "llama3-70b", "h100-512", "llama3-70b-pretrain"
LLAMA_JOB = {"seq_len": 8192, "global_batch": 512}

# For MAD-Max's studies: each model's system, layer groups and batch.
WORKLOADS = runpy.run_path(HERE.parents[1] / "benchmarks" / "madmax_gains.py")["WORKLOADS"]
BEST_OF_ROW = {"better": "higher", "best_of": "row"}
STRATEGIES = [["fsdp"], ["ddp"], ["tp", "ddp"], ["tp", "fsdp"], ["fsdp", "ddp"], ["ddp", "tp"]]


def layout(tp):
    return {"tp": tp, "pp": 32 // tp, "zero": 1, "recompute": "full"}


def one_job():
    result = pm.simulate(*LLAMA)
    yield "breakdown", report.plot_breakdown(result)
    runs = {f"TP {tp}": pm.simulate(*LLAMA[:2], {**LLAMA_JOB, **layout(tp)}) for tp in (2, 4, 8)}
    yield "shares", report.plot_breakdown(runs, form="normalized")
    yield "memory", report.plot_memory(result)
    yield "traffic", report.plot_traffic(result)
    yield "fabric", report.plot_fabric(result, highlight="dp")
    yield "timeline", report.plot_timeline(pm.simulate("dlrm_a", "zionex_128", "dlrm_train"))
    short = {"seq_len": 2048, "global_batch": 16, "pp": 4, "vpp": 2, "zero": 1}
    yield "pipeline", report.plot_pipeline(pm.simulate("llama3-8b", "h100-8", short))
    yield "roofline", report.plot_roofline(pm.simulate("llama3-70b", "h100-8", "llama3-70b-serve"))
    yield "tables", report.plot_tables(pm.simulate("dlrm-dcnv2", "h100-8", "dlrm-dcnv2-pretrain"))
    yield "phases", report.plot_phases(pm.simulate("qwen3-32b", "h200-64", "qwen3-32b-grpo"))
    yield "latency", report.plot_latency(pm.simulate("llama3-70b", "h100-8", "llama3-70b-chat"))


def many_jobs():
    load = {"input_len": 2048, "output_len": 256, "weights": "fp8"}
    yield "front", report.plot_front(pm.serve("llama3-70b", "h100-8", tpot_ms=30, **load))
    over = {"system.nic_gbps_per_gpu": [100, 400], "system.num_devices": [64, 256, 1024, 4096]}
    table = pm.sweep(*LLAMA, over)
    yield "scaling", report.plot_scaling(table, y="tokens_per_s", by="system.nic_gbps_per_gpu")
    table = pm.sweep(*LLAMA, {"task.tp": [1, 2, 4, 8], "task.pp": [1, 2, 4, 8, 16]})
    yield "heatmap", report.plot_heatmap(table, "task.pp", "task.tp")
    table = pm.search(*LLAMA[:2], LLAMA_JOB, top=None)
    table = table[table["step_time_s"] < 2 * table["step_time_s"].min()]
    yield (
        "pareto",
        report.plot_pareto(table, "peak_memory_bytes", "step_time_s", labels=["tp", "pp"]),
    )
    yield "accuracy", report.plot_accuracy(pm.validate().rows, in_sample=True)


def job_of(model, strategy):
    """One strategy over all GPUs; or one inside each node, and another between nodes."""
    system, groups, batch = WORKLOADS[model]
    gpus = pm.load_system(system).num_devices
    tables = "mp" if "mlp" in groups else "ddp"
    task = {"global_batch": batch, "emb_parallel": [tables], "emb_parallel_degree": [gpus]}
    if "mlp" not in groups:  # an LLM's activations do not fit unless they are recomputed
        task["recompute"] = "full"
    for group in groups:
        task[f"{group}_parallel"] = strategy
        task[f"{group}_parallel_degree"] = [gpus] if len(strategy) == 1 else [8, gpus // 8]
    return model, system, task


def overlap():
    runs = {}
    for gpus in (64, 128):  # fewer cannot hold the tables
        system = {**pm.load_system("zionex_128").given(), "num_devices": gpus}
        task = {**pm.load_task("dlrm_train").given(), "mlp_parallel": ["ddp"]}
        task |= {"emb_parallel_degree": [gpus], "mlp_parallel_degree": [gpus]}
        runs[f"{gpus} GPUs"] = pm.simulate("dlrm_a", system, {**task, "local_emb_bs": 512 * gpus})
    return report.plot_breakdown(runs)


def strategies():
    rows = []
    for model in WORKLOADS:
        runs = [pm.simulate(*job_of(model, each), cost_model="madmax") for each in STRATEGIES]
        for strategy, run in zip(STRATEGIES, runs, strict=True):
            gain = run.samples_per_s / runs[0].samples_per_s
            rows.append((model, ", ".join(strategy).upper(), gain, run.fits))
    table = pd.DataFrame(rows, columns=["model", "strategy", "speedup over FSDP", "fits"])
    return report.plot_heatmap(table, "strategy", "model", "speedup over FSDP", **BEST_OF_ROW)


def clouds():
    names = [name for name, path in presets("system").items() if path.parent.name == "cloud"]
    over = {"system": names, "system.num_devices": [32, 64, 128, 256]}
    task = {"global_batch": 65536, "train_tokens": 1e9}
    table = pm.sweep("dlrm_a", names[0], task, over, cost_model="madmax")
    hours = "time for a billion samples (h)"
    table[hours] = 24 * table["days"]
    ax = pyplot.figure(figsize=(5.5, 4), layout="constrained").add_subplot()  # for long names
    how = {"by": "system", "labels": list(over), "better": ("lower", "lower")}
    return report.plot_pareto(table, hours, "dollars", ax, **how)


def resources():
    tables = []
    for model in WORKLOADS:
        table = pm.sensitivity(*job_of(model, ["fsdp"]), factor=4, cost_model="madmax")
        gain = table["step_time_s"] / table["faster_s"]
        faster = table["resource"].str.replace("_", " ").str.replace("flop", "FLOP")
        tables.append(
            table.assign(model=model, resource_made_four_times_faster=faster, speedup=gain)
        )
    table = pd.concat(tables)
    return report.plot_heatmap(
        table, "resource_made_four_times_faster", "model", "speedup", **BEST_OF_ROW
    )


def madmax_studies():
    for study in (overlap, strategies, clouds, resources):
        yield f"madmax-{study.__name__}", study()


if __name__ == "__main__":
    for figures in (one_job, many_jobs, madmax_studies):
        for name, ax in figures():
            report.save_figure(ax, HERE / f"{name}.png", dpi=150)
