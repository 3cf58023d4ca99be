import json
from pathlib import Path

import numpy as np
import pytest

import tracemerge
from tests.support import codes
from tests.support.files import EPOCH_NS
from tests.support.reading import values
from tests.support.simulation import schedule, simulate
from tests.support.tables import capture, captures, saved
from tracemerge.model.errors import TracemergeError
from tracemerge.model.hardware import Device, Sensor
from tracemerge.model.options import ReadOptions
from tracemerge.readers import read_file
from tracemerge.readers.source import open_source
from tracemerge.readers.text import meter

GPOWER = "sep=;\nTimestamp [us];Power measure [W]\n0.000000;45.1230\n16093.000000;145.1230"


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("time_s,power_w\n0,50\n0.5,60\n", {}),
        ("Time [ms];Power (mW);Power limit (W)\n0;50000;300\n500;60000;300\n", {}),
        ("Power against time\nseconds watts\n0 50\n0.5 60\n", {}),
        ("time,power\nµs,kW\n0,0.05\n500000,0.06\n", {}),
        ("time,power\n0 s,50 W\n0.5 s,60 W\n", {}),
        ("time,power\n0,50000\n500,60000\n", {"time_unit": "ms", "power_unit": "mW"}),
        ("time_s,rail_w,total_w\n0,1,50\n0.5,1,60\n", {"power_column": "Total W"}),
    ],
)
def test_units_come_from_the_file_or_the_options(content, options):
    found = capture(content, **options)
    assert (found.readings.time_ns.tolist(), values(found)) == ([0, 500_000_000], [50, 60])
    assert (found.clock.kind, found.sensors) == ("zero", (Sensor("table", external=True, may_lag=True),))
    assert codes(found) == ["sensor_assumed"]


def test_options_name_columns_that_nothing_recognises():
    options = ReadOptions("Zeit", "s", "Leistung", "W", "node")
    with open_source(saved("Zeit;Leistung\n0;50,5\n1;60,5\n")) as source:
        assert not meter.recognises(source)
        assert meter.recognises(source, options)
        (found,) = meter.read(source, options)
    assert (values(found), found.sensors[0].kind, codes(found)) == ([50.5, 60.5], "node", [])


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        ("time_s,power\n0,50\n1,60\n", {}, "--power-unit"),
        ("time,power_w\n0,50\n1,60\n", {}, "--time-unit"),
        ("time_s,power_w\n0,50 mW\n1,60 mW\n", {}, "are in 'mW'"),
        ("time_s,rail_w,total_w\n0,1,50\n", {}, "--power-column"),
        ("time_s,gpu_w,gpu0_w\n0,1,50\n", {}, "--power-column"),
        ("time_s,channel,power_w\n0,1,5\n0,2,6\n1,1,5\n1,2,6\n", {}, "several series"),
        ("time_s,power_w\n0,5\n0,90\n1,5\n1,90\n2,5\n2,90\n", {}, "several rows for each moment"),
        ("time_s,energy_j\n0,5\n1,4\n2,5\n3,4\n4,5\n5,3\n", {}, "running total"),
        ("time_s,power_w\n0,50\n", {"sensor": "fan"}, "--sensor fan"),
        ("time_s,power_w\n0,50\n", {"power_column": "x"}, "no column 'x'"),
        ("time_s,power_w\n", {}, "no rows"),
        ("The time and the power\nwere 3 s and 5 W.\n", {}, "not a format"),
        (GPOWER.replace(".1230", ";10"), {}, "not a format"),  # its file of utilisation, under the same header
    ],
)
def test_what_is_ambiguous_is_refused(content, options, cause):
    with pytest.raises(TracemergeError, match=cause):
        capture(content, **options)


def test_gpowersampler_is_the_gpus_own_sensor():
    found = capture(GPOWER)
    assert (found.readings.time_ns.tolist(), values(found, "power")) == ([0, 16_093_000], [45.123, 145.123])
    assert (found.devices, found.sensors) == ((Device(vendor="nvidia"),), (Sensor("GPU", devices=(0,)),))
    assert (found.clock.kind, codes(found)) == ("zero", [])


def test_columns_or_rows_that_name_their_devices():
    wide = capture("time_s,gpu0_w,gpu1_w,cpu_w\n0,50,70,20\n1,51,71,21\n")
    assert [(sensor.kind, values(wide, sensor=sensor.id)[0]) for sensor in wide.sensors] == [
        ("gpu", 50),
        ("gpu", 70),
        ("cpu", 20),
    ]
    assert codes(wide) == ["sensor_assumed"]  # a GPU's column may be a meter's or its own sensor's
    long = capture("time_s,gpu,power_w\n0,0,50\n0,3,70\n1,0,51\n1,3,71\n", sensor="nvml")
    assert (values(long, sensor="GPU 3"), long.devices[1].index, long.sensors[1].external) == ([70, 71], 3, False)


def test_the_sensor_option_names_a_gpu():
    found = capture("Date,Time,Watts\n2024-01-31,13:45:00,50\n", sensor="gpu:0A:00.0")
    assert (found.devices, found.sensors[0].external) == ((Device(pci_bus_id="0000:0a:00.0"),), True)
    assert (found.clock.kind, found.readings.time_ns[0]) == ("local", 1706708700 * 10**9)


def in_turns(column):
    rows = (f"{n // 2 / 10 + n % 2 * 0.04},{'ab'[n % 2]},{100 + n % 2 * 200}\n" for n in range(40))
    return f"time_s,{column},node_power_w\n" + "".join(rows)


