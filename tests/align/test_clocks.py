"""Stated clocks are checked, missing epochs are found, and different runs are refused."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.signal import find_peaks

from tests.support import DEMO, codes, refusal, summary
from tests.support.captures import WATTS, aligned, loop, meter, power, program, ranges, refused, trace
from tests.support.files import EPOCH_NS, ns
from tests.support.simulation import schedule, simulate
from tracemerge.align.clocks.evidence import deepest_dips
from tracemerge.model.capture import Capture, Clock
from tracemerge.model.columns.tables import concat
from tracemerge.model.errors import ONE_RUN
from tracemerge.model.hardware import Sensor

SECOND = 10**9


def late(run, seconds, **options):
    return power(run, origin_ns=EPOCH_NS + ns(seconds), **options)


@pytest.mark.parametrize("skew", [2.7, -3.9, 0.12])
@pytest.mark.parametrize("pause", [0.3, 0], ids=["with gaps", "always busy"])
def test_a_skew_is_found_reported_and_widens_the_bounds(skew, pause):
    run = program(pause=pause)
    timeline = aligned(trace(run, between=(1, 7)), late(run, skew))
    traced, moved = timeline.inputs
    assert (traced.offset_ns, moved.method, codes(timeline)) == (0, "correlation", ["clock_skew"])
    assert abs(moved.offset_ns + ns(skew)) < 2 * moved.uncertainty_ns < 6e6
    assert list(timeline.clock_uncertainty_ns.values()) == [moved.uncertainty_ns]
    assert np.abs(timeline.readings.time_ns - EPOCH_NS - ns(run.times)).max() < 3e6
    assert f"{moved.offset_ns / 1e9:+.3f} s" in timeline.warnings[0].message


def test_a_skew_moves_the_recordings_markers_and_runs_too():
    run, second = program(), EPOCH_NS + 3 * SECOND
    marked = late(run, 2, ranges=ranges(("solve", 3, 4)), about={"runs": [[second, second + SECOND]]})
    timeline = aligned(trace(run), marked)
    assert timeline.about["runs"] == timeline.ranges[["start_ns", "end_ns"]].to_numpy().tolist()
    assert timeline.ranges.start_ns[0] - EPOCH_NS == pytest.approx(SECOND, abs=3e6)


def test_a_skew_is_found_through_a_one_second_mean():
    rng = np.random.default_rng(1)
    run = simulate(schedule(rng, WATTS, 25, 0.05, 1), 25, rng, noise_w=2, lag=0, window=1, period=0.1)
    moved = aligned(trace(run), late(run, 2.7, signal="power_average")).inputs[1]
    assert abs(moved.offset_ns + 2.7e9) < 2 * moved.uncertainty_ns < 1e8


@pytest.mark.parametrize(
    "sensor",
    [
        {},
        {"noise_w": 150},
        {"cap_w": 135},
        {"drift": 0.3},
        {"lag": 0.4},
        {"lag": 0, "window": 1.0, "period": 0.1},
        {"lag": 0, "window": 0.1, "period": 0.1, "delay": 0.1},
        {"period": 1.0},
    ],
    ids=str,
)
def test_a_right_clock_is_never_moved_whatever_the_sensor_does(sensor):
    for seed in range(2):
        run = program(seed, **sensor)
        for readings in (power(run, signal="power"), meter(run, "unix", EPOCH_NS)):
            timeline = aligned(trace(run), readings)
            assert [(given.offset_ns, given.method) for given in timeline.inputs] == [(0, "stated")] * 2
            assert "clock_doubt" not in codes(timeline)


def test_flat_power_and_tiny_kernels_refute_nothing():
    run = program()
    flat = replace(run, readings=np.random.default_rng(0).normal(300, 1, len(run.times)))
    tiny = replace(run, kernels=run.kernels.assign(end=run.kernels.start + 2e-6))
    # The tiny kernels do keep time with the power, two seconds off.
    for timeline in (aligned(trace(run), late(flat, 2)), aligned(trace(tiny), late(run, 2))):
        assert (timeline.inputs[1].offset_ns, timeline.inputs[1].uncertainty_ns, codes(timeline)) == (0, 0, [])


def test_a_right_clock_stays_though_a_later_run_in_the_recording_fits_better():
    noisy, clean = program(noise_w=60), program()
    both = replace(power(noisy), readings=concat([power(noisy).readings, late(clean, 10).readings]))
    timeline = aligned(trace(clean), both)
    assert (timeline.inputs[1].offset_ns, codes(timeline)) == (0, [])


def test_one_interval_is_not_moved_to_a_distant_burst_of_its_length():
    run = simulate([("a", 1, 9, 300, 0), ("a", 15, 17, 300, 0)], 20, noise_w=3)
    part = replace(run, kernels=run.kernels.iloc[:1].assign(start=4.0, end=6.0))
    assert aligned(trace(part, window=None), power(run)).inputs[1].offset_ns == 0


def test_a_periodic_program_keeps_a_right_clock_and_refuses_a_wrong_or_missing_one():
    steps = trace(loop(), between=(4, 8))
    assert codes(aligned(steps, power(loop()))) == []
    assert "--offset power=SECONDS" in refused(steps, late(loop(), 1.06))
    message = refused(steps, meter(loop()))
    assert "periodic" in message
    assert "--offset meter.csv=SECONDS" in message


def test_a_trace_with_no_window_may_be_cut_from_the_middle_of_a_run():
    for run in (loop(), program(pause=0)):
        timeline = aligned(trace(run, between=(4, 6), window=None), power(run))
        assert (timeline.inputs[1].offset_ns, codes(timeline)) == (0, [])


def test_one_burst_places_a_meter_only_if_the_meter_shows_no_other():
    one, two = (simulate([("a", 2, 5, 300, 0), ("b", 8, 9, 300, 0)][:n], 12, noise_w=3) for n in (1, 2))
    assert abs(aligned(trace(one, window=None), meter(one)).inputs[1].offset_ns - EPOCH_NS) < 3e7
    assert "--offset" in refused(trace(one, window=None), meter(two))


def test_power_of_another_program_is_not_shifted_to_fit():
    for seed in range(1, 4):
        timeline = aligned(trace(program()), power(program(seed)))
        assert (timeline.inputs[1].offset_ns, codes(timeline)) == (0, ["power_mismatch"])
        assert "does not follow" in refused(trace(program()), meter(program(seed)))


@pytest.mark.parametrize("seconds", [60, 10, -10])
def test_the_same_program_run_again_is_refused_with_both_spans(seconds):
    message = refused(trace(program()), late(program(), seconds))
    assert message.count("UTC for ") == 2
    assert ONE_RUN in message
    assert "=SECONDS" in message


def test_an_outside_meter_that_misses_the_trace_is_refused_with_the_offset_that_would_fit():
    files = trace(program()), meter(program(), "unix", EPOCH_NS + 15 * SECOND)
    offered = float(refused(*files).split("meter.csv=")[1].split(". ")[0])
    assert offered == pytest.approx(-15, abs=0.03)
    assert aligned(*files, offsets={"meter.csv": offered}).inputs[1].method == "given"


def test_a_traces_own_power_does_not_excuse_a_recording_of_another_run():
    own = power(program())
    assert ONE_RUN in refused(trace(program(), sensors=own.sensors, readings=own.readings), late(program(), 60))


def test_one_stray_file_among_good_ones_is_refused():
    good = trace(program()), power(program())
    assert "meter.csv covers" in refused(*good, meter(program(), "unix", EPOCH_NS + 600 * SECOND))
    assert "old covers" in refused(*good, trace(program(), "old", origin_ns=EPOCH_NS - 600 * SECOND))


def test_the_uncertainty_of_a_found_epoch_is_honest():
    errors = []
    for seed in range(12):
        rng = np.random.default_rng(seed)
        run = program(seed, 4.0, noise_w=rng.uniform(2, 40), drift=0.05, delay=rng.normal(4.1e-3, 7e-4))
        found = aligned(trace(run), power(run, origin_ns=5 * SECOND, clock=Clock("zero"))).inputs[1]
        assert found.uncertainty_ns < 5e6
        errors.append((found.offset_ns - (EPOCH_NS - 5 * SECOND)) / found.uncertainty_ns)
    assert 0.1 < np.sqrt(np.mean(np.square(errors))) < 1.3


@pytest.mark.parametrize("kind", ["zero", "boottime"])
def test_a_trace_with_no_epoch_moves_to_the_recording(kind):
    timeline = aligned(trace(program(), origin_ns=77 * SECOND, clock=Clock(kind)), power(program()))
    assert codes(timeline) == ["clock_found"]
    assert abs(timeline.inputs[0].offset_ns - (EPOCH_NS - 77 * SECOND)) < 3e6
    assert timeline.inputs[1].offset_ns == 0
    assert list(timeline.clock_uncertainty_ns.values()) == [timeline.inputs[0].uncertainty_ns]


def test_two_files_with_no_epoch_share_the_traces_clock():
    timeline = aligned(trace(program(), origin_ns=0, clock=Clock("zero")), meter(program(), origin_ns=3 * SECOND))
    assert [given.method for given in timeline.inputs] == ["own clock", "correlation"]
    assert timeline.inputs[1].offset_ns == pytest.approx(-3e9, abs=3e7)


def test_regions_alone_place_a_meter():
    run = program()
    regions = Capture("regions.csv", "kokkos", ranges=ranges(*run.kernels[["name", "start", "end"]].to_numpy()))
    found = aligned(regions, meter(run)).inputs[1]
    assert abs(found.offset_ns - EPOCH_NS) < 2 * found.uncertainty_ns < 1e8


def test_a_meter_that_holds_only_part_of_a_long_trace_is_placed():
    run = program(seconds=150.0)
    for between in ((0, 12), (70, 82), (138, 150)):
        found = aligned(trace(run), power(run, origin_ns=0, between=between, clock=Clock("zero"))).inputs[1]
        assert abs(found.offset_ns - EPOCH_NS) < 3e6


def test_a_long_trace_is_checked_where_it_is_lively():
    rng = np.random.default_rng(0)
    rows = [("steady", 0.1, 100, 200, 0), *((n, a + 100, b + 100, w, s) for n, a, b, w, s in schedule(rng, WATTS, 20))]
    run = simulate(rows, 120, rng, noise_w=4)
    assert aligned(trace(run), late(run, 2.7)).inputs[1].offset_ns == pytest.approx(-2.7e9, abs=3e6)


def test_a_given_offset_is_exact_and_final():
    run = program()
    corrected = aligned(trace(run), late(run, 2.7), offsets={"": -2.7})
    assert [(given.offset_ns, given.method) for given in corrected.inputs] == [(0, "stated"), (-2.7e9, "given")]
    assert codes(corrected) == []
    for name in ("power", "trace"):
        kept = aligned(trace(run), late(run, 2.7), offsets={name: 0})
        assert ([given.offset_ns for given in kept.inputs], codes(kept)) == ([0, 0], ["clock_doubt"])
    periodic = aligned(trace(loop(), between=(4, 8)), meter(loop()), offsets={"": EPOCH_NS / 1e9})
    assert periodic.inputs[1].offset_ns == pytest.approx(EPOCH_NS, abs=300)
    assert "century" in refused(trace(run), power(run), offsets={"": 1e18})


def test_an_offset_between_two_files_with_no_epoch_moves_the_power():
    files = trace(loop(), origin_ns=0, between=(4, 8), clock=Clock("zero")), meter(loop(), origin_ns=SECOND)
    assert [given.offset_ns for given in aligned(*files, offsets={"": -1}).inputs] == [0, -SECOND]


def test_power_with_no_epoch_and_nothing_to_correlate_it_with():
    assert aligned(meter(program())).inputs[0].method == "own clock"
    assert "--offset meter.csv=SECONDS" in refused(power(program()), meter(program()))


def test_a_processors_power_never_moves_a_clock():
    run = program()
    cpu = replace(meter(run, "unix", EPOCH_NS + 2 * SECOND), sensors=(Sensor("meter", "cpu"),))
    assert aligned(trace(run), cpu).inputs[1].offset_ns == 0


def test_the_command_states_each_offset_and_refuses_other_runs():
    given = summary(*DEMO, "--offset", "power.parquet=0.001")["inputs"]
    assert {one["method"]: one["offset_ns"] for one in given} == {"stated": 0, "given": 10**6}
    assert refusal("merge", *DEMO, "--offset", "600").count("UTC") == 2


@pytest.mark.parametrize("roughness", [0.003, 0.03, 0.3])
def test_dips_are_the_prominent_peaks_that_scipy_finds(roughness):
    rng = np.random.default_rng(0)
    for _ in range(30):
        shares = np.exp(np.minimum(np.cumsum(rng.normal(0, roughness, 400)) - 0.1, 0))
        peaks = find_peaks(-np.log(np.r_[1, shares, 1]), prominence=0.02)[0] - 1
        assert list(deepest_dips(shares)) == sorted(peaks, key=shares.__getitem__)
