"""A spoiled log gives the right figure, or bounds that reach it, or no figure and a message that says why."""

import json
import lzma
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

import tracemerge
from tests.support import FIXTURES, codes, printed, refusal, said
from tests.support.files import write_recording
from tests.support.serving import CASES, SENSORS, TIMES, Server, serve, write_log
from tests.support.simulation import IDLE_W

POWER, BENCH = FIXTURES / "serving" / "power.parquet", FIXTURES / "serving" / "bench.json.xz"
BOUNDED = ["energy_j", "low_j", "high_j"]


def bench():
    return json.loads(lzma.decompress(BENCH.read_bytes()))


def real_log():
    """The real capture's requests, as the rows of a CSV."""
    lists, clock = bench(), json.loads(pq.read_schema(POWER).metadata[b"tracemerge"])["clocks"][0]
    start_s = np.array(lists["start_times"]) + (clock["realtime"] - clock["monotonic"]) / 1e9
    log = pd.DataFrame({"id": [f"r{n}" for n in range(len(start_s))], "start_s": start_s})
    log["first_token_s"] = start_s + lists["ttfts"]
    log["end_s"] = log.first_token_s + [sum(gaps) for gaps in lists["itls"]]
    return log.assign(input_tokens=lists["input_lens"], output_tokens=lists["output_lens"])


def units(result):
    return result.per_unit.set_index("unit").dropna(subset="energy_j")


@cache
def clean():
    return tracemerge.merge(POWER, BENCH)


@cache
def busy(sensor="buffered", seed=0):
    """A server that is never idle."""
    return serve(Server(2048), 30 if sensor == "averaging" else 15, seed, users=32, **SENSORS[sensor])


def merged(*logs, **options):
    return tracemerge.merge(POWER, *(write_log(log, f"{n}.csv") for n, log in enumerate(logs)), **options)


def offset_s(result):
    """What was added to the first log's times. Inputs are in order of their whole paths, so its place varies."""
    return next(given.offset_ns for given in result.inputs if given.source == "0.csv") / 1e9


def later(log, seconds):
    return log.assign(**log[TIMES] + seconds)


def some(log, share):
    return log[np.random.default_rng(0).random(len(log)) < share]


def assert_right(result, tolerance=0.02):
    assert np.allclose(units(result)[BOUNDED], units(clean())[BOUNDED], rtol=tolerance)


def assert_reached(result, right=None):
    found = units(result)
    assert len(found) and units(right or clean()).energy_j[found.index].between(found.low_j, found.high_j).all()


def assert_withheld(result, code):
    assert result.per_unit.unit[0] == "request" and units(result).empty
    assert result.batches.empty and result.requests.energy_j.isna().all()
    assert codes(result) == [code] and "no figures" in result.warnings[0].message


@pytest.mark.parametrize("seconds", [0.05, -0.1, 3])
def test_a_clients_clock_is_corrected(seconds):
    result = merged(later(real_log(), seconds))
    assert_right(result)
    assert codes(result) == ["clock_skew"] and offset_s(result) == pytest.approx(-seconds, abs=0.01)
    assert np.allclose((result.requests.start_ns - clean().requests.start_ns).astype(float), 0, atol=15e6)


def test_a_clock_that_drifts_is_followed():
    log = real_log()
    result = merged(later(log, 0.004 * (log[TIMES] - log.start_s.min())))
    assert_right(result)
    assert "between" in said(result, "clock_skew")[0]


def test_a_clock_that_was_set_during_the_run():
    log = real_log()
    result = merged(later(log, 0.3 * (log[TIMES] - log.start_s.min() > 30)))
    assert_reached(result)
    assert np.allclose(units(result).energy_j, units(clean()).energy_j, rtol=0.06)


def test_each_client_has_its_own_clock():
    log = real_log()
    result = merged(log[::2], later(log[1::2], 0.08))
    assert_right(result)
    assert [message.split()[3] for message in said(result, "clock_skew")] == ["1.csv"]