def test_a_column_of_hosts_splits_the_rows_and_any_other_that_takes_turns_is_refused():
    assert [(one.host, set(values(one))) for one in captures(in_turns("Host"))] == [("a", {100}), ("b", {300})]
    with pytest.raises(TracemergeError, match="'pdu' takes turns between 2"):
        capture(in_turns("pdu"))


def test_the_newest_row_may_come_first():
    assert values(capture("time_s,power_w\n" + "".join(f"{9 - n},{50 + n}\n" for n in range(10)))) == [
        *range(59, 49, -1)
    ]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("Time [µs];Power [W]\n0;50\n9;60\n".encode("cp1252"), "not UTF-8"),
        ("time;power\nµs;W\n0;50\n9;60\n".encode("cp1252"), "not UTF-8"),
        ("time_s,power_w\n0,50\n9,60\n".encode("utf-16"), "UTF-16"),
        (b"time,power_w\n00:00,50\n00:01,60\n", "minutes and seconds"),
    ],
)
def test_a_unit_that_could_be_misread_is_refused(content, cause):
    Path("meter.csv").write_bytes(content)
    with pytest.raises(TracemergeError, match=cause):
        read_file(Path("meter.csv"), ReadOptions())


def test_a_block_of_zero_bytes_is_reported():
    found = capture("time_s,node_power_w\n0,50\n1,5" + "\0" * 512 + "0\n8,60\n9,70\n")
    assert (values(found), codes(found)) == ([50, 60, 70], ["rows_dropped"])


def test_a_dashboards_column_for_each_gpu():
    found = capture('"Time","GPU 0","GPU 1"\n2025-03-10 10:00:00,69 W,80 W\n2025-03-10 10:00:01,70 W,81 W\n')
    assert [values(found, sensor=sensor.id) for sensor in found.sensors] == [[69, 70], [80, 81]]
    for cell, cause in (("69", "--power-unit"), ("69%", "are in '%'")):
        with pytest.raises(TracemergeError, match=cause):
            capture(f"time_s,GPU0\n0,{cell}\n1,{cell}\n")


def test_the_column_of_power_does_not_also_number_the_gpus():
    content = "time_s,gpu\n" + "".join(f"{n},{200 + n % 3}\n" for n in range(9))
    assert len(capture(content, power_column="gpu", power_unit="W").sensors) == 1


@pytest.mark.parametrize(
    ("column", "cell", "watts", "warned"),
    [("Power (MW)", 0.002, 2000, True), ("POWER_MW", 70000, 70, True), ("power_mw", 70000, 70, False)],
)
def test_a_capital_m_is_decided_by_size(column, cell, watts, warned):
    found = capture(f"time_s,{column}\n0,{cell}\n1,{cell}\n", sensor="node")
    assert (values(found), codes(found)) == ([watts] * 2, ["unit_assumed"] * warned)


def test_a_capital_m_that_fits_neither_is_refused():
    with pytest.raises(TracemergeError, match="mega or milli"):
        capture("time_s,Power (MW)\n0,1.5\n1,1.6\n")
    assert values(capture("time_s,Energy (MJ)\n0,1\n1000,2\n", sensor="node")) == [1e6, 2e6]
    assert values(capture("time_s,Energy (mJ)\n0,1000\n1,9000\n", sensor="node")) == [1, 9]


def test_flat_json_lines_are_a_table():
    found = capture("".join(json.dumps({"time_s": n, "gpu_power_w": 50 + n, "fps": 30}) + "\n" for n in range(3)))
    assert (found.format, values(found)) == ("meter", [50, 51, 52])


@pytest.mark.parametrize(
    ("first", "step", "unit"),
    [
        (1_500_000_000, 100, "ms"),
        (1_500_000_000_000, 50_000, "us"),
        (1_100_000_000, 1, "ms"),
        (3_000_000_000, 20, "ms"),
    ],
)
def test_a_clock_since_boot_does_not_pass_for_unix_time(first, step, unit):
    log = "timestamp,power_w\n" + "".join(f"{first + n * step},{100 + n}\n" for n in range(4))
    with pytest.raises(TracemergeError, match="may count from a boot"):
        capture(log)
    assert capture(log, time_unit=unit).clock.kind == "zero"
    assert capture("timestamp,power_w\n1500000000,100\n1500000060,101\n").clock.kind == "unix"


def test_nanoseconds_since_boot_do_not_pass_for_unix_microseconds():
    log = "timestamp,power_w\n" + "".join(f"{1_500_000 * 10**9 + n * 50 * 10**6},{100 + n}\n" for n in range(4))
    with pytest.raises(TracemergeError, match="may count from a boot"):
        capture(log)
    assert np.ptp(capture(log, time_unit="ns").readings.time_ns) == 150 * 10**6


@pytest.mark.parametrize("window", [0, 1])
def test_a_log_that_does_not_say_whether_it_lags_gives_the_right_energies(window):
    rng = np.random.default_rng(1)
    kernels = schedule(rng, {"hot": 400, "warm": 200, "cool": 60}, seconds=30, shortest=0.05, longest=0.5)
    run = simulate(kernels, 30, rng, noise_w=1, delay=0, lag=0, window=window, period=0.05)
    rows = (
        f"{EPOCH_NS + round(time * 1e9)},{watts:.2f}\n" for time, watts in zip(run.times, run.readings, strict=True)
    )
    found = tracemerge.merge(run.trace().write(), saved("time_ns,power_w\n" + "".join(rows))).kernels.set_index("name")
    assert np.allclose(found.energy_j[run.truth.index], run.truth, rtol=0.03)
