"""Energy per request, against a simulated server's exact truth and a real capture's reference."""

import json
from dataclasses import replace
from datetime import UTC, datetime
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import tracemerge
from tests.support import FIXTURES, codes, said
from tests.support.files import EPOCH_NS, Nsys, write_recording
from tests.support.serving import CASES, serve
from tests.support.simulation import IDLE_W
from tracemerge import TracemergeError
from tracemerge.serving import parameters

SERVING = FIXTURES / "serving"


@cache
def case(name, seconds=15):
    server, traffic = CASES[name]
    return serve(server, seconds, **traffic)


def error(result, truth):
    return (result.requests.energy_j / truth - 1).abs().median()


def covered(result, truth):
    return truth.between(result.requests.low_j, result.requests.high_j).mean()


def unit(result, name):
    return result.per_unit.set_index("unit").loc[name]


def test_a_real_server():
    result, right = (
        tracemerge.merge(SERVING / "power.parquet", SERVING / "bench.json.xz"),
        pd.read_csv(SERVING / "reference.csv"),
    )
    rows, truth = result.requests, right.sum(axis=1)
    assert error(result, truth) < 0.04 and covered(result, truth) > 0.9 and not result.warnings
    assert rows[["prefill_j", "decode_j"]].sum().to_dict() == pytest.approx(right.sum().to_dict(), rel=0.03)
    assert np.allclose(rows.prefill_j + rows.decode_j, rows.energy_j)
    tokens = result.per_unit[result.per_unit.unit != "request"]
    assert rows.cost_j.sum() == pytest.approx(tokens.energy_j @ tokens["count"])
    assert rows.cost_j.sum() == pytest.approx(unit(result, "request").energy_j * 236)
    # The rest of the recording is 1.3 s at idle.
    assert result.sensors.measured_j.sum() - rows.cost_j.sum() == pytest.approx(160, abs=60)


@pytest.mark.parametrize(
    ("name", "most"),
    [
        ("one user", 0.01),
        ("mixed steps, 32 users", 0.05),
        ("chunks", 0.06),
        ("equal lengths, a queue", 0.04),
        ("a prefix cache", 0.15),
        ("a slow sensor", 0.04),
    ],
)
def test_simulated_servers(name, most):
    run = case(name)
    result = tracemerge.merge(run.recording(), run.vllm())
    half = ((result.requests.high_j - result.requests.low_j) / 2 / run.energy_j).median()
    assert error(result, run.energy_j) < most and covered(result, run.energy_j) > 0.85 and half < 8 * most
    assert result.requests.energy_j.sum() == pytest.approx(run.energy_j.sum(), rel=0.01)
    for token, phase in (("input_token", "prefill_j"), ("output_token", "decode_j")):
        each = unit(result, token)
        assert each.low_j < run.requests[phase].sum() / each["count"] + each.idle_j < each.high_j
    assert set(codes(result)) <= {"phases_unresolved"}


def test_energy_per_token_by_batch_is_the_servers():
    run = case("mixed steps")
    rows = tracemerge.merge(run.recording(), run.csv()).batches
    context = rows.batch * (run.requests.prompt + run.requests.output / 2).mean()
    step_j = (0.0065 + 3e-5 * rows.batch + 4e-8 * context) * (IDLE_W + 300 + 120 * rows.batch / (rows.batch + 30))
    assert len(rows) >= 4 and list(rows.per_token_j) == pytest.approx(list(step_j / rows.batch), rel=0.06)
    assert rows.batch.between(rows.least, rows.most).all()


def test_a_run_that_is_fitted_in_parts_gives_the_same(monkeypatch):
    run = serve(CASES["four GPUs"][0], 12, rate=1.5)
    whole = tracemerge.merge(run.recording(), run.csv())
    monkeypatch.setattr(parameters, "PART_READINGS", 200)
    parts = tracemerge.merge("power.parquet", "requests.csv")
    assert np.allclose(parts.requests.cost_j, whole.requests.cost_j, rtol=0.01)
    assert unit(parts, "request").idle_j == pytest.approx(unit(whole, "request").idle_j, rel=0.02)


