"""Do the bounds hold, on a simulated sensor whose truth is exact?"""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from tests.support import row
from tests.support.attribution import captured, judged, merged
from tests.support.simulation import IDLE_W, loop, schedule, simulate, troubled, with_tails
from tracemerge.align import align
from tracemerge.model.options import AlignOptions, UnitOptions
from tracemerge.totals.combine import combine
from tracemerge.totals.host import attribute

WATTS = {"hot": 330.0, "warm": 180.0, "cool": 20.0}


@pytest.mark.long
def test_bounds_hold_about_as_often_as_they_claim():
    runs = [judged(troubled(seed)) for seed in range(200)]
    rows, alarms = pd.concat(runs), sum(run.alarm.any() for run in runs)
    print(f"False alarms: {alarms} of {len(runs)}")
    assert alarms < 0.02 * len(runs)
    print(rows.assign(error=rows.error.abs())[["covered", "covered_without_floor", "error"]].mean())
    assert rows.covered.mean() >= 0.92
    assert rows.covered_without_floor.mean() <= 0.99
    assert rows.error.abs().mean() < 0.01


@pytest.mark.parametrize(
    ("signal", "sensor"),
    [
        ("power_instant", {"period": 0.1}),
        ("power_average", {"period": 0.1, "window": 1.0, "lag": 0}),
        ("power", {"period": 0.1, "window": 0.1, "lag": 0}),  # the model's name says otherwise
        ("power", {"period": 2.0}),
    ],
)
def test_duller_sensors_get_wider_bounds_that_still_hold(signal, sensor):
    rows = pd.concat(judged(troubled(seed, 16, **sensor), signal) for seed in range(24))
    assert rows.covered.mean() >= 0.85
    assert not (rows.resolved & (rows.error.abs() > 0.2)).any()
    assert rows.alarm.mean() < 0.05


def test_a_fast_loop_is_flagged_and_its_whole_is_resolved():
    run = simulate(loop(WATTS, 0.003, 6), 6, noise_w=5)
    result = merged(*captured(run))
    assert not result.kernels.resolved.any()
    assert "unresolved_kernels" in [caveat.code for caveat in result.warnings if caveat.level == "warning"]
    whole = result.processes.iloc[0]
    assert whole.high_j / whole.energy_j < 1.02
    assert whole.low_j < run.truth.sum() < whole.high_j


@pytest.mark.parametrize("period_s", [0.02, 0.06, 0.1, 0.173])
def test_loops_in_step_with_the_sensor_are_never_confidently_wrong(period_s):
    runs = (
        simulate(loop(WATTS, period_s, 5), 5, np.random.default_rng(seed), noise_w=3, delay=4.6e-3) for seed in range(4)
    )
    assert pd.concat(judged(run) for run in runs).covered.mean() >= 0.8


def test_a_kernel_s_falling_power_does_not_go_to_its_neighbour_in_a_loop():
    runs = (with_tails(loop(WATTS, 0.173, 8), 8, np.random.default_rng(seed), noise_w=3) for seed in range(6))
    rows = pd.concat(judged(run) for run in runs)
    assert rows.covered.mean() >= 0.85
    assert rows.error.abs().mean() < 0.015


def test_a_run_of_a_few_readings_is_not_resolved_on_faith():
    for seed in range(10):
        rows = [("hot", 0.2, 0.203, 330, 0), ("cool", 0.203, 0.205, 20, 0)]
        assert judged(simulate(rows, 0.4, np.random.default_rng(seed), noise_w=3)).covered.all()


def test_more_names_than_unknowns_pool_and_stay_honest():
    rng = np.random.default_rng(1)
    watts = {f"k{number}": power for number, power in enumerate(rng.uniform(20, 380, 1500))}
    rows = judged(simulate(schedule(rng, watts, 6, 0.001, 0.003, pause=0.05), 6, noise_w=3))
    assert len(rows) > 1000
    assert rows.covered.mean() >= 0.92
    assert rows.resolved.mean() < 0.05


def test_hosts_average_away_noise_but_not_what_they_share():
    run = simulate(loop(WATTS, 0.003, 3), 3, noise_w=5)
    rows, _ = attribute(align("node0", captured(run), AlignOptions()), UnitOptions())
    one, many = (row(combine([rows] * hosts, UnitOptions()).kernels, "hot") for hosts in (1, 100))
    assert many["energy_j"] == pytest.approx(100 * one["energy_j"])
    assert 0.5 < many["sd_j"] / (100 * one["sd_j"]) < 1


def test_an_uncertain_clock_widens_the_bounds():
    run = simulate(loop(WATTS, 0.173, 5), 5, noise_w=3)
    timeline = align("node0", captured(run), AlignOptions())
    unsure = replace(timeline, clock_uncertainty_ns=dict.fromkeys(timeline.clock_uncertainty_ns, 50_000_000))
    sure, wide = (
        row(combine([attribute(t, UnitOptions())[0]], UnitOptions()).kernels, "cool") for t in (timeline, unsure)
    )
    assert wide["sd_j"] > sure["sd_j"]
    assert wide["low_j"] < run.truth["cool"] < wide["high_j"]
    assert sure["energy_j"] / sure["time_s"] == pytest.approx(IDLE_W + WATTS["cool"], rel=0.03)
