"""A result's tables as one SQLite database that browses well, as in Datasette.

sqlite-utils makes its tables, keys, indexes, views and full-text search from the schema. ADBC fills it by columns.
"""

import errno
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import adbc_driver_sqlite.dbapi as adbc
import pyarrow as pa
from sqlite_utils import Database

from tracemerge.formats.result import FORMAT
from tracemerge.model.schema import TABLES
from tracemerge.model.schema.table import Table

_TYPES = {"number": "REAL", "integer": "INTEGER", "boolean": "INTEGER"}  # all else is text
# The file is published only once it is whole, so it needs neither a journal on disk nor syncing.
_PRAGMAS = ("pragma journal_mode = memory", "pragma synchronous = off")
_VIEWS = {
    "region_costs": """
        select path, calls, time_s, energy_j + coalesce(idle_j, 0) as cost_j, energy_j, low_j, high_j, idle_j, resolved
        from regions order by cost_j desc""",
    "kernel_power": """
        select name, kind, calls, time_s, energy_j, energy_j / calls as per_call_j, energy_j / time_s as power_w,
               low_j / time_s as low_w, high_j / time_s as high_w, resolved
        from kernels order by energy_j desc""",
    "host_energy": """
        select host, sum(measured_j) as measured_j, sum(attributed_j) as attributed_j, sum(idle_j) as idle_j,
               sum(untraced_j) as untraced_j
        from sensors where "primary" group by host""",
}


def write(tables: Mapping[Table[Any], pa.Table], path: Path) -> None:
    """Make the database from each table's rows, which must hold no lists."""
    with _open_database(path) as database:
        database.execute(f"pragma user_version = {FORMAT}")
        for table in sorted(tables, key=lambda table: table.name != "regions"):  # the others refer to it
            _create(database, table)
        for name, query in _VIEWS.items():
            database.create_view(name, query.strip())
    _fill(path, ((table.name, rows) for table, rows in tables.items()))
    with _open_database(path) as database:
        for table, rows in tables.items():
            if len(rows):
                _index(database, table)


def add(table: Table[Any], parts: Iterable[pa.Table], path: Path) -> None:
    """Add a table that is too large to hold at once."""
    with _open_database(path) as database:
        _create(database, table)
    _fill(path, ((table.name, part) for part in parts))


@contextmanager
def _open_database(path: Path) -> Iterator[Database]:
    with _as_os_error(), closing(sqlite3.connect(path)) as connection:
        connection.executescript(";".join(_PRAGMAS))
        yield Database(connection, execute_plugins=False)
        connection.commit()


def _create(database: Database, table: Table[Any]) -> None:
    columns = table.columns.values()
    database.create_table(
        table.name,
        {one.name: _TYPES.get(one.kind, "TEXT") for one in columns},
        pk=(table.key if len(table.key) > 1 else table.key[0]) if table.key else None,
        foreign_keys=[(one.name, one.refers_to, TABLES[one.refers_to].key[0]) for one in columns if one.refers_to],
    )


def _index(database: Database, table: Table[Any]) -> None:
    """Index the columns by which Datasette finds a row's related rows, and the names that people search for."""
    stored = database.table(table.name)
    for column in table.columns.values():
        if column.refers_to and (column.name,) != table.key[:1]:
            stored.create_index([column.name])
    if table.searched:
        stored.enable_fts(table.searched)


def _fill(path: Path, parts: Iterable[tuple[str, pa.Table]]) -> None:
    with _as_os_error(), adbc.connect(path.resolve().as_uri(), autocommit=True) as connection:
        with connection.cursor() as cursor:
            for pragma in _PRAGMAS:
                cursor.execute(pragma).fetchall()
        for name, part in parts:
            if len(part):
                with connection.cursor() as cursor:
                    cursor.adbc_ingest(name, part, mode="append")


@contextmanager
def _as_os_error() -> Iterator[None]:
    """Raise SQLite's failures to write, such as a full disk, as OSError."""
    try:
        yield
    except (sqlite3.OperationalError, adbc.Error) as problem:
        raise OSError(errno.ENOSPC if "full" in str(problem) else errno.EIO, str(problem)) from problem
