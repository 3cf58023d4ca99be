"""A replay's own table, from bursts whose truth is known."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from tests.support import FIXTURES, printed, refusal
from tests.support.replay import table
from tests.support.replay_files import CLOCK_HZ, IDLE_W, KERNELS, burst, replay_of, write_replay
from tracemerge.model.options import ReadOptions
from tracemerge.readers import read_file
from tracemerge.replay import file as replay_file
from tracemerge.replay.estimate.kernels import kernel_powers, site_table
from tracemerge.replay.estimate.plan import plan, skip_reasons
from tracemerge.replay.estimate.power import site_powers

ONE = {"gemv": (500, 2e-5)}


def powers(*arguments, **options):
    return site_powers(replay_of(*arguments, **options))


def only_row(bursts, **options):
    return kernel_powers(powers(ONE, bursts, **options)).kernels.iloc[0]


def test_faithful_bursts_give_each_kernel_s_power_and_close():
    found = table(write_replay())
    for name, (watts, seconds) in KERNELS.items():
        row = found["kernels"][name]
        assert row["resolved"] and row["power_w"] == pytest.approx(watts, rel=0.005)
        assert row["launch_low_j"] < watts * seconds < row["launch_high_j"]
    assert abs(found["closure"]) < 0.003 and not found["warnings"]


def test_a_repeat_that_a_warm_cache_spares_is_not_believed():
    row = only_row([burst(1, trial, 380, 1.3e-5) for trial in range(8)])
    assert not row.resolved and row.low_w < 500 < row.high_w


@pytest.mark.parametrize(("cold_w", "cold_s"), [(500, 2e-5), (550, 3e-5)])
def test_a_cold_burst_corrects_it(cold_w, cold_s):
    """The second is colder than the original, whose 8 mJ above idle lie halfway between the warm and the cold."""
    evicting_j = 50 * (300 - IDLE_W) * 3e-5
    bursts = []
    for trial in range(4):
        cold = burst(1, trial, cold_w, cold_s, "cold")
        cold["excess_j"] += evicting_j
        bursts += [burst(1, trial, 350, 1e-5), cold, burst(0, trial, 300, 3e-5, "evictions")]
    assert list(powers(ONE, bursts).trials.excess_w) == pytest.approx([500 - IDLE_W] * 4, rel=0.02)
    assert only_row(bursts).low_w < 500 < only_row(bursts).high_w


@pytest.mark.parametrize("seconds", [1e-6, 6e-5])
def test_a_repeat_of_a_very_different_length_is_rejected(seconds):
    row = only_row([burst(1, 0, 130, seconds)])
    assert (row.trials, row.rejected, row.resolved) == (0, 1, False)
    assert "not behave like the original" in row.note


def test_bursts_at_a_higher_clock_are_scaled_to_the_program_s():
    """The figures are those of an H100 at its cap: 964 W in a burst, and about 810 W at 0.82 of the clock."""
    found = powers(ONE, [burst(1, trial, 964, 1.8e-5) for trial in range(4)], clock_hz=0.82 * CLOCK_HZ)
    assert found.watts[0] == pytest.approx(810, rel=0.02) and not found.trials.rejected.any()


def test_launches_that_differ_widen_the_bounds_of_their_site():
    alike, unlike = ([burst(1, trial, low_w if trial % 3 else 500, 2e-5) for trial in range(6)] for low_w in (500, 250))
    assert powers(ONE, alike).excess.sd[0] < 5
    found = powers(ONE, unlike)
    assert found.excess.sd[0] > 40 and found.watts[0] == pytest.approx(333, abs=found.excess.sd[0])


def test_a_poor_closure_widens_the_bounds_and_warns():
    low = [burst(n + 1, n, 0.8 * watts, seconds) for n, (watts, seconds) in enumerate(KERNELS.values())]
    found = table(write_replay(bursts=low))
    assert found["closure"] == pytest.approx(-0.2, abs=0.01)
    assert [caveat["code"] for caveat in found["warnings"]] == ["replay_closure"]
    assert all(row["low_w"] < KERNELS[name][0] < row["high_w"] for name, row in found["kernels"].items())
    assert found["resolved_share"] == 0


def scaled_bursts(factor):
    figures = enumerate(KERNELS.values())
    return [burst(n + 1, 4 * n + k, factor * watts, seconds) for n, (watts, seconds) in figures for k in range(4)]


@pytest.mark.parametrize("factor", [0.935, 0.95, 1.06])
def test_an_error_that_all_kernels_share_is_cancelled_by_the_measured_total(factor):
    found = table(write_replay(bursts=scaled_bursts(factor)))
    assert found["closure"] == pytest.approx(factor - 1, abs=0.005)
    assert found["resolved_share"] == 1 and not found["warnings"]
    for name, (watts, _) in KERNELS.items():
        assert found["kernels"][name]["power_w"] == pytest.approx(watts, rel=0.03)


def test_a_program_that_heats_the_chip_more_than_bursts_do_leaks_more():
    replay = replay_of()
    bursts, windows = replay.bursts.assign(temperature_c=40.0), replay.windows.assign(temperature_c=60.0)
    warmer = site_powers(replace(replay, bursts=bursts, windows=windows))
    assert warmer.watts - site_powers(replay).watts == pytest.approx(0.09 * IDLE_W)


def test_a_small_error_of_idle_power_is_no_fault_of_kernels_that_seldom_run():
    """The GPU works for a tenth of the time, so 4 W of idle power are 8% of the kernels' energy."""
    replay = replay_of()
    idle_s = 9 * replay.windows.busy_s[0]
    end_ns, energy_j = replay.windows.end_ns + round(idle_s * 1e9), replay.windows.energy_j + 0.96 * IDLE_W * idle_s
    found = kernel_powers(site_powers(replace(replay, windows=replay.windows.assign(end_ns=end_ns, energy_j=energy_j))))
    assert found.closure > 0.08 and found.resolved_share == 1 and not found.warnings
    assert found.kernels.power_w[0] == pytest.approx(KERNELS["gemm"][0], rel=0.01)


