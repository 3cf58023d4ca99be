"""The join, on a simulated energy run whose counts are known."""

import numpy as np
import pytest

import tracemerge
from tests.support import codes
from tests.support.files import Nsys
from tests.support.profilers import details
from tests.support.simulation import simulate

INST, TIME = "sm__inst_executed.sum", "gpu__time_duration.sum"
# Six times: `work` for 0.3 s in `fine` and 0.1 s in `coarse`, at 400 W; then `move` for 0.4 s at 200 W.
PLAN = [("fine", "work", 0.0, 0.3, 290), ("coarse", "work", 0.3, 0.4, 290), ("halo", "move", 0.4, 0.8, 90)]


@pytest.fixture
def merged():
    rows, trace = [], Nsys(6.5)
    for step in range(6):
        at = 0.25 + step
        trace.range(f"step {step}", at, at + 1)
        for region, kernel, start, end, watts in PLAN:
            rows.append((kernel, at + start, at + end, watts, 0))
            trace.range(region, at + start, at + end).kernel(f"void ns::{kernel}<4>(float *)", at + start, at + end)
    run = simulate(rows, 6.5)
    inputs = trace.write(), run.recording()
    return lambda *passes: tracemerge.merge(*inputs, *(details(rows, f"{n}.csv") for n, rows in enumerate(passes)))


def launch(kernel, path, seconds, count, **more):
    timed = {} if seconds is None else {TIME: ("ms", seconds * 1000)}
    return f"void {kernel}<4>(float *)", path, timed | {INST: ("inst", count)} | more


FINE, COARSE = launch("work", ["step 0", "fine"], 0.3, 3e9), launch("work", ["step 0", "coarse"], 0.1, 1e9)
HALO = launch("move", ["step 0", "halo"], 0.4, 2e8)


def row(result, name, metric=INST):
    (found,) = result.counters[(result.counters.name == name) & (result.counters.metric == metric)].itertuples()
    return found


def doubts(result):
    return {code for code in codes(result) if code.startswith("counters")}


def test_counts_scale_to_all_launches_region_by_region(merged):
    result = merged([FINE, FINE, FINE, COARSE], [HALO])
    work, step = row(result, "work"), row(result, "step")
    assert (work.value, work.calls, work.profiled, work.coverage) == pytest.approx((24e9, 12, 4, 1))
    assert (step.value, step.calls, step.profiled) == pytest.approx((25.2e9, 18, 5))
    assert row(result, "coarse").value == pytest.approx(6e9)
    assert work.per_unit_low_j < 400 * 0.1 / 1e9 < work.per_unit_high_j < 1.05 * work.per_unit_low_j
    assert step.per_unit_j == pytest.approx((400 * 0.4 + 200 * 0.4) / 4.2e9, rel=0.01)
    assert np.isnan(row(result, "work", TIME).per_unit_j) and not doubts(result)


def test_a_kernel_that_was_not_profiled_is_left_out_of_both_count_and_energy(merged):
    result = merged([FINE, COARSE])
    step = row(result, "step")
    assert step.coverage == pytest.approx(0.5)
    assert step.per_unit_low_j < 400 * 0.1 / 1e9 < step.per_unit_high_j < 1.1 * step.per_unit_low_j
    assert "move" not in set(result.counters.name) and doubts(result) == {"counters_partial"}


def test_a_region_does_not_borrow_launches_of_another_size(merged):
    result = merged([FINE, HALO])
    assert np.isnan(row(result, "coarse").value) and row(result, "coarse").profiled == 0
    assert (row(result, "work").value, row(result, "work").coverage) == pytest.approx((18e9, 0.75))
    assert doubts(result) == {"counters_unlike"}


def test_without_nvtx_the_kernels_totals_are_still_right(merged):
    result = merged([(kernel, [], metrics) for kernel, _, metrics in (FINE, COARSE, HALO)])
    assert (row(result, "work").value, row(result, "work").profiled) == pytest.approx((24e9, 2))
    fine = row(result, "fine")  # gets the mean of long and short launches, and bounds that allow for it
    assert fine.per_unit_low_j < 400 * 0.1 / 1e9 < fine.per_unit_high_j


def test_paths_match_despite_a_missing_start_a_librarys_range_or_another_order(merged):
    fine, coarse = launch("work", ["fine", "cublasGemm"], 0.3, 3e9), launch("work", ["coarse", "step 3"], 0.1, 1e9)
    result = merged([fine, coarse, launch("work", [], 0.2, 1), launch("move", [], 0.4, 2e8)])
    found = [(row(result, name).value, row(result, name).profiled) for name in ("fine", "coarse", "halo")]
    assert found == [(18e9, 1), (6e9, 1), (12e8, 1)]


def test_counts_that_scatter_widen_the_bounds_and_rare_ones_get_no_joules(merged):
    result = merged(
        [launch("move", HALO[1], 0.4, count, **{"dram__bytes.sum": ("byte", 9)}) for count in (1.8e8, 2e8, 2.2e8)]
    )
    error = 4.303 * 0.1 / 3**0.5 * 0.5**0.5  # Student's t, for three launches out of six
    assert row(result, "move").per_unit_high_j == pytest.approx(80 / 2e8 / (1 - error), rel=0.03)
    assert row(result, "move", "dram__bytes.sum").value == 54
    assert np.isnan(row(result, "move", "dram__bytes.sum").per_unit_j)


def test_slower_launches_may_be_slower_clocks_or_more_work_so_the_bounds_hold_both(merged):
    result = merged([FINE, COARSE, launch("move", ["step 0", "halo"], 0.6, 2e8)])
    move = row(result, "move")
    assert (move.time_ratio, move.per_unit_j) == pytest.approx((1.5, 80 / 2e8), rel=0.01)
    assert move.per_unit_low_j < 80 / 2e8 and move.per_unit_high_j > 1.5 * 80 / 2e8
    assert doubts(result) == {"counters_timing"}


def test_without_durations_a_sample_has_no_bounds(merged):
    result = merged([launch("move", ["step 0", "halo"], None, 2e8), *[launch("work", [], None, 2e9)] * 12])
    assert row(result, "move").per_unit_j > 0 and np.isnan(row(result, "move").per_unit_high_j)
    assert row(result, "work").per_unit_high_j > 0  # every launch was profiled
    assert doubts(result) == {"counters_untimed"}


def test_rates_are_averaged_over_time_and_flops_need_all_their_parts(merged):
    def ops(**counts):
        return {f"smsp__sass_thread_inst_executed_op_{op}_pred_on.sum": ("inst", n) for op, n in counts.items()}

    fine = launch("work", FINE[1], 0.3, 1, Occupancy=("%", 80), **ops(fadd=1, fmul=10, ffma=100, dadd=5))
    result = merged([fine, launch("work", COARSE[1], 0.1, 1, Occupancy=("%", 40))])
    assert row(result, "work", "Occupancy").value == pytest.approx(70)
    assert row(result, "fine", "fp32_flop").value == 6 * 211
    assert "fp64_flop" not in set(result.counters.metric)


def test_counters_of_another_program_are_reported_not_joined(merged):
    result = merged([launch("other", [], 0.1, 1)])
    assert result.counters.empty and doubts(result) == {"counters_unmatched"}
