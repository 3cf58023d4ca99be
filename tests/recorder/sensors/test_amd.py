import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tracemerge
from tests.support import codes, refusal, run
from tests.support.gpus import Gpus
from tests.support.reading import read, series


def amd(monkeypatch, **settings):
    gpus = Gpus(vendor="amd", **settings).install(monkeypatch)
    monkeypatch.syspath_prepend(gpus.env["PYTHONPATH"].split(":")[-1])
    return gpus


def mi250(monkeypatch, count):
    gpus = amd(monkeypatch, count=count, name="0x740c", device_id=0x740C, power_key="average")
    for gpu, bus in zip(range(count), (0xC1, 0xC6, 0xC9, 0xCE), strict=False):
        gpus.set(gpu, bus=bus, power_key="zero" if gpu % 2 else "average")
    return gpus


@pytest.mark.parametrize(
    ("key", "signal", "absent"), [("current", "power_instant", 65535), ("average", "power_average", 2**32 - 1)]
)
def test_each_chips_power_key_and_the_counter_in_joules(monkeypatch, key, signal, absent):
    # The 32-bit counter goes round about 1.5 s from now.
    start_j = 2**32 * 15.3e-6 - 11.5 * 500
    gpus = amd(monkeypatch, watts=500, power_key=key, absent=absent, counter_32_bits=1, counter_start_j=start_j)
    gpus.set(pids=os.getppid())
    gpus.record("--tail=0", "sleep", "1.6")
    recording = read()
    last = recording.readings.groupby("signal", observed=True).value.last()
    assert last.drop("energy").to_dict() == {
        **{signal: 500, "temperature": 40, "core_clock": 2100e6, "memory_clock": 1300e6, "power_limit": 700},
        **{"utilization": 0.8, "memory_utilization": 0.25},
    }
    times, joules = series(recording, "energy")
    assert joules[-1] - joules[0] == pytest.approx(gpus.joules(times[0], times[-1]), rel=0.03)
    assert np.diff(joules).min() >= 0
    assert np.median(np.diff(times)) == pytest.approx(2e7, rel=0.1)  # with no trace
    assert not recording.warnings
    assert (recording.devices[0].vendor, recording.devices[0].pci_bus_id) == ("amd", "0000:01:00.0")
    assert os.getppid() in recording.devices[0].pids


def test_a_power_cap_in_watts_as_older_versions_give_it(monkeypatch):
    gpus = amd(monkeypatch, cap_w=560, cap_scale=1)
    gpus.record("--tail=0", "sleep", "0.1")
    assert set(series(read(), "power_limit")[1]) == {560}


def test_an_mi250s_dies_share_one_sensor(monkeypatch):
    gpus = mi250(monkeypatch, 4)
    gpus.record("--tail=0.1", "sleep", "0.3")
    assert [sensor.devices for sensor in read().sensors] == [(0, 1), (2, 3)]
    assert not read().warnings
    sensors = tracemerge.merge("power.parquet").sensors
    assert (sensors.program_j / sensors.program_s).tolist() == pytest.approx([100, 100], rel=0.1)


def test_a_job_with_only_one_die_is_told(monkeypatch):
    gpus = mi250(monkeypatch, 2)
    monkeypatch.setenv("STAND_IN_ONLY", "1")
    assert "only a card's first die has a sensor" in refusal("record", "true", env=gpus.env)
    monkeypatch.setenv("STAND_IN_ONLY", "0")
    gpus.record("--tail=0", "true")
    assert codes(read()) == ["shared_sensor"]


def test_ranks_with_one_die_each_are_not_told_to_ask_for_both(monkeypatch):
    gpus = mi250(monkeypatch, 2)
    ranks = [gpus.env | {"LOCAL_WORLD_SIZE": "2", "STAND_IN_ONLY": die} for die in "01"]
    with ThreadPoolExecutor() as pool:
        done = list(pool.map(lambda env: run("record", "-o", "run/", "--tail=0", "sleep", "0.3", env=env), ranks))
    assert "both dies" not in done[0].stderr + done[1].stderr
    assert not tracemerge.merge("run").warnings


def test_the_partitions_of_an_mi300a_share_its_sockets_sensor(monkeypatch):
    gpus = amd(monkeypatch, count=3, name="AMD Instinct MI300A", bus=1)
    for gpu in range(3):
        gpus.set(gpu, function=gpu)
    gpus.record("--tail=0", "true")
    assert [sensor.devices for sensor in read().sensors] == [(0, 1, 2)]
    assert codes(read()) == ["socket_sensor"]


@pytest.mark.parametrize("gain", [0, 1 / 15.3])
def test_a_frozen_or_tiny_counter_gives_way_to_power(monkeypatch, gain):
    gpus = amd(monkeypatch, watts=200, counter_gain=gain)
    said = gpus.record("--tail=0.1", "sleep", "1.5").stderr.splitlines()
    result = tracemerge.merge("power.parquet")
    (sensor,) = result.sensors.itertuples()
    assert (sensor.signal, sensor.program_j / sensor.program_s) == ("power_instant", pytest.approx(200, rel=0.02))
    assert "mean 200" in said[0]
    assert "energy counter" in said[1] and "gives 0.0" in said[1]
