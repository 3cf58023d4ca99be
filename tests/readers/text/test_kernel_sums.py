"""Omnistat's sums of kernel times, booked as its collector does, under a simulated GPU with exact truth."""

import numpy as np
import pandas as pd
import pytest

import tracemerge
from tests.support import codes, row
from tests.support.omnistat import POWER, T0_MS, kernel_series, lines, phases, power_series, series
from tests.support.profilers import event, kineto
from tests.support.tables import capture, saved
from tracemerge.model.errors import TracemergeError

WATTS = {"a": 400, "b": 60, "c": 200, "d": 300}


def beside_the_truth(result, calls, idle_w=100):
    ran = pd.DataFrame(calls, columns=["name", "start", "end"])
    ran = (ran.end - ran.start).groupby(ran.name).agg(["sum", "count"])
    rows = result.kernels.set_index("name").loc[ran.index]
    assert (rows.calls.tolist(), rows.time_s.tolist()) == (ran["count"].tolist(), pytest.approx(ran["sum"].tolist()))
    return rows.assign(truth=ran["sum"] * (ran.index.map(WATTS) + idle_w))


def job(seed=0, call_s=0.02, counter=True, **program):
    rng = np.random.default_rng(seed)
    calls = phases(rng, 400, 20, call_s, **program)
    return calls, list(kernel_series(calls)), power_series(calls, WATTS, rng, counter)


@pytest.mark.parametrize(("call_s", "counter"), [(0.02, True), (0.02, False), (3, True)])
def test_kernels_whose_mix_changes_are_told_apart(call_s, counter):
    calls, kernels, power = job(0, call_s, counter)
    result = tracemerge.merge(saved(lines(*kernels, power)))
    rows = beside_the_truth(result, calls)
    assert rows.energy_j.tolist() == pytest.approx(rows.truth.tolist(), rel=0.05)
    assert rows.truth.between(rows.low_j, rows.high_j).all()
    assert set(codes(result)) - {"unresolved_kernels"} == {"summed_kernels"}
    assert not len(result.schedule)
    alone = tracemerge.merge(saved(lines(power)))
    assert result.sensors.measured_j[0] == pytest.approx(alone.sensors.measured_j[0], rel=0.005)


@pytest.mark.parametrize("call_s", [0.02, 0.3])
def test_the_bins_jitter_does_not_resolve_kernels_that_always_run_together(call_s):
    calls, kernels, power = job(1, call_s, mixes=("abc",))
    rows = beside_the_truth(tracemerge.merge(saved(lines(*kernels, power))), calls)
    assert not rows.resolved.any()
    assert rows.truth.between(rows.low_j, rows.high_j).all()
    assert rows.energy_j.sum() == pytest.approx(rows.truth.sum(), rel=0.02)