def test_a_load_that_cannot_separate_the_phases_says_so():
    run = case("long prompts in every step")
    result = tracemerge.merge(run.recording(), run.csv())
    (message,) = said(result, "phases_unresolved")
    assert "does not separate" in message and covered(result, run.energy_j) > 0.9


def test_answers_that_were_not_streamed_have_no_phases():
    run = case("mixed steps")
    result = tracemerge.merge(run.recording(), run.csv(without=["first_token_s"]))
    assert (codes(result), list(result.per_unit.unit)) == (["phases_unresolved"], ["request"])
    assert result.requests.prefill_j.isna().all() and result.batches.empty and covered(result, run.energy_j) > 0.9


def test_replicas_are_noticed():
    run = case("two replicas")
    result = tracemerge.merge(run.recording(), run.csv())
    assert (codes(result), list(result.per_unit.unit)) == (["replicas"], ["request"])
    assert covered(result, run.energy_j) > 0.9


@pytest.mark.parametrize("watts", [70, 600])
def test_a_gpu_that_does_not_serve_is_left_out(watts):
    run = case("mixed steps")
    times, _ = run.readings[0, "power_sample"]
    other = {(1, "power_sample"): (times, np.random.default_rng(0).normal(watts, 2, len(times)))}
    result = tracemerge.merge(write_recording(run.readings | other), run.csv())
    assert codes(result) == ["not_serving"] and error(result, run.energy_j) < 0.03
    assert "power_mismatch" in codes(tracemerge.merge(write_recording(other), run.csv()))