def test_a_clock_that_was_given_stays_and_the_bounds_reach_the_other():
    result = merged(later(real_log(), 0.05), offset={"0.csv": 0})
    assert_reached(result)
    assert "clock_doubt" in codes(result) and offset_s(result) == 0


def test_a_clock_that_is_too_far_off_gives_no_figure():
    assert_withheld(merged(later(real_log(), 20)), "power_mismatch")


@pytest.mark.parametrize("without", [[], ["first_token_s"]])
def test_a_log_of_another_run_gives_no_figure(without):
    ours, theirs = real_log(), busy().log()
    apart_s = ours.start_s.min() - theirs.start_s.min()
    assert_withheld(merged(later(theirs, apart_s).drop(columns=without)), "power_mismatch")
    other = write_log(later(ours[ours.end_s < ours.start_s.min() + 15], -apart_s).drop(columns=without))
    assert_withheld(tracemerge.merge(busy().recording(), other), "power_mismatch")


def test_so_does_a_log_of_another_run_of_the_same_load():
    assert_withheld(tracemerge.merge(busy().recording(), busy(seed=1).csv()), "power_mismatch")


def test_the_report_says_why_there_is_no_figure():
    shown = " ".join(printed("merge", POWER, write_log(later(real_log(), 20)), "-o", "out").split())
    assert "does not follow the requests" in shown and "Per request: –" in shown


def test_a_run_with_no_figure_passes_no_gate():
    merged(some(real_log(), 0.5), output="sample")
    assert refusal("diff", "sample", "--per", "request", "--budget", "1000")


@pytest.mark.parametrize(
    "listed",
    [
        lambda log: some(log, 0.9),
        lambda log: some(log, 0.9).drop(columns="first_token_s"),
        lambda log: log[~(log.start_s - log.start_s.min()).between(20, 24)],
        lambda log: log[log.output_tokens < 400],
        lambda log: log.assign(end_s=log.end_s.where(log.index % 20 > 0)),
    ],
    ids=["a tenth", "unstreamed", "a while", "the longest", "no end"],
)
def test_the_bounds_allow_for_traffic_in_no_log(listed):
    result = merged(listed(real_log()))
    assert_reached(result)
    rows, truth = result.requests.dropna(subset="energy_j"), pd.read_csv(POWER.with_name("reference.csv")).sum(axis=1)
    assert "untraced_load" in codes(result)
    assert np.mean(truth[rows.id.str[1:].astype(int)].to_numpy() >= rows.low_j) > 0.8


def test_a_sample_of_the_requests_gives_no_figure():
    assert_withheld(merged(some(real_log(), 0.5)), "untraced_load")


def test_a_sample_shows_in_the_log_itself_where_the_sensor_is_too_slow():
    run = busy("averaging")
    whole = tracemerge.merge(run.recording(), run.csv())
    sample = tracemerge.merge("power.parquet", write_log(some(run.log(), 0.5)))
    assert_reached(sample, whole)
    assert not whole.warnings and "unexplained_delays" in codes(sample)


def test_a_log_that_begins_during_the_traffic():
    run = busy()
    late = run.requests.start > 8
    rows = tracemerge.merge(run.recording(), write_log(run.log()[late])).requests
    assert run.energy_j[late].reset_index(drop=True).between(rows.low_j, rows.high_j).mean() > 0.95


def test_requests_that_another_node_answered():
    run = serve(CASES["two replicas"][0], 20, rate=12)
    alone = replace(run, readings={(0, "power_sample"): run.readings[0, "power_sample"]})
    result, ours = tracemerge.merge(alone.recording(), run.csv()), run.requests.replica == 0
    assert_reached(result, tracemerge.merge("power.parquet", write_log(run.log()[ours])))
    assert "requests_elsewhere" in codes(result)


def test_another_process_on_the_servers_gpu():
    run = busy()
    times, watts = run.readings[0, "power_sample"]
    right = tracemerge.merge(run.recording(), run.csv())
    shared = write_recording({(0, "power_sample"): (times, watts + 150 * ((times > 4) & (times < 9)))})
    result = tracemerge.merge(shared, "requests.csv")
    assert_reached(result, right)
    assert "unexplained_power" in codes(result)


