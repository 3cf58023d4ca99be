"""Logs of requests: what the real clients wrote against a mock server, and files that are damaged or lack times."""

import json
import lzma
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import tracemerge
from tests.support import FIXTURES, codes
from tests.support.reading import read
from tracemerge import TracemergeError
from tracemerge.serving import logs

CLIENTS = FIXTURES / "serving" / "clients"
NAMES = ("vllm.json", "aiperf.jsonl", "guidellm.json", "otel.jsonl")
HEADER = "start_s,first_token_s,end_s,input_tokens,output_tokens\n"


def original(name):
    return lzma.decompress((CLIENTS / f"{name}.xz").read_bytes()).decode()


def log(words, name="log"):
    Path(name).write_text(words, encoding="utf-8")
    return read(name)


def refused(words):
    with pytest.raises(TracemergeError) as caught:
        log(words)
    return str(caught.value)


@pytest.mark.parametrize(("name", "count"), [("vllm.json", 8), ("aiperf.jsonl", 9), ("guidellm.json", 8)])
def test_a_real_clients_log_agrees_with_the_servers_own(name, count):
    found, server = log(original(name)), pd.DataFrame(map(json.loads, original("server.jsonl").splitlines()))
    rows = found.requests
    assert (len(rows), rows.failed.sum(), list(rows.timed), codes(found)) == (count, 1, list(~rows.failed), [])
    rows = rows[rows.timed].sort_values("start_ns")
    began = server.start if found.clock.kind == "unix" else server.monotonic
    own = server[began > rows.start_ns.min() / 1e9].head(len(rows))
    assert np.allclose(rows.start_ns / 1e9, began[own.index], rtol=0, atol=0.03)
    assert np.allclose(rows.first_token_s, own["first"] - own.start, atol=0.03)
    assert np.allclose((rows.end_ns - rows.start_ns) / 1e9, own.end - own.start, atol=0.03)
    assert (list(rows.input_tokens), list(rows.output_tokens)) == (list(own.input), list(own.output))
    assert name == "guidellm.json" or (set(rows.gaps), np.allclose(rows.gap_s, 0.031, atol=0.006)) == ({5}, True)


def test_vllms_spans_count_once_even_if_they_were_sent_twice():
    rows = log(original("otel.jsonl") * 2).requests
    assert (list(rows.name), list(rows.input_tokens)) == ([f"cmpl-{n}" for n in range(4)], [20, 21, 22, 23])
    assert np.allclose(rows[["queue_s", "first_token_s", "output_tokens"]], [0.05, 0.2, 6])
    assert np.allclose((rows.end_ns - rows.start_ns) / 1e9, 0.35, atol=0.02)


def test_sglangs_metrics():
    record = {"request_parameters": json.dumps({"text": "x" * 70_000}), "id": "r1", "prompt_tokens": 9}
    record |= {"completion_tokens": 4, "request_received_ts": 1.79e9, "request_finished_ts": 1.79e9 + 2}
    (row,) = log(json.dumps(record | {"first_token_latency": 0.5}) + "\n").requests.itertuples()
    assert (row.name, row.end_ns - row.start_ns, row.first_token_s, row.input_tokens) == ("r1", 2 * 10**9, 0.5, 9)


@pytest.mark.parametrize("name", NAMES)
def test_spelling_and_block_size_change_nothing(name, monkeypatch):
    clean, lines = log(original(name)).requests, original(name).splitlines()
    pretty = "\ufeff" + "\r\n".join(json.dumps(json.loads(line), indent=2) for line in lines)
    pd.testing.assert_frame_equal(log(pretty).requests, clean)
    monkeypatch.setattr(logs, "_BLOCK", 37)
    pd.testing.assert_frame_equal(log(original(name)).requests, clean)


def test_appended_runs_and_answers_that_quote_a_key():
    run = json.loads(original("vllm.json"))
    run["generated_texts"][0] = '"ttfts": [1, 2]'
    assert list(log(f"{json.dumps(run)}\n{json.dumps(run)}").requests.run) == [0] * 8 + [1] * 8
    report = json.loads(original("guidellm.json"))
    assert list(log(json.dumps(report | {"benchmarks": report["benchmarks"] * 2})).requests.run) == [0] * 8 + [1] * 8


