"""What goes wrong: errors stop the work, caveats travel with the result."""

import errno
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from tracemerge.model.codes import INCIDENTAL, WARNINGS, Code, Effect, Level

ONE_RUN = (
    "Power and trace must come from one run:\n"
    "  tracemerge record -- nsys profile -t cuda,nvtx --export sqlite -f true -o run ./app"
)
MORE_MEMORY = "Ask for more memory, as with Slurm's --mem or `ulimit -v`, or trace and record less of the run."
# Native libraries report a failed allocation only in words: SQLite, zstd, C++, the loader and threads' stacks.
_NO_MEMORY = re.compile(
    r"out of memory|not enough memory|bad_alloc|cannot allocate memory|failed to map segment|can't start new thread"
    r"|failed to launch worker thread",
    re.IGNORECASE,
)
_BY_CODE: Any = None


class TracemergeError(Exception):
    """A problem that the user can fix. The message names the file, the cause and the remedy."""


def is_out_of_memory(problem: BaseException | None) -> bool:
    """Say whether an error, or one that led to it, is a lack of memory."""
    while problem is not None:
        if isinstance(problem, OSError) and problem.errno:  # its text holds a user's file name
            if problem.errno == errno.ENOMEM:
                return True
        elif isinstance(problem, MemoryError) or (
            not isinstance(problem, TracemergeError) and _NO_MEMORY.search(str(problem))
        ):
            return True
        problem = problem.__cause__ or problem.__context__
    return False


@dataclass(frozen=True)
class Caveat:
    """A warning as data. Scripts match on `code`, which is stable; `message` ends with the remedy.

    `level` is "warning" if you should act on it, and "note" if it only tells you how to read the figures.
    """

    code: Code
    message: str
    # Tells apart the findings that share a code, so that only like ones are folded across hosts. It is not stored.
    cause: str = field(default="", compare=False, repr=False)
    level: Level = _BY_CODE

    def __post_init__(self) -> None:
        if self.level not in ("warning", "note"):  # it was not given, or an earlier release did not store it
            object.__setattr__(self, "level", WARNINGS[self.code].level if self.code in WARNINGS else "warning")

    def stored(self) -> dict[str, str]:
        """Return the warning as every stored format holds it."""
        return {"code": self.code, "message": self.message, "level": self.level}


def at_level(warnings: Iterable[Caveat], level: Level) -> list[Caveat]:
    """Select the warnings, or the notes."""
    return [caveat for caveat in warnings if caveat.level == level]


def by_code(warnings: Iterable[Caveat]) -> dict[Code, list[str]]:
    """Gather the messages of each code."""
    messages: dict[Code, list[str]] = {}
    for caveat in warnings:
        messages.setdefault(caveat.code, []).append(caveat.message)
    return messages


def effects(warnings: Iterable[Caveat]) -> list[str]:
    """Say in a clause each how these warnings bear on the figures, the gravest first."""
    codes = {caveat.code for caveat in warnings}
    effect_of = {code: WARNINGS[code].effect if code in WARNINGS else None for code in codes}
    clauses = [effect.value for effect in Effect if effect in effect_of.values()]
    if any(effect is None and code not in INCIDENTAL for code, effect in effect_of.items()):
        clauses.append("tracemerge gave other warnings")
    return clauses
