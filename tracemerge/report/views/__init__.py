"""A result arranged for showing. The findings, the page and the plots all draw on it, and so agree."""

from tracemerge.report.views.flamegraph import Frame, flame
from tracemerge.report.views.heatmap import HeatMap, heat
from tracemerge.report.views.labelling import labels
from tracemerge.report.views.lines import on_host, plotted_hosts, power_lines, resampled
from tracemerge.report.views.ranking import costed, each_row, own_idle_j, plottable_kernels, ranked_regions, unresolved
from tracemerge.report.views.totals import RunTotals, hosts, other_sensors, run_totals, runs
from tracemerge.report.views.wording import (
    NOUNS,
    bounded_watts,
    clipped,
    excess,
    joules,
    one_of,
    path_name,
    process_names,
    sensor_name,
    share,
    watts,
)

__all__ = [
    "NOUNS", "Frame", "HeatMap", "RunTotals", "bounded_watts", "clipped", "costed", "each_row", "excess", "flame",
    "heat", "hosts", "joules", "labels", "on_host", "one_of", "other_sensors", "own_idle_j", "path_name",
    "plottable_kernels", "plotted_hosts", "power_lines", "process_names", "ranked_regions", "resampled", "run_totals",
    "runs", "sensor_name", "share", "unresolved", "watts",
]  # fmt: skip
