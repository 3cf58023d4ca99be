"""Set what a schedule should make the power do beside what a sensor read, on one grid and a block at a time.

A server's power shows when any request is in flight, rises slowly with the batch, and jumps for each long prompt. The
check's unit of time is the *grain*: the shortest event that both the log and the sensors can place.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft
from scipy.ndimage import uniform_filter1d

from tracemerge.attribute.assign.channels import Channel
from tracemerge.model.columns.tables import Flags, Floats
from tracemerge.response import Response
from tracemerge.serving import parameters, timing
from tracemerge.serving.schedule import schedule_of
from tracemerge.serving.traffic import Traffic

STEPS_IN_GRAIN = 4
STRETCH_STEPS = parameters.STRETCH_GRAINS * STEPS_IN_GRAIN
_TREND_STEPS = parameters.TREND_GRAINS * STEPS_IN_GRAIN + 1
_BLOCK_STEPS = parameters.BLOCK_STRETCHES * STRETCH_STEPS


@dataclass(frozen=True)
class Block:
    """A stretch of the traffic's time, cut into equal steps."""

    start_s: float
    step_s: float
    steps: int

    @property
    def end_s(self) -> float:
        return self.start_s + self.steps * self.step_s

    @property
    def middles(self) -> Floats:
        return self.start_s + (np.arange(self.steps) + 0.5) * self.step_s

    def with_padding(self, steps: int) -> "Block":
        return Block(self.start_s - steps * self.step_s, self.step_s, self.steps + 2 * steps)