@pytest.mark.parametrize("name", NAMES[1:])
def test_a_cut_off_log_keeps_its_whole_requests(name):
    whole = original(name)
    found = log(whole[: len(whole) * 9 // 10])
    assert codes(found) == ["truncated_file"] and 0 < len(found.requests) < len(log(whole).requests)


def guidellm_with(**kept):
    report = json.loads(original("guidellm.json"))
    for status, count in kept.items():
        del report["benchmarks"][0]["requests"][status][count:]
    return json.dumps(report)


def from_rust():
    run = json.loads(original("vllm.json"))
    first = min(start for start in run["start_times"] if start)
    return json.dumps(run | {"start_times": [max(t - first, 0) for t in run["start_times"]], "steady_state": None})


def test_vllms_rust_client_counts_from_its_own_start():
    found = log(from_rust())
    assert (found.clock.kind, found.requests.start_ns.min(), found.requests.timed.sum()) == ("zero", 0, 7)


def test_an_early_guidellm_has_its_times_at_the_top():
    request = {"prompt_tokens": 9, "output_tokens": 4, "start_time": 1.79e9, "first_token_time": 1.79e9 + 0.5}
    run = {"request_totals": {"successful": 1}, "requests": {"successful": [request | {"end_time": 1.79e9 + 2}]}}
    (row,) = log(json.dumps({"benchmarks": [run]})).requests.itertuples()
    assert (row.end_ns - row.start_ns, row.first_token_s, row.input_tokens) == (2 * 10**9, 0.5, 9)


def without(*keys):
    return json.dumps({key: value for key, value in json.loads(original("vllm.json")).items() if key not in keys})


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (lambda: without("start_times", "itls", "ttfts"), "--save-detailed"),
        (lambda: without("start_times"), "--enable-metrics --export-metrics-to-file --export-metrics-to-file-dir"),
        (lambda: '{"request_parameters": "{}", "e2e_latency": 2.5}', "--enable-metrics"),
        (lambda: without("start_times", "itls", "ttfts", "output_lens", "total_output_tokens"), "embeddings"),
        (lambda: '{"metadata": {"x_request_id": "r", "timestamp_ns": 1}, "metrics": {}}', "early AIPerf"),
        (lambda: guidellm_with(successful=3), "a sample of 4 of its 8 requests"),
        (lambda: guidellm_with(successful=0, errored=0), "a sample of 0 of its 8 requests"),
        (lambda: f"{from_rust()}\n{from_rust()}", "a file of its own"),
        (lambda: HEADER.replace(",", ";") + "1;2;3;1.389;5\n", "decimals or thousands"),
        (lambda: without("itls"), "'itls' does not have one entry"),
        (lambda: original("vllm.json")[:1200], "is cut off"),
        (lambda: original("vllm.json").replace('"ttfts": [', '"ttfts": [{}, '), "as vllm bench serve does"),
        (lambda: original("aiperf.jsonl").replace('"metrics":{', '"metrics":{{', 1), "not valid JSON"),
        (lambda: original("aiperf.jsonl").replace('"unit":"ms"', '"unit":"days"'), "as AIPerf does"),
        (lambda: '{"schema_version": "1.4", "aiperf_version": "0.13.0"}', "profile_export.jsonl"),
        (lambda: '{"resourceSpans": [{"scopeSpans": [{"spans": [{"name": "GET"}]}]}]}', "--otlp-traces-endpoint"),
        (lambda: "ttft_ms,input_tokens,output_tokens\n20,5,5\n", "start_s"),
        (lambda: "start_s,latency,input_tokens,output_tokens\n1,2,5,5\n", "'latency' states no unit"),
        (lambda: HEADER + "1790000000,0.2,1790000001,5,5\n", "not on one clock"),
        (lambda: "start_s,ttft_s,latency_s,input_tokens,output_tokens\n1,200,2,5,5\n", "units"),
        (lambda: HEADER + "5,4,3,5,5\n", "end before they start"),
    ],
)
def test_refusals_name_the_cause(words, cause):
    assert cause in refused(words())


@pytest.mark.parametrize(
    "words",
    [
        "id," + HEADER + "a,1790000000,1790000000.25,1790000002,7,3\n",
        "Request ID;Start time [ms];TTFT (ms);Latency (s);Prompt tokens;Completion tokens\na;1790000000000;250;2;7;3\n",
        "id,timestamp,time_to_first_token_s,end,input_len,output_len\na,2026-09-21T14:13:20Z,0.25,2026-09-21T14:13:22Z,7,3\n",
    ],
)
def test_a_csvs_spellings(words):
    (row,) = log(words).requests.itertuples()
    found = row.name, row.start_ns, row.end_ns - row.start_ns, row.first_token_s, row.input_tokens, row.output_tokens
    assert found == ("a", 179 * 10**16, 2 * 10**9, 0.25, 7, 3)


def test_a_row_with_no_times_keeps_its_place():
    found = log(HEADER + "1,1.5,2,5,5\n,,,6,0\n9,9,8,7,5\n3,,4,8,\n")
    assert (list(found.requests.timed), codes(found)) == ([True, False, False, True], ["absurd_times"])
    assert list(found.requests.input_tokens) == [5, 6, 7, 8]


def test_failed_requests_have_no_energy_and_are_reported():
    result = tracemerge.merge(CLIENTS / "aiperf.jsonl.xz")
    assert "failed_requests" in codes(result) and list(result.requests.start_ns.isna()) == list(result.requests.failed)


def test_a_servers_log_beside_its_clients_is_refused():
    start_s = log(original("otel.jsonl"), "spans.json").requests.start_ns[0] / 1e9
    log(HEADER + f"{start_s},{start_s + 0.2},{start_s + 0.35},20,6\n", "client.csv")
    with pytest.raises(TracemergeError, match="already lists the requests of client"):
        tracemerge.merge("spans.json", "client.csv")
