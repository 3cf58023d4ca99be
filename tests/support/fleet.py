"""Jobs of many small hosts. Host N draws 100 + 10 N watts, so its one-second kernel takes that many joules."""

from pathlib import Path

import numpy as np

from tests.support.files import PID, Nsys, write_recording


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
