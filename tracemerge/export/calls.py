"""The table of single calls: each piece of device work and each range. Every host writes its own Parquet file."""

from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from tracemerge.export import arrow, sqlite
from tracemerge.formats import result as stored
from tracemerge.model.columns.blocks import blocks, in_threads
from tracemerge.model.columns.tables import NONE, Ints, codes_in_use, codes_of, group_ids, take
from tracemerge.model.result import Detail
from tracemerge.model.schema.files import CALLS
from tracemerge.model.timeline import Timeline

_TEXT = pa.dictionary(pa.int32(), pa.string())
_NARROW = ("pid", "rank", "stream")
# The table is large, so its text is dictionary-encoded and its small ids take 32 bits.
SCHEMA = pa.schema(
    (name, _TEXT if column.kind == "text" else pa.int32() if name in _NARROW else column.arrow_type)
    for name, column in CALLS.columns.items()
)
_RANGE_KINDS = {"kernel": "host_kernel"}  # a sum over kernels must not count one as both work and range
_ROWS_AT_ONCE = 1 << 18


def write_part(parts: Path, number: int, timeline: Timeline, detail: Detail) -> None:
    """Write the calls of host `number` into the folder `parts`."""
    paths = pa.array([arrow.path_text(path) for path in timeline.path_names()], pa.string())
    kinds = (timeline.work, detail.work, _work), (timeline.ranges, detail.ranges, _ranges)
    groups = [
        (events.iloc[block], figures.iloc[block], own)
        for events, figures, own in kinds
        for block in (blocks(len(events), _ROWS_AT_ONCE) if len(events) else ())
    ]

    def convert(group: tuple[pd.DataFrame, pd.DataFrame, Callable[..., dict[str, Any]]]) -> pa.Table:
        rows, figures, own = group
        columns = _common(timeline, rows, figures, paths) | own(timeline, rows, figures)
        return pa.table([_array(columns.get(f.name), f.type, len(rows)) for f in SCHEMA], schema=SCHEMA)

    options = {
        "use_dictionary": [field.name for field in SCHEMA if field.type in (_TEXT, pa.int32())] + ["tid"],
        "column_encoding": dict.fromkeys(("start_ns", "end_ns"), "DELTA_BINARY_PACKED"),
        "write_statistics": ["start_ns", "end_ns"],
    }
    with (
        (parts / f"{number:05d}.parquet").open("wb") as file,
        pq.ParquetWriter(file, SCHEMA, **options) as out,
    ):
        if not groups:  # pyarrow 18 cannot read a file with no row group
            out.write_table(SCHEMA.empty_table())
        for rows in in_threads(convert, groups):
            out.write_table(rows)


def join(parts: Iterable[Path], folder: Path, forms: Collection[str]) -> None:
    """Move the hosts' files into place, and write the other forms. `tables.write` must have run first."""
    (folder / stored.CALLS).mkdir()
    for file in [file for own in parts for file in own.glob("*.parquet")]:
        file.rename(folder / stored.CALLS / file.name)
    if "csv" in forms:
        arrow.write_csv(_read(folder / stored.CALLS), folder / stored.CSV / "calls.csv")
    if "sqlite" in forms:
        sqlite.add(CALLS, _read(folder / stored.CALLS), folder / stored.DATABASE)


def _read(folder: Path) -> Iterator[pa.Table]:
    yield SCHEMA.empty_table()  # gives the header, also of a run with no calls
    for path in sorted(folder.iterdir()):
        with path.open("rb") as file:
            yield from (pa.table(batch) for batch in pq.ParquetFile(file).iter_batches(_ROWS_AT_ONCE // 2))


def _common(timeline: Timeline, rows: pd.DataFrame, figures: pd.DataFrame, paths: pa.Array) -> dict[str, Any]:
    which, first = group_ids(rows.pid.to_numpy())
    ranks = {pid: process.rank for pid, process in timeline.processes.items()}
    return {name: figures[name].to_numpy() for name in SCHEMA.names if name in figures} | {
        "host": timeline.host and _dictionary_array(np.zeros(len(rows), np.int32), [timeline.host]),
        "pid": _known(rows.pid.to_numpy()),
        "rank": pa.array([ranks.get(pid) for pid in rows.pid.iloc[first].tolist()], pa.int32()).take(which),
        "full_name": _text(rows.name),
        "path": _dictionary_array(rows.path.to_numpy(), paths),
        "start_ns": rows.start_ns.to_numpy(),
        "end_ns": rows.end_ns.to_numpy(),
    }


def _work(timeline: Timeline, rows: pd.DataFrame, figures: pd.DataFrame) -> dict[str, Any]:
    launch, tids = rows.launch.to_numpy(), timeline.calls.tid.to_numpy()
    return {
        "tid": pa.array(take(tids, launch), pa.int64(), mask=launch == NONE) if len(tids) else None,
        "device": _dictionary_array(rows.device.to_numpy(), [device.label for device in timeline.devices]),
        "stream": rows.stream.to_numpy(),
        "kind": _text(rows.kind),
        "name": _text(rows.short_name),
        "operator": _text(rows.label),
        "time_s": (rows.end_ns.to_numpy() - rows.start_ns.to_numpy()) / 1e9,
    }


def _ranges(timeline: Timeline, rows: pd.DataFrame, figures: pd.DataFrame) -> dict[str, Any]:
    # Labels and the like are charged nothing, which is not the same as taking no time.
    charged = rows.role.isin(["region", "kernel"]).to_numpy()
    return {
        "tid": rows.tid.to_numpy(),
        "kind": _dictionary_array(
            codes_of(rows.role), [_RANGE_KINDS.get(role, role) for role in rows.role.cat.categories]
        ),
        "name": _text(rows.folded),
        "time_s": np.where(charged, figures.time_s.to_numpy(), np.nan),
    }


def _known(ids: Ints) -> pa.Array:
    return pa.array(ids, mask=ids == NONE if ids.min(initial=0) < 0 else None)


def _text(column: pd.Series) -> pa.Array:
    return _dictionary_array(codes_of(column), column.cat.categories)


def _dictionary_array(codes: Ints, names: Any) -> pa.Array:
    """Keep only the names in use: each row group stores its dictionary, and ranges may have millions of names."""
    used = codes_in_use(codes, len(names))
    renumbered = np.zeros(len(names), np.int32)
    renumbered[used] = np.arange(len(used))
    kept = names.take(used) if hasattr(names, "take") else [names[code] for code in used]
    return pa.DictionaryArray.from_arrays(_known(take(renumbered, codes)), _array(kept, pa.string(), len(used)))


def _array(values: Any, kind: pa.DataType, rows: int) -> pa.Array:
    if values is None:
        return pa.nulls(rows, kind)
    array = values if isinstance(values, pa.Array) else pa.array(values, from_pandas=True)
    return (array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array).cast(kind)
