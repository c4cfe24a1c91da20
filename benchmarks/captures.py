"""Check `from_torch` on transformers' modules, and rewrite the preset that it makes.

pip install -e ".[torch]" transformers
python benchmarks/captures.py configs            # Llama, BERT and ViT against their configs
python benchmarks/captures.py classes [--layers N] [NAME ...]   # those that no config reads
python benchmarks/captures.py preset
"""

import argparse
import time
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import perfmodel as pm

PRESET = Path(__file__).parents[1] / "model_cfgs" / "captured" / "resnet-50.json"
IMAGE = torch.zeros(1, 3, 224, 224)
LLAMA = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
LLAMA |= {"num_key_value_heads": 8, "vocab_size": 128256, "tie_word_embeddings": True}
# A class, its config's keys, its input, and a micro-batch.
KNOWN = (
    ("LlamaForCausalLM", LLAMA, torch.zeros(1, 2048, dtype=torch.int64), 2),
    ("BertForMaskedLM", {}, torch.zeros(1, 512, dtype=torch.int64), 32),
    ("ViTForImageClassification", {"num_labels": 1000}, IMAGE, 128),
)
LAYOUTS = ({}, {"master_weights": False}, {"zero": 3}, {"recompute": "full"}, {"pp": 2, "zero": 1})


def built(name: str, config: Any) -> Any:
    config.architectures = [name]
    with torch.device("meta"):
        return getattr(transformers, name)._from_config(config)


def figures(result: pm.Result) -> tuple[float, float, float]:
    flops = result.operations.flops @ result.operations["count"]
    return flops, result.peak_memory_bytes, result.step_time_s


def against_configs() -> None:
    print("| module | FLOPs | peak memory | step time |\n|---|---|---|---|")
    for name, keys, example, batch in KNOWN:
        module = built(name, getattr(transformers, name).config_class(**keys))
        captured = pm.from_torch(module, (example,))
        task = {"type": "pretrain", "framework": "pytorch", **captured.sample}
        task |= {"micro_batch": batch, "global_batch": 16 * batch}
        gaps = []
        for layout in LAYOUTS:
            models = captured, module.config.to_dict()
            ours, theirs = (figures(pm.simulate(x, "h100-8", task | layout)) for x in models)
            gaps.append([abs(a / b - 1) for a, b in zip(ours, theirs, strict=True)])
        print(f"| {name} | {' | '.join(f'{max(x):.1%}' for x in zip(*gaps, strict=True))} |")


def is_refused(config: Any, name: str) -> bool:
    try:
        pm.load_model(config.to_dict() | {"architectures": [name]})
    except pm.ConfigError:
        return True
    return False


def shorten(module: Any, layers: int) -> None:
    for path, each in list(module.named_modules()):
        if isinstance(each, torch.nn.ModuleList) and not any(map(str.isdigit, path.split("."))):
            del each[layers:]


def refused_classes(names: list[str], layers: int | None) -> None:
    system, priced = {"gpu": "h100-sxm", "num_devices": 64}, []
    task = {"type": "pretrain", "global_batch": 512, "micro_batch": 8, "zero": 3}
    for kind in names or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        name, start_s = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[kind], time.process_time()
        try:
            if not is_refused(config := transformers.AutoConfig.for_model(kind), name):
                continue
            with torch.device("meta"):
                module = transformers.AutoModelForCausalLM.from_config(config)
        except Exception:  # its default config is incomplete
            continue
        if layers:
            shorten(module, layers)
        try:
            model = pm.from_torch(module, (torch.full((1, 128), 5),))
            assert model.params == sum(weight.numel() for weight in module.parameters())
            outcome = f"{pm.simulate(model, system, task).step_time_s:.3f} s a step"
            outcome += "".join(f"; {text.partition(':')[0]}" for text in model.config["warnings"])
            priced.append(kind)
        except pm.ConfigError as error:
            outcome = f"refused: {error}"
        print(f"{kind} ({time.process_time() - start_s:.0f} s): {outcome}", flush=True)
    print(f"{len(priced)} priced")


def write_preset() -> None:
    module = built("ResNetForImageClassification", transformers.ResNetConfig(num_labels=1000))
    pm.from_torch(module, (IMAGE,), name="resnet-50").save(PRESET)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=("configs", "classes", "preset"))
    parser.add_argument("names", nargs="*", help="model types; by default all")
    parser.add_argument("--layers", type=int, help="keep only each stack's first layers")
    options = parser.parse_intermixed_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    if options.what == "classes":
        refused_classes(options.names, options.layers)
    else:
        {"configs": against_configs, "preset": write_preset}[options.what]()


if __name__ == "__main__":
    main()
