"""Protobuf encoding of many messages of one layout at once: a row of bytes for each, built column by column."""

from itertools import groupby
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tracemerge.model.columns.tables import Flags, Floats, Ints

# Columns, from left to right: the same bytes in every row, a number's bytes in each, or bytes of any length.
Column: TypeAlias = bytes | NDArray[Any] | pa.LargeBinaryArray
Field = list[Column]

_VARINT, _FIXED64, _SIZED = 0, 1, 2
# Moving these bits up by so many opens a gap after every seventh: between halves, then quarters, then bytes.
_GAPS = ((0x00FF_FFFF_F000_0000, 4), (0x0FFF_C000_0FFF_C000, 2), (0x3F80_3F80_3F80_3F80, 1))
_NOTHING = pa.scalar(b"", pa.large_binary())


def integer(number: int, values: Ints | int) -> Field:
    """Encode a varint field that is not negative."""
    return [*_varint(number << 3 | _VARINT), *_varint(values)]


def fixed(number: int, values: Floats | Ints) -> Field:
    """Encode a double or a fixed64 field."""
    return [*_varint(number << 3 | _FIXED64), np.asarray(values, "<f8" if values.dtype.kind == "f" else "<i8")]


def message(number: int, *fields: Field) -> Field:
    """Encode a nested message, or a string of the bytes given."""
    body = [column for field in fields for column in field]
    return [*_varint(number << 3 | _SIZED), *_varint(sum(map(_size, body))), *body]


def repeated(field: Field, counts: Ints | Flags) -> Field:
    """Encode a repeated field: each row takes the next `counts` rows of a field of numbers."""
    if (counts == 1).all():
        return field
    if not counts.any():
        return []
    rows = _rows(field, int(counts.sum()))
    return [_binary(rows, np.append(0, np.cumsum(counts)) * rows.itemsize)]


def pack(field: Field, count: int) -> pa.Buffer:
    parts: Field = []
    for ragged, columns in groupby(field, lambda column: isinstance(column, pa.Array)):
        if ragged:
            parts += columns
        else:
            rows = _rows(list(columns), count)
            parts.append(_binary(rows, np.arange(count + 1) * rows.itemsize))
    joined: pa.Array = pc.binary_join_element_wise(*parts, _NOTHING) if len(parts) > 1 else parts[0]
    return joined.buffers()[2][: joined.total_values_length]


def _rows(columns: Field, count: int) -> NDArray[np.void]:
    """Lay fixed-width columns out as rows: the bytes that all share in one go, and then each column of numbers."""
    shared = b"".join(column if isinstance(column, bytes) else bytes(column.itemsize) for column in columns)
    rows, at = np.frombuffer(bytearray(shared) * count, f"V{len(shared)}"), 0
    for column in columns:
        if not isinstance(column, bytes):
            np.ndarray(count, column.dtype, rows, at, rows.strides)[:] = column
        at += len(column) if isinstance(column, bytes) else column.itemsize
    return rows


def _binary(data: NDArray[np.void], edges: Ints) -> pa.LargeBinaryArray:
    return pa.Array.from_buffers(pa.large_binary(), len(edges) - 1, [None, pa.py_buffer(edges), pa.py_buffer(data)])


def _size(column: Column) -> Any:
    if isinstance(column, pa.Array):
        return np.diff(np.frombuffer(column.buffers()[1], np.int64, len(column) + 1))
    return len(column) if isinstance(column, bytes) else column.itemsize


def _varint(values: Ints | int) -> Field:
    """Encode varints, padded to the widest value with continuation bytes, which decoders accept."""
    least, most = (values, values) if isinstance(values, int) else (int(values.min()), int(values.max()))
    width = max(1, -(-most.bit_length() // 7))
    digits = bytes(most >> 7 * place & 0x7F | 0x80 * (place < width - 1) for place in range(width))
    # Times have their high digits in common.
    varying = -(-(least ^ most).bit_length() // 7)
    columns: Field = []
    done = 0
    while done < varying:
        size = next(size for size in (8, 4, 2, 1) if done + size <= width and size < 2 * (varying - done))
        word = (np.asarray(values) >> 7 * done).astype(f"<u{size}") & (1 << 7 * size) - 1
        for bits, gap in _GAPS[4 - size.bit_length() :]:
            word += (word & bits % 256**size) * ((1 << gap) - 1)
        word |= int.from_bytes(bytes(digit & 0x80 for digit in digits[done : done + size]), "little")
        columns.append(word)
        done += size
    return [*columns, digits[done:]]
