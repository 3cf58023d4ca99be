"""rocpd databases, schemas 3 and 4, as rocprofv3 and rocprofiler-systems write them.

The tables are read, and not the views: those differ by version, and leave out rows and the power.
"""

import json
import re
from contextlib import suppress
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import pandas as pd

from tracemerge.formats.launcher import rank
from tracemerge.model.capture import Capture, Clock, Process
from tracemerge.model.columns.tables import NONE, Floats, Ints, coded, table
from tracemerge.model.errors import TracemergeError
from tracemerge.model.hardware import Device
from tracemerge.model.options import ReadOptions
from tracemerge.readers import columns, rocm
from tracemerge.readers.database import Database, numbers, open_database
from tracemerge.readers.source import Source

_NEWEST = 4
_SIGNALS = {"device_power": ("power", 1), "device_temp": ("temperature", 1), "device_busy_gfx": ("utilization", 0.01)}


class TableSet:
    """One set of tables, named `rocpd_<name><suffix>`, with queries that hide how the schemas differ.

    Version 4 moved times to a table of their own, and an event's process, thread, agent and stream to its track.
    """

    def __init__(self, db: Database, suffix: str) -> None:
        self._db, self._suffix = db, suffix
        self._by_track = self.has("timestamp")

    def _table(self, name: str) -> str:
        return f"rocpd_{name}{self._suffix}"

    def has(self, name: str) -> bool:
        """Say whether the set has a table."""
        return self._table(name) in self._db.tables

    def select(self, name: str, *columns: str) -> list[Any]:
        """Return every row of a small table, with None for a column that is not there."""
        return self._db.select(self._table(name), *columns)

    @cached_property
    def strings(self) -> dict[int, str]:
        """The table of strings, by id."""
        return dict(self.select("string", "id", "string"))

    def owner_column(self, column: str) -> str:
        """Name the column that holds an event's process, thread, agent or stream."""
        return f"{'K' if self._by_track else 'X'}.{column}"

    def _time(self, row: str, column: str) -> str:
        if self._by_track:
            return f"(select value from {self._table('timestamp')} where id = {row}.{column}_id)"
        return f'{row}."{column}"'

    def intervals_query(self, name: str, text: str | None = None, /, **integers: str) -> str:
        """Write the query for a table's times, ids and launch links. More columns may use the row X and its event E."""
        pid, tid = self.owner_column("pid"), self.owner_column("tid")
        integers |= {
            "start_ns": self._time("X", "start"),
            "end_ns": self._time("X", "end"),
            "pid": f"coalesce(P.pid, {pid})",
            "tid": f"coalesce(T.tid, {tid})",
            # rocprofv3 links by the stack id. rocprofiler-systems may leave that 0 and use the correlation id.
            "correlation": f"coalesce(nullif(E.stack_id, 0), nullif(E.correlation_id, 0), {NONE})",
        }
        wanted = [f'coalesce({value}, 0) "{key}"' for key, value in integers.items()]
        if text:
            wanted.append(f"{text} text")
        track = f"left join {self._table('track')} K on K.id = X.track_id" if self._by_track else ""
        return f"""select {", ".join(wanted)} from {self._table(name)} X {track}
            left join {self._table("event")} E on E.id = X.event_id
            left join {self._table("info_process")} P on P.id = {pid}
            left join {self._table("info_thread")} T on T.id = {tid}"""

    def samples_query(self, counter: int) -> str:
        """Write the query for one counter's samples. Counters share an event, which then has a sample for each."""
        return f"""select distinct coalesce({self._time("S", "timestamp")}, 0) time_ns, cast(V.value as real) value
            from {self._table("sample")} S join {self._table("pmc_event")} V on V.event_id = S.event_id
            where V.pmc_id = {counter} and V.value is not null order by 1"""


def _table_sets(db: Database) -> list[TableSet]:
    """Find the sets of tables, but not the views that repeat them. Suffixes go into SQL, so only words are taken."""
    names = (re.fullmatch(r"rocpd_string(\w*)", name, re.ASCII) for name in db.tables)
    suffixes = sorted(found[1] for found in names if found)
    return [TableSet(db, suffix) for suffix in [suffix for suffix in suffixes if suffix] or suffixes]


def read(source: Source, options: ReadOptions) -> list[Capture]:
    """Return one capture for each set of tables: merged databases hold one for each process."""
    with open_database(source) as db:
        if "rocpd_op" in db.tables:
            raise TracemergeError(
                f"{source.name} is in rocmProfileData's older .rpd format, which tracemerge does not read. "
                "Profile with `rocprofv3 --runtime-trace`."
            )
        captures = [capture for tables in _table_sets(db) if (capture := _capture(source.name, db, tables))]
    if not captures:
        raise TracemergeError(
            f"{source.name} holds no kernels, ranges or power. Profile with `rocprofv3 --runtime-trace`, "
            "and let the program end normally."
        )
    return captures


def _capture(name: str, db: Database, tables: TableSet) -> Capture | None:
    version = re.match(r"\d+", str(dict(tables.select("metadata", "tag", "value")).get("schema_version")))
    if version and int(version[0]) > _NEWEST:
        raise TracemergeError(
            f"{name} has rocpd schema {version[0]}, and this version reads up to {_NEWEST}. Upgrade tracemerge, "
            "or convert it with `rocpd convert -f csv`."
        )
    processes = _processes(tables)
    programs = {process.name for process in processes.values() if process.name}
    pids = dict(tables.select("info_process", "id", "pid"))
    threads = tables.select("info_thread", "pid", "tid", "name")
    known = Capture(
        name,
        "rocpd",
        host=next((str(found) for (found,) in tables.select("info_node", "hostname") if found), None),
        clock=Clock("boottime"),
        processes=processes,
        threads={(pids.get(pid, pid), tid): str(thread) for pid, tid, thread in threads if thread},
        **rocm.ranges_and_calls(_regions(db, tables), programs),
    )
    agents = _agents(tables)
    work = [*_kernels(db, tables), *_copies(db, tables, list(agents))]
    capture = rocm.build_capture(known, work, agents, _series(db, tables, agents))
    return capture if capture.traced_span or capture.sensors else None


