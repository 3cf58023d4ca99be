"""Whole replays of real processes, in real time. test_supervising.py judges the powers, on a clock of its own."""

import json
import shlex
import sys
from pathlib import Path

import pytest

from tests.support import ROOT, row
from tests.support.folders import executable
from tests.support.replay import UNTIL_LET_GO, CudaGpu, program, table, trials
from tracemerge.replay.file import metadata

PAIR = ("hot:600:2:0", "mild:300:2:1")
NSYS = f"""#!{sys.executable}
import os, subprocess, sys, time
sys.path.insert(0, {str(ROOT)!r})
from tests.support.files import Nsys
at, began = sys.argv.index("-o"), time.time()
subprocess.run(sys.argv[at + 2 :], env=os.environ | {{"STAND_IN_KERNEL_LOG": "kernels.txt"}}, check=True)
export = Nsys(time.time() - began, os.uname().nodename, epoch_ns=round(began * 1e9))
in_graphs = "--cuda-graph-trace node" in " ".join(sys.argv[:at])
for name, start, end, grid, block in map(str.split, open("kernels.txt")):
    times = float(start) - began, float(end) - began
    export.kernel(name if in_graphs else "graph", *times, grid=int(grid), block=int(block))
export.write(sys.argv[at + 1] + ".sqlite")
"""


def test_kernels_copies_and_memsets_are_measured_and_a_complete_file_is_kept(gpu, replay):
    kernels = "plain:600:2:0", "memcpy:1000000", "memset:2", "counted:450:2:2"
    done = replay("--seconds", 5, "--stop", "--", *program(10**6, *kernels))
    assert (done.status, done.output) == (0, ""), done.said  # stopped before it could print
    found = table()
    for name in "plain", "memcpy DtoD", "counted":
        assert found["kernels"][name]["trials"] and name in done.said
    assert found["kernels"]["plain"]["power_w"] > found["kernels"]["counted"]["power_w"] > 300
    assert found["complete"] and "memset" in found["kernels"] and "Next:\n  tracemerge merge" in done.said

    kept = Path("replay.parquet").read_bytes()
    again = replay("--", *program(10**6, *kernels))
    assert again.status == 1 and "replay.parquet exists, and holds a replay of" in again.said
    assert "--force" in again.said and Path("replay.parquet").read_bytes() == kept


@pytest.mark.parametrize("way", ["eager", "graph", "threads"])
def test_the_programs_output_is_that_of_a_plain_run(gpu, replay, way):
    words = [way, *PAIR, "variable:400:2:-2"]
    done = replay("--", *program(0, "each", *words))
    assert done.status == 0, done.said
    assert done.output == gpu.plain_output(done.output, *words)
    assert "The program ended before replay had enough" in done.said and not table()["complete"]
    assert {name for name, kernel in table()["kernels"].items() if kernel["trials"]} == {"hot", "mild", "variable"}


def test_a_graphs_first_kernel_is_repeated_although_nothing_precedes_it_there(gpu, replay):
    """A step of 20 ms is as long as a model's, whose orders would expire while they waited for a predecessor."""
    done = replay("--seconds", 10, "--", *program(0, "graph", "each", "first:500:10:0", "second:300:10:1"))
    assert done.status == 0 and table()["kernels"]["first"]["trials"], done.said


def test_without_restoring_the_output_differs_and_what_could_wait_is_still_never_launched(gpu, replay):
    words = ["graph", "ncclAllReduce:500:2:1", "polls_host:500:2:-1", "small_gather:300:2:0"]
    done = replay("--no-restore", "--", *program(0, "bursts=4", *words))
    assert done.status == 0 and "Do not use this run's outputs" in done.said
    assert gpu.repeated() == {"small_gather"}
    cells = zip(done.output.split()[1:], gpu.plain_output(done.output, *words).split()[1:], strict=True)
    assert [number for number, (own, plain) in enumerate(cells, -2) if own != plain] == [0]
    kernels = table()["kernels"]
    assert "communicates" in kernels["ncclAllReduce"]["note"] and "memory of the host" in kernels["polls_host"]["note"]


def test_a_short_program_is_run_again_until_the_time_is_spent(gpu, replay):
    done = replay("--seconds", 6, "--rerun", "--", *program(0, "bursts=1", *PAIR))
    assert done.status == 0, done.said
    runs = len(done.output.splitlines())
    assert runs > 1 and done.said.count("Running the program again") == runs - 1
    assert trials() > 1 and table()["complete"] and table()["spent_s"] >= 6


def test_a_later_process_on_another_gpu_does_not_change_what_was_measured(monkeypatch, replay):
    CudaGpu(2).install(monkeypatch)
    first, second = shlex.join(program(0, "bursts=2", *PAIR)), shlex.join(program(1000, "other:200:2:0"))
    done = replay("--", "sh", "-c", f"{first} && CUDA_VISIBLE_DEVICES=1 {second}")
    assert done.status == 0 and len(done.output.splitlines()) == 2, done.said
    assert table()["kernels"]["hot"]["low_w"] > 400 and "other" not in table()["kernels"]


