"""Put every capture on Unix time."""

from collections.abc import Sequence
from dataclasses import dataclass

from tracemerge.model import text
from tracemerge.model.capture import Capture
from tracemerge.model.errors import ONE_RUN, Caveat, TracemergeError
from tracemerge.model.options import AlignOptions
from tracemerge.model.timeline import Input


@dataclass(frozen=True)
class Synchronised:
    captures: Sequence[Capture]
    inputs: tuple[Input, ...]
    uncertainty_ns: int = 0
    warnings: tuple[Caveat, ...] = ()


def synchronise(captures: Sequence[Capture], options: AlignOptions) -> Synchronised:
    measured = [(capture.source, span) for capture in captures if (span := capture.measured_span)]
    for capture in captures:
        if not (span := capture.traced_span) or not measured:
            continue
        if len(capture.work):
            span = int(capture.work.start_ns.min()), int(capture.work.end_ns.max())
        if not any(start < span[1] and span[0] < end for _, (start, end) in measured):
            power = "; ".join(f"{source} covers {text.span(*theirs)}" for source, theirs in measured)
            raise TracemergeError(
                f"{capture.source} does not overlap the power readings: it covers {text.span(*span)}; {power}. "
                f"{ONE_RUN}"
            )
    return Synchronised(captures, tuple(Input(c.source, c.format, c.host) for c in captures))
