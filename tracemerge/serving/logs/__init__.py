"""Logs of an inference server's requests. Each format has a module, and this one has what they share."""

import hashlib
import json
import math
import re
import sys
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from statistics import median
from typing import Any, NamedTuple, TextIO

import numpy as np
import pandas as pd

from tracemerge import text
from tracemerge.model import limits, redact
from tracemerge.model.capture import Capture, Clock
from tracemerge.model.columns.tables import LABEL, REQUESTS, Floats, coded, table
from tracemerge.model.errors import Caveat, TracemergeError
from tracemerge.model.gpu_lists import parse_gpus, spell_gpus
from tracemerge.model.options import ReadOptions
from tracemerge.readers.source import MALFORMED, Source

_REACH_S, _LATEST_S = 30 * 86400, 4e9  # from the middle of a log's times; and in any case
_SLACK_S = 0.01  # a first token may be this much later than the end, since clients round
_MOST_TOKENS = 1e9
_ROUNDED_TO_US = [ms * 1000 for ms in (100_000, 60_000, 10_000, 5000, 2000, 1000, 500, 250, 200, 100, 50, 10, 1)]
_BLOCK, _LONGEST_KEY = 1 << 22, 256  # characters
_BETWEEN, _STRUCTURE = re.compile(r"[\s,]*"), re.compile(r"[,\]}\s]")


def number(value: Any) -> float:
    """Convert a JSON value to a float, with NaN for null."""
    return math.nan if value is None else float(value)


def gaps_of(gaps: Sequence[float] | None, scale: float = 1) -> tuple[float, float]:
    """Reduce the times between a request's tokens to their count and their median."""
    return (len(gaps), median(gaps) * scale) if gaps else (0, math.nan)


class Request(NamedTuple):
    """One request, as a log gives it. Times are in seconds, and None is a missing value. REQUESTS has the meanings."""

    name: Any
    record: Mapping[str, Any]  # all that the log says of it, in which its labels are sought
    start_s: Any
    end_s: Any
    first_token_s: Any
    input_tokens: Any
    output_tokens: Any
    queue_s: Any = None
    failed: bool = False
    run: int = 0
    gaps: float = 0
    gap_s: float = math.nan


def read_requests(
    source: Source, form: str, writer: str, parse: Callable[["JsonStream"], Iterable[Request]], options: ReadOptions
) -> Capture:
    """Make a capture of the requests that `parse` finds in a JSON file. `writer` names the tool in messages."""
    names, numbers = [], array("d")
    texts: dict[str, list[str]] = {key: [] for key in ("gpu", *options.labels)}
    with open_stream(source, writer) as stream:
        for name, record, *figures in parse(stream):
            names.append(as_text(name))
            numbers.extend(map(number, figures))
            for key, values in texts.items():
                values.append(sys.intern(as_text(_find(record, key) if key in options.labels else record.get(key))))
    fields = Request._fields[2:]
    columns = dict(zip(fields, np.asarray(numbers).reshape(-1, len(fields)).T, strict=True))
    message = f"{source.name} is cut off, so its later requests are missing. Copy it again."
    warnings = [Caveat("truncated_file", message)] if stream.cut_off else []
    capture = capture_of(source.name, form, Clock(), warnings, name=pd.array(names, dtype=str), **columns)
    return with_labels(capture, {key: pd.Categorical(values) for key, values in texts.items() if any(values)}, options)


def as_text(value: Any) -> str:
    """Convert a JSON value to text that any output can hold, with "" for null."""
    return "" if value is None else str(value).encode(errors="replace").decode()


def _find(record: Mapping[str, Any], key: str) -> Any:
    """Look for a key in an object, and failing that in the objects within it."""
    if key in record:
        return record[key]
    found = (_find(value, key) for value in record.values() if isinstance(value, dict))
    return next((value for value in found if value is not None), None)


def capture_of(
    source: str, form: str, clock: Clock, warnings: Sequence[Caveat], start_s: Floats, end_s: Floats, **columns: Any
) -> Capture:
    """Make a capture from columns of REQUESTS, with times in seconds and NaN for what is missing.

    Every request keeps its place. One whose times cannot be true is marked as not `timed`.
    """
    columns = {"name": "", "position": np.arange(len(start_s))} | columns
    rows = table(REQUESTS, start_ns=np.zeros(len(start_s)), end_ns=0, source=source, **columns)
    for count in ("input_tokens", "output_tokens"):
        rows[count] = rows[count].where(rows[count].between(0, _MOST_TOKENS)).round()
    with np.errstate(invalid="ignore"):
        length_s = end_s - start_s
    failed, first_token_s = rows.failed.to_numpy(), rows.first_token_s.to_numpy()
    timed = (length_s >= 0) & (np.abs(start_s) < _LATEST_S) & (length_s < _REACH_S)
    answered = ~failed | (first_token_s > 0)
    if not (timed & answered & (length_s > 0)).any():
        cause = "all failed" if failed.all() else "have no times or no length, or end before they start"
        found = f"{text.count(len(rows), 'request')}, which {cause}" if len(rows) else "no requests"
        raise TracemergeError(f"{source} lists {found}. Check that the client reached the server, and run it again.")
    middle_s = float(np.quantile(start_s[timed & answered], 0.5, method="lower"))
    timed &= np.abs(start_s - middle_s) < _REACH_S
    sound = timed & answered
    # Durations that are all alike, as in a log that was made up, show no rounding.
    durations = (
        min(_resolution_s(own), 1)
        for own in (length_s[sound], first_token_s[sound])
        if pd.Series(own).round(5).nunique() > 1
    )
    resolution_s = max([_resolution_s(start_s[sound]), *durations])
    timed &= (length_s > 0) | (resolution_s >= _SLACK_S)  # coarse times give a short request no length
    for edge, seconds in (("start_ns", start_s), ("end_ns", end_s)):
        rows[edge] = np.round(np.where(timed, seconds, middle_s) * 1e6).astype(np.int64) * 1000

    late = timed & ((first_token_s > length_s + max(_SLACK_S, resolution_s)) | (first_token_s < 0))
    if late.sum() > timed.sum() / 2:
        raise TracemergeError(f"{source}: most first tokens lie outside their requests. Check the times' units.")
    rows = rows.assign(timed=timed, first_token_s=rows.first_token_s.where(timed & ~late), resolution_s=resolution_s)
    if (wrong := (~timed & ~failed & (rows.output_tokens != 0).to_numpy()) | late).any():
        message = (
            f"{source} has {text.count(int(wrong.sum()), 'request')} with missing or impossible times, such as number "
            f"{int(wrong.argmax())}, counting from 0. Those with no start and end get no energy. Theirs is in the "
            "others' figures, and the lower bounds allow for that. Check the client's clock."
        )
        warnings = [*warnings, Caveat("absurd_times", message, "request")]
    return Capture(source, form, clock=clock, requests=rows, warnings=tuple(warnings))


