import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import tracemerge
from tests.support import COMMAND, codes, environment, refusal, run
from tests.support.folders import listing
from tests.support.gpus import Gpus
from tests.support.nsys import install as install_nsys
from tests.support.processes import recorder, until, waiter
from tests.support.reading import read, series
from tests.support.replay import CudaGpu


@pytest.fixture
def nsys():
    return install_nsys()


def next_command(said):
    return shlex.split(said.splitlines()[-1])


def test_a_run_is_recorded_and_summed_up():
    gpus = Gpus(count=2)
    options = "--tag", "flags=-DN=4", "--threshold", 200, "--csv", "readings.csv"
    done = run("record", *options, "--", *gpus.load(300, 1), env=gpus.env)

    recording = read()
    ((start, end),) = recording.about["runs"]
    assert recording.about["command"] == gpus.load(300, 1)
    assert (recording.about["tags"], recording.about["exit_code"]) == ({"flags": "-DN=4"}, 0)
    assert not recording.warnings
    times, _ = series(recording, "power_sample")
    assert recording.clock.pairs[0]["realtime"] <= times[0] < start
    assert end + 2e8 < times[-1] <= recording.clock.pairs[-1]["realtime"]
    figures = re.search(r"GPU 0 .* ([\d,.]+) J, mean .* peak (.+) W; above 200 W: .* mean (.+) W\n", done.stderr)
    joules, peak, above = (float(figure.replace(",", "")) for figure in figures.groups())
    assert joules == pytest.approx(gpus.joules(start, end), rel=0.03)
    assert (peak, above) == pytest.approx((300, 300), rel=0.02)
    assert float(re.search(r"GPU 1 .* mean (\S+) W.*above 200 W: 0 s", done.stderr)[1]) == pytest.approx(100, abs=0.5)
    assert next_command(done.stderr) == ["tracemerge", "merge", "power.parquet"]
    assert tracemerge.merge("power.parquet").sensors.program_j[0] == pytest.approx(gpus.joules(start, end), rel=0.01)
    assert pd.read_csv("readings.csv").value.tolist() == pytest.approx(pd.read_parquet("power.parquet").value.tolist())
    assert listing() == [".gpus", "power.parquet", "readings.csv"]


def test_streams_descriptors_environment_and_status_pass_through():
    gpus, (read_end, write_end) = Gpus(), os.pipe()
    script = f"cat; echo $1 $SECRET >&2; echo more > /dev/fd/{write_end}; exit 7"
    env = gpus.env | {"SECRET": "hunter2"}
    done = run("record", "sh", "-c", script, "sh", "--help", env=env, input="in\n", pass_fds=[write_end], check=False)
    assert (done.returncode, done.stdout, done.stderr.splitlines()[0]) == (7, "in\n", "--help hunter2")
    assert os.read(read_end, 99) == b"more\n"
    assert read().about["exit_code"] == 7
    assert codes(read()) == ["run_failed"]
    assert b"hunter2" not in Path("power.parquet").read_bytes()


def test_each_signal_reaches_the_program_once_and_its_death_is_ours():
    program = """
import os, signal, time
log = os.open("log", os.O_WRONLY | os.O_CREAT)
for number in signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2:
    signal.signal(number, lambda number, _: os.write(log, b"%d " % number))
os.write(log, b"0 ")
time.sleep(100)
"""

    def seen():
        return [*map(int, Path("log").read_text().split())] if Path("log").exists() else []

    with recorder("--", sys.executable, "-S", "-c", program, env=Gpus().env) as process:
        until(seen)
        os.killpg(process.pid, signal.SIGINT)  # as Ctrl-C does
        until(lambda: signal.SIGINT in seen())
        for number in signal.SIGUSR1, signal.SIGUSR2:
            process.send_signal(number)
            until(lambda number=number: number in seen())
        process.terminate()
        assert process.wait() == -signal.SIGTERM
    assert seen() == [0, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2]
    assert Path("power.parquet").read_bytes().startswith(b"PAR1")
    assert read().about["exit_code"] == -signal.SIGTERM


def test_a_signal_that_is_sent_again_and_again_does_not_keep_it_from_ending():
    with recorder("--", *waiter(), env=Gpus().env) as process:
        until(Path("go.ready").exists)
        # Every 20 ms, which is more often than the group's probe can tell who else got it.
        until(lambda: process.terminate() or process.poll() is not None, seconds=30)
    assert process.returncode == -signal.SIGTERM
    assert read().about["exit_code"] == -signal.SIGTERM