def hosts(run, boots=(0, 0, 0)):
    """Two hosts with two of the server's GPUs each, and a third whose GPU is idle."""
    times, _ = run.readings[0, "power_sample"]
    idle = {(4, "power_sample"): (times, np.random.default_rng(0).normal(70, 1, len(times)))}
    parts = [{key: series for key, series in run.readings.items() if key[0] // 2 == host} for host in (0, 1)]
    for number, (series, boot) in enumerate(zip([*parts, idle], boots, strict=True)):
        later = {key: (times - boot, watts) for key, (times, watts) in series.items()}
        yield write_recording(later, f"node{number}.parquet", f"node{number}", EPOCH_NS + boot * 10**9)


def test_a_server_that_spans_hosts():
    run = case("four GPUs")
    result = tracemerge.merge(*hosts(run, (500, 0, 300)), run.vllm(), jobs=1)
    assert codes(result) == ["not_serving"] and "node2" in result.warnings[0].message
    assert error(result, run.energy_j) < 0.03 and [given.format for given in result.inputs].count("vllm_bench") == 1
    with pytest.raises(TracemergeError, match=r"any of node0, node1, node2.*--host bench\.json=HOST"):
        tracemerge.merge(*hosts(run), "bench.json", jobs=1)
    named = tracemerge.merge(*hosts(run), "bench.json", host={"bench.json": "node1"}, jobs=1)
    assert np.allclose(named.requests.energy_j, result.requests.energy_j, rtol=1e-3)


def test_requests_outside_the_recording_have_no_energy():
    run = case("mixed steps")
    times, watts = run.readings[0, "power_sample"]
    result = tracemerge.merge(write_recording({(0, "power_sample"): (times[times < 8], watts[times < 8])}), run.csv())
    rows, late = result.requests, run.requests.start > 8
    assert (
        "unmeasured_work" in codes(result) and rows.energy_j[late].isna().all() and rows.energy_j[~late].notna().all()
    )
    assert run.energy_j[~late].between(rows.low_j[~late], rows.high_j[~late]).mean() > 0.9
    assert unit(result, "request")["count"] == (~late).sum()


def test_another_clients_traffic_is_noticed_and_its_log_can_be_added():
    run = serve(CASES["mixed steps"][0], 15, rate=1)
    mine, theirs = (replace(run, requests=run.requests[part::2]) for part in (0, 1))
    assert "untraced_load" in codes(tracemerge.merge(run.recording(), mine.csv("a.csv")))
    both = tracemerge.merge("power.parquet", "a.csv", theirs.aiperf("b.jsonl"))
    truth = pd.concat([mine.energy_j, theirs.energy_j], ignore_index=True)
    assert not both.warnings and error(both, truth) < 0.02
    assert both.requests.request.tolist() == [*range(len(mine.requests)), *range(len(theirs.requests))]


def test_a_brief_trace_beside_the_log_changes_no_request():
    run = case("mixed steps")
    alone = tracemerge.merge(run.recording(), run.vllm())
    trace = Nsys(2).range("step[DECODE bs=4]", 1, 1.1).kernel("gemm", 1, 1.5).write()
    both = tracemerge.merge("power.parquet", "bench.json", trace)
    assert np.allclose(both.requests.energy_j, alone.requests.energy_j) and "decode" in list(both.groups.name)


def test_a_log_given_twice_counts_once():
    run = case("mixed steps")
    result = tracemerge.merge(run.recording(), run.csv("a.csv"), run.csv("b.csv"))
    assert (codes(result), len(result.requests)) == (["repeated_trace"], len(run.requests))


def test_a_steady_clock_is_placed_by_the_power_where_no_file_has_clock_pairs():
    run = case("mixed steps")
    times, watts = run.readings[0, "power_sample"]
    stamps = (datetime.fromtimestamp(EPOCH_NS / 1e9 + time, UTC) for time in times)
    lines = [f"{stamp:%Y/%m/%d %H:%M:%S.%f}"[:-3] + f", 0, {w:.2f} W\n" for stamp, w in zip(stamps, watts, strict=True)]
    Path("smi.csv").write_text("".join(["timestamp, index, power.draw.instant [W]\n", *lines]))
    result = tracemerge.merge("smi.csv", run.vllm())
    assert "clock_found" in codes(result) and covered(result, run.energy_j) > 0.9 and error(result, run.energy_j) < 0.05


def test_a_log_of_another_run_is_refused():
    run = case("mixed steps")
    with pytest.raises(TracemergeError, match="does not overlap the power"):
        tracemerge.merge(run.recording(), run.vllm(boot_s=2000))


def test_a_log_alone_gives_times():
    result = tracemerge.merge(case("mixed steps").csv(), output="out")
    assert codes(result) == ["no_power"] and result.requests.energy_j.isna().all() and result.per_unit.empty
    assert "with no energy measured" in repr(result)


@pytest.mark.parametrize("seed", range(4))
def test_any_few_requests_share_what_was_drawn_while_they_were_in_flight(seed):
    rng, times = np.random.default_rng(seed), np.arange(-1, 8, 0.02)
    count = rng.choice([1, 2, 3, 30])
    start = rng.choice(np.arange(0, 3, 0.5), count)
    first = start + rng.choice([0, 0.001, 0.5], count)
    end = np.maximum(first + rng.choice([0, 1, 2], count), start + 0.25)
    lists = {"start_times": 1000 + start, "ttfts": first - start, "itls": (end - first)[:, None]}
    lists |= {"input_lens": rng.choice([0, 1, 9000], count), "output_lens": rng.choice([0, 1, 50], count)}
    Path("bench.json").write_text(json.dumps({key: values.tolist() for key, values in lists.items()}))
    busy = ((start <= times[:, None] + 1e-9) & (times[:, None] + 1e-9 < end)).any(axis=1)
    watts = np.roll(100 + 300 * busy, 1) + rng.normal(0, 1, len(times))
    rows = tracemerge.merge(write_recording({(0, "power_sample"): (times, watts)}), "bench.json").requests
    assert rows.energy_j.sum() == pytest.approx(400 * 0.02 * busy.sum(), rel=0.06)
    assert (rows.low_j <= rows.energy_j).all() and (rows.energy_j <= rows.high_j).all()
