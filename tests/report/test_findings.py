from dataclasses import replace

import pandas as pd
import pytest

import tracemerge
from tests.support import FIXTURES, codes
from tests.support.programs import fleet, training
from tests.support.queues import merged
from tests.support.reports import findings
from tests.support.results import numbers
from tests.support.simulation import IDLE_W, simulate


def about(result, words):
    (found,) = [sentence for sentence in findings(result) if words in sentence]
    return found


def test_findings_name_the_consumers_with_their_true_figures():
    result = tracemerge.merge(*training(), step="step", skip=2, work={"tokens": 10**6})
    gemm, nccl, load = 0.2 * (IDLE_W + 400), 0.1 * (IDLE_W + 60), 0.15 * IDLE_W

    region = about(result, "costliest region")
    assert region.startswith("Within “step”, the costliest region is “solve”")
    assert numbers(region)[1] == pytest.approx(8 * gemm, rel=0.01)
    assert numbers(about(result, "costliest kernel is “gemm”"))[1] == pytest.approx(8 * gemm, rel=0.01)
    assert numbers(about(result, "waited most in “step > load”"))[2] == pytest.approx(8 * load, rel=0.03)
    assert numbers(about(result, "Communication"))[0] == pytest.approx(8 * nccl, rel=0.03)
    step, token = (numbers(line)[0] for line in repr(result).splitlines() if line.startswith("Per "))
    assert step == pytest.approx(gemm + nccl + load, rel=0.01) and "6 traced steps after 2 of warm-up" in repr(result)
    assert token == step and " µJ (over 6,000,000" in repr(result)
    assert not any(word in " ".join(findings(result)) for word in ("unequal", "throttled", "cap", "does not show"))


def test_kernels_that_the_sensor_cannot_separate_are_not_ranked():
    rows = [("ab"[n % 2], 0.3 + n / 1000, 0.301 + n / 1000, 200 + 100 * (n % 2), 0) for n in range(2000)]
    result = tracemerge.merge(*simulate(rows, 2.6, noise_w=2.0).write())
    assert "cannot tell which region costs most" in about(result, "“do_a”")
    assert "may be" in about(result, "costliest kernel")
    assert not any("poor guide" in sentence for sentence in findings(result))


def test_one_slow_call_is_not_where_the_gpu_waits():
    def step(machine, number):
        with machine.range("load"):
            machine.work(0.8 if number == 0 else 0.001)
        machine.launch("solve", 0.05)
        machine.synchronize()

    said = about(merged(step), "Idle time")
    assert "A single call of “step > load”" in said and "waited" not in said


def test_time_is_no_poor_guide_at_the_power_cap():
    result = tracemerge.merge(FIXTURES / "replay")
    assert "power_cap" in codes(result) and about(result, "Kernels differ in power")
    assert not any("poor guide" in sentence for sentence in findings(result))


def test_a_rank_with_more_work_is_named():
    sentence = about(fleet(solve_s=0.4), "unequal")
    assert "on node3" in sentence and "ran for 2 s, against 1.2 s" in sentence
    assert "gain may" not in sentence


def test_a_small_difference_between_gpus_may_be_their_gain():
    assert "gain may be off by 5%" in about(fleet(solve_w=460), "on node3")


def test_equal_ranks_are_no_finding():
    assert not any("unequal" in sentence for sentence in findings(fleet()))


def test_throttling_and_waiting_in_a_library():
    result = tracemerge.merge(*training(steps=4))
    waits = result.groups[:1].assign(by="library", name="MPI", idle_j=50.0)
    result = replace(result, groups=pd.concat([result.groups, waits]))
    assert numbers(about(result, "inside MPI"))[0] == 50
    for capped_s, words in ((1.1, "at its power cap"), (0.0, "throttled")):
        sensors = result.sensors.assign(throttled_s=1.1, power_capped_s=capped_s)
        assert about(replace(result, sensors=sensors), words).endswith("for 1.1 s of 2.2 s (50%).")


def test_one_input_alone_claims_only_what_it_knows():
    trace, recording = training()
    timed, measured = tracemerge.merge(trace), tracemerge.merge(recording)
    assert "1.6 s in 8 calls" in about(timed, "“gemm”")
    assert not any(" J" in sentence for sentence in findings(timed))
    energy = repr(measured).partition("GPU energy:")[2]
    assert numbers(energy)[0] == pytest.approx(measured.sensors.measured_j[0], rel=0.005) and not findings(measured)
