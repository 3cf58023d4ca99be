"""Other people's real files, against the values that come with them."""

import json

import pytest

from tracemerge.api.inspect import inspect
from tracemerge.model.options import ReadOptions


@pytest.mark.parametrize("folder", ["kokkos", "omnistat", "external-meter", "nvidia-smi"])
def test_samples_read_right(shared, folder):
    everything = json.loads((shared / "samples" / "expected.json").read_text())
    expected = {name: right for name, right in everything.items() if name.startswith(folder)}
    assert expected
    for name, right in expected.items():
        seen = inspect(shared / "samples" / name, ReadOptions())
        for joules in right.pop("power_j", ()):
            assert pytest.approx(joules, rel=5e-4) in [series["energy_j"] for series in seen["series"]], name
        seen["powered_devices"] = len({series["device"] for series in seen["series"] if "power" in series["signal"]})
        assert {key: seen[key] for key in right} == right, name
