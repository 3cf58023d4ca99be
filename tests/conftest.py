import gc
import signal

import pytest

from tests.support import SHARED


@pytest.fixture
def shared():
    if not SHARED.is_dir():
        pytest.skip("needs the reference corpus and samples in ../shared")
    return SHARED


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True, scope="session")
def _wide_terminal():
    """A sentence that a test looks for is then on one line."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COLUMNS", "1000")
        yield


def pytest_configure():
    """A background job or nohup ignores these signals. Commands under test would inherit that, but not a handler."""
    for number in (signal.SIGINT, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


def pytest_collection_modifyitems(items):
    """Long tests go first, so that no worker is still busy with one when the others have finished."""
    items.sort(key=lambda item: not item.get_closest_marker("long"))


def pytest_collection_finish():
    """As the command does: what has loaded is never garbage, and looking for cycles often is slow."""
    gc.freeze()
    gc.set_threshold(100_000)
