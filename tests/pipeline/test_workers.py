"""--jobs."""

import os
import signal
import subprocess
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest

import tracemerge
from tests.support import COMMAND, environment, row, run
from tests.support.fleet import job, joules
from tests.support.folders import executable
from tests.support.processes import is_running, until
from tests.support.results import assert_same
from tracemerge.model.errors import TracemergeError
from tracemerge.pipeline import pools
from tracemerge.pipeline.pools import DIED, Task, run_tasks


def test_processes_give_the_result_of_one():
    job(4)
    run("merge", "job", "-o", "two", "--jobs", 2)
    tracemerge.merge("job", output="one", jobs=1)
    one, two = map(tracemerge.load, ("one", "two"))
    assert_same(one, two)
    assert row(two.kernels, "k")["energy_j"] == pytest.approx(joules(0, 1, 2, 3), rel=0.01)


def test_one_host_starts_no_process(monkeypatch):
    monkeypatch.delattr(pools, "_Worker")
    assert len(tracemerge.merge(*job(1), jobs=8).kernels) == 1


def test_the_budget_limits_the_processes_and_a_death_costs_one_task():
    gigabyte = 1 << 30
    with closing(pools.Workers(jobs=2, budget=3 * gigabyte)) as pool:
        for each, processes in ((9 * gigabyte, 1), (2 * gigabyte, 1), (gigabyte, 2)):
            assert len(set(dict(pool.run([Task(os.getpid, each)] * 4)).values())) == processes
        dies = partial(signal.raise_signal, signal.SIGKILL)
        dies_once = partial(exec, "import os\nif not os.path.exists('died'): os.mkdir('died'); os._exit(1)", {})
        tasks = [Task(work, 0) for work in (dies_once, dies, partial(abs, -2))]
        assert dict(run_tasks(pool, tasks)) == {0: None, 1: DIED, 2: 2}


def test_ctrl_c_leaves_no_output_and_no_process(tmp_path):
    job(3)
    Path("job/slow.nsys-rep").write_bytes(b"NVIDIA Tegra Profiler Report" + bytes(10**5))
    Path("tmp").mkdir()
    executable("bin/nsys", "#!/bin/sh\necho $$ $PPID > pids.new; mv pids.new pids; exec sleep 600\n")
    env = environment(PATH=f"{tmp_path}/bin:{os.environ['PATH']}", TMPDIR=str(tmp_path / "tmp"))
    command = [*COMMAND, "merge", "job", "-o", "out", "--jobs", "2"]
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True, process_group=0) as merge:
        until(lambda: Path("pids").exists() or merge.poll() is not None)
        os.killpg(merge.pid, signal.SIGINT)
        assert "Traceback" not in merge.communicate(timeout=120)[1]  # ends once all who hold the pipe have ended
    nsys, worker = map(int, Path("pids").read_text().split())
    assert merge.returncode == 130
    assert worker != merge.pid
    until(lambda: not is_running(nsys))
    assert not is_running(worker)
    assert not Path("out").exists() and not list(Path("tmp").iterdir())


@pytest.mark.parametrize("options", [{"jobs": 0}, {"jobs": 2, "scheduler": "tcp://127.0.0.1:1"}])
def test_jobs_that_make_no_sense(options):
    with pytest.raises(TracemergeError, match="--jobs"):
        tracemerge.merge(*job(1), **options)
