"""Score how well a sensor's readings follow a trace's activity, at a given offset between their clocks.

The readings are regressed on how much of the time each class of work ran, as the sensor's response would show that.
Each class gets a power of its own, since those are not known yet. The score is the share of the readings' variance that
this leaves unexplained. It decides clocks and GPUs only: the energies come from a fit of their own.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from math import log

import numpy as np
import pandas as pd

from tracemerge.model.capture import Capture, Span
from tracemerge.model.columns.intervals import binned_occupancy, union
from tracemerge.model.columns.tables import WORK, Floats, codes_of, concat, distinct, group_ids, table, take_rows
from tracemerge.model.folds import unfold
from tracemerge.response import Response, Signal, candidates, sharpest
from tracemerge.response.signal import SOURCES, liveliest

GOOD_FIT = 0.1  # an unexplained share that leaves no room for a clearly better response
BETTER_RESPONSE = 1.15  # how many times less than the likeliest response another must leave unexplained
_LEAST_RATIO, _LEAST_LOG_ODDS = 1.3, 8.0  # by which one score is clearly better than another
_FLAT = 0.01  # power that varies by less than this share is flat, and work that runs for less of the time is tiny

_COLUMNS = ["start_ns", "end_ns", "name", "shape"]
_SAMPLED_ROWS = 200_000  # enough to see where a long trace varies
_BINS_OF_STRETCH = 16  # in the search for the liveliest one
_FASTEST_S = 0.01  # faster readings are averaged down
# Smoothing that any sensor may have beyond its known response, and that must not be taken for a skew.
_SLOW_RESPONSES = (Response(lag_s=0.2, delay_sd_s=0.02), Response(window_s=1.0, delay_sd_s=0.05))

_READINGS, _BINS = 3000, 30_000  # that one regression takes, roughly
_LEAST_READINGS = 12
_STRETCHES = 20  # how many times more of a trace is searched for readings that may lie anywhere in it
_CLASSES, _SCANNED_CLASSES = 40, 7  # the most in a score, and in a scan
_SCANNED_AT_ONCE = 60_000  # offsets


@dataclass(frozen=True)
class Activity:
    """What a trace says was running: device work, or failing that ranges or requests."""

    rows: pd.DataFrame  # _COLUMNS
    window: Span  # within it, nothing else ran
    is_work: bool  # device work adds to idle power, whereas a host's ranges may draw less than the gaps between them
    margin_ns: int = 0  # at each end of the window, where it is only assumed that nothing ran

    @property
    def seconds(self) -> float:
        return (self.window[1] - self.window[0]) / 1e9

    def without_margin(self) -> "Activity":
        """Narrow the window to the traced work. That suits a trace of a few steps from the middle of a run."""
        return replace(self, window=(self.window[0] + self.margin_ns, self.window[1] - self.margin_ns + 1), margin_ns=0)

    def liveliest(self, seconds: float, within: Span | None = None) -> "Activity":
        """Keep the stretch of at most this length in which the mix of work changes most, to bound the cost."""
        since, until = self.window
        length = round(seconds * 1e9)
        if until - since > length and within and within[0] < until and since < within[1]:
            since, until = max(since, within[0]), min(until, within[1])
        if until - since > length:
            rows = self.rows
            if len(rows) > _SAMPLED_ROWS:
                rows = take_rows(rows, np.sort(np.random.default_rng(0).integers(len(rows), size=_SAMPLED_ROWS)))
            shares = replace(self, rows=rows, window=(since, until)).occupancy(seconds / _BINS_OF_STRETCH, classes=8)
            # The stretch's middle half is sought, so that a change has readings on both sides.
            middle = liveliest(np.abs(np.diff(shares, axis=0)).sum(axis=1), _BINS_OF_STRETCH // 2)
            first_bin = max(middle.start - _BINS_OF_STRETCH // 4, 0)
            since = min(since + first_bin * length // _BINS_OF_STRETCH, until - length)
            until = since + length
        if (since, until) == self.window:
            return self
        inside = np.flatnonzero((self.rows.end_ns.to_numpy() > since) & (self.rows.start_ns.to_numpy() < until))
        is_one_stretch = len(inside) and inside[-1] - inside[0] < len(inside)  # which needs no copy
        rows = self.rows.iloc[inside[0] : inside[-1] + 1] if is_one_stretch else take_rows(self.rows, inside)
        return replace(self, rows=rows, window=(since, until), margin_ns=0)

    def occupancy(self, step_s: float, classes: int) -> Floats:
        """Give the share of each bin of time (a row) in which each class of work (a column) ran.

        A class is a name with a launch shape. Those with the most time come first, and the last column holds the rest.
        """
        bins = max(int(np.ceil(self.seconds / step_s)), 1)
        start, end = (
            np.clip((self.rows[edge].to_numpy() - self.window[0]) / (step_s * 1e9), 0, bins)
            for edge in ("start_ns", "end_ns")
        )
        class_id = group_ids(codes_of(self.rows.name), self.rows["shape"].to_numpy())[0]
        rank = np.argsort(np.argsort(-np.bincount(class_id, end - start, 1), kind="stable"))
        column = np.minimum(rank, classes - 1)[class_id]
        return binned_occupancy(start, end, column, 0, 1, (bins, min(len(rank), classes)))


def activity_of(parts: Sequence[tuple[Capture, Collection[int]]]) -> Activity:
    """Collect the work on the given devices of each capture. If none has work, collect their ranges or requests."""
    is_work = any(len(capture.work) for capture, _ in parts)
    frames = [_work_on(capture, devices) if is_work else _host_activity(capture) for capture, devices in parts]
    fullest = max(range(len(parts)), key=lambda number: len(frames[number]))
    # What ran between two traces is unknown, whereas a server is taken to be idle between the runs of its client.
    known = concat(frames) if all(len(capture.requests) for capture, _ in parts) else frames[fullest]
    first, last = int(known.start_ns.min()), int(known.end_ns.max())
    if window := parts[fullest][0].window:
        return Activity(concat(frames), (min(window[0], first), max(window[1], last + 1)), is_work)
    # A file that does not say when tracing was on is taken to hold the work's beginning and end.
    margin_ns = min(max((last - first) // 4, 10**8), 2 * 10**9)
    return Activity(concat(frames), (first - margin_ns, last + margin_ns), is_work, margin_ns)


def _work_on(capture: Capture, devices: Collection[int]) -> pd.DataFrame:
    work = capture.work
    if set(distinct(work.device)) <= set(devices):
        return work[_COLUMNS]
    return work.loc[np.isin(work.device.to_numpy(), list(devices)), _COLUMNS]


def _host_activity(capture: Capture) -> pd.DataFrame:
    """Give a capture's regions and host-timed kernels, or the times in which its requests ran and waited."""
    if not len(capture.requests):
        timed = capture.ranges.role.isin(["region", "kernel"])
        return (capture.ranges[timed] if timed.any() else capture.ranges).assign(shape=0)[_COLUMNS]
    requests = capture.requests[capture.requests.timed]
    start = requests.start_ns.to_numpy()
    first_token = start + (requests.first_token_s.fillna(0).to_numpy() * 1e9).astype(np.int64)
    spans = {"in flight": union(start, requests.end_ns.to_numpy()), "waiting": union(start, first_token)}
    frames = [table(WORK, start_ns=since, end_ns=until, name=name) for name, (since, until) in spans.items()]
    return concat(frames)[_COLUMNS]


