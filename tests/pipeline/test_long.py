"""Recordings that are too long to hold. The limits are lowered, and each merge is set beside one of all readings."""

import json
import pickle
import shutil
import tracemalloc
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

import tracemerge
from tests.support import codes, printed, row, said
from tests.support.files import EPOCH_NS, uuid, write_recording
from tests.support.long_runs import long_serving, long_training
from tests.support.reading import read
from tracemerge.align import unfolding
from tracemerge.attribute.assign import channels
from tracemerge.formats import journal, recording
from tracemerge.model import folds
from tracemerge.serving import parameters

ROUND_S, PATH = 20, Path("power.parquet")
EXACT = ["recorded_s", "gap_s", "peak_w", "counter_j"]
EXACT += ["power_capped_s", "throttled_s", "temperature_peak_c", "utilization_peak", "power_cap_w"]


@contextmanager
def small_limits():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(folds, "MOST_READINGS", 4000)
        patch.setattr(journal, "BLOCK_READINGS", 8000)
        patch.setattr(channels, "STRETCH_READINGS", 6000)
        patch.setattr(unfolding, "_MARGIN_NS", 35 * 10**9)
        yield


def pack(path=PATH):
    with small_limits(), path.open("rb") as file:
        stored = recording.Journal(file, journal.marks_folder(path))
        recording.write(Path("packed"), stored.about, recording.blocks_of(stored), stored.marks())
    Path("packed").replace(path)


def both(*inputs, **options):
    """A merge of folded readings, and one of them all."""
    with small_limits():
        folded = tracemerge.merge(*inputs, **options)
    return folded, tracemerge.merge(*inputs, **options | {"output": None})


def assert_same(one, other, columns, rtol):
    pd.testing.assert_frame_equal(one[columns], other[columns], rtol=rtol, atol=1e-9)


def faults(signal, seconds, values):
    """A gap, a long frozen stretch, lost and wild readings, a counter that restarts, and a cap that flickers."""
    rng = np.random.default_rng(int(seconds[0]))
    if signal == "power_sample":
        values = np.where((seconds > 180) & (seconds < 420), 333.3, values)
        values[(rng.random(len(values)) < 0.01) & (seconds > 430)] = np.nan
        values[np.abs(seconds - 500.5) < 0.01] = 1500
    elif signal == "power_instant":
        values = np.where((seconds > 100) & (seconds < 350), 0, values)
    elif signal == "energy":
        values = values - 1.1e6 * (seconds > 300)
    elif signal == "throttle_reasons":
        values = rng.choice([0.0, 4, 8, 1], len(values))
    elif signal in ("temperature", "utilization"):
        values = values * rng.uniform(0.8, 1, len(values))
    kept = (seconds < 130) | (seconds > 137)
    return seconds[kept], values[kept]


@pytest.mark.parametrize("packed", [False, True])
def test_folding_keeps_energy_peaks_gaps_frozen_time_and_throttling(packed):
    long_training(30, ROUND_S, spoil=faults).journal()
    if packed:
        pack()
    folded, whole = both(PATH, output="out")
    assert_same(folded.sensors, whole.sensors, EXACT, 1e-6)
    assert_same(folded.sensors, whole.sensors, ["measured_j", "integral_j", "program_j", "counter_ratio"], 1e-4)
    assert_same(folded.sensors, whole.sensors, ["period_s", "temperature_mean_c", "utilization_mean"], 1e-3)
    assert {"gap", "frozen_sensor", "bad_readings", "counter_reset"} <= set(codes(whole))
    assert {*folded.warnings} - {*whole.warnings} == {one for one in folded.warnings if one.code == "trace_thinned"}
    assert {*whole.warnings} <= {*folded.warnings}
    assert "means over several readings" in said(folded, "trace_thinned")[0]
    with small_limits():
        assert len(read(PATH).readings) < 6000
        few = inspected()
    assert_same(few, inspected(), ["signal", "readings", "energy_j"], 1e-9)


def inspected():
    series = json.loads(printed("inspect", PATH, "--json"))["series"]
    return pd.DataFrame(series).sort_values("signal", ignore_index=True)


