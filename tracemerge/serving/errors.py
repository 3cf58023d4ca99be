"""Compute how far each request's energy may be off, and the split of all of it between prefill and decode."""

import math

import numpy as np

from tracemerge.model.columns.tables import Floats
from tracemerge.model.confidence import Z95
from tracemerge.serving import parameters
from tracemerge.serving.power import CellEnergy
from tracemerge.serving.schedule import Schedule, schedule_of
from tracemerge.serving.timing import Timing
from tracemerge.serving.traffic import Traffic


def standard_deviations(traffic: Traffic, times: Timing, schedule: Schedule, cells: CellEnergy) -> tuple[Floats, float]:
    """Return the standard deviation of each request's joules, and of those that pass between prefill and decode."""
    lengths, shared = np.diff(schedule.edges), schedule.in_flight > 1
    # Only what was drawn with several requests in flight can have gone to the wrong one.
    prefill_j, decode_j = schedule.divide(cells.energy_j * shared)
    decode_w = cells.energy_j[schedule.is_decode].sum() / max(lengths[schedule.is_decode].sum(), 1e-30)
    mixing_j = parameters.MIXING_SD * np.abs(prefill_j - decode_w * schedule.divide(lengths * shared)[0])
    single_j = times.scatter * np.hypot(prefill_j, parameters.LEAST_PROMPT * prefill_j.mean())
    latency_j = np.where(prefill_j == 0, parameters.LATENCY_SD_S * decode_w, 0)
    moved_j, all_moved_j = _with_other_times(traffic, times, schedule, cells.energy_j)
    # Each end of a request may be off by up to the times' resolution.
    coarse_j = (prefill_j + decode_j) * traffic.resolution_s / np.maximum(traffic.last - traffic.ready, 1e-6) / 2
    each = (
        coarse_j,
        moved_j / Z95,
        single_j,
        mixing_j,
        latency_j,
        parameters.DECODE_SD * decode_j,
        np.where(traffic.streamed, 0, parameters.UNSTREAMED_SD * (prefill_j + decode_j)),
        np.add(*schedule.divide(cells.sd_j)),
        np.add(*schedule.divide(cells.misfit_j)) * parameters.MISFIT_SD,
    )
    split = all_moved_j / Z95, np.linalg.norm(single_j), mixing_j.sum(), latency_j.sum()
    return np.sqrt(sum(term**2 for term in each)), math.hypot(*split)


def from_coarse_times(traffic: Traffic, schedule: Schedule, cells: CellEnergy) -> tuple[float, Floats]:
    """Return the standard deviation that coarse times give all the energy, and what each cell may lack by them.

    A run's ends are known only to the times' resolution. Within it, work that fell outside its request was left out.
    """
    total_j = max(cells.energy_j.sum(), 1e-30)
    mean_w = total_j / max(np.diff(schedule.edges)[schedule.is_busy].sum(), 1e-30)
    outside_j = min(cells.foreign_j, 2 * len(traffic) * traffic.resolution_s * mean_w)
    return mean_w * traffic.resolution_s * math.sqrt(len(traffic.windows[0]) / 2), cells.energy_j * outside_j / total_j


def _with_other_times(traffic: Traffic, times: Timing, schedule: Schedule, energy_j: Floats) -> tuple[Floats, float]:
    """Divide the energy again with all prefills at either bound: how far each request moves, and all prefill."""
    so_far = np.append(0, np.cumsum(energy_j))
    prefill_j, decode_j = schedule.divide(energy_j)
    each_j, all_j = np.zeros(len(traffic)), 0.0
    for sign in (-1, 1):
        other = schedule_of(traffic, times.prefill_s + sign * Z95 * times.sd_s)
        prefill, decode = other.divide(np.diff(np.interp(other.edges, schedule.edges, so_far)))
        np.maximum(each_j, np.abs(prefill + decode - prefill_j - decode_j), out=each_j)
        all_j = max(all_j, abs(prefill.sum() - prefill_j.sum()))
    return each_j, all_j