def blocks_of(traffic: Traffic, grain_s: float) -> Iterator[Block]:
    """Cut the clients' runs into blocks. What lies between the runs may be any other load."""
    step_s = grain_s / STEPS_IN_GRAIN
    for start, end in zip(*traffic.windows, strict=True):
        steps = int((end - start) / step_s) + 1
        for first, stop in pairwise(np.linspace(0, steps, steps // _BLOCK_STEPS + 2).astype(int)):
            yield Block(start + first * step_s, step_s, stop - first)


class Pattern:
    """The terms of a schedule that power depends on: work, prefill, a long prompt, the batch, and waiting alone."""

    TYPICAL = np.array([1, 0.8, 0, 0.05, 1.8])  # their weights on most servers, relative to decode over idle

    def __init__(self, traffic: Traffic) -> None:
        self.traffic, self.timing = traffic, timing.estimate(traffic)
        self.schedule = schedule = schedule_of(traffic, self.timing.prefill_s)
        self._prompts = schedule.total(traffic.prompt, schedule.prefill).astype(np.float32)
        self._latest: dict[tuple[Block, Response], Floats] = {}  # each check of each sensor asks for the same block

    def seen(self, block: Block, response: Response) -> Floats:
        """Give each term's mean in each of a block's steps, as a sensor with this response would read it."""
        if (block, response) not in self._latest:
            self._latest = {(block, response): self._through_response(block, response)}
        return self._latest[block, response]

    def _through_response(self, block: Block, response: Response) -> Floats:
        lead = int(response.memory_s / block.step_s) + STEPS_IN_GRAIN
        grid = block.start_s + np.arange(-lead, block.steps + STEPS_IN_GRAIN + 1) * block.step_s
        schedule = self.schedule
        first, last = np.searchsorted(schedule.edges, grid[[0, -1]])
        cells = slice(max(first - 1, 0), min(last, len(schedule.edges) - 1))
        edges = schedule.edges[cells.start : cells.stop + 1]
        prefill, batch = schedule.prefill.count[cells] > 0, schedule.decode.count[cells]
        prompts = np.maximum(self._prompts[cells], 0)
        long_prompt = prefill * prompts / (prompts + parameters.LONG_PROMPT)
        terms = (
            prefill | (batch > 0),
            prefill,
            long_prompt,
            np.log2(np.maximum(batch, 1)),
            schedule.wait.count[cells] > 0,
        )
        sums = (np.append(0, np.cumsum(term * np.diff(edges))) for term in terms)
        means = np.column_stack([np.diff(np.interp(grid, edges, so_far)) for so_far in sums]) / block.step_s
        return _in_grains(response.smooth(means, block.step_s))[lead:-STEPS_IN_GRAIN]


@dataclass(frozen=True)
class Readings:
    """One sensor's readings, on the traffic's clock and less the sensor's delay."""

    channel: Channel
    response: Response
    lead_s: float  # the signal's time less the traffic's

    @property
    def grain_s(self) -> float:
        return max(self.channel.signal.period_s, self.response.window_s + self.response.lag_s)

    def for_traffic(self, traffic: Traffic) -> "Readings":
        return replace(self, lead_s=self.channel.seconds(np.array([traffic.origin_ns]))[0])

    def between(self, since_s: float, until_s: float, grain_s: float) -> tuple[Floats, Floats]:
        """Give times and watts. Readings that come faster than the grain are averaged."""
        shift_s = self.lead_s + self.response.delay_s
        signal = self.channel.near(since_s + shift_s, until_s + shift_s).signal
        first, last = np.searchsorted(signal.times, [since_s + shift_s, until_s + shift_s])
        rows = slice(max(first - 1, 0), last + 1)
        times = signal.times[rows] if signal.opens is None else (signal.times[rows] + signal.opens[rows]) / 2
        together = int(np.clip(grain_s / self.channel.signal.period_s, 1, len(times)))
        times, watts = (
            column[: len(column) // together * together].reshape(-1, together).mean(axis=1)
            for column in (times - shift_s, signal.watts[rows])
        )
        return times, watts

    def on_grid(self, times: Floats, step_s: float) -> tuple[Floats, Flags]:
        """Give the watts at a block's times, which a clock's offsets may have moved, and which of them were read."""
        reach_s = 2 * max(self.channel.signal.period_s, step_s)
        read, watts = self.between(times.min() - reach_s, times.max() + reach_s, step_s)
        ends = np.flatnonzero(np.diff(read, append=np.inf) > 2 * reach_s)  # of the runs of readings without a gap
        since, until = read[np.append(0, ends[:-1] + 1)] - reach_s, read[ends] + reach_s
        run = np.searchsorted(until[:-1], times)
        return _in_grains(np.interp(times, read, watts)), (times >= since[run]) & (times <= until[run])


def readings_of(channel: Channel, pattern: Pattern) -> Readings:
    """Choose the sensor's response by its shape alone, at whatever lag fits best, since the clock may be off."""
    traffic = pattern.traffic
    likeliest = Readings(channel, channel.candidates[0], 0).for_traffic(traffic)
    if likeliest.response.origin in ("measured", "calibrated") or len(channel.candidates) == 1:
        return likeliest
    block = max(blocks_of(traffic, max(grain_of(traffic), channel.signal.period_s)), key=lambda block: block.steps)
    if block.steps < parameters.LEAST_STRETCHES * STRETCH_STEPS:
        return likeliest
    options = [replace(likeliest, response=response) for response in channel.candidates]
    fits = [correlations(pattern, one, block, 0, STRETCH_STEPS).mean(axis=0).max() for one in options]
    best = int(np.argmax(fits))
    return options[best] if fits[best] > fits[0] + parameters.BETTER_RESPONSE else likeliest


def grain_of(traffic: Traffic, sensors: Sequence[Readings] = ()) -> float:
    """Find the shortest event that the log and all these sensors can place."""
    return max(parameters.LEAST_GRAIN_S, traffic.step_s, traffic.resolution_s, *(one.grain_s for one in sensors))


def _in_grains(values: Floats) -> Floats:
    return np.asarray(uniform_filter1d(values, STEPS_IN_GRAIN + 1, axis=0))


def detrend(values: Floats) -> Floats:
    """Keep only quick changes. Slow ones come from heat too, and any two loads have some in common."""
    return np.asarray(values - uniform_filter1d(values, _TREND_STEPS, axis=0))


def correlations(pattern: Pattern, readings: Readings, block: Block, offset_s: Floats | float, reach: int) -> Floats:
    """Correlate the typical pattern with the power: a row for each stretch, and a column for each lag.

    `offset_s` is added to the log's times, and the lags are up to `reach` steps either way from there.
    A stretch in which either is flat, or which the sensor did not read, has a correlation near 0.
    """
    watts, read = readings.on_grid(block.with_padding(reach).middles + offset_s, block.step_s)
    return _correlate(pattern.seen(block, readings.response), watts, read)


def _correlate(terms: Floats, watts: Floats, read: Flags) -> Floats:
    """Compute `correlations`, for watts that reach equally far beyond the terms at both ends."""
    steps, reach = len(terms), (len(watts) - len(terms)) // 2
    stretches, expected = -(-steps // STRETCH_STEPS), detrend(terms @ Pattern.TYPICAL)
    flat_w = parameters.FLAT * watts.mean() + 1e-9
    tail = (0, stretches * STRETCH_STEPS - steps)
    expected = np.pad(expected * read[reach : reach + steps], tail).reshape(stretches, -1)
    changes, firsts = np.pad(detrend(watts) * read, tail), STRETCH_STEPS * np.arange(stretches)
    lengths = np.minimum(steps - firsts, STRETCH_STEPS)

    def at_each_lag(values: Floats) -> Floats:
        so_far = sliding_window_view(np.append(0, np.cumsum(values)), 2 * reach + 1)
        return np.asarray(so_far[firsts + lengths] - so_far[firsts])

    windows = sliding_window_view(changes, STRETCH_STEPS + 2 * reach)[::STRETCH_STEPS]
    if reach:
        size = fft.next_fast_len(windows.shape[1], real=True)
        products = fft.irfft(fft.rfft(windows, size) * np.conj(fft.rfft(expected, size)), size)[:, : 2 * reach + 1]
    else:
        products = np.vecdot(windows, expected)[:, None]
    own_squares = (expected**2).sum(axis=1) + lengths * parameters.FLAT**2
    found = products / np.sqrt((at_each_lag(changes**2) + (lengths * flat_w**2)[:, None]) * own_squares[:, None])
    return np.asarray(found * at_each_lag(read) / lengths[:, None])


@dataclass
class Agreement:
    """How well a pattern and one sensor's readings agree, summed over blocks."""

    correlation: float = 0  # summed over the stretches, each limited so that one coincidence proves nothing
    stretches: float = 0  # those in which the correlation can have been other than 0
    variation: float = 0  # the sum of squares of the power's quick changes
    left: float = 0  # the part of it that no weights of the terms explain
    prompted: float = 0  # the same sum for the share of the time in prefill
    grains: float = 0  # that were read
    energy_j: float = 0  # drawn while the log has requests in flight

    def add(self, block: Block, terms: Floats, watts: Floats, read: Flags) -> None:
        """Add a block, with the terms of `Pattern.seen` and what `Readings.on_grid` gives for it."""
        found = _correlate(terms, watts, read)[: block.steps // STRETCH_STEPS]
        self.energy_j += (terms[read, 0] + terms[read, -1]) @ watts[read] * block.step_s
        terms, changes = detrend(terms)[read], detrend(watts)[read]
        ridge = (read.sum() + 1) * (parameters.FLAT / 3) ** 2 * np.eye(terms.shape[1])
        weights = np.linalg.solve(terms.T @ terms + ridge, terms.T @ changes)
        floor = read.sum() * (parameters.FLAT * watts.mean()) ** 2
        self.variation += changes @ changes + floor
        self.left += ((changes - terms @ weights) ** 2).sum() + floor
        self.prompted += terms[:, 1] @ terms[:, 1]
        self.grains += read.sum() / STEPS_IN_GRAIN
        self.correlation += np.clip(found, -parameters.MOST_CORRELATION, parameters.MOST_CORRELATION).sum()
        self.stretches += np.count_nonzero(np.abs(found) > 1e-6)

    @property
    def explained(self) -> float:
        return 1 - self.left / self.variation if self.variation else 0

    @property
    def changes(self) -> Floats:
        """The root mean squares of the quick changes: of the power in watts, and of the share of time in prefill."""
        return np.asarray(np.sqrt(np.array([self.variation, self.prompted]) / max(self.grains * STEPS_IN_GRAIN, 1)))

    @property
    def sds(self) -> float:
        """By how many standard deviations the correlations exceed those of a power that has nothing to do with it."""
        return float(self.correlation / np.sqrt(max(self.stretches, 1)) / parameters.CHANCE_CORRELATION)

    @property
    def follows(self) -> bool:
        """Whether the power follows the log beyond chance: in many stretches, or closely over a few."""
        closely = self.explained > parameters.CLOSELY and self.grains >= parameters.LEAST_GRAINS
        return bool(self.sds > parameters.FOLLOWS_SDS or closely)
