"""The timeline of runs that are too long, or have too many hosts, for a page to hold whole."""

from contextlib import chdir
from io import BytesIO

import numpy as np
import pytest
from PIL import Image

import tracemerge
from tests.support import FIXTURES
from tests.support.browser import cells, point, view
from tests.support.files import Nsys
from tests.support.programs import training
from tests.support.results import STORED, numbers
from tests.support.simulation import simulate

STEPS, STEP_S, COSTLIEST, PAUSED = 10_000, 0.043, 7_321, 2_000
LANE_Y, POWER_Y = 10, 120


@pytest.fixture(scope="module")
def long_run(tmp_path_factory):
    """One step takes a whole second, and the program pauses for 2 s before another."""
    lengths, pauses = np.full(STEPS, STEP_S), np.zeros(STEPS)
    lengths[COSTLIEST], pauses[PAUSED] = 1, 2
    ends = 0.5 + np.cumsum(lengths + pauses)
    rows = [("gemm", end - length, end - 0.01, 300, 0) for length, end in zip(lengths, ends, strict=True)]
    trace = Nsys(ends[-1] + 0.5)
    for name, start, end, *_ in rows:
        trace.range("step", start, end + 0.009).kernel(name, start, end, launch=start + 1e-6)
    with chdir(tmp_path_factory.mktemp("long")):
        files = trace.write(), simulate(rows, ends[-1] + 0.5, noise_w=1.0).recording()
        return tracemerge.merge(*files, step="step", output="out")


def tip(page, seconds, y):
    point(page, seconds, y)
    return page.inner_text("#tip") if page.is_visible("#tip") else ""


def test_thinning_keeps_every_call_and_the_area_under_the_power(long_run):
    assert len(long_run.spans) < STEPS / 2 and long_run.spans.calls.sum() == STEPS
    power = long_run.power
    assert len(power) < 0.6 * power.readings.sum()
    joules = (power.measured_w.to_numpy()[:-1] * np.diff(power.time_ns) / 1e9).sum()
    assert joules == pytest.approx(long_run.sensors.integral_j[0], rel=1e-3)


def test_a_long_run_says_what_is_averaged_and_only_its_pauses_look_like_pauses(visit, long_run):
    page = visit(long_run.folder)
    assert "means of up to" in page.inner_text("[data-line=measured]")
    assert "too many to draw singly" in tip(page, 130, LANE_Y) and "the mean of" in tip(page, 130, POWER_Y)
    page.keyboard.press("Escape")  # the tooltip would be in the picture
    drawn = Image.open(BytesIO(page.locator("canvas").screenshot())).convert("L")
    shades = np.asarray(drawn)[:, 52:-8]  # without the margins
    per_second = shades.shape[1] / np.diff(view(page))[0]
    assert (shades[3, 8:-8] > 250).sum() / per_second == pytest.approx(2, abs=0.8)
    # Single readings are stored at the start and not at 150 s, but the line must swing as far in both.
    early, late = ((shades[25:175, round(seconds * per_second) :][:, :10] < 100).sum() for seconds in (5, 150))
    assert late > 0 and early == pytest.approx(late, rel=0.5)

    point(page, 125, POWER_Y)
    page.mouse.down()
    point(page, 135, POWER_Y)
    page.mouse.up()
    said = page.inner_text("[name=detail]")
    assert "readings are averaged and calls are joined" in said
    assert numbers(said.split("--window")[1]) == pytest.approx([125, 135], abs=1.5)


def test_the_table_of_steps_shows_where_it_skips_rows_and_does_not_deny_the_timelines_bounds(visit, long_run):
    page = visit(long_run.folder)
    page.click("#steps summary")
    costs = np.sort(long_run.steps.energy_j + long_run.steps.idle_j)[::-1]
    for row in cells(page, "steps"):
        assert numbers(row["Cost J"])[0] == pytest.approx(costs[int(numbers(row["Place"])[0]) - 1], rel=0.002)
    assert "no bounds" not in page.inner_text("#steps") and "Where Place jumps" in page.inner_text("#steps")


LINKS = "#timeline [data-moment]", "#findings a", "#table-steps a", "#step-bars [data-tip*='in step 7,321']"


def test_links_lead_to_the_costliest_step_in_full_detail(visit, long_run):
    page = visit(long_run.folder)
    page.click("#steps summary")
    for link in LINKS:
        page.click("[name=all]")
        page.locator(link).first.click()
        assert 0 < page.locator("#timeline canvas").bounding_box()["y"] < 700 and np.diff(view(page))[0] < 3.1
    start, end = view(page)
    assert page.inner_text("[name=marked]") == "Step 7,321 is marked."
    said = tip(page, (start + end) / 2, LANE_Y)
    assert "±" in said and numbers(said)[:2] == pytest.approx([990, 0.99 * 410], rel=0.02)
    assert "the sensor's readings" in page.inner_text("[data-line=measured]") and not page.inner_text("[name=detail]")


def test_a_link_leads_to_the_costliest_request(visit):
    result = tracemerge.merge(FIXTURES / "serving" / "power.parquet", FIXTURES / "serving" / "bench.json.xz")
    page, request = visit(result), result.requests.loc[result.requests.energy_j.idxmax()]
    page.click("#requests summary")
    page.locator("#table-requests a").first.click()
    assert page.inner_text("[name=marked]") == f"Request {request.request} is marked."
    start, end = view(page)
    page.click("[name=all]")
    page.click("#timeline button:text('Costliest request')")
    assert view(page) == [start, end]
    sent_s = (request.start_ns - result.start_ns) / 1e9
    assert start <= sent_s < sent_s + request.time_s <= end < start + 3.1 * request.time_s


def test_of_16_hosts_the_timeline_opens_on_the_costliest_and_offers_the_cheapest(visit):
    watts = dict.fromkeys(range(16), 400) | {9: 600, 13: 300}
    runs = [training(f"node{number:02}", number, steps=1, solve_w=watts[number]) for number in watts]
    page = visit(tracemerge.merge(*(file for files in runs for file in files), jobs=1))
    assert page.inner_text("#top-hosts li:first-child").startswith("node09")
    assert page.locator("[name=host] option").all_inner_texts()[:2] == ["node09 (costliest)", "node13 (cheapest)"]
    assert numbers(tip(page, 0.6, POWER_Y))[1] == pytest.approx(710, rel=0.03)
    assert "6 of 16 hosts" in page.inner_text("#timeline")


def test_a_result_of_the_first_release_has_a_timeline_but_no_links(visit):
    page = visit(tracemerge.load(STORED))
    assert "W measured" in tip(page, 0.5, POWER_Y) and not page.locator("[data-moment]").count()
