from pathlib import Path

import pytest

import tracemerge
from tests.support import codes
from tests.support.files import PID
from tests.support.profilers import BOOT_NS, rocprofv3
from tests.support.reading import read_paths, rows
from tracemerge.readers.rocm import call_of

KERNELS = [("gemm<int, 2>(float*, int)", 3, 20, 30)]
RANGE = ("MARKER_CORE_API", "solve", 1, 1, 50)
HIP = [("HIP_RUNTIME_API", "hipLaunchKernel", 2, 5, 9), ("HIP_RUNTIME_API", "hipFree", 4, 10, 11)]
HSA = ("HSA_CORE_API", "hsa_signal_store_screlease", 3, 6, 7)


@pytest.mark.parametrize("hsa", [[HSA], []])
@pytest.mark.parametrize("agent", ["2", "2.0", "Agent 2", "GPU 1"])
def test_a_runs_files_make_one_capture(agent, hsa):
    rocprofv3(kernels=KERNELS, calls=[RANGE, ("MARKER_CORE_API", "a mark", 9, 2, 2), *HIP, *hsa], agent=agent)
    (capture,), caveats = read_paths(".")
    assert rows(capture.work, "name", "start_ns", "pid", since=BOOT_NS) == [(KERNELS[0][0], 20, PID)]
    assert list(capture.calls.name.iloc[call_of(capture.work, capture.calls)]) == ["hipLaunchKernel"]
    assert rows(capture.ranges, "name", "role") == [("a mark", "other"), ("solve", "region")]
    assert [(d.pci_bus_id, d.index, d.vendor) for d in capture.devices] == [("0000:02:00.0", None, "amd")]
    assert (capture.clock.kind, capture.clock.pairs, caveats, codes(capture)) == ("boottime", (), [], [])


def test_ranks_in_one_folder_stay_apart():
    for pid in (11, 12):
        rocprofv3(f"{pid}_", pid, KERNELS, HIP)
    captures, caveats = read_paths(".")
    assert ([rows(capture.work, "pid") for capture in captures], caveats) == ([[(11,)], [(12,)]], [])


def test_copies_count_on_their_gpu_and_counters_are_not_kernels():
    rocprofv3(kernels=KERNELS)
    times = "Correlation_Id,Start_Timestamp,End_Timestamp"
    Path("1_memory_copy_trace.csv").write_text(
        f"Kind,Direction,Source_Agent_Id,Destination_Agent_Id,{times}\n"
        f"MEMORY_COPY,MEMORY_COPY_DEVICE_TO_HOST,2,0,7,{BOOT_NS},{BOOT_NS + 1}\n"
    )
    Path("1_counter_collection.csv").write_text(
        f"Dispatch_Id,Kernel_Name,Counter_Name,Counter_Value,{times}\n1,gemm,SQ_WAVES,8,3,{BOOT_NS},{BOOT_NS + 1}\n"
    )
    (capture,), _ = read_paths(".")
    assert rows(capture.work, "kind", "device", "pid") == [("copy", 0, PID), ("kernel", 0, PID)]


def test_ranges_without_launches_get_their_work_by_time_and_say_so():
    rocprofv3(kernels=KERNELS, calls=[RANGE])
    assert "regions_by_time" in codes(tracemerge.merge("."))
