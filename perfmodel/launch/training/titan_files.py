"""torchtitan's recipes, command lines and TOML files."""

import re

from perfmodel.errors import ConfigError
from perfmodel.launch.job_file import JobFile
from perfmodel.launch.programs import Command
from perfmodel.launch.reading import Reading, agreed
from perfmodel.launch.table import Options, command_options, file_options, flag_table, spelled, take
from perfmodel.launch.training.drafts import finished
from perfmodel.launch.training.launchers import check_gpus, read_devices
from perfmodel.launch.training.titan_options import titan_draft
from perfmodel.launch.training.titan_python import NoRecipe, Unreadable
from perfmodel.launch.training.titan_recipes import named_recipe, recipe_options, recipes_in

# In 0.3 a subcommand picks the policy of recomputation.
_POLICY = re.compile(r"activation[-_]checkpoint:([\w-]+)")


def read_torchtitan(file: JobFile) -> Reading | None:
    if file.path.suffix == ".py":
        return _read_recipes(file) if "torchtitan" in file.text else None
    if file.data:
        options = file_options(file.data)
        return finished(titan_draft(options, "torchtitan_toml")) if _is_titan(options) else None
    commands = filter(flag_table("torchtitan").owns, file.commands)
    readings = [_read_command(file, command) for command in commands]
    return agreed(readings) if readings else None


def _is_titan(options: Options) -> bool:
    flags = flag_table("torchtitan").flags
    names = {spelled(name) for flag in flags for name in (flag.name, *flag.aliases)}
    return any(x.startswith(("training.", "parallelism.")) for x in options.keys() & names)


def _read_recipes(file: JobFile) -> Reading:
    """Read a file of recipes by itself. With no command to pick one, it tells what all share."""
    try:
        recipes = recipes_in(file)
    except Unreadable as why:
        raise ConfigError(f"{file.path}: the recipe {why}") from None
    readings = []
    for name in (name for name in recipes.functions if not name.startswith("_")):
        try:
            reading = titan_draft(recipe_options(recipes.config(name)), "torchtitan_recipe")
        except NoRecipe:
            continue
        except Unreadable as why:
            reading = _overrides_alone({}, why)
        readings.append(finished(reading))
    if not readings:
        raise ConfigError(f"{file.path}: no function in it plainly returns a Trainer.Config")
    if len(readings) > 1:
        file.notes.append(f"{file.path} has {len(readings)} recipes; import the command of one")
    return agreed(readings)


def _read_command(file: JobFile, command: Command) -> Reading:
    given = command_options(word for word in command.arguments if not _POLICY.fullmatch(word))
    for match in filter(None, map(_POLICY.fullmatch, command.arguments)):
        given["activation-checkpoint"] = [match[1]]
    for negated in [name for name in given if ".no-" in name]:
        given[negated.replace(".no-", ".")] = [False]
        del given[negated]
    try:
        reading = titan_draft(_base(file, command, given) | given, "torchtitan_cmd")
    except Unreadable as why:
        reading = _overrides_alone(given, why)
    reading.ignored += flag_table("torchtitan").unread_environment(command)
    if "system.num_devices" not in reading.stated:
        read_devices(command, file, reading)
    check_gpus(reading)
    return finished(reading)


def _overrides_alone(given: Options, why: Unreadable) -> Reading:
    """Read flags whose config is not known. It may change any default."""
    reading = titan_draft(given, "torchtitan_cmd")
    for key in sorted(reading.defaults.keys() - reading.stated.keys() - {"task.type"}):
        reading.missing[key] = f"the job's config {why}"
    return reading


def _base(file: JobFile, command: Command, given: Options) -> Options:
    """Return the settings of the TOML file or the recipe that a command's flags override."""
    path, module, function = (
        (take(given, flag) or [command.env.get(variable)])[0]
        for flag, variable in (
            ("job.config_file", "CONFIG_FILE"),
            ("module", "MODULE"),
            ("config", "CONFIG"),
        )
    )
    if path:
        if not (linked := file.linked(path, command)):
            raise Unreadable(f"is {path}, which was not found")
        return file_options(linked.data)
    if module and function:
        return named_recipe(file, command, module, function)
    if module or function or command.program.endswith(".sh"):
        raise Unreadable("is left to the script's default")
    return {}
