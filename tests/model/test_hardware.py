import pytest

from tracemerge.model.hardware import canonical_bus


@pytest.mark.parametrize("given", ["00000000:0A:00.0", "0000:0a:00.0", "0A:00.0", " 0000:0A:00 "])
def test_bus_ids_have_one_spelling(given):
    assert canonical_bus(given) == "0000:0a:00.0"
