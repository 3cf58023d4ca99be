"""Where a result's files lie in its folder, and how they are read back. docs/reference/outputs.md describes them."""

import json
from dataclasses import fields
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from tracemerge.model import redact
from tracemerge.model.errors import Caveat, TracemergeError
from tracemerge.model.result import Result
from tracemerge.model.schema import TABLES
from tracemerge.model.schema.table import Table
from tracemerge.model.timeline import Input

FORMAT = 1
SUMMARY = "summary.json"
REPORT = "report.html"
TRACE = "trace.pftrace"
DATABASE = "tables.sqlite"
PARQUET, CSV, PLOTS = "parquet", "csv", "plots"
CALLS = f"{PARQUET}/calls"  # a folder, with one file for each host
_AGAIN = "Copy the whole folder again, or merge the inputs into a new one."


def read(folder: Path) -> Result:
    """Open the result in a folder, whichever release stored it."""
    summary = _summary(folder)
    try:
        tables: dict[str, Any] = {name: _table(folder, table, summary) for name, table in TABLES.items()}
        about: Any = {"merge": {"versions": {"tracemerge": summary.get("version")}}, **summary["about"]}
        about = redact.in_about(about)  # 0.1.0 stored secrets
        return Result(
            **tables,
            basis=summary["basis"],
            start_ns=int(summary["start_unix_ns"]),
            end_ns=int(summary["end_unix_ns"]),
            inputs=tuple(_from_row(Input, row) for row in summary["inputs"]),
            about=about,
            warnings=tuple(_from_row(Caveat, row) for row in summary["warnings"]),
            id=summary.get("id"),
            folder=folder.absolute(),
        )
    except (KeyError, TypeError, ValueError) as problem:
        raise TracemergeError(f"{folder / SUMMARY} is incomplete ({problem}). {_AGAIN}") from None


def is_in_its_folder(result: Result) -> bool:
    """Say whether a result's folder still holds it, and not another that was merged there since."""
    try:
        summary = _summary(result.folder) if result.folder else {}
    except TracemergeError:
        return False
    # Results of 0.1.0 have no id, and only their times tell them apart.
    return summary.get("id") == result.id and summary.get("start_unix_ns") == result.start_ns


def read_calls(folder: Path, columns: list[str] | None = None) -> pd.DataFrame:
    paths = sorted((folder / CALLS).glob("*.parquet"))
    if not paths:
        raise TracemergeError(f"{folder / CALLS} holds no calls. {_AGAIN}")
    table = pa.concat_tables(_parquet(path, columns) for path in paths)
    nullable = {pa.int32(): pd.Int32Dtype(), pa.int64(): pd.Int64Dtype(), pa.bool_(): pd.BooleanDtype()}
    return pd.DataFrame(table.to_pandas(types_mapper=nullable.get))


def _summary(folder: Path) -> dict[str, Any]:
    path = folder / SUMMARY
    try:
        summary = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        raise TracemergeError(
            f"{folder} is not a result: there is no {path}. Name a folder that `tracemerge merge` wrote."
        ) from None
    except (OSError, ValueError, RecursionError) as problem:
        raise TracemergeError(f"Cannot read {path}: {problem}. {_AGAIN}") from None
    if not isinstance(summary, dict) or not isinstance(summary.get("format"), int):
        raise TracemergeError(f"{path} is not tracemerge's. Name a folder that `tracemerge merge` wrote.")
    if summary["format"] > FORMAT:
        raise TracemergeError(
            f"{folder} is a result of format {summary['format']}, written by tracemerge {summary.get('version')}. "
            f"This version reads up to format {FORMAT}. Upgrade tracemerge, or merge the inputs again."
        )
    return summary


def _from_row(kind: Any, row: dict[str, Any]) -> Any:
    """Build a dataclass from the keys that it knows. Later versions may add others within a format."""
    return kind(**{field.name: row[field.name] for field in fields(kind) if field.name in row})


def _parquet(path: Path, columns: list[str] | None = None) -> pa.Table:
    try:
        with path.open("rb") as file:
            return pq.ParquetFile(file).read(columns, use_threads=False)
    except (OSError, pa.ArrowException) as problem:
        raise TracemergeError(f"Cannot read {path}: {getattr(problem, 'strerror', 0) or problem}. {_AGAIN}") from None


def _table(folder: Path, table: Table[Any], summary: dict[str, Any]) -> pd.DataFrame:
    """Read one table, and check that it belongs with the summary."""
    path = folder / PARQUET / f"{table.name}.parquet"
    if table.added_with and table.added_with not in summary:
        return table.empty()
    stored = _parquet(path)
    is_whole = table.summary == "all" and table.name in summary
    if not set(table.key) <= set(stored.column_names) or (is_whole and len(stored) != len(summary[table.name])):
        raise TracemergeError(f"The table of {table.name} in {folder} does not match its summary. {_AGAIN}")
    frame: pd.DataFrame = stored.to_pandas(use_threads=False)
    for name, column in table.columns.items():
        if name in frame and column.kind in ("path", "list"):  # Arrow gives arrays for these
            convert = tuple if column.kind == "path" else list
            values = [None if names is None else convert(names) for names in stored[name].to_pylist()]
            frame[name] = pd.Series(values, dtype=object)
    return table.from_stored(frame)
