"""With no trace, the figures are those of the program's GPUs. GPU n draws 100 * 2**n W, so a total names its GPUs."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import tracemerge
from tests.support import codes, said
from tests.support.attribution import merged
from tests.support.captures import aligned, gpu, power, program, ranges, trace
from tests.support.files import EPOCH_NS, ns, uuid
from tests.support.gpus import Gpus
from tracemerge.model.capture import Process
from tracemerge.report.result import page
from tracemerge.totals.headline import run_totals

RUN = program()
EARLIER, LATER = (-0.2, 8), (2, 6)
OWN, OTHER = Process("python", own=True), Process("train.py")


def recording(on_gpus, known=None, visible=None, command=("app",), noted=(), old=False, **about):
    """`on_gpus` gives each GPU's processes, with when each was there. Process 5 is the one that `record` started."""
    noise = np.random.default_rng(0).normal(0, 0.1, len(RUN.times))
    runs = [replace(RUN, readings=100 * 2**number + noise) for number in range(len(on_gpus))]
    devices = [
        gpu(
            number,
            pids=(*visits, *([5] if number in noted else [])),
            seen=None if old else tuple((pid, *(EPOCH_NS + ns(times)).tolist()) for pid, times in visits.items()),
        )
        for number, visits in enumerate(on_gpus)
    ]
    processes = {5: Process("app", None, visible, own=not old, started=not old), **(known or {})}
    about |= {"runs": [[EPOCH_NS, EPOCH_NS + ns(8)]], "command": list(command)}
    return power(*runs, devices=devices, processes=processes, about=about)


@pytest.mark.parametrize(
    ("options", "watts", "warned"),
    [
        ({"on_gpus": [{}, {}, {}]}, 700, []),
        ({"on_gpus": [{}, {9: EARLIER}, {}], "visible": "0,2"}, 500, ["other_gpus"]),
        ({"on_gpus": [{}, {9: LATER}], "visible": uuid(0), "noted": [0]}, 100, ["other_gpus"]),
        ({"on_gpus": [{}, {9: EARLIER}], "visible": "0", "old": True}, 100, ["other_gpus"]),
        ({"on_gpus": [{7: LATER}, {9: LATER}, {}], "known": {7: OWN, 9: OTHER}}, 100, ["other_gpus"]),
        ({"on_gpus": [{}, {7: LATER}], "known": {7: OWN}, "visible": "0", "noted": [0]}, 200, ["other_gpus"]),
        # In a container, no process can be looked up.
        ({"on_gpus": [{9: EARLIER}, {8: LATER}, {}]}, 200, ["other_gpus"]),
        ({"on_gpus": [{}, {8: EARLIER}], "command": ()}, 200, ["other_gpus"]),
        (
            {"on_gpus": [{}, {8: LATER}], "visible": "0", "command": ("env", "CUDA_VISIBLE_DEVICES=1")},
            200,
            ["other_gpus"],
        ),
        ({"on_gpus": [{}, {9: EARLIER}], "visible": "0", "chosen": True}, 300, []),
        ({"on_gpus": [{}, {}], "visible": "MIG-1234"}, 300, []),
        ({"on_gpus": [{9: EARLIER}, {}], "visible": ""}, 300, ["other_process"]),  # a server's client
        ({"on_gpus": [{7: LATER, 9: LATER}], "known": {7: OWN, 9: OTHER}}, 100, ["other_process"]),
        ({"on_gpus": [{7: LATER, 9: (-5, -1)}], "known": {7: OWN, 9: OTHER}}, 100, []),
        ({"on_gpus": [{7: LATER, 9: EARLIER}], "known": {7: OWN, 9: Process("nv-hostengine")}}, 100, []),
    ],
)
def test_which_gpus_count(options, watts, warned):
    result = merged(recording(**options))
    assert (run_totals(result).total_j, codes(result)) == (pytest.approx(8 * watts, rel=1e-3), warned)
    assert len(result.sensors) == len(options["on_gpus"])


def test_a_shared_total_says_so():
    shared, alone = (merged(recording([{7: LATER} | other], {7: OWN, 9: OTHER})) for other in ({9: LATER}, {}))
    assert "may include other processes" in page(shared) and "other processes" not in page(alone)


def test_a_region_gets_only_the_program_s_gpus():
    marked = replace(recording([{}, {9: EARLIER}], visible="0"), ranges=ranges(("solve", 1, 7, 6, 6)))
    assert merged(marked).regions.energy_j[0] == pytest.approx(600, rel=0.01)


@pytest.mark.parametrize(
    ("options", "found"),
    [
        ({"on_gpus": [{7: LATER}], "command": (), "noted": [0]}, []),  # a script that records its traced child
        ({"on_gpus": [{7: LATER}], "command": (), "noted": [0], "old": True}, []),
        ({"on_gpus": [{7: LATER, 5: EARLIER}], "command": ()}, ["process 5 (app)"]),
        ({"on_gpus": [{7: LATER, 8: (-9, -1), 9: (12, 15)}]}, []),
        ({"on_gpus": [{7: LATER, 9: (3, 4)}]}, ["process 9 (train.py)"]),
    ],
)
def test_beside_a_trace_a_neighbour_is_one_that_the_driver_showed_during_it(options, found):
    files = trace(RUN), recording(**options, known={7: OWN, 8: OTHER, 9: OTHER})
    assert list(aligned(*files).neighbours.get(uuid(0), ())) == found


def test_the_recorder_tells_its_program_s_children_from_a_neighbour_that_comes_and_goes():
    gpus = Gpus(count=3)
    gpus.set(1, power="0 600")
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as neighbour:
        child = "sh -c 'echo $$ > .gpus/0/pids; sleep 2.5'"
        gpus.record(
            "sh", "-c", f"env -i {child} & echo {neighbour.pid} > .gpus/1/pids; sleep 1.3; : > .gpus/1/pids; wait"
        )
        neighbour.communicate(b"\n")
    result = tracemerge.merge("power.parquet")
    totals = run_totals(result)
    assert totals.total_j / totals.time_s == pytest.approx(100, rel=0.01)
    assert "did not use GPU 1" in said(result, "other_gpus")[0]
