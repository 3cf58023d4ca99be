"""rocprofv3's JSON output, with one entry for each process."""

from typing import Any

import numpy as np
import pandas as pd

from tracemerge.model.capture import Capture, Clock
from tracemerge.model.columns.tables import Ints, table
from tracemerge.model.errors import TracemergeError
from tracemerge.model.hardware import Device
from tracemerge.model.options import ReadOptions
from tracemerge.readers import columns, rocm
from tracemerge.readers.documents import whole_documents
from tracemerge.readers.source import Source, refusing_malformed

_TOOL = "rocprofiler-sdk-tool"
_GPU = 2
_HOST_RECORDS = ("hip_api", "hsa_api", "marker_api", "rccl_api")


def read(source: Source, options: ReadOptions) -> list[Capture]:
    """Return one capture for each process."""
    with refusing_malformed(
        f"{source.name} is not laid out as the versions of rocprofv3 that tracemerge knows write it. "
        "Profile with `--output-format rocpd` or `csv`."
    ):
        entries = [entry for document in whole_documents(source) for entry in document[_TOOL]]
        captures = [_capture(source.name, entry) for entry in entries]
    if not (captures := [one for one in captures if one.traced_span]):
        raise TracemergeError(f"{source.name} holds no kernels or ranges. Profile with `rocprofv3 --runtime-trace`.")
    return captures


def _capture(name: str, entry: Any) -> Capture:
    pid, records = int(entry["metadata"]["pid"]), entry["buffer_records"]
    agents = [agent for agent in entry["agents"] if agent["type"] == _GPU]
    numbers = {agent["id"]["handle"]: int(agent.get("gpu_index", n)) for n, agent in enumerate(agents)}
    devices = {
        numbers[agent["id"]["handle"]]: Device(
            pci_bus_id=rocm.bus(agent.get("domain", 0), agent.get("location_id", 0)),
            ordinal=numbers[agent["id"]["handle"]],
            name=agent.get("product_name") or None,
        )
        for agent in agents
    }
    slices = [_slices(entry, records[kind], pid) for kind in _HOST_RECORDS if records.get(kind)]
    host = str(entry["metadata"].get("node", {}).get("hostname") or "") or None
    known = Capture(name, "rocprofv3-json", host, Clock("boottime"), **rocm.ranges_and_calls(slices))
    kernels = _kernels(entry, records.get("kernel_dispatch", []), numbers)
    copies = _copies(entry, records.get("memory_copy", []), numbers)
    return rocm.build_capture(known, [rows.assign(pid=np.int32(pid)) for rows in (kernels, copies)], devices)


def _field(records: list[Any], *path: str) -> Ints:
    """Take one number from each record, or 0 where a version lacks it."""
    for key in path[:-1]:
        records = [record.get(key, {}) for record in records]
    return np.array([record.get(path[-1], 0) for record in records], np.int64)


def _common(records: list[Any]) -> dict[str, Ints]:
    times = {f"{edge}_ns": _field(records, f"{edge}_timestamp") for edge in ("start", "end")}
    return times | {"correlation": _field(records, "correlation_id", "internal")}


def _operations(entry: Any, records: list[Any]) -> list[str]:
    kinds = entry["strings"]["buffer_records"] if records else []
    return [kinds[record["kind"]]["operations"][record["operation"]] for record in records]


def _slices(entry: Any, records: list[Any], pid: int) -> pd.DataFrame:
    rows, strings = _common(records), entry["strings"]
    labels = {label["key"]: label["value"] for label in strings.get("marker_api", [])}
    names = map(labels.get, rows["correlation"].tolist(), _operations(entry, records))
    category = pd.Categorical([strings["buffer_records"][record["kind"]]["kind"] for record in records])
    ids = {"pid": pid, "tid": _field(records, "thread_id")}
    return pd.DataFrame({**rows, "name": pd.Categorical(list(names)), "category": category, **ids})


def _kernels(entry: Any, records: list[Any], numbers: dict[int, int]) -> pd.DataFrame:
    names = {
        symbol["kernel_id"]: symbol.get("formatted_kernel_name") or symbol["kernel_name"].removesuffix(".kd")
        for symbol in entry["kernel_symbols"]
    }
    launches = [record["dispatch_info"] for record in records]
    grid, workgroup = ([_field(launches, size, axis) for axis in "xyz"] for size in ("grid_size", "workgroup_size"))
    return table(
        rocm.AMD_WORK,
        **_common(records),
        name=columns.names_by_id(_field(launches, "kernel_id"), names),
        device=[numbers[launch["agent_id"]["handle"]] for launch in launches],
        stream=_field(records, "stream_id", "handle"),
        **rocm.launch_columns(grid, workgroup),
        shared_bytes=_field(launches, "group_segment_size"),
    )


def _copies(entry: Any, records: list[Any], numbers: dict[int, int]) -> pd.DataFrame:
    ends = [[record[f"{end}_agent_id"]["handle"] for end in ("dst", "src")] for record in records]
    devices = [next((numbers[agent] for agent in agents if agent in numbers), None) for agents in ends]
    records = [record for record, device in zip(records, devices, strict=True) if device is not None]
    return table(
        rocm.AMD_WORK,
        **_common(records),
        **rocm.copy_columns(pd.Categorical(_operations(entry, records)), _field(records, "bytes")),
        device=[device for device in devices if device is not None],
        stream=_field(records, "stream_id", "handle"),
    )
