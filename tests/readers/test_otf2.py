"""Score-P's traces: small ones that the real package writes, and a public capture of four MI300As."""

import sys
from pathlib import Path

import numpy as np
import pytest

import tracemerge
from tests.support import SHARED, codes, row
from tests.support.files import EPOCH_NS, uuid, write_recording
from tests.support.reading import read, read_paths, series
from tests.support.scorep import scorep
from tracemerge.model.errors import TracemergeError
from tracemerge.model.exchange import Exchange, exchanges_in
from tracemerge.response import candidates, sharpest
from tracemerge.response.identify import identify

ANCHOR = "scorep-run/traces.otf2"
MI300A = SHARED / "samples" / "otf2-mi300"
TIMES = np.arange(0, 4, 0.01)
ENERGY = "A2rocm_smi:::energy_count:device={}"


def microjoules(*kernels, idle_w=100):
    """A counter under kernels of (start, end, watts above idle)."""
    return 1e6 * (5e3 + idle_w * TIMES + sum(watts * (TIMES.clip(start, end) - start) for start, end, watts in kernels))


def two_phases(rank, sites=(None, None), launches=(0.11, 0.21)):
    """Two regions that end long before their kernels run."""
    with rank.region("main", 0, 3.9, "COMPILER"):
        with rank.region("assemble", 0.1, 0.15):
            rank.kernel("fill(double*)", 0.5, 1.5, launches[0], sites[0])
        with rank.region("solve", 0.2, 0.25, "HIP"), rank.region("__device_stub__cg()", 0.2, 0.22, "COMPILER"):
            rank.kernel("cg()", 2, 3, launches[1], sites[1])


@pytest.mark.parametrize("sites", [(None, None), (11, 2**64 - 5)])
def test_kernels_go_to_the_regions_that_launched_them(sites):
    with scorep() as archive:
        two_phases(rank := archive.rank(gpu=1), sites)
        rank.metric(ENERGY.format(0), TIMES, microjoules(idle_w=80))
        rank.metric(ENERGY.format(1), TIMES, microjoules((0.5, 1.5, 200), (2, 3, 400)))
    result = tracemerge.merge("scorep-run")
    found = dict(zip(result.regions.path, result.regions.energy_j, strict=True))
    assert found == pytest.approx({("main",): 800, ("main", "assemble"): 300, ("main", "solve"): 500}, rel=0.01)
    assert (sorted(result.kernels.name), result.warnings) == (["cg", "fill"], ())


def test_launches_are_not_paired_in_order_if_one_is_missing():
    with scorep() as archive:
        two_phases(archive.rank(), launches=(None, 0.21))
    assert (read(ANCHOR).work.correlation < 0).all()


def test_hosts_ranks_copies_and_mpi_calls():
    with scorep() as archive:
        for rank in [archive.rank(host, gpu) for host in ("node0", "node1") for gpu in (0, 1)]:
            with rank.region("main", 0, None):
                rank.copy_to_device(0.1, 0.2)
                rank.allreduce(1, 2)
    (first, second), _ = read_paths("scorep-run")
    assert (second.host, [process.rank for process in second.processes.values()]) == ("node1", [2, 3])
    assert (first.world_size, [device.pci_bus_id for device in first.devices]) == (4, ["0000:01:00.0", "0000:02:00.0"])
    assert first.work[["name", "kind", "device"]].to_numpy().tolist() == [["memcpy HtoD", "copy", n] for n in (0, 1)]
    assert first.work.correlation.tolist() == first.calls.correlation.tolist()
    calls = first.ranges[first.ranges.domain == "MPI"]
    assert (set(calls.name), set(calls.role), len(calls)) == ({"MPI_Allreduce"}, {"label"}, 2)
    described = [exchanges_in(text) for text in second.ranges.exchange if text]
    assert described == [[Exchange("MPI_Allreduce", "0", 4, 1024, rank=rank)] for rank in (2, 3)]
    assert codes(first) == ["unclosed_ranges"]


def test_a_wait_is_described_by_the_requests_that_it_completes():
    with scorep() as archive:
        rank, _ = archive.rank(), archive.rank(gpu=1)
        thread, world, at = rank.thread, archive.world(), archive.ticks
        with rank.region("MPI_Irecv", 0, 1, "MPI"):
            thread.mpi_irecv_request(at(0), 7)
        with rank.region("MPI_Isend", 1, 2, "MPI"):
            thread.mpi_isend(at(1), 1, world, 0, 64, 8)
        with rank.region("MPI_Waitall", 2, 3, "MPI"):
            thread.mpi_isend_complete(at(2), 8)
            thread.mpi_irecv(at(3), 1, world, 0, 256, 7)
    received, sent = Exchange("MPI_Irecv", "0", 2, 256, 1, 0), Exchange("MPI_Isend", "0", 2, 64, 1, 0)
    assert list(map(exchanges_in, read(ANCHOR).ranges.exchange)) == [[], [sent], [received, sent]]


@pytest.mark.parametrize(
    ("name", "unit_factor", "kind"),
    [
        ("rocm_smi:::power_average:device=0:sensor=0", 1e6, "gpu"),
        ("amd_smi:::power_current:device=0", 1, "gpu"),
        ("nvml:::NVIDIA_A100-SXM4-40GB:device_0:power", 1e3, "gpu"),
        ("power_usage on CUDA: 0", 1e3, "gpu"),
        ("amd_smi:::energy_consumed:device=0", 1e6 * TIMES, "gpu"),
        ("nvml:::NVIDIA_A100-SXM4-40GB:device_0:total_energy_consumption", 1e3 * TIMES, "gpu"),
        ("rapl:::PACKAGE_ENERGY:PACKAGE1", 1e9 * TIMES, "cpu"),
        ("cray_pm:::PM_ENERGY:NODE", TIMES, "node"),
    ],
    ids=range(8),
)
def test_each_metric_s_unit(name, unit_factor, kind):
    with scorep() as archive:
        for rank in archive.rank(), archive.rank(gpu=1):  # both read it, and it counts once
            with rank.region("solve", 1, 3):
                rank.metric(name, TIMES, np.broadcast_to(200 * unit_factor, TIMES.shape))
    result = tracemerge.merge(ANCHOR)
    assert (list(result.sensors.kind), row(result.regions, "solve")["energy_j"]) == ([kind], pytest.approx(400, 0.01))


