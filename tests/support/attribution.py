"""Attribution of a simulated run, with no files."""

from tests.support.captures import power, trace
from tracemerge.align import align
from tracemerge.attribute.assign import assign_energy
from tracemerge.attribute.bounds import with_bounds
from tracemerge.model.options import AlignOptions, UnitOptions
from tracemerge.totals import regions
from tracemerge.totals.combine import combine
from tracemerge.totals.host import attribute


def captured(run, signal="power_sample"):
    return trace(run, host="node0"), power(run, signal=signal, host="node0")


def merged(*captures, host="node0", offsets=None, **units):
    options = UnitOptions(**units)
    return combine([attribute(align(host, captures, AlignOptions(offsets=offsets or {})), options)[0]], options)


def judged(run, signal="power_sample"):
    """Each kernel's row beside the truth."""
    timeline = align("node0", captured(run, signal), AlignOptions())
    assigned = assign_energy(timeline)
    rows = with_bounds(regions.kernels(timeline, assigned), 0).set_index("name").assign(truth=run.truth)
    (sensor,) = assigned.by_item.sensors
    return rows.assign(
        alarm=bool(timeline.warnings or sensor.misfit or sensor.diagnostics["frozen_s"]),
        error=rows.energy_j / rows.truth - 1,
        covered=rows.truth.between(rows.low_j, rows.high_j),
        covered_without_floor=(rows.energy_j - rows.truth).abs() <= 1.96 * rows.sd_j,
    )
