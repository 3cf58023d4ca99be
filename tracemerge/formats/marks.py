"""The folder that markers write to while a recorder runs, which the variable ENV names.

    host             the boot id of the recorded host
    BOOTID.shell     a line of JSON for each marker of a shell
    PID-TIME.names   a process's names in UTF-8, each ending in a zero byte
    PID-TIME.spans   a HEADER of 64 bytes, and then a SPAN in each slot of 32. Times are Unix ns, and an open span's end
                     is 0. A slot's number is its offset divided by 32

Programs import this module to mark regions, so only `read_marks` loads NumPy and pandas.
"""

import json
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from tracemerge.model.errors import Caveat

if TYPE_CHECKING:
    import pandas as pd

ENV = "TRACEMERGE_MARKS"
FORMAT = 1
MAGIC = b"TMMARKS\0"
# recorder/markers/c/store.c writes the same layout, in the host's byte order.
HEADER = struct.Struct("=8sIi36sIq")  # magic, format, pid, boot id, cut short, when the process exited
CUT_SHORT_AT, EXITED_AT = 52, 56
SPAN = struct.Struct("=qqIIBBBBI")
_SPAN_FIELDS = ("start_ns", "end_ns", "tid", "name", "role", "fence", "backend", "device", "outer")
ROLES = ("region", "kernel", "launch", "other")  # stored from 1, since 0 is an empty slot
REGION = 1
TASK_REGION = len(ROLES) + 1  # the stored role of a region in an asyncio task. Its `outer` is its parent's slot, or 0
UNSTATED, FENCED, UNFENCED = range(3)
_BACKENDS = ("Serial", "OpenMP", "Cuda", "HIP", "OpenMPTarget", "HPX", "Threads", "SYCL", "OpenACC")  # from 1
HOST_FILE = "host"  # holds the boot id of the host whose sensors are recorded
_FENCED = Caveat(
    "fenced",
    "Kokkos waited for the GPU around every kernel, copy and region, so that each could be timed. That slows short "
    "kernels and removes overlap. To measure the program as it usually runs, add --profile or --no-fence.",
)
JOB_FILE = "job.marks"  # in a job's folder, with the lines of a host's file of shell marks
SHELL_HEAD = b'{"format": %d, "name": ' % FORMAT


class Marks(NamedTuple):
    """What a folder of markers holds.

    `ranges` has the columns of tables.RANGES in Unix time, and `device`: Kokkos's number for a GPU, or NONE.
    A Kokkos kernel's `domain` names its backend and device, as in "Kokkos Cuda:0".
    """

    ranges: "pd.DataFrame"
    fenced: bool | None  # whether the spans that made a choice all waited for the GPU; None if none made one
    unclosed: int
    warnings: tuple[Caveat, ...]


class ShellMark(NamedTuple):
    name: str
    shell: int  # the pid of the script that set it
    start_ns: int
    end_ns: int = 0  # while it is open


def boot_id() -> str:
    """Return the id of this host's boot, which is the same inside its containers."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return ""


def shell_file(folder: Path, host: str) -> Path:
    """Name the file of a host's shell marks, by its `boot_id`."""
    return folder / f"{host or 'host'}.shell"


def shell_marks(path: Path) -> list[ShellMark]:
    """Read a shell's marks, one on each line. A later line with the same start replaces an earlier one."""
    marks = {}
    for line in path.read_bytes().splitlines() if path.exists() else ():
        try:
            entry = json.loads(line)
            if entry.pop("format") <= FORMAT:
                mark = ShellMark(**entry)
                marks[mark.shell, mark.start_ns] = mark
        except (ValueError, KeyError, TypeError):
            continue  # cut off by a full disk
    return list(marks.values())


