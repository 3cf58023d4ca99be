import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tracemerge.recorder.sensors.base import EnergyCounter, LiveSensor


def totals(raw, range_j, step_s=0.05):
    sensor, clock = LiveSensor("zone", "", "cpu", []), itertools.count(0, step_s)
    counter = EnergyCounter(sensor, range_j, lambda: next(clock))
    return [counter.update(joules) for joules in raw], set(sensor.warnings)


@pytest.mark.parametrize(
    ("raw", "range_j", "expected", "warning"),
    [
        ([65_530, 65_535, 4, 9], 65_536, [65_530, 65_535, 65_540, 65_545], None),
        ([3995, 4000, 0.01, 5.01], None, [3995, 4000, None, 4005], "counter_reset"),
        ([500, 505, 504.9, 515], 65_536, [500, 505, None, 515], "counter_step"),
        ([30_000, 30_005, 2, 7], 262_143, [30_000, 30_005, None, 30_010], "counter_reset"),
        ([500, 505, 9e9, 9e9 + 5], None, [500, 505, None, 510], "counter_reset"),
    ],
)
def test_wraps_steps_back_resets_and_jumps(raw, range_j, expected, warning):
    assert totals(raw, range_j) == (pytest.approx(expected), {warning} - {None})


def test_a_silence_long_enough_to_hide_a_lap_is_a_gap():
    sensor, clock = LiveSensor("zone", "", "cpu", []), iter([0, 1, 1000])
    counter = EnergyCounter(sensor, 65_536, lambda: next(clock))
    assert [counter.update(joules) for joules in (0, 200, 3400)] == [0, 200, None]


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.floats(0, 1e6), min_size=2, max_size=20), st.sampled_from([None, 65_536, 1e6]))
def test_the_total_never_falls_or_leaps(raw, range_j):
    known = [total for total in totals(raw, range_j)[0] if total is not None]
    assert all(0 <= after - before <= 25_000 for before, after in itertools.pairwise(known))
