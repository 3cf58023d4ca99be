"""The slices of one host: ranges and API calls on threads, regions and work on GPUs."""

from collections import Counter
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from tracemerge.export.perfetto.layout import TrackLayout, tracks
from tracemerge.export.perfetto.packets import Slices
from tracemerge.export.perfetto.selection import Selection
from tracemerge.model.columns.tables import NONE, Ints, coded, codes_of, group_ids, take
from tracemerge.model.result import Detail
from tracemerge.model.timeline import Timeline

_ENERGY = ("energy_j", "low_j", "high_j")
_ESTIMATES = (
    "measured during this call",
    "its class's estimate: this call is shorter than the sensor's response",
    "the sum of its calls' estimates, and of their bounds",
)
_PROJECTED = "From the first work that each region launched on this GPU to the end of the last."


class HostSlices:
    def __init__(self, timeline: Timeline, detail: Detail, chosen: Selection, layout: TrackLayout) -> None:
        self._timeline, self._detail, self._chosen, self._layout = timeline, detail, chosen, layout
        self._paths = pd.Index([" > ".join(path) for path in timeline.path_names()], dtype=str)
        self._flows = np.flatnonzero(chosen.launch != NONE)  # a flow has the number of the slice that it ends at

    def ranges(self) -> Slices:
        rows = self._chosen.ranges
        ranges = self._timeline.ranges.iloc[rows]
        return Slices(
            tracks(self._layout.thread, ranges.pid.to_numpy(), ranges.tid.to_numpy()),
            ranges.start_ns.to_numpy(),
            ranges.end_ns.to_numpy(),
            pd.Categorical(ranges.name),
            pd.Categorical(ranges.role),
            self._figures(rows) | {"domain": pd.Categorical(ranges.domain.where(ranges.domain != ""))},
        )

    def calls(self) -> Slices:
        calls = self._timeline.calls.iloc[self._chosen.calls]
        source = np.searchsorted(self._chosen.calls, self._chosen.launch[self._flows])
        order = np.argsort(source, kind="stable")
        return Slices(
            tracks(self._layout.calls, calls.pid.to_numpy(), calls.tid.to_numpy()),
            calls.start_ns.to_numpy(),
            calls.end_ns.to_numpy(),
            pd.Categorical(calls.name),
            coded(np.zeros(len(calls), np.int8), ["api"]),
            flows=(source[order], self._flows[order]),
        )

    def gpu_regions(self) -> Slices:
        regions = self._chosen.projected
        rows, device, pid, gpus = (regions[key].to_numpy() for key in ("range", "device", "pid", "gpus"))
        users = _processes_per_device(device, pid)

        def track(device: int, pid: int) -> int:
            name = "Regions" if users[device] == 1 else f"Regions of {self._layout.owner(pid)}"
            return self._layout.track(name, self._layout.gpu(device), _PROJECTED)

        return Slices(
            tracks(track, device, pid),
            regions.start_ns.to_numpy(),
            regions.end_ns.to_numpy(),
            pd.Categorical(self._timeline.ranges.name.iloc[rows]),
            coded(np.zeros(len(rows), np.int8), ["gpu_region"]),
            self._figures(rows) | {"summed_over_gpus": np.where(gpus > 1, gpus, 0)},
        )

    def work(self) -> Slices:
        rows, runs = self._chosen.work, self._chosen.runs
        everything, figures = self._timeline.work, self._detail.work
        work, calls = everything.iloc[rows[runs]], np.diff(runs, append=len(rows))
        device, pid, stream = (work[key].to_numpy() for key in ("device", "pid", "stream"))
        users, joined = _processes_per_device(device, pid), calls > 1
        in_order = len(rows) == len(everything) and np.all(rows[1:] > rows[:-1])

        def track(device: int, pid: int, stream: int) -> int:
            name = f"Stream {stream}" if users[device] == 1 else f"Stream {stream} of {self._layout.owner(pid)}"
            return self._layout.track(name, self._layout.gpu(device))

        def over_runs(join: np.ufunc, column: pd.Series) -> NDArray[Any]:
            values = column.to_numpy() if in_order else take(column.to_numpy(), rows)
            return join.reduceat(values, runs) if len(runs) < len(rows) else values

        def single(codes: Ints, names: pd.Index, otherwise: str | None = None) -> pd.Categorical:
            if otherwise is None:
                return coded(np.where(joined, NONE, codes), names)
            return coded(np.where(joined, np.int64(len(names)), codes), [*names, otherwise])

        energy = {key: over_runs(np.add, figures[key]) for key in _ENERGY}
        estimate = np.where(joined, 2, figures.by_class.to_numpy()[rows[runs]])
        arguments: dict[str, Any] = energy | {
            "estimate": coded(np.where(np.isnan(energy["energy_j"]), NONE, estimate), _ESTIMATES),
            "sharing": over_runs(np.logical_or, figures.sharing),
            "full_name": single(codes_of(work.name), work.name.cat.categories),
            "region": single(work.path.to_numpy(), self._paths),
            "operator": single(codes_of(work.label), work.label.cat.categories),
        }
        if joined.any():
            busy_s = (
                over_runs(np.add, everything.end_ns) - over_runs(np.add, everything.start_ns)
            ) / 1e9  # overflows cancel
            arguments |= {"calls": calls * joined, "time_s": np.where(joined, busy_s, np.nan)}
        return Slices(
            tracks(track, device, pid, stream),
            work.start_ns.to_numpy(),
            over_runs(np.maximum, everything.end_ns),
            single(codes_of(work.short_name), work.short_name.cat.categories, "short calls, joined"),
            single(codes_of(work.kind), work.kind.cat.categories, "joined"),
            arguments,
            flows=(self._flows, self._flows),
            flows_end=True,
        )

    def _figures(self, rows: Ints) -> dict[str, Any]:
        figures = {key: self._detail.ranges[key].to_numpy(float)[rows] for key in (*_ENERGY, "idle_j")}
        return figures | {"region": coded(self._timeline.ranges.path.to_numpy()[rows], self._paths)}


def _processes_per_device(device: Ints, pid: Ints) -> Counter[int]:
    return Counter(device[group_ids(device, pid)[1]].tolist())
