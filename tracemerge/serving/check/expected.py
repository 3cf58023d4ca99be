"""Say when a log lets the power work and jump, and choose the times at which the evidence is counted."""

import numpy as np

from tracemerge.model.columns.intervals import union
from tracemerge.model.columns.tables import Flags, Floats, Ints
from tracemerge.serving import parameters
from tracemerge.serving.check.pattern import Pattern
from tracemerge.serving.timing import Timing
from tracemerge.serving.traffic import Traffic, sum_cells

Spans = tuple[Floats, Floats]  # the starts and ends of sorted, disjoint intervals


class Expected:
    """What a log says of the power. Nothing in it grows with the number of readings."""

    def __init__(self, pattern: Pattern, grain_s: float) -> None:
        traffic, schedule, times = pattern.traffic, pattern.schedule, pattern.timing
        self.pattern, self.grain_s = pattern, grain_s
        blur_s = traffic.resolution_s
        self.in_flight = union(traffic.ready - blur_s, traffic.last + blur_s)
        slack_s = parameters.PROMPT_SLACK * (times.prefill_s + traffic.step_s)
        begin = np.maximum(schedule.edges[schedule.prefill.since] - slack_s, traffic.ready)
        begin, end = np.where(traffic.streamed, [begin, traffic.first], [traffic.ready, _latest_first_token(traffic)])
        self.prompts = union(begin - blur_s, end + blur_s)  # when any prompt may have run
        self.visible, self.visible_s = _visible_prompts(traffic, times, grain_s)
        # Readings are counted by the stretches in which some request began.
        stretch_s = parameters.STRETCH_GRAINS * grain_s
        self.bins = np.unique(traffic.ready // stretch_s) * stretch_s
        self.samples = _sampled_times(traffic)
        self.level_s = max(parameters.LEVEL_S, 2 * grain_s)  # over which the power is averaged at each of those

    def bin_of(self, times: Floats) -> Ints:
        return np.asarray(np.maximum(np.searchsorted(self.bins, times, "right") - 1, 0))


def _latest_first_token(traffic: Traffic) -> Floats:
    """Bound the first tokens that the log lacks. Where requests seem to have queued, any time in flight will do."""
    quick, slow = np.quantile((traffic.last - traffic.ready) / (traffic.decoded + 1), [0.1, 0.9])
    if slow > parameters.QUEUED * quick:
        return traffic.last
    guess_s = traffic.first - traffic.ready + traffic.step_s
    return np.asarray(np.minimum(traffic.ready + (1 + parameters.PROMPT_SLACK) * guess_s, traffic.last))


def _visible_prompts(traffic: Traffic, times: Timing, grain_s: float) -> tuple[Ints, Floats]:
    """List the requests whose prompt must show in the power, and how long each surely took.

    A long prompt may be cached, and a long wait may be in a queue. So both must be long, and about as long.
    """
    waited_s, prefill_s, slack = traffic.first - traffic.ready, times.prefill_s, 1 + parameters.PROMPT_SLACK
    since = np.minimum(np.searchsorted(traffic.first, traffic.ready), np.arange(len(traffic)))
    others_s = sum_cells(prefill_s, since, np.searchsorted(traffic.first, traffic.first + grain_s)) - prefill_s
    own_s = waited_s - np.quantile(waited_s, 0.05) - slack * others_s
    long = (own_s > parameters.VISIBLE_GRAINS * grain_s) & (prefill_s > grain_s / 2)
    rows = np.flatnonzero(traffic.streamed & long & (waited_s < slack * (prefill_s + traffic.step_s)))
    return rows, own_s[rows]


def _sampled_times(traffic: Traffic) -> Floats:
    """Spread a bounded number of times evenly over the clients' runs."""
    start, end = traffic.windows
    before_s = np.append(0, np.cumsum(end - start))
    along_s = np.linspace(0, before_s[-1], parameters.SAMPLES, endpoint=False)
    run = np.searchsorted(before_s, along_s, "right") - 1
    return np.asarray(start[run] + along_s - before_s[run])


def lies_within(spans: Spans, since: Floats, until: Floats) -> Flags:
    """Say for each interval whether it lies inside one of the spans."""
    return np.asarray(np.searchsorted(spans[0], since, "right") > np.searchsorted(spans[1], until))


def touches(spans: Spans, since: Floats, until: Floats) -> Flags:
    """Say for each interval whether it overlaps any of the spans."""
    return np.asarray(np.searchsorted(spans[1], since, "right") < np.searchsorted(spans[0], until))
