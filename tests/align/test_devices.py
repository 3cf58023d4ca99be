"""Which measured GPU a trace's device is."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support import codes
from tests.support.attribution import merged
from tests.support.captures import aligned, gpu, meter, power, program, refused, trace
from tests.support.files import EPOCH_NS, uuid
from tests.support.simulation import simulate
from tracemerge.model.capture import Clock, Process
from tracemerge.model.columns.tables import GPU_METRICS, LAUNCH_SHAPES, concat, table
from tracemerge.model.errors import ONE_RUN
from tracemerge.model.hardware import Device, Sensor

RUNS = [program(seed, 4.0) for seed in range(4)]
RUN = RUNS[0]


def rank(run, number, ordinal=0, **fields):
    pid = 100 + number
    return trace(run, f"rank{number}.json", Device(ordinal=ordinal, pids=(pid,)), pid=pid, **fields)


def in_step(gain=1.0, seed=0):
    return replace(RUN, readings=RUN.readings * gain + np.random.default_rng(seed).normal(0, 3, len(RUN.times)))


def flat(watts):
    return replace(RUN, readings=np.full(len(RUN.times), float(watts)))


def indices(timeline):
    """The index of each process's GPU, by pid."""
    return [timeline.devices[number].index for number in timeline.work.groupby("pid").device.first()]


@pytest.mark.parametrize("known", [Device(uuid(2)), Device(pci_bus_id="0000:03:00.0"), Device(index=2)], ids=str)
def test_identity_outranks_the_ordinal_and_the_power(known):
    assert indices(aligned(trace(RUN, device=replace(known, ordinal=0)), power(*RUNS))) == [2]


def test_a_mig_slice_is_on_the_gpu_of_its_bus():
    part = Device(uuid(9), "0000:02:00.0", name="NVIDIA H100 MIG 1g.10gb")
    assert indices(aligned(trace(RUNS[1], device=part), power(*RUNS))) == [1]


@pytest.mark.parametrize("device", [replace(gpu(0), uuid=uuid(9)), Device(ordinal=0, vendor="amd")], ids=str)
def test_power_of_other_gpus_is_refused(device):
    assert ONE_RUN in refused(trace(RUN, device=device), power(RUN))


def test_an_unnamed_gpu_is_the_only_candidate_even_with_flat_power():
    assert indices(aligned(rank(RUN, 0, ordinal=2), power(flat(200)))) == [0]
    timeline = aligned(trace(RUN), power(flat(200), devices=[Device()]))
    assert ([device.uuid for device in timeline.devices], codes(timeline)) == ([uuid(0)], [])


def test_the_recordings_processes_decide_and_are_kept():
    # Every rank also holds a context on GPU 0.
    devices = [gpu(0, pids=(100, 101, 102)), gpu(1, pids=(102,)), gpu(2, pids=(101,))]
    timeline = aligned(*(rank(RUN, n) for n in range(3)), power(*(in_step(seed=n) for n in range(3)), devices=devices))
    assert (indices(timeline), codes(timeline)) == ([0, 2, 1], [])
    assert [device.pids for device in timeline.devices] == [(100, 101, 102), (102,), (101,)]


@pytest.mark.parametrize("mask", ["3,1", f"{uuid(3)},{uuid(1)}"])
def test_a_list_of_visible_devices_breaks_a_tie(mask):
    recording = power(*(in_step(seed=n) for n in range(4)), processes={100: Process(visible_devices=mask)})
    timeline = aligned(rank(RUN, 0, ordinal=1), recording)
    assert (indices(timeline), codes(timeline)) == ([1], [])
    assert indices(aligned(rank(RUN, 0), recording)) == [3]


def test_power_overrules_a_list_that_a_launcher_changed():
    assert indices(aligned(rank(RUNS[2], 0, processes={100: Process(visible_devices="0,1")}), power(*RUNS))) == [2]


@pytest.mark.parametrize("ordinals", [(0, 0, 0), (0, 1, 2)])
def test_each_rank_goes_to_the_sensor_that_follows_it(ordinals):
    ranks = [
        rank(RUNS[n], number, ordinal) for number, (n, ordinal) in enumerate(zip((3, 0, 2), ordinals, strict=True))
    ]
    timeline = aligned(*ranks, power(*RUNS))
    assert (indices(timeline), codes(timeline)) == ([3, 0, 2], [])


def test_device_and_clock_are_found_together():
    for recording in (power(*RUNS, origin_ns=EPOCH_NS + 10**9), power(*RUNS, origin_ns=0, clock=Clock("zero"))):
        timeline = aligned(rank(RUNS[2], 0), recording)
        assert indices(timeline) == [2]
        assert abs(timeline.readings.time_ns[0] - EPOCH_NS - RUN.times[0] * 1e9) < 3e6


