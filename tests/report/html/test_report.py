"""report.html in real Chromium, which can reach no network."""

import csv
import json
import math
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import tracemerge
from tests.support.browser import barriers, cells, point, view
from tests.support.files import Nsys
from tests.support.programs import HOSTILE, TEMPLATE, fleet, training
from tests.support.results import enlarged, numbers
from tests.support.simulation import simulate
from tracemerge.model.errors import Caveat


def agrees(shown, value, half):
    """To the last digit that a half-width supports."""
    return abs(shown - value) <= 0.5001 * 10 ** math.floor(math.log10(max(half, value / 100) / 3))


def test_figures_equal_the_summarys(visit, folder):
    page, summary = visit(folder), json.loads((folder / "summary.json").read_text())
    (sensor,) = summary["sensors"]
    parts = [sensor[key] for key in ("attributed_j", "idle_j", "foreign_j")]
    total, seconds, watts, *units = (numbers(shown)[0] for shown in page.locator(".figures b").all_inner_texts())
    assert agrees(total, sum(parts), 0) and agrees(watts, sum(parts) / sensor["traced_s"], 0)
    assert seconds == pytest.approx(sensor["traced_s"], abs=0.005)
    assert all(agrees(shown, row["energy_j"], 0) for shown, row in zip(units, summary["per_unit"], strict=True))
    split = page.locator("#split li").all_inner_texts()
    assert all(agrees(numbers(shown)[0], part, total / 100) for shown, part in zip(split, parts, strict=True))

    for table, title in (("regions", "Work J"), ("kernels", "Energy J")):
        page.locator(f"#table-{table}").get_by_text("Show more").click()
        for shown, row in zip(cells(page, table), summary[table], strict=True):
            half, figures = (row["high_j"] - row["low_j"]) / 2, numbers(shown[title])
            assert row["name"].startswith(shown[table[:-1].title()].split("…")[0])
            assert numbers(shown["Calls"]) == [row["calls"]]
            if half:
                expected = [row["energy_j"], *([half] if "±" in shown[title] else [row["low_j"], row["high_j"]])]
                assert all(agrees(*pair, half) for pair in zip(figures, expected, strict=True))
            if table == "regions":
                cost = row["energy_j"] + row["idle_j"]
                assert agrees(numbers(shown["Cost J"])[0], cost, half or cost / 10)
    hashes = page.locator("#table-inputs td:last-child code").all_text_contents()
    assert hashes == [given["sha256"] for given in summary["inputs"]]
    codes = [box.get_attribute("data-code") for box in page.locator(".warning, .note").all()]
    assert sorted(codes) == sorted({warning["code"] for warning in summary["warnings"]})


def test_the_first_screen_answers_the_question(visit, folder):
    page = visit(folder)
    box = page.locator("#findings").bounding_box()
    assert box["y"] + box["height"] < 800
    assert "“solve”" in page.inner_text("#findings")
    assert "tracemerge " + tracemerge.__version__ in page.inner_text("blockquote")


def test_tables_sort_and_search(visit, folder):
    page = visit(folder)
    given = cells(page, "regions")
    assert [row["Region"] for row in given[:2]] == ["step", "solve"] and len(given) == 15
    heading = page.locator("#table-regions").get_by_role("button", name="Idle J")
    heading.click()
    assert [row["Region"] for row in cells(page, "regions")[:2]] == ["step", "load"]
    heading.click()
    assert not {"step", "load"} & {row["Region"] for row in cells(page, "regions")}
    heading.click()
    assert cells(page, "regions") == given

    page.fill("#table-regions input", "STEP so")
    assert [row["Region"] for row in cells(page, "regions")] == ["solve"]
    assert page.inner_text("#table-regions tbody tr:not([hidden]) td") == "step > solve"
    page.fill("#table-kernels input", "Shape<128")  # only its full name has that
    assert len(cells(page, "kernels")) == 1
    page.fill("#table-kernels input", "small_")
    page.locator("#table-kernels").get_by_role("button", name="Kernel", exact=True).click()
    assert [row["Kernel"][-1] for row in cells(page, "kernels")] == list("abcdefghijkl")


