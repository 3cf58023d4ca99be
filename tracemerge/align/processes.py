"""Join what several files say about a host's processes."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePath

import pandas as pd

from tracemerge.model.capture import Capture, Process
from tracemerge.model.columns.tables import NONE, distinct

_PID_SHIFT, _MOST_SHIFTS = 10**7, 200  # above any pid of Linux, still legible, and within 32 bits
_RANK_IN_PATH = re.compile(r".*(?<![a-z])rank[-_]?(\d{1,7})(?!\d)", re.IGNORECASE)


def with_distinct_pids(captures: Sequence[Capture]) -> list[Capture]:
    """Renumber the later of two traces that hold one pid at one time: they come from different containers."""
    found = list(captures)
    traces = [file for file, capture in enumerate(captures) if len(capture.work)]
    if len(traces) < 2:
        return found
    taken: list[tuple[set[int], int, int]] = []  # each trace's pids, start and end
    shifts = 0
    for file in traces:
        work = captures[file].work
        pids, start_ns, end_ns = set(distinct(work.pid)), int(work.start_ns.min()), int(work.end_ns.max())
        if any(pids & theirs and since < end_ns and start_ns < until for theirs, since, until in taken):
            shifts = shifts % _MOST_SHIFTS + 1
            found[file] = _shift_ids(captures[file], shifts * _PID_SHIFT)
        else:
            taken.append((pids, start_ns, end_ns))
    return found


def _shift_ids(capture: Capture, shift: int) -> Capture:
    def in_table(rows: pd.DataFrame) -> pd.DataFrame:
        ids = [column for column in ("pid", "tid") if column in rows]
        return rows.assign(**{column: rows[column].where(rows[column] == NONE, rows[column] + shift) for column in ids})

    return replace(
        capture,
        work=in_table(capture.work),
        ranges=in_table(capture.ranges),
        calls=in_table(capture.calls),
        processes={pid + shift: process for pid, process in capture.processes.items()},
        threads={(pid + shift, tid + shift): name for (pid, tid), name in capture.threads.items()},
    )


def join_processes(captures: Sequence[Capture]) -> dict[int, Process]:
    """Join what the files know of each process: a recording may know its rank, and a trace its name. Traces lead.

    Failing all else, the rank of a trace's one process is that in the name of its file or folder.
    """
    found: dict[int, Process] = {}
    for capture in sorted(captures, key=lambda capture: not len(capture.work)):
        for pid, process in capture.processes.items():
            known = {key: value for key, value in vars(found.get(pid, process)).items() if value is not None}
            found[pid] = replace(process, **known)
    for capture in captures:
        in_path = _RANK_IN_PATH.search("/".join(PurePath(capture.source).parts[-2:]))
        if in_path and len(pids := distinct(capture.work.pid)) == 1:
            process = found.get(pids[0], Process())
            found[pids[0]] = replace(process, rank=int(in_path[1])) if process.rank is None else process
    return found
