"""JAX's traces. The fixture is 40 steps of `train`, each followed by a `sort`, on an H100."""

import gzip
import json
import lzma
import shutil
from pathlib import Path

import numpy as np
import pytest

import tracemerge
from tests.support import FIXTURES, codes, row, said
from tests.support.reading import read
from tracemerge.readers.columns import launch_shape

XPLANE, JSON, POWER = (
    FIXTURES / "jax" / name for name in ("node0.xplane.pb.xz", "node0.trace.json.gz", "power.parquet")
)


def test_both_files_give_the_same_events():
    plane, derived = read(XPLANE), read(JSON)
    assert (plane.host, plane.clock.kind, derived.clock.kind) == ("node0", "unix", "zero")
    assert (plane.devices[0].name, plane.devices[0].pids) == ("NVIDIA H100 80GB HBM3", (3505,))
    assert plane.work.kind.value_counts().to_dict() == {"kernel": 1688, "memset": 280, "copy": 242, "graph": 0}
    assert plane.work["shape"][1] == launch_shape(*np.array([[2], [66], [1], [384], [1], [1]]))[0]
    for column in ("name", "kind", "shape", "correlation", "scope"):
        assert plane.work[column].tolist() == derived.work[column].tolist()
    assert set(plane.work.end_ns - derived.work.end_ns) == {1798270612189153253}
    for capture in (plane, derived):
        assert capture.ranges.name[capture.ranges.role == "region"].astype(str).value_counts().to_dict() == {
            "train": 40,
            "sort": 40,
        }


def test_the_profiler_s_folder_counts_once_and_has_steps():
    shutil.copytree(XPLANE.parent, "run")
    shutil.copy(JSON, "run/perfetto_trace.json.gz")
    result = tracemerge.merge("run", step="train")
    assert len(result.inputs) == 2 and len(result.steps) == 40
    assert result.steps.energy_j.sum() == pytest.approx(row(result.regions, "train")["energy_j"])
    assert result.steps.energy_j.sum() == pytest.approx(625, rel=0.06)
    assert row(result.groups, "jit__lambda")["calls"] == 40 + 242
    assert "scopes_hidden" in codes(result)


def test_the_json_is_placed_by_the_power_or_names_the_file_with_a_clock():
    result = tracemerge.merge(JSON, POWER)
    assert min(given.offset_ns for given in result.inputs if given.offset_ns) == pytest.approx(
        1798270612189153253, abs=5e6
    )
    assert ".xplane.pb" in said(result, "clock_found")[0] and "regions_by_time" not in codes(result)
    with pytest.raises(tracemerge.TracemergeError, match=r"xplane\.pb"):
        tracemerge.merge(JSON, FIXTURES / "formats" / "recording-1.parquet")


def trace(stacks, runs=2):
    """A program that runs twice, with a kernel of 10 µs for each name stack."""

    def named(kind, pid, name, tid=0):
        return {"ph": "M", "pid": pid, "tid": tid, "name": kind, "args": {"name": name}}

    def timed(pid, tid, name, ts, dur, **args):
        return {"ph": "X", "pid": str(pid), "tid": tid, "ts": ts, "dur": dur, "name": name, "args": args}

    events = [named("process_name", 1, "/device:GPU:0"), named("process_name", 701, "/host:CPU")]
    events += [named("thread_name", *line) for line in ((1, "Stream #7", 7), (1, "XLA Ops", 8), (701, "python", 5))]
    for began in range(1000, 1000 * runs + 1, 1000):
        events += [timed(701, 5, "my step", began, 500), timed(701, 5, "jit_step:XLA GPU module", began + 1, 400)]
        for at, stack in zip(range(began + 10, began + 400, 20), stacks, strict=False):
            events.append(timed(701, 5, "fusion", at, 1, correlation_id=str(at)))
            events += [timed(1, line, "fusion", at + 5, 10, correlation_id=str(at)) for line in (7, 8)]
            events[-2]["args"]["name"] = stack
    Path("a.trace.json").write_text(json.dumps({"displayTimeUnit": "ns", "traceEvents": [*events, {}]}))
    return "a.trace.json"


def test_named_scopes_are_modules():
    stacks = [
        "jit(<lambda>)/jvp(layer0)/dot_general",
        "jit(<lambda>)/transpose(jvp(layer0))/mul",
        "jit(f)/jit(main)/while/body/layer1/Dense_0/jit(gelu)/tanh",
        "jit(f)/sub",
    ]
    result = tracemerge.merge(trace(stacks))
    assert result.modules[["path", "module", "calls", "launches"]].to_numpy().tolist() == [
        [("layer0",), "layer", 2, 4],
        [("layer1",), "layer", 2, 2],
        [("layer1", "Dense_0"), "Dense", 2, 2],
    ]
    assert result.regions[["name", "time_s"]].to_numpy().tolist() == [["my step", pytest.approx(80e-6)]]


def test_a_trace_with_no_gpu_work_is_refused():
    with pytest.raises(tracemerge.TracemergeError, match="no work on a GPU"):
        tracemerge.merge(trace([]))


def test_files_that_are_cut_off_or_damaged_say_so():
    whole, rng = lzma.decompress(XPLANE.read_bytes()), np.random.default_rng(0)
    Path("cut.xplane.pb").write_bytes(whole[:-5000])
    with pytest.raises(tracemerge.TracemergeError, match=r"cut\.xplane\.pb is cut off"):
        read("cut.xplane.pb")
    Path("cut.json").write_bytes(gzip.decompress(JSON.read_bytes())[:-5000])
    assert "truncated_file" in codes(read("cut.json"))
    for _ in range(10):
        spoiled = np.frombuffer(whole, np.uint8).copy()
        spoiled[rng.integers(200_000, len(whole), 5)] = rng.integers(0, 256, 5)
        spoiled.tofile("spoiled.pb")
        try:
            assert len(read("spoiled.pb").work) > 2200
        except tracemerge.TracemergeError as problem:
            assert "spoiled.pb" in str(problem)


@pytest.mark.parametrize(
    ("field", "words", "lost"),
    [(3, b"Detected GPU events dropped", True), (2, b"CUPTI failed", True), (3, b"Hm", False)],
)
def test_the_profilers_own_notice_of_lost_events_is_passed_on(field, words, lost):
    Path("run.xplane.pb").write_bytes(
        lzma.decompress(XPLANE.read_bytes()) + bytes([field << 3 | 2, len(words)]) + words
    )
    messages = said(read("run.xplane.pb"), "lost_events")
    assert ["gpu_max_activity_api_events" in message for message in messages] == ([True] if lost else [])


def test_a_copy_is_known_by_its_details_whatever_its_name():
    Path("rocm.json").write_bytes(gzip.decompress(JSON.read_bytes()).replace(b'"name":"Memcpy', b'"name":"Copy'))
    work = read("rocm.json").work
    assert work.kind[work.name.str.startswith("Copy")].tolist() == ["copy"] * 242
