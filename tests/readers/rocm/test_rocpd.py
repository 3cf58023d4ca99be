import sqlite3
from contextlib import closing

import pytest

from tests.support import codes
from tests.support.files import PID
from tests.support.profilers import BOOT_NS, Rocpd
from tests.support.reading import read, read_paths, rows
from tracemerge.model.errors import TracemergeError
from tracemerge.readers.rocm import call_of


@pytest.mark.parametrize("version", [3, 4])
def test_both_schemas_give_the_same_capture(version):
    db = Rocpd(version, environment={"SLURM_PROCID": "2", "TOKEN": "hunter2"}).roctx("solve", 1, 50)
    db.kernel("gemm", 10, 20, launch=2, gpu=1).kernel(None, 21, 22, launch=4).region("RCCL_API", "ncclSend", 5, 6)
    db.copy("MEMORY_COPY_DEVICE_TO_HOST", 3, 1, 30, 40).copy("MEMORY_COPY_HOST_TO_HOST", 1, 1, 30, 40)
    capture = read(db.power(0, [(1, 90), (9, 300)]).power(1, [(1, 0), (9, 0)]).write())
    assert rows(capture.work, "name", "start_ns", "end_ns", "pid", since=BOOT_NS) == [
        ("f()", 21, 22, PID),
        ("gemm", 10, 20, PID),
        ("memcpy DtoH", 30, 40, PID),
    ]
    buses = [capture.devices[number].pci_bus_id for number in capture.work.device]
    assert buses == ["0000:c2:00.0", "0000:c1:00.0", "0000:c2:00.0"]
    assert list(capture.calls.start_ns.iloc[call_of(capture.work, capture.calls)[:2]] - BOOT_NS) == [2, 4]
    assert rows(capture.ranges, "name", "role", "tid") == [("ncclSend", "label", PID), ("solve", "region", PID)]
    assert rows(capture.readings.query("signal == 'power'"), "time_ns", "value", since=BOOT_NS) == [(1, 90), (9, 300)]
    assert [[capture.devices[number].index for number in sensor.devices] for sensor in capture.sensors] == [[0, 1]]
    assert (capture.host, capture.clock.kind, capture.threads) == ("node0", "boottime", {(PID, PID): "main"})
    assert (capture.processes[PID].name, capture.processes[PID].rank, codes(capture)) == ("app", 2, [])
    assert "hunter2" not in str(capture)


def test_a_merged_database_gives_each_process_once():
    Rocpd(3, "_aa", "node0").kernel("a", 1, 2, 1).write()
    captures, _ = read_paths(Rocpd(3, "_bb", "node1").kernel("b", 1, 2, 1).write())
    assert [(capture.host, list(capture.work.name)) for capture in captures] == [("node0", ["a"]), ("node1", ["b"])]


def test_a_kernel_that_never_got_its_start_is_dropped():
    capture = read(Rocpd(3).kernel("a", 1, 2, 1).kernel("b", -BOOT_NS, 5, 3).write())
    assert (list(capture.work.name), codes(capture)) == (["a"], ["absurd_times"])


@pytest.mark.parametrize(
    ("version", "change", "message"),
    [
        (5, "", "Upgrade tracemerge"),
        (3, "create table rocpd_op (id)", r"older \.rpd"),
        (4, "drop table rocpd_track_0a1b", "no such table"),
        (3, "delete from rocpd_kernel_dispatch_0a1b; delete from rocpd_region_0a1b", "holds no kernels"),
    ],
)
def test_refusals(version, change, message):
    path = Rocpd(version).kernel("k", 1, 2, 1).write()
    with closing(sqlite3.connect(path)) as db:
        db.executescript(change)
    with pytest.raises(TracemergeError, match=message):
        read(path)
