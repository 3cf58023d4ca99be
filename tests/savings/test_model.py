"""Predictions against changes that are really made to a simulated program."""

from functools import partial

import pytest

import tracemerge
from tests.support import codes
from tests.support.queues import Machine, merged, true_change
from tracemerge.savings import parameters


def check(step, scale, changed, steps=10, cap_w=None, widest=0.35):
    found = tracemerge.whatif(merged(step, steps, cap_w), scale)
    joules, seconds = true_change(step, partial(step, **changed), steps, cap_w)
    assert found.change_s == pytest.approx(seconds, rel=0.04, abs=0.005 * found.time_s)
    assert found.low_j <= joules <= found.high_j
    assert found.high_j - found.low_j <= 2 * widest * abs(joules)
    return found


def busy(machine, number, first=1.0, second=1.0):
    machine.launch("first", 0.04 * first, 500)
    machine.launch("second", 0.06 * second, 200)
    machine.synchronize()
    machine.work(0.02)


@pytest.mark.parametrize("factor", [0, 0.5, 3])
def test_a_busy_gpu_gains_or_loses_the_works_time_and_energy(factor):
    found = check(busy, {"first": factor}, {"first": factor}, widest=0.12)
    assert found.change_j == pytest.approx((factor - 1) * 0.04 * 610, rel=0.03)
    assert found.reason is None


def test_several_names_are_predicted_together():
    found = check(busy, {"first": 0.25, "second": 1.5}, {"first": 0.25, "second": 1.5})
    assert abs(found.change_s) < 1e-3 and found.change_j < -5


def starved(machine, number, length=1.0):
    for _ in range(4):
        machine.work(0.03)
        machine.launch("short", 0.012 * length)
    machine.work(0.03)
    machine.synchronize()


@pytest.mark.parametrize(("factor", "seconds"), [(0.5, 0), (2, 0), (4, 0.072)])
def test_work_that_waits_for_the_host_changes_the_time_only_once_it_outlasts_it(factor, seconds):
    found = check(starved, {"short": factor}, {"length": factor})
    assert found.change_s == pytest.approx(seconds, abs=1e-3)
    assert factor == 4 or found.reason == "host"


@pytest.mark.parametrize(
    "wait", [Machine.synchronize, Machine.poll, lambda one: one.launch("Memcpy DtoH (Pageable)", 2e-6)]
)
def test_a_host_that_waits_in_any_way_gains_from_shorter_work(wait):
    def step(machine, number, length=1.0):
        machine.launch("solve", 0.05 * length)
        wait(machine)
        machine.work(0.03)

    assert check(step, {"solve": 0.5}, {"length": 0.5}).change_s == pytest.approx(-0.025, rel=0.03)


def test_a_wait_that_the_trace_does_not_show_is_within_the_bounds():
    def step(machine, number, length=1.0):
        machine.launch("solve", 0.05 * length, 100)
        machine.now = machine.streams[7] + 0.03

    found = tracemerge.whatif(merged(step), {"solve": 0.5})
    assert found.low_j <= true_change(step, partial(step, length=0.5))[0] < found.change_j


def test_a_host_that_a_full_queue_holds_up_is_not_taken_for_slow():
    def step(machine, number, length=1.0):
        for _ in range(600):
            machine.work(5e-5)
            machine.launch("layer", 2e-4 * length)

    result = merged(step, 24, skip=4)
    assert tracemerge.whatif(result, {"layer": 0.5}).change_s == pytest.approx(-0.06, rel=0.03)
    # A tenth of the time is less than the host needs.
    assert tracemerge.whatif(result, {"layer": 0.1}).change_s == pytest.approx(-0.09, rel=0.05)


def test_an_operator_that_is_called_more_often_costs_the_host_more():
    def step(machine, number, calls=1):
        for _ in range(200):
            machine.work(2e-4)
            for _ in range(calls):
                with machine.operator("aten::linear"), machine.operator("aten::mm"):
                    machine.work(1e-4)
                    machine.launch("product", 2e-5)
        machine.synchronize()

    assert check(step, {"aten::linear": 3}, {"calls": 3}, widest=0.6).change_s > 0.038
    assert abs(tracemerge.whatif(merged(step), {"product": 3}).change_s) < 1e-3


def test_a_region_with_no_kernels_is_the_hosts_time():
    def step(machine, number, loading=1.0):
        with machine.range("load"):
            machine.work(0.04 * loading)
        with machine.range("log"):
            machine.work(0.01)
        busy(machine, number)

    check(step, {"load": 0.25}, {"loading": 0.25})


def test_many_brief_regions_of_the_host_add_up():
    def step(machine, number, deciding=1.0):
        for _ in range(300):
            with machine.range("decide"):
                machine.work(1e-4 * deciding)
            machine.launch("act", 5e-5)
            machine.synchronize()

    check(step, {"decide": 0.5}, {"deciding": 0.5})


def two_streams(machine, number, side=1.0):
    machine.launch("main", 0.06)
    machine.launch("Memcpy HtoD (Pinned -> Device)", 0.03 * side, 50, stream=8)
    machine.order(7, after=8)
    machine.launch("after", 0.02)
    machine.synchronize()
    machine.work(0.03 + 0.01 * (number % 3))