def only(wanted, polled=None):
    """Keep one signal of power or energy. With `polled`, it refreshes every 0.1 s and is read every 20 ms."""

    def spoil(signal, seconds, values):
        if signal not in ("power_sample", "power_instant", "energy"):
            return seconds, values
        if signal == "power_sample":
            spoil.fast = seconds, values
        if signal != wanted:
            return seconds[:0], values[:0]
        if not polled:
            return seconds, values
        seconds, watts = spoil.fast
        spoil.joules = getattr(spoil, "joules", [1e6])[-1] + np.cumsum(watts) * 0.02
        return seconds, np.repeat((spoil.joules if signal == "energy" else watts)[::5], 5)

    return spoil


@pytest.mark.parametrize("spoil", [None, ("power_instant", True), ("energy", True)], ids=str)
def test_a_short_trace_gets_the_figures_that_it_gets_from_all_readings(spoil):
    run = long_training(30, ROUND_S, spoil=spoil and only(*spoil))
    folded, whole = both(run.journal(), run.trace(17), offset={PATH.name: 0})  # other rounds fit as well
    assert_same(folded.kernels, whole.kernels, ["name", "energy_j", "low_j", "high_j"], 1e-4)
    assert_same(folded.regions, whole.regions, ["name", "energy_j", "idle_j", "core_clock_hz"], 1e-4)
    assert_same(folded.sensors, whole.sensors, ["signal", "measured_j", "untraced_j", "period_s", "peak_w"], 1e-3)
    assert codes(folded) == codes(whole)


def test_readings_that_are_read_again_get_the_clock_s_corrections():
    def ahead(seconds):
        return 2e-4 * seconds + 3.0 * (seconds > 101) - 2.0 * (seconds > 333)

    run = long_training(30, ROUND_S, ahead=ahead)
    folded, whole = both(run.journal(), run.trace(17))
    assert_same(folded.kernels, whole.kernels, ["name", "energy_j", "low_j", "high_j"], 1e-4)
    assert_same(folded.sensors, whole.sensors, ["measured_j", "gap_s", "recorded_s"], 1e-5)
    assert said(folded, "clock_step") == said(whole, "clock_step") != []
    assert row(folded.kernels, "forward")["energy_j"] == pytest.approx(run.run.truth["forward"], rel=0.01)


def test_a_long_recording_leads_a_coarser_log_of_its_gpu():
    run = long_training(30, ROUND_S)
    times = pd.to_datetime(EPOCH_NS + np.arange(6000) * 10**8).strftime("%Y/%m/%d %H:%M:%S.%f").str[:-3]
    watts = np.interp(np.arange(6000) / 10 % ROUND_S, run.times, run.watts)
    lines = (f"{time}, {uuid(0)}, {value:.2f} W\n" for time, value in zip(times, watts, strict=True))
    Path("smi.csv").write_text("timestamp, uuid, power.draw.instant [W]\n" + "".join(lines))
    folded, whole = both(run.journal(), "smi.csv", run.trace(17), timezone="UTC")
    assert folded.sensors.signal.item() == "power_sample"
    assert_same(folded.kernels, whole.kernels, ["name", "energy_j", "low_j", "high_j"], 1e-4)


