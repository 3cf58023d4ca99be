"""Recording under a real Slurm, with stand-in GPUs."""

import sys
from pathlib import Path

import pytest

import tracemerge
from tests.support import COMMAND, ROOT, codes
from tests.support.files import uuid
from tests.support.folders import executable, listing
from tests.support.gpus import Gpus
from tests.support.processes import until
from tests.support.reading import read, series
from tests.support.slurm import NODE, cluster
from tracemerge.formats import sweep

RECORD = " ".join([*COMMAND, "record"])
RECORDING = Path("run", f"{NODE}.parquet")


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    with cluster(tmp_path_factory.mktemp("slurm")) as running:
        yield running


def test_ranks_that_each_see_their_own_gpu_share_one_recording(slurm):
    gpus = Gpus(count=3)
    for gpu in range(3):
        gpus.draw(100 * (gpu + 1), gpu)
    Path("app.py").write_text(
        "import os, time, tracemerge\n"
        "with tracemerge.region('abc'[int(os.environ['SLURM_PROCID'])]):\n    time.sleep(0.5)\n"
    )
    rank = f"echo $SLURM_JOB_ID; STAND_IN_ONLY=$SLURM_PROCID exec {RECORD} -o run/ -- {sys.executable} app.py"
    job = slurm.run("srun", "-n3", "sh", "-c", rank, env=gpus.env).stdout.split()[0]
    recording, result = read(RECORDING), tracemerge.merge("run")
    assert (listing("run"), codes(recording), result.about["job"]) == ([RECORDING.name], [], job)
    users = {device.uuid: [recording.processes[pid].rank for pid in device.pids] for device in recording.devices}
    assert users == {uuid(gpu): [gpu] for gpu in range(3)}
    regions = result.regions.sort_values("name")
    assert (regions.energy_j / regions.host_s).tolist() == pytest.approx([100, 200, 300], rel=0.02)


def test_a_lone_recording_rank_waits_only_for_tasks_that_still_run(slurm):
    env, lone = Gpus().env, f'[ "$SLURM_PROCID" != 0 ] || exec {RECORD} --tail 0 -o run/ true'
    assert "Waiting" not in slurm.run("srun", "-n4", "sh", "-c", lone, env=env).stderr
    assert listing("run") == [RECORDING.name]
    late = f"{lone} 2> said; until grep -qs Waiting said; do sleep 0.1; done; exec {RECORD} --tail 0 -o run/ true"
    slurm.run("srun", "-n2", "sh", "-c", late.replace("run/", "late/"), env=env)
    assert sorted(process.rank for process in read(Path("late", RECORDING.name)).processes.values()) == [0, 1]


def test_the_batch_script_marks_the_job(slurm):
    mark = " ".join([*COMMAND, "mark", "--job", "run/"])
    script = f"{mark} start solve && srun {RECORD} -o run/ sleep 1 && {mark} stop"
    assert slurm.outcome(slurm.submit("--wrap", script, env=Gpus().env)) == "COMPLETED"
    result = tracemerge.merge("run")
    assert list(result.regions.name) == ["solve"]
    assert result.regions.energy_j[0] == pytest.approx(result.sensors.measured_j[0], rel=0.02)


def run_example(slurm, name, gpus):
    """Run a batch script with two ranks that each see one GPU, and a stand-in for the profiler and the program."""
    example = (ROOT / "examples/cluster" / name).read_text().replace("--gpus-per-task=1", "")  # it has no GPU plugin
    executable("job.sh", example)
    executable("prolog", "#!/bin/sh\necho export STAND_IN_ONLY=$SLURM_PROCID\n")
    for tool in "nsys", "rocprofv3":
        executable(f"bin/{tool}", f'#!/bin/sh\nexec {sys.executable} -m tests.support.job_profiler {tool} "$@"\n')
    path = f"{Path('bin').absolute()}:{Path(sys.executable).parent}:/usr/bin:/bin"
    env = gpus.env | {"PATH": path, "SLURM_TASK_PROLOG": str(Path("prolog").absolute())}
    job = slurm.submit("--nodes=1", "--ntasks-per-node=2", "job.sh", "./app", env=env)
    assert slurm.outcome(job) == "COMPLETED", Path("job.log").read_text()
    result = tracemerge.load(f"run-{job}.merged")
    assert "Warning" not in Path("job.log").read_text()
    return dict(zip(result.kernels.name, result.kernels.energy_j, strict=True))


def test_the_batch_script_for_nvidia(slurm):
    found = run_example(slurm, "nvidia.sh", Gpus(count=2))
    assert found == pytest.approx({"kernel0": 0.5 * 300, "kernel1": 0.5 * 500}, rel=0.03)


def test_the_batch_script_for_the_two_dies_of_an_mi250x(slurm):
    gpus = Gpus(count=2, vendor="amd", name="AMD Instinct MI250X", power_key="average")
    gpus.set(1, power_key="zero")
    found = run_example(slurm, "amd.sh", gpus)
    assert found == pytest.approx({"kernel0": 0.5 * 250, "kernel1": 0.5 * 450}, rel=0.03)  # each has half of idle


@pytest.mark.long
def test_a_time_limit_leaves_a_whole_recording(slurm):
    program = "sh -c 'touch started; exec sleep 600'"
    job = slurm.submit("--time=10", "--wrap", f"srun {RECORD} -o run/ -- {program}", env=Gpus().env)
    until(Path("started").exists)
    slurm.run("scontrol", "update", f"JobId={job}", "EndTime=now+1seconds")  # a limit is a minute at least
    assert slurm.outcome(job) == "TIMEOUT"
    recording = read(RECORDING)
    assert (RECORDING.read_bytes()[:4], codes(recording)) == (b"PAR1", ["run_failed"])
    assert series(recording, "power_sample")[0][-1] > recording.about["runs"][0][1]


@pytest.mark.long
def test_the_sweep_example_stops_on_slurms_warning_and_resumes(slurm):
    # Debian's Slurm has no GPU plugin, so the job asks for no GPUs and the clock is within both settings.
    example = (ROOT / "examples/sweep/slurm.sh").read_text().replace("--gpus-per-node=4", "")
    executable("job.sh", example.replace("900,1110,1305,1410", "900,1410 --rounds 1 --warm-up 0 --cool-down 0"))
    executable(
        "app",
        "#!/bin/sh\nif [ -e first ] && [ ! -e second ]; then touch second; exec sleep 600; fi\ntouch first; sleep 1\n",
    )
    env, folder = (
        Gpus(clock_mhz=900).env | {"PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin"},
        Path("sweep-1-nodes"),
    )
    arguments = ("--nodes=1", "--ntasks-per-node=1", "job.sh", "./app")
    job = slurm.submit(*arguments, env=env)
    until(lambda: Path("second").exists() or not slurm.run("squeue", "--noheader", "--jobs", job).stdout)
    slurm.run("scancel", "--batch", "--signal=TERM", job, check=False)
    slurm.outcome(job)
    assert [run.state for run in sweep.load(folder).runs] == ["done", "waiting"], Path("job.log").read_text()
    assert slurm.outcome(slurm.submit(*arguments, env=env)) == "COMPLETED", Path("job.log").read_text()
    assert sorted((run.value, run.state) for run in sweep.load(folder).runs) == [("1410", "done"), ("900", "done")]
    assert Path("sweep-1-nodes.compared/compare.json").exists()
