"""Turn the waits of the sampled calls into seconds and joules for all calls, with their errors."""

import numpy as np
import pandas as pd

from tracemerge.model.columns.tables import NONE, Floats, take, totals_by
from tracemerge.model.confidence import FLOOR, Z95
from tracemerge.model.result import Communication

CLASS = ["library", "kind", "up_to_bytes"]
# Relative standard deviations; judgement. A kernel may draw more or less while it waits than while it transfers, and
# GPUs and their sensors differ.
_CONTRAST_SD, _GPU_SD = 0.2, 0.05


def one_for_each_call(job: Communication, waits: pd.DataFrame) -> pd.DataFrame:
    """Keep the longest wait of a call that is on several channels. It is complete only if it is on all."""
    calls = job.calls
    event = calls.member.to_numpy(np.int64) << 32 | calls.event.to_numpy()
    is_incomplete = np.ones(len(calls), bool)
    is_incomplete[waits.index[waits.is_complete]] = False
    waits = waits.assign(event=event[waits.index]).sort_values("wait_s", ascending=False, kind="stable")
    waits = waits.drop_duplicates("event").sort_index()
    return waits.assign(is_complete=~waits.event.isin(event[is_incomplete])).drop(columns="event")


def weights(job: Communication) -> tuple[Floats, Floats]:
    """Say for each row of calls how many calls it stands for: by their exposed time, and by their number."""
    calls, tallies = job.calls, job.tallies
    tally = calls.tally.to_numpy()
    once = np.where(calls.duplicated(["member", "event"]), NONE, tally)
    kept_s = totals_by(once, len(tallies), (calls.exposed_s * calls.share).to_numpy())
    by_time = np.divide(tallies.exposed_s.to_numpy(), kept_s, out=np.zeros(len(tallies)), where=kept_s > 0)
    by_number = tallies.calls.to_numpy() / np.maximum(totals_by(once, len(tallies)), 1)
    return take(by_time, tally, 0) * calls.share.to_numpy(), take(by_number, tally, 0)


