"""Read-only access to a profiler's SQLite file: small look-ups, and bulk reads into columns."""

import json
import re
import shlex
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import sqlite_utils
from adbc_driver_manager import Error as BulkError
from adbc_driver_sqlite import dbapi
from numpy.typing import NDArray

from tracemerge.model.columns.blocks import blocks, in_threads
from tracemerge.model.columns.tables import Ints
from tracemerge.model.errors import TracemergeError
from tracemerge.readers.source import MALFORMED, Source, require_rows

_BATCH_ROWS = 1 << 11  # the driver infers types from the first batch, which it reads slowly
_QUERY_ROWS = 1 << 16  # few enough for the threads to end together
_UNCOUNTED_ROWS = 10**8  # room for so many costs nothing until it is filled


class Database:
    """An open SQLite file. sqlite-utils reads its schema and its small tables, and ADBC its long columns."""

    def __init__(self, connection: sqlite3.Connection, uri: str, name: str) -> None:
        self._db, self._uri, self._name = sqlite_utils.Database(connection, execute_plugins=False), uri, name
        self.tables = {*self._db.table_names(), *self._db.view_names()}

    def rows(self, sql: str, *parameters: Any) -> list[Any]:
        """Run a query that gives few rows."""
        return self._db.execute(sql, parameters).fetchall()

    def columns(self, table: str) -> set[str]:
        """Return the names of a table's columns, or none if the table is not there."""
        return set(self._db[table].columns_dict) if table in self.tables else set()

    def select(self, table: str, *columns: str) -> list[Any]:
        """Return these columns of every row of a small table, with None for a column that this version lacks."""
        present = self.columns(table)
        wanted = ", ".join(column if column in present else "null" for column in columns)
        return self.rows(f"select {wanted} from {table}") if present else []

    def rows_at(self, table: str, positions: Ints, count: int, expressions: Sequence[str]) -> list[Any]:
        """Evaluate SQL expressions at a few ascending positions of a large table, which has `count` rows."""
        low, high = self._rowids(table)
        if count == high + 1 - low:
            ids = positions + low
        else:  # rows were deleted
            ids = self.arrays(f"select rowid id from {table} order by rowid")["id"][positions]
        wanted = "rowid in (select value from json_each(?))"
        return self.rows(f"select {', '.join(expressions)} from {table} where {wanted}", json.dumps(ids.tolist()))

    def most_rows(self, table: str) -> int:
        """Bound a table's number of rows. They are counted only where they must be, since that reads all of them."""
        if table not in self.tables:
            return 0
        low, high = self._rowids(table)
        if high - low < _UNCOUNTED_ROWS:
            return high + 1 - low
        return int(self.rows(f"select count(*) from {table}")[0][0])

    def _rowids(self, table: str) -> list[int]:
        """Return a table's lowest and highest rowid. Each is quick only when asked alone."""
        return [self.rows(f"select {end}(rowid) from {table}")[0][0] or 0 for end in ("min", "max")]

    def arrow(self, sql: str) -> pa.Table:
        """Read in bulk. Types come from the first rows, so the query must COALESCE columns that can be null."""
        with dbapi.connect(self._uri) as connection, connection.cursor() as cursor:
            cursor.adbc_statement.set_options(**{"adbc.sqlite.query.batch_rows": str(_BATCH_ROWS)})
            cursor.execute(sql)
            return cursor.fetch_record_batch().read_all()

    def long_columns(
        self, dtypes: Mapping[str, str], selected: Mapping[str, Sequence[str]], condition: str = "1"
    ) -> dict[str, NDArray[Any]]:
        """Read those rows of whole tables that meet an SQL condition, end to end and on all cores.

        `selected` gives each table's SQL expression for each column. One named `value` may hold floats.
        """
        queries, total = [], 0
        for table, expressions in selected.items():
            count, (low, high) = self.most_rows(table), self._rowids(table)
            total += count
            wanted = ", ".join(f"{sql} {name}" for sql, name in zip(expressions, dtypes, strict=True))
            edges = [low + (high + 1 - low) * block.start // max(count, 1) for block in blocks(count, _QUERY_ROWS)]
            queries += [
                f"select {wanted} from {table} where rowid between {first} and {stop - 1} and {condition}"
                for first, stop in pairwise([*edges, high + 1])
            ]
        require_rows(self._name, total)
        found, filled = {name: np.empty(total, dtype) for name, dtype in dtypes.items()}, 0
        for part in in_threads(self.arrays, queries):
            rows = slice(filled, filled + len(part[next(iter(part))]))
            filled = rows.stop
            for name, values in part.items():
                found[name][rows] = values
        return {name: values[:filled] for name, values in found.items()}

    def arrays(self, sql: str) -> dict[str, NDArray[Any]]:
        """Read integers in bulk, and floats from a column named `value`."""
        result = self.arrow(sql)
        return {name: numbers(result, name) for name in result.column_names}


def numbers(result: pa.Table, name: str) -> NDArray[Any]:
    """Convert a column to numbers, or raise: SQLite lets any value stand in any column."""
    if result[name].null_count:
        raise sqlite3.DataError(f"a row has no {name}")
    return np.asarray(result[name].cast(pa.float64() if name == "value" else pa.int64()))


@contextmanager
def open_database(source: Source) -> Iterator[Database]:
    """Open a SQLite file without writing to it. Damage that shows inside the block becomes a TracemergeError."""
    uri = f"{source.path.resolve().as_uri()}?mode=ro&immutable=1"
    log = source.path.with_name(f"{source.path.name}-wal")
    if log.exists() and log.stat().st_size:  # its rows would be missed
        raise TracemergeError(
            f"{source.name} has rows that are still in {log.name}. Wait for its writer to end, or else run:\n"
            f"  sqlite3 {shlex.quote(source.name)} 'pragma wal_checkpoint(truncate)'"
        )
    try:
        with closing(sqlite3.connect(uri, uri=True)) as connection:
            connection.text_factory = lambda data: data.decode(errors="replace")
            yield Database(connection, uri, source.name)
    # A value of the wrong type shows only where it is used.
    except (sqlite3.Error, BulkError, OSError, pa.ArrowException, *MALFORMED) as problem:
        # The driver's own message quotes the whole query.
        cause = re.search(r"no such \w+: [\w.]+|a row has no \w+|disk image is malformed|not a database", str(problem))
        raise TracemergeError(
            f"{source.name} is a damaged or incomplete database ({cause[0] if cause else 'a value cannot be read'}). "
            "Export or copy it again."
        ) from problem
