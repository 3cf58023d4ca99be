import itertools
import os
import random
import sys
import time
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import tracemerge
from tests.support import FIXTURES, codes, simulation
from tests.support.files import Nsys
from tests.support.gpus import Gpus
from tests.support.queue import Queue
from tracemerge.formats.marks import ENV
from tracemerge.study import paired, turns

IDLE_W, BUSY_W, KERNEL_S = 100, 400, 0.005
FLUSH = 0.004, 300  # seconds and watts


@pytest.fixture
def queue(monkeypatch):
    queue = Queue(Gpus(watts=IDLE_W).install(monkeypatch))
    monkeypatch.setitem(sys.modules, "torch", queue.as_torch(FLUSH))
    return queue


def true_j(found):
    """What one call of the usual kernel used. On a busy host the GPU also idles between the turns."""
    return BUSY_W * KERNEL_S + IDLE_W * (found.time_s - KERNEL_S)


def is_near(percent, change):
    """These turns run in real time, so a 95% interval would now and then miss. Twice its width does not."""
    return abs(change.change_percent - percent) <= change.high_percent - change.low_percent


def test_one_calls_energy_lies_within_tight_bounds_and_pytorch_is_waited_for(queue):
    found = tracemerge.measure(lambda: queue.launch(KERNEL_S, BUSY_W), precision=0.03, max_s=120)
    assert found.time_s >= KERNEL_S
    assert found.low_j < true_j(found) < found.high_j
    assert found.high_j - found.low_j <= 2 * 0.03 * found.energy_j
    assert found.energy_j == pytest.approx(found.power_w * found.time_s)
    assert not codes(found)
    assert "J a call (95%: " in str(found) and found.metrics()["energy/high_j"] == found.high_j
    assert ([path.name for path in Path().iterdir()], ENV in os.environ) == ([".gpus"], False)


def test_functions_in_turn_differ_by_what_they_do_more_and_not_from_themselves(queue):
    def base():
        queue.launch(KERNEL_S, BUSY_W)

    found = tracemerge.measure([base, base, lambda: queue.launch(1.1 * KERNEL_S, BUSY_W)], output="kept.parquet")
    same, more = found.differences.itertuples()
    assert is_near(0, same) and is_near(10, more) and more.verdict == "more"
    assert list(found) == ["base 0", "base 1", "lambda 2"]
    assert found["base 0"].energy_j == pytest.approx(true_j(found["base 0"]), rel=0.02)
    assert "lambda 2 against base 0: more, +" in str(found)
    tested = tracemerge.diff(found["base 0"], found["lambda 2"])
    assert (tested.rows.low_j[0], tested.rows.high_j[0], tested.warnings) == (more.low_j, more.high_j, ())
    assert repr(tested).startswith("B uses more energy per call than A on its GPUs: +")
    assert "function 2" in set(tracemerge.merge("kept.parquet", keep=["function"]).regions.name)


class SimulatedGpu:
    """Stands in for the GPU, the clock, the recorder and the markers, so that no load on this host moves a figure."""

    def __init__(self, monkeypatch):
        self.now_s, self._kernels, self._trace = 0.0, [], Nsys(1)
        self._rng = np.random.default_rng(0)
        module, order = import_module("tracemerge.api.measure"), random.Random(0)
        monkeypatch.setattr(module, "record", self._record)
        monkeypatch.setattr(module, "merge", lambda path, **options: tracemerge.merge(path, "marks.sqlite", **options))
        monkeypatch.setattr(turns, "region", self._region)
        monkeypatch.setattr(turns, "time", SimpleNamespace(perf_counter=lambda: self.now_s))
        monkeypatch.setattr(turns, "random", SimpleNamespace(SystemRandom=lambda: order))

    def run(self, seconds, watts):
        self._kernels.append(("kernel", self.now_s, self.now_s + seconds, watts - simulation.IDLE_W, 0))
        self.now_s += seconds

    @contextmanager
    def _region(self, name, wait):
        start_s = self.now_s
        self.now_s += 1e-6
        yield
        self.now_s += 1e-6
        self._trace.range(name, start_s, self.now_s)

    @contextmanager
    def _record(self, path, tags, **options):
        self.now_s, self._kernels, self._trace = 0.2, [], Nsys(1000)
        yield SimpleNamespace(path=path)
        run = simulation.simulate(self._kernels, self.now_s + 0.3, self._rng, noise_w=3)
        run.recording(path, fenced=True, tags={key: str(value) for key, value in tags.items()})
        Path("marks.sqlite").unlink(missing_ok=True)
        self._trace.write("marks.sqlite")


def test_a_difference_of_3_percent_is_found_and_none_between_equal_functions(monkeypatch):
    gpu = SimulatedGpu(monkeypatch)
    functions = [partial(gpu.run, factor * KERNEL_S, BUSY_W) for factor in (1, 1, 1.03)]
    found = tracemerge.measure(functions, wait=lambda: None)
    same, more = found.differences.itertuples()
    assert (same.verdict, more.verdict) == ("cannot tell", "more") and more.low_percent < 3 < more.high_percent
    assert found["function 0"].energy_j == pytest.approx(BUSY_W * KERNEL_S, rel=0.02)


