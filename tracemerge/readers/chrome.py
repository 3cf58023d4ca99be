"""Parse a Chrome trace's events into Arrow arrays, a block at a time. Events that are not valid JSON are dropped."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from enum import IntEnum
from threading import Lock
from typing import BinaryIO, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from tracemerge.model import limits
from tracemerge.model.columns.blocks import in_threads
from tracemerge.model.columns.tables import Ints
from tracemerge.model.errors import Caveat, TracemergeError
from tracemerge.readers import columns
from tracemerge.readers.checks import require_within_limits
from tracemerge.readers.source import Source
from tracemerge.text import count

BLOCK_BYTES = 8 << 20
DOCUMENT_BYTES = 1 << 17  # Arrow refuses a JSON document of over a megabyte
# Times are microseconds. A float would lose the nanoseconds of a Unix time.
_TO_NANOSECONDS, _ANY_DECIMALS = pa.decimal128(38, 3), pa.decimal128(38, 20)
_LATEST_US = 4 * 10**15
_EVENT = [*((key, pa.binary()) for key in ("ph", "cat", "name")), ("pid", pa.int64()), ("tid", pa.int64())]
_OPENING = re.compile(rb'\A\s*\[|"traceEvents"\s*:\s*\[')  # PyTorch 1.8 wrote a bare list
# The comma between two events. An object that has a phase or arguments is an event, and not part of one.
_BETWEEN = re.compile(rb'\}\s*,\s*(?=\{\s*"\w+"\s*:)(?=\{[^{}]*?"(?:ph|args)"\s*:)')
# A column has one type, so a key that holds text in some events and numbers in others is renamed in the former.
_NUMBER_KEYS = (
    rb"device|correlation|bytes|Sequence number|shared memory|registers per thread"
    rb"|Seq|Group size|In msg nelems|Out msg nelems|Src Rank|Dst Rank"
)
_TEXT_ARGUMENT = re.compile(rb'"(%b|block|Input type|Concrete Inputs)"(?=\s*:\s*")' % _NUMBER_KEYS)
_WHOLE_NUMBER = re.compile(rb'("(?:%b|pid|tid)"\s*:\s*)(?:"(\d{1,18})"|(-?\d{1,18})\.0+(?=\s*[,}]))' % _NUMBER_KEYS)
# These hold text. A number or a list of numbers there becomes text, and anything else is renamed.
_NOT_TEXT = re.compile(
    rb'"(Collective name|dtype|Process Group Name|Process Group Ranks)"\s*:\s*+(?!")(\d+(?=\s*[,}])|\[[\d\s,]*\])?'
)
_EXTENTS = re.compile(rb'"(?:grid|block)"\s*:\s*\[[\d\s.,"]*\]')
_NOT_FINITE = re.compile(rb'":\s*-?(?:inf|nan|Infinity|NaN)(?=\s*[,}])')
# A name that is no JSON string, up to the quote before the next key. Kineto escapes nothing in it.
_RAW_NAME = re.compile(
    rb'("(?:name|Call stack)"\s*:\s*)"(?!(?:[^"\\\x00-\x1f]++|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*+"\s*(?:,\s*"|\}))'
    rb'([^\n]{0,65536}?)"(?=\s*(?:,\s*"[\w ]+"\s*:|\}))'
)
_TEXT_ID = re.compile(rb'id"(?=\s*:\s*")')
_SIZES = re.compile(rb'"Input Dims"\s*:\s*(\[[\[\]\d\s,."-]*\])')

_Result = TypeVar("_Result")
Arguments = Sequence[tuple[str, pa.DataType]]


class _Care(IntEnum):
    """What parsing allows for. Each level takes longer, and so waits for the first block that needs it."""

    PLAIN = 0  # ids are numbers, and times are whole nanoseconds
    GENERAL = 1  # ids may be text, and their keys then end in `_text`
    MENDING = 2  # `_mend` repairs the text first


class EventStream:
    """The events of one file, with those of their `args` that `arguments` lists.

    Each key costs time in every event. So `rare` ones are only in the blocks whose text holds the word before them.
    Call `map_blocks` once. After that, `outside` holds the text around the events, and `losses` says what was lost.
    """

    def __init__(self, source: Source, arguments: Arguments, rare: Sequence[tuple[bytes, Arguments]] = ()) -> None:
        self._arguments, self._rare = arguments, rare
        self._path, self._name = source.path, source.name
        self.outside, self.damaged, self.cut_off = "", 0, False
        self._counting = Lock()
        self._care = _Care.GENERAL if any(key.endswith("id_text") for key, _ in arguments) else _Care.PLAIN

    def map_blocks(self, function: Callable[[pa.StructArray], _Result]) -> Iterator[_Result]:
        """Yield the function's result for each block of events, in order. Blocks are parsed on all cores."""
        with self._path.open("rb") as file:
            for results in in_threads(lambda words: list(map(function, self._parse(words))), self._blocks(file)):
                yield from results

    def losses(self, remedy: str) -> list[Caveat]:
        """Warn if the file is cut off or events were dropped."""
        found = []
        if self.cut_off:
            message = (
                f"{self._name} is cut off. The events before the cut are used, but the profiler does not write them "
                f"in order of time, so work may be missing from any part of the run. {remedy}"
            )
            found.append(Caveat("truncated_file", message, "trace"))
        if self.damaged:
            message = f"{self._name}: dropped {count(self.damaged, 'event')} of invalid JSON. {remedy}"
            found.append(Caveat("damaged_events", message))
        return found

    def _blocks(self, file: BinaryIO) -> Iterator[bytes]:
        """Cut the text into blocks of whole events."""
        pending = self._skip_header(file)
        while True:
            if cut := _last_boundary(pending):
                yield pending[: cut.start() + 1]
                pending = pending[cut.end() :]
            self._check_size(pending)
            if not (block := file.read(BLOCK_BYTES)):
                break
            pending += block
        yield self._last_events(pending)

    def _skip_header(self, file: BinaryIO) -> bytes:
        header = b""
        while not (opening := _OPENING.search(header)):
            self._check_size(header)
            if not (block := file.read(BLOCK_BYTES)):
                raise TracemergeError(f"{self._name} ends before its first event. Export or copy it again.")
            header += block
        self.outside = header[: opening.start()].decode(errors="replace")
        return header[opening.end() :]

    def _last_events(self, rest: bytes) -> bytes:
        """Split what follows the last boundary into whole events and the text after their list."""
        rest = _escape_names(rest)
        text, end, decoder = rest.decode("latin-1"), 0, json.JSONDecoder()  # one character to a byte
        while opening := re.compile(r"[\s,]*(?=\{)").match(text, end):
            try:
                end = decoder.raw_decode(text, opening.end())[1]
            except (ValueError, RecursionError):
                break
        after = rest[end:].strip()
        self.cut_off = not after.endswith(b"}" if self.outside else b"]") or not re.match(rb",?\s*\]", after)
        self.outside += after.decode(errors="replace")
        return rest[:end]

    def _parse(self, events: bytes) -> Iterator[pa.StructArray]:
        care = self._care
        text = _quote_sizes(_mend(events) if care == _Care.MENDING else events)
        text = _split_documents(text if care == _Care.PLAIN else _TEXT_ID.sub(b'id_text"', text))
        try:
            reading = pyarrow.json.ReadOptions(use_threads=False, block_size=len(text) + 1)
            parsing = pyarrow.json.ParseOptions(self._schema(events, care), True, "ignore")
            parsed = pyarrow.json.read_json(pa.BufferReader(text), reading, parsing)
        except pa.ArrowInvalid:
            if care == _Care.MENDING:
                yield from self._salvage(events)
            else:
                self._care = max(self._care, _Care(care + 1))
                yield from self._parse(events)
        else:
            yield parsed["events"].combine_chunks().flatten()

    def _schema(self, events: bytes, care: _Care) -> pa.Schema:
        arguments = [*self._arguments, *(key for word, keys in self._rare if _holds(events, word) for key in keys)]
        fields = [*_EVENT, ("args", pa.struct(arguments))]
        if care == _Care.PLAIN:
            fields += [("ts", _TO_NANOSECONDS), ("dur", _TO_NANOSECONDS)]
        else:
            fields += [("ts", _ANY_DECIMALS), ("dur", _ANY_DECIMALS)]
            fields += [("pid_text", pa.binary()), ("tid_text", pa.binary())]
        return pa.schema([("events", pa.list_(pa.struct(fields)))])

    def _salvage(self, events: bytes) -> Iterator[pa.StructArray]:
        """Halve a block until the events that spoil it stand alone."""
        if cut := _BETWEEN.search(events, len(events) // 2) or _last_boundary(events):
            yield from self._parse(events[: cut.start() + 1])
            yield from self._parse(events[cut.end() :])
            return
        with suppress(ValueError, RecursionError, LookupError, TypeError):  # Arrow also refuses what is only large
            require_within_limits(json.loads(events)["name"], self._name)
        with self._counting:
            self.damaged += 1
        if self.damaged > limits.DAMAGED_EVENTS:
            raise TracemergeError(
                f"{self._name} is damaged: over {limits.DAMAGED_EVENTS:,} of its events are not valid JSON of its "
                "profiler. Export or copy it again."
            )

    def _check_size(self, pending: bytes) -> None:
        if len(pending) > limits.RECORD_BYTES:
            raise TracemergeError(
                f"{self._name} goes on for over {limits.RECORD_BYTES >> 20} MiB without a whole event, which is past "
                "the limit. Export or copy it again."
            )


def nanoseconds(microseconds: pa.Array) -> Ints:
    """Convert microseconds to nanoseconds, exactly. A time that is absent, or too large to be one, becomes 0."""
    if microseconds.type != _TO_NANOSECONDS:
        microseconds = pc.round(microseconds, 3).cast(_TO_NANOSECONDS)
    thousandths = microseconds.fill_null(0)
    words = np.frombuffer(thousandths.buffers()[1] or b"", np.int64).reshape(-1, 2)
    low, high = words[thousandths.offset :][: len(thousandths)].T
    return np.where((high == low >> 63) & (np.abs(low) < _LATEST_US * 1000), low, 0)


def has_values(rows: pa.StructArray, key: str) -> bool:
    """Say whether any event, or any of their `args`, has this key."""
    return bool(rows.type.get_field_index(key) >= 0 and pc.struct_field(rows, key).null_count < len(rows))


def ids(events: pa.StructArray, key: str) -> Ints:
    """Read pids or tids. Older versions write a thread as "25738" and a stream as "stream 7"."""
    numbers: Ints = events.field(key).fill_null(0).to_numpy()
    if not has_values(events, f"{key}_text"):
        return numbers
    return numbers + columns.numbers_in(columns.decode_names(events.field(f"{key}_text")), r"-?\d{1,18}$", 0)


def given_names(events: pa.StructArray) -> list[tuple[str, int, int, str]]:
    """List the metadata events: what each names, such as "thread_name", its pid and tid, and the name."""
    events = events.take(np.flatnonzero(pc.equal(events.field("ph"), b"M").fill_null(False)))
    if not len(events):
        return []
    names = [
        (name or b"").decode(errors="replace").strip() for name in pc.struct_field(events, ["args", "name"]).to_pylist()
    ]
    found = zip(
        columns.decode_names(events.field("name")),
        ids(events, "pid").tolist(),
        ids(events, "tid").tolist(),
        names,
        strict=True,
    )
    return [one for one in found if one[-1]]


def _mend(events: bytes) -> bytes:
    """Undo what Kineto is known to write: sizes as text on ROCm, `inf` for a bandwidth, and any bytes in a name.

    A script that saved the trace again may also have written whole numbers as "7" or 7.0.
    """
    events = _EXTENTS.sub(
        lambda found: re.sub(rb'"(\d+)"|\.0+\b', rb"\1", found[0]), _WHOLE_NUMBER.sub(rb"\1\2\3", events)
    )
    events = _NOT_FINITE.sub(b'":null', _TEXT_ARGUMENT.sub(rb'"\1_text"', events))
    events = _NOT_TEXT.sub(_as_text, events)
    return _escape_names(events).decode(errors="replace").encode()


def _as_text(found: re.Match[bytes]) -> bytes:
    key, value = found.groups()
    return b'"%b":"%b"' % (key, b" ".join(value.split())) if value else b'"%b_other":' % key


def _escape_names(events: bytes) -> bytes:
    """Make JSON of names that hold backslashes, as paths do on Windows, quotes or control characters."""
    return _RAW_NAME.sub(lambda found: found[1] + json.dumps(found[2].decode(errors="replace")).encode(), events)


def _holds(events: bytes, word: bytes) -> bool:
    return events.rfind(word) >= 0  # for a word that is absent, this takes half the time of `in`


def _quote_sizes(events: bytes) -> bytes:
    """Turn operators' sizes into text. They nest to varying depths, which no Arrow type allows."""
    if not _holds(events, b"Input Dims") or len(parts := _SIZES.split(events)) == 1:
        return events
    sizes = b"\0".join(parts[1::2]).translate(None, b'" \t\r\n')
    parts[1::2] = (b'"sizes_text":"%b"' % sizes.replace(b"\0", b'"\0"sizes_text":"')).split(b"\0")
    return b"".join(parts)


def _split_documents(events: bytes) -> bytes:
    """Wrap the events in JSON documents that are small enough for Arrow, copying them only once."""
    pieces: list[bytes | memoryview] = [b'{"events":[']
    whole, start = memoryview(events), 0
    while cut := _BETWEEN.search(events, start + DOCUMENT_BYTES):
        pieces += [whole[start : cut.start() + 1], b']}\n{"events":[']
        start = cut.end()
    return b"".join([*pieces, whole[start:], b"]}\n"])


def _last_boundary(text: bytes) -> re.Match[bytes] | None:
    reach = 1 << 12
    while True:
        found = list(_BETWEEN.finditer(text, max(len(text) - reach, 0)))
        if found or reach >= len(text):
            return found[-1] if found else None
        reach *= 16