def with_neighbour(run, watts):
    (_, signal), (times, _) = next(iter(run.readings.items()))
    other = watts(times) + np.random.default_rng(0).normal(0, 2, len(times))
    return write_recording(run.readings | {(1, signal): (times, other)})


@pytest.mark.parametrize(
    "watts",
    [
        lambda times: np.where(times > 5, 600, IDLE_W),
        lambda times: 400 + 200 * (times % 0.7 < 0.5),
        lambda times: np.interp(times, *busy(seed=1).readings[0, "power_sample"]),
    ],
    ids=["starts later", "trains", "serves others"],
)
def test_a_job_on_another_gpu_is_not_charged(watts):
    right = tracemerge.merge(busy().recording(), busy().csv())
    result = tracemerge.merge(with_neighbour(busy(), watts), "requests.csv")
    assert codes(result) == ["not_serving"] and np.allclose(units(result)[BOUNDED], units(right)[BOUNDED], rtol=0.01)


def test_a_steady_gpu_that_starts_with_the_requests_may_be_the_servers():
    right = units(tracemerge.merge(busy().recording(), busy().csv())).loc["request"]
    recording = with_neighbour(busy(), lambda times: np.where(times > 0.2, 550, IDLE_W))
    found = units(tracemerge.merge(recording, "requests.csv")).loc["request"]
    assert found.energy_j == pytest.approx(right.energy_j, rel=0.01) and found.high_j > 1.9 * right.energy_j


def test_where_the_sensors_cannot_tell_the_bounds_reach_the_servers_own_until_its_gpu_is_named():
    run = busy("averaging")
    right = tracemerge.merge(run.recording(), run.csv())
    recording = with_neighbour(run, lambda times: np.where(times > 10, 600, IDLE_W))
    assert_reached(tracemerge.merge(recording, "requests.csv"), right)
    named = tracemerge.merge(recording, "requests.csv", gpu={"requests.csv": "0"})
    assert np.allclose(units(named)[BOUNDED], units(right)[BOUNDED]) and not named.warnings


@pytest.mark.parametrize(
    "files",
    [
        lambda log: [BENCH, write_log(log)],
        lambda log: [BENCH, write_log(log.drop(columns="id"), digits=3)],
        lambda log: [write_log(log), write_log(log[:200], "earlier.csv")],
        lambda log: [write_log(log[:150].drop(columns="id")), write_log(log[140:].drop(columns="id"), "next.csv")],
        lambda log: [write_log(pd.concat([log, log]).sort_index())],
        lambda log: [write_log(pd.concat([log, log]).drop(columns="id"))],
        lambda log: [write_log(log), write_log(later(log, 0.2), "second.csv")],
    ],
    ids=["two formats", "rounded", "an earlier copy", "rotated", "each row", "appended", "two clocks"],
)
def test_requests_that_are_listed_twice_count_once(files):
    result = tracemerge.merge(POWER, *files(real_log()))
    assert_right(result)
    assert (codes(result), len(result.requests)) == (["repeated_trace"], 236)


def test_rows_that_may_be_repeats_or_a_batch_count_and_raise_the_upper_bounds():
    log = real_log().drop(columns="id")
    through_a_proxy = log.assign(start_s=log.start_s + np.random.default_rng(0).uniform(0, 0.003, len(log)))
    of_the_server = through_a_proxy.assign(input_tokens=log.input_tokens + 29, output_tokens=log.output_tokens + 1)
    for logs in ([pd.concat([log, log]).sort_index()], [log, through_a_proxy], [log, of_the_server]):
        result = merged(*logs)
        assert_reached(result)
        assert (codes(result), len(result.requests)) == (["repeated_requests"], 2 * 236)


