import json
import shutil
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

import tracemerge
from tests.support import codes, printed, refusal, row, run
from tests.support.attribution import judged
from tests.support.browser import chromium
from tests.support.files import EPOCH_NS, Nsys, ns, write_recording
from tests.support.programs import repetition, solver
from tests.support.simulation import IDLE_W, schedule, simulate
from tracemerge.formats import marks
from tracemerge.readers import nsys
from tracemerge.study.changes import Basis, changes

SAME_GPU = Basis(np.ones((1, 2)), gain_error=0.05)


def test_unchanged_rows_are_rarely_called_different_and_a_change_of_5_percent_is_found():
    """1,000 simulations, each a row. The rows' own errors are those of a resolved kernel on a simulated sensor."""
    rng = np.random.default_rng(0)
    kernel = judged(simulate(schedule(rng, {"a": 300, "b": 120, "c": 30}, 8), 8, noise_w=4)).loc["b"]
    assert kernel.resolved

    def side(factor):
        joules = kernel.energy_j * factor * rng.normal(1, 0.01, 5000)
        figures = {"cost_j": joules, "work_j": joules, "idle_j": np.nan, "time_s": kernel.time_s * factor, "calls": 100}
        paths = [(str(number // 5),) for number in range(5000)]
        noise_j = (kernel.sd_j**2 - kernel.shared_sd_j**2) ** 0.5
        errors = {"noise_sd_j": noise_j, "shared_sd_j": kernel.shared_sd_j, "hidden_sd_j": 0, "spread_sd_j": np.nan}
        return pd.DataFrame(figures | errors | {"self_j": joules, "resolved": True, "path": paths})

    same, more, less = (changes(side(1), side(factor), SAME_GPU).verdict for factor in (1, 1.05, 0.95))
    wrong, found = (same != "cannot tell").mean(), min((more == "more").mean(), (less == "less").mean())
    print(f"called different {wrong:.1%}, found {found:.1%}")
    assert wrong <= 0.06
    assert found >= 0.9


def test_a_change_splits_into_time_and_power_and_regions_count_idle():
    before = tracemerge.merge(*repetition("a", 1, extra="old"))
    after = tracemerge.merge(*repetition("b", 2, solve_s=0.24, solve_w=350, wait_s=0.4, extra="<b>new"))
    found = tracemerge.diff(before, after)
    kernel, wait = row(found.rows, "solver"), row(found.rows, "wait")
    assert kernel["from_time_j"] == pytest.approx(-0.3 * (325 + IDLE_W), rel=0.05)
    assert kernel["from_power_j"] == pytest.approx(1.35 * 50, rel=0.05)
    assert (kernel["verdict"], kernel["spread_known"]) == ("less", False)
    assert (wait["verdict"], wait["b_work_j"]) == ("more", 0)
    assert (wait["change_j"], wait["from_time_j"]) == pytest.approx((IDLE_W, IDLE_W), rel=0.03)
    total = row(found.rows, "total")
    assert total["low_j"] < IDLE_W + 1.2 * (350 + IDLE_W) - 1.5 * (300 + IDLE_W) < total["high_j"]
    kernels = found.rows[found.rows.scope == "kernel"]
    assert [row(kernels, name)["verdict"] for name in ("old", "<b>new")] == ["only in A", "only in B"]
    assert codes(found) == ["spread_unknown"]


def test_the_warnings_of_either_side_are_passed_on():
    doubts = [{"code": "throttled", "message": "Lost."}, {"code": "no_activity", "message": "None."}]
    doubtful, sound = tracemerge.merge(*repetition("a", 1, warnings=doubts)), tracemerge.merge(*repetition("b", 2))
    for found in (tracemerge.diff(doubtful, sound), tracemerge.diff(sound, doubtful)):
        assert codes(found) == ["spread_unknown", "throttled"]


def test_a_side_whose_only_recording_was_cut_short_is_refused():
    killed = tracemerge.merge(*repetition("a", 1, warnings=[{"code": "recording_cut_short", "message": "Killed."}]))
    with pytest.raises(tracemerge.TracemergeError, match=r"Every run of A failed.*cut short"):
        tracemerge.diff(killed, tracemerge.merge(*repetition("b", 2)))


def test_gain_cancels_on_one_gpu_and_not_between_two():
    for number in range(3):
        repetition(f"a/{number}", number)
        repetition(f"same/{number}", 10 + number, solve_w=315)
        repetition(f"other/{number}", 20 + number, solve_w=315, gpu=1)
    same, other = tracemerge.diff("a", "same"), tracemerge.diff("a", "other/*")
    assert (row(same.rows, "solver")["verdict"], same.warnings) == ("more", ())
    assert row(other.rows, "solver")["verdict"] == "cannot tell"
    assert codes(other) == ["different_sensors"]


def test_failed_runs_are_left_out_and_a_merged_run_counts_once():
    tracemerge.merge(*repetition("a/0", 0), output="a/0/power.merged")
    repetition("a/1", 1)
    repetition("a/2", 2, solve_s=0.1, exit_code=1)
    found = tracemerge.diff("a", repetition("b", 3)[1])
    assert found.sources[0] == ("a/0/power.merged", "a/1/power.parquet")
    assert set(codes(found)) == {"run_left_out", "unlike_runs"}


@pytest.mark.parametrize("power", ["recording", "log"])
def test_a_run_that_is_given_twice_in_any_form_counts_once(power):
    sides = []
    for number, name in enumerate("ab"):
        trace, readings = repetition(name, number, solve_w=300 + 8 * number)
        if power == "log":
            rows = pq.read_table(readings).to_pandas().query("signal == 'power_sample'")
            readings = Path(name, "meter.csv")
            pd.DataFrame({"time_ns": rows.time.astype("int64"), "gpu_power_w": rows.value}).to_csv(
                readings, index=False
            )
        result = tracemerge.merge(trace, readings, output=f"{name}.merged")
        shutil.copytree(f"{name}.merged", f"{name}.copy")
        sides.append([result, result, f"{name}.merged", tracemerge.load(f"{name}.merged"), f"{name}.copy"])
        sides[-1] += [readings] * (power == "recording")
    once = tracemerge.diff(sides[0][0], sides[1][0])
    for given in (sides, [side[2:] for side in sides]):
        again = tracemerge.diff(*given)
        pd.testing.assert_frame_equal(again.rows, once.rows)
        assert (again.rows.a_runs[0], again.rows.b_runs[0], "spread_unknown" in codes(again)) == (1, 1, True)


def test_runs_side_by_side_on_other_hosts_count_apart():
    both = [tracemerge.merge(*solver(host=f"node{number}", gpu=number)) for number in range(2)]
    assert tracemerge.diff(both, both[0]).rows.a_runs[0] == 2


def test_the_command_gates_and_writes_every_form(tmp_path):
    name = "<img src=x onerror=alert(1)>"
    for number in range(2):
        repetition(f"a/{number}", number)
        repetition(f"b/{number}", 10 + number, solve_w=360, extra=name)
    done = run("diff", "a", "b", "--fail-above", 5, "-o", "out", check=False)
    assert done.returncode == 3
    assert done.stdout.startswith("B uses more energy than A on its GPUs: +1")
    found = json.loads(printed("diff", "a", "b", "--fail-above", 20, "--json"))
    assert found == json.loads((tmp_path / "out/diff.json").read_text())
    assert row(found["rows"], "solver")["change_percent"] == pytest.approx(6000 / (300 + IDLE_W), abs=1)
    assert "| solver |" in (tmp_path / "out/diff.md").read_text()
    with chromium() as browser:
        page = browser.new_page()
        page.set_content((tmp_path / "out/diff.html").read_text())
        assert name in page.inner_text("main")
        assert not page.locator("img").count()


def test_a_side_with_no_runs_is_refused(tmp_path):
    (tmp_path / "empty").mkdir()
    assert "empty holds no result and no recording" in refusal("diff", "empty", "empty")


def test_each_repeat_is_a_run_with_the_program_s_own_regions():
    def recorded(folder, starts):
        Path(folder).mkdir()
        marks, runs = Nsys(8), [[EPOCH_NS + ns(start), EPOCH_NS + ns(start + 1)] for start in starts]
        for start in starts:
            marks.range("solve", start + 0.2, start + 0.7, pid=start)
        marks.write(f"{folder}/marks.sqlite")
        series = {(0, "power_sample"): (np.arange(0, 8, 0.02), 200)}
        write_recording(series, f"{folder}/power.parquet", runs=runs, repeat=len(starts), tags={"n": str(len(starts))})
        return folder

    rows = tracemerge.diff(recorded("once", [1]), recorded("thrice", [1, 3, 5])).rows
    assert (list(rows.name), rows.b_runs[0]) == (["total", "solve", "(remainder)"], 3)
    assert [*rows.a_cost_j, *rows.b_cost_j] == pytest.approx([200, 100, 100] * 2, rel=0.01)
    settings = tracemerge.compare("once", "thrice", region="solve").settings
    assert [*settings.time_s, *settings.energy_j] == pytest.approx([0.5, 0.5, 100, 100], rel=0.01)


def test_traces_join_the_run_of_their_time_from_folders_below():
    Path("a/traces").mkdir(parents=True)
    for number in (1, 2):
        trace, recording = repetition("new", number)
        trace.rename(f"a/traces/{number}.sqlite")
        recording.rename(f"a/{number}.parquet")
    repetition("new", 3)[0].rename("a/traces/stray.sqlite")
    found = tracemerge.diff("a", None)
    assert (row(found.rows, "solver")["a_runs"], codes(found)) == (2, ["skipped_files"])


def test_each_trace_is_read_once_and_a_jobs_marks_count():
    Path("a").mkdir()
    for path in repetition("new", 0):
        path.rename(f"a/{path.name}")
    start_ns = tracemerge.merge("a").start_ns
    mark = marks.ShellMark("job", 1, start_ns + ns(0.1), start_ns + ns(0.5))
    Path("a/job.marks").write_text(json.dumps({"format": marks.FORMAT, **mark._asdict()}))
    with patch.object(nsys, "read", wraps=nsys.read) as read:
        found = tracemerge.diff("a", None)
    assert read.call_count == 1
    assert "job" in list(found.rows.name)


def test_a_recording_that_ends_early_is_no_saving():
    whole, (trace, recording) = tracemerge.merge(*repetition("a", 1)), repetition("b", 1)
    rows = pq.read_table(recording)
    pq.write_table(rows[: len(rows) // 2], recording)
    rows = tracemerge.diff(whole, tracemerge.merge(trace, recording)).rows
    assert {"total", "solve", "wait", "solver"} <= set(rows.name) and set(rows.verdict) == {"cannot tell"}
