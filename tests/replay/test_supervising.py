"""What the supervisor observes, orders and concludes, on a clock that these tests control."""

from itertools import chain, islice

import numpy as np
import pytest

from tests.support.replay_simulation import Kernel, Simulation, loop
from tracemerge.replay.problems import KernelFailed, Reached

HOT, MILD = Kernel("hot", 600, 2e-3), Kernel("mild", 300, 2e-3)


def assert_recovered(rows, kernels, within):
    for kernel in kernels:
        row = rows.loc[kernel.name]
        assert row.power_w == pytest.approx(kernel.watts, rel=within) and row.low_w < kernel.watts < row.high_w


def test_known_powers_are_recovered_and_a_repeat_with_no_work_is_not_believed():
    good = HOT, Kernel("cached", 300, 2e-3, "cached"), Kernel("counted", 450, 2e-3, "counted")
    simulation = Simulation(loop(*good, Kernel("workless", 400, 2e-3, "idle")))
    rows = simulation.replay(12)
    assert_recovered(rows, good, 0.02)
    assert rows.resolved[["hot", "cached", "counted"]].all() and rows.rejected["counted"] == 1
    workless = rows.loc["workless"]
    assert not workless.trials and "not behave like" in workless.note and workless.low_w < 400 < workless.high_w


def test_replay_ends_once_more_trials_would_hardly_narrow_the_bounds():
    simulation = Simulation(loop(HOT, MILD))
    assert_recovered(simulation.replay(60), [HOT, MILD], 0.01)
    assert simulation.table.complete and simulation.table.spent_s < 10


def test_the_wait_of_a_dependent_launch_is_not_taken_for_its_work():
    kernels = HOT, Kernel("dependent", 300, 1e-3, "dependent")
    simulation = Simulation(loop(*kernels))
    rows = simulation.replay(5)
    assert_recovered(rows, kernels, 0.02)
    assert rows.launch_j["dependent"] == pytest.approx(0.3, rel=0.02) and abs(simulation.table.closure) < 0.01


def many_kernels(count):
    """A step of 100 ms, whose kernels' shares of the time fall off as a real model's do."""
    rng, shares = np.random.default_rng(0), np.arange(1, count + 1) ** -1.5
    seconds = np.maximum(0.1 * shares / shares.sum(), 2e-5)
    kernels = [Kernel(f"k{n}", rng.uniform(200, 950), seconds[n]) for n in range(count)]
    return [kernels[n] for n in rng.permutation(count)]


def test_two_hundred_kernels_share_fifteen_seconds_sensibly():
    kernels = many_kernels(200)
    simulation = Simulation(loop(*kernels), jitter_s=7e-4)
    rows = simulation.replay(15)
    truth_w = np.array([kernel.watts for name in rows.index for kernel in kernels if kernel.name == name])
    assert (rows.trials > 0).sum() > 50 and rows.trials.max() < 10 and simulation.table.resolved_share > 0.9
    assert ((rows.low_w < truth_w) & (truth_w < rows.high_w))[rows.trials > 0].mean() > 0.9


def test_the_first_trial_comes_within_three_seconds():
    simulation = Simulation(islice(loop(HOT, MILD), 1350))  # 2.7 s of work
    assert simulation.replay(60) is not None and not simulation.table.complete


def test_the_end_of_a_long_step_is_reached_although_its_layers_could_serve_orders_without_end():
    layer = [Kernel(f"layer{n}", 300 + 20 * n, 2e-4) for n in range(20)]
    rows = Simulation(loop(*layer * 60, Kernel("optimizer", 500, 5e-3))).replay(9)
    assert rows.trials["optimizer"]


def test_a_site_whose_launches_differ_gets_their_mean():
    """As in a vision transformer's backward pass, whose first layers work on gradients that are mostly zero."""
    norm, first, others = Kernel("norm", 400, 1e-3), Kernel("gemm", 500, 2e-3), Kernel("gemm", 900, 2e-3)
    once = [Kernel(f"once{n}", 300, 2e-3) for n in range(4)]
    simulation = Simulation(loop(*once, others, *[norm, first] * 10, *[norm, others] * 30))
    gemm = simulation.replay(20).loc["gemm"]
    assert gemm.low_w < (10 * 500 + 31 * 900) / 41 < gemm.high_w
    trials = simulation.measurements.powers().believed.query("site == 0")  # which has the most time
    assert len(trials) > 8 and (trials.excess_w < 500).mean() == pytest.approx(10 / 40, abs=0.17)


def test_work_that_the_first_window_missed_gets_another():
    decode, prefill = Kernel("decode", 400, 2e-3), Kernel("prefill", 900, 1e-2)
    steps = chain(islice(loop(decode), 1250), loop(*[decode] * 20, prefill))
    assert_recovered(Simulation(steps).replay(10), [decode, prefill], 0.03)


def test_orders_for_kernels_that_no_longer_come_expire():
    simulation = Simulation(chain(islice(loop(HOT), 1050), loop(HOT._replace(watts=300, blocks=2))))
    rows = simulation.replay(30)
    assert rows.trials["hot"] and simulation.table.complete and simulation.table.spent_s < 29


def test_a_surveyed_site_is_ordered_again_and_a_refused_one_only_once_more():
    simulation = Simulation(loop(HOT, Kernel("vast", 500, 2e-3, "large")), needs_surveys=True)
    rows = simulation.replay(10)
    assert [outcome for name, outcome in simulation.holds if name == "vast"] == ["surveyed", "large", "large"]
    assert "changes more memory" in rows.note["vast"] and rows.trials["hot"] > 2


def test_the_watchdog_ends_a_hang_after_five_seconds():
    simulation = Simulation(loop(Kernel("stuck", 500, 2e-3, "hangs")))
    assert simulation.replay(60) is None and isinstance(simulation.supervisor.problem, KernelFailed)
    assert "'stuck' hung" in str(simulation.supervisor.problem)
    assert simulation.measurements.spent_s == pytest.approx(1.5 + 5.4, abs=0.2)  # the window, and three bursts' time


def test_a_suspension_is_no_hang_and_costs_little_of_the_time():
    simulation = Simulation(loop(HOT, MILD), suspended_s=40)
    rows = simulation.replay(12)
    assert not simulation.supervisor.problem and rows.trials.sum() > 10


def test_work_that_does_not_end_twice_in_a_row_stops_the_replay():
    simulation = Simulation(loop(Kernel("polls", 500, 2e-3, "undrained")))
    assert simulation.replay(10) is None and len(simulation.holds) == 2
    assert "does not end while it is held" in str(simulation.supervisor.problem)


def test_a_program_whose_kernels_keep_changing_is_still_warming_up():
    simulation = Simulation(Kernel(f"new{n}", 500, 0.02) for n in range(200))
    assert simulation.replay(10) is None and simulation.supervisor.reached == Reached.START
