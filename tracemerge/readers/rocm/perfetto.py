"""The Perfetto traces of rocprofiler-systems, Omnitrace and rocprofv3."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import pandas as pd
from google.protobuf.message import DecodeError

from tracemerge import text
from tracemerge.model.capture import Capture, Clock, Process
from tracemerge.model.columns.tables import (
    NONE,
    READINGS,
    Flags,
    Floats,
    Ints,
    coded,
    codes_of,
    concat,
    group_ids,
    named,
    table,
)
from tracemerge.model.errors import Caveat, TracemergeError
from tracemerge.model.options import ReadOptions
from tracemerge.readers import columns, rocm
from tracemerge.readers.rocm.packets import BEGIN, COUNTER, END, TracePackets
from tracemerge.readers.source import Source

_CLOCKS = {1: "realtime", 3: "monotonic", 5: "monotonic_raw", 6: "boottime"}
_ROCPROFV3 = ["kernel_dispatch", "memory_copy", "hip_api", "hsa_api", "marker_api"]
# By a GPU's counter track, once its number is taken out: (signal, factor to SI units).
_SIGNALS = {
    "power": ("power", 1),
    "current power": ("power", 1),
    "socket power": ("power", 1),
    "avg. power": ("power_average", 1),
    "average power": ("power_average", 1),
    "temperature": ("temperature", 1),
    "busy": ("utilization", 0.01),
    "gfx busy": ("utilization", 0.01),
}
_OWN_TIDS = 1 << 23  # above any tid of Linux
_CATEGORIES = [
    "device_hip",
    "rocm_kernel_dispatch",
    "rocm_memory_copy",
    "rocm_hip_stream",
    "kernel_dispatch",
    "memory_copy",
]
_COPY = r"MEMORY_COPY_|Copy(Host|Device|Buffer|Image)\w*$|(HOST|DEVICE)_TO_(HOST|DEVICE)$"
_ON_TRACK = r"HIP Activity Device (\d{1,4})\b|(?:GPU Kernel Dispatch|COMPUTE \w+) \[(\d{1,4})\]"
_AGENT = r"(\d{1,4})\]?$"
_COPY_TRACK = r"(?i)copy to agent \[(\d{1,4})\]"
_ANNOTATIONS = ("op", "agent", "node_id", "src_agent", "dst_agent", "grid_size", "workgroup_size", "copy_bytes")
_CACHED = {"src_agent": "src_agent_id", "dst_agent": "dst_agent_id", "copy_bytes": "bytes"}  # the cached writer's names


@dataclass(frozen=True)
class Track:
    """One of a trace's timelines, and whose it is."""

    name: str = ""
    pid: int = 0
    tid: int = 0
    unit: str = ""


def read(source: Source, options: ReadOptions) -> list[Capture]:
    """Return one capture for each of the traces that were joined to make the file."""
    packets = TracePackets(np.asarray(np.memmap(source.path, np.uint8, "r")))
    captures = [
        capture
        for session, events in packets.events.groupby("session")
        for own in _by_process(packets, int(str(session)), events)
        if (capture := _capture(source.name, packets, int(str(session)), own))
    ]
    if not captures:
        raise TracemergeError(
            f"{source.name} is a Perfetto trace with no kernels, ranges or power of an AMD profiler"
            f"{', and is cut off' if packets.unread_bytes else ''}. Profile again, and let the program end normally."
        )
    captures[0] = replace(captures[0], warnings=(*_warn_of_damage(source.name, packets), *captures[0].warnings))
    return captures


def _by_process(packets: TracePackets, session: int, events: pd.DataFrame) -> list[pd.DataFrame]:
    """Separate the events of traces that were joined with nothing between them, as the cached writer's are."""
    if packets.snapshots:
        return [events]
    described, _ = _tracks(_parse("TrackDescriptor", packets.tracks, session))
    pids = events.track.map({uuid: track.pid for uuid, track in described.items()}).fillna(0)
    return [own for _, own in events.groupby(pids)]


