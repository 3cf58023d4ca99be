"""Markers for scripts. Each call is a process of its own, so they share one file and belong to the whole host."""

import json
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

from tracemerge.formats import marks


def start(name: str, job: Path | None = None) -> None:
    """Open a mark of this host, or of the job whose folder is given."""
    if path := _marks_file(job):
        _append(path, marks.ShellMark(name, os.getppid(), time.time_ns()))


def stop(name: str | None = None, job: Path | None = None) -> None:
    """Close the innermost mark, of this name if one is given. The calling shell's own marks come first."""
    now_ns = time.time_ns()
    if not (path := _marks_file(job)):
        return
    unclosed = [mark for mark in marks.shell_marks(path) if not mark.end_ns and name in (None, mark.name)]
    if unclosed:
        innermost = max(unclosed, key=lambda mark: (mark.shell == os.getppid(), mark.start_ns))
        _append(path, innermost._replace(end_ns=now_ns))
    else:
        _warn(f"no mark {f'named {name!r} ' if name else ''}is open, so there is none to stop")


def _marks_file(job: Path | None) -> Path | None:
    """Return the job's file, or else this host's. None if no recorder runs."""
    if job:
        with suppress(OSError):  # storing the mark will say why
            job.mkdir(parents=True, exist_ok=True)
        return job / marks.JOB_FILE
    folder = os.environ.get(marks.ENV)
    return marks.shell_file(Path(folder), marks.boot_id()) if folder else None


def _append(path: Path, mark: marks.ShellMark) -> None:
    try:
        with path.open("ab", buffering=0) as file:
            file.write(b"\n" + json.dumps({"format": marks.FORMAT, **mark._asdict()}).encode())
    except OSError as problem:
        _warn(f"cannot store markers in {path.parent} ({problem.strerror})")


def _warn(message: str) -> None:
    """Print a warning. An error would end a job script that runs under `set -e`."""
    print(f"tracemerge: {message}. The program goes on.", file=sys.stderr)