def read_marks(folder: Path | str, until_ns: int | None = None) -> Marks:
    """Return every span in the folder, by start. A missing folder has none.

    A span that was never closed ends when its process exited. If that was killed, it ends at `until_ns`, which
    should be when the recorded program ended (or the last reading), or at the folder's last mark if that is later.
    """
    import numpy as np

    from tracemerge.model.columns import tables

    spans, pids, exits, names, warnings = _read_spans(Path(folder))
    start, end = spans["start_ns"], spans["end_ns"]
    unclosed = np.flatnonzero(end == 0)
    if len(unclosed):
        # The last reading may be older than the last mark, and a region must hold its children.
        last = max(start.max(), end.max(), until_ns or 0)
        end[unclosed] = np.where(exits[unclosed] > 0, exits[unclosed], last)
        message = (
            f"{len(unclosed):,} of the marked regions never closed, such as '{names[spans['name'][unclosed[0]]]}'. "
            "Each counts until its process exited, or if that was killed, until the run ended. Close every region to "
            "time it exactly."
        )
        warnings.append(Caveat("unclosed_ranges", message))
    in_task = spans["role"] == TASK_REGION
    places, place = np.unique(spans["backend"].astype(np.int32) << 8 | spans["device"], return_inverse=True)
    ranges = tables.table(
        tables.RANGES,
        start_ns=start,
        end_ns=np.maximum(start, end),  # the wall clock may have been set back
        name=tables.coded(spans["name"], names),
        role=tables.coded(np.where(in_task, 0, spans["role"] - 1), ROLES),
        task_mark=np.where(in_task, np.arange(len(spans)), tables.NONE),
        outer_mark=np.where(in_task, spans["outer"].astype(np.int64) - 1, tables.NONE),
        domain=tables.coded(place, [_domain(*divmod(int(code), 256)) for code in places]),
        pid=pids,
        tid=np.where(pids == tables.NONE, tables.NONE, spans["tid"].astype(np.int64)),
    ).assign(device=spans["device"].astype(np.int16) - 1)
    choices = spans["fence"][np.isin(spans["fence"], (FENCED, UNFENCED))]
    fenced = bool((choices == FENCED).all()) if len(choices) else None
    if (ranges.role == "kernel").any():
        warnings.append(_FENCED)
    return Marks(ranges.sort_values("start_ns", kind="stable", ignore_index=True), fenced, len(unclosed), (*warnings,))


def _read_spans(folder: Path) -> tuple[Any, Any, Any, list[str], list[Caveat]]:
    """Return the spans of all files, each one's pid and time of exit, and the names that they index.

    A span's `outer` becomes its parent's position among them all, counted from 1.
    """
    import numpy as np

    from tracemerge.model.columns.tables import NONE

    kinds = ["i8", "i8", "u4", "u4", "u1", "u1", "u1", "u1", "u4"]
    layout = np.dtype({"names": _SPAN_FIELDS, "formats": kinds, "itemsize": SPAN.size})
    host = (folder / HOST_FILE).read_text() if (folder / HOST_FILE).exists() else ""
    own_shell_file = shell_file(folder, host or boot_id())
    shell = shell_marks(own_shell_file)
    names = [mark.name for mark in shell]
    rows = [(mark.start_ns, mark.end_ns, 0, number, REGION, UNSTATED, 0, 0, 0) for number, mark in enumerate(shell)]
    parts, owners = [np.array(rows, layout)], [(NONE, 0)]
    foreign = sum(path != own_shell_file for path in folder.glob("*.shell"))
    incomplete = 0
    for path in sorted(folder.glob("*.spans")):
        try:
            data = path.read_bytes()
            # Read second: a live process stores a name before the span that uses it.
            known = path.with_suffix(".names").read_bytes().decode(errors="replace").split("\0")[:-1]
            magic, version, pid, booted, cut_short, exited_ns = HEADER.unpack_from(data)
        except (OSError, struct.error):
            incomplete += 1
            continue
        if magic != MAGIC or version > FORMAT:
            incomplete += 1
        elif host and booted.strip(b"\0") not in (host.encode(), b""):
            foreign += 1
        else:
            found = np.frombuffer(data, layout, (len(data) - HEADER.size) // SPAN.size, HEADER.size)
            used = (found["role"] > 0) & (found["start_ns"] > 0)
            sound = used & (found["name"] < len(known)) & (found["role"] <= TASK_REGION)
            if cut_short or (used != sound).any():
                incomplete += 1
            position = np.where(sound, np.cumsum(sound) + sum(map(len, parts)), 0)
            by_slot = np.concatenate([np.zeros(HEADER.size // SPAN.size, int), position, [0]])
            parts.append(found[sound])
            parts[-1]["outer"] = by_slot[np.minimum(parts[-1]["outer"], len(by_slot) - 1)]
            parts[-1]["name"] += len(names)
            names += known
            owners.append((pid, exited_ns))
    pids, exits = (np.repeat(column, [len(part) for part in parts]) for column in zip(*owners, strict=True))
    return np.concatenate(parts), pids, exits, names, list(_loss_warnings(incomplete, foreign))


def _domain(backend: int, device: int) -> str:
    """Name a Kokkos span's backend and device. Both are stored from 1, and are 0 where there is none."""
    if not backend:
        return ""
    name = f"Kokkos {_BACKENDS[backend - 1]}" if backend <= len(_BACKENDS) else "Kokkos"
    return f"{name}:{device - 1}" if device else name


def _loss_warnings(incomplete: int, foreign: int) -> Iterator[Caveat]:
    if incomplete:
        yield Caveat(
            "marks_lost",
            f"{incomplete:,} of the processes could not store all their markers, so regions are missing. Record to a "
            "file system that has room and supports mmap, and use one version of tracemerge throughout.",
        )
    if foreign:
        yield Caveat(
            "marks_from_other_hosts",
            f"The markers of {foreign:,} of the processes were left out: they ran on hosts whose sensors this recorder "
            "cannot read. Put the recorder inside the launcher: srun tracemerge record -o run/ -- ./app",
        )
