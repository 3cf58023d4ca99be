"""The commands, as typer parses them. Each module of `commands` holds the function of its own name."""

import pkgutil
from importlib import import_module
from typing import Annotated

import typer

from tracemerge import __version__
from tracemerge.cli import commands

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


def app(wanted: str | None) -> typer.Typer:
    made = typer.Typer(
        no_args_is_help=True, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False
    )
    made.callback(invoke_without_command=True)(_root)
    names = [module.name for module in pkgutil.iter_modules(commands.__path__)]
    for name in [wanted] if wanted in names else sorted(names, key=lambda name: (*_FIRST, name).index(name)):
        module = import_module(f"{commands.__name__}.{name}")
        made.command(name, context_settings=getattr(module, "CONTEXT", None))(getattr(module, str(name)))
    return made
