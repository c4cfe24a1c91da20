"""The formats of job files. Each reader gives None for a file that is not its own."""

from collections.abc import Callable

from perfmodel.errors import ConfigError, either
from perfmodel.launch import hf, serving, training, verl
from perfmodel.launch.combining import are_rivals, software
from perfmodel.launch.job_file import JobFile
from perfmodel.launch.reading import Reading
from perfmodel.redaction import shown

Reader = Callable[[JobFile], Reading | None]

READERS: list[Reader] = [
    serving.read_benchmark,
    verl.read_verl,
    training.read_megatron,
    training.read_torchtitan_log,
    training.read_torchtitan,
    *(serving.read_vllm, serving.read_sglang, serving.read_lmdeploy),
    *(hf.read_deepspeed, hf.read_accelerate, hf.read_axolotl, hf.read_llamafactory),
    *(hf.read_swift, hf.read_trainer),
]
_KNOWN = (
    "Megatron's command or log; torchtitan's recipe, command, TOML or log; the commands and "
    "configs of Hugging Face's Trainer, TRL, ms-swift, DeepSpeed, accelerate, Axolotl and "
    "LLaMA-Factory; verl's command; the commands of vLLM, SGLang and LMDeploy, and the output of "
    "their benchmarks; and those commands in a Kubernetes manifest or a compose file"
)
_MOST_NAMED = 3  # of the programs in a file that is refused


def read_job(file: JobFile) -> Reading:
    """Return what the first reader that knows a file makes of it."""
    readings = filter(None, (read(file) for read in READERS))
    if (reading := next(readings, None)) is None:
        raise ConfigError(f"{file.path}: no job was found in it{_why(file)}; import reads {_KNOWN}")
    for other in readings if file.is_script else ():
        if are_rivals(reading, other):
            raise ConfigError(
                f"{file.path}: may start a job of {software(reading)} or of {software(other)}; "
                "give the command of one"
            )
    return reading


def _why(file: JobFile) -> str:
    """Name the programs that look like jobs, since they are given flags or a launcher."""
    jobs = [x for x in file.commands if x.launchers or any("--" in word for word in x.arguments)]
    names = [job.program.rpartition("/")[2] for job in reversed(jobs)]
    names = [name for name in dict.fromkeys(names) if shown("program", name) == name]
    return f" (it does not know {either(names[:_MOST_NAMED])} as run here)" if names else ""
