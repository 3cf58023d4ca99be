"""Whether stored JSON has the types that its format promises."""

from typing import Any


def check(value: Any, shape: Any, where: str = "") -> None:
    """Raise ValueError, naming the first value that does not fit.

    A shape is a type or a union; a set of the texts allowed; `[item]` for a list; `(first, second)` for a list of
    just those; or a dict of the keys that are known, in which the key `str` stands for all others.
    """
    if isinstance(shape, dict):
        fits = isinstance(value, dict)
        if fits:
            for key, item in value.items():
                check(item, shape.get(key, shape.get(str, object)), f"{where}.{key}".lstrip("."))
    elif isinstance(shape, list | tuple):
        fits = isinstance(value, list) and (isinstance(shape, list) or len(value) == len(shape))
        if fits:
            for number, item in enumerate(value):
                check(item, shape[0] if isinstance(shape, list) else shape[number], f"{where}[{number}]")
    elif isinstance(shape, set):
        fits = isinstance(value, str) and value in shape
    else:
        fits = isinstance(value, shape) and not (isinstance(value, int) and abs(value) >= 2**63)
    if not fits:
        raise ValueError(f"its `{where}` cannot be {str(value)[:40]}")
