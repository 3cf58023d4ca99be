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
        column: {kind: re.compile(pattern.lower()) for kind, pattern in kinds.items()}
        for column, kinds in rules.items()
    }


def kind_of(name: str, column: str) -> str:
    """Say what a kernel's full name tells of its `operation`, `precision` or `style`, by kinds.toml. Else `other`."""
    name = name[:_NAME_CHARS].lower()  # as the patterns are, which is far quicker than IGNORECASE
    if column == "precision":  # a template's arguments are its data's types, and its parameters often are not
        name = name.rpartition(">(")[0] or name
    return next((kind for kind, pattern in _patterns()[column].items() if pattern.search(name)), "other")
