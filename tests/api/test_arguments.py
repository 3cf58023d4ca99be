import inspect
from pathlib import Path

import numpy as np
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
        ({"window": ("a", "b")}, "window= takes a start and an end"),
        ({"ranks": ["first"]}, "ranks= takes a list"),
        ({"skip": "2", "step": "step"}, "skip= takes a whole number, not '2'"),
        ({"skip": None}, "skip= takes a whole number"),
        ({"price": "0.3"}, "price= takes a number"),
        ({"output": 5}, "output= takes text or a path"),
        ({"job": 8}, "--job is for Omnistat"),
        ({"job": "8"}, "--job is for Omnistat"),
        ({"power_unit": "mW"}, "--power-unit is for a meter"),
    ],
)
def test_a_slip_is_named(options, cause):
    with pytest.raises(tracemerge.TracemergeError, match=cause):
        tracemerge.merge(RECORDING, **options)


REPORT = tracemerge.load(FIXTURES / "formats" / "result-1")
SOUND_CALLS = [
    (tracemerge.merge, [RECORDING]),
    (tracemerge.load, [REPORT.folder]),
    (tracemerge.diff, [REPORT, REPORT]),
    (tracemerge.compare, [REPORT]),
    (tracemerge.measure, [print]),
    (tracemerge.record, []),
    (tracemerge.record_command, [["true"]]),
    (REPORT.calls, []),
    (REPORT.markdown, []),
    (REPORT.plot, []),
    (REPORT.save_plots, ["plots"]),
    (REPORT.save_paper, ["paper"]),
]


@pytest.mark.parametrize(("function", "sound"), SOUND_CALLS, ids=[call[0].__name__ for call in SOUND_CALLS])
def test_any_argument_of_a_wrong_type_is_named(function, sound):
    signature = inspect.signature(function)
    for name, parameter in signature.parameters.items():
        if parameter.kind != parameter.VAR_POSITIONAL and parameter.annotation not in (bool, bool | None):
            call = signature.bind(*sound)
            call.arguments[name] = object()
            with pytest.raises(tracemerge.TracemergeError, match=r"needs something to call|" + name):
                function(*call.args, **call.kwargs).__enter__()  # `record` begins only then


def test_numbers_of_numpy_are_numbers():
    assert tracemerge.merge(RECORDING, skip=np.int64(0), pue=np.float32(1.5)).about["factors"] == {"pue": 1.5}


def test_inputs_are_paths_and_so_may_keys_be():
    assert tracemerge.merge(RECORDING, offset={Path(RECORDING.name): 2}).inputs[0].offset_ns == 2 * 10**9
    with pytest.raises(tracemerge.TracemergeError, match="argument of its own"):
        tracemerge.merge([*DEMO])


def test_calls_have_only_their_own_columns():
    with pytest.raises(tracemerge.TracemergeError, match="no column 'nam'"):
        tracemerge.load(FIXTURES / "formats" / "result-1").calls(["nam"])
