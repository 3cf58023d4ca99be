import os
import random
import resource
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

import tracemerge
from tests.support import ROOT, codes, run, said
from tests.support.gpus import Gpus
from tests.support.processes import recorder, until, waiter
from tests.support.reading import integral, read, series
from tracemerge.formats import journal
from tracemerge.recorder import naming

MARKING = """
import os, time, tracemerge
with tracemerge.region("first"):
    time.sleep(0.1)
with tracemerge.region("second"):
    open("go.ready", "w").close()
    while not os.path.exists("go"):
        time.sleep(0.05)
open("go.done", "w").close()
"""


@pytest.mark.parametrize("output", ["power.parquet", "run/"])
@pytest.mark.parametrize("kill", [os.kill, os.killpg])
def test_a_killed_recorder_leaves_a_recording_that_merges(kill, output):
    gpus = Gpus(watts=250)
    with recorder("-o", output, "--", sys.executable, "-c", MARKING, env=gpus.env) as process:
        until(Path("go.ready").exists)
        time.sleep(random.Random(kill.__name__ + output).uniform(1, 3))
        kill(process.pid, signal.SIGKILL)
        killed_ns = time.time_ns()
        process.wait()
        Path("go").touch()
        if kill is os.kill:
            until(Path("go.done").exists)  # the program lives on
    (path,) = Path().glob("**/*.parquet")
    recording, result = read(path), tracemerge.merge(output)
    times, watts = series(recording, "power_sample")
    assert killed_ns - times[-1] < 2e9
    assert integral(times, watts) == pytest.approx(gpus.joules(times[0], times[-1]), rel=0.01)
    assert "recording_cut_short" in codes(result)
    assert set(result.regions.name) == {"first", "second"}


def test_a_full_disk_stops_neither_the_program_nor_the_merge():
    def small_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))

    env = Gpus().env | {"PYTHONDONTWRITEBYTECODE": "1"}  # or Python would store bytecode that is cut short
    with recorder("--", *waiter(), env=env, preexec_fn=small_files) as process:
        until(lambda: Path("go.ready").exists() and Path("power.parquet").stat().st_size == 3000)
        Path("go").touch()
        assert process.wait() == 0
        assert "merges as it is" in process.stderr.read()
    assert Path("go.done").exists()
    assert not list(Path().glob(".*partial"))
    result = tracemerge.merge("power.parquet")
    assert "recording_cut_short" in codes(result)
    assert result.sensors.measured_j.item() > 0


@pytest.mark.parametrize(
    ("failure", "reason"),
    [
        ("raise MemoryError", "out of memory"),
        ("import os; os.kill(os.getpid(), 9)", "its process was ended by signal 9"),
    ],
)
def test_packing_that_runs_out_of_memory_costs_neither_the_status_nor_a_reading(failure, reason):
    Path("broken").mkdir()
    Path("broken/pyarrow.py").write_text(failure)
    env = Gpus().env | {"PYTHONPATH": f"{ROOT}:{Path('broken').absolute()}"}
    Path("go").touch()
    done = run("record", "--tail=0", "--", sys.executable, "-c", MARKING, env=env)
    assert f"could not be packed into Parquet ({reason}). It merges as it is." in done.stderr
    assert not list(Path().glob(".*partial"))
    result = tracemerge.merge("power.parquet")
    assert set(result.regions.name) == {"first", "second"}
    assert "recording_cut_short" not in codes(result)


def test_a_limit_on_memory_that_the_program_fits_in_keeps_its_status():
    def little_memory():
        resource.setrlimit(resource.RLIMIT_AS, (100 << 20, 100 << 20))

    done = run("record", "--tail=0", "--", "sleep", "0.3", env=Gpus().env, preexec_fn=little_memory)
    assert "merges as it is" in done.stderr
    assert tracemerge.merge("power.parquet").sensors.program_j.item() == pytest.approx(30, rel=0.5)


@pytest.mark.parametrize("output", ["power.parquet", "run/"])
def test_a_crash_in_the_driver_costs_the_program_nothing(output):
    gpus = Gpus()
    program = ["sh", "-c", f"{waiter()[-1]}; exit 5"]
    with recorder("-o", output, "--", *program, env=gpus.env) as process:
        until(Path("go.ready").exists)
        time.sleep(0.6)
        gpus.set(crash="all")
        time.sleep(1)
        Path("go").touch()
        until(Path("go.done").exists)
        if output == "run/":  # a launcher would end the whole job if it saw this rank die
            assert process.wait() == 5
    assert set(codes(tracemerge.merge(output))) & {"recording_cut_short", "sensor_failed"}


def test_a_recording_that_is_deleted_midway_does_not_hide_the_programs_status():
    with recorder("--", "sh", "-c", "rm power.parquet; exit 3", env=Gpus().env, stdout=subprocess.PIPE) as process:
        assert process.wait() == 3
        assert "was lost" in process.stderr.read()


def test_forced_recordings_that_overlap_are_both_kept():
    gpus = Gpus(watts=250)
    Path("power.parquet").write_text("older")
    with recorder("--force", "--tail=0", "--", sys.executable, "-c", MARKING, env=gpus.env) as first:
        until(Path("go.ready").exists)
        second = gpus.record("--force", "--tail=0", "sleep", "0.3")
        Path("go").touch()
        assert first.wait() == 0
    assert "still being recorded, so this recording is power.2.parquet" in second.stderr
    for name, marked in (("power.parquet", {"first", "second"}), ("power.2.parquet", set())):
        recording = read(name)
        assert (set(recording.ranges.name), codes(recording)) == (marked, [])
        assert np.median(series(recording, "power_sample")[1]) == pytest.approx(250, rel=0.01)
    assert not list(Path().glob(".*power*"))


@pytest.mark.parametrize("output", ["power.parquet", "run/"])
def test_forced_runs_that_are_killed_lose_no_older_recording(output):
    gpus = Gpus()
    gpus.record("-o", output, "--tail=0", "true")
    (path,) = Path().glob("**/*.parquet")
    good = path.read_bytes()
    for _ in range(2):
        with recorder("--force", "-o", output, "--", sys.executable, "-c", MARKING, env=gpus.env):
            until(lambda: Path("go.ready").exists() and journal.notes_of(path).get("series"))
        Path("go.ready").unlink()
    assert run("record", "--force", "-o", output, "--", "./absent", env=gpus.env, check=False).returncode == 127
    kept, killed = path.with_name(f".{path.name}.replaced"), read(path)
    assert (kept.read_bytes(), read(kept).about["command"]) == (good, ["true"])
    assert kept.name in said(killed, "recording_cut_short")[0]
    assert set(killed.ranges.name) == set(read(f"{kept}.2").ranges.name) == {"first", "second"}
    path.unlink()
    gpus.record("-o", output, "--tail=0", "true")
    assert kept.exists()  # nothing was forced
    gpus.record("--force", "-o", output, "--tail=0", "true")
    assert not list(path.parent.glob(".*parquet*"))


def test_force_leaves_a_journal_that_another_host_still_writes():
    path = Path("power.parquet")
    path.write_bytes(journal.HEAD)
    writer = journal.Writer(path)
    writer.note(host="elsewhere")
    writer.close()
    with ExitStack() as held:
        assert naming.create(path, True, held) == Path("power.2.parquet")
        os.utime(path, (0, 0))
        assert naming.create(path, True, held) == path
