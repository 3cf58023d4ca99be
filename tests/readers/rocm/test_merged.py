"""Each AMD format, through to joules."""

import numpy as np
import pytest

import tracemerge
from tests.support import row
from tests.support.files import ns, uuid, write_recording
from tests.support.profilers import Proto, Rocpd, rocprofv3

AMD_GPU = {"id": uuid(1), "vendor": "amd", "name": "AMD Instinct MI210", "index": 1, "pci_bus_id": "0000:02:00.0"}
TIMES = np.arange(0.01, 12, 0.02)
WATTS = 100 + 300 * ((TIMES > 2) & (TIMES < 5)) + 100 * ((TIMES > 7) & (TIMES < 9))
POINTS = [(ns(time), float(watts)) for time, watts in zip(TIMES, WATTS, strict=True)]
KERNELS = [("hot", ns(2), ns(5), ns(1.5)), ("cool", ns(7), ns(9), ns(6.5))]


def proto():
    trace = Proto().slice("rocm_marker_api", "solve", ns(1), ns(1.9))  # closed before its kernel runs
    for kernel in KERNELS:
        trace.kernel(*kernel, gpu=1)
    for gpu in (0, 1, 2):
        trace.counter(f"GPU Power [{gpu}] (S)", [(time, watts if gpu == 1 else 90) for time, watts in POINTS])
    trace.write()


def rocpd():
    db = Rocpd(4).roctx("solve", ns(1), ns(1.9))
    for kernel in KERNELS:
        db.kernel(*kernel)
    db.power(0, POINTS).write()


def csv_and_recording():
    calls = [("HIP_RUNTIME_API", "hipLaunchKernel", n, at, at + 9) for n, (*_, at) in enumerate(KERNELS, 2)]
    kernels = [(name, n, start, end) for n, (name, start, end, _) in enumerate(KERNELS, 2)]
    rocprofv3(kernels=kernels, calls=[("MARKER_CORE_API", "solve", 1, ns(1), ns(1.9)), *calls])
    write_recording({(1, "power"): (TIMES, WATTS)}, devices=[AMD_GPU])


@pytest.mark.parametrize("write", [proto, rocpd, csv_and_recording])
def test_kernels_and_regions_get_their_joules(write):
    write()
    result = tracemerge.merge(".", output="out")
    assert row(result.kernels, "hot")["energy_j"] == pytest.approx(1200, rel=0.02)
    assert row(result.kernels, "cool")["energy_j"] == pytest.approx(400, rel=0.02)
    assert row(result.regions, "solve")["energy_j"] == pytest.approx(1200, rel=0.02)
