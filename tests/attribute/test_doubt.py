"""Where a run is in doubt, its figures are right or their bounds reach the truth, which a warning alone does not do."""

import json
from dataclasses import replace

import numpy as np
import pytest

import tracemerge
from tests.support import codes, row, said
from tests.support.attribution import merged
from tests.support.captures import WATTS, gpu, power, program, ranges, trace
from tests.support.files import EPOCH_NS, ns, uuid
from tests.support.profilers import event, kineto
from tests.support.simulation import IDLE_W, LEAD_S, STEP_S, loop, simulate
from tracemerge.model.capture import Process
from tracemerge.model.columns.tables import READINGS, concat, table
from tracemerge.model.errors import Caveat
from tracemerge.model.hardware import Device
from tracemerge.totals.headline import run_totals

RUN = program()
FAST = simulate(loop({"a": 400, "hidden": 450, "b": 100}, 0.003, 8), 8, noise_w=4)
MIDDLE = (RUN.times > 3) & (RUN.times < 6)


def reaches(rows, truth):
    rows = rows.set_index("name").loc[truth.index]
    return truth.between(rows.low_j, rows.high_j).all()


def true_j(run, times):
    """All that the GPU drew until each time."""
    return np.cumsum(run.true_w)[np.round((np.asarray(times) + LEAD_S) / STEP_S).astype(int)] * STEP_S


def with_signal(capture, signal, times, values):
    more = table(READINGS, time_ns=EPOCH_NS + ns(times), sensor=uuid(0), signal=signal, value=values)
    return replace(capture, readings=concat([capture.readings, more]))


def with_utilization(capture, run):
    """As NVML gives it: the busy share of 0.2 s, which ended 0.1 s before."""
    times, kernels = np.arange(0, run.seconds + 0.4, 0.25), run.kernels
    busy = [(kernels.end.clip(t - 0.3, t - 0.1) - kernels.start.clip(t - 0.3, t - 0.1)).sum() / 0.2 for t in times]
    return with_signal(capture, "utilization", times, np.round(busy, 2))


def without(run, name):
    return replace(run, kernels=run.kernels[run.kernels.name != name])


def test_work_that_the_trace_lacks_shows_in_the_utilisation_even_where_power_cannot_show_it():
    assert "unexplained_power" not in codes(merged(trace(FAST), with_utilization(power(FAST), FAST)))
    result = merged(trace(without(FAST, "hidden")), with_utilization(power(FAST), FAST))
    assert "busy for a further 33% of the time" in said(result, "unexplained_power")[0]
    assert reaches(result.kernels, FAST.truth.drop("hidden"))


@pytest.mark.parametrize("has_utilization", [True, False])
def test_a_region_whose_work_the_trace_lacks_is_not_resolved_to_nothing(has_utilization):
    regions = ranges(*((f"do_{one.name}", one.start, one.end) for one in RUN.kernels.itertuples()))
    recording = with_utilization(power(RUN), RUN) if has_utilization else power(RUN)
    result = merged(trace(without(RUN, "gemm"), ranges=regions), recording)
    assert reaches(result.kernels, RUN.truth.drop("gemm")) and reaches(result.regions, RUN.truth.add_prefix("do_"))
    idle_s = RUN.seconds - (RUN.kernels.end - RUN.kernels.start)[RUN.kernels.name != "gemm"].sum()
    assert result.sensors.idle_j[0] / idle_s < 1.1 * IDLE_W


@pytest.mark.parametrize(("watts", "longest_gap_s"), [(80, 0.02), (150, 0.02), (80, 0.4)])
def test_a_neighbour_that_comes_and_goes_unlisted(watts, longest_gap_s):
    rng, rows, now = np.random.default_rng(0), [], 0.2
    while now < 11:
        name, length = rng.choice(list(WATTS)), rng.uniform(0.01, 0.08)
        rows.append((name, round(now, 4), round(now + length, 4), WATTS[name], 0))
        now += length + rng.uniform(0, longest_gap_s) * (rng.random() < 0.3)
    run = simulate(rows, 12, noise_w=4)
    result = merged(
        trace(run), power(replace(run, readings=run.readings + watts * ((run.times > 4) & (run.times < 9))))
    )
    assert {"unexplained_power", "untraced_load"} & {*codes(result)} and reaches(result.kernels, run.truth)


@pytest.mark.parametrize("during", [lambda times: times > 4, lambda times: times % 4 < 1], ids=["stays", "returns"])
def test_or_one_on_a_gpu_that_is_busy_already(during):
    shared = replace(FAST, readings=FAST.readings + 120 * during(FAST.times))
    result = merged(trace(FAST), with_utilization(power(shared), FAST))
    assert "unexplained_power" in codes(result) and reaches(result.kernels, FAST.truth)
    assert not result.kernels.resolved.any()


