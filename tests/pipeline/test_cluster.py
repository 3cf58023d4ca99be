"""--scheduler, on a real Dask scheduler with worker processes on the loopback address."""

import gzip
import json
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import dask
import pytest
from distributed import Client

import tracemerge
from tests.support import environment, run, said
from tests.support.fleet import job
from tests.support.results import assert_same
from tracemerge.model.errors import TracemergeError
from tracemerge.pipeline import dask as cluster

# The first task to have written its calls dies before it writes its trace.
DIE_ONCE = """
import os, signal
from tracemerge.export import perfetto
def write_part(*arguments, real=perfetto.write_part):
    try:
        os.mkdir("died")
    except FileExistsError:
        return real(*arguments)
    signal.raise_signal(signal.SIGKILL)
perfetto.write_part = write_part
"""


@contextmanager
def dask_cluster(folder, workers):
    """Its processes have a working directory of their own."""
    file = str(folder / "scheduler.json")
    common = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0", "--scheduler-file", file]
    commands = [["scheduler", "--port", "0"], *[["worker", "--no-nanny", "--nthreads", "1"]] * workers]
    with ExitStack() as stack:
        processes = []
        for command in commands:
            started = subprocess.Popen([sys.executable, "-m", "dask", *command, *common], cwd=folder, env=environment())
            stack.enter_context(started)
            stack.callback(started.kill)
            processes.append(started)
        client = stack.enter_context(Client(scheduler_file=file, set_as_default=False, timeout=120))
        client.wait_for_workers(workers, timeout=240)
        yield client, file, processes


@pytest.mark.long
def test_a_cluster_gives_the_local_result_until_nothing_is_left_of_it(tmp_path_factory, monkeypatch):
    """One cluster goes through every stage, since starting it takes most of the time."""
    job(3)
    Path("job/rank1.sqlite.gz").write_bytes(gzip.compress(Path("job/rank1.sqlite").read_bytes()))
    Path("job/rank1.sqlite").unlink()
    Path("job/cut.sqlite").write_bytes(Path("job/rank0.sqlite").read_bytes()[:5000])
    tracemerge.merge("job", output="local", jobs=1)
    local = tracemerge.load("local")
    assert ": job/cut.sqlite is a damaged" in said(local, "unreadable_file")[0]

    with dask_cluster(tmp_path_factory.mktemp("dask"), workers=2) as (client, file, (scheduler, *workers)):
        run("merge", "job", "-o", "whole", "--scheduler", json.loads(Path(file).read_text())["address"])
        assert_same(local, tracemerge.load("whole"))

        client.run(exec, DIE_ONCE, {})
        tracemerge.merge("job", output="killed", scheduler=file)
        assert len(client.nthreads()) == 1
        assert_same(local, tracemerge.load("killed"))
        client.close()

        with cluster.connect(file, Path("/not/shared")) as pool, pytest.raises(TracemergeError, match="cannot see"):
            list(pool.run([cluster.Task(int, 0)]))
        with (
            monkeypatch.context() as patch,
            pytest.raises(TracemergeError, match=r"has tracemerge .*\+\w{12}, not .*\+0ther"),
        ):
            patch.setattr(cluster, "exact_version", lambda: f"{tracemerge.__version__}+0ther")
            tracemerge.merge("job", output="out", scheduler=file)
        assert not Path("out").exists()

        for worker in workers:
            worker.kill()
            worker.wait()
        with monkeypatch.context() as patch, pytest.raises(TracemergeError, match="has had no worker"):
            patch.setattr(cluster, "NO_WORKER_TIMEOUT_S", 0)
            tracemerge.merge("job", scheduler=file)

        with cluster.connect(file, Path.cwd()) as pool, pytest.raises(TracemergeError, match="that it still runs"):
            scheduler.kill()
            list(pool.run([cluster.Task(int, 0)]))


def test_a_scheduler_that_is_not_there():
    with socket.socket() as deaf, dask.config.set({"distributed.comm.timeouts.connect": "200ms"}):
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(TracemergeError, match="Cannot reach a Dask scheduler"):
            tracemerge.merge(*job(1), scheduler=f"tcp://127.0.0.1:{deaf.getsockname()[1]}")
    with pytest.raises(TracemergeError, match="neither a scheduler file"):
        tracemerge.merge("job", scheduler="gone.json")


def test_without_dask_the_error_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(TracemergeError, match=r"pip install 'tracemerge\[cluster\]'"):
        tracemerge.merge(*job(1), scheduler="scheduler.json")
