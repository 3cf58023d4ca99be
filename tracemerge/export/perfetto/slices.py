"""The slices of one host: ranges and API calls on threads, regions and work on GPUs, and a server's requests."""

from collections import Counter
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from tracemerge.export.perfetto.packets import Slices, side_by_side
from tracemerge.export.perfetto.selection import Selection
from tracemerge.export.perfetto.tracks import TrackLayout, track_ids
from tracemerge.model.columns.tables import NONE, Ints, coded, codes_of, group_ids, take, take_rows
from tracemerge.model.result import Detail
from tracemerge.model.timeline import Timeline

_ENERGY = ("energy_j", "low_j", "high_j")
_OF_RANGES = ["start_ns", "end_ns", "pid", "tid", "name", "role", "domain"]
_OF_WORK = ["start_ns", "device", "pid", "stream", "name", "short_name", "kind", "path", "label"]
_ESTIMATES = (
    "measured during this call",
    "its class's estimate: this call is shorter than the sensor's response",
    "the sum of its calls' estimates, and of their bounds",
)
_REQUEST_PARTS = ("request", "to first token", "decode")
SLICES_PER_REQUEST = len(_REQUEST_PARTS)
_REQUESTS = "Each request from its sending to its last token, with this host's part of its energy."
_PROJECTED = "From the first work that each region launched on this GPU to the end of the last."


class HostSlices:
    def __init__(self, timeline: Timeline, detail: Detail, chosen: Selection, layout: TrackLayout) -> None:
        self._timeline, self._detail, self._chosen, self._layout = timeline, detail, chosen, layout
        self._paths = pd.Index([" > ".join(path) for path in timeline.path_names()], dtype=str)
        self._flows = np.flatnonzero(chosen.launch != NONE)  # a flow has the number of the slice that it ends at

    def ranges(self) -> Slices:
        rows = self._chosen.ranges
        ranges = take_rows(self._timeline.ranges[_OF_RANGES], rows)
        return Slices(
            track_ids(self._layout.thread, ranges.pid.to_numpy(), ranges.tid.to_numpy()),
            ranges.start_ns.to_numpy(),
            ranges.end_ns.to_numpy(),
            pd.Categorical(ranges.name),
            pd.Categorical(ranges.role),
            self._figures(rows) | {"domain": pd.Categorical(ranges.domain.where(ranges.domain != ""))},
        )

    def calls(self) -> Slices:
        calls = take_rows(self._timeline.calls, self._chosen.calls)
        position = np.zeros(len(self._timeline.calls), np.int32)  # among the chosen
        position[self._chosen.calls] = np.arange(len(calls), dtype=np.int32)
        source = position[self._chosen.launch[self._flows]]
        order = np.argsort(source, kind="stable")
        return Slices(
            track_ids(self._layout.calls, calls.pid.to_numpy(), calls.tid.to_numpy()),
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
            track_ids(track, device, pid),
            regions.start_ns.to_numpy(),
            regions.end_ns.to_numpy(),
            pd.Categorical(self._timeline.ranges.name.iloc[rows]),
            coded(np.zeros(len(rows), np.int8), ["gpu_region"]),
            self._figures(rows) | {"summed_over_gpus": np.where(gpus > 1, gpus, 0)},
        )

    def work(self) -> Slices:
        rows, runs = self._chosen.work, self._chosen.runs
        everything, figures = self._timeline.work, self._detail.work
        firsts, calls = rows[runs], np.diff(runs, append=len(rows)).astype(np.int32)
        work = take_rows(everything[_OF_WORK], firsts)
        device, pid, stream = (work[key].to_numpy() for key in ("device", "pid", "stream"))
        users, joined = _processes_per_device(device, pid), calls > 1
        in_order = len(rows) == len(everything) and np.all(rows[1:] > rows[:-1])

        def track(device: int, pid: int, stream: int) -> int:
            name = f"Stream {stream}" if users[device] == 1 else f"Stream {stream} of {self._layout.owner(pid)}"
            return self._layout.track(name, self._layout.gpu(device))

        def over_runs(join: np.ufunc, column: pd.Series) -> NDArray[Any]:
            values = column.to_numpy() if in_order else take(column.to_numpy(), rows)
            return join.reduceat(values, runs) if len(runs) < len(rows) else values

        def unless_joined(codes: Ints, names: pd.Index, otherwise: str | None = None) -> pd.Categorical:
            if otherwise is None:
                return coded(np.where(joined, NONE, codes), names)
            return coded(np.where(joined, np.int32(len(names)), codes), [*names, otherwise])

        energy = {key: over_runs(np.add, figures[key]) for key in _ENERGY}
        estimate = np.where(joined, 2, figures.by_class.to_numpy()[firsts].view(np.int8))
        arguments: dict[str, Any] = energy | {
            "estimate": coded(np.where(np.isnan(energy["energy_j"]), NONE, estimate), _ESTIMATES),
            "sharing": over_runs(np.logical_or, figures.sharing),
            "full_name": unless_joined(codes_of(work.name), work.name.cat.categories),
            "region": unless_joined(work.path.to_numpy(), self._paths),
            "operator": unless_joined(codes_of(work.label), work.label.cat.categories),
        }
        if joined.any():
            # Both sums may overflow, which cancels in their difference.
            busy_s = (over_runs(np.add, everything.end_ns) - over_runs(np.add, everything.start_ns)) / 1e9
            arguments |= {"calls": np.where(joined, calls, 0), "time_s": np.where(joined, busy_s, np.nan)}
        return Slices(
            track_ids(track, device, pid, stream),
            work.start_ns.to_numpy(),
            over_runs(np.maximum, everything.end_ns),
            unless_joined(codes_of(work.short_name), work.short_name.cat.categories, "short calls, joined"),
            unless_joined(codes_of(work.kind), work.kind.cat.categories, "joined"),
            arguments,
            flows=(self._flows, self._flows),
            flows_end=True,
        )

    def _figures(self, rows: Ints) -> dict[str, Any]:
        figures = {key: self._detail.ranges[key].to_numpy(float)[rows] for key in (*_ENERGY, "idle_j")}
        return figures | {"region": coded(self._timeline.ranges.path.to_numpy()[rows], self._paths)}


