"""tracemerge's own recordings. docs/formats.md describes them."""

import json
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tracemerge.model.capture import Capture, Clock
from tracemerge.model.errors import TracemergeError
from tracemerge.model.hardware import Device, Sensor, canonical_bus, canonical_uuid
from tracemerge.model.options import ReadOptions
from tracemerge.model.tables import READINGS, table
from tracemerge.readers.source import Source

NAME = "tracemerge recording (Parquet)"
FORMAT = 1


def recognises(source: Source) -> bool:
    return source.head.startswith(b"PAR1")


def read(source: Source, options: ReadOptions) -> list[Capture]:
    try:
        with pq.ParquetFile(source.path) as file:
            about = _about(source, file.schema_arrow.metadata or {})
            rows = file.read()
        readings = table(
            READINGS,
            time_ns=np.asarray(rows["time"].cast(pa.timestamp("ns", "UTC")).cast(pa.int64())),
            sensor=rows["device"].to_pandas(),
            signal=rows["signal"].to_pandas(),
            value=np.asarray(rows["value"]),
        )
        listed = about["devices"]
        capture = Capture(
            source.name,
            "recording",
            host=about.get("host"),
            clock=Clock(pairs=tuple(about.get("clocks", ()))),
            devices=tuple(_device(entry) for entry in listed),
            sensors=tuple(Sensor(entry["id"], devices=(number,)) for number, entry in enumerate(listed)),
            readings=readings,
            about={key: about[key] for key in ("command", "tags") if key in about},
        )
    except (pa.ArrowException, OSError, KeyError, TypeError, ValueError) as problem:
        raise TracemergeError(f"{source.name} is damaged or cut off ({problem}). Copy it again.") from None
    if not len(readings):
        raise TracemergeError(f"{source.name} holds no readings. Record again with `tracemerge record`.")
    return [capture]


def _about(source: Source, metadata: dict[bytes, bytes]) -> dict[str, Any]:
    if b"tracemerge" not in metadata:
        raise TracemergeError(f"{source.name} is Parquet, but not a recording. Make one with `tracemerge record`.")
    about: dict[str, Any] = json.loads(metadata[b"tracemerge"])
    if about["format"] > FORMAT:
        raise TracemergeError(
            f"{source.name} is a recording of format {about['format']}, and this version reads up to {FORMAT}. "
            "Upgrade tracemerge."
        )
    return about


def _device(entry: dict[str, Any]) -> Device:
    return Device(
        uuid=canonical_uuid(entry["id"]),
        pci_bus_id=canonical_bus(entry.get("pci_bus_id")),
        index=entry.get("index"),
        name=entry.get("name"),
        vendor=entry.get("vendor"),
        driver=entry.get("driver"),
    )
