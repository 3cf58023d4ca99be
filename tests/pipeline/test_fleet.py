"""Many hosts: whose each file is, and what is said of those that are missing."""

import errno
import hashlib
import json
import shutil
from pathlib import Path

import pytest

import tracemerge
from tests.support import row, said
from tests.support.files import EPOCH_NS, write_recording
from tests.support.fleet import job, joules, recording, trace
from tests.support.profilers import Proto, event, kineto, rocprofv3
from tracemerge import readers
from tracemerge.export import perfetto
from tracemerge.model.errors import TracemergeError
from tracemerge.model.options import AlignOptions
from tracemerge.pipeline.discover import find_hosts
from tracemerge.pipeline.plan import MergeOptions, MergePlan
from tracemerge.pipeline.pools import InProcess


@pytest.fixture
def reads(monkeypatch):
    """The files that are read whole."""
    found, real = [], readers.open_source
    monkeypatch.setattr(readers, "open_source", lambda path, name: found.append(path.name) or real(path, name))
    return found


def files_by_host(folder="job", **options):
    groups = readers.find_groups([Path(folder)])[0]
    Path(".scratch").mkdir(exist_ok=True)
    plan = MergePlan(MergeOptions(align=AlignOptions(**options)), Path.cwd(), Path(".scratch"))
    hosts, _ = find_hosts(groups, plan, InProcess(), [])
    return {host.name: [Path(given.source).name for given in host.inputs] for host in hosts}


