import gzip
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pyarrow.csv
import pytest

import tracemerge
from tests.support import COMMAND, FIXTURES, codes, environment, refusal, row, said
from tests.support.gpus import Gpus
from tests.support.processes import recorder, until, waiter
from tests.support.reading import read_paths, series
from tracemerge.formats import journal, parts, recording
from tracemerge.recorder import packing

STORED = FIXTURES / "formats" / "recording-2"
STEPS = """
import time, tracemerge
with tracemerge.region("all"):
    for step in range(10):
        with tracemerge.region("step"):
            time.sleep(0.25)
"""


def whole(folder):
    (capture,), _ = read_paths(folder)
    return capture


def test_the_files_merge_as_one_run_with_every_reading_once():
    gpus = Gpus(watts=200)
    done = gpus.record("--rotate=1", "-o", "run", "--csv=all.csv", "--", sys.executable, "-c", STEPS)
    files = sorted(Path("run").iterdir())
    assert [parts.number_of(file) for file in files] == [*range(1, len(files) + 1)]
    assert len(files) >= 3
    assert not any(map(journal.is_journal, files))
    assert float(re.search(r"mean (\S+) W", done.stderr)[1]) == pytest.approx(200, rel=0.01)
    assert "no readings" not in done.stderr
    assert done.stderr.endswith("tracemerge merge run/\n")
    capture, result = whole("run"), tracemerge.merge("run")
    assert set(np.diff(series(capture, "power_sample")[0])) == {20_000_000}
    assert len(pyarrow.csv.read_csv("all.csv")) == len(capture.readings)
    assert (codes(capture), result.about["exit_code"], len(result.runs)) == ([], 0, 1)
    assert result.sensors.program_j.item() == pytest.approx(gpus.joules(*capture.about["runs"][0]), rel=0.01)
    assert (row(result.regions, "all")["calls"], row(result.regions, "step")["calls"]) == (1, 10)


def test_writers_that_race_the_packer_lose_and_double_nothing(monkeypatch):
    monkeypatch.setattr(packing, "_SETTLE_S", 0)
    first = Path(parts.first_name("node0", 0))
    journal.marks_folder(first).mkdir()
    journal.start_rotation(first, 0.02)
    seen, counts, until_s = [], {}, time.monotonic() + 1

    def take(part, continued):
        """Stands for packing, which is too slow to race with: what comes later is lost."""
        with part.open("rb") as file:
            seen.extend(recording.blocks_of(recording.opened(part, file)))
        part.unlink()

    def write(name):
        writer, count = journal.Writer(first), 0
        while time.monotonic() < until_s:
            writer.add(name, "power", count, count)
            assert writer.flush() is None
            counts[name] = count = count + 1
        writer.close()

    monkeypatch.setattr(packing, "pack", take)
    packer = packing.PartPacker(first, journal.rotation_of(first))
    threads = [packer, *(threading.Thread(target=write, args=[name]) for name in "abc")]
    for thread in threads:
        thread.start()
    for thread in threads[1:]:
        thread.join()
    packer.stop()
    for part in parts.existing(first):
        take(part, False)
    rows = pyarrow.concat_tables(seen).to_pandas()
    assert len(seen) > 5
    assert {name: sorted(own.value) for name, own in rows.groupby("device", observed=True)} == {
        name: [*range(count)] for name, count in counts.items()
    }


def test_a_folder_merges_while_it_is_recorded_and_after_its_recorder_was_killed():
    with recorder("--rotate=1", "--", *waiter(), env=Gpus(watts=200).env) as process:
        until(lambda: any(not journal.is_journal(path) for path in Path().glob("power/*.00002.parquet")))
        running = tracemerge.merge("power")
        os.killpg(process.pid, signal.SIGKILL)
    for result in (running, tracemerge.merge("power")):
        (sensor,) = result.sensors.itertuples()
        assert codes(result) == ["recording_cut_short"]
        assert sensor.recorded_s > 2
        assert sensor.measured_j / sensor.recorded_s == pytest.approx(200, rel=0.01)


