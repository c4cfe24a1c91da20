"""`perfmodel topology`: the rank groups, where each rank sits, and the fabric under load."""

from pathlib import Path
from typing import Annotated

from typer import Option

from perfmodel.cli import options
from perfmodel.cli.output import note, print_json, show, warn, write_figure, writing
from perfmodel.errors import ConfigError, suggest

_RANKS_SHOWN = 8

RankOption = Annotated[
    list[int] | None,
    Option("--rank", metavar="N", help="A rank to place. May be repeated. Default: a few."),
]
HighlightOption = Annotated[
    str | None,
    Option("--highlight", metavar="DOMAIN", help="To mark in the figure. Default: most exposed."),
]
ExportOption = Annotated[
    Path | None, Option("--export", metavar="FILE", help="Write the graph: .graphml or .json.")
]


def topology(
    model: options.ModelOption = options.DEFAULT_MODEL,
    system: options.SystemOption = options.DEFAULT_SYSTEM,
    task: options.TaskOption = options.DEFAULT_TASK,
    settings: options.SetOption = None,
    cost_model: options.CostModelOption = None,
    calibration: options.CalibrationOption = None,
    ranks: RankOption = None,
    highlight: HighlightOption = None,
    export: ExportOption = None,
    as_json: options.JsonOption = False,
    figures_dir: options.FiguresDirOption = options.DEFAULT_FIGURES_DIR,
    no_figures: options.NoFiguresOption = False,
    figure_format: options.FormatOption = "png",
) -> None:
    """Show the rank groups, their places and the fabric's load."""
    from perfmodel.cli.configs import load_configs
    from perfmodel.report.ranks import group_grid, rank_groups, seat_grid, seats
    from perfmodel.report.summary import layout, title
    from perfmodel.report.text import grid_table
    from perfmodel.report.traffic import plot_fabric
    from perfmodel.systems.graphs import MAX_GRAPH_DEVICES, working_graph, write_graph
    from perfmodel.tasks.simulate import simulate

    options.check_figures(no_figures, figures_dir, figure_format, highlight=highlight)
    configs = load_configs(model, system, task, settings)
    result = simulate(*configs, cost_model=cost_model, calibration=calibration)
    domains, count = result.domains, result.num_devices
    if highlight is not None and highlight not in domains:
        hint = suggest(highlight, domains) if domains else "this job has none, so leave it out"
        raise ConfigError(f"--highlight {highlight}: not a domain with traffic; {hint}")
    warn(result.warnings)
    groups = rank_groups(result)
    if export is not None:
        with writing(export):
            write_graph(working_graph(result.details.placed_system.plain_fabric), export)
    if as_json:
        lists = {name: rows.tolist() for name, rows in groups.items()}
        print_json({"groups": lists, "ranks": seats(result, ranks or range(count))})
    else:
        few = dict.fromkeys((*range(min(count, _RANKS_SHOWN)), count - 1))
        placed = seat_grid(result, groups, ranks or list(few))
        show(f"{title(result)}\n{layout(result)}\n")
        if groups:
            show(grid_table(group_grid(result, groups)))
            print()
        show(grid_table(placed))
    if not no_figures and count > MAX_GRAPH_DEVICES:
        note(f"no figure: the fabric is drawn for up to {MAX_GRAPH_DEVICES:,} GPUs")
    elif not no_figures:
        marked = highlight or max(domains, key=lambda name: domains[name].exposed_s, default=None)
        write_figure(plot_fabric(result, highlight=marked), figures_dir / f"fabric.{figure_format}")
