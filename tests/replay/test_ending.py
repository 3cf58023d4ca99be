"""Runs that end early: by a hang, a fault, a failed restore or a signal."""

import os
import shlex
import signal
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from tests.support import COMMAND, environment
from tests.support.processes import is_running, until
from tests.support.replay import UNTIL_LET_GO, program, table, trials
from tracemerge.replay.file import metadata

PAIR = ("hot:600:2:0", "mild:300:2:1")


def skipped():
    return metadata(Path("replay.parquet"))["skipped"]


@contextmanager
def running(gpu, *arguments):
    """The command in a process group of its own, as a terminal starts it, even if these tests ignore Ctrl-C."""
    with subprocess.Popen(
        ["env", "--default-signal=INT", *COMMAND, "replay", "--cupti", gpu.cuda, "--", *arguments],
        env=environment(),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@pytest.mark.long
def test_a_hang_ends_the_run_and_the_same_command_goes_on_without_that_kernel(gpu, replay):
    gpu.set(harmless_bursts=2)
    words = ["signal:300:2:2", "flagged:500:2:2"]
    script = f"{shlex.join(program(0, 'bursts=6', *words))} & echo $! > pid; wait; touch went-on"
    done = replay("--", "sh", "-c", script)
    assert (done.status, done.output) == (1, "")
    assert "'flagged' hung when it was repeated" in done.said and "The same command goes on" in done.said
    assert not is_running(int(Path("pid").read_text()))
    before = trials()
    assert before >= 2 and skipped() == {"flagged": "hang"} and "flagged" in gpu.repeated()

    done = replay("--", "sh", "-c", script)
    assert done.status == 0 and "Going on from replay.parquet" in done.said
    assert gpu.repeated() == {"signal"} and trials() > before
    assert done.output == gpu.plain_output(done.output, *words)


def test_after_a_fault_rerun_goes_on_without_that_kernel(gpu, replay):
    words = ["fragile:500:2:0", "plain:300:2:1"]
    done = replay("--rerun", "--seconds", 7, "--", *program(0, UNTIL_LET_GO, *words))
    assert done.status == 0, done.said
    assert done.said.count("'fragile' faulted when it was repeated (CUDA_ERROR_ILLEGAL_ADDRESS)") == 1
    kernels = table()["kernels"]
    assert kernels["fragile"]["note"] == "it faulted when repeated" and kernels["plain"]["trials"]
    assert done.output == gpu.plain_output(done.output, *words)  # of the second run alone


def test_a_fault_in_the_first_trial_is_remembered_and_no_power_is_made_up(gpu, replay):
    done = replay("--", *program(0, UNTIL_LET_GO, "fragile:500:2:0", "all_reduce:300:2:1"))
    assert (done.status, done.output) == (1, "") and "'fragile' faulted" in done.said
    assert skipped() == {"fragile": "fault"} and "Power W" not in done.said


def test_a_program_whose_memory_was_not_restored_is_ended_and_not_run_again(gpu, replay):
    gpu.set(fail="restore")
    script = f"echo run >> runs; exec {shlex.join(program(0, UNTIL_LET_GO, *PAIR))}"
    done = replay("--rerun", "--seconds", 10, "--", "sh", "-c", script)
    assert (done.status, done.output, Path("runs").read_text()) == (1, "", "run\n")
    assert "memory could not be restored" in done.said and "--no-restore" in done.said and "skip" not in done.said


@pytest.mark.long
def test_a_suspension_is_no_hang_and_ctrl_c_keeps_what_was_measured(gpu):
    gpu.set(signal=signal.SIGSTOP.value)
    with running(gpu, *program(0, UNTIL_LET_GO, *PAIR)) as process:
        until(lambda: gpu.get("signal") is None or process.poll() is not None)
        time.sleep(7)  # longer than the watchdog allows a burst
        os.killpg(process.pid, signal.SIGCONT)
        until(lambda: Path("replay.parquet").exists() or process.poll() is not None)
        gpu.set(signal=signal.SIGINT.value)
        said = process.communicate(timeout=120)[1]
    assert process.returncode == -signal.SIGINT and "Wrote replay.parquet" in said and "Traceback" not in said
    assert len(metadata(Path("replay.parquet"))["bursts"]["trial"]) > 0
    assert not skipped() and not table()["complete"]


def test_a_program_that_outlives_ctrl_c_is_left_alone_from_then_on(gpu):
    gpu.set(signal=signal.SIGINT.value)
    with running(gpu, *program(0, "stubborn", UNTIL_LET_GO, *PAIR)) as process:
        output, said = process.communicate(timeout=120)
    assert process.returncode == 0 and output == gpu.plain_output(output, *PAIR), said
    stored = metadata(Path("replay.parquet"))
    assert 1 <= len(stored["bursts"]["trial"]) <= 2 and not stored["complete"]  # each kernel's first order was given


def test_a_process_that_dies_in_a_burst_has_the_kernel_named(gpu, replay):
    gpu.set(signal=signal.SIGKILL.value, signal_alone=1)
    done = replay("--", "sh", "-c", f"{shlex.join(program(0, UNTIL_LET_GO, PAIR[0]))}; exit 9")
    assert done.status == 9 and "died while the kernel 'hot' was repeated" in done.said
    assert skipped() == {"hot": "fault"}
