import pytest

from tests.support import codes
from tests.support.tables import capture
from tracemerge.model.errors import TracemergeError
from tracemerge.model.hardware import Device

START = 1706708700_000_000_001


@pytest.mark.parametrize(
    "content",
    [
        f"start_unix_ns,end_unix_ns\n{START},{START + 250_000_000}\n",
        "Begin [s];Stop [s]\n1706708700,000000001;1706708700,250000001\n",
        f"Start (ns),Duration (ms)\n{START},250\n",
        f"start_ns,duration\n{START},250000000\n",
        "StartTime,EndTime\n2024-01-31T13:45:00.000000001Z,2024-01-31T14:45:00.250000001+01:00\n",
    ],
)
def test_spellings_of_one_interval(content):
    found = capture(content)
    (row,) = found.work.itertuples()
    assert (row.start_ns, row.end_ns, row.kind) == (START, START + 250_000_000, "interval")
    assert (found.clock.kind, found.devices, codes(found)) == ("unix", (Device(),), [])


def test_rows_that_end_before_they_start_are_reported():
    found = capture('name,start,end\n"a, b",0,1\nc,3,2\n,4,5\n', time_unit="s")
    assert (list(found.work.name), found.clock.kind) == (["a, b", "interval"], "zero")
    assert "line 3 was left out" in found.warnings[0].message


def test_a_unit_meant_for_another_file_does_not_override_the_header():
    assert capture("start_ms,end_ms\n0,5\n", time_unit="s").work.end_ns[0] == 5_000_000


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("start,end\n0,5\n", "--time-unit"),
        ("start_s,end_s\n5,1\n", "ends before"),
        ("start_s,end_s\n5,1706708700\n", "not on one clock"),
        ("instance,pid,cmd,start_time,end_time\nn1,5,a,2024-01-31 13:45:00,2024-01-31 13:46:00\n", "not a format"),
    ],
)
def test_refusals(content, cause):
    with pytest.raises(TracemergeError, match=cause):
        capture(content)
