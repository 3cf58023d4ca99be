import os
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

import tracemerge
from tests.support import codes, row
from tests.support.files import EPOCH_NS, PID, Nsys, ns, uuid
from tests.support.folders import executable
from tests.support.reading import read, read_paths, rows
from tracemerge.model.errors import TracemergeError
from tracemerge.readers import nsys_report

REPORT = b"NVIDIA Tegra Profiler Report 36398880.\n\x0bLocal"  # how nsys 2025.3 begins one
DEVICE = "start, end, deviceId, streamId, correlationId, globalPid"


def added(trace, table, columns, *values):
    trace.db.execute(f"create table {table} ({columns})")
    for value in values:
        trace.insert(table, *value)
    return trace


def variables(trace, **values):
    settings = [("PROCESS_0:ENVIRONMENT_VARIABLE", f'{key}="{value}"') for key, value in values.items()]
    return added(trace, "META_DATA_CAPTURE", "name, value", *settings)


def ran_on(capture):
    return [capture.devices[number].uuid for number in capture.work.device]


def test_kernels_copies_memsets_and_graphs():
    trace, where = Nsys(9).kernel("_Z4fillPjm", 1, 2, launch=0.5), (0, 7, None, Nsys.thread(tid=0))
    added(trace, "CUPTI_ACTIVITY_KIND_MEMCPY", f"{DEVICE}, bytes, copyKind", (ns(2), ns(3), *where, 64, 2))
    added(trace, "CUPTI_ACTIVITY_KIND_MEMSET", f"{DEVICE}, bytes", (ns(3), ns(4), *where, 64))
    added(trace, "CUPTI_ACTIVITY_KIND_GRAPH_TRACE", f"{DEVICE}, graphId", (ns(4), ns(5), *where, 12))
    capture = read(trace.write())
    assert rows(capture.work, "start_ns", "name", "kind", "pid", since=EPOCH_NS) == [
        (ns(1), "fill(unsigned int*, unsigned long)", "kernel", PID),
        (ns(2), "memcpy DtoH", "copy", PID),
        (ns(3), "memset", "memset", PID),
        (ns(4), "graph 12", "graph", PID),
    ]
    assert rows(capture.calls, "name", "start_ns", "correlation", since=EPOCH_NS) == [("cudaLaunchKernel", ns(0.5), 1)]
    assert (capture.host, capture.window) == ("node0", (EPOCH_NS, EPOCH_NS + ns(9)))


def test_ranges_domains_and_thread_names():
    trace = Nsys(9).range("pushed", 1, 2).range("started", 2, 3, kind=60).range("a mark", 1, None, kind=34)
    trace.range("worker", 0, None, kind=39).range(b"bad\xff", 3, 4).range("open", 8, None)
    # A domain's id is its process's own.
    trace.range("NCCL", 0, None, domain=1, kind=75).range("allreduce", 4, 5, domain=1)
    trace.range("mine", 0, None, pid=7, domain=1, kind=75).range("solve", 4, 5, pid=7, domain=1)
    trace.insert("NVTX_EVENTS", ns(6), ns(7), 59, None, trace.string("registered"), trace.thread(), 0)
    capture = read(trace.write())
    assert rows(capture.ranges, "name", "role", "domain", "end_ns", since=EPOCH_NS) == [
        ("allreduce", "label", "NCCL", ns(5)),
        ("bad\ufffd", "region", "", ns(4)),
        ("open", "region", "", ns(9)),
        ("pushed", "region", "", ns(2)),
        ("registered", "region", "", ns(7)),
        ("solve", "region", "mine", ns(5)),
        ("started", "region", "", ns(3)),
    ]
    assert codes(capture) == ["unclosed_ranges"]
    assert capture.threads == {(PID, PID): "worker"}


def test_ranks_that_repeat_correlation_ids_and_names_stay_apart():
    trace = Nsys(9, gpus=(0, 1)).range("step", 0, 4, pid=1).range("step", 0, 4, pid=2).range("only", 0.5, 3, pid=2)
    trace.kernel("a", 1, 2, pid=1).kernel("b", 1, 4, pid=2, device=1)
    path = trace.write()
    assert ran_on(read(path)) == [uuid(0), uuid(1)]
    assert rows(read(path).ranges, "name", "pid") == [("only", 2), ("step", 1), ("step", 2)]
    regions = tracemerge.merge(path).regions
    assert (row(regions, "only")["time_s"], row(regions, "step")["time_s"]) == (3, 4)


