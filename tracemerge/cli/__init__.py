"""The `tracemerge` command."""

import gc
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from tracemerge.cli import launch
from tracemerge.model.errors import TracemergeError


def main() -> None:
    wanted = sys.argv[1] if len(sys.argv) > 1 else None
    try:
        if wanted == "record" and (options := launch.parse(sys.argv[2:])):
            launch.launch(**options)
        if wanted == "merge":  # its matrices are small, and BLAS threads would spin on cores that reading needs
            os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        gc.set_threshold(100_000)  # the default spends a tenth of a small merge looking for cycles
        from tracemerge.cli.app import app

        app(wanted)(prog_name="tracemerge")
    except TracemergeError as error:
        from tracemerge.model.text import printable

        sys.exit("\n".join(map(printable, f"tracemerge: {error}".split("\n"))))
    except OSError as problem:  # files have their own messages, so this is most likely the standard output
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python would try once more as it exits
        sys.exit(f"tracemerge: {problem}. Check that the output has room.")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    finally:
        gc.freeze()  # or Python would look once more at exit


@contextmanager
def loading() -> Iterator[None]:
    """What libraries make as they load is never garbage, so the collector need not look at it, now or later."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
