"""Zones, boot-time clocks, and wall clocks that step or drift."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from tests.support import codes
from tests.support.captures import aligned, power, program, ranges, refused, trace
from tests.support.files import EPOCH_NS, ns, uuid
from tracemerge.model.capture import Capture, Clock
from tracemerge.model.columns.tables import READINGS, concat, table
from tracemerge.model.errors import ONE_RUN

HOUR, BOOT_NS = 3600 * 10**9, 10**12
RUN = program()
TRUE_NS = EPOCH_NS + ns(RUN.times)


def local(run, hours, seconds=0):
    return power(run, origin_ns=EPOCH_NS + round(hours * HOUR) + ns(seconds), clock=Clock("local"))


def series(times_ns, watts=100.0):
    return table(READINGS, time_ns=times_ns, sensor=power(RUN).sensors[0].id, signal="power_sample", value=watts)


@pytest.mark.parametrize("hours", [0, 5.5, -8, 12.75])
def test_a_missing_zone_is_found_exactly(hours):
    timeline = aligned(trace(RUN), local(RUN, hours))
    assert (timeline.inputs[1].method, timeline.inputs[1].offset_ns) == ("zone by correlation", -hours * HOUR)
    assert timeline.readings.time_ns.tolist() == TRUE_NS.tolist()


def test_a_log_of_hours_overlaps_in_many_zones_and_the_power_picks_one():
    log, quiet = local(RUN, 2), np.arange(10, 5400, 0.02)
    around = [series(EPOCH_NS + 2 * HOUR + ns(times)) for times in (-quiet[::-1], quiet)]
    long = replace(log, readings=concat([around[0], log.readings, around[1]]))
    assert aligned(trace(RUN), long).inputs[1].offset_ns == -2 * HOUR
    flat = replace(long, readings=long.readings.assign(value=100.0))
    assert "(+01:00, +02:00, +03:00)" in refused(trace(RUN), flat)


def test_a_zone_and_a_skew_together():
    timeline = aligned(trace(RUN), local(RUN, -5, seconds=2.7))
    assert abs(timeline.inputs[1].offset_ns - (5 * HOUR - 2.7e9)) < 3e6
    assert codes(timeline) == ["clock_skew"]


def test_flat_power_takes_the_only_zone_that_overlaps_and_says_so():
    timeline = aligned(trace(RUN), local(replace(RUN, readings=np.full(len(RUN.times), 300.0)), 1))
    assert (timeline.inputs[1].offset_ns, codes(timeline)) == (-HOUR, ["clock_zone"])


def test_a_zone_is_not_guessed_where_another_may_be_right():
    seconds = np.arange(-2400, 5)  # this log was stopped half-way through the trace
    log = replace(
        local(RUN, 0),
        readings=table(READINGS, time_ns=EPOCH_NS + ns(seconds), sensor=uuid(0), signal="power", value=300.0),
    )
    assert "--timezone" in refused(
        trace(RUN), replace(log, readings=log.readings.assign(time_ns=log.readings.time_ns + 4 * HOUR))
    )
    day = replace(log, readings=log.readings.assign(time_ns=EPOCH_NS + 36 * ns(seconds + 1200)))
    assert "--timezone" in refused(power(RUN, source="recording"), day)


def test_a_local_log_of_another_run_is_refused():
    assert "no time zone" in refused(trace(RUN), local(RUN, 1, seconds=60))
    assert ONE_RUN in refused(trace(RUN), local(program(1), 1))


@pytest.mark.parametrize(("zone", "hours"), [("+05:30", 5.5), ("UTC-8", -8), ("utc", 0), ("Europe/Paris", 2)])
def test_a_given_zone(zone, hours):
    given = aligned(trace(RUN), local(RUN, hours), timezone=zone).inputs[1]
    assert (given.method, given.offset_ns) == ("timezone", -hours * HOUR)
    assert ONE_RUN in refused(trace(RUN), local(RUN, hours + 1), timezone=zone)


@pytest.mark.parametrize("zone", ["Mars/Olympus", "../etc", "+25:00", "Europe"])
def test_an_unknown_zone(zone):
    assert "Europe/Paris" in refused(local(RUN, 0), timezone=zone)


@pytest.mark.parametrize(
    "start", ["2026-10-25 00:59:56", "2026-03-29 00:59:56", "2026-10-25 01:30", "2026-10-25 00:30"]
)
def test_daylight_saving_begins_or_ends_around_the_run(start):
    origin_ns = pd.Timestamp(start).value
    true = power(RUN, origin_ns=origin_ns, clock=Clock("local"))
    shown = pd.to_datetime(true.readings.time_ns, utc=True).dt.tz_convert("Europe/Paris").dt.tz_localize(None)
    log = replace(true, readings=true.readings.assign(time_ns=shown.astype("int64")))
    timeline = aligned(trace(RUN, origin_ns=origin_ns), log, timezone="Europe/Paris")
    assert timeline.readings.time_ns.tolist() == true.readings.time_ns.tolist()


def test_files_that_are_all_local_share_a_zone():
    files = trace(RUN, origin_ns=EPOCH_NS + HOUR, clock=Clock("local")), local(RUN, 1)
    assert [(given.offset_ns, given.method) for given in aligned(*files).inputs] == [(0, "own clock")] * 2


def test_readings_stamped_in_whole_seconds_are_centred_and_uncertain():
    given = aligned(power(RUN, clock=Clock(resolution_ns=10**9))).inputs[0]
    assert (given.offset_ns, given.uncertainty_ns) == (5e8, pytest.approx(1e9 / 12**0.5))


def recorded(error_s, every=1.0, **fields):
    """A recording by a wall clock that is `error_s(true time)` ahead."""
    moments = np.arange(-0.5, 8.6, every)
    pairs = tuple(
        {"realtime": EPOCH_NS + ns(t + error_s(t))}
        | dict.fromkeys(("monotonic", "monotonic_raw", "boottime"), BOOT_NS + ns(t))
        for t in moments
    )
    return power(replace(RUN, times=RUN.times + error_s(RUN.times)), clock=Clock(pairs=pairs), **fields)


def test_a_boot_time_trace_is_placed_by_the_recordings_pairs():
    timeline = aligned(trace(RUN, origin_ns=BOOT_NS, clock=Clock("boottime")), recorded(lambda t: 0 * t))
    given = timeline.inputs[0]
    assert (given.offset_ns, given.method, given.uncertainty_ns) == (EPOCH_NS - BOOT_NS, "clock pairs", 0)


def test_a_traces_own_pairs_show_that_it_is_of_another_boot():
    clock = Clock("boottime", pairs=({"realtime": EPOCH_NS - 24 * HOUR, "boottime": BOOT_NS},))
    assert ONE_RUN in refused(trace(RUN, origin_ns=BOOT_NS, clock=clock), recorded(lambda t: 0 * t))


def test_boot_time_files_need_no_pairs_among_themselves():
    files = trace(RUN, origin_ns=BOOT_NS), power(RUN, origin_ns=BOOT_NS)
    timeline = aligned(*(replace(file, clock=Clock("boottime")) for file in files))
    assert [(given.offset_ns, given.uncertainty_ns) for given in timeline.inputs] == [(0, 0)] * 2


@pytest.mark.parametrize("step", [2.0, -0.3, -2.0, 3600, -3600])
@pytest.mark.parametrize("every", [1.0, 9.0])
def test_a_step_of_the_wall_clock_is_undone(step, every):
    timeline = aligned(trace(RUN, clock=Clock(anchor_ns=EPOCH_NS)), recorded(lambda t: step * (t > 4.13), every))
    assert np.abs(timeline.readings.time_ns - TRUE_NS).max() <= 2
    assert codes(timeline) == ["clock_step"]


def test_sorted_readings_of_a_time_shown_twice_are_dropped_and_counted():
    stepped = recorded(lambda t: -0.51 * (t > 4.13))
    stepped = replace(stepped, readings=stepped.readings.sort_values("time_ns"))
    timeline = aligned(trace(RUN, clock=Clock(anchor_ns=EPOCH_NS)), stepped)
    kept = timeline.readings
    assert np.allclose(np.interp(kept.time_ns - EPOCH_NS, ns(RUN.times), RUN.readings), kept.value)
    assert 45 <= len(TRUE_NS) - len(kept) <= 55
    assert f"{len(TRUE_NS) - len(kept)} readings" in timeline.warnings[0].message


def test_a_trace_that_began_after_the_step_and_other_files_on_the_wall_clock():
    after = EPOCH_NS + 30 * 10**9
    steady = trace(RUN, origin_ns=after, between=(3, 8), clock=Clock(anchor_ns=after + 3 * 10**9))
    regions = Capture("regions.csv", "kokkos", ranges=ranges(("across", 1, 34)))
    timeline = aligned(steady, recorded(lambda t: 30.0 * (t > 2.13)), regions)
    assert np.abs(timeline.readings.time_ns - (TRUE_NS - EPOCH_NS + after)).max() <= 2
    assert (timeline.ranges[["start_ns", "end_ns"]] - after).to_numpy().tolist() == [[1e9, 4e9]]
    assert timeline.inputs[0].offset_ns == 0


def test_drift_is_followed():
    drifting = recorded(lambda t: 4e-4 * t)
    for steady in (trace(RUN, clock=Clock(anchor_ns=EPOCH_NS)), trace(RUN, origin_ns=BOOT_NS, clock=Clock("boottime"))):
        timeline = aligned(steady, drifting)
        began = timeline.work.start_ns[0] - ns(RUN.kernels.start[0])
        assert np.abs(timeline.readings.time_ns - began - ns(RUN.times)).max() < 1000
        assert (timeline.inputs[1].method, codes(timeline)) == ("clock pairs", [])
