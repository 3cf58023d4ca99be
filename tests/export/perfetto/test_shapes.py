"""Awkward timelines, read back by Perfetto's real parser."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import tracemerge
from tests.support import codes
from tests.support.files import EPOCH_NS, PID, Nsys, ns, write_recording
from tests.support.simulation import simulate
from tests.support.trace_processor import parsed
from tests.support.traces import COUNTERS, FLOWS, listed, slices
from tracemerge.align import align
from tracemerge.export import perfetto
from tracemerge.model.capture import Capture, Clock, Process
from tracemerge.model.columns.tables import CALLS, NONE, RANGES, READINGS, WORK, table
from tracemerge.model.hardware import Device
from tracemerge.model.options import AlignOptions, OutputOptions, UnitOptions
from tracemerge.totals.host import attribute

TRACE = "out/trace.pftrace"


def written(*timelines, options=None):
    """Write timelines that no one file format can express."""
    folders = [Path(f"part{number}") for number in range(len(timelines))]
    for folder in (Path("out"), *folders):
        folder.mkdir()
    for number, timeline in enumerate(timelines):
        _, detail = attribute(timeline, UnitOptions(), plotted=False)
        for _ in range(2):  # as when a task is run again
            if part := perfetto.choose_part(timeline, detail, number, len(timelines), options or OutputOptions()):
                perfetto.write_part(timeline, detail, part, folders[number])
    perfetto.join(folders, Path("out"), ())
    return parsed(TRACE)


def aligned(host="node0", **parts):
    return align(host, [Capture("made", "made", host, devices=(Device(index=0),), **parts)], AlignOptions())


def spans(rows, shift=0):
    return listed(rows.assign(ts=rows.start_ns + shift, dur=rows.end_ns - rows.start_ns), "ts", "dur", "name")


def tangle(rng, prefix, size=400):
    """So few distinct times that slices cross, nest, touch, tie and have no length."""
    start = rng.integers(0, 60, size) * 1000
    end = start + rng.choice([0, 1, 1, 2, 3, 7, 30], size) * 1000
    return {"start_ns": start, "end_ns": end, "name": [f"{prefix} {number} é<b>" for number in range(size)]}


def test_tangled_slices_on_a_clock_from_zero_keep_their_times_and_names():
    rng = np.random.default_rng(2)
    roles = rng.choice(["region", "label", "other"], 400)
    pids, tids = np.array([(7, 7), (7, 2**40), (8, 7), (0, 0), (9, NONE), (NONE, NONE)])[rng.integers(0, 6, 400)].T
    ranges = table(RANGES, **tangle(rng, "range"), role=roles, pid=pids, tid=tids)
    calls = table(CALLS, **tangle(rng, "call"), pid=7, tid=7, correlation=np.arange(400))
    launches = rng.integers(0, 100, 400)  # several from one call, as for a graph
    work = table(WORK, **tangle(rng, "work"), pid=7, stream=rng.integers(0, 2, 400), correlation=launches)
    with written(aligned(clock=Clock("zero"), ranges=ranges, calls=calls, work=work)) as query:
        found, flows = slices(query), pd.DataFrame(query(FLOWS))
        assert not query("select * from clock_snapshot where clock_name = 'REALTIME'")
    for role in ("region", "label", "other"):
        assert listed(found[found.category == role], "ts", "dur", "name") == spans(ranges[ranges.role == role])
    assert listed(found[found.category == "api"], "ts", "dur", "name") == spans(calls)
    assert listed(found[found.category == "kernel"], "ts", "dur", "full_name") == spans(work)
    assert found.energy_j.isna().all() and found.estimate.isna().all()

    given = work.assign(call=calls.name.to_numpy()[launches], launched=calls.start_ns.to_numpy()[launches])
    assert listed(flows, "call", "started") == listed(given[given.launched <= given.start_ns], "call", "start_ns")
    owners = found.merge(ranges.astype({"name": str})[ranges.pid != NONE], on="name", suffixes=("", "_given"))
    owners = owners[owners.category != "gpu_region"]
    assert len(owners.groupby(["pid", "tid", "pid_given", "tid_given"])) == len(owners.groupby(["pid", "tid"])) == 5


def test_deep_nesting_negative_times_and_foreign_counters_survive():
    depth = np.arange(600)
    ranges = table(RANGES, start_ns=depth - 50, end_ns=2000 - depth, name="again", role="other", pid=5, tid=5)
    readings = table(READINGS, time_ns=[-100, 0, 10, 20], sensor="queue", signal="length", value=[1, np.nan, -2, 3])
    with written(aligned(clock=Clock("zero"), ranges=ranges, readings=readings)) as query:
        assert listed(slices(query), "ts", "dur", "name") == spans(ranges, shift=100)
        counters = listed(pd.DataFrame(query(COUNTERS)), "ts", "value", "name")
    assert counters == [(0, 1, "queue length"), (110, -2, "queue length"), (120, 3, "queue length")]


def test_ranks_choose_processes_of_one_host():
    pids = np.array([10, 11, 12])
    times = {"start_ns": EPOCH_NS + pids, "end_ns": EPOCH_NS + 100 + pids, "pid": pids}
    timeline = aligned(
        processes={10: Process("app", 4), 11: Process("app", 5)},
        ranges=table(RANGES, **times, name=["r4", "r5", "unranked"], tid=pids),
        work=table(WORK, **times, name=["k4", "k5", "k"]),
    )
    with written(timeline, options=OutputOptions(ranks=frozenset({0, 5}))) as query:
        found = slices(query).query("category != 'gpu_region'").set_index("name")
    assert set(found.index) == {"r5", "unranked", "k5", "k"}
    assert (found.process["r5"], found.track["k5"]) == ("rank 5 app", "Stream 0 of rank 5, pid 11")


def test_hosts_with_equal_pids_stay_apart_and_warnings_are_shown():
    files = []
    for number in range(3):
        run = simulate([(f"long{number}", 0.2, 1.0, 200, 7), (f"short{number}", 1.5, 1.502, 100, 7)], 2.0)
        files += run.write(f"n{number}-", gpu=number, host=f"node{number}")
    files[0].unlink()
    trace = Nsys(2.0, gpus=(0,)).kernel("long0", 0.2, 1.0, tid=5007).kernel("short0", 1.5, 1.502, tid=5007)
    trace.range("open", 0.1, None, tid=5007).write(files[0])
    result = tracemerge.merge(*files, output="out")
    with parsed(TRACE) as query:
        found, flows = slices(query), query(FLOWS + " join thread_track t on t.id = a.track_id")
        counters = pd.DataFrame(query(COUNTERS))
    calls = found[found.category == "api"]
    assert calls.groupby("process").size().to_dict() == {f"node{n} Process (pid {PID})": 2 for n in range(3)}
    assert calls.pid.nunique() == calls.tid.nunique() == 3
    assert sorted(flow["work"] for flow in flows) == [f"{kind}{n}" for kind in ("long", "short") for n in range(3)]
    kernels = found[found.category == "kernel"].set_index("name")
    for number in range(3):
        assert kernels.parent[f"long{number}"].startswith(f"GPU {number}")
        assert kernels.estimate[f"long{number}"] == "measured during this call"
        assert "class's estimate" in kernels.estimate[f"short{number}"]
    assert counters[counters.name == "Measured power"].parent.nunique() == 3
    assert "unclosed_ranges" in codes(result)
    assert listed(found[found.category == "warning"], "track", "name") == sorted(
        (caveat.code, caveat.message) for caveat in result.warnings
    )


def test_a_trace_alone_projects_a_region_onto_each_gpu_that_it_used():
    trace = Nsys(1.0, gpus=(0, 1)).range("step 1", 0.1, 0.2).range("inner", 0.1, 0.11)
    trace.kernel("a", 0.3, 0.4, launch=0.105).kernel("b", 0.5, 0.7, launch=0.15, device=1)
    tracemerge.merge(trace.write(), output="out")
    with parsed(TRACE) as query:
        found = slices(query)
    regions = found[found.category == "gpu_region"].fillna({"summed_over_gpus": 1})
    assert listed(
        regions.assign(gpu=regions.parent.str[:5]), "gpu", "depth", "name", "ts", "dur", "summed_over_gpus"
    ) == [
        ("GPU 0", 0, "step 1", EPOCH_NS + ns(0.3), ns(0.1), 2),
        ("GPU 0", 1, "inner", EPOCH_NS + ns(0.3), ns(0.1), 1),
        ("GPU 1", 0, "step 1", EPOCH_NS + ns(0.5), ns(0.2), 2),
    ]
    assert found.energy_j.isna().all()


def test_a_recording_alone_gives_its_counters():
    times = np.arange(100) * 0.02
    series = {(0, "power_sample"): (times, 100 + times), (0, "activity_sm"): (times, times / 2)}
    tracemerge.merge(write_recording(series), output="out")
    with parsed(TRACE) as query:
        counters = pd.DataFrame(query(COUNTERS))
    assert counters[counters.name == "activity_sm"].value.tolist() == pytest.approx(times / 2)
    assert counters[counters.name == "Measured power"].value.tolist()[-99:] == pytest.approx(100 + times[1:])
