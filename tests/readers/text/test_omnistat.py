import json
from contextlib import suppress

import numpy as np
import pytest

import tracemerge
from tests.support import codes, row
from tests.support.omnistat import POWER, T0_MS, lines, mi250, reply, series
from tests.support.reading import values
from tests.support.tables import capture, captures, saved
from tracemerge.model.columns.tables import NONE
from tracemerge.model.errors import TracemergeError

T0_S = T0_MS // 1000
MARKER = series("rmsjob_annotations", [T0_S + 2] * 5 + [0], first_s=3, marker="solve", jobid="7")


def export(metric, label, columns, count=11):
    header = [
        ["metric", *[metric] * len(columns)],
        ["instance", *(host for host, _, _ in columns)],
        [label, *(number for _, number, _ in columns)],
        ["timestamp", *[""] * len(columns)],
    ]
    rows = [[f"2024-01-31 13:45:{s:02}.000", *(watts for _, _, watts in columns)] for s in range(count)]
    return "".join(",".join(map(str, cells)) + "\n" for cells in header + rows)


def primary_watts(*files):
    sensors = tracemerge.merge(*files).sensors
    return (sensors.measured_j / sensors.recorded_s)[sensors.primary].sum()


@pytest.mark.parametrize("layout", [lines, reply, lambda *every: json.dumps(every, indent=1)])
def test_an_mi250_is_one_sensor_over_two_dies(layout):
    found = capture(layout(*mi250()))
    assert {s.id: s.devices for s in found.sensors if s.devices} == {"GPU 0": (0, 1), "GPU 2": (2, 3)}
    assert (values(found, "power", "GPU 1"), values(found, "power", "GPU 2")[0]) == ([], 500)
    assert (found.host, found.clock.kind, found.readings.time_ns.min()) == ("n1", "unix", T0_MS * 10**6)


def test_a_dead_card_among_live_ones_is_not_a_second_die():
    found = capture(lines(*(series(POWER, [watts] * 3, card=str(n)) for n, watts in enumerate([400, 0, 500, 450]))))
    assert [sensor.devices for sensor in found.sensors] == [(0,), (1,), (2,), (3,)]


def test_a_second_die_alone_measures_nothing():
    result = tracemerge.merge(saved(lines(series(POWER, [0] * 11, card="1"), MARKER)))
    assert np.isnan(row(result.regions, "solve")["energy_j"])


def test_cray_accelerators_are_never_added_to_rocm_power():
    assert primary_watts(saved(lines(*mi250()))) == pytest.approx(900)
    rocm = saved(export(POWER, "card", [("n1", n, watts) for n, watts in enumerate([400, 0, 500, 0])]), "z.csv")
    accel = saved(export(" omnistat_vendor_accel_power_watts", "accel", [("n1", 0, 420), ("n1", 1, 525)]), "a.csv")
    assert primary_watts(rocm, accel) == pytest.approx(900)
    assert primary_watts(accel) == pytest.approx(945)


def test_an_export_whose_first_row_is_longer_than_the_head():
    content = export(POWER, "card", [("n1", 0, 90), *[("n1", 0, 5)] * 2500, ("n2:8001", 7, 95)], count=2)
    found = captures(content.replace(f",{POWER}" * 2501, f",{POWER}" + ",rocm_vram_used_percentage_of_card" * 2500))
    assert [(one.host, values(one)) for one in found] == [("n1", [90, 90]), ("n2", [95, 95])]


def test_an_export_with_holes_and_a_repeated_header():
    content = export(POWER, "card", [("n1", 0, 90)], count=4)
    found = capture(content.replace("02.000,90", "02.000,") + content.replace("13:45", "13:46"))
    assert (len(found.readings), codes(found)) == (7, ["resampled"])
    with pytest.raises(TracemergeError, match="different hosts"):
        capture(content + content.replace("n1", "n2"))