def test_like_requests_of_two_clients_are_no_repeats_and_those_in_a_proxys_log_may_be():
    server, traffic = CASES["equal lengths"]
    run = serve(server, 12, **traffic)
    logs = [run.log()[part::2].reset_index(drop=True).rename_axis("id").reset_index() for part in (0, 1)]
    result = tracemerge.merge(run.recording(), write_log(logs[0], "a.csv"), write_log(logs[1], "b.csv"))
    assert len(result.requests) == len(run.requests) and not result.warnings
    proxied = write_log(run.log().assign(start_s=lambda log: log.start_s + 0.002), "proxy.csv")
    assert_reached(tracemerge.merge("power.parquet", run.csv(), proxied), result)


@pytest.mark.parametrize(
    "refused",
    [
        lambda rows: rows.assign(output_tokens=0),
        lambda rows: rows.assign(output_tokens=0, first_token_s=rows.end_s),
        lambda rows: rows.assign(output_tokens=np.nan),
        lambda rows: rows,
        lambda rows: rows.assign(status=429, output_tokens=1),
    ],
    ids=["no tokens", "a first token at the end", "blank", "the tokens asked for", "a status"],
)
def test_refused_requests_do_not_count(refused):
    log = real_log()
    rows = log[::3].assign(id=lambda rows: f"x{rows.id.iloc[0]}", first_token_s=np.nan, end_s=log.start_s + 0.002)
    result = merged(pd.concat([log.assign(status=200), refused(rows)]))
    assert_right(result)
    assert codes(result) == ["failed_requests"] and list(result.requests.failed) == [False] * 236 + [True] * 79


def test_the_bounds_allow_for_work_on_requests_that_timed_out():
    log = real_log()
    gave_up = log.index % 10 == 0
    result = merged(log.assign(first_token_s=log.first_token_s.mask(gave_up), error=np.where(gave_up, "timeout", "")))
    assert_reached(result)
    assert list(result.requests.energy_j.isna()) == list(gave_up)


def test_requests_that_broke_off_count_the_tokens_of_their_streams():
    lists = bench()
    for number in range(0, 236, 5):
        lists["errors"][number], lists["output_lens"][number] = "ClientPayloadError", 0
    Path("bench.json").write_text(json.dumps(lists))
    result = tracemerge.merge(POWER, "bench.json")
    assert_right(result, 1e-6)
    assert list(result.requests.output_tokens) == bench()["output_lens"] and result.requests.failed.sum() == 48


@pytest.mark.parametrize("stated", [0, 1024])
def test_or_else_the_tokens_that_their_times_suggest(stated):
    log = real_log()
    broke = log.index % 5 == 0
    result = merged(log.assign(output_tokens=log.output_tokens.mask(broke, stated), success=~broke))
    assert_reached(result)
    assert result.requests.output_tokens.sum() == pytest.approx(log.output_tokens.sum(), rel=0.01)


def test_embeddings_have_no_output_and_are_served():
    run = serve(Server(2048), 10, rate=10, prompt=(2000, 0.5), output=(2, 0))
    result = tracemerge.merge(run.recording(), write_log(run.log().assign(output_tokens=0).drop(columns=TIMES[1])))
    assert not result.requests.failed.any()
    assert result.requests.energy_j.sum() == pytest.approx(run.energy_j.sum(), rel=0.03)


@pytest.mark.parametrize(
    "coarse",
    [
        lambda log: log.round(1),
        lambda log: log.assign(**log[TIMES] // 0.25 * 0.25),
        lambda log: log.round(0),
        lambda log: log.assign(**np.floor(log[TIMES])),
        lambda log: log.assign(**log[TIMES].sub(log.start_s % 1, axis=0)),
    ],
    ids=["tenths", "quarters", "seconds", "cut to seconds", "only the start"],
)
def test_coarse_times_widen_the_bounds_and_give_no_phases(coarse):
    result = merged(coarse(real_log()))
    rows, truth = result.requests, pd.read_csv(POWER.with_name("reference.csv")).sum(axis=1)
    assert_reached(result)
    assert (codes(result), list(units(result).index)) == (["phases_unresolved"], ["request"])
    assert rows.energy_j.notna().all() and truth.between(rows.low_j, rows.high_j).mean() > 0.95


def test_hundredths_of_a_second_are_fine_enough():
    assert_right(merged(real_log().round(2)))
