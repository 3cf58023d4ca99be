import asyncio
import os
import signal
import subprocess
import threading
import time
from pathlib import Path

import pytest

import tracemerge
from tests.support import codes, environment
from tests.support.markers import counts, holds, marked, python, span
from tracemerge.formats.marks import ENV, read_marks
from tracemerge.recorder import markers


@pytest.fixture
def marks():
    markers.activate("marks")
    yield lambda: read_marks("marks")
    markers.deactivate()


def test_regions_nest_and_carry_their_thread_and_unix_time(marks):
    before = time.time_ns()
    with tracemerge.region("outer"), tracemerge.region("énergie\0\n,"):
        inside = time.time_ns()
    found = marks()
    outer, inner = span(found.ranges, "outer"), span(found.ranges, "énergie \n,")
    assert before <= inner.start_ns <= inside <= inner.end_ns <= time.time_ns()
    assert holds(outer, inner)
    assert (inner.pid, inner.tid, inner.role, inner.device) == (os.getpid(), threading.get_native_id(), "region", -1)
    assert (found.fenced, found.unclosed, found.warnings) == (None, 0, ())


def test_the_wait_is_outside_the_start_and_inside_the_end(marks):
    waits = []
    with tracemerge.region("solve", lambda: waits.append(time.time_ns())):
        pass
    solve = span(marks().ranges, "solve")
    assert waits[0] <= solve.start_ns <= waits[1] <= solve.end_ns
    assert marks().fenced is True


def test_a_decorated_function_keeps_its_name_result_and_errors(marks):
    @tracemerge.region("countdown")
    def countdown(steps):
        return 1 / steps if steps <= 1 else countdown(steps - 1)

    assert (countdown(3), countdown.__name__) == (1, "countdown")
    with pytest.raises(ZeroDivisionError):
        countdown(0)
    assert (counts(marks().ranges), marks().unclosed) == ({"countdown": 4}, 0)


def test_a_decorated_coroutine_lasts_until_it_finishes(marks):
    @tracemerge.region("request")
    async def request():
        await asyncio.sleep(0)
        return time.time_ns()

    async def both():
        return await asyncio.gather(request(), request())

    finished = asyncio.run(both())
    assert (marks().ranges.end_ns >= finished).all()


def test_misuse_is_refused_before_it_can_mark_the_wrong_time():
    with pytest.raises(TypeError, match="needs a name"):
        tracemerge.region(print)
    with pytest.raises(TypeError, match="generator"):
        tracemerge.region("batches")(lambda: (yield))


def test_one_object_may_be_entered_again_and_by_many_threads(marks):
    shared, everyone = tracemerge.region("shared"), threading.Barrier(4)

    def work():
        with shared:
            everyone.wait()
            for _ in range(5000):
                with shared:
                    pass

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert marks().unclosed == 0
    assert marks().ranges.groupby("tid").size().tolist() == [5001] * 4
    for _, spans in marks().ranges.groupby("tid"):
        assert spans.end_ns.iloc[0] == spans.end_ns.max()


def test_names_outlast_their_cache(marks, monkeypatch):
    monkeypatch.setattr("tracemerge.recorder.markers.regions._CACHED_NAMES", 3)
    names = [f"step {number % 7}" for number in range(30)]
    for name in names:
        with tracemerge.region(name):
            pass
    assert marks().ranges.name.tolist() == names


def test_recorders_nest(marks):
    with tracemerge.region("around"):
        markers.activate("inner")
        with tracemerge.region("within"):
            assert os.environ[ENV] == str(Path("inner").absolute())
        markers.deactivate()
    with tracemerge.region("after"):
        assert os.environ[ENV] == str(Path("marks").absolute())
    assert (counts(marks().ranges), marks().unclosed) == ({"around": 1, "after": 1}, 0)
    assert counts(read_marks("inner").ranges) == {"within": 1}


def test_with_no_recorder_nothing_is_loaded_written_or_waited_for():
    program = """
        import sys, tracemerge
        with tracemerge.region("solve", sys.exit):
            print(sorted({"numpy", "pandas", "pyarrow", "typer"} & set(sys.modules)))
    """
    assert subprocess.check_output(python(program), env=environment(), text=True) == "[]\n"
    assert not list(Path().iterdir())


def test_forked_workers_keep_their_marks_though_the_pool_terminates_them():
    found, _ = marked(
        python("""
        import multiprocessing, sys, tracemerge
        @tracemerge.region("task")
        def task(number): pass
        with tracemerge.region("parent"), multiprocessing.get_context("fork").Pool(2) as pool:
            pool.map(task, range(100))
        assert "numpy" not in sys.modules
        """)
    )
    tasks = found.ranges[found.ranges.name == "task"]
    assert (counts(found.ranges), found.unclosed) == ({"parent": 1, "task": 100}, 0)
    assert span(found.ranges, "parent").pid not in tasks.pid.values
    assert (tasks.pid == tasks.tid).all()


def test_a_child_does_not_close_its_parents_region():
    found, _ = marked(
        python("""
        import os, tracemerge
        with tracemerge.region("parent"):
            if os.fork():
                os.wait()
                os._exit(0)
        """)
    )
    assert (counts(found.ranges), found.unclosed) == ({"parent": 1}, 1)


def test_sigkill_loses_nothing_and_the_open_region_lasts_to_the_end():
    program = """
        import os, tracemerge
        with tracemerge.region("train"):
            for _ in range(20_000):
                with tracemerge.region("step"): pass
            os.kill(os.getpid(), 9)
    """
    found, _ = marked(python(program), status=-signal.SIGKILL, until_ns=2**62)
    assert (counts(found.ranges), found.unclosed) == ({"train": 1, "step": 20_000}, 1)
    assert span(found.ranges, "train").end_ns == 2**62
    assert codes(found) == ["unclosed_ranges"]


def test_a_region_left_open_ends_with_its_process():
    found, _ = marked(python("import tracemerge; tracemerge.region('left').__enter__()"), until_ns=2**62)
    assert span(found.ranges, "left").start_ns < span(found.ranges, "left").end_ns < time.time_ns()


def test_running_out_of_room_keeps_what_fitted_and_the_program_goes_on():
    found, done = marked(
        python("""
        import resource, tracemerge
        resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000))
        for _ in range(20_000):
            with tracemerge.region("step"): pass
        """)
    )
    assert done.stderr.count("cannot store markers") == 1
    assert (counts(found.ranges), found.unclosed) == ({"step": 8190}, 0)
    assert codes(found) == ["marks_lost"]