def test_both_dies_of_an_mi250_and_a_region():
    rng = np.random.default_rng(2)
    first, second = phases(rng, 400, 20, 0.02), phases(rng, 400, 20, 0.02)
    power = power_series(first + second, WATTS, rng, counter=False)
    marker = series("rmsjob_annotations", [T0_MS // 1000 + 100] * 200 + [0], first_s=101, marker="solve")
    every = *kernel_series(first), *kernel_series(second, card=1), power, series(POWER, [0] * 400, card="1"), marker
    result = tracemerge.merge(saved(lines(*every)))
    rows = beside_the_truth(result, first + second, idle_w=50)
    assert rows.energy_j.tolist() == pytest.approx(rows.truth.tolist(), rel=0.05)
    solve = row(result.regions, "solve")
    inside_j = sum((end - start) * (WATTS[name] + 50) for name, start, end in first + second if 100.5 < start < 300.5)
    assert solve["low_j"] < inside_j < solve["high_j"] < 1.05 * inside_j
    assert set(codes(result)) <= {"summed_kernels", "sampled_regions", "unresolved_kernels"}


def test_kernels_that_the_sums_lack_widen_the_bounds():
    calls, _, power = job()
    kept = [call for call in calls if not 150 < call[1] < 250]
    result = tracemerge.merge(saved(lines(*kernel_series(kept), power)))
    rows = result.kernels.set_index("name")
    for name in rows.index:
        truth_j = sum((end - start) * (WATTS[name] + 100) for own, start, end in calls if own == name)
        assert rows.low_j[name] < truth_j < rows.high_j[name]
    assert "untraced_load" in codes(result)


def test_exports_of_different_times_both_count():
    calls, _, power = job()
    early, late = [call for call in calls if call[2] < 195], [call for call in calls if call[1] > 205]
    files = saved(lines(*kernel_series(early), power), "early.jsonl"), saved(lines(*kernel_series(late)), "late.jsonl")
    beside_the_truth(tracemerge.merge(*files), early + late)


def test_the_csv_export_has_kernels_in_a_file_of_their_own():
    calls, kernels, power = job(counter=False)

    def export(name, every, labels):
        grid = pd.date_range(pd.Timestamp(T0_MS + 300, unit="ms"), periods=440, freq="s", name="timestamp")
        columns = {
            tuple(one["metric"][label] for label in ("__name__", *labels)): pd.Series(
                one["values"], pd.to_datetime(one["timestamps"], unit="ms")
            ).reindex(grid, method="ffill", tolerance="1300ms")
            for one in every
        }
        return saved(pd.DataFrame(columns).rename_axis(columns=["metric", *labels]).to_csv(), name)

    files = export("k.csv", kernels, ["instance", "card", "kernel"]), export("p.csv", [power], ["instance", "card"])
    for inputs in files, (*files, saved(lines(*kernels, power))):  # the same sums count once
        rows = beside_the_truth(tracemerge.merge(*inputs), calls)
        assert rows.energy_j.tolist() == pytest.approx(rows.truth.tolist(), rel=0.05)


def test_a_trace_of_single_calls_replaces_the_sums():
    calls = [("a", 10, 20), ("b", 22, 30)]
    power = power_series(calls, WATTS, np.random.default_rng(0), period_s=0.1)
    events = [
        event("kernel", f"{name}_traced", 1e6 * start, 1e6 * (end - start), device=0) for name, start, end in calls
    ]
    trace = kineto(
        events,
        baseTimeNanoseconds=T0_MS * 10**6,
        host_name="n1",
        deviceProperties=[{"id": 0, "name": "AMD Instinct MI210"}],
    )
    result = tracemerge.merge(trace, saved(lines(*kernel_series(calls), power)))
    assert dict(zip(result.kernels.name, result.kernels.energy_j, strict=True)) == pytest.approx(
        {"a_traced": 5000, "b_traced": 1280}, rel=0.02
    )
    assert "summed_kernels" not in codes(result)


def totals(seconds, calls):
    labels = {"card": "0", "kernel": "k"}
    time_ns = [1e9 * value for value in seconds]
    return (
        series("omnistat_kernel_total_duration_ns", time_ns, **labels),
        series("omnistat_kernel_dispatch_count", calls, **labels),
    )


@pytest.mark.parametrize(
    ("seconds", "calls", "busy_s", "count"),
    [
        ([0.5, 1, 1.5], [5, 10, 15], 1.5, 15),
        ([900.5, 901, 901.5], [9005, 9010, 9015], 1, 10),  # the export begins in the middle of the run
        ([60, 60.5], [1, 6], 60.5, 6),  # the first call was a long one
        ([0.5, 1, 0.25, 0.5], [5, 10, 2, 4], 1.5, 14),  # the collector started again
    ],
)
def test_totals_become_time_and_calls(seconds, calls, busy_s, count):
    work = capture(lines(*totals(seconds, calls))).work
    assert ((work.end_ns - work.start_ns).sum() / 1e9, work.calls.sum()) == (pytest.approx(busy_s), count)


def test_dropped_calls_and_a_missing_count_are_named():
    times, counts = totals([0.5, 1], [5, 10])
    assert "lost_events" in codes(capture(lines(times, counts, series("omnistat_kernel_dropped_dispatches", [3, 9]))))
    with pytest.raises(TracemergeError, match="omnistat_kernel_dispatch_count"):
        capture(lines(times))
    with pytest.raises(TracemergeError, match="lacks its omnistat_kernel_total_duration_ns"):
        capture(lines(times, counts, series("omnistat_kernel_dispatch_count", [1, 2], card="0", kernel="other")))
