import os
import subprocess
from pathlib import Path

import pytest

from tests.support import COMMAND, environment
from tests.support.folders import executable
from tests.support.gpus import Gpus
from tracemerge.recorder import profilers

HOST = os.uname().nodename


@pytest.mark.parametrize(
    ("command", "written"),
    [
        ("nsys profile ./app -o other", "report3.nsys-rep"),
        ("nsys profile -t cuda,nvtx --export sqlite -f true -o run ./app", "run.sqlite"),
        ("/opt/bin/nsys profile --output=a[1].nsys-rep --export=json,sqlite ./app", "a[1].sqlite"),
        ("nsys profile --stats=true -orun ./app", "run.sqlite"),
        ("nsys profile -o %h-%q{JOB}-%p-100%% ./app", f"{HOST}-77-1234-100%.nsys-rep"),
        ("mpirun -n 2 nsys profile -o r%q{SET_BY_MPIRUN} ./app", "r0.nsys-rep"),
        ("rocprofv3 --kernel-trace --output-format csv -d out -- ./app -d 3", "out/node/1_kernel_trace.csv"),
        ("rocprofv3 --kernel-trace -- ./app", f"{HOST}/1_results.db"),
        ("rocprof-sys-run -- ./app", "rocprofsys-app-output/today/perfetto-trace-1.proto"),
        ("rocprof-sys-run -- ./app", "rocprofsys-app-output/today/perfetto-trace-1.pftrace"),
        ("rocprof-sys-run -o out -- ./app", "out/merged.pftrace"),
        ("rocprof-sys-run -o out -- ./app", "out/rocpd-1.db"),
        ("rocsys -- ./app", "rocprofsys-app-output/today/rocpd-1.db"),
        ("rocsys profile -o out -- ./app", "out/rocpd-1.db"),
        ("rocprofv3 --kernel-trace -- ./app", f"{HOST}/1_kernel_trace.csv"),
    ],
)
def test_the_trace_that_a_command_writes_is_found(command, written, monkeypatch):
    monkeypatch.setenv("JOB", "77")
    Path("report1.nsys-rep").touch()
    expected = profilers.ExpectedTraces.matching(profilers.patterns_of(command.split()))
    Path(written).parent.mkdir(parents=True, exist_ok=True)
    for name in written, "other.nsys-rep", "other.sqlite":
        Path(name).touch()
    assert expected.written() == [Path(written)]


def test_of_several_forms_of_one_trace_the_database_is_taken():
    expected = profilers.ExpectedTraces.matching(profilers.patterns_in("rocprof-sys", Path()))
    for name in "rocpd-1.db", "perfetto-trace-1.pftrace", "merged.pftrace":
        Path(name).touch()
    assert expected.written() == [Path("rocpd-1.db")]


def test_an_older_trace_is_not_taken_for_this_runs():
    Path("run.nsys-rep").touch()
    assert (
        profilers.ExpectedTraces.matching(profilers.patterns_of(["nsys", "profile", "-o", "run", "./app"])).written()
        == []
    )


def test_a_launcher_whose_arguments_hold_nsys_does_not_name_the_trace_twice():
    executable("nsys", "#!/bin/sh\ntouch run.sqlite\n")
    profiled = ["./nsys", "profile", "--export", "sqlite", "-o", "run", "./app"]
    command = ["timeout", "300", *COMMAND, "record", "--tail", "0", "--", *profiled]
    said = subprocess.run(command, env=environment(**Gpus().env), capture_output=True, text=True, check=True).stderr
    assert "Next:" in said and said.endswith(" tracemerge merge run.sqlite power.parquet\n")


@pytest.mark.parametrize("profiler", profilers.PROGRAMS)
def test_a_wrapped_command_is_recognised_and_ends_with_the_program(profiler):
    command, variables = profilers.wrap(profiler, ["./app", "-n"], Path("traces"), "7")
    assert (profilers.named_in(command), command[-2:]) == (profiler, ["./app", "-n"])
    assert "traces/7" in [*command, *variables.values()]
    assert profilers.named_in(["./app", "profile"]) is None
