"""A recording, from its journal or its Parquet file. docs/reference/formats.md describes both.

The recorder imports this module, so pyarrow is loaded only inside the functions.
"""

import json
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple, get_args

from tracemerge import text
from tracemerge.formats import journal, marks
from tracemerge.model.errors import Caveat
from tracemerge.model.hardware import SensorKind

FORMAT = 1
KEY = b"tracemerge"
READING_COLUMNS = ("time", "device", "signal", "value")
MARK_SIGNAL = "mark"
MARK_COLUMNS = ("end", "name", "role", "domain", "pid", "tid")
TASK_COLUMNS = ("task_mark", "outer_mark")  # stored only if a region was in an asyncio task
# The metadata, as formats.validate describes it.
ABOUT = {
    **dict.fromkeys(("format", "repeat", "exit_code"), int),
    "host": str | None,
    "job": str,
    "clocks": [{str: int}],
    "devices": [
        {"id": str, "index": int | None, "hip_index": int | None, "pids": [int], "seen": [(int, int, int)]}
        | dict.fromkeys(("vendor", "name", "pci_bus_id", "driver", "uuid"), str | None)
    ],
    "sensors": [{"id": str, "kind": set(get_args(SensorKind)), "devices": [str], "inside": str | None}],
    "processes": [
        {
            "pid": int,
            "name": str | None,
            "rank": int | None,
            "visible_devices": str | None,
            "own": bool,
            "started": bool,
        }
    ],
    "command": [str],
    "tags": {str: str},
    "runs": [(int, int)],
    "fenced": bool,
    "chosen": bool,
    "warnings": [{"code": str, "message": str}],
}
_CLOCK_EVERY_NS = 10**10
_CLOCK_STEP_NS = 10**6


class Contents(NamedTuple):
    about: dict[str, Any]
    readings: Any  # a pyarrow table of READING_COLUMNS
    marks: Any  # a pyarrow table of `time`, MARK_COLUMNS and perhaps TASK_COLUMNS, or None


def from_journal(path: Path, marks_folder: Path | None = None) -> Contents:
    """Read a journal and its markers, also while it is written or after its recorder was killed."""
    import numpy as np
    import pyarrow as pa

    notes, clocks, rows = journal.read(path)
    named = sorted((int(series), device, signal) for series, (device, signal) in notes.get("series", {}).items())
    known = np.array([series for series, _, _ in named], np.uint64)
    order = np.argsort(rows["time"], kind="stable")
    rows = rows[order[np.isin(rows["series"], known)[order]]]  # a damaged frame may have named the others
    del order
    series = np.searchsorted(known, rows["series"])

    def column(names: list[str]) -> Any:
        distinct, codes = np.unique(np.array(names, str), return_inverse=True)
        return pa.DictionaryArray.from_arrays(
            _arrow_array(codes.astype(np.int32)[series], pa.int32()), _arrow_strings(distinct)
        )

    readings = pa.table(
        {
            "time": _arrow_array(rows["time"], pa.timestamp("ns", "UTC")),
            "device": column([device for _, device, _ in named]),
            "signal": column([signal for _, _, signal in named]),
            "value": _arrow_array(rows["value"], pa.float64()),
        }
    )
    clocks.sort(key=lambda pair: pair["monotonic"])
    if len(rows) and (early_ns := clocks[0]["realtime"] - int(rows["time"][0])) > 0:
        # A sensor's buffer gave readings from before the first clock pair, so the pairs are extended back to them.
        clocks.insert(0, {name: value - early_ns for name, value in clocks[0].items()})
    about = _about(notes, _thin_clock_pairs(clocks))
    return Contents(about, readings, _marks(marks_folder or journal.marks_folder(path), about))


def _arrow_array(values: Any, kind: Any) -> Any:
    """Wrap numbers as an Arrow array. `pyarrow.array` would load pandas, for which every recording would wait."""
    import pyarrow as pa

    return pa.Array.from_buffers(kind, len(values), [None, pa.py_buffer(values.tobytes())])


