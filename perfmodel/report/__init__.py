"""Figures, traces and launch flags. Each `plot_` function takes and returns matplotlib axes."""

from perfmodel.launch import launch_flags
from perfmodel.report import explain as explain  # it registers Result.explain's words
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
