import numpy as np
import pytest

from tests.support import codes
from tests.support.reading import values
from tests.support.tables import capture
from tracemerge.model.errors import TracemergeError
from tracemerge.model.hardware import Device

HEADER = (
    "timestamp, index, uuid, name, pci.bus_id, power.draw [W], power.draw.average [W], power.limit [W], "
    "utilization.gpu [%], clocks.current.sm [MHz], clocks_event_reasons.active\n"
)
DMON = "#Date  Time  gpu  pwr gtemp mtemp  sm\n#YYYYMMDD HH:MM:SS Idx W C C %\n"


def sweep(second):
    return "".join(
        f"2024/10/13 03:33:0{second}.{gpu}79, {gpu}, GPU-ab{gpu}, NVIDIA A100, 00000000:0{gpu}:00.0, "
        f"{100 + 50 * gpu + second}.25 W, [N/A], 400.00 W, 50 %, 1410 MHz, 0x0000000000000004\n"
        for gpu in range(3)
    )


def test_every_gpu_of_a_query_is_found():
    found = capture(HEADER + sweep(1) + HEADER + sweep(2))
    assert found.devices[2] == Device("GPU-ab2", "0000:02:00.0", 2, name="NVIDIA A100", vendor="nvidia")
    assert [values(found, "power", sensor.id) for sensor in found.sensors] == [
        [101.25, 102.25],
        [151.25, 152.25],
        [201.25, 202.25],
    ]
    assert (found.clock.kind, found.readings.time_ns.min()) == ("local", 1728790381_079_000_000)
    assert [values(found, signal)[0] for signal in ("utilization", "core_clock", "throttle_reasons")] == [
        0.5,
        1.41e9,
        4,
    ]
    assert (values(found, "power_average"), codes(found)) == ([], [])


def test_gpus_with_no_identity_are_not_read_as_one():
    rows = [f"2024/10/13 03:33:0{s}.00{gpu}, {100 + 200 * gpu}.{s}\n" for s in range(4) for gpu in range(2)]
    found = capture("timestamp, power.draw [W]\n" + "".join(rows))
    assert values(found, sensor="GPU 1") == [300, 300.1, 300.2, 300.3]
    assert codes(found) == ["devices_assumed"]


def test_a_query_with_no_times_is_refused():
    with pytest.raises(TracemergeError, match="no timestamp column"):
        capture("index, power.draw [W]\n0, 55.1 W\n")


def test_dmon_with_repeated_headers_and_missing_values():
    found = capture(DMON + " 20241013 23:59:59 0 131 41 - 12\n" + DMON + " 20241014 00:00:00 0 127 41 - -\n")
    assert (values(found, "power"), values(found, "utilization"), codes(found)) == ([131, 127], [0.12], [])
    assert np.ptp(found.readings.time_ns) == found.clock.resolution_ns == 10**9


def test_dmon_with_no_times_needs_its_interval():
    log = "# gpu pwr gtemp\n# Idx W C\n0 50 30\n1 60 30\n0 51 30\n1 61 30\n"
    with pytest.raises(TracemergeError, match="--time-unit 1s"):
        capture(log)
    found = capture(log, time_unit="5s")
    rows = found.readings.query("sensor == 'GPU 1' and signal == 'power'")
    assert (rows.time_ns.tolist(), rows.value.tolist()) == ([0, 5 * 10**9], [60, 61])
    assert (found.clock.kind, codes(found)) == ("zero", [])


def test_one_gpu_under_a_coarse_timer_is_not_counted_twice():
    ms = np.cumsum([31, 16] * 30)

    def log(watts):
        rows = (f"2024/10/13 03:33:{time / 1000:06.3f}, {value:.2f}\n" for time, value in zip(ms, watts, strict=True))
        return "timestamp, power.draw [W]\n" + "".join(rows)

    assert len(capture(log(100 + np.arange(60) // 2 / 10)).sensors) == 1
    with pytest.raises(TracemergeError, match="come 2 at a time"):
        capture(log(100 + np.arange(60) / 10))


def test_idle_gpus_of_equal_power_beside_a_busy_one_are_not_one_gpu():
    rows = (f"2024/10/13 03:33:{row / 10:06.3f}, {(60, 60, 300)[row % 3]}\n" for row in range(90))
    with pytest.raises(TracemergeError, match="takes turns between 3 levels"):
        capture("timestamp, power.draw [W]\n" + "".join(rows))
