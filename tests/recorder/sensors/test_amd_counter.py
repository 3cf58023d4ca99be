"""Short kernels under AMD's energy counter. The GPU is a stand-in, whose reads wait at random and are often stale."""

import sys
from pathlib import Path

import numpy as np
import pytest

import tracemerge
from tests.support import codes
from tests.support.folders import executable
from tests.support.gpus import Gpus
from tests.support.profilers import BOOT_NS, rocprofv3
from tests.support.reading import read

KERNELS = {"gemm": (5e-3, 560), "copy": (3e-3, 340), "reduce": (2.3e-3, 190)}  # seconds and watts
ROUNDS = 300
STARTS_S = np.append(0, np.cumsum([seconds for seconds, _ in KERNELS.values()] * ROUNDS))
# Makes the GPU draw the loop's power from a moment just ahead, and prints that moment as a time since boot.
PROFILER = """#!{python} -S
import os, time
start, since_boot_ns = time.time() + 0.2, time.clock_gettime_ns(time.CLOCK_BOOTTIME) + 200_000_000
with open(os.environ["STAND_IN_GPUS"] + "/0/power", "a") as file:
    file.write("".join(f"{{start + at:.6f}} {{watts}}\\n" for at, watts in {steps}))
print(since_boot_ns)
time.sleep({seconds})
"""


def traced_loop(**settings):
    """Record the loop under a profiler, and merge. Give the result, and the kernels' rows beside their true joules."""
    gpus = Gpus(vendor="amd", watts=130, **{"jitter_s": 1e-3, "stale": 0.2} | settings)
    steps = list(zip(STARTS_S.tolist(), [*[watts for _, watts in KERNELS.values()] * ROUNDS, 130], strict=True))
    executable("rocprofv3", PROFILER.format(python=sys.executable, steps=steps, seconds=STARTS_S[-1] + 0.3))
    start_ns = int(gpus.record("--tail=0", "--", "./rocprofv3").stdout)
    edges_ns = np.round(STARTS_S * 1e9).astype(int).tolist()
    calls = zip([*KERNELS] * ROUNDS, range(3 * ROUNDS), edges_ns, edges_ns[1:], strict=False)
    rocprofv3(kernels=list(calls), agent="Agent 1", shift=start_ns - BOOT_NS)
    result = tracemerge.merge(*Path().glob("*.csv"), "power.parquet")
    rows = result.kernels.set_index("name").loc[list(KERNELS)]
    return result, rows.assign(truth=[ROUNDS * seconds * watts for seconds, watts in KERNELS.values()])


def test_a_fixed_loop_of_short_kernels_comes_out_within_5_percent():
    result, rows = traced_loop()
    assert rows.energy_j.tolist() == pytest.approx(rows.truth.tolist(), rel=0.05)
    assert rows.truth.between(rows.low_j, rows.high_j).all()
    assert result.sensors.period_s[0] < 0.015  # 4 ms are asked for, and a run with no trace has 20
    readings = read().readings
    assert readings.time_ns[readings.signal == "energy"].diff().quantile(0.1) < 6e6  # a busy host delays the others
    assert "unexplained_power" not in codes(result)


def test_without_the_firmware_s_time_the_bounds_still_hold():
    _, rows = traced_loop(unsupported="metrics")
    assert "firmware_time" not in set(read().readings.signal)
    assert rows.truth.between(rows.low_j, rows.high_j).all()
    assert rows.energy_j.sum() == pytest.approx(rows.truth.sum(), rel=0.01)


@pytest.mark.parametrize("fault", [{"stamp_offset_s": -3600}, {"firmware_hz": 1e6}, {"firmware_hz": 3}])
def test_clocks_that_are_not_as_documented_cost_no_energy(fault):
    Gpus(vendor="amd", watts=200, **fault).record("--interval=0.004", "--tail=0.1", "sleep", "0.6")
    (sensor,) = tracemerge.merge("power.parquet").sensors.itertuples()
    assert (sensor.signal, sensor.program_j / sensor.program_s) == ("energy", pytest.approx(200, rel=0.01))