def _arrow_strings(names: Any) -> Any:
    import numpy as np
    import pyarrow as pa

    encoded = [name.encode() for name in names]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
    return pa.StringArray.from_buffers(len(encoded), pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded)))


def _about(notes: dict[str, Any], clocks: list[dict[str, int]]) -> dict[str, Any]:
    """Turn a journal's notes into a recording's metadata, with a warning if it was not finished."""
    last_ns = clocks[-1]["realtime"] if clocks else 0
    _join_dies(notes)
    warnings = [*notes.get("warnings", {}).values()]
    runs = [*notes.get("runs", {}).values()]
    if clocks and (not notes.get("ended") or any("end_ns" not in run for run in runs)):
        message = (
            f"The recorder on {notes.get('host')} did not see the end of the run: it was killed, ran out of room, or "
            f"still runs. The figures cover the time up to {text.date(last_ns)}. Record again for the whole run."
        )
        if older := notes.get("replaced"):
            message += f" What --force was to replace is kept beside it, as {', '.join(older)}."
        warnings.append(Caveat("recording_cut_short", message).stored())
    elif stopped := [name for name, reading in notes.get("reading", {}).items() if reading]:
        message = (
            f"The reading of {', '.join(stopped)} hung or crashed, so the readings end early. "
            "Check the devices with `tracemerge sensors`."
        )
        warnings.append(Caveat("sensor_failed", message).stored())
    devices = [*notes.get("devices", {}).values()]
    numbers = Counter((device["vendor"], device["index"]) for device in devices)
    for device in devices:
        device["pids"] = sorted(map(int, notes.get("pids", {}).get(device["id"], ())))
        if (seen := notes.get("seen", {}).get(device["id"])) is not None:
            device["seen"] = [[int(pid), times["first_ns"], times["gone_ns"] or last_ns] for pid, times in seen.items()]
        if numbers[device["vendor"], device["index"]] > 1:  # each rank saw only its own GPU, as number 0
            device["index"] = None
            device.pop("hip_index", None)
    about: dict[str, Any] = {
        "format": FORMAT,
        **{
            key: notes[key] for key in ("version", "host", "job", "command", "tags", "repeat", "chosen") if key in notes
        },
        "clocks": clocks,
        "devices": devices,
        "sensors": [*notes.get("sensors", {}).values()],
        "processes": [{"pid": int(pid), **facts} for pid, facts in notes.get("processes", {}).items()],
        "runs": _join_runs(runs, last_ns),
        "warnings": warnings,
    }
    # The rank that failed first is the cause: launchers then kill the others.
    if ends := sorted((run["end_ns"], run["exit_code"]) for run in runs if "exit_code" in run):
        about["exit_code"] = next((code for _, code in ends if code), 0)
    return about


def _join_dies(notes: dict[str, Any]) -> None:
    """Join the two dies of a card where each rank saw only one of them."""
    for sensor in notes.get("sensors", {}).values():
        mates = sensor.pop("mates", ())
        for name, device in notes.get("devices", {}).items():
            if device["pci_bus_id"] in mates and notes.get("warnings", {}).pop(f"no_sensor {name}", None):
                sensor["devices"].append(name)
                notes["warnings"].pop(f"shared_sensor {sensor['id']}", None)


def _join_runs(runs: list[dict[str, int]], last_ns: int) -> list[list[int]]:
    """Join the ranks' runs: each lasts from its first rank's start to its last rank's end, and none overlap."""
    joined: list[list[int]] = []
    for number in sorted({run["number"] for run in runs}):
        ranks = [run for run in runs if run["number"] == number]
        start, end = min(run["start_ns"] for run in ranks), max(run.get("end_ns", last_ns) for run in ranks)
        if joined and start < joined[-1][1]:
            joined[-1][1] = max(joined[-1][1], end)
        elif start < end:
            joined.append([start, end])
    return joined


