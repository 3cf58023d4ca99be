"""Compute one host's totals: attribute its energy to calls, and sum those into each table."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np
import pandas as pd

from tracemerge.attribute.assign import assign_energy
from tracemerge.attribute.assign.channels import Channel
from tracemerge.attribute.assign.device_work import Refit
from tracemerge.attribute.assign.doubt import doubted_total_j
from tracemerge.model.columns.tables import named
from tracemerge.model.job import ONE_HOST, JobSize
from tracemerge.model.options import UnitOptions
from tracemerge.model.result import Detail, HostTotals
from tracemerge.model.schema.about import About
from tracemerge.model.timeline import Timeline
from tracemerge.savings.events import record_sample
from tracemerge.totals import calls, groups, models, parts, phases, regions, sensors, steps
from tracemerge.totals.plotted import with_plots
from tracemerge.totals.warnings.host import host_warnings


def attribute(
    timeline: Timeline,
    units: UnitOptions,
    plotted: bool = True,
    sample_share: float = 0,
    job: JobSize = ONE_HOST,
    on_calls: Callable[[Detail], object] | None = None,
) -> tuple[HostTotals, Detail]:
    """Compute one host's tables, and the figures of its single calls.

    Data for plots is kept only if `plotted`. `sample_share` is the host's part of the job's sample of its schedule.
    `on_calls` gets the calls' figures as soon as they are known, so that they can be written meanwhile.
    """
    assigned = assign_energy(timeline, _replay_refit(timeline))
    region_calls = regions.region_calls(timeline, assigned)
    by_sensor, runs = sensors.sensors_and_runs(timeline, assigned)
    by_region, by_kernel = regions.regions(timeline, assigned, region_calls), regions.kernels(timeline, assigned)
    detail = calls.detail(timeline, assigned, by_region, by_kernel)
    if on_calls:
        on_calls(detail)
    by_step = steps.steps(timeline, assigned, detail, units)
    if units.step is None and assigned.basis != "launches":  # the figure per unit is then the sensors' whole
        whole_j = by_sensor.program_j.fillna(by_sensor.measured_j)
        rows = zip(assigned.channels, whole_j, by_sensor.counter_ratio, strict=True)
        sd_j = sum(doubted_total_j(channel, joules, ratio) for channel, joules, ratio in rows if channel.primary)
        by_step.total["shared_j"] = np.maximum(by_step.total.shared_j, sd_j)
    sample = record_sample(timeline, assigned, detail.work.energy_j.to_numpy(), by_step.counted, sample_share)
    by_group = groups.groups(timeline, assigned)
    by_phase, phase_steps = phases.phases(timeline, assigned)
    totals = HostTotals(
        sensors=by_sensor,
        regions=by_region,
        kernels=by_kernel,
        processes=groups.processes(timeline, assigned),
        process_regions=groups.process_regions(timeline, assigned, region_calls),
        region_kernels=groups.region_kernels(timeline, assigned),
        groups=pd.concat([by_group, by_phase], ignore_index=True) if len(by_phase) else by_group,
        modules=models.instances(timeline, assigned),
        shapes=models.shapes(timeline, assigned),
        steps=by_step.rows,
        stepped=by_step.total,
        step_parts=by_step.parts,
        group_kernels=parts.group_kernels(timeline, assigned),
        phase_steps=phase_steps,
        runs=runs,
        schedule=sample.schedule,
        origins=sample.origins,
        sampled=sample.sampled,
        basis=assigned.basis,
        start_ns=timeline.span[0],
        end_ns=timeline.span[1],
        inputs=timeline.inputs,
        about=cast("About", timeline.about),
        warnings=(*timeline.warnings, *host_warnings(timeline, assigned, by_sensor)),
    )
    if _may_communicate(timeline, by_group):
        from tracemerge.waiting.summary import summarise  # most merges have no communication

        counted = by_step.counted
        counted_from = {pid: int(edges[0]) for pid, edges in counted.edges_ns.items()} if counted else {}
        found = summarise(timeline, assigned, detail.work.energy_j.to_numpy(), job, counted_from)
        totals = replace(totals, communication=(found,) if found else ())
    if len(timeline.requests):
        totals, detail = _with_requests(timeline, assigned.channels, totals, detail)
    return with_plots(totals, timeline, detail) if plotted else totals, detail


def _with_requests(
    timeline: Timeline, channels: Sequence[Channel], totals: HostTotals, detail: Detail
) -> tuple[HostTotals, Detail]:
    # Most merges have no requests, and need not load their code.
    from tracemerge.serving.serve import serve

    served, inputs, warnings = serve(timeline, channels)
    totals = replace(totals, served=served, inputs=inputs, warnings=(*totals.warnings, *warnings))
    return totals, replace(detail, requests=served.requests().reindex(timeline.requests.index))


def _may_communicate(timeline: Timeline, by_group: pd.DataFrame) -> bool:
    """Say whether there are single calls that communicate. Sums of kernels' times cannot be matched across ranks."""
    has_kernels = "communication" in set(by_group.name[by_group.by == "kind"])
    return not timeline.is_summed and (has_kernels or bool(named(timeline.ranges.name, "(?i)P?MPI_").any()))


def _replay_refit(timeline: Timeline) -> Refit | None:
    if not timeline.replays:
        return None
    from tracemerge.replay.merge import with_replay  # nor do most have a replay

    return partial(with_replay, timeline)