def _parse(kind: str, messages: list[tuple[int, bytes]], session: int) -> list[Any]:
    from perfetto.protos.perfetto.trace import perfetto_trace_pb2 as protos

    parsed = []
    for number, data in messages:
        if number == session:
            with suppress(DecodeError):  # what depends on it is reported
                parsed.append(getattr(protos, kind).FromString(data))
    return parsed


def _capture(name: str, packets: TracePackets, session: int, events: pd.DataFrame) -> Capture | None:
    described, programs = _tracks(_parse("TrackDescriptor", packets.tracks, session))
    slices = _with_track_facts(_pair_events(events), described)
    work, taken, caveats = _device_work(name, slices, packets)
    unclosed = ~taken & (slices.end_ns == NONE)
    if unclosed.any():
        slices.loc[unclosed, "end_ns"] = events.time_ns.max()
        message = (
            f"{name}: {text.count(int(unclosed.sum()), 'slice')} never closed, such as "
            f"'{slices.name[unclosed].iloc[0]}'; each is taken to end with the trace. Pair every push with a pop."
        )
        caveats.append(Caveat("unclosed_ranges", message))
    on_host = rocm.ranges_and_calls([slices[~taken]], programs.values())
    ranges, calls = on_host["ranges"], on_host["calls"]
    if shared := _warn_of_shared_track(name, slices, ranges, calls):
        ranges["role"] = ranges.role.astype(str).replace("region", "other").astype("category")
    series, drawn = _counters(events[events.type == COUNTER], described)
    snapshots = [
        {_CLOCKS[clock.clock_id]: clock.timestamp for clock in snapshot.clocks if clock.clock_id in _CLOCKS}
        for snapshot in _parse("ClockSnapshot", packets.snapshots, session)
    ]
    threads = {(track.pid, track.tid): track.name for track in described.values() if track.name}
    present = {
        key for rows in (ranges, calls) for key in rows[["pid", "tid"]].drop_duplicates().itertuples(False, None)
    }
    pids = programs.keys() if packets.snapshots else set(slices.pid.unique().tolist())
    from_v3 = bool(slices.category.isin(_ROCPROFV3).any())
    pairs = tuple(pair for pair in snapshots if {"realtime", "boottime"} <= pair.keys())
    known = Capture(
        name,
        "rocprofv3-pftrace" if from_v3 else "rocprof-sys",
        clock=Clock("boottime", pairs, maybe_converted=from_v3),
        processes={pid: Process(program or None) for pid, program in programs.items() if pid in pids},
        threads={key: thread for key, thread in threads.items() if key in present},
        ranges=ranges,
        calls=calls,
        readings=drawn,
        warnings=(
            *caveats,
            *shared,
            *_warn_of_overflow(name, packets, session),
        ),
    )
    capture = rocm.build_capture(known, [work], series=series)
    return capture if len(work) or len(calls) or capture.sensors or (ranges.role != "other").any() else None


def _with_track_facts(slices: pd.DataFrame, described: dict[int, Track]) -> pd.DataFrame:
    at, uuids = pd.factorize(slices.track.to_numpy())
    found = [described.get(uuid, Track()) for uuid in uuids.tolist()]
    return slices.assign(
        pid=np.array([track.pid for track in found], np.int64)[at],
        tid=np.array([track.tid for track in found], np.int64)[at],
        track_name=coded(at, [track.name for track in found]),
        correlation=np.where(slices.flow == 0, NONE, pd.factorize(slices.flow.to_numpy())[0]),
    )


