import numpy as np
import pytest

import tracemerge
from tests.support import refusal, row, summary
from tests.support.files import EPOCH_NS, Nsys, ns, write_recording
from tests.support.simulation import IDLE_W, simulate


def training():
    """Six steps of 0.5 s. The host runs ahead of the GPU, and the first step draws more."""
    starts = 0.5 + 0.5 * np.arange(6)
    run = simulate([("k", start + 0.2, start + 0.5, 300 if n == 0 else 200, 0) for n, start in enumerate(starts)], 4)
    trace = Nsys(4)
    for number, start in enumerate(starts):
        trace.range(f"ProfilerStep#{number}", start, start + 0.25).kernel("k", start + 0.2, start + 0.5)
    return trace.write(), run.recording()


def test_steps_partition_the_device_s_time():
    found = summary(*training(), "--step", "ProfilerStep#*", "--skip", "1", "--work", "tokens=1000")
    each = 0.5 * IDLE_W + 0.3 * 200
    step, token = found["per_unit"]
    assert (step["unit"], step["count"], token["unit"], token["count"]) == ("step", 5, "tokens", 5000)
    assert (step["energy_j"], step["idle_j"], step["time_s"]) == pytest.approx((each, 0.2 * IDLE_W, 0.5), rel=0.01)
    assert step["low_j"] < each < step["high_j"]
    assert step["spread_j"] < 1
    assert token["energy_j"] == pytest.approx(each / 1000, rel=0.01)
    assert [step["skipped"] for step in found["steps"]] == [True] + [False] * 5
    assert found["steps"][0]["energy_j"] == pytest.approx(0.3 * (300 + IDLE_W), rel=0.01)


def test_work_without_steps_is_for_the_whole_traced_time():
    result = tracemerge.merge(*training(), work={"cells": 10})
    assert result.per_unit.energy_j[0] == pytest.approx((4 * IDLE_W + 0.3 * 1300) / 10, rel=0.01)


def test_a_pattern_that_matches_nothing_is_refused(tmp_path):
    said = refusal("merge", *training(), "--step", "epoch", "-o", "out")
    assert "matches 0 ranges" in said and "'ProfilerStep' (6 calls)" in said
    assert not (tmp_path / "out").exists()


def test_energy_groups_by_kind_operator_and_process():
    run = simulate([("gemm", 0.5, 1.5, 300, 0), ("ncclDevKernel_AllReduce", 1.5, 2.5, 50, 0)], 4)
    trace = Nsys(4).range("step", 0.4, 0.6, pid=1).range("aten::mm", 0.5, 0.51, pid=1).range("step", 1.4, 1.6, pid=2)
    trace.kernel("gemm", 0.5, 1.5, pid=1).kernel("ncclDevKernel_AllReduce", 1.5, 2.5, pid=2)
    trace.range("MPI", 0, None, pid=2, domain=1, kind=75).range("MPI_Wait", 2.5, 3.5, pid=2, domain=1)
    result = tracemerge.merge(trace.write(), run.recording())
    found = [
        row(result.groups.query("by != 'family'"), name)["energy_j"]
        for name in ("compute", "communication", "aten::mm")
    ]
    assert found == pytest.approx([300 + IDLE_W, 50 + IDLE_W, 300 + IDLE_W], rel=0.01)
    assert row(result.groups, "MPI")["idle_j"] == pytest.approx(IDLE_W / 2, rel=0.02)
    step = row(result.regions, "step")
    assert (step["process_min_j"], step["process_max_j"]) == pytest.approx((160, 410 + 0.05 * IDLE_W), rel=0.01)


