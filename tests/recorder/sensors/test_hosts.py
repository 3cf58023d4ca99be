"""RAPL and Cray, on trees of files like the kernel's."""

import threading
import time
from pathlib import Path

import pytest

import tracemerge
from tests.support import codes
from tests.support.files import uuid
from tests.support.folders import lay_out
from tests.support.gpus import Gpus
from tests.support.reading import read
from tracemerge.recorder.sensors import sysfs
from tracemerge.recorder.settings import Settings

LAPTOP = {
    "intel-rapl:0": ("package-0", 37.8),
    "intel-rapl:0:0": ("core", 8.4),
    "intel-rapl:0:1": ("uncore", 2.1),
    "intel-rapl:0:2": ("dram", 10),
    "intel-rapl:1": ("psys", 96.1),
    "intel-rapl-mmio:0": ("package-0", 37.8),
}
RANGE_UJ = 262_143_328_850


@pytest.fixture(autouse=True)
def _sysfs(monkeypatch):
    monkeypatch.setenv(sysfs.ROOT_VARIABLE, str(Path(".gpus/sys").absolute()))


def powercap(zones, seconds=0.0):
    """Every counter is about to wrap."""
    for zone, (name, watts) in zones.items():
        count = round(RANGE_UJ + watts * (seconds - 0.5) * 1e6) % RANGE_UJ
        fixed = {} if seconds else {"name": name, "max_energy_range_uj": RANGE_UJ}
        lay_out(sysfs.path(f"class/powercap/{zone}"), {**fixed, "energy_uj": count})


def pm_counters(scan, startup=1, **joules):
    stamp = f"{7_810_000_000 + scan * 100_000} us"
    files = {f"{part}_energy".removeprefix("node_"): f"{value} J {stamp}" for part, value in joules.items()}
    lay_out(sysfs.path("cray/pm_counters"), {**files, "power": f"900 W {stamp}", "startup": startup, "freshness": scan})


def polled(meter):
    return {signal: value for poll in meter.polls for signal, _, value in poll.read()}


def test_rapl_zones_are_nested_not_added(monkeypatch):
    Gpus(count=0).install(monkeypatch)
    powercap(LAPTOP)
    done, start = threading.Event(), time.monotonic()

    def count():
        while not done.wait(0.005):
            powercap(LAPTOP, time.monotonic() - start)

    counting = threading.Thread(target=count)
    with tracemerge.record():
        start = time.monotonic()
        counting.start()
        time.sleep(1.5)
        done.set()
        counting.join()
        seconds = time.monotonic() - start
        powercap(LAPTOP, seconds)
    assert {sensor.id: (sensor.kind, sensor.inside) for sensor in read().sensors} == {
        "rapl:psys": ("node", None),
        "rapl:package-0": ("cpu", "rapl:psys"),
        "rapl:package-0:core": ("cpu", "rapl:package-0"),
        "rapl:package-0:uncore": ("cpu", "rapl:package-0"),
        "rapl:package-0:dram": ("memory", "rapl:psys"),
    }
    assert codes(read()) == ["no_gpu_sensor"]
    sensors = tracemerge.merge("power.parquet").sensors
    assert sensors[sensors.primary].measured_j.sum() == pytest.approx(96.1 * seconds, rel=0.001)


def test_each_package_has_its_own_memory_and_temperature():
    powercap(
        {f"intel-rapl:{n}{part}": (name, 1) for n in (0, 1) for part, name in (("", f"package-{n}"), (":0", "dram"))}
    )
    for chip, package in (3, 1), (4, 0):
        files = {"name": "coretemp", "temp1_label": f"Package id {package}", "temp1_input": 50_000 + 9000 * package}
        lay_out(sysfs.path(f"class/hwmon/hwmon{chip}"), {**files, "temp2_label": "Core 0", "temp2_input": 1000})
    meters = sysfs.probe_rapl(Settings()).sensors
    assert [(meter.id, meter.inside, polled(meter).get("temperature")) for meter in meters] == [
        ("rapl:package-0", None, 50),
        ("rapl:package-0:dram", None, None),
        ("rapl:package-1", None, 59),
        ("rapl:package-1:dram", None, None),
    ]


