"""The traces of XLA's profiler, which JAX uses.

Its own file is xplane.pb. From that it derives trace.json.gz, which lacks the wall clock and the host. Both are read
into one table of events, from which the capture is made.
"""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cache
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from tracemerge import text
from tracemerge.model.capture import EARLIEST_UNIX_NS, Capture, Clock, Process
from tracemerge.model.columns.nesting import Nesting
from tracemerge.model.columns.tables import (
    CALLS,
    NONE,
    RANGES,
    WORK,
    Flags,
    Ints,
    Schema,
    coded,
    codes_of,
    concat,
    group_ids,
    named,
    table,
)
from tracemerge.model.errors import Caveat, TracemergeError
from tracemerge.model.hardware import Device
from tracemerge.model.options import ReadOptions
from tracemerge.readers import columns, wire
from tracemerge.readers.chrome import EventStream, given_names, ids, nanoseconds
from tracemerge.readers.registry import FORMATS
from tracemerge.readers.source import Source

_MOST_BYTES = 2**31 - 1  # protobuf's own limit
# The fields that are read, as (number, type); a list repeats. Events stay bytes, to be decoded as columns.
_MESSAGES: dict[str, dict[str, tuple[int, Any]]] = {
    "Space": {"planes": (1, ["Plane"]), "errors": (2, ["bytes"]), "warnings": (3, ["bytes"]), "hosts": (4, ["bytes"])},
    "Plane": {
        "name": (2, "bytes"),
        "lines": (3, ["Line"]),
        "event_names": (4, ["Entry"]),
        "stat_names": (5, ["Entry"]),
        "stats": (6, ["Stat"]),
    },
    "Line": {"id": (1, "int64"), "name": (2, "bytes"), "start_ns": (3, "int64"), "events": (4, ["bytes"])},
    "Entry": {"key": (1, "int64"), "value": (2, "Named")},
    "Named": {"name": (2, "bytes")},
    "Stat": {"key": (1, "int64"), "unsigned": (3, "int64"), "signed": (4, "int64"), "text": (5, "bytes")},
}
_EVENT_NAME, _OFFSET_PS, _DURATION_PS, _STATS = 1, 2, 3, 4
_KEY, _UNSIGNED, _SIGNED, _TEXT, _REFERENCE = 1, 3, 4, 5, 7  # a reference names an entry of `stat_names`
_CORRELATION, _GRAPH = "correlation_id_text", "cuda_graph_id_text"  # as EventStream renames ids that are text
_DETAILS = ("kernel_details", "memcpy_details", "Memset_details", "memset_details")
_KEYS = ("name", "long_name", _CORRELATION, _GRAPH, "_src", *_DETAILS)
_CAPS = (1_000_000, 5_000_000)  # the converter keeps so many events, by its version
_BETTER = "The .xplane.pb that the profiler wrote beside it has the wall clock and no such limit: merge that instead."
_EVENTS: Schema = {
    "start_ns": ("int64", None),
    "end_ns": ("int64", None),
    "name": ("category", None),
    "gpu": ("int16", NONE),  # the profiler's number, or NONE on the host
    "line": ("int64", 0),  # a stream or a thread
    "correlation": ("int64", NONE),
    "details": ("category", ""),  # as in `grid:2,66,1 block:384,1,1`, or `size:4096`
    "scope": ("category", ""),
    "is_copy": ("bool", False),  # it has the details of one, whatever its name
    "in_graph": ("bool", False),
    "from_xla": ("bool", False),  # it names the source file that wrote it
}
_GPU_PLANE, _HOST_PLANE = re.compile(r"/device:GPU:(\d{1,4})\b"), re.compile("/host:CPU")
_STREAM = "Stream #"  # a GPU's other lines repeat the same time as programs, operations and steps
_SIZE = r"\b(?:size|num_bytes):(\d{1,18})"
_PROGRAM = r"PjitFunction\(|.*:XLA GPU module$"
# A trace does not say which annotations are the user's. These are the runtime's, with all that lies inside them.
_RUNTIME = (
    rf"{_PROGRAM}|(\[\d+\] )?[A-Z]\w+::\w|(Pjit|Pmap|PjRt|PJRT|Xla|XLA)|(cu|cuda|hip)[A-Z]|<UNKNOWN>|BUFFER_FLUSH"
    r"|Wait for (donation|usage) holds|Memory(De)?[Aa]llocation|(Batched)?DevicePut|np\.asarray\(jax|shard_args?$"
)


