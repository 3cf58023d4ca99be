"""Choose the readings of a long recording that a timeline holds one by one. All others stay folded."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tracemerge.model import folds
from tracemerge.model.capture import Span
from tracemerge.model.timeline import Timeline

_MARGIN_NS = 120 * 10**9  # more than a fit reads on each side of its load


def with_traced_readings(timeline: Timeline) -> Timeline:
    """Unfold the time of device traces, which is fitted whole, and the run or else its ends."""
    if not timeline.folds:
        return timeline
    return unfold(timeline, [*zip(*timeline.watched, strict=True), *span_or_ends(timeline, timeline.span)])


def span_or_ends(timeline: Timeline, span: Span) -> list[Span]:
    """Give the span if it has no more readings than a recording that is never folded, and else its two ends."""
    count = folds.count_within(timeline.readings, timeline.folds, *np.array([span]).T)
    return [span] if count <= folds.MOST_READINGS else [(end, end) for end in span]


def unfold(timeline: Timeline, spans: Sequence[Span]) -> Timeline:
    """Unfold the readings in and around these spans."""
    since, until = np.array(spans, np.int64).reshape(-1, 2).T
    readings = folds.unfold(timeline.readings, timeline.folds, since - _MARGIN_NS, until + _MARGIN_NS)
    return replace(timeline, readings=readings)
