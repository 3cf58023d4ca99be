import numpy as np
import pytest

from tests.support import codes
from tests.support.files import EPOCH_NS
from tracemerge.model.capture import Capture, Clock
from tracemerge.model.columns.tables import RANGES, READINGS, WORK, table
from tracemerge.model.errors import TracemergeError
from tracemerge.model.hardware import Sensor
from tracemerge.readers.checks import check_capture


def power(values, signal="power", devices=(0,), sensor="s"):
    times = EPOCH_NS + np.arange(len(values)) * 10**9
    readings = table(READINGS, time_ns=times, sensor=sensor, signal=signal, value=values)
    return check_capture(Capture("f", "test", sensors=(Sensor("s", devices=devices),), readings=readings))


def test_impossible_intervals_are_dropped_and_named():
    spans = {"a": (1, 5), "empty": (5, 5), "back": (9, 3), "unset": (-EPOCH_NS, 7), "endless": (2, 10**18)}
    start, end = EPOCH_NS + np.array(list(spans.values())).T
    capture = check_capture(Capture("f", "test", work=table(WORK, start_ns=start, end_ns=end, name=list(spans))))
    assert list(capture.work.name) == ["a", "empty"]
    assert codes(capture) == ["absurd_times", "backward_intervals", "untimed_events"]
    assert "2 device events" in capture.warnings[0].message
    assert "'back'" in capture.warnings[1].message
    assert "'empty'" in capture.warnings[2].message


def test_a_clock_that_starts_at_zero_may_say_zero_or_less():
    ranges = table(RANGES, start_ns=[-5, 0], end_ns=[0, 9], name="r")
    capture = check_capture(Capture("f", "test", clock=Clock("zero"), ranges=ranges))
    assert (len(capture.ranges), codes(capture)) == (2, [])


def test_readings_that_are_no_power_are_dropped_and_counted():
    capture = power([100, np.nan, -3, 65535, np.inf, 0, 120])
    assert (list(capture.readings.value), codes(capture)) == ([100, 120], ["bad_readings"])
    assert "5 of 7" in capture.warnings[0].message


@pytest.mark.parametrize(("values", "signal"), [([250e3, 260e3, 0], "power"), ([0, 250e3, 250e3, 750e3], "energy")])
def test_milliwatts_taken_for_watts_are_refused(values, signal):
    with pytest.raises(TracemergeError, match=r"typically 25\d,000 W.*--power-unit"):
        power(values, signal)


def test_a_thousandth_of_the_power_is_refused():
    with pytest.raises(TracemergeError, match=r"typically 0\.2\d W.*--power-unit"):
        power([0.25, 0.26])


@pytest.mark.parametrize(
    "sound",
    [
        {"values": [5600, 5500], "devices": ()},  # eight GPUs in one column
        {"values": [0] * 30},  # a second die
        {"values": [9e9] * 60 + [9e9 + 18e3] * 60 + [9e9 + 36e3], "signal": "energy"},  # 300 W, refreshed each minute
        {"values": [-5, 2e9], "signal": "temperature"},
        {"values": [-5, 2e9], "sensor": "only drawn"},
    ],
)
def test_what_is_sound_is_left_alone(sound):
    capture = power(**sound)
    assert (list(capture.readings.value), codes(capture)) == (sound["values"], [])


def test_mangled_names_become_readable_or_stay():
    names = ["_Z4gemmIfEvPT_.kd", "_Znot a name", "plain"]
    work = table(WORK, start_ns=[1] * 3, end_ns=[2] * 3, name=names)
    capture = check_capture(Capture("f", "test", work=work))
    assert list(capture.work.name) == ["void gemm<float>(float*)", *names[1:]]
    assert codes(capture) == ["mangled_names"]
    assert "1 kernel cannot be decoded as C++ and stay mangled, such as '_Znot a name'" in capture.warnings[0].message


def test_a_long_mangled_name_is_decoded_and_an_absurd_one_stays():
    names = [f"_Z2000{'k' * 2000}v", f"_Z1f{'P' * 200_000}i"]
    work = table(WORK, start_ns=[1] * 2, end_ns=[2] * 2, name=names)
    assert list(check_capture(Capture("f", "test", work=work)).work.name) == [f"{'k' * 2000}()", names[1]]


@pytest.mark.parametrize(
    ("step_w", "held_w", "warned"), [(0.001, 400, True), (0.001, 70, True), (1, 400, True), (1, 70, False)]
)
def test_a_sensor_that_stands_still_for_a_part_of_the_run(step_w, held_w, warned):
    watts = np.round(np.random.default_rng(0).uniform(70, 500, 200) / step_w) * step_w
    assert codes(power(watts)) == []
    watts[100:150] = held_w
    assert codes(power(watts)) == ["frozen_sensor"] * warned
    assert not warned or "for 49 s" in power(watts).warnings[0].message


def test_a_counter_that_stops_is_frozen_and_one_that_moves_seldom_is_not():
    steps = np.full(2000, 300.0)
    assert codes(power(np.repeat(np.cumsum(steps[:50]), 40), "energy")) == []
    steps[500:600] = 0
    assert codes(power(np.cumsum(steps), "energy")) == ["frozen_sensor"]


@pytest.mark.parametrize(("usual_ns", "expected"), [(1, []), (10**6, ["untimed_events"])])
def test_kernels_of_no_length_are_reported_unless_their_namesakes_are_as_brief(usual_ns, expected):
    lengths = np.array([10**6, usual_ns, 0])
    work = table(WORK, start_ns=[EPOCH_NS] * 3, end_ns=EPOCH_NS + lengths, name=["long", "k", "k"])
    assert codes(check_capture(Capture("f", "test", work=work))) == expected


def test_a_node_s_sensor_can_freeze_too():
    readings = table(READINGS, time_ns=EPOCH_NS + np.arange(30) * 10**9, sensor="n", signal="power", value=900)
    assert codes(check_capture(Capture("f", "test", sensors=(Sensor("n", "node"),), readings=readings))) == [
        "frozen_sensor"
    ]
