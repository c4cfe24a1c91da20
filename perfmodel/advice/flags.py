"""How to make an advised change: in the flags of the job's framework, or else in perfmodel's."""

import shlex
from collections.abc import Iterator
from functools import cached_property

from perfmodel.errors import ConfigError
from perfmodel.launch import TARGETS
from perfmodel.launch.flags import LaunchFlags
from perfmodel.results.builder import result_of
from perfmodel.results.changes import Variant
from perfmodel.tasks.case import COST_MODELS, choose_cost_model

# The targets that are not named after their framework. Megatron-DeepSpeed has none.
_TARGETS = {"hf": "deepspeed", "deepspeed": ""}


class Launcher:
    """It compares the launch of a changed job with that of the job as it was given."""

    def __init__(self, start: Variant) -> None:
        self.start = start

    @cached_property
    def _before(self) -> LaunchFlags | None:
        return _launch(self.start)

    def can_launch(self, changed: Variant) -> bool:
        """Return whether the framework's flags can express all that a change adds."""
        if self._before is None:
            return True
        after = _launch(changed)
        return after is not None and set(after.refusals) <= set(self._before.refusals)

    def flags(self, changed: Variant) -> str:
        """Return the framework's flags where they alone make the change, and else `--set`."""
        before, after = self._before, _launch(changed)
        if before and after and before.document == after.document and before.args != after.args:
            return " ".join(_differences(before, after))
        words = [f"--set task.{setting}" for setting in str(changed).split(", ")]
        job = changed.evaluation
        # A key that MAD-Max's format lacks changes the default cost model.
        default = choose_cost_model(job.model, job.system, job.given, None)
        if job.cost_model is not default and job.cost_model.name in COST_MODELS:
            words.append(f"--cost-model {job.cost_model.name}")
        return " ".join(words)


def _launch(variant: Variant) -> LaunchFlags | None:
    """Return a job's flags; None if its framework has none for it."""
    job, name = variant.evaluation, variant.evaluation.conventions.name
    if (target := TARGETS.get(_TARGETS.get(name, name))) is None:
        return None
    if not (target.serves or job.task.trains or job.model.has_tables):
        return None
    try:
        return target.write(result_of(job))
    except ConfigError:
        return None


def _differences(before: LaunchFlags, after: LaunchFlags) -> Iterator[str]:
    old, new = (_settings(launch) for launch in (before, after))
    yield from (text for name, text in new.items() if old.get(name) != text)
    yield from (f"without {name}" for name in old if name not in new)


def _settings(launch: LaunchFlags) -> dict[str, str]:
    """Return each flag with the words that follow it, and each variable with its value."""
    args = launch.args
    starts = [at for at, word in enumerate(args) if word.startswith("--")]
    spans = zip(starts, [*starts[1:], None], strict=False)
    flags = {args[at]: shlex.join(args[at:end]) for at, end in spans}
    return flags | {name: f"with {name}={shlex.quote(x)}" for name, x in launch.env.items()}