def test_ranks_in_lockstep_raise_no_alarm_and_their_bounds_reach_each_others_gpus():
    recording = power(*(in_step(1 + n / 20, n) for n in range(4)))
    timeline = aligned(*(rank(RUN, n, ordinal=3 - n) for n in range(4)), recording)
    assert (indices(timeline), codes(timeline)) == ([3, 2, 1, 0], [])
    result, one_j = merged(*(rank(RUN, n) for n in range(4)), recording), RUN.truth.sum()
    assert [(caveat.code, caveat.level) for caveat in result.warnings] == [("device_tie", "note")]
    assert "rank3.json:0 as GPU 3" in result.warnings[0].message
    assert (result.processes.low_j < one_j).all() and (result.processes.high_j > 1.15 * one_j).all()
    assert result.kernels.high_j.sum() == pytest.approx(1.01 * 4.3 * one_j, rel=0.005)
    assert codes(aligned(*(rank(RUN, n) for n in range(2)), power(in_step(seed=0), in_step(seed=1)))) == []


def test_a_tie_is_refused_where_the_choice_changes_the_figures():
    assert "--device-map rank0.json:0=INDEX" in refused(rank(RUN, 0), power(flat(100), flat(600)))
    assert codes(aligned(rank(RUN, 0), power(flat(600), flat(610)))) == ["device_tie"]


def test_two_processes_share_a_gpu_beside_an_idle_one():
    rows = RUN.kernels
    halves = [replace(RUN, kernels=rows[(rows.name == "gemm") == own]) for own in (True, False)]
    timeline = aligned(rank(halves[0], 0), rank(halves[1], 1), power(flat(100), RUN))
    assert indices(timeline) == [1, 1]


def test_of_two_traced_gpus_only_one_is_measured():
    timeline = aligned(rank(RUNS[0], 0, ordinal=0), rank(RUNS[1], 1, ordinal=1), power(RUNS[1]))
    assert indices(timeline) == [None, 0]
    both = trace(RUN, devices=(gpu(0), gpu(1)))
    both = replace(both, work=concat([both.work, trace(RUNS[1], pid=8).work.assign(device=np.int16(1))]))
    timeline = aligned(both, power(RUNS[1], devices=[Device()]))
    assert timeline.devices[timeline.sensors[0].devices[0]].uuid == uuid(1)


def test_two_dies_under_one_sensor_are_no_tie():
    rows = [RUNS[n].kernels.iloc[:, :5].to_numpy().tolist() for n in (0, 1)]
    package = power(simulate(rows[0] + rows[1], 4.0, noise_w=3))
    package = replace(package, devices=(gpu(0), gpu(1)), sensors=(Sensor(uuid(0), devices=(0, 1)),))
    timeline = aligned(rank(RUNS[0], 0, ordinal=0), rank(RUNS[1], 1, ordinal=1), package)
    assert (indices(timeline), codes(timeline), timeline.sensors[0].devices) == ([0, 1], [], (0, 1))


def test_a_sum_over_all_gpus_needs_no_match():
    timeline = aligned(rank(RUN, 0), meter(RUN, "unix", EPOCH_NS))
    assert (len(timeline.devices), timeline.sensors[0].devices, codes(timeline)) == (1, (), [])


@pytest.mark.parametrize("key", ["0", "rank0.json:0"])
@pytest.mark.parametrize("value", ["1", uuid(1), "00000000:02:00.0"])
def test_the_device_map_overrides(key, value):
    assert indices(aligned(rank(RUN, 0), power(RUN, flat(100)), device_map={key: value})) == [1]


def test_the_device_map_overrides_a_uuid_and_must_name_a_measured_gpu():
    assert indices(aligned(trace(RUN, device=gpu(5)), power(RUN), device_map={uuid(5): "0"})) == [0]
    assert f"GPU 0 ({uuid(0)})" in refused(rank(RUN, 0), power(RUN), device_map={"0": "7"})


def test_gpu_metrics_follow_their_trace_s_clock_and_devices_and_count_once():
    def sampled(source, pid, seconds, active, own):
        """A trace that sampled GPUs 2 and 1 ten times a second, and ran on GPU 1 alone."""
        times = np.tile(EPOCH_NS + np.arange(*np.multiply(seconds, 10)) * 10**8, 2)
        metrics = table(GPU_METRICS, time_ns=times, device=np.repeat([0, 1], len(times) // 2), active=active)
        shapes = table(LAUNCH_SHAPES, name=["gemm", own], shape=[0, 0], blocks=132)
        plain = trace(program(), source, pid=pid, devices=(gpu(2), gpu(1)), gpu_metrics=metrics, launch_shapes=shapes)
        return replace(plain, work=plain.work.assign(device=np.int16(1)))

    traces = sampled("a", 7, (0, 3), 0.25, "copy"), sampled("b", 8, (2, 8), 0.5, "spin")
    later = power(program(1), program(), origin_ns=EPOCH_NS + 10**9)
    timeline = aligned(*traces, later, offsets={"a": 1, "b": 1})
    metrics = timeline.gpu_metrics
    assert set(metrics.device) == set(timeline.work.device) == {1}
    only_sampler = replace(traces[0], devices=(gpu(1), gpu(0)))  # of a GPU on which another rank runs
    both = aligned(only_sampler, trace(program(), "c", pid=9, device=gpu(1)), power(program(), program()))
    assert set(both.gpu_metrics.device) == {0, 1}
    assert list(metrics.time_ns) == list(EPOCH_NS + np.arange(10, 90) * 10**8)
    assert list(metrics.active) == [0.25] * 20 + [0.5] * 60
    assert list(timeline.launch_shapes.name) == ["gemm", "copy", "spin"]
