"""With whom the calls to MPI and NCCL in an Nsight Systems export communicate."""

import struct

import numpy as np
import pandas as pd

from tracemerge.model.columns.tables import NONE, named, with_columns
from tracemerge.model.exchange import exchange_column
from tracemerge.readers.database import Database

ID_BITS, ID_MASK = 24, 0xFFFFFF  # a global id packs the pid above the tid
_THREAD = f"coalesce(globalTid, 0) >> {ID_BITS} & {ID_MASK} pid, coalesce(globalTid, 0) & {ID_MASK} tid"
_CALL = ["pid", "tid", "start_ns"]  # these tell one range from the others
_MPI_COLUMNS = {"comm": "commHandle", "request": "requestHandle", "peer": "remoteRank", "bytes": "size"}
_NCCL_FIELDS = {"NCCL communicator ID": "group", "Message size [bytes]": "bytes"}  # both have 64 bits
_BLOB_HEADER = struct.Struct("<4Q")  # the number of payloads, and the first one's schema, size and offset


def with_exchanges(db: Database, ranges: pd.DataFrame, shift_ns: int) -> pd.DataFrame:
    """Fill the ranges' column `exchange`, as far as the export has the calls' arguments."""
    library = np.flatnonzero(ranges.role == "label")
    if not len(library):
        return ranges
    calls = ranges.iloc[library][[*_CALL, "name"]].astype({"pid": "int64", "tid": "int64"}).assign(event=library)
    calls["start_ns"] -= shift_ns
    parts = [part for part in (_mpi_parts(db, calls), _nccl_parts(db, calls)) if len(part)]
    if not parts:
        return ranges
    joined = pd.concat(parts, ignore_index=True)
    return with_columns(ranges, exchange=exchange_column(len(ranges), joined.event.to_numpy(), joined))


def world_size(db: Database) -> int:
    """Return the size of MPI_COMM_WORLD, or 0."""
    return max((int(size or 0) for (size,) in db.select("MPI_COMMUNICATORS", "size")), default=0)


def _mpi_rows(db: Database, *tables: str) -> pd.DataFrame:
    """Read the calls of those tables that are there, in order of time. What a version lacks is NONE."""
    queries = []
    for table in tables:
        if present := db.columns(table):
            wanted = (
                f"coalesce({sql if sql in present else 'null'}, {NONE}) {name}" for name, sql in _MPI_COLUMNS.items()
            )
            queries.append(f"select start start_ns, {_THREAD}, {', '.join(wanted)} from {table}")
    rows = pd.DataFrame(db.arrays(" union all ".join(queries)) if queries else {}, columns=[*_CALL, *_MPI_COLUMNS])
    return rows.astype("int64").sort_values("start_ns", kind="stable")


def _mpi_parts(db: Database, calls: pd.DataFrame) -> pd.DataFrame:
    """Describe each collective and message, and each start of or wait for one, which names only its request."""
    own = _mpi_rows(db, "MPI_COLLECTIVES_EVENTS", "MPI_P2P_EVENTS")
    if not len(own):
        return own
    own = own.merge(calls.rename(columns={"name": "operation"}), on=_CALL).astype({"operation": str})
    # Handles are used again once they are freed, so each means the last thing that it was given to.
    own = pd.merge_asof(own, _communicators(db), on="start_ns", by=["pid", "comm"])
    later = _mpi_rows(db, "MPI_START_WAIT_EVENTS")[[*_CALL, "request"]].merge(calls[[*_CALL, "event"]], on=_CALL)
    requested = own[own.request != NONE].drop(columns=["tid", "event"])
    later = pd.merge_asof(later, requested, on="start_ns", by=["pid", "request"]).dropna(subset="operation")
    return pd.concat([own, later])


def _communicators(db: Database) -> pd.DataFrame:
    """List each process's communicators in order of creation. A duplicate counts as its original."""
    pids = {rank: packed >> ID_BITS & ID_MASK for packed, rank in db.select("MPI_RANKS", "globalTid", "rank")}
    columns = ("timestamp", "rank", "commHandle", "parentHandle", "localRank", "size", "groupRoot", "groupRootUid")
    known: dict[tuple[int, int], tuple[str, int, int]] = {}
    rows = []
    for time_ns, rank, handle, parent, local, size, root, number in sorted(
        db.select("MPI_COMMUNICATORS", *columns), key=lambda row: row[0] or 0
    ):
        pid = pids.get(rank, NONE)
        if size is None or local is None:
            known[pid, handle] = known.get((pid, parent), ("", 0, NONE))
        elif root is not None:
            known[pid, handle] = f"{root}.{number}", size, local
        else:
            known[pid, handle] = "" if parent else "world", size, local
        rows.append((time_ns or 0, pid, handle or 0, *known[pid, handle]))
    found = pd.DataFrame(rows, columns=["start_ns", "pid", "comm", "group", "size", "rank"])
    return found.astype(dict.fromkeys(["start_ns", "pid", "comm", "size", "rank"], "int64"))


def _nccl_parts(db: Database, calls: pd.DataFrame) -> pd.DataFrame:
    """Describe NCCL's calls from their NVTX payloads, which an export has with `--include-blobs true`."""
    offsets: dict[int, dict[str, int]] = {}
    for schema, name, offset in db.select("NVTX_PAYLOAD_SCHEMA_ENTRIES", "schemaId", "name", "offset"):
        if name in _NCCL_FIELDS:
            offsets.setdefault(schema, {})[_NCCL_FIELDS[name]] = offset or 0
    if not offsets or "binaryData" not in db.columns("NVTX_EVENTS"):
        return pd.DataFrame()
    rows = db.arrow(
        f"select start start_ns, {_THREAD}, binaryData from NVTX_EVENTS where typeof(binaryData) = 'blob'"
    ).to_pandas()
    if not len(rows):
        return pd.DataFrame()
    code, blobs = pd.factorize(rows.pop("binaryData"))
    fields = pd.DataFrame([_payload(blob, offsets) for blob in blobs], columns=["group", "bytes"])
    rows = rows.join(fields.take(code).reset_index(drop=True)).dropna(subset="bytes")
    calls = calls[named(calls.name, "nccl")]
    own = rows.merge(calls.rename(columns={"name": "operation"}), on=_CALL).astype({"operation": str})
    # Within a group of calls, the kernel is launched by the group's end.
    ends = calls[calls.name == "ncclGroupEnd"].sort_values("start_ns")
    last = own.drop(columns="event").sort_values("start_ns")
    return pd.concat([own, pd.merge_asof(ends, last, on="start_ns", by=["pid", "tid"]).dropna(subset="operation")])


def _payload(blob: bytes, offsets: dict[int, dict[str, int]]) -> dict[str, str | int]:
    """Read the communicator and the size from one call's payload. Another library's payload gives nothing."""
    if len(blob) < _BLOB_HEADER.size:
        return {}
    _, schema, _, start = _BLOB_HEADER.unpack_from(blob)
    values = {
        name: int.from_bytes(blob[start + offset :][:8], "little") for name, offset in offsets.get(schema, {}).items()
    }
    return {name: f"{value:x}" if name == "group" else value for name, value in values.items()}
