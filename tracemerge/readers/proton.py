"""The Chrome trace of Triton's Proton. Times count from its first event, and each kernel lists its scopes."""

from typing import Any

import numpy as np
import pandas as pd

from tracemerge.model.capture import Capture, Clock, Process
from tracemerge.model.columns.tables import CALLS, RANGES, WORK, concat, table
from tracemerge.model.errors import Caveat, TracemergeError
from tracemerge.model.hardware import Device
from tracemerge.model.options import ReadOptions
from tracemerge.readers.documents import whole_documents
from tracemerge.readers.source import Source, refusing_malformed


def read(source: Source, options: ReadOptions) -> list[Capture]:
    """Read a trace. Proton's default file, a tree with no times, is refused."""
    with refusing_malformed(f"{source.name} is not laid out as Proton writes it. Copy it again."):
        events = [event for document in whole_documents(source) for event in document.get("traceEvents", [])]
        kernels = [event for event in events if event.get("cat") == "kernel" and event.get("ph") == "X"]
        if kernels:
            return [_capture(source.name, kernels)]
    raise TracemergeError(
        f'{source.name} is from Proton, but holds no times of kernels. Profile with proton.start(data="trace").'
    )


def _capture(name: str, kernels: list[Any]) -> Capture:
    # Proton writes microseconds with a decimal point. An early version wrote whole nanoseconds.
    in_ns = all(isinstance(event[key], int) for event in kernels for key in ("ts", "dur"))
    times = np.asarray_chkfinite([(event["ts"], event["dur"]) for event in kernels], float)
    start, length = np.rint(times * (1 if in_ns else 1000)).astype(np.int64).T
    stream = pd.factorize(pd.Index([f"{event.get('pid')} {event.get('tid')}" for event in kernels]))[0]
    ids = np.arange(len(kernels))
    names = [str(event["name"]) for event in kernels]
    work = table(WORK, start_ns=start, end_ns=start + length, name=names, stream=stream, correlation=ids)
    stacks = [list(map(str, event.get("args", {}).get("call_stack", [])[1:-1])) for event in kernels]
    ranges = _scopes(work, pd.DataFrame([dict(enumerate(stack)) for stack in stacks], work.index))
    message = f"{name} has whole numbers for times, and they were read as nanoseconds, as early Proton wrote them."
    return Capture(
        name,
        "proton",
        clock=Clock("zero"),
        devices=(Device(),),
        processes={0: Process()},
        work=work,
        ranges=ranges,
        calls=table(CALLS, start_ns=start, end_ns=start, name="launch", tid=stream + 1, correlation=ids),
        warnings=(Caveat("unit_assumed", f"{message} If a script saved it, give the original."),) if in_ns else (),
    )


def _scopes(work: pd.DataFrame, stacks: pd.DataFrame) -> pd.DataFrame:
    """Make a range of each stretch of a stream's kernels that share a scope. `stacks` has a column for each depth."""
    work = work.sort_values(["stream", "start_ns"])
    # A stream's kernels may overlap by a little, and its ranges must not.
    until = np.minimum(work.end_ns, work.groupby("stream").start_ns.shift(-1, fill_value=2**62))
    begins, found = work.stream != work.stream.shift(), [table(RANGES)]
    for _, scope in stacks.loc[work.index].items():
        begins |= scope != scope.shift()
        runs = work.assign(name=scope, end_ns=until)[scope.notna()].groupby(begins.cumsum())
        first = runs.first()
        found.append(
            table(RANGES, start_ns=first.start_ns, end_ns=runs.end_ns.max(), name=first["name"], tid=first.stream + 1)
        )
    return concat(found)
