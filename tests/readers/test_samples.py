"""Other people's real files, against the values that come with them."""

import json
import runpy
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.support import codes
from tests.support.reading import read, read_paths
from tracemerge.api.inspect import inspect
from tracemerge.model.options import ReadOptions
from tracemerge.readers.rocm import call_of


@pytest.mark.parametrize("folder", ["nsys", "kineto", "rocprof-sys", "rocprofv3"])
def test_traces_read_right_and_lose_nothing(folder, shared):
    mismatches = runpy.run_path(str(shared / "tools" / "check_samples.py"))["mismatches"]
    expected = json.loads((shared / "samples" / "expected.json").read_text())
    names = [name for name in expected if name.startswith(f"{folder}/")]
    assert names
    for name in names:
        found = inspect(shared / "samples" / name, ReadOptions())
        assert (list(mismatches(found, expected[name])), found["warnings"]) == ([], []), name


def test_rocprofv3s_two_formats_agree(shared):
    files = sorted((shared / "samples" / "rocprofv3").glob("run1_*"))
    (from_csv,), _ = read_paths(*(path for path in files if path.suffix == ".csv"))
    from_proto = read(files[-1])
    seen = [
        sorted(zip(c.work.start_ns, c.work.name, c.calls.name.iloc[call_of(c.work, c.calls)], strict=True))
        for c in (from_csv, from_proto)
    ]
    assert seen[0] == seen[1]
    assert [call for _, _, call in seen[0]] == ["hipMemcpy", "hipMemcpy", "hipLaunchKernel", "hipMemcpy"]
    (both,), caveats = read_paths(*files)
    assert (both.devices[0].pci_bus_id, codes(caveats)) == ("0000:06:00.0", ["repeated_trace"])


def test_the_plugins_power_agrees_with_our_recording(shared):
    trace, recording = (
        read(shared / "corpus" / "recordings" / f"regions_long.{kind}") for kind in ("sqlite.xz", "parquet")
    )
    theirs, ours = (capture.readings.query("signal == 'power_instant'") for capture in (trace, recording))
    ours = ours[ours.time_ns.between(theirs.time_ns.min(), theirs.time_ns.max())]
    assert theirs.value.mean() == pytest.approx(ours.value.mean(), rel=0.03)
    assert trace.sensors[0].id == recording.devices[0].uuid


@pytest.mark.parametrize("folder", ["kokkos", "omnistat", "external-meter", "nvidia-smi"])
def test_text_samples_read_right(shared, folder):
    everything = json.loads((shared / "samples" / "expected.json").read_text())
    expected = {name: right for name, right in everything.items() if name.startswith(folder)}
    assert expected
    for name, right in expected.items():
        seen = inspect(shared / "samples" / name, ReadOptions())
        for joules in right.pop("power_j", ()):
            assert pytest.approx(joules, rel=5e-4) in [series["energy_j"] for series in seen["series"]], name
        seen["powered_devices"] = len({series["device"] for series in seen["series"] if "power" in series["signal"]})
        assert {key: seen[key] for key in right} == right, name


def test_an_mlperf_run_counts_all_its_nodes_though_some_logs_are_equal(shared):
    Path("run").mkdir()
    subprocess.run(["tar", "-xf", shared / "samples/mlperf-llama2-64-nodes/run.tar.xz", "-C", "run"], check=True)
    logs = [capture.readings for capture in read_paths(Path("run"))[0]]
    total_j = sum(np.trapezoid(log.value, (log.time_ns - log.time_ns.min()) / 1e9) for log in logs)
    assert (len(logs), total_j) == (64, pytest.approx(37_854_305, rel=1e-4))
