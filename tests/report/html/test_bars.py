"""Savings, tenants and waiting are drawn as bars, whose lengths and bounds are the result's."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import tracemerge
from tests.support import ranks
from tests.support.browser import barriers, resize
from tests.support.serving import Server, serve, write_log
from tracemerge.model.schema.savings import ADVICE, HALVED

ENDS = """all => all.map((bar) => {
    const box = bar.getBoundingClientRect(), bounds = bar.firstChild?.getBoundingClientRect() ?? box;
    const filled = parseFloat(getComputedStyle(bar).backgroundSize) / 100;
    return [filled, (bounds.left - box.left) / box.width, (bounds.right - box.left) / box.width, box.width];
})"""


def assert_drawn(page, where, figures, reach):
    """`figures` has each bar's value, low and high, and `reach` is where their scale should end."""
    for width in (1280, 360):
        resize(page, width)
        drawn = np.array(page.locator(f"{where} .drawn").evaluate_all(ENDS))
        assert drawn[:, :3] == pytest.approx(figures.to_numpy(float) / reach, abs=0.02) and drawn[:, 3].min() > 70


def test_advice_and_what_if_are_drawn_with_their_bounds(visit, folder):
    savings = pd.DataFrame({"saving_j": [30, 10], "low_j": [20, 9], "high_j": [40, 11], "saving_s": 0.01})
    advice = ADVICE.conform(savings.assign(code="x", seen="It waits.", remedy="Do not.", check="It will not."))
    halved = HALVED.conform(savings.assign(name=["matmul", "communication"], drawn_j=[50, 2], reason="host"))
    page = visit(replace(tracemerge.load(folder), advice=advice, halved=halved))
    assert_drawn(page, "#advice", savings.iloc[:, :3], 40)
    assert_drawn(page, "#table-halved td:nth-child(3)", savings.iloc[:, :3], 50)
    assert not barriers(page)


def test_tenants_are_drawn_with_their_bounds(visit):
    run = serve(Server(2048), 6, users=8)
    log = run.log().assign(tenant=lambda log: np.where(log.input_tokens > 500, "long", "short"))
    result = tracemerge.merge(run.recording(), write_log(log), label=["tenant"])
    tenants = result.groups[result.groups.by == "tenant"][["energy_j", "low_j", "high_j"]]
    assert_drawn(visit(result), "#table-label1 td:nth-child(2)", tenants, tenants.high_j.max())


def test_waiting_is_drawn_with_its_bounds(visit):
    result = tracemerge.merge(ranks.data_parallel(ranks.Job(4, slow={2: 0.3}), steps=6).write("job", ranks.torch))
    rows = result.waiting.sort_values("caused_s", ascending=False)
    caused = rows[["caused_j", "caused_low_j", "caused_high_j"]]
    assert_drawn(visit(result), "#table-waiting td:nth-child(2)", caused, rows.caused_high_j.max())


def test_a_sweeps_plots_keep_their_size_on_a_phone(browser):
    rows = [(mhz, 1000 / mhz * k, (100 + mhz / 20) * k) for mhz in (900, 1200, 1500) for k in (0.99, 1, 1.01)]
    pd.DataFrame(rows, columns=["mhz", "time_s", "energy_j"]).to_csv("runs.csv", index=False)
    tracemerge.compare("runs.csv", by="mhz", output="out")
    with browser.new_page() as page:
        page.goto(Path("out/compare.html").resolve().as_uri())
        assert not barriers(page) and page.viewport_size["width"] == 360
        scales = page.evaluate("[...document.images].map((image) => image.width / image.naturalWidth)")
    assert min(scales) > 0.95  # so that a legend of 8.3 pt is over 10 px high
