"""Check the arguments of Python callers, which no command line has parsed, so that a slip gets a clear error."""

import inspect
from collections.abc import Callable, Collection, Mapping
from numbers import Integral, Real
from os import PathLike
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, get_args, get_origin

from tracemerge.model.errors import TracemergeError

# By annotation: the class that a value must have, and what a message calls it.
_SIMPLE_TYPES: dict[Any, tuple[Any, str]] = {
    str: (str, "text"),
    int: (Integral, "a whole number"),
    float: (Real, "a number"),
    PathLike: (PathLike, "a path"),
    Callable: (Callable, "a function"),
    NoneType: (NoneType, "None"),
}


def check_types(function: Callable[..., Any], given: Mapping[str, object]) -> None:
    """Check a function's arguments against its annotations, as `check_types(merge, locals())`.

    This covers numbers, text, paths and functions. Containers go through `mapping`, `several` and `path`.
    """
    for name, parameter in inspect.signature(function).parameters.items():
        members = get_args(parameter.annotation) if type(parameter.annotation) is UnionType else [parameter.annotation]
        types = [get_origin(member) or member for member in members]
        if parameter.kind is parameter.VAR_POSITIONAL or not all(kind in _SIMPLE_TYPES for kind in types):
            continue
        if not any(isinstance(given[name], _SIMPLE_TYPES[kind][0]) for kind in types):
            wanted = " or ".join(_SIMPLE_TYPES[kind][1] for kind in types if kind is not NoneType)
            raise TracemergeError(f"{name}= takes {wanted}, not {given[name]!r}.")


def path(given: object) -> Path:
    """Check one of the files and folders that a function takes any number of."""
    if not isinstance(given, str | PathLike):
        raise TracemergeError(f"Give each file or folder as an argument of its own, not a {type(given).__name__}.")
    return Path(given)


def mapping(name: str, given: object, convert: Callable[[Any], Any], example: str) -> dict[str, Any]:
    """Check a mapping or None. Its keys, which may be paths or numbers, become text, and its values are converted."""
    try:
        if given is None or isinstance(given, Mapping):
            return {str(key): convert(value) for key, value in (given or {}).items()}
    except (TypeError, ValueError):
        pass
    raise TracemergeError(f"{name}= takes a mapping, such as {example}, not {given!r}.")


def several(name: str, given: object, convert: Callable[[Any], Any], example: str) -> list[Any]:
    """Check a list, or any collection but text, and convert its items."""
    try:
        if isinstance(given, Collection) and not isinstance(given, str):
            return [convert(item) for item in given]
    except (TypeError, ValueError):
        pass
    raise TracemergeError(f"{name}= takes a list, such as {example}, not {given!r}.")
