"""`merge` with a replay as evidence."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import tracemerge
from tests.support import FIXTURES, codes, printed, refusal, said
from tests.support.files import EPOCH_NS, Nsys
from tests.support.profilers import event, kineto
from tests.support.replay_files import CLOCK_HZ, KERNELS, burst, loop, replay_of, write_power, write_replay, write_trace
from tracemerge.model.hardware import Device
from tracemerge.replay import file as replay_file

REAL = FIXTURES / "replay"


def run(kernels=KERNELS, grids=None, **power):
    launches, watts = loop(kernels)
    return write_trace(launches, grids=grids), write_power(launches, watts, **power)


def by_name(result):
    rows = result.kernels.set_index("name")
    return rows.assign(watts=rows.energy_j / rows.time_s, half=(rows.high_j - rows.low_j) / 2 / rows.energy_j)


def covers(result, kernels=KERNELS):
    rows = by_name(result)
    truth_j = np.array([kernels[name][0] for name in rows.index]) * rows.time_s
    return bool(((rows.low_j <= truth_j) & (truth_j <= rows.high_j)).all())


def resolved_share(result):
    return result.kernels.energy_j[result.kernels.resolved].sum() / result.kernels.energy_j.sum()


def test_a_real_model_s_kernels_are_resolved_and_their_total_stays():
    alone, both = tracemerge.merge(REAL / "run.sqlite.xz", REAL / "power.parquet"), tracemerge.merge(REAL, output="out")
    assert len(both.kernels) >= 20 and resolved_share(alone) < 0.5 and resolved_share(both) >= 0.9
    assert both.kernels.energy_j.sum() == pytest.approx(alone.kernels.energy_j.sum(), rel=0.03)
    (sensor,) = both.sensors.itertuples()
    assert sensor.measured_j == pytest.approx(alone.sensors.measured_j[0], rel=0.002)
    assert sensor.attributed_j == pytest.approx(both.kernels.energy_j.sum())
    assert abs(sensor.replayed_j / sensor.replayed_measured_j - 1) < 0.05
    assert both.regions.set_index("name").resolved_by["step"] == "run" and both.kernels.resolved_by[0] == "replay"
    assert both.kernels.resolved_by.isna().equals(~both.kernels.resolved)
    assert [given.format for given in both.inputs].count("replay") == 1
    for page in (printed("report", "out"), Path("out/report.html").read_text()):
        assert "Closure: before any scaling" in page and "Resolved by" in page
    calls = both.calls().query("name == @both.kernels.name[0]")
    assert len(calls) and ((calls.high_j - calls.low_j) / 2 / calls.energy_j).median() < 0.2
    (words,) = said(alone, "unresolved_kernels")
    assert "`tracemerge replay -- python training.py 200`" in words and "power.parquet replay.parquet`" in words


def test_a_fast_loop_gets_its_true_powers():
    inputs = run()
    alone, both = tracemerge.merge(*inputs), tracemerge.merge(*inputs, write_replay())
    assert not alone.kernels.resolved.any() and alone.sensors.replayed_j.isna().all()
    assert set(both.kernels.resolved_by) == {"replay"} and covers(both)
    assert by_name(both).watts.to_dict() == pytest.approx({name: w for name, (w, _) in KERNELS.items()}, rel=0.02)
    assert [code for code in codes(both) if code.startswith("replay")] == []


def test_an_error_that_all_kernels_share_costs_no_resolution():
    low = {name: (0.93 * watts, seconds) for name, (watts, seconds) in KERNELS.items()}
    result = tracemerge.merge(*run(), write_replay(kernels=low))
    assert result.kernels.resolved.all() and covers(result) and "replay_closure" not in codes(result)
    assert by_name(result).watts.to_dict() == pytest.approx({name: w for name, (w, _) in KERNELS.items()}, rel=0.03)


def test_kernels_of_one_short_name_and_shape_are_told_apart_by_their_mangled_names():
    """Both are `add`, and a trace whose names are mangled gives them as they are."""
    kernels = {"_Z3addIfEvv": (600, 8e-4), "_Z3addIdEvv": (300, 8e-4)}
    replay = replay_of(kernels)
    plain = pd.Categorical(["void add<float>()", "void add<double>()"])
    sites = replay.sites.assign(symbol=replay.sites.name, name=plain)
    replay_file.write(replace(replay, sites=sites), Path("replay.parquet"))
    calls = tracemerge.merge(*run(kernels), "replay.parquet", output="out").calls().sort_values("start_ns")
    watts = (calls.energy_j / 8e-4).to_numpy()
    assert (watts[::2].mean(), watts[1::2].mean()) == pytest.approx((600, 300), rel=0.03)


def test_a_long_name_that_an_old_replay_left_mangled_is_matched_and_shown_readably():
    arguments = ", ".join(f"Argument{number:03}" for number in range(100))
    symbol = "_Z13device_kernelI" + "".join(f"11{name}" for name in arguments.split(", ")) + "Evv"
    others = {name: figures for name, figures in KERNELS.items() if name != "gemm"}
    replay = write_replay(kernels=others | {symbol: KERNELS["gemm"]})
    result = tracemerge.merge(*run(others | {f"void device_kernel<{arguments}>()": KERNELS["gemm"]}), replay)
    assert len(symbol) > 1024 and result.kernels.resolved.all()
    assert "device_kernel[Argument000]" in printed("inspect", replay)


def test_a_pytorch_trace_gains_too_and_so_do_its_operators():
    launches, watts = loop(steps=800)
    events, shape = [], {"grid": [1, 1, 1], "block": [1, 1, 1], "device": 0}
    for number, (name, start, end) in enumerate(launches, 1):
        at = round(start * 1e6)
        events += [event("cpu_op", f"aten::{name}", at - 9, 8)]
        events += [event("cuda_runtime", "cudaLaunchKernel", at - 5, correlation=number)]
        events += [event("kernel", name, at, round((end - start) * 1e6), pid=0, tid=7, correlation=number, **shape)]
    trace = kineto(events, baseTimeNanoseconds=EPOCH_NS)
    result = tracemerge.merge(trace, write_power(launches, watts), write_replay())
    operators = result.groups[result.groups.by == "operator"]
    assert covers(result) and len(operators) == 4 and set(operators.resolved_by) == {"replay"}


def test_the_run_rules_where_it_can_tell():
    """In long calls the sensor sees each kernel, whatever the replay says of one."""
    slow = {name: (watts, seconds * 300) for name, (watts, seconds) in KERNELS.items()}
    launches, watts = loop(slow, steps=12)
    wrong = write_replay(kernels=slow | {"add": (330, slow["add"][1])})
    result = tracemerge.merge(write_trace(launches), write_power(launches, watts), wrong)
    assert by_name(result).watts["add"] == pytest.approx(250, rel=0.03)
    assert by_name(result).resolved_by["add"] == "run"


def test_a_poor_closure_widens_the_bounds_and_warns():
    inputs, other = run(), KERNELS | {"gemm": (480, KERNELS["gemm"][1])}
    good, poor = (tracemerge.merge(*inputs, write_replay(kernels=kernels)) for kernels in (KERNELS, other))
    assert "-15%" in said(poor, "replay_closure")[0] and covers(poor)
    assert (by_name(poor).half > 2 * by_name(good).half[by_name(poor).index]).all()
    assert poor.kernels.energy_j.sum() == pytest.approx(good.kernels.energy_j.sum(), rel=0.003)


@pytest.mark.parametrize(
    ("setting", "words"), [({"clock_hz": 0.8 * CLOCK_HZ}, "1,600 MHz"), ({"limit_w": 500}, "500 W")]
)
def test_another_clock_or_cap_is_used_with_a_warning_and_wider_bounds(setting, words):
    result = tracemerge.merge(*run(**setting), write_replay())
    assert words in said(result, "replay_conditions")[0]
    assert not result.kernels.resolved.any() and covers(result)


@pytest.mark.parametrize(
    ("replay", "words"),
    [
        ({"device": Device(name="NVIDIA A100")}, "is from a NVIDIA A100, not a NVIDIA H100"),
        ({"kernels": {"other": (300, 1e-3)}}, "none of the trace's kernels"),
        ({"kernels": {name: (w, s / 10) for name, (w, s) in KERNELS.items()}}, "none of the trace's kernels"),
    ],
)
def test_a_replay_of_something_else_is_not_used(replay, words):
    inputs = run()
    result = tracemerge.merge(*inputs, write_replay(**replay))
    assert words in said(result, "replay_unused")[0]
    assert result.kernels.energy_j.equals(tracemerge.merge(*inputs).kernels.energy_j)


def test_a_new_shape_and_a_kernel_with_no_trial_stay_unresolved():
    bursts = [burst(n + 1, n, *figures) for n, figures in enumerate(KERNELS.values()) if n != 1]
    result = tracemerge.merge(*run(grids={"add": 64}), write_replay(bursts=bursts))
    assert by_name(result).resolved.to_dict() == {"gemm": True, "norm": True, "softmax": False, "add": False}
    assert covers(result)


def test_of_two_replays_the_fuller_is_used():
    partial = write_replay("partial.parquet", {"norm": KERNELS["norm"]})
    result = tracemerge.merge(*run(), partial, write_replay())
    assert result.kernels.resolved.all() and "since partial.parquet" in said(result, "replay_unused")[0]


def test_of_two_replays_that_with_the_run_s_cap_is_used():
    capped = write_replay("a.parquet", power_limit_w=500)
    result = tracemerge.merge(*run(), capped, write_replay())
    assert result.kernels.resolved.all() and "since a.parquet" in said(result, "replay_unused")[0]


def test_one_replay_serves_every_host():
    launches, watts = loop(steps=800)
    Path("job").mkdir()
    for gpu in range(3):
        write_trace(launches, f"job/{gpu}.sqlite", host=f"node{gpu}", gpus=(gpu,))
        write_power(launches, watts, f"job/{gpu}.parquet", gpu=gpu, host=f"node{gpu}")
    write_replay("job/replay.parquet")
    result = tracemerge.merge("job", jobs=1)
    assert result.sensors.replayed_j.notna().sum() == 3 and set(result.kernels.resolved_by) == {"replay"}
    assert covers(result) and [given.format for given in result.inputs].count("replay") == 1


def test_a_trace_with_no_kernels_says_that_the_replay_is_not_used():
    launches, watts = loop(steps=400)
    trace = Nsys(2.5).range("solve", 1, 1.8).write()
    assert (
        "no input traces"
        in said(tracemerge.merge(trace, write_power(launches, watts), write_replay()), "replay_unused")[0]
    )


def test_diff_takes_a_replay_in_a_folder_for_evidence_and_not_for_a_run():
    shutil.copytree(REAL, "a")
    difference = tracemerge.diff("a", tracemerge.merge(*run()))
    assert "run_left_out" not in codes(difference) and "spread_unknown" in codes(difference)


def test_a_replay_alone_is_refused_with_what_to_do():
    assert "`tracemerge inspect`" in refusal("merge", write_replay())


def test_a_result_of_the_first_release_says_that_the_run_resolved_it():
    result = tracemerge.load(FIXTURES / "formats" / "result-1")
    assert set(result.kernels.resolved_by[result.kernels.resolved]) == {"run"}
    assert result.sensors.replayed_j.isna().all()