def test_mpi_calls_label_work_and_give_ranks():
    trace = Nsys(9).kernel("k", 1, 2, pid=1).kernel("k", 1, 2, pid=2)
    wait = (ns(3), ns(4), trace.thread(1), trace.string("MPI_Waitall"))
    added(trace, "MPI_START_WAIT_EVENTS", "start, end, globalTid, textId, request", (*wait, 1), (*wait, 2))
    reduce = (ns(5), ns(6), trace.thread(2), trace.string("MPI_Allreduce"))
    added(trace, "MPI_COLLECTIVES_EVENTS", "start, end, globalTid, textId", reduce)
    capture = read(added(trace, "MPI_RANKS", "globalTid, rank", (trace.thread(1), 6), (trace.thread(2), 0)).write())
    assert rows(capture.ranges, "name", "role", "pid") == [("MPI_Allreduce", "label", 2), ("MPI_Waitall", "label", 1)]
    assert {pid: process.rank for pid, process in capture.processes.items()} == {1: 6, 2: 0}


def test_of_the_environment_only_the_rank_and_the_mask_are_kept():
    trace = Nsys(9).kernel("k", 1, 2)
    trace.string("TOKEN=hunter2")
    capture = read(variables(trace, OMPI_COMM_WORLD_RANK=3, TOKEN="hunter2").write())
    assert capture.processes[PID].rank == 3
    assert "hunter2" not in f"{capture} {list(capture.work.name.cat.categories)}"


@pytest.mark.parametrize(("mask", "expected"), [(None, 0), ("2", 2), ("1,0", 1), (uuid(2), 2), ("MIG-1234", None)])
def test_a_device_id_is_an_ordinal_under_the_mask(mask, expected):
    trace = Nsys(9, gpus=(0, 1, 2)).kernel("k", 1, 2)
    trace.db.execute("update TARGET_INFO_GPU set id = 2 - id")
    capture = read((variables(trace, CUDA_VISIBLE_DEVICES=mask) if mask else trace).write())
    assert ran_on(capture) == [None if expected is None else uuid(expected)]
    assert all(device.index is None for device in capture.devices)


def test_the_stated_device_of_each_process_outranks_the_mask():
    trace = variables(Nsys(9, gpus=(0, 1)).kernel("k", 1, 2, pid=1).kernel("k", 1, 2, pid=2), CUDA_VISIBLE_DEVICES="0")
    added(trace, "TARGET_INFO_CUDA_DEVICE", "gpuId, cudaId, pid", (1, 0, 1), (0, 0, 2))
    assert ran_on(read(trace.write())) == [uuid(1), uuid(0)]


@pytest.mark.parametrize("stated_in", ["META_DATA_EXPORT", "EXPORT_META_DATA", None])
def test_normalised_times_are_not_shifted_twice(stated_in):
    trace = Nsys(9).kernel("k", 1, 2)
    for table in ("KERNEL", "RUNTIME"):
        trace.db.execute(f"update CUPTI_ACTIVITY_KIND_{table} set start = start + {EPOCH_NS}, end = end + {EPOCH_NS}")
    if stated_in:
        added(trace, stated_in, "name, value", ("EXPORT_CONFIG_TIME_SHIFT", str(EPOCH_NS)))
    assert rows(read(trace.write()).work, "start_ns") == [(EPOCH_NS + ns(1),)]


def test_an_export_with_only_the_oldest_tables_and_columns():
    trace = Nsys(9).kernel("k", 1, 2).range("r", 0.5, 3)
    for table in ("TARGET_INFO_SYSTEM_ENV", "TARGET_INFO_SESSION_START_TIME", "TARGET_INFO_GPU", "ThreadNames"):
        trace.db.execute(f"drop table {table}")
    trace.db.executescript("alter table NVTX_EVENTS drop textId; alter table NVTX_EVENTS drop domainId")
    capture = read(trace.write())
    assert (capture.host, capture.clock.kind, ran_on(capture)) == (None, "zero", [None])
    assert rows(capture.ranges, "name", "start_ns") == [("r", ns(0.5))]


