from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tracemerge.cli.console import pairs, progress, show


def merge(
    inputs: Annotated[list[Path], Argument(help="One run's recordings and traces.", show_default=False)],
    output: Annotated[Path | None, Option("-o", "--output", help="Default: named after the recording.")] = None,
    rename: Annotated[
        list[str] | None, Option(metavar="REGEX=TEXT", help="Rewrite range names before they form paths.")
    ] = None,
) -> None:
    """Attribute a run's energy to its kernels and regions.

    \b
    Example:
      tracemerge merge run.sqlite power.parquet
    """
    from tracemerge.api import merge as api
    from tracemerge.writers import terminal

    folder = output or api.default_output(*inputs)
    with progress() as step:
        result = api.merge(*inputs, output=folder, rename=pairs("--rename", rename, "REGEX=TEXT"), progress=step)
    show(terminal.render(result), f"\nWrote {folder}/. Open trace.pftrace at https://ui.perfetto.dev")