@pytest.mark.parametrize(("factor", "seconds"), [(0.5, 0), (3, 0.03)])
def test_a_copy_beside_a_kernel_matters_only_once_it_holds_up_the_next(factor, seconds):
    found = tracemerge.whatif(merged(two_streams), {"Memcpy HtoD*": factor})
    joules, true_s = true_change(two_streams, partial(two_streams, side=factor))
    assert (found.change_s, true_s) == pytest.approx((seconds, seconds), abs=5e-4)
    assert found.low_j <= joules <= found.high_j


def test_kernels_that_run_at_once_may_or_may_not_slow_one_another():
    def step(machine, number):
        machine.launch("left", 0.06, 200)
        machine.launch("right", 0.06, 200, stream=8)
        machine.synchronize()
        machine.launch("left", 0.001 + 0.02 * (number % 2), 200)
        machine.synchronize()
        machine.work(0.04)

    found = tracemerge.whatif(merged(step), {"right": 0})
    assert -0.03 < found.change_s < -0.005
    assert found.low_j < -0.06 * 200 - 0.03 * 110 and found.high_j > -0.06 * 200


def capped(machine, number, hot=1.0, cool=1.0):
    machine.launch("cutlass_simt_sgemm", 0.05 * hot, 900, clocked=0.9)
    machine.launch("vectorized_elementwise_kernel", 0.05 * cool, 450, clocked=0.1)
    machine.synchronize()


@pytest.mark.parametrize(("name", "changed"), [("cutlass*", {"hot": 1.5}), ("vectorized*", {"cool": 1.5})])
def test_at_the_cap_joules_follow_time(name, changed):
    found = tracemerge.whatif(merged(capped, 20, 700), {name: 1.5})
    joules, _ = true_change(capped, partial(capped, **changed), 20, 700)
    assert found.change_j == pytest.approx(700 * found.change_s, rel=0.03)
    assert found.change_j == pytest.approx(joules, rel=0.07) and found.low_j <= joules <= found.high_j


def ranks(own_s, steps=10):
    """Ranks that each compute for their own time, and then reduce together."""
    machines = [Machine(rank) for rank in range(len(own_s))]
    for _ in range(steps):
        joined = max(machine.now + seconds for machine, seconds in zip(machines, own_s, strict=True))
        for machine, seconds in zip(machines, own_s, strict=True):
            with machine.range("step"):
                machine.launch(f"stage{machine.rank}", seconds)
                machine.launch("ncclDevKernel_AllReduce", 0.002, 80, until=joined)
                machine.synchronize()
                machine.work(0.03)
    return machines


@pytest.mark.parametrize(("stage", "after_s"), [("stage0", (0.025, 0.1)), ("stage1", (0.05, 0.05))])
def test_only_the_slowest_rank_sets_the_time(stage, after_s):
    before, after = ranks((0.05, 0.1)), ranks(after_s)
    result = tracemerge.merge(*(path for machine in before for path in machine.write()), step="step")
    found = tracemerge.whatif(result, {stage: 0.5})
    assert found.change_s == pytest.approx((after[0].time_s - before[0].time_s) / 10, abs=1e-3)
    joules = sum(new.energy_j - old.energy_j for old, new in zip(before, after, strict=True)) / 10
    assert found.change_j == pytest.approx(joules, rel=0.12) and found.low_j <= joules <= found.high_j


def test_hosts_and_kernels_that_the_sample_lacks_still_count(monkeypatch):
    monkeypatch.setattr(parameters, "SAMPLED_HOSTS", 2)
    result = tracemerge.merge(*(path for one in ranks((0.1,) * 3) for path in one.write()), step="step", jobs=1)
    assert set(result.sampled.host) == {"node0", "node2"}
    assert tracemerge.whatif(result, {"stage*": 0.5}).change_j == pytest.approx(-3 * 0.05 * 510, rel=0.04)
    unseen = tracemerge.whatif(result, {"stage1": 0.5})
    assert unseen.low_j <= -0.05 * (400 - 80) <= unseen.high_j < 0


@pytest.mark.parametrize("options", [{}, {"step": None}])
def test_a_sample_of_a_long_run_predicts_as_the_whole_does(options):
    def step(machine, number, length=1.0):
        machine.work(0.02 if number % 4 == 0 else 0.001)
        machine.launch("embed", 1e-3)
        for _ in range(150):
            machine.launch("wide", 1e-4 * length)
            machine.launch("narrow", 5e-5)
        machine.synchronize()

    result, count = merged(step, 70, **options), 70 if options else 1
    assert len(result.schedule) < result.kernels.calls.sum() / 2
    found, (joules, seconds) = tracemerge.whatif(result, {"wide": 0.5}), true_change(step, partial(step, length=0.5), 4)
    assert found.change_s == pytest.approx(seconds * count, rel=0.06)
    assert found.low_j <= joules * count <= found.high_j


def test_waiting_that_is_work_the_trace_lacks_promises_no_saving():
    def hidden(machine, number):
        machine.launch("shown", 0.3, 400)
        machine.synchronize()
        machine.kernels.append(("untraced", machine.now + 0.05, machine.now + 0.25, 400, 0))
        machine.work(0.4)

    result = merged(hidden)
    found = tracemerge.whatif(result, {"shown": 0.5})
    assert "untraced_load" in codes(result) and not len(result.advice)
    assert found.low_j < -0.15 * 510 < 0 <= found.high_j
