"""What the current sources of rocprofiler-systems, `rocpd convert` and Omnistat write."""

import json
from pathlib import Path

import pytest
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace

import tracemerge
from tests.support import codes
from tests.support.files import EPOCH_NS, PID
from tests.support.profilers import BOOT_NS, Proto, rocprofv3
from tests.support.reading import read, read_paths, rows
from tests.support.tables import capture, saved
from tracemerge.align.clocks.stated import stated_clocks
from tracemerge.align.devices import inventory_of, traced_devices
from tracemerge.model.capture import Capture, Clock, Process
from tracemerge.model.columns.tables import READINGS, WORK, table
from tracemerge.model.errors import TracemergeError
from tracemerge.model.hardware import Device, Sensor
from tracemerge.model.options import AlignOptions


def cached(*traces):
    """Only the intercepted packets, without the service's clocks and configuration. Each source has its sequences."""
    packets = []
    for number, trace in enumerate(traces):
        for packet in trace.trace.packet[2:]:
            packet.trusted_packet_sequence_id += number << 16
            packets.append(packet)
    Path("merged.pftrace").write_bytes(Trace(packet=packets).SerializeToString())
    return "merged.pftrace"


def test_a_trace_with_no_configuration_is_read_by_process():
    found, _ = read_paths(cached(Proto(1).kernel("a", 3, 4, 1), Proto(2).kernel("b", 5, 6, 1)))
    assert [rows(one.work, "name", "pid", "start_ns", since=BOOT_NS) for one in found] == [[("a", 1, 3)], [("b", 2, 5)]]
    assert [(one.clock, list(one.processes)) for one in found] == [(Clock("boottime"), [pid]) for pid in (1, 2)]


def test_our_own_trace_of_such_a_run_is_still_no_input():
    trace = Proto().slice("rocm_marker_api", "solve", 1, 50).slice("timer_sampling", "s", 8, 9, "Thread 0 (S)")
    trace = trace.kernel("k", 20, 30, 5).counter("GPU Power [0] (S)", [(n * 10, 90 + n) for n in range(9)])
    tracemerge.merge(trace.write(), output="out")
    with pytest.raises(TracemergeError, match="not a format"):
        read(next(Path("out").glob("*trace*")))


def test_the_cached_writers_copies_have_sizes_and_gpus():
    trace = Proto().kernel("k", 10, 20, 1, gpu=0).kernel("k", 10, 20, 3, gpu=1)
    for agent, size in ((2, 2**10), (3, 2**30)):
        track, noted = "GPU Memory Copy to Agent [0] Thread 0", {"src_agent_id": agent, "dst_agent_id": 0}
        trace.slice("rocm_memory_copy", "MEMORY_COPY_DEVICE_TO_HOST", 30, 40, track, bytes=size, **noted)
    found = read(cached(trace))
    assert (rows(found.work[found.work.kind == "copy"], "device", "shape"), codes(found)) == ([(0, 5), (1, 15)], [])


@pytest.mark.parametrize(("second_call", "warned"), [(12, True), (22, False)])
def test_threads_on_one_track_are_reported(second_call, warned):
    trace = Proto().slice("rocm_marker_api", "solve", 1, 50).kernel("k", 40, 45, 5)
    trace.slice("rocm_hip_api", "hipMemcpy", 10, 20).slice("rocm_hip_api", "hipMemcpy", second_call, 30)
    found = read(cached(trace))
    assert (codes(found), list(found.ranges.role)) == (
        (["threads_collapsed"], ["other"]) if warned else ([], ["region"])
    )


@pytest.mark.parametrize(("label", "warnings"), [("solve", []), ("roctxThreadRangeA", ["unnamed_ranges"])])
def test_converted_csv_keeps_its_regions(label, warnings):
    rocprofv3("out_", kernels=[("k", 2, 20, 30)])
    times = "Correlation_Id,Start_Timestamp,End_Timestamp"
    saved(
        f"Guid,Domain,Function,Process_Id,Thread_Id,{times}\n"
        f"g,MARKER_CORE_RANGE_API,{label},{PID},{PID},1,{BOOT_NS + 1},{BOOT_NS + 50}\n"
        f"g,HIP_RUNTIME_API_EXT,hipGraphLaunch,{PID},{PID},2,{BOOT_NS + 5},{BOOT_NS + 9}\n",
        "out_regions_trace.csv",
    )
    saved(
        f"Guid,Kind,Agent_Id,Queue_Id,Thread_Id,{times},Duration,Graph_Exec_Id,Kernel_Dispatch_Count\n"
        f"g,Graph Launch,Agent 2,1,{PID},2,{BOOT_NS + 20},{BOOT_NS + 30},10,1,1\n",
        "out_graph_launch_trace.csv",
    )
    result = tracemerge.merge(".")
    assert [list(region) for region in result.kernels.region] == [[label]]
    assert [code for code in codes(result) if code != "no_power"] == warnings


@pytest.mark.parametrize(("booted_ns", "moved_ns"), [(-(10**15), 0), (10**6, 10**6)])
def test_a_converted_trace_takes_the_recordings_clock(booted_ns, moved_ns):
    converted = Proto(epoch_ns=EPOCH_NS + booted_ns).slice("hip_api", "hipInit", 10**9, 10**9 + 1)
    trace = read(converted.kernel("k", 10**9, 2 * 10**9, 10**9).write())
    pairs = tuple({"realtime": EPOCH_NS + ns, "boottime": BOOT_NS + ns} for ns in (0, 3 * 10**9))
    readings = table(READINGS, time_ns=[pair["realtime"] for pair in pairs], sensor="a", signal="power", value=9)
    recording = Capture("power", "recording", clock=Clock(pairs=pairs), readings=readings)
    assert stated_clocks([trace, recording], AlignOptions())[0].active[0] == EPOCH_NS + 10**9 + moved_ns


def swapped_gpus(mask=None):
    """A recording of two GPUs that HIP numbers the other way round from amd-smi."""
    devices = tuple(Device(pci_bus_id=f"0000:0{n}:00.0", index=n, hip_index=1 - n, vendor="amd") for n in (0, 1))
    sensors = tuple(Sensor(f"s{n}", devices=(n,)) for n in (0, 1))
    return Capture("power", "recording", devices=devices, sensors=sensors, processes={7: Process(None, None, mask)})


def test_omnistats_cards_are_in_hips_order():
    line = {"values": [90, 91], "timestamps": [1741600800000, 1741600801000]}
    name = {"__name__": "rocm_average_socket_power_watts", "instance": "a"}
    omnistat = capture("\n".join(json.dumps({"metric": name | {"card": card}, **line}) for card in "01"))
    assert inventory_of([omnistat, swapped_gpus()]).positions[0] == {0: 1, 1: 0}


@pytest.mark.parametrize(("mask", "listed"), [("0", 1), ("1", 0), ("1,0", None)])
def test_a_hip_mask_is_in_hips_order_and_a_traces_number_is_no_place_in_it(mask, listed):
    work = table(WORK, start_ns=[1], end_ns=[2], name="k", pid=7)
    captures = [
        Capture("t", "kineto", devices=(Device(ordinal=1, vendor="amd", pids=(7,)),), work=work),
        swapped_gpus(mask),
    ]
    assert traced_devices(captures, inventory_of(captures), {})[0].listed == listed
