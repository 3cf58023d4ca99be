"""The PyTorch profiler's JSON, as Kineto writes it on CUDA and ROCm."""

import json
import re
from collections.abc import Collection
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from tracemerge import text
from tracemerge.model import operators
from tracemerge.model.capture import EARLIEST_UNIX_NS, Capture, Clock, Process
from tracemerge.model.columns.tables import CALLS, NONE, RANGES, WORK, Flags, Ints, coded, compact, concat, table, take
from tracemerge.model.errors import Caveat, TracemergeError
from tracemerge.model.exchange import exchange_column
from tracemerge.model.hardware import Device
from tracemerge.model.options import ReadOptions
from tracemerge.model.outline import Outline
from tracemerge.readers import columns
from tracemerge.readers.chrome import EventStream, given_names, has_values, ids, nanoseconds
from tracemerge.readers.source import Source

# Categories in lower case. Before 2023 they were Kernel, Memcpy, Memset, Runtime and Operator.
_KINDS = {"kernel": "kernel", "gpu_memcpy": "copy", "memcpy": "copy", "gpu_memset": "memset", "memset": "memset"}
_CALLS = ("cuda_runtime", "cuda_driver", "runtime", "xpu_runtime", "xpu_driver")
_RANGES = ("user_annotation", "cpu_op", "operator", "python_function")
# Annotations that PyTorch puts around its own collectives, and not the user around a part of the program.
_LIBRARY = r"(nccl|gloo|mpi|ucc|xccl):"
_ARGUMENTS = [
    *((key, pa.int64()) for key in ("device", "correlation", "bytes", "Sequence number")),
    *((key, pa.int64()) for key in ("registers per thread", "shared memory")),
    *((key, pa.list_(pa.int64())) for key in ("grid", "block")),
    ("name", pa.binary()),
]
_OF_INPUTS = [*((key, pa.list_(pa.binary())) for key in ("Input type", "Concrete Inputs")), ("sizes_text", pa.binary())]
_OF_COLLECTIVES = [
    *((key, pa.int64()) for key in ("Seq", "Group size", "In msg nelems", "Out msg nelems", "Src Rank", "Dst Rank")),
    *((key, pa.binary()) for key in ("Collective name", "dtype", "Process Group Name", "Process Group Ranks")),
]
# By the start of the name that PyTorch gives a collective's type. The first match counts.
_ELEMENT_BYTES = {"Float8|Float4|Byte|Char|Bool": 1, "Half|BFloat16|Short|UInt16": 2, "Float|Int|UInt32": 4}
_ELEMENT_BYTES |= {"Double|Long|UInt64|ComplexFloat": 8, "ComplexDouble": 16}


def read(source: Source, options: ReadOptions) -> list[Capture]:
    """Read a trace's work, calls, annotations and operators."""
    stream = EventStream(source, _ARGUMENTS, [(b"Input Dims", _OF_INPUTS), (b"Collective name", _OF_COLLECTIVES)])
    blocks = list(stream.map_blocks(_sort_block))
    work, ranges, calls = (concat([getattr(block, name) for block in blocks]) for name in ("work", "ranges", "calls"))
    if not (len(work) or len(ranges) or len(calls)):
        raise TracemergeError(
            f"{source.name} holds no timed events{', and is cut off' if stream.cut_off else ''}. "
            "Profile with activities=[CPU, CUDA], and export after the profiler has stopped."
        )
    base_ns = _member(stream.outside, "baseTimeNanoseconds", int) or 0
    if not 0 < base_ns < 2**62:
        base_ns = 0
    for rows in (work, ranges, calls):
        rows["start_ns"] += base_ns
        rows["end_ns"] += base_ns
    work["pid"] = _launching_pids(work, calls, ranges)
    devices, work["device"] = _devices(stream.outside, work, calls)
    pids = columns.processes_in(work, ranges, calls)
    programs, threads = _names([name for block in blocks for name in block.names])
    rank, size = map((_member(stream.outside, "distributedInfo", dict) or {}).get, ("rank", "world_size"))
    first_ns = min(int(rows.start_ns.min()) for rows in (work, ranges, calls) if len(rows))
    edges = [edge + base_ns for block in blocks for edge in block.window_edges]
    capture = Capture(
        source.name,
        "kineto",
        host=_member(stream.outside, "host_name", str),
        clock=Clock("unix" if first_ns > EARLIEST_UNIX_NS else "zero"),
        window=(min(edges), max(edges)) if edges else None,
        devices=devices,
        processes={pid: Process(programs.get(pid), rank if isinstance(rank, int) else None) for pid in pids},
        threads={key: name for key, name in threads.items() if key[0] in pids and not name.startswith("stream")},
        work=work,
        launch_shapes=concat([block.shapes for block in blocks]),
        world_size=size if isinstance(size, int) else 0,
        ranges=ranges,
        calls=calls,
        warnings=(
            *stream.losses("Export or copy it again."),
            *_warn_of_untimed(source.name, sum(block.untimed for block in blocks)),
        ),
    )
    return [capture]


