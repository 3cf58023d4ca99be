"""Put every capture on one clock, which is Unix time wherever a file allows it.

1. `stated` applies what the files and the options say about their clocks.
2. `unknown_offset` places a file that gives no zone or no epoch, by sliding the power along the traced work.
3. `skew` checks each stated clock in the same way, and corrects it only on clear evidence.
4. Files that then do not overlap in time are of different runs, and are refused.

`resolve_clocks` takes steps 2 to 4. A file is named by its position in the list of placements.
"""

from collections.abc import Sequence

from tracemerge.align.clocks.evidence import LARGEST_SKEW_NS, Hardware, is_conclusive, regressions_for, search_offsets
from tracemerge.align.clocks.placement import Placement
from tracemerge.align.clocks.skew import check_stated_clock
from tracemerge.align.clocks.unknown_offset import place_unknown_clocks
from tracemerge.model.capture import overlap_ns
from tracemerge.model.errors import ONE_RUN, TracemergeError

_MOST_NAMED = 4  # files in a message


def resolve_clocks(placements: Sequence[Placement], hardware: Hardware, trust_delay: bool) -> list[Placement]:
    """Place the files whose clocks are unknown, check those whose clocks are stated, and refuse different runs."""
    placements = place_unknown_clocks(placements, hardware)
    placements = [_check_power_file(placements, hardware, file, trust_delay) for file in range(len(placements))]
    _require_one_run(placements, hardware)
    return placements


def _check_power_file(placements: Sequence[Placement], hardware: Hardware, file: int, trust_delay: bool) -> Placement:
    """Check a power file's clock against device work. Regions cannot refute it: they may end before their work."""
    power = placements[file]
    if not power.is_power_only or all(sensor.kind in ("cpu", "memory") for sensor in power.capture.sensors):
        return power
    # Files that do not overlap are never brought together, however well they would fit: a program run again fits too.
    traces = [
        other
        for other, trace in enumerate(placements)
        if len(trace.capture.work) and overlap_ns(trace.active, power.measured) >= 0
    ]
    if not traces or any(placements[other].input.offset_is_fitted for other in (file, *traces)):
        return power
    regressions = regressions_for(placements, hardware, traces, file, near_ns=0)
    main_trace = max((placements[other] for other in traces), key=lambda one: (one.given, len(one.capture.work)))
    return check_stated_clock(power, main_trace, regressions, trust_delay) if regressions else power


def _require_one_run(placements: Sequence[Placement], hardware: Hardware) -> None:
    """Refuse a trace that overlaps no power. Refuse power that overlaps no trace, unless it continues such a file."""
    powers = [file for file, placement in enumerate(placements) if placement.is_power_only]
    traces = [file for file, placement in enumerate(placements) if placement.active and file not in powers]
    if not traces or not powers:
        return

    def overlap(trace: int, power: int) -> bool:
        return overlap_ns(placements[trace].active, placements[power].measured) >= 0

    def measured_parts(file: int) -> set[int | str]:
        """The GPUs that a file measures, and its sensors that name none."""
        sensors = placements[file].capture.sensors
        return {*hardware.inventory.positions[file].values(), *(sensor.id for sensor in sensors if not sensor.devices)}

    for trace in traces:
        if not any(overlap(trace, power) for power in powers):
            raise _different_runs(placements, hardware, trace, powers)
    used = [power for power in powers if any(overlap(trace, power) for trace in traces)]
    for power in powers:
        if power not in used and not any(measured_parts(power) & measured_parts(other) for other in used):
            raise _different_runs(placements, hardware, traces[0], [power])


def _different_runs(
    placements: Sequence[Placement], hardware: Hardware, trace_file: int, power_files: Sequence[int]
) -> TracemergeError:
    trace, power = placements[trace_file], placements[power_files[0]]
    measured = "; ".join(placements[file].describe(placements[file].measured) for file in power_files[:_MOST_NAMED])
    seconds = "SECONDS"
    # An offset is suggested only for a meter outside the machine. The machine's own sensors share the profiler's clock.
    if all(sensor.external for sensor in power.capture.sensors):
        regressions = regressions_for(placements, hardware, [trace_file], power_files[0], near_ns=0)
        scores = search_offsets(regressions, (-LARGEST_SKEW_NS, LARGEST_SKEW_NS))
        if is_conclusive(scores):
            given_ns = power.offset_ns if power.given else 0
            seconds = f"{(given_ns + scores[0].offset_ns) / 1e9:.3f}"
    return TracemergeError(
        f"The trace does not overlap the power readings: {trace.describe(trace.active)}; {measured}. "
        f"If they are one run and only a clock is wrong, correct it with --offset {power.name}={seconds}. {ONE_RUN}"
    )
