"""rocprofv3's CSV files. Those of one process share a prefix, and together make one capture."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from tracemerge.model.capture import Capture, Clock
from tracemerge.model.columns.tables import (
    NONE,
    Ints,
    coded,
    concat,
    group_ids,
    named,
    table,
)
from tracemerge.model.errors import Caveat, TracemergeError
from tracemerge.model.hardware import Device
from tracemerge.readers import columns, rocm
from tracemerge.readers.source import Source
from tracemerge.readers.text.rows import Header, find_header, with_names
from tracemerge.readers.text.table import TextTable, read_table

_TIMES = ("Start_Timestamp", "End_Timestamp")
# Kinds of file, by their columns. The first that fits is taken. Unused ones are listed so that their rows do not pass
# for intervals or kernels.
_KINDS = (
    ("counted", ("Counter_Name", "Kernel_Name", "Dispatch_Id", *_TIMES)),
    ("unused", ("Counter_Name", "Counter_Value", "Dispatch_Id")),
    ("kernels", ("Kernel_Name", "Correlation_Id", *_TIMES)),
    ("copies", ("Direction", "Destination_Agent_Id", *_TIMES)),
    ("host", ("Domain", "Function", "Thread_Id", *_TIMES)),
    ("agents", ("Logical_Node_Id", "Agent_Type")),
    ("unused", ("Kind", "Operation", "Agent_Id", *_TIMES)),
    ("unused", ("Kind", "Graph_Exec_Id", *_TIMES)),  # a graph's kernels are listed with the others
)
_AGENT = r"\b(\d{1,4})(?:[.,]0+)?$"  # pandas and spreadsheets save 4 as 4.0
_SUFFIX = (
    r"((kernel|[a-z]+_api|regions|memory_copy|memory_allocation|scratch_memory|graph_launch|hip_event)_trace"
    r"|agent_info|(spm_)?counter_collection)"
)


def _kind(source: Source) -> tuple[str, Header] | None:
    return next(((kind, header) for kind, names in _KINDS if (header := find_header(source, with_names(*names)))), None)


def recognises(source: Source) -> bool:
    """Say whether a file has the columns of one of rocprofv3's tables."""
    return _kind(source) is not None


def run_name(path: Path) -> tuple[Path, str]:
    """Return the folder and prefix that a run's files share. Renamed files go with the others of their folder."""
    prefix = re.match(rf"(.*?){_SUFFIX}", path.name)
    return path.resolve().parent, prefix[1] if prefix else ""


def read_run(sources: Sequence[Source]) -> list[Capture]:
    """Read the files of one process into one capture."""
    tables: dict[str, list[TextTable]] = {kind: [] for kind, _ in _KINDS}
    for source in sources:
        kind, header = _kind(source) or ("unused", None)
        if kind != "unused" and len(rows := read_table(source, header, units_row=False)):
            tables[kind].append(rows)
    if not tables["kernels"]:  # a file of counters has each dispatch once for every counter
        tables["kernels"] = [_each_dispatch(rows) for rows in tables["counted"]]
    timed = [rows for kind in ("kernels", "copies", "host") for rows in tables[kind]]
    if not timed:
        raise TracemergeError(
            f"{sources[0].name} is from rocprofv3, but holds no kernels, copies or calls. "
            "Give the run's kernel_trace.csv with it, from `rocprofv3 --runtime-trace --output-format csv`."
        )
    # Rows repeat where a file lies beside its compressed copy, or was appended to itself.
    slices = [concat(list(map(_slices, tables["host"]))).drop_duplicates()] if tables["host"] else []
    known = Capture(timed[0].source, "rocprofv3-csv", clock=Clock("boottime"), **rocm.ranges_and_calls(slices))
    threads = pd.concat([known.calls[["tid", "pid"]], known.ranges[["tid", "pid"]]])
    kernels = [_kernels(rows, threads, known.calls) for rows in tables["kernels"]]
    main_pid = next((int(rows.pid.iloc[0]) for rows in (*kernels, threads) if len(rows)), 0)
    copies = [_copies(rows, main_pid, known.calls) for rows in tables["copies"]]
    work = concat([table(rocm.AMD_WORK), *kernels, *copies]).drop_duplicates()
    by_type = any(map(_numbered_by_type, (*tables["kernels"], *tables["copies"])))
    agents = {number: device for rows in tables["agents"] for number, device in _agents(rows, by_type).items()}
    caveats = [caveat for kind in tables.values() for rows in kind for caveat in rows.warnings]
    known = replace(known, warnings=(*caveats, *_warn_of_lost_labels(known.source, known.ranges)))
    return [rocm.build_capture(known, [work], agents)]


def _warn_of_lost_labels(name: str, ranges: pd.DataFrame) -> list[Caveat]:
    """Warn of ranges that are named after the function that opened them, as `rocpd convert` may leave them."""
    if not (named(ranges.name, "roctx(Thread|Process)?Range") & (ranges.role == "region")).any():
        return []
    message = (
        f"{name}: the run's ranges have lost their labels, so different ones add up under one name. "
        "Give the rocpd database that the files were converted from."
    )
    return [Caveat("unnamed_ranges", message)]


