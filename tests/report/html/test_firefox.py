"""The main pages in the system's Firefox, which Playwright cannot drive. Mozilla's Marionette does."""

import shutil
from pathlib import Path

import pytest
from marionette_driver import By, Wait
from marionette_driver.keys import Keys
from marionette_driver.marionette import Marionette

import tracemerge
from tests.support import FIXTURES
from tests.support.programs import repetition
from tests.support.results import numbers

NO_NETWORK = {"network.dns.disabled": True, "network.proxy.type": 0}
PAGES_ERRORS = """const found = Services.console.getMessageArray().filter((each) => each.sourceName?.endsWith(".html"));
    Services.console.reset();
    return found.filter((each) => !(each.flags & each.warningFlag)).map((each) => each.message);"""


@pytest.fixture(scope="module")
def firefox():
    program = shutil.which("firefox-esr") or shutil.which("firefox")
    assert program, "Firefox is not installed: run `make test`"
    options = {"app_args": ["--remote-allow-system-access"], "prefs": NO_NETWORK, "gecko_log": "-"}
    browser = Marionette(bin=program, port=0, headless=True, **options)
    try:
        browser.start_session()
        yield browser
    finally:
        browser.cleanup()


@pytest.fixture
def page(firefox):
    """The test fails if a page throws, or breaks its own policy."""
    firefox.set_window_rect(width=1280, height=900)
    yield firefox
    with firefox.using_context("chrome"):
        assert not firefox.execute_script(PAGES_ERRORS)


def find(page, selector):
    return page.find_element(By.CSS_SELECTOR, selector)


def texts(page, selector):
    return page.execute_script(
        "return [...document.querySelectorAll(arguments[0])].map((e) => e.innerText)", [selector]
    )


def fits_a_narrow_window(page):
    page.set_window_rect(width=500, height=900)  # the least that Firefox allows
    fits = "return innerWidth < 600 && document.documentElement.scrollWidth <= innerWidth"
    return Wait(page, timeout=20).until(lambda _: page.execute_script(fits))


def test_a_runs_page_draws_zooms_and_searches(page, folder):
    page.navigate((folder / "report.html").as_uri())
    find(page, "#timeline [data-moment]").click()
    assert "is marked" in find(page, "[name=marked]").text
    find(page, "#timeline canvas").send_keys(Keys.ARROW_DOWN, Keys.ARROW_DOWN)
    assert "W measured" in find(page, "#tip").text
    assert len(texts(page, "#step-bars [data-tip]")) == 8 and texts(page, "#scatter circle")

    find(page, ".flame [data-tip^=solve]").click()
    assert [label.split()[0] for label in texts(page, ".flame button")][:4] == ["Whole", "step", "solve", "gemm"]
    find(page, "#table-kernels input").send_keys("gemm")
    (costliest, *_) = texts(page, "#table-kernels tbody tr:not([hidden])")
    assert numbers(costliest)[0] == pytest.approx(8 * 0.2 * 510, rel=0.02)

    for section in ("regions", "steps"):
        find(page, f"nav [href='#{section}']").click()
    page.go_back()
    top = "return document.getElementById('regions').getBoundingClientRect().top"
    Wait(page, timeout=20).until(lambda _: 0 < page.execute_script(top) < 150)
    assert fits_a_narrow_window(page)


def test_a_servers_page_draws_its_curve(page):
    files = FIXTURES / "serving" / "power.parquet", FIXTURES / "serving" / "bench.json.xz"
    result = tracemerge.merge(*files, output="out")
    page.navigate((result.folder / "report.html").as_uri())
    assert len(texts(page, "#batch-curve circle")) == len(result.batches) > 1
    assert fits_a_narrow_window(page)


def test_the_pages_of_diff_and_compare_show_their_tables_and_plots(page):
    for number, watts in enumerate((300, 200)):
        tracemerge.merge(*repetition(f"run{number}", number, solve_w=watts, tags={"w": str(watts)}), output=f"{watts}")
    tracemerge.diff("300", "200", output="diff")
    tracemerge.compare("300", "200", by="w", output="compare")
    for name in ("diff", "compare"):
        page.navigate(Path(name, f"{name}.html").resolve().as_uri())
        assert len(texts(page, "tbody tr")) > 1 and fits_a_narrow_window(page)
    widths = page.execute_script("return [...document.images].map((image) => image.naturalWidth)")
    assert widths and all(widths)
