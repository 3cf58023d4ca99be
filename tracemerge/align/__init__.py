"""One clock for all inputs; which sensor covers which device; which range launched which work."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from tracemerge.align import clocks, devices, launches, names, regions
from tracemerge.align.hosts import by_host
from tracemerge.model.capture import Capture
from tracemerge.model.options import AlignOptions
from tracemerge.model.tables import NONE, codes_of, concat, take
from tracemerge.model.timeline import Timeline

__all__ = ["align", "by_host"]


def align(host: str | None, captures: Sequence[Capture], options: AlignOptions) -> Timeline:
    """Join one host's captures."""
    timed = clocks.synchronise(captures, options)
    matched = devices.match(_distinct_processes(timed.captures), options)
    captures = matched.captures

    first_calls = np.cumsum([0, *(len(capture.calls) for capture in captures)])
    work = concat([launches.linked(c.work, c.calls, first) for c, first in zip(captures, first_calls, strict=False)])
    if not work.start_ns.is_monotonic_increasing:
        work = work.take(np.argsort(work.start_ns.to_numpy(), kind="stable")).reset_index(drop=True)
    calls = concat([capture.calls for capture in captures])
    threads = {key: name for capture in captures for key, name in capture.threads.items()}

    ranges = concat([capture.ranges for capture in captures])
    ranges = ranges.assign(folded=names.folded(ranges.name, options.renames))
    tree = regions.grow(ranges, calls, threads)
    region, label = launches.origins(work, calls, tree)
    work = work.assign(
        short_name=names.short(work.name),
        range=region,
        path=take(tree.path, region),
        label=pd.Categorical.from_codes(take(codes_of(ranges.folded), label), dtype=ranges.folded.dtype),
    )
    return Timeline(
        host=host,
        devices=matched.devices,
        sensors=matched.sensors,
        processes={pid: process for capture in captures for pid, process in capture.processes.items()},
        threads=threads,
        work=work,
        ranges=ranges.assign(parent=tree.parent, path=tree.path),
        calls=calls,
        readings=matched.readings,
        paths=tree.paths,
        windows=_windows(captures),
        inputs=timed.inputs,
        clock_uncertainty_ns={sensor.id: timed.uncertainty_ns for sensor in matched.sensors},
        about={key: value for capture in captures for key, value in capture.about.items()},
        warnings=(
            *(caveat for capture in captures for caveat in capture.warnings),
            *timed.warnings,
            *matched.warnings,
            *tree.warnings,
        ),
    )


def _windows(captures: Sequence[Capture]) -> pd.DataFrame:
    rows = [
        (int(device), *span)
        for capture in captures
        if len(capture.work) and (span := capture.traced_span)
        for device in capture.work.device.unique()
    ]
    return pd.DataFrame(rows, columns=["device", "start_ns", "end_ns"], dtype="int64")


def _distinct_processes(captures: Sequence[Capture]) -> list[Capture]:
    """Two traces that hold one pid at one time come from different containers, so the later pid is renumbered."""
    distinct: list[Capture] = []
    taken: list[tuple[set[int], tuple[int, int]]] = []
    for number, capture in enumerate(captures):
        if len(capture.work) and (span := capture.traced_span):
            pids = set(capture.work.pid.unique().tolist())
            if any(pids & theirs and start < span[1] and span[0] < end for theirs, (start, end) in taken):
                capture = _renumbered(capture, number * 10**7)  # above any pid of Linux, and still legible
            else:
                taken.append((pids, span))
        distinct.append(capture)
    return distinct


def _renumbered(capture: Capture, shift: int) -> Capture:
    def moved(rows: pd.DataFrame) -> pd.DataFrame:
        ids = [column for column in ("pid", "tid") if column in rows]
        return rows.assign(**{column: rows[column].where(rows[column] == NONE, rows[column] + shift) for column in ids})

    return replace(
        capture,
        work=moved(capture.work),
        ranges=moved(capture.ranges),
        calls=moved(capture.calls),
        processes={pid + shift: process for pid, process in capture.processes.items()},
        threads={(pid + shift, tid + shift): name for (pid, tid), name in capture.threads.items()},
    )
