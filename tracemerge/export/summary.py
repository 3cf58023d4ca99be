"""The JSON of a result, a difference, a comparison and a calibration. docs/reference/outputs.md describes them."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tracemerge import __version__
from tracemerge.formats.result import FORMAT, SUMMARY
from tracemerge.model.calibration import Calibration
from tracemerge.model.columns.blocks import blocks
from tracemerge.model.comparison import Comparison, Difference
from tracemerge.model.errors import Caveat
from tracemerge.model.result import Result
from tracemerge.model.schema import TABLES
from tracemerge.totals.headline import footprint, run_totals
from tracemerge.version import exact_version

_STUDY_FORMAT = _CALIBRATION_FORMAT = 1
_ROWS_AT_ONCE = 2000
_encode = json.JSONEncoder(allow_nan=False).encode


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
    """Write summary.json: the heading, and each table that the schema wants there as a list of rows."""
    frames = {name: getattr(result, name) for name, table in TABLES.items() if table.summary != "none"}
    frames["groups"] = result.groups[result.groups.by != "full_name"]
    frames["counters"] = result.counters[result.counters.per_unit_j.notna()]
    summary: dict[str, Any] = heading(result) | {
        "footprint": footprint(result, run_totals(result))._asdict(),
        "warnings": iter([caveat.stored() for caveat in result.warnings]),
        "inputs": map(asdict, result.inputs),
        **{name: _rows(frame) for name, frame in frames.items()},
    }
    summary["regions"] = map(_with_kinds_together, summary["regions"])
    with (folder / SUMMARY).open("w", encoding="utf-8") as file:
        for number, (key, value) in enumerate(summary.items()):
            file.write(f'{"," if number else "{"}\n "{key}": ')
            file.writelines(_lines(value) if isinstance(value, Iterator) else [_encode(value)])
        file.write("\n}\n")


def _rows(frame: pd.DataFrame) -> Iterator[dict[Any, Any]]:
    """Convert a table a block at a time, since as Python's objects its rows take many times the memory."""
    for block in blocks(len(frame), _ROWS_AT_ONCE):
        yield from _records(frame.iloc[block])


def _with_kinds_together(region: dict[str, Any]) -> dict[str, Any]:
    region["by_kind_j"] = {kind: region.pop(f"{kind}_j") for kind in ("cpu", "memory", "node")}
    return region


def _lines(rows: Iterator[Any]) -> Iterator[str]:
    """Encode a list with one row on each line, for grep and diff. More indenting would rule out the fast encoder."""
    before = "["
    for row in rows:
        yield f"{before}\n  {_encode(row)}"
        before = ","
    yield "[]" if before == "[" else "\n ]"


def difference_json(found: Difference) -> str:
    about = {"per": found.per, "scope": found.scope, "covers": found.covers, "comparable": not found.unlike}
    why = asdict(found.explanation) | {"share": None if np.isnan(found.explanation.share) else found.explanation.share}
    tables = {"outliers": _records(found.outliers), "rows": _records(found.rows)}
    sides = {"a": found.sources[0], "b": found.sources[1]}
    return _study_json({**sides, **about, "renamed": found.renamed, "explanation": why, **tables}, found.warnings)


def comparison_json(found: Comparison) -> str:
    choices = {"by": found.by, "region": found.region, "per": found.per, "max_slowdown_percent": found.max_slowdown}
    alpha, beta = list(found.objectives.values())[-1]
    tables = {name: _records(getattr(found, name)) for name in ("optima", "settings", "parts", "runs")}
    return _study_json({**choices, "per_node": found.per_node, "alpha": alpha, "beta": beta, **tables}, found.warnings)


def _study_json(parts: dict[str, Any], warnings: Sequence[Caveat]) -> str:
    whole = {
        "format": _STUDY_FORMAT,
        "version": exact_version(),
        **parts,
        "warnings": [one.stored() for one in warnings],
    }
    return json.dumps(whole, indent=1, allow_nan=False) + "\n"


def calibrations_json(calibrations: Sequence[Calibration]) -> str:
    sensors = [asdict(one) | {"warnings": [caveat.stored() for caveat in one.warnings]} for one in calibrations]
    return json.dumps({"format": _CALIBRATION_FORMAT, "sensors": sensors}, indent=1, default=str)


def _records(rows: pd.DataFrame) -> list[dict[Any, Any]]:
    """Convert a table to JSON's rows, with null for whatever is missing or infinite."""
    if not len(rows):
        return []
    names, cells = rows.columns.tolist(), rows.to_numpy(object, copy=True)
    cells[pd.isna(cells)] = None
    cells[(cells == np.inf) | (cells == -np.inf)] = None
    return [dict(zip(names, values, strict=True)) for values in cells.tolist()]
