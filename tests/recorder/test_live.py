"""Live figures are right, or NaN with one warning. The journals here are written after the fact, so no test waits."""

import math
import os
import time
from pathlib import Path

import numpy as np
import pytest

import tracemerge
from tests.support.gpus import Gpus
from tracemerge.formats import journal
from tracemerge.recorder.live import LiveEnergy

TIMES = np.arange(0, 20.01, 0.02)
WATTS = np.where(TIMES < 10, 200, 400) + np.random.default_rng(0).normal(0, 1, len(TIMES))
DURING = (TIMES > 8) & (TIMES < 14)
SOME = np.arange(len(TIMES)) % 10 == 5
COUNTER = TIMES[::5], 1000 + np.cumsum(WATTS)[::5] * 0.02


def total_j(gpus=(), **series):
    """Follow a journal of one GPU, which gains its readings half a second at a time."""
    Path("journal").write_bytes(journal.HEAD)
    writer, start_ns = journal.Writer(Path("journal")), time.time_ns() - 20 * 10**9
    writer.note(sensors={"gpu": {"kind": "gpu", "devices": ["gpu"], "inside": None}})
    live = LiveEnergy(Path("journal"), start_ns)
    live.gpus = gpus
    for until in np.arange(0.5, 20.6, 0.5):
        for signal, (times, values) in series.items():
            for row in np.flatnonzero((times >= until - 0.5) & (times < until)):
                writer.add("gpu", signal, start_ns + round(times[row] * 1e9), values[row])
        writer.flush()
        live.update()
    writer.close()
    return live.total_j(start_ns + 20 * 10**9)


@pytest.mark.parametrize(
    "series",
    [
        *({"power_sample": (TIMES, np.where(SOME, bad, WATTS))} for bad in (0, -1, np.nan, np.inf, 65535, 4294967)),
        {"power_sample": (TIMES[TIMES < 8], WATTS[TIMES < 8]), "power": (TIMES[::10], WATTS[::10])},
        {"power_sample": (TIMES, WATTS * 1000), "energy": COUNTER},
        {"power": (TIMES, 0 * WATTS), "energy": COUNTER},
        {"power": (TIMES, np.full(len(TIMES), 300.0))},
    ],
)
def test_readings_that_cannot_be_true_are_done_without(series):
    assert total_j(**series) == pytest.approx(6000, rel=0.01)


@pytest.mark.parametrize(
    "series",
    [
        {"power_sample": (TIMES[TIMES < 8], WATTS[TIMES < 8])},
        {"power_sample": (TIMES[~DURING], WATTS[~DURING])},
        {"power_sample": (TIMES, np.where(DURING, 0, WATTS))},
        {"power_sample": (TIMES, np.where(DURING, WATTS[400], WATTS))},
        {"power_sample": (TIMES, np.full(len(TIMES), 123.456))},
        {"power_sample": (TIMES, WATTS * 1000)},
        {"energy": (COUNTER[0], np.minimum(COUNTER[1], 3000))},
        {"power_sample": (TIMES, WATTS), "gpus": ["gpu", "one with no sensor"]},
    ],
)
def test_a_sensor_that_stops_or_freezes_gives_no_figure(series):
    with pytest.warns(UserWarning, match="no sound readings"):
        assert math.isnan(total_j(**series))


def test_a_loop_goes_on_without_waiting_when_a_sensor_stops_or_the_file_is_lost(monkeypatch):
    gpus = Gpus(count=2).install(monkeypatch)
    with tracemerge.record(tail=0) as recording:
        gpus.set(1, fail="all")
        time.sleep(1)
        with pytest.warns(UserWarning, match="no sound readings") as warned:
            assert math.isnan(recording.energy_j()) and math.isnan(recording.energy_j(wait=False))
        assert len(warned) == 1
        recording.path.rename("moved")
        with pytest.warns(UserWarning, match="Cannot read"):
            assert math.isnan(recording.energy_j())
        Path("moved").rename(recording.path)


@pytest.mark.parametrize(
    ("visible", "used", "devices", "watts"), [("0", [], None, 100), ("0,1", [1], None, 500), ("0", [], "all", 600)]
)
def test_only_the_program_s_gpus_count_unless_others_are_named(visible, used, devices, watts, monkeypatch):
    gpus = Gpus(count=2).install(monkeypatch)
    gpus.set(1, power="0 500", pids=[os.getpid()] if used else [1])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    with tracemerge.record(devices=devices, tail=0) as recording:
        began = time.time()
        time.sleep(0.5)
        seconds = time.time() - began
        assert recording.energy_j() == pytest.approx(watts * seconds, rel=0.08)
