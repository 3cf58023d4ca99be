import random
from contextlib import suppress
from pathlib import Path

import pytest
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace

from tests.support import codes
from tests.support.files import EPOCH_NS, PID
from tests.support.profilers import BOOT_NS, Proto
from tests.support.reading import read, read_paths, rows
from tracemerge.model.errors import TracemergeError
from tracemerge.readers.rocm import call_of, packets


def launched_by(capture):
    return list(capture.calls.name.iloc[call_of(capture.work, capture.calls)])


def ordinals(capture):
    return [capture.devices[number].ordinal for number in capture.work.device]


def test_slices_get_their_roles_and_counters_carry_over():
    trace = Proto().slice("host", "app", 1, 99).slice("rocm_marker_api", "solve", 2, 50).kernel("k", 20, 30, launch=5)
    trace.slice("mpi", "MPI_Send", 6, 7).slice("pthread", "pthread_create", 8, 9).slice("kokkos", "axpy [for]", 3, 4)
    trace.slice("timer_sampling", "sampled", 8, 9, "Thread 0 (S)").counter("CPU Frequency [3] (S)", [(4, 2400)], "MHz")
    capture = read(trace.write())
    assert rows(capture.ranges, "name", "role") == [
        ("MPI_Send", "label"),
        ("app", "other"),
        ("axpy [for]", "label"),
        ("pthread_create", "other"),
        ("sampled", "other"),
        ("solve", "region"),
    ]
    assert rows(capture.work, "name", "start_ns", "end_ns", "pid", since=BOOT_NS) == [("k", 20, 30, PID)]
    assert launched_by(capture) == ["hipLaunchKernel"]
    assert rows(capture.readings, "signal", "value") == [("CPU Frequency [3] (S) [MHz]", 2400)]
    assert sorted(capture.threads.values()) == ["Thread 0 (S)", "main"]
    assert (capture.clock.kind, capture.clock.pairs) == ("boottime", ({"boottime": BOOT_NS, "realtime": EPOCH_NS},))
    assert not capture.sensors


@pytest.mark.parametrize(
    ("track", "signal"),
    [
        ("GPU Power [2] (S)", "power"),
        ("GPU Current Power [2] (S)", "power"),
        ("GPU [2] Power (S)", "power"),
        ("GPU [2] Current Power (S)", "power"),
        ("GPU [2] Avg. Power (S)", "power_average"),
    ],
)
def test_every_spelling_of_the_power_track(track, signal):
    capture = read(Proto().counter(track, [(2, 91), (1, 90), (3, 65535)]).write())
    assert rows(capture.readings, "sensor", "signal", "value") == [("GPU 2", signal, 90), ("GPU 2", signal, 91)]
    assert [(device.index, device.vendor) for device in capture.devices] == [(2, "amd")]


def test_an_mi250s_first_die_measures_both_and_a_lone_second_die_nothing():
    trace = Proto()
    for gpu, watts in {0: 89, 1: 0, 3: 0, 4: 65535}.items():
        trace.counter(f"GPU Power [{gpu}] (S)", [(1, watts), (2, watts)])
    capture = read(trace.write())
    assert [[capture.devices[number].index for number in sensor.devices] for sensor in capture.sensors] == [[0, 1]]
    assert set(capture.readings.value) == {89}
    assert codes(capture) == ["no_sensor"]
    assert "GPU 3, 4" in capture.warnings[0].message


def test_omnitrace_with_its_stray_zero():
    trace, track = Proto(), "HIP Activity Device 1, Queue 0"
    for number, (name, op) in enumerate([("k", "DISPATCH"), ("CopyHostToDevice", "COPY"), ("Marker", "BARRIER")]):
        trace.slice("device_hip", name, 10 * number + 1, 10 * number + 5, track, op=op)
    last = Trace(packet=[trace.trace.packet.pop()])
    Path("trace.proto").write_bytes(trace.trace.SerializeToString() + b"\0" + last.SerializeToString())
    capture = read("trace.proto")
    assert rows(capture.work, "name", "kind") == [("k", "kernel"), ("memcpy HtoD", "copy")]
    assert (ordinals(capture), capture.devices[0].index, codes(capture)) == ([1, 1], None, [])


@pytest.mark.parametrize("noted", [True, False])
def test_copies_name_nodes_and_kernels_name_gpus(noted):
    trace = Proto()
    for gpu in (0, 1):
        trace.kernel("k", 10, 20, 1, gpu, **({"node_id": 5 - gpu} if noted else {}))
    trace.slice(
        "rocm_memory_copy", "MEMORY_COPY_DEVICE_TO_HOST", 30, 40, "GPU Memory Copy to Agent [0] Thread 0", src_agent=4
    )
    capture = read(trace.write())
    assert (ordinals(capture), codes(capture)) == (([0, 1, 1], []) if noted else ([0, 1], ["unplaced_copies"]))