def test_a_second_packages_platform_zone_is_not_another_cpu():
    powercap({f"intel-rapl:{n}": (name, 1) for n, name in enumerate(("package-0", "psys", "package-1", "psys-1"))})
    assert {meter.id: (meter.kind, meter.inside) for meter in sysfs.probe_rapl(Settings()).sensors} == {
        "rapl:psys": ("node", None),
        "rapl:package-0": ("cpu", "rapl:psys"),
        "rapl:package-1": ("cpu", "rapl:psys"),
    }


@pytest.mark.parametrize(
    ("vendor", "expected"),
    [
        ("0002", ["package-0", "package-1"]),
        ("0000", [f"package-{n // 2}-die-{n % 2}{part}" for n in range(4) for part in ("", ":core")]),
    ],
)
def test_amds_dies_repeat_their_package_and_its_core_zone_is_one_core(vendor, expected):
    lay_out(
        sysfs.path("devices/system/cpu"), {"modalias": f"cpu:type:x86,ven{vendor}fam0019mod0011:feature:,0000,0002"}
    )
    for n in range(4):
        powercap({f"intel-rapl:{n}": (f"package-{n // 2}-die-{n % 2}", 1), f"intel-rapl:{n}:0": ("core", 1)})
    assert [meter.id.removeprefix("rapl:") for meter in sysfs.probe_rapl(Settings()).sensors] == expected


def test_a_wrap_with_no_known_range_is_a_gap():
    zone = sysfs.path("class/powercap/intel-rapl:0")
    lay_out(zone, {"name": "package-0", "energy_uj": 4_000_000_000})
    (meter,) = sysfs.probe_rapl(Settings()).sensors
    found = [polled(meter)]
    for count in 10_000, 2_010_000:
        lay_out(zone, {"energy_uj": count})
        found.append(polled(meter))
    assert found == [{"energy": 4000}, {}, {"energy": pytest.approx(4002)}]
    assert set(meter.warnings) == {"counter_reset"}


def test_counters_that_only_root_may_read(monkeypatch):
    def refuse(file, read=sysfs._read):
        if file.name == "energy_uj":
            raise PermissionError
        return read(file)

    powercap(LAPTOP)
    monkeypatch.setattr(sysfs, "_read", refuse)  # tests may run as root
    found = sysfs.probe_rapl(Settings())
    assert not found.sensors
    assert ["chmod a+r" in reason for reason in found.missing] == [True]


def test_cray_gives_one_reading_a_scan_and_notices_a_restart():
    pm_counters(0, node=5000, capped=1, overshoot=1)
    (meter,) = sysfs.probe_cray(Settings()).sensors
    assert [polled(meter), polled(meter)] == [{"energy": 5000, "power": 900}, {}]
    for scan, startup, joules, expected in (1, 1, 5090, 5090), (2, 2, 5100, None), (3, 2, 5190, 5180):
        pm_counters(scan, startup, node=joules)
        assert polled(meter).get("energy") == expected
    assert set(meter.warnings) == {"counter_reset"}


@pytest.mark.parametrize(("count", "gpu"), [(1, uuid(0)), (0, "cray:accel0")])
def test_a_cray_node_holds_everything_and_each_part_counts_once(monkeypatch, count, gpu):
    Gpus(count=count).install(monkeypatch)
    pm_counters(0, node=5000, cpu=900, memory=400, accel0=3000)
    powercap({"intel-rapl:0": ("package-0", 1)})
    with tracemerge.record(tail=0):
        pass
    assert {sensor.id: (sensor.kind, sensor.inside) for sensor in read().sensors} == {
        "cray:node": ("node", None),
        "cray:cpu": ("cpu", "cray:node"),
        "cray:memory": ("memory", "cray:node"),
        "rapl:package-0": ("cpu", "cray:cpu"),
        gpu: ("gpu", "cray:node"),
    }


def test_a_cray_scan_that_is_read_sooner_does_not_shorten_its_interval(monkeypatch):
    pm_counters(0, node=5000)
    meter, times_ns = sysfs._CrayMeter(None, sysfs.path("cray/pm_counters/energy")), []
    for stamp_us, late_us in (0, 50_000), (100_000, 0), (200_000, 0):
        monkeypatch.setattr(sysfs.time, "time_ns", lambda now_us=stamp_us + late_us: 1000 * now_us)
        times_ns.append(meter._unix_ns(stamp_us))
    assert [times_ns[1] - times_ns[0], times_ns[2] - times_ns[1]] == pytest.approx([1e8, 1e8], rel=0.01)
