import bz2
import gzip
import json
import lzma
import os
import shutil
from pathlib import Path

import pyarrow as pa
import pytest

import tracemerge
from tests.support import codes, refusal, row
from tests.support.files import EPOCH_NS, Nsys, write_recording
from tests.support.profilers import BOOT_NS, Proto, event, kineto, rocprofv3
from tests.support.reading import read, read_paths
from tracemerge.model.errors import TracemergeError


def sources(captures):
    return [capture.source for capture in captures]


def trace(path, start=1, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    return Nsys(9, **options).range("solve", 0.5, 8).kernel("k", start, start + 1).write(path)


def test_a_folder_merges_again_with_its_results_inside():
    trace("job/deep/run.sqlite")
    write_recording({(0, "power_sample"): ([step / 50 for step in range(450)], 100)}, "job/power.parquet")
    for _ in range(2):
        found = tracemerge.merge("job", output="job")
        assert row(found.kernels, "k")["energy_j"] == pytest.approx(100, rel=0.01)
        assert not {"skipped_files", "unreadable_file"} & set(codes(found))


def test_strays_are_noted_and_do_not_lose_the_rest():
    trace("job/run.sqlite")
    trace("job/.hidden/other.sqlite", start=3)
    Path("job/notes.txt").write_text("It went well.")
    Path("job/cut.sqlite").write_bytes(Path("job/run.sqlite").read_bytes()[:5000])
    Path("job/gone").symlink_to("nowhere")
    Path("job/up").symlink_to(".")
    os.mkfifo("job/pipe")
    captures, caveats = read_paths("job")
    assert sources(captures) == ["job/run.sqlite"]
    assert codes(caveats) == ["unreadable_file"] * 3 + ["skipped_files"]
    for name, caveat in zip(("cut.sqlite", "gone", "pipe", "notes.txt"), caveats, strict=True):
        assert f"job/{name}" in caveat.message


def test_a_file_given_by_name_must_be_read():
    trace("job/run.sqlite")
    Path("job/notes.txt").write_text("It went well.")
    message = refusal("merge", "job", "job/notes.txt")
    assert all(words in " ".join(message.split()) for words in ("notes.txt", "PyTorch profiler", "rocpd"))


@pytest.mark.parametrize(("content", "message"), [(None, "holds no inputs"), ("text", r"(?s)None of the.*notes\.txt")])
def test_a_folder_with_nothing_to_read(content, message):
    Path("job").mkdir()
    if content:
        Path("job/notes.txt").write_text(content)
    with pytest.raises(TracemergeError, match=message):
        read_paths("job")


def test_a_copy_counts_once_and_another_hosts_twin_does_not():
    shutil.copy(trace("a.sqlite"), "b.sqlite")
    Path("a.sqlite.gz").write_bytes(gzip.compress(Path("a.sqlite").read_bytes()))
    trace("c.sqlite", host="node1")
    captures, caveats = read_paths(".", "a.sqlite")
    assert (sources(captures), codes(caveats)) == (["a.sqlite", "c.sqlite"], ["repeated_trace"] * 2)


def test_ranks_in_lockstep_are_not_copies():
    for rank in (0, 1):
        kineto([event("kernel", "k", EPOCH_NS // 1000)], f"{rank}.json", distributedInfo={"rank": rank})
    assert len(read_paths(".")[0]) == 2


def test_a_report_beside_its_export_needs_no_nsys(monkeypatch):
    monkeypatch.setenv("PATH", "")
    path = trace("run.1.sqlite")
    Path("run.1.nsys-rep").write_bytes(b"NVIDIA Tegra Profiler Report 1.\n")
    os.utime(path, (0, Path("run.1.nsys-rep").stat().st_mtime - 30))
    captures, caveats = read_paths("run.1.nsys-rep", path)
    assert (sources(captures), codes(caveats)) == (["run.1.sqlite"], [])


def test_csv_beside_pftrace_is_one_run_with_the_bus_of_one_and_the_clock_of_the_other():
    rocprofv3(kernels=[("k", 1, 20, 30)], calls=[("HIP_RUNTIME_API", "hipLaunchKernel", 1, 5, 9)])
    twin = Proto().slice("hip_api", "hipLaunchKernel", 5, 9, flow=1)
    twin.slice("kernel_dispatch", "k", 20, 30, "COMPUTE AGENT [2] QUEUE [0] (GPU)", 1).write("1_results.pftrace")
    for extra in (False, True):  # whichever is the fuller
        if extra:
            twin.slice("marker_api", "solve", 1, 50).write("1_results.pftrace")
        (capture,), caveats = read_paths(".")
        assert capture.format == ("rocprofv3-pftrace" if extra else "rocprofv3-csv")
        assert (capture.devices[0].pci_bus_id, capture.clock.pairs[0]["boottime"]) == ("0000:02:00.0", BOOT_NS)
        assert codes(caveats) == ["repeated_trace"]


def test_a_trace_takes_the_host_of_the_recording_with_its_boot_time():
    for number in (0, 1):
        write_recording(
            {(number, "power"): ([0, 1], 90)}, f"{number}.parquet", f"node{number}", EPOCH_NS + number * 10**9
        )
    Proto(epoch_ns=EPOCH_NS + 10**9).kernel("k", 1, 2, 1).write()
    assert [capture.host for capture in read_paths(".")[0]] == ["node0", "node1", "node1"]


@pytest.mark.parametrize(
    "pack",
    [
        gzip.compress,
        lzma.compress,
        bz2.compress,
        lambda data: pa.compress(data, "zstd", asbytes=True),
        lambda data: lzma.compress(gzip.compress(data)),
    ],
)
def test_compression_is_known_by_content(pack):
    packed = pack(trace("run.sqlite").read_bytes())
    Path("whole").write_bytes(packed)
    assert len(read("whole").work) == 1
    Path("cut").write_bytes(packed[:-20])
    with pytest.raises(TracemergeError, match="Cannot unpack cut"):
        read("cut")


def test_other_programs_json_is_not_a_trace():
    Path("other.json").write_text(json.dumps({"traceEvents": [{"ph": "X", "cat": "fee", "ts": 1}]}))
    with pytest.raises(TracemergeError, match="not a format"):
        read("other.json")
