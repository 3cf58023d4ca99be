"""Print to the terminal."""

import codecs
import math
import os
import sys
import textwrap
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from tracemerge.model.errors import TracemergeError

if TYPE_CHECKING:
    from rich.console import RenderableType

_PIPE_WIDTH = 80
_LOGGED_EVERY_S = 30


class CheckedOutput:
    """Wraps the standard output, so that a failure to write there is told apart from any other OSError."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.write, self.flush = (partial(self._call, call) for call in (self._stream.write, self._stream.flush))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def _call(self, call: Callable[..., Any], *arguments: str) -> Any:
        try:
            return call(*arguments)
        except OSError as problem:
            if arguments == ("",):  # typer probes the stream so, and ignores any error
                raise
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python would try once more as it exits
            if isinstance(problem, BrokenPipeError):
                raise
            raise TracemergeError(f"Cannot print: {problem.strerror}. Check that the output has room.") from None


def _width(stream: TextIO) -> int | None:
    """Return COLUMNS, or else the width of the stream's terminal if it has one."""
    with suppress(KeyError, ValueError):
        if (columns := int(os.environ["COLUMNS"])) > 0:
            return columns
    with suppress(OSError, ValueError):
        return os.get_terminal_size(stream.fileno()).columns or None
    return None


def stderr_lines(message: str) -> list[str]:
    """Wrap a message to the terminal. A log gets it on one line, and an indented line is a command to copy."""
    lines = (message if message.startswith(" ") else f"tracemerge: {message}").split("\n")
    if not (width := _width(sys.stderr)):
        return lines
    wrapper = textwrap.TextWrapper(width, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)
    return [part for line in lines for part in ([line] if line.startswith(" ") else wrapper.wrap(line))]


def say(message: str) -> None:
    """Print on stderr, ignoring errors: a closed terminal must not cost a recording or a restored setting."""
    with suppress(OSError):
        print("\n".join(stderr_lines(message)), file=sys.stderr, flush=True)


def show(*parts: "RenderableType") -> None:
    """Print on stdout. A string, such as Markdown, is not wrapped."""
    from rich.console import Console

    _allow_any_encoding()
    console = Console(width=_width(sys.stdout) or _PIPE_WIDTH, markup=False, highlight=False, emoji=False)
    for part in parts:
        console.print(part, soft_wrap=isinstance(part, str), crop=False)


def _allow_any_encoding() -> None:
    """Write +/- for ± and so on where the output cannot encode them: a question mark means something in a table."""
    from tracemerge.text import ASCII

    def spell_out(problem: UnicodeError) -> tuple[str, int]:
        assert isinstance(problem, UnicodeEncodeError)
        lacking = problem.object[problem.start : problem.end]
        return "".join(ASCII.get(c) or ascii(c)[1:-1] for c in lacking), problem.end

    codecs.register_error("tracemerge", spell_out)
    sys.stdout.reconfigure(errors="tracemerge")  # type: ignore[union-attr]


def stage_printer(every_s: float, at_once: bool = False) -> Callable[[str], None]:
    """Make a function that prints a new stage as a line, at most so often: the first only if `at_once`."""
    printed, printed_at = "", -math.inf if at_once else None

    def print_stage(stage: str) -> None:
        nonlocal printed, printed_at
        now = time.monotonic()
        if printed_at is None:
            printed_at = now
        if stage != printed and now >= printed_at + every_s:
            printed, printed_at = stage, now
            say(stage)

    return print_stage


@contextmanager
def progress(every_s: float | None = None) -> Iterator[Callable[[str], None]]:
    """Yield a function that names the current stage, which a terminal shows with the time so far.

    With `every_s`, a new stage is instead printed as a line, at most that often, so as not to garble a program's.
    A batch job's log gets such lines too, once the work has become long.
    """
    if every_s or not sys.stderr.isatty():
        yield stage_printer(every_s or _LOGGED_EVERY_S, at_once=bool(every_s))
        return
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True) as shown:
        task = shown.add_task("Starting", total=None)
        yield lambda stage: shown.update(task, description=stage)


def wrote_paper(folder: Path | None) -> None:
    if folder:
        say(f"wrote {folder / 'paper.tex'} and its parts. Read {folder / 'notes.txt'} for what they lack.")
