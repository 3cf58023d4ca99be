"""Conversions that several trace readers make on whole columns."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from tracemerge.model.capture import Process
from tracemerge.model.columns.tables import (
    LAUNCH_SHAPES,
    NONE,
    UNNAMED,
    Ints,
    coded,
    codes_of,
    distinct,
    group_ids,
    table,
    take,
    totals_by,
)

SHAPE_WEIGHTS = (2053, 2053 * 1_000_003, 2053 * 998_244_353, 1, 37, 1031)  # no launch overflows 64 bits


def decode_names(column: pa.Array | pa.ChunkedArray) -> pd.Categorical:
    """Decode names as UTF-8, replacing what is not: programs can put any bytes in a name."""
    if not len(column):  # an empty SQLite result has no types
        return coded(np.zeros(0, np.int8), [])
    names = column.cast(pa.large_binary()).fill_null(UNNAMED.encode())
    encoded = (names.combine_chunks() if isinstance(names, pa.ChunkedArray) else names).dictionary_encode()
    return coded(
        np.asarray(encoded.indices), [name.decode(errors="replace") for name in encoded.dictionary.to_pylist()]
    )


def names_by_id(ids: Ints, names: Mapping[int, Any]) -> pd.Categorical:
    """Name each id from a table of strings. Strings that no id refers to are not kept, since they can hold secrets."""
    codes, first = group_ids(ids)
    return coded(codes, [str(names.get(number) or UNNAMED) for number in ids[first].tolist()])


def numbers_in(texts: Any, pattern: str, absent: int = NONE) -> Ints:
    """Find a number in each text of a categorical. It is the last group of `pattern` that matches."""
    found = [re.search(pattern, text) for text in texts.categories]
    numbers = [int(one[one.lastindex or 0]) if one else absent for one in found]
    return np.array(numbers, np.int64).take(np.asarray(texts.codes))


def launch_shape(*extents: Ints) -> Ints:
    """Combine a grid's and a block's x, y and z into one number. Replay matches on it, so all readers use this."""
    return np.asarray(sum(weight * np.asarray(x, np.int64) for weight, x in zip(SHAPE_WEIGHTS, extents, strict=True)))


def launch_shapes(work: pd.DataFrame, **facts: Any) -> pd.DataFrame:
    """Make the table LAUNCH_SHAPES from columns of it that have a value for each row of `work`.

    Each is averaged over the rows of one name and shape, since transfers of one shape differ a little in size. A
    negative value is unknown, and so is a 0 where none is possible.
    """
    group, first = group_ids(codes_of(work.name), work["shape"].to_numpy())
    means = {}
    for name, values in facts.items():
        known = np.where(np.asarray(values, float) >= (0 if name == "shared_bytes" else 1), group, NONE)
        counts = totals_by(known, len(first))
        means[name] = totals_by(known, len(first), np.asarray(values, float)) / np.where(counts, counts, np.nan)
    return table(LAUNCH_SHAPES, name=work.name.array[first], shape=work["shape"].to_numpy()[first], **means)


def look_up(keys: pd.Series, values: pd.Series, wanted: Any, absent: Any = NONE) -> Ints:
    """Return for each wanted key the value in the first row that has it."""
    first = ~keys.duplicated().to_numpy()
    return take(values.to_numpy()[first], pd.Index(keys[first]).get_indexer(pd.Index(wanted)), absent)


def processes_in(*tables: pd.DataFrame) -> dict[int, Process]:
    """List the processes that have rows in these tables, for a trace that says no more of them."""
    return {int(pid): Process() for rows in tables for pid in distinct(rows.pid)}


def transfer_shape(size_bytes: Ints) -> Ints:
    """Class transfers by the order of their size, since those of about one size draw about one power."""
    shape: Ints = (np.log2(np.maximum(size_bytes, 0) + 1.0) // 2).astype(np.int64)
    return shape
