"""A gate passes only on sound, like runs, and only if neither the GPUs' energy nor the node's rose."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

import tracemerge
from tests.support import FIXTURES, codes, printed, row
from tests.support.files import EPOCH_NS, ns, write_recording
from tests.support.serving import Server, serve
from tests.support.studies import STEP, STEP_J, gated, run_of_steps
from tracemerge import TracemergeError

FORWARD, UPDATE = STEP
LIMITS = ("--per", "step", "--fail-above", 2)


def stored(name, number, steps=(STEP,) * 6, between=(), **options):
    tracemerge.merge(run_of_steps(f"{name}.run", number, steps, between), output=name, **{"step": "step"} | options)
    return name


def recorded(path, number, seconds, keep=lambda times: times < np.inf, hold_after=np.inf, **about):
    """A program that draws 200 W and then 400 W, for half of its time each."""
    epoch, times = EPOCH_NS + number * 10**11, np.arange(-1, seconds + 1, 0.02)
    watts = np.where(times < seconds / 2, 200, 400) + np.random.default_rng(number).normal(0, 1, len(times))
    watts[times > hold_after] = 200
    series = {(0, "power_sample"): (times[keep(times)], watts[keep(times)])}
    return write_recording(series, path, epoch_ns=epoch, runs=[[epoch, epoch + ns(seconds)]], **about)


@pytest.mark.parametrize(
    ("other", "arguments", "said"),
    [
        ({"step": None}, ("--work", "tokens=8", "--per", "tokens"), "A: the steps, B: a device trace"),
        ({"step": "forward"}, ("--per", "step"), "ranges that are their steps (A: step, B: forward)"),
        ({"steps": [[FORWARD]] * 6, "between": [UPDATE]}, ("--per", "step"), "the work between steps"),
    ],
)
def test_runs_whose_steps_are_counted_otherwise_show_no_saving(capsys, other, arguments, said):
    status, output = gated(capsys, stored("a", 0), stored("b", 1, **other), *arguments, "--fail-above", 2)
    assert (status, output.startswith("Cannot tell"), said in output) == (3, True, True)


def test_a_warm_up_that_only_one_side_skips_is_no_saving(capsys):
    steps = [[("forward", "gemm", 0.6, 400)], *[STEP] * 5]
    status, output = gated(capsys, stored("a", 0, steps), stored("b", 1, steps, skip=1), *LIMITS)
    assert status == 3 and "Merge all with --skip 1" in output
    assert gated(capsys, stored("c", 2), "b", *LIMITS)[0] == 0  # it had none to skip


def test_one_run_on_both_sides_passes_no_gate(capsys):
    stored("a", 0, work={"tokens": 100})
    tracemerge.merge("a.run", step="step", work={"tokens": 200}, output="b")
    for b in ("a", "b"):
        status, output = gated(capsys, "a", b, "--per", "tokens", "--fail-above", 2)
        assert status == 3 and "is a run that A has too" in output


def test_one_stall_does_not_let_a_rise_through(capsys):
    slower = (("forward", "gemm", 0.22, 400), UPDATE)
    steps = [*[slower] * 7, (("load", None, 2, 0), *slower)]
    status, output = gated(capsys, stored("a", 0), stored("b", 1, steps), *LIMITS)
    assert status == 3 and re.search(
        r"without the outlying steps, GPU energy per step rose by (7\.[89]|8\.[0-2])%", output
    )


def test_a_costlier_checkpoint_fails_the_gate_and_a_single_stall_does_not(capsys):
    def steps(save_s):
        return [*[STEP] * 7, (*STEP, ("save", None, save_s, 0))]

    a = stored("a", 0, steps(0.5) * 2)
    assert gated(capsys, a, stored("b", 1, steps(1.5) * 2), *LIMITS)[0] == 3
    assert gated(capsys, stored("c", 2), stored("d", 3, steps(1.5)), *LIMITS)[0] == 0


@pytest.mark.parametrize(
    ("fault", "code"),
    [
        ({"hold_after": 8}, "frozen_sensor"),
        ({"keep": lambda times: times < 4}, "gap"),
        ({"keep": lambda times: times > 17}, "gap"),
        ({"keep": lambda times: (times < 5) | (times > 15)}, "gap"),
        ({"warnings": [{"code": "duration_reached", "message": "Stopped."}]}, "duration_reached"),
        ({"warnings": [{"code": "sensor_failed", "message": "It hung."}]}, "sensor_failed"),
    ],
)
def test_a_faulty_recording_passes_no_limit_even_if_both_sides_have_the_fault(capsys, fault, code):
    status, output = gated(capsys, recorded("sound.parquet", 0, 20), "--budget", 7000)
    assert status == 0 and "J per run is within the budget of 7,000 J for GPU energy" in output
    a, b = recorded("a.parquet", 1, 20, **fault), recorded("b.parquet", 2, 20, **fault)
    status, output = gated(capsys, b, "--budget", 7000)
    assert status == 3 and f"incomplete or disturbed run ({code})" in output
    assert gated(capsys, a, b, "--fail-above", 2)[0] == 3


def test_a_budget_is_not_checked_on_a_recording_of_part_of_a_load_and_its_warnings_show(capsys):
    served = serve(Server(2048), seconds=6, users=8, prompt=(500, 0), output=(60, 0))
    ((key, (times, watts)),) = served.readings.items()
    recording = write_recording({key: (times[times < 2], watts[times < 2])})
    tracemerge.merge(recording, served.csv("log.csv"), output="out")
    status, output = gated(capsys, "out", "--budget", 1e6)
    assert status == 3 and "warning [" in output


def test_a_gate_does_not_pass_on_a_recording_that_has_a_successor(capsys):
    recorded("power.parquet", 0, 2), recorded("power.2.parquet", 1, 2)
    status, output = gated(capsys, "power.parquet", "power.2.parquet", "--fail-above", 2)
    assert status == 0 and "newer" not in output
    recorded("power.3.parquet", 2, 6)
    status, output = gated(capsys, "power.parquet", "power.2.parquet", "--fail-above", 2)
    assert status == 3 and "power.3.parquet" in output


@pytest.mark.parametrize("damaged", [False, True])
def test_a_gate_does_not_pass_on_the_runs_that_survived(capsys, damaged):
    Path("b").mkdir()
    recorded("b/good.parquet", 1, 2)
    bad = recorded("b/bad.parquet", 2, 2, exit_code=137)
    if damaged:
        bad.write_bytes(bad.read_bytes()[:200])
    status, output = gated(capsys, recorded("a.parquet", 0, 2), "b", "--fail-above", 2)
    assert status == 3 and "some of B's runs failed" in output


def test_options_that_cannot_apply_to_a_stored_result_are_refused():
    steps = [[("forward", "gemm", 0.6, 400)], *[STEP] * 3]
    a, b = stored("a", 0, steps), stored("b", 1, steps)
    for option, value in (("skip", 1), ("step", "forward")):
        for call in (tracemerge.diff, tracemerge.compare):
            for runs in ((a, b), map(tracemerge.load, (a, b))):
                with pytest.raises(TracemergeError, match=f"--{option} {value} cannot apply to"):
                    call(*runs, per="step", **{option: value})
    assert tracemerge.diff(a, b, per="step", step="step", skip=0).rows.a_cost_j[0] == pytest.approx(135, rel=0.01)
    # Where the inputs lie beside the result, they are merged as asked.
    assert tracemerge.diff("a*", "b*", per="step", skip=1).rows.a_cost_j[0] == pytest.approx(STEP_J, rel=0.01)
    with pytest.raises(TracemergeError, match="--skip cannot apply to whole runs"):
        tracemerge.diff("a.run", "b.run", step="step", skip=1)
    Path("t.csv").write_text("mhz,time_s,energy_j\n800,2,400\n1000,1.5,345\n")
    with pytest.raises(TracemergeError, match="leave out --work"):
        tracemerge.compare("t.csv", work={"tokens": 5})


def test_a_saving_on_the_gpu_that_the_node_loses_is_said_first_and_fails_the_gate(capsys):
    warm_up = [("load", None, 2, 0), FORWARD]
    a = run_of_steps("a", 0, [warm_up, *[STEP] * 5], rest_w=500)
    b = run_of_steps("b", 1, [warm_up, *[[("forward", "gemm", 0.4, 225)]] * 5], rest_w=500)
    counted = ("--per", "step", "--skip", 1)
    status, output = gated(capsys, a, b, *counted, "--fail-above", 2)
    assert output.startswith("The node and its GPUs disagree. B uses less energy per step than A on its GPUs: -10")
    assert status == 3 and "but it uses more on the whole node: +1" in output.splitlines()[0]
    node = row(json.loads(printed("diff", a, b, *counted, "--json"))["rows"], "node")
    assert (node["a_cost_j"], node["b_cost_j"]) == pytest.approx((100 + 150, 90 + 200), rel=0.01)
    assert gated(capsys, a, b, *counted, "--fail-above", 2, "--scope", "gpu")[0] == 0
    status, output = gated(capsys, b, *counted, "--budget", 200)
    assert status == 0 and "The whole node used 2" in output
    assert gated(capsys, b, *counted, "--budget", 200, "--scope", "node")[0] == 3

    Path("a/node.csv").unlink()
    assert "node_unknown" in codes(tracemerge.diff(a, b))
    with pytest.raises(TracemergeError, match="lacks a node's sensor"):
        tracemerge.diff(a, b, scope="node")


def test_a_merge_and_its_methods_give_the_node_beside_the_gpu():
    shown = printed("merge", run_of_steps("a", 0, [STEP] * 5, rest_w=500), "-o", "out")
    totals = tracemerge.load("out").sensors.set_index("kind")
    assert totals.in_trace_j["node"] - totals.in_trace_j["gpu"] == pytest.approx(500 * totals.traced_s["gpu"], rel=0.02)
    joules = re.search(r"Node energy: ([\d,]+) J", shown)[1].replace(",", "")
    assert float(joules) == pytest.approx(totals.in_trace_j["node"], rel=0.01)
    printed("report", "out", "--paper", "paper")
    methods = " ".join(Path("paper/methods.txt").read_text().split())
    assert (
        "whole node's energy was read from the meter “node" in methods and "one reading per 20 ms), and incl" in methods
    )


def test_a_jump_in_the_clock_of_crays_meters_is_no_peak():
    node = tracemerge.merge(FIXTURES / "cray-0.1.0.parquet").sensors.set_index("id").loc["cray:node"]
    assert node.peak_w == pytest.approx(760, rel=0.02)
