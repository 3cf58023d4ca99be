"""Requests in every output, and energy in the units that people report."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import tracemerge
from tests.support import FIXTURES, codes, printed, summary
from tests.support.browser import chromium
from tests.support.files import write_recording
from tests.support.serving import Server, serve
from tests.support.trace_processor import parsed
from tracemerge import TracemergeError
from tracemerge.export import perfetto

REAL = FIXTURES / "serving" / "power.parquet", FIXTURES / "serving" / "bench.json.xz"


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    return tracemerge.merge(*REAL, output=tmp_path_factory.mktemp("serving") / "out")


def test_the_tables_are_stored_and_open_again(real):
    loaded = tracemerge.load(real.folder)
    pd.testing.assert_frame_equal(loaded.batches, real.batches)
    pd.testing.assert_frame_equal(loaded.requests, real.requests)
    with closing(sqlite3.connect(real.folder / "tables.sqlite")) as database:
        assert database.execute("select sum(output_tokens) from requests").fetchone() == (35306,)
    assert np.allclose(loaded.plot("concurrency").axes[0].lines[0].get_ydata().astype(float), real.batches.per_token_j)


def test_a_result_of_the_first_release_has_no_requests():
    stored = tracemerge.load(shutil.copytree(FIXTURES / "formats" / "result-1", "old"))
    assert stored.requests.energy_j.empty and stored.batches.empty and stored.groups.per_token_j.isna().all()


def test_the_trace_has_each_request_above_its_phases(real):
    figure = "sum(extract_arg(arg_set_id, 'debug.energy_j'))"
    with parsed(real.folder / "trace.pftrace") as query:
        rows = query(f"select name, depth, count(*) n, {figure} j from slice group by 1, 2 order by 1")
    shown = [(row["name"], row["depth"], row["n"]) for row in rows]
    assert shown == [("decode", 1, 236), ("request", 0, 236), ("to first token", 1, 236)]
    assert [row["j"] for row in rows] == pytest.approx(list(real.requests[["decode_j", "energy_j", "prefill_j"]].sum()))


def test_too_many_requests_for_the_trace(monkeypatch):
    monkeypatch.setattr(perfetto, "MAX_SLICES", 1200)
    (warning,) = tracemerge.merge(*REAL, output="out").warnings
    assert "first 100 of 236 requests" in warning.message
    assert not codes(tracemerge.merge(*REAL, output="out", window=(0, 15)))


def test_the_report_draws_the_curve_and_shows_ids_as_text():
    run, name = serve(Server(2048), 6, rate=6), "=1+1<img src=x onerror=alert(1)>"
    pd.read_csv(run.csv()).assign(id=name).to_csv("requests.csv", index=False)
    result = tracemerge.merge(run.recording(), "requests.csv", output="out")
    assert pd.read_csv("out/csv/requests.csv").id[0] == f"'{name}"
    with chromium() as browser:
        page, problems = browser.new_page(), []
        page.on("pageerror", lambda problem: problems.append(problem))
        page.goto(Path("out/report.html").absolute().as_uri())
        page.wait_for_selector("#batch-curve circle")
        assert page.locator("#batch-curve circle").count() == len(result.batches) > 2
        assert name in page.locator("#table-requests").text_content() and not problems


def hour(watts):
    times = np.arange(3601.0)
    return write_recording({(0, "power_sample"): (times, watts + (-1) ** times)})


def test_large_totals_are_also_in_kwh(real):
    assert "1,800,000 J (0.500 kWh)" in printed("merge", hour(500), "-o", "out")
    assert "(0.500 kWh)" in Path("out/report.html").read_text(encoding="utf-8") and "kWh" not in repr(real)


def test_price_and_carbon_take_the_users_factors():
    found = summary(hour(500), "--price", "0.2", "--carbon", "4000", "--pue", "1.5")["footprint"]
    assert found == pytest.approx({"energy_kwh": 0.5, "facility_kwh": 0.75, "cost": 0.15, "carbon_g": 3000}, rel=1e-3)
    for shown in (printed("report", "out"), Path("out/report.html").read_text(encoding="utf-8")):
        assert "a cost of 0.150 at 0.2 a kWh; 3.00 kg of CO2e" in shown and "Only the measured devices count" in shown
    assert "a cost of 0.300 at 0.4 a kWh; 3.00 kg" in printed("report", "out", "--price", "0.4")
    assert json.loads(Path("out/summary.json").read_text())["about"]["factors"]["price"] == 0.2


@pytest.mark.parametrize("factor", [{"price": -1}, {"carbon": float("nan")}, {"pue": 0.9}, {"price": "dear"}])
def test_impossible_factors_are_refused(factor):
    with pytest.raises(TracemergeError, match=f"{next(iter(factor))}=? takes"):
        tracemerge.merge(REAL[0], **factor)
