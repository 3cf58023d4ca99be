"""With no device trace, the span stands for the work."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import tracemerge
from tests.support import FIXTURES, codes, row
from tests.support.attribution import captured, merged
from tests.support.files import EPOCH_NS, ns, uuid
from tests.support.simulation import schedule, simulate
from tracemerge.model.capture import Capture
from tracemerge.model.columns.tables import NONE, RANGES, READINGS, concat, table
from tracemerge.model.hardware import Device, Sensor

about = partial(pytest.approx, rel=1e-3)
STEP = (("forward", 0, 0.045, 600), ("backward", 0.045, 0.13, 480))
TIMES = np.arange(-1, 11, 0.02)


def spans(*rows):
    """Rows of (name, start, end, pid, role), where the last two may be left out."""
    name, start, end, pid, role = zip(*((*row, *(1, "region")[len(row) - 3 :]) for row in rows), strict=True)
    start, end = ([EPOCH_NS + ns(time) for time in times] for times in (start, end))
    ranges = table(RANGES, name=name, start_ns=start, end_ns=end, pid=pid, tid=pid, role=role)
    return Capture("spans", "test", "node0", ranges=ranges)


def series(sensor, signal, values, times=TIMES):
    return table(
        READINGS, time_ns=EPOCH_NS + (times * 1e9).astype(np.int64), sensor=sensor, signal=signal, value=values
    )


def steady(*watts, pids=None):
    devices = tuple(Device(uuid(n), name="H100", pids=(pids[n],) if pids else ()) for n in range(len(watts)))
    sensors = tuple(Sensor(device.uuid, devices=(n,)) for n, device in enumerate(devices))
    readings = concat([series(sensor.id, "power_sample", level) for sensor, level in zip(sensors, watts, strict=True)])
    return Capture("power", "recording", "node0", devices=devices, sensors=sensors, readings=readings)


def test_short_fenced_spans_are_unblurred():
    run = simulate(schedule(np.random.default_rng(2), {"hot": 330.0, "cool": 20.0}, 8, 0.003, 0.03), 8, noise_w=3)
    result = merged(spans(*run.kernels[["name", "start", "end"]].itertuples(index=False)), captured(run)[1])
    assert dict(zip(result.regions.name, result.regions.energy_j, strict=True)) == about(dict(run.truth), rel=0.02)
    assert result.regions.idle_j.isna().all()
    assert (result.basis, result.warnings[0].code) == ("spans", "spans")


def test_nested_spans_count_once():
    result = merged(spans(("outer", 0, 8), ("inner", 1, 3), ("solve", 1, 2, 1, "kernel")), steady(100))
    outer = row(result.regions, "outer")
    assert (outer["energy_j"], outer["self_j"], row(result.regions, "inner")["energy_j"]) == about((800, 600, 200))
    assert row(result.kernels, "solve")["energy_j"] == about(100)
    assert result.sensors.attributed_j[0] == about(800)


def test_unfenced_kernels_have_no_energy():
    result = merged(spans(("outer", 0, 8), ("solve", 1, 1.001, 1, "launch")), steady(100))
    assert np.isnan(row(result.kernels, "solve")["energy_j"])
    assert "launch_times" in codes(result)


def test_processes_on_one_sensor_share_each_instant():
    result = merged(spans(("a", 0, 6, 1), ("b", 2, 8, 2), ("job", 0, 9, NONE)), steady(100))
    assert [row(result.regions, name)["energy_j"] for name in ("a", "b", "job")] == about([400, 400, 900])
    assert row(result.regions, "job")["processes"] == 2


def test_a_host_s_span_counts_the_time_of_a_process_inside_it_once():
    job = row(merged(spans(("a", 2, 6, 1), ("job", 0, 9, NONE)), steady(100)).regions, "job")
    assert (job["energy_j"], job["self_j"], job["time_s"]) == about((900, 500, 9))


def test_a_span_draws_on_its_own_devices_or_else_on_all():
    result = merged(spans(("a", 0, 2, 1), ("b", 0, 2, 2), ("c", 4, 6, 3)), steady(100, 300, pids=(1, 2)))
    assert [row(result.regions, name)["energy_j"] for name in "abc"] == about([200, 600, 800])


def card(*rows):
    """An MI250X that idles at 90 W, with process 1 on one die and 2 on the other. Rows are (start, end, watts more)."""
    devices = tuple(Device(index=n, name="AMD Instinct MI250X", vendor="amd", pids=(n + 1,)) for n in (0, 1))
    joules = 90 * (TIMES + 1) + sum(watts * (TIMES.clip(start, end) - start) for start, end, watts in rows)
    joules += np.random.default_rng(0).normal(0, 0.02, len(TIMES))
    sensors = (Sensor("card", devices=(0, 1)),)
    return Capture(
        "power", "recording", "node0", devices=devices, sensors=sensors, readings=series("card", "energy", joules)
    )


def on_two_dies(hot, cool):
    """Merge kernels of 200 W and of 30 W above idle, each a list of (start, end). Give their rows and true joules."""
    kernels = [("hot", *span, 1, "kernel") for span in hot] + [("cool", *span, 2, "kernel") for span in cool]
    power = card(*((*span, 200) for span in hot), *((*span, 30) for span in cool))
    found = merged(spans(("solve", 0, 10, 1), ("solve", 0, 10, 2), *kernels), power).kernels.set_index("name")
    return found.assign(truth=found.time_s * [245 if name == "hot" else 75 for name in found.index])


def test_each_die_s_spans_get_their_own_power():
    hot, cool = (np.cumsum(np.random.default_rng(seed).uniform(0.1, 0.25, 48)).reshape(-1, 2) for seed in (1, 2))
    found = on_two_dies(hot, cool)
    assert found.energy_j.tolist() == pytest.approx(found.truth.tolist(), rel=0.05)
    assert found.truth.between(found.low_j, found.high_j).all()


def test_dies_in_lockstep_are_unresolved():
    together = np.arange(0.5, 9.3, 0.2).reshape(-1, 2)
    found = on_two_dies(together, together)
    assert found.energy_j.sum() == pytest.approx(found.truth.sum(), rel=0.01)
    assert not found.resolved.any()
    assert found.truth.between(found.low_j, found.high_j).all()


def test_a_span_of_no_die_draws_on_both_and_a_lone_process_gets_the_card():
    result = merged(spans(("a", 1, 3, 1), ("b", 1, 3, 2), ("job", 0, 9, NONE)), card())
    assert [row(result.regions, name)["energy_j"] for name in ("a", "b", "job")] == about([90, 90, 810], rel=0.01)
    assert not result.regions.unmeasured_s.any()
    assert row(merged(spans(("a", 1, 3, 1)), card()).regions, "a")["energy_j"] == about(180)


def node(*sensors):
    times = np.arange(-1, 11, 0.1)
    readings = concat([series(sensor.id, "energy", 1e6 + watts * times, times) for sensor, watts in sensors])
    return Capture("node", "recording", "node0", sensors=tuple(sensor for sensor, _ in sensors), readings=readings)


PACKAGE, CORES = (Sensor("package", "cpu", inside="node"), 50), (Sensor("cores", "cpu", inside="package"), 30)


def test_other_sensors_stand_beside_and_nested_ones_are_not_added():
    result = merged(spans(("a", 1, 5)), steady(100), node((Sensor("node", "node"), 400), PACKAGE, CORES))
    found = row(result.regions, "a")
    assert (found["energy_j"], found["cpu_j"], found["node_j"]) == about((400, 200, 1600))
    assert np.isnan(found["memory_j"])
    assert list(result.sensors.id[result.sensors.primary]) == [uuid(0)]


def test_with_no_gpu_sensor_the_widest_is_primary():
    result = merged(spans(("a", 1, 5)), node((Sensor("node", "node"), 400), PACKAGE))
    assert row(result.regions, "a")["energy_j"] == about(1600)


def test_a_sensor_that_reads_zero_measures_nothing():
    result = merged(spans(("a", 1, 5)), steady(0))
    assert np.isnan(row(result.regions, "a")["energy_j"])
    assert {"unusable_sensor", "no_power"} <= set(codes(result))


def test_a_span_between_slow_readings_is_unresolved():
    times = np.arange(-20.0, 40, 10)
    power = replace(steady(1), readings=series(uuid(0), "power", [100, 100, 110, 400, 420, 100], times))
    found = row(merged(spans(("a", 3, 4)), power).regions, "a")
    assert not found["resolved"]
    assert found["low_j"] < 110 < 350 < found["high_j"]


def test_a_slow_first_step_does_not_distort_the_steady_ones():
    starts = 1 + 0.13 * np.arange(30)
    steady_steps = [(n, round(t + a, 4), round(t + b, 4), w, 0) for t in starts for n, a, b, w in STEP]
    run = simulate([("forward", 0.66, 0.7, 600, 0), ("backward", 0.82, 0.9, 480, 0), *steady_steps], 5.2, noise_w=15)
    marked = [("forward", 0.45, 0.7), ("backward", 0.7, 1.0), *(row[:3] for row in steady_steps)]
    result = merged(spans(*marked), captured(run)[1])
    assert result.sensors.lag_s[0] == pytest.approx(0.013, rel=0.2)
    assert row(result.regions, "forward")["energy_j"] == pytest.approx(run.truth["forward"] + 0.21 * 110, rel=0.02)


@pytest.mark.parametrize(("prepare_s", "turn_s", "most_error"), [(0.2, 0.3, 0.02), (0.08, 0.06, 0.12)])
def test_calls_of_one_region_that_differ_in_power_do_not_pass_for_a_slow_sensor(prepare_s, turn_s, most_error):
    watts = {"hot": 440, "cool": 60}
    turns = [(name, watts[turn]) for turn in 10 * ["hot", "cool", "cool", "hot"] for name in ("prepare", turn)]
    edges = (0.2 + np.cumsum([0, *(prepare_s if name == "prepare" else turn_s for name, _ in turns)])).round(4)
    rows = [(name, start, end, w, 0) for (name, w), start, end in zip(turns, edges, edges[1:], strict=False)]
    run = simulate(rows, edges[-1] + 0.3, noise_w=3)
    result = merged(spans(*(row[:3] for row in rows)), captured(run)[1])
    found = result.regions.set_index("name").assign(truth=run.truth)
    assert result.sensors.window_s[0] < 0.05
    assert found.energy_j.tolist() == pytest.approx(found.truth.tolist(), rel=most_error)
    assert found.truth.between(found.low_j, found.high_j).all()


def test_regions_add_up_over_repeated_runs():
    result = tracemerge.merge(FIXTURES / "formats" / "recording-1.parquet")
    regions = result.regions
    assert "unequal" not in repr(result)  # the host's own region is no process
    assert dict(zip(regions.path, regions.calls, strict=True)) == {("run",): 2, ("run", "solve"): 2}


@pytest.mark.parametrize(("pid", "level"), [(NONE, "note"), (1, "warning")])
def test_whole_runs_of_a_program_leave_nothing_queued(pid, level):
    result = merged(spans(("run", 1, 2, pid), ("run", 2.1, 3, pid)), steady(300))
    assert [one.level for one in result.warnings if one.code == "spans"] == [level]
