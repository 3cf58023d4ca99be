"""What a trace says was running, as occupancy over time."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from math import log

import numpy as np
import pandas as pd

from tracemerge.model.capture import Capture
from tracemerge.model.columns.intervals import binned_occupancy, union
from tracemerge.model.columns.tables import WORK, Floats, codes_of, concat, group_ids, table
from tracemerge.response import Response, Signal, candidates, sharpest
from tracemerge.response.signal import liveliest

_COLUMNS = ["start_ns", "end_ns", "name", "shape"]
_SAMPLED = 200_000  # intervals enough to see where a long trace varies
_PARTS = 16  # of a stretch, in that sample


@dataclass(frozen=True)
class Activity:
    rows: pd.DataFrame  # _COLUMNS
    window: tuple[int, int]  # within it, nothing else ran
    is_work: bool  # device work adds to idle power; a host's ranges may draw less than the gaps between them
    margin_ns: int = 0  # at each end of the window, where it is only assumed that nothing ran

    @property
    def seconds(self) -> float:
        return (self.window[1] - self.window[0]) / 1e9

    @property
    def tight(self) -> "Activity":
        """Without the assumption, as for a trace of a few steps from the middle of a run."""
        return replace(self, window=(self.window[0] + self.margin_ns, self.window[1] - self.margin_ns + 1), margin_ns=0)

    def liveliest(self, seconds: float, within: tuple[int, int] | None = None) -> "Activity":
        """The stretch of at most this length in which the mix of work changes most. It bounds all later costs."""
        since, until = self.window
        length = round(seconds * 1e9)
        if until - since > length and within and within[0] < until and since < within[1]:
            since, until = max(since, within[0]), min(until, within[1])
        if until - since > length:
            sample = replace(self, rows=self._sample(), window=(since, until))
            shares = sample.occupancy(seconds / _PARTS, 8)
            # The middle half is sought, so that a change has readings on both sides.
            middle = liveliest(np.abs(np.diff(shares, axis=0)).sum(axis=1), _PARTS // 2)
            since = min(since + max(middle.start - _PARTS // 4, 0) * length // _PARTS, until - length)
            until = since + length
        if (since, until) == self.window:
            return self
        inside = (self.rows.end_ns.to_numpy() > since) & (self.rows.start_ns.to_numpy() < until)
        return replace(self, rows=self.rows[inside], window=(since, until), margin_ns=0)

    def _sample(self) -> pd.DataFrame:
        if len(self.rows) <= _SAMPLED:
            return self.rows
        return self.rows.iloc[np.sort(np.random.default_rng(0).integers(len(self.rows), size=_SAMPLED))]

    def occupancy(self, step_s: float, most: int) -> Floats:
        """Bins by classes of work. The classes with the most time come first, and the last holds the rest."""
        bins = max(int(np.ceil(self.seconds / step_s)), 1)
        start, end = (
            np.clip((self.rows[edge].to_numpy() - self.window[0]) / (step_s * 1e9), 0, bins) for edge in _COLUMNS[:2]
        )
        kind = group_ids(codes_of(self.rows.name), self.rows["shape"].to_numpy())[0]
        rank = np.argsort(np.argsort(-np.bincount(kind, end - start, 1), kind="stable"))
        column, columns = np.minimum(rank, most - 1)[kind], min(len(rank), most)
        return binned_occupancy(start, end, column, 0, 1, (bins, columns))


def activity_of(parts: Sequence[tuple[Capture, Collection[int]]]) -> Activity:
    """The work on some devices of each capture. Captures with no work give their regions and host-timed kernels."""
    is_work = any(len(capture.work) for capture, _ in parts)
    frames = [_work(capture, devices) if is_work else _ranges(capture) for capture, devices in parts]
    fullest = max(range(len(parts)), key=lambda number: len(frames[number]))
    capture, rows = parts[fullest][0], frames[fullest]
    first, last = int(rows.start_ns.min()), int(rows.end_ns.max())
    # A file that does not say when tracing was on is taken to hold the work's beginning and end.
    margin = min(max((last - first) // 4, 10**8), 2 * 10**9)
    since, until = capture.window or (first - margin, last + margin)
    return Activity(concat(frames), (min(since, first), max(until, last + 1)), is_work, 0 if capture.window else margin)


def _work(capture: Capture, devices: Collection[int]) -> pd.DataFrame:
    chosen = np.isin(capture.work.device.to_numpy(), list(devices))
    return capture.work[_COLUMNS] if chosen.all() else capture.work.loc[chosen, _COLUMNS]


def _requests(requests: pd.DataFrame) -> pd.DataFrame:
    """Give the times in which any request was in flight, and those in which any waited for its first token."""
    timed = requests[requests.timed]
    start, first_token_ns = timed.start_ns.to_numpy(), (timed.first_token_s.fillna(0).to_numpy() * 1e9).astype(np.int64)
    spans = {"in flight": union(start, timed.end_ns.to_numpy()), "waiting": union(start, start + first_token_ns)}
    frames = [table(WORK, start_ns=since, end_ns=until, name=name) for name, (since, until) in spans.items()]
    return concat(frames)[_COLUMNS]


def _ranges(capture: Capture) -> pd.DataFrame:
    if len(capture.requests):
        return _requests(capture.requests)
    timed = capture.ranges.role.isin(["region", "kernel"])
    return (capture.ranges[timed] if timed.any() else capture.ranges).assign(shape=0)[_COLUMNS]


_FASTEST_S = 0.01  # faster series are averaged down
# Smoothing that any sensor may have beyond the table, and that must not be taken for a skew.
_SLOW = (Response(lag_s=0.2, delay_sd_s=0.02), Response(window_s=1.0, delay_sd_s=0.05))


@dataclass(frozen=True)
class PowerSeries:
    origin_ns: int
    times: Floats  # seconds from the origin
    watts: Floats
    period_s: float
    responses: tuple[Response, ...]  # the likeliest first

    @property
    def span(self) -> tuple[int, int]:
        return self.origin_ns + round(self.times[0] * 1e9), self.origin_ns + round(self.times[-1] * 1e9)


def powers_of(capture: Capture, ids: Collection[str], within: tuple[int, int] | None = None) -> dict[str, PowerSeries]:
    """Return the usable series by sensor id. `within` keeps a day's recording from costing a day's work."""
    readings, found = capture.readings, {}
    if within:
        times = readings.time_ns.to_numpy()
        readings = readings[(times >= within[0]) & (times <= within[1])]
    for sensor in capture.sensors:
        if sensor.id not in ids or not len(own := readings[readings.sensor == sensor.id]):
            continue
        origin_ns = int(own.time_ns.min())
        if (signal := sharpest(own, origin_ns)) and len(signal.times) >= 2:
            responses = candidates(sensor, next((capture.devices[n] for n in sensor.devices), None), signal)
            found[sensor.id] = _power(origin_ns, signal, _widened(responses))
    return found


def _widened(responses: list[Response]) -> list[Response]:
    first = responses[0]
    if first.sharp:  # readings of unknown age may all have about the same one
        delay_s = first.sharp.delay_s + first.grid_s / 2
        return [*responses, replace(first.sharp, delay_s=delay_s, delay_sd_s=first.delay_sd_s)]
    return responses if len(responses) > 1 else [first, *_SLOW]


def _power(origin_ns: int, signal: Signal, responses: list[Response]) -> PowerSeries:
    times, watts, period = signal.times, signal.watts, signal.period_s
    mean_s = 0 if signal.opens is None else period
    if 1 < (group := int(_FASTEST_S / period)) <= len(times) / 2:
        times, watts = times[group - 1 :: group], watts[: len(watts) // group * group].reshape(-1, group)
        watts, mean_s, period = np.mean(watts, axis=1), mean_s + (group - 1) * period, group * period
    return PowerSeries(
        origin_ns, times, watts, period, tuple(replace(r, window_s=r.window_s + mean_s) for r in responses)
    )


_READINGS, _BINS = 3000, 30_000  # of one comparison
_STRETCHES = 20
_CLASSES, _SCANNED_CLASSES = 40, 7
_LEAST_READINGS = 12
_CHUNK = 60_000  # offsets scanned at once
_FLAT = 0.01  # power that varies by less than this share is flat, and work that occupies less is tiny
_ODDS, _RATIO = 8.0, 1.3  # what "clearly better" takes: log odds, and a ratio of unexplained variance


@dataclass(frozen=True)
class OffsetScore:
    """How well the activity explains the readings at one offset."""

    offset_ns: int  # added to the readings' times
    response: Response
    unexplained: float = 1.0  # share of the readings' variance
    evidence: float = 0.0  # how many independent readings that rests on
    swings: float = 0.0  # how often the fitted power crosses its range
    mean_w: float = np.nan
    both_vary: bool = False  # both the power and the activity vary enough to contradict each other
    power_is_flat: bool = False  # the activity varies, and the power does not
    single_burst: bool = False  # the activity is seen to begin and end, and the recording shows little else
    sd_s: float = 0.0  # of an offset that was searched for

    def beats(self, other: "OffsetScore") -> bool:
        """Whether this is clearly better than the other: by a ratio, and by the odds that its readings give."""
        ratio = other.unexplained / self.unexplained
        return ratio >= _RATIO and self.evidence / 2 * log(ratio) >= _ODDS

    @property
    def is_evidence(self) -> bool:
        """The activity explains more of the power than chance would."""
        return self.beats(OffsetScore(0, self.response))

    @property
    def follows(self) -> bool:
        return self.unexplained < 0.5 and self.is_evidence

    @property
    def contradicts(self) -> bool:
        return self.both_vary and self.unexplained > 0.7


class OffsetRegression:
    """Regresses one sensor's readings on a stretch of the activity that it may have measured."""

    def __init__(self, activity: Activity, power: PowerSeries, within: tuple[int, int] | None = None) -> None:
        self.power = power
        recorded_s, length_s = power.times[-1] - power.times[0], _READINGS * max(power.period_s, 0.02)
        # Readings with no clock may lie anywhere in a trace that outlasts them.
        stretches = _STRETCHES if within is None and recorded_s < activity.seconds else 1
        self.activity = activity.liveliest(stretches * length_s, within)
        self.step_s = max(min(self.activity.seconds, length_s) / _BINS, self.activity.seconds / (6 * _BINS), 1e-3)
        overlap_s = min(self.activity.seconds, recorded_s)
        self._least = max(_LEAST_READINGS, 0.4 * overlap_s / power.period_s)
        self._occupancy = self.activity.occupancy(self.step_s, int(np.clip(self._least / 4, 1, _CLASSES)))
        self._level = float(power.watts.mean())
        self._range = max(float(np.ptp(power.watts)), 0.2 * self._level)
        self._base_ns = self.activity.window[0] - power.origin_ns  # the offset that lays origin on origin
        self._last: tuple[Response, Floats] | None = None

    @property
    def reach(self) -> tuple[int, int]:
        """The offsets at which the two overlap at all."""
        return self.activity.window[0] - self.power.span[1], self.activity.window[1] - self.power.span[0]

    def _seen(self, response: Response) -> Floats:
        """Occupancy through the response, but for its delay. Row n is the time (n + 0.5) steps."""
        if self._last is None or self._last[0] != response:
            self._last = response, response.smooth(self._occupancy, self.step_s)
        return self._last[1]

    def _settled(self, response: Response) -> int:
        """The first row that hardly depends on what ran before the trace began."""
        return min(round((response.window_s + 2 * response.lag_s) / self.step_s), len(self._occupancy) // 8)

    def at(self, offset_ns: int, response: Response) -> OffsetScore:
        """Score one offset, with one response."""
        seen, shift = self._seen(response), (offset_ns - self._base_ns) / 1e9 - response.delay_s
        edges = (np.array([self._settled(response), len(seen) - 1]) + 0.5) * self.step_s - shift
        rows = slice(*np.searchsorted(self.power.times, edges))
        watts = self.power.watts[rows]
        if len(watts) < self._least:
            return OffsetScore(offset_ns, response, mean_w=float(watts.mean()) if len(watts) else np.nan)
        position = (self.power.times[rows] + shift) / self.step_s - 0.5
        whole = np.clip(position.astype(np.int64), 0, len(seen) - 2)
        design = seen[whole] + (position - whole)[:, None] * (seen[whole + 1] - seen[whole])
        columns = np.column_stack([np.ones(len(watts)), design, watts - self._level])
        unexplained, powers = self._solve((columns.T @ columns)[None])
        fitted = design @ powers[0]
        left = watts - fitted - (watts - fitted).mean()
        memory = max(float(left[1:] @ left[:-1] / (left @ left + 1e-12)), 0)
        swings = float(np.abs(np.diff(fitted)).sum() / (np.ptp(fitted) + 1e-12))
        free = len(watts) - design.shape[1]
        bounded = max(fitted[0], fitted[-1]) < fitted.min() + 0.25 * np.ptp(fitted)
        high = (watts.min() + watts.max()) / 2
        work_varies = free > 30 and design.sum(axis=1).std() > 0.2
        return OffsetScore(
            offset_ns,
            response,
            float(unexplained[0]),
            evidence=min(max(free * (1 - memory) / (1 + memory), swings, min(free / 2, 16)), 200),
            swings=swings,
            mean_w=float(watts.mean()),
            single_burst=bool(bounded and (self.power.watts > high).sum() < 1.25 * (watts > high).sum()),
            both_vary=bool(work_varies and watts.std() > 0.1 * watts.mean()),
            power_is_flat=bool(work_varies and watts.std() < _FLAT * watts.mean()),
        )

    def scan_step_s(self, response: Response) -> float:
        smoothing, period = response.lag_s + response.window_s, self.power.period_s
        wanted = max(period / 10, min(smoothing, period) * 0.75, smoothing / 10, 5e-3)
        return max(round(wanted / self.step_s), 1) * self.step_s

    def scan(self, low_ns: int, high_ns: int, response: Response) -> tuple[Floats, Floats]:
        """(seconds from `low_ns`, unexplained share) for a grid of offsets, with few classes.

        Every sum of the regression is a cross-correlation, so a few FFTs give them all.
        """
        step, first = self.scan_step_s(response), self._settled(response)
        seen = self._seen(response)[first :: round(step / self.step_s)]
        if seen.shape[1] > _SCANNED_CLASSES:
            seen = np.column_stack([seen[:, : _SCANNED_CLASSES - 1], seen[:, _SCANNED_CLASSES - 1 :].sum(axis=1)])
        design = np.column_stack([np.ones(len(seen)), seen])
        shift = (low_ns - self._base_ns) / 1e9 - response.delay_s - (first + 0.5) * self.step_s
        rows = np.round((self.power.times + shift) / step)  # each reading's row, at the lowest offset
        count = max(int((high_ns - low_ns) / 1e9 / step) + 1, 1)
        parts = [self._scanned(design, rows + done, min(_CHUNK, count - done)) for done in range(0, count, _CHUNK)]
        return np.arange(count) * step, np.concatenate(parts)

    def _scanned(self, design: Floats, rows: Floats, count: int) -> Floats:
        near = slice(*np.searchsorted(rows, [1 - count, len(design)]))
        size, width = _fft_size(len(design) + count), design.shape[1]
        at, watts = rows[near].astype(np.int64) % size, self.power.watts[near] - self._level
        present, values, squares = (np.conj(np.fft.rfft(np.bincount(at, watts**n, size))) for n in range(3))
        moments = np.empty((width + 1, width + 1, count))
        for one in range(width):
            spectra = np.fft.rfft(design[:, one:].T * design[:, one], size)
            moments[one, one:-1] = moments[one:-1, one] = np.fft.irfft(spectra * present, size)[:, :count]
            if not one:
                moments[-1, :-1] = moments[:-1, -1] = np.fft.irfft(spectra * values, size)[:, :count]
                moments[-1, -1] = np.fft.irfft(spectra[0] * squares, size)[:count]
        enough, unexplained = moments[0, 0] > self._least - 0.5, np.ones(count)
        unexplained[enough] = self._solve(np.moveaxis(moments, 2, 0)[enough])[0]
        return unexplained

    def _solve(self, moments: Floats) -> tuple[Floats, Floats]:
        """Solve ridge regressions from the sums of products of (1, classes, watts): unexplained shares, and powers."""
        count, mean = moments[:, 0, 0], moments[:, 0, 1:] / moments[:, :1, 0]
        covariance = moments[:, 1:, 1:] / count[:, None, None] - mean[:, :, None] * mean[:, None, :]
        gram, cross, variance = covariance[:, :-1, :-1], covariance[:, :-1, -1], covariance[:, -1, -1]
        # The ridge denies tiny kernels the absurd powers that would let them explain anything.
        ridge, classes, time = _FLAT**2, gram.shape[1], mean[:, :-1]
        solved = np.linalg.solve(gram + ridge * np.eye(classes), np.stack([cross + ridge * self._range, time], axis=2))
        powers, lever = solved[..., 0], solved[..., 1]
        if self.activity.is_work:  # work as a whole cannot lower the power
            powers = powers - lever * (np.minimum((powers * time).sum(1), 0) / ((lever * time).sum(1) + 1e-12))[:, None]
        left = variance - (powers * (2 * cross - np.einsum("nij,nj->ni", gram, powers))).sum(1)
        floor = (_FLAT * self._level) ** 2
        share = (np.maximum(left, 0) * count / (count - classes - 1) + floor) / (variance + floor)
        return np.minimum(share, 1), powers


def _fft_size(least: int) -> int:
    """Round up to a length whose prime factors are small, for which an FFT is quick."""
    return min(odd << ((least - 1) // odd).bit_length() for odd in (1, 3, 5, 9, 15, 25, 27, 45))
