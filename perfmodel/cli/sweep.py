"""`perfmodel sweep`: one row for each point in the product of some keys."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args

from typer import Argument, Option

from perfmodel.cli import options
from perfmodel.cli.output import warn
from perfmodel.errors import ConfigError
from perfmodel.files import Kind

if TYPE_CHECKING:
    from perfmodel.explore.sweep.spec import Spec

_OVER_HELP = (
    'Vary a key: task.tp=1,2,4, or a JSON list, or {"start":1,"stop":8,"factor":2}. '
    "Keys that move together: task.tp,task.pp=2:4,4:2."
)


def sweep(
    spec_file: Annotated[
        Path | None, Argument(metavar="[SPEC]", help="A file with model, system, task and over.")
    ] = None,
    model: options.ModelOption = "",
    system: options.SystemOption = "",
    task: options.TaskOption = "",
    over: Annotated[list[str] | None, Option(metavar="KEY=VALUES", help=_OVER_HELP)] = None,
    settings: options.SetOption = None,
    best: Annotated[
        str | None,
        Option(metavar="BY", help="Search each point's layouts by time, cost, energy or a column."),
    ] = None,
    where: options.WhereOption = None,
    breakdown: options.BreakdownOption = False,
    out: options.OutOption = None,
    workers: Annotated[
        int | None, Option(min=1, max=1024, metavar="N", help="Processes. Default: one per core.")
    ] = None,
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="Run on this Dask cluster.")
    ] = None,
    cost_model: options.CostModelOption = None,
    calibration: options.CalibrationOption = None,
    as_json: options.JsonOption = False,
    html: options.HtmlOption = None,
) -> None:
    """Predict every combination of some keys' values. With --out, a stopped sweep resumes."""
    from perfmodel.cli.sweeping import carry_out
    from perfmodel.explore.limits import parse_limits
    from perfmodel.explore.sweep.over import key_names
    from perfmodel.explore.sweep.run import plan_sweep
    from perfmodel.explore.sweep.spec import Spec, expanded, read_spec
    from perfmodel.results.diagnosis import MARGIN

    if out and as_json:
        raise ConfigError("--out and --json each take the whole table; give one")
    if scheduler and workers:
        raise ConfigError("--workers and --scheduler each say where to run; give one")
    spec = read_spec(spec_file) if spec_file else Spec()
    varied = expanded(spec.over | _parse_overs(over or []))
    keys = [name for key in varied for name in key_names(key)]
    plan = plan_sweep(
        _configs(spec, (model, system, task), settings, keys),
        varied,
        best=(best or spec.best or "").lower() or None,
        margin=MARGIN if spec.margin is None else spec.margin,
        cost_model=cost_model,
        calibration=calibration,
        streamed=out is not None,
        where=parse_limits(spec.where) + parse_limits(where),
        breakdown=breakdown or spec.breakdown,
    )
    carry_out(plan, out, workers, scheduler, as_json, html)


def _parse_overs(texts: list[str]) -> dict[str, Any]:
    varied = {}
    for key, values in map(_parse_over, texts):
        if key in varied:
            raise ConfigError(f"--over {key} is given twice; list all its values in one")
        varied[key] = values
    return varied


def _parse_over(text: str) -> tuple[str, Any]:
    from perfmodel.cli.configs import whole_key

    key, equals, values = text.partition("=")
    if not equals or not values.strip():
        raise ConfigError(f"--over {text}: write KEY=VALUES, as in task.tp=1,2,4")
    key = ",".join(map(whole_key, key.split(",")))
    if isinstance(parsed := options.parse_value(values), list | dict):
        return key.strip(), parsed
    if "," in key:
        return key.strip(), [_parse_values(each, ":") for each in values.split(",")]
    return key.strip(), _parse_values(values, ",")


def _parse_values(text: str, separator: str) -> list[Any]:
    return [options.parse_value(each.strip()) for each in text.split(separator)]


def _configs(
    spec: "Spec", flags: tuple[str, ...], settings: list[str] | None, varied: list[str]
) -> list[Any]:
    """Each config from its flag or else the spec, with `--set` applied."""
    from perfmodel.cli.configs import load_changed, parse_settings

    if not varied:
        raise ConfigError("nothing to vary; give a spec with 'over', or --over task.tp=1,2,4")
    changes, configs = parse_settings(settings), []
    for kind, flag in zip(get_args(Kind), flags, strict=True):
        source = flag or getattr(spec, kind)
        if source is None and kind not in varied:
            if not changes[kind] and not any(key.startswith(f"{kind}.") for key in varied):
                raise ConfigError(f"no {kind} is given; name one with -{kind[0]}, or in the spec")
            source = {}
        elif flag and kind in varied:
            warn([f"-{kind[0]} has no effect, since the sweep varies the whole {kind}"])
        for key in changes[kind]:
            if kind in varied or f"{kind}.{key}" in varied:
                raise ConfigError(f"--set {kind}.{key}: the sweep varies it; use --over instead")
        configs.append(load_changed(lambda keys: keys, kind, source, changes[kind]))
    return configs
