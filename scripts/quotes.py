"""Run the commands that the manual shows, and bring the output that it quotes up to date.

    python -m scripts.quotes [PAGE ...]

A `console` block holds shell commands after `$ `, and a `pycon` block holds lines of Python after `>>> `. A page's
blocks run in order, in a folder that has the repository's fixtures and examples. Other blocks are not run.

What follows a command is its quote: excerpts of its output, with an empty line or `…` between them. An excerpt is found
again by the line that is most like its first, so to add one, write roughly that line and as many more as you want.
"""

import io
import os
import re
import shlex
import subprocess
import sys
import tempfile
from contextlib import chdir, redirect_stderr, redirect_stdout
from difflib import SequenceMatcher
from itertools import takewhile
from pathlib import Path
from unittest.mock import patch

from tests.support import ROOT, printed

PAGES = sorted(ROOT.glob("docs/guides/*.md"))
BLOCK = re.compile(r"^```(?:console|pycon)\n(.*?)^```", re.MULTILINE | re.DOTALL)
# A prompt, its command with any continued lines, and all up to the next prompt.
COMMAND = re.compile(r"^(\$|>>>) ((?:.*\\\n)*.*)\n((?:(?!\$ |>>> ).*\n)*)", re.MULTILINE)
NUMBER = re.compile(r"(?<![\w.])(\d[\d,]*(?:\.\d+)?)")
CONTINUATION = re.compile(r"  \S+(?: \S+)*")  # unlike an indented row of a table, it has no wide gaps
WIDTH = 80
OMITTED = "…"
LEAST_LIKENESS = 0.5


class LostExcerptError(Exception):
    """Nothing like an excerpt is printed any more, so the page needs an author."""


def refreshed(page: str) -> str:
    """Run a page's commands, and return its text with the quotes as they are printed now."""
    names = {}  # of the page's Python session

    def refresh_command(found: re.Match) -> str:
        prompt, command, quote = found.groups()
        output = run_shell(command) if prompt == "$" else run_python(command, names)
        return f"{prompt} {command}\n{requote(quote, output)}"

    def refresh_block(found: re.Match) -> str:
        return found[0].replace(found[1], COMMAND.sub(refresh_command, found[1]))

    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    settings = patch.dict(os.environ, PATH=path, COLUMNS=str(WIDTH))
    with tempfile.TemporaryDirectory() as folder, chdir(folder), settings:
        for name in ("fixtures", "examples"):
            Path(name).symlink_to(ROOT / name)
        return BLOCK.sub(refresh_block, page)


def run_shell(command: str) -> str:
    """Return what a command prints. It must succeed. Plain calls of tracemerge run in this process, for speed."""
    command = command.replace("\\\n", " ")
    program, *arguments = shlex.split(command)
    if program == "tracemerge" and not re.search(r"[$*|;&<>{#]", re.sub("'[^']*'", "", command)):
        with redirect_stderr(io.StringIO()) as messages:
            try:
                return printed(*arguments) + messages.getvalue()
            except AssertionError:
                raise RuntimeError(f"{command} failed:\n{messages.getvalue()}") from None
    done = subprocess.run(["bash", "-c", command], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{command} failed:\n{done.stderr}")
    return done.stdout + done.stderr


def run_python(line: str, names: dict) -> str:
    with redirect_stdout(io.StringIO()) as output:
        exec(compile(line, "<manual>", "single"), names)
    return output.getvalue()


def requote(quote: str, output: str) -> str:
    """Replace each excerpt of a quote by the lines of the output that it stands for, as far as the next empty one."""
    lines = whole_lines(output)
    quoted, end = [], None
    for excerpt in filter(None, re.split(f"\n{OMITTED}?\n", quote.rstrip("\n"))):
        old = whole_lines(excerpt)
        start = max(range(len(lines)), key=lambda at: likeness(old[0], lines[at]), default=None)
        if start is None or likeness(old[0], lines[start]) < LEAST_LIKENESS:
            raise LostExcerptError(f"Nothing like {old[0]!r} is in this output:\n{output}")
        if end is not None:
            quoted.append(OMITTED if start < end or any(lines[end:start]) else "")
        new = list(takewhile(bool, lines[start : start + len(old)]))
        quoted += new
        end = start + len(new)
    return "".join(f"{line}\n" for line in quoted)


def whole_lines(output: str) -> list[str]:
    """Split into lines, but keep a wrapped one together, so that no quote ends in the middle of a sentence."""
    lines: list[str] = []
    for line in map(str.rstrip, output.splitlines()):
        if lines and len(lines[-1]) > WIDTH // 2 and CONTINUATION.fullmatch(line):
            lines[-1] += f"\n{line}"
        else:
            lines.append(line)
    return lines


def likeness(one: str, other: str) -> float:
    return SequenceMatcher(None, " ".join(one.split()), " ".join(other.split()), autojunk=False).ratio()


def agree(one: str, other: str) -> bool:
    """Whether two lines differ only in spacing, and in figures by 2% or by one in the last digit, as on another CPU."""
    parts, other_parts = (NUMBER.split(" ".join(line.split())) for line in (one, other))
    if parts[::2] != other_parts[::2]:
        return False
    for figure, other_figure in zip(parts[1::2], other_parts[1::2], strict=True):
        value, other_value = (float(text.replace(",", "")) for text in (figure, other_figure))
        last_digit = 10 ** -len(figure.partition(".")[2])
        if abs(value - other_value) > max(0.02 * value, 1.01 * last_digit):
            return False
    return True


if __name__ == "__main__":
    for file in [Path(name).absolute() for name in sys.argv[1:]] or PAGES:
        file.write_text(refreshed(file.read_text(encoding="utf-8")), encoding="utf-8")
