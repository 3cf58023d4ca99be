"""The `tracemerge` command."""

import atexit
import gc
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

from tracemerge.cli import console, launch
from tracemerge.model import hide_numeric_warnings
from tracemerge.model.errors import MORE_MEMORY, TracemergeError, is_out_of_memory

# For glibc's mallopt: M_ARENA_MAX, M_MMAP_THRESHOLD and M_TRIM_THRESHOLD.
_MALLOC = {-8: 1, -3: 32 << 20, -1: 256 << 20}


def run() -> None:
    """Be the `tracemerge` program. After a merge, it leaves without Python's slow freeing of every module."""
    try:
        main()
    except SystemExit as stop:
        if stop.code or sys.argv[1:2] != ["merge"]:
            raise
        atexit._run_exitfuncs()
        sys.stdout.flush()
        os._exit(0)


def main() -> None:
    """Run the command line, and turn an error into a message and an exit status."""
    _fill_closed_streams()
    hide_numeric_warnings()
    try:
        with redirect_stdout(console.CheckedOutput(sys.stdout)) as output:
            try:
                _run(sys.argv[1] if len(sys.argv) > 1 else None)
            finally:
                output.flush()
    except BrokenPipeError:  # the reader, such as `head`, has all that it wants
        sys.exit(1)
    except Exception as error:
        if is_out_of_memory(error):
            console.say(" ".join(["Out of memory.", *getattr(error, "__notes__", ()), MORE_MEMORY]))
            sys.exit(1)
        if not isinstance(error, TracemergeError | OSError):
            raise
        from tracemerge.text import printable

        console.say("\n".join(map(printable, str(error).split("\n"))))
        sys.exit(getattr(error, "status", 1))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    finally:
        gc.freeze()  # or Python would look for cycles once more at exit


def _fill_closed_streams() -> None:
    """Point closed standard streams at /dev/null, or a file opened later would get their number and their text."""
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, Path(os.devnull).open("r+", encoding="utf-8", errors="replace"))  # noqa: SIM115


def _run(command: str | None) -> None:
    """Run the command of this name."""
    if command == "record" and (options := launch.parse(sys.argv[2:])):
        launch.launch(**options)
    if command == "merge":
        _tune_for_merging()
    gc.set_threshold(100_000)  # the default spends a tenth of a small merge looking for cycles
    from tracemerge.cli.app import app

    app(command)(prog_name="tracemerge")


def _tune_for_merging() -> None:
    """Set up threads and memory, which must precede the libraries' import."""
    import ctypes

    # The matrices are small, and BLAS threads would spin on cores that reading needs.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Arrow, NumPy and all threads share one heap for blocks, and only very long columns go back when freed.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    # NumPy's threads need the interpreter briefly but often, and would each time wait 5 ms behind the report's code.
    sys.setswitchinterval(1e-5)
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        for setting, value in _MALLOC.items():
            mallopt(setting, value)


@contextmanager
def importing(for_cluster: bool = False) -> Iterator[None]:
    """Set up pandas, and keep the garbage collector away from what is imported in the block, which is never garbage.

    Our tables' text is short or categorical, and for that pandas is quicker with Python's strings than with Arrow's.
    Tables of both kinds do not mix. So the default stays if pandas is already in use, or if a cluster's workers use it.
    """
    gc.disable()
    try:
        if "pandas" not in sys.modules and not for_cluster:
            import pandas as pd

            pd.set_option("mode.string_storage", "python")
        yield
    finally:
        gc.freeze()
        gc.enable()