def test_with_no_command_it_records_until_interrupted_and_takes_markers():
    with recorder(env=Gpus().env) as process:
        assert "until Ctrl-C" in process.stderr.readline()
        variables = dict([shlex.split(process.stderr.readline())[-1].split("=", 1)])
        marking = "import tracemerge, time\nwith tracemerge.region('request'): time.sleep(0.1)"
        subprocess.run([sys.executable, "-c", marking], env=environment(**variables), check=True)
        process.send_signal(signal.SIGINT)
        assert process.wait() == 0
    assert read().ranges.name.tolist() == ["request"]
    assert not read().warnings


def test_with_no_sensor_nothing_is_started_or_left():
    gpus = Gpus(count=0)
    message = refusal("record", "-o", "new/run/", "--", "touch", "ran", env=gpus.env)
    assert all(family in message for family in ("No power sensor", "NVIDIA:", "AMD:", "RAPL:", "Cray:"))
    assert listing() == []


def test_a_program_that_cannot_start_costs_no_older_recording():
    gpus = Gpus()
    Path("power.parquet").write_text("older")
    done = run("record", "--force", "--", "./absent", env=gpus.env, check=False)
    assert (done.returncode, "Cannot run ./absent" in done.stderr) == (127, True)
    assert Path("power.parquet").read_text() == "older"
    assert listing() == [".gpus", "power.parquet"]


def test_nsys_inside(nsys):
    gpus = Gpus()
    command = "nsys", "profile", "--export", "sqlite", "-o", "my run", *gpus.load(300, 0.3)
    said = run("record", "--", *command, env=gpus.env | nsys).stderr
    assert next_command(said)[2:] == ["my run.sqlite", "power.parquet"]


def test_nsys_outside(nsys):
    gpus = Gpus()
    command = ["nsys", "profile", "--export", "sqlite", *COMMAND, "record", "--", "true"]
    said = subprocess.run(command, env=environment(**gpus.env, **nsys), capture_output=True, text=True, check=True)
    assert next_command(said.stderr)[2:] == ["report1.sqlite", "power.parquet"]


def test_profile_goes_from_program_to_report(nsys):
    gpus = Gpus()
    done = run("record", "--profile", "nsys", "--", *gpus.load(300, 0.5), env=gpus.env | nsys)
    assert (done.stdout, "stencil" in done.stderr) == ("", True)
    assert Path("power.merged/summary.json").exists()


def test_python_goes_from_program_to_report(nsys, monkeypatch):
    gpus, said = Gpus().install(monkeypatch), []
    monkeypatch.setenv("PATH", nsys["PATH"])
    done = tracemerge.record_command(gpus.load(300, 0.5), "run.parquet", profile="nsys", tags={"n": 4}, say=said.append)
    assert (done.path, done.exit_code, done.replay, done.problems) == (Path("run.parquet"), 0, None, ())
    assert [trace.parent.name for trace in done.traces] == ["run.trace"]
    assert (list(done.report.kernels.name), done.report.about["tags"]) == (["stencil"], {"n": "4"})
    assert done.report.folder == Path("run.merged").absolute()
    assert said[0].startswith("GPU 0")
    failed = tracemerge.record_command(["sh", "-c", "exit 3"], tail=0, say=said.append)
    assert (failed.exit_code, failed.report) == (3, None)


@pytest.mark.parametrize("force", [False, True])
def test_a_replay_that_measures_nothing_neither_removes_nor_merges_an_earlier_one(nsys, monkeypatch, force):
    gpu, said = CudaGpu().install(monkeypatch), []
    monkeypatch.setenv("PATH", nsys["PATH"])
    Path("power.replay.parquet").write_text("an hour of replay")
    done = tracemerge.record_command(gpu.load(300, 0.2), profile="nsys", replay=True, force=force, say=said.append)
    assert Path("power.replay.parquet").read_text() == "an hour of replay"
    assert done.replay is None and done.problems[0].startswith("Nothing was measured")
    assert {given.format for given in done.report.inputs} == {"nsys", "recording"}
    assert any("so this replay is power.replay.2.parquet" in line for line in said) != force


def test_the_csv_cannot_take_the_recording_s_place():
    assert "would replace the recording" in refusal("record", "--csv", "power.parquet", "true", env=Gpus().env)
    assert not Path("power.parquet").exists()
