"""Run a command and measure it."""

import compileall
import os
import subprocess
import sys
import time
from dataclasses import dataclass

from tests.support import ROOT

# An installed package has its bytecode, even where PYTHONDONTWRITEBYTECODE keeps a checkout from gaining it.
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
