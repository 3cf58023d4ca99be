"""What several files hold is counted once."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support import codes
from tests.support.captures import aligned, gpu, launched, meter, paths, power, program, ranges, trace
from tests.support.files import EPOCH_NS, ns, uuid
from tracemerge.model.capture import Capture, Clock, Process
from tracemerge.model.columns.tables import NONE, READINGS, concat, table
from tracemerge.model.errors import Caveat
from tracemerge.model.hardware import Device, Sensor

RUN = program()
LATER = replace(RUN, times=RUN.times + 0.007)


def with_signal(capture, signal, times, values):
    more = table(READINGS, time_ns=EPOCH_NS + ns(times), sensor=capture.sensors[0].id, signal=signal, value=values)
    return replace(capture, readings=concat([capture.readings, more]))


def times(timeline, signal="power_sample"):
    return (timeline.readings.time_ns[timeline.readings.signal == signal].to_numpy() - EPOCH_NS) / 1e9


def test_a_gpu_in_three_files_is_one_sensor_with_the_best_series_of_each_signal():
    slow = program(period=0.1)
    smi = power(slow, source="smi", devices=[Device(index=0)], format="nvidia-smi")
    plugin = power(slow, devices=[Device(pci_bus_id=gpu().pci_bus_id)], signal="power_instant")
    traced = trace(RUN, devices=plugin.devices, sensors=plugin.sensors, readings=plugin.readings)
    files = [with_signal(smi, "temperature", [1, 2], 50), traced, power(RUN)]
    for order in (files, files[::-1]):
        timeline = aligned(*order)
        assert (timeline.devices, [sensor.id for sensor in timeline.sensors]) == ((gpu(),), [uuid(0)])
        assert set(timeline.readings.sensor) == {uuid(0)}
        assert times(timeline) == pytest.approx(RUN.times, abs=1e-9)
        assert times(timeline, "temperature").tolist() == [1, 2]
        assert codes(timeline) == []


def test_two_recordings_of_one_time_never_interleave():
    timeline = aligned(power(RUN, between=(-1, 6)), power(LATER, source="again", between=(3, 9)))
    assert np.diff(times(timeline)).min() > 0.01
    assert (times(timeline)[0], times(timeline)[-1]) == pytest.approx((RUN.times[0], LATER.times[-1]))


def test_consecutive_recordings_join_though_only_some_overlap_the_trace():
    parts = [power(RUN, source=str(span), between=span) for span in ((-1, 3), (3, 6), (6, 9))]
    assert times(aligned(trace(RUN, between=(1, 5)), *parts)) == pytest.approx(RUN.times, abs=1e-9)


def test_a_slow_log_of_the_whole_day_does_not_hide_a_sharp_recording():
    day = replace(RUN, times=np.arange(-3000, 3000, 10.0), readings=np.full(600, 300.0))
    slow = power(day, source="day", signal="power", format="omnistat")
    covered = aligned(trace(RUN), slow, power(RUN))
    assert len(times(covered)) == len(RUN.times)
    assert np.ptp(covered.readings.time_ns.to_numpy()) < 10e9
    assert len(times(aligned(trace(RUN), slow, power(RUN, between=(0, 2))), "power")) == 600


@pytest.mark.parametrize("zero", [0, 5e6, 1400])
def test_counters_with_different_zeros_join(zero):
    first = with_signal(power(RUN, between=(0, 3)), "energy", [0, 1, 2], [1000, 1100, 1200])
    second = with_signal(power(RUN, source="next", between=(4, 7)), "energy", [4, 5, 6], zero + np.arange(3) * 100)
    readings = aligned(first, second).readings
    assert readings.value[readings.signal == "energy"].tolist() == [1000, 1100, 1200, 1400, 1500, 1600]


def test_two_unnamed_gpus_that_show_different_power_are_reported():
    files = [power(replace(RUN, readings=RUN.readings * n), source=f"gpu{n}.csv", devices=[Device()]) for n in (1, 2)]
    timeline = aligned(*files)
    assert codes(timeline) == ["sensors_disagree"]
    assert timeline.sensors[0].doubt.untraced_rival == pytest.approx(1)  # so that bounds reach the other file


def test_different_sensors_stay_apart():
    logs = [power(RUN, source=f"log{n}", devices=[gpu(n)], sensors=(Sensor("GPU", devices=(0,)),)) for n in (0, 1)]
    logs = [
        replace(log, readings=log.readings.assign(sensor=meter(RUN).readings.sensor.cat.rename_categories(["GPU"])))
        for log in logs
    ]
    timeline = aligned(meter(RUN, "unix", EPOCH_NS), *logs)
    assert [(s.id, s.devices) for s in timeline.sensors] == [("GPU", (0,)), ("GPU in log1", (1,)), ("meter", ())]
    assert timeline.readings.sensor.value_counts().tolist() == [len(RUN.times)] * 3


def test_the_uncertainty_is_that_of_the_file_whose_power_is_used():
    rough = power(program(period=0.1), source="log", origin_ns=0, signal="power", clock=Clock("zero"), format="meter")
    assert aligned(trace(RUN), rough).clock_uncertainty_ns[uuid(0)] > 0
    assert aligned(trace(RUN), rough, power(RUN)).clock_uncertainty_ns[uuid(0)] == 0


def test_raw_readings_outrank_a_resampled_copy_with_more_rows():
    filled = power(program(period=0.01), source="export.csv", between=(0, 8), warnings=(Caveat("resampled", ""),))
    assert times(aligned(filled, power(RUN))) == pytest.approx(RUN.times, abs=1e-9)


@pytest.mark.parametrize("owner", [(7, 7), (7, 99), (NONE, NONE), (0, 0)])
def test_a_marker_that_is_also_a_range_does_not_nest_in_itself(owner):
    traced = launched([("step", 1, 2), ("step", 3, 4)], ("k", 1.5))
    marks = ranges(*(("step", t - 3e-4, t + 1.0003, *owner) for t in (1, 3, 5)))
    timeline = aligned(Capture("marks", "recording", ranges=marks), traced)
    assert (paths(timeline), timeline.path_names(), len(timeline.ranges)) == ({"k": "step"}, [("step",)], 3)


def test_recursion_and_other_processes_ranges_are_no_repeats():
    marks = Capture("marks", "recording", ranges=ranges(("solve", 0, 10), ("solve", 4, 6, 8, 8)))
    timeline = aligned(marks, launched([("solve", 4, 6)], ("k", 5)))
    assert (paths(timeline), len(timeline.ranges)) == ({"k": "solve/solve"}, 3)


def test_what_several_recordings_say_is_joined():
    one = {"command": ["a"], "tags": {"mhz": "1100"}, "runs": [[0, 10], [20, 30]], "exit_code": 0}
    two = {"command": ["b"], "tags": {"round": "3"}, "runs": [[1, 12]], "exit_code": 9}
    timeline = aligned(
        power(RUN, about=one, processes={7: Process("python", rank=3)}),
        power(RUN, source="other", about=two),
        trace(RUN, processes={7: Process("train")}),
    )
    tags = {"mhz": "1100", "round": "3"}
    assert timeline.about == {"command": ["a"], "tags": tags, "runs": [[0, 12], [20, 30]], "exit_code": 9}
    assert timeline.processes == {7: Process("train", rank=3)}
