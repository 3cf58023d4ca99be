"""Summarise one GPU's records of work: whether warm-up is over, the sites in a window, and the launches of a burst."""

from typing import Any

import numpy as np
import pandas as pd

from tracemerge.model.columns.intervals import union
from tracemerge.model.replay import EXTENTS, RESOURCES, SITE, SITES
from tracemerge.readers.demangle import demangle_names
from tracemerge.replay.inject.protocol import WORK, Records

_STEADY_NS = 700_000_000  # so much recent work is judged
_LEAST_BUSY, _MOST_NEW = 0.02, 0.02  # of that time, and of the work in it
_TINY_S = 3e-6  # work this short only clears a few words, and draws little
_DIRECTIONS = {1: "HtoD", 2: "DtoH", 3: "HtoA", 4: "AtoH", 5: "AtoA", 6: "AtoD", 7: "DtoA", 8: "DtoD", 9: "HtoH"}


class Catalogue:
    """What the keys in the records stand for, from the library's `kernel` and `transfer` events."""

    def __init__(self) -> None:
        self._rows: dict[int, dict[str, Any]] = {}

    def add_kernel(self, key: str, numbers: str, symbol: str) -> None:
        launch = dict(zip(EXTENTS + RESOURCES, map(int, numbers.split()), strict=True))
        self._rows[int(key)] = {"kind": "kernel", "name": symbol, "symbol": symbol, **launch}

    def add_transfer(self, key: str, direction: str, size_bytes: str) -> None:
        """Name it as the readers of traces do."""
        if direction == "0":
            kind, name = "memset", "memset"
        else:
            kind, name = "copy", f"memcpy {_DIRECTIONS.get(int(direction), '')}".strip()
        self._rows[int(key)] = {"kind": kind, "name": name, "bytes": int(size_bytes)}

    def symbol(self, key: int) -> str | None:
        """Give the mangled name of one of the program's kernels. None for a transfer, or the library's own kernels."""
        symbol: str | None = self._rows[key].get("symbol")
        return None if symbol is None or symbol.startswith("tracemerge_") else symbol

    def describe(self, keys: pd.Series) -> dict[str, Any]:
        """Give the columns of SITES that hang on the key alone."""
        rows = [self._rows[key] for key in keys.tolist()]
        wanted = ["kind", "name", "symbol", "bytes", *EXTENTS, *RESOURCES]
        columns: dict[str, Any] = {name: [row.get(name, SITES[name][1]) for row in rows] for name in wanted}
        columns["name"], _ = demangle_names(pd.Series(columns["name"], dtype="category"), "The program")
        return columns


class WarmUp:
    """Warm-up is over once the GPU is in use, and nearly all of its recent work is of kernels that ran before."""

    def __init__(self) -> None:
        self._recent = np.zeros(0, WORK)
        self._earlier_keys = np.zeros(0, np.int64)

    def is_over(self, records: Records) -> bool:
        """Take the next records, and judge again."""
        kernels = np.concatenate([self._recent, records[records["is_kernel"] > 0]])
        old = kernels["end_ns"] < kernels["end_ns"].max(initial=0) - _STEADY_NS
        self._recent = kernels[~old]
        self._earlier_keys = np.union1d(self._earlier_keys, kernels["key"][old])
        time_ns = self._recent["end_ns"] - self._recent["start_ns"]
        new_ns = time_ns[~np.isin(self._recent["key"], self._earlier_keys)].sum()
        return bool(time_ns.sum() > _LEAST_BUSY * _STEADY_NS and new_ns < _MOST_NEW * time_ns.sum())


def summarise_window(records: Records) -> tuple[dict[str, Any], pd.DataFrame]:
    """Compute a row of WINDOWS, and the keys, launches and durations of the SITES in it."""
    work = pd.DataFrame(records).sort_values("start_ns", kind="stable", ignore_index=True)
    is_kernel = work.is_kernel.to_numpy(bool)
    # Under programmatic dependent launch a kernel starts early, and then waits for the one before it on its stream.
    earlier_end_ns = work.groupby("stream").end_ns.shift(fill_value=0)
    start_ns = work.start_ns.mask((earlier_end_ns > work.start_ns) & (earlier_end_ns < work.end_ns), earlier_end_ns)
    work["seconds"] = (work.end_ns - start_ns) / 1e9
    # The first two kernels take the window's last as their predecessors, which is as good as any.
    for back, column in enumerate(SITE[1:], 1):
        keys = np.zeros(len(work), np.int64)
        keys[is_kernel] = np.roll(work.key.to_numpy()[is_kernel], back)
        work[column] = keys
    seconds = work.groupby(SITE).seconds
    sites = seconds.agg(launches="size", time_s="sum")
    sites = sites.assign(shortest_s=seconds.quantile(0.05), longest_s=seconds.quantile(0.95))

    starts, ends = union(work.start_ns.to_numpy(), work.end_ns.to_numpy())
    window = {
        "start_ns": starts[0],
        "end_ns": ends[-1],
        "busy_s": (ends - starts).sum() / 1e9,
        "transfer_s": work.seconds[~is_kernel].sum(),
    }
    return window, sites.reset_index()


def join_sites(sites: pd.DataFrame) -> pd.DataFrame:
    """Join the rows that are of one site, from several windows."""
    spread = ["shortest_s", "longest_s"]
    weighted = sites.assign(**{name: sites[name] * sites.launches for name in spread})
    how = {name: "first" for name in SITES if name not in SITE} | {"symbol": "last"}  # which format 1 lacks
    how |= dict.fromkeys(["launches", "time_s", *spread], "sum")
    joined = weighted.groupby(SITE, as_index=False, sort=False).agg(how)
    return joined.assign(**{name: joined[name] / joined.launches for name in spread})


def burst_times(records: Records, key: int) -> dict[str, Any]:
    """Compute the times of a row of BURSTS.

    Where no record has the key, all count as repeats: the burst is of evictions, or the driver made a copy by a kernel.
    """
    seconds = (records["end_ns"] - records["start_ns"]) / 1e9
    repeated = records["key"] == key
    if not repeated.any():
        repeated = ~repeated
    tiny = seconds < _TINY_S
    return {
        "start_ns": records["start_ns"].min(),
        "end_ns": records["end_ns"].max(),
        "repeats": repeated.sum(),
        "kernel_s": seconds[repeated].sum(),
        "reset_s": seconds[~repeated & tiny].sum(),
        "other_s": seconds[~repeated & ~tiny].sum(),
    }


def slowing(records: Records, key: int, first_s: float) -> float:
    """Compute how much further apart a burst's repeats began in its second half than in its first `first_s`.

    A lower clock shows in this, and so do gaps and a kernel whose work changes. NaN if there are too few to tell.
    """
    starts = np.sort(records["start_ns"][records["key"] == key])
    if not len(starts):
        return np.nan
    first, last = starts[starts < starts[0] + round(first_s * 1e9)], starts[len(starts) // 2 :]
    if min(len(first), len(last)) < 2 or first[-1] == first[0]:
        return np.nan
    return float(np.diff(last).mean() / np.diff(first).mean() - 1)
