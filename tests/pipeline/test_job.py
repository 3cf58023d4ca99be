"""What concerns a job as a whole: its regions, intervals, accounting, ranks and duration, and its GPUs' state."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

import tracemerge
from tests.support import codes, fleet, printed, row
from tests.support.files import EPOCH_NS, Nsys, write_recording
from tracemerge.formats import marks
from tracemerge.model.errors import TracemergeError

EPOCH_S = EPOCH_NS / 1e9
TIMES = np.arange(500) / 50


def hosts(count=2, **about):
    """Hosts that draw 100 W, and 300 W from 4 s to 6 s."""
    Path("job").mkdir()
    for n in range(count):
        watts = np.where((TIMES >= 4) & (TIMES < 6), 300, 100)
        write_recording({(n, "power_sample"): (TIMES, watts)}, f"job/node{n}.parquet", f"node{n}", **about)


def test_the_batch_scripts_marks_hold_for_every_host():
    hosts()
    printed("mark", "start", "never stopped", "--job", "job")
    solve = marks.ShellMark("solve", 1, EPOCH_NS + 4 * 10**9, EPOCH_NS + 6 * 10**9)
    with Path("job/job.marks").open("a") as file:
        file.write("\n" + json.dumps({"format": marks.FORMAT, **solve._asdict()}))
    result = tracemerge.merge("job", jobs=1)
    assert (list(result.regions.name), codes(result).count("unclosed_ranges")) == (["solve"], 1)
    assert result.regions.energy_j[0] == pytest.approx(1200, rel=0.02)


def test_one_ranks_regions_can_hold_for_every_host():
    fleet.recording(0), fleet.recording(1), fleet.trace(0)
    Nsys(2.9, host="node1", gpus=(1,)).kernel("k", 1, 2).write("job/rank1.sqlite")
    own, shared = (tracemerge.merge("job", job_regions=given, jobs=1) for given in (False, True))
    assert row(own.regions, "solve")["energy_j"] == pytest.approx(fleet.joules(0), rel=0.01)
    assert list(shared.regions.path) == [("solve",)]
    assert shared.regions.energy_j[0] == pytest.approx(fleet.joules(0, 1), rel=0.01)
    assert sorted(own.processes["rank"]) == [0, 1]  # the second from its file's name
    assert len(shared.inputs) == 4


def test_the_energy_of_intervals():
    hosts()
    absolute = f"solve={EPOCH_S + 4},{np.datetime64(EPOCH_NS + 6 * 10**9, 'ns').astype('M8[s]')}Z"
    shown = printed(
        "merge", "job", "--jobs=1", "--between=1,3", "--between", absolute, "--between=late=9,19", "-o", "out"
    )
    result = tracemerge.load("out")
    level, solve, late = result.about["intervals"]
    assert [one["energy_j"] for one in (level, solve, late)] == pytest.approx([400, 1200, 200], rel=0.03)
    assert (level["edge_j"], solve["edge_j"] > abs(solve["energy_j"] - 1200)) == (0, True)
    assert (late["coverage"], codes(result).count("interval_uncovered")) == (pytest.approx(0.1, abs=0.01), 1)
    assert re.search(r"Interval 1 to 3, 2 GPU sensors: 400(\.0)? J in 2 s, 200(\.0)? W summed\.\n", shown)
    assert "Interval solve" in Path("out/report.html").read_text()


@pytest.mark.parametrize("ends", [(3, 1), (1,), ("x", 2), ("2026-01-31T13:45:00", 2), (1, EPOCH_S), (1, float("nan"))])
def test_an_unclear_interval_is_refused(ends):
    with pytest.raises(TracemergeError, match="--between"):
        tracemerge.merge("absent", between={"a": ends})


@pytest.mark.parametrize(
    "content",
    [
        "JobIDRaw|ElapsedRaw|NNodes|ConsumedEnergyRaw\n6|5|1|9\n7|20|3|10000\n7.batch|20|1|3000\n",
        "JobID           Elapsed   NNodes ConsumedEnergy \n------------ ---------- -------- -------------- \n"
        "7              00:00:20        3         10.00K \n7.0            00:00:10        2                \n",
    ],
)
def test_our_total_stands_beside_slurms(content):
    hosts(job="7")
    Path("job/sacct.txt").write_text(content)
    shown = " ".join(printed("merge", "job", "--jobs=1", "-o", "out").split())
    found = tracemerge.load("out").about["accounting"]
    parts = {"gpu": 2800, "cpu": 0, "memory": 0, "rest_of_nodes": 0, "unrecorded_time": 2800, "unrecorded_nodes": 2800}
    assert (found["parts_j"], found["unexplained_j"]) == (pytest.approx(parts, rel=0.01), pytest.approx(1600, rel=0.03))
    assert re.search(r"job 7 .*Slurm counts 10,?000 J in 20 s for job 7.*for 1 node with no readings", shown)


def test_another_jobs_accounting_is_not_used():
    hosts(1, job="7")
    Path("job/sacct.txt").write_text("JobID|ConsumedEnergyRaw|Start|End\n8|900|1|2\n")
    result = tracemerge.merge("job")
    assert ("accounting" in result.about, "job_unknown" in codes(result), len(result.kernels)) == (False, True, 0)


def test_the_terminal_and_the_page_give_a_fleet_one_duration_and_say_whose_watts():
    fleet.recording(0), fleet.trace(0)
    later = EPOCH_NS + 9 * 10**9
    write_recording({(1, "power_sample"): (TIMES[:150], 100)}, "job/node1.parquet", "node1", later)
    fleet.trace(1, epoch_ns=later)
    shown, page = printed("merge", "job", "--jobs=1", "-o", "out"), Path("out/report.html").read_text()
    for words in ("11.9 s", "at most 2.9 s on one host"):
        assert words in shown and words in page
    assert "W/GPU" in shown


def test_utilisation_and_temperature():
    state = {(0, "utilization"): (TIMES[::25], np.where(TIMES[::25] < 5, 0.2, 0.8))}
    state[0, "temperature"] = TIMES[::25], 40 + 2 * TIMES[::25]
    write_recording({(0, "power_sample"): (TIMES, 100), **state}, runs=[[EPOCH_NS + 2 * 10**9, EPOCH_NS + 8 * 10**9]])
    shown = printed("merge", "power.parquet", "-o", "out", "--full")
    assert "Utilisation 52% (peak 80%), temperature 50 °C (start 44, peak 56)" in shown
    assert "Peak utilisation" in Path("out/report.html").read_text()
    power = tracemerge.load("out").power
    assert (power.utilization.max(), power.temperature_c.min()) == (0.8, pytest.approx(40))
