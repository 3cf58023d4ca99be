"""Nsight Systems' SQLite exports, 2021 to 2026. Tables and columns vary by version, so each is looked for first."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import pandas as pd

from tracemerge import text
from tracemerge.formats import launcher
from tracemerge.model.capture import Capture, Clock, Process
from tracemerge.model.columns.blocks import map_blocks
from tracemerge.model.columns.tables import (
    CALLS,
    LAUNCH_SHAPES,
    NONE,
    RANGES,
    UNNAMED,
    WORK,
    coded,
    codes_of,
    compact,
    concat,
    distinct,
    group_ids,
    named,
    table,
    take,
    with_columns,
)
from tracemerge.model.errors import Caveat, TracemergeError
from tracemerge.model.hardware import Device, canonical_bus, canonical_uuid
from tracemerge.model.options import ReadOptions
from tracemerge.model.outline import Outline
from tracemerge.readers import nsys_samples
from tracemerge.readers.columns import SHAPE_WEIGHTS, decode_names, launch_shapes, names_by_id, transfer_shape
from tracemerge.readers.database import Database, numbers, open_database
from tracemerge.readers.nsys_exchanges import ID_BITS, ID_MASK, with_exchanges, world_size
from tracemerge.readers.source import Source

_PREFIX, _KERNELS = "CUPTI_ACTIVITY_KIND_", "CUPTI_ACTIVITY_KIND_KERNEL"
_KINDS = ("kernel", "copy", "memset", "graph")
_COPIES = {1: "HtoD", 2: "DtoH", 3: "HtoA", 4: "AtoH", 5: "AtoA", 6: "AtoD", 7: "DtoA", 8: "DtoD", 9: "HtoH"}
_COPIES |= {10: "PtoP", 11: "unified HtoD", 12: "unified DtoH", 13: "unified DtoD"}
_RANGE_TYPES, _THREAD_NAME, _DOMAIN_CREATED = "59, 60, 70, 71", 39, 75  # types of NVTX events
_LIBRARY_DOMAINS = r"(?i)(nccl|mpi|cccl|ucx|nvshmem|openshmem|cublas(lt)?|cudnn|cufft|cusolver|cusparse|cufile)$"
_LIBRARY_CALLS = r"(nccl[A-Z]|MPI_)"  # for exports that lack their domains' names
_MPI_TABLES = tuple(f"MPI_{kind}_EVENTS" for kind in ("P2P", "COLLECTIVES", "START_WAIT", "OTHER", "RMA"))
_EXTENTS = ("gridX", "gridY", "gridZ", "blockX", "blockY", "blockZ")
_LAUNCH = {
    "symbol": "mangledName",
    "blocks": "gridX * gridY * gridZ",
    "threads": "blockX * blockY * blockZ",
    "registers": "registersPerThread",
    "shared_bytes": "staticSharedMemory + dynamicSharedMemory",
}
# The runtime asks these within every launch. They are half of all calls, and say nothing of work or of waiting.
_LOOK_UPS = ("cuKernelGetName", "cuKernelGetAttribute")
_MANY_CALLS = 1_000_000  # with more, the trace has no room for such short ones either
_OPEN = -(2**62)  # stands for the end of a range that never closed
_LOST = re.compile(r"CUPTI (events )?dropped:? *[1-9]|Couldn.t allocate CUPTI buf|Could not parse [1-9]\d* CUPTI", re.I)


def read(source: Source, options: ReadOptions) -> list[Capture]:
    """Read an export's work, calls, ranges and samples."""
    with open_database(source) as db:
        session = _session(db)
        strings = dict(db.select("StringIds", "id", "value"))
        work, shapes = _work(db, strings, session.shift_ns)
        calls = _calls(db, strings, session.shift_ns)
        ranges, unclosed = _ranges(db, session, source.name)
        ranges = with_exchanges(db, concat([ranges, _mpi_calls(db, strings, session.shift_ns)]), session.shift_ns)
        devices, work = _devices(db, work)
        metrics = nsys_samples.gpu_metrics(db, session.shift_ns)
        devices, sensors, readings = nsys_samples.power(db, devices, session.shift_ns)
        if not (len(work) or len(ranges) or len(calls) or len(readings)):
            raise TracemergeError(
                f"{source.name} holds no GPU work and no NVTX ranges. Profile with `nsys profile -t cuda,nvtx`, "
                "and check that the program ran and used the GPU."
            )
        pids = {pid for rows in (work, ranges, calls) for pid in distinct(rows.pid)}
        capture = Capture(
            source.name,
            "nsys",
            host=_host(db),
            clock=Clock("zero") if session.epoch_ns is None else Clock(anchor_ns=session.epoch_ns),
            window=session.window,
            devices=devices,
            sensors=sensors,
            processes=_processes(db, pids),
            threads=_threads(db, pids),
            work=work,
            launch_shapes=shapes,
            gpu_metrics=metrics,
            ranges=ranges,
            calls=calls,
            readings=readings,
            world_size=world_size(db),
            warnings=(*unclosed, *_lost_events(db, distinct(work.pid), source.name)),
        )
    return [capture]


