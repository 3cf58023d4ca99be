"""The Chrome trace of Intel's unitrace. Its host events are named as PyTorch's are, but its kernels are not."""

import re
from typing import Any

import numpy as np
import pandas as pd

from tracemerge.model.capture import EARLIEST_UNIX_NS, Capture, Clock, Process
from tracemerge.model.columns.tables import CALLS, NONE, WORK, Ints, coded, table
from tracemerge.model.errors import TracemergeError
from tracemerge.model.hardware import Device
from tracemerge.model.options import ReadOptions
from tracemerge.readers.documents import whole_documents
from tracemerge.readers.source import Source, refusing_malformed

_KINDS = (("copy", r"(zeCommandListAppend|clEnqueue)\w*(Copy|Read|Write|Memcpy)"), ("memset", r"(ze|cl)[A-Z]\w*Fill"))
_WAITS = r"zeCommandListAppend(Barrier|WaitOnEvents|EventReset|SignalEvent|MemoryRangesBarrier)"


def read(source: Source, options: ReadOptions) -> list[Capture]:
    """Read a trace's device work and API calls."""
    with refusing_malformed(f"{source.name} is not laid out as unitrace writes it. Copy it again."):
        events = [event for document in whole_documents(source) for event in document["traceEvents"]]
        timed = [event for event in events if event.get("ph") == "X"]
        work = [event for event in timed if event.get("cat") == "gpu_op" and not re.match(_WAITS, event["name"])]
        if work:
            return [_capture(source, work, [event for event in timed if event.get("cat") == "cpu_op"])]
    raise TracemergeError(f"{source.name} is from unitrace, but holds no kernels. Add --chrome-kernel-logging.")


def _span(events: list[Any]) -> dict[str, Ints]:
    start, length = (np.asarray_chkfinite([event[key] for event in events], float) for key in ("ts", "dur"))
    whole = np.floor(start)  # a Unix time in nanoseconds is too long for a float
    start_ns = whole.astype(np.int64) * 1000 + np.rint((start - whole) * 1000).astype(np.int64)
    return {"start_ns": start_ns, "end_ns": start_ns + np.rint(length * 1000).astype(np.int64)}


def _capture(source: Source, kernels: list[Any], launches: list[Any]) -> Capture:
    pid = int(launches[0]["pid"]) if launches else 0
    device, lanes = pd.factorize(pd.Index([event["pid"] for event in kernels]))
    names = pd.Categorical([str(event["name"]) for event in kernels])
    kinds = [next((kind for kind, form in _KINDS if re.match(form, name)), "kernel") for name in names.categories]
    work = table(
        WORK,
        **_span(kernels),
        name=names,
        kind=coded(names.codes, kinds),
        device=device,
        pid=pid,
        stream=pd.factorize(pd.Index([event["tid"] for event in kernels]))[0],
        correlation=[int(event.get("args", {}).get("id", NONE)) for event in kernels],
    )
    calls = table(
        CALLS,
        **_span(launches),
        name=[str(event["name"]) for event in launches],
        pid=pid,
        tid=[int(event["tid"]) for event in launches],
        correlation=[int(event.get("id") or NONE) for event in launches],
    )
    named = re.search(rb'"(?:RANK (\d{1,9}) )?(?:HOST|DEVICE)<([\w.-]+)>', source.head)
    return Capture(
        source.name,
        "unitrace",
        host=named[2].decode() if named else None,
        clock=Clock("unix" if work.start_ns.min() > EARLIEST_UNIX_NS else "zero"),
        devices=tuple(Device(ordinal=number, vendor="intel") for number in range(len(lanes))),
        processes={pid: Process(rank=int(named[1]) if named and named[1] else None)},
        work=work,
        calls=calls,
    )
