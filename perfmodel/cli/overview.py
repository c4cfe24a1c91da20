"""What `perfmodel run` prints for a model and some GPUs, with no task."""

import shlex
from pathlib import Path

from rich.text import Text

from perfmodel.advice.overview import MARGINAL, QUESTION_KEYS, Answer, overview
from perfmodel.arrays import integer
from perfmodel.cli import options
from perfmodel.cli.configs import load_changed, parse_settings, whole_key
from perfmodel.cli.flags import FromFlag, as_flags
from perfmodel.cli.output import note, print_json, show, show_command, warn, write_html
from perfmodel.constants import load_calibration
from perfmodel.files import some_gpus, stem
from perfmodel.models.loading import load_model
from perfmodel.models.structure import Model
from perfmodel.report import overview as words
from perfmodel.report.text import Indented, verdict_text
from perfmodel.systems.cluster import System, load_system

_MOST_BUDGET = 64  # GPUs; of more, `serve` is asked how many a rate needs, and not to fill them
_REQUEST_RATE = 10
_DEFAULT_TASK_GPUS = 128


def asks_overview(model: str, system: str, settings: list[str]) -> tuple[Model, System] | None:
    """Return the model and the system, unless a task is given by its keys or is MAD-Max's."""
    changes = parse_settings(settings, quiet=True)
    stated = parse_settings([x for x in settings if not isinstance(x, FromFlag)], quiet=True)
    if stated["task"] or changes["task"].keys() - set(QUESTION_KEYS):
        return None
    loaded = load_changed(load_model, "model", model, changes["model"])
    if loaded.has_tables:
        cluster = load_changed(load_system, "system", system, changes["system"], quiet=True)
        if cluster.madmax_format or cluster.num_devices == _DEFAULT_TASK_GPUS:
            return None
    elif system == options.DEFAULT_SYSTEM:
        note(f"note: the system is the default, {stem(Path(system))}; name yours with -s")
    return loaded, load_changed(load_system, "system", system, parse_settings(settings)["system"])


def show_overview(
    configs: tuple[Model, System],
    names: tuple[str, str],
    settings: list[str],
    calibration: Path | None,
    as_json: bool,
    html: Path | None,
) -> None:
    model, system = configs
    keys = parse_settings(settings, quiet=True)["task"]
    answers = overview(model, system, keys, calibration)
    kept = [x for x in settings if not whole_key(x.partition("=")[0]).startswith("task")]
    more = ["--calibration", str(calibration)] if calibration else []
    commands = {x.job: [*_command(x, system, names, kept), *more] for x in answers if not x.reason}
    if html is not None:
        from perfmodel.report.web.overview import overview_page

        asked = {"task": keys, "calibration": load_calibration(calibration)}
        write_html(overview_page(model, system, answers, commands, **asked), html)
    if as_json:
        jobs = {x.job: words.as_dict(x) for x in answers}
        for job, command in commands.items():
            jobs[job]["command"] = shlex.join(command)
        about = {"model": model.name, "params": model.params, "gpu": system.gpu.name}
        about["num_devices"] = integer(system.num_devices)
        print_json(about | jobs | {"warnings": words.warnings(answers, model)})
        return
    show(Text(words.heading(model, system), style="bold"))
    for answer in answers:
        name = f"\n{words.NAMES[answer.job]}: "
        show(Text.assemble((name, "cyan"), verdict_text(words.verdict(answer))))
        for line in words.details(answer):
            show(Indented(line))
        if answer.job in commands:
            show_command(commands[answer.job], indent="  ")
    if assumed := words.assumed(answers, model):
        show(f"\n{assumed}")
    warn(words.warnings(answers, model))


def _command(answer: Answer, system: System, names: tuple[str, str], kept: list[str]) -> list[str]:
    """The words of the command that goes further."""
    model, place = names
    if answer.gpus:
        kept = [x for x in kept if whole_key(x.partition("=")[0]) != "system.num_devices"]
        if named := some_gpus(place):
            place = f"{answer.gpus}x{named.short_name or named.gpu}"
        else:
            kept = [*kept, f"system.num_devices={answer.gpus}"]
    job = ["-m", model, "-s", place]
    if answer.job == "serving":
        load = [x for key, value in answer.keys.items() for x in (_flag(key), str(value))]
        if not answer.runs or system.num_devices > _MOST_BUDGET:
            load += ["--request-rate", str(_REQUEST_RATE)]
        return ["perfmodel", "serve", *job, *(x for each in kept for x in ("--set", each)), *load]
    keys = [f"task.{key}={value}" for key, value in answer.keys.items()]
    job += ["-t", answer.preset] if answer.preset else []
    tight = ["--margin", "0"] if any(run.verdict == MARGINAL for run in answer.runs) else []
    return ["perfmodel", "search", *job, *as_flags([*kept, *keys]), *tight]


def _flag(key: str) -> str:
    return f"--{key.replace('_', '-')}"
