"""Turn the events of XLA's profiler into a capture."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from tracemerge import text
from tracemerge.model.capture import Capture, Process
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
    group_ids,
    named,
    table,
)
from tracemerge.model.errors import Caveat, TracemergeError
from tracemerge.model.hardware import Device
from tracemerge.readers import columns

EVENTS: Schema = {
    "start_ns": ("int64", None),
    "end_ns": ("int64", None),
    "name": ("category", None),
    "gpu": ("int16", NONE),  # the profiler's number, or NONE on the host
    "line": ("int64", 0),  # a stream or a thread
    "correlation": ("int64", NONE),
    "details": ("category", ""),  # as in `grid:2,66,1 block:384,1,1`, or `size:4096`
    "scope": ("category", ""),
    "in_graph": ("bool", False),
    "from_xla": ("bool", False),  # it names the source file that wrote it
}
GPU_PLANE, HOST_PLANE = re.compile(r"/device:GPU:(\d{1,4})\b"), re.compile("/host:CPU")
STREAM = "Stream #"  # a GPU's other lines repeat the same time as programs, operations and steps
DETAILS = ("kernel_details", "memcpy_details", "Memset_details", "memset_details")
_SIZE = r"\b(?:size|num_bytes):(\d{1,18})"
_PROGRAM = r"PjitFunction\(|.*:XLA GPU module$"
# A trace does not say which annotations are the user's. These are the runtime's, with all that lies inside them.
_RUNTIME = (
    rf"{_PROGRAM}|(\[\d+\] )?[A-Z]\w+::\w|(Pjit|Pmap|PjRt|PJRT|Xla|XLA)|(cu|cuda|hip)[A-Z]|<UNKNOWN>|BUFFER_FLUSH"
    r"|Wait for (donation|usage) holds|Memory(De)?[Aa]llocation|(Batched)?DevicePut|np\.asarray\(jax|shard_args?$"
)


def capture(
    known: Capture, events: pd.DataFrame, threads: Mapping[int, str], pid: int, models: Mapping[int, str]
) -> Capture:
    """Complete what is `known` of a file. `threads` and `models` name the host's lines and the GPUs."""
    on_gpu, on_host = events[events.gpu != NONE], events[(events.gpu == NONE) & (events.end_ns > events.start_ns)]
    if not len(on_gpu):
        raise TracemergeError(
            f"{known.source} is a trace of XLA's profiler with no work on a GPU. Check that JAX ran on one, and call "
            "block_until_ready before the profiler stops."
        )
    is_call = (on_host.correlation != NONE).to_numpy()
    role = _roles(on_host, is_call)
    # The profiler's ids of threads are not the system's. That with the most annotations is taken for the main one.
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
        warnings=(*known.warnings, *_without_scopes(on_gpu, known.source)),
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
    kind = np.select([named(name, prefix) for prefix in prefixes.values()], [1, 2, 3], 0)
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


def _without_scopes(work: pd.DataFrame, source: str) -> list[Caveat]:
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
