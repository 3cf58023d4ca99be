"""Nsight Systems SQLite exports, 2021 to 2026. Tables and columns vary by version, so each is probed."""

from tracemerge.model.capture import Capture, Clock
from tracemerge.model.columns.tables import concat, distinct
from tracemerge.model.errors import TracemergeError
from tracemerge.model.options import ReadOptions
from tracemerge.readers.database import MAGIC, database
from tracemerge.readers.nsys import diagnostics, events, power, target
from tracemerge.readers.source import Source

NAME = "Nsight Systems export (SQLite)"
_OWN_TABLES = ("CUPTI_ACTIVITY_KIND_", "NVTX_EVENTS", "TARGET_INFO_", "StringIds")


def recognises(source: Source) -> bool:
    if not source.head.startswith(MAGIC):
        return False
    with database(source) as db:
        return any(name.startswith(_OWN_TABLES) for name in db.tables)


def read(source: Source, options: ReadOptions) -> list[Capture]:
    with database(source) as db:
        session = target.session(db)
        strings = dict(db.select("StringIds", "id", "value"))
        work, shapes = events.work(db, strings, session.shift_ns)
        calls = events.calls(db, strings, session.shift_ns)
        ranges, unclosed = events.ranges(db, session, source.name)
        ranges = concat([ranges, events.mpi_calls(db, strings, session.shift_ns)])
        devices, work = target.devices(db, work)
        metrics = power.gpu_metrics(db, session.shift_ns)
        devices, sensors, readings = power.readings(db, devices, session.shift_ns)
        if not (len(work) or len(ranges) or len(calls) or len(readings)):
            raise TracemergeError(
                f"{source.name} holds no GPU work and no NVTX ranges. Profile with `nsys profile -t cuda,nvtx`, "
                "and check that the program ran and used the GPU."
            )
        pids = {pid for rows in (work, ranges, calls) for pid in distinct(rows.pid)}
        capture = Capture(
            source.name,
            "nsys",
            host=target.host(db),
            clock=Clock("zero") if session.epoch_ns is None else Clock(anchor_ns=session.epoch_ns),
            window=session.window,
            devices=devices,
            sensors=sensors,
            processes=target.processes(db, pids),
            threads=target.threads(db, pids),
            work=work,
            launch_shapes=shapes,
            gpu_metrics=metrics,
            ranges=ranges,
            calls=calls,
            readings=readings,
            warnings=(*unclosed, *diagnostics.lost_events(db, distinct(work.pid), source.name)),
        )
    return [capture]