def outline(source: Source) -> Outline:
    """Outline a trace from the text before its events, which in some versions names the host."""
    header = source.head.partition(b'"traceEvents"')[0].decode(errors="replace")
    return Outline(source.name, "kineto", frozenset({"work"}), host=_member(header, "host_name", str))


def _member(outside: str, key: str, expected: type) -> Any:
    """Return one value from the text around the events. The whole is not parsed, as users' metadata may be no JSON."""
    found = re.search(rf'"{key}"\s*:\s*', outside)
    if not found:
        return None
    try:
        value, end = json.JSONDecoder(parse_float=_whole_part).raw_decode(outside, found.end())
    except (ValueError, ArithmeticError, RecursionError):
        return None
    if expected is int and isinstance(value, str) and value.isdecimal():  # tools quote what a float cannot hold
        value = int(value[:20])
    return value if isinstance(value, expected) and end < len(outside) else None  # a number can be cut short


def _whole_part(number: str) -> int:
    """Parse a number exactly, and drop any fraction that a script added. A float would round a Unix time."""
    return int(min(abs(Decimal(number)), Decimal(2**63)))


def _launching_pids(work: pd.DataFrame, calls: pd.DataFrame, ranges: pd.DataFrame) -> Ints:
    """Find the process that launched each piece of work. The work's own `pid` is its device's number."""
    pids = (calls if len(calls) else ranges).pid.value_counts().index
    if len(pids) < 2 or not len(calls):
        return np.full(len(work), pids[0] if len(pids) else 0, np.int32)
    return columns.look_up(calls.correlation, calls.pid, work.correlation, pids[0])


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
        own = None if amd else names.get(str(number))
        name = next(iter(models)) if len(models) == 1 else own
        vendor = "amd" if amd else "nvidia"
        pids = tuple(work.pid[work.device == number].unique().tolist())
        devices.append(
            Device(ordinal=number, name=name or None, vendor=None if "Intel" in str(name) else vendor, pids=pids)
        )
    return tuple(devices), positions.astype(np.int16)


def _warn_of_untimed(name: str, events: int) -> list[Caveat]:
    message = (
        f"{name}: dropped {text.count(events, 'event')} with no time, as some versions of PyTorch write. "
        "Their energy counts as untraced. Profile fewer steps, or with another version."
    )
    return [Caveat("untimed_events", message)] if events else []


class _Block(NamedTuple):
    """What one block of events holds. Times still count from the trace's base."""

    work: pd.DataFrame  # `device` is the profiler's number
    shapes: pd.DataFrame
    ranges: pd.DataFrame
    calls: pd.DataFrame
    window_edges: list[int]  # the starts and ends of the profiler's own spans
    names: list[tuple[str, int, int, str]]
    untimed: int


def _sort_block(events: pa.StructArray) -> _Block:
    written = columns.decode_names(events.field("cat"))
    category = coded(written.codes, written.categories.str.lower())
    start = nanoseconds(events.field("ts"))
    end = start + nanoseconds(events.field("dur"))
    complete = np.asarray(pc.equal(events.field("ph"), b"X").fill_null(False))

    def among(categories: Collection[str]) -> Flags:
        is_wanted = np.array([one in categories for one in category.categories], bool)
        return np.asarray(complete & take(is_wanted, category.codes, False))

    def select(categories: Collection[str]) -> tuple[pa.StructArray, pd.Categorical, dict[str, Any]]:
        rows = np.flatnonzero(among(categories) & (start > 0))
        chosen = events.take(rows)
        span = {"start_ns": start[rows], "end_ns": end[rows], "name": columns.decode_names(chosen.field("name"))}
        return chosen, category[rows], span

    on_gpu, kinds, work_span = select(_KINDS)
    work = _work(on_gpu, kinds, work_span)
    calls, _, call_span = select(_CALLS)
    links = {"pid": ids(calls, "pid"), "tid": ids(calls, "tid"), "correlation": _argument(calls, "correlation", NONE)}
    window = select(["trace"])[2]
    return _Block(
        work=work,
        shapes=_shapes(on_gpu, work),
        ranges=_ranges(*select(_RANGES)),
        calls=table(CALLS, **call_span, **links),
        window_edges=[*window["start_ns"].tolist(), *window["end_ns"].tolist()],
        names=given_names(events),
        untimed=int((among([*_KINDS, *_CALLS, *_RANGES]) & (start <= 0)).sum()),
    )


def _names(given: list[tuple[str, int, int, str]]) -> tuple[dict[int, str], dict[tuple[int, int], str]]:
    """Return the names of the processes and of the threads."""
    threads: dict[tuple[int, int], str] = {}
    for what, pid, tid, name in given:
        # A thread can be named twice, and the more telling name, such as pt_autograd_0, need not come last.
        if what == "thread_name" and "autograd" not in threads.get((pid, tid), ""):
            threads[pid, tid] = re.sub(r"^thread -?\d+ \((.*)\)$", r"\1", name)
    return {pid: name for what, pid, _, name in given if what == "process_name"}, threads


