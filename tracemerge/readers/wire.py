"""Protobuf's wire format, decoded for many messages at once. The protobuf library would cost a Python call a field."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tracemerge.model.columns.intervals import expand
from tracemerge.model.columns.tables import Flags

Bytes = NDArray[np.uint8]
Words = NDArray[np.int64]
_VARINT, _FIXED64, _LENGTH, _FIXED32 = 0, 1, 2, 5
_MOST_FIELDS = 4096  # in one message; each costs a pass


@dataclass(frozen=True)
class Field:
    """Every occurrence of one field. Those of one message are in their order."""

    message: Words
    value: Words  # the bits of a number, or where a string or message starts
    end: Words  # where it ends; equal to `value` for a number, which so reads as empty


@dataclass(frozen=True)
class Messages:
    """Many decoded messages of one type, by field number."""

    fields: dict[int, Field]
    damaged: Flags

    def has(self, number: int) -> Flags:
        """Flag the messages that have a field."""
        found = np.zeros(len(self.damaged), bool)
        found[self.fields[number].message] = True
        return found

    def values(self, number: int, default: int | Words = 0) -> Words:
        """Return each message's number in a field: the last, if it has several."""
        found = np.full(len(self.damaged), default, np.int64)
        found[self.fields[number].message] = self.fields[number].value
        return found

    def spans(self, number: int) -> tuple[Words, Words]:
        """Return where each message's string or inner message begins and ends. It is empty if absent."""
        end = np.zeros(len(self.damaged), np.int64)
        end[self.fields[number].message] = self.fields[number].end
        return self.values(number), end


def decode(data: Bytes, start: Words, end: Words, wanted: Collection[int]) -> Messages:
    """Decode the wanted fields of the messages that lie between `start` and `end` in `data`.

    Each pass reads the next field of every message. A damaged message gives no fields.
    """
    damaged = np.zeros(len(start), bool)
    found: dict[int, list[Words]] = {number: [np.zeros((3, 0), np.int64)] for number in wanted}
    message = np.flatnonzero(start < end)
    at, end = start[message], end[message]
    for _ in range(_MOST_FIELDS):
        if not len(message):
            break
        tag, at = _varints(data, at)
        kind, number = tag & 7, tag >> 3
        value, after = _varints(data, at)
        for fixed, size in ((_FIXED64, 8), (_FIXED32, 4)):
            rows = np.flatnonzero(kind == fixed)
            value[rows] = data.take(at[rows, None] + np.arange(size), mode="clip").view(f"<u{size}")[:, 0]
            after[rows] = at[rows] + size
        sized = kind == _LENGTH
        size_fits = ~sized | ((value >= 0) & (value <= end - after))
        value, at = np.where(sized, after, value), np.where(sized, after + value, after)
        sound = size_fits & (at <= end) & (number > 0) & (sized | np.isin(kind, (_VARINT, _FIXED64, _FIXED32)))
        damaged[message[~sound]] = True
        for present in np.unique(number[np.isin(number, list(wanted))]).tolist():
            rows = np.flatnonzero(number == present)
            found[present].append(np.stack([message[rows], value[rows], np.where(sized[rows], at[rows], value[rows])]))
        going = sound & (at < end)
        message, at, end = message[going], at[going], end[going]
    damaged[message] = True
    joined = {number: np.concatenate(parts, axis=1) for number, parts in found.items()}
    return Messages({number: Field(*rows[:, ~damaged[rows[0]]]) for number, rows in joined.items()}, damaged)


def _varints(data: Bytes, at: Words) -> tuple[Words, Words]:
    """Return the numbers at these places, and the places after them."""
    byte = data.take(at, mode="clip")
    value, after = (byte & 0x7F).astype(np.int64), at + 1
    rows = np.flatnonzero(byte & 0x80)
    for shift in range(7, 64, 7):
        byte = data.take(after[rows], mode="clip")
        value[rows] |= (byte & 0x7F).astype(np.int64) << shift
        after[rows] += 1
        rows = rows[byte > 0x7F]
    after[rows] = len(data) + 1  # longer than any number
    return value, after


def strings(data: Bytes, start: Words, end: Words) -> pa.Array:
    """Copy the strings that lie between `start` and `end` into an Arrow array."""
    offsets = np.append(0, np.cumsum(end - start))
    content = data[expand(start, end - start)[1]]
    return pa.Array.from_buffers(pa.large_binary(), len(start), [None, pa.py_buffer(offsets), pa.py_buffer(content)])
