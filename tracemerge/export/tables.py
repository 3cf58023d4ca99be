"""Every table of a result as Parquet, as CSV and in one SQLite database."""

import json
from dataclasses import fields
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow.parquet as pq

from tracemerge.export import arrow, sqlite, summary
from tracemerge.formats import result as stored
from tracemerge.model.counter_metrics import COLUMNS
from tracemerge.model.result import Result
from tracemerge.model.timeline import Input


def write(result: Result, folder: Path) -> None:
    frames = {name: getattr(result, name) for name in stored.TABLES}
    if not len(result.counters.columns):
        frames["counters"] = pd.DataFrame(columns=list(COLUMNS)).astype(COLUMNS)
    frames |= {
        "inputs": _rows([field.name for field in fields(Input)], result.inputs),
        "warnings": _rows(["code", "message", "level"], result.warnings),
        "about": pd.DataFrame(
            [(key, json.dumps(value)) for key, value in summary.heading(result).items()], columns=["key", "value"]
        ),
    }
    # A table that is passed on by itself still says what to beware of.
    label = json.dumps({"result": stored.FORMAT, "warnings": sorted({caveat.code for caveat in result.warnings})})
    for form in (stored.PARQUET, stored.CSV):
        (folder / form).mkdir(exist_ok=True)
    flats = {}
    for name, frame in frames.items():
        table = arrow.arrow(frame)
        table = table.replace_schema_metadata(table.schema.metadata | {b"tracemerge_result": label})
        with (folder / stored.PARQUET / f"{name}.parquet").open("wb") as file:
            pq.write_table(table, file)
        flats[name] = arrow.flattened(table)
        if len(table) or name == "warnings":
            arrow.write_csv([flats[name]], folder / stored.CSV / f"{name}.csv")
    sqlite.write(flats, folder / stored.DATABASE)


def _rows(columns: list[str], items: tuple[Any, ...]) -> pd.DataFrame:
    """Make a table of dataclasses, replacing what is not valid UTF-8, as a file's name may not be."""
    rows = [[getattr(item, name) for name in columns] for item in items]
    valid = [[v.encode(errors="replace").decode() if isinstance(v, str) else v for v in row] for row in rows]
    return pd.DataFrame(valid, columns=columns)
