"""A program for the stand-in GPU of stand_ins/cupti.c, which prints its number of steps and its memory when it ends.

cuda_program.py STEPS [graph] [threads] [stubborn] [lingers] [each] [bursts=N] [shared=N] KERNEL...

A kernel is NAME:WATTS:MILLISECONDS:CELL, memset:CELL or memcpy:BYTES. With `bursts` it takes more steps until replay
has made that many or has let go of it, however slow the machine is, and with `each` until every kernel has had one.
With `shared` it exports its memory after that many bursts.
A `stubborn` one runs on after Ctrl-C. One that `lingers` ends by making the file `idle` and waiting until it is gone.
"""

import ctypes
import os
import signal
import sys
import threading
import time
from pathlib import Path

import cuda_driver as driver
from cuda_driver import call, cell

steps, *words = sys.argv[1:]
kernels = [word.split(":") for word in words if ":" in word]
counts = {name: int(number) for name, number in (word.split("=") for word in words if "=" in word)}
tracing, bursts = (ctypes.c_int.in_dll(driver.cuda, name) for name in ("tracing", "bursts"))


def arguments_of(name, watts, milliseconds, number):
    return name, cell(number), float(watts), float(milliseconds) / 1e3


def launch(some):
    for name, *rest in some:
        if "shared" in counts and bursts.value >= counts["shared"]:
            call("cuIpcGetMemHandle", counts.pop("shared"))
        if name == "memset":
            call("cuMemsetD8Async", cell(rest[0]), 0, 8, None)
        elif name == "memcpy":
            call("cuMemcpyAsync", buffer, buffer + 2**21, int(rest[0]), None)
        else:
            driver.launch(*arguments_of(name, *rest))


def graph_of(some):
    """Capture the first kernel with a wrong power and update it, then destroy the graph, as frameworks do."""
    name, _, *rest = some[0]
    graph = driver.captured(lambda: launch([(name, 1000, *rest), *some[1:]]))
    executable = driver.made_by("cuGraphInstantiateWithFlags", graph)
    right = driver.kernel(*arguments_of(*some[0]))
    call("cuGraphExecKernelNodeSetParams_v2", executable, driver.node_at(graph, 0), ctypes.byref(right))
    call("cuGraphDestroy", graph)
    return executable


def run(some, count):
    for _ in range(count):
        if executable:
            call("cuGraphLaunch", executable, None)
        else:
            launch(some)


def run_in_threads(some, count):
    threads = [threading.Thread(target=run, args=([kernel], count)) for kernel in some]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def waits_for_replay():
    if "each" not in words or not bursts.value:
        return tracing.value and bursts.value < counts.get("bursts", "each" in words)
    repeated = Path(".gpus/0/repeated").read_text()
    return tracing.value and any(f"{name} burst" not in repeated for name, *_ in kernels)


signal.signal(signal.SIGINT, (lambda *_: None) if "stubborn" in words else signal.SIG_DFL)
signal.alarm(150)  # a test that goes wrong still ends
driver.start()
buffer = driver.made_by("cuMemAlloc_v2", 2**22)
executable, taken = graph_of(kernels) if "graph" in words else None, 0
while count := max(int(steps) - taken, 0) or 4 * waits_for_replay():
    (run_in_threads if "threads" in words else run)(kernels, count)
    taken += count
call("cuCtxSynchronize")
print(taken, *(driver.word(cell(number)).value for number in range(-2, 8)))
if "lingers" in words:
    os.mknod("idle")
    while os.access("idle", os.F_OK):
        time.sleep(0.05)
