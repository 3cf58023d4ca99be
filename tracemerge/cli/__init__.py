"""The `tracemerge` command. Each module of `commands` holds the function of its own name."""

import pkgutil
import sys
from importlib import import_module
from typing import Annotated

import typer

from tracemerge import __version__
from tracemerge.cli import commands
from tracemerge.model.errors import TracemergeError

_FIRST = ("record", "merge")


def _root(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    """Which kernels and code regions used your GPUs' energy, and how sure that is.

    \b
    Example:
      tracemerge record -- nsys profile -t cuda,nvtx --export sqlite -f true -o run ./app
      tracemerge merge run.sqlite power.parquet
    """
    if version:
        print(f"tracemerge {__version__}")
        raise typer.Exit


def _app(wanted: str | None) -> typer.Typer:
    app = typer.Typer(no_args_is_help=True, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
    app.callback(invoke_without_command=True)(_root)
    names = [module.name for module in pkgutil.iter_modules(commands.__path__)]
    for name in [wanted] if wanted in names else sorted(names, key=lambda name: (*_FIRST, name).index(name)):
        module = import_module(f"{commands.__name__}.{name}")
        app.command(name, context_settings=getattr(module, "CONTEXT", None))(getattr(module, str(name)))
    return app


def main() -> None:
    try:
        _app(sys.argv[1] if len(sys.argv) > 1 else None)(prog_name="tracemerge")
    except TracemergeError as error:
        sys.exit(f"tracemerge: {error}")
