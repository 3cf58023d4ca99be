"""Stands in for nsys or rocprofv3 in a rank of a Slurm job, and for the program under it: job_profiler TOOL OPTIONS

The rank's GPU runs one kernel for half a second, at 200 W above idle for the first rank and 400 W for the second.
"""

import fcntl
import os
import sys
import time
from pathlib import Path

from tests.support.files import Nsys
from tests.support.profilers import BOOT_NS, rocprofv3

IDLE_W, PAUSE_S, KERNEL_S = 100, 0.25, 0.5


def run_kernel(sensor, watts):
    """Give when the pause before it began: in Unix ns, and in ns since boot."""
    with Path(os.environ["STAND_IN_GPUS"], str(sensor), "power").open("a") as power:
        fcntl.flock(power, fcntl.LOCK_EX)  # ranks on one sensor take turns
        unix_ns, boot_ns = time.time_ns(), time.clock_gettime_ns(time.CLOCK_BOOTTIME)
        start_s = unix_ns / 1e9 + PAUSE_S
        print(f"{start_s:.6f} {IDLE_W + watts}\n{start_s + KERNEL_S:.6f} {IDLE_W}", file=power, flush=True)
        time.sleep(KERNEL_S + 2 * PAUSE_S)
    return unix_ns, boot_ns


def main(tool, *options):
    rank, host, pid = int(os.environ["SLURM_PROCID"]), os.uname().nodename, os.getpid()
    unix_ns, boot_ns = run_kernel(rank if tool == "nsys" else 0, 200 * (rank + 1))
    output = options[options.index("-o" if tool == "nsys" else "-d") + 1]
    if tool == "nsys":
        trace = Nsys(KERNEL_S + 2 * PAUSE_S, host, gpus=(rank,), epoch_ns=unix_ns)
        trace.kernel(f"kernel{rank}", PAUSE_S, PAUSE_S + KERNEL_S, pid=pid)
        trace.write(output.replace("%q{SLURM_PROCID}", str(rank)) + ".sqlite")
        return
    Path(output, host).mkdir(exist_ok=True)
    start, end, last = (round(1e9 * seconds) for seconds in (PAUSE_S, PAUSE_S + KERNEL_S, 2 * PAUSE_S + KERNEL_S))
    calls = [("HIP_RUNTIME_API", "hipLaunchKernel", 1, 1, start), ("HIP_RUNTIME_API", "hipFree", 2, end, last)]
    kernels = [(f"kernel{rank}", 1, start, end)]
    rocprofv3(f"{output}/{host}/{pid}_", pid, kernels, calls, agent=f"Agent {rank + 1}", shift=boot_ns - BOOT_NS)


if __name__ == "__main__":
    main(*sys.argv[1:])
