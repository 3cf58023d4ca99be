"""Read JSON as tools write it: one value, or several in a row."""

import json
import re
from collections.abc import Iterator
from typing import Any

from tracemerge.model.errors import TracemergeError
from tracemerge.readers.source import Source


def documents(text: str, start: int = 0) -> Iterator[tuple[int, Any]]:
    """Yield each value, or each item of a top-level list, with its line.

    A damaged value gives None, and reading goes on at the next line that opens a value.
    """
    decoder, at, line, counted = json.JSONDecoder(), start, 1, 0
    while found := re.compile(r"[^\s\ufeff]").search(text, at):
        line, counted = line + text.count("\n", counted, found.start()), found.start()
        try:
            document, at = decoder.raw_decode(text, found.start())
        except (ValueError, RecursionError):
            following = re.compile(r"\n[\[{]").search(text, found.start())
            document, at = None, following.start() if following else len(text)
        yield from ((line, one) for one in (document if isinstance(document, list) else [document]))


def whole_documents(source: Source) -> list[Any]:
    """Return every JSON value of a trace. It is an error if one is damaged."""
    found = list(documents(source.text()))
    if damaged := [line for line, document in found if document is None]:
        raise TracemergeError(
            f"{source.name} is cut off or damaged, in the JSON that begins on line {damaged[0]}. "
            "Copy it again, or profile again and let the program end normally."
        )
    return [document for _, document in found]
