"""The `tracemerge` command."""

import sys

from tracemerge.cli import launch
from tracemerge.model.errors import TracemergeError


def main() -> None:
    wanted = sys.argv[1] if len(sys.argv) > 1 else None
    try:
        if wanted == "record" and (options := launch.parse(sys.argv[2:])):
            launch.launch(**options)
        from tracemerge.cli.app import app

        app(wanted)(prog_name="tracemerge")
    except TracemergeError as error:
        from tracemerge.writers.blocks import printable

        sys.exit("\n".join(map(printable, f"tracemerge: {error}".split("\n"))))
