import json

import pytest

import tracemerge
from tests.support import codes, row, summary
from tests.support.reading import values
from tests.support.tables import capture, saved
from tracemerge.model.hardware import Sensor

MS, NS = 1754509315000, 1754509315000 * 10**6
TIMING = "name,type,start_time_epoch_ms,end_time_epoch_ms,duration_ms\n"
TYPELESS = TIMING.replace("type,", "")
NAME = "f<double, 3>"
IN_MS, IN_NS = f"{MS},{MS + 5},5", f"{NS},{NS + 5 * 10**6},5000000"
EPOCH_NS = "name,type,start_time_epoch_ns,end_time_epoch_ns,duration_ns"
STAMP_NS = EPOCH_NS.replace("time", "timestamp")


@pytest.mark.parametrize(
    ("suffix", "content", "role"),
    [
        ("_timing_data", f"{TIMING}{NAME},parallel_for,{IN_MS}", "launch"),  # this writer turns fences off
        ("_timing_data", f"{TIMING}{NAME},deep_copy,{IN_MS}", "launch"),
        ("_timing_data", f"{TIMING}{NAME},user_region,{IN_MS}", "region"),
        ("_kernels", f"{TIMING}{NAME},parallel_scan,{IN_MS}", "kernel"),
        ("_regions", f"{TYPELESS}{NAME},{IN_MS}", "region"),
        ("_deepcopies", f"{TYPELESS}{NAME},{IN_MS}", "kernel"),
        ("-nvml-kernels", f"{EPOCH_NS}\n{NAME},parallel_reduce,{IN_NS}", "kernel"),
        ("-regions", f"{STAMP_NS}\n{NAME},user_region,{IN_NS}", "region"),
        ("-kernels", f"{STAMP_NS},kernel_id\n{NAME},parallel_for,{IN_NS},7", "kernel"),
        ("_kernels", f"kernel_id,name,type,start_time_ns,end_time_ns,duration_ns\n0,{NAME},FOR,{IN_NS}", "kernel"),
        ("-regions", f"name,start_time_ns,end_time_ns,duration_ns\n{NAME},{IN_NS}", "region"),
    ],
)
def test_every_header_of_events(suffix, content, role):
    found = capture(content + "\n", f"gpu-node-12-808{suffix}.csv")
    (event,) = found.ranges.itertuples()
    assert (event.name, event.role, event.start_ns, event.end_ns) == (NAME, role, NS, NS + 5 * 10**6)
    assert (found.host, event.pid, found.clock.kind, codes(found)) == ("gpu-node-12", 808, "unix", [])
    assert found.clock.resolution_ns == (10**6 if "_ms" in content else 1)


@pytest.mark.parametrize(
    "content",
    [
        f"timestamp_epoch_ms,power_watts\n{MS},96.5\n",
        f"timestamp,power_watts\n{MS},96.5\n",
        f"timestamp_nanoseconds,power_watts\n{NS},96.5\n",
        f"time_epoch_ns,power_w\n{NS},96.5\n",
        f"timestamp_system_epoch_ms,nvml_power_watts,nvml_integrated_energy_joules\n{MS},96.5,0\n",
    ],
)
def test_summed_power_is_one_sensor_over_all_gpus(content):
    found = capture(content)
    assert (found.sensors, values(found, "power"), codes(found)) == ((Sensor("all GPUs"),), [96.5], [])
    assert (found.readings.time_ns[0], found.clock.kind) == (NS, "unix")


@pytest.mark.parametrize(
    "content",
    [
        f"timestamp,device_0_power_watts,device_1_power_watts\n{MS},50,70\n{MS + 20},51,-1\n",
        f"timestamp_epoch_ns,device_id,power_watts\n{NS},0,50\n{NS},1,70\n",
        "timestamp_nanoseconds,power_watts,device_id\n0,50,0\n0,70,1\n",
        f"timestamp_ns,domain,device_id,power_watts,energy_joules\n{NS},GPU,0,50,\n{NS},GPU,1,70,\n{NS},CPU_PKG,1,9,\n",
    ],
)
def test_power_by_device(content):
    found = capture(content)
    assert ([device.index for device in found.devices], values(found, sensor="GPU 1")) == ([0, 1], [70])


def test_a_meter_with_the_same_header_stays_a_meter():
    assert capture("timestamp,power_watts\n2024-01-31 13:45:00,96.5\n").sensors[0].external


def test_counters_beside_events_become_readings():
    header = f"{EPOCH_NS},start_energy_mj,end_energy_mj,delta_energy_mj,average_power_w\n"
    found = capture(f"{header}{NAME},user_region,{IN_NS},7000000,7001000,1000,200.0\n")
    assert (values(found, "energy", "GPU 0"), list(found.ranges.name)) == ([7000, 7001], [NAME])


def test_energies_with_no_times_are_not_summed():
    found = capture("type,name,duration_seconds,device_0_energy_joules\nkernel,k,1,90\nregion,r,1,90\n")
    assert (len(found.readings), len(found.ranges), codes(found)) == (0, 0, ["no_times"])


def test_version_1_names_its_host_and_rank_beside_the_file():
    saved(json.dumps({"spec_version": "1.0", "hostname": "n7", "mpi_rank": 3}), "rank_3/metadata.json")
    rows = f"2,1,inner,USER_REGION,{NS},{NS + 9}\n1,0,outer,USER_REGION,{NS},{NS + 9}\n"
    found = capture("id,parent_id,name,category,start_ns,end_ns\n" + rows, "rank_3/events.csv")
    assert (found.host, found.processes[3].rank, list(found.ranges.name)) == ("n7", 3, ["outer", "inner"])


@pytest.mark.parametrize(
    ("suffix", "order"),
    [
        ("_regions", ["inner", "brief", "outer", "next", "main"]),
        ("_timing_data", ["main", "outer", "inner", "brief", "next"]),
    ],
)
def test_whole_milliseconds_keep_their_nesting(suffix, order):
    spans = {"main": (0, 900), "outer": (0, 400), "inner": (0, 400), "brief": (400, 400), "next": (400, 900)}
    rows = "".join(f"{name},user_region,{MS + spans[name][0]},{MS + spans[name][1]},0\n" for name in order)
    paths = [tuple(path) for path in tracemerge.merge(saved(TIMING + rows, f"n-1{suffix}.csv")).regions.path]
    assert {("main", "outer", "inner"), ("main", "next")} < set(paths)
    assert next(path for path in paths if path[-1] == "brief")[:2] == ("main", "outer")


def test_unfenced_kernels_get_no_energy():
    timing = saved(
        f"{TIMING}r,user_region,{MS},{MS + 4000},4000\nk,parallel_for,{MS},{MS + 1},1\n", "n-1_timing_data.csv"
    )
    rows = "".join(f"{MS + 20 * n},{200 + n % 7 / 10}\n" for n in range(-100, 300))
    result = tracemerge.merge(timing, saved("timestamp_epoch_ms,power_watts\n" + rows, "n-1_power_data.csv"))
    assert row(result.regions, "r")["energy_j"] == pytest.approx(801, rel=0.02)
    assert not result.kernels.energy_j.sum()
    assert "launch_times" in codes(result)


def test_the_real_run(shared):
    regions = summary(*(shared / "samples" / "kokkos-nvml-h100").glob("*.csv"))["regions"]
    assert row(regions, "DBSCANCalculation")["energy_j"] == pytest.approx(819, rel=0.05)
    assert row(regions, "ArborX::DBSCAN::dense_cells")["path"][:2] == ["DBSCANCalculation", "ArborX::DBSCAN"]
