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