def test_the_timeline_zooms_and_tells_what_is_under_the_pointer(visit, folder):
    page = visit(folder)
    canvas = page.locator("#timeline canvas")
    whole, picture = view(page), canvas.evaluate("canvas => canvas.toDataURL()")
    point(page, 0.3, 120)
    page.mouse.down()
    point(page, 0.75, 120)
    page.mouse.up()
    assert view(page) == pytest.approx([0.3, 0.75], abs=0.02)
    assert canvas.evaluate("canvas => canvas.toDataURL()") != picture
    point(page, 0.55, 30)
    name, figures = page.inner_text("#tip").splitlines()
    assert name == "step > solve" and numbers(figures)[:2] == pytest.approx([200, 0.2 * 510], rel=0.02)
    point(page, 0.38, 30)
    assert page.inner_text("#tip").startswith("step > load")  # it launches nothing, but the GPU waits for it
    point(page, 0.6, 120)
    assert numbers(page.inner_text("#tip"))[1:] == pytest.approx([510, 510], rel=0.02)
    page.click("[name=in]")
    assert np.diff(view(page))[0] == pytest.approx(0.225, abs=0.02)
    page.click("[name=all]")
    assert view(page) == whole


def test_the_timeline_gives_no_power_after_the_recording_ends(visit):
    trace = Nsys(4).range("solve", 0, 4).kernel("k", 0.5, 1.5).write()
    page = visit(tracemerge.merge(trace, simulate([("k", 0.5, 1.5, 200, 0)], 2).recording()))
    point(page, 1, 120)
    assert "310 W measured" in page.inner_text("#tip")
    point(page, 3.5, 120)
    assert page.is_hidden("#tip")


def test_the_flame_graph_zooms(visit, folder):
    page = visit(folder)
    load = page.locator(".flame button", has_text="load ·")
    whole = page.locator(".flame").bounding_box()["width"]
    assert load.bounding_box()["width"] < whole / 5
    load.click()
    assert load.bounding_box()["width"] == pytest.approx(whole, abs=1)
    assert [box.split(" ·")[0] for box in page.locator(".flame button").all_inner_texts()][1:] == [
        "step",
        "load",
        "idle",
    ]


def test_names_stay_text_in_the_page_and_the_csv(visit, folder):
    page = visit(folder)
    for name in HOSTILE:
        for table in ("regions", "kernels"):
            page.fill(f"#table-{table} input", name)
            assert name in page.text_content(f"#table-{table} tbody tr:not([hidden]) td")
    page.locator(".flame .box-crowd").first.click()
    assert set(HOSTILE) <= {box.get_attribute("data-tip").split("\n")[0] for box in page.locator(".flame button").all()}
    assert not page.locator("img, main script").count()
    with (folder / "csv" / "kernels.csv").open(encoding="utf-8-sig", newline="") as file:
        fields = [field for row in csv.reader(file) for field in row]
    assert HOSTILE[0] in fields and any(field.endswith("=1+1") for field in fields)
    assert not any(field.startswith("=") for field in fields)


def test_hosts_tags_and_warnings_stay_text(visit):
    result, name = tracemerge.merge(*training(steps=2)), HOSTILE[2]
    inputs = tuple(replace(given, host=name, source=f"/\udcff/{name}") for given in result.inputs)
    about = {"command": [name], "tags": {name: name}}
    warnings = (Caveat(name, name),)
    page = visit(
        replace(result, inputs=inputs, about=about, warnings=warnings, sensors=result.sensors.assign(name=name))
    )
    assert all(name in page.text_content(where) for where in ("title", "#overview", ".warning", "blockquote"))
    assert not page.locator("img").count()


@pytest.mark.parametrize("width", [360, 1280])
def test_long_names_do_not_widen_the_page(visit, folder, width):
    page = visit(folder)
    page.set_viewport_size({"width": width, "height": 800})
    page.reload()
    page.evaluate("document.querySelectorAll('details').forEach((each) => { each.open = true })")
    page.fill("#table-kernels input", "cutlass")
    assert TEMPLATE in page.inner_text("#table-kernels")
    assert page.evaluate("document.documentElement.scrollWidth") == width
    energy = page.locator("#table-kernels tbody tr:not([hidden]) td:nth-child(2)").bounding_box()
    assert energy["x"] + energy["width"] <= width


