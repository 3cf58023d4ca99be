import shlex
from pathlib import Path
from typing import Annotated

from typer import Option


def flags(
    into: Annotated[
        Path | None,
        Option(metavar="DIR", help="Copy the library and header here, so that the program does not need your cache."),
    ] = None,
) -> None:
    """Print the flags that build a C, C++ or Fortran program with markers.

    The first call compiles the library into your cache.

    \b
    Example:
      cc app.c $(tracemerge flags)
    """
    from tracemerge.recorder import markers

    print(shlex.join(markers.flags(into)))