@dataclass(frozen=True)
class PowerSeries:
    """A sensor's sharpest signal, and the responses by which it may follow the true power."""

    origin_ns: int
    times: Floats  # seconds from the origin
    watts: Floats
    period_s: float
    responses: tuple[Response, ...]  # the likeliest first

    @property
    def span(self) -> Span:
        return self.origin_ns + round(self.times[0] * 1e9), self.origin_ns + round(self.times[-1] * 1e9)


def power_series_of(capture: Capture, ids: Collection[str], within: Span | None = None) -> dict[str, PowerSeries]:
    """Return these sensors' usable series, by id. `within` keeps a day's recording from costing a day's work."""
    readings, found = capture.readings, {}
    if capture.folds:
        since, until = np.array([within or capture.measured_span]).T
        wanted = readings.sensor.isin(list(ids)) & readings.signal.isin(SOURCES)
        readings = unfold(readings[wanted], [capture.folds], since, until)
    if within:
        times = readings.time_ns.to_numpy()
        readings = readings[(times >= within[0]) & (times <= within[1])]
    for sensor in capture.sensors:
        if sensor.id not in ids or not len(own := readings[readings.sensor == sensor.id]):
            continue
        origin_ns = int(own.time_ns.min())
        if (signal := sharpest(own, origin_ns)) and len(signal.times) >= 2:
            device = capture.devices[sensor.devices[0]] if sensor.devices else None
            found[sensor.id] = _power_series(origin_ns, signal, _with_alternatives(candidates(sensor, device, signal)))
    return found


