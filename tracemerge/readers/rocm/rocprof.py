"""The legacy rocprof's results: its CSV, its database and its Chrome trace, which hold the same tables."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from tracemerge import text
from tracemerge.model.capture import Capture, Clock
from tracemerge.model.columns.tables import NONE, Ints, coded, concat, named, table
from tracemerge.model.errors import Caveat, TracemergeError
from tracemerge.model.options import ReadOptions
from tracemerge.readers import columns, rocm
from tracemerge.readers.database import open_database
from tracemerge.readers.documents import whole_documents
from tracemerge.readers.source import SQLITE, Source, refusing_malformed
from tracemerge.readers.text.rows import find_header, with_names
from tracemerge.readers.text.table import read_table

_NAMES = ("KernelName", "Name")
_NUMBERS = (
    *("BeginNs", "EndNs", "DispatchNs", "CompleteNs", "Index", "pid", "tid"),
    *("gpu-id", "dev-id", "queue-id", "stream-id", "grd", "wgr"),
)
_HOST = {"HIP": "hip_api", "HSA": "hsa_api", "rocTX": "roctx"}  # tables, and their categories
_TABLES = ("KERN", "OPS", "COPY", *_HOST)
_PROCESSES = {"0": "rocTX", "1": "COPY", "2": "HIP", "3": "HSA"}  # of the Chrome trace. From 6 on they are GPUs
_JSON = re.compile(rb'\W*"traceEvents"')
_SKEW_NS = 10**6
Tables = Mapping[str, pd.DataFrame]  # each has `name`, and those of _NUMBERS that the file has


def recognises(source: Source) -> bool:
    """Say whether a file has legacy rocprof's tables or columns."""
    if source.head.startswith(SQLITE):
        with open_database(source) as db:
            return any({"BeginNs", "KernelName"} & db.columns(name) for name in _TABLES)
    if _JSON.match(source.head):
        return True
    if any(find_header(source, with_names("KernelName", "BeginNs", own)) for own in ("queue-index", "DispatchNs")):
        return True
    # In another spelling, these alone may be a later rocprof's columns, or those of anyone's intervals.
    return any(find_header(source, {"kernelname", *own}.issubset) for own in (("gpu_id", "queue_id"), ("beginns",)))


def read(source: Source, options: ReadOptions) -> list[Capture]:
    """Read any of the three forms into one capture."""
    caveats: list[Caveat] = []
    if source.head.startswith(SQLITE):
        form, tables = "db", _from_database(source)
    elif _JSON.match(source.head):
        form, tables = "json", _from_json(source)
    else:
        form, tables = "csv", _from_csv(source, caveats)
    tables = {name: rows for name, rows in tables.items() if len(rows) and {"BeginNs", "EndNs"} <= set(rows)}
    if not tables:
        raise TracemergeError(
            f"{source.name} is from rocprof, but holds no times. Profile with --hip-trace or --timestamp on."
        )
    slices = [_slices(tables[name], category) for name, category in _HOST.items() if name in tables]
    parts = [_work(tables[name], name) for name in ("OPS", "COPY") if name in tables]
    if "KERN" in tables:  # HSA's view of the kernels, of which OPS is HIP's
        kernels = _on_host_clock(source.name, tables["KERN"], caveats)
        ids = np.arange(len(kernels)) + 2**32  # apart from those of the calls
        parts = [_work(kernels.assign(Index=ids), "KERN"), *(part[part.kind != "kernel"] for part in parts)]
        if "DispatchNs" in kernels:
            launches = kernels.assign(BeginNs=kernels.DispatchNs, EndNs=kernels.DispatchNs, Index=ids)
            slices.append(_slices(launches.assign(name=pd.Categorical(["dispatch"] * len(kernels))), "hip_api"))
    work = concat([table(rocm.AMD_WORK), *parts])
    placed = work.device[work.device != NONE].unique()
    if len(placed) == 1:
        work["device"] = placed[0]
    elif len(placed) and (lost := work.device == NONE).any():
        message = (
            f"{source.name} does not say which GPU made {text.count(int(lost.sum()), 'transfer')}, so they get no "
            "energy. Profile with --hip-trace."
        )
        caveats.append(Caveat("unplaced_copies", message))
        work = work[~lost].reset_index(drop=True)
    on_host = rocm.ranges_and_calls(slices)
    known = Capture(source.name, f"rocprof-{form}", clock=Clock("boottime"), warnings=tuple(caveats), **on_host)
    return [rocm.build_capture(known, [work])]


def _from_csv(source: Source, caveats: list[Caveat]) -> Tables:
    rows = read_table(source, find_header(source, with_names("KernelName")), units_row=False, loose="KernelName")
    found = {name: rows.integers(name, 0) for name in _NUMBERS if name in rows}
    caveats += rows.warnings
    return {"KERN": pd.DataFrame({"name": rows.text("KernelName"), **found})}


def _from_database(source: Source) -> Tables:
    tables = {}
    with open_database(source) as db:
        for name in _TABLES:
            present = db.columns(name)
            if "BeginNs" in present and (label := next((one for one in _NAMES if one in present), None)):
                wanted = [one for one in _NUMBERS if one in present]
                cells = ", ".join(f'cast(coalesce("{one}", 0) as integer) "{one}"' for one in wanted)
                rows = db.arrow(f"select cast(coalesce({label}, '') as text) label, {cells} from {name}")
                found = {one: np.asarray(rows[one], np.int64) for one in wanted}
                tables[name] = pd.DataFrame({"name": columns.decode_names(rows["label"]), **found})
    return tables