def with_plugin(trace, *watts):
    fields = [
        (gpu, n, trace.string(name)) for gpu in range(len(watts)) for n, name in enumerate(("Power", "Temperature"))
    ]
    added(trace, "GENERIC_EVENT_TYPE_FIELDS", "typeId, fieldIdx, fieldNameId", *fields)
    added(trace, "GENERIC_EVENTS", "genericEventId, timestamp, typeId")
    added(trace, "GENERIC_EVENT_DATA", "genericEventId, fieldIdx, intVal, uintVal, floatVal, doubleVal")
    for gpu, value in enumerate(watts):
        for step in (1, 2):
            trace.insert("GENERIC_EVENTS", gpu * 10 + step, ns(step), gpu)
            for field, stored in enumerate((value, 40)):
                trace.insert("GENERIC_EVENT_DATA", gpu * 10 + step, field, None, stored, None, None)
    return trace.write()


def test_the_plugins_power_belongs_to_the_only_gpu():
    capture = read(with_plugin(Nsys(9).kernel("k", 1, 2), 250))
    assert [(sensor.id, sensor.devices) for sensor in capture.sensors] == [(uuid(0), (0,))]
    assert rows(capture.readings, "signal", "time_ns", "value", since=EPOCH_NS) == [
        ("power_instant", ns(1), 250),
        ("power_instant", ns(2), 250),
        ("temperature", ns(1), 40),
        ("temperature", ns(2), 40),
    ]


def test_the_plugins_power_of_several_gpus_is_not_tied_to_them_by_position():
    capture = read(with_plugin(Nsys(9, gpus=(0, 1)).kernel("k", 1, 2), 250, 90))
    covered = [capture.devices[number] for sensor in capture.sensors for number in sensor.devices]
    assert [(device.index, device.uuid) for device in covered] == [(0, None), (1, None)]
    assert set(rows(capture.readings.query("signal == 'power_instant'"), "sensor", "value")) == {
        ("GPU 0", 250),
        ("GPU 1", 90),
    }


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ("alter table CUPTI_ACTIVITY_KIND_KERNEL drop streamId", "no such column: streamId"),
        ("update CUPTI_ACTIVITY_KIND_KERNEL set start = null", "a row has no start"),
        ("update CUPTI_ACTIVITY_KIND_KERNEL set end = 'soon'", "damaged"),
        ("update TARGET_INFO_SESSION_START_TIME set utcEpochNs = 'noon'", "damaged"),
        ("delete from CUPTI_ACTIVITY_KIND_KERNEL; delete from CUPTI_ACTIVITY_KIND_RUNTIME", "-t cuda,nvtx"),
    ],
)
def test_damage_is_named(damage, message):
    trace = Nsys(9).kernel("k", 1, 2)
    trace.db.executescript(damage)
    with pytest.raises(TracemergeError, match=rf"run\.sqlite.*{message}"):
        read(trace.write())


@pytest.mark.parametrize("share", [0.01, 0.5, 0.99])
def test_a_cut_database_is_refused(share):
    path = Nsys(9).kernel("k", 1, 2).write()
    os.truncate(path, int(path.stat().st_size * share))
    with pytest.raises(TracemergeError, match=r"damaged or incomplete database \([\w ]+\)\. Export"):
        read(path)


def test_rows_still_in_a_write_ahead_log_are_not_missed():
    path = Nsys(9).kernel("k", 1, 2).write()
    with closing(sqlite3.connect(path, isolation_level=None)) as writer:
        writer.executescript("pragma journal_mode = wal; update CUPTI_ACTIVITY_KIND_KERNEL set start = 5")
        with pytest.raises(TracemergeError, match="wal_checkpoint"):
            read(path)


def test_an_odd_path_is_read_and_left_alone():
    Path("é 100%?#").mkdir()
    path = Nsys(9).kernel("k", 1, 2).write().rename("é 100%?#/a b.sqlite")
    before = path.read_bytes()
    path.chmod(0o444)
    assert len(read(path).work) == 1
    assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], before)


@pytest.fixture
def nsys(tmp_path, monkeypatch):
    """Writes a stand-in for nsys, the only program on the PATH."""
    Path("run 1.nsys-rep").write_bytes(REPORT)
    Path("bin").mkdir()
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "bin"))

    def write(script):
        executable("bin/nsys", f"#!/bin/sh\n{script}\n")

    return write


def test_a_report_is_exported_out_of_sight(nsys):
    exported = Nsys(9).kernel("k", 1, 2).write("bin/exported").resolve()
    nsys(f'[ "$1 $2 $3 $4" = "export --type sqlite --output" ] && [ -s "$6" ] && /bin/cp "{exported}" "$5"')
    capture = read("run 1.nsys-rep")
    assert (capture.source, len(capture.work)) == ("run 1.nsys-rep", 1)
    assert sorted(path.name for path in Path().iterdir()) == ["bin", "run 1.nsys-rep"]


