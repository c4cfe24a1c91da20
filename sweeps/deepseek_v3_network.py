"""How the best layout of DeepSeek-V3 on 2,048 H800s changes with the network's rate."""

import perfmodel as pm

TASK = {"seq_len": 4096, "global_batch": 16384, "precision": "fp8", "framework": "megatron"}
TASK |= {"grad_dtype": "bf16", "ep_overlap": True}

table = pm.sweep(
    "deepseek-v3",
    "h800-2048",
    TASK,
    over={"system.nic_gbps_per_gpu": [50, 100, 200, 400, 800, 1600]},
    best="time",
)
table = table.rename(columns={"system.nic_gbps_per_gpu": "nic_gbps"}).convert_dtypes()

layout = ["tp", "cp", "pp", "vpp", "ep", "etp", "micro_batch", "recompute"]
shown = table[["nic_gbps", *layout, "step_time_s", "exposed_comm_s"]]
print(shown.to_string(index=False, float_format="{:.2f}".format))