def _processes_per_device(device: Ints, pid: Ints) -> Counter[int]:
    return Counter(device[group_ids(device, pid)[1]].tolist())


def requests_in(timeline: Timeline, window: tuple[int, int] | None) -> Ints:
    """Return the rows of the requests in the window, by their starts."""
    log = timeline.requests
    since, until = window or timeline.span
    rows = np.flatnonzero(log.timed & (log.start_ns <= until) & (log.end_ns >= since))
    return rows[np.argsort(log.start_ns.to_numpy()[rows], kind="stable")]


def request_slices(timeline: Timeline, figures: pd.DataFrame, rows: Ints, layout: TrackLayout) -> Slices:
    """Lay the requests side by side, each above its two phases. `figures` is `Detail.requests`."""
    log, figures = timeline.requests.iloc[rows], figures.iloc[rows]
    start, end = log.start_ns.to_numpy(), log.end_ns.to_numpy()
    lane = side_by_side(start, np.maximum(end, start + 1))
    track = track_ids(lambda lane: layout.track(f"Slot {lane}", layout.group("Requests", description=_REQUESTS)), lane)
    split = np.flatnonzero(log.first_token_s.notna())
    first = np.minimum(start[split] + (log.first_token_s.to_numpy()[split] * 1e9).astype(np.int64), end[split])
    kind, absent = np.repeat([0, 1, 2], [len(rows), len(split), len(split)]), np.zeros(2 * len(split), np.int64)
    phases = (figures[name].to_numpy()[split] for name in ("prefill_j", "decode_j"))
    arguments: dict[str, Any] = {
        "energy_j": np.concatenate([figures.energy_j, *phases]),
        **{name: np.append(figures[name], absent + np.nan) for name in ("low_j", "high_j")},
        **{name: np.append(log[name].fillna(0).astype(np.int64), absent) for name in ("input_tokens", "output_tokens")},
        "row": np.append(rows.astype(float), absent + np.nan),
        "id": coded(np.append(np.where(log.name == "", -1, np.arange(len(rows))), absent - 1), log.name.tolist()),
    }
    return Slices(
        np.concatenate([track, track[split], track[split]]),
        np.concatenate([start, start[split], first]),
        np.concatenate([end, first, end[split]]),
        coded(kind, _REQUEST_PARTS),
        coded(np.zeros_like(kind), ["request"]),
        arguments,
    )
