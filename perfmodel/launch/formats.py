"""The formats of job files. Each reader gives None for a file that is not its own."""

from collections.abc import Callable

from perfmodel.launch import hf, serving, training
from perfmodel.launch.job_file import JobFile
from perfmodel.launch.reading import Reading

Reader = Callable[[JobFile], Reading | None]

READERS: list[Reader] = [
    serving.read_benchmark,
    training.read_megatron,
    training.read_torchtitan_log,
    training.read_torchtitan,
    *(serving.read_vllm, serving.read_sglang, serving.read_lmdeploy),
    *(hf.read_deepspeed, hf.read_accelerate, hf.read_axolotl, hf.read_llamafactory),
    hf.read_trainer,
]
KNOWN = (
    "Megatron's command or log, torchtitan's TOML or log, DeepSpeed's JSON, the YAML of "
    "accelerate, Axolotl and LLaMA-Factory, the commands of vLLM, SGLang and LMDeploy, and the "
    "output of vllm bench"
)
