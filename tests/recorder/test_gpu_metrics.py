"""The list and the refusals are worded as in Nsight Systems' guide and in its users' reports."""

import os
from pathlib import Path

import pytest

import tracemerge
from tests.support import codes, nsys, refusal, run
from tests.support.gpus import Gpus
from tracemerge.recorder import gpu_metrics

BUSES = [f"0000:0{number}:00.0" for number in (1, 2, 3)]
LISTING = """Possible --gpu-metrics-devices values are:
\t0: Hopper GH100 | NVIDIA H100 80GB HBM3 PCI[0000:02:00.0]
\t1: Hopper GH100 | NVIDIA H100 80GB HBM3 PCI[0000:01:00.0]
\tall: Select all supported GPUs
Some GPUs are not supported:
\t2: Hopper GH100 | NVIDIA H100 80GB HBM3 PCI[0000:03:00.0] - Already under profiling
"""
NO_RIGHTS = "Insufficient privilege, see https://developer.nvidia.com/ERR_NVGPUCTRPERM"
RECORD = ("record", "--profile", "nsys", "--gpu-metrics", "--")


@pytest.fixture(autouse=True)
def installed(monkeypatch):
    monkeypatch.setenv("PATH", nsys.install()["PATH"])
    Path("nsys.help").write_text("--gpu-metrics-devices=")
    Path("nsys.gpus").write_text(LISTING)


@pytest.mark.parametrize("flag", ["--gpu-metrics-devices", "--gpu-metrics-device"])
def test_the_gpus_that_the_program_sees_are_sampled_by_this_nsys_s_flag_and_numbers(flag):
    gpus = Gpus(count=3)
    Path("nsys.help").write_text(f"{flag}=")
    done = run(*RECORD, *gpus.load(300, 0.3), env=gpus.env | {"CUDA_VISIBLE_DEVICES": "0"})
    (options,) = nsys.calls()
    assert (options[flag], options["--gpu-metrics-frequency"]) == ("1", "20000")
    assert "cannot sample" not in done.stderr


@pytest.mark.parametrize("file", ["nsys.gpus", "nsys.refusal"])
def test_without_the_permission_the_run_is_traced_all_the_same(file, monkeypatch):
    gpus, said = Gpus().install(monkeypatch), []
    Path(file).write_text(f"None of the installed GPUs are supported:\n\tH100 PCI[0000:01:00.0] - {NO_RIGHTS}")
    done = tracemerge.record_command(gpus.load(300, 0.3), profile="nsys", gpu_metrics=True, say=said.append)
    assert (done.exit_code, done.problems, list(done.report.kernels.name)) == (0, (), ["stencil"])
    assert sum("NVreg_RestrictProfilingToAdminUsers=0" in line for line in said) == 1
    assert "no_activity" in codes(done.report) and "--gpu-metrics-frequency" not in nsys.calls()[0]


def test_each_gpu_is_sampled_by_one_rank(monkeypatch):
    monkeypatch.setattr(os, "getuid", os.getpid)  # apart from tests that run at the same time
    with gpu_metrics.sampling(BUSES[:1]) as first, gpu_metrics.sampling(BUSES) as second:
        assert (first.options[1], first.problem, second.options[1]) == ("1", None, "0")
        assert BUSES[2] in second.problem and "dcgmi profile --pause" in second.problem
        with gpu_metrics.sampling(BUSES) as third:
            assert third == ((), None)
    with gpu_metrics.sampling(BUSES[:2]) as later:
        assert later.options[1] == "1,0"


def test_metrics_need_nsys():
    assert "--profile nsys" in refusal("record", "--gpu-metrics", "true", env=Gpus().env)