def test_a_kernel_with_no_trial_is_unresolved_and_comes_first_in_the_plan():
    bursts = [burst(n + 1, n, *figures) for n, figures in enumerate(KERNELS.values()) if n != 2]
    found = powers(bursts=bursts)
    assert list(kernel_powers(found).kernels.query("~resolved").name) == ["add"]
    assert plan(found, [], {}, 3)[0].site[0] == 3
    assert 3 not in [trial.site[0] for trial in plan(powers(bursts=bursts, skipped={"add": "hang"}), [], {}, 9)]


def test_the_plan_ends_once_more_trials_gain_nothing():
    bursts = [burst(n + 1, 20 * n + k, *figures) for n, figures in enumerate(KERNELS.values()) for k in range(12)]
    assert plan(powers(bursts=bursts), [], {}, 9) == []


def test_a_faster_repeat_is_tried_cold():
    assert [trial.cold for trial in plan(powers(ONE, [burst(1, 0, 380, 1.3e-5)]), [], {}, 1)] == [True]
    assert [trial.cold for trial in plan(powers(ONE, [burst(1, 0, 500, 2e-5)]), [], {}, 1)] == [False]


def test_collectives_are_known_by_name():
    names = ["ncclDevKernel_AllReduce", "vllm::cross_device_reduce_1stage", "customAllReduce", "small_reduce", "gemm"]
    found = powers(dict.fromkeys(names, (300, 1e-3)))
    assert list(found.sites.name[skip_reasons(found) == "communication"]) == names[:3]


def test_very_many_sites_are_bounded_and_lose_no_time():
    many = {f"kernel{n}": (300, 1e-5) for n in range(40)}
    base = replay_of(many)
    sites = base.sites.loc[base.sites.index.repeat(100)].assign(previous_key=np.arange(4000)).reset_index(drop=True)
    found = site_powers(replace(base, sites=sites))
    assert len(found.sites) <= 1540 and found.sites.time_s.sum() == pytest.approx(sites.time_s.sum())


def test_format_1_opens():
    found = table(FIXTURES / "formats" / "replay-1.parquet")
    assert len(found["kernels"]) == 6 and found["resolved_share"] == 1
    assert found["kernels"]["tensor_mma"]["power_w"] == pytest.approx(432, rel=0.03)
    assert "tensor_mma" in printed("inspect", FIXTURES / "formats" / "replay-1.parquet")


def test_format_2_opens_with_what_a_trace_would_say_of_each_site():
    """A real GPU's replay of CUB's sort, two copies and a memset."""
    path = FIXTURES / "formats" / "replay-2.parquet"
    assert table(path)["kernels"]["DeviceRadixSortOnesweepKernel"]["power_w"] == pytest.approx(540, rel=0.03)
    sites = site_table(read_file(path, ReadOptions())[0].replay).drop_duplicates("short_name").set_index("short_name")
    sort, copy, untried = (
        sites.loc[name]
        for name in ("DeviceRadixSortOnesweepKernel", "memcpy DtoD", "DeviceRadixSortExclusiveSumKernel")
    )
    assert sort.symbol.startswith("_Z") and sort.registers > 16 and sort.static_shared_bytes > 0 and sort.trials
    assert (copy.kind, copy["bytes"]) == ("copy", 2**27) and copy.duration_s == pytest.approx(64e-6, rel=0.02)
    assert copy.own_power_w == pytest.approx(copy.power_w, abs=copy.own_sd_w)
    assert not untried.trials and np.isnan(untried.own_power_w) and untried.sd_w > 40
    assert (copy.power_limit_w, copy.program_clock_hz) == pytest.approx((700, 1.98e9)) and 100 < copy.idle_w < 140


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"format": 3}, "replay of format 3"),
        ({"bursts": {}}, "damaged"),
        ({"skipped": {"gemm": 7}}, "damaged"),
        ({"power_limit_w": -1}, "damaged"),
    ],
)
def test_a_file_that_is_newer_or_damaged_is_refused(change, words):
    rows = pq.read_table(write_replay())
    about = json.loads(rows.schema.metadata[replay_file.KEY]) | change
    pq.write_table(rows.replace_schema_metadata({replay_file.KEY: json.dumps(about)}), "replay.parquet")
    assert words in refusal("inspect", "replay.parquet")


@pytest.mark.parametrize("column", [{"reset_s": -1.0}, {"temperature_c": 1e300}])
def test_a_burst_with_an_impossible_value_is_refused(column):
    assert "is damaged" in refusal("inspect", write_replay(bursts=[burst(1, 0, 500, 1e-3, **column)]))


def test_a_cut_file_is_refused():
    Path("cut.parquet").write_bytes(write_replay().read_bytes()[:-500])
    assert "cut.parquet is damaged or cut off" in refusal("inspect", "cut.parquet")