def test_a_trace_with_no_clock_is_found_in_a_long_recording():
    def once(signal, seconds, values):
        is_other = signal.startswith("power") and not 340 <= seconds[0] < 360
        return seconds, 400 + 0.05 * values[::-1] if is_other else values

    run = long_training(30, ROUND_S, spoil=once)
    trace = run.trace(17, epoch_ns=0)
    with small_limits(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(folds, "MOST_READINGS", 20_000)
        result = tracemerge.merge(run.journal(), trace)
    (placed,) = [one for one in result.inputs if one.method == "correlation"]
    assert abs(placed.offset_ns) == pytest.approx(EPOCH_NS + 340 * 10**9, abs=5e6)


@pytest.mark.parametrize("rounds", [range(30), [2, 3, 27]], ids=["throughout", "far apart"])
def test_regions_are_fitted_a_stretch_at_a_time(rounds):
    run = long_training(30, ROUND_S, step_s=0.25)

    def clock(signal, seconds, values):
        backward = run.run.kernels[run.run.kernels.name == "backward"]
        is_slow = np.searchsorted(backward.start, seconds % ROUND_S) > np.searchsorted(backward.end, seconds % ROUND_S)
        return seconds, values - 3e8 * is_slow * (signal == "core_clock")

    run.spoil = clock
    run.mark(run.journal(), rounds)
    folded, whole = both(PATH)
    for name, joules in run.run.truth.items():
        found, other = row(folded.regions, name), row(whole.regions, name)
        assert found["low_j"] < len(rounds) * joules < found["high_j"]
        assert found["energy_j"] == pytest.approx(other["energy_j"], rel=0.005)
        assert 0.7 < (found["high_j"] - found["low_j"]) / (other["high_j"] - other["low_j"]) < 1.5
    assert_same(folded.regions, whole.regions, ["name", "calls", "time_s", "core_clock_hz"], 1e-6)
    assert_same(folded.sensors, whole.sensors, ["measured_j", "attributed_j", "traced_s", "program_j"], 3e-4)
    assert_same(folded.sensors, whole.sensors, ["untraced_j", "foreign_j"], 0.01)
    assert [(one.code, one.level) for one in folded.warnings] == [(one.code, one.level) for one in whole.warnings]


def test_requests_get_the_figures_that_they_get_from_all_readings(monkeypatch):
    monkeypatch.setattr(parameters, "PART_READINGS", 6000)
    run, true_j = long_serving(20, ROUND_S, rate=3)
    folded, whole = both(run.journal(), "requests.csv")
    assert_same(folded.requests, whole.requests, ["energy_j", "low_j", "high_j"], 1e-3)
    assert folded.requests.energy_j.sum() == pytest.approx(20 * true_j.sum(), rel=0.01)
    assert codes(folded) == codes(whole)


def test_an_interval_s_ends_are_exact_or_else_in_doubt():
    run = long_training(30, ROUND_S)
    folded, whole = both(run.journal(), between={"short": (203.3, 204.1), "long": (55.5, 444.4)})
    intervals = (pd.DataFrame(result.about["intervals"]) for result in (folded, whole))
    assert_same(*intervals, ["name", "energy_j", "edge_j", "coverage"], 1e-4)

    # A host does not know how much earlier the others began.
    shutil.move(run.journal(), "late.parquet")
    pack(Path("late.parquet"))
    write_recording({(5, "power_sample"): (np.arange(-200, -199, 0.02), 100.0)}, "early.parquet", host="node1")
    folded, whole = both("early.parquet", "late.parquet", between={"short": (403.3, 404.1)}, jobs=1)
    (one,), (other,) = folded.about["intervals"], whole.about["intervals"]
    assert 0 < abs(one["energy_j"] - other["energy_j"]) < one["edge_j"]


def test_folded_readings_can_be_read_again_in_another_process_and_folder(monkeypatch):
    long_training(30, ROUND_S).journal()
    whole = read(PATH).readings
    with small_limits():
        capture = pickle.loads(pickle.dumps(read(PATH)))
        monkeypatch.chdir("..")
        again = folds.unfold(capture.readings, [capture.folds], *np.array([capture.measured_span]).T)
    order = ["time_ns", "signal"]
    one, other = (rows.astype({"signal": str}).sort_values(order, ignore_index=True) for rows in (again, whole))
    assert_same(one, other, [*order, "value"], 1e-12)


def test_a_long_file_that_is_not_in_order_of_time_is_refused():
    long_training(30, ROUND_S).journal()
    pack()
    rows = pq.read_table(PATH)
    pq.write_table(rows.take(np.random.default_rng(0).permutation(len(rows))), PATH, row_group_size=8000)
    with small_limits(), pytest.raises(tracemerge.TracemergeError, match="not in order of time"):
        read(PATH)


def test_memory_does_not_grow_with_the_readings():
    peaks = []
    for rounds in (40, 160):
        long_training(rounds, ROUND_S).journal()
        with small_limits():
            tracemerge.merge(PATH) if not peaks else None
            tracemalloc.start()
            tracemerge.merge(PATH)
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]
