"""Tell a kernel's operation and precision from its name, by the rules in kinds.toml. These are finer than families."""

import re
import tomllib
from functools import cache
from importlib.resources import files

_NAME_CHARS = 2000  # the rest of a long name says nothing more of its kind


@cache
def _patterns() -> dict[str, dict[str, re.Pattern[str]]]:
    rules = tomllib.loads((files(__package__) / "kinds.toml").read_text(encoding="utf-8"))
    return {
        column: {kind: re.compile(pattern, re.IGNORECASE) for kind, pattern in kinds.items()}
        for column, kinds in rules.items()
    }


def kind_of(name: str, column: str) -> str:
    """Say what a kernel's full name tells of its `operation` or its `precision`, by kinds.toml. Else `other`."""
    return next((kind for kind, pattern in _patterns()[column].items() if pattern.search(name[:_NAME_CHARS])), "other")