def test_a_listed_neighbour_may_have_drawn_nearly_all():
    devices, processes = [gpu(pids=(7, 9))], {7: Process("app"), 9: Process("other")}
    result = merged(trace(RUN), power(replace(RUN, readings=RUN.readings + 500), devices=devices, processes=processes))
    assert reaches(result.kernels, RUN.truth)


@pytest.mark.parametrize("gain", [0.8, 1.25])
def test_the_bounds_reach_what_the_counter_says(gain):
    times = np.arange(0, 8.1, 2)
    recording = with_signal(power(replace(RUN, readings=gain * RUN.readings)), "energy", times, true_j(RUN, times))
    result = merged(trace(RUN), recording)
    assert "counter_mismatch" in codes(result) and reaches(result.kernels, RUN.truth)


def test_the_bounds_reach_another_gpu_that_fits_as_well():
    steady = simulate([("k", 0.1, 7.9, 500, 0)], 8, noise_w=4)
    other = replace(steady, readings=0.93 * steady.readings + np.random.default_rng(1).normal(0, 1, len(steady.times)))
    result = merged(trace(steady, device=Device(ordinal=0), between=(0.05, 8)), power(other, steady))
    assert "device_tie" in codes(result) and reaches(result.kernels, steady.truth)


@pytest.mark.parametrize("skew_s", [0.012, -0.028, 0.1, 2.7])
@pytest.mark.parametrize("looped", [False, True])
def test_the_bounds_allow_for_a_clock_that_is_doubted_and_kept(skew_s, looped):
    run = simulate(loop({"a": 400, "b": 30, "c": 250, "d": 120}, 0.17, 8), 8, noise_w=4) if looped else RUN
    offsets = {} if looped and skew_s < 0 else {"power": 0}  # that one is nearly a whole kernel, and fits as another
    result = merged(trace(run), power(replace(run, times=run.times + skew_s)), offsets=offsets)
    assert "clock_doubt" in codes(result) and reaches(result.kernels, run.truth)


@pytest.mark.parametrize("age_s", [0.1, 0.9])
def test_the_bounds_allow_for_the_age_of_resampled_values(age_s):
    run = simulate(loop({"a": 400, "b": 30, "c": 250}, 7.3, 40), 40, noise_w=4, period=1, delay=age_s)
    result = merged(trace(run), power(run, signal="power", warnings=(Caveat("resampled", ""),)))
    assert reaches(result.kernels, run.truth)


def burst():
    """One long call, whose power is three times as high in the middle."""
    run = simulate([("k", 0.5, 3, 100, 0), ("k", 3, 6, 500, 0), ("k", 6, 7.5, 100, 0)], 8, noise_w=2)
    return replace(run, kernels=run.kernels[:1].assign(end=7.5, energy_j=run.truth["k"]))


def spoiled(run, fault):
    lost = (run.times > 2.8) & (run.times < 6.2)
    if fault == "gap":
        return power(replace(run, times=run.times[~lost], readings=run.readings[~lost]))
    return power(replace(run, readings=np.where(lost, run.readings[lost][0], run.readings)))


@pytest.mark.parametrize("fault", ["gap", "frozen"])
def test_a_long_call_or_region_may_have_drawn_anything_while_the_sensor_failed(fault):
    run = burst()
    assert reaches(merged(trace(run), spoiled(run, fault)).kernels, run.truth)
    assert reaches(merged(replace(spoiled(run, fault), ranges=ranges(("k", 0.5, 7.5)))).regions, run.truth)


@pytest.mark.parametrize("fault", ["gap", "frozen"])
def test_a_total_takes_what_the_sensor_missed_from_the_counter_or_has_wide_bounds(fault):
    run, times = burst(), np.array([-0.4, 4, 8.4])
    recording = replace(spoiled(run, fault), about={"runs": [[EPOCH_NS, EPOCH_NS + ns(8)]]})
    right_j = np.ptp(true_j(run, [0, 8]))
    counted = merged(with_signal(recording, "energy", times, true_j(run, times)))
    assert run_totals(counted).total_j == pytest.approx(right_j, rel=0.01)
    (unit,) = merged(recording, work={"job": 1}).per_unit.itertuples()
    assert unit.low_j < right_j < unit.high_j


def test_a_sensor_that_never_moves_resolves_nothing():
    stuck = power(replace(RUN, readings=np.full(len(RUN.times), 412.345)))
    assert not merged(trace(program(pause=0), between=(1, 7)), stuck).processes.resolved.any()
    assert not merged(replace(stuck, ranges=ranges(("solve", 1, 7)))).regions.resolved.any()


