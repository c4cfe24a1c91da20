"""Axolotl's YAML."""

from perfmodel.launch.hf import settings
from perfmodel.launch.hf.deepspeed_json import follow
from perfmodel.launch.hf.fsdp import read_fsdp, read_mesh
from perfmodel.launch.job_file import JobFile
from perfmodel.launch.reading import Reading, Unknown
from perfmodel.launch.table import Options, flag_table, take


def read_axolotl(file: JobFile) -> Reading | None:
    data = file.data
    if "base_model" not in data:
        return None
    reading, options = settings.start("axolotl_yaml"), settings.options_of(data)
    _reword(options, reading)
    flag_table("axolotl").read(options, reading)
    adapter = settings.text(options, "adapter")
    targets = take(options, "lora_target_modules")
    if adapter in ("lora", "qlora"):
        if "task.lora_rank" not in reading.stated:
            reading.missing.setdefault("task.lora_rank", "the adapter has no lora_r")
        if not settings.is_on(options, "lora_target_linear"):
            settings.set_targets(reading, targets)
    else:
        settings.drop_adapters(reading)
        reading.ignored += [f"adapter {adapter}"] * bool(adapter)
    pretrains = data.get("pretraining_dataset") and not adapter
    reading.set("task.type", "pretrain" if pretrains else "finetune")
    if data.get("fsdp") or data.get("fsdp_config"):
        read_fsdp(options, reading)
    follow(reading, data.get("deepspeed"), file)
    read_mesh(reading)
    if not settings.is_on(options, "sample_packing") and not data.get("pad_to_sequence_len"):
        reading.ignored.append("unpacked samples, which may be shorter than sequence_len")
    return settings.finish(reading, options, "axolotl")


def _reword(options: Options, reading: Reading) -> None:
    """Leave only the values that the table knows."""
    settings.reword_kernels(options, reading, "optimizer", "attn_implementation")
    if options.get("bf16") == [False]:
        reading.defaults["task.precision"] = "tf32" if options.get("tf32") == [True] else "fp32"
    if options.get("bf16") == ["auto"] and options.get("fp16") == [True]:
        reading.set("task.precision", Unknown("bf16: auto beside fp16: true"))
    if str(options.get("gradient-checkpointing", [""])[0]).startswith(("offload", "unsloth")):
        options |= {"gradient-checkpointing": [True], "activation-offloading": [True]}
    for name in ("bf16", "torch_compile", "activation_offloading"):
        settings.reword(options, name, {"auto|legacy|disk": True})
    if plugins := options.pop("plugins", None):
        loss = [each for each in plugins if "CutCrossEntropy" in str(each)]
        options.setdefault("cut-cross-entropy", [bool(loss)])
        options |= {"plugins": rest} if (rest := [x for x in plugins if x not in loss]) else {}
