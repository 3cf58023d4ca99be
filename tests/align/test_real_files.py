"""Alignment and names on real captures, and energy beside a physical meter."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import tracemerge
from tests.support import DEMO, codes
from tests.support.captures import aligned, refused
from tests.support.reading import read
from tracemerge.align.clocks.placement import convert_times
from tracemerge.model.capture import Clock
from tracemerge.model.errors import ONE_RUN


def moved(recording, by_ns, kind="unix"):
    return replace(convert_times(recording, lambda times: times + by_ns), clock=Clock(kind))


@pytest.mark.parametrize(("by_ns", "kind"), [(1_300_000_000, "unix"), (-17 * 10**17, "zero")])
def test_the_demos_recording_is_brought_back_to_within_milliseconds(by_ns, kind):
    trace, recording = map(read, DEMO)
    assert codes(aligned(trace, recording)) == []
    found = aligned(trace, moved(recording, by_ns, kind)).inputs[1]
    assert abs(found.offset_ns + by_ns) < 3 * found.uncertainty_ns < 6e6


def test_a_trace_is_never_fitted_to_another_runs_recording(shared):
    folder, names = shared / "corpus" / "recordings", ("pulses", "regions_long", "loop_slow")
    traces = {name: read(folder / f"{name}.sqlite.xz") for name in names}
    for name, other in zip(names, ("resnet", "graphs", "blend"), strict=True):
        trace, recording = traces[name], read(folder / f"{other}.parquet")
        trace = replace(trace, sensors=(), readings=trace.readings.iloc[:0])
        assert ONE_RUN in refused(trace, recording)
        laid_over = moved(recording, trace.window[0] - recording.measured_span[0])
        assert aligned(trace, laid_over).inputs[1].offset_ns == 0
        assert "--offset" in refused(trace, replace(laid_over, clock=Clock("zero")))


@pytest.mark.parametrize("name", ["a100-square", "a100-step", "k40m-step", "rtx3090-step", "rtx4090-step"])
def test_energy_is_within_the_sensors_gain_of_a_physical_meter(shared, name):
    folder = shared / "samples" / "external-meter" / name
    result = tracemerge.merge(folder / "kernels.csv", folder / "gpudata.csv")
    assert sorted(given.offset_ns for given in result.inputs) == [-3600 * 10**9, 0]
    times_us, watts = pd.read_csv(folder / "meter.csv.xz").to_numpy().T[:2]
    joules = np.r_[0, np.cumsum((watts[1:] + watts[:-1]) / 2 * np.diff(times_us) / 1e6)]
    metered = np.diff(np.interp(pd.read_csv(folder / "kernels.csv").to_numpy(), times_us, joules)).sum()
    print(f"{name}: {result.kernels.energy_j.sum():.0f} J; the meter gives {metered:.0f} J")
    assert result.kernels.energy_j.sum() == pytest.approx(metered, rel=0.07)


def test_names_tell_kernels_apart_and_fold_ranges(shared):
    clover = aligned(read(shared / "samples" / "nsys" / "2024.5-cloverleaf-4gpu-node.sqlite.xz"))
    assert {"par_ranged2d_kernel[PdV_kernel]", "par_reduce_kernel[calc_dt_kernel]"} < set(clover.work.short_name)
    nccl = aligned(read(shared / "samples" / "nsys" / "2026.2-2proc-nccl-trimmed.sqlite.xz"))
    assert {"flash_fwd_kernel", "ncclDevKernel_SendRecv", "elementwise_kernel[MulFunctor]"} < set(nccl.work.short_name)
    assert 200 < len(nccl.paths) < 300
