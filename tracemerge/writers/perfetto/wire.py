"""Protobuf encoding of many messages of one layout at once: a row of bytes for each, built column by column."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tracemerge.model.tables import Flags, Floats, Ints

Bytes = NDArray[np.uint8]
_VARINT, _FIXED64, _SIZED = 0, 1, 2


class Field(NamedTuple):
    """Blocks of byte columns, each with the rows that have it. A block of one row stands for all."""

    blocks: Sequence[tuple[Bytes, Flags | None]]

    def where(self, present: Flags) -> "Field":
        if not present.any():
            return Field([])
        if present.all():
            return self
        return Field([(block, present if rows is None else present & rows) for block, rows in self.blocks])


class Tail(NamedTuple):
    """Bytes of any length that end each row's innermost message."""

    data: Bytes
    sizes: Ints


def integer(number: int, values: Ints | int) -> Field:
    """A varint that is not negative."""
    return Field([(_tag(number, _VARINT), None), (_varint(values), None)])


def fixed(number: int, values: Floats | Ints) -> Field:
    """A double or a fixed64."""
    raw = np.ascontiguousarray(values, "<f8" if values.dtype.kind == "f" else "<i8").view(np.uint8)
    return Field([(_tag(number, _FIXED64), None), (raw.reshape(-1, 8), None)])


def message(number: int, *fields: Field, tail: Tail | None = None) -> Field:
    """A nested message or, with no fields, a string. One with a tail comes last in its parent, which has it too."""
    body = Field([block for field in fields for block in field.blocks])
    size = _sizes(body) + (0 if tail is None else tail.sizes)
    return Field([(_tag(number, _SIZED), None), (_varint(size), None), *body.blocks])


def repeated(number: int, values: Ints, counts: Ints) -> Tail:
    """A repeated fixed64, of which each row takes the next `counts` values."""
    field = fixed(number, values)
    return Tail(pack(field, len(values)), counts * _sizes(field))


def pack(field: Field, rows: int, tail: Tail | None = None) -> Bytes:
    edges = np.cumsum([0, *(block.shape[1] for block, _ in field.blocks)])
    matrix, kept = np.empty((rows, edges[-1]), np.uint8), None
    for (block, present), left, right in zip(field.blocks, edges, edges[1:], strict=False):
        matrix[:, left:right] = block
        if present is not None:
            kept = np.ones(matrix.shape, bool) if kept is None else kept
            kept[:, left:right] = present[:, None]
    heads = matrix.ravel() if kept is None else matrix[kept]
    if tail is None or not len(tail.data):
        return heads
    lengths = np.column_stack(np.broadcast_arrays(_sizes(field), tail.sizes))
    is_head = np.repeat(np.tile([True, False], rows), lengths.ravel())
    joined = np.empty(len(is_head), np.uint8)
    joined[is_head], joined[~is_head] = heads, tail.data
    return joined


def _sizes(field: Field) -> Ints:
    always = sum(block.shape[1] for block, present in field.blocks if present is None)
    optional = (block.shape[1] * present for block, present in field.blocks if present is not None)
    return np.asarray(sum(optional, always))


@cache
def _tag(number: int, kind: int) -> Bytes:
    return _varint(number << 3 | kind)


def _varint(values: Ints | int) -> Bytes:
    """Padded to the widest value with continuation bytes, which decoders accept."""
    numbers = np.atleast_1d(values).astype(np.uint64)
    width = max(1, -(-int(numbers.max(initial=0)).bit_length() // 7))
    digits = np.empty((width, len(numbers)), np.uint8)
    for place in range(width):
        digits[place] = numbers >> np.uint64(7 * place)
    digits[:-1] |= 0x80
    return digits.T
