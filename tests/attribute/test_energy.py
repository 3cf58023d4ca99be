"""Every joule counts once, and in the right row."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import tracemerge
from tests.support import codes, row
from tests.support.attribution import captured, judged, merged
from tests.support.files import EPOCH_NS, Nsys, write_recording
from tests.support.simulation import IDLE_W, LEAD_S, STEP_S, schedule, simulate, troubled
from tracemerge.align import align
from tracemerge.model.columns.tables import READINGS, concat, table
from tracemerge.model.options import AlignOptions, UnitOptions
from tracemerge.totals.host import attribute

WATTS = {"hot": 330.0, "cool": 20.0}


def plain_run(seconds=6, **options):
    return simulate(schedule(np.random.default_rng(3), WATTS, seconds), seconds, noise_w=2, **options)


@pytest.mark.parametrize("seed", range(6))
def test_work_idle_and_untraced_energy_each_match_the_truth(seed):
    run = troubled(seed)
    result = merged(*captured(run))
    sensor = result.sensors.iloc[0]
    first, last = np.round((run.times[[0, -1]] + LEAD_S) / STEP_S).astype(int)
    true_j = run.true_w[first:last].sum() * STEP_S
    assert sensor.measured_j == pytest.approx(true_j, rel=0.005)
    assert sensor.integral_j == pytest.approx(np.trapezoid(run.readings, run.times), rel=1e-3)
    traced_j = run.true_w[round(LEAD_S / STEP_S) : round((LEAD_S + run.seconds) / STEP_S)].sum() * STEP_S
    assert sensor.attributed_j == pytest.approx(run.truth.sum(), rel=0.01)
    assert sensor.idle_j == pytest.approx(traced_j - run.truth.sum(), rel=0.04)
    assert sensor.untraced_j == pytest.approx(true_j - traced_j, rel=0.04)
    assert result.kernels.energy_j.sum() == pytest.approx(sensor.attributed_j, rel=1e-9)


@pytest.mark.parametrize("seed", range(3))
def test_shifting_every_clock_or_reordering_the_inputs_changes_nothing(seed):
    run = troubled(seed, 3)
    files = run.write("a-")
    shifted = run.write("b-", epoch_ns=EPOCH_NS + 86_400_123_456_789 * (seed + 1))
    swapped = files[1].rename("0.parquet"), files[0].rename("1.sqlite")
    first, second = tracemerge.merge(*swapped), tracemerge.merge(*shifted)
    for name in ("regions", "kernels"):
        pd.testing.assert_frame_equal(getattr(first, name), getattr(second, name), rtol=1e-9)


@pytest.mark.parametrize("length", [0.2, 2.0])
def test_two_long_calls_of_one_kernel_each_get_their_own_energy(length):
    rows = [("same", 0.3, 0.3 + length, 100, 0), ("same", 0.3 + length, 0.3 + 2 * length, 340, 0)]
    run = simulate(rows, 2 * length + 0.8, noise_w=2)
    _, detail = attribute(align("node0", captured(run), AlignOptions()), UnitOptions())
    assert list(detail.work.energy_j) == pytest.approx(list(run.kernels.energy_j), rel=0.015)
    assert run.kernels.energy_j.between(detail.work.low_j, detail.work.high_j).all()
    assert not detail.work.by_class.any()


def test_power_that_the_trace_does_not_explain_is_untraced():
    rows = schedule(np.random.default_rng(3), WATTS, 3)
    run = simulate([*rows, ("other", 3.0, 7.0, 250, 0)], 7.5, noise_w=2)
    run.kernels = run.kernels[:-1]
    result = merged(*captured(run))
    assert result.sensors.foreign_j[0] == pytest.approx(4 * 250, rel=0.02)
    assert result.sensors.idle_w[0] == pytest.approx(IDLE_W, rel=0.02)
    assert row(result.kernels, "cool")["energy_j"] == pytest.approx(run.truth["cool"], rel=0.03)
    assert "untraced_load" in codes(result)


def test_a_trace_cut_from_a_busy_run_does_not_take_load_for_idle():
    rng = np.random.default_rng(5)
    run = simulate(schedule(rng, {"hot": 400.0, "warm": 200.0}, 9, pause=0), 9, noise_w=2)
    recorded = (run.times > 1) & (run.times < 8)
    run.kernels, run.times, run.readings = (
        run.kernels.query("3 < start < 6"),
        run.times[recorded],
        run.readings[recorded],
    )
    trace, power = captured(run)
    result = merged(replace(trace, window=None), power)
    assert dict(zip(result.kernels.name, result.kernels.energy_j, strict=True)) == pytest.approx(
        dict(run.truth), rel=0.01
    )
    assert result.sensors.untraced_j[0] > 1000


def test_a_gap_in_the_readings_is_named():
    run = plain_run(8)
    kept = (run.times < 3) | (run.times > 5)
    run.times, run.readings = run.times[kept], run.readings[kept]
    result = merged(*captured(run))
    assert "gap" in codes(result)
    assert result.sensors.gap_s[0] == pytest.approx(2, abs=0.05)
    assert row(result.kernels, "hot")["energy_j"] == pytest.approx(run.truth["hot"], rel=0.02)


def test_work_outside_the_recording_is_missing_not_zero():
    rows = [*schedule(np.random.default_rng(3), WATTS, 6), ("late", 5.7, 5.8, 100, 0)]
    run = simulate(rows, 6, noise_w=2)
    run.times, run.readings = run.times[run.times < 4], run.readings[run.times < 4]
    result = merged(*captured(run))
    hot = row(result.kernels, "hot")
    assert np.isnan(row(result.kernels, "late")["energy_j"])
    assert hot["energy_j"] < 0.8 * run.truth["hot"] < run.truth["hot"] < hot["high_j"]
    assert not hot["resolved"]
    assert "unmeasured_work" in codes(result)


def test_concurrent_kernels_split_the_idle_power():
    rows = [("a", 0.3, 2.3, 100, 0), ("b", 1.3, 3.3, 200, 1)]
    run = simulate(rows, 4, noise_w=1)
    result = merged(*captured(run))
    assert row(result.kernels, "a")["energy_j"] == pytest.approx(200 + 1.5 * IDLE_W, rel=0.015)
    assert row(result.kernels, "b")["energy_j"] == pytest.approx(400 + 1.5 * IDLE_W, rel=0.015)
    assert "concurrent_work" in codes(result)


def test_one_sensor_over_two_dies_splits_its_idle_power():
    run = simulate([("a", 0.3, 2.3, 100, 0), ("b", 1.3, 3.3, 200, 1)], 4, noise_w=1)
    trace, power = captured(run)
    dies = (*trace.devices, replace(trace.devices[0], uuid="GPU-second"))
    trace = replace(trace, devices=dies, work=trace.work.assign(device=trace.work.stream.astype("int16")))
    result = merged(trace, replace(power, devices=dies, sensors=(replace(power.sensors[0], devices=(0, 1)),)))
    assert row(result.kernels, "a")["energy_j"] == pytest.approx(200 + IDLE_W, rel=0.015)
    assert result.sensors.idle_j[0] == pytest.approx(2 * IDLE_W, rel=0.03)


def test_a_region_that_launches_nothing_costs_idle_energy():
    run = simulate([("k", 1.5, 2.5, 200, 0)], 3, noise_w=1)
    trace = Nsys(3).range("load", 0.5, 1.5).range("launch", 1.5, 1.501).kernel("k", 1.5, 2.5)
    regions = tracemerge.merge(trace.write(), run.recording()).regions
    load, launch = row(regions, "load"), row(regions, "launch")
    assert (load["energy_j"], load["idle_j"]) == pytest.approx((0, IDLE_W), rel=0.02)
    assert (launch["energy_j"], launch["idle_j"], launch["time_s"]) == pytest.approx((200 + IDLE_W, 0, 1), rel=0.01)


@pytest.mark.parametrize(("bits", "code"), [(0x4, "power_cap"), (0x20, "throttled"), (0x1, None)])
def test_throttling_is_told_but_the_idle_bit_is_none(bits, code):
    trace, power = captured(plain_run(2))
    state = table(
        READINGS, time_ns=power.readings.time_ns, sensor=power.sensors[0].id, signal="throttle_reasons", value=bits
    )
    result = merged(trace, replace(power, readings=concat([power.readings, state])))
    assert set(codes(result)) & {"power_cap", "throttled"} == {code} - {None}


@pytest.mark.parametrize(("counter_w", "warns"), [(100, False), (57, True), (0, True)])
def test_the_energy_counter_is_checked_against_the_power(counter_w, warns):
    fast, slow = np.arange(0, 8, 0.02), np.arange(0, 8.1)
    result = tracemerge.merge(
        write_recording({(0, "power_sample"): (fast, 100), (0, "energy"): (slow, 5e6 + slow * counter_w)})
    )
    assert result.sensors.measured_j[0] == pytest.approx(798)
    assert ("counter_mismatch" in codes(result)) == warns


def test_activity_is_averaged_over_each_region_s_work():
    run = simulate([("a", 0.5, 1.5, 200, 0), ("b", 1.5, 2.5, 100, 0)], 3, noise_w=1)
    times = np.arange(0.05, 3, 0.1)
    series = {
        (0, "power_sample"): (run.times, run.readings),
        (0, "activity_sm"): (times, np.where(times < 1.5, 0.9, 0.2)),
    }
    regions = tracemerge.merge(run.trace().write(), write_recording(series)).regions
    assert [row(regions, name)["activity_sm"] for name in ("do_a", "do_b")] == pytest.approx([0.9, 0.2])


@pytest.mark.parametrize("since", [0, 4])
def test_a_frozen_sensor_is_named_and_done_without_where_it_can_be(since):
    run = simulate(schedule(np.random.default_rng(3), WATTS, 8, 0.1, 0.3), 8, noise_w=2)
    run.readings[run.times > since - 1] = 150.0
    result = merged(*captured(run))
    assert "frozen_sensor" in codes(result)
    hot = row(result.kernels, "hot")
    assert hot["energy_j"] == pytest.approx(run.truth["hot"] if since else 150 * hot["time_s"], rel=0.02)
    assert hot["low_j"] < run.truth["hot"] < hot["high_j"] or not hot["resolved"]


def test_one_absurd_reading_widens_the_bounds_of_what_gets_it():
    run = simulate([("a", 0.3, 1.3, 300, 0), ("b", 1.3, 2.3, 20, 0)], 3, noise_w=2)
    run.readings[np.searchsorted(run.times, 1.8)] = 2500
    rows = judged(run)
    assert rows.covered.all()
    assert rows.high_j["a"] / rows.energy_j["a"] < 1.02


def test_a_long_call_whose_power_varies_is_simply_measured():
    parts = schedule(np.random.default_rng(1), WATTS, 8, 0.05, 0.5, pause=0)
    run = simulate(parts, 8, noise_w=2)
    run.kernels = pd.DataFrame(
        [("all", parts[0][1], parts[-1][2], 0, run.truth.sum())], columns=["name", "start", "end", "stream", "energy_j"]
    )
    found = judged(run).loc["all"]
    assert found.covered
    assert found.high_j / found.energy_j < 1.015


def test_two_readings_give_a_warning_and_wide_bounds():
    run = plain_run(8)
    run.times, run.readings = run.times[[0, -1]], run.readings[[0, -1]]
    result = merged(*captured(run))
    assert "few_readings" in codes(result)
    assert row(result.kernels, "hot")["high_j"] > run.truth["hot"]


def test_a_long_recording_around_a_short_trace_changes_only_the_untraced_energy():
    run = plain_run(3)
    short = merged(*captured(run))
    before, after = run.times[0] - np.arange(10_000, 0, -1) * 0.02, run.times[-1] + np.arange(1, 10_001) * 0.02
    run.times, run.readings = (
        np.concatenate([before, run.times, after]),
        np.pad(run.readings, 10_000, constant_values=IDLE_W),
    )
    long = merged(*captured(run))
    assert list(long.kernels.energy_j) == pytest.approx(list(short.kernels.energy_j), rel=1e-3)
    assert long.sensors.untraced_j[0] - short.sensors.untraced_j[0] == pytest.approx(400 * IDLE_W, rel=1e-4)