def queued_steps():
    """Each step of 0.2 s launches its two kernels within 10 ms, and then waits for them."""
    starts = np.arange(0.2, 7.5, 0.2)
    rows = [
        row for t in starts for row in (("forward", t, t + 0.12, 450, 0), ("backward", t + 0.12, t + 0.199, 420, 0))
    ]
    spans = [
        span
        for t in starts
        for span in (("step", t, t + 0.1999), ("forward", t, t + 0.005), ("backward", t + 0.005, t + 0.01))
    ]
    return simulate(rows, 8, noise_w=4), ranges(*spans)


def test_regions_that_do_not_wait_reach_their_work_and_the_step_around_them_stays_resolved():
    run, regions = queued_steps()
    by_span, by_time = merged(replace(power(run), ranges=regions)), merged(trace(run, ranges=regions), power(run))
    assert ("spans" in codes(by_span), "regions_by_time" in codes(by_time)) == (True, True)
    for result in by_span, by_time:
        step = row(result.regions, "step")
        assert reaches(result.regions, run.truth) and step["resolved"]
        assert step["energy_j"] == pytest.approx(run.truth.sum(), rel=0.02)


def test_regions_that_wait_stay_resolved_when_work_is_placed_by_time():
    run = program(pause=1)
    regions = ranges(*((one.name, one.start - 1e-5, one.end + 1e-5) for one in run.kernels.itertuples()))
    result = merged(trace(run, ranges=regions), power(run))
    assert reaches(result.regions, run.truth) and result.regions.resolved.all()


def test_regions_may_have_launched_the_work_that_has_no_launch():
    traced = RUN.trace()
    traced.db.execute("delete from CUPTI_ACTIVITY_KIND_RUNTIME where start < 3e9")
    result = tracemerge.merge(traced.write(), RUN.recording())
    assert "unlinked_work" in codes(result) and reaches(result.regions, RUN.truth.add_prefix("do_"))


def test_a_range_that_misses_its_end_may_be_as_short_as_its_namesakes():
    traced = (
        RUN.trace().range("whole", 0.1, None, tid=5000).range("load", 1, 1.5, tid=5000).range("load", 2, None, tid=5000)
    )
    result = tracemerge.merge(traced.write(), RUN.recording())
    right_j = RUN.kernels.energy_j[RUN.kernels.start.between(1, 1.5) | RUN.kernels.start.between(2, 2.5)].sum()
    assert "unclosed_ranges" in codes(result) and row(result.regions, "whole")["resolved"]
    assert row(result.regions, "load")["low_j"] < right_j


def test_a_total_of_few_readings_has_wide_bounds():
    run = burst()
    few = power(replace(run, times=run.times[40::170], readings=run.readings[40::170]), signal="power")
    (unit,) = merged(few, work={"job": 1}).per_unit.itertuples()
    assert unit.low_j < np.ptp(true_j(run, run.times[[40, 380]])) < unit.high_j


def pytorch_events(run):
    """As PyTorch writes them: all calls, and then all kernels."""
    kernels = list(enumerate(run.kernels.itertuples(), 1))
    calls = [event("user_annotation", f"do_{one.name}", round(1e6 * one.start) - 3, 2) for _, one in kernels]
    calls += [
        event("cuda_runtime", "cudaLaunchKernel", round(1e6 * one.start) - 2, 0.5, correlation=n) for n, one in kernels
    ]
    times = [(round(1e6 * one.start), round(1e6 * (one.end - one.start))) for _, one in kernels]
    return calls, [event("kernel", one.name, *times[n - 1], device=0, stream=7, correlation=n) for n, one in kernels]


@pytest.mark.parametrize(
    "code", ["truncated_file", "damaged_events", "untimed_events", "absurd_times", "backward_intervals"]
)
def test_the_bounds_allow_for_kernels_that_a_reader_drops(code):
    calls, kernels = pytorch_events(RUN)
    faults = {
        "damaged_events": {"ts": "<1.2.3>"},
        "untimed_events": {"ts": "<0>"},
        "absurd_times": {"ts": "<9e13>"},
        "backward_intervals": {"dur": "<-5>"},
    }
    kernels[::5] = [one | faults.get(code, {}) for one in kernels[::5]]
    path = kineto(calls + kernels, indent=1, baseTimeNanoseconds=EPOCH_NS)
    if code == "truncated_file":
        path.write_text(path.read_text()[: -len(json.dumps(kernels[::4], indent=1))])
    result = tracemerge.merge(path, RUN.recording())
    assert code in codes(result)
    assert reaches(result.kernels, RUN.truth) and reaches(result.regions, RUN.truth.add_prefix("do_"))