def test_what_is_left_without_the_flush_is_the_functions_own_cost(monkeypatch):
    gpu = SimulatedGpu(monkeypatch)
    kernel, flush = partial(gpu.run, KERNEL_S, BUSY_W), partial(gpu.run, *FLUSH)
    found = tracemerge.measure(kernel, wait=lambda: None, flush_l2=flush, precision=0.05)
    assert (found.energy_j, found.time_s) == pytest.approx((BUSY_W * KERNEL_S, KERNEL_S), rel=0.02)
    assert found.low_j < BUSY_W * KERNEL_S < found.high_j


def test_functions_of_different_power_each_get_their_own(monkeypatch):
    gpu = SimulatedGpu(monkeypatch)
    functions = [partial(gpu.run, KERNEL_S, watts) for watts in (500, 300)]
    found = tracemerge.measure(functions, wait=lambda: None, precision=0.001)
    joules = [found[f"function {at}"].energy_j for at in (0, 1)]
    assert joules == pytest.approx([500 * KERNEL_S, 300 * KERNEL_S], rel=0.02)


def test_the_cost_of_flushing_the_cache_is_taken_off(queue):
    found = tracemerge.measure(lambda: queue.launch(KERNEL_S, BUSY_W), flush_l2=True, precision=0.05)
    assert found.time_s == pytest.approx(KERNEL_S, abs=FLUSH[0] / 3)
    assert found.energy_j == pytest.approx(true_j(found), rel=0.1)  # the flush would add 60%
    hotter = tracemerge.diff(
        found, tracemerge.measure(lambda: queue.launch(KERNEL_S, 1.5 * BUSY_W), max_s=0), output="o"
    )
    assert is_near(50, hotter.rows.iloc[0]) and codes(hotter)[0] == "spread_unknown"
    assert f" {FLUSH[1]}\n" in Path(".gpus/0/power").read_text()


def test_a_function_that_the_host_bounds_is_named(queue):
    functions = {"<slow> host": lambda: time.sleep(0.002), "busy": lambda: queue.launch(KERNEL_S, BUSY_W)}
    found = tracemerge.measure(functions, max_s=0)
    assert "host_bound" in codes(found["<slow> host"]) and "host_bound" not in codes(found["busy"])
    assert "the work of &lt;slow&gt; host as fast as" in found._repr_html_()


def test_power_that_wanders_widens_the_bounds_and_a_longer_try_is_made(queue):
    levels = itertools.cycle([250] * 40 + [550] * 40)
    found = tracemerge.measure(lambda: queue.launch(KERNEL_S, next(levels)), max_s=14)
    assert found.calls > 1.5 * 1.5 / KERNEL_S
    assert found.high_j - found.low_j > 0.1 * found.energy_j
    assert "imprecise" in codes(found)


@pytest.mark.parametrize("spread", [0.003, 0.01, 0.02, 0.04])
def test_stopping_when_precise_rarely_finds_a_difference_where_there_is_none(spread):
    rng, wrong = np.random.default_rng(0), 0
    for _ in range(2000):
        schedule = paired.first_schedule([KERNEL_S] * 2)
        for _ in range(4):
            change = paired.CallCost(rng.normal(0, spread * 2**0.5, schedule.rounds), 0, 0, 0, 0, None)
            if change.half_width_j(1) <= 0.02:
                break
            schedule = paired.next_schedule(schedule, is_unsettled=False)
        wrong += abs(change.energy_j) > change.half_width_j(1)
    print(f"turns that vary by {spread:.1%}: a difference in {wrong / 2000:.1%}")
    assert wrong <= 0.06 * 2000


@pytest.mark.parametrize(("name", "right", "verdict"), [("more", 100 / 33, "more"), ("same-at-cap", 0, "cannot tell")])
def test_real_turns_give_the_right_difference(name, right, verdict):
    result = tracemerge.merge(FIXTURES / "turns" / f"{name}.parquet", keep=["^function ", "^round "])
    a, b = paired.call_costs(result, list(map(int, result.about["tags"]["calls"].split(","))), settle_s=0.25)
    row = paired.difference([a], [b]).rows.iloc[0]
    assert row.verdict == verdict and row.low_percent < right < row.high_percent
    assert bool((b - a).unsettled_j) == ("power_cap" in codes(result))


def test_what_it_cannot_know_is_said(monkeypatch):
    Gpus(count=2, watts=IDLE_W).install(monkeypatch)
    found = tracemerge.measure(lambda: time.sleep(0.01), max_s=0)
    assert found.power_w == pytest.approx(2 * IDLE_W, rel=0.01)
    assert {"no_wait", "several_sensors"} <= set(codes(found))


def test_the_callables_error_ends_the_recording(monkeypatch):
    Gpus().install(monkeypatch)
    with pytest.raises(ZeroDivisionError):
        tracemerge.measure(lambda: 1 / (ENV not in os.environ))
    assert ENV not in os.environ


def test_a_result_in_place_of_a_callable_is_refused():
    with pytest.raises(tracemerge.TracemergeError, match="something to call"):
        tracemerge.measure(3)
    with pytest.raises(tracemerge.TracemergeError, match="something to call"):
        tracemerge.measure([print, 3])


def test_flushing_needs_a_framework_or_a_function():
    with pytest.raises(tracemerge.TracemergeError, match="Pass a function that flushes"):
        tracemerge.measure(lambda: None, flush_l2=True)