def _each_dispatch(rows: TextTable) -> TextTable:
    return rows.where(group_ids(rows.integers("Dispatch_Id"), rows.integers("Process_Id", 0))[1])


def _span(rows: TextTable) -> dict[str, Ints]:
    return {"start_ns": rows.integers(_TIMES[0], 0), "end_ns": rows.integers(_TIMES[1], 0)}


def _slices(rows: TextTable) -> pd.DataFrame:
    ids = {"pid": rows.integers("Process_Id", 0), "tid": rows.integers("Thread_Id", 0)}
    names = {"name": rows.text("Function"), "category": rows.text("Domain")}
    return pd.DataFrame({**_span(rows), **names, **ids, "correlation": rows.integers("Correlation_Id", NONE)})


def _agent(rows: TextTable, column: str) -> Ints:
    """Read agents' numbers: `1`, `Agent 1`, or `GPU 0` under --agent-index type-relative."""
    return columns.numbers_in(rows.text(column), _AGENT) if column in rows else np.full(len(rows), NONE)


def _numbered_by_type(rows: TextTable) -> bool:
    column = "Agent_Id" if "Agent_Id" in rows else "Destination_Agent_Id"
    return column in rows and bool(rows.text(column).categories.str.match("[CG]PU").any())


def _kernels(rows: TextTable, threads: pd.DataFrame, calls: pd.DataFrame) -> pd.DataFrame:
    tid = rows.integers("Thread_Id", 0)
    # There is no pid, and the main thread's id is it.
    pid = columns.look_up(threads.tid, threads.pid, tid, next(iter(threads.pid), tid.min()))
    grid, workgroup = (
        # A file of counters has only the products of x, y and z.
        [
            rows.integers(rows.first_present(f"{size}_X") or size, 0),
            *(rows.integers(f"{size}_{axis}", 1) for axis in "YZ"),
        ]
        for size in ("Grid_Size", "Workgroup_Size")
    )
    work = table(
        rocm.AMD_WORK,
        **_span(rows),
        name=rows.text("Kernel_Name"),
        device=_agent(rows, "Agent_Id" if "Agent_Id" in rows else "GPU_ID"),
        pid=rows.integers("Process_Id", 0) if "Process_Id" in rows else pid,
        stream=rows.integers("Stream_Id" if "Stream_Id" in rows else "Queue_Id", 0),
        **rocm.launch_columns(grid, workgroup),
        registers=rows.integers("VGPR_Count", 0) + rows.integers("Accum_VGPR_Count", 0),
        shared_bytes=rows.integers(rows.first_present("LDS_Block_Size") or "Group_Segment_Size", NONE),
        correlation=rows.integers("Correlation_Id", NONE),
    )
    return work.assign(correlation=_link_without_hsa(work, tid, calls))


def _link_without_hsa(work: pd.DataFrame, tid: Ints, calls: pd.DataFrame) -> Ints:
    """Link work whose HSA call was not given to the launch before it on its thread, since ids count up."""
    missing = np.flatnonzero(rocm.call_of(work, calls) == NONE)
    correlation = work.correlation.to_numpy().copy()
    if len(missing) and len(calls):
        wanted = pd.DataFrame({"tid": tid[missing], "correlation": correlation[missing], "row": missing})
        before = calls[["tid", "correlation"]].assign(id=calls.correlation, launch=named(calls.name, ".*Launch"))
        wanted, before = wanted.sort_values("correlation"), before.sort_values("correlation")
        found = pd.merge_asof(wanted, before, on="correlation", by="tid")
        found = found[found.launch.eq(True)]
        correlation[found.row] = found.id
    return correlation


def _copies(rows: TextTable, main_pid: int, calls: pd.DataFrame) -> pd.DataFrame:
    direction = rows.text("Direction")
    name = coded(direction.codes, [rocm.copy_name(text) for text in direction.categories])
    correlation = rows.integers("Correlation_Id", NONE)
    work = table(
        rocm.AMD_WORK,
        **_span(rows),
        name=name,
        kind="copy",
        device=np.where(name == "memcpy DtoH", _agent(rows, "Source_Agent_Id"), _agent(rows, "Destination_Agent_Id")),
        pid=columns.look_up(calls.correlation, calls.pid, correlation, main_pid),
        stream=rows.integers("Stream_Id", 0),
        correlation=correlation,
    )
    return work[name != "memcpy HtoH"]


def _agents(rows: TextTable, by_type: bool) -> dict[int, Device]:
    """Read the GPUs, by the number that the traces use."""
    rows = rows.where(np.asarray(rows.text("Agent_Type") == "GPU"))
    nodes = rows.integers("Logical_Node_Id")
    numbers = (np.argsort(np.argsort(nodes)) if by_type else nodes).tolist()
    names = list(map(str, rows.text("Product_Name"))) if "Product_Name" in rows else [""] * len(rows)
    buses = map(rocm.bus, rows.integers("Domain", 0).tolist(), rows.integers("Location_Id", 0).tolist())
    return {
        number: Device(pci_bus_id=bus, ordinal=number, name=name or None)
        for number, bus, name in zip(numbers, buses, names, strict=True)
    }
