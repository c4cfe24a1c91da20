"""Print how far perfmodel is from the tables in measured/. It needs no GPU."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

import perfmodel as pm
from perfmodel.arrays import GIB
from perfmodel.validation.kernels import kernel_residuals

MEASURED = Path(__file__).parent / "measured"

Errors = Iterator[tuple[str, pd.Series]]  # what was measured, and predicted / measured - 1


def read(subject: str) -> pd.DataFrame:
    return pd.read_csv(MEASURED / f"h100_{subject}.csv")


def kernels() -> Errors:
    for subject, stage in (("attention", "phase"), ("lookups", "op")):
        table = read(subject)
        table["error"] = np.expm1(kernel_residuals(table)(pm.load_calibration()))
        for words, rows in table.groupby(["kernel", stage]):
            yield " ".join((f"{subject}:", *words)), rows["error"]


def steps() -> Errors:
    def errors(subject: str) -> pd.Series:
        rows = pm.validate(MEASURED / f"h100_{subject}.csv").rows
        return rows["predicted"] / rows["measured"] - 1

    yield "ViT inference", errors("vit")
    for graphed, rows in errors("dlrm").groupby(read("dlrm")["compiled"]):
        yield f"DLRM, {'CUDA graph' if graphed else 'eager'}", rows


def tuned(row: pd.Series) -> pm.Result:
    keys = ["seq_len", "micro_batch", "recompute", "attention", "master_weights", "grad_dtype"]
    task = {"type": "finetune", "framework": "pytorch", **row[keys]}
    task |= {"global_batch": row["micro_batch"], "freeze_layers": row["frozen_layers"]}
    if row["lora_rank"]:
        task |= {"lora_rank": row["lora_rank"], "lora_targets": row["lora_targets"].split(";")}
    return pm.simulate(row["model"], {"gpu": row["gpu"], "num_devices": 1}, task)


def tuning() -> Errors:
    table = read("finetune")
    results = [tuned(row) for _, row in table.iterrows()]
    memory = [each.allocated_bytes / GIB for each in results] / table["peak_allocated_gib"] - 1
    yield "LoRA, peak memory", memory[table["lora_rank"] > 0]
    yield "full and partial tuning, peak memory", memory[table["lora_rank"] == 0]
    yield "tuning, step time", [each.step_time_s for each in results] / table["step_time_s"] - 1


if __name__ == "__main__":
    print("| measured | rows | median error | worst | bias |\n|---|--:|--:|--:|--:|")
    for what, errors in (*kernels(), *steps(), *tuning()):
        sizes = errors.abs()
        cells = f"{sizes.median():.1%} | {sizes.max():.0%} | {errors.median():+.0%}"
        print(f"| {what} | {len(errors)} | {cells} |")
