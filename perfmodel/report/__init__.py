"""Figures, traces and launch flags. Each `plot_` function takes and returns matplotlib axes."""

from typing import TYPE_CHECKING

from perfmodel.loading import on_first_use

if TYPE_CHECKING:
    from perfmodel.launch import launch_flags
    from perfmodel.report.deployments import plot_front
    from perfmodel.report.html import html_report
    from perfmodel.report.latency import plot_latency
    from perfmodel.report.plots.accuracy import plot_accuracy
    from perfmodel.report.plots.breakdown import plot_breakdown
    from perfmodel.report.plots.heatmap import plot_heatmap
    from perfmodel.report.plots.memory import plot_memory
    from perfmodel.report.plots.pareto import plot_pareto
    from perfmodel.report.plots.roofline import plot_roofline
    from perfmodel.report.plots.scaling import plot_scaling
    from perfmodel.report.style import save_figure
    from perfmodel.report.table_plan import plot_tables
    from perfmodel.report.timeline import plot_pipeline, plot_timeline
    from perfmodel.report.trace import write_trace
    from perfmodel.report.traffic import plot_fabric, plot_traffic
else:
    __getattr__, __dir__ = on_first_use(
        __name__,
        {
            "html_report": "report.html",
            "launch_flags": "launch",
            "plot_accuracy": "report.plots.accuracy",
            "plot_breakdown": "report.plots.breakdown",
            "plot_fabric": "report.traffic",
            "plot_front": "report.deployments",
            "plot_heatmap": "report.plots.heatmap",
            "plot_latency": "report.latency",
            "plot_memory": "report.plots.memory",
            "plot_pareto": "report.plots.pareto",
            "plot_pipeline": "report.timeline",
            "plot_roofline": "report.plots.roofline",
            "plot_scaling": "report.plots.scaling",
            "plot_tables": "report.table_plan",
            "plot_timeline": "report.timeline",
            "plot_traffic": "report.traffic",
            "save_figure": "report.style",
            "write_trace": "report.trace",
        },
    )

__all__ = [
    "html_report",
    "launch_flags",
    "plot_accuracy",
    "plot_breakdown",
    "plot_fabric",
    "plot_front",
    "plot_heatmap",
    "plot_latency",
    "plot_memory",
    "plot_pareto",
    "plot_pipeline",
    "plot_roofline",
    "plot_scaling",
    "plot_tables",
    "plot_timeline",
    "plot_traffic",
    "save_figure",
    "write_trace",
]