def split_tallies(job: Communication, waits: pd.DataFrame, weight: Floats) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Split each tally's exposed time and energy into waiting and the rest, and give the waits `cost_s` and `cost_j`.

    Tallies gain `waited_s`, `waited_j` and `unmatched_j`; `least_j` and `most_j`, between which the timing leaves the
    waiting; and the errors of its power and of the sample, `variance_j2` and `shared_j`.
    """
    calls, tallies = job.calls.iloc[waits.index], job.tallies
    tally, weight = calls.tally.to_numpy(), weight[waits.index]
    length_s = (calls.end_ns - calls.start_ns).to_numpy() / 1e9
    exposed_s, tail_s = calls.exposed_s.to_numpy(float), calls.tail_s.to_numpy(float)
    wait_s, doubt_s = waits.wait_s.to_numpy(), waits.doubt_s.to_numpy()

    # The wait is a call's first part. Of the exposed time before the tail, only the amount is known.
    head_s = np.maximum(length_s - tail_s, 0)
    early_s = (exposed_s - tail_s).clip(0, head_s)
    likely_s = early_s * np.minimum(wait_s / np.maximum(head_s, 1e-12), 1) + np.maximum(wait_s - head_s, 0)
    shortest_s, longest_s = np.maximum(wait_s - doubt_s, 0), np.minimum(wait_s + doubt_s, length_s)
    least_s = np.maximum(shortest_s - (head_s - early_s), 0)
    most_s = np.where(waits.is_complete, np.minimum(longest_s, early_s) + np.maximum(longest_s - head_s, 0), exposed_s)

    def total(seconds: Floats) -> Floats:
        return totals_by(tally, len(tallies), seconds * weight)

    is_matched = totals_by(tally, len(tallies)) > 0
    waited_s, matched_s = total(likely_s), total(exposed_s)
    unmatched_s = (tallies.exposed_s - matched_s).where(matched_s < (1 - 1e-4) * tallies.exposed_s, 0)
    waiting = waited_s / np.maximum(matched_s, 1e-12)
    mean_w = (tallies.energy_j / tallies.exposed_s.clip(1e-12)).to_numpy()
    contrast_w, contrast_sd_w = _contrast(tallies.assign(mean_w=mean_w, waiting=waiting, matched_s=matched_s))
    waiting_w = (mean_w + contrast_w * (1 - waiting)).clip(0, mean_w / np.maximum(waiting, 1e-12))
    waited_j = waited_s * waiting_w
    sampling_s2 = total((likely_s - waiting[tally] * exposed_s) ** 2 * np.maximum(weight - 1, 0))
    split = tallies.assign(
        waited_s=np.where(is_matched, waited_s, np.nan),
        waited_j=np.where(is_matched, waited_j, np.nan),
        unmatched_j=unmatched_s * mean_w,
        least_j=total(least_s) * waiting_w,
        most_j=waited_j + (total(most_s) - waited_s + unmatched_s) * mean_w,
        variance_j2=(waited_j * tallies.sd) ** 2 + sampling_s2 * waiting_w**2,
        shared_j=np.hypot(waited_j * tallies.shared_sd, waited_s * (1 - waiting) * contrast_sd_w),
    )
    return split, waits.assign(cost_s=likely_s * weight, cost_j=likely_s * weight * waiting_w[tally])


def _contrast(tallies: pd.DataFrame) -> tuple[Floats, Floats]:
    """Estimate by class how much more a kernel draws while it waits than while it transfers, and the error of that.

    The fit gives a kernel one power. But members wait for different shares of theirs, so this is the slope over them.
    An MPI call's power is measured as it goes, and needs no such correction.
    """
    contrast_w, sd_w = np.zeros(len(tallies)), np.zeros(len(tallies))
    known = tallies[(tallies.library != "MPI") & (tallies.matched_s > 0) & (tallies.mean_w > 0)]
    for _, rows in known.groupby(CLASS):
        usual_w = rows.mean_w.median()
        precision = 1 / (usual_w**2 * _GPU_SD**2 + rows.mean_w**2 * (rows.sd**2 + rows.shared_sd**2))
        apart = rows.waiting - np.average(rows.waiting, weights=precision)
        variance = 1 / ((precision * apart**2).sum() + (_CONTRAST_SD * usual_w) ** -2)
        contrast_w[rows.index], sd_w[rows.index] = variance * (precision * apart * rows.mean_w).sum(), variance**0.5
    return contrast_w, sd_w


def sum_tallies(tallies: pd.DataFrame, keys: list[str], peak_w: float) -> pd.DataFrame:
    """Sum split tallies, and bound their waiting and their energy. Time with no readings may have drawn `peak_w`."""
    errors = {
        "whole_variance_j2": (tallies.energy_j * tallies.sd) ** 2,
        "whole_j": tallies.energy_j * tallies.shared_sd,
    }
    rows = tallies.assign(**errors).groupby(keys).sum(min_count=1, numeric_only=True)
    missing_j = rows.unmeasured_s * peak_w
    half_j = np.maximum(Z95 * np.sqrt(rows.variance_j2 + rows.shared_j**2), FLOOR * rows.waited_j.fillna(0))
    whole_j = np.maximum(Z95 * np.sqrt(rows.whole_variance_j2 + rows.whole_j**2), FLOOR * rows.energy_j)
    high_j = rows.energy_j + whole_j + missing_j
    # What is not known to be waiting has the error of the whole.
    unsure_j = (rows.most_j - rows.waited_j.fillna(0)) * whole_j / rows.energy_j.clip(1e-12)
    return rows.assign(
        waited_low_j=(rows.least_j - half_j).clip(0),
        waited_high_j=rows.most_j + half_j + unsure_j + missing_j,
        half_j=half_j,
        low_j=(rows.energy_j - whole_j).clip(0),
        high_j=high_j,
    )