def test_annotations_are_regions_of_every_host():
    again = series("rmsjob_annotations", [T0_S + 20, T0_S + 20, 0], first_s=21, marker="solve", jobid="7")
    first, second = captures(lines(*mi250(), *mi250(host="n2"), MARKER, again))
    seconds = (first.ranges[["start_ns", "end_ns"]] - T0_MS * 10**6) / 1e9
    assert seconds.to_numpy().tolist() == [[2.5, 7.5], [20.5, 22.5]]
    assert {*first.ranges.pid, *first.ranges.tid} == {NONE}
    assert second.ranges.equals(first.ranges)
    assert codes(first) == ["partly_annotated", "sampled_regions"]


def test_bounds_allow_for_the_sampling_of_an_annotation_s_ends():
    rng, times_s, covered = np.random.default_rng(0), np.arange(0, 300, 10), []
    for start, length in rng.uniform([60, 40], [70, 150], (12, 2)):
        is_open = (times_s >= start) & (times_s < start + length)
        watts = 100 + 400 * is_open + rng.normal(0, 3, len(times_s))
        cards = [series(POWER, (watts + 20 * n).tolist(), step_ms=10_000, card=str(n)) for n in (0, 1)]
        marks = [T0_S + int(start)] * is_open.sum() + [0]
        marker = series("rmsjob_annotations", marks, first_s=70, step_ms=10_000, marker="solve")
        found = row(tracemerge.merge(saved(lines(*cards, marker))).regions, "solve")
        covered.append(found["low_j"] <= 1020 * length <= found["high_j"])
        assert found["high_j"] - found["low_j"] < 1020 * 22
    assert sum(covered) >= 11


def test_a_job_keeps_its_own_hosts_and_times():
    jobs = series("rmsjob_info", [1] * 4, jobid="6"), series("rmsjob_info", [1] * 3, first_s=6, jobid="7")
    content = lines(*mi250(), *mi250(host="n2"), *jobs)
    found = capture(content, job="7")
    assert (found.host, found.measured_span) == ("n1", ((T0_MS + 6000) * 10**6, (T0_MS + 8000) * 10**6))
    for job, cause in ((None, "jobs 6, 7"), ("8", "does not hold job 8")):
        with pytest.raises(TracemergeError, match=cause):
            captures(content, job=job)


def test_a_job_of_days_keeps_its_own_timestamps():
    found = capture(lines(series(POWER, [100, 100, 100], step_ms=86_400_250, card="0")))
    assert np.ptp(found.readings.time_ns) == 172_800_500 * 10**6


def test_a_series_split_over_lines_is_joined_and_a_cut_line_reported():
    pieces = series(POWER, [3, 4], first_s=2, card="0"), series(POWER, [1, 2, 3], card="0")
    found = capture(lines(*pieces, MARKER)[:-20])
    assert (values(found), codes(found)) == ([1, 2, 3, 4], ["rows_dropped"])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"status":"error","errorType":"bad_data","error":"too many points"}', "too many points"),
        (reply(), "none of Omnistat's"),
        (reply(*mi250())[:-30], "cut off"),
        (reply(*mi250()).replace("__name__", "other"), "no name"),
        (lines(series(POWER, [1, 2])), "label 'card'"),
        (lines(series(POWER, [1], card="0") | {"timestamps": [T0_S]}), "milliseconds"),
        ('{"metric":{"a":' + "[" * 100_000, "damaged"),
    ],
    ids=range(7),
)
def test_refusals(content, cause):
    with pytest.raises(TracemergeError, match=cause):
        captures(content)


@pytest.mark.parametrize("layout", [lines, reply])
def test_damage_anywhere_gives_readings_or_a_message(layout):
    content, random = layout(*mi250(2)[:2], MARKER), np.random.default_rng(0)
    for at in random.integers(len(content), size=40):
        with suppress(TracemergeError):
            found = captures(content[:at] + random.choice([*'{}[]",:9-', "", "null", "1e999"]) + content[at + 1 :])
            assert all((one.readings.value >= 0).all() for one in found)
