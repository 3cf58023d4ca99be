"""Nsight Systems' own reports, which only `nsys` can decode."""

import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from tracemerge.model.capture import Capture
from tracemerge.model.errors import TracemergeError
from tracemerge.model.options import ReadOptions
from tracemerge.readers import nsys
from tracemerge.readers.source import Source, opened

NAME = "Nsight Systems report (.nsys-rep, with nsys installed)"


def recognises(source: Source) -> bool:
    return source.head.startswith(b"NVIDIA Tegra Profiler Report")


def read(source: Source, options: ReadOptions) -> list[Capture]:
    export = ["export", "--type", "sqlite", "--output"]
    by_hand = shlex.join(["nsys", *export, str(Path(source.name).with_suffix(".sqlite")), source.name])
    program = shutil.which("nsys")
    if program is None:
        raise TracemergeError(
            f"{source.name} is an Nsight Systems report, and nsys is not on the PATH to decode it. "
            f"Where it is installed, run this and merge the result:\n  {by_hand}"
        )
    with tempfile.TemporaryDirectory(prefix="tracemerge-") as folder:
        report, exported = Path(folder) / "run.nsys-rep", Path(folder) / "run.sqlite"
        report.symlink_to(source.path.resolve())  # nsys goes by the suffix
        run = subprocess.run([program, *export, exported, report], capture_output=True, text=True, errors="replace")
        if run.returncode or not exported.exists():
            said = (run.stderr.strip() or run.stdout.strip() or "no message").splitlines()[-1]
            raise TracemergeError(
                f"nsys could not export {source.name}: {said}\nWith an nsys at least as new as the report, run:\n"
                f"  {by_hand}"
            )
        with opened(exported, source.name) as plain:
            return nsys.read(plain, options)
