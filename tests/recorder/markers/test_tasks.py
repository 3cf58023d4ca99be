"""Regions in asyncio tasks. The markers' clock is set by the tests, so the right joules are exact."""

import asyncio
import os
import threading
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import tracemerge
from tests.support import codes, row
from tests.support.files import EPOCH_NS, Nsys, ns, write_recording
from tracemerge.formats import recording
from tracemerge.recorder import markers


class Clock:
    """Tasks wait for a time, and the earliest goes on when all are waiting."""

    def __init__(self):
        self.seconds, self.ticks, self.waiting = 0, 0, []

    def time_ns(self):
        self.ticks += 1
        return EPOCH_NS + ns(self.seconds) + self.ticks

    async def until(self, seconds):
        self.waiting.append(seconds)
        while self.seconds < seconds:
            for _ in range(20):
                await asyncio.sleep(0)
            self.seconds = min(self.waiting)
        self.waiting.remove(seconds)


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr("tracemerge.recorder.markers.regions.time_ns", clock.time_ns)
    return clock


@contextmanager
def recorded():
    """Write power.parquet, with a steady 100 W and the block's markers."""
    markers.activate("marks")
    try:
        yield
    finally:
        markers.deactivate()
    path = write_recording({(0, "power_sample"): (np.arange(-1, 10, 0.02), 100)}, runs=[], warnings=[])
    about, readings = recording.footer(path), pq.read_table(path)
    recording.write(path, about, [readings], recording._marks(Path("marks"), about))


def by_path(result, column="energy_j"):
    return dict(zip(result.regions.path.map("/".join), result.regions[column], strict=True))


def test_equal_requests_cost_the_same(clock):
    async def request(name):
        with tracemerge.region(name):
            await clock.until(4)

    async def serve():
        await asyncio.gather(*map(request, "abcd"))

    with recorded():
        asyncio.run(serve())
    result = tracemerge.merge("power.parquet", output="out")
    assert by_path(result) == pytest.approx(dict.fromkeys("abcd", 100), rel=0.001)
    assert "crossing_ranges" not in codes(result)


def test_a_task_lies_in_the_region_that_created_it_and_shares_only_with_other_leaves(clock):
    part = tracemerge.region("part")  # one object in several tasks

    async def work(region, start, end):
        await clock.until(start)
        with region:
            await clock.until(end)

    @tracemerge.region("first")
    async def first():
        await asyncio.gather(work(part, 2, 4), work(part, 3, 5))

    async def serve():
        await clock.until(1)
        others = asyncio.gather(first(), work(tracemerge.region("second"), 4, 7))
        with tracemerge.region("third"):  # opened after they were created, so it does not hold them
            await clock.until(2)
        await others
        await clock.until(8)

    with recorded(), tracemerge.region("serve"):
        asyncio.run(serve())
    result = tracemerge.merge("power.parquet")
    own = {"serve": 200, "serve/first": 50, "serve/first/part": 250, "serve/second": 250, "serve/third": 50}
    assert by_path(result, "self_j") == pytest.approx(own, rel=0.001)
    assert by_path(result, "host_s")["serve/first/part"] == pytest.approx(4)


@pytest.mark.parametrize("launch", [1.05, 2.5])
def test_a_launch_is_certain_only_in_a_region_that_no_other_task_interrupts(clock, launch):
    async def request(name, start):
        await clock.until(start)
        with tracemerge.region(name):
            with tracemerge.region("launch"):
                clock.seconds += 0.1
            await clock.until(start + 3)

    async def serve():
        await asyncio.gather(request("a", 0.5), request("b", 1))

    with recorded():
        asyncio.run(serve())
    trace = Nsys(5).kernel("k", 3, 4, launch, os.getpid(), threading.get_native_id()).write()
    result = tracemerge.merge(trace, "power.parquet")
    expected = {"a": 0, "a/launch": 0, "b": 100, "b/launch": 100 * (launch < 2)}
    assert by_path(result) == pytest.approx(expected, rel=0.01)
    assert ("overlapping_tasks" in codes(result)) == (launch > 2)
    assert (row(result.regions, "a")["high_j"] > 99) == (launch > 2)
