import time

import numpy as np
import pytest

import tracemerge
from tests.support import codes
from tests.support.files import uuid
from tests.support.gpus import Gpus
from tests.support.processes import until
from tests.support.reading import integral, read, series


def test_every_gpu_and_signal_is_stored_in_si_units(monkeypatch):
    gpus = Gpus(count=3, watts=150, noise_w=0, throttle=4).install(monkeypatch)
    gpus.set(2, unsupported=["samples", "instant", "power", "energy", "gpm"])
    gpus.record("--activity", "sleep", "0.3")
    recording = read()
    assert [(device.uuid, device.index, device.pci_bus_id) for device in recording.devices] == [
        (uuid(gpu), gpu, f"0000:0{gpu + 1}:00.0") for gpu in range(3)
    ]
    assert [sensor.id for sensor in recording.sensors] == [uuid(0), uuid(1)]
    assert set(codes(recording)) == {"no_sensor", "no_activity"}
    last = recording.readings[recording.readings.sensor == uuid(1)].groupby("signal", observed=True).value.last()
    assert last.drop("energy").to_dict() == {
        **dict.fromkeys(("power_sample", "power_instant"), 150),
        **{"temperature": 40, "core_clock": 1980e6, "memory_clock": 2619e6, "power_limit": 700},
        **{"throttle_reasons": 4, "utilization": 0.8, "memory_utilization": 0.25},
        **{"activity_sm": 0.1, "activity_occupancy": 0.15, "activity_tensor": 0.25, "activity_memory_bandwidth": 0.5},
        **{"activity_fp64": 0.55, "activity_fp32": 0.6, "activity_fp16": 0.65},
    }
    times, joules = series(recording, "energy", uuid(1))
    assert joules[-1] - joules[0] == pytest.approx(gpus.joules(times[0], times[-1]), abs=16)  # it moves every 0.1 s
    assert len(times) <= 3 + np.ptp(times) // 10**10  # it is slow to read, so it is read every 10 s


@pytest.mark.parametrize(
    ("settings", "signal"),
    [
        ({"unsupported": "samples"}, "power_instant"),
        ({"unsupported": "samples,instant"}, "power"),
        ({"buffer_stops": 1e9}, "power_instant"),
    ],
)
def test_with_no_buffer_power_is_polled(monkeypatch, settings, signal):
    gpus = Gpus(watts=200, **settings).install(monkeypatch)
    gpus.record("--tail=0", "sleep", "0.5")
    times, watts = series(read(), signal)
    assert np.median(np.diff(times)) < 6e7
    assert watts == pytest.approx(200, abs=1)
    assert not len(series(read(), "power_sample")[0])


def test_polling_takes_over_when_the_buffer_falls_silent(monkeypatch):
    gpus = Gpus().install(monkeypatch)
    with tracemerge.record(tail=0):
        gpus.set(buffer_stops=time.time())
        until(lambda: time.sleep(0.3) or len(series(read(), "power_instant")[0]) > 45, seconds=10)
    assert "sensor_failed" in codes(read())


def test_a_failing_gpu_leaves_a_gap_and_the_others_go_on(monkeypatch):
    gpus = Gpus(count=2, unsupported="samples").install(monkeypatch)
    with tracemerge.record(tail=0.3):
        time.sleep(0.3)
        gpus.set(0, fail="all")
        failed_ns = time.time_ns()
        time.sleep(1)
        healed_ns = time.time_ns()
        gpus.set(0, fail=None)
    first, second = (series(read(), "power_instant", uuid(gpu))[0] for gpu in range(2))
    during = [((failed_ns + 2e8 < times) & (times < healed_ns - 2e8)).sum() for times in (first, second)]
    assert during[0] == 0 < during[1]
    assert first[-1] > healed_ns
    (warning,) = read().warnings
    assert (warning.code, "GPU 0" in warning.message) == ("sensor_failed", True)
    assert "gap" in codes(tracemerge.merge("power.parquet"))


def test_a_counter_that_disagrees_with_power_is_reported(monkeypatch):
    gpus = Gpus(counter_gain=0.57).install(monkeypatch)
    said = gpus.record("sleep", "1.5").stderr.splitlines()
    assert any("energy counter" in line and "gives 0." in line for line in said)
    result = tracemerge.merge("power.parquet")
    assert result.sensors.signal.item() == "power_sample"
    assert result.sensors.measured_j.item() == pytest.approx(integral(*series(read(), "power_sample")), rel=0.03)


def test_a_mig_instance_selects_its_gpu(monkeypatch):
    gpus = Gpus(count=2, mig=2).install(monkeypatch)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-bbbbbbbb-0000-0000-0002-000000000001")
    gpus.record("--device=visible", "--tail=0", "true")
    assert [device.uuid for device in read().devices] == [uuid(1)]