def read(source: Source, options: ReadOptions) -> list[Capture]:
    """Read either of the profiler's files."""
    return [_read_xplane(source) if FORMATS["xplane"].signature(source) else _read_json(source)]


@cache
def _space_class() -> Any:
    """Build the protobuf class of the whole file from _MESSAGES."""
    file, field = descriptor_pb2.FileDescriptorProto(name="xplane"), descriptor_pb2.FieldDescriptorProto
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for key, (number, given) in fields.items():
            kind, label = (given[0], field.LABEL_REPEATED) if isinstance(given, list) else (given, field.LABEL_OPTIONAL)
            typed: Any = {"type_name": kind} if kind in _MESSAGES else {"type": f"TYPE_{kind.upper()}"}
            message.field.add(name=key, number=number, label=label, **typed)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)  # type: ignore[no-untyped-call,unused-ignore]
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Space"))  # type: ignore[no-untyped-call,unused-ignore]


def _read_xplane(source: Source) -> Capture:
    if source.path.stat().st_size > _MOST_BYTES:
        raise TracemergeError(f"{source.name} is over 2 GiB, which is past protobuf's limit. Profile fewer steps.")
    try:
        space = _space_class().FromString(source.path.read_bytes())
    except DecodeError:
        raise TracemergeError(f"{source.name} is cut off or damaged. Copy it again.") from None
    facts: dict[str, Any] = {}
    threads: dict[int, str] = {}
    parts, models, damaged = [table(_EVENTS)], {}, 0
    for plane in space.planes:
        names = _names(plane.stat_names)
        own = {names.get(stat.key, ""): _text(stat.text) or stat.unsigned or stat.signed for stat in plane.stats}
        facts |= own
        if gpu := _GPU_PLANE.match(_text(plane.name)):
            lines = [line for line in plane.lines if _text(line.name).startswith(_STREAM)]
            models[int(gpu[1])] = str(own.get("gpu_device_name") or "")
        else:
            lines = list(plane.lines) if _HOST_PLANE.match(_text(plane.name)) else []
            threads |= {line.id: _text(line.name) for line in lines}
        event_names = _names(plane.event_names) if lines else {}
        for line in (line for line in lines if line.events):
            parts.append(_line_events(line, int(gpu[1]) if gpu else NONE, event_names, names))
            damaged += len(line.events) - len(parts[-1])
    events = concat(parts)
    began_ns, pid = (
        value if isinstance(value := facts.get(key), int) else 0 for key in ("profile_start_time", "process_id")
    )
    first_ns = int(events.start_ns.min()) if len(events) else 0
    if first_ns < EARLIEST_UNIX_NS < began_ns < 2**62:  # older versions write Unix times
        events[["start_ns", "end_ns"]] += began_ns
        first_ns += began_ns
    caveats = _lost_events(source.name, space)
    if damaged:
        message = f"{source.name}: dropped {text.count(damaged, 'damaged event')}. Copy it again."
        caveats.append(Caveat("damaged_events", message))
    known = Capture(
        source.name,
        "xplane",
        host=_text(space.hosts[0]) if space.hosts else None,
        clock=Clock("unix" if first_ns > EARLIEST_UNIX_NS else "zero"),
        warnings=tuple(caveats),
    )
    return _capture(known, events, threads, pid if 0 < pid < 2**30 else 0, models)