def torch_trace(path, rank, **header):
    events = [event("kernel", "k", EPOCH_NS // 1000 + 10**6, 10**6, device=0)]
    return kineto(events, path, distributedInfo={"rank": rank, "world_size": 4}, **header)


def test_the_first_pass_reads_no_events_where_files_name_their_host_or_gpu(reads):
    job(3)
    trace(2, host="container")
    torch_trace("job/torch.json", 5, host_name="NODE1.cluster")
    assert files_by_host() == {
        "node0": ["node0.parquet", "rank0.sqlite"],
        "node1": ["node1.parquet", "rank1.sqlite", "torch.json"],
        "node2": ["node2.parquet", "rank2.sqlite"],
    }
    assert reads == []


def test_traces_that_name_no_host_go_by_boot_time_or_by_their_repeat(monkeypatch):
    Path("job").mkdir()
    monkeypatch.chdir("job")
    for n in range(4):
        write_recording({(n, "power"): ([0, 1], 90)}, f"{n}.parquet", f"node{n}", EPOCH_NS + n * 10**9)
    rocprofv3(kernels=[("k", 1, 20, 30)], calls=[("HIP_RUNTIME_API", "hipLaunchKernel", 1, 5, 9)])
    twin = Proto(epoch_ns=EPOCH_NS + 2 * 10**9)
    twin.slice("kernel_dispatch", "k", 20, 30, "COMPUTE AGENT [2] QUEUE [0] (GPU)", 1).write("1_results.pftrace")
    assert [len(files) for files in files_by_host(".").values()] == [1, 1, 3, 1]


@pytest.mark.parametrize("hosts", [1, 4])
def test_each_file_is_read_once_and_a_copy_counts_once(hosts, reads):
    for number in range(hosts):
        recording(number)
        torch_trace(f"job/node{number}.json", number)
    shutil.copy("job/node0.json", "job/zcopy.json")
    result = tracemerge.merge("job")
    assert sorted(reads) == sorted(path.name for path in Path("job").iterdir())
    assert row(result.kernels, "k")["energy_j"] == pytest.approx(joules(*range(hosts)), rel=0.01)
    assert len(said(result, "repeated_trace")) == 1


def test_one_file_of_many_hosts_is_read_once(reads):
    stamps = [EPOCH_NS // 10**6 + 1000 * second for second in range(11)]
    series = [
        {"metric": {"__name__": "rocm_average_socket_power_watts", "instance": f"node{n}", "card": "0"}}
        | {"timestamps": stamps, "values": [joules(n)] * 11}
        for n in range(3)
    ]
    (path := Path("all.jsonl")).write_text("".join(json.dumps(one) + "\n" for one in series))
    result = tracemerge.merge(path)
    assert reads == ["all.jsonl"]
    assert list(result.sensors.measured_j) == pytest.approx([10 * joules(n) for n in range(3)], rel=0.01)
    assert {given.sha256 for given in result.inputs} == {hashlib.sha256(path.read_bytes()).hexdigest()}


def test_what_is_missing_is_named_and_the_rest_is_kept():
    files = job(6)
    Path("job/rank1.sqlite").write_bytes(Path("job/rank1.sqlite").read_bytes()[:5000])
    trace(2, epoch_ns=EPOCH_NS + 40 * 86400 * 10**9)  # of another run
    whole = Path("job/node3.parquet").read_bytes()
    Path("job/node3.parquet").write_bytes(whole[:4] + bytes(200) + whole[204:])  # its footer is sound
    result = tracemerge.merge(*files, "job/typo.sqlite", output="out", jobs=1)
    kernel, region = row(result.kernels, "k"), row(result.regions, "solve")
    assert (kernel["calls"], kernel["energy_j"]) == (4, pytest.approx(joules(0, 4, 5), rel=0.01))
    assert kernel["high_j"] > joules(0, 3, 4, 5)
    assert region["process_max_j"] == pytest.approx(2 * joules(5), rel=0.01)
    unread = said(result, "unreadable_file")
    assert all(name in one for name, one in zip(("rank1.sqlite", "typo", "node3.parquet"), unread, strict=True))
    assert said(result, "host_failed")[0].startswith("node2 (job/node2.parquet and 1 other file) is left out")
    assert "2 ranks of at least 6: 1-2." in said(result, "missing_ranks")[0]
    assert ": node1." in said(result, "untraced_hosts")[0]
    assert ": node3." in said(result, "unmeasured_hosts")[0]
    assert set(result.calls().host) == {"node0", "node3", "node4", "node5"}


def test_pytorch_tells_of_the_last_ranks():
    for rank in (0, 1):
        torch_trace(f"{rank}.json", rank)
    assert "2 ranks of at least 4: 2-3." in said(tracemerge.merge("."), "missing_ranks")[0]


def test_a_warning_of_every_host_is_given_once():
    result = tracemerge.merge(*(trace(number) for number in range(5)))
    (message,) = said(result, "no_power")
    assert message.startswith("On 5 hosts (node[0-4]), for example: No input holds power readings on node0")
    assert not said(result, "missing_ranks") + said(result, "unmeasured_hosts")


def test_a_fault_of_every_traced_host_is_an_error():
    job(2)
    recording(2)
    with pytest.raises(TracemergeError, match=r"No traced host could be merged\. On node0: --device-map 0=7"):
        tracemerge.merge("job", output="out", device_map={"0": "7"})
    assert not Path("out").exists()


def test_named_reports_with_no_nsys_to_read_any_are_an_error(monkeypatch):
    monkeypatch.setenv("PATH", "")
    for number in range(2):
        recording(number)
        Path(f"job/{number}.nsys-rep").write_bytes(b"NVIDIA Tegra Profiler Report")
    with pytest.raises(TracemergeError, match="nsys is not on the PATH"):
        tracemerge.merge(*Path("job").iterdir())


def fail_on_node1(monkeypatch, problem):
    real = perfetto.write_part

    def write_part(timeline, *rest):
        found = real(timeline, *rest)
        if timeline.host == "node1":
            raise problem
        return found

    monkeypatch.setattr(perfetto, "write_part", write_part)


def test_a_host_that_fails_late_leaves_no_part(monkeypatch):
    fail_on_node1(monkeypatch, KeyError("odd"))
    result = tracemerge.merge(*job(2), output="out")
    assert "unexpected KeyError" in said(result, "host_failed")[0]
    assert set(result.calls().host) == {"node0"}


def test_a_full_disk_is_not_one_hosts_trouble(monkeypatch):
    fail_on_node1(monkeypatch, OSError(errno.ENOSPC, "No space left on device"))
    with pytest.raises(TracemergeError, match="Cannot write to out: No space"):
        tracemerge.merge(*job(2), output="out")
    assert not Path("out").exists()
