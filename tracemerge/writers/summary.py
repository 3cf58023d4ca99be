"""summary.json, format 1. docs/formats.md describes it."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pandas as pd

from tracemerge import __version__
from tracemerge.model.result import Result

FORMAT = 1
FILE = "summary.json"


def write(result: Result, folder: Path) -> None:
    regions = _records(result.regions)
    for row in regions:
        row["by_kind_j"] = {kind: row.pop(f"{kind}_j") for kind in ("cpu", "memory", "node")}
    summary = {
        "format": FORMAT,
        "version": __version__,
        "basis": result.basis,
        "start_unix_ns": result.start_ns,
        "end_unix_ns": result.end_ns,
        "about": dict(result.about),
        "inputs": [asdict(given) for given in result.inputs],
        "sensors": _records(result.sensors),
        "regions": regions,
        "kernels": _records(result.kernels),
        "processes": _records(result.processes),
        "groups": _records(result.groups[result.groups.by != "full_name"]),
        "steps": _records(result.steps),
        "per_unit": _records(result.per_unit),
        "runs": _records(result.runs),
        "warnings": [asdict(caveat) for caveat in result.warnings],
    }
    (folder / FILE).write_text(json.dumps(summary, indent=1, allow_nan=False) + "\n", encoding="utf-8")


def _records(rows: pd.DataFrame) -> list[dict[Any, Any]]:
    return rows.astype(object).where(rows.notna(), None).to_dict("records")
