"""Flat tables as one SQLite database, with keys and views. ADBC fills it by columns."""

import errno
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path

import adbc_driver_sqlite.dbapi as adbc
import pyarrow as pa

from tracemerge.formats.result import FORMAT

_KEYS = {
    "about": ("key",),
    "sensors": ("host", "id"),
    "regions": ("path",),
    "kernels": ("name",),
    "processes": ("host", "pid"),
    "process_regions": ("host", "pid", "path"),
    "region_kernels": ("path", "name"),
    "groups": ("by", "name"),
    "modules": ("path",),
    "shapes": ("name", "inputs"),
    "steps": ("step",),
    "per_unit": ("unit",),
    "batches": ("most",),
    "runs": ("host", "sensor", "run"),
}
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


def write(tables: Mapping[str, pa.Table], path: Path) -> None:
    with _schema_editor(path) as database:
        database.execute(f"pragma user_version = {FORMAT}")
        for name, table in tables.items():
            _create(database, name, table.schema)
        for name, query in _VIEWS.items():
            database.execute(f"create view {name} as {query.strip()}")
    _fill(path, tables.items())


def add(name: str, schema: pa.Schema, parts: Iterable[pa.Table], path: Path) -> None:
    """Add a table that is too large to hold at once."""
    with _schema_editor(path) as database:
        _create(database, name, schema)
    _fill(path, ((name, part) for part in parts))


@contextmanager
def _schema_editor(path: Path) -> Iterator[sqlite3.Connection]:
    with _as_os_error(), closing(sqlite3.connect(path)) as connection:
        # The file is published only once it is whole, so it needs neither a journal on disk nor syncing.
        connection.executescript("pragma journal_mode = memory; pragma synchronous = off")
        yield connection
        connection.commit()


def _create(database: sqlite3.Connection, name: str, schema: pa.Schema) -> None:
    refers = dict.fromkeys(("path", "region", "resolved_in"), " references regions(path)")
    refers |= {"regions": {"path": ""}, "region_kernels": {"name": " references kernels(name)"}}.get(name, {})
    parts = [f'"{field.name}" {_affinity(field.type)}{refers.get(field.name, "")}' for field in schema]
    if name in _KEYS:
        parts.append('primary key ("{}")'.format('", "'.join(_KEYS[name])))
    database.execute(f"create table {name} ({', '.join(parts)})")


def _affinity(kind: pa.DataType) -> str:
    if pa.types.is_integer(kind) or pa.types.is_boolean(kind):
        return "INTEGER"
    return "REAL" if pa.types.is_floating(kind) else "TEXT"


def _fill(path: Path, parts: Iterable[tuple[str, pa.Table]]) -> None:
    with _as_os_error(), adbc.connect(path.resolve().as_uri(), autocommit=True) as connection:
        with connection.cursor() as cursor:
            for pragma in ("journal_mode = memory", "synchronous = off"):
                cursor.execute(f"pragma {pragma}").fetchall()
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
