"""A host and a GPU with a launch queue, simulated call by call with none of the product's code.

A test writes a step as a function of a `Machine`. Running it with and without a change gives the change's true effect.
"""

from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import tracemerge
from tests.support.files import EPOCH_NS, PID, write_recording
from tests.support.profilers import event, kineto
from tests.support.simulation import IDLE_W, simulate

CALL_S, LATENCY_S, GAP_S, DEPTH = 1e-6, 4e-6, 1.5e-6, 1024
START_S = 0.3


class Machine:
    def __init__(self, rank=0, clock=1.0):
        self.rank, self.clock, self.pid = rank, clock, PID + rank
        self.now, self.tid = START_S, self.pid
        self.streams, self.events, self.kernels = defaultdict(float), [], []

    def _event(self, category, name, start, end, tid=None, **args):
        times = f"{start * 1e6:.3f}", f"{(end - start) * 1e6:.3f}"
        self.events.append(event(category, name, *times, pid=self.pid, tid=tid or self.tid, **args))

    def work(self, seconds):
        """The host's own."""
        self.now += seconds

    def launch(self, name, seconds, watts=400, *, stream=7, blocks=1000, clocked=0.0, until=0.0):
        """`clocked` is the part of its time that follows the clock. A collective lasts at least `until` some time."""
        called, number = self.now, len(self.kernels) + 1
        if number > DEPTH:
            self.now = max(self.now, self.kernels[-DEPTH][2])
        start = max(self.now + LATENCY_S, self.streams[stream] + GAP_S)
        end = self.streams[stream] = max(start, until) + seconds * (1 - clocked + clocked / self.clock)
        self.now += CALL_S
        is_copy = name.startswith("Memcpy")
        if "Pageable" in name:
            self.now = end + CALL_S
        self._event(
            "cuda_runtime", "cudaMemcpyAsync" if is_copy else "cudaLaunchKernel", called, self.now, correlation=number
        )
        shape = {"grid": [blocks, 1, 1], "block": [256, 1, 1]}
        self._event(
            "gpu_memcpy" if is_copy else "kernel", name, start, end, stream, correlation=number, device=0, **shape
        )
        self.kernels.append((name, start, end, watts * self.clock, stream))
        self.now += CALL_S

    def _call(self, name, until=0.0):
        called, self.now = self.now, max(self.now, until) + CALL_S
        self._event("cuda_runtime", name, called, self.now)

    def synchronize(self):
        self._call("cudaDeviceSynchronize", max(self.streams.values(), default=0))

    def poll(self):
        while self.now < max(self.streams.values()):
            self._call("cudaStreamQuery")
            self.work(2e-4)
        self._call("cudaStreamQuery")

    def order(self, stream, after):
        self.streams[stream] = max(self.streams[stream], self.streams[after])
        self._call("cudaStreamWaitEvent")

    @contextmanager
    def range(self, name, category="user_annotation"):
        opened, tid = self.now, self.tid
        self.work(CALL_S)
        yield
        self.work(CALL_S)
        self._event(category, name, opened, self.now, tid)

    def operator(self, name):
        return self.range(name, "cpu_op")

    @contextmanager
    def backward(self):
        self.tid = self.pid + 100
        with self.operator("autograd::engine::evaluate_function: Backward0"):
            yield
        self.tid = self.pid

    def run(self, step, steps):
        for number in range(steps):
            with self.range("step"):
                step(self, number)
        self.synchronize()
        return self

    @property
    def time_s(self):
        return self.now - START_S

    @property
    def energy_j(self):
        return IDLE_W * self.time_s + sum((end - start) * watts for _, start, end, watts, _ in self.kernels)

    def write(self, cap_w=None):
        """Write the trace and the recording, as those of a host of its own."""
        readings, host = simulate(self.kernels, self.now + START_S, noise_w=2), f"node{self.rank}"
        series = {"power_sample": readings.readings, "core_clock": 1.98e9 * self.clock}
        if cap_w:
            series["core_clock"] = np.where(readings.times < 0, 1.98e9, series["core_clock"])
            series["power_limit"] = cap_w
        series = {(self.rank, signal): (readings.times, values) for signal, values in series.items()}
        header = {"baseTimeNanoseconds": EPOCH_NS, "host_name": host, "distributedInfo": {"rank": self.rank}}
        trace = kineto(self.events, f"{host}.json", deviceProperties=[{"id": 0, "name": "NVIDIA H100"}], **header)
        return trace, write_recording(series, Path(f"{host}.parquet"), host)


def under_cap(step, steps, cap_w=None):
    """Run at the highest clock that keeps the mean power within the cap."""
    machine, low, high = Machine().run(step, steps), 0.3, 1.0
    for _ in range(12 if cap_w and machine.energy_j / machine.time_s > cap_w else 0):
        machine = Machine(clock=(low + high) / 2).run(step, steps)
        low, high = (low, machine.clock) if machine.energy_j / machine.time_s > cap_w else (machine.clock, high)
    return machine


def merged(step, /, steps=10, cap_w=None, **options):
    return tracemerge.merge(*under_cap(step, steps, cap_w).write(cap_w), **{"step": "step"} | options)


def true_change(before, after, steps=10, cap_w=None):
    """The joules and seconds that one step changes by."""
    old, new = (under_cap(step, steps, cap_w) for step in (before, after))
    return (new.energy_j - old.energy_j) / steps, (new.time_s - old.time_s) / steps
