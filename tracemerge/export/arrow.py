"""Tables as Arrow, and flattened for formats that have no lists. CSV keeps text from turning into formulas."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from tracemerge.model.schema import TABLES

_PATHS = {name for table in TABLES.values() for name, column in table.columns.items() if column.kind == "path"}
_LONE_ARROW = re.compile(r"(?<![^ ])\\*>(?![^ ])")
_FORMULA = r"^(\s*[=+\-@]|[\t\r])"


def path_text(path: Sequence[str]) -> str | None:
    """Write a path as `solve > step`. A lone > in a name gains a backslash, so that no two paths read alike."""
    return " > ".join(_LONE_ARROW.sub(r"\\\g<0>", name) if ">" in name else name for name in path) if path else None


def flatten_lists(table: pa.Table) -> pa.Table:
    """Turn each list into text: a path as by `path_text`, and other names with commas between them."""
    for number, field in enumerate(table.schema):
        if pa.types.is_list(field.type):
            lists = table[number].combine_chunks().cast(pa.list_(pa.string()))
            texts = _path_texts(lists) if field.name in _PATHS else pc.binary_join(lists, ", ")
            is_filled = pc.greater(pc.list_value_length(lists), 0)
            table = table.set_column(number, field.name, pc.if_else(is_filled, texts, None))
    return table


def _path_texts(paths: pa.ListArray) -> pa.Array:
    if pc.any(pc.match_substring(paths.flatten(), ">")).as_py():
        return pa.array(map(path_text, paths.to_pylist()), pa.string(), size=len(paths))
    return pc.binary_join(paths, " > ")


def write_frame(frame: pd.DataFrame, path: Path) -> None:
    """Write a frame that has no schema, such as a comparison's, as CSV."""
    write_csv([flatten_lists(pa.Table.from_pandas(frame, preserve_index=False, nthreads=1))], path)


def write_csv(tables: Iterable[pa.Table], path: Path) -> None:
    """Write flat tables of one schema, one below the other."""
    with path.open("wb") as file:
        for number, table in enumerate(tables):
            inert = pa.table([_as_plain_text(column) for column in table.columns], names=table.column_names)
            pyarrow.csv.write_csv(inert, file, pyarrow.csv.WriteOptions(include_header=not number))


def _as_plain_text(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Put an apostrophe before text that a spreadsheet would take for a formula."""
    if pa.types.is_dictionary(column.type):
        parts = [
            pa.DictionaryArray.from_arrays(part.indices, _as_plain_text(part.dictionary)) for part in column.chunks
        ]
        return pa.chunked_array(parts, column.type)
    if pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
        return pc.replace_substring_regex(column, _FORMULA, r"'\1", max_replacements=1)
    return column
