"""Gather what one sensor's readings say for and against a log.

Traffic that no log lists shows as jumps of the power while the log has no prompt, and as work while it has no request.
Requests that were answered elsewhere show as long prompts with no jump. Another process on the GPU, or a log of
another run, shows as levels of power that the log does not explain.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.ndimage import percentile_filter, uniform_filter1d

from tracemerge.model.columns.tables import Flags, Floats
from tracemerge.serving import parameters
from tracemerge.serving.check.expected import Expected, lies_within, touches
from tracemerge.serving.check.pattern import Agreement, Block, Pattern, Readings, blocks_of

# Counts of readings. Those that are `busy` have a request in flight, and those of them that are `clear` have no prompt
# near. Leaps are large jumps, and drops are the opposite of jumps. Those that are `quiet` have no request near, and
# `episodes` counts the runs of `quiet_working` ones.
COUNTS = ("busy", "jumps", "clear", "clear_jumps", "clear_leaps", "clear_drops", "quiet", "quiet_working", "episodes")


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """What one sensor says."""

    agreement: Agreement
    working_w: float  # the mean with requests in flight
    idle_w: float  # with none, or NaN if that was never read
    counts: Floats  # COUNTS by bin of `Expected`
    rises: Floats  # by visible prompt: how far the power rose, relatively
    levels: Floats  # the power around each sampled time, or NaN
    residuals_w: Floats  # what the log does not explain of those levels
    stray: Floats  # the share of each level that is clearly more than the log explains


def gather(expected: Expected, readings: Readings) -> Evidence:
    """Go through one sensor's readings a block at a time."""
    pattern, samples = expected.pattern, expected.samples
    agreement, counts = Agreement(), np.zeros((len(expected.bins), len(COUNTS)), np.float32)
    rises, levels = np.full(len(expected.visible), np.nan), np.full((len(samples), 1 + len(Pattern.TYPICAL)), np.nan)
    first, idle_w, sum_w = pattern.traffic.first[expected.visible], np.nan, 0.0
    for block in blocks_of(pattern.traffic, expected.grain_s):
        terms, (watts, read) = pattern.seen(block, readings.response), readings.on_grid(block.middles, block.step_s)
        agreement.add(block, terms, watts, read)
        own = slice(*np.searchsorted(samples, [block.start_s, block.end_s]))
        levels[own] = _levels(expected, block, np.column_stack([watts, terms, ~read]), samples[own])
        seen = _Seen(expected, readings, block)
        idle_w = np.fmin(idle_w, seen.idle_w)
        if seen.busy.any():
            sum_w += seen.watts[seen.busy & seen.inside].sum()
            np.add.at(counts, expected.bin_of(seen.times[seen.inside]), seen.counts(idle_w)[seen.inside])
            own = slice(*np.searchsorted(first, [block.start_s, block.end_s]))
            rises[own] = seen.rises(first[own] - expected.visible_s[own], first[own])
    busy = counts[:, COUNTS.index("busy")].sum(dtype=float)
    # Requests that are shorter than the sensor's memory have no reading of their own.
    working_w = sum_w / busy if busy else pd.Series(levels[:, 0]).mean()
    residuals_w = _residuals_w(levels, idle_w)
    idle_w = idle_w if busy else np.nan
    stray = _stray(expected, levels[:, 0], residuals_w, working_w)
    return Evidence(
        agreement=agreement,
        working_w=working_w,
        idle_w=idle_w,
        counts=counts,
        rises=rises,
        levels=levels[:, 0],
        residuals_w=residuals_w,
        stray=stray,
    )


def _stray(expected: Expected, levels: Floats, residuals_w: Floats, working_w: float) -> Floats:
    """Find the levels that lie well above the fit's lower ones. Guessed first tokens and coarse times move them too."""
    traffic = expected.pattern.traffic
    least = parameters.STRAY * (2 - traffic.streamed.mean()) + traffic.resolution_s / expected.level_s
    above_w = np.nan_to_num(residuals_w - pd.Series(residuals_w).quantile(0.25))
    clear = above_w > least * working_w
    lasting = clear.sum() > parameters.LEAST_STRAY * np.count_nonzero(~np.isnan(levels))
    return np.where(clear & lasting, above_w / np.fmax(levels, above_w + 1e-9), 0)


def _levels(expected: Expected, block: Block, columns: Floats, times: Floats) -> Floats:
    """Average a block's columns around some times. The last flags the steps that were not read, which give NaN."""
    steps = np.minimum((times - block.start_s) / block.step_s, block.steps - 1).astype(int)
    means = uniform_filter1d(columns, round(expected.level_s / block.step_s) | 1, axis=0)[steps]
    return np.where(means[:, -1:] > 1e-6, np.nan, means[:, :-1])