def _lost_events(source: str, space: Any) -> list[Caveat]:
    """Pass on the profiler's first error, or its first warning that it dropped events."""
    said = [*space.errors, *(warning for warning in space.warnings if b"drop" in warning.lower())]
    if not said:
        return []
    message = (
        f'{source}: the profiler says "{" ".join(_text(said[0]).split())[:200]}" Kernels may be missing, and their '
        "energy with them. Profile fewer steps, or raise gpu_max_activity_api_events and gpu_max_callback_api_events."
    )
    return [Caveat("lost_events", message, "diagnostics")]


def _text(value: bytes) -> str:
    return value.decode(errors="replace")


def _names(entries: Any) -> dict[int, str]:
    return {entry.key: _text(entry.value.name) for entry in entries}


def _line_events(line: Any, gpu: int, event_names: dict[int, str], stat_names: dict[int, str]) -> pd.DataFrame:
    encoded = list(line.events)
    ends = np.cumsum(np.fromiter(map(len, encoded), np.int64, len(encoded)))
    data = np.frombuffer(b"".join([*encoded, b"\0"]), np.uint8)
    events = wire.decode(data, np.append(0, ends[:-1]), ends, (_EVENT_NAME, _OFFSET_PS, _DURATION_PS, _STATS))
    held = events.fields[_STATS]
    stats = wire.decode(data, held.value, held.end, (_KEY, _UNSIGNED, _SIGNED, _TEXT, _REFERENCE))
    keys = stats.values(_KEY)

    def stats_named(names: Collection[str]) -> Ints:
        return np.flatnonzero(np.isin(keys, [key for key, name in stat_names.items() if name in names]))

    def by_event(rows: Ints, values: Any, absent: int) -> Ints:
        found = np.full(len(encoded), absent)
        found[held.message[rows]] = values
        return found

    def texts(*names: str) -> pd.Categorical:
        rows = stats_named(names if gpu != NONE else ())
        written = columns.decode_names(wire.strings(data, *(edge[rows] for edge in stats.spans(_TEXT))))
        referred = columns.names_by_id(stats.values(_REFERENCE)[rows], stat_names)
        codes = np.where(stats.has(_REFERENCE)[rows], referred.codes + np.int64(len(written.categories)), written.codes)
        return coded(by_event(rows, codes + 1, 0), ["", *written.categories, *referred.categories])

    linked, offset_ps = stats_named(["correlation_id"]), events.values(_OFFSET_PS)
    rows = table(
        _EVENTS,
        start_ns=line.start_ns + offset_ps // 1000,
        end_ns=line.start_ns + (offset_ps + events.values(_DURATION_PS)) // 1000,
        name=columns.names_by_id(events.values(_EVENT_NAME), event_names),
        gpu=gpu,
        line=line.id,
        correlation=by_event(linked, stats.values(_UNSIGNED, stats.values(_SIGNED))[linked], NONE),
        details=texts(*_DETAILS),
        scope=texts("name"),
        is_copy=by_event(stats_named(["memcpy_details"]), 1, 0),
        in_graph=by_event(stats_named(["cuda_graph_id"]), 1, 0),
        from_xla=by_event(stats_named(["_src"]), 1, 0),
    )
    return rows[~events.damaged]