def outline(source: Source) -> Outline | None:
    """Outline an export that has kernels from its small tables. The devices have only their UUIDs."""
    with open_database(source) as db:
        if _KERNELS not in db.tables or not db.rows(f"select 1 from {_KERNELS} limit 1"):
            return None
        session = _session(db)
        return Outline(
            source.name,
            "nsys",
            frozenset({"work"}),
            host=_host(db),
            clock=Clock("zero" if session.epoch_ns is None else "unix"),
            devices=tuple(Device(canonical_uuid(uuid)) for (uuid,) in db.select("TARGET_INFO_GPU", "uuid")),
            traced_span=session.window,
        )


@dataclass(frozen=True)
class Session:
    """When the profiler ran."""

    epoch_ns: int | None
    shift_ns: int  # stored time + shift = Unix time
    window: tuple[int, int] | None


def _session(db: Database) -> Session:
    epoch = next((int(ns) for (ns,) in db.select("TARGET_INFO_SESSION_START_TIME", "utcEpochNs") if ns), None)
    export = dict(db.select("META_DATA_EXPORT", "name", "value") + db.select("EXPORT_META_DATA", "name", "value"))
    start = epoch or 0
    if "EXPORT_CONFIG_TIME_SHIFT" in export:
        added = int(export["EXPORT_CONFIG_TIME_SHIFT"])
    else:  # older exporters normalise without saying so
        stored = [name for name in ("CUPTI_ACTIVITY_KIND_RUNTIME", "NVTX_EVENTS") if name in db.tables]
        first = [time for name in stored for (time,) in db.rows(f"select start from {name} limit 1")]
        added = start if any(time > start / 2 for time in first) else 0
    duration = max((ns or 0 for (ns,) in db.select("ANALYSIS_DETAILS", "duration")), default=0)
    return Session(epoch, start - added, (start, start + duration) if duration else None)


def _pid(packed: Any) -> Any:
    return packed >> ID_BITS & ID_MASK


def _host(db: Database) -> str | None:
    return str(dict(db.select("TARGET_INFO_SYSTEM_ENV", "name", "value")).get("Hostname") or "") or None


def _variable(db: Database, name: str) -> str | None:
    """Return one variable of the profiled environment. The rest can hold secrets, and is never kept."""
    settings = [
        value
        for key, value in db.select("META_DATA_CAPTURE", "name", "value")
        if str(key).endswith(":ENVIRONMENT_VARIABLE")
    ]
    settings += (dict(db.select("TARGET_INFO_SYSTEM_ENV", "name", "value")).get("DeviceEnvironment") or "").split(";")
    return next((text.partition("=")[2].strip('"') for text in settings if (text or "").startswith(f"{name}=")), None)


