"""Jobs of many small hosts. Host N draws 100 + 10 N watts, so its one-second kernel takes that many joules."""

from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd

from tests.support.files import PID, Nsys, write_recording
from tracemerge.model.stored import TABLES


def joules(*hosts):
    return sum(100 + 10 * number for number in hosts)


def recording(number, folder="job"):
    Path(folder).mkdir(exist_ok=True)
    readings = {(number, "power_sample"): (np.arange(150) / 50, joules(number))}
    return write_recording(readings, f"{folder}/node{number}.parquet", f"node{number}")


def trace(number, folder="job", **options):
    Path(folder).mkdir(exist_ok=True)
    made = Nsys(2.9, **{"host": f"node{number}", "gpus": (number,)} | options)
    made.db.execute("create table MPI_RANKS (globalTid, rank)")
    made.insert("MPI_RANKS", made.thread(PID), number)
    return made.range("solve", 0.5, 2.5).kernel("k", 1, 2).write(f"{folder}/rank{number}.sqlite")


def job(hosts):
    return [path for number in range(hosts) for path in (recording(number), trace(number))]


def said(result, code):
    return [caveat.message for caveat in result.warnings if caveat.code == code]


def assert_same(one, other):
    """Of results with folders."""
    for name in TABLES:
        pd.testing.assert_frame_equal(getattr(one, name), getattr(other, name), rtol=1e-9)
    pd.testing.assert_frame_equal(one.calls(), other.calls(), rtol=1e-9)
    assert (one.inputs, one.warnings) == (other.inputs, other.warnings)
    traces, files = zip(
        *(
            ((f / "trace.pftrace").read_bytes(), sorted(p.relative_to(f) for p in f.rglob("*")))
            for f in (one.folder, other.folder)
        ),
        strict=True,
    )
    assert traces[0] == traces[1]
    assert files[0] == files[1]


def is_running(pid):
    with suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False
