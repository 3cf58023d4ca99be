"""Time and memory of merging many small hosts.

    python -m benchmarks.hosts [HOSTS ...] [--jobs N | --scheduler ADDRESS] [--folder DIR] [--capture TRACE RECORDING]

Each host is a copy of one capture, with a name and a GPU of its own, 3 s later than the one before, and drawing up to
30% more. The merged energy is checked against that of one host alone.

Before its first kernel, each copy gains simulated collectives: more than a host of a large job hands on, half of them
NCCL's and half MPI's, and with no group named, so that partners and clocks must be found from the timing. One rank
comes last to all. The time that the others waited is checked, and that only this rank is named.
"""

import argparse
import json
import os
import resource
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.enlarge import on_hosts
from tests.support import ROOT

CAPTURE = [ROOT / "benchmarks/accuracy/h200" / name for name in ("graphs.sqlite.xz", "graphs.parquet")]
DRIVER = [sys.executable, "-m", "benchmarks.hosts", "--drive"]
COLLECTIVES, TRANSFER_NS = 2400, 20_000


def add_collectives(export: Path, rank: int, is_late: bool) -> float:
    """Add them to one host's export, and return for how many seconds it waits in them."""
    random = np.random.default_rng([1, rank])
    with closing(sqlite3.connect(export)) as db, db:
        kernel = pd.read_sql("select * from CUPTI_ACTIVITY_KIND_KERNEL order by start limit 1", db)
        gaps = np.random.default_rng(0).uniform(1, 2, COLLECTIVES).cumsum()
        end = (kernel.start[0] * (0.05 + 0.9 * gaps / gaps[-1]) + random.normal(0, 1000, COLLECTIVES)).astype(int)
        wait_ns = np.zeros(COLLECTIVES, int) if is_late else random.integers(30_000, 50_000, COLLECTIVES)
        calls = pd.DataFrame({"start": end - TRANSFER_NS - wait_ns, "end": end})
        nccl, mpi = (
            db.execute("insert into StringIds (value) values (?)", [name]).lastrowid
            for name in ("ncclDevKernel_AllReduce_Sum_f32_RING_LL", "MPI_Allreduce")
        )
        like = kernel.iloc[0].drop(["start", "end"]).to_dict() | {"demangledName": nccl, "correlationId": None}
        calls[::2].assign(**like).to_sql("CUPTI_ACTIVITY_KIND_KERNEL", db, if_exists="append", index=False)
        calls[1::2].assign(globalTid=like["globalPid"], textId=mpi).to_sql("MPI_COLLECTIVES_EVENTS", db, index=False)
        pd.DataFrame({"globalTid": [like["globalPid"]], "rank": rank}).to_sql("MPI_RANKS", db, index=False)
    return wait_ns.sum() / 1e9


def drive(inputs: str, output: str, options: str) -> None:
    """Runs in a process of its own, so that its peak memory is the driver's."""
    import tracemerge

    result = tracemerge.merge(inputs, output=output, **json.loads(options))
    own, workers = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    figures = {
        "driver_s": own.ru_utime + own.ru_stime,
        "workers_s": workers.ru_utime + workers.ru_stime,
        "driver_mb": int(status["VmHWM"].split()[0]) * 1024 / 1e6,  # ru_maxrss would include the parent's
        "energy_j": result.kernels.energy_j.sum(),
        "sensors": len(result.sensors),
        "waited_s": result.waiting.waited_s.sum(),
        "named": result.waiting["rank"][result.waiting.is_straggler].tolist(),
        "warnings": ", ".join(caveat.code for caveat in result.warnings) or "none",
    }
    print(json.dumps(figures))


def measure(capture, hosts: int, options: dict, inside: Path | None) -> dict:
    with tempfile.TemporaryDirectory(dir=inside) as folder:
        inputs, output = Path(folder, "job"), Path(folder, "merged")
        gain = on_hosts(*capture, hosts, inputs)
        late = [hosts * 2 // 3] if hosts > 1 else []
        waited_s = sum(add_collectives(inputs / f"rank{rank}.sqlite", rank, rank in late) for rank in range(hosts))
        began = time.perf_counter()
        printed = subprocess.check_output([*DRIVER, inputs, output, json.dumps(options)])
        wall_s = time.perf_counter() - began
        written = sum(path.stat().st_size for path in output.rglob("*"))
    found = json.loads(printed)
    if found["named"] != late:
        sys.exit(f"Of {hosts} hosts, ranks {found['named']} were named as stragglers, and not {late}.")
    return found | {"wall_s": wall_s, "gain": gain, "output_mb": written / 1e6, "true_waited_s": waited_s}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("hosts", nargs="*", type=int, default=[8, 64, 1024])
    parser.add_argument("--jobs", type=int)
    parser.add_argument("--scheduler", help="its workers' CPU time is not counted")
    parser.add_argument("--folder", type=Path, help="where to build the inputs")
    parser.add_argument("--capture", type=Path, nargs=2, default=CAPTURE, help="an nsys export and its recording")
    given = parser.parse_args()
    alone_j = measure(given.capture, 1, {}, given.folder)["energy_j"]
    costs = "Wall s | CPU s | A host | Driver CPU s | Driver MB | Output MB"
    print(f"| Hosts | {costs} | Energy error | Waiting error | Warnings | Load |")
    print("|---:" * 11 + "|")
    for hosts in given.hosts:
        found = measure(given.capture, hosts, {"jobs": given.jobs, "scheduler": given.scheduler}, given.folder)
        if found["sensors"] != hosts:
            sys.exit(f"Only {found['sensors']} of {hosts} hosts were merged.")
        cpu_s = found["driver_s"] + found["workers_s"]
        print(
            f"| {hosts:,} | {found['wall_s']:.1f} | {cpu_s:.1f} | {cpu_s / hosts:.2f} | {found['driver_s']:.1f} "
            f"| {found['driver_mb']:.0f} | {found['output_mb']:.0f} "
            f"| {found['energy_j'] / (alone_j * found['gain']) - 1:+.2%} "
            f"| {found['waited_s'] / found['true_waited_s'] - 1:+.2%} | {found['warnings']} "
            f"| {os.getloadavg()[0]:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    drive(*sys.argv[2:]) if sys.argv[1:2] == ["--drive"] else main()
