"""trace.pftrace. Each host writes a part, and a trace is its packets one after another, so the parts are joined."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tracemerge import text
from tracemerge.export.perfetto import selection
from tracemerge.export.perfetto.packets import PacketWriter, Slices
from tracemerge.export.perfetto.slices import SLICES_PER_REQUEST, HostSlices, request_slices, requests_in
from tracemerge.export.perfetto.tracks import CounterTracks, Points, TrackLayout, counter_series, thin_series
from tracemerge.formats.result import TRACE
from tracemerge.model.capture import EARLIEST_UNIX_NS
from tracemerge.model.columns.tables import NONE, Ints, coded
from tracemerge.model.errors import Caveat, TracemergeError
from tracemerge.model.options import OutputOptions
from tracemerge.model.result import Detail
from tracemerge.model.timeline import Timeline

# For the whole trace. Perfetto's UI fails at about 5 million plain slices, and ours carry figures and flows.
MAX_SLICES, MAX_POINTS = 2_000_000, 1_000_000


@dataclass(frozen=True)
class Part:
    """What one host's part of the trace will hold."""

    number: int
    hosts: int
    window: tuple[int, int] | None
    slices: selection.Selection
    requests: Ints  # rows of the timeline's
    series: list[Points]
    warnings: list[Caveat]  # if it had to be thinned


def choose_part(timeline: Timeline, detail: Detail, number: int, hosts: int, options: OutputOptions) -> Part | None:
    """Fit the part of host `number` into its share of the budget. None if the options leave nothing of it."""
    extent = selection.extent(timeline, number, options)
    if extent is None:
        return None
    sharing = min(hosts, len(options.ranks)) if options.ranks else hosts  # hosts that share the budget
    asked = requests_in(timeline, extent.window)
    shown = asked[: MAX_SLICES // 4 // sharing // SLICES_PER_REQUEST]
    chosen = selection.select(timeline, detail, extent, MAX_SLICES // sharing - SLICES_PER_REQUEST * len(shown))
    series = counter_series(timeline, detail, extent.window)
    series, fewer_points = thin_series(series, timeline.span, MAX_POINTS // sharing)

    steps = [*chosen.thinned, *fewer_points]
    folded = timeline.readings.time_ns[timeline.readings.fold != NONE]
    if not fewer_points and (folded.between(*extent.window).any() if extent.window else len(folded)):
        steps.append("counters show means over several readings")
    if len(shown) < len(asked):
        steps.append(f"only the first {len(shown):,} of {len(asked):,} requests are shown")
    message = (
        f"trace.pftrace is thinned so that Perfetto can open it: {'; '.join(steps)}. The tables cover everything. "
        "For full detail of a part, merge again with --window START:END or --ranks."
    )
    warnings = [Caveat("trace_thinned", message)] if steps else []
    return Part(number, hosts, extent.window, chosen, shown, series, warnings)


def write_part(timeline: Timeline, detail: Detail, part: Part, folder: Path) -> None:
    """Write a host's part as plain packets, so that the first part can become the trace without being copied."""
    first, last = timeline.span
    earliest = min([first, *timeline.work.start_ns[:1], *(found.times[0] for found in part.series)])
    shift_ns = max(-int(earliest), 0)  # Perfetto drops negative times
    if part.window:
        first, last = max(first, part.window[0]), min(last, part.window[1])

    with (folder / f"{part.number:07}_{first + shift_ns}_{last + shift_ns}_{part.hosts}.pfpart").open("wb") as file:
        packets = PacketWriter(file, part.number, part.hosts + 1, shift_ns)
        layout = TrackLayout(packets, timeline, part.number, part.hosts)
        readings = CounterTracks(packets, layout, timeline, part.series)
        slices = HostSlices(timeline, detail, part.slices, layout)
        readings.write_power()
        # Calls precede work, so that a flow between equal times still starts at the launch.
        for build in (slices.ranges, slices.calls, slices.gpu_regions, slices.work):
            packets.slices(build())
        if len(part.requests):
            packets.slices(request_slices(timeline, detail.requests, part.requests, layout))
        readings.write_readings()


def join(parts: Sequence[Path], folder: Path, warnings: Sequence[Caveat]) -> None:
    """Make the trace from what `write_part` left in these folders, which are in their hosts' order."""
    paths = [path for own in parts for path in own.glob("*.pfpart")]
    if not paths:
        raise TracemergeError(
            "--window and --ranks leave nothing for the trace. The window is in seconds from the start of the traced "
            "time, and a process with no rank has its host's number, from 0. Widen them, or leave them out."
        )
    _, firsts, lasts, (hosts, *_) = zip(*(map(int, path.stem.split("_")) for path in paths), strict=True)
    with paths[0].rename(folder / TRACE).open("ab") as trace:
        for path in paths[1:]:
            with path.open("rb") as part:
                shutil.copyfileobj(part, trace)
            path.unlink()  # or the disk would have to hold the trace twice
        packets = PacketWriter(trace, hosts, hosts + 1)
        if min(firsts) > EARLIEST_UNIX_NS:
            packets.wall_clock(min(firsts))
        _write_warnings(packets, warnings, min(firsts), max(lasts))


def _write_warnings(packets: PacketWriter, warnings: Sequence[Caveat], first: int, last: int) -> None:
    """Write each warning as a slice across the whole trace, so that it can be read at any zoom."""
    if not warnings:
        return
    levels = [warning.level for warning in warnings]
    counts = [text.count(levels.count(level), level) for level in sorted(set(levels), reverse=True)]
    group = packets.group(", ".join(counts))
    codes, messages = [warning.code for warning in warnings], [warning.message for warning in warnings]
    rows = np.arange(len(warnings))
    tracks = {code: packets.track(code, group) for code in dict.fromkeys(codes)}
    packets.slices(
        Slices(
            np.array([tracks[code] for code in codes]),
            np.full(len(codes), first),
            np.full(len(codes), last),
            coded(
                rows, [message.encode(errors="replace").decode() for message in messages]
            ),  # a file's name may be any bytes
            coded(np.zeros_like(rows), ["warning"]),
            {"code": coded(rows, codes), "level": coded(rows, levels)},
        )
    )
