"""Which cloud instances train a recommender soonest, and which most cheaply?"""

import perfmodel as pm

INSTANCES = [
    *("aws-p4d", "aws-p4de", "aws-p5", "aws-p5en", "aws-p6-b200"),
    *("azure-nd-a100", "azure-nd-h100", "azure-nd-mi300x", "gcp-a3-mega", "gcp-a3-ultra"),
]
TASK = {"global_batch": 65536, "precision": "fp16", "train_tokens": 1e11}  # samples

table = pm.sweep(
    "dlrm_a", None, TASK, over={"system": INSTANCES, "system.num_devices": [16, 32, 64, 128, 256]}
)
front = pm.pareto(table, minimize=["days", "dollars"])

print(f"{table.fits.sum()} of {len(table)} clusters hold the model. Prices are illustrative.")
print("None is both quicker and cheaper than these:")
shown = front[["system", "system.num_devices", "samples_per_s", "days", "dollars"]]
print(shown.to_string(index=False, float_format="{:,.1f}".format))