def _counters(events: pd.DataFrame, described: dict[int, Track]) -> tuple[rocm.GpuSeries, pd.DataFrame]:
    """Split the counters into GPUs' series and the others, which are only drawn."""
    series: dict[tuple[int, str], tuple[Ints, Floats]] = {}
    drawn = [table(READINGS)]
    for uuid, rows in events.sort_values("time_ns", kind="stable").groupby("track"):
        track = described.get(int(str(uuid)), Track("counter"))
        times, values = rows.time_ns.to_numpy(), rows.value.to_numpy()
        parts = re.fullmatch(r"GPU(.*?)\[(\d{1,4})\](.*?)(?:\(S\))?", track.name)
        signal, factor = _SIGNALS.get((parts[1] + parts[3]).strip().lower() if parts else "", ("", 1))
        if parts and signal and (int(parts[2]), signal) not in series:
            series[int(parts[2]), signal] = times, values * factor
        else:
            signal = f"{track.name} [{track.unit}]" if track.unit else track.name
            drawn.append(table(READINGS, time_ns=times, sensor=f"process {track.pid}", signal=signal, value=values))
    return series, concat(drawn)


def _warn_of_shared_track(name: str, slices: pd.DataFrame, ranges: pd.DataFrame, calls: pd.DataFrame) -> list[Caveat]:
    """Warn where several threads' slices share one track, as some versions of the cached writer put them."""
    if not (ranges.role == "region").any() or len(calls[["pid", "tid"]].drop_duplicates()) != 1:
        return []
    own = calls[named(calls.name, "hip")].sort_values("start_ns")
    at_once = (own.start_ns.to_numpy()[1:] < own.end_ns.to_numpy()[:-1]).any()  # one thread makes one call at a time
    copiers = {re.sub(".* ", "", track) for track in slices.track_name.unique() if re.search(r"\] Thread \d+$", track)}
    if not at_once and len(copiers) < 2:
        return []
    message = (
        f"{name} has the calls and ranges of several threads on one track, so its ranges are drawn but get no "
        "energy. Kernels' energies are sound. Profile with ROCPROFSYS_USE_ROCPD=ON, or with a later version."
    )
    return [Caveat("threads_collapsed", message)]


def _warn_of_overflow(name: str, packets: TracePackets, session: int) -> list[Caveat]:
    buffers = [buffer for stats in _parse("TraceStats", packets.statistics, session) for buffer in stats.buffer_stats]
    if not any(buffer.chunks_discarded or buffer.chunks_overwritten for buffer in buffers):
        return []
    message = (
        f"{name}: the profiler's buffer filled up, so events are missing. Raise ROCPROFSYS_PERFETTO_BUFFER_SIZE_KB, "
        "or rocprofv3's --perfetto-buffer-size."
    )
    return [Caveat("lost_events", message)]


def _warn_of_damage(name: str, packets: TracePackets) -> list[Caveat]:
    found = []
    if packets.unread_bytes:
        message = (
            f"{name} is cut off or damaged, and its last {packets.unread_bytes:,} bytes cannot be read. Events are not "
            "in order of time, so any part of the run may be missing. Copy it again."
        )
        found.append(Caveat("truncated_file", message, "trace"))
    if dropped := packets.damaged + packets.other_clock:
        message = f"{name}: dropped {text.count(dropped, 'packet')}, damaged or on an unknown clock. Copy it again."
        found.append(Caveat("damaged_events", message))
    return found


