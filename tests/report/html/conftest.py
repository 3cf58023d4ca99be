from contextlib import chdir
from pathlib import Path

import pytest

from tests.support import printed
from tests.support.browser import chromium
from tests.support.programs import HOSTILE, TEMPLATE, training
from tracemerge.report import result as report


@pytest.fixture(scope="module")
def browser():
    with chromium(width=1280, height=800) as context:
        yield context


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    with chdir(tmp_path_factory.mktemp("run")):
        files = training(extra=[*HOSTILE, TEMPLATE, *(f"small_{letter}" for letter in "abcdefghijkl")])
        printed("merge", *files, "-o", "out", "--step", "step", "--skip", "2", "--work", "tokens=10")
        return Path("out").resolve()


@pytest.fixture
def visit(browser):
    """Open a report, or a result's. The test fails if the page logs, throws, alerts or requests anything."""
    page, faults = browser.new_page(), []
    page.set_default_timeout(30_000)  # only Perfetto needs more
    page.on("console", lambda message: faults.append(message.text))
    page.on("pageerror", faults.append)
    page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda request: request.url.endswith("/report.html") or faults.append(request.url))

    def opened(what):
        if not isinstance(what, Path):
            report.write(what, Path.cwd(), lambda: "")
            what = Path.cwd()
        page.goto((what / "report.html").as_uri())
        return page

    yield opened
    page.close()
    assert not faults
