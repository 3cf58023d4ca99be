"""Spoiled runs give the right figures, or say why not and call no affected row resolved. Sound runs raise no alarm."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import tracemerge
from benchmarks import ablation
from tests.support import codes, row, said
from tests.support.attribution import merged
from tests.support.captures import aligned, gpu, meter, power, program, trace
from tests.support.files import EPOCH_NS, PID, Nsys, ns, uuid
from tests.support.simulation import IDLE_W, loop, simulate
from tracemerge.align import align
from tracemerge.model.capture import Process
from tracemerge.model.columns.tables import READINGS, concat, table
from tracemerge.model.options import AlignOptions, ReadOptions
from tracemerge.readers import read_file

RUN = program()


def holds(result, run=RUN):
    rows = result.kernels.set_index("name")
    return run.truth.between(rows.low_j[run.truth.index], rows.high_j[run.truth.index]).all()


def late(run, seconds, after=-np.inf):
    times = run.times + seconds * (run.times > after)
    order = np.argsort(times)
    return replace(run, times=times[order], readings=run.readings[order])


def with_signal(capture, signal, value):
    more = table(READINGS, time_ns=EPOCH_NS + ns(RUN.times[::5]), sensor=uuid(0), signal=signal, value=value)
    return replace(capture, readings=concat([capture.readings, more]))


@pytest.mark.parametrize("skew_s", [0.01, -0.028])
def test_a_small_skew_is_corrected(skew_s):
    result = merged(trace(RUN), power(late(RUN, skew_s)))
    assert codes(result) == ["clock_skew"]
    assert result.inputs[1].offset_ns / 1e9 == pytest.approx(-skew_s, abs=1.5e-3)
    assert holds(result) and result.kernels.resolved.all()


def test_a_small_skew_is_corrected_in_a_fixed_loop_and_for_a_meter():
    looped = simulate(loop({"a": 400, "b": 30, "c": 250, "d": 120}, 0.17, 8), 8, noise_w=4)
    assert aligned(trace(looped), power(late(looped, 0.015))).inputs[1].offset_ns == pytest.approx(-15e6, abs=2e6)
    sharp = program(lag=0, delay=0, period=0.005)
    result = merged(trace(sharp), meter(late(sharp, 0.15), "unix", EPOCH_NS))
    assert codes(result) == ["clock_skew"]
    assert result.sensors.delay_s[0] == pytest.approx(0.15, abs=2e-3)
    assert holds(result, sharp) and result.kernels.resolved.all()


def test_a_fixed_loop_is_not_moved_by_one_kernel():
    looped, _ = ablation.loops(12)  # five kernels of 10 ms, whose power falls towards their ends
    result = merged(trace(looped), power(looped))
    assert result.inputs[1].offset_ns == 0 and holds(result, looped)


def test_a_given_offset_and_a_delay_that_is_being_measured_stay():
    files = trace(RUN), power(late(RUN, 0.012))
    pinned = aligned(*files, offsets={"power": 0})
    assert (codes(pinned), pinned.inputs[1].offset_ns) == (["clock_doubt"], 0)
    assert align("node0", files, AlignOptions(), trust_delay=False).inputs[1].offset_ns == 0


@pytest.mark.parametrize(("step_s", "after_s"), [(0.02, 4), (-0.2, 3), (0.06, 6)])
def test_a_clock_step_that_the_recording_missed_is_named(step_s, after_s):
    result = merged(trace(RUN), power(late(RUN, step_s, after_s)))
    (message,) = said(result, "unexplained_power")
    assert "likely a clock stepped" in message
    assert holds(result)
    assert set(result.kernels.induced_reason) == {"unexplained"}


def test_only_work_in_the_spoiled_time_loses_its_bounds():
    run = program(seconds=24.0)
    named = replace(run, kernels=run.kernels.assign(name=run.kernels.name + np.where(run.kernels.start < 20, "1", "2")))
    rows = merged(trace(named), power(late(run, 0.06, 21.5))).kernels
    assert (row(rows, "gemm1")["resolved"], row(rows, "gemm2")["resolved"]) == (True, False)


def test_the_power_of_another_run_resolves_nothing():
    steady = simulate(loop({"a": 400, "b": 100}, 0.004, 8), 8)
    result = merged(trace(steady), power(RUN))
    assert "different runs" in said(result, "unexplained_power")[0]
    assert not result.processes.resolved.any()


@pytest.mark.parametrize(
    ("pause", "signal", "value"), [(0, "utilization", 0), (0, "power_limit", 700), (1, "temperature", 30)]
)
def test_an_idle_gpu_resolves_nothing(pause, signal, value):
    flat = replace(RUN, readings=np.random.default_rng(0).normal(76, 0.3, len(RUN.times)))
    result = merged(trace(program(pause=pause), between=(1, 7)), with_signal(power(flat), signal, value))
    assert "looks idle" in said(result, "unexplained_power")[0]
    assert not result.kernels.resolved.any()


def test_flat_power_at_the_limit_and_a_wild_reading_are_no_misfit():
    flat = replace(RUN, readings=np.random.default_rng(0).normal(699, 2, len(RUN.times)))
    result = merged(trace(program(pause=0), between=(1, 7)), with_signal(power(flat), "power_limit", 700))
    assert codes(result) == []
    wild = replace(RUN, readings=RUN.readings + 1500 * (np.arange(len(RUN.times)) == 200))
    assert "unexplained_power" not in codes(merged(trace(RUN), power(wild)))


def test_a_sensor_that_freezes_under_constant_work_is_left_out():
    run = program(pause=0)
    held = (run.times > 3) & (run.times < 5)
    result = merged(trace(run), power(replace(run, readings=np.where(held, run.readings[held][0], run.readings))))
    assert codes(result) == ["frozen_sensor"]
    assert result.sensors.frozen_s[0] == pytest.approx(2, abs=0.05)
    assert holds(result, run) and result.kernels.resolved.all()


def listing(processes, run=RUN, command="python", beside=()):
    """A recording that saw these processes, by pid, in this order. One with no name could not be looked up."""
    known = {pid: name if isinstance(name, Process) else Process(name) for pid, name in processes.items() if name}
    devices = [gpu(pids=tuple(processes)), gpu(1, pids=beside)]
    return power(run, program(1), devices=devices, processes=known, about={"command": [command, "train.py"]})


def test_a_listed_neighbour_is_not_idle_and_resolves_nothing():
    result = merged(
        trace(RUN), listing({7: "python", 99: "python"}, replace(RUN, readings=RUN.readings + 60 * (RUN.times > 0)))
    )
    assert "process 99 (python)" in said(result, "other_process")[0]
    assert holds(result) and not result.kernels.resolved.any()
    sensor = result.sensors.iloc[0]
    idle_s = sensor.traced_s - result.kernels.time_s.sum()
    assert (sensor.idle_j / idle_s, sensor.foreign_j / idle_s) == pytest.approx((IDLE_W, 60), abs=7)
    assert sensor.attributed_j + sensor.idle_j + sensor.untraced_j == pytest.approx(sensor.measured_j)


@pytest.mark.parametrize(
    ("processes", "options", "found"),
    [
        ({5: "nsys", 7: "python"}, {}, []),
        ({5: "nsys", 6: "python", 7: "python"}, {}, ["process 6 (python)"]),
        ({5: "torchrun", 7: "python"}, {"command": "torchrun"}, []),
        ({7: "python", 123456: None}, {}, []),  # the host's number for a process in a container
        ({5: "nsys", 123456: None}, {}, []),
        ({5: "nsys", 123456: None, 123457: None}, {}, ["process 123457"]),
        ({7: "python", 8: Process()}, {}, ["process 8"]),  # another user's
        ({7: "python", 8: Process("worker", rank=1)}, {"beside": (8,)}, []),
        ({7: "python", 8: Process("worker", rank=1)}, {}, ["process 8 (worker)"]),
    ],
)
def test_who_is_a_neighbour(processes, options, found):
    assert list(aligned(trace(RUN), listing(processes, **options)).neighbours.get(uuid(0), ())) == found


@pytest.mark.parametrize("lost", ["correlationId % 3 = 0", "start > 5e9", "demangledName = {spin}"])
def test_launches_with_no_kernel_are_lost_events(lost):
    traced = RUN.trace()
    count = traced.db.execute(f"delete from CUPTI_ACTIVITY_KIND_KERNEL where {lost.format(**traced.strings)}").rowcount
    result = tracemerge.merge(traced.write(), RUN.recording())
    assert said(result, "lost_events")[0].startswith(f"{count} launches on node0 ({count / len(RUN.kernels):.0%})")
    regions = result.regions.set_index("name").loc["do_" + RUN.truth.index].set_axis(RUN.truth.index)
    assert RUN.truth.between(regions.low_j, regions.high_j).all()
    assert not regions.resolved.any()


def test_launches_into_a_graph_or_inside_another_launch_are_not_lost():
    traced, thread = RUN.trace(), RUN.trace().thread(tid=5000)
    calls = [
        ("cudaStreamBeginCapture", 0.01),
        *(("cudaLaunchKernel", 0.02 + n / 1e3) for n in range(30)),
        ("cudaStreamEndCapture", 0.1),
    ]
    calls += [("cuLaunchKernel", start + 1e-7) for start in RUN.kernels.start]
    for number, (name, at) in enumerate(calls, 10**6):
        traced.insert("CUPTI_ACTIVITY_KIND_RUNTIME", ns(at), ns(at) + 500, thread, number, traced.string(name))
    assert codes(tracemerge.merge(traced.write(), RUN.recording())) == []


UNFINISHED = "Not all CUDA events might have been collected."


@pytest.mark.parametrize(
    ("messages", "warned"),
    [
        ([(PID, "Number of incomplete CUPTI events dropped: 21.")], ["lost_events"]),
        ([(PID, UNFINISHED)], ["lost_events"]),
        ([(PID + 1, UNFINISHED), (PID, "Not all NVTX events might have been collected."), (None, None)], []),
        ([(PID, UNFINISHED), (PID, "Profiling started due to cudaProfilerStart API invoked in the application.")], []),
    ],
)
def test_nsight_s_own_word_on_lost_events(messages, warned):
    traced = Nsys(1).kernel("k", 0.1, 0.2)
    traced.db.execute("create table DIAGNOSTIC_EVENT (globalPid, text)")
    for pid, message in messages:
        traced.insert("DIAGNOSTIC_EVENT", pid and traced.thread(pid, 0), message)
    assert codes(read_file(traced.write(), ReadOptions())[0]) == warned


def test_a_copy_of_a_meter_s_file_counts_once():
    rows = pd.DataFrame({"unix_s": 1_790_000_000 + np.arange(11), "power_w": 100 + np.arange(11) * 10})
    rows.to_csv("meter.csv", index=False)
    rows.assign(power_w=rows.power_w[::-1].to_numpy()).to_csv("second.csv", index=False)
    result = tracemerge.merge("meter.csv", shutil.copy("meter.csv", "meter (1).csv"), "second.csv", sensor="node")
    assert list(result.sensors.measured_j) == pytest.approx([1500, 1500], rel=0.01)
    assert codes(result) == ["repeated_trace"]


def test_a_copy_of_kokkos_s_file_counts_once_and_a_rank_in_lockstep_twice():
    lines = (
        "name,type,start_time_epoch_ms,end_time_epoch_ms,duration_ms\nk,parallel_for,1790000001000,1790000003000,2000\n"
    )
    for name in ("kernels.csv", "node0-11-nvml-kernels.csv", "node0-12-nvml-kernels.csv"):
        Path(name).write_text(lines)
    result = tracemerge.merge(*sorted(Path().glob("*.csv")))
    assert (row(result.kernels, "k")["calls"], sorted(result.processes.pid)) == (2, [11, 12])
