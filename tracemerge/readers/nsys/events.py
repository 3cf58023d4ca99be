"""An export's GPU work, API calls and NVTX ranges."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from tracemerge import text
from tracemerge.model.columns.blocks import mapped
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
    group_ids,
    named,
    table,
    take,
)
from tracemerge.model.errors import Caveat
from tracemerge.readers.columns import SHAPE_WEIGHTS, decoded, launch_shapes, looked_up, transfer_shape
from tracemerge.readers.database import Database, numbers
from tracemerge.readers.nsys.target import ID_BITS, ID_MASK, Session

_PREFIX = "CUPTI_ACTIVITY_KIND_"
_KINDS = ("kernel", "copy", "memset", "graph")
_COPIES = {1: "HtoD", 2: "DtoH", 3: "HtoA", 4: "AtoH", 5: "AtoA", 6: "AtoD", 7: "DtoA", 8: "DtoD", 9: "HtoH"}
_COPIES |= {10: "PtoP", 11: "unified HtoD", 12: "unified DtoH", 13: "unified DtoD"}
_RANGE_TYPES, _DOMAIN_CREATED = "59, 60, 70, 71", 75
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
_OPEN = -(2**62)


def work(db: Database, strings: Mapping[int, str], shift_ns: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Read kernels, copies, memsets and graphs in order of start, and their launch shapes.

    `device` is still the process's own CUDA ordinal.
    """
    grid = " + ".join(f"{name} * {weight}" for name, weight in zip(_EXTENTS, SHAPE_WEIGHTS, strict=True))
    graph = "graphId" if "graphId" in db.columns(f"{_PREFIX}GRAPH_TRACE") else "0"
    own = ("KERNEL", "demangledName", grid), ("MEMCPY", "copyKind", "bytes"), ("MEMSET", "0", "bytes")
    pid = f"coalesce(globalPid, 0) >> {ID_BITS} & {ID_MASK}"
    selected = {
        _PREFIX + suffix: ("deviceId", "streamId", pid, f"coalesce({name}, 0) << 2 | {kind}", f"coalesce({shape}, 0)")
        for kind, (suffix, name, shape) in enumerate((*own, ("GRAPH_TRACE", graph, "0")))
    }
    dtypes = {"device": "int16", "stream": "int32", "pid": "int32", "name": "int64", "shape": "int64"}
    rows = _events(db, shift_ns, dtypes, selected)
    code, first = group_ids(rows["name"])
    number, kind = np.divmod(rows["name"][first], len(_KINDS))
    kernels = np.append(first[kind > 0], len(code))[0]  # they come first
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
    present = db.columns(f"{_PREFIX}KERNEL")
    wanted = {name: sql for name, sql in _LAUNCH.items() if present.issuperset(re.findall(r"\w+", sql))}
    found = pd.DataFrame(db.rows_at(f"{_PREFIX}KERNEL", first, list(wanted.values())), columns=list(wanted))
    if "symbol" in found:
        found["symbol"] = [str(strings.get(number) or "") for number in found.symbol]
    return table(
        LAUNCH_SHAPES,
        name=kernels.name.array[first],
        shape=kernels["shape"].to_numpy()[first],
        **{name: found[name] for name in wanted},
    )


def _events(
    db: Database, shift_ns: int, dtypes: Mapping[str, str], selected: Mapping[str, tuple[str, ...]]
) -> dict[str, Any]:
    """Read the given columns of those tables that are there, with the times and the correlation id that all have."""
    shared = {"start_ns": "start", "end_ns": "end", "correlation": f"coalesce(correlationId, {NONE})"}
    present = {name: (*shared.values(), *own) for name, own in selected.items() if name in db.tables}
    rows = db.integers({**dict.fromkeys(shared, "int64"), **dtypes}, present)
    rows["start_ns"] += shift_ns
    rows["end_ns"] += shift_ns
    return rows


def _name(kind: str, number: int, strings: Mapping[int, str]) -> str:
    if kind == "kernel":
        return str(strings.get(number) or UNNAMED)
    return {"copy": f"memcpy {_COPIES.get(number, '')}".strip(), "graph": f"graph {number}"}.get(kind, kind)


def calls(db: Database, strings: Mapping[int, str], shift_ns: int) -> pd.DataFrame:
    selected = {f"{_PREFIX}RUNTIME": ("coalesce(globalTid, 0)", "nameId")}
    rows = _events(db, shift_ns, {"tid": "int64", "name": "int32"}, selected)
    names = looked_up(rows.pop("name"), strings)
    names = coded(names.codes, names.categories.str.replace(r"_v\d{4,}$", "", regex=True))
    pid = compact(mapped(lambda packed: (packed >> ID_BITS & ID_MASK).astype(np.int32), rows["tid"]))
    rows["tid"] &= ID_MASK
    return table(CALLS, **rows, name=names, pid=pid)


def ranges(db: Database, session: Session, source: str) -> tuple[pd.DataFrame, tuple[Caveat, ...]]:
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
    pid, unclosed = thread >> ID_BITS & ID_MASK, end == _OPEN
    last = max(int(start.max()), int(end.max()), _last_time(db, session) if unclosed.any() else _OPEN)

    created = db.rows(f"select globalTid, {domain}, {name} from NVTX_EVENTS where eventType = {_DOMAIN_CREATED}")
    known = {((packed or 0) >> ID_BITS & ID_MASK, number): label for packed, number, label in created}
    keys, first = group_ids(pid, domain_id)
    labels = [known.get((pid[row], domain_id[row]), f"domain {domain_id[row]}" * bool(domain_id[row])) for row in first]
    found = table(
        RANGES,
        start_ns=start + session.shift_ns,
        end_ns=np.where(unclosed, last, end) + session.shift_ns,
        name=decoded(result["name"]),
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


def mpi_calls(db: Database, strings: Mapping[int, str], shift_ns: int) -> pd.DataFrame:
    """Read MPI's calls as labels, each once: a call on several requests has a row for each."""
    present = [name for name in _MPI_TABLES if name in db.tables]
    if not present:
        return table(RANGES)
    wanted = "start, coalesce(end, start) end, coalesce(globalTid, 0) thread, coalesce(textId, 0) name"
    rows = db.arrays(" union ".join(f"select distinct {wanted} from {name}" for name in present))
    return table(
        RANGES,
        start_ns=rows["start"] + shift_ns,
        end_ns=rows["end"] + shift_ns,
        name=looked_up(rows["name"], strings),
        role="label",
        domain="MPI",
        pid=rows["thread"] >> ID_BITS & ID_MASK,
        tid=rows["thread"] & ID_MASK,
    )


def _last_time(db: Database, session: Session) -> int:
    """Return the end of the trace, as stored."""
    if session.window:
        return session.window[1] - session.shift_ns
    present = [_PREFIX + suffix for suffix in ("RUNTIME", "KERNEL") if _PREFIX + suffix in db.tables]
    return max((db.rows(f"select coalesce(max(end), 0) from {name}")[0][0] for name in present), default=0)
