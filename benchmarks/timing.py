"""Run a command and measure it."""

import compileall
import os
import shlex
import subprocess
import sys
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


# A child's peak memory starts from its parent's, so a small process of its own starts the command.
_LAUNCHER = """
import os, sys, time
quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
began = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ, file_actions=quiet), 0)
print(time.perf_counter() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e9)
sys.exit(status != 0)
"""


def measured(*command):
    words = list(map(str, command))
    done = subprocess.run([sys.executable, "-S", "-c", _LAUNCHER, *words], capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{shlex.join(words)} failed:\n{done.stderr}")
    return Cost(*map(float, done.stdout.split()))
