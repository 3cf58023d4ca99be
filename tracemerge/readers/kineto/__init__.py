"""The PyTorch profiler's JSON, as Kineto writes it on CUDA and ROCm."""

import json
import re
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd

from tracemerge import text
from tracemerge.model.capture import EARLIEST_UNIX_NS, Capture, Clock, Process
from tracemerge.model.columns.tables import CALLS, LAUNCH_SHAPES, RANGES, WORK, Ints, concat, table, take
from tracemerge.model.errors import Caveat, TracemergeError
from tracemerge.model.hardware import Device
from tracemerge.model.options import ReadOptions
from tracemerge.readers.kineto.events import Events
from tracemerge.readers.kineto.stream import EventStream
from tracemerge.readers.source import Source

NAME = "PyTorch profiler trace (JSON)"
_OWN_KEYS = re.compile(
    rb'"deviceProperties"\s*:|"cat"\s*:\s*"(?i:kernel|cpu_op|operator|user_annotation|cuda_runtime)"'
)


def recognises(source: Source) -> bool:
    head = source.head.removeprefix(b"\xef\xbb\xbf").lstrip()
    versioned = b'"schemaVersion"' in head and (b'"traceEvents"' in head or b'"distributedInfo"' in head)
    return head.startswith((b"{", b"[")) and (versioned or bool(_OWN_KEYS.search(head)))


def read(source: Source, options: ReadOptions) -> list[Capture]:
    events = Events([table(WORK)], [table(LAUNCH_SHAPES)], [table(RANGES)], [table(CALLS)])
    with source.path.open("rb") as file:
        stream = EventStream(file, source.name)
        for part in stream.mapped(Events.of):
            events.add(part)
    work, ranges, calls = concat(events.work), concat(events.ranges), concat(events.calls)
    if not (len(work) or len(ranges) or len(calls)):
        raise TracemergeError(
            f"{source.name} holds no timed events{', and is cut off' * stream.cut_off}. "
            "Profile with activities=[CPU, CUDA], and export after the profiler has stopped."
        )
    base_ns = _member(stream.outside, "baseTimeNanoseconds", int) or 0
    base_ns *= 0 < base_ns < 2**62
    for rows in (work, ranges, calls):
        rows["start_ns"] += base_ns
        rows["end_ns"] += base_ns
    work["pid"] = _launchers(work, calls, ranges)
    devices, work["device"] = _devices(stream.outside, work, calls)
    pids = {int(pid) for rows in (work, ranges, calls) for pid in rows.pid.unique()}
    rank, size = map((_member(stream.outside, "distributedInfo", dict) or {}).get, ("rank", "world_size"))
    first_ns = min(int(rows.start_ns.min()) for rows in (work, ranges, calls) if len(rows))
    starts, ends = [start for start, _ in events.windows], [end for _, end in events.windows]
    capture = Capture(
        source.name,
        "kineto",
        host=_member(stream.outside, "host_name", str),
        clock=Clock("unix" if first_ns > EARLIEST_UNIX_NS else "zero"),
        window=(min(starts) + base_ns, max(ends) + base_ns) if starts else None,
        devices=devices,
        processes={pid: Process(events.processes.get(pid), rank if isinstance(rank, int) else None) for pid in pids},
        threads={key: name for key, name in events.threads.items() if key[0] in pids and not name.startswith("stream")},
        work=work,
        launch_shapes=concat(events.shapes),
        world_size=size if isinstance(size, int) else 0,
        ranges=ranges,
        calls=calls,
        warnings=tuple(_caveats(source.name, stream, events.untimed)),
    )
    return [capture]


def _member(outside: str, key: str, expected: type) -> Any:
    """Return one value from around the events. The whole is not parsed: users' metadata goes there unchecked."""
    found = re.search(rf'"{key}"\s*:\s*', outside)
    if not found:
        return None
    try:
        value, end = json.JSONDecoder(parse_float=_whole).raw_decode(outside, found.end())
    except (ValueError, ArithmeticError, RecursionError):
        return None
    if expected is int and isinstance(value, str) and value.isdecimal():  # tools quote what a float cannot hold
        value = int(value[:20])
    return value if isinstance(value, expected) and end < len(outside) else None  # a number can be cut short


def _whole(number: str) -> int:
    """Parse a number exactly, and drop any fraction that a script added. A float would round a Unix time."""
    return int(min(abs(Decimal(number)), Decimal(2**63)))


def _launchers(work: pd.DataFrame, calls: pd.DataFrame, ranges: pd.DataFrame) -> Ints:
    """Find the pid that launched each piece of work, which itself carries its device in place of one."""
    pids = (calls if len(calls) else ranges).pid.value_counts().index
    if len(pids) < 2 or not len(calls):
        return np.full(len(work), pids[0] if len(pids) else 0, np.int32)
    known = calls.drop_duplicates("correlation")
    return take(known.pid.to_numpy(), pd.Index(known.correlation).get_indexer(pd.Index(work.correlation)), pids[0])


def _devices(outside: str, work: pd.DataFrame, calls: pd.DataFrame) -> tuple[tuple[Device, ...], Ints]:
    listed = [entry for entry in _member(outside, "deviceProperties", list) or [] if isinstance(entry, dict)]
    names = {str(entry.get("id")): str(entry.get("name") or "") for entry in listed}
    models = set(names.values())
    hip = bool(calls.name.cat.categories.str.startswith("hip").any()) or '"roctracer_version"' in outside
    amd = hip or any(re.search("AMD|Radeon|Instinct", model) for model in models)
    numbers, positions = np.unique(work.device.to_numpy(), return_inverse=True)
    devices = []
    for number in numbers.tolist():
        # On ROCm the number may count CPUs first, so it need not be an id of the list.
        name = next(iter(models)) if len(models) == 1 else None if amd else names.get(str(number))
        vendor = "amd" if amd else None if "Intel" in (name or "") else "nvidia"
        pids = tuple(work.pid[work.device == number].unique().tolist())
        devices.append(Device(ordinal=number, name=name or None, vendor=vendor, pids=pids))
    return tuple(devices), positions.astype(np.int16)


def _caveats(name: str, stream: EventStream, untimed: int) -> list[Caveat]:
    found = []
    if stream.cut_off:
        message = (
            f"{name} is cut off. The events before the cut are used, but the profiler does not write them in order of "
            "time, so work may be missing from any part of the run. Export or copy it again."
        )
        found.append(Caveat("truncated_file", message, "trace"))
    if stream.damaged:
        message = f"{name}: dropped {text.count(stream.damaged, 'event')} of invalid JSON. Export or copy it again."
        found.append(Caveat("damaged_events", message))
    if untimed:
        message = (
            f"{name}: dropped {text.count(untimed, 'event')} with no time, as some versions of PyTorch write. "
            "Their energy counts as untraced. Profile fewer steps, or with another version."
        )
        found.append(Caveat("untimed_events", message))
    return found
