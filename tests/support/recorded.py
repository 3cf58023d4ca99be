"""Ways to start the recorder and to look at what it wrote."""

import os
import signal
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from tests.support import COMMAND, environment
from tracemerge.model.options import ReadOptions
from tracemerge.readers import read_file


def capture(path="power.parquet"):
    (found,) = read_file(Path(path), ReadOptions())
    return found


def series(recording, signal, sensor=None):
    """Times in Unix ns, and values."""
    rows = recording.readings[recording.readings.signal == signal]
    rows = rows if sensor is None else rows[rows.sensor == sensor]
    return rows.time_ns.to_numpy(), rows.value.to_numpy()


def integral(times_ns, watts):
    return np.trapezoid(watts, (times_ns - times_ns[0]) / 1e9)


def codes(found):
    return {warning.code for warning in found.warnings}


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return found


@contextmanager
def recorder(*arguments, env, **options):
    """The command, running in a process group of its own, which does not outlast the block."""
    command = [*COMMAND, "record", *map(str, arguments)]
    options = {"stderr": subprocess.PIPE, "text": True, **options}
    with subprocess.Popen(command, env=environment(**env), start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def waiter(name="go"):
    """A program that creates NAME.ready, and runs until the file NAME exists."""
    return ["sh", "-c", f"echo $$ > {name}.ready; until [ -e {name} ]; do sleep 0.05; done; touch {name}.done"]


def listing(folder="."):
    return sorted(path.name for path in Path(folder).iterdir())


def lay_out(root, files):
    for name, content in files.items():
        path = Path(root, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.with_name(".new").write_text(f"{content}\n")
        path.with_name(".new").replace(path)
