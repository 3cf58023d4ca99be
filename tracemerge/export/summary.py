"""Write summary.json. docs/reference/outputs.md describes it."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tracemerge import __version__
from tracemerge.formats.result import FORMAT, SUMMARY
from tracemerge.model.result import Result
from tracemerge.model.schema import TABLES
from tracemerge.report.views import run_totals
from tracemerge.report.views.footprint import footprint


def heading(result: Result) -> dict[str, Any]:
    """Give the keys that say what the result is of. The table `about` holds them too."""
    return {
        "format": FORMAT,
        "version": __version__,
        "id": result.id,
        "basis": result.basis,
        "start_unix_ns": result.start_ns,
        "end_unix_ns": result.end_ns,
        "about": dict(result.about),
    }


def write(result: Result, folder: Path) -> None:
    """Write the heading, and each table that the schema wants there as a list of rows."""
    frames = {name: getattr(result, name) for name, table in TABLES.items() if table.summary != "none"}
    frames["groups"] = result.groups[result.groups.by != "full_name"]
    frames["counters"] = result.counters[result.counters.per_unit_j.notna()]
    tables = {name: records(frame) for name, frame in frames.items()}
    for row in tables["regions"]:
        row["by_kind_j"] = {kind: row.pop(f"{kind}_j") for kind in ("cpu", "memory", "node")}
    summary = heading(result) | {
        "footprint": footprint(result, run_totals(result)),
        "warnings": [caveat.stored() for caveat in result.warnings],
        "inputs": [asdict(given) for given in result.inputs],
        **tables,
    }
    entries = ",\n".join(f' "{key}": {_encoded(value)}' for key, value in summary.items())
    (folder / SUMMARY).write_text(f"{{\n{entries}\n}}\n", encoding="utf-8")


def _encoded(value: Any) -> str:
    """Encode JSON with one row on each line, for grep and diff. More indenting would rule out the fast encoder."""
    encode = json.JSONEncoder(allow_nan=False).encode
    if isinstance(value, list) and value:
        return "[\n  " + ",\n  ".join(map(encode, value)) + "\n ]"
    return encode(value)


def records(rows: pd.DataFrame) -> list[dict[Any, Any]]:
    """Convert a table to JSON's rows, with null for whatever is missing or infinite."""
    columns = []
    for _, column in rows.items():
        missing = ~np.isfinite(column.to_numpy(float)) if column.dtype.kind == "f" else column.isna().to_numpy()
        columns.append(np.where(missing, None, column.to_numpy(object)).tolist())  # type: ignore[call-overload]
    return [dict(zip(rows.columns, values, strict=True)) for values in zip(*columns, strict=True)]
