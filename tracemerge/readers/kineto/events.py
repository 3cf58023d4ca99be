"""From parsed events to a capture's tables. Times are still relative to the trace's base."""

import math
import re
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from tracemerge.model import operators
from tracemerge.model.columns.tables import CALLS, NONE, RANGES, WORK, Ints, coded, table
from tracemerge.readers import columns

# Categories in lower case. Before 2023 they were Kernel, Memcpy, Memset, Runtime and Operator.
_KINDS = {"kernel": "kernel", "gpu_memcpy": "copy", "memcpy": "copy", "gpu_memset": "memset", "memset": "memset"}
_CALLS = ("cuda_runtime", "cuda_driver", "runtime", "xpu_runtime", "xpu_driver")
_ROLES = {"user_annotation": "region", "cpu_op": "label", "operator": "label", "python_function": "label"}
# Annotations that PyTorch puts around its own collectives, and not the user around a part of the program.
_LIBRARY = r"(nccl|gloo|mpi|ucc|xccl):"
_LATEST_US = 4 * 10**15


@dataclass
class Events:
    work: list[pd.DataFrame] = field(default_factory=list)  # `device` is the profiler's number
    shapes: list[pd.DataFrame] = field(default_factory=list)
    ranges: list[pd.DataFrame] = field(default_factory=list)
    calls: list[pd.DataFrame] = field(default_factory=list)
    windows: list[tuple[int, int]] = field(default_factory=list)
    processes: dict[int, str] = field(default_factory=dict)
    threads: dict[tuple[int, int], str] = field(default_factory=dict)
    untimed: int = 0

    @classmethod
    def of(cls, block: pa.StructArray) -> "Events":
        """Sort one block of parsed events into tables."""
        own = cls()
        own._read_names(block.filter(pc.equal(block.field("ph"), b"M")))
        found = columns.decoded(block.field("cat"))
        category = coded(found.codes, found.categories.str.lower())
        start, length = nanoseconds(block.field("ts")), nanoseconds(block.field("dur"))
        complete = np.asarray(pc.equal(block.field("ph"), b"X").fill_null(False))
        timed = complete & (start > 0)
        spans = timed & (category == "trace")
        own.windows += zip(start[spans].tolist(), (start + length)[spans].tolist(), strict=True)
        for wanted, build, parts in (
            (_KINDS, _work, own.work),
            (_ROLES, _ranges, own.ranges),
            (_CALLS, _calls, own.calls),
        ):
            among = complete & category.isin(list(wanted))
            own.untimed += int((among & ~timed).sum())
            if len(rows := np.flatnonzero(among & timed)):
                chosen = block.take(rows)
                span = {"start_ns": start[rows], "end_ns": (start + length)[rows]}
                parts.append(build(chosen, category[rows], columns.decoded(chosen.field("name")), span))
                if build is _work:
                    own.shapes.append(_shapes(chosen, parts[-1]))
        return own

    def add(self, later: "Events") -> None:
        self.work += later.work
        self.shapes += later.shapes
        self.ranges += later.ranges
        self.calls += later.calls
        self.windows += later.windows
        self.processes |= later.processes
        self.untimed += later.untimed
        for key, name in later.threads.items():
            self._name_thread(key, name)

    def _read_names(self, events: pa.StructArray) -> None:
        keys = zip(ids(events, "pid").tolist(), ids(events, "tid").tolist(), strict=True)
        names = pc.struct_field(events, ["args", "name"]).to_pylist()
        for what, (pid, tid), name in zip(events.field("name").to_pylist(), keys, names, strict=True):
            text = (name or b"").decode(errors="replace").strip()
            if what == b"process_name" and text:
                self.processes[pid] = text
            elif what == b"thread_name" and text:
                self._name_thread((pid, tid), re.sub(r"^thread -?\d+ \((.*)\)$", r"\1", text))

    def _name_thread(self, key: tuple[int, int], name: str) -> None:
        # A thread can be named twice, and the later name, such as pt_autograd_0, need not come last.
        if "autograd" not in self.threads.get(key, ""):
            self.threads[key] = name