def _json_object(text: Any) -> dict[str, Any]:
    with suppress(ValueError, TypeError, RecursionError):
        if isinstance(value := json.loads(text), dict):
            return value
    return {}


def _processes(tables: TableSet) -> dict[int, Process]:
    """Read the processes. Of the environment, which can hold secrets, only the rank is kept."""
    found = {}
    for pid, command, environment in tables.select("info_process", "pid", "command", "environment"):
        variables = {key: str(value) for key, value in _json_object(environment).items()}
        program = PurePosixPath(str(command or "").partition(" ")[0]).name
        found[int(pid)] = Process(program or None, rank(variables.get))
    return found


def _agents(tables: TableSet) -> dict[int, Device]:
    """Read the GPUs by row id. The `uuid` column is a model's id, and names no device."""
    found = {}
    for row, kind, number, model, extra in tables.select(
        "info_agent", "id", "type", "type_index", "product_name", "extdata"
    ):
        if kind == "GPU":
            facts = _json_object(extra)
            bus = rocm.bus(int(facts.get("domain", 0)), int(facts.get("location_id", 0)))
            found[row] = Device(pci_bus_id=bus, ordinal=number, name=model or None)
    return found


def _common(rows: dict[str, Any]) -> dict[str, Any]:
    return {key: rows[key] for key in ("start_ns", "end_ns", "pid", "correlation")}


def _kernels(db: Database, tables: TableSet) -> list[pd.DataFrame]:
    if not tables.has("kernel_dispatch"):
        return []
    sizes = {f"{size}{axis}": f"X.{size}_size_{axis}" for size in ("grid", "workgroup") for axis in "xyz"}
    where = {"agent": tables.owner_column("agent_id"), "stream": tables.owner_column("stream_id")}
    rows = db.arrays(tables.intervals_query("kernel_dispatch", kernel="X.kernel_id", **where, **sizes))
    symbols = tables.select("info_kernel_symbol", "id", "display_name", "kernel_name", "arch_vgpr_count")
    work = table(
        rocm.AMD_WORK,
        **_common(rows),
        name=columns.names_by_id(rows["kernel"], {number: shown or mangled for number, shown, mangled, _ in symbols}),
        device=rows["agent"],
        stream=rows["stream"],
        **rocm.launch_columns(*([rows[size + axis] for axis in "xyz"] for size in ("grid", "workgroup"))),
        registers=pd.Series(rows["kernel"]).map({row[0]: row[3] for row in symbols}),
    )
    return [work]


def _copies(db: Database, tables: TableSet, agents: list[int]) -> list[pd.DataFrame]:
    if not tables.has("memory_copy"):
        return []
    own = {"name": "X.name_id", "source": "X.src_agent_id", "target": "X.dst_agent_id", "size": "X.size"}
    rows = db.arrays(tables.intervals_query("memory_copy", stream=tables.owner_column("stream_id"), **own))
    device = np.where(np.isin(rows["target"], agents), rows["target"], rows["source"])
    work = table(
        rocm.AMD_WORK,
        **_common(rows),
        **rocm.copy_columns(columns.names_by_id(rows["name"], tables.strings), rows["size"]),
        device=device,
        stream=rows["stream"],
    )
    return [work[np.isin(device, agents)]]


def _regions(db: Database, tables: TableSet) -> list[pd.DataFrame]:
    if not tables.has("region"):
        return []
    # The name of a roctx range is the function that opened it, and the label is kept apart.
    label = "case when json_valid(E.extdata) then json_extract(E.extdata, '$.message') end"
    text = f"cast(coalesce({label}, '') as text)"
    result = db.arrow(tables.intervals_query("region", text, name="X.name_id", category="E.category_id"))
    rows = {key: numbers(result, key) for key in result.column_names if key != "text"}
    names, labels = columns.names_by_id(rows["name"], tables.strings), columns.decode_names(result["text"])
    categories = dict(tables.select("info_category", "id", "name")) or tables.strings
    codes = np.where(labels == "", names.codes, labels.codes.astype(np.int64) + len(names.categories))
    name = coded(codes, [*names.categories, *labels.categories])
    return [pd.DataFrame(rows | {"name": name, "category": columns.names_by_id(rows["category"], categories)})]


def _series(db: Database, tables: TableSet, agents: dict[int, Device]) -> rocm.GpuSeries:
    """Read rocprofiler-systems' samples. It files each under the agent whose number is AMD SMI's."""
    if not (tables.has("pmc_event") and tables.has("sample")):
        return {}
    found: dict[tuple[int, str], tuple[Ints, Floats]] = {}
    for counter, name, agent in tables.select("info_pmc", "id", "name", "agent_id"):
        known = _SIGNALS.get(re.sub(r"\W*\[?\d+\]?$", "", str(name)).rstrip("_"))
        number = agents[agent].ordinal if agent in agents else None
        if known and number is not None:
            rows = db.arrays(tables.samples_query(int(counter)))
            if len(rows["value"]):
                found[number, known[0]] = rows["time_ns"], rows["value"] * known[1]
    return found
