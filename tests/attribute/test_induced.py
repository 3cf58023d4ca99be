"""What a kernel makes the device draw after it, on a simulated sensor and on a real H100."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import tracemerge
from benchmarks.accuracy import reference, score
from tests.support import FIXTURES, row
from tests.support.attribution import captured, merged
from tests.support.files import write_recording
from tests.support.reports import findings
from tests.support.simulation import loop, schedule, simulate
from tracemerge.align import align
from tracemerge.attribute.assign import assign_energy
from tracemerge.attribute.bounds import with_bounds
from tracemerge.attribute.fit import induced, parameters
from tracemerge.model.options import AlignOptions, UnitOptions
from tracemerge.totals import regions
from tracemerge.totals.combine import combine
from tracemerge.totals.host import attribute
from tracemerge.totals.induced import with_induced

WATTS = {"tensor": 300.0, "hash": 325.0, "copy": 180.0, "wait": 20.0}


def mixed(seed=0, seconds=20, **options):
    rng = np.random.default_rng(seed)
    return simulate(schedule(rng, WATTS, seconds, 0.004, 0.06), seconds, rng, **{"noise_w": 4} | options)


def beside_truth(run):
    timeline = align("node0", captured(run), AlignOptions())
    rows = with_induced(regions.kernels(timeline, assign_energy(timeline)), "launches").set_index("name")
    return rows.assign(truth=run.kernels.groupby("name").induced_j.sum(), drawn=run.truth)


def test_the_cause_gains_what_the_others_lose_and_energy_keeps_its_meaning():
    rows = beside_truth(mixed(after_w={"tensor": 60}))
    assert rows.truth["tensor"] > 0.08 * rows.drawn["tensor"]
    assert list(rows.energy_j + rows.induced_j) == pytest.approx(list(rows.drawn + rows.truth), rel=0.01)
    assert list(rows.energy_j) == pytest.approx(list(rows.drawn), rel=0.015)
    assert rows.induced_reason.isna().all()


def test_bounds_hold_for_after_effects_of_other_sizes_and_lengths():
    rng, frames = np.random.default_rng(0), []
    for seed in range(10):
        after_w = {"tensor": rng.uniform(0, 70), "copy": rng.uniform(-10, 10)}
        frames.append(beside_truth(mixed(seed, 10, after_w=after_w, after_s=rng.uniform(0.08, 0.3), drift=0.02)))
    rows = pd.concat(frames)
    # `energy_j` takes a little of a kernel's after-effect for its own power. `induced_j` makes the sum right.
    rows = with_bounds(rows, 0)
    assert (rows.drawn + rows.truth).between(
        rows.low_j + rows.induced_low_j, rows.high_j + rows.induced_high_j
    ).mean() >= 0.95
    assert ((rows.induced_high_j - rows.induced_low_j) / 2 / rows.energy_j).median() < 0.04


def test_a_fixed_loop_cannot_show_it_but_its_whole_can():
    run = simulate(loop(WATTS, 0.15, 15), 15, noise_w=4, after_w={"tensor": 50})
    rows = beside_truth(run)
    assert rows.induced_j.isna().all()
    assert set(rows.induced_reason) == {"inseparable"}
    assert rows.truth.between(rows.induced_low_j, rows.induced_high_j).all()
    trace = run.trace()
    trace.range("all", 0.1, 14.9, tid=5000)
    whole = row(tracemerge.merge(trace.write("run.sqlite"), run.recording()).regions, "all")
    assert abs(whole["induced_j"]) < 0.005 * whole["energy_j"]


def test_a_slow_sensor_gives_a_reason_and_no_bounds():
    rows = merged(*captured(mixed(period=1.0), "power")).kernels
    assert set(rows.induced_reason) == {"few_readings"}
    assert rows[["induced_j", "induced_low_j", "induced_high_j"]].isna().all(axis=None)


def test_a_power_cap_does_not_pass_for_an_after_effect():
    run = mixed(seconds=6, cap_w=400)
    signals = {(0, "power_sample"): (run.times, run.readings), (0, "throttle_reasons"): (run.times, run.times * 0 + 4)}
    result = tracemerge.merge(run.trace().write("run.sqlite"), write_recording(signals))
    assert set(result.kernels.induced_reason) == {"throttled"}
    # The flag was up throughout, but only work can be at the cap.
    assert result.sensors.power_capped_s[0] == pytest.approx(result.kernels.time_s.sum())


def test_a_sentence_appears_only_when_it_changes_the_picture():
    (sentence,) = (one for one in findings(merged(*captured(mixed(after_w={"tensor": 60})))) if "induced_j" in one)
    assert sentence.startswith("With its after-effect, “tensor” uses 9% more than the tables show")
    assert "1,320 ± 70 J, against" in sentence  # 1,321 J in truth
    assert "ahead of “hash”" in sentence
    assert not any("induced" in one for one in findings(merged(*captured(mixed()))))


def test_hosts_add_up():
    units = UnitOptions()
    host = attribute(align("node0", captured(mixed(after_w={"tensor": 60})), AlignOptions()), units)[0]
    one, two = (combine(hosts, units).regions for hosts in ([host], [host, replace(host)]))
    assert list(two.induced_j) == pytest.approx(list(2 * one.induced_j))
    assert (two.induced_high_j - two.induced_j < 2 * (one.induced_high_j - one.induced_j)).all()


def test_blocks_of_time_give_the_figures_of_the_whole(monkeypatch):
    run = mixed(after_w={"tensor": 60})
    whole = beside_truth(run)
    monkeypatch.setattr(induced, "_BLOCK_S", 3)
    assert list(beside_truth(run).induced_j) == pytest.approx(list(whole.induced_j), abs=0.5)


def test_kernels_that_share_a_source_have_no_figure_of_their_own(monkeypatch):
    monkeypatch.setattr(parameters, "INDUCED_BUDGETS", (1, 0, 0))
    rows = beside_truth(mixed(after_w={"tensor": 40}))
    assert rows.induced_j.notna().sum() == 1
    assert rows.truth.between(rows.induced_low_j, rows.induced_high_j).all()


def test_an_h100_s_tensor_kernel_costs_what_it_draws_alone():
    tensor = row(tracemerge.merge(*reference.files(score.H100, "unfenced")).regions, "do_tensor_mma")
    assert tensor["energy_j"] / tensor["time_s"] == pytest.approx(455, rel=0.01)
    assert (tensor["energy_j"] + tensor["induced_j"]) / tensor["time_s"] == pytest.approx(502, rel=0.03)


def test_a_stored_result_of_the_release_has_null_columns():
    result = tracemerge.load(FIXTURES / "formats/result-1")
    for rows in (result.kernels, result.regions):
        assert rows.induced_j.isna().all()
        assert set(rows.induced_reason) == {"earlier_release"}
