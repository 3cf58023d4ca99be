"""Ordinary jobs in report.html: by keyboard, on a phone, on paper, and in a long run."""

from dataclasses import replace

import numpy as np
import pytest

import tracemerge
from tests.support import ROOT
from tests.support.browser import barriers, cells, resize
from tests.support.programs import ALIKE, fleet, training
from tests.support.results import enlarged, numbers


@pytest.fixture(scope="module")
def long_run(folder):
    """5,000 steps of about 100 J. Step 4,321 costs most, step 3,000 is cheap, and step 2,000 is slow."""
    result = tracemerge.load(folder)
    joules, seconds = np.random.default_rng(0).uniform(99, 101, 5000), np.full(5000, 0.45)
    joules[4321], joules[3000], seconds[2000] = 180, 40, 2
    steps = result.steps.iloc[[0] * 5000].reset_index(drop=True)
    steps = steps.assign(step=range(5000), energy_j=joules, idle_j=0.0, time_s=seconds, skipped=False)
    return replace(result, steps=steps)


def test_a_long_run_shows_its_costliest_step_and_its_outliers(visit, long_run):
    page = visit(long_run)
    said = page.inner_text("#findings")
    assert "costliest step is number 4,321, at 180 J, 80% above the median" in said and "steps 2,000, 4,321" in said
    page.click("#steps summary")
    shown = cells(page, "steps")
    assert shown[0]["Step"] == "4,321"
    assert {row["Step"] for row in shown if row["Remark"] == "outlier"} == {"4,321", "3,000", "2,000"}
    assert "The 4,750 left out cost 99.0 to 100.9 J each" in page.inner_text("#table-steps")
    assert page.locator("#step-bars [data-tip*='at most 180.0 J, in step 4,321']").count() == 1


def test_printing_keeps_the_notes_of_what_is_left_out(visit, long_run):
    page = visit(long_run)
    page.click("#steps summary")
    page.emulate_media(media="print")
    assert "15 of 250 rows" in page.inner_text("#table-steps") and "4,750 left out" in page.inner_text("#table-steps")
    assert "15 of 21 rows" in page.inner_text("#table-regions")
    assert "Show more" not in page.inner_text("main")


def pressed(page, *keys):
    """The tooltip after these keys."""
    for key in keys:
        page.keyboard.press(key)
    assert page.is_visible("#tip")
    return page.inner_text("#tip")


def test_the_keyboard_reads_the_timeline(visit, folder):
    page = visit(folder)
    page.focus("#timeline [data-moment]")
    assert pressed(page, "Tab").startswith("step\n")
    name, figures = pressed(page, "ArrowDown").splitlines()
    assert name == "step > solve" and numbers(figures)[:2] == pytest.approx([200, 0.2 * 510], rel=0.02)
    assert page.text_content("#spoken").startswith(name)
    assert numbers(pressed(page, "ArrowDown"))[1:] == pytest.approx([510, 510], rel=0.02)
    whole = page.inner_text("[name=range]")
    assert pressed(page, "ArrowUp", "+", "ArrowRight").startswith("step > sync")
    assert page.inner_text("[name=range]") != whole


def test_the_keyboard_reads_the_flame_graph_and_keeps_its_place_after_a_redraw(visit, folder):
    page = visit(folder)
    page.locator("#timeline canvas").focus()
    name, figures = pressed(page, "Tab", "ArrowDown", "ArrowDown").splitlines()
    assert name == "solve" and numbers(figures)[0] == pytest.approx(8 * 0.2 * 510, rel=0.02)
    pressed(page, "Enter")
    for width in (1280, 700):
        resize(page, width)
        held = page.locator(".flame :focus")
        assert held.inner_text().startswith("solve")
        assert held.bounding_box()["width"] == pytest.approx(page.locator(".flame").bounding_box()["width"], abs=1)
    assert pressed(page, "ArrowDown").startswith("gemm")


def test_the_keyboard_reads_the_other_charts_and_keeps_its_place_in_a_table(visit, folder):
    page = visit(folder)
    page.locator("#step-bars").focus()
    assert pressed(page, "End", "ArrowLeft").startswith("Step 6\n")
    page.locator("#table-regions").get_by_text("Show more").press("Enter")
    assert page.locator("#table-regions tbody tr:focus").count() == 1


def test_a_phone_shows_every_number_of_every_table_whole(visit, folder):
    page = visit(folder)
    assert not barriers(page)
    assert page.locator("#table-region_kernels td[data-k]:visible").count() > 15
    cut = """all => all.filter((cell) => {
        const words = document.createRange();
        words.selectNodeContents(cell);
        const edge = Math.min(...[cell, cell.closest(".scroll")].map((box) => box.getBoundingClientRect().right));
        return words.getBoundingClientRect().right > edge + 1;
    }).map((cell) => cell.outerHTML)"""
    assert page.viewport_size["width"] == 360 and not page.locator(".table td[data-k]:visible").evaluate_all(cut)