def _thin_clock_pairs(clocks: list[dict[str, int]]) -> list[dict[str, int]]:
    """Return the first and last pairs, one every few seconds, and those on both sides of a step."""

    def is_step(before: dict[str, int], after: dict[str, int]) -> bool:
        moved = [after[name] - before[name] for name in ("realtime", "monotonic", "boottime")]
        return max(moved) - min(moved) > _CLOCK_STEP_NS

    kept = clocks[:1]
    for before, pair, after in zip(clocks, clocks[1:], clocks[2:], strict=False):
        is_due = pair["monotonic"] - kept[-1]["monotonic"] >= _CLOCK_EVERY_NS
        if is_due or is_step(before, pair) or is_step(pair, after):
            kept.append(pair)
    return [*kept, clocks[-1]] if len(clocks) > 1 else kept


def _marks(folder: Path, about: dict[str, Any]) -> Any:
    """Return the folder's marks. What they say about themselves is added to `about`."""
    import pyarrow as pa

    if not folder.is_dir():
        message = (
            f"If the program set markers, they are missing: the hidden folder {folder.name} holds them until a "
            "recording ends. Copy it together with the recording."
        )
        about["warnings"].append(Caveat("marks_folder_missing", message).stored())
        return None
    if not about["clocks"] or all(path.name == marks.HOST_FILE for path in folder.iterdir()):
        return None
    found = marks.read_marks(folder, about["runs"][-1][1] if about["runs"] else about["clocks"][-1]["realtime"])
    about["warnings"] += map(Caveat.stored, found.warnings)
    if found.fenced is not None:
        about["fenced"] = found.fenced
    if not len(found.ranges):
        return None
    numbers = ("pid", "tid", *(TASK_COLUMNS if (found.ranges.task_mark >= 0).any() else ()))
    stamp, label = pa.timestamp("ns", "UTC"), pa.dictionary(pa.int32(), pa.string())
    return pa.table(
        {
            "time": pa.array(found.ranges.start_ns.to_numpy(), stamp),
            "end": pa.array(found.ranges.end_ns.to_numpy(), stamp),
            **{name: pa.array(found.ranges[name]).cast(label) for name in ("name", "role", "domain")},
            **{name: found.ranges[name].to_numpy() for name in numbers},
        }
    )


def write(contents: Contents, path: Path) -> None:
    """Write the Parquet file. The markers follow the readings, as rows of the signal `mark`."""
    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet as pq

    rows = contents.readings
    if contents.marks is not None:
        signal = pa.DictionaryArray.from_arrays(np.zeros(len(contents.marks), np.int32), [MARK_SIGNAL])
        rows = pa.concat_tables([rows, contents.marks.append_column("signal", signal)], promote_options="default")
    times = [name for name in ("time", "end") if name in rows.column_names]
    with path.open("wb") as file:
        pq.write_table(
            rows.replace_schema_metadata({KEY: json.dumps(contents.about)}),
            file,
            compression="zstd",
            use_dictionary=[name for name in rows.column_names if name not in times],
            column_encoding=dict.fromkeys(times, "DELTA_BINARY_PACKED"),
            write_page_checksum=True,
        )


def footer(path: Path) -> Any:
    """Read a finished recording's metadata alone. None for Parquet that is no recording."""
    import pyarrow.parquet as pq

    with path.open("rb") as file:  # Arrow opens only paths that are UTF-8
        return json.loads((pq.read_schema(file).metadata or {}).get(KEY, "null"))


def from_parquet(path: Path, about: dict[str, Any]) -> Contents:
    """Read a finished recording, whose `footer` the caller has read and checked."""
    import pyarrow.compute as pc
    import pyarrow.parquet as pq

    # Arrow opens only paths that are UTF-8.
    with path.open("rb") as stream, pq.ParquetFile(stream, page_checksum_verification=True) as file:
        rows = file.read()
    if "end" not in rows.column_names:
        return Contents(about, rows.select(READING_COLUMNS), None)
    marked = pc.is_valid(rows["end"])
    readings = rows.select(READING_COLUMNS).filter(pc.invert(marked))
    tasks = TASK_COLUMNS if TASK_COLUMNS[0] in rows.column_names else ()
    return Contents(about, readings, rows.select(["time", *MARK_COLUMNS, *tasks]).filter(marked))