def exporting(nsys, kernel):
    """Have the stand-in export a trace of this one kernel. The stand-in itself is written only once."""
    exported = Nsys(9).kernel(kernel, 1, 2).write(f"bin/{kernel}").replace("bin/next").resolve()
    script = f'/bin/cp "{exported}" "$5"'
    if not Path("bin/nsys").exists() or script not in Path("bin/nsys").read_text():
        nsys(script)


def kernel_read():
    return read("run 1.nsys-rep").work.name[0]


def test_a_report_is_exported_again_only_if_its_content_changed(nsys):
    exporting(nsys, "first")
    assert kernel_read() == "first"
    exporting(nsys, "second")
    assert kernel_read() == "first"
    before = Path("run 1.nsys-rep").stat()
    Path("run 1.nsys-rep").write_bytes(REPORT[:-1] + b"!")
    os.utime("run 1.nsys-rep", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert kernel_read() == "second"


def test_a_kept_export_is_replaced_if_it_is_damaged_or_nsys_changed(nsys):
    exporting(nsys, "first")
    kernel_read()
    os.truncate(next(Path("bin").glob("tracemerge-exports-*/*")), 5000)
    exporting(nsys, "second")
    assert kernel_read() == "second"
    exporting(nsys, "third")
    os.utime("bin/nsys", (0, 0))
    assert kernel_read() == "third"


def test_a_report_that_is_newer_than_its_export_is_read_in_its_place(nsys):
    os.utime(Nsys(9).kernel("old", 1, 2).write("run 1.sqlite"), (0, 0))
    with pytest.raises(TracemergeError, match="may be of an earlier run"):
        read_paths("run 1.nsys-rep", "run 1.sqlite")
    exporting(nsys, "new")
    (capture,), warnings = read_paths("run 1.nsys-rep", "run 1.sqlite")
    assert (list(capture.work.name), codes(warnings)) == (["new"], ["stale_export"])


def test_an_export_that_cannot_be_read_is_not_kept(nsys):
    nsys('echo "SQLite format 3" > "$5"')
    with pytest.raises(TracemergeError):
        kernel_read()
    exporting(nsys, "sound")
    assert kernel_read() == "sound"


def test_exports_that_others_can_replace_are_not_used(nsys):
    exporting(nsys, "first")
    kernel_read()
    next(Path("bin").glob("tracemerge-exports-*")).chmod(0o777)
    exporting(nsys, "second")
    assert kernel_read() == "second"


def test_old_exports_and_those_past_the_size_limit_are_removed(nsys, monkeypatch):
    def kept_after(number):
        Path("run 1.nsys-rep").write_bytes(REPORT + bytes(number))
        kernel_read()
        return set(Path("bin").glob("tracemerge-exports-*/*"))

    exporting(nsys, "k")
    (old,) = kept_after(1)
    os.utime(old, (0, 0))
    (second,) = kept_after(2)
    assert second != old and len(kept_after(3)) == 2
    monkeypatch.setattr(nsys_report, "_MOST_BYTES", second.stat().st_size)
    assert kept_after(2) == {second}


def test_without_nsys_the_command_is_printed(nsys):
    with pytest.raises(TracemergeError, match=r"nsys export --type sqlite --output 'run 1\.sqlite' 'run 1\.nsys-rep'"):
        read("run 1.nsys-rep")


def test_a_failed_export_passes_on_what_nsys_said(nsys):
    nsys("echo 'Report is too new' >&2; exit 1")
    with pytest.raises(TracemergeError, match="Report is too new"):
        read("run 1.nsys-rep")


@pytest.mark.parametrize("many, kept", [(3, 3), (2, 2)])
def test_only_a_large_export_loses_the_runtimes_look_ups(monkeypatch, many, kept):
    monkeypatch.setattr("tracemerge.readers.nsys._MANY_CALLS", many)
    trace = Nsys(9).kernel("fill", 1, 2)
    for name in ("cudaDeviceSynchronize_v3020", "cuKernelGetName"):
        trace.insert("CUPTI_ACTIVITY_KIND_RUNTIME", ns(3), ns(4), Nsys.thread(), 9, trace.string(name))
    capture = read(trace.write())
    assert list(capture.calls.name) == ["cudaLaunchKernel", "cudaDeviceSynchronize", "cuKernelGetName"][:kept]
