"""A recording, from its journal or its Parquet file. docs/reference/formats.md describes both.

Readings come a block at a time, as a pyarrow table of READING_COLUMNS. Markers are a table of `time`, MARK_COLUMNS and
perhaps TASK_COLUMNS.

The recorder imports this module, so pyarrow is loaded only inside the functions.
"""

import json
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any, get_args

from tracemerge import text
from tracemerge.formats import journal, marks
from tracemerge.model.errors import Caveat
from tracemerge.model.hardware import SensorKind

FORMAT = 2  # the newest
_WHOLE_FORMAT = 1  # of a recording in one file, which earlier releases can read
KEY = b"tracemerge"
PARQUET = b"PAR1"  # how a packed recording begins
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
    "part": {"recording": str, "number": int, "continued": bool},
    "chosen": bool,
    "warnings": [{"code": str, "message": str}],
}
_CLOCK_EVERY_NS = 10**10
_CLOCK_STEP_NS = 10**6
_BATCH_ROWS = 2 * journal.BLOCK_READINGS  # a larger group of rows is read in batches


class Journal:
    """An open journal, also one that is still written or whose recorder was killed.

    Attributes:
        about: The metadata that its Parquet file would have.
        sizes: The number of readings in each block.
    """

    def __init__(self, file: IO[bytes], marks_folder: Path, continued: bool = False) -> None:
        """`continued` says that this is a part of a rotating recording, and not its last."""
        self._file, self._marks_folder, self._edges = file, marks_folder, [0]
        self.sizes: list[int] = []
        notes, clocks, earliest_ns = dict[str, Any](), list[dict[str, int]](), None
        for block in journal.blocks(file, notes):
            clocks += _thin_clock_pairs(block.clocks)
            self._edges.append(block.end)
            self.sizes.append(len(block.readings))
            if earliest_ns is None and len(block.readings):
                earliest_ns = int(block.readings["time"].min())
        if earliest_ns is not None and (early_ns := clocks[0]["realtime"] - earliest_ns) > 0:
            # A sensor's buffer gave readings from before the first clock pair, so the pairs are extended back to them.
            clocks.insert(0, {name: value - early_ns for name, value in clocks[0].items()})
        self._series = notes.get("series", {})
        self.about = _about(notes, _thin_clock_pairs(clocks), continued)

    def block(self, number: int) -> Any:
        return _as_table(journal.readings_between(self._file, *self._edges[number : number + 2]), self._series)

    def marks(self) -> Any:
        """Read the markers, or give None. What they say about themselves is added to `about`."""
        return None if self.about.get("part", {}).get("continued") else _marks(self._marks_folder, self.about)


