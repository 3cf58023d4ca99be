"""A verdict compares like with like."""

import json
import shutil
import sys
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest

import tracemerge
from tests.support import codes, printed, row, said
from tests.support.files import EPOCH_NS, Nsys, ns, write_recording
from tests.support.serving import Server, serve
from tests.support.simulation import IDLE_W, simulate
from tracemerge import TracemergeError
from tracemerge.cli import main
from tracemerge.model.errors import Caveat
from tracemerge.report import compare
from tracemerge.report.render.text import markdown
from tracemerge.study.gate import Gate


def stepping(folder, number, steps=10, watts=400, step_s=0.3, gpus=(0,), host="node0", region="step", **about):
    """After 1 s of start-up, each step runs one kernel on each GPU. Returns the trace and the recordings."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    epoch, edges = EPOCH_NS + number * 60 * 10**9, np.round(1 + step_s * np.arange(steps + 1), 4)
    rows = [("gemm", start, end, watts - IDLE_W, 0) for start, end in pairwise(edges)]
    trace, files = Nsys(edges[-1] + 0.1, host, gpus, epoch), []
    for _, start, end, *_ in rows:
        for device in range(len(gpus)):
            trace.kernel("gemm", start, end, device=device)
        if region:
            trace.range(region, start, end)
    for gpu in gpus:
        sensor = simulate(rows, edges[-1] + 0.1, np.random.default_rng(number), noise_w=1)
        files.append(sensor.recording(f"{folder}/{host}-{gpu}.parquet", gpu, host=host, epoch_ns=epoch, **about))
    return trace.write(f"{folder}/{host}.sqlite"), *files


def passes(found, fail_above=2, budget_j=None):
    return all(finding.passes for finding in Gate(fail_above, budget_j).judge(found))


def failed_gate(capsys, *arguments):
    with patch.object(sys, "argv", ["tracemerge", "diff", *arguments]), pytest.raises(SystemExit, match=r"^3$"):
        main()
    return capsys.readouterr()


def assert_no_verdict(found, *words):
    assert set(found.rows.verdict) == {"cannot tell"} and not passes(found)
    assert all(word in said(found, "unlike_runs")[0] for word in (*words, "--per"))


def test_fewer_and_costlier_steps_fail_the_gate_and_the_budget(capsys):
    tracemerge.merge(*stepping("before", 0), step="step", skip=1, work={"tokens": 100}, output="a")
    tracemerge.merge(*stepping("after", 1, 6, 484), step="step", skip=1, work={"tokens": 100}, output="b")
    shown = failed_gate(capsys, "a", "b", "--fail-above", "2")
    assert shown.out.startswith("Cannot tell") and "steps (A: 10, B: 6)" in shown.err and "--per tokens" in shown.err
    for unit, count in (("step", 1), ("tokens", 100)):
        found = tracemerge.diff("a", "b", per=unit)
        rows = found.rows[found.rows.name != "(remainder)"]
        assert list(rows.a_cost_j) == pytest.approx([120 / count] * 4, rel=0.01)
        assert list(rows.change_percent) == pytest.approx([21] * 4, abs=0.5)
        assert found.rows.a_cost_j[0] == tracemerge.load("a").per_unit.set_index("unit").energy_j[unit]
        assert (passes(found), passes(found, 25)) == (False, True)
        assert [passes(found, None, joules / count) for joules in (140, 150)] == [False, True]
    assert_no_verdict(tracemerge.diff("a", "b", per="run"), "tokens (A: 1,000, B: 600)")
    assert json.loads(printed("diff", "a", "b", "--per", "step", "--json"))["covers"] == ["steps"]
    assert "per step is over the budget of 140 J" in failed_gate(capsys, "b", "--per", "step", "--budget", "140").err
    with pytest.raises(TracemergeError, match=r"It counts step, tokens\. Give --work images=N"):
        tracemerge.diff("a", "b", per="images")


@pytest.mark.parametrize("region", ["step", "advance", None])
def test_less_work_shows_without_stated_steps(region):
    a, b = (
        tracemerge.merge(*stepping(n, k, steps, region=region)) for k, (n, steps) in enumerate([("a", 10), ("b", 7)])
    )
    assert_no_verdict(tracemerge.diff(a, b), f"'{region}'" if region else "main kernels", "(A: 10, B: 7)")
    same_job = tracemerge.diff(a, b, per="run")
    assert (same_job.rows.verdict[0], same_job.rows.change_j[0]) == ("less", pytest.approx(-360, rel=0.02))


def test_smaller_steps_are_no_saving_per_step():
    stepping("a", 0, tags={"batch": "32"})
    stepping("b", 1, step_s=0.2, tags={"batch": "16"})
    counted = {"step": "step", "work": {"samples": "{batch}"}}
    assert_no_verdict(tracemerge.diff("a", "b", per="step", **counted), "samples in a step (A: 32, B: 16)")
    total = row(tracemerge.diff("a", "b", per="samples", **counted).rows, "total")
    assert (total["verdict"], total["b_cost_j"]) == ("more", pytest.approx(5, rel=0.01))


def test_a_lost_host_gpu_or_trace_is_no_saving():
    first, second = stepping("a", 0), stepping("a", 0, host="node1", gpus=(1, 2))
    whole, one_host, two_gpus = (tracemerge.merge(*files, step="step") for files in (first + second, first, second))
    for per in (None, "step"):
        assert_no_verdict(tracemerge.diff(whole, one_host, per=per), "hosts (A: 2, B: 1)")
        assert_no_verdict(tracemerge.diff(two_gpus, one_host, per=per), "GPUs (A: 2, B: 1)")
    assert not passes(tracemerge.diff(one_host, first[1]))


def test_rows_per_step_add_up_over_hosts_and_gpus():
    a, b = (
        tracemerge.merge(
            *stepping(n, k, watts=w), *stepping(n, k, watts=w, host="node1", gpus=(1, 2)), step="step", skip=4
        )
        for k, (n, w) in enumerate([("a", 400), ("b", 300)])
    )
    rows = tracemerge.diff(a, b, per="step").rows.query("name != '(remainder)'")
    assert list(rows.change_j) == pytest.approx([-3 * 0.3 * 100] * 4, rel=0.02)


def test_spans_and_launches_are_compared_only_in_total():
    traced, (_, recording) = tracemerge.merge(*stepping("a", 0), step="step"), stepping("b", 1, watts=300)
    marks = Nsys(4.1, epoch_ns=EPOCH_NS + 60 * 10**9)
    for start in np.round(1 + 0.3 * np.arange(10), 4):
        marks.range("step", start, round(start + 0.3, 4))
    found = tracemerge.diff(traced, tracemerge.merge(marks.write("marks.sqlite"), recording, step="step"), per="step")
    assert "mixed_basis" in codes(found) and list(found.rows.change_j) == pytest.approx([-30], rel=0.03)


@pytest.mark.parametrize(
    ("code", "cancels"), [("lost_events", False), ("unexplained_power", True), ("missing_ranks", True)]
)
def test_an_incomplete_run_passes_no_gate_even_per_unit(code, cancels):
    a, b = (
        tracemerge.merge(*stepping(n, k, watts=w), step="step") for k, (n, w) in enumerate([("a", 400), ("b", 300)])
    )
    assert tracemerge.diff(a, b, per="step").rows.verdict[0] == "less"
    cut_a, cut_b = (replace(result, warnings=(Caveat(code, "Lost."),)) for result in (a, b))
    for per in ("step", "run"):
        assert_no_verdict(tracemerge.diff(a, cut_b, per=per), "B is incomplete", code)
    assert_no_verdict(tracemerge.diff(cut_a, b), "A is incomplete")
    both = tracemerge.diff(cut_a, cut_b)
    assert (passes(both), passes(both, None, 1e6)) == (cancels, False)


def test_compare_picks_the_batch_size_per_sample():
    for number, (batch, step_s) in enumerate({16: 0.2, 32: 0.3, 64: 0.7}.items()):
        stepping(f"sweep/{batch}", number, 6, step_s=step_s, tags={"batch": str(batch)})
    results = [tracemerge.merge(f"sweep/{batch}", step="step", skip=1) for batch in (16, 32, 64)]
    work = {"samples": "{batch}"}
    for region in (None, "step"):
        found = tracemerge.compare(*results, region=region, per="samples", work=work)
        assert list(found.settings.energy_j) == pytest.approx([5, 3.75, 4.375], rel=0.01)
        assert found.optima.best[0] == "32"
    found = tracemerge.compare(*results, work=work)
    assert found.optima.best.isna().all() and "--per samples" in said(found, "unlike_runs")[0]
    assert "no setting can be called best" in markdown(compare.describe(found))


def test_compare_leaves_out_a_run_that_lost_a_host_or_events():
    lost = [{"code": "marks_lost", "message": "Lost."}]
    for number, (mode, hosts, watts) in enumerate([("x", 2, 300), ("y", 2, 400), ("y", 1, 400), ("z", 2, 200)]):
        for host in range(hosts):
            about = {"tags": {"mode": mode}, "warnings": lost * (mode == "z")}
            stepping(f"s/{number}", number, 3, watts, gpus=(host,), host=f"node{host}", **about)
    found = tracemerge.compare("s")
    assert list(found.runs.failed[2:]) == ["only 1 of its setting's 2 GPUs", "incomplete or disturbed: marks_lost"]
    assert (found.optima.best[0], "unlike_runs" in codes(found)) == ("x", False)


def test_with_no_trace_merge_and_diff_share_a_total_and_say_what_it_covers():
    Path("a").mkdir()
    Nsys(5).range("solve", 3, 5).write("a/marks.sqlite")
    write_recording(
        {(0, "power"): (np.arange(0, 6, 0.02), 200)}, "a/power.parquet", runs=[[EPOCH_NS + ns(1), EPOCH_NS + ns(5)]]
    )
    merged = printed("merge", "a", "-o", "out")
    shutil.copytree("out", "copy")
    assert "GPU energy: 400 J" in merged
    for shown in (merged, Path("out/report.html").read_text()):
        assert "The whole program, with its start-up, used 800 J in 4 s" in shown
    assert "The total covers the whole program, with its start-up." in printed("diff", "out", "copy")
    assert tracemerge.diff("out", "copy").rows.a_cost_j[0] == pytest.approx(800, rel=0.001)


def test_served_loads_are_compared_by_the_figures_that_merge_gives():
    def load(name, start_up_s, output):
        served = serve(Server(2048), seconds=5, users=8, prompt=(500, 0), output=(output, 0))
        ((key, (times, watts)),) = served.readings.items()
        before = np.arange(-start_up_s, times[0], 0.02)
        series = {key: (np.append(before, times), np.append(IDLE_W + np.arange(len(before)) % 2, watts))}
        return tracemerge.merge(write_recording(series, f"{name}.parquet"), served.csv(f"{name}.csv"))

    slow_start, quick_start, shorter = load("a", 30, 60), load("b", 1, 60), load("c", 1, 40)
    for unit in ("request", "input_token", "output_token"):
        found = tracemerge.diff(slow_start, quick_start, per=unit)
        total, own = found.rows.iloc[0], slow_start.per_unit.set_index("unit").loc[unit]
        assert (total.verdict, found.unlike, total.a_cost_j) == ("cannot tell", (), pytest.approx(own.energy_j))
        assert total.high_j - total.change_j >= own.high_j - own.energy_j
    found = tracemerge.diff(quick_start, shorter, per="request")
    assert found.rows.verdict[0] == "cannot tell" and "differ in output tokens in a request" in found.unlike[0]
