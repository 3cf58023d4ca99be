"""Join what several files say about a host's processes, and find those that used a GPU without being traced."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePath

import pandas as pd

from tracemerge.model.capture import Capture, Process
from tracemerge.model.columns.tables import NONE, distinct

_PID_SHIFT, _MOST_SHIFTS = 10**7, 200  # above any pid of Linux, still legible, and within 32 bits
_RANK_IN_PATH = re.compile(r".*(?<![a-z])rank[-_]?(\d{1,7})(?!\d)", re.IGNORECASE)
# These hold a GPU without working on it. Linux cuts names to 15 characters.
_PROFILERS = ("nsys", "rocprof", "rocprofv3", "rocprof-sys-run", "rocsys")
_TOOLS = (*_PROFILERS, "nvidia-cuda-mps", "nv-hostengine")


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


def find_neighbours(captures: Sequence[Capture]) -> dict[str, tuple[str, ...]]:
    """Describe, by the label of each GPU, the processes that a recording saw on it and that no trace shows."""
    traces = [capture for capture in captures if len(capture.work)]
    working = {pid for capture in traces for pid in distinct(capture.work.pid)}
    if not working or min(working) <= 0:  # a trace that names no process may be of any
        return {}
    traced = working | {pid for capture in traces for pid in capture.processes}
    neighbours = {}
    for recording in (capture for capture in captures if capture.format == "recording"):
        known, started = recording.processes, _started_by_record(recording, traced)
        gpus_held = Counter(pid for device in recording.devices for pid in device.pids)
        for device in recording.devices:
            others = [pid for pid in device.pids if pid > 0 and pid not in traced | started]
            others = [pid for pid in others if not _only_holds_gpu(known.get(pid, Process()), gpus_held[pid])]
            # In a container the driver lists a process under the host's number, by which it cannot be looked up. So
            # some of these may be the traced ones: one for each that the driver does not list under its own number.
            unknown = [pid for pid in others if pid not in known]
            aliases = min(len(working & started), len(unknown)) + len(working - set(gpus_held))
            if others := [*unknown, *(pid for pid in others if pid in known)][aliases:]:
                names = {pid: known.get(pid, Process()).name for pid in others}
                neighbours[device.label] = tuple(
                    f"process {pid} ({name})" if name else f"process {pid}" for pid, name in names.items()
                )
    return neighbours


def _started_by_record(recording: Capture, traced: set[int]) -> set[int]:
    """Find the processes that `record` started itself, which it lists on its GPUs whether they use them or not."""
    command = recording.about.get("command")
    first = next(iter(recording.processes.values()), Process())
    if not command or first.name in _PROFILERS:  # with --profile, `record` started the profiler and not the command
        return set()
    named = [pid for pid, process in recording.processes.items() if process.name == PurePath(command[0]).name]
    # Where the command is the traced program, an untraced process of the same name is someone else's.
    return set(named) & traced if named and named[0] in traced else set(named)


def _only_holds_gpu(process: Process, gpus_held: int) -> bool:
    """Say whether a process is a tool, or a rank of the job that has opened other GPUs than its own."""
    return process.name in _TOOLS or (process.rank is not None and gpus_held > 1)