def _device_work(source: str, slices: pd.DataFrame, packets: TracePackets) -> tuple[pd.DataFrame, Flags, list[Caveat]]:
    """Find the slices that are GPU work. Return them as AMD_WORK, and flags for which slices they were."""
    chosen = (slices.category.isin(_CATEGORIES) & (slices.end_ns != NONE)).to_numpy()
    rows = slices[chosen]
    noted = packets.annotations(rows, *_ANNOTATIONS, *_CACHED.values())
    noted |= {usual: noted[cached] for usual, cached in _CACHED.items() if (noted[usual] == "").all()}
    name = coded(
        codes_of(rows.name), [rocm.copy_name(n) if re.match(_COPY, n) else n for n in rows.name.cat.categories]
    )
    copy = named(rows.name, _COPY) | (noted["op"] == "COPY")
    memset = named(rows.name, "FillBuffer$")
    device = columns.numbers_in(rows.track_name.array, _ON_TRACK)
    device = np.where(device == NONE, columns.numbers_in(noted["agent"], _AGENT), device)
    target = columns.numbers_in(noted["dst_agent"], _AGENT)
    target = np.where(target == NONE, columns.numbers_in(rows.track_name.array, _COPY_TRACK), target)
    agent = np.where(name == "memcpy DtoH", columns.numbers_in(noted["src_agent"], _AGENT), target)
    # rocprofv3 numbers kernels by agent too. rocprofiler-systems numbers them among GPUs, and may note the agent.
    by_agent = rows.category.isin(["kernel_dispatch", "memory_copy"]).to_numpy()
    nodes = np.where(by_agent, device, columns.numbers_in(noted["node_id"], _AGENT))
    placed = _place_copies(device, copy, agent=agent, nodes=nodes, by_agent=by_agent)
    real = ~noted["op"].isin(["BARRIER"]) & ~named(rows.name, "(Marker|Barrier)$") & (name != "memcpy HtoH")
    lost = real & copy & (placed == NONE) & bool((placed[real & ~copy] != NONE).all() and (real & ~copy).any())
    bytes_copied = np.maximum(columns.numbers_in(noted["copy_bytes"], r"(\d{1,18})$"), 0)
    shape = group_ids(noted["grid_size"].codes, noted["workgroup_size"].codes)[0]
    found = table(
        rocm.AMD_WORK,
        start_ns=rows.start_ns,
        end_ns=rows.end_ns,
        name=name,
        kind=coded(np.where(memset, 2, copy), ["kernel", "copy", "memset"]),
        device=placed,
        pid=rows.pid,
        stream=rows.groupby("pid").track.transform(lambda tracks: pd.factorize(tracks)[0]) if len(rows) else 0,
        shape=np.where(copy, columns.transfer_shape(bytes_copied), shape),
        bytes=bytes_copied,
        correlation=rows.correlation,
    )[real & ~lost].reset_index(drop=True)
    found["name"] = found.name.cat.remove_unused_categories()
    taken = chosen.copy()
    taken[chosen] = real & ~lost
    caveats = []
    if lost.any():
        message = (
            f"{source} does not say which GPU made {text.count(int(lost.sum()), 'transfer')}, so they are drawn but "
            "get no energy. For rocprofiler-systems, profile with ROCPROFSYS_USE_ROCPD=ON."
        )
        caveats.append(Caveat("unplaced_copies", message))
    if ((found.device == NONE) & (found.kind == "kernel")).any():
        if len(np.unique(agent[real & copy & (agent != NONE)])) > 1:
            raise TracemergeError(
                f"{source} has copies to several GPUs, and does not say on which of them its kernels ran. Profile with "
                "ROCPROFSYS_ROCM_GROUP_BY_QUEUE=ON."
            )
        message = (
            f"{source} has kernels on streams that name no GPU, and all are taken to be on one. If the process used "
            "several, profile with ROCPROFSYS_ROCM_GROUP_BY_QUEUE=ON."
        )
        caveats.append(Caveat("unplaced_kernels", message))
    return found, taken, caveats


