"""Long bursts, and the induced energy that they give a fixed loop."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import tracemerge
from benchmarks.accuracy import replayed, score
from tests.support import FIXTURES, printed, refusal
from tests.support.attribution import captured
from tests.support.files import EPOCH_NS
from tests.support.replay import table
from tests.support.replay_files import replay_of
from tests.support.simulation import IDLE_W, loop, schedule, simulate
from tracemerge.align import align
from tracemerge.attribute.assign.channels import channels_of
from tracemerge.model.columns import tables
from tracemerge.model.options import AlignOptions, ReadOptions
from tracemerge.model.replay import BURSTS, LONG_BURSTS
from tracemerge.readers import read_file
from tracemerge.replay import file as replay_file
from tracemerge.replay.estimate import bursts
from tracemerge.replay.estimate.after_effects import after_effects, by_kernel
from tracemerge.replay.estimate.parameters import LONG_TIMING_S
from tracemerge.replay.estimate.plan import plan_long
from tracemerge.replay.estimate.power import site_powers
from tracemerge.replay.inject.protocol import WORK
from tracemerge.replay.inject.records import slowing

WATTS = {"tensor": 330.0, "hash": 345.0, "copy": 200.0, "wait": 40.0}  # above idle
AFTER_W, LAUNCH_S = {"tensor": 60}, 0.002
KERNELS = {name: (IDLE_W + watts, LAUNCH_S) for name, watts in WATTS.items()}


def simulated_replay(seed=0, long=tuple(WATTS), signals=None, **options):
    """Four short bursts of each kernel and a long one of those in `long`, read off a simulated sensor."""
    rows, now = [], 0.2
    for names, (lead_s, burst_s, trail_s) in (list(WATTS) * 4, (0.06, 0.036, 0.04)), (long, LONG_TIMING_S):
        for name in names:
            times = np.round(now + np.cumsum([0, lead_s, burst_s, trail_s]), 4)
            rows.append((name, *times))
            now = times[-1] + 0.1
    work = [(name, start, end, WATTS[name], 0) for name, _, start, end, _ in rows]
    run = simulate(work, now + 0.2, np.random.default_rng(seed), **{"noise_w": 2, "after_w": AFTER_W} | options)
    (channel,) = channels_of(align("node0", captured(run), AlignOptions()))
    more = [
        pd.DataFrame({"time_ns": EPOCH_NS + (run.times * 1e9).astype(int), "signal": name, "value": values(run.times)})
        for name, values in (signals or {}).items()
    ]
    channel = replace(channel, readings=pd.concat([channel.readings, *more]))
    made = pd.DataFrame(rows, columns=["key", "quiet_start_ns", "start_ns", "end_ns", "quiet_end_ns"])
    made["key"] = made.key.map(list(WATTS).index) + 1
    made[made.columns[1:]] = EPOCH_NS + (made[made.columns[1:]] * 1e9).round().astype(int)
    short = tables.table(BURSTS, **made[:16], trial=range(16), variant="warm", repeats=18, kernel_s=18 * LAUNCH_S)
    replay = replace(replay_of(KERNELS), bursts=short, long_bursts=tables.table(LONG_BURSTS, **made[16:]))
    return replace(bursts.read_energies(replay, channel), windows=replay.windows, long_bursts_asked=bool(long))


def written(replay):
    replay_file.write(replay, Path("replay.parquet"))
    return "replay.parquet"


def effects_of(replay):
    return by_kernel(after_effects(site_powers(replay))).set_index("name")


def changed(replay, **columns):
    return replace(replay, long_bursts=replay.long_bursts.assign(**columns))


def merged(run, replay):
    """The kernels, with their whole `cost`, its truth, and whether the bounds hold both that and the induced part."""
    result = tracemerge.merge(*run.write(), written(replay))
    rows = result.kernels.set_index("name")
    induced = run.kernels.groupby("name").induced_j.sum().reindex(rows.index)
    truth = run.truth.reindex(rows.index) + induced
    covered = truth.between(rows.low_j + rows.induced_low_j, rows.high_j + rows.induced_high_j)
    covered &= induced.between(rows.induced_low_j, rows.induced_high_j)
    return result, rows.assign(cost=rows.energy_j + rows.induced_j, truth=truth, covered=covered)


def fixed_loop(seed=0, seconds=5, **options):
    rows = loop(WATTS, len(WATTS) * LAUNCH_S, seconds)
    return simulate(rows, seconds, np.random.default_rng(seed), **{"noise_w": 3, "after_w": AFTER_W} | options)


@pytest.fixture(scope="module")
def replay():
    return simulated_replay()


def test_the_table_names_only_the_after_effect_that_changes_the_picture(replay):
    found = {row["name"]: row for row in table(written(replay))["after_effects"]}
    for name in WATTS:
        assert found[name]["after_low_w"] < AFTER_W.get(name, 0) < found[name]["after_high_w"]
    assert found["tensor"]["after_w"] == pytest.approx(52, abs=8)  # a short burst holds the rest
    said = printed("inspect", "replay.parquet")
    assert said.count("has an after-effect") == 1 and "tensor has an after-effect" in said
    assert "no sure after-effect in 3 other kernels" in said

    assert "after_effects" not in table(written(simulated_replay(long=())))
    assert "after-effect" not in printed("inspect", "replay.parquet")


def test_a_fixed_loop_gets_each_kernel_s_and_region_s_whole_cost(replay):
    result, rows = merged(fixed_loop(), replay)
    assert rows.induced_reason.isna().all() and rows.covered.all()
    assert rows.energy_j["tensor"] < 0.93 * rows.truth["tensor"]
    assert list(rows.cost) == pytest.approx(list(rows.truth), abs=0.025 * rows.truth["tensor"])
    assert abs(rows.induced_j.sum()) < 0.003 * rows.energy_j.sum()
    regions = result.regions.set_index("name").induced_j
    assert list(regions["do_" + rows.index]) == pytest.approx(list(rows.induced_j))

    _, without = merged(fixed_loop(), replace(replay, long_bursts_asked=False))
    assert set(without.induced_reason) == {"inseparable"}
    assert list(without.energy_j) == list(rows.energy_j)


def test_kernels_with_no_long_burst_have_no_figure():
    _, rows = merged(fixed_loop(), simulated_replay(long=("copy", "wait")))
    assert set(rows.index[rows.induced_j.isna()]) == {"tensor", "hash"} and rows.covered.all()


def test_long_bursts_from_another_clock_are_not_used(replay):
    _, rows = merged(fixed_loop(), replace(replay, bursts=replay.bursts.assign(clock_hz=2.2e9)))
    assert set(rows.induced_reason) == {"inseparable"}


def test_a_replay_keeps_the_induced_energy_that_the_run_shows():
    rng = np.random.default_rng(0)
    rows = [
        (name, at, at + LAUNCH_S, watts, 0)
        for name, start, end, watts, _ in schedule(rng, WATTS, 15, 0.004, 0.06)
        for at in np.arange(start, end - LAUNCH_S, LAUNCH_S).round(4)
    ]
    result, rows = merged(simulate(rows, 15, rng, noise_w=4, after_w=AFTER_W), simulated_replay(long=()))
    assert result.sensors.replayed_j[0] > 0 and rows.induced_reason.isna().all()
    assert list(rows.cost) == pytest.approx(list(rows.truth), rel=0.02)


def test_the_bounds_hold_for_after_effects_of_other_sizes_and_lengths():
    rng, frames = np.random.default_rng(0), []
    for seed in range(12):
        after_w = {"tensor": rng.uniform(0, 70), "copy": rng.uniform(-10, 10)}
        options = {"after_w": after_w, "after_s": rng.uniform(0.08, 0.3), "noise_w": rng.uniform(1, 5), "drift": 0.02}
        options |= {"delay": rng.normal(4.1e-3, 7e-4), "lag": rng.normal(13e-3, 6e-4)}
        frames.append(merged(fixed_loop(seed, 3, **options), simulated_replay(seed, **options))[1])
        Path("run.sqlite").unlink()
    rows = pd.concat(frames)
    error, half = (rows.cost / rows.truth - 1).abs(), (rows.induced_high_j - rows.induced_low_j) / 2 / rows.truth
    print(f"{rows.covered.mean():.1%} of {len(rows)} covered, {error.mean():.1%} off, induced ± {half.median():.1%}")
    assert rows.induced_j.notna().mean() > 0.9 and rows.covered.mean() >= 0.95
    assert error.mean() < 0.025 and half.median() < 0.05


def test_a_rise_with_no_tail_may_be_the_kernel_s_own(replay):
    tensor = effects_of(changed(replay, tail_w=0.0)).loc["tensor"]
    assert tensor.after_low_w < 0 and tensor.after_high_w > 50


@pytest.mark.parametrize(
    "signals",
    [
        {"throttle_reasons": lambda times: 4.0 * (times > 5.3)},
        {"core_clock": lambda times: np.where(times > 5.1, 1.8e9, 2e9)},
    ],
)
def test_a_burst_under_a_lowered_clock_shows_nothing(signals):
    tensor = effects_of(simulated_replay(long=("tensor",), signals=signals)).loc["tensor"]
    assert np.isnan(tensor.after_w) and "power cap or a change of clock" in tensor.note


def test_nor_does_one_near_the_cap_or_of_changing_pace(replay):
    rows = effects_of(replace(replay, power_limit_w=500.0))  # only the after-effect takes it there
    assert list(rows.index[rows.after_w.isna()]) == ["tensor"] and "power cap" in rows.note["tensor"]
    records = np.zeros(400, WORK)
    records["key"], records["start_ns"] = 7, np.cumsum(np.where(np.arange(400) < 50, 2_000_000, 2_060_000))
    slower = slowing(records, 7, 0.06)
    assert slower == pytest.approx(0.03)
    said = printed("inspect", written(changed(replay, slowing=slower)))
    assert "After-effect not measured, as its repeats changed their pace" in said and "has an after" not in said


def test_long_bursts_go_to_the_longest_kernels_that_the_cap_allows():
    kernels = {
        "gemm": (950, 5e-3),
        "slow": (300, 0.03),
        "large": (400, 2e-3),
        "medium": (400, 1e-3),
        "rare": (400, 1e-5),
    }
    replay = replay_of(kernels, long_bursts_asked=True)
    powers = site_powers(replay)
    planned = plan_long(powers, [], {}, 3)
    assert [trial.site[0] for trial in planned] == [3, 4, 3] and all(trial.long for trial in planned)
    assert plan_long(powers, planned[:1], {}, 2) == planned[1:]
    assert list(effects_of(replay).note.index) == ["gemm"]


def test_damaged_long_bursts_are_refused(replay):
    for column in {"rise_sd_w": 0.0}, {"last_w": 1e300}:
        assert "is damaged" in refusal("inspect", written(changed(replay, **column)))
    assert "--long-bursts takes 0 to 500" in refusal("replay", "--long-bursts", "-1", "--", "true")


def test_a_real_gpu_s_long_bursts_show_a_rise_in_its_tensor_kernel_alone():
    long_bursts = read_file(FIXTURES / "formats" / "replay-2-long.parquet", ReadOptions())[0].replay
    rows = effects_of(long_bursts)
    assert rows.long_bursts.sum() == 5 and rows.after_w["tensor_mma"] > 10
    assert (rows.after_w.drop("tensor_mma").abs() < 4).all()


def test_an_h100_s_readings_give_its_tensor_kernel_s_cost_in_a_fixed_loop():
    rows = replayed.scored(score.H100, "loop_slow")
    tensor = rows.loc["do_tensor_mma"]
    assert tensor.induced_j > 0.07 * tensor.energy_j and abs(tensor["among_%"]) < 6
    assert rows.among_covered.all() and rows.alone_covered.all()