def _resolution_s(seconds: Floats) -> float:
    """Find the largest unit to which times were rounded, or 0 if it is under a millisecond."""
    microseconds = np.round(seconds[np.abs(seconds) < _LATEST_S] * 1e6).astype(np.int64)
    units = _ROUNDED_TO_US if microseconds.any() else ()
    return next((unit / 1e6 for unit in units if ((microseconds + 1) % unit <= 2).all()), 0)


def with_labels(capture: Capture, found: Mapping[str, Any], options: ReadOptions) -> Capture:
    """Add the requests' GPUs and the labels of `--label`, from the file's columns of those names."""
    rows = capture.requests
    if "gpu" in found:
        rows = rows.assign(gpu=_gpus(capture.source, found["gpu"]))
    for label in options.labels:
        if (values := found.get(label, rows[label].array if label in ("source", "gpu") else None)) is None:
            raise TracemergeError(
                f"{capture.source} has no column or attribute '{label}', so --label cannot group its requests. Name "
                "one that every log has, or `source` for the logs themselves."
            )
        values = pd.Categorical(values)
        rows = rows.assign(**{LABEL + label: coded(values.codes, [_shown(label, name) for name in values.categories])})
    return replace(capture, requests=rows)


def _shown(label: str, value: str) -> str:
    """Hash a label's value if it is a secret. A tenant is often known only by its key, which must reach no output."""
    return hashlib.sha256(value.encode()).hexdigest()[:12] if redact.holds_secret(label, value) else value


def _gpus(source: str, values: pd.Categorical) -> pd.Categorical:
    """Spell each list of GPUs in one way. A column that has none, such as one of models' names, binds no request."""
    lists = [spell_gpus(parse_gpus(words)) for words in values.categories]
    unknown = [words for words, found in zip(values.categories, lists, strict=True) if words and not found]
    if unknown and any(lists):
        raise TracemergeError(
            f"{source}: '{text.printable(unknown[0])}' in the column `gpu` names no GPU. Write numbers as nvidia-smi "
            "shows them, such as 0 or 0-3 or node2:0, or UUIDs."
        )
    return coded(values.codes, lists)


class JsonStream:
    """Reads the lists of a JSON file one value at a time, since a log holds every prompt and every token's time."""

    def __init__(self, file: TextIO, name: str) -> None:
        self._file, self.name, self._text, self._at = file, name, "", 0
        self._decode = json.JSONDecoder().raw_decode
        self.cut_off = False

    def lists(self, *keys: str, objects: Sequence[str] = ()) -> Iterator[tuple[str, Iterator[Any]]]:
        """Yield the key and the values of each list under one of these keys, at any depth.

        An object under one of the keys in `objects` comes as a list of one.
        """
        opening = re.compile(rf'"({"|".join(keys)})"\s*:\s*\[|"({"|".join(objects) or "(?!)"})"\s*:\s*(?=\{{)')
        while True:
            if found := opening.search(self._text, self._at):
                self._at = found.end()
                yield (
                    (found[1], self._values(closed=True))
                    if found[1]
                    else (found[2], islice(self._values(closed=False), 1))
                )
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
                    raise self._damage_error(problem.msg, problem.pos) from None
            except (ValueError, RecursionError) as problem:
                raise self._damage_error(str(problem), self._at) from None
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
                f"{self.name} goes on for over {limits.RECORD_BYTES >> 20} MiB without a whole request, which is past "
                "the limit. Save it without the prompts and answers."
            )
        block = self._file.read(_BLOCK)
        self._text, self._at = self._text[self._at :] + block, 0
        return bool(block)

    def _damage_error(self, cause: str, at: int) -> TracemergeError:
        near = self._text[max(at - 20, 0) : at + 20]
        return TracemergeError(f"{self.name} is not valid JSON ({cause}, near {near!r}). Copy it again.")


@contextmanager
def open_stream(source: Source, writer: str) -> Iterator[JsonStream]:
    """Open a JSON file. A value of the wrong type, met inside the block, is reported as the file's fault."""
    with source.path.open(encoding="utf-8-sig", errors="replace") as file:
        try:
            yield JsonStream(file, source.name)
        except MALFORMED as problem:
            raise TracemergeError(
                f"{source.name} does not list its requests as {writer} does. "
                "Give the file as it was written, or a CSV of requests."
            ) from problem
