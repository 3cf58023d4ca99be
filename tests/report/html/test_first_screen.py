"""The first screen answers the question that the inputs suggest, and sections with nothing to say stay away."""

import pytest

import tracemerge
from tests.support import FIXTURES
from tests.support.browser import barriers
from tests.support.programs import fleet
from tests.support.results import numbers


def sections(page):
    return " ".join(section.get_attribute("id") for section in page.locator("section").all())


def in_sight(page, where):
    box = page.locator(where).bounding_box()
    assert box["y"] + box["height"] < page.viewport_size["height"]
    return page.inner_text(where)


def test_a_replayed_model_leads_with_its_families_and_kernels(visit):
    result = tracemerge.merge(FIXTURES / "replay")
    page = visit(result)
    assert "matmul" in in_sight(page, "#top-families li:first-child")
    name, figure = in_sight(page, "#top-kernels li:first-child").splitlines()[:2]
    assert result.kernels.name[0].endswith(name.split("…")[-1])
    assert numbers(figure)[0] == pytest.approx(result.kernels.energy_j[0], rel=0.01)
    said = in_sight(page, "#findings")
    assert "Replay resolves" in said and "No reading is as high" in said
    assert not page.locator(".warning").count()
    assert page.inner_text("main").split("Timeline")[0].count("power cap") == 1
    assert sections(page) == "timeline flame families kernels regions trust"
    assert not barriers(page)


def test_a_model_with_modules_ranks_them_too(visit):
    page = visit(tracemerge.merge(FIXTURES / "training", step="step", work={"tokens": 32768}))
    assert in_sight(page, "#top-modules li:first-child").startswith("Linear")
    assert "learned prior" in in_sight(page, "[data-code=unresolved_kernels] summary")
    assert not barriers(page)


def test_a_served_load_leads_with_its_tokens(visit):
    result = tracemerge.merge(FIXTURES / "serving" / "power.parquet", FIXTURES / "serving" / "bench.json.xz")
    page = visit(result)
    label, figure = in_sight(page, ".figures > :first-child").splitlines()[:2]
    assert label == "Per output token"
    assert numbers(figure)[0] == pytest.approx(result.per_unit.set_index("unit").energy_j["output_token"], rel=0.01)
    assert sections(page) == "requests timeline trust"
    assert not barriers(page)


def test_a_fleet_leads_with_its_costliest_host(visit):
    page = visit(fleet(solve_w=600))
    name, joules, excess = in_sight(page, "#top-hosts li:first-child").splitlines()
    assert name == "node3"
    assert numbers(joules)[0] * (1 - 1 / (1 + numbers(excess)[0] / 100)) == pytest.approx(4 * 0.2 * 200, rel=0.05)
    assert not barriers(page)