def test_processes_that_follow_one_another_go_on_counting_after_their_own_warm_up():
    starts = 0.5 + 0.5 * np.arange(6)
    run = simulate([("k", at, at + 0.4, 300 if n % 3 == 0 else 200, 0) for n, at in enumerate(starts)], 4)
    trace = Nsys(4)
    for number, at in enumerate(starts):
        trace.range("step", at, at + 0.4, pid=1 + number // 3).kernel("k", at, at + 0.4, pid=1 + number // 3)
    result = tracemerge.merge(trace.write(), run.recording(), step="step", skip=1)
    assert list(result.steps.skipped) == [True, False, False] * 2
    assert list(result.steps.energy_j) == pytest.approx(0.4 * (IDLE_W + np.array([300, 200, 200] * 2)), rel=0.02)
    assert result.per_unit["count"][0] == 4


def test_the_time_between_a_profiler_s_cycles_is_no_step_s():
    run = simulate([("k", at + 0.1, at + 0.5, 200, 0) for at in (0, 0.5, 5, 5.5)], 7)
    files = []
    for began in (0, 5):
        trace = Nsys(1, epoch_ns=EPOCH_NS + ns(began))
        for at in (0, 0.5):
            trace.range("step", at, at + 0.5).kernel("k", at + 0.1, at + 0.5)
        files.append(trace.write(f"cycle{began}.sqlite"))
    assert list(tracemerge.merge(*files, run.recording(), step="step").steps.time_s) == pytest.approx([0.5] * 4)


def test_work_without_a_device_trace_is_for_one_whole_run_of_the_program():
    runs = [[EPOCH_NS + ns(start), EPOCH_NS + ns(start + 1)] for start in (0.5, 2.5)]
    recording = write_recording({(0, "power_sample"): (np.arange(0, 4, 0.02), 200)}, runs=runs, repeat=2)
    marked = Nsys(4).range("solve", 0.6, 0.7).write()
    assert tracemerge.merge(recording, marked, work={"cells": 10}).per_unit.energy_j[0] == pytest.approx(20, rel=0.01)


@pytest.mark.parametrize("code", ["duration_reached", "recording_cut_short"])
def test_a_part_of_a_run_is_not_divided_by_all_of_its_work(code):
    recording = write_recording({(0, "power"): (range(20), 200)}, warnings=[{"code": code, "message": "Cut."}])
    with pytest.raises(tracemerge.TracemergeError, match="ended before the program"):
        tracemerge.merge(recording, work={"cells": 10})


@pytest.mark.parametrize("marked", [True, False])
def test_work_between_steps_is_left_out_but_the_wait_for_data_is_not(marked):
    """Each step waits 0.2 s for its data. Before the third, 0.8 s of evaluation queues behind the second's work."""
    work = [("k", 0.2, 0.7), ("k", 0.9, 1.4), ("test", 1.4, 1.7), ("test", 1.9, 2.2), ("k", 2.4, 2.9)]
    run = simulate([(name, start, end, 200 if name == "k" else 400, 0) for name, start, end in work], 4)
    trace = Nsys(4).range("evaluate", 1.1, 2.2) if marked else Nsys(4)
    for name, start, end in work:
        trace.kernel(name, start, end, launch=1.15 if start == 1.4 else start)
        if name == "k":
            trace.range("step", start, start + 0.1)
    trace.kernel("Memcpy HtoD", 0.75, 0.7501).kernel("Memcpy HtoD", 0.85, 0.8501)
    result = tracemerge.merge(trace.write(), run.recording(), step="step", skip=1)
    each = 0.7 * IDLE_W + 0.5 * 200
    assert (result.per_unit.energy_j[0], result.per_unit.time_s[0]) == pytest.approx((each, 0.7), rel=0.01)
    assert list(result.steps.between_j) == pytest.approx([0, 0, 0.8 * IDLE_W + 0.6 * 400], rel=0.01)
    assert "Other work between those steps, not counted: 328" in str(result)


def test_without_a_device_trace_a_region_between_steps_is_left_out():
    run = simulate([("k", 0.5, 1.5, 200, 0), ("test", 1.5, 2.5, 400, 0), ("k", 2.7, 3.7, 200, 0)], 4)
    trace = Nsys(4).range("train", 0.4, 3.8).range("step", 0.5, 1.5).range("evaluate", 1.5, 2.5).range("step", 2.7, 3.7)
    steps = tracemerge.merge(trace.write(), run.recording(), step="step").steps
    assert list(steps.energy_j) == pytest.approx([200 + IDLE_W, 200 + 1.2 * IDLE_W], rel=0.01)
    assert (*steps.time_s, *steps.between_j) == pytest.approx((1, 1.2, 0, 400 + IDLE_W), rel=0.01)


@pytest.mark.parametrize(
    ("pattern", "count"),
    [("[pl][profile]run_training_batch", 2), ("[pl][profile]*batch", 2), ("*_[bx]atch", 2), ("*batch", 3)],
)
def test_brackets_in_a_pattern_are_text_or_else_a_set(pattern, count):
    trace = Nsys(4).range("lfbatch", 3, 3.5)
    for at in (1, 2):
        trace.range("[pl][profile]run_training_batch", at, at + 0.5).kernel("k", at, at + 0.5)
    assert len(tracemerge.merge(trace.write(), step=pattern).steps) == count
