from pathlib import Path

import pytest

import tracemerge
from tests.support import DEMO, FIXTURES

RECORDING = FIXTURES / "formats" / "recording-1.parquet"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"offset": 0.5}, "offset= takes a mapping"),
        ({"work": {"tokens": "many"}}, "work= takes a mapping"),
        ({"calls_as": "csv"}, "calls_as= takes a list"),
        ({"ranks": 0}, "ranks= takes a list"),
        ({"window": 2}, "window= takes a start and an end"),
        ({"job": "8"}, "--job is for Omnistat"),
        ({"power_unit": "mW"}, "--power-unit is for a meter"),
    ],
)
def test_a_slip_is_named(options, cause):
    with pytest.raises(tracemerge.TracemergeError, match=cause):
        tracemerge.merge(RECORDING, **options)


def test_inputs_are_paths_and_so_may_keys_be():
    assert tracemerge.merge(RECORDING, offset={Path(RECORDING.name): 2}).inputs[0].offset_ns == 2 * 10**9
    with pytest.raises(tracemerge.TracemergeError, match="argument of its own"):
        tracemerge.merge([*DEMO])


def test_calls_have_only_their_own_columns():
    with pytest.raises(tracemerge.TracemergeError, match="no column 'nam'"):
        tracemerge.load(FIXTURES / "formats" / "result-1").calls(["nam"])
