"""The commands, as typer parses them."""

from importlib import import_module
from typing import Annotated

import typer

# Each command, in the order of the help, and the module of `commands` that holds the function of its name.
_MODULES = {
    "record": "record",
    "merge": "merge",
    "calibrate": "record",
    "compare": "compare",
    "counters": "record",
    "diff": "compare",
    "flags": "record",
    "inspect": "merge",
    "learn": "replay",
    "mark": "record",
    "replay": "replay",
    "report": "merge",
    "sensors": "record",
    "sweep": "compare",
    "view": "merge",
    "whatif": "whatif",
}
_RUN_A_PROGRAM = ("record", "replay", "counters", "sweep")  # every word after the program's name is the program's


def _root(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    """Which kernels and code regions used your GPUs' energy, and how sure that is.

    \b
    Example:
      tracemerge record --profile nsys -- ./app
      tracemerge merge run.sqlite power.parquet
    """
    if version:
        from tracemerge.version import exact_version

        print(f"tracemerge {exact_version()}")
        raise typer.Exit


def app(wanted: str | None) -> typer.Typer:
    """Build the command line: with only the `wanted` command if there is such a one, since that is quicker."""
    commands = typer.Typer(
        no_args_is_help=True, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False
    )
    commands.callback(invoke_without_command=True)(_root)
    for name in [wanted] if wanted in _MODULES else _MODULES:
        function = getattr(import_module(f"tracemerge.cli.commands.{_MODULES[name]}"), name)
        commands.command(name, context_settings={"allow_interspersed_args": name not in _RUN_A_PROGRAM})(function)
    return commands
