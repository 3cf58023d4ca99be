"""The CSV reports of `nsys stats`. Those of one run share a prefix, and together make one capture."""

import math
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from tracemerge.model.capture import Capture, Clock
from tracemerge.model.columns.tables import CALLS, NONE, RANGES, WORK, Ints, coded, concat, table
from tracemerge.model.errors import TracemergeError
from tracemerge.model.hardware import Device
from tracemerge.readers import columns
from tracemerge.readers.source import Source
from tracemerge.readers.text.rows import find_header, with_names
from tracemerge.readers.text.table import TextTable, read_table

_KINDS = {
    "work": {"corrid", "grdx", "name"},
    "calls": {"corrid", "result", "tid", "name"},
    "ranges": {"rangestack", "lvl", "nametree", "tid", "name"},
}
_TRANSFERS = {"copy": r"\[CUDA (Unified Memory )?memcpy", "memset": r"\[CUDA (Unified Memory )?memset"}
_EXTENTS = ("grdx", "grdy", "grdz", "blkx", "blky", "blkz")
_ONLY_NSYS = {
    "pid",
    "tid",
    "stddev_ns",
    "stddev_mb",
    "rangestack",
}  # columns that, with a report's name, show a file to be one
_REPORT = (
    r"_?((cuda|nvtx|osrt|mpi|um|openmp|openacc|opengl|vulkan|ucx|syscall)_\w*(trace|sum)(_\w+)?"
    r"|gpu\w*(trace|sum)|cudaapi(trace|sum)|nvtx[a-z]*(trace|sum)|kernexec(trace|sum)|osrtsum)\.[ct]sv"
)


def _column(keys: Sequence[str], word: str) -> str | None:
    return next((key for key in keys if re.fullmatch(rf"{word}(_\w{{1,4}})?", key)), None)


def _kind(source: Source) -> str | None:
    """Tell a report by its columns. An unused one is known by its name, so that its rows do not pass for work."""
    for kind, needed in _KINDS.items():
        if (header := find_header(source, with_names(*needed))) and _column(header.keys, "start"):
            return kind
    if re.search(_REPORT, source.original.name) and find_header(source, lambda keys: bool(_ONLY_NSYS & set(keys))):
        return "unused"
    return None


def recognises(source: Source) -> bool:
    """Say whether a file is a report of `nsys stats`."""
    return _kind(source) is not None


def run_name(path: Path) -> str:
    """Return the path of a report's export, without the suffix. Renamed reports go by their folder."""
    prefix = re.match(rf"(.*?){_REPORT}", path.name)
    return f"{path.resolve().parent}/{prefix[1] if prefix else ''}"


def read_run(sources: Sequence[Source]) -> list[Capture]:
    """Read the reports of one run into one capture."""
    tables: dict[str, list[TextTable]] = {kind: [] for kind in _KINDS}
    for source in sources:
        if (kind := _kind(source)) in _KINDS and len(rows := _table(source, _KINDS[kind])):
            tables[kind].append(rows)
    if not tables["work"]:
        raise TracemergeError(
            f"{sources[0].name} is a report of `nsys stats` that holds no GPU work. Give the run's .sqlite or "
            ".nsys-rep, or add the report cuda_gpu_trace."
        )
    if several := next((found for found in tables.values() if len(found) > 1), None):
        raise TracemergeError(
            f"{several[0].source} and {several[1].source} are the same report of `nsys stats`. If they are of "
            "different runs, name each as nsys does, such as RUN_cuda_gpu_trace.csv. Otherwise give only one."
        )
    calls = concat([table(CALLS), *(_calls(rows) for rows in tables["calls"])])
    ranges = concat([table(RANGES), *(_ranges(rows) for rows in tables["ranges"])])
    (listed,) = tables["work"]
    work, devices = _work(listed, calls)
    capture = Capture(
        listed.source,
        "nsys-stats",
        clock=Clock("zero"),
        devices=devices,
        processes=columns.processes_in(work, ranges, calls),
        work=work,
        launch_shapes=_shapes(listed, work),
        ranges=ranges,
        calls=calls,
        warnings=tuple(caveat for kind in tables.values() for rows in kind for caveat in rows.warnings),
    )
    return [capture]


def _table(source: Source, columns: set[str]) -> TextTable:
    return read_table(source, find_header(source, with_names(*columns)), loose="name")


def _span(rows: TextTable) -> dict[str, Ints]:
    start, length = (rows.times(_column(rows.header.keys, word) or word).ns for word in ("start", "duration"))
    return {"start_ns": start, "end_ns": start + length}


def _calls(rows: TextTable) -> pd.DataFrame:
    ids = {"pid": rows.integers("pid"), "tid": rows.integers("tid"), "correlation": rows.integers("corrid", NONE)}
    return table(CALLS, **_span(rows), name=rows.text("name"), **ids)


def _ranges(rows: TextTable) -> pd.DataFrame:
    names = rows.text("name")  # each begins with its domain and a colon, and the default domain has no name
    name = coded(names.codes, [text.removeprefix(":") for text in names.categories])
    return table(RANGES, **_span(rows), name=name, pid=rows.integers("pid"), tid=rows.integers("tid"))


def _work(rows: TextTable, calls: pd.DataFrame) -> tuple[pd.DataFrame, tuple[Device, ...]]:
    names = rows.text("name")
    kinds = [
        next((kind for kind, pattern in _TRANSFERS.items() if re.match(pattern, name)), "kernel")
        for name in names.categories
    ]
    listed = rows.text("device") if "device" in rows else coded(np.zeros(len(rows), np.int8), [""])
    described = [re.fullmatch(r"(.*?) ?(?:\((\d{1,4})\))?", text) for text in listed.categories]
    devices = tuple(
        Device(ordinal=int(one[2]) if one[2] else None, name=one[1] or None, vendor="nvidia")
        for one in described
        if one
    )
    # The report names no process, so an id that several processes use links to none.
    known = calls.drop_duplicates(["pid", "correlation"]).drop_duplicates("correlation", keep=False)
    correlation = rows.integers("corrid", NONE)
    work = table(
        WORK,
        **_span(rows),
        name=names,
        kind=coded(names.codes, kinds),
        device=listed.codes,
        pid=columns.look_up(known.correlation, known.pid, correlation, calls.pid.iloc[0] if len(calls) else 0),
        stream=rows.integers("strm", 0),
        shape=columns.launch_shape(*(rows.integers(name, 0) for name in _EXTENTS)),
        correlation=np.where(np.isin(correlation, known.correlation), correlation, NONE),
    )
    return work, devices


def _shapes(rows: TextTable, work: pd.DataFrame) -> pd.DataFrame:
    """Describe the launches. Sizes in bytes are left out, since the report rounds them to kilobytes."""
    blocks, threads = (math.prod(rows.integers(name, 0) for name in names) for names in (_EXTENTS[:3], _EXTENTS[3:]))
    return columns.launch_shapes(work, blocks=blocks, threads=threads, registers=rows.integers("reg_trd", 0))