def _with_alternatives(responses: list[Response]) -> list[Response]:
    """Add responses that the sensor might have after all, so that a wrong assumption is not taken for a skew."""
    likeliest = responses[0]
    if likeliest.sharp:  # readings of unknown age may all have about the same one
        delay_s = likeliest.sharp.delay_s + likeliest.grid_s / 2
        return [*responses, replace(likeliest.sharp, delay_s=delay_s, delay_sd_s=likeliest.delay_sd_s)]
    return responses if len(responses) > 1 else [likeliest, *_SLOW_RESPONSES]


def _power_series(origin_ns: int, signal: Signal, responses: list[Response]) -> PowerSeries:
    """Average very fast readings in groups, and add to each response the time over which a reading is a mean."""
    times, watts, period_s = signal.times, signal.watts, signal.period_s
    mean_over_s = 0 if signal.opens is None else period_s  # an energy counter gives means between its readings
    group = int(_FASTEST_S / period_s)
    if 1 < group <= len(times) / 2:
        times = times[group - 1 :: group]
        watts = watts[: len(times) * group].reshape(-1, group).mean(axis=1)
        mean_over_s, period_s = mean_over_s + (group - 1) * period_s, group * period_s
    widened = tuple(replace(response, window_s=response.window_s + mean_over_s) for response in responses)
    return PowerSeries(origin_ns, times, watts, period_s, widened)


@dataclass(frozen=True)
class OffsetScore:
    """How well the activity explains the readings at one offset. The defaults are those of no evidence at all."""

    offset_ns: int  # added to the readings' times
    response: Response
    unexplained: float = 1.0  # the share of the readings' variance
    evidence: float = 0.0  # how many independent readings that rests on
    swings: float = 0.0  # how often the fitted power crosses its range, up or down
    mean_w: float = np.nan
    both_vary: bool = False  # both the power and the activity vary enough to contradict each other
    power_is_flat: bool = False  # the activity varies, and the power does not
    single_burst: bool = False  # the activity is seen to begin and end, and the recording shows little else
    sd_s: float = 0.0  # of an offset that was searched for

    def beats(self, other: "OffsetScore") -> bool:
        """Say whether this is clearly better than the other: by a ratio, and by the odds that its readings give."""
        ratio = other.unexplained / self.unexplained
        return ratio >= _LEAST_RATIO and self.evidence / 2 * log(ratio) >= _LEAST_LOG_ODDS

    @property
    def beats_chance(self) -> bool:
        return self.beats(OffsetScore(0, self.response))

    @property
    def follows(self) -> bool:
        """Whether the activity explains most of the power."""
        return self.unexplained < 0.5 and self.beats_chance

    @property
    def contradicts(self) -> bool:
        """Whether both vary, and yet the activity explains little of the power."""
        return self.both_vary and self.unexplained > 0.7


def best_of(scores: Iterable[OffsetScore]) -> OffsetScore:
    return min(scores, key=lambda score: score.unexplained)


def choose_response(scores: Sequence[OffsetScore]) -> OffsetScore:
    """Of the scores of a sensor's responses, keep the first and likeliest unless another is noticeably better."""
    best = best_of(scores)
    return best if best.unexplained * BETTER_RESPONSE < scores[0].unexplained else scores[0]