def _place_copies(device: Ints, copy: Flags, *, agent: Ints, nodes: Ints, by_agent: Flags) -> Ints:
    """Return `device`, with each copy given the number that the kernels of its GPU have, if that can be told.

    A copy names an `agent`. A kernel may name its own in `nodes`, and those `by_agent` are numbered by agent anyway.
    """
    kernels = ~copy & (device != NONE)
    of_agent = pd.Series(device[kernels]).groupby(nodes[kernels]).first().drop(NONE, errors="ignore")
    numbers, agents = np.unique(device[kernels]), np.unique(agent[copy & (agent != NONE)])
    # Agents count the CPUs and then the GPUs, so the numbers of the same GPUs differ by a constant.
    if not len(of_agent) and len(numbers) == len(agents) and len(set(agents - numbers)) == 1 and agents[0] > numbers[0]:
        of_agent = pd.Series(numbers, agents)
    placed = np.where(copy & (device == NONE), pd.Series(agent).map(of_agent).fillna(NONE).to_numpy(np.int64), device)
    placed = np.where(copy & (placed == NONE) & by_agent, agent, placed)
    numbers = np.unique(placed[placed != NONE])
    if len(numbers) == 1 and len(agents) <= 1:
        placed = np.where(copy, numbers[0], placed)
    return placed


def _tracks(descriptors: list[Any]) -> tuple[dict[int, Track], dict[int, str]]:
    """Return tracks by uuid, and programs by pid. A track that is not a thread gets a tid of its own."""
    merged: dict[int, Any] = {}
    for descriptor in descriptors:  # one track can be described several times, in parts
        uuid = _as_int64(descriptor.uuid)
        merged.setdefault(uuid, type(descriptor)()).MergeFrom(descriptor)
    programs = {
        found.process.pid: PurePosixPath(_text(found.process.process_name)).name
        for found in merged.values()
        if found.HasField("process")
    }
    described = {}
    for number, (uuid, found) in enumerate(merged.items()):
        owner = found
        for _ in range(8):  # a damaged file can hold a cycle
            if not (owner.thread.pid or owner.process.pid):
                owner = merged.get(_as_int64(owner.parent_uuid), owner)
        name = _text(found.name or found.static_name or found.thread.thread_name)
        in_name = re.fullmatch(r"THREAD \d+ \((\d{1,9})\)", name)
        tid = found.thread.tid or found.process.pid or (int(in_name[1]) if in_name else _OWN_TIDS + number)
        pid = owner.thread.pid or owner.process.pid or next(iter(programs), 0)
        described[uuid] = Track(name, pid, tid, _text(found.counter.unit_name))
    return described, programs


def _as_int64(uuid: int) -> int:
    return uuid - (uuid >> 63 << 64)


def _text(value: str | bytes) -> str:
    """Decode a string that is not UTF-8, for which the protobuf library gives bytes."""
    return value if isinstance(value, str) else value.decode(errors="replace")


def _pair_events(events: pd.DataFrame) -> pd.DataFrame:
    """Pair begin and end events into slices. A slice that never ends has an `end_ns` of NONE.

    One thread writes a slice's two ends in order, even where slices cross. Only the rest are paired by time.
    """
    events = events[events.type.isin([BEGIN, END])]
    opens, times, track = (events.type == BEGIN).to_numpy(), events.time_ns.to_numpy(), events.track.to_numpy()
    end = np.full(len(events), NONE)
    begins, ends = _match_brackets(group_ids(events.state.to_numpy(), track)[0], opens)
    end[begins] = times[ends]
    left = np.delete(np.arange(len(events)), np.concatenate([begins, ends]))
    left = left[np.argsort(times[left], kind="stable")]
    begins, ends = _match_brackets(track[left], opens[left])
    end[left[begins]] = times[left[ends]]
    return events.assign(start_ns=times, end_ns=end)[opens].reset_index(drop=True)


def _match_brackets(lane: Ints, opens: Flags) -> tuple[Ints, Ints]:
    """Match brackets on each lane: an end closes the begin just before it among those of its depth."""
    order = np.argsort(lane, kind="stable")
    depth = np.cumsum(np.where(opens[order], 1, -1)) + ~opens[order]
    by_depth = np.lexsort((depth, lane[order]))
    order, depth = order[by_depth], depth[by_depth]
    first, second = order[:-1], order[1:]
    closes = opens[first] & ~opens[second] & (lane[first] == lane[second]) & (depth[:-1] == depth[1:])
    return first[closes], second[closes]
