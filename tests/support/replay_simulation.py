"""Replay's supervisor on a clock that the test controls: the library, the program and the sensor are all simulated.

The supervisor, its planning and its estimates are the real ones. The program is a process that only sleeps, so that
there is something to end.
"""

import itertools
import os
import signal
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.signal import lfilter

from tests.support.files import EPOCH_NS, uuid, write_recording
from tracemerge.align import align
from tracemerge.model.options import AlignOptions, ReadOptions
from tracemerge.model.replay import Replay
from tracemerge.readers import read_file
from tracemerge.recorder.program import SignalForwarder
from tracemerge.replay.estimate.kernels import kernel_powers
from tracemerge.replay.inject.protocol import ORDER, WORK, Connection, Flag, Order
from tracemerge.replay.measurements import Measurements
from tracemerge.replay.supervisor import Supervisor

IDLE_W = 100.0
_EVICTION = 300, 3e-5  # its watts and seconds


class Kernel(NamedTuple):
    name: str
    watts: float
    seconds: float
    # cached: a warm repeat takes half the time, and a quarter of the energy above idle
    # counted: a repeat finds no work unless its counters are reset.  idle: it never finds any
    # dependent: it is traced from the middle of the kernel before it.  hangs.  Or an outcome with which it is refused
    trait: str = ""
    blocks: int = 1


