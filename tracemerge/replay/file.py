"""A replay's Parquet file: a row for each site, and the rest as JSON in the metadata.

model/replay.py defines the columns.
"""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from tracemerge import __version__
from tracemerge.formats import validate
from tracemerge.formats.atomic import replacing
from tracemerge.model import redact
from tracemerge.model.columns.tables import Schema, table
from tracemerge.model.hardware import Device
from tracemerge.model.replay import BURSTS, LONG_BURSTS, RESOURCES, SITES, SKIPS, WINDOWS, Replay

FORMAT = 2
KEY = b"tracemerge.replay"
# Format 1 lacks these columns, which then have their defaults. It has no sites for copies and memsets.
_SINCE_2 = {"kind", "symbol", *RESOURCES, "bytes", "refusal", "reset", "reset_s", "temperature_c"}
_DEVICE = ("uuid", "name", "vendor", "driver")
_ABOUT = {
    "command": [str],
    "device": dict.fromkeys(_DEVICE, str | None),
    "power_limit_w": int | float | None,
    "skipped": {str: set(SKIPS)},
    "spent_s": int | float,
    "complete": bool,
}


def write(replay: Replay, path: Path) -> None:
    about = {name: getattr(replay, name) for name in _ABOUT} | {
        "format": FORMAT,
        "version": __version__,
        "device": {name: value for name, value in asdict(replay.device).items() if name in _DEVICE},
        "windows": _columns(replay.windows),
        "bursts": _columns(replay.bursts),
        **({"long_bursts": _columns(replay.long_bursts)} if replay.long_bursts_asked else {}),
    }
    rows = pa.Table.from_pandas(replay.sites[list(SITES)], preserve_index=False)
    with replacing(path) as partial, partial.open("wb") as file:
        rows = rows.replace_schema_metadata({KEY: json.dumps(about, allow_nan=False)})
        pq.write_table(rows, file, compression="zstd", write_page_checksum=True)


def _columns(rows: pd.DataFrame) -> dict[str, list[Any]]:
    columns: dict[str, list[Any]] = pa.Table.from_pandas(rows, preserve_index=False).to_pydict()
    return columns


def metadata(path: Path) -> dict[str, Any] | None:
    """Read a Parquet file's metadata. None if it is not a replay's."""
    with path.open("rb") as file:  # Arrow opens only paths that are UTF-8
        stored = (pq.read_schema(file).metadata or {}).get(KEY)
    return json.loads(stored) if stored else None


def read(path: Path, about: dict[str, Any]) -> Replay:
    """Read the replay whose `metadata` this is. Raises ValueError, KeyError or TypeError if it is damaged."""
    validate.check(about, _ABOUT)
    with path.open("rb") as stream, pq.ParquetFile(stream, page_checksum_verification=True) as file:
        sites = file.read().to_pandas()
    absent = _SINCE_2 if about["format"] == 1 else set()

    def stored_table(schema: Schema, columns: Any) -> pd.DataFrame:
        return table(schema, **{name: columns[name] for name in schema if name not in absent})

    return Replay(
        tuple(redact.command(about["command"])),
        Device(**{name: about["device"][name] for name in _DEVICE}),
        **{name: about[name] for name in _ABOUT if name not in ("command", "device")},
        sites=stored_table(SITES, sites),
        windows=stored_table(WINDOWS, about["windows"]),
        bursts=stored_table(BURSTS, about["bursts"]),
        long_bursts=stored_table(LONG_BURSTS, about["long_bursts"]) if "long_bursts" in about else table(LONG_BURSTS),
        long_bursts_asked="long_bursts" in about,
    )
