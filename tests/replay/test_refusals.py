"""Where replay cannot work, it says why and what to do."""

import shlex
import tempfile
from pathlib import Path

import pytest

from tests.support.folders import executable
from tests.support.gpus import Gpus
from tests.support.replay import UNTIL_LET_GO, CudaGpu, program, trials

PAIR = ("hot:600:2:0", "mild:300:2:1")
MARKING = ("--", "touch", "ran")


def assert_refused(done, *words, status=1):
    assert done.status == status and all(word in done.said for word in words), done.said
    assert not Path("replay.parquet").exists() and not Path("ran").exists()


@pytest.mark.parametrize(
    ("settings", "words", "said"),
    [
        ({"free_mib": 10}, PAIR, ["too little memory", "--no-restore"]),
        ({}, ["shared=0", *PAIR], ["memory with another process", "--no-restore"]),
        ({}, ["ncclAllReduce:300:2:2", *PAIR], ["memory with other GPUs", "--no-restore"]),
        ({"fail": "subscribe"}, PAIR, ["CUPTI_ERROR_STAND_IN", "one tool at a time"]),
    ],
    ids=["memory", "shared", "collective", "subscription"],
)
def test_a_program_that_cannot_be_replayed_runs_on_unharmed(gpu, replay, settings, words, said):
    gpu.set(**settings)
    done = replay("--", *program(20, UNTIL_LET_GO, *words))
    assert_refused(done, *said)
    assert done.output == gpu.plain_output(done.output, *words)


def test_no_order_is_served_once_the_program_has_shared_its_memory(gpu, replay):
    done = replay("--", *program(0, UNTIL_LET_GO, "shared=1", *(f"kernel{cell}:400:1:{cell}" for cell in range(6))))
    assert done.status == 1 and "memory with another process" in done.said
    assert len(gpu.repeated()) == trials() == 1


def test_two_processes_on_one_gpu_are_refused(gpu, replay):
    """Holding one leaves the other running, and its power would be taken for the burst's."""
    one = shlex.join(program(0, UNTIL_LET_GO, "plain:400:2:0"))
    done = replay("--seconds", 10, "--", "sh", "-c", f"{one} & {one}; wait")
    assert done.status == 1 and "Several of the program's processes use the same GPU" in done.said
    assert len(done.output.splitlines()) == 2


@pytest.mark.parametrize(
    ("arguments", "status", "said"),
    [
        (["--", "./missing"], 127, ["Cannot run ./missing", "Check its path"]),
        (["--rerun", "--", "sh", "-c", "exit 3"], 3, ["Nothing was measured", "status 3"]),
        (["--rerun", "--", "true"], 1, ["did not start CUDA"]),
        (["--rerun", "--", *program(0)], 1, ["no work on the GPU"]),
        (["--rerun", "--", *program(20, *PAIR)], 1, ["before its work was steady", "more steps"]),
        (["--start-after", 1000, "--", *program(20, *PAIR)], 1, ["Lower --start-after"]),
    ],
    ids=["missing", "fails", "no CUDA", "no kernels", "short", "late"],
)
def test_a_program_that_gives_nothing_to_measure(gpu, replay, arguments, status, said):
    assert_refused(replay(*arguments), *said, status=status)


@pytest.mark.parametrize(
    ("arguments", "variables", "said"),
    [
        ([], {}, ["needs a program"]),
        (["--seconds", "nan", *MARKING], {}, ["--seconds takes 1 or more"]),
        (["--start-after", -1, *MARKING], {}, ["--start-after 0 or more"]),
        (["-o", "absent/replay.parquet", *MARKING], {}, ["Cannot write absent/replay.parquet", "-o"]),
        (["-o", ".", *MARKING], {}, ["Cannot write ."]),
        (["--cupti", "absent", *MARKING], {}, ["no libcupti.so in absent", "pip install nvidia-cuda-cupti"]),
        (["--", "nsys", "profile", "./app"], {}, ["Another profiler is attached (nsys)"]),
        (["--", "/opt/ncu", "./app"], {}, ["Another profiler is attached (/opt/ncu)"]),
        (MARKING, {"CUDA_INJECTION64_PATH": "/opt/tool.so"}, ["Another profiler is attached (/opt/tool.so)"]),
        (MARKING, {"OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, ["tracemerge replay -- mpirun"]),
    ],
)
def test_a_wrong_command_is_refused_before_the_program_runs(gpu, replay, monkeypatch, arguments, variables, said):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert_refused(replay(*arguments), *said)


@pytest.mark.parametrize(("count", "vendor", "said"), [(0, "nvidia", "NVIDIA GPU"), (1, "amd", "rocprofv3")])
def test_a_host_with_no_nvidia_gpu_is_refused(replay, monkeypatch, count, vendor, said):
    Gpus(count, vendor=vendor).install(monkeypatch)
    assert_refused(replay(*MARKING), said)


def test_a_gpu_with_no_sensor_of_its_own_is_refused(gpu, replay):
    gpu.set(uuid_digits="b" * 32)
    assert_refused(replay("--", *program(0, UNTIL_LET_GO, *PAIR)), "no power sensor of its own", "MIG")


def test_a_cupti_that_does_not_load_is_named(monkeypatch, command):
    CudaGpu().install(monkeypatch)
    Path(".cuda/libcupti.so.13").unlink()
    Path("libcupti.so").write_text("not a library")
    done = command("replay", "--cupti", ".", "--", *program(20, *PAIR))
    assert_refused(done, "CUPTI did not load", str(Path("libcupti.so").absolute()), "--cupti")


def test_a_temporary_folder_too_deep_for_a_socket_is_named(gpu, replay, monkeypatch):
    (deep := Path("d" * 120).absolute()).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(deep))
    assert_refused(replay(*MARKING), "socket", "Set TMPDIR")


def test_another_file_is_replaced_only_by_a_forced_replay_that_measured_something(gpu, replay):
    Path("notes").write_text("mine")
    assert_refused(replay("-o", "notes", *MARKING), "notes exists", "--force")
    assert_refused(replay("-o", "notes", "--force", "--", "true"), "Nothing was measured")
    assert Path("notes").read_text() == "mine"
    assert replay("-o", "notes", "--force", "--", *program(0, "bursts=1", *PAIR)).status == 0
    assert trials("notes")


def test_record_refuses_before_its_first_run_what_could_not_be_replayed(gpu, command, monkeypatch):
    assert_refused(command("record", "--replay", *MARKING), "--replay needs --profile nsys")
    monkeypatch.setenv("OMPI_COMM_WORLD_LOCAL_SIZE", "4")
    executable("bin/nsys", "#!/bin/sh\ntouch ran\n")
    monkeypatch.setenv("PATH", str(Path("bin").absolute()), prepend=":")
    assert_refused(command("record", "--profile", "nsys", "--replay", *MARKING), "Replay measures one GPU")


def test_the_library_is_built_once_and_then_needs_no_compiler(gpu, command, monkeypatch):
    built = Path(command("replay", "--build").said.removeprefix("tracemerge: Built ").rstrip(".\n"))
    assert built.read_bytes().startswith(b"\x7fELF")
    monkeypatch.setenv("CC", "absent-cc")
    assert command("replay", "--build").status == 0
    monkeypatch.setenv("XDG_CACHE_HOME", "empty")
    assert_refused(command("replay", *MARKING), "no absent-cc", "`tracemerge replay --build` on a login node")
