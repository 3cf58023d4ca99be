"""Summarise one GPU's records of work: whether warm-up is over, the sites in a window, and the launches of a burst."""

from typing import Any

import numpy as np
import pandas as pd

from tracemerge.model.columns.intervals import union
from tracemerge.model.replay import EXTENTS, SITE
from tracemerge.replay.inject.protocol import WORK, Records

_STEADY_NS, _LEAST_BUSY, _MOST_NEW = 700_000_000, 0.02, 0.02


class WarmUp:
    """Warm-up is over once the GPU is in use, and nearly all of its recent work is of kernels that ran before."""

    def __init__(self) -> None:
        self._recent = np.zeros(0, WORK)
        self._earlier = np.zeros(0, np.int64)

    def is_over(self, records: Records) -> bool:
        """Take the next records."""
        recent = np.concatenate([self._recent, records[records["key"] != 0]])
        old = recent["end_ns"] < recent["end_ns"].max(initial=0) - _STEADY_NS
        self._recent, self._earlier = recent[~old], np.union1d(self._earlier, recent["key"][old])
        time_ns = self._recent["end_ns"] - self._recent["start_ns"]
        new_ns = time_ns[~np.isin(self._recent["key"], self._earlier)].sum()
        return bool(time_ns.sum() > _LEAST_BUSY * _STEADY_NS and new_ns < _MOST_NEW * time_ns.sum())


def window_of(records: Records) -> tuple[dict[str, Any], pd.DataFrame]:
    """Compute a row of WINDOWS, and the SITES in it without their names."""
    work = pd.DataFrame(records).sort_values("start_ns", kind="stable")
    work["seconds"] = (work.end_ns - work.start_ns) / 1e9
    start, end = union(work.start_ns.to_numpy(), work.end_ns.to_numpy())
    transfer_s = work.seconds[work.key == 0].sum()
    window = {"start_ns": start[0], "end_ns": end[-1], "busy_s": (end - start).sum() / 1e9, "transfer_s": transfer_s}
    kernels = work[work.key != 0]
    # The first two take the window's last as their predecessors, which is as good as any.
    before = {name: np.roll(kernels.key.to_numpy(), back) for back, name in enumerate(SITE)}
    seconds = kernels.assign(**before).groupby(SITE).seconds
    sites = seconds.agg(launches="size", time_s="sum")
    return window, sites.assign(shortest_s=seconds.quantile(0.05), longest_s=seconds.quantile(0.95)).reset_index()


def added_sites(sites: pd.DataFrame) -> pd.DataFrame:
    """Join the rows that are of one site."""
    spread = ["shortest_s", "longest_s"]
    weighted = sites.assign(**{name: sites[name] * sites.launches for name in spread})
    how = dict.fromkeys(["name", *EXTENTS], "first") | dict.fromkeys(["launches", "time_s", *spread], "sum")
    summed = weighted.groupby(SITE, as_index=False, sort=False).agg(how)
    return summed.assign(**{name: summed[name] / summed.launches for name in spread})


def burst_of(records: Records, key: int | None) -> dict[str, Any] | None:
    """Compute the times of a row of BURSTS. With no key, all kernels count as the repeated one."""
    seconds = (records["end_ns"] - records["start_ns"]) / 1e9
    repeated = records["key"] == key if key else records["key"] != 0
    if not repeated.any():
        return None
    return {
        "start_ns": records["start_ns"].min(),
        "end_ns": records["end_ns"].max(),
        "repeats": repeated.sum(),
        "kernel_s": seconds[repeated].sum(),
        "other_s": seconds[~repeated].sum(),
    }


def slowing(records: Records, key: int, first_s: float) -> float:
    """Compute how much further apart a burst's repeats began in its second half than in its first `first_s`.

    A lower clock shows in this, and so do gaps and a kernel whose work changes. NaN if there are too few to tell.
    """
    starts = np.sort(records["start_ns"][records["key"] == key])
    first, last = starts[starts < starts[0] + round(first_s * 1e9)], starts[len(starts) // 2 :]
    if min(len(first), len(last)) < 2 or first[-1] == first[0]:
        return np.nan
    return float(np.diff(last).mean() / np.diff(first).mean() - 1)
