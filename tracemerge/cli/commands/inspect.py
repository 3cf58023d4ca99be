import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tracemerge.cli.console import show


def inspect(
    file: Annotated[Path, Argument(help="A recording, trace or power log.", show_default=False)],
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Say what a file holds.

    \b
    Example:
      tracemerge inspect run.sqlite
    """
    from tracemerge.api import inspect as api
    from tracemerge.model.options import ReadOptions
    from tracemerge.writers import contents

    found = api.inspect(file, ReadOptions())
    if as_json:
        print(json.dumps(found, indent=1))
    else:
        show(contents.render(found))