def test_back_returns_to_the_host_that_the_menu_names(visit):
    page = visit(fleet(solve_w=600))
    canvas, draw = page.locator("canvas"), "canvas => canvas.toDataURL()"
    first = canvas.evaluate(draw)
    page.select_option("[name=host]", "node1")
    chosen = canvas.evaluate(draw)
    page.goto("about:blank")
    page.go_back()
    assert page.input_value("[name=host]") == "node1" and canvas.evaluate(draw) == chosen != first


def test_kernels_that_differ_only_in_the_middle_differ_in_every_label(visit):
    page = visit(tracemerge.merge(*training(steps=1, solve_s=0.02, extra=ALIKE)))
    page.locator("#kernels details.more > summary").click()
    for table in ("kernels", "region_kernels"):
        assert len({row["Kernel"] for row in cells(page, table) if "…" in row["Kernel"]}) == len(ALIKE)
        assert set(ALIKE) <= set(page.locator(f"#table-{table} td:first-child code").all_text_contents())
    drawn = page.locator(".flame .box-kernel[data-tip^=sm90]").all_inner_texts()
    assert len({label.split(" ·")[0] for label in drawn if label}) == len(ALIKE)


def test_the_shared_column_sorts_by_the_share_that_it_shows(visit, folder):
    result = tracemerge.load(folder)
    kernels = result.kernels.head(3).assign(time_s=[10, 1, 0.1], sharing_s=[1, 0.5, 0.09])
    page = visit(replace(result, kernels=kernels))
    page.locator("#table-kernels").get_by_role("button", name="Shared").click()
    assert [row["Shared"] for row in cells(page, "kernels")] == ["90%", "50%", "10%"]


@pytest.fixture(scope="module")
def convnet():
    return tracemerge.merge(ROOT / "benchmarks/programs/held-out/vgg", step="step")


def test_a_search_of_kernels_matches_their_names_alone(visit, convnet):
    holders = [("step", "backward")] * len(convnet.kernels)
    page = visit(replace(convnet, kernels=convnet.kernels.assign(resolved_in=holders, resolved=False)))
    assert "backward" in cells(page, "kernels")[0]["Resolved in"]
    page.fill("#table-kernels input", "backward")
    named = convnet.kernels[convnet.kernels.full_name.str.contains("backward", case=False)]
    assert 0 < len(named) < len(convnet.kernels)
    assert [numbers(row["Calls"])[0] for row in cells(page, "kernels")] == list(named.calls)


def test_a_search_of_kernels_for_a_region_leads_to_that_regions_kernels(visit, folder):
    page = visit(folder)
    page.fill("#table-kernels input", "solve")
    assert not cells(page, "kernels")
    page.locator("#table-kernels").get_by_role("button", name="1 in").click()
    assert [row["Kernel"] for row in cells(page, "region_kernels")] == ["gemm"]


@pytest.mark.parametrize("width", [360, 1280])
def test_the_flame_graph_names_nearly_all_of_its_kernels_in_telling_words(visit, convnet, width):
    page = visit(convnet)
    resize(page, width)
    boxes = page.locator(".flame :is(.box-kernel, .box-crowd)").evaluate_all(
        """all => all.map((box) => [box.dataset.tip.split("\\n")[0], box.firstChild?.textContent ?? "", box.offsetWidth,
            box.scrollHeight > box.clientHeight + 1])"""
    )
    names, labels, widths, overflows = map(np.array, zip(*boxes, strict=True))
    assert widths[labels != ""].sum() > 0.9 * widths.sum() and not overflows.any()
    named = {name: label for name, label in zip(names, labels, strict=True) if label}
    assert len(set(named.values())) == len(named)
    assert all(len(label) >= min(len(name), 16) or label.endswith("more") for name, label in named.items())
    crowd = page.locator(".flame .box-crowd", has_text="more").first
    crowd.click()
    assert {*page.locator(".flame .box-kernel").all_inner_texts()} - {""}


def test_a_phone_shows_every_section_and_back_returns_to_the_last(visit, folder):
    page = visit(folder)
    resize(page, 360)
    links = page.locator("nav a")
    assert all(box["x"] + box["width"] <= 360 for box in (link.bounding_box() for link in links.all()))
    for title in ("Regions", "Steps"):
        links.get_by_text(title, exact=True).click()
    page.go_back()
    page.wait_for_function("Math.abs(document.querySelector('#regions h2').getBoundingClientRect().top - 80) < 60")
    bar = page.locator("nav").bounding_box()
    assert page.locator("#regions h2").bounding_box()["y"] >= bar["y"] + bar["height"]


def test_the_heat_maps_labels_stay_while_its_cells_scroll(visit):
    page = visit(enlarged(tracemerge.merge(*training(steps=2), step="step"), names=20, hosts=30))
    resize(page, 360)
    label, scroller = page.locator(".heat td.words").first, page.locator(".scroll:has(.heat)")
    before = label.bounding_box()["x"]
    assert scroller.evaluate("box => { box.scrollLeft = 9999; return box.scrollLeft }") > 100
    assert label.bounding_box()["x"] == pytest.approx(before, abs=1)