def _work(
    events: pa.StructArray, category: pd.Categorical, name: pd.Categorical, span: dict[str, Ints]
) -> pd.DataFrame:
    kind = coded(category.codes, [_KINDS.get(text, "kernel") for text in category.categories])
    launch = columns.launch_shape(*(_extent(events, key, axis) for key in ("grid", "block") for axis in range(3)))
    return table(
        WORK,
        **span,
        name=name,
        kind=kind,
        device=_argument(events, "device", ids(events, "pid")).clip(0, 2**15 - 1),
        stream=ids(events, "tid"),
        shape=np.where(kind == "kernel", launch, columns.transfer_shape(_argument(events, "bytes", 0))),
        correlation=_argument(events, "correlation", NONE),
    )


def _shapes(events: pa.StructArray, work: pd.DataFrame) -> pd.DataFrame:
    blocks, threads = (math.prod(_extent(events, key, axis) for axis in range(3)) for key in ("grid", "block"))
    keys = {"registers": "registers per thread", "shared_bytes": "shared memory", "bytes": "bytes"}
    others = {name: _argument(events, key, NONE) for name, key in keys.items()}
    return columns.launch_shapes(work, blocks=blocks, threads=threads, **others)


def _ranges(
    events: pa.StructArray, category: pd.Categorical, name: pd.Categorical, span: dict[str, Ints]
) -> pd.DataFrame:
    library = np.asarray(name.categories.str.match(_LIBRARY), bool)[name.codes]
    label = library | (category != "user_annotation")
    return table(
        RANGES,
        **span,
        name=name,
        role=coded(label.astype(np.int8), ["region", "label"]),
        domain=coded(category.codes, ["" if text == "user_annotation" else text for text in category.categories]),
        pid=ids(events, "pid"),
        tid=ids(events, "tid"),
        sequence=_argument(events, "Sequence number", NONE),
        inputs=_inputs(events, name),
    )


def _inputs(events: pa.StructArray, name: pd.Categorical) -> pd.Categorical | str:
    """Describe operators' inputs, which a trace has with `record_shapes`."""
    sizes = pc.struct_field(events, ["args", "sizes_text"])
    if sizes.null_count == len(sizes):
        return ""
    types, values = (
        pc.binary_join(pc.struct_field(events, ["args", key]), b"\t") for key in ("Input type", "Concrete Inputs")
    )
    values = pc.if_else(pa.array(name.isin(operators.NEED_VALUES)), values, b"")  # others may differ in every call
    joined = columns.decoded(pc.binary_join_element_wise(sizes, types, values, b"\n", null_handling="replace"))
    parts = [text.split("\n", 2) for text in joined.categories]
    texts = [operators.inputs_text(size, *(one.split("\t") * bool(one) for one in lists)) for size, *lists in parts]
    return coded(joined.codes, texts)


def _calls(
    events: pa.StructArray, category: pd.Categorical, name: pd.Categorical, span: dict[str, Ints]
) -> pd.DataFrame:
    correlation = _argument(events, "correlation", NONE)
    return table(CALLS, **span, name=name, pid=ids(events, "pid"), tid=ids(events, "tid"), correlation=correlation)


def nanoseconds(microseconds: pa.Array) -> Ints:
    """Convert microseconds exactly. A time that is absent, or too large to be one, is 0."""
    thousandths = pc.round(microseconds, 3).cast(pa.decimal128(38, 3)).fill_null(0)
    words = np.frombuffer(thousandths.buffers()[1] or b"", np.int64).reshape(-1, 2)
    low, high = words[thousandths.offset :][: len(thousandths)].T
    return np.where((high == low >> 63) & (np.abs(low) < _LATEST_US * 1000), low, 0)


def ids(events: pa.StructArray, key: str) -> Ints:
    """Read pids or tids. Older versions write a thread as "25738" and a stream as "stream 7"."""
    numbers: Ints = events.field(key).fill_null(0).to_numpy()
    if events.field(f"{key}_text").null_count == len(events):
        return numbers
    return numbers + columns.numbers_in(columns.decoded(events.field(f"{key}_text")), r"-?\d{1,18}$", 0)


def _argument(events: pa.StructArray, key: str, default: int | Ints) -> Ints:
    values = pc.struct_field(events, ["args", key])
    return np.where(values.is_valid(), values.fill_null(0), default)


def _extent(events: pa.StructArray, key: str, axis: int) -> Ints:
    lists = pc.list_slice(pc.struct_field(events, ["args", key]), axis, axis + 1)
    sizes = np.zeros(len(events), np.int64)
    sizes[np.asarray(pc.list_parent_indices(lists))] = lists.flatten().fill_null(0)
    return sizes