class Packed:
    """An open Parquet file, whose `footer` the caller has read and checked. It has the attributes of a `Journal`."""

    def __init__(self, file: IO[bytes], about: dict[str, Any]) -> None:
        import pyarrow.parquet as pq

        self.about = about
        self._file = pq.ParquetFile(file, page_checksum_verification=True, buffer_size=1 << 20, pre_buffer=False)
        self._blocks: list[tuple[int, int]] = []  # a group of rows, and a batch of that
        self._groups_with_marks, self.sizes = list[int](), list[int]()
        self._columns, footer = self._file.schema.names, self._file.metadata
        for number, group in enumerate(map(footer.row_group, range(footer.num_row_groups))):
            readings = group.num_rows
            if "end" in self._columns:  # only markers have one
                ends = group.column(self._columns.index("end")).statistics
                is_counted = ends is not None and ends.has_null_count
                readings = ends.null_count if is_counted else readings
                if readings < group.num_rows or not is_counted:
                    self._groups_with_marks.append(number)
            batches = -(-group.num_rows // _BATCH_ROWS) if readings else 0
            self._blocks += [(number, batch) for batch in range(batches)]
            self.sizes += [readings // batches for _ in range(batches)]

    def block(self, number: int) -> Any:
        group, batch = self._blocks[number]
        columns = [*READING_COLUMNS, "end"] if group in self._groups_with_marks else [*READING_COLUMNS]
        rows = next(islice(self._batches(group, columns), batch, None))
        return (rows.filter(rows["end"].is_null()) if "end" in columns else rows).select(READING_COLUMNS)

    def marks(self) -> Any:
        import pyarrow as pa

        columns = ["time", *MARK_COLUMNS, *(TASK_COLUMNS if TASK_COLUMNS[0] in self._columns else ())]
        batches = (rows for group in self._groups_with_marks for rows in self._batches(group, columns))
        found = [rows.filter(rows["end"].is_valid()).select(columns) for rows in batches]
        return pa.concat_tables(found) if found else None

    def _batches(self, group: int, columns: list[str]) -> Iterator[Any]:
        import pyarrow as pa

        for batch in self._file.iter_batches(_BATCH_ROWS, [group], columns):
            yield pa.Table.from_batches([batch]).replace_schema_metadata()


Stored = Journal | Packed


def opened(path: Path, file: IO[bytes]) -> Stored:
    """Open a recording that this release has written, whether or not it has been packed."""
    file.seek(0)
    return (
        Packed(file, footer(path)) if file.read(len(PARQUET)) == PARQUET else Journal(file, journal.marks_folder(path))
    )


def blocks_of(stored: Stored) -> Iterator[Any]:
    return map(stored.block, range(len(stored.sizes)))


def _as_table(rows: Any, series_names: Mapping[str, Sequence[str]]) -> Any:
    """Turn a journal's readings into a block, in order of time. `series_names` is from its notes."""
    import numpy as np
    import pyarrow as pa

    named = sorted((int(series), device, signal) for series, (device, signal) in series_names.items())
    known = np.array([series for series, _, _ in named], np.uint64)
    order = np.argsort(rows["time"], kind="stable")
    order = order[np.isin(rows["series"], known)[order]]  # a damaged frame may have named the others
    series = np.searchsorted(known, rows["series"][order])

    def column(names: list[str]) -> Any:
        distinct, codes = np.unique(np.array(names, str), return_inverse=True)
        return pa.DictionaryArray.from_arrays(
            _arrow_array(codes.astype(np.int32)[series], pa.int32()), _arrow_strings(distinct)
        )

    return pa.table(
        {
            "time": _arrow_array(rows["time"][order], pa.timestamp("ns", "UTC")),
            "device": column([device for _, device, _ in named]),
            "signal": column([signal for _, _, signal in named]),
            "value": _arrow_array(rows["value"][order], pa.float64()),
        }
    )


def series_in(block: Any, signals: Collection[str]) -> Iterator[tuple[str, str, Any, Any]]:
    """Yield the device, signal, times in ns and values of each series of these signals in a block of the recorder's.

    This avoids the calls of pyarrow that would load pandas.
    """
    import numpy as np

    def numbers(array: Any, kind: Any) -> Any:
        return np.frombuffer(array.buffers()[1], kind, len(array), array.offset * np.dtype(kind).itemsize)

    for rows in block.to_batches():
        times, values = numbers(rows["time"], np.int64), numbers(rows["value"], np.float64)
        device_codes, signal_codes = (numbers(rows[name].indices, np.int32) for name in ("device", "signal"))
        for signal_code, signal in enumerate(rows["signal"].dictionary.to_pylist()):
            of_signal = np.flatnonzero(signal_codes == signal_code) if signal in signals else np.zeros(0, int)
            codes = device_codes[of_signal]
            for device_code, device in enumerate(rows["device"].dictionary.to_pylist()):
                if len(own := of_signal[codes == device_code]):
                    yield device, signal, times[own], values[own]


def runs_within(about: Mapping[str, Any], since_ns: int, until_ns: int) -> list[list[int]]:
    """Cut a recording's runs down to a time. A part lists those of its whole recording so far."""
    runs = [[max(start, since_ns), min(end, until_ns)] for start, end in about.get("runs", ())]
    return [[start, end] for start, end in runs if start < end]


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


def _about(notes: dict[str, Any], clocks: list[dict[str, int]], continued: bool) -> dict[str, Any]:
    """Turn a journal's notes into a recording's metadata, with a warning if it was not finished."""
    last_ns = clocks[-1]["realtime"] if clocks else 0
    _join_dies(notes)
    warnings = [*notes.get("warnings", {}).values()]
    runs = [*notes.get("runs", {}).values()]
    if clocks and not continued and (not notes.get("ended") or any("end_ns" not in run for run in runs)):
        message = (
            f"The recorder on {notes.get('host')} did not see the end of the run: it was killed, ran out of room, or "
            f"still runs. The figures cover the time up to {text.date(last_ns)}. Record again for the whole run."
        )
        if older := notes.get("replaced"):
            message += f" What --force was to replace is kept beside it, as {', '.join(older)}."
        warnings.append(Caveat("recording_cut_short", message).stored())
    elif stopped := [name for name, reading in notes.get("reading", {}).items() if reading and not continued]:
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
        "format": FORMAT if "part" in notes else _WHOLE_FORMAT,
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
    if "part" in notes:
        about["part"] = notes["part"] | {"continued": continued}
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
    clocks = sorted(clocks, key=lambda pair: pair["monotonic"])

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
    if not about["clocks"] or not any(path.suffix in (".spans", ".shell") for path in folder.iterdir()):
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


def write(path: Path, about: dict[str, Any], blocks: Iterable[Any], marks: Any) -> None:
    """Write the Parquet file, with a group of rows for each block. The markers follow, as rows of the signal `mark`."""
    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet as pq

    label = pa.dictionary(pa.int32(), pa.string())
    schema = pa.schema(zip(READING_COLUMNS, (pa.timestamp("ns", "UTC"), label, label, pa.float64()), strict=True))
    if marks is not None:
        signal = pa.DictionaryArray.from_arrays(np.zeros(len(marks), np.int32), [MARK_SIGNAL])
        schema, blocks = (
            pa.unify_schemas([schema, marks.schema]),
            chain(blocks, [marks.append_column("signal", signal)]),
        )
    times = [name for name in ("time", "end") if name in schema.names]
    with (
        path.open("wb") as file,
        pq.ParquetWriter(
            file,
            schema.with_metadata({KEY: json.dumps(about)}),
            compression="zstd",
            use_dictionary=[name for name in schema.names if name not in times],
            column_encoding=dict.fromkeys(times, "DELTA_BINARY_PACKED"),
            write_page_checksum=True,
        ) as writer,
    ):
        for rows in blocks:
            columns = [
                rows[one.name] if one.name in rows.column_names else pa.nulls(len(rows), one.type) for one in schema
            ]
            writer.write_table(pa.Table.from_arrays(columns, schema=schema), _BATCH_ROWS)


def footer(path: Path) -> Any:
    """Read a finished recording's metadata alone. None for Parquet that is no recording."""
    import pyarrow.parquet as pq

    with path.open("rb") as file:  # Arrow opens only paths that are UTF-8
        return json.loads((pq.read_schema(file).metadata or {}).get(KEY, "null"))