def _residuals_w(levels: Floats, idle_w: float) -> Floats:
    """Regress the first column, the power, on the others. With no request it must be idle, if that is known."""
    read = ~np.isnan(levels[:, 0])
    terms = np.column_stack([levels[:, 1:], np.full(len(levels), float(np.isnan(idle_w)))])
    watts = levels[:, 0] - np.nan_to_num(idle_w)
    ridge = (read.sum() + 1) * parameters.FLAT**2 * np.eye(terms.shape[1])
    return np.asarray(watts - terms @ np.linalg.solve(terms[read].T @ terms[read] + ridge, terms[read].T @ watts[read]))


class _Seen:
    """The readings in and around one block, each with what the log says of the time that it shows."""

    def __init__(self, expected: Expected, readings: Readings, block: Block) -> None:
        response, grain_s, margin_s = readings.response, expected.grain_s, parameters.MARGIN_S
        self.times, self.watts = readings.between(block.start_s - margin_s, block.end_s + margin_s, grain_s)
        self.inside = (self.times >= block.start_s) & (self.times < block.end_s)
        self._memory_s = response.window_s + 2 * response.lag_s + grain_s / 2 + response.delay_sd_s
        since, until = self.times - self._memory_s, self.times + grain_s / 2 + response.delay_sd_s
        in_flight = expected.in_flight
        self.busy = lies_within(in_flight, since, until)
        self.clear = self.busy & ~touches(expected.prompts, since, until)
        self.quiet = ~touches(in_flight, since - parameters.SETTLED_S, until + parameters.SETTLED_S / 2)
        idle_w = np.quantile(self.watts[self.quiet], 0.05) if self.quiet.any() else np.nan
        is_sure = self.quiet.sum() >= parameters.LEAST_WORKING or idle_w < parameters.MOST_IDLE * self.watts.max()
        self.idle_w = idle_w if is_sure else np.nan
        self.base_w = percentile_filter(self.watts, parameters.BASE_PERCENTILE, parameters.STRETCH_GRAINS)

    def counts(self, idle_w: float) -> Flags:
        """Flag each reading for each of COUNTS."""
        watts = self.watts
        # A jump takes up to two readings to show in full.
        earlier = np.pad(watts, (3, 0), "edge")
        rise_w = watts - np.maximum(earlier[:-3], earlier[1:-2])
        changes_w = np.abs(watts - earlier[1:-2])[self.clear if self.clear.sum() >= 20 else self.busy]
        noise_w = np.quantile(changes_w, 0.25) / 0.45  # for two readings with independent normal noise
        least_w, leap_w = (
            max(sds * noise_w, share * watts[self.busy].mean()) for share, sds in (parameters.JUMP, parameters.LEAP)
        )
        jumps = _onsets((rise_w > least_w) & (watts > self.base_w + least_w))
        leaps = _onsets((rise_w > leap_w) & (watts > self.base_w + leap_w))
        drop_w = np.minimum(self.base_w + noise_w, np.minimum(earlier[:-3], earlier[1:-2])) - watts
        drops = _onsets(drop_w > least_w)

        # A replica is idle for part of the busy time.
        busy_w = watts[self.busy]
        high_w = np.quantile(busy_w, 0.95)
        working_w = np.quantile(busy_w[busy_w >= np.fmin(high_w, idle_w + (high_w - idle_w) / 4)], 0.1)
        shows = working_w - idle_w > max(parameters.FOLLOWS * idle_w, parameters.LEAP[1] * noise_w)
        working = self.quiet & shows & (watts > idle_w + parameters.WORKING * (working_w - idle_w))
        in_clear = self.clear, self.clear & jumps, self.clear & leaps, self.clear & drops
        return np.column_stack([self.busy, self.busy & jumps, *in_clear, self.quiet, working, _onsets(working)])

    def rises(self, ready: Floats, first: Floats) -> Floats:
        """Find how far the power's peak during each of these prompts lay above decode's power, relatively."""
        since, until = np.searchsorted(self.times, [ready, first + self._memory_s])
        peak_w = np.maximum.reduceat(np.append(self.watts, 0), np.column_stack([since, until]).ravel())[::2]
        base_w = np.maximum(np.interp(first, self.times, self.base_w), np.quantile(self.watts[self.busy], 0.1))
        return np.where(until - since >= 2, peak_w / np.maximum(base_w, 1e-9) - 1, np.nan)


def _onsets(flags: Flags) -> Flags:
    return np.asarray(flags & ~np.append(False, flags[:-1]))
