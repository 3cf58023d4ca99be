"""Nsight Systems' own reports, which only `nsys export` can decode.

An export takes longer to make than to merge, so it is kept for the next merge. It lies in the temporary folder, which
on a cluster is the node's own and counts against no quota.
"""

import hashlib
import os
import shlex
import shutil
import stat
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from tracemerge.formats.atomic import scratch_folder
from tracemerge.model.capture import Capture
from tracemerge.model.errors import TracemergeError
from tracemerge.model.options import ReadOptions
from tracemerge.readers import nsys
from tracemerge.readers.source import Source, open_source

# The kept exports take at most so many bytes and such a share of the free space, and go when unused for so long.
_MOST_BYTES, _MOST_OF_FREE, _MOST_AGE_S = 8 << 30, 0.25, 24 * 3600


def read(source: Source, options: ReadOptions) -> list[Capture]:
    """Read the report's kept export, or else have nsys make one."""
    with source.path.open("rb") as file:
        name = f"{hashlib.file_digest(file, 'sha256').hexdigest()}{_nsys_version()}.sqlite"
    with scratch_folder() as folder:
        export = Path(folder, "run.sqlite")  # a link of its own, so that another merge may remove the kept one
        try:
            export.hardlink_to(_folder() / name)
            export.touch()
            captures = _read_export(export, source, options)
        except (OSError, TracemergeError):  # none is kept, or it is damaged
            export.unlink(missing_ok=True)
            _export(source, export)
            captures = _read_export(export, source, options)
        with suppress(OSError):  # failing to keep it costs only time
            kept = _folder(create=True) / name
            kept.unlink(missing_ok=True)
            kept.hardlink_to(export)
            _prune(kept.parent)
    return captures


def _nsys_version() -> str:
    """Tell one installation of nsys from another, since an old one can leave out what a newer report holds."""
    program = shutil.which("nsys")
    found = Path(program).stat() if program else None
    return f"-{found.st_size}-{found.st_mtime_ns}" if found else ""


def _read_export(export: Path, report: Source, options: ReadOptions) -> list[Capture]:
    with open_source(export, report.name) as source:
        return nsys.read(source, options)


def _export(source: Source, path: Path) -> None:
    export = ["export", "--type", "sqlite", "--output"]
    by_hand = shlex.join(["nsys", *export, str(Path(source.name).with_suffix(".sqlite")), source.name])
    program = shutil.which("nsys")
    if program is None:
        raise TracemergeError(
            f"{source.name} is an Nsight Systems report, and nsys is not on the PATH to decode it. "
            f"Where it is installed, run this and merge the result:\n  {by_hand}"
        )
    report = path.with_suffix(".nsys-rep")
    report.symlink_to(source.path.resolve())  # nsys goes by the suffix
    for options in (["--include-blobs", "true"], []):  # those name NCCL's communicators, but old versions refuse it
        path.unlink(missing_ok=True)
        run = subprocess.run(
            [program, *export, path, *options, report], capture_output=True, text=True, errors="replace"
        )
        if not run.returncode:
            break
    if run.returncode or not path.exists():
        said = (run.stderr.strip() or run.stdout.strip() or "no message").splitlines()[-1]
        raise TracemergeError(
            f"nsys could not export {source.name}: {said}\nWith an nsys at least as new as the report, run:\n"
            f"  {by_hand}"
        )


def _folder(create: bool = False) -> Path:
    """Return this user's folder of exports. Raise if someone else could have put files in it."""
    folder = Path(tempfile.gettempdir(), f"tracemerge-exports-{os.getuid()}")
    if create:
        folder.mkdir(0o700, exist_ok=True)
    found = folder.lstat()
    if found.st_uid != os.getuid() or not stat.S_ISDIR(found.st_mode) or found.st_mode & 0o077:
        raise PermissionError(folder)
    return folder


def _prune(folder: Path) -> None:
    """Keep the exports that were used last, as far as they fit."""
    kept = sorted(((path.stat(), path) for path in folder.iterdir()), key=lambda one: -one[0].st_mtime)
    room = min(_MOST_BYTES, _MOST_OF_FREE * (shutil.disk_usage(folder).free + sum(one.st_size for one, _ in kept)))
    for found, path in kept:
        if found.st_size <= room and time.time() - found.st_mtime < _MOST_AGE_S:
            room -= found.st_size
        else:
            path.unlink(missing_ok=True)
