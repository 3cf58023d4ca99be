"""The report's button, from a file, against Perfetto's real UI."""

from pathlib import Path
from random import Random
from urllib.parse import urljoin

import pytest

import tracemerge
from tests.support.browser import chromium, local_ui, shown_tracks, ui_query
from tests.support.programs import training
from tracemerge.report import result as report

# Answers as the UI does, and keeps what it is sent.
RECEIVER = """<script>onmessage = (event) => {
    if (event.data === "PING") event.source.postMessage("PONG", "*");
    else window.received = [...new Uint8Array(event.data.perfetto.buffer)];
}</script>"""


def panel(browser, file, address):
    page = browser.new_page()
    page.goto(Path(file).resolve().as_uri())
    page.click("#perfetto")
    page.fill("#perfetto-ui", address)
    return page


def opened(page):
    with page.expect_popup() as popup:
        page.click("#perfetto-go")
    return popup.value


def test_the_button_opens_the_embedded_trace_or_a_chosen_file():
    result = tracemerge.merge(*training(steps=3), output="out")
    Path("bare.html").write_text(report.page(result), encoding="utf-8")
    with local_ui() as address, chromium(address) as browser:
        with opened(panel(browser, "out/report.html", address)) as ui:
            ui.get_by_role("button", name="Yes", exact=True).click()
            assert shown_tracks(ui)
            ui.locator(".pf-track", has_text="Stream 7").last.wait_for()  # with no click to open its group
            assert ui_query(ui, "select count(*) n from slice where name = 'gemm'") == 3

        # The real UI is slow to start, and the same bytes need not be parsed twice.
        browser.route("**/receiver", lambda route: route.fulfill(body=RECEIVER, content_type="text/html"))
        page = panel(browser, "bare.html", urljoin(address, "receiver"))
        assert "tracemerge view" in page.inner_text("#opener")
        page.click("#perfetto-go")
        assert "Choose" in page.inner_text("#perfetto-status")
        page.set_input_files("#trace-file", "out/trace.pftrace")
        received = opened(page).wait_for_function("window.received").json_value()
        assert bytes(received) == Path("out/trace.pftrace").read_bytes()


@pytest.mark.parametrize("size", [1_500_000, 5_000_000])
def test_a_large_trace_is_not_embedded(size):
    result = tracemerge.merge(training(steps=1)[1])
    Path("trace.pftrace").write_bytes(Random(0).randbytes(size))
    report.write(result, Path(), lambda: report.packed_trace(Path()))
    assert Path("report.html").read_text(encoding="utf-8") == report.page(result)