def test_a_process_that_goes_idle_gives_way_to_the_next(gpu, replay):
    first, second = shlex.join(program(0, "lingers", "bursts=1", PAIR[0])), shlex.join(program(0, "bursts=1", PAIR[1]))
    done = replay("--", "sh", "-c", f"{first} & until [ -e idle ]; do sleep 0.1; done; {second}; rm idle; wait")
    assert done.status == 0 and gpu.repeated() == {"hot", "mild"}, done.said


def test_an_unfinished_replay_is_continued_only_on_a_like_gpu(monkeypatch, replay):
    gpus = CudaGpu(4).install(monkeypatch)
    gpus.set(1, name="NVIDIA A100")
    gpus.set(2, cap_w=400)
    executable("app", f"#!/bin/sh\n{shlex.join(program(0, 'bursts=2', *PAIR))}\n")
    app = "./app", "--api-key", "hunter2"
    assert replay("--", *app).status == 0
    kept = Path("replay.parquet").read_bytes()
    assert "hunter2" not in str(metadata(Path("replay.parquet")))
    for number, cause in (1, "not a NVIDIA A100"), (2, "cap of 700 W, not 400 W"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", str(number))
        done = replay("--", *app)
        assert done.status == 1 and cause in done.said and "--force" in done.said
        assert Path("replay.parquet").read_bytes() == kept

    monkeypatch.setenv("STAND_IN_ONLY", "3")  # as on another node, where the program fails at once
    executable("app", "#!/bin/sh\nexit 3\n")
    done = replay("--", *app)
    assert done.status == 3 and "exited with status 3" in done.said
    assert Path("replay.parquet").read_bytes() == kept


@pytest.mark.long
def test_record_traces_replays_and_merges_in_one_go(gpu, monkeypatch):
    executable("bin/nsys", NSYS)
    monkeypatch.setenv("PATH", str(Path("bin").absolute()), prepend=":")
    done = gpu.record("--profile", "nsys", "--replay", "--", *program(500, "graph", "bursts=8", *PAIR))
    assert len(done.stdout.splitlines()) == 2, done.stderr  # the program's, from each of its runs
    assert trials("power.replay.parquet") >= 8
    kernels = json.loads(Path("power.merged/summary.json").read_text())["kernels"]
    for name, watts in ("hot", 600), ("mild", 300):
        kernel = row(kernels, name)
        assert kernel["resolved_by"] == "replay", done.stderr
        assert kernel["energy_j"] == pytest.approx(watts * 2e-3 * 500, rel=0.15)


@pytest.mark.long
def test_long_bursts_give_a_traced_loop_its_induced_energy(gpu, monkeypatch, replay, command):
    gpu.set(after_w=70)
    words = ["tensor:450:2:0", "copy:350:2:1", "gemm:900:1:2"]
    done = replay("--seconds", 6, "--long-bursts", 2, "--", *program(0, UNTIL_LET_GO, *words))
    assert done.status == 0 and done.output == gpu.plain_output(done.output, *words), done.said
    assert table()["complete"] and len(metadata(Path("replay.parquet"))["long_bursts"]["key"]) == 2
    assert "tensor has an after-effect of" in done.said and "copy has" not in done.said, done.said
    assert "After-effect not measured, as the power cap or a change of clock would hide it: gemm" in done.said

    executable("bin/nsys", NSYS)
    monkeypatch.setenv("PATH", str(Path("bin").absolute()), prepend=":")
    gpu.record("--profile", "nsys", "--", *program(500, *words))
    kernels = json.loads(Path("power.merged/summary.json").read_text())["kernels"]
    assert row(kernels, "tensor")["induced_reason"] == "inseparable"
    assert command("merge", "power.trace", "power.parquet", "replay.parquet", "-o", "both").status == 0
    kernels = json.loads(Path("both/summary.json").read_text())["kernels"]
    # Each ran for 1 s, in which it drew the loop's mean after-effect of 28 W.
    for name, induced_j, whole_j in ("tensor", 70 - 28, 450 + 70), ("copy", -28, 350):
        kernel = row(kernels, name)
        assert kernel["induced_low_j"] < induced_j < kernel["induced_high_j"], kernel
        assert kernel["energy_j"] + kernel["induced_j"] == pytest.approx(whole_j, rel=0.05), kernel


@pytest.mark.parametrize(
    ("options", "kernel", "cause"),
    [
        (["--seconds", 1], "plain", "Raise --seconds"),
        (["--seconds", 30], "custom_all_reduce", "None of the program's kernels can be repeated"),
    ],
)
def test_the_reason_is_given_when_replay_ends_with_no_trial(gpu, replay, options, kernel, cause):
    done = replay(*options, "--", *program(0, UNTIL_LET_GO, f"{kernel}:500:2:0"))
    assert done.status == 1 and done.output and "Nothing was measured" in done.said and cause in done.said
    assert not gpu.repeated() and not Path("replay.parquet").exists()