@pytest.mark.parametrize("sampled", [(0,), (0, 1)])
def test_an_mi250x_s_second_die_draws_on_the_first_s_counter(sampled):
    with scorep() as archive:
        two_phases(rank := archive.rank(gpu=1, model="AMD Instinct MI250X"))
        for die in sampled:
            rank.metric(ENERGY.format(die), TIMES, 0 * TIMES if die else microjoules((0.5, 1.5, 200), (2, 3, 400)))
    result = tracemerge.merge(ANCHOR)
    assert [len(devices) for devices in result.sensors.devices] == [2]
    assert row(result.kernels, "cg")["energy_j"] == pytest.approx(450, rel=0.01)


def test_ranks_that_each_see_only_their_own_gpu_are_told_apart_by_power():
    with scorep() as archive:
        first, second = archive.rank(gpu=0, number=0), archive.rank(gpu=1, number=0)
        first.kernel("early", 0.5, 1.5, 0.4)
        second.kernel("late", 2, 3, 0.4)
        second.metric(ENERGY.format(0), TIMES, microjoules((2, 3, 400)))
    result = tracemerge.merge(ANCHOR)
    assert row(result.kernels, "late")["energy_j"] == pytest.approx(500, rel=0.01)
    assert np.isnan(row(result.kernels, "early")["energy_j"])


def test_a_trace_by_the_wall_clock_joins_a_recording():
    with scorep(timer=(10**6, EPOCH_NS // 1000)) as archive:
        two_phases(rank := archive.rank())
        rank.metric("coretemp:::hwmon2:power1_input", [0, 1], [5, 6])
    joules = microjoules((0.5, 1.5, 200), (2, 3, 400)) / 1e6
    gpu = {"id": uuid(0), "vendor": "amd", "pci_bus_id": "0000:01:00.0"}
    recording = write_recording({(0, "energy"): (TIMES, joules)}, devices=[gpu])
    result = tracemerge.merge(ANCHOR, recording)
    assert row(result.regions, "solve")["energy_j"] == pytest.approx(500, rel=0.01)
    assert read(ANCHOR).clock.kind == "unix"
    assert "hwmon2:power1_input" in result.warnings[0].message


@pytest.mark.parametrize("part", ["traces.def", "traces/0.evt", "traces/0.def"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda file: file.write_bytes(file.read_bytes()[:19])])
def test_an_incomplete_archive_is_refused(part, damage):
    with scorep() as archive:
        two_phases(archive.rank())
    damage(Path("scorep-run", part))
    with pytest.raises(TracemergeError, match=r"damaged or incomplete.*traces\.def and the folder traces"):
        read(ANCHOR)


def test_a_part_alone_and_a_missing_package_are_named(monkeypatch):
    with scorep() as archive:
        two_phases(archive.rank())
    with pytest.raises(TracemergeError, match="Name its folder"):
        read("scorep-run/traces.def")
    monkeypatch.setitem(sys.modules, "otf2", None)
    with pytest.raises(TracemergeError, match="pip install otf2"):
        read(ANCHOR)


@pytest.mark.skipif(not MI300A.exists(), reason="needs other people's files in ../shared")
class TestRealMi300a:
    def test_each_kernel_gets_the_rise_of_its_counter(self):
        result = tracemerge.merge(MI300A)
        assert result.sensors.measured_j.sum() == pytest.approx(5897.6, rel=1e-3)
        assert result.kernels.energy_j.tolist() == pytest.approx([1842.5, 1119.3], rel=2e-3)
        assert codes(result) == ["socket_sensor"]

    @pytest.mark.parametrize("gpu", [0, 1])
    def test_the_responses_that_we_assume(self, gpu):
        capture = read(MI300A / "traces.otf2")
        sensor, kernel_s = capture.sensors[gpu], capture.work.start_ns[capture.work.device == gpu].item() / 1e9
        own = capture.readings[capture.readings.sensor == sensor.id]
        counter, power = sharpest(own, 0), sharpest(own[own.signal == "power_instant"], 0)
        assumed = [candidates(sensor, capture.devices[gpu], signal)[0] for signal in (counter, power)]
        # The counter's slope steps up where the kernel starts.
        times, joules = series(capture, "energy", sensor.id)
        before, after = (
            np.polyfit(times[near] / 1e9 - kernel_s, joules[near], 1)
            for near in (np.abs(times / 1e9 - kernel_s - side) < 0.006 for side in (-0.011, 0.008))
        )
        assert np.roots(after - before)[0] == pytest.approx(assumed[0].delay_s, abs=assumed[0].delay_sd_s)
        # The reported power is that slope through a lag.
        settled = power.part(slice(np.searchsorted(power.times, 0.5), -2))
        found = identify(settled, lambda seen: seen.readings(counter.opens, counter.times, counter.watts)[:, None])
        assert (found.response.lag_s, found.response.window_s) == (pytest.approx(assumed[1].lag_s, rel=0.02), 0)
        assert found.explained > 0.9999
