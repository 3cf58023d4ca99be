"""tracemerge's own recordings, finished or not. docs/reference/formats.md describes them."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import fields, replace
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from tracemerge import text
from tracemerge.formats import parts, profile, recording, validate
from tracemerge.model import folds, redact
from tracemerge.model.capture import Capture, Clock, Process
from tracemerge.model.columns.tables import NONE, RANGES, READINGS, concat, table
from tracemerge.model.errors import Caveat, TracemergeError
from tracemerge.model.hardware import Device, Sensor, canonical_bus, canonical_uuid
from tracemerge.model.outline import Outline
from tracemerge.model.result import REPEATED
from tracemerge.readers.recording_files import Files, naming_damage, unix_ns
from tracemerge.readers.repeats import one_pair_per_boot
from tracemerge.readers.source import MALFORMED, Source

_PUBLISHED = ("job", "command", "tags", "runs", "repeat", "exit_code", "fenced", "chosen")


def run_name(path: Path) -> Path:
    """Return what the parts of a rotating recording have in common."""
    return _place(path)[0]


def grouped(paths: Iterable[Path]) -> list[list[Path]]:
    """Put the parts of each recording together. Any other file stands alone."""
    groups: dict[Path, list[Path]] = {}
    for path in paths:
        groups.setdefault(run_name(path), []).append(path)
    return list(groups.values())


def _place(path: Path) -> tuple[Path, int]:
    """Give a file's `run_name` and its number among the parts: by its name, or by its footer if it was renamed."""
    if number := parts.number_of(path):
        return parts.sibling(path, 1), number
    with suppress(pa.ArrowException, OSError, *MALFORMED):  # most files are no parts
        part = recording.footer(path)["part"]
        return path.with_name(part["recording"]), int(part["number"])
    return path, 1


def read_run(sources: Sequence[Source]) -> list[Capture]:
    """Read a recording, or the parts of one as one. The last says what all are, and holds the markers."""
    if len(sources) > 1:
        by_number = {_place(source.original)[1]: source for source in sources}  # one may also be there compressed
        sources = [by_number[number] for number in sorted(by_number)]
    files, clocks, seen, last = Files(sources), list[dict[str, int]](), [], 0
    with ExitStack() as stack:
        stack.callback(files.close)
        for number in range(len(sources)):
            if (about := files.add(number).about).get("clocks"):  # the newest part may have no frame yet
                clocks += about["clocks"]
                seen.append(about.get("part", {}))
                last = number
        with naming_damage(sources[last]):
            stored = files.open(last)
            marked, about = _marks(stored.marks()), stored.about
            if "part" in about:
                clocks.sort(key=itemgetter("monotonic"))
                about, marked = _as_one(sources[0].name, about | {"clocks": clocks}, seen, marked)
            capture = _capture(sources[0], about, marked)
        capture = _with_readings(capture, files)
        if capture.folds:
            stack.pop_all()  # a journal that is still open can be read again even if it is packed meanwhile
    if not len(capture.readings):
        raise TracemergeError(f"{sources[0].name} holds no readings. Record again with `tracemerge record`.")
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


def _as_one(
    name: str, last: dict[str, Any], seen: Sequence[dict[str, Any]], marked: pd.DataFrame
) -> tuple[dict[str, Any], pd.DataFrame]:
    """Give the metadata and the markers for the time of the parts that were `seen`, with a warning if some were not."""
    if len({part.get("recording") for part in seen}) > 1:
        raise TracemergeError(f"The files that are numbered on from {name} are of several recordings. Rename them.")
    since_ns, until_ns = (last["clocks"][at]["realtime"] for at in (0, -1))
    about = last | {"runs": recording.runs_within(last, since_ns, until_ns)}
    numbers, continued = [part["number"] for part in seen], last["part"]["continued"]
    if numbers[0] > 1:
        marked = marked[marked.end_ns > since_ns].assign(start_ns=marked.start_ns.clip(since_ns)).reset_index(drop=True)
    lacking = []
    if count := numbers[-1] - len(numbers):
        lacking.append(f"{text.count(count, 'file')} before number {numbers[-1]}")
    if continued:
        lacking.append(f"those after number {numbers[-1]}, of which the last holds any markers")
    if lacking:
        message = (
            f"{name} is part of a recording that rotated. This merge lacks {' and '.join(lacking)}, and covers "
            f"{text.span(since_ns, until_ns)}. For the whole run, merge the folder with all its files."
        )
        about["warnings"] = [*about["warnings"], Caveat("parts_missing", message).stored()]
    return about, marked


def _with_readings(capture: Capture, files: Files) -> Capture:
    """Add the readings: as they are, or folded into about half as many rows as may be held."""
    if files.count <= folds.MOST_READINGS:
        rows = _with_even_scans(concat([table(READINGS), *map(files.read, range(len(files)))]), capture.sensors)
        return replace(capture, readings=rows.assign(signal=rows.signal.cat.remove_unused_categories()))
    from tracemerge.readers import folding

    blocks = folding.Blocks(capture.source, capture.sensors, len(files), partial(_read_block, files, capture.sensors))
    size = 4 * files.count // folds.MOST_READINGS  # a fold has two rows
    rows, found, caveats = folding.fold_readings(blocks, size, folding.spans_to_keep(capture))
    return replace(capture, readings=rows, folds=found, warnings=(*capture.warnings, *caveats))


def _read_block(files: Files, sensors: Sequence[Sensor], block: int) -> pd.DataFrame:
    return _with_even_scans(files.read(block), sensors)


def _capture(source: Source, about: dict[str, Any], marked: pd.DataFrame) -> Capture:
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
        ranges=concat([marked, _runs(about)]),
        about=redact.in_about({key: about[key] for key in _PUBLISHED if key in about}),  # 0.1.0 stored secrets
        warnings=tuple(Caveat(entry["code"], entry["message"]) for entry in about.get("warnings", ())),
    )


def _with_even_scans(readings: pd.DataFrame, sensors: Sequence[Sensor]) -> pd.DataFrame:
    """Undo the jumps in the times of Cray's meters, which would squeeze one scan's joules into less time.

    Release 0.1.0 lowered the offset of their clock at once, by up to one scan in all, when it read a scan sooner.
    """
    for name in (sensor.id for sensor in sensors if sensor.id.startswith("cray:")):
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
        start_ns=unix_ns(rows["time"]),
        end_ns=unix_ns(rows["end"]),
        **{name: rows[name].to_pandas() for name in rows.column_names if name not in ("time", "end")},
    )


def _runs(about: dict[str, Any]) -> pd.DataFrame:
    """Make each run of a repeated program a region of the host. They share a name, so what is in them adds up."""
    if about.get("repeat", 1) < 2 or not about["runs"]:
        return table(RANGES)
    starts, ends = zip(*about["runs"], strict=True)
    return table(RANGES, start_ns=starts, end_ns=ends, name=REPEATED, pid=NONE, tid=NONE)
