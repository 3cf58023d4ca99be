import random
from contextlib import suppress

import pytest

from tests.support import FIXTURES, codes
from tests.support.profilers import details
from tests.support.reading import read
from tests.support.tables import saved
from tracemerge import TracemergeError
from tracemerge.model.counter_metrics import DURATION, SEPARATOR

RAW = """==PROF== Connected to process 9 (app)
"ID","Process ID","Kernel Name","device__attribute_l2","dram__bytes.sum","gpu__time_duration.sum","launch__policy"
"","","","","byte","us",""
"0","9","a(int, int)","50","4,352","1,200.50","PolicySpread"
"1","9","b()","50","74,059,392","n/a","PolicySpread"
"""
VALUES = [("a(int, int)", 4352), ("b()", 74_059_392), ("a(int, int)", pytest.approx(1.2005e-3))]


def capture_of(content):
    return read(saved(content))


def values(capture):
    return list(zip(capture.counters.kernel, capture.counters.value, strict=True))


def test_a_real_raw_page(shared):
    capture = read(shared / "samples/ncu-raw/h100-nvtx.csv")
    rows = capture.counters[capture.counters.metric == "sm__inst_executed.sum"]
    sums = {name.partition("(")[0]: total for name, total in rows.groupby("kernel", observed=True).value.sum().items()}
    assert sums == {"fill": 251818752, "fp32_chain": 87060864, "fp64_chain": 70101504, "int_hash": 8877792}
    assert set(rows.region) == {"setup"} and capture.host is None and not capture.warnings


def test_a_real_details_page(shared):
    capture = read(shared / "samples/ncu-details/cublaslt_ncu.log")
    rows = capture.counters.set_index("metric")
    assert len(rows) == 47 and not capture.warnings  # three of its 50 metrics are words
    assert (rows.value[DURATION], rows.unit[DURATION]) == (pytest.approx(406240e-9), "s")


@pytest.mark.parametrize(
    "content",
    [
        RAW,
        "\ufeff" + RAW.replace("\n", "\r\n\r\n"),
        RAW.translate(str.maketrans(",.", ".,")).replace('"."', '";"').replace(",sum", ".sum").replace("t. i", "t, i"),
        RAW.replace("(app)\n", "(app)\n" + "the program talks, at length\n" * 3000),
        RAW.replace("device__attribute_l2", "device__attribute_" + "long" * 17_000),
    ],
    ids=["clean", "windows", "german", "output above", "wide header"],
)
def test_spellings_of_one_file(content):
    capture = capture_of(content)
    assert values(capture) == VALUES and not capture.warnings


def test_joined_files_keep_their_own_units():
    rows = capture_of(RAW + RAW.replace('"9"', '"10"').replace('"us"', '"ms"')).counters
    assert list(rows.value[rows.metric == DURATION]) == pytest.approx([1.2005e-3, 1.2005])
    assert rows.launch.nunique() == 4


@pytest.mark.parametrize(
    ("unit", "base", "factor"),
    [
        ("usecond", "s", 1e-6),
        ("Kbyte", "byte", 1e3),
        ("Gbyte/second", "byte/s", 1e9),
        ("cycle/nsecond", "cycle/s", 1e9),
    ],
)
def test_units(unit, base, factor):
    rows = read(details([("k", [], {"m": (unit, 2.5)})])).counters
    assert (rows.unit[0], rows.value[0]) == (base, pytest.approx(2.5 * factor))


def test_a_count_with_few_digits_is_warned_of():
    capture = read(details([("k", [], {"dram__bytes.sum": ("Gbyte", 0.01)})]))
    assert codes(capture) == ["counters_rounded"]


def test_names_of_ranges_survive():
    rng = random.Random(0)
    stacks = [["x" + "".join(rng.choices('a:,"/<é', k=6)) for _ in range(rng.randrange(4))] for _ in range(100)]
    rows = read(details([("k", stack, {"m": ("", 1)}) for stack in stacks])).counters
    assert list(rows.region) == [SEPARATOR.join(stack) for stack in stacks]


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (RAW.replace("4,352", "many"), "line 4: 'many' for dram__bytes.sum is not a number"),
        (RAW.replace('"us"', '""'), "no unit for its durations"),
        (RAW[: RAW.index('"0"')], "no rows"),
    ],
)
def test_refusals(content, said):
    with pytest.raises(TracemergeError, match=said):
        capture_of(content)


def test_a_file_cut_anywhere_gives_no_wrong_value():
    whole = 0
    for length in range(RAW.index('"0"') - 10, len(RAW), 3):
        with suppress(TracemergeError):
            found = values(capture_of(RAW[:length]))
            assert all(value in VALUES for value in found), RAW[:length]
            whole += bool(found)
    assert whole > 10


def test_real_ranges_with_domains_attributes_and_start_stop():
    rows = read(FIXTURES / "counters" / "domains.csv.xz").counters.drop_duplicates("launch")
    assert [region.split(SEPARATOR) for region in rows.region] == [
        [""],
        ["outer/a b", "reg::name"],
        ["outer/a b", "in:ner", "reg::name"],
        ["started"],
    ]