def _read_json(source: Source) -> Capture:
    stream = EventStream(source, [(key, pa.binary()) for key in _KEYS])
    parts, names = zip(*stream.map_blocks(lambda block: (_json_events(block), given_names(block))), strict=True)
    events, given = concat(parts), list(chain.from_iterable(names))
    planes = {plane: name for what, plane, _, name in given if what == "process_name"}
    lines = {(plane, line): name for what, plane, line, name in given if what == "thread_name"}
    gpus = {plane: int(found[1]) for plane, name in planes.items() if (found := _GPU_PLANE.search(name))}
    threads = {key: name for key, name in lines.items() if _HOST_PLANE.search(planes.get(key[0], ""))}
    wanted = {key for key, name in lines.items() if key[0] in gpus and name.startswith(_STREAM)} | set(threads)
    line, first = group_ids(events.plane.to_numpy(), events.line.to_numpy())
    present = list(zip(events.plane.iloc[first].tolist(), events.line.iloc[first].tolist(), strict=True))
    events["gpu"] = np.array([gpus.get(plane, NONE) for plane, _ in present], np.int16)[line]
    unix = len(events) and events.start_ns.min() > EARLIEST_UNIX_NS
    caveats = stream.losses(_BETTER)
    if len(events) in _CAPS:
        message = f"{source.name} holds {len(events):,} events, at which the profiler drops the rest. {_BETTER}"
        caveats.append(Caveat("lost_events", message))
    clock = Clock("unix") if unix else Clock("zero", remedy=_BETTER)
    known = Capture(source.name, "xla-json", clock=clock, warnings=tuple(caveats))
    events = events[np.array([key in wanted for key in present], bool)[line]]
    return _capture(known, events, {line: name for (_, line), name in threads.items()}, 0, {})


def _json_events(events: pa.StructArray) -> pd.DataFrame:
    events = events.filter(pc.equal(events.field("ph"), b"X"))
    given = {key: pc.struct_field(events, ["args", key]) for key in _KEYS}
    start = nanoseconds(events.field("ts"))
    rows = table(
        _EVENTS,
        start_ns=start,
        end_ns=start + nanoseconds(events.field("dur")),
        name=columns.decode_names(pc.coalesce(given["long_name"], events.field("name"))),
        line=ids(events, "tid"),
        correlation=columns.numbers_in(columns.decode_names(given[_CORRELATION]), r"^\d{1,18}$"),
        details=columns.decode_names(pc.coalesce(*(given[key] for key in _DETAILS), b"")),
        scope=columns.decode_names(given["name"].fill_null(b"")),
        is_copy=np.asarray(given["memcpy_details"].is_valid()),
        in_graph=np.asarray(given[_GRAPH].is_valid()),
        from_xla=np.asarray(given["_src"].is_valid()),
    )
    return rows.assign(plane=ids(events, "pid"))


def _capture(
    known: Capture, events: pd.DataFrame, threads: Mapping[int, str], pid: int, models: Mapping[int, str]
) -> Capture:
    """Add the events to what is `known` of a file. `threads` and `models` name the host's lines and the GPUs."""
    on_gpu, on_host = events[events.gpu != NONE], events[(events.gpu == NONE) & (events.end_ns > events.start_ns)]
    if not len(on_gpu):
        raise TracemergeError(
            f"{known.source} is a trace of XLA's profiler with no work on a GPU. Check that JAX ran on one, and call "
            "block_until_ready before the profiler stops."
        )
    is_call = (on_host.correlation != NONE).to_numpy()
    role = _roles(on_host, is_call)
    # The profiler's ids of threads are not the system's. The most annotated one is taken for the main thread.
    main = on_host.line[role == "region"].mode()
    lines = {line: number + pid + 1 for number, line in enumerate(on_host.line.unique().tolist())}
    lines |= {int(line): pid for line in main[:1]}
    on_host = on_host.assign(pid=pid, tid=on_host.line.map(lines).astype("int64"), role=role)
    names = on_host.name.cat.categories.str.replace(r"^\$|:XLA GPU module$", "", regex=True)
    on_host["name"] = coded(codes_of(on_host.name), names)
    ranges, calls = (
        table(schema, **{name: rows[name].array for name in schema if name in rows})
        for schema, rows in ((RANGES, on_host[~is_call]), (CALLS, on_host[is_call]))
    )
    numbers, device = np.unique(on_gpu.gpu.to_numpy(), return_inverse=True)
    amd = bool(named(calls.name, "hip").any()) or any(re.search("AMD|Instinct|Radeon", one) for one in models.values())
    users = (pid,) if pid else ()
    work = _work(on_gpu.assign(device=device), pid)
    return replace(
        known,
        devices=tuple(
            Device(ordinal=number, name=models.get(number) or None, vendor="amd" if amd else "nvidia", pids=users)
            for number in numbers.tolist()
        ),
        processes={pid: Process()},
        threads={(pid, tid): threads[line] for line, tid in lines.items() if threads.get(line)},
        work=work,
        launch_shapes=_shapes(work, on_gpu.details.array),
        ranges=ranges.assign(name=ranges.name.cat.remove_unused_categories()),
        calls=calls.assign(name=calls.name.cat.remove_unused_categories()),
        warnings=(*known.warnings, *_warn_of_graphs(on_gpu, known.source)),
    )