def test_ranks_get_a_heat_map(visit):
    page = visit(fleet(solve_w=600))
    solve = page.locator(".heat tr", has_text="solve").locator("td[data-tip]")
    assert [numbers(shown)[0] for shown in solve.all_inner_texts()] == pytest.approx([408, 408, 408, 568], rel=0.01)
    clear = solve.evaluate_all("all => all.map((cell) => getComputedStyle(cell).backgroundColor.endsWith(', 0)'))")
    assert clear == [True, True, True, False]
    picture = page.locator("canvas").evaluate("canvas => canvas.toDataURL()")
    page.select_option("[name=host]", "node1")
    assert page.locator("canvas").evaluate("canvas => canvas.toDataURL()") != picture


@pytest.mark.parametrize(
    ("inputs", "sections", "said"),
    [
        ("recording", "timeline trust", "merge a trace of the same run"),
        ("trace", "timeline flame regions kernels families waiting trust", "not measured"),
        ("spans", "timeline flame regions trust", "drawn while it was open"),
        ("spans alone", "timeline flame regions trust", "not measured"),
    ],
)
def test_partial_inputs_show_only_what_they_know(visit, inputs, sections, said):
    trace, recording = training(steps=2)
    spans = Nsys(1.3).range("outer", 0.3, 1.2).range("inner", 0.45, 0.65).write("spans.sqlite")
    files = {"recording": [recording], "trace": [trace], "spans": [spans, recording], "spans alone": [spans]}[inputs]
    page = visit(tracemerge.merge(*files))
    words = page.inner_text("main")
    assert [section.get_attribute("id") for section in page.locator("section").all()] == sections.split()
    assert said in words and not {"nan", "NaN", "None", "undefined"} & set(words.split())
    assert "Idle J" not in words
    assert not barriers(page)


def test_the_headline_says_when_it_covers_only_some_gpus(visit):
    page = visit(tracemerge.merge(*training(steps=1), training("node1", 1, steps=1)[1]))
    assert page.inner_text(".figures dt") == "GPU energy, 1 of 2 sensors"
    assert "from 1 × NVIDIA H100" in page.inner_text("blockquote")


def test_runs_activity_counters_and_other_sensors(visit):
    result = tracemerge.merge(*training(steps=2))
    (gpu,) = result.sensors.id
    runs = pd.DataFrame({"host": "node0", "sensor": gpu, "run": [0, 1], "time_s": 2.0, "energy_j": [500.0, 540.0]})
    counters = pd.DataFrame(
        {"by": "kernel", "name": "gemm", "path": [()], "metric": "inst", "unit": "inst", "value": 4e12, "calls": 2}
        | {"profiled": 1, "coverage": 1.0, "time_ratio": 1.0, "energy_j": 204.0}
        | {"per_unit_j": 51e-12, "per_unit_low_j": 47e-12, "per_unit_high_j": 55e-12}
    )
    cpu = result.sensors.assign(kind="cpu", primary=False, name=None, attributed_j=90.0, idle_j=0.0, foreign_j=0.0)
    sensors = pd.concat([result.sensors, cpu.assign(id="package"), cpu.assign(id="core", inside="package")])
    regions = result.regions.assign(activity_sm=0.62, core_clock_hz=1.98e9)
    page = visit(replace(result, runs=runs, counters=counters, regions=regions, sensors=sensors.reset_index(drop=True)))
    assert [row["Power W"] for row in cells(page, "runs")] == ["250.0", "270.0"]
    assert cells(page, "counters")[0]["Energy per unit"] == "51 ± 4 pJ/inst"
    assert cells(page, "activity")[0] == {"Region": "step", "Core clock MHz": "1,980", "sm": "62%"}
    assert "not added: CPU 90.0 J." in page.inner_text("main")


def test_a_huge_run_with_long_names_stays_under_5_mb_and_says_what_it_leaves_out(visit):
    result = enlarged(tracemerge.merge(*training(steps=2), step="step"), name="<" * 60 + "é{}")
    page = visit(result)
    assert Path("report.html").stat().st_size < 5_000_000
    assert re.search(r"of 50,000 rows\. The others have .* csv/kernels\.csv has them all", page.inner_text("#kernels"))
    assert "1,023 more like it" in page.inner_text(".warning")
    assert "4 of 1,024 hosts" in page.inner_text("#timeline")
    assert len(cells(page, "kernels")) == 15
