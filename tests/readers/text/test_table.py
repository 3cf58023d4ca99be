import csv
import io
from contextlib import suppress
from datetime import UTC, datetime

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support import codes
from tests.support.tables import saved
from tracemerge.model.errors import TracemergeError
from tracemerge.readers.source import open_source
from tracemerge.readers.text.rows import find_header, with_names
from tracemerge.readers.text.table import read_table

seeded = settings(
    max_examples=60, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
HEADER = "time_ns,name,power_w\n"
BODY = "1700000000000000001,a,56.25\n1700000000000000002,b,1234.50\n1700000000000000003,a,60.75\n"
CLEAN = HEADER + BODY
MOMENT = 1706708700_250_000_000  # 2024-01-31 13:45:00.25 UTC


def read(content, **options):
    with open_source(saved(content)) as source:
        return read_table(source, find_header(source, with_names("power_w")), **options)


def column(*cells):
    return read("n;power_w\n" + "".join(f"1;{cell}\n" for cell in cells))


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        *(CLEAN.replace(",", separator) for separator in (";", "\t", "|", " , ", "   ")),
        "sep=:\n" + CLEAN.replace(",", ":"),
        "sep=;\n" + CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", ";").replace(".", ",").replace("1234", "1.234"),
        CLEAN.replace(",", ";").replace(".", ",").replace("1234", "1\u00a0234"),
        CLEAN.replace("1234.50", '"1,234.50"'),
        CLEAN.replace("1234.50", "1.2345E+03"),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.rstrip(),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("\n", ',"",\n'),
        CLEAN.replace("\n", "\n\n  \n,,\n"),
        " Time NS , NAME , Power [W] \n" + BODY,
        'Run 3, "GPU 0\n\n' + CLEAN,
        "# " + CLEAN + "# the end\n",
        HEADER + "ns,,W\n" + BODY,
        HEADER + "---,-,\n" + BODY,
        "TimeNs,Na me,PowerW\n" + BODY,
        CLEAN.replace("56.25\n", "56.25\n\ufeff" + HEADER),
        "".join('"' + line.replace(",", '", "') + '"\n' for line in CLEAN.splitlines()),
    ],
)
def test_spellings_give_the_clean_result(content):
    rows = read(content)
    assert rows.integers("time_ns").tolist() == [1700000000000000001 + n for n in range(3)]
    assert list(rows.text("name")) == ["a", "b", "a"]
    assert rows.numbers("power_w").tolist() == [56.25, 1234.5, 60.75]
    assert not rows.warnings


@pytest.mark.parametrize("length", range(2, len(BODY.splitlines()[-1]) + 1))
def test_a_last_line_cut_anywhere_is_left_out(length):
    rows = read(CLEAN[:-length])
    assert rows.numbers("power_w").tolist() == [56.25, 1234.5]
    assert codes(rows) == ["truncated_file"]


def test_a_last_line_cut_just_after_a_quoted_cell_is_left_out():
    rows = read('name,power_w\n"a",1.5\n"b",2.5\n"c",')
    assert (list(rows.text("name")), codes(rows)) == (["a", "b"], ["truncated_file"])


@pytest.mark.parametrize("rest", ["c,3\n", '"c",3\n', ""])
def test_a_quote_that_never_closes_is_refused_by_its_line(rest):
    with pytest.raises(TracemergeError, match="line 4 opens a quote"):
        read('name,power_w\n"a\nb",1\n"b,2\n' + rest)


def test_a_last_value_that_may_be_cut_is_kept_with_a_warning():
    rows = read("n,power_w\n1,90\n2,250\n3,25")
    assert (rows.numbers("power_w").tolist(), codes(rows)) == ([90, 250, 25], ["truncated_file"])


def test_totals_are_left_out_but_a_region_called_total_is_not():
    assert len(read(CLEAN + "Total,,1351.50\n")) == 3
    assert len(read("name,power_w\na,1\nb,2\nTotal,3\n")) == 2
    assert len(read("name,power_w\na,1\nb,2\nTotal,7\n")) == 3


def test_one_damaged_row_is_reported_by_line():
    rows = read(CLEAN + "17,b\n" + BODY)
    assert len(rows) == 6
    assert "line 5 was left out" in rows.warnings[0].message


def test_decimal_commas_between_commas_are_refused():
    with pytest.raises(TracemergeError, match=r"line 2 has 4 cells.*quotes"):
        read(CLEAN.replace(".", ","))


def test_ragged_and_loose_rows():
    assert list(read("power_w,a,b\n1,x\n2,y,z\n", ragged=True).text("b")) == ["", "z"]
    rows = read('name,power_w\nf<a, b,c>,1\n"g,h",2\n5" disk,3\n', loose="name")
    assert list(rows.text("name")) == ["f<a, b,c>", "g,h", '5" disk']
    assert rows.numbers("power_w").tolist() == [1, 2, 3]


