"""Ways to start programs, and to wait for them."""

import os
import signal
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.support import COMMAND, environment


def until(condition, seconds=120):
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


def is_running(pid):
    with suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False