def _work(events: pa.StructArray, category: pd.Categorical, span: dict[str, Any]) -> pd.DataFrame:
    kind = coded(category.codes, [_KINDS.get(text, "kernel") for text in category.categories])
    launch = columns.launch_shape(*_extents(events, "grid"), *_extents(events, "block"))
    return table(
        WORK,
        **span,
        kind=kind,
        device=_argument(events, "device", ids(events, "pid")).clip(0, 2**15 - 1),
        stream=ids(events, "tid"),
        shape=np.where(kind == "kernel", launch, columns.transfer_shape(_argument(events, "bytes", 0))),
        correlation=_argument(events, "correlation", NONE),
        **_collectives(events),
    )


def _collectives(events: pa.StructArray) -> dict[str, Any]:
    """Give the columns `exchange` and `sequence`, from what PyTorch notes on the kernels of its collectives."""
    if not has_values(events.field("args"), "Collective name"):
        return {}
    rows = np.flatnonzero(pc.struct_field(events, ["args", "Collective name"]).is_valid())
    noted = events.take(rows)

    def words(key: str) -> "pd.Series[str]":
        return pd.Series(columns.decode_names(pc.struct_field(noted, ["args", key]).fill_null(b""))).astype(str)

    types, element_bytes = words("dtype"), np.zeros(len(rows))
    for pattern, size in reversed(_ELEMENT_BYTES.items()):
        element_bytes[types.str.match(pattern)] = size
    parts = {
        "operation": words("Collective name"),
        # Groups that were split from one parent can share a name, and several groups can have the same ranks.
        "group": (words("Process Group Name") + " " + words("Process Group Ranks").str.removeprefix("[]")).str.strip(),
        "size": _argument(noted, "Group size", 0),
        "bytes": np.maximum(_argument(noted, "In msg nelems", 0), _argument(noted, "Out msg nelems", 0))
        * element_bytes,
        "peer": _argument(noted, "Dst Rank", _argument(noted, "Src Rank", NONE)),
    }
    exchange = exchange_column(len(events), rows, pd.DataFrame(parts))
    return {"exchange": exchange, "sequence": compact(_argument(events, "Seq", NONE))}


def _shapes(events: pa.StructArray, work: pd.DataFrame) -> pd.DataFrame:
    blocks, threads = (_extents(events, key).prod(axis=0) for key in ("grid", "block"))
    keys = {"registers": "registers per thread", "shared_bytes": "shared memory", "bytes": "bytes"}
    others = {name: _argument(events, key, NONE) for name, key in keys.items()}
    return columns.launch_shapes(work, blocks=blocks, threads=threads, **others)


def _ranges(events: pa.StructArray, category: pd.Categorical, span: dict[str, Any]) -> pd.DataFrame:
    name = span["name"]
    library = np.asarray(name.categories.str.match(_LIBRARY), bool)[name.codes]
    label = library | (category != "user_annotation")
    return table(
        RANGES,
        **span,
        role=coded(label.astype(np.int8), ["region", "label"]),
        domain=coded(category.codes, ["" if text == "user_annotation" else text for text in category.categories]),
        pid=ids(events, "pid"),
        tid=ids(events, "tid"),
        sequence=_argument(events, "Sequence number", NONE),
        inputs=_inputs(events, name),
    )


def _inputs(events: pa.StructArray, name: pd.Categorical) -> pd.Categorical | str:
    """Describe operators' inputs, which a trace has with `record_shapes`."""
    if not has_values(events.field("args"), "sizes_text"):
        return ""
    sizes = pc.struct_field(events, ["args", "sizes_text"])
    types, values = (
        pc.binary_join(pc.struct_field(events, ["args", key]), b"\t") for key in ("Input type", "Concrete Inputs")
    )
    values = pc.if_else(pa.array(name.isin(operators.NEED_VALUES)), values, b"")  # others may differ in every call
    joined = columns.decode_names(pc.binary_join_element_wise(sizes, types, values, b"\n", null_handling="replace"))
    parts = [text.split("\n", 2) for text in joined.categories]
    texts = [operators.inputs_text(size, *(one.split("\t") if one else [] for one in lists)) for size, *lists in parts]
    return coded(joined.codes, texts)


def _argument(events: pa.StructArray, key: str, default: int | Ints) -> Ints:
    values = pc.struct_field(events, ["args", key])
    return np.where(values.is_valid(), values.fill_null(0), default)


def _extents(events: pa.StructArray, key: str) -> Ints:
    """Give the x, y and z of each event's grid or block, as three rows. One that is absent is 0."""
    lists = pc.struct_field(events, ["args", key])
    lengths, values = np.asarray(pc.list_value_length(lists).fill_null(0)), np.asarray(lists.flatten().fill_null(0))
    first = np.cumsum(lengths) - lengths
    return np.array([take(values, np.where(axis < lengths, first + axis, NONE), 0) for axis in range(3)])
