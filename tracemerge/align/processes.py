"""Join what several files say about one run and its processes."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import Any

import numpy as np
import pandas as pd

from tracemerge.model.capture import Capture, Process
from tracemerge.model.columns.intervals import union
from tracemerge.model.columns.tables import NONE, distinct

_SHIFT, _MOST_SHIFTS = 10**7, 200  # above any pid of Linux, still legible, and within 32 bits
_RANK = re.compile(r".*(?<![a-z])rank[-_]?(\d{1,7})(?!\d)", re.IGNORECASE)


def distinct_pids(captures: Sequence[Capture]) -> list[Capture]:
    """Renumber the later of two traces that hold one pid at one time: they come from different containers."""
    found = list(captures)
    traces = [(at, capture) for at, capture in enumerate(captures) if len(capture.work)]
    taken: list[tuple[set[int], int, int]] = []
    shifts = 0
    for at, capture in traces if len(traces) > 1 else ():
        pids = set(distinct(capture.work.pid))
        since, until = int(capture.work.start_ns.min()), int(capture.work.end_ns.max())
        if any(pids & theirs and start < until and since < end for theirs, start, end in taken):
            shifts = shifts % _MOST_SHIFTS + 1
            found[at] = _renumbered(capture, shifts * _SHIFT)
        else:
            taken.append((pids, since, until))
    return found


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


def about_of(captures: Sequence[Capture]) -> dict[str, Any]:
    """Join the files' `about`. The first value stands, mappings are joined, and overlapping runs count once."""
    about: dict[str, Any] = {}
    for capture in captures:
        for key, value in capture.about.items():
            known = about.get(key)
            if isinstance(known, Mapping) and isinstance(value, Mapping):
                about[key] = {**value, **known}
            elif known is None or known == [] or (key == "exit_code" and value and not known):
                about[key] = value
    if runs := [run for capture in captures for run in capture.about.get("runs") or ()]:
        about["runs"] = np.column_stack(union(*np.array(runs, np.int64).T)).tolist()
    return about


def processes_of(captures: Sequence[Capture]) -> dict[int, Process]:
    """Join what the files know of each process: a recording may know its rank, and a trace its name.

    Failing all else, the rank of a trace's one process is that in the name of its file or folder.
    """
    found: dict[int, Process] = {}
    for capture in sorted(captures, key=lambda capture: not len(capture.work)):
        for pid, process in capture.processes.items():
            known = vars(found.get(pid, process))
            found[pid] = Process(**{k: getattr(process, k) if value is None else value for k, value in known.items()})
    for capture in captures:
        named = _RANK.search("/".join(PurePath(capture.source).parts[-2:]))
        if named and len(pids := distinct(capture.work.pid)) == 1:
            process = found.get(pids[0], Process())
            found[pids[0]] = replace(process, rank=int(named[1])) if process.rank is None else process
    return found


# These hold a GPU without working on it. Linux cuts names to 15 characters.
_PROFILERS = ("nsys", "rocprof", "rocprofv3", "rocprof-sys-run")
_BYSTANDERS = (*_PROFILERS, "nvidia-cuda-mps", "nv-hostengine")


def neighbours(captures: Sequence[Capture]) -> dict[str, tuple[str, ...]]:
    """Name them, by the label of their device."""
    traces = [capture for capture in captures if len(capture.work)]
    working = {pid for capture in traces for pid in distinct(capture.work.pid)}
    if not working or min(working) <= 0:  # a trace that names no process may be of any
        return {}
    traced = working | {pid for capture in traces for pid in capture.processes}
    found = {}
    for recording in (capture for capture in captures if capture.format == "recording"):
        known, launchers = recording.processes, _launchers(recording, traced)
        gpus = Counter(pid for device in recording.devices for pid in device.pids)
        for device in recording.devices:
            others = [
                pid
                for pid in device.pids
                if pid > 0 and pid not in traced | launchers and not _stands_by(known.get(pid, Process()), gpus[pid])
            ]
            # In a container the driver lists a process under the host's number, by which it cannot be looked up.
            others.sort(key=known.__contains__)
            renumbered = min(len(working & launchers), sum(pid not in known for pid in others))
            if others := others[renumbered + len(working - set(gpus)) :]:
                names = (known[pid].name if pid in known else None for pid in others)
                found[device.label] = tuple(
                    f"process {pid}{f' ({name})' * bool(name)}" for pid, name in zip(others, names, strict=True)
                )
    return found


def _launchers(recording: Capture, traced: set[int]) -> set[int]:
    """Find what `record` started itself, which it lists on its GPUs whether that uses them or not."""
    command = recording.about.get("command")
    name = PurePath(command[0]).name if command else None
    if next(iter(recording.processes.values()), Process()).name in _PROFILERS:  # `record` put it before the command
        return set()
    named = [pid for pid, process in recording.processes.items() if name and process.name == name]
    # Where the command is the traced program, an untraced namesake is someone else.
    return set(named) & traced if named and named[0] in traced else set(named)


def _stands_by(process: Process, gpus: int) -> bool:
    """Whether a process is a tool, or a rank of the job that has opened other GPUs than its own."""
    return process.name in _BYSTANDERS or (process.rank is not None and gpus > 1)