@dataclass
class Simulation:
    """`steps` gives the kernels that the program launches, one after another."""

    steps: object
    saving_s: float = 0.02  # the time that a trial takes besides its bursts
    noise_w: float = 2
    jitter_s: float = 0  # of the readings' times
    needs_surveys: bool = False
    suspended_s: float = 0  # in the first trial

    now_s: float = 0  # the supervisor's time. The GPU's runs a little ahead
    said: list = field(default_factory=list)
    holds: list = field(default_factory=list)  # the kernel's name and the outcome of each

    def __post_init__(self):
        self._gpu_s, self._orders = 0.3, []
        self._power, self._keys, self._surveyed = [(0.0, IDLE_W)], {}, set()
        self._events = self._run_program()
        self._next = next(self._events)

    # The clock

    def monotonic(self):
        return self.now_s

    def time_ns(self):
        return _ns(self.now_s)

    # The listener, and the socket of its one connection

    def messages(self, timeout_s):
        self.now_s += timeout_s
        if not self._program.running():
            self.connections = []
        while self.connections and self._next[0] <= self.now_s:
            yield self.connections[0], self._next[1]
            self._next = next(self._events)

    def sendall(self, data):
        order = Order(*ORDER.unpack(data))
        if order.flags & (Flag.CANCEL | Flag.FINISH):
            self._orders.clear()
        else:
            self._orders.append(order)

    # The program and the library

    def _event(self, *fields):
        return self._gpu_s, [str(one) for one in fields]

    def _draw(self, watts, seconds):
        if watts != self._power[-1][1]:
            self._power.append((self._gpu_s, watts))
        self._gpu_s += seconds

    def _run_program(self):
        yield self._event("opened")
        yield self._event("device", 0, uuid(0).removeprefix("GPU-").replace("-", ""))
        records, site, flushed_s, earlier_s = [], (0, 0, 0), 0, 0
        for kernel in self.steps:
            shaped = kernel.name, kernel.blocks
            if shaped not in self._keys:
                self._keys[shaped] = len(self._keys) + 2
                yield self._event("kernel", len(self._keys) + 1, f"{kernel.blocks} 1 1 256 1 1 32 0 0", kernel.name)
            site = (self._keys[shaped], *site[:2])
            suited = [number for number, one in enumerate(self._orders) if one[2:5] == site]
            order = next((self._orders[number] for number in suited if self._orders[number].skips <= 0), None)
            for number in suited:
                if self._orders[number] is not order:
                    self._orders[number] = self._orders[number]._replace(skips=self._orders[number].skips - 1)
            if order or self._gpu_s > flushed_s + 0.02:
                yield self._gpu_s, np.array(records, WORK)
                records, flushed_s = [], self._gpu_s
            if order in self._orders:
                self._orders.remove(order)
                yield from self._serve(order, kernel)
            start_s = self._gpu_s - (earlier_s / 2 if kernel.trait == "dependent" else 0)
            self._draw(kernel.watts, kernel.seconds)
            records.append((_ns(start_s), _ns(self._gpu_s), site[0], 0, 0, 7, 1))
            earlier_s = kernel.seconds
        self._draw(IDLE_W, 0)
        yield self._gpu_s, np.array(records, WORK)
        os.kill(self._pid, signal.SIGKILL)
        os.waitid(os.P_PID, self._pid, os.WEXITED | os.WNOWAIT)
        yield np.inf, None

    def _serve(self, order, kernel):
        yield self._event("holding", order.id, order.previous_key, order.second_previous_key)
        outcome = kernel.trait if kernel.trait in ("waits", "large", "undrained") else "measured"
        if self.needs_surveys and order[2:5] not in self._surveyed:
            self._surveyed.add(order[2:5])
            outcome = "surveyed"
        self._draw(IDLE_W, self.saving_s if outcome == "measured" else self.saving_s / 2)
        if outcome == "measured":
            yield self._event("repeating", order.id)
            self.now_s += self.suspended_s
            self._draw(IDLE_W, self.suspended_s + (1e6 if kernel.trait == "hangs" else 0))
            self.suspended_s = 0
            for number, variant in enumerate(["warm", "cold", "evictions"] if order.flags & Flag.COLD else ["warm"], 1):
                yield from self._burst(order, kernel, variant, number)
            yield self._event("repeated", order.id)
        self.holds.append((kernel.name, outcome))
        yield self._event("released", order.id, outcome)

    def _burst(self, order, kernel, variant, correlation):
        lead_s, burst_s, trail_s = order.lead_s, order.burst_s, order.trail_s
        watts, seconds = kernel.watts, kernel.seconds
        if kernel.trait == "cached" and variant == "warm":
            watts, seconds = (IDLE_W + watts) / 2, seconds / 2
        if kernel.trait == "idle" or (kernel.trait == "counted" and not order.flags & Flag.RESET):
            watts, seconds = IDLE_W + 10, seconds / 50
        repeat, eviction = (watts, seconds, order.key), (*_EVICTION, 1)
        parts = {"warm": [repeat], "cold": [eviction, repeat], "evictions": [eviction]}[variant]
        quiet_s, records = self._gpu_s, []
        self._draw(IDLE_W, lead_s)
        yield self._event("kernel", 1, "1 1 1 1 1 1 1 0 0", "tracemerge_evict")
        while self._gpu_s < quiet_s + lead_s + burst_s:
            for watts, seconds, key in parts:
                records.append((_ns(self._gpu_s), _ns(self._gpu_s + seconds), key, 0, correlation, 9, 1))
                self._draw(watts, seconds)
        yield self._gpu_s, np.array(records, WORK)
        self._draw(IDLE_W, trail_s)
        yield self._event("burst", order.id, variant, correlation - 1, correlation, _ns(quiet_s), _ns(self._gpu_s))

    # The sensor, which is an H100's

    def _read_recording(self):
        step_s, until_s = 2e-4, min(self.now_s, self._power[-1][0] + 10)
        edges, watts = np.array([*self._power, (max(self._gpu_s, until_s) + 1, 0)]).T
        grid = np.arange(0, until_s, step_s)
        joules = np.interp(grid, edges, np.append(0, np.cumsum(watts[:-1] * np.diff(edges))))
        kept = np.exp(-step_s / 0.013)
        lagged = IDLE_W + lfilter([1 - kept], [1, -kept], np.diff(joules) / step_s - IDLE_W)
        times = np.arange(0.01, until_s, 0.02003)
        noise, jitter = np.random.default_rng(1).normal(size=(len(times), 2)).T
        readings = np.interp(times - 0.0041 + self.jitter_s * jitter, grid[1:], lagged) + self.noise_w * noise
        series = {"power_sample": (times, readings), "power_limit": (times[::50], 700)}
        path = write_recording({(0, name): values for name, values in series.items()})
        return align(None, read_file(path, ReadOptions()), AlignOptions())

    def replay(self, seconds):
        """Run `tracemerge replay --stop`. Return its table of kernels by name, or None if it made no trial."""
        self.measurements = Measurements(
            Replay(("./app",)), Path("replay.parquet"), self._read_recording, self, seconds=seconds, long_bursts=0
        )
        self._program = SignalForwarder()
        self._pid = self._program.start(["sleep", "1000"], os.environ)
        self.connections = [Connection(self._pid, self)]
        self.supervisor = Supervisor(
            self.measurements, self, self._program, self.said.append, restore=True, start_after_s=0
        )
        self.supervisor.supervise(self._pid, True, lambda _: None)
        self.measurements.save()
        if not self.measurements.trials:
            return None
        self.table = kernel_powers(self.measurements.powers())
        return self.table.kernels.set_index("name")


def _ns(seconds):
    return EPOCH_NS + round(seconds * 1e9)


def loop(*kernels):
    return itertools.cycle(kernels)
