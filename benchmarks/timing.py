"""Run a command and measure it."""

import compileall
import os
import subprocess
import sys
import time
from dataclasses import dataclass

from tests.support import ROOT

# A package that pip installed has its bytecode. Here the libraries gain theirs on first use.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
compileall.compile_dir(ROOT / "tracemerge", quiet=1)


@dataclass
class Cost:
    wall_s: float
    cpu_s: float
    resident_gb: float


def measured(*command):
    began = time.perf_counter()
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command} failed")
    return Cost(time.perf_counter() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e9)