def test_ranks_share_one_rotation():
    command = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", "2", "sh", "-c"]
    command += ['STAND_IN_ONLY=$OMPI_COMM_WORLD_RANK exec "$@"', "sh", *COMMAND, "record", "--rotate=1", "-o", "run"]
    subprocess.run([*command, sys.executable, "-c", STEPS], env=environment(**Gpus(count=2).env), check=True)
    capture = whole("run")
    assert (len(capture.sensors), len(capture.ranges), codes(capture)) == (2, 22, [])
    assert not list(Path("run").glob(".*"))
    for sensor in capture.sensors:
        assert set(np.diff(series(capture, "power_sample", sensor.id)[0])) == {20_000_000}


def test_python_follows_the_energy_through_files_that_were_packed_meanwhile(monkeypatch):
    gpus = Gpus(watts=200).install(monkeypatch)
    with tracemerge.record("run", rotate=1) as recorded:
        start_ns = time.time_ns()
        recorded.energy_j()
        gpus.draw(400)
        until(lambda: any(not journal.is_journal(path) for path in Path("run").glob("*.00002.parquet")))
        true_j = gpus.joules(start_ns, time.time_ns())
        assert recorded.energy_j() == pytest.approx(true_j, rel=0.03)
    assert tracemerge.merge(recorded).sensors.program_j.item() > true_j
    with pytest.raises(tracemerge.TracemergeError, match="has ended"):
        recorded.energy_j()


def test_stored_parts_merge_whole_or_say_what_they_lack():
    first, second, *_, last = files = sorted(STORED.iterdir())
    result = tracemerge.merge(STORED)
    assert (codes(whole(STORED)), row(result.regions, "step")["calls"]) == ([], 10)
    (alone,) = tracemerge.merge(second).sensors.itertuples()
    assert (alone.program_s, alone.program_j) == pytest.approx((1, 200), rel=0.05)
    assert "those after number 2" in said(tracemerge.merge(first, second), "parts_missing")[0]
    assert f"{len(files) - 2} file" in said(tracemerge.merge(first, last), "parts_missing")[0]
    assert "unmeasured_work" not in codes(tracemerge.merge(*files[1:]))


@pytest.mark.parametrize("change", ["renamed", "compressed"])
def test_parts_that_were_renamed_or_compressed_are_still_one_run(change):
    shutil.copytree(STORED, "run")
    first, second, *_ = files = sorted(Path("run").iterdir())
    if change == "renamed":
        for file, name in zip(files, "dbca", strict=True):
            file.rename(f"run/{name}.parquet")
    else:
        for file in (first, second):
            Path(f"{file}.gz").write_bytes(gzip.compress(file.read_bytes()))
        first.unlink()
    found, stored = whole("run"), whole(STORED)
    assert (codes(found), found.about) == ([], stored.about)
    assert found.readings.equals(stored.readings)
    assert found.ranges.equals(stored.ranges)


def test_diff_takes_a_folder_of_parts_for_one_run():
    shutil.copytree(STORED, "a")
    Gpus(watts=100).record("--rotate=1", "-o", "b", "--", sys.executable, "-c", STEPS)
    assert len(tracemerge.diff("a", "b").runs) == 2


def test_a_second_run_in_one_folder_is_pointed_out_and_replaces_nothing():
    gpus = Gpus()
    gpus.record("--rotate=60", "--tail=0", "true")
    assert "is of an earlier run" in gpus.record("--rotate=60", "--tail=0", "true").stderr
    assert len(list(Path("power").iterdir())) == 2


@pytest.mark.parametrize(
    ("options", "cause"),
    [(["-o", "a.parquet"], "Name a folder"), (["--force"], "Leave out --force"), (["--rotate=0.1"], "out of range")],
)
def test_mistakes_are_refused_before_the_program_starts(options, cause):
    assert cause in refusal("record", "--rotate=5", *options, "--", "touch", "ran", env=Gpus().env)
    assert [path.name for path in Path().iterdir()] == [".gpus"]


def test_a_program_that_cannot_start_leaves_no_files():
    assert "Cannot run" in refusal("record", "--rotate=1", "--", "./absent", env=Gpus().env)
    assert not Path("power").exists()
