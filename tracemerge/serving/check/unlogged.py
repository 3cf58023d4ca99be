"""Estimate how much of a server's traffic is in no log.

Unlisted requests come whatever the listed ones do. So their prompts are as frequent in all the busy time as in the
time that is clear of listed prompts, and as many of them are in flight at any time as when no listed one is.
"""

from collections.abc import Sequence

import numpy as np

from tracemerge.model.columns.tables import Floats
from tracemerge.serving import parameters
from tracemerge.serving.check.evidence import COUNTS
from tracemerge.serving.check.expected import Expected
from tracemerge.serving.check.pattern import Readings
from tracemerge.serving.traffic import Traffic, sum_cells


def unlisted_prompts(counts: Floats) -> Floats:
    """Count the prompts that show where the log has none, or 0 if noise may explain them. `counts` is as below.

    Noise drops as often as it jumps, and prompts do not. A server's stalls drop too, but they never leap.
    """
    jumps, leaps, drops = (counts[..., COUNTS.index(f"clear_{name}")] for name in ("jumps", "leaps", "drops"))
    shown = (leaps >= parameters.LEAST_JUMPS) | (jumps - drops >= parameters.LEAST_JUMPS + np.sqrt(jumps + drops))
    return np.where(shown, np.maximum(jumps - drops, leaps), 0)


def unlogged_share(counts: Floats, requests: Floats | int, in_flight: Floats | float, sds: float = 0) -> Floats:
    """Estimate the share, moved by so many standard deviations.

    `counts` has COUNTS along its last axis, as means over the sensors. The log has `requests` that began in
    that time, and `in_flight` of them at once.
    """
    busy, jumps, clear, *_, quiet, quiet_working, episodes = np.moveaxis(counts, -1, 0)

    def chance(events: Floats) -> Floats:  # the root of a Poisson count has a standard deviation of a half
        return np.asarray((1 + sds / 2 / np.sqrt(np.maximum(events, 1))) ** 2)

    clear_jumps = unlisted_prompts(counts)
    unlisted_jumps = clear_jumps * busy / np.maximum(clear, 1)
    listed_jumps = np.maximum(jumps - unlisted_jumps, parameters.LEAST_VISIBLE * requests + 1e-9)
    working = np.where(quiet_working >= parameters.LEAST_WORKING, quiet_working / np.maximum(quiet, 1), 0)
    unlisted_in_flight = -np.log(1 - np.minimum(working, 0.95))  # of a Poisson process, which is so often not empty
    by_jumps = chance(clear_jumps) * unlisted_jumps / listed_jumps
    odds = np.maximum(by_jumps, chance(episodes) * unlisted_in_flight / np.maximum(in_flight, 1e-9))
    return np.asarray(odds / (1 + odds))


def unlogged_nearby(expected: Expected, counts: Floats) -> Floats:
    """Estimate the share around each request, from `counts` by bin. Other traffic may come for a part of the run."""
    traffic = expected.pattern.traffic
    began = expected.bin_of(traffic.ready)
    since, until = np.maximum(began - 1, 0), np.minimum(expected.bin_of(traffic.last) + 2, len(counts))
    nearby = np.column_stack([sum_cells(column.astype(float), since, until).astype(np.float32) for column in counts.T])
    requests = sum_cells(np.bincount(began, minlength=len(counts)).astype(float), since, until)
    return unlogged_share(nearby, requests, np.nan_to_num(traffic.concurrency(), nan=1))


def spilled_share(traffic: Traffic, sensors: Sequence[tuple[Readings, float]]) -> Floats:
    """Give the share of each request's energy that may belong to unlisted ones from before its run.

    A log may be cut from longer traffic. That shows as a sensor at its working watts, given beside it, before the run.
    """
    starts = traffic.windows[0]
    was_working = np.zeros(len(starts), bool)
    for readings, working_w in sensors:
        for run, time in enumerate(starts - traffic.resolution_s - 2 * readings.grain_s - parameters.SETTLED_S):
            watts, read = readings.on_grid(np.array([time]), parameters.SETTLED_S / 2)
            was_working[run] |= read[0] and watts[0] > parameters.WORKING * working_w
    runs, length_s = np.maximum(np.searchsorted(starts, traffic.ready, "right") - 1, 0), traffic.last - traffic.ready
    overlap_s = np.clip(starts[runs] + 2 * length_s.mean() - traffic.ready, 0, length_s)
    return np.asarray(parameters.SPILL * was_working[runs] * overlap_s / np.maximum(length_s, 1e-9))
