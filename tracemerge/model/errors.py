"""What goes wrong: errors stop the work, caveats travel with the result."""

from dataclasses import dataclass

ONE_RUN = (
    "Power and trace must come from one run:\n"
    "  tracemerge record -- nsys profile -t cuda,nvtx --export sqlite -f true -o run ./app"
)


class TracemergeError(Exception):
    """A problem that the user can fix. The message names the file, the cause and the remedy."""


@dataclass(frozen=True)
class Caveat:
    """A warning as data. Scripts match on `code`, which is stable; `message` ends with the remedy."""

    code: str
    message: str
