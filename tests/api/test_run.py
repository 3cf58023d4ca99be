import json
import os
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

import tracemerge
from tests.support import codes
from tests.support.files import uuid
from tests.support.folders import listing
from tests.support.gpus import Gpus
from tests.support.reading import read, series
from tracemerge.api.run import run
from tracemerge.model import profile
from tracemerge.model.tables import NONE


@pytest.fixture
def gpus(monkeypatch):
    return Gpus().install(monkeypatch)


def test_a_recording_is_replaced_only_by_force(gpus):
    Path("power.parquet").write_text("older")
    said = []
    assert run(["true"], tail=0, say=said.append).path == Path("power.2.parquet")
    assert said[-1].endswith("merge power.2.parquet")
    assert Path("power.parquet").read_text() == "older"
    assert run(["true"], tail=0, force=True).path == Path("power.parquet")
    assert read().about["command"] == ["true"]
    assert listing() == [".gpus", "power.2.parquet", "power.parquet"]


def test_repeated_runs_are_regions_of_the_host(gpus):
    run(gpus.load(300, 0.2), repeat=4)
    recording, result = read(), tracemerge.merge("power.parquet")
    runs = np.array(recording.about["runs"])
    assert recording.ranges[["start_ns", "end_ns"]].to_numpy().tolist() == runs.tolist()
    assert set(recording.ranges.pid) == set(recording.ranges.tid) == {NONE}
    assert (runs[1:, 0] - runs[:-1, 1]).min() >= 1e8
    truth = [gpus.joules(*span) for span in runs]
    assert list(result.runs.energy_j) == pytest.approx(truth, rel=0.05)
    assert result.regions.set_index("name").energy_j.to_dict() == pytest.approx({"run": sum(truth)}, rel=0.05)


def test_repeating_stops_at_the_first_failure(gpus):
    done = run(["sh", "-c", "test ! -e once && touch once"], repeat=5, tail=0)
    assert (done.exit_code, len(read().about["runs"])) == (1, 2)
    assert "Run 2 of 5" in read().warnings[0].message


def test_duration_ends_the_recording_but_not_the_program(gpus):
    run(["sh", "-c", "sleep 2.5; touch done"], duration=0.3)
    ((start, end),) = read().about["runs"]
    assert end - start <= 3e8
    assert series(read(), "power_sample")[0][-1] < Path("done").stat().st_mtime_ns - 2e8
    assert codes(read()) == ["duration_reached"]


def test_a_signal_is_raised_again_once_the_recording_is_safe(gpus):
    with pytest.raises(KeyboardInterrupt):
        run([sys.executable, "-S", "-c", f"import os, time; os.kill({os.getpid()}, 2); time.sleep(60)"], tail=0)
    assert read().about["exit_code"] == -signal.SIGINT


def test_a_devices_profile_travels_in_the_recording(gpus):
    response = {"delay_s": 0.01, "lag_s": 0.02, "window_s": 0, "delay_sd_s": 1e-3, "shape_sd": 0.1}
    file = profile.save(uuid(0), {"signals": {"power_sample": response}})
    run(["true"], "calibrated.parquet", tail=0)
    file.write_text(json.dumps({"format": 1, "signals": {"power_sample": {"lag_s": -1}}}))
    run(["true"], "spoiled.parquet", tail=0)
    assert read("calibrated.parquet").sensors[0].profile == {"power_sample": response}
    assert read("spoiled.parquet").sensors[0].profile == {}
    assert codes(read("spoiled.parquet")) == ["profile_ignored"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"interval": 0}, "--interval 0 is out of range"),
        ({"tail": float("nan")}, "--tail nan"),
        ({"repeat": 0}, "--repeat 0"),
        ({"devices": 3}, f"matches no GPU.*{uuid(0)}"),
        ({"profile": "vtune"}, "nsys, rocprof-sys, rocprofv3"),
        ({"profile": "rocprofv3"}, "not on the PATH"),
        ({"csv": ".gpus/0/power"}, "exists"),
        ({"output": ".gpus/0/power/run.parquet"}, "Cannot write"),
    ],
)
def test_bad_options_stop_before_the_program(gpus, options, cause):
    with pytest.raises(tracemerge.TracemergeError, match=cause):
        run(["touch", "ran"], **options)
    assert listing() == [".gpus"]