def _from_json(source: Source) -> Tables:
    with refusing_malformed(f"{source.name} is not laid out as rocprof writes it. Give its results.db."):
        events = [event for document in whole_documents(source) for event in document["traceEvents"]]
        grouped: dict[str, list[Any]] = {}
        for event in events:
            if event.get("ph") == "X":
                device = "KERN" if "KernelName" in event["args"] else "OPS"
                grouped.setdefault(_PROCESSES.get(str(event["pid"]), device), []).append(event)
        tables = {name: _json_table(found) for name, found in grouped.items()}
        _link(tables, [event for event in events if event.get("cat") == "DataFlow"])
    return tables


def _json_table(events: list[Any]) -> pd.DataFrame:
    present = [name for name in _NUMBERS if name in events[0]["args"]]
    found = {name: np.array([event["args"].get(name, 0) for event in events], np.int64) for name in present}
    found |= {
        name: np.array([event[key] for event in events], np.int64) for name, key in (("us", "ts"), ("lane", "pid"))
    }
    return pd.DataFrame({"name": pd.Categorical([str(event["name"]) for event in events]), **found})


def _link(tables: dict[str, pd.DataFrame], flows: list[Any]) -> None:
    """Give work its call's `Index`, which the trace leaves out. An arrow runs from within the call to the work."""
    if "HIP" not in tables:
        return
    calls = tables["HIP"] = tables["HIP"].assign(Index=np.arange(len(tables["HIP"])))
    arrows = pd.DataFrame(flows, columns=["ph", "id", "pid", "tid", "ts"]).astype({"ts": "int64", "tid": "int64"})
    tails = arrows[(arrows.ph == "s") & (arrows.pid == 2)].rename(columns={"ts": "us"}).sort_values("us")
    tails = pd.merge_asof(tails, calls[["us", "tid", "Index"]].sort_values("us"), on="us", by="tid")
    heads = arrows[arrows.ph == "t"].merge(tails[["id", "Index"]].dropna(), on="id").drop_duplicates(["pid", "ts"])
    index = heads.set_index(["pid", "ts"]).Index
    for name in tables.keys() & {"OPS", "COPY"}:
        at = pd.MultiIndex.from_frame(tables[name][["lane", "us"]])
        tables[name]["Index"] = index.reindex(at).fillna(NONE).to_numpy(np.int64)


def _numbers(rows: pd.DataFrame, *names: str, absent: int = 0) -> Ints:
    return next((rows[name].to_numpy() for name in names if name in rows), np.full(len(rows), absent))


def _slices(rows: pd.DataFrame, category: str) -> pd.DataFrame:
    marks = (rows.EndNs - rows.BeginNs == 1) & (category == "roctx")
    return pd.DataFrame(
        {
            "start_ns": rows.BeginNs,
            "end_ns": rows.EndNs.mask(marks, rows.BeginNs),
            "name": rows["name"],
            "category": coded(np.zeros(len(rows), np.int8), [category]),
            "pid": _numbers(rows, "pid"),
            "tid": _numbers(rows, "tid"),
            "correlation": _numbers(rows, "Index", absent=NONE) if category == "hip_api" else NONE,
        }
    )


def _work(rows: pd.DataFrame, kind: str) -> pd.DataFrame:
    rows = rows[~named(rows["name"], "<barrier|(Marker|Barrier)$|CopyHostToHost")]
    names = [re.sub(r'^"|( \[clone \.kd\]|\.kd)?"?$', "", name) for name in rows["name"].cat.categories]
    usual = "copy" if kind == "COPY" else "kernel"
    kinds = ["memset" if name == "FillBuffer" else usual for name in names]
    codes = rows["name"].cat.codes.to_numpy()
    ones = np.ones(len(rows), np.int64)  # it gives only the products of x, y and z
    grid, workgroup = ([_numbers(rows, name), ones, ones] for name in ("grd", "wgr"))
    linked = kind == "KERN" or "dev-id" in rows  # HSA's copies are numbered by themselves
    return table(
        rocm.AMD_WORK,
        start_ns=rows.BeginNs,
        end_ns=rows.EndNs,
        name=coded(codes, [rocm.copy_name(name) if kind == "COPY" else name for name in names]),
        kind=coded(codes, kinds),
        device=_numbers(rows, "gpu-id", "dev-id", absent=NONE),
        pid=_numbers(rows, "pid"),
        stream=_numbers(rows, "stream-id", "queue-id"),
        **rocm.launch_columns(grid, workgroup),
        correlation=_numbers(rows, "Index", absent=NONE) if linked else NONE,
    )


def _on_host_clock(source: str, kernels: pd.DataFrame, caveats: list[Caveat]) -> pd.DataFrame:
    """Move kernels that lie outside the host's times of their dispatch and completion, as they may with counters."""
    if not {"DispatchNs", "CompleteNs"} <= set(kernels) or not (timed := kernels[kernels.CompleteNs > 0]).size:
        return kernels
    if max((timed.DispatchNs - timed.BeginNs).median(), (timed.EndNs - timed.CompleteNs).median()) < _SKEW_NS:
        return kernels
    shift_ns = int((timed.CompleteNs - timed.EndNs).min())
    if (timed.DispatchNs - timed.BeginNs - shift_ns).median() > _SKEW_NS:
        raise TracemergeError(
            f"{source}: no shift puts the kernels between the times at which the host dispatched them and saw them "
            "complete, so their clock is unknown. Profile without counters."
        )
    message = (
        f"{source}: the kernels lie {text.seconds(abs(shift_ns) / 1e9)} from the times at which the host saw them "
        "complete, and were moved there. Profile without counters for times that need no correction."
    )
    caveats.append(Caveat("times_assumed", message, "moved"))
    return kernels.assign(BeginNs=kernels.BeginNs + shift_ns, EndNs=kernels.EndNs + shift_ns)
