"""Read the lists of a JSON file one value at a time, since a log holds every prompt and the time of every token."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO

from tracemerge.model import limits
from tracemerge.model.errors import TracemergeError
from tracemerge.readers.source import Source

_BLOCK, _LONGEST_KEY = 1 << 22, 256  # characters
_BETWEEN, _STRUCTURE = re.compile(r"[\s,]*"), re.compile(r"[,\]}\s]")


def has_keys(source: Source, *keys: str) -> bool:
    """Whether a file is JSON whose beginning has all these keys. Each is a regular expression."""
    head = source.head.decode("utf-8-sig", "replace").lstrip()
    return head.startswith(("{", "[")) and all(re.search(rf'(?<!\\)"(?:{key})"\s*:', head) for key in keys)


class JsonStream:
    def __init__(self, file: TextIO, name: str) -> None:
        self._file, self._name, self._text, self._at = file, name, "", 0
        self._decode = json.JSONDecoder().raw_decode
        self.cut_off = False

    def lists(self, *keys: str) -> Iterator[tuple[str, Iterator[Any]]]:
        """Yield the values of each list under one of these keys, at any depth. Inside a string, quotes are escaped."""
        opening = re.compile(rf'"({"|".join(keys)})"\s*:\s*\[')
        while True:
            if found := opening.search(self._text, self._at):
                self._at = found.end()
                yield found[1], self._values(closed=True)
                continue
            ended = self._text[-_LONGEST_KEY:].rstrip().endswith(("}", "]"))
            self._at = max(self._at, len(self._text) - _LONGEST_KEY)
            if not self._more():
                self.cut_off |= not ended
                return

    def records(self) -> Iterator[Any]:
        """Yield the objects of JSON Lines, or of a file that is one list."""
        self._more()
        listed = re.match(r"\s*\[", self._text)
        self._at = listed.end() if listed else 0
        return self._values(closed=bool(listed))

    def _values(self, closed: bool) -> Iterator[Any]:
        while True:
            self._at = _BETWEEN.match(self._text, self._at).end()  # type: ignore[union-attr]
            if closed and self._text.startswith("]", self._at):
                return
            try:
                value, end = self._decode(self._text, self._at)
            except json.JSONDecodeError as problem:
                if _STRUCTURE.search(self._text, problem.pos) and not problem.msg.startswith("Unterminated"):
                    raise self._damaged(problem.msg, problem.pos) from None
            except (ValueError, RecursionError) as problem:
                raise self._damaged(str(problem), self._at) from None
            else:
                # A number at the end of a block may go on in the next.
                if isinstance(value, dict) or _STRUCTURE.search(self._text, end):
                    self._at = end
                    yield value
                    continue
            if not self._more():
                self.cut_off |= closed or self._at < len(self._text)
                return

    def _more(self) -> bool:
        if len(self._text) - self._at > limits.RECORD_BYTES:
            raise TracemergeError(
                f"{self._name} goes on for over {limits.RECORD_BYTES >> 20} MiB without a whole request, which is past "
                "the limit. Save it without the prompts and answers."
            )
        block = self._file.read(_BLOCK)
        self._text, self._at = self._text[self._at :] + block, 0
        return bool(block)

    def _damaged(self, cause: str, at: int) -> TracemergeError:
        near = self._text[max(at - 20, 0) : at + 20]
        return TracemergeError(f"{self._name} is not valid JSON ({cause}, near {near!r}). Copy it again.")


@contextmanager
def streamed(source: Source, writer: str) -> Iterator[JsonStream]:
    """Open a file. A value of the wrong type, met while it is open, is the file's fault."""
    with source.path.open(encoding="utf-8-sig", errors="replace") as file:
        try:
            yield JsonStream(file, source.name)
        except (TypeError, ValueError, AttributeError, LookupError, OverflowError) as problem:
            raise TracemergeError(
                f"{source.name} does not list its requests as {writer} does ({type(problem).__name__}: {problem}). "
                "Give the file as it was written, or a CSV of requests."
            ) from None
