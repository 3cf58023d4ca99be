"""Write a result's tables: as Parquet, as CSV and in one SQLite database."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from tracemerge.export import arrow, sqlite, summary
from tracemerge.formats import result as stored
from tracemerge.model.result import Result
from tracemerge.model.schema import TABLES, files
from tracemerge.model.schema.table import Table


def as_arrow(result: Result) -> dict[Table[Any], pa.Table]:
    """Convert every table but that of single calls."""
    frames: dict[Table[Any], pd.DataFrame] = {table: getattr(result, name) for name, table in TABLES.items()}
    frames |= {
        files.INPUTS: _frame([asdict(given) for given in result.inputs]),
        files.WARNINGS: _frame([caveat.stored() for caveat in result.warnings]),
        files.ABOUT: _frame([{"key": key, "value": json.dumps(one)} for key, one in summary.heading(result).items()]),
    }
    # A table that is passed on by itself still says what to beware of.
    label = json.dumps({"result": stored.FORMAT, "warnings": sorted({caveat.code for caveat in result.warnings})})
    converted = {}
    for table, frame in frames.items():
        rows = pa.Table.from_pandas(table.conform(frame), table.arrow_schema, preserve_index=False, nthreads=1)
        converted[table] = rows.replace_schema_metadata(rows.schema.metadata | {b"tracemerge_result": label})
    return converted


def write(tables: Mapping[Table[Any], pa.Table], folder: Path) -> None:
    """Write what `as_arrow` gives, in every form."""
    for form in (stored.PARQUET, stored.CSV):
        (folder / form).mkdir(exist_ok=True)
    flat = {}
    for table, rows in tables.items():
        with (folder / stored.PARQUET / f"{table.name}.parquet").open("wb") as file:
            pq.write_table(rows, file)
        if table.parquet_only:
            continue
        flat[table] = arrow.flatten_lists(rows)
        if len(rows) or table is files.WARNINGS:
            arrow.write_csv([flat[table]], folder / stored.CSV / f"{table.name}.csv")
    sqlite.write(flat, folder / stored.DATABASE)


def _frame(rows: list[dict[str, str]]) -> pd.DataFrame:
    """Make a table of some records, replacing what is not valid UTF-8, as a file's name may not be."""

    def valid(value: object) -> object:
        return value.encode(errors="replace").decode() if isinstance(value, str) else value

    return pd.DataFrame([{key: valid(value) for key, value in row.items()} for row in rows])