class OffsetRegression:
    """Regresses one sensor's readings on a stretch of the activity. `within` is where the readings roughly lie."""

    def __init__(self, activity: Activity, power: PowerSeries, within: Span | None = None) -> None:
        self.power = power
        recorded_s, length_s = power.times[-1] - power.times[0], _READINGS * max(power.period_s, 0.02)
        # Readings with no clock may lie anywhere in a trace that outlasts them.
        stretches = _STRETCHES if within is None and recorded_s < activity.seconds else 1
        self.activity = activity.liveliest(stretches * length_s, within)
        seconds = self.activity.seconds
        self.step_s = max(min(seconds, length_s) / _BINS, seconds / (6 * _BINS), 1e-3)  # of the bins
        self._least_readings = max(_LEAST_READINGS, 0.4 * min(seconds, recorded_s) / power.period_s)
        self._occupancy = self.activity.occupancy(self.step_s, int(np.clip(self._least_readings / 4, 1, _CLASSES)))
        self._mean_w = float(power.watts.mean())
        self._range_w = max(float(np.ptp(power.watts)), 0.2 * self._mean_w)
        self._base_ns = self.activity.window[0] - power.origin_ns  # the offset that lays their starts together
        self._cached: tuple[Response, Floats] | None = None

    @property
    def reach(self) -> Span:
        """The offsets at which the readings and the activity overlap at all."""
        return self.activity.window[0] - self.power.span[1], self.activity.window[1] - self.power.span[0]

    def _through_response(self, response: Response) -> Floats:
        """Pass the occupancy through the response, but for its delay. Row n is for the time of n + 0.5 steps."""
        if self._cached is None or self._cached[0] != response:
            self._cached = response, response.smooth(self._occupancy, self.step_s)
        return self._cached[1]

    def _first_settled_row(self, response: Response) -> int:
        """Find the first bin that hardly depends on what ran before the trace began."""
        return min(round((response.window_s + 2 * response.lag_s) / self.step_s), len(self._occupancy) // 8)

    def best_score(self, offset_ns: int) -> OffsetScore:
        """Score one offset with any response that the sensor may have, and within what is known of its delay."""
        scores = []
        for response in self.power.responses:
            shifts_ns = [round(deviations * response.delay_sd_s * 1e9) for deviations in (0, -2, 2)]
            best = best_of(self.score(offset_ns + shift_ns, response) for shift_ns in shifts_ns)
            scores.append(replace(best, offset_ns=offset_ns))
            if scores[0].unexplained < GOOD_FIT:
                break
        return choose_response(scores)

    def score(self, offset_ns: int, response: Response) -> OffsetScore:
        """Score one offset, with one response."""
        # Take the readings that fall within the activity, and interpolate the occupancy at their times.
        smoothed, shift_s = self._through_response(response), (offset_ns - self._base_ns) / 1e9 - response.delay_s
        edges_s = (np.array([self._first_settled_row(response), len(smoothed) - 1]) + 0.5) * self.step_s - shift_s
        inside = slice(*np.searchsorted(self.power.times, edges_s))
        watts = self.power.watts[inside]
        if len(watts) < self._least_readings:
            return OffsetScore(offset_ns, response, mean_w=float(watts.mean()) if len(watts) else np.nan)
        position = (self.power.times[inside] + shift_s) / self.step_s - 0.5
        row = np.clip(position.astype(np.int64), 0, len(smoothed) - 2)
        before = smoothed.take(row, axis=0)
        design = before + (position - row)[:, None] * (smoothed.take(row + 1, axis=0) - before)

        columns = np.column_stack([np.ones(len(watts)), design, watts - self._mean_w])
        (unexplained,), (powers,) = self._solve((columns.T @ columns)[None])
        fitted = design @ powers
        residuals = watts - fitted - (watts - fitted).mean()
        autocorrelation = max(float(residuals[1:] @ residuals[:-1] / (residuals @ residuals + 1e-12)), 0)
        freedom = len(watts) - design.shape[1]
        independent = freedom * (1 - autocorrelation) / (1 + autocorrelation)  # as for a first-order process
        swings = float(np.abs(np.diff(fitted)).sum() / (np.ptp(fitted) + 1e-12))
        begins_and_ends_low = max(fitted[0], fitted[-1]) < fitted.min() + 0.25 * np.ptp(fitted)
        middle_w = (watts.min() + watts.max()) / 2
        holds_most_high_readings = (self.power.watts > middle_w).sum() < 1.25 * (watts > middle_w).sum()
        work_varies = freedom > 30 and design.sum(axis=1).std() > 0.2
        return OffsetScore(
            offset_ns,
            response,
            unexplained=float(unexplained),
            evidence=min(max(independent, swings, min(freedom / 2, 16)), 200),
            swings=swings,
            mean_w=float(watts.mean()),
            single_burst=bool(begins_and_ends_low and holds_most_high_readings),
            both_vary=bool(work_varies and watts.std() > 0.1 * watts.mean()),
            power_is_flat=bool(work_varies and watts.std() < _FLAT * watts.mean()),
        )

    def scan_step_s(self, response: Response) -> float:
        """Choose a distance between offsets, in whole bins, that is too short for a scan to miss a good one."""
        smoothing_s, period_s = response.lag_s + response.window_s, self.power.period_s
        wanted_s = max(period_s / 10, min(smoothing_s, period_s) * 0.75, smoothing_s / 10, 5e-3)
        return max(round(wanted_s / self.step_s), 1) * self.step_s

    def scan(self, low_ns: int, high_ns: int, response: Response) -> tuple[Floats, Floats]:
        """Score a grid of offsets roughly, with few classes. Return their seconds from `low_ns`, and their shares."""
        step_s, first_row = self.scan_step_s(response), self._first_settled_row(response)
        smoothed = self._through_response(response)[first_row :: round(step_s / self.step_s)]
        if smoothed.shape[1] > _SCANNED_CLASSES:
            kept = _SCANNED_CLASSES - 1
            smoothed = np.column_stack([smoothed[:, :kept], smoothed[:, kept:].sum(axis=1)])
        design = np.column_stack([np.ones(len(smoothed)), smoothed])
        shift_s = (low_ns - self._base_ns) / 1e9 - response.delay_s - (first_row + 0.5) * self.step_s
        rows = np.round((self.power.times + shift_s) / step_s)  # of the design: each reading's, at the lowest offset
        count = max(int((high_ns - low_ns) / 1e9 / step_s) + 1, 1)
        shares = [
            self._scan_shifts(design, rows + done, min(_SCANNED_AT_ONCE, count - done))
            for done in range(0, count, _SCANNED_AT_ONCE)
        ]
        return np.arange(count) * step_s, np.concatenate(shares)

    def _scan_shifts(self, design: Floats, rows: Floats, count: int) -> Floats:
        """Give the unexplained share with the readings moved on from `rows` by 0, 1, and so on up to `count` rows.

        Over the shifts, each sum of products in the regression is a cross-correlation, so a few FFTs give them all.
        """
        in_reach = slice(*np.searchsorted(rows, [1 - count, len(design)]))
        size, width = _fft_size(len(design) + count), design.shape[1]
        positions, watts = rows[in_reach].astype(np.int64) % size, self.power.watts[in_reach] - self._mean_w
        ones, values, squares = (np.conj(np.fft.rfft(np.bincount(positions, watts**n, size))) for n in range(3))
        moments = np.empty((width + 1, width + 1, count))  # of the design's columns, and then the watts
        for column in range(width):
            spectra = np.fft.rfft(design[:, column:].T * design[:, column], size)
            moments[column, column:-1] = moments[column:-1, column] = np.fft.irfft(spectra * ones, size)[:, :count]
            if column == 0:  # it holds ones, so these are the spectra of the columns themselves
                moments[-1, :-1] = moments[:-1, -1] = np.fft.irfft(spectra * values, size)[:, :count]
                moments[-1, -1] = np.fft.irfft(spectra[0] * squares, size)[:count]
        has_enough, unexplained = moments[0, 0] > self._least_readings - 0.5, np.ones(count)
        unexplained[has_enough] = self._solve(np.moveaxis(moments, 2, 0)[has_enough])[0]
        return unexplained

    def _solve(self, moments: Floats) -> tuple[Floats, Floats]:
        """Solve ridge regressions, each from its sums of products of (1, classes, watts).

        Return each one's unexplained share, and its classes' powers.
        """
        count, mean = moments[:, 0, 0], moments[:, 0, 1:] / moments[:, :1, 0]
        covariance = moments[:, 1:, 1:] / count[:, None, None] - mean[:, :, None] * mean[:, None, :]
        gram, cross, variance = covariance[:, :-1, :-1], covariance[:, :-1, -1], covariance[:, -1, -1]
        # The ridge denies tiny kernels the absurd powers that would let them explain anything.
        ridge, classes, occupancy = _FLAT**2, gram.shape[1], mean[:, :-1]
        sides = np.stack([cross + ridge * self._range_w, occupancy], axis=2)
        powers, direction = np.moveaxis(np.linalg.solve(gram + ridge * np.eye(classes), sides), 2, 0)
        if self.activity.is_work:  # work as a whole cannot lower the power, so such a solution moves to that limit
            deficit = np.minimum((powers * occupancy).sum(1), 0)
            powers = powers - direction * (deficit / ((direction * occupancy).sum(1) + 1e-12))[:, None]
        residual = variance - (powers * (2 * cross - np.einsum("nij,nj->ni", gram, powers))).sum(1)
        floor = (_FLAT * self._mean_w) ** 2  # so that flat power is explained by nothing
        share = (np.maximum(residual, 0) * count / (count - classes - 1) + floor) / (variance + floor)
        return np.minimum(share, 1), powers


def _fft_size(least: int) -> int:
    """Round up to a length whose prime factors are small, for which an FFT is quick."""
    return min(odd << ((least - 1) // odd).bit_length() for odd in (1, 3, 5, 9, 15, 25, 27, 45))
