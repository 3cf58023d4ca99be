"""The task of one host: read its files, align them, attribute their energy, and write its part of the large outputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import mkdtemp

import numpy as np

from tracemerge.align import align, unfolding
from tracemerge.export import calls, perfetto
from tracemerge.export.perfetto import selection
from tracemerge.formats import prior
from tracemerge.model.capture import EARLIEST_UNIX_NS, Capture, Span
from tracemerge.model.columns.tables import NEVER
from tracemerge.model.errors import Caveat
from tracemerge.model.job import JobSize
from tracemerge.model.result import HostTotals
from tracemerge.model.timeline import Timeline
from tracemerge.pipeline import job, timelines
from tracemerge.pipeline.background import Background
from tracemerge.pipeline.chosen_gpus import only_chosen_gpus, with_bound_requests
from tracemerge.pipeline.discover import Host, read_captures
from tracemerge.pipeline.plan import MergeOptions, MergePlan
from tracemerge.pipeline.provenance import sha256_of
from tracemerge.readers import repeats
from tracemerge.savings.events import sample_share
from tracemerge.totals import plotted
from tracemerge.totals.host import attribute
from tracemerge.totals.warnings.fleet import Presence


@dataclass(frozen=True, kw_only=True)
class HostOutcome:
    """What a host's task returns beside its totals. Nothing in either grows with the number of events."""

    presence: Presence  # what its inputs covered
    reading_warnings: list[Caveat]  # of files that were left out
    warnings: list[Caveat]  # all others. Those that many hosts share are later folded into one
    counters: list[Capture]  # hardware counters, which are joined to the totals of all hosts
    parts: Path | None  # the folder with its part of the trace and of the table of calls


def merge_host(host: Host, plan: MergePlan) -> tuple[HostTotals, HostOutcome]:
    """Merge one host. This may run in any process that sees the inputs and the scratch folder, and may run twice."""
    with Background() as background:
        return begin_host(host, plan, background)


def begin_host(
    host: Host, plan: MergePlan, background: Background, progress: Callable[[str], None] = lambda stage: None
) -> tuple[HostTotals, HostOutcome]:
    """Merge one host, and leave the writing of its part of the large outputs to the `background`."""
    captures, reading_warnings = read_captures(host, plan, strict=host.count == 1)

    progress("Aligning clocks")
    captures, warnings = repeats.drop_repeats(captures)
    captures = with_bound_requests(captures, plan.options.align.gpus)
    timeline = align(host.name, job.with_shared_regions(captures, plan.shared_regions), plan.options.align)
    timeline = only_chosen_gpus(timeline, plan.options.align.gpus)
    if plan.options.prior:
        timeline = replace(timeline, prior=prior.read(plan.base / plan.options.prior))
    counters = [
        Capture(capture.source, capture.format, counters=capture.counters, warnings=capture.warnings)
        for capture in captures
        if len(capture.counters)
    ]
    # Every host is given the replays and the logs of requests, and only the first lists them as its inputs.
    listed_elsewhere = {c.source for c in captures if host.number > 0 and (c.replay or len(c.requests))}
    traced_ranks, least_ranks = _ranks(captures, timeline)
    del captures  # the timeline has what is needed, and the fit needs the memory
    if timeline.folds:
        timeline = unfolding.unfold(timeline, _spans_asked_for(timeline, host, plan.options))

    progress("Attributing energy")
    unhashed = [given.source for given in host.inputs if not given.sha256]
    hashing = background.start(lambda: {source: sha256_of(plan.base / source) for source in unhashed})
    # This attempt's own folder, so that one that died or lingers spoils nothing.
    parts = Path(mkdtemp(dir=plan.scratch)) if plan.writes_output else None
    totals, detail = attribute(
        timeline,
        plan.options.units,
        sample_share=sample_share(host.number, host.count),
        job=JobSize(host.count, least_ranks),
        on_calls=partial(background.start, calls.write_part, parts, host.number, timeline) if parts else None,
    )
    warnings += totals.warnings
    if host.count > plotted.HOSTS:
        totals = timelines.set_aside(plan.scratch, host.number, totals)
    if plan.options.intervals:
        job.store_power(plan.scratch, host.number, host.name, detail.power)

    if parts:
        progress("Writing the trace")
        if part := perfetto.choose_part(timeline, detail, host.number, host.count, plan.options.outputs):
            background.start(perfetto.write_part, timeline, detail, part, parts)
            warnings += part.warnings

    hashes = {given.source: given.sha256 for given in host.inputs} | hashing.result()
    inputs = tuple(
        replace(given, host=given.host and host.name, sha256=hashes[given.source])  # one name for each host
        for given in totals.inputs
        if given.source in hashes and given.source not in listed_elsewhere and given.format != job.SHARED_REGIONS
    )
    ranks = totals.processes["rank"]
    presence = Presence(
        host.name,
        totals.basis,
        measured=len(totals.sensors) > 0,
        ranks=frozenset(traced_ranks | set(map(int, ranks.dropna()))),
        unranked=int(ranks.isna().sum()),
        world_size=least_ranks,
    )
    outcome = HostOutcome(
        presence=presence, reading_warnings=reading_warnings, warnings=warnings, counters=counters, parts=parts
    )
    return replace(totals, inputs=inputs, warnings=()), outcome


def _spans_asked_for(timeline: Timeline, host: Host, options: MergeOptions) -> list[Span]:
    """List the times for which a folded recording needs its single readings: the ends of --between, and --window.

    An end that counts from the run's start is taken from this host's own start.
    """
    ends = [
        int(np.clip(end * 1e9, -NEVER / 2, NEVER / 2)) for one in options.intervals for end in (one.start_s, one.end_s)
    ]
    spans = [(end, end) for end in (end if end > EARLIEST_UNIX_NS else end + timeline.span[0] for end in ends)]
    shown = selection.extent(timeline, host.number, options.outputs)
    return spans + (unfolding.span_or_ends(timeline, shown.window) if shown and shown.window else [])


def _ranks(captures: Sequence[Capture], timeline: Timeline) -> tuple[set[int], int]:
    """Return the ranks that were traced, with or without a GPU, and the fewest ranks that the job can have had."""
    traces = [capture for capture in captures if capture.format != "recording"]
    traced = {process.rank for trace in traces for process in trace.processes.values() if process.rank is not None}
    sizes = [process.rank + 1 for process in timeline.processes.values() if process.rank is not None]
    sizes += [trace.world_size for trace in traces]
    return traced, max(sizes, default=0)
