import gzip
import json
import random
from pathlib import Path

import pytest

from tests.support import codes
from tests.support.files import EPOCH_NS, PID
from tests.support.profilers import event, kineto
from tests.support.reading import read, rows
from tracemerge.model import limits
from tracemerge.model.errors import TracemergeError
from tracemerge.readers import chrome

BASE = {"baseTimeNanoseconds": EPOCH_NS}


def kernel(name="k", ts=5, dur=1, device=0, correlation=1, **args):
    return event("kernel", name, ts, dur, pid=device, tid=7, device=device, correlation=correlation, **args)


@pytest.mark.parametrize(
    ("ts", "where", "expected"),
    [
        ("1790000000000001", {}, 1000),
        ("1790000000000001.003", {}, 1003),  # a float64 holds only every 250th nanosecond here
        ("1.003", BASE, 1003),
        ("1.003", {"after": BASE}, 1003),
        ("1.0029999999999999", BASE, 1003),  # saved again by a script
        ("1.003", {"baseTimeNanoseconds": str(EPOCH_NS)}, 1003),
        ("1.003e2", BASE, 100_300),
    ],
)
def test_times_are_exact(ts, where, expected):
    capture = read(kineto([kernel(ts=ts, dur="2.001")], **where))
    assert rows(capture.work, "start_ns", "end_ns", since=EPOCH_NS) == [(expected, expected + 2001)]
    assert capture.clock.kind == "unix"


def test_categories_threads_and_devices():
    def thread(name):
        return {"name": "thread_name", "ph": "M", "pid": PID, "tid": 9, "args": {"name": f"thread 9 ({name})"}}

    events = [
        event("user_annotation", "step", 1, 90),
        event("user_annotation", "nccl:all_reduce", 2),
        event("gpu_user_annotation", "step", 5, pid=3, tid=7),
        event("cpu_op", "aten::mm", 3, tid=9),
        event("cuda_driver", "cuGraphLaunch", 3, correlation=8),
        kernel("a", device=3, correlation=8, grid=[1, 2, 1]),
        kernel("b", device=3, correlation=8, grid=[2, 1, 1]),
        event("gpu_memcpy", "Memcpy HtoD", 9, pid=3, tid=7, device=3, bytes=64),
        event("gpu_memset", "Memset", 9, pid=3, tid=7, device=3),
        event("Trace", "PyTorch Profiler (0)", 1, 99, pid="Spans", tid="PyTorch Profiler"),
        {"ph": "s", "id": 8, "pid": PID, "tid": PID, "ts": 3, "cat": "ac2g", "name": "ac2g"},
        thread("pt_autograd_0"),
        thread("python3"),
    ]
    listed = [{"id": 0, "name": "NVIDIA T4"}, {"id": 3, "name": "NVIDIA H100"}]
    capture = read(kineto(events, deviceProperties=listed, distributedInfo={"rank": 5}, host_name="n1", **BASE))
    assert rows(capture.ranges, "name", "role") == [
        ("aten::mm", "label"),
        ("nccl:all_reduce", "label"),
        ("step", "region"),
    ]
    assert rows(capture.work, "name", "kind", "pid", "stream", "correlation") == [
        ("Memcpy HtoD", "copy", PID, 7, -1),
        ("Memset", "memset", PID, 7, -1),
        ("a", "kernel", PID, 7, 8),
        ("b", "kernel", PID, 7, 8),
    ]
    assert capture.work["shape"][0] != capture.work["shape"][1]
    assert [(d.name, d.ordinal, d.index, d.vendor) for d in capture.devices] == [("NVIDIA H100", 3, None, "nvidia")]
    assert (capture.host, capture.processes[PID].rank, capture.threads) == ("n1", 5, {(PID, 9): "pt_autograd_0"})
    assert capture.window == (EPOCH_NS + 1000, EPOCH_NS + 100_000)


def test_rocm_writes_numbers_as_text_and_counts_devices_its_own_way():
    call = event("cuda_runtime", "hipMemcpyAsync", 2, correlation=1, stream="0x0", bytes="128", grid="grid(1,)")
    capture = read(kineto([call, kernel(device=2)], deviceProperties=[{"id": 0, "name": "MI300X"}], **BASE))
    assert rows(capture.calls, "name", "correlation") == [("hipMemcpyAsync", 1)]
    assert [(d.name, d.ordinal, d.index, d.vendor) for d in capture.devices] == [("MI300X", 2, None, "amd")]
    assert not capture.warnings


