"""Attribute one host's energy to its kernels and regions. Arrays in, arrays out, no I/O.

A kernel's joules and bounds are computed in this order. docs/method.md gives the equations.

    assign/device_work.py   sorts each sensor's kernels into classes (assign/spans.py does so with no device trace)
    fit/                    fits each class's power to the sensor's readings
    assign/split.py         gives each call its joules: its class's power, corrected by the residuals
    fit/covariance.py       turns the fit's covariance into the variance of any sum of calls
    tables/                 sums joules and variances by kernel, region, process and step
    requests/               divides the energy among an inference server's requests, by a fit of its own
    combine.py              sums the hosts, and has bounds.py turn the variances into 95% bounds
"""

from dataclasses import replace
from functools import partial

import pandas as pd

from tracemerge.attribute.assign import assign_energy
from tracemerge.attribute.assign.device_work import Refit
from tracemerge.model.options import UnitOptions
from tracemerge.model.result import Detail, HostTotals
from tracemerge.model.timeline import Timeline
from tracemerge.serving import serve
from tracemerge.serving.tables import figures
from tracemerge.totals import calls, groups, models, phases, plot_data, regions, sensors, steps
from tracemerge.totals.warnings import host as caveats


def attribute(timeline: Timeline, units: UnitOptions, plotted: bool = True) -> tuple[HostTotals, Detail]:
    """Compute one host's tables, and the figures of its single calls. Data for plots is kept only if `plotted`."""
    assigned = assign_energy(timeline, _with_replays(timeline))
    region_calls = regions.region_calls(timeline, assigned)
    by_sensor, runs = sensors.sensors_and_runs(timeline, assigned)
    by_region, by_kernel = regions.regions(timeline, assigned, region_calls), regions.kernels(timeline, assigned)
    detail = calls.detail(timeline, assigned, by_region, by_kernel)
    by_step, stepped = steps.steps(timeline, assigned, detail, units)
    served, of_requests = serve(timeline, assigned.channels)
    by_phase, phase_steps = phases.phases(timeline, assigned)
    totals = HostTotals(
        sensors=by_sensor,
        regions=by_region,
        kernels=by_kernel,
        processes=groups.processes(timeline, assigned),
        process_regions=groups.process_regions(timeline, assigned, region_calls),
        region_kernels=groups.region_kernels(timeline, assigned),
        groups=pd.concat([groups.groups(timeline, assigned), *[by_phase] * bool(len(by_phase))], ignore_index=True),
        modules=models.instances(timeline, assigned),
        shapes=models.shapes(timeline, assigned),
        steps=by_step,
        stepped=stepped,
        phase_steps=phase_steps,
        served=served,
        runs=runs,
        power=plot_data.power(timeline, detail, plotted),
        spans=plot_data.spans(timeline, detail, plotted),
        basis=assigned.basis,
        start_ns=timeline.span[0],
        end_ns=timeline.span[1],
        inputs=timeline.inputs,
        about=timeline.about,
        warnings=(*timeline.warnings, *caveats.of_host(timeline, assigned, by_sensor), *of_requests),
    )
    return totals, replace(detail, requests=figures(served)) if served else detail


def _with_replays(timeline: Timeline) -> Refit | None:
    if not timeline.replays:
        return None
    from tracemerge.replay.merge import with_replay  # most merges have no replay, and need not load its code

    return partial(with_replay, timeline)
