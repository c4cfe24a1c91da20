"""Strong scaling of Llama 3 405B: one batch on ever more H100s, each count at its best layout."""

import perfmodel as pm

TASK = {"seq_len": 8192, "global_batch": 2048, "framework": "megatron", "train_tokens": 15.6e12}

table = pm.sweep(
    "llama3-405b",
    {"gpu": "h100-sxm"},
    TASK,
    over={"system.num_devices": [2**power for power in range(8, 17)]},
    best="time",
)
table = table[table.valid].rename(columns={"system.num_devices": "gpus"}).convert_dtypes()
table["efficiency"] = table.mfu / table.mfu.max()

layout = ["tp", "cp", "pp", "vpp", "dp", "micro_batch", "recompute"]
shown = table[["gpus", *layout, "step_time_s", "mfu", "efficiency", "days"]]
print(shown.to_string(index=False, float_format="{:.2f}".format))
