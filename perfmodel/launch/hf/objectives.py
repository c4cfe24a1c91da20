"""What a job trains towards, and how it batches its samples."""

from typing import Any

from perfmodel.launch.hf import settings
from perfmodel.launch.reading import UNKNOWN_LENGTHS, Reading, Unknown
from perfmodel.launch.table import Options, named, take, typed

# Settings of a preference or distillation loss that cost no time.
_LOSS_KEYS = (
    *("beta", "rl_beta", "trl.beta", "pref_beta", "pref_ftx", "pref_bco_weight", "simpo_gamma"),
    *("loss_type", "loss_weights", "dpo_loss_type", "dpo_loss_weights", "rpo_alpha", "ld_alpha"),
    *("label_smoothing", "dpo_label_smoothing", "use_weighting", "dpo_use_weighting", "sft_alpha"),
    *("f_divergence_type", "f_alpha_divergence_coef", "discopop_tau", "disable_dropout"),
    *("temperature", "max_prompt_length", "max_prompt_len", "max_completion_length"),
    *("max_new_tokens", "precompute_ref_batch_size", "teacher_model_revision"),
)


def read_dpo(options: Options, reading: Reading, has_reference: bool = True) -> None:
    reading.set("task.type", "finetune")
    reading.set("task.objective", "dpo")
    other = settings.first(options, "ref_model", "ref_model_name_or_path")
    if settings.is_on(options, "precompute_ref_log_probs"):
        reading.ignored.append("the reference's one pass over the data, before training starts")
        has_reference = False
    if not has_reference:
        reading.set("task.reference", False)
    elif other is not None:
        is_same = other == reading.get("model.name")
        reading.set("task.reference", None if is_same and not _has_adapters(reading) else other)
    take(options, *_LOSS_KEYS)


def _has_adapters(reading: Reading) -> bool:
    return reading.get("task.lora_rank") is not None


def read_distillation(options: Options, reading: Reading, generated_share: float) -> None:
    """`generated_share` is the tool's default for `lmbda`: the steps on the student's own text."""
    reading.set("task.type", "finetune")
    teacher = settings.first(options, "teacher_model_name_or_path", "teacher_model")
    if teacher is None and take(options, "teacher_model_server"):
        reading.ignored.append("the wait for the teacher's server")
    else:
        reading.set("task.objective", "distillation")
        reading.set("task.teacher", Unknown("left out") if teacher is None else teacher)
    given = settings.first(options, "lmbda")
    share = generated_share if given is None else typed(given, "float")
    if share != 0 or settings.is_on(options, "seq_kd"):
        reading.ignored.append(
            f"the generation of samples ({named('lmbda', [share])}), which may outlast training"
        )
    take(options, "seq_kd", *_LOSS_KEYS)


def refuse(reading: Reading, objective: str) -> None:
    """Leave the task's type open, so that the job is priced only if the user asks for that."""
    reading.stated.pop("task.type", None)
    reading.ignored.append(f"{objective}, which is not plain fine-tuning")
    reading.missing["task.type"] = (
        f"the job runs {objective}, whose other passes are not priced; "
        "type finetune gives the trained model's alone, on single sequences"
    )


def read_batching(reading: Reading, cap: str, joined: Any = False) -> list[str]:
    """Settle padding and packing, and return a remark if a cap must stand for the lengths.

    `joined` samples fill each sequence and attend across it, so their lengths do not matter.
    """
    if joined is True:
        reading.stated.pop("task.sample_packing", None)
    if joined is True or reading.get("task.sample_packing"):
        for key in ("task.padding", "task.balance_lengths"):
            reading.stated.pop(key, None)
            reading.defaults.pop(key, None)
        return []
    return [] if reading.get("task.padding") == "max_length" else [UNKNOWN_LENGTHS.format(cap=cap)]