def _devices(db: Database, work: pd.DataFrame) -> tuple[tuple[Device, ...], pd.DataFrame]:
    """List the GPUs, and change `work.device` from each process's own CUDA ordinal to a position in that list."""
    listed = db.select("TARGET_INFO_GPU", "id", "cuDevice", "uuid", "busLocation", "name")
    found = [
        Device(canonical_uuid(uuid), canonical_bus(bus), name=name, vendor="nvidia") for _, _, uuid, bus, name in listed
    ]
    by_id = {row[0]: number for number, row in enumerate(listed)}
    stated = {
        (pid, ordinal): by_id.get(gpu)
        for gpu, ordinal, pid in db.select("TARGET_INFO_CUDA_DEVICE", "gpuId", "cudaId", "pid")
    }
    by_ordinal = _visible(_variable(db, "CUDA_VISIBLE_DEVICES"), found, [row[1] for row in listed])

    users, first = group_ids(work.pid.to_numpy(), work.device.to_numpy())
    positions = []
    for pid, ordinal in zip(work.pid.iloc[first].tolist(), work.device.iloc[first].tolist(), strict=True):
        number = stated.get((pid, ordinal))
        if number is None:
            number = by_ordinal.get(ordinal)
        if number is None:
            number = len(found)
            found.append(Device(vendor="nvidia"))
        found[number] = replace(found[number], ordinal=ordinal, pids=(*found[number].pids, pid))
        positions.append(number)
    return tuple(found), with_columns(work, device=take(np.array(positions, np.int16), compact(users)))


def _visible(mask: str | None, gpus: list[Device], unmasked: list[int | None]) -> dict[int, int]:
    """Map CUDA's ordinals to positions in `gpus`, under a value of CUDA_VISIBLE_DEVICES.

    `unmasked` is each GPU's ordinal when none is hidden.
    """
    if len(gpus) == 1:
        return {0: 0}
    plain = {ordinal: number for number, ordinal in enumerate(unmasked) if ordinal is not None}
    if not mask:
        return plain
    chosen = {}
    for ordinal, item in enumerate(part.strip() for part in mask.split(",")):
        if item.isdigit():
            matches = [plain[int(item)]] if int(item) in plain else []
        else:
            matches = [n for n, gpu in enumerate(gpus) if (gpu.uuid or "").lower().startswith(item.lower())]
        if len(matches) == 1:
            chosen[ordinal] = matches[0]
    return chosen


def _processes(db: Database, pids: set[int]) -> dict[int, Process]:
    names = {pid: PurePosixPath(name).name for pid, name in db.select("PROCESSES", "pid", "name") if name}
    visible = _variable(db, "CUDA_VISIBLE_DEVICES")
    ranks = {_pid(packed or 0): rank for packed, rank in db.select("MPI_RANKS", "globalTid", "rank")}
    if not ranks and len(pids) == 1:  # one nsys for each rank, under the launcher
        ranks = dict.fromkeys(pids, launcher.rank(lambda name: _variable(db, name)))
    return {pid: Process(names.get(pid), ranks.get(pid), visible) for pid in sorted(pids)}


def _threads(db: Database, pids: set[int]) -> dict[tuple[int, int], str]:
    named = []
    if {"ThreadNames", "StringIds"} <= db.tables:
        named += db.rows("select globalTid, value from ThreadNames join StringIds on id = nameId")
    if "NVTX_EVENTS" in db.tables:
        named += db.rows(f"select globalTid, text from NVTX_EVENTS where eventType = {_THREAD_NAME}")
    by_id = {(_pid(packed), packed & ID_MASK): name for packed, name in named if packed and name}
    return {key: name for key, name in by_id.items() if key[0] in pids}