def test_missing_values_are_not_zero():
    found = column("[N/A]", "", "-", "NaN", "inf", "#DIV/0!", "[Not Supported]", "1e999", "19.5 W").numbers("power_w")
    assert np.isnan(found[:-1]).all()
    assert found[-1] == 19.5


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        (["1,234", "2,345"], "line 2: '1,234'.*decimals or thousands"),
        (["1.5", "2,5"], "line 3: '2,5'.*decimal"),
        (["1", "about 2"], "line 3: 'about 2'.*not a number"),
        (["1 W", "2 mW"], "line 3.*one unit"),
        (["1.2.3"], "line 2"),
        (["950", "1.020"], "line 3.*decimals or thousands"),
    ],
)
def test_ambiguous_numbers_are_refused(cells, cause):
    with pytest.raises(TracemergeError, match=cause):
        column(*cells).numbers("power_w")


def test_other_columns_settle_what_a_comma_means():
    assert read("t;power_w\n0,5;1,234\n").numbers("power_w").tolist() == [1.234]
    assert read("t;power_w\n0.5;1,234\n").numbers("power_w").tolist() == [1234]
    with pytest.raises(TracemergeError, match="decimals or thousands"):
        read("t;power_w\n0,5;1.234\n").numbers("power_w")


@pytest.mark.parametrize(
    ("cell", "kind"),
    [
        ("2024-01-31 13:45:00.25", "local"),
        ("2024/01/31 13:45:00.250", "local"),
        ("31.01.2024 13:45:00,25", "local"),
        ("Wed 01/31/2024 13:45:00.25", "local"),
        ("20240131 13:45:00.25", "local"),
        ("31/01/24 13:45:00.25", "local"),
        ("1/31/2024 1:45:00.25 PM", "local"),
        ("31 Jan 2024 13:45:00.25", "local"),
        ("January 31, 2024 13:45:00.25", "local"),
        ("Wed Jan 31 13:45:00.25 UTC 2024", "unix"),
        ("2024-01-31T13:45:00.250000000Z", "unix"),
        ("2024-01-31T10:15:00.25-03:30", "unix"),
        ("1706708700.25", "unix"),
        ("1706708700250", "unix"),
        ("1.70670870025E+18", "unix"),
    ],
)
def test_time_spellings(cell, kind):
    found = column(cell).times("power_w")
    assert (found.ns.tolist(), found.kind) == ([MOMENT], kind)


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        (["03/04/2024 10:00:00"], "day or the month"),
        (["1.70671E+18"], "lost its last digits"),
        (["1/31/2024 13:45", "1/31/2024 13:45"], "lost its seconds"),
        (["2024-01-31 13:45:00Z", "2024-01-31 13:45:01"], "line 3.*time zone"),
        (["2024-02-31 13:45:00"], "no date"),
        (["2024-01-31 13:45:00 CST"], "not a time"),
        (["45:00.3"], "not a time"),
        (["45322.57"], "--time-unit"),
    ],
)
def test_ambiguous_times_are_refused(cells, cause):
    with pytest.raises(TracemergeError, match=cause):
        column(*cells).times("power_w")


def test_times_of_day_run_past_midnight():
    found = column("23:59:59", "00:00:01").times("power_w")
    assert (np.diff(found.ns).tolist(), found.kind) == ([2 * 10**9], "zero")


@seeded
@given(st.integers(0, 4 * 10**18))
def test_times_are_exact(ns):
    seconds, rest = divmod(ns, 10**9)
    assert column(f"{seconds}.{rest:09}").times("power_w", "s").ns.tolist() == [ns]
    assert column(f"{datetime.fromtimestamp(seconds, UTC):%F %T}.{rest:09}").times("power_w").ns.tolist() == [ns]


@seeded
@given(
    st.lists(st.tuples(st.text('ab,;"\n\té#', max_size=8), st.floats(-1e20, 1e20)), min_size=1, max_size=6),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_whatever_a_csv_writer_wrote_comes_back(rows, separator, quoting):
    file = io.StringIO()
    csv.writer(file, delimiter=separator, quoting=quoting).writerows([("name", "power_w"), *rows])
    found = read(file.getvalue())
    assert list(found.text("name")) == [name.strip() for name, _ in rows]
    assert found.numbers("power_w").tolist() == [value for _, value in rows]


@settings(seeded, max_examples=100)
@given(st.lists(st.sampled_from([*'019.,;:"e-/ W\n\n\0', "2024-01-31 ", "12:00", "Total"]), max_size=25))
def test_noise_gives_a_whole_column_or_a_message(pieces):
    for method in ("numbers", "integers", "text", "times"):
        with suppress(TracemergeError):
            rows = read("n;power_w\n1;" + "".join(pieces))
            found = getattr(rows, method)("power_w")
            assert len(found.ns if method == "times" else found) == len(rows)