def _roles(events: pd.DataFrame, is_call: Flags) -> pd.Categorical:
    """Make regions of the user's annotations, and labels of the runs of compiled programs. The rest is only drawn."""
    python = named(events.name, r"\$")
    runtime = is_call | events.from_xla.to_numpy() | (named(events.name, _RUNTIME) & ~python)
    lane, start, end = group_ids(events.line.to_numpy())[0], events.start_ns.to_numpy(), events.end_ns.to_numpy()
    region = ~python & ~runtime
    if python.any():  # only threads that run Python can annotate
        region &= np.isin(lane, lane[python])
    if runtime.any():
        around = Nesting(lane[runtime], start[runtime], end[runtime])
        region[region] = around.open_at(lane[region], start[region], end[region]) == NONE
    return coded(np.where(region, 0, np.where(named(events.name, _PROGRAM), 1, 2)), ["region", "label", "other"])


def _work(events: pd.DataFrame, pid: int) -> pd.DataFrame:
    name, details = (events[column].cat.remove_unused_categories() for column in ("name", "details"))
    prefixes = {"copy": "(?i)memcpy(2d|3d)?[hdp]|memcpyOther", "memset": r"Memset\b", "graph": "CudaGraph:"}
    kind = np.select([named(name, prefix) for prefix in prefixes.values()], [1, 2, 3], events.is_copy.astype(int))
    launch = columns.launch_shape(*_extents(details.array, "grid"), *_extents(details.array, "block"))
    size = columns.numbers_in(details.array, _SIZE, 0)
    return table(
        WORK,
        start_ns=events.start_ns,
        end_ns=events.end_ns,
        name=name.array,
        kind=coded(kind, ["kernel", *prefixes]),
        device=events.device,
        pid=pid,
        stream=events.line,
        shape=np.where(kind == 0, launch, columns.transfer_shape(size)),
        correlation=events.correlation,
        scope=events.scope.cat.remove_unused_categories().array,
    )


def _extents(details: Any, key: str) -> list[Ints]:
    return [columns.numbers_in(details, rf"\b{key}:(?:\d+,){{{axis}}}(\d{{1,18}})", 0) for axis in range(3)]


def _shapes(work: pd.DataFrame, details: Any) -> pd.DataFrame:
    registers, static, dynamic = (
        columns.numbers_in(details, rf"\b{key}:(\d{{1,18}})") for key in ("regs", "static_shared", "dynamic_shared")
    )
    return columns.launch_shapes(
        work,
        blocks=math.prod(_extents(details, "grid")),
        threads=math.prod(_extents(details, "block")),
        registers=registers,
        shared_bytes=static + dynamic,
        bytes=columns.numbers_in(details, _SIZE),
    )


def _warn_of_graphs(work: pd.DataFrame, source: str) -> list[Caveat]:
    lengths = work.end_ns - work.start_ns
    lost_ns = lengths[work.in_graph & (work.scope == "")].sum()
    if lost_ns <= 0.02 * lengths.sum():
        return []
    message = (
        f"{source}: {text.seconds(lost_ns / 1e9)} of {text.seconds(lengths.sum() / 1e9)} of GPU work ran in CUDA "
        "graphs, which hide its named scopes, so it is in no module. For energy by scope, profile with "
        "XLA_FLAGS=--xla_gpu_enable_command_buffer= (an empty value)."
    )
    return [Caveat("scopes_hidden", message)]