def test_the_bare_list_and_names_of_early_versions():
    at = {"ph": "X", "ts": EPOCH_NS // 1000, "dur": 2, "args": {"device": 0, "correlation": 4}}
    events = [
        {"cat": "Runtime", "name": "cudaLaunchKernel", "pid": 12, "tid": "4093687616", **at},
        {"cat": "Kernel", "name": "k", "pid": 0, "tid": "stream 7", **at},
    ]
    Path("old.json").write_text(json.dumps(events))
    capture = read("old.json")
    assert rows(capture.work, "pid", "stream") == [(12, 7)]
    assert rows(capture.calls, "tid") == [(4093687616,)]
    assert not capture.warnings


def test_events_at_time_zero_are_dropped_and_counted():
    capture = read(kineto([kernel(ts=10**12), kernel(ts=0, dur=0), kernel(ts=0, dur=0), kernel(ts="1e17")], **BASE))
    assert capture.traced_span == (EPOCH_NS + 10**15, EPOCH_NS + 10**15 + 1000)
    assert codes(capture) == ["untimed_events"]
    assert "3 events" in capture.warnings[0].message


def test_only_the_events_that_are_not_json_are_lost():
    path = kineto(
        [kernel(name, rate="RATE") for name in ("a", "QUOTE", "BYTE", "BAD", "d", "DEEP")], note="BAD", **BASE
    )
    text = path.read_bytes().replace(b'"RATE"', b"inf").replace(b"QUOTE", b'say "hi"').replace(b"BYTE", b"\xff")
    path.write_bytes(text.replace(b'"BAD"', b"oops").replace(b'"DEEP"', b"[" * 100_000))
    capture = read(path)
    kept = [(name, 5000) for name in ("a", "d", 'say "hi"', "\ufffd")]
    assert rows(capture.work, "name", "start_ns", since=EPOCH_NS) == kept
    assert "damaged_events" in codes(capture)


def test_a_file_that_is_mostly_damage_is_refused(monkeypatch):
    monkeypatch.setattr(limits, "DAMAGED_EVENTS", 3)
    with pytest.raises(TracemergeError, match="over 3 of its events"):
        read(kineto([kernel(ts="x")] * 5 + [kernel()]))


def test_a_trace_without_events_says_how_to_profile():
    with pytest.raises(TracemergeError, match="activities="):
        read(kineto([]))


def random_events(rng):
    letters = ['"', "\\", "}, {", '"ph": ', "]", "é", "\n", "k", 'id": "']
    return [
        kernel("".join(rng.choices(letters, k=4)), rng.randint(1, 10**9), nested=[{"name": "x"}, {"a": [1, {}]}])
        for _ in range(rng.randint(1, 12))
    ]


@pytest.mark.parametrize("seed", range(8))
def test_layout_and_block_edges_change_nothing(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(chrome, "BLOCK_BYTES", rng.randint(50, 1500))
    monkeypatch.setattr(chrome, "DOCUMENT_BYTES", rng.randint(1, 400))
    events = [dict(rng.sample(list(item.items()), len(item))) for item in random_events(rng)]
    capture = read(kineto(events, indent=rng.choice([None, 0, 2]), after=BASE | {"more": [{"a": 1}, {"b": 2}]}))
    expected = sorted((item["name"], int(item["ts"][1:-1]) * 1000) for item in events)
    assert rows(capture.work, "name", "start_ns", since=EPOCH_NS) == expected
    assert not capture.warnings


@pytest.mark.parametrize("seed", range(8))
def test_a_file_cut_anywhere_keeps_its_whole_events(seed):
    rng = random.Random(seed)
    path = kineto([kernel(f"k{number}", 5 + number) for number in range(6)], after=BASE)
    whole = path.read_bytes()
    kept = whole[: len(whole) - 3 if seed == 0 else rng.randrange(whole.index(b"}}") + 2, len(whole))]
    path.write_bytes(kept)
    capture = read(path)
    assert list(capture.work.name) == [f"k{number}" for number in range(kept.count(b"}}"))]
    assert codes(capture) == ["truncated_file"]
    assert (capture.clock.kind, capture.work.start_ns[0]) == ("zero", 5000)  # a base that is cut short is no base


def test_a_cut_gzip_is_refused():
    packed = gzip.compress(kineto([kernel(f"k{number}") for number in range(50)]).read_bytes())
    Path("trace.json.gz").write_bytes(packed[:-30])
    with pytest.raises(TracemergeError, match=r"Cannot unpack trace\.json\.gz.*Copy it again"):
        read("trace.json.gz")


@pytest.mark.parametrize("spelled", [str, float])
def test_whole_numbers_that_a_script_rewrote_keep_their_meaning(spelled):
    def trace(number):
        sizes = {"grid": [number(4), number(1), number(1)], "block": [number(32), number(1), number(1)]}
        call = event("cuda_runtime", "cudaLaunchKernel", 3, pid=number(PID), tid=number(9), correlation=number(8))
        copy = event("gpu_memcpy", "Memcpy HtoD", 9, pid=3, tid=7, device=number(3), bytes=number(4096))
        return read(kineto([call, kernel(device=number(3), correlation=number(8), **sizes), copy], **BASE))

    clean, rewritten = trace(int), trace(spelled)
    assert clean.work.correlation[0] == 8
    assert rewritten.work.equals(clean.work) and rewritten.calls.equals(clean.calls)
    assert (rewritten.devices, codes(rewritten)) == (clean.devices, [])


def test_a_trace_s_base_time_may_have_gained_a_decimal_point():
    path = Path(kineto([event("cpu_op", "a", 5)], baseTimeNanoseconds=EPOCH_NS + 1, distributedInfo={"rank": 2.0}))
    path.write_text(path.read_text().replace(str(EPOCH_NS + 1), f"{EPOCH_NS + 1}.0"))
    capture = read(path)
    assert capture.ranges.start_ns[0] == EPOCH_NS + 5001
    assert [process.rank for process in capture.processes.values()] == [2]