def _work(db: Database, strings: Mapping[int, str], shift_ns: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Read kernels, copies, memsets and graphs in order of start, and their launch shapes.

    `device` is still the process's own CUDA ordinal.
    """
    grid = " + ".join(f"{name} * {weight}" for name, weight in zip(_EXTENTS, SHAPE_WEIGHTS, strict=True))
    graph = "graphId" if "graphId" in db.columns(f"{_PREFIX}GRAPH_TRACE") else "0"
    own = ("KERNEL", "demangledName", grid), ("MEMCPY", "copyKind", "bytes"), ("MEMSET", "0", "bytes")
    pid = f"coalesce(globalPid, 0) >> {ID_BITS} & {ID_MASK}"
    # One column holds both the kind of work, in its low two bits, and the number that names it.
    selected = {
        _PREFIX + suffix: ("deviceId", "streamId", pid, f"coalesce({name}, 0) << 2 | {kind}", f"coalesce({shape}, 0)")
        for kind, (suffix, name, shape) in enumerate((*own, ("GRAPH_TRACE", graph, "0")))
    }
    dtypes = {"device": "int16", "stream": "int32", "pid": "int32", "name": "int64", "shape": "int64"}
    rows = _events(db, shift_ns, dtypes, selected)
    code, first = group_ids(rows["name"])
    number, kind = np.divmod(rows["name"][first], len(_KINDS))
    kernels = np.append(first[kind > 0], len(code))[0]  # their number. They are the first rows
    names = [_name(_KINDS[one], own, strings) for one, own in zip(kind.tolist(), number.tolist(), strict=True)]
    sizes = rows["shape"][kernels:].copy()
    rows["shape"][kernels:], rows["name"] = transfer_shape(sizes), code
    launches = pd.DataFrame({"name": coded(code, names), "shape": rows["shape"]}, copy=False)
    shapes = concat([_kernel_shapes(db, launches[:kernels], strings), launch_shapes(launches[kernels:], bytes=sizes)])
    del launches
    order = np.argsort(rows["start_ns"], kind="stable")
    for column in rows:  # one at a time, so that the table is never held twice
        rows[column] = take(rows[column], order)
    rows |= {column: compact(rows[column]) for column in ("device", "stream", "pid")}
    code = rows.pop("name")
    return table(WORK, **rows, name=coded(code, names), kind=coded(code, [_KINDS[one] for one in kind])), shapes


def _kernel_shapes(db: Database, kernels: pd.DataFrame, strings: Mapping[int, str]) -> pd.DataFrame:
    """Look up one launch of each name and shape. `kernels` are in the order of their table."""
    if not len(kernels):
        return table(LAUNCH_SHAPES)
    first = group_ids(codes_of(kernels.name), kernels["shape"].to_numpy())[1]
    present = db.columns(_KERNELS)
    wanted = {name: sql for name, sql in _LAUNCH.items() if present.issuperset(re.findall(r"\w+", sql))}
    found = pd.DataFrame(db.rows_at(_KERNELS, first, len(kernels), list(wanted.values())), columns=list(wanted))
    if "symbol" in found:
        found["symbol"] = [str(strings.get(number) or "") for number in found.symbol]
    return table(
        LAUNCH_SHAPES,
        name=kernels.name.array[first],
        shape=kernels["shape"].to_numpy()[first],
        **{name: found[name] for name in wanted},
    )


def _events(
    db: Database,
    shift_ns: int,
    dtypes: Mapping[str, str],
    selected: Mapping[str, tuple[str, ...]],
    condition: str = "1",
) -> dict[str, Any]:
    """Read the given columns of those tables that are there, with the times and the correlation id that all have."""
    shared = {"start_ns": "start", "end_ns": "end", "correlation": f"coalesce(correlationId, {NONE})"}
    present = {name: (*shared.values(), *own) for name, own in selected.items() if name in db.tables}
    rows = db.long_columns({**dict.fromkeys(shared, "int64"), **dtypes}, present, condition)
    rows["start_ns"] += shift_ns
    rows["end_ns"] += shift_ns
    return rows


def _name(kind: str, number: int, strings: Mapping[int, str]) -> str:
    if kind == "kernel":
        return str(strings.get(number) or UNNAMED)
    return {"copy": f"memcpy {_COPIES.get(number, '')}".strip(), "graph": f"graph {number}"}.get(kind, kind)


def _calls(db: Database, strings: Mapping[int, str], shift_ns: int) -> pd.DataFrame:
    selected = {f"{_PREFIX}RUNTIME": ("coalesce(globalTid, 0)", "nameId")}
    unwanted = _LOOK_UPS if db.most_rows(f"{_PREFIX}RUNTIME") > _MANY_CALLS else ()
    conditions = [f"nameId is not {int(number)}" for number, name in strings.items() if name in unwanted]
    rows = _events(db, shift_ns, {"tid": "int64", "name": "int32"}, selected, " and ".join(conditions) or "1")
    names = names_by_id(rows.pop("name"), strings)
    names = coded(names.codes, names.categories.str.replace(r"_v\d{4,}$", "", regex=True))
    pid = compact(map_blocks(lambda packed: _pid(packed).astype(np.int32), rows["tid"]))
    rows["tid"] &= ID_MASK
    return table(CALLS, **rows, name=names, pid=pid)


def _ranges(db: Database, session: Session, source: str) -> tuple[pd.DataFrame, tuple[Caveat, ...]]:
    columns = db.columns("NVTX_EVENTS")
    if not columns:
        return table(RANGES), ()
    registered = "(select value from StringIds where id = textId)" if "textId" in columns else "null"
    name = f"coalesce(text, {registered}, '{UNNAMED}')"
    domain = "coalesce(domainId, 0)" if "domainId" in columns else "0"
    result = db.arrow(
        f"""select start, coalesce(end, {_OPEN}) end, coalesce(globalTid, 0) thread, {domain} domain, {name} name
        from NVTX_EVENTS where eventType in ({_RANGE_TYPES})"""
    )
    if not len(result):
        return table(RANGES), ()
    start, end, thread, domain_id = (numbers(result, key) for key in ("start", "end", "thread", "domain"))
    pid, unclosed = _pid(thread), end == _OPEN
    last = max(int(start.max()), int(end.max()), _last_time(db, session) if unclosed.any() else _OPEN)

    created = db.rows(f"select globalTid, {domain}, {name} from NVTX_EVENTS where eventType = {_DOMAIN_CREATED}")
    known = {(_pid(packed or 0), number): label for packed, number, label in created}
    keys, first = group_ids(pid, domain_id)
    domains = zip(pid[first], domain_id[first], strict=True)
    labels = [known.get((owner, number), f"domain {number}" if number else "") for owner, number in domains]
    found = table(
        RANGES,
        start_ns=start + session.shift_ns,
        end_ns=np.where(unclosed, last, end) + session.shift_ns,
        name=decode_names(result["name"]),
        domain=coded(keys, labels),
        pid=pid,
        tid=thread & ID_MASK,
    )
    library = named(found.domain, _LIBRARY_DOMAINS) | (named(found.name, _LIBRARY_CALLS) & (domain_id != 0))
    found["role"] = coded(library.astype(np.int8), ["region", "label"])
    if not unclosed.any():
        return found, ()
    message = (
        f"{source}: {text.count(int(unclosed.sum()), 'NVTX range')} never closed, such as "
        f"'{found.name[unclosed].iloc[0]}'; each is taken to end with the trace. Pair every push with a pop."
    )
    return found, (Caveat("unclosed_ranges", message),)


def _mpi_calls(db: Database, strings: Mapping[int, str], shift_ns: int) -> pd.DataFrame:
    """Read MPI's calls as labels, each once: a call on several requests or peers has a row for each."""
    present = [name for name in _MPI_TABLES if name in db.tables]
    if not present:
        return table(RANGES)
    wanted = "start, max(coalesce(end, start)) end, coalesce(globalTid, 0) thread, coalesce(textId, 0) name"
    rows = db.arrays(" union ".join(f"select {wanted} from {name} group by 1, 3, 4" for name in present))
    return table(
        RANGES,
        start_ns=rows["start"] + shift_ns,
        end_ns=rows["end"] + shift_ns,
        name=names_by_id(rows["name"], strings),
        role="label",
        domain="MPI",
        pid=_pid(rows["thread"]),
        tid=rows["thread"] & ID_MASK,
    )


def _last_time(db: Database, session: Session) -> int:
    """Return the end of the trace, as stored."""
    if session.window:
        return session.window[1] - session.shift_ns
    present = [_PREFIX + suffix for suffix in ("RUNTIME", "KERNEL") if _PREFIX + suffix in db.tables]
    return max((db.rows(f"select coalesce(max(end), 0) from {name}")[0][0] for name in present), default=0)


def _lost_events(db: Database, working: Collection[int], source: str) -> tuple[Caveat, ...]:
    """Pass on the profiler's first message about lost CUDA events, unless it is of a process that did no GPU work."""
    rows = [(_pid(one or 0), str(said)) for one, said in db.select("DIAGNOSTIC_EVENT", "globalPid", "text")]
    # A capture range that ends before the program does is always called unfinished, even when nothing is missing.
    ranged = any("Profiling started due to" in said for _, said in rows)
    for pid, said in rows:
        unfinished = "Not all CUDA events might have been collected" in said and pid in (0, *working)
        if _LOST.search(said) or (unfinished and not ranged):
            message = (
                f'{source}: Nsight Systems says "{" ".join(said.split())[:200]}" Kernels may be missing, and their '
                "energy with them. Wait for the GPU and let the program end by itself, or pass --cuda-flush-interval."
            )
            return (Caveat("lost_events", message, "diagnostics"),)
    return ()