def test_stream_tracks_name_no_gpu():
    trace = Proto().slice("rocm_hip_stream", "k", 1, 2, "HIP Activity Stream 3")
    capture = read(trace.slice("rocm_hip_stream", "MEMORY_COPY_HOST_TO_DEVICE", 3, 4, "HIP Activity Stream 3").write())
    assert (list(capture.work.kind), ordinals(capture)) == (["kernel", "copy"], [None, None])
    assert "ROCPROFSYS_ROCM_GROUP_BY_QUEUE" in capture.warnings[0].message


def test_rocprofv3_charges_the_hip_call_around_the_hsa_call():
    trace, thread = Proto(), "THREAD 1 (4001)"
    trace.slice("hsa_api", "hsa_signal_store", 3, 4, thread, flow=2).slice(
        "hip_api", "hipLaunchKernel", 1, 9, thread, flow=1
    )
    trace.slice("kernel_dispatch", "k", 10, 20, "COMPUTE AGENT [2] QUEUE [0] (GPU)", flow=2)
    capture = read(trace.slice("kernel_dispatch", "s", 10, 20, "STREAM [1]", flow=2, agent=3).write())
    assert (launched_by(capture), ordinals(capture)) == (["hipLaunchKernel"] * 2, [2, 3])
    assert (capture.format, set(capture.calls.tid)) == ("rocprofv3-pftrace", {4001})


@pytest.mark.parametrize("seed", range(4))
def test_slices_keep_their_ends_in_any_order_and_overlap(seed, monkeypatch):
    rng, trace = random.Random(seed), Proto()
    monkeypatch.setattr(packets, "BLOCK_PACKETS", rng.randint(60, 200))
    expected = [(f"k{number % 7}", start := rng.randint(1, 99), start + rng.randrange(30)) for number in range(40)]
    for name, start, end in expected:
        trace.kernel(name, start, end, start, rng.randrange(2))
    assert rows(read(trace.write()).work, "name", "start_ns", "end_ns", since=BOOT_NS) == sorted(expected)


def test_ends_from_another_thread_stray_ends_and_unclosed_slices():
    trace = Proto()
    trace.event(2, 1)
    trace.slice("user", "outer", 2, None, "shared").slice("user", "inner", 3, 4, "shared").slice(
        "user", "open", 5, None
    )
    trace.event(2, 7, "shared").trusted_packet_sequence_id = 3
    capture = read(trace.slice("user", "last", 8, 9).write())
    expected = [("inner", 4), ("last", 9), ("open", 9), ("outer", 7)]
    assert (rows(capture.ranges, "name", "end_ns", since=BOOT_NS), codes(capture)) == (expected, ["unclosed_ranges"])


@pytest.mark.parametrize(("later_boot_ns", "hosts"), [(5000, [None, None]), (10**9, ["host-1", "host-2"])])
def test_joined_traces_keep_their_own_strings_and_hosts(later_boot_ns, hosts):
    first, second = Proto(1).kernel("a", 1, 2, 1), Proto(2, EPOCH_NS + later_boot_ns).kernel("b", 1, 2, 1)
    Path("merged.proto").write_bytes(first.trace.SerializeToString() + second.trace.SerializeToString())
    captures, _ = read_paths("merged.proto")
    assert [rows(capture.work, "name", "pid") for capture in captures] == [[("a", 1)], [("b", 2)]]
    assert [capture.host for capture in captures] == hosts


def test_a_full_buffer_is_reported():
    trace = Proto().kernel("k", 1, 2, 1)
    trace.packet(trace_stats={"buffer_stats": [{"chunks_discarded": 3}]})
    assert codes(read(trace.write())) == ["lost_events"]


def test_a_cut_file_keeps_its_whole_kernels():
    path = Proto().kernel("a", 1, 2, 1).kernel("b", 3, 4, 3).write()
    path.write_bytes(path.read_bytes()[:-3])
    capture = read(path)
    assert (list(capture.work.name), codes(capture)[0]) == (["a"], "truncated_file")


@pytest.mark.parametrize("seed", range(12))
def test_changed_bytes_give_a_capture_or_a_message(seed):
    rng = random.Random(seed)
    path = Proto().kernel("k", 1, 2, 1, grid_size="(1,1,1)").counter("GPU Power [0] (S)", [(1, 90)]).write()
    data = bytearray(path.read_bytes())
    for _ in range(3):
        data[rng.randrange(60, len(data))] = rng.randrange(256)
    path.write_bytes(data)
    with suppress(TracemergeError):
        work = read(path).work
        assert (work.end_ns >= work.start_ns).all()
