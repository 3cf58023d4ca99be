"""tracemerge's own recordings, finished or not. docs/reference/formats.md describes them."""

from dataclasses import fields
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from tracemerge.formats import journal, profile, recording, validate
from tracemerge.model import redact
from tracemerge.model.capture import Capture, Clock, Process
from tracemerge.model.columns.tables import NONE, RANGES, READINGS, concat, table
from tracemerge.model.errors import Caveat, TracemergeError
from tracemerge.model.hardware import Device, Sensor, canonical_bus, canonical_uuid
from tracemerge.model.options import ReadOptions
from tracemerge.model.outline import Outline
from tracemerge.model.result import REPEATED
from tracemerge.readers.repeats import one_pair_per_boot
from tracemerge.readers.source import MALFORMED, Source

_PUBLISHED = ("job", "command", "tags", "runs", "repeat", "exit_code", "fenced", "chosen")


def read(source: Source, options: ReadOptions) -> list[Capture]:
    """Read a recording, or the journal of one that did not finish."""
    try:
        capture = _capture(source, _contents(source))
    except (pa.ArrowException, OSError, *MALFORMED) as problem:
        raise TracemergeError(f"{source.name} is damaged or cut off ({problem}). Copy it again.") from None
    if not len(capture.readings):
        raise TracemergeError(f"{source.name} holds no readings. Record again with `tracemerge record`.")
    return [capture]


def outline(source: Source) -> Outline | None:
    """Outline a finished recording from its footer."""
    about = recording.footer(source.path)
    if about["format"] > recording.FORMAT:
        return None
    validate.check(about, recording.ABOUT)
    pairs = about["clocks"]
    return Outline(
        source.name,
        "recording",
        frozenset({"readings"}),
        host=about["host"],
        clock=one_pair_per_boot(Clock(pairs=tuple(pairs))),
        devices=tuple(map(_device, about["devices"])),
        sensors=tuple(Sensor(sensor.id) for sensor in _sensors(about)),
        measured_span=(int(pairs[0]["realtime"]), int(pairs[-1]["realtime"])),
    )


def _contents(source: Source) -> recording.Contents:
    if source.head.startswith(journal.MAGIC):
        _check_format(source, journal.version(source.head), journal.FORMAT)
        return recording.from_journal(source.path, journal.marks_folder(source.original.resolve()))
    if (about := recording.footer(source.path)) is None:
        raise TracemergeError(f"{source.name} is Parquet, but not a recording. Make one with `tracemerge record`.")
    _check_format(source, about["format"], recording.FORMAT)
    return recording.from_parquet(source.path, about)


def _check_format(source: Source, found: int, newest: int) -> None:
    if found > newest:
        raise TracemergeError(
            f"{source.name} is a recording of format {found}, and this version reads up to {newest}. "
            "Upgrade tracemerge."
        )


def _capture(source: Source, contents: recording.Contents) -> Capture:
    about, rows = contents.about, contents.readings
    validate.check(about, recording.ABOUT)
    if not all("realtime" in pair for pair in about.get("clocks", ())):
        raise ValueError("one of its `clocks` lacks `realtime`")
    return Capture(
        source.name,
        "recording",
        host=about.get("host"),
        clock=Clock(pairs=tuple(about.get("clocks", ()))),
        devices=tuple(_device(entry) for entry in about["devices"]),
        sensors=_sensors(about),
        processes={
            entry["pid"]: Process(**{field.name: entry[field.name] for field in fields(Process) if field.name in entry})
            for entry in about.get("processes", ())
        },
        ranges=concat([_marks(contents.marks), _runs(about)]),
        readings=_with_even_scans(
            table(
                READINGS,
                time_ns=_ns(rows["time"]),
                sensor=rows["device"].to_pandas(),
                signal=pd.Categorical(rows["signal"].to_pandas()).remove_unused_categories(),
                value=np.asarray(rows["value"]),
            ),
            about,
        ),
        about=redact.in_about({key: about[key] for key in _PUBLISHED if key in about}),  # 0.1.0 stored secrets
        warnings=tuple(Caveat(entry["code"], entry["message"]) for entry in about.get("warnings", ())),
    )


def _with_even_scans(readings: pd.DataFrame, about: dict[str, Any]) -> pd.DataFrame:
    """Undo the jumps in the times of Cray's meters, which would squeeze one scan's joules into less time.

    Release 0.1.0 lowered the offset of their clock at once, by up to one scan in all, when it read a scan sooner.
    """
    for name in (sensor["id"] for sensor in about.get("sensors", ()) if sensor["id"].startswith("cray:")):
        times_ns, own = readings.time_ns.to_numpy().copy(), (readings.sensor == name).to_numpy()
        scans_ns, scan = np.unique(times_ns[own], return_inverse=True)
        if len(scans_ns) > 3:
            steps_ns = np.diff(scans_ns)
            period_ns = int(np.median(steps_ns))
            jumps_ns = np.where(steps_ns < 0.9 * period_ns, period_ns - steps_ns, 0)
            jumps_ns[np.cumsum(jumps_ns) > period_ns] = 0
            times_ns[own] -= np.append(np.cumsum(jumps_ns[::-1])[::-1], 0)[scan]
            readings = readings.assign(time_ns=times_ns)
    return readings


def _ns(times: pa.ChunkedArray) -> Any:
    return np.asarray(times.cast(pa.timestamp("ns", "UTC")).cast(pa.int64()))


def _device(entry: dict[str, Any]) -> Device:
    return Device(
        uuid=canonical_uuid(entry.get("uuid", entry["id"])),
        pci_bus_id=canonical_bus(entry.get("pci_bus_id")),
        index=entry.get("index"),
        hip_index=entry.get("hip_index"),
        name=entry.get("name"),
        vendor=entry.get("vendor"),
        driver=entry.get("driver"),
        pids=tuple(entry.get("pids", ())),
        seen=tuple(map(tuple, entry["seen"])) if "seen" in entry else None,
    )


def _sensors(about: dict[str, Any]) -> tuple[Sensor, ...]:
    numbers = {entry["id"]: number for number, entry in enumerate(about["devices"])}
    profiles = {entry["id"]: profile.responses(entry["profile"]) for entry in about["devices"] if "profile" in entry}
    listed = about.get("sensors", [{"id": name, "kind": "gpu", "devices": [name]} for name in numbers])
    return tuple(
        Sensor(
            entry["id"],
            entry["kind"],
            tuple(numbers[name] for name in entry["devices"] if name in numbers),
            entry.get("inside"),
            profile=profiles.get(entry["id"], {}),
        )
        for entry in listed
    )


def _marks(rows: pa.Table | None) -> pd.DataFrame:
    if rows is None:
        return table(RANGES)
    return table(
        RANGES,
        start_ns=_ns(rows["time"]),
        end_ns=_ns(rows["end"]),
        **{name: rows[name].to_pandas() for name in rows.column_names if name not in ("time", "end")},
    )


def _runs(about: dict[str, Any]) -> pd.DataFrame:
    """Make each run of a repeated program a region of the host. They share a name, so what is in them adds up."""
    if about.get("repeat", 1) < 2 or not about["runs"]:
        return table(RANGES)
    starts, ends = zip(*about["runs"], strict=True)
    return table(RANGES, start_ns=starts, end_ns=ends, name=REPEATED, pid=NONE, tid=NONE)
